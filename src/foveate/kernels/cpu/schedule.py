"""A plan's passes as steps. What can be worked out ahead is kept with the plan."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from foveate.kernels.cpu.lists import list_strips
from foveate.kernels.cpu.staircases import range_strips
from foveate.kernels.cpu.steps import Call, Step
from foveate.planning import Plan, RangePass
from foveate.planning.dense import count_pairs

SMALL = 160 * 160  # up to this many pairs, one masked call of the fused kernel beats any tiling


class Strip(Protocol):
    """Any number of tiles of one shape."""

    @property
    def merges(self) -> bool: ...

    def pairs(self, batch: int, heads: int) -> int: ...

    def steps(self, call: Call) -> Iterator[Step]: ...


class Whole(NamedTuple):
    """A small call as one masked step."""

    mask: Tensor
    empty: Tensor | None  # (batch, heads, q_len) rows with no key
    unseen: Tensor | None  # (batch, 1, kv_len, 1) keys with no row

    def cleaned(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Padding may hold NaN, which a mask does not stop."""
        if self.empty is not None:
            q = q.masked_fill(self.empty[..., None], 0)
        if self.unseen is not None:
            k, v = k.masked_fill(self.unseen, 0), v.masked_fill(self.unseen, 0)
        return q, k, v


def is_small(plan: Plan) -> bool:
    return plan.shape.q_len * plan.shape.kv_len <= SMALL


def whole(plan: Plan, dtype: torch.dtype) -> Whole:
    if dtype not in plan.derived:
        seen = count_pairs(plan.passes, plan.shape.q_len, plan.shape.kv_len)
        empty, unseen = seen.amax(3) == 0, seen.amax((1, 2))[:, None, :, None] == 0
        mask = torch.zeros_like(seen, dtype=dtype).masked_fill_(seen == 0, -torch.inf)
        plan.derived[dtype] = Whole(mask, empty if empty.any() else None, unseen if unseen.any() else None)
        plan.nbytes += mask.nbytes
    return plan.derived[dtype]


def strips(plan: Plan) -> Sequence[Strip]:
    if "strips" not in plan.derived:
        found: list[Strip] = []
        for one in plan.passes:
            found += range_strips(one, bool(found)) if isinstance(one, RangePass) else list_strips(one, bool(found))
        plan.derived["strips"] = found
        # Strips hold about as much again as the passes.
        plan.nbytes *= 2
    return plan.derived["strips"]
