"""List the best keys of one tile in one segment. The counts tell it where to write, so no program waits for another.

Levels are read four to a word, and each instruction works on all four bytes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.triton.picking import spans
from foveate.kernels.triton.picking.spans import BINS, LEVELS, Span
from foveate.kernels.triton.walk import word

ONES = tl.constexpr(0x01010101)
SAMPLES = tl.constexpr(64)  # at a time


class Lists(NamedTuple):
    """Tensors are contiguous. The last four are `Picks`, and `dropped` starts as zeros."""

    levels: Tensor  # not as `Vectors`, whose wide loads would take another layout than the stores
    totals: Tensor  # (batch, heads, tiles, segments, LEVELS) int32: the counts up to the end of each segment
    counts: Tensor
    stride: tl.int32
    samples: tl.int32
    columns: Tensor
    starts: Tensor
    earlier: Tensor
    dropped: Tensor


@triton.jit
def write_lists(span: Span, lists: Lists, TILING: tl.constexpr) -> None:
    entry, segment = (tl.program_id(0) // span.segments).to(tl.int64), tl.program_id(0) % span.segments
    worst, surplus, ties, listed, graded = _shares(lists, span, entry, segment)
    first, length = segment * TILING.segment, spans.row_length(span, TILING)
    own = tl.load(span.owns + 2 * (entry // span.tiles // span.heads * span.tiles + entry % span.tiles)) - first
    row, lanes = lists.levels + entry * length + first, tl.arange(0, TILING.segment // 4)
    earlier, places = listed, 4 * lanes
    if graded:
        words = tl.load(row.to(tl.pointer_type(tl.int32)) + lanes, lanes < (length - first) // 4, LEVELS * ONES)
        # Keys of the worst level are taken from `cut` on. It lies inside at most one of a tile's segments.
        cut, taken = tl.where(surplus > 0, TILING.segment, 0), _below(words, worst + (surplus <= 0))
        if (surplus > 0) & (surplus < ties):
            tied = _below(words, worst + 1) - taken
            cut = _place_of(tied, surplus)
            taken += tied - _before(tied, cut - places)
        columns, ranks = lists.columns + tl.load(lists.starts + entry) + listed, _ranks(taken)
        for byte in tl.static_range(4):
            flags = taken >> 8 * byte & 1
            tl.store(columns + ranks.to(tl.uint32), first + places + byte, flags != 0)
            ranks += flags
        if (own > 0) & (own < TILING.segment):
            earlier += tl.sum(_count(_before(taken, own - places)))

        end = tl.minimum(tl.cdiv(tl.minimum(first + TILING.segment, span.kv_len), lists.stride), lists.samples)
        for start in range(tl.cdiv(first, lists.stride), end, SAMPLES):
            samples = start + tl.arange(0, SAMPLES)
            place = samples * lists.stride - first
            levels = tl.load(row + place, samples < end).to(tl.int32)
            is_dropped = (levels < LEVELS) & (levels >= tl.where(place < cut, worst, worst + 1))
            tl.store(lists.dropped + entry * lists.samples + samples, is_dropped, samples < end)
    tl.store(lists.earlier + entry, earlier, (own >= 0) & (own < TILING.segment))


@triton.jit
def _shares(lists: Lists, span: Span, entry: tl.tensor, segment: tl.tensor) -> Any:
    """The worst level that the tile takes, and how many of its keys are still too many at this segment's start.

    Then how many of them the segment has, how many keys are listed before it, and whether any of its own has a level.
    """
    bins = tl.arange(0, BINS)
    totals, exists = lists.totals + entry * span.segments * LEVELS + bins, bins < LEVELS
    before = tl.load(totals + (segment - 1) * LEVELS, bins < tl.minimum(segment, 1) * LEVELS, 0)
    here = tl.load(totals + segment * LEVELS, exists, 0) - before
    whole, count = tl.load(totals + (span.segments - 1) * LEVELS, exists, 0), tl.load(lists.counts + entry)
    worst = tl.sum((tl.cumsum(whole, 0) < count).to(tl.int32))
    passed = tl.sum(tl.where(bins == worst, before, 0))
    surplus = tl.sum(tl.where(bins <= worst, whole, 0)) - count
    listed = tl.sum(tl.where(bins < worst, before, 0)) + tl.maximum(passed - surplus, 0)
    return worst, surplus - passed, tl.sum(tl.where(bins == worst, here, 0)), listed, tl.max(here) > 0


@triton.jit
def _below(words: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Flags: 1 in each byte that is less than `level`. No byte borrows from the next."""
    return ((63 + level) * ONES - words) >> 6 & ONES


@triton.jit
def _before(flags: tl.tensor, byte: tl.tensor) -> tl.tensor:
    return flags & word(tl.zeros_like(byte), 8 * byte)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return flags * ONES >> 24


@triton.jit
def _ranks(flags: tl.tensor) -> tl.tensor:
    """How many flags the earlier words hold."""
    return tl.cumsum(_count(flags), 0) - _count(flags)


@triton.jit
def _place_of(flags: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Of the flag that has `rank` others before it."""
    # A product by `ONES` is a running sum over the bytes.
    return tl.sum(_count(_below(flags * ONES, tl.minimum(tl.maximum(rank + 1 - _ranks(flags), 0), 5))))
