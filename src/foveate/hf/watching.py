"""A view of a model's attention calls, whichever implementation serves them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from transformers import AttentionInterface


def around_attention(wrapper: Callable[[partial[Any]], Any]) -> AbstractContextManager[Any]:
    """Within this context, each attention call in the process is handed to `wrapper`, which must make it.

    It wraps the look-up and not the registry, because eager attention is in no registry.
    """
    look_up = AttentionInterface.get_interface

    def wrapped(*query: Any, **named_query: Any) -> Callable[..., Any]:
        attention = look_up(*query, **named_query)
        return lambda *args, **kwargs: wrapper(partial(attention, *args, **kwargs))

    return patch.object(AttentionInterface, "get_interface", wrapped)
