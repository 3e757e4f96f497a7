"""Which keys a rank needs from each other. It asks for a few intervals of each chunk, and the owner finds the rows."""

import math
from functools import partial, reduce
from operator import or_

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.distributed.layout import Layout, by_rank
from foveate.distributed.places import Places, unpacked
from foveate.engine.arguments import LONGEST
from foveate.patterns import Blocks, Full, Mask, Pattern, Rule, Swin
from foveate.patterns.base import whole_number
from foveate.patterns.grids import Near
from foveate.patterns.marked import Marked
from foveate.patterns.ranges import FAR, Ranges
from foveate.patterns.tokens import Shape, Tokens
from foveate.planning.counting import count_below

INTERVALS = 4  # of a chunk. Further ones are joined to the last.


def traffic(pattern: Pattern, length: int, ranks: int) -> Tensor:
    """`result[i, j]`: the tokens whose keys and values rank `i` sends to rank `j` in a forward pass, with no padding.

    This follows the schedule of `attention`, and needs no process group.
    """
    if not isinstance(pattern, Pattern):
        raise TypeError(f"traffic counts the keys of a pattern, not of {pattern!r}")
    layout = Layout(whole_number(length, "length", 0), whole_number(ranks, "ranks", 1))
    check_pattern(pattern)
    if length > LONGEST or ranks > 1024:
        raise ValueError(f"traffic takes up to {LONGEST:,} tokens and 1,024 ranks, not {length:,} and {ranks:,}")
    batch, heads = (max(sizes) for sizes in zip(*(leaf.own_planes() for leaf in pattern.leaves())))
    pattern.planes(Shape(batch, heads, length, length))
    shards = [unpacked(layout, rank, torch.device("cpu")) for rank in range(ranks)]
    asked = torch.stack([Needs(pattern, *shard).requests() for shard in shards], 1)
    counts = [requested(pattern, places, requests).sum(1) for (places, _), requests in zip(shards, asked)]
    return torch.stack(counts).fill_diagonal_(0)


def check_pattern(pattern: Pattern) -> None:
    for leaf in pattern.leaves():
        if isinstance(leaf, Mask | Rule):
            raise ValueError(f"fv.distributed cannot honour {type(leaf).__name__}, which does not tell what it reaches")


class Needs:
    """A superset of what a rank's queries see, as counts. Tensors are `(batch or 1, kinds, ranges, queries)`.

    The kinds of keys are the plain and, if the pattern has global tokens, the marked.
    """

    def __init__(self, pattern: Pattern, places: Places, edges: Tensor) -> None:
        batch = max(len(edges), *(leaf.own_planes()[0] for leaf in pattern.leaves()))
        self.edges, self.chunks = edges.expand(batch, -1).contiguous(), edges.shape[1] - 1
        kinds = [False, True][: 1 + bool(_marked(pattern))]
        bounds = [_bounds(pattern, places, marked).expand(-1, batch, -1, -1) for marked in kinds]
        ranges = max(x.shape[2] for x in bounds)
        start, stop = torch.stack([pad(x, (0, 0, 0, ranges - x.shape[2])) for x in bounds], 2)
        self.start, self.stop = start.where(start < stop, FAR), stop.where(start < stop, 0)
        # The first and last chunk of each range. An empty one ends before it starts.
        self.first, self.last = (
            torch.searchsorted(self.edges, x.flatten(1), right=True).view(x.shape) - 1
            for x in (self.start, self.stop - 1)
        )

    def requests(self) -> Tensor:
        """`(ranks, 2, batch or 1, kinds, intervals)`: the starts and stops that each rank is asked for."""
        shape = *self.start.shape[:3], self.chunks + 1
        # A chunk's interval runs from the least start of the ranges that end in or after it, and likewise to a stop.
        start = self.start.new_full(shape, FAR).scatter_reduce_(3, self.last + 1, self.start, "amin")
        stop = self.stop.new_zeros(shape).scatter_reduce_(3, self.first, self.stop, "amax")
        start = start[..., 1:].flip(3).cummin(3).values.flip(3).maximum(self.edges[:, None, None, :-1])
        stop = stop[..., :-1].cummax(3).values.minimum(self.edges[:, None, None, 1:])
        # With the starts negated, joining intervals is one maximum.
        bounds = torch.stack([-start, stop]).where(start < stop, -FAR)
        bounds = pad(bounds, (0, 0, 0, INTERVALS), value=-FAR)
        bounds = torch.cat([bounds[..., : INTERVALS - 1, :], bounds[..., INTERVALS - 1 :, :].amax(3, keepdim=True)], 3)
        return by_rank(bounds.abs().movedim(4, 0)).movedim(1, 4).flatten(4)

    def askers(self, chunks: tuple[int, int]) -> Tensor:
        """`(queries,)` bool: those that may see a key in these chunks."""
        front, back = ((self.first <= chunk) & (chunk <= self.last) for chunk in chunks)
        return (front | back).flatten(0, 2).any(0)


