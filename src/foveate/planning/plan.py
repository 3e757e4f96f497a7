"""A plan is all that the kernels know of a pattern.

It is a few passes over disjoint pairs, which the kernels join by their log-sum-exp. A pass puts rows and columns in an
order that makes its pairs dense. Rows are queries and columns keys, or the reverse in a transposed pass. Padding comes
last in both orders, and no pass visits it. An axis of size 1 serves every sequence or head. All tensors are int32.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from foveate.patterns.tokens import Shape

TILE = 64  # rows in a tile of a listed pass, and columns in a visit


class RangePass(NamedTuple):
    """Each row sees a few disjoint ranges of columns. Its size does not depend on their width."""

    rows: Tensor | None  # (batch, rows) the index of each row, or None for the natural order
    columns: Tensor | None  # (batch, columns) likewise
    bounds: Tensor  # (batch, ranges, 2, rows) the start and stop of each range, in those orders


class ListedPass(NamedTuple):
    """Each tile of rows has a list of visits: first those that it sees in full, then those with a bit mask."""

    rows: Tensor  # (batch, rows) the index of each row
    columns: Tensor  # (any,) indices of columns; a visit is TILE of them in a row
    spans: Tensor  # (batch, heads, tiles, 4) a tile's first visit, first masked visit, last visit + 1, first mask
    visits: Tensor  # (visits,) where each starts in `columns`
    bits: Tensor  # (masks, 2, TILE) bit `c % 32` of `[mask, c // 32, r]`: row `r` sees column `c`


class PickedPass(NamedTuple):
    """Each tile of rows in each head has columns of its own, of which each row sees a range. It has no transpose."""

    columns: Tensor  # (any,) indices of columns
    bounds: Tensor  # (batch, heads, 2, rows) the start and stop of each row's range in `columns`
    widths: Tensor  # (batch, heads, tiles) at least the hull of a tile's ranges; few values occur


Pass = RangePass | ListedPass | PickedPass


@dataclass
class Plan:
    shape: Shape
    passes: list[Pass]
    transposed: list[Pass]  # the same pairs from the keys' side; empty unless asked for
    derived: dict[Any, Any] = field(default_factory=dict)  # what a back end has worked out, kept as long as the plan
    nbytes: int = field(init=False)  # a back end adds what it keeps

    def __post_init__(self) -> None:
        self.nbytes = sum(x.nbytes for one in self.passes + self.transposed for x in one if x is not None)
