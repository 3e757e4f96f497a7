"""Each layer notes its last call, without the activations. The pairs are counted only when somebody asks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveate import kernels
from foveate.engine import passes, vendor
from foveate.hf.layers import parts
from foveate.hf.switching import NAME
from foveate.kernels.scoring import Bias, Scoring
from foveate.patterns import Pattern
from foveate.planning import Packing


class Call(NamedTuple):
    shapes: tuple[torch.Size, torch.Size, torch.Size, torch.Size | None]  # of q, k, v and the bias
    dtype: torch.dtype
    device: torch.device
    pattern: Pattern
    packing: Packing
    scoring: Scoring  # without the bias, which is an activation too
    causal: bool
    first_query: Tensor | None

    def __reduce_ex__(self, protocol: Any) -> tuple[type[None], tuple[()]]:
        """A copied or unpickled model has made no call."""
        return type(None), ()

    def dense_pairs(self) -> int:
        (batch, heads, q_len, _), kv_len = self.shapes[0], self.shapes[1][2]
        if not self.causal:
            return batch * heads * q_len * kv_len
        earlier = kv_len - q_len if self.first_query is None else int(self.first_query)
        return batch * heads * int((torch.arange(1, q_len + 1) + earlier).clamp(0, kv_len).sum())

    def computed_pairs(self) -> int:
        blank = torch.empty((), dtype=self.dtype, device=self.device)
        q, k, v = (blank.expand(shape) for shape in self.shapes[:3])
        scoring = self.scoring._replace(bias=None if self.shapes[3] is None else Bias(blank.expand(self.shapes[3])))
        if vendor.serves(q, k, v, self.pattern, self.packing, scoring):
            return self.dense_pairs()
        plan = passes.plan(q, k, self.pattern, self.packing, False)
        return 0 if plan is None else kernels.backend_for(self.device).computed_pairs(q, v, plan, scoring)


def record(layer: nn.Module, call: Call) -> None:
    # A compiled checkpoint may have no side effect.
    if not (layer.training and torch.compiler.is_compiling()):
        # This skips the search for parameters in `nn.Module.__setattr__`, which a step of generation would notice.
        object.__setattr__(layer, "foveate_call", call)


def density(model: nn.Module) -> float:
    """The share of dense attention's pairs that the last forward pass computed, masked pairs inside tiles included.

    Causal layers are measured against the triangle, and no layer counts for more than dense attention.
    """
    parts(model)
    calls = [call for layer in filter(_is_switched, model.modules()) if (call := vars(layer).get("foveate_call"))]
    counts = [(call.computed_pairs(), call.dense_pairs()) for call in calls]
    total = sum(dense for _, dense in counts)
    if total == 0:
        raise ValueError("density needs a forward pass after fv.hf.apply, and compiled training does not record one")
    return sum(map(min, counts)) / total


def _is_switched(layer: nn.Module) -> bool:
    """`set_attn_implementation` takes a layer away from foveate and leaves its last call behind."""
    return getattr(getattr(layer, "config", None), "_attn_implementation", NAME) == NAME
