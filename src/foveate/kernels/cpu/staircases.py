"""Cut a range pass into strips: tiles of one shape whose columns advance by one step, so that a view covers them all.

One range over all rows is a staircase. Its tiles start where documents and chunks do. Narrow staircases get low tiles,
which waste little; wide ones get tall tiles with no mask, where the fused kernel is fastest, and low ones at the edges.
"""

import bisect
import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.cpu.steps import MOST_COLUMNS, Call, Step, Tiles, spans
from foveate.planning import RangePass
from foveate.planning.counting import expand_counts

TALL = 768  # the fused kernel takes larger blocks from 192 rows, and again from 768
WIDE = 2048  # from this width, the interior of a staircase is worth tall tiles of its own
LANES = 16  # the fused kernel is scalar on the columns past a multiple of this


class Order:
    """The order of one sequence's rows or columns."""

    def __init__(self, index: Tensor | None) -> None:
        self.index = None if index is None else index.long()
        self.starts, self.firsts = [0], [0]
        if self.index is not None:
            starts = pad(self.index.diff() != 1, (1, 0), value=True).nonzero()[:, 0]
            has_runs = len(starts) <= 2 + len(self.index) // 16
            self.starts, self.firsts = (starts.tolist(), self.index[starts].tolist()) if has_runs else ([], [])

    def pick(self, first: int, count: int) -> slice | Tensor:
        """A slice wherever the tokens follow each other, as the real ones of a padded sequence do."""
        run = bisect.bisect(self.starts, first) - 1
        if run >= 0 and run == bisect.bisect_left(self.starts, first + count) - 1:
            first += self.firsts[run] - self.starts[run]
            return slice(first, first + count)
        assert self.index is not None
        return self.index[first : first + count]


class RangeStrip(NamedTuple):
    sequence: int | None  # None for all
    rows: Order
    columns: Order
    row: int
    column: int
    tiles: int
    height: int
    width: int
    step: int
    # Each row's range within its tile: `(tiles, height)`, or `(1, height)` for all. None where it is the tile's edge.
    left: Tensor | None
    right: Tensor | None
    merges: bool
    may_be_empty: bool = False  # some row may have no key

    def pairs(self, batch: int, heads: int) -> int:
        return self.tiles * self.height * self.width * heads * (batch if self.sequence is None else 1)

    def steps(self, call: Call) -> Iterator[Step]:
        budget = call.budget
        for rows, columns in itertools.product(spans(self.height, budget.rows), spans(self.width, budget.columns)):
            height, width = rows.stop - rows.start, columns.stop - columns.start
            # Tiles that are cut do not follow each other.
            together = self.tiles if height == self.height else 1
            mask = empty = None
            for tiles, sequences, heads, kv_heads in call.batches(self.sequence, self.tiles, together, height, width):
                count = tiles.stop - tiles.start
                if mask is None or not self._shares_mask:
                    mask, empty = self._mask(tiles, rows, columns, call)
                row = self.rows.pick(self.row + tiles.start * self.height + rows.start, count * height)
                column = self.columns.pick(
                    self.column + tiles.start * self.step + columns.start, (count - 1) * self.step + width
                )
                yield Step(
                    Tiles(sequences, heads, row, count, height, height),
                    Tiles(sequences, kv_heads, column, count, width, self.step),
                    mask,
                    empty,
                    self.merges or columns.start > 0,
                )

    @property
    def _shares_mask(self) -> bool:
        return all(edge is None or len(edge) == 1 for edge in (self.left, self.right))

    def _mask(self, tiles: slice, rows: slice, columns: slice, call: Call) -> tuple[Tensor | None, Tensor | None]:
        width, mask = columns.stop - columns.start, None
        for edge, ramps in zip((self.left, self.right), _ramps(call.dtype)):
            if edge is not None:
                edge = edge[tiles if len(edge) > 1 else slice(None), rows]
                if width < self.width:
                    edge = (edge - columns.start).clamp_(0, width)
                side = (
                    ramps[:, :width].index_select(0, (MOST_COLUMNS - edge).view(-1)).view(-1, 1, edge.shape[1], width)
                )
                mask = side if mask is None else mask + side
        if mask is None:
            return None, None
        mask = mask.to(call.device)
        return mask, mask.amax(-1) < 0 if self.may_be_empty or width < self.width else None


def range_strips(one: RangePass, merges: bool) -> list[RangeStrip]:
    bounds = one.bounds.cpu()
    batch = len(bounds)
    rows, columns = ([Order(None)] if order is None else list(map(Order, order)) for order in (one.rows, one.columns))
    orders = [(b if batch > 1 else None, rows[b % len(rows)], columns[b % len(columns)]) for b in range(batch)]
    found: list[RangeStrip] = []
    if bounds.shape[3] == 1:
        # One query, as in decoding: each range is a tile.
        for order, ranges in zip(orders, bounds[..., 0].tolist()):
            for number, (start, stop) in enumerate([(start, stop) for start, stop in ranges if start < stop]):
                found.append(RangeStrip(*order, 0, start, 1, 1, stop - start, 0, None, None, merges or number > 0))
        return found
    for start, stop in bounds.permute(1, 2, 0, 3):
        for staircase in _Staircase(start.flatten(), stop.flatten(), batch).levels():
            found += staircase.strips(orders, merges or bool(found))
    return found


