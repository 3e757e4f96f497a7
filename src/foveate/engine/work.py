"""A note of one call of the softmax engine, without its activations. Its pairs are counted only when somebody asks."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate import kernels
from foveate.engine import passes, vendor
from foveate.kernels.scoring import Bias, Scoring
from foveate.patterns import Causal, Pattern
from foveate.planning import Packing


class Work(NamedTuple):
    shapes: tuple[torch.Size, torch.Size, torch.Size, torch.Size | None]  # of q, k, v and the bias
    dtype: torch.dtype
    device: torch.device
    pattern: Pattern
    packing: Packing
    scoring: Scoring  # without the bias, which is an activation too

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, packing: Packing, scoring: Scoring) -> "Work":
        shapes = q.shape, k.shape, v.shape, None if scoring.bias is None else scoring.bias.values.shape
        if scoring.bias is not None or torch.compiler.is_compiling():
            # Built anew, since in PyTorch 2.11 a tuple from `_replace` cannot leave a graph.
            packing, scoring = Packing(*packing), Scoring(*scoring._replace(bias=None))
        return Work(shapes, q.dtype, q.device, pattern, packing, scoring)

    def __int__(self) -> int:
        """The pairs computed, hidden ones inside tiles included."""
        blank = torch.empty((), dtype=self.dtype, device=self.device)
        q, k, v = (blank.expand(shape) for shape in self.shapes[:3])
        scoring = self.scoring._replace(bias=None if self.shapes[3] is None else Bias(blank.expand(self.shapes[3])))
        if vendor.serves(q, k, v, self.pattern, self.packing, scoring):
            (batch, heads, q_len, _), kv_len = q.shape, k.shape[2]
            return batch * heads * (q_len * kv_len - (type(self.pattern) is Causal) * q_len * (q_len - 1) // 2)
        plan = passes.plan(q, k, self.pattern, self.packing, False)
        return 0 if plan is None else kernels.backend_for(self.device).computed_pairs(q, v, plan, scoring)
