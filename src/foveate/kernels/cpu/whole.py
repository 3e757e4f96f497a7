"""A call so small that one masked run of the fused kernel beats any tiling."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.calibration import HEADS, HOST, setting
from foveate.kernels.cpu import fused
from foveate.kernels.cpu.biases import TileBias
from foveate.kernels.cpu.steps import Masks, Step
from foveate.kernels.cpu.tiles import Lattice
from foveate.planning import ListedPass, Plan, RangePass, Shape
from foveate.planning.dense import count_pairs

SMALL = 160 * 160  # pairs of one head,
WHOLE_UP_TO = 256  # or as many in all as `HEADS` heads have at this length
LARGEST_MASK = 2**21  # entries, where sequences or heads have masks of their own
FEW_HIDDEN = 800  # keys that one query may read in vain


class Whole(NamedTuple):
    mask: Tensor
    empty: Tensor | None  # (batch, heads, q_len) rows with no key
    unseen: Tensor | None  # (batch, 1, kv_len, 1) keys with no row

    @staticmethod
    def of(plan: Plan, dtype: torch.dtype) -> "Whole | None":
        """None unless the call is small."""
        key = dtype, (length := setting(HOST, "whole-up-to", WHOLE_UP_TO))
        if key not in plan.derived:
            plan.derived[key] = _spell_out(plan, dtype) if _is_small(plan, length) else None
        return plan.derived[key]

    def biased(self, bias: TileBias, shape: Shape) -> "Whole":
        heads, (rows, columns) = slice(0, shape.heads), (Lattice(shape.batch, size, 0, 0, 1) for size in shape[2:])
        values = bias.read(Step(heads, heads, rows, columns, Masks([], None), merges=False, fused=True))
        mask = torch.where(self.mask < 0, self.mask, values.to(self.mask.dtype))
        empty = mask.amax(3) == -torch.inf
        return Whole(mask, empty if empty.any() else None, self.unseen)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = fused.attend(q, k, v, self.mask, self.empty, scale)
        # Looking at the result costs less than cleaning the inputs.
        if (self.empty is not None or self.unseen is not None) and not abs(out.sum().item()) < torch.inf:
            return fused.attend(*self.cleaned(q, k, v), self.mask, self.empty, scale)
        return out, lse

    def cleaned(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Padding may hold NaN, which a mask does not stop."""
        if self.empty is not None:
            q = q.masked_fill(self.empty[..., None], 0)
        if self.unseen is not None:
            k, v = k.masked_fill(self.unseen, 0), v.masked_fill(self.unseen, 0)
        return q, k, v


def _is_small(plan: Plan, length: int) -> bool:
    batch, heads, q_len, kv_len = plan.shape
    if max(q_len, 32) * kv_len <= max(SMALL, HEADS * length**2 // max(batch * heads, HEADS)):
        planes = (x.spans.shape[:2].numel() if isinstance(x, ListedPass) else len(x.bounds) for x in plan.passes)
        return q_len == 1 or max(planes) * q_len * kv_len <= LARGEST_MASK
    if q_len > 1:
        return False
    seen = sum(
        float(one.bounds.diff(dim=2).sum()) / len(one.bounds) for one in plan.passes if isinstance(one, RangePass)
    )
    return kv_len - seen <= FEW_HIDDEN


def _spell_out(plan: Plan, dtype: torch.dtype) -> Whole:
    seen = count_pairs(plan.passes, plan.shape.q_len, plan.shape.kv_len)
    empty, unseen = seen.amax(3) == 0, seen.amax((1, 2))[:, None, :, None] == 0
    mask = torch.zeros_like(seen, dtype=dtype).masked_fill_(seen == 0, -torch.inf)
    plan.nbytes += mask.nbytes
    return Whole(mask, empty if empty.any() else None, unseen if unseen.any() else None)
