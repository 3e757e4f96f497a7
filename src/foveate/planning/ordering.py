"""Reorder queries and keys until a pattern is dense.

Tokens are sorted by their marks (global or not), then by their lane (a stride's residue, a grid's window), then by
position. Between one group of queries and one group of keys, marks and lanes have a fixed answer. What is left of the
pattern there is a few ranges for each query.
"""

from collections.abc import Sequence
from functools import partial, reduce
from operator import or_

import torch
from torch import Tensor

from foveate.patterns.base import Full, Lanes, Nothing, Pattern
from foveate.patterns.marked import Marked
from foveate.patterns.ranges import Ranges
from foveate.patterns.tokens import Tokens
from foveate.planning.counting import count_below, take
from foveate.planning.packing import Numbering
from foveate.planning.plan import RangePass

MOST_MARKS = 4  # groups double with each


class Ordering:
    """The orders of one pass."""

    def __init__(self, numbering: Numbering, lanes: Lanes, patterns: Sequence[Pattern]) -> None:
        leaves = [leaf for pattern in patterns for leaf in pattern.leaves()]
        self.marked = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Marked)))
        if len(self.marked) > MOST_MARKS:
            raise ValueError(
                f"a pattern may hold {MOST_MARKS} different sets of global tokens, not {len(self.marked)}: "
                "list their positions in one Global"
            )
        self.lanes, self.kv_len = lanes, numbering.key_rank.shape[1]
        self.span = (numbering.whole or self.kv_len) + 1  # above every rank
        self.key_groups = 2 ** len(self.marked)
        self.query_groups = self.key_groups if any(leaf.mutual for leaf in self.marked) else 1
        self.rows: Tensor | None = None
        self.columns: Tensor | None = None
        self.query_group: Tensor | None = None
        self.seats: Tensor | None = None  # the column of each key, where that is not its place in `key_labels`
        self.numbering = numbering
        if lanes.count > 1 or self.marked or numbering.real_keys is not None:
            self._sort()

    def bounds(self, pattern: Pattern, without: Pattern, rows: slice = slice(None)) -> Tensor:
        """`(batch, ranges, 2, rows)`: the columns that `pattern` may reach and `without` does not."""
        numbering = self.numbering
        queries = numbering.queries.map(lambda x: x[:, rows])
        start, stop, origin = (
            x[:, rows] if isinstance(x, Tensor) and x.shape[1] > 1 else x
            for x in (numbering.start, numbering.stop, numbering.origin)
        )
        assert isinstance(start, Tensor) and isinstance(stop, Tensor)

        def reach(query_group: int, key_group: int) -> Ranges:
            decide = partial(self._decide, query_group, key_group, origin)
            seen, hidden = pattern.replace(decide), without.replace(decide)
            if isinstance(hidden, Full):
                seen = hidden = Nothing()
            ranges = seen.reach(queries).clamp(start, stop)
            return ranges if isinstance(hidden, Nothing) else ranges & ~hidden.reach(queries).clamp(start, stop)

        found = []
        for key_group in range(self.key_groups):
            ranges = reach(0, key_group)
            for query_group in range(1, self.query_groups):
                assert self.query_group is not None
                ranges = _where(self.query_group[:, rows] == query_group, reach(query_group, key_group), ranges)
            ranks = torch.stack([ranges.start, ranges.stop], 1).movedim(2, 0)
            if isinstance(origin, Tensor):
                ranks = ranks + origin[:, None, None]
            found.append(self._to_columns(ranks, key_group, queries, rows))
        return found[0].contiguous() if len(found) == 1 else torch.cat(found, 1)

    def transpose(self, bounds: Tensor) -> RangePass:
        """Within a group of queries no bound falls, so the rows that see a column are those between two counts."""
        batch, _, _, q_len = bounds.shape
        span, groups = self.kv_len + 1, self.query_groups
        edges = bounds.flip(2).long()
        if self.query_group is not None:
            edges = (edges + self.query_group[:, None, None] * span).clamp(max=groups * span)
        counts = count_below(edges.view(-1, q_len), groups * span)[:, 1:]
        counts = counts.unflatten(1, (groups, span))[..., :-1].unflatten(0, (batch, -1, 2))
        return RangePass(self.columns, self.rows, counts.transpose(2, 3).flatten(1, 2).contiguous())

    def _decide(self, query_group: int, key_group: int, origin: Tensor | int, leaf: Pattern) -> Pattern:
        if not isinstance(leaf, Marked):
            return _InPositions(leaf, self.numbering, origin) if leaf.reaches_slots else leaf
        # Marked keys and marked queries have the most work. The kernels start at the first keys and the last queries.
        marks = ~key_group | (query_group if leaf.mutual else 0)
        return Full() if marks >> self.marked.index(leaf) & 1 else Nothing()

    def _marks(self, tokens: Tokens, *, mutual_only: bool) -> Tensor:
        bits = (x.marks(tokens).long() << bit for bit, x in enumerate(self.marked) if x.mutual or not mutual_only)
        return reduce(or_, bits, torch.zeros_like(tokens.position, dtype=torch.long))

    def _label(self, group: Tensor | int, tokens: Tokens, of_queries: bool) -> Tensor:
        return group * self.lanes.count + self.lanes.lane(tokens, of_queries).long()

    def _sort(self) -> None:
        numbering = self.numbering
        key_group = self.key_groups - 1 - self._marks(numbering.keys, mutual_only=False)
        query_group = self._marks(numbering.queries, mutual_only=True)
        # Padding forms a last group.
        if numbering.real_keys is not None:
            key_group = key_group.where(numbering.real_keys, self.key_groups)
        if numbering.real_queries is not None:
            query_group = query_group.where(numbering.real_queries, self.query_groups)
        key_label = self._label(key_group, numbering.keys, False)
        self.key_labels, columns = (key_label * self.span + numbering.key_rank).sort(stable=True)
        order = _order(self._label(query_group, numbering.queries, True), self.lanes.seat(numbering.queries))
        if (seats := self.lanes.seat(numbering.keys)) is not None:
            seated = _order(key_label, seats)
            self.seats, columns = take(seated.argsort(), columns).int(), seated

        def sort(x: Tensor) -> Tensor:
            return x if x.shape[1] == 1 else take(x, order)

        self.rows, self.columns = order.int(), columns.int()
        self.query_group = take(query_group, order)
        self.numbering = numbering._replace(
            queries=numbering.queries.map(lambda x: take(x, order)),
            origin=sort(numbering.origin) if isinstance(numbering.origin, Tensor) else 0,
            start=sort(numbering.start),
            stop=sort(numbering.stop),
        )

    def _to_columns(self, ranks: Tensor, key_group: int, queries: Tokens, rows: slice) -> Tensor:
        has_gaps = self.numbering.whole > 0
        if self.query_group is None:
            return _places(self.numbering.key_rank, ranks) if has_gaps else ranks
        # With one group and one lane, the real keys are in order, and a key's column is its rank.
        if self.lanes.count > 1 or self.marked or has_gaps:
            labels = self._label(key_group, queries, True)[:, None, None] * self.span + ranks
            keys = self.key_labels.squeeze(0)
            ranks = torch.searchsorted(keys, labels.flatten(1).contiguous(), out_int32=True).view(labels.shape)
        if self.seats is not None:
            start, stop = ranks.unbind(2)
            first, last = (self.seats[0, x.clamp(0, self.kv_len - 1)] for x in (start, stop - 1))
            ranks = torch.stack([first, (last + 1).where(start < stop, first)], 2)
        return ranks.where(self.query_group[:, None, None, rows] < self.query_groups, self.kv_len)


