"""Decode after a text that a model has read with no cache, without reading the text again."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from foveate.engine.arguments import checked_scoring
from foveate.hf.cache import Cache
from foveate.hf.masks import ModelMask
from foveate.hf.serving import cache_keyword
from foveate.hf.switching import NAME
from foveate.methods.base import Call
from foveate.patterns import Causal, Full
from foveate.planning import Packing


class Taped(NamedTuple):
    """What a cache needs of one layer's attention call."""

    heads: int
    k: Tensor
    v: Tensor
    options: tuple[Any, Any, Any]  # the scale, the soft cap and the sink logits

    @classmethod
    def of(cls, call: partial[Any]) -> "Taped":
        _, q, k, v, *_ = call.args
        options = call.keywords.get("scaling"), call.keywords.get("softcap"), call.keywords.get("s_aux")
        return cls(q.shape[1], _uncounted(k), _uncounted(v), options)

    def call(self, length: int, device: torch.device) -> Call:
        k, v = (x[:, :, :length].to(device) for x in (self.k, self.v))
        q = k[:, :1].expand(-1, self.heads, -1, -1)  # only its shape is read
        return Call(q, k, v, Packing(), checked_scoring(q, *self.options, 0), Causal())


class Resumed:
    """A model with a cache of a taped text's first tokens: its own, or `fv.hf.Cache` if it is switched."""

    def __init__(
        self, model: transformers.PreTrainedModel, tape: list[Taped], length: int, dtype: str | None = None
    ) -> None:
        calls = (layer.call(length, model.device) for layer in tape)
        self._cache: Any
        if model.config._attn_implementation == NAME:
            self._cache = _Replayed(model, dtype, calls, length)
        else:
            self._cache = transformers.DynamicCache(config=model.config)
            for index, call in enumerate(calls):
                self._cache.update(call.k, call.v, index)
        self._forward = partial(model, use_cache=True, return_dict=True, **{cache_keyword(model): self._cache})

    def step(self, tokens: Tensor) -> Any:
        return self._forward(input_ids=tokens.view(1, -1))

    @property
    def nbytes(self) -> int:
        if isinstance(self._cache, Cache):
            return self._cache.nbytes
        return sum(x.untyped_storage().nbytes() for layer in self._cache.layers for x in (layer.keys, layer.values))


def can_decode(model: transformers.PreTrainedModel) -> bool:
    """Whether `fv.hf.Cache` serves a switched model. Then what its layers attend to is what any cache holds."""
    # Some refusals come only as a layer runs.
    with suppress(ValueError, TypeError, AttributeError):
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        model(input_ids=token, use_cache=True, **{cache_keyword(model): Cache(model)})
        return True
    return False


class _Replayed(Cache):
    """It starts with a first pass's keys and values, which its decoders follow but do not attend to."""

    def __init__(self, model: nn.Module, dtype: str | None, calls: Iterable[Call], length: int) -> None:
        super().__init__(model, dtype)
        self._begin(ModelMask(Full(), True, 1, length, length))
        for call, (group, number) in zip(calls, self._places, strict=True):
            group.paged.store(call, number)
        self._length = length


def _uncounted(x: Tensor) -> Tensor:
    """A copy in host memory that is not PyTorch's, so that the peak of the pass does not count it."""
    return torch.frombuffer(bytearray(x.nbytes), dtype=x.dtype).view(x.shape).copy_(x)
