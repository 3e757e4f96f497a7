"""Count the keys of every level at once, in binary counters that are laid across words.

Bit `level` of plane `n` is the digit `2 ** n` of a count. A key is the word `1 << level`, and two logical instructions
add two such words to a plane. They leave half as many carries, so all planes together take about two for each key.
"""

from typing import Any

import triton
import triton.language as tl

from foveate.kernels import picking
from foveate.kernels.triton.picking.spans import BINS

THREADS = tl.constexpr(4)  # that share a row of a product. No plane is narrower, so a thread adds only what it holds.
APART = tl.constexpr(picking.LEVELS // 2)  # levels that are read together; a segment has fewer than `2 ** APART` keys
BOTH, LOW = tl.constexpr(2**APART.value + 1), tl.constexpr(2**APART.value - 1)


@triton.jit
def no_counts(TILING: tl.constexpr) -> Any:
    planes = ()
    for digit in tl.static_range(_digits(TILING.segment // THREADS)):
        planes += (tl.full([TILING.height, _width(TILING.width, digit)], 0, tl.int32),)  # type: ignore[assignment]
    return planes


@triton.jit
def count(planes: tl.tuple, levels: tl.tensor) -> Any:
    carries, added = 1 << levels, ()
    for digit in tl.static_range(len(planes)):
        plane, others = planes[digit], 0
        if carries.shape[1] > THREADS:
            carries, others = _halves(carries, digit == 0)
        added += (plane ^ carries ^ others,)  # type: ignore[assignment]
        carries = plane & carries | (plane ^ carries) & others
    return added


@triton.jit
def counts_of(planes: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    """`(tiles, BINS)`. Two levels are read at a time, in two fields of a word."""
    counts, bins = tl.full([TILING.height, BINS], 0, tl.int32), tl.arange(0, BINS)[None, :]
    for level in range(APART):
        pairs = tl.full([TILING.height], 0, tl.int32)
        for digit in tl.static_range(len(planes)):
            pairs += tl.sum(planes[digit] >> level & BOTH, 1) << digit
        counts = tl.where(bins % APART == level, pairs[:, None], counts)
    return tl.where(bins < APART, counts & LOW, counts >> APART)


@triton.jit
def _halves(x: tl.tensor, NEIGHBOURS: tl.constexpr) -> Any:
    """A thread holds two neighbouring columns of a product in every eight."""
    if NEIGHBOURS:
        pairs = tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2])
    else:
        pairs = tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1])
    return tl.split(pairs)


@triton.constexpr_function
def _digits(number: int) -> int:
    return number.bit_length()


@triton.constexpr_function
def _width(width: int, digit: int) -> int:
    return max(width >> digit + 1, THREADS.value)