class _InPositions(Pattern):
    """A pattern that reaches slots, as the positions of the real keys in them."""

    __match_args__ = ("pattern", "numbering", "origin")

    def __init__(self, pattern: Pattern, numbering: Numbering, origin: Tensor | int) -> None:
        self.pattern, self.numbering, self.origin = pattern, numbering, origin

    def reach(self, queries: Tokens) -> Ranges:
        slots, key_rank, has_gaps = self.pattern.reach(queries), self.numbering.key_rank, self.numbering.whole > 0
        ranks = torch.cat([key_rank, key_rank[:, -1:] + 1], 1)

        def rank(slot: Tensor) -> Tensor:
            index = _places(self.numbering.keys.slot, slot) if has_gaps else slot.clamp(0, key_rank.shape[1])
            return torch.stack([take(ranks, x.long()) for x in index])

        origin = self.origin if has_gaps else rank(queries.slot[None]) - queries.position
        return Ranges(rank(slots.start) - origin, rank(slots.stop) - origin)


def _places(rising: Tensor, values: Tensor) -> Tensor:
    """How many entries of `rising`, whose rows are all the same, are below each value."""
    return torch.searchsorted(rising[0].contiguous(), values.contiguous(), out_int32=True)


def _order(labels: Tensor, seats: Tensor | None) -> Tensor:
    if seats is None:
        return labels.argsort(stable=True)
    order = seats.argsort(stable=True)
    return take(order, take(labels, order).argsort(stable=True))


def _where(condition: Tensor, chosen: Ranges, other: Ranges) -> Ranges:
    count = max(len(chosen), len(other))

    def filled(ranges: Ranges) -> list[Tensor]:
        empty = ranges.stop[-1:].expand(count - len(ranges), -1, -1)
        return [torch.cat([edge, empty]) for edge in (ranges.start, ranges.stop)]

    return Ranges(*(torch.where(condition, *edges) for edges in zip(filled(chosen), filled(other))))
