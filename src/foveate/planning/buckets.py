"""Plans for keys that are chosen by bucket. Every size follows from the call's shape, so nothing waits for the device.

Sorted by bucket and then by position, the keys of a query are one range, and neither of its bounds ever falls. So the
first round is a range pass. A later round is listed, with the pairs of earlier rounds cleared from its bit masks.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.patterns.base import Pattern, immutable
from foveate.patterns.tokens import Shape
from foveate.planning.counting import count_below
from foveate.planning.packing import Numbering, Packing, number
from foveate.planning.plan import TILE, ListedPass, Pass, Plan, RangePass

FEW = 4  # queries are few where there are more keys than this for each


class _Sorted(NamedTuple):
    """Queries or keys. The tensors are `(rounds, planes, tokens)`, and a plane is a key head of a sequence."""

    own: Tensor  # each token's bucket
    order: Tensor  # the token at each place
    buckets: Tensor  # the bucket at each place

    @staticmethod
    def of(buckets: Tensor, real: Tensor | None, padding: int) -> "_Sorted":
        own = (buckets if real is None else buckets.where(real[:, None], padding)).flatten(1, 2).long()
        planes = torch.arange(own.shape[:2].numel(), device=own.device).view(len(own), -1, 1)
        # One long sort is a radix sort, and several times as fast as many short ones.
        order = own.add(planes, alpha=padding + 1).flatten().argsort(stable=True).view_as(own)
        order.sub_(planes, alpha=own.shape[2])
        return _Sorted(own, order, own.gather(2, order))

    def only(self, kept: Tensor, padding: int) -> "_Sorted":
        """With all but the `kept` places turned into padding."""
        own = torch.empty_like(self.own).scatter_(2, self.order, self.buckets.where(kept, padding))
        return _Sorted.of(own[:, None], None, padding)


@immutable
class Buckets(Pattern):
    """In each round, a query sees the `window` nearest keys of its bucket and document. Ties go to the earlier key.

    Each head has an order of its own, so the call must have one head, and a sequence for each key head. Its rows are
    the queries of a group, token by token. Its packing stays that of the whole sequences.
    """

    queries: Tensor  # (rounds, batch, kv_heads, q_len * group) buckets
    keys: Tensor  # (rounds, batch, kv_heads, kv_len)
    count: int  # of buckets
    group: int
    window: int
    causal: bool

    def plan(self, packing: Packing, shape: Shape, transposed: bool) -> Plan:
        whole = Shape(self.keys.shape[1], 1, shape.q_len // self.group, shape.kv_len)
        numbering = number(packing, whole, self.keys.device, positional=True)
        real = None if numbering.real_queries is None else numbering.real_queries.repeat_interleave(self.group, 1)
        # Padded queries and padded keys have a bucket each, after all others.
        queries = _Sorted.of(self.queries, real, self.count + 1)
        keys = _Sorted.of(self.keys, numbering.real_keys, self.count)
        window = min(self.window, shape.kv_len)
        start, stop = self._ranges(queries, keys, numbering, window)
        if shape.q_len > 1 and FEW * whole.q_len < shape.kv_len:
            # The ranges of a few queries lie far apart, and their tile would read every key in between.
            seen = torch.lt(*_transpose(start, stop, shape.kv_len))
            places = pad(seen.cumsum(2), (1, 0))
            keys, start, stop = keys.only(seen, self.count), places.gather(2, start), places.gather(2, stop)

        # A tile of queries reads a window more than its share of the keys, and its last visit may be short.
        visits = -(-shape.kv_len // TILE) + -(-shape.q_len // TILE) * (-(-window // TILE) + 1)
        backward = self._passes(keys, queries, *_transpose(start, stop, shape.kv_len), visits) if transposed else []
        return Plan(shape, self._passes(queries, keys, start, stop, visits), backward)

    def _ranges(self, queries: _Sorted, keys: _Sorted, numbering: Numbering, window: int) -> tuple[Tensor, Tensor]:
        """The first place and the last + 1 of each query's keys."""
        _, batch, kv_heads, kv_len = self.keys.shape

        def codes(buckets: Tensor, tokens: Tensor, ranks: Tensor) -> Tensor:
            """These rise along an order."""
            ranks = ranks[:, None].expand(len(tokens), batch, kv_heads, -1)
            return ranks.gather(3, tokens.view(*ranks.shape[:3], -1)).flatten(1, 2).add(buckets, alpha=kv_len + 1)

        key_codes, tokens = codes(keys.buckets, keys.order, numbering.key_rank), queries.order // self.group

        def query_codes(position: Tensor) -> Tensor:
            return codes(queries.buckets, tokens, numbering.origin + position.clamp(min=0))

        position, length = numbering.queries.position, numbering.queries.length
        first = torch.searchsorted(key_codes, query_codes(torch.zeros_like(position)))
        stop = torch.searchsorted(key_codes, query_codes((position + 1).minimum(length) if self.causal else length))
        start = stop - window
        if not self.causal:
            # A window moves on while the key that would enter is nearer than the one that would leave.
            middles = key_codes[..., :-window] + key_codes[..., window:]
            start = start.minimum(torch.searchsorted(middles, 2 * query_codes(position)))
        start = start.maximum(first)
        return start, stop.minimum(start + window)

    def _passes(self, rows: _Sorted, columns: _Sorted, start: Tensor, stop: Tensor, visits: int) -> list[Pass]:
        """Given each row's range of places, and the most visits that a plane can need."""
        bounds = torch.stack([start[0], stop[0]], 1)[:, None].int()
        passes: list[Pass] = [RangePass(rows.order[0].int(), columns.order[0].int(), bounds)]
        # What a round has found, in terms that hold in any order: the columns of a bucket between two indices.
        order, last = columns.order[:-1], columns.order.shape[2] - 1
        lowest = order.gather(2, start[:-1].clamp(max=last))
        beyond = (order.gather(2, (stop[:-1] - 1).clamp_(min=0)) + 1).where(start[:-1] < stop[:-1], 0)
        found = torch.stack([lowest, beyond])
        found = torch.empty_like(found).scatter_(3, rows.order[:-1].expand_as(found), found)
        for now in range(1, len(start)):
            order = rows.order[now]
            listing = _Listing(start[now], stop[now], columns.order[now], visits)
            seen = listing.between(start[now], stop[now])
            codes, base = columns.order[now] + columns.buckets[now] * (last + 2), rows.buckets[now] * (last + 2)
            for before in range(now):
                places = (torch.searchsorted(codes, base + index.gather(1, order)) for index in found[:, before])
                alike = listing.alike(rows.own[before].gather(1, order), columns.own[before], self.count + 2)
                seen &= alike.bitwise_and_(listing.between(*places)).bitwise_not_()
            passes.append(listing.as_pass(order, seen))
        return passes


