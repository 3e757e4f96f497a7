"""A pattern as a picture, with its density and the share of the computed pairs that it needs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveate.analysis.measuring import usable_device
from foveate.analysis.showing.pooling import cells_of, pooled
from foveate.analysis.showing.structure import natural_length, structure_of
from foveate.engine import vendor
from foveate.engine.arguments import checked_scoring
from foveate.engine.work import Work
from foveate.methods import Method
from foveate.parsing import parse
from foveate.patterns import Mask, Pattern, Rule
from foveate.patterns.base import whole_number
from foveate.patterns.grids import OnGrid
from foveate.planning import Packing, Shape, plan_for
from foveate.planning.planner import is_arithmetic
from foveate.planning.rows import visible_to

MOST_TOKENS = 2**20
MOST_CELLS = 1024
MOST_LISTED = 2**29  # pairs of a pattern that the planner must look at
HEADS, HEAD_SIZE = 8, 64  # of the call whose computed pairs are counted
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Sight:
    """What one query sees on a grid."""

    query: int  # its token
    cell: tuple[int, ...] | None  # None if it comes before the grid
    seen: Tensor  # bools with the grid's shape
    keys: int  # those before the grid included


@dataclass(frozen=True)
class Drawing:
    """Where heads differ, pairs and shares are their means."""

    method: str
    tokens: int
    causal: bool
    pairs: float  # that get a softmax score of their own
    density: float  # their share of dense attention's: of the triangle, when causal
    useful: float | None  # their share of the pairs that the forward pass computes, for a pattern
    backend: str | None  # that computes those
    exact: Tensor  # (cells, cells) the share of each cell's pairs that are among them; rows are queries
    summarised: Tensor  # the same, for keys that reach a query only through a state or a summary
    sight: Sight | None

    def figures(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("exact", "summarised", "sight")}

    def captions(self) -> list[str]:
        dense = "the triangle" if self.causal else "all pairs"
        lines = [f"{self.tokens:,} tokens, density {self.density:.4g} of {dense}"]
        if self.useful is not None:
            lines.append(f"{self.useful:.1%} of computed pairs are useful")
            if self.useful <= self.pairs / self.tokens**2 < 1:
                lines.append("(at this length, no pair is skipped)")
        return lines


def show(
    method: str | Pattern | Method,
    tokens: int | None = None,
    *,
    cells: int = 256,
    query: int | None = None,
    device: str | torch.device | None = None,
) -> Drawing:
    """Count the pairs of a pattern, or of a method with a fixed structure, in at most `cells` squared cells.

    Args:
        method: Or its text.
        tokens: By default the length of its grid or table, or one at which it can be made out.
        cells: On each side.
        query: The token whose keys are marked on a grid. By default the middle one.
        device: Whose back end's computed pairs are counted. By default a GPU if there is one.
    """
    name, method = (method, parse(method)) if isinstance(method, str) else (repr(method), method)
    device, tokens = usable_device(device), natural_length(method, MOST_TOKENS) if tokens is None else tokens
    if whole_number(tokens, "tokens", 1) > MOST_TOKENS:
        raise ValueError(f"a drawing may have {MOST_TOKENS:,} tokens, not {tokens:,}")
    if (cells := min(whole_number(cells, "cells", 1), tokens)) > MOST_CELLS:
        raise ValueError(f"a drawing may have {MOST_CELLS:,} cells on a side, not {cells:,}")
    exact, reached = structure_of(method, tokens)
    heads = max(leaf.own_planes()[1] for leaf in reached.leaves())
    shape = Shape(1, heads if heads > 1 else HEADS, tokens, tokens)
    _check_cost(reached, shape)
    sight = _sight(exact, shape, query)

    counts = pooled(plan_for(exact, Packing(), shape, _CPU, False), cells)
    others = counts if reached is exact else pooled(plan_for(reached, Packing(), shape, _CPU, False), cells)
    sides, pairs = cells_of(tokens, cells).bincount().double(), int(counts.sum()) / shape.heads
    shares = (x / (sides[:, None] * sides * shape.heads) for x in (counts, others - counts))
    causal = reached.is_causal()
    density = pairs / (tokens * (tokens + 1) // 2 if causal else tokens**2)
    useful, backend = _useful(method, pairs, shape, device) if isinstance(method, Pattern) and pairs else (None, None)
    return Drawing(name, tokens, causal, pairs, density, useful, backend, next(shares), next(shares), sight)


def _check_cost(pattern: Pattern, shape: Shape) -> None:
    """Ranges cost the same at any width. Lists grow with the pairs, which a few rows tell well enough."""
    planes, tokens = pattern.planes(shape)[1], shape.q_len
    if is_arithmetic(pattern) or planes * tokens**2 <= MOST_LISTED:
        return
    pairs = planes * tokens**2
    if not any(isinstance(leaf, Mask | Rule) for leaf in pattern.leaves()):
        rows = torch.arange(1, 16, 2) * tokens // 16
        pairs = int(visible_to(rows, pattern, Packing(), shape).count_nonzero()) * tokens // len(rows)
    if pairs > MOST_LISTED:
        raise ValueError(
            f"this pattern is planned tile by tile, so a drawing may have {MOST_LISTED:,} of its pairs, but "
            f"{tokens:,} tokens have about {pairs:,}: show a shorter length or a smaller grid"
        )


def _sight(pattern: Pattern, shape: Shape, query: int | None) -> Sight | None:
    leaf = next((leaf for leaf in pattern.leaves() if isinstance(leaf, OnGrid)), None)
    if leaf is None:
        if query is not None:
            raise ValueError("a query is marked on a grid, and this pattern has none")
        return None
    slots = torch.arange(leaf.offset, shape.q_len).view(leaf.grid)
    if query is None:
        query = int(slots[tuple(extent // 2 for extent in leaf.grid)])
    elif whole_number(query, "the query", 0) >= shape.q_len:
        raise ValueError(f"the query must be one of the tokens from 0 to {shape.q_len - 1:,}, not {query:,}")
    seen = visible_to(torch.tensor([query]), pattern, Packing(), shape)[0, :, 0].any(0)
    return Sight(query, tuple((slots == query).nonzero().flatten().tolist()) or None, seen[slots], int(seen.sum()))


def _useful(pattern: Pattern, pairs: float, shape: Shape, device: torch.device) -> tuple[float, str]:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    q = torch.empty((), dtype=dtype, device=device).expand(*shape[:3], HEAD_SIZE)
    call = q, q, q, pattern, Packing(), checked_scoring(q, None, None, None, 0)
    kernel = "the CPU back end" if device.type == "cpu" else "the Triton back end"
    kernel = "PyTorch's SDPA, whose hidden pairs are not counted" if vendor.serves(*call) else kernel
    backend = f"{kernel}: {shape.heads} heads of {HEAD_SIZE}, {str(dtype).removeprefix('torch.')}"
    return pairs * shape.heads / int(Work.of(*call)), backend
