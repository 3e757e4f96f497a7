"""Which tiles share a step: those of about one shape, as many as fit the cache.

oneDNN generates code for each new shape, which takes as long as a step. So counts are powers of two and, unless
most tiles have one shape, heights and widths come from short lists. The next length or packing meets the same shapes.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

STEP_COST = 2**18  # the pairs that could be computed in the time that it takes to gather and set up a batch
LANES = 16  # kernels are scalar on what is left past a multiple of this
LOWEST = 32  # a tile with fewer rows takes as long, since reading its keys does
RARE = 4  # fewer tiles than this of one shape are not worth gathering


class Batch(NamedTuple):
    numbers: list[int]  # of its tiles
    height: int
    width: int  # they are padded to this
    is_view: bool = False  # known to be one tile whose rows and columns are runs


def batches(heights: Tensor, widths: Tensor, room: Tensor, heads: int, pairs: int, coarse: bool) -> Iterator[Batch]:
    """One head of a batch has about `pairs`, unless it is a single tile. A tile is a view up to `room` columns."""
    tiles = torch.stack([torch.arange(len(widths)), heights, widths, room])[:, widths > 0]
    if not tiles.numel():
        return
    unit = LANES if heights.max() >= LANES else 1
    # Tiles that reach the last key have a new width at each length.
    follows_length = (tiles[3] == tiles[2]) & (tiles[2] > 256) & coarse
    shapes = tiles[1] << 32 | _round_up(tiles[2], _grain(tiles[2], 4).where(follows_length, unit))
    voters = tiles[1] >= min(int(tiles[1].max()) // 2, LOWEST)  # not the few rows at the end of each sequence
    height, width = divmod(usual := int(shapes[voters].median()), 2**32)
    if 2 * (count := int((is_usual := shapes == usual).sum())) > max(int(voters.sum()), 2):
        numbers, tiles, area = tiles[0, is_usual], tiles[:, ~is_usual], max(height, LOWEST) * width
        # Tiles that follow each other can be a view. That is worth a step, if they are many.
        gaps = (numbers.diff() > 1).nonzero()[:, 0] + 1
        for run in numbers.tensor_split(gaps if count * area * heads > 4 * STEP_COST * len(gaps) else gaps[:0]):
            left = run.tolist()
            while left:
                count = len(left) if len(left) * area * heads < STEP_COST else how_many(height, width, pairs, len(left))
                yield Batch(left[:count], height, width)
                del left[:count]

    numbers, heights, exact, room = tiles
    widths = _round_up(exact, unit)
    if coarse:
        # A large tile is worth code of its own.
        finest = _grain(2 * STEP_COST // (heights * heads), 0).clamp_(max=256)
        widths = _round_up(widths, _grain(widths, 2).minimum(finest))
        widths = widths.where((heights >= LOWEST) | (room != exact), exact)
    _, shape, counts = (heights << 32 | widths).unique(return_inverse=True, return_counts=True)
    cost = heights.clamp(min=LOWEST) * widths * heads
    # Past the last key, a view would have to narrow to an odd width, which only the fused kernel takes.
    is_slight = (cost < 2 * STEP_COST) | (not coarse)
    is_alone = (room >= exact.where(is_slight, widths)) & ((cost >= STEP_COST) | (counts[shape] < RARE))
    # In order, so that a document's keys are still in the cache for its next tile.
    for number, height, width in torch.stack([numbers, heights, widths.minimum(room)], 1)[is_alone].tolist():
        yield Batch([number], height, width, is_view=True)
    rest = sorted(torch.stack([heights, -widths, numbers], 1)[~is_alone].tolist())
    for height, alike in itertools.groupby(rest, key=lambda tile: tile[0]):
        yield from _gathered([(-width, number) for _, width, number in alike], height, heads, pairs)


def how_many(height: int, width: int, pairs: int, most: int) -> int:
    """The power of two, up to `most`, that brings such tiles nearest to a step of `pairs`."""
    # The queries and keys of a small tile take more of the cache than its scores.
    fit = min(4 * pairs // (3 * max(height, LOWEST) * width), 11 * pairs // (4 * (height + 64) * (width + 64)))
    return 1 << max(1, min(most, fit)).bit_length() - 1


def _gathered(tiles: list[tuple[int, int]], height: int, heads: int, pairs: int) -> Iterator[Batch]:
    """From the widest tile down, as many as waste less on padding than another step would cost."""
    before, first, rows = [0, *itertools.accumulate(width for width, _ in tiles)], 0, max(height, LOWEST)
    while first < len(tiles):
        width = tiles[first][0]
        count = how_many(height, width, pairs, len(tiles) - first)
        while (count * width - before[first + count] + before[first]) * rows * heads > STEP_COST:
            count //= 2
        yield Batch(sorted(number for _, number in tiles[first : first + count]), height, width)
        first += count


def _grain(sizes: Tensor, bits: int) -> Tensor:
    """A power of two, at least 32, which leaves `bits` binary digits after a size's first."""
    return torch.pow(2, (sizes.clamp(min=1).float().log2().long() - bits).clamp(min=5))


def _round_up(sizes: Tensor, unit: Tensor | int) -> Tensor:
    return -(-sizes // unit) * unit