class _Listing:
    """The visits that cover `(planes, rows)` ranges of places. A mask is `(visits, TILE)`: 64 bits for each row."""

    def __init__(self, start: Tensor, stop: Tensor, order: Tensor, visits: int) -> None:
        (planes, length), sees = order.shape, start < stop
        first = length - _tiles((length - start) * sees).amax(1)
        end = _tiles(stop * sees).amax(1)
        counts = ((end - first).clamp_(min=0) + TILE - 1) // TILE
        stops = counts.cumsum(0)
        starts = stops - counts
        self.spans = torch.stack([starts, starts, stops, starts], 1).view(planes, 1, -1, 4).int()
        # Spare visits fall to the last tile, whose span leaves them out.
        self.visits = torch.arange(planes * visits, device=order.device)
        self.tiles = torch.searchsorted(stops, self.visits, right=True).clamp_(max=len(stops) - 1)
        self.left = (first[self.tiles] + (self.visits - starts[self.tiles]) * TILE)[:, None]
        self.lanes = torch.arange(TILE, device=order.device)
        # Lanes past the end repeat the last column, since the next may be padding.
        places = (self.left + self.lanes).minimum((end[self.tiles, None] - 1).clamp_(min=0))
        self.offsets = self.tiles[:, None] // self.spans.shape[2] * length
        self.columns = order.take(places.add_(self.offsets))

    def between(self, start: Tensor, stop: Tensor) -> Tensor:
        """The mask of each row's range of places."""
        low, high = (-1 << self._by_visit(x).sub_(self.left).clamp_(0, TILE) for x in (start, stop))
        return low.bitwise_and_(high.bitwise_not_())

    def alike(self, of_rows: Tensor, of_columns: Tensor, count: int) -> Tensor:
        """The mask of the columns in each row's bucket, by way of a word for each bucket: no pair is looked at."""
        buckets = of_columns.take(self.columns + self.offsets)
        words = buckets.new_zeros(len(buckets), count).scatter_add_(1, buckets, (1 << self.lanes).expand_as(buckets))
        return words.gather(1, self._by_visit(of_rows))

    def as_pass(self, rows: Tensor, mask: Tensor) -> ListedPass:
        bits = mask.view(torch.int32).view(-1, TILE, 2).mT.contiguous()
        return ListedPass(rows.int(), self.columns.int().flatten(), self.spans, self.visits.int() * TILE, bits)

    def _by_visit(self, x: Tensor) -> Tensor:
        return _tiles(x).index_select(0, self.tiles)


def _transpose(start: Tensor, stop: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Each column's range of rows: after those that stop by it, and up to the last that starts by it."""
    ranges = count_below(torch.stack([stop, start]).flatten(0, 2), length)[:, 1:].long().view(2, *start.shape[:2], -1)
    return ranges[0], ranges[1]


def _tiles(x: Tensor) -> Tensor:
    """`(planes, rows)` as `(planes * tiles, TILE)`, padded with zeros."""
    return pad(x, (0, -x.shape[1] % TILE)).view(-1, TILE)