class _Staircase:
    """One range of every row of every sequence, cut into segments along which no bound falls or leaps."""

    def __init__(self, start: Tensor, stop: Tensor, batch: int) -> None:
        self.start, self.stop, self.batch, self.length = start, stop, batch, len(start) // batch
        self.live = live = start < stop
        # No tile may reach past the last key that a row of its sequence sees: padding and unused slots lie there.
        self.limit = (stop * live).view(batch, -1).amax(1)
        beyond = (start.view(batch, -1) >= self.limit[:, None]).flatten()
        gap = start[1:] - stop[:-1]
        must = pad((start.diff().minimum(stop.diff()) < 0) | (gap > 64) | beyond.diff(), (1, 0))
        must[:: self.length] = True
        cuts = (must | pad(((gap >= 0) & live[1:]) | live.diff(), (1, 0))).nonzero()[:, 0]
        ends = pad(cuts[1:], (0, 1), value=len(start))
        # Tiny segments share a tile.
        large = (ends - cuts) * (stop[ends - 1] - start[cuts]).clamp(min=8) >= 256
        self.cuts = cuts[must[cuts] | large | large.roll(1)]
        self.sizes = self.cuts.diff(append=cuts.new_tensor([len(start)]))
        last = self.cuts + self.sizes - 1
        middle, late = self.cuts + self.sizes // 2, self.cuts + self.sizes * 3 // 4
        self.widths = stop[middle] - start[middle]
        self.is_band = self.widths == stop[late] - start[late]
        self.is_box = (start[self.cuts] == start[last]) & (stop[self.cuts] == stop[last])

    def levels(self) -> list["_Staircase"]:
        """The staircase itself, or its unmasked interior and its two edges."""
        wide = (self.widths >= WIDE) & ~self.is_box
        if not wide.any():
            return [self]
        segment, row, height = self._tiles(-(-self.sizes // (self.sizes // TALL).clamp(min=1)))
        left, right = self.start[row + height - 1], self.stop[row]
        has_interior = (wide[segment] & (right - left >= 256)).repeat_interleave(height)
        left, right = (edge.repeat_interleave(height).where(has_interior, self.stop) for edge in (left, right))
        return [_Staircase(*edges, self.batch) for edges in [(left, right), (self.start, left), (right, self.stop)]]

    def strips(self, orders: list[tuple[int | None, Order, Order]], merges: bool) -> list[RangeStrip]:
        # A band's tiles are batched, so they can be low. The tiles of a triangle each take a step.
        band = torch.tensor([32, 64, 192])[torch.bucketize(self.widths, torch.tensor([320, 767]))]
        heights = band.where(self.is_band, torch.where(self.widths < 128, 96, 192))
        _, row, height = self._tiles(self.sizes.where(self.is_box, heights))
        live_before = pad(self.live.cumsum(0, dtype=torch.int32), (1, 0))
        live = live_before[row + height] - live_before[row]
        row, height, live = row[live > 0], height[live > 0], live[live > 0]
        if not len(row):
            return []
        last, sequence = row + height - 1, row // self.length
        column, stop = self.start[row], self.stop[last]
        has_left, is_box = self.start[last] > column, (self.start[last] == column) & (self.stop[row] == stop)
        width = (
            (stop - column).where(is_box, -((column - stop) // LANES) * LANES).minimum(self.limit[sequence] - column)
        )
        has_right = self.stop[row] < column + width

        shape = torch.stack([sequence, height, width, has_left, has_right, live < height])
        step = pad(column.diff(), (1, 0))
        follows = (
            pad((shape.diff() == 0).all(0) & (row.diff() == height[1:]), (1, 0)) & (step >= 0) & (step <= width + 64)
        )
        follows &= ~follows.roll(1) | (step == step.roll(1))
        first = (~follows).nonzero()[:, 0]
        count = first.diff(append=first.new_tensor([len(row)]))
        table = torch.cat([shape[:, first], torch.stack([row[first], column[first], count, step[first + (count > 1)]])])
        return [self._strip(orders, merges, *fields) for fields in table.T.tolist()]

    def _strip(self, orders: list[tuple[int | None, Order, Order]], merges: bool, *fields: int) -> RangeStrip:
        sequence, height, width, has_left, has_right, may_be_empty, row, column, count, step = fields

        def within_tile(bound: Tensor) -> Tensor:
            bound = bound[row : row + count * height].view(count, height)
            if count == 1:
                return (bound - column).clamp_(max=width)
            bound = (bound - (column + step * torch.arange(count, dtype=torch.int32))[:, None]).clamp_(max=width)
            return bound[:1].clone() if torch.equal(bound[1:], bound[:-1]) else bound

        left, right = within_tile(self.start) if has_left else None, within_tile(self.stop) if has_right else None
        if step == 0 and left is None and right is None:
            count, height = 1, count * height
        tiling = row % self.length, column, count, height, width, step
        return RangeStrip(*orders[sequence], *tiling, left, right, merges, bool(may_be_empty))

    def _tiles(self, heights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The segment, first row and height of every tile, given each segment's height of tiles."""
        segment, place = expand_counts(-(-self.sizes // heights))
        above = place * heights[segment]
        return segment, self.cuts[segment] + above, heights[segment].minimum(self.sizes[segment] - above)


@cache
def _ramps(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Row `MOST_COLUMNS - n` of the first hides the columns before `n`, and of the second those from `n` on."""
    ramp = torch.zeros(3, MOST_COLUMNS, dtype=dtype)
    ramp[1] = -torch.inf
    windows = ramp.flatten().unfold(0, MOST_COLUMNS, 1)
    return windows[MOST_COLUMNS:], windows[: MOST_COLUMNS + 1]
