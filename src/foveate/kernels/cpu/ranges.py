"""A range pass in tiles. A tile's columns are the hulls of its rows' ranges, one after another."""

from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.cpu.cutting import NEVER, cut
from foveate.kernels.cpu.steps import Masks
from foveate.planning import RangePass
from foveate.planning.counting import take_from

MOST_COLUMNS = 16384  # of a tile in one step


class RangeTiles:
    head = None

    def __init__(self, one: RangePass, heads: int, group: int, for_fused: bool, read_cost: int) -> None:
        self.one, (self.batch, ranges, _, self.length) = one, one.bounds.shape
        bounds = one.bounds.permute(1, 2, 0, 3).flatten(2)
        hidden = bounds[:, 0] >= bounds[:, 1]
        start, stop = bounds[:, 0].masked_fill(hidden, NEVER), bounds[:, 1].masked_fill(hidden, 0)
        tops, self.heights = cut(start, stop, self.length, heads, group, for_fused, read_cost)
        self.planes, self.tops = tops // self.length, tops % self.length
        tile_of_row = torch.repeat_interleave(self.heights).expand(ranges, -1)

        def over_tiles(x: Tensor, extreme: str) -> Tensor:
            return x.new_empty(ranges, len(tops)).scatter_reduce_(1, tile_of_row, x, extreme, include_self=False)

        first, last = over_tiles(start, "amin"), over_tiles(stop, "amax")
        counts = (last - first).clamp_(min=0)
        offsets = counts.cumsum(0, dtype=torch.int32) - counts
        self.widths = counts.sum(0)
        # From column `offset` of a tile on, its columns are `shift` behind those of the pass.
        self.offsets, self.shifts = offsets.masked_fill(counts == 0, NEVER), first - offsets
        self.bounds = bounds - self.shifts.gather(1, tile_of_row)[:, None]
        # Padding and unused slots lie past the last column that a row of the sequence sees.
        self.limits = stop.unflatten(1, (-1, self.length)).amax((0, 2))[self.planes]

        # The widest run of columns that all rows of a tile see needs no mask.
        left, right = over_tiles(start, "amax"), over_tiles(stop, "amin")
        widest = (right - left).argmax(0, keepdim=True)
        self.cores = torch.cat([(edge - self.shifts).gather(0, widest) for edge in (left, right)]).T.tolist()

        column = first.amin(0).minimum(self.limits - 1).clamp_(min=0).long()
        self.first_rows, height = _runs(one.rows, self.planes, self.tops)
        self.first_columns, width = _runs(one.columns, self.planes, column)
        # How wide each tile can be as a view.
        self.room = width.minimum(self.limits - column) * (
            (height >= self.heights) & ((self.shifts == column) | (counts == 0)).all(0)
        )

    def rows(self, tiles: Tensor, places: Tensor) -> Tensor:
        return _in_order(self.one.rows, self.planes[tiles], places)

    def columns(self, tiles: Tensor, span: slice) -> Tensor:
        columns, (shift, *shifts) = torch.arange(span.start, span.stop), self.shifts[:, tiles, None]
        for other, offset in zip(shifts, self.offsets[1:, tiles, None] if shifts else []):
            shift = other.where(columns >= offset, shift)
        return _in_order(self.one.columns, self.planes[tiles], (columns + shift).minimum(self.limits[tiles, None] - 1))

    def masks(self, tiles: list[int], rows: Tensor | slice, span: slice, whole: bool, dtype: torch.dtype) -> Masks:
        """`rows` are counted through all sequences: `(tiles, height)` of them, or a run for one tile."""
        cores = [self.cores[tile] for tile in tiles]
        bounds = self.bounds[:, :, None, rows] if isinstance(rows, slice) else self.bounds[:, :, rows]
        return masks_of(bounds, (max(left for left, _ in cores), min(right for _, right in cores)), span, whole, dtype)


def masks_of(bounds: Tensor, core: tuple[int, int], span: slice, whole: bool, dtype: torch.dtype) -> Masks:
    """For the columns in `span`, from `(ranges, 2, tiles, rows)` bounds. Every row sees the columns of `core`."""
    width = span.stop - span.start
    left, right = max(0, core[0] - span.start), min(width, core[1] - span.start)
    if right - left == width:
        return Masks([], None)
    if bounds.shape[2] > 1 and torch.equal(bounds[:, :, 1:], bounds[:, :, :-1]):
        bounds = bounds[:, :, :1]
    edges = [slice(0, width)] if whole or right - left < 128 else [slice(0, left), slice(right, width)]
    has_left = left > 0 or len(bounds) > 1
    spans = [
        (x, _mask(bounds, span.start + x.start, x.stop - x.start, has_left, dtype)) for x in edges if x.start < x.stop
    ]
    if left < right:
        return Masks(spans, None)
    empty = spans[0][1].amax(-1) < 0
    return Masks(spans, empty if empty.any() else None)


def _in_order(order: Tensor | None, planes: Tensor, places: Tensor) -> Tensor:
    return places if order is None else take_from(order, planes, places).long()


def _runs(order: Tensor | None, planes: Tensor, places: Tensor) -> tuple[list[int], Tensor]:
    """The token at each place of an order, and for how many places from there tokens follow each other."""
    if order is None:
        return places.tolist(), torch.full_like(places, NEVER)
    places = places + planes % len(order) * order.shape[1]
    ends = pad(order.diff() != 1, (0, 1), value=True).flatten().nonzero()[:, 0]
    return order.take(places).tolist(), ends[torch.searchsorted(ends, places)] + 1 - places


def _mask(bounds: Tensor, first: int, width: int, has_left: bool, dtype: torch.dtype) -> Tensor:
    """Copying a row of a ramp is several times as fast as comparing indices."""
    rising, falling = _ramps(width, dtype)
    masks = []
    for start, stop in (first + width - bounds).clamp_(0, width).flatten(2):
        mask = falling.index_select(0, stop)
        masks.append(mask.add_(rising.index_select(0, start)) if has_left else mask)
    return reduce(torch.maximum, masks).view(-1, 1, bounds.shape[3], width)


def _ramps(width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Row `width - n` of the first hides the columns before `n`, and of the second those from `n` on."""
    ramp, shape = _ramp(dtype), (width + 1, width)
    return ramp.as_strided(shape, (1, 1), 2 * MOST_COLUMNS - width), ramp.as_strided(
        shape, (1, 1), MOST_COLUMNS - width
    )


@cache
def _ramp(dtype: torch.dtype) -> Tensor:
    return torch.tensor([0, -torch.inf, 0], dtype=dtype).repeat_interleave(MOST_COLUMNS)
