"""Each layer notes its last call, without the activations. The pairs are counted only when somebody asks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsInt

import torch
from torch import Tensor, nn

from foveate.hf.layers import parts
from foveate.hf.masks import ModelMask
from foveate.hf.switching import NAME


class Record(NamedTuple):
    work: Sequence[SupportsInt]
    q_shape: torch.Size
    kv_len: int
    causal: bool
    first_query: Tensor | None

    def __reduce_ex__(self, protocol: Any) -> tuple[type[None], tuple[()]]:
        """A copied or unpickled model has made no call."""
        return type(None), ()

    def dense_pairs(self) -> int:
        batch, heads, q_len, _ = self.q_shape
        if not self.causal:
            return batch * heads * q_len * self.kv_len
        earlier = self.kv_len - q_len if self.first_query is None else int(self.first_query)
        return batch * heads * int((torch.arange(1, q_len + 1) + earlier).clamp(0, self.kv_len).sum())


def record(
    layer: nn.Module, work: Sequence[SupportsInt], q: Tensor, k: Tensor, mask: ModelMask, earlier: int = 0
) -> None:
    """`earlier` counts the tokens in a cache that come before `k`."""
    # A compiled checkpoint may have no side effect.
    if not (layer.training and torch.compiler.is_compiling()):
        keep(layer, Record(work, q.shape, earlier + k.shape[2], mask.causal, mask.first_query))


def keep(layer: nn.Module, call: Record) -> None:
    # This skips the search for parameters in `nn.Module.__setattr__`, which a step of generation would notice.
    object.__setattr__(layer, "foveate_call", call)


def density(model: nn.Module) -> float:
    """The share of dense attention's pairs that the last forward pass computed, masked pairs inside tiles included.

    Causal layers are measured against the triangle, and no layer counts for more than dense attention.
    """
    parts(model)
    calls = [call for layer in filter(_is_switched, model.modules()) if (call := vars(layer).get("foveate_call"))]
    counts = [(sum(map(int, call.work)), call.dense_pairs()) for call in calls]
    total = sum(dense for _, dense in counts)
    if total == 0:
        raise ValueError("density needs a forward pass after fv.hf.apply, and compiled training does not record one")
    return sum(map(min, counts)) / total


def _is_switched(layer: nn.Module) -> bool:
    """`set_attn_implementation` takes a layer away from foveate and leaves its last call behind."""
    return getattr(getattr(layer, "config", None), "_attn_implementation", NAME) == NAME
