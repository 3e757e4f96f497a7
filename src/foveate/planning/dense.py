"""A plan spelled out pair by pair, for calls so small that this is cheaper than tiles."""

import torch
from torch import Tensor

from foveate.planning.counting import expand_counts
from foveate.planning.plan import TILE, ListedPass, Pass, RangePass


def count_pairs(passes: list[Pass], rows: int, columns: int) -> Tensor:
    """`(batch or 1, heads or 1, rows, columns)` uint8: how often the passes visit each pair, which is never twice."""
    counts = [_of_ranges(one, columns) for one in passes if isinstance(one, RangePass)]
    counts += [_of_lists(one, rows, columns) for one in passes if isinstance(one, ListedPass)]
    return sum(counts[1:], counts[0])


def unpack_bits(words: Tensor, octets: Tensor) -> Tensor:
    """Spell out the last axis of contiguous `words`, with the 8 values that `octets` holds for each byte."""
    return octets.index_select(0, words.view(torch.uint8).flatten().int()).view(*words.shape[:-1], -1)


def _of_ranges(one: RangePass, columns: int) -> Tensor:
    bounds, place = one.bounds, torch.arange(columns, dtype=torch.int32, device=one.bounds.device)[None]
    if one.rows is not None and one.columns is not None:
        bounds, place = bounds.take_along_dim(one.rows.argsort()[:, None, None], 3), one.columns.argsort().int()
    start, stop = bounds[..., None].unbind(2)
    return ((place[:, None, None] >= start) & (place[:, None, None] < stop)).sum(1, keepdim=True, dtype=torch.uint8)


def _of_lists(one: ListedPass, rows: int, columns: int) -> Tensor:
    batch, heads, tile_count, _ = one.spans.shape
    first, middle, stop, first_mask = one.spans.view(-1, 4).long().unbind(1)
    tile, place = expand_counts(stop - first)
    visit, lane = first[tile] + place, torch.arange(TILE, device=tile.device)
    is_masked = visit >= middle[tile]
    words = one.bits[(visit - middle[tile] + first_mask[tile]) * is_masked].where(is_masked[:, None, None], -1)
    seen = (words.mT[..., None] >> lane[:32] & 1).flatten(2)
    plane, row = tile[:, None] // tile_count, tile[:, None] % tile_count * TILE + lane
    row, column = one.rows[plane // heads, row.clamp(max=rows - 1)], one.columns[one.visits[visit, None] + lane]
    counts = seen.new_zeros(batch * heads, rows, columns)
    counts.index_put_((plane[..., None], row[..., None], column[:, None]), seen, accumulate=True)
    return counts.view(batch, heads, rows, columns).byte()
