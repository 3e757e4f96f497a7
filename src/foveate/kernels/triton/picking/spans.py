"""Which tiles and keys a program has, and what their slots alone say of them.

Far from a span's own slots, every tile sees every key and grades it by its score. Only other visits apply masks,
which are an int64 for each tile, with a bit for each key.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import picking
from foveate.kernels.triton.scores import product, tanh
from foveate.kernels.triton.vectors import Vectors, load
from foveate.kernels.triton.walk import unpack, word

LEVELS = tl.constexpr(picking.LEVELS)
BINS = tl.constexpr(32)  # `LEVELS`, up to a power of two
NEAR = tl.constexpr(picking.NEAR)
SCORED = tl.constexpr(2)  # the best level that a score can give
PROBE, SCOUT = tl.constexpr(0), tl.constexpr(1)
HIDDEN = tl.constexpr(picking.HIDDEN)  # unlike an infinity, it can be marked


class Span(NamedTuple):
    """Tensors are contiguous, with the shapes of `Tiles` and `Keys`, and an entry for each sequence."""

    heads: tl.int32
    group: tl.int32
    tiles: tl.int32
    kv_len: tl.int32
    segments: tl.int32
    hulls: Tensor
    owns: Tensor
    ranges: Tensor
    real: Tensor | None
    forced: Tensor | None
    softcap: float | None


class Numbers(NamedTuple):
    """A float32 for each head and key."""

    pointer: Tensor
    batch_stride: tl.int64
    head_stride: tl.int64


class Place(NamedTuple):
    """A program's part of a span. Tiles past the end repeat the last one."""

    sequence: tl.tensor
    head: tl.tensor
    segment: tl.tensor
    first: tl.tensor  # its first slot
    visits: tl.tensor  # 0 if none of its tiles sees the segment
    tiles: tl.tensor  # (height,) like all that follow
    exists: tl.tensor
    entries: tl.tensor  # in a `(batch, heads, tiles)` tensor
    hull: tl.tuple  # start and stop
    own: tl.tuple


@triton.jit
def locate(span: Span, TILING: tl.constexpr) -> Place:
    """Heads come first in the grid, so that those of a group find their keys in the L2 cache."""
    program, blocks = tl.program_id(0), tl.cdiv(span.tiles, TILING.height)
    head, rest = (program % span.heads).to(tl.int64), program // span.heads
    segment, sequence = rest // blocks % span.segments, (rest // blocks // span.segments).to(tl.int64)
    numbers = rest % blocks * TILING.height + tl.arange(0, TILING.height)
    tiles = tl.minimum(numbers, span.tiles - 1)
    hull, own = _edges(span.hulls, sequence * span.tiles + tiles), _edges(span.owns, sequence * span.tiles + tiles)
    first = segment * TILING.segment
    length = tl.max(tl.where((hull[0] < first + TILING.segment) & (hull[1] > first), span.kv_len - first, 0))
    visits = tl.cdiv(tl.minimum(length, TILING.segment), TILING.width)
    entries = (sequence * span.heads + head) * span.tiles + tiles
    return Place(sequence, head, segment, first, visits, tiles, numbers < span.tiles, entries, hull, own)


@triton.jit
def range_of(span: Span, place: Place, ROW: tl.constexpr) -> Any:
    """The slots that each tile's `PROBE` or `SCOUT` sees."""
    return _edges(span.ranges, (place.sequence * 2 + ROW) * span.tiles + place.tiles)


@triton.jit
def plain_slots(span: Span, place: Place, seen: tl.tuple, TILING: tl.constexpr) -> Any:
    """A range of slots less a gap, where all keys are `SCORED` for all tiles and lie within `seen`."""
    start, stop = tl.max(tl.maximum(place.hull[0] + 1, seen[0])), tl.min(seen[1])
    slots = place.first + tl.arange(0, TILING.segment)
    if span.real is not None:
        stop *= tl.min(_flags(span.real, span, place, slots).to(tl.int32))
    if span.forced is not None:
        stop *= 1 - tl.max(_flags(span.forced, span, place, slots).to(tl.int32))
    return start, stop, tl.min(place.own[0]) - NEAR, tl.max(place.own[1]) + NEAR


