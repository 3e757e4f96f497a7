"""What a cache hands a layer in place of keys and values, so that no page is ever gathered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

NOT_A_TENSOR = (
    "only foveate's attention can read fv.hf.Cache: either the model is no longer switched with fv.hf.apply, "
    "or its layers work on the keys and values that a cache returns, and need transformers' own cache"
)


@dataclass(eq=False)
class Handle:
    """The layer passes it on to the attention function, which gives the call back to the cache."""

    attend: Callable[..., Tensor]  # takes the layer, its `Call`, its mask and its other arguments
    new_keys: Tensor
    new_values: Tensor

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(NOT_A_TENSOR)

    __getitem__ = __add__ = __mul__ = __torch_function__
