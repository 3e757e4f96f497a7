"""Seat the rows that chose a block together, in tiles that see nothing else. A row has a seat for each choice.

Sizes follow from shapes alone, so nothing waits for the device, and no row's arithmetic depends on another's choice.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from foveate.methods.learned.division import Division, bit_masks, largest
from foveate.planning import TILE, ListedPass, Pass, Plan, RangePass, Shape

CHOICES_AT_ONCE = 2**16  # at least


class Choice(NamedTuple):
    """Queries may share a line of choices."""

    numbers: Tensor  # (batch, heads, lines, slots) of blocks within a document; those beyond a query's reach are void
    lines: Tensor  # (batch or 1, q_len) the line of each query


class Seating(NamedTuple):
    """A span of rows in some heads. To the engine, each of their key heads is a sequence with one head."""

    at: tuple[slice, slice, slice]  # its part of a query's tensor
    kv_heads: slice
    lines: Tensor  # (batch, heads, rows, slots) the line of each choice
    seats: Tensor  # (batch, heads, rows, slots) the seat of each choice; a void one has a seat that sees no key
    sitters: Tensor  # (planes * seats,) the row in each seat; an empty one repeats a row
    taken: Tensor  # (planes, 1, seats)
    visits: Tensor  # (planes, tiles) how many each tile of seats makes
    plan: Plan

    def seated(self, x: Tensor) -> Tensor:
        """From `(batch, heads, q_len, ...)` to `(planes, 1, seats, ...)`."""
        return x[self.at].flatten(0, 2).index_select(0, self.sitters).unflatten(0, self.taken.shape)

    def summed(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """The reverse: each row's sum over its seats, with no atomics."""
        weights = None if weights is None else weights.flatten(0, 2).to(x.dtype)
        sums = embedding_bag(self.seats.flatten(0, 2), x.flatten(0, 2), mode="sum", per_sample_weights=weights)
        return sums.unflatten(0, self.seats.shape[:3])

    def planes(self, x: Tensor) -> Tensor:
        """Of the keys or the values."""
        return x[:, self.kv_heads].flatten(0, 1)[:, None]


def seatings(choice: Choice, division: Division, kv_heads: int, transposed: bool = False) -> Iterator[Seating]:
    """Span by span, so that memory does not grow with the choices of a row."""
    (batch, heads, _, slots), q_len, kv_len = choice.numbers.shape, choice.lines.shape[1], division.order.shape[1]
    group = heads // kv_heads
    # The CPU wants a span in its cache, and a GPU few launches. Each block should have rows enough for a tile.
    most = max(CHOICES_AT_ONCE, 0 if choice.lines.is_cpu else 2 * batch * heads * q_len) // batch
    height = min(q_len, max(1, max(most, 2 * kv_len) // (group * slots)))
    breadth = max(1, most // (group * slots * height))
    columns = division.columns()
    for head in range(0, kv_heads, breadth):
        for top in range(0, q_len, height):
            at = slice(None), slice(head * group, (head + breadth) * group), slice(top, top + height)
            numbers = choice.numbers[at[:2]]
            lines, first, reach = (x[:, None, at[2], None] for x in (choice.lines, division.first, division.reach))
            lines = lines.expand(batch, numbers.shape[1], -1, slots)
            numbers = numbers.gather(2, lines)
            is_valid = numbers < reach
            width = max(
                1, largest(is_valid.flatten(0, 2).any(0) * torch.arange(1, slots + 1, device=lines.device), slots)
            )
            blocks = (numbers + first).where(is_valid, division.starts.shape[1])[..., :width]
            rest = _seat(blocks, group, division, columns, transposed)
            yield Seating(at, slice(head, head + breadth), lines[..., :width], *rest)


def _seat(
    blocks: Tensor, group: int, division: Division, columns: Tensor, transposed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Plan]:
    """`blocks` are places in the division, or one past its last for a void choice."""
    (batch, heads, _, slots), count, device = blocks.shape, division.starts.shape[1], blocks.device
    planes, kv_len = batch * heads // group, division.order.shape[1]
    choices = blocks.numel() // planes
    # Each block may leave one tile partly empty. The last tile is always spare.
    tiles = min(choices, choices // TILE + count) + 1

    def upto(stop: int) -> Tensor:
        return torch.arange(stop, device=device)

    def by_plane(x: Tensor) -> Tensor:
        return x.expand(batch, -1).repeat_interleave(heads // group, 0)

    bases = upto(planes)[:, None] * (count + 1)
    labels, order = (blocks.reshape(planes, choices) + bases).flatten().int().sort(stable=True)
    edges = torch.searchsorted(labels, (bases + upto(count + 1)).int())
    rows = edges.diff()
    heights = -(-rows // TILE)
    stops = heights.cumsum(1)
    tops = (stops - heights) * TILE
    block = torch.searchsorted(stops, upto(tiles).repeat(planes, 1), right=True)
    is_used, block = block < count, block.clamp(max=count - 1)
    places = (upto(tiles) * TILE - tops.gather(1, block))[..., None] + upto(TILE)
    last = rows.gather(1, block)[..., None] - 1
    taken = (places <= last).view(planes, 1, -1)
    sitters = order[(edges.gather(1, block)[..., None] + places.minimum(last)).flatten()]
    seats = order.new_full((len(order) + 1,), len(sitters) - 1)
    seats.scatter_(0, sitters.where(taken.flatten(), len(order)), upto(len(sitters)))

    starts, sizes, parts = by_plane(division.starts), by_plane(division.sizes), -(-division.block // TILE)
    size, first = sizes.gather(1, block) * is_used, upto(planes * tiles).view(planes, tiles) * parts
    counts = -(-size // TILE)
    # Mask `n` shows the first `n` columns, which is all that the last visit of a block needs.
    spans = torch.stack([first, first + size // TILE, first + counts, size % TILE], 2)
    lefts = starts.gather(1, block) + by_plane(upto(len(columns))[:, None] * columns.shape[1])
    visits = (lefts[..., None] + upto(parts) * TILE).flatten()
    bits = bit_masks(first.new_zeros(1), upto(TILE)[:, None].expand(-1, TILE))
    in_order = upto(tiles * TILE).int().expand(planes, -1)
    forward = ListedPass(in_order, columns.flatten(), spans[:, None].int(), visits.int(), bits)

    backward: list[Pass] = []
    if transposed:
        ranks = upto(kv_len).repeat(planes, 1)
        block = torch.searchsorted(starts + sizes, ranks, right=True).clamp_(max=count - 1)
        start, past = tops.gather(1, block), ranks - starts.gather(1, block)
        stop = start + rows.gather(1, block) * ((past >= 0) & (past < sizes.gather(1, block)))
        backward.append(RangePass(by_plane(division.order), None, torch.stack([start, stop], 1)[:, None].int()))
    plan = Plan(Shape(planes, 1, tiles * TILE, kv_len), [forward], backward)
    return seats[:-1].view(blocks.shape), sitters // slots, taken, counts, plan