@triton.jit
def needs_masks(plain: tl.tuple, left: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    start, stop, gap_start, gap_stop = plain
    right = left + TILING.width
    return (left < start) | (right > stop) | ((right > gap_start) & (left < gap_stop))


@triton.jit
def visible(span: Span, place: Place, seen: tl.tuple, left: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """The mask of the real keys within `seen`."""
    mask = _within(seen[0] - left, seen[1] - left)
    if span.real is not None:
        mask &= _flagged(span.real, span, place, left, TILING)
    return mask


@triton.jit
def kinds(span: Span, place: Place, left: tl.tensor, TILING: tl.constexpr) -> Any:
    """The masks of the keys of level 0, of level 1, and of those that are `SCORED`."""
    start, stop, sink = place.own[0] - left, place.own[1] - left, place.hull[0] - left
    own, near = _within(start, stop), _within(start - NEAR, stop + NEAR) | _within(sink, sink + 1)
    if span.forced is not None:
        own |= _flagged(span.forced, span, place, left, TILING)
    seen = visible(span, place, place.hull, left, TILING)
    return seen & own, seen & ~own & near, seen & ~own & ~near


@triton.jit
def where(mask: tl.tensor, x: tl.tensor, other: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    return tl.where(unpack(mask.to(tl.int32), (mask >> 32).to(tl.int32), tl.arange(0, TILING.width)), x, other)


@triton.jit
def keys_at(K: Vectors, span: Span, place: Place, slots: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """`(size, slots)`"""
    return tl.trans(load(K, place.sequence, place.head // span.group, existing(span, slots), TILING.size))


@triton.jit
def guesses_of(
    centroids: tl.tensor, k: tl.tensor, priors: Numbers, span: Span, place: Place, slots: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    prior = tl.load(plane_of(priors, place, place.head) + existing(span, slots))
    # Triton would fold a plain sum into the product, and 3.6 fails on Hopper if a branch is the first to use one.
    return tl.fma(product(centroids, k, None, TILING), 1.0, prior[None, :])


@triton.jit
def scores_of(rows: tl.tensor, k: tl.tensor, span: Span, TILING: tl.constexpr) -> tl.tensor:
    """Of probes or scouts."""
    scores = product(rows, k, None, TILING)
    if span.softcap is not None:
        scores = tanh(scores * (1 / span.softcap)) * span.softcap
    return scores


@triton.jit
def plane_of(numbers: Numbers, place: Place, head: tl.tensor) -> tl.tensor:
    return numbers.pointer + place.sequence * numbers.batch_stride + head * numbers.head_stride


@triton.jit
def row_length(span: Span, TILING: tl.constexpr) -> tl.tensor:
    """Of the levels, which are stored in whole visits."""
    return tl.cdiv(span.kv_len, TILING.width) * TILING.width


@triton.jit
def marked(scores: tl.tensor, marks: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """With one of `COUNT` marks in their last bits, so that a plain maximum also tells which score it is."""
    return (scores.to(tl.int32, bitcast=True) & -COUNT | marks).to(tl.float32, bitcast=True)


@triton.jit
def mark_of(scores: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return scores.to(tl.int32, bitcast=True) & (COUNT - 1)


@triton.jit
def existing(span: Span, slots: tl.tensor) -> tl.tensor:
    """Slots past the end repeat the last one. They lie in no hull."""
    return tl.minimum(slots, span.kv_len - 1)


@triton.jit
def _edges(ranges: tl.tensor, entries: tl.tensor) -> Any:
    return tl.load(ranges + 2 * entries), tl.load(ranges + 2 * entries + 1)


@triton.jit
def _within(start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return word(start - 32, stop - 32).to(tl.int64) << 32 | word(start, stop).to(tl.uint32).to(tl.int64)


@triton.jit
def _flagged(flags: tl.tensor, span: Span, place: Place, left: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, TILING.width)
    return tl.sum(_flags(flags, span, place, left + lanes).to(tl.int64) << lanes)


@triton.jit
def _flags(flags: tl.tensor, span: Span, place: Place, slots: tl.tensor) -> tl.tensor:
    return tl.load(flags + place.sequence * span.kv_len + existing(span, slots))