def requested(pattern: Pattern, places: Places, requests: Tensor) -> Tensor:
    """`(ranks, tokens)` bool: the rows that each rank has asked for, in any sequence of the batch."""
    ranks, _, batch, kinds, intervals = requests.shape
    size = places.slot.shape[1]
    counts, bounds = places.count.expand(batch, -1).contiguous(), requests.permute(2, 1, 3, 0, 4).contiguous()
    rows = torch.searchsorted(counts, bounds.flatten(1)).view(-1, intervals)
    started, stopped = count_below(rows, size)[:, 1:].view(batch, 2, kinds, ranks, size).unbind(1)
    inside = started > stopped
    wanted = inside[:, 0]
    for leaf in _marked(pattern):
        wanted = wanted | inside[:, 1] & leaf.marks(places.tokens)[:, None]
    return (wanted & places.real.bool()[:, None]).any(0)


def _marked(pattern: Pattern) -> list[Marked]:
    return [leaf for leaf in pattern.leaves() if isinstance(leaf, Marked)]


def _bounds(pattern: Pattern, places: Places, of_marked: bool) -> Tensor:
    """`(2, batch or 1, ranges, queries)` counts."""
    if not places.slot.numel():
        return places.slot.new_empty(2, 1, 1, 0)
    # A padded query has no position, unless the pattern reads none.
    real = places.real if any(leaf.positional for leaf in pattern.leaves()) else 1
    queries = places.tokens._replace(position=places.position * real)
    # Lanes only thin out a part, except that a grid's windows also end within a few of its rows.
    parts = [
        part & Near(lanes.size[0] * math.prod(lanes.grid[1:])) if isinstance(lanes, Swin) else part
        for lanes, part in pattern.by_lanes().items()
    ]
    if batches := [leaf.own_planes()[0] for leaf in _marked(pattern)]:
        queries = queries.map(lambda x: x.expand(max(len(x), *batches), -1))
    ranges = reduce(or_, parts).replace(partial(_Roughly, of_marked)).reach(queries)
    bounds = torch.stack([ranges.start, ranges.stop]).clamp(min=0).minimum(places.length * real) + places.origin
    return bounds.transpose(1, 2)


class _Roughly(Pattern):
    """A leaf whose reach, in positions, holds for all heads and for one kind of keys."""

    __match_args__ = ("of_marked", "leaf")

    def __init__(self, of_marked: bool, leaf: Pattern) -> None:
        self.of_marked, self.leaf = of_marked, leaf

    def reach(self, queries: Tokens) -> Ranges:
        leaf, position = self.leaf, queries.position
        if isinstance(leaf, Marked):
            if self.of_marked:
                return Full().reach(queries)
            return Ranges.between(0, (leaf.marks(queries) & leaf.mutual).int() * FAR, position)
        if isinstance(leaf, Blocks):
            leaf = type(leaf)(leaf.layout.to(position.device)[None].flatten(0, -3).any(0), leaf.size)
        ranges = leaf.reach(queries)
        if not leaf.reaches_slots:
            return ranges
        # Padding only brings a key nearer in positions than it is in slots.
        before, after = (queries.slot - ranges.start.amin(0)).clamp(min=0), ranges.stop.amax(0) - queries.slot
        return Ranges.between(position - before, position + after.clamp(min=0), position)
