"""Each layer notes its last call, without the activations. The pairs are counted only when somebody asks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveate import kernels
from foveate.engine import passes, vendor
from foveate.hf.layers import parts
from foveate.kernels import Scoring
from foveate.patterns import Pattern
from foveate.planning import Packing


class Call(NamedTuple):
    shapes: tuple[torch.Size, torch.Size, torch.Size]  # of q, k and v
    dtype: torch.dtype
    device: torch.device
    pattern: Pattern
    packing: Packing
    scoring: Scoring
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
        q, k, v = (torch.empty((), dtype=self.dtype, device=self.device).expand(shape) for shape in self.shapes)
        if vendor.serves(q, k, v, self.pattern, self.packing, self.scoring):
            return self.dense_pairs()
        plan = passes.plan(q, k, self.pattern, self.packing, False)
        return 0 if plan is None else kernels.backend_for(self.device).computed_pairs(q, v, plan, self.scoring)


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
    calls = [call for module in model.modules() if (call := vars(module).get("foveate_call")) is not None]
    counts = [(call.computed_pairs(), call.dense_pairs()) for call in calls]
    total = sum(dense for _, dense in counts)
    if total == 0:
        raise ValueError("density needs a forward pass after fv.hf.apply, and compiled training does not record one")
    return sum(map(min, counts)) / total
