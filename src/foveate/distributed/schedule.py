"""What a rank sends and computes, round by round. The ranks work it out together, and keep it for the next call."""

import math
from collections import deque
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from foveate import kernels
from foveate.distributed.places import Places, locate
from foveate.distributed.ring import Ring
from foveate.distributed.routes import Needs, requested
from foveate.patterns import Pattern
from foveate.patterns.flat import flatten
from foveate.planning import Packing, Plan, Shape
from foveate.planning.packing import Numbering
from foveate.planning.planner import make_passes

MOST_SCHEDULES = 8  # kept for a group
Rows = Tensor | slice


class Block(NamedTuple):
    """Some of this rank's queries, against keys from one rank."""

    source: int
    part: int  # 1 for the second half of what that rank sends
    rows: Rows
    plan: Plan | None  # None with no queries
    slots: Tensor  # (1, keys)
    positions: Tensor  # (batch or 1, keys)


class Round(NamedTuple):
    sends: list[tuple[int, Rows, int]]  # to which rank, which rows, and how many
    blocks: list[Block]


class Schedule(NamedTuple):
    own: Block
    rounds: list[Round]


class _Step(NamedTuple):
    """Each rank sends one of so many equal parts of what it has for the rank that is `distance` further on."""

    distance: int
    part: int
    parts: int


class _Entry(NamedTuple):
    serial: int  # the same on all ranks
    key: tuple[Any, ...]
    contents: list[Tensor]
    schedule: Schedule


_entries: WeakKeyDictionary[Any, deque[_Entry]] = WeakKeyDictionary()  # by group, the newest first


class Scheduler:
    """A kept schedule holds only if every rank has the padding and documents that it had. So each makes an offer."""

    def __init__(self, ring: Ring, pattern: Pattern, packing: Packing, q: Tensor, trains: bool) -> None:
        self.ring, self.pattern, self.packing, self.q = ring, pattern, packing, q
        self.transposed = trains and kernels.backend_for(q.device).NEEDS_TRANSPOSED
        words, numbers, self.tensors, _ = flatten((pattern, tuple(packing)))
        kinds = [(x.dtype, x.device) for x in self.tensors]
        stream = torch.cuda.current_stream(q.device) if q.is_cuda else None
        self.key = words, numbers, kinds, q.shape[:3], q.device, stream, self.transposed
        self.entries = _entries.setdefault(ring.group, deque(maxlen=MOST_SCHEDULES))

    def offer(self) -> int:
        alike = (entry for entry in self.entries if entry.key == self.key)
        return next((entry.serial for entry in alike if all(map(torch.equal, entry.contents, self.tensors))), 0)

    def schedule(self, agreed: int) -> Schedule:
        if agreed:
            return next(entry.schedule for entry in self.entries if entry.serial == agreed)
        with torch.inference_mode(False):
            schedule, contents = self._make(), [x.clone() for x in self.tensors]
        self.entries.appendleft(_Entry(self.entries[0].serial + 1 if self.entries else 1, self.key, contents, schedule))
        return schedule

    def _make(self) -> Schedule:
        ring, pattern, layout, rank = self.ring, self.pattern, self.ring.layout, self.ring.rank
        shape = Shape(self.q.shape[0], self.q.shape[1], layout.length, layout.length)
        places, edges = locate(ring, self.packing, self.q.device)
        # A pattern may refuse a document that only one rank has.
        with ring.agreeing() as statement:
            statement.length = self.q.shape[2]
            pattern.planes(shape)
            needs = Needs(pattern, places, edges)
        wanted = requested(pattern, places, ring.swap(needs.requests()))
        counts = ring.gather(wanted.sum(1)).fill_diagonal_(0).cpu()
        sent, received = counts[rank].tolist(), counts[:, rank].tolist()

        rows = {peer: wanted[peer].nonzero()[:, 0] for peer, count in enumerate(sent) if count}
        table = torch.stack(places)
        keys = {peer: table.new_empty(*table.shape[:2], count) for peer, count in enumerate(received) if count}
        sends = [(peer, [table.index_select(2, x)]) for peer, x in rows.items()]
        ring.start(sends, [(peer, [x]) for peer, x in keys.items()]).wait()

        def round_of(steps: list[_Step]) -> Round:
            round = Round([], [])
            for distance, part, parts in steps:
                target, source = (rank + distance) % ring.size, (rank - distance) % ring.size
                if sent[target] > part:
                    piece = rows[target].tensor_split(parts)[part]
                    round.sends.append((target, _rows(piece), len(piece)))
                if received[source] > part:
                    askers = _rows(needs.askers(layout.chunks(source)).nonzero()[:, 0])
                    theirs = Places(*keys[source].tensor_split(parts, 2)[part].contiguous())
                    round.blocks.append(self._block(source, part, askers, places.at(askers), theirs, shape))
            return round

        with ring.agreeing() as statement:
            statement.length = self.q.shape[2]
            own = self._block(rank, 0, slice(None), places, places, shape)
            return Schedule(own, list(map(round_of, _rounds(counts, layout.sizes[0]))))

    def _block(self, source: int, part: int, rows: Rows, queries: Places, keys: Places, shape: Shape) -> Block:
        plan, pattern, is_padded = None, self.pattern, self.packing.key_mask is not None
        if queries.slot.numel():
            voids = is_padded and any(leaf.positional for leaf in pattern.leaves())
            real = queries.real.bool() if voids else None, keys.real.bool() if is_padded else None
            within = queries.origin, queries.slot.new_zeros(1, 1), queries.length
            numbering = Numbering(queries.tokens, keys.tokens, keys.count, *within, *real, whole=shape.kv_len)
            own_shape = shape._replace(q_len=queries.slot.shape[1], kv_len=keys.slot.shape[1])
            plan = Plan(own_shape, *make_passes(pattern, numbering, shape, self.transposed))
        return Block(source, part, rows, plan, keys.slot[:1].clone(), keys.position.clone())


def _rounds(counts: Tensor, most: int) -> list[list[_Step]]:
    """No rank sends or receives more than `most` rows in a round, which bounds its buffers."""
    rounds: list[list[_Step]] = []
    load = most
    for distance in range(1, len(counts)):
        largest = int(counts.roll(-distance, 1).diagonal().max())
        for part in range(parts := math.ceil(largest / most)):
            size = math.ceil(largest / parts)
            if load + size > most:
                rounds.append([])
                load = 0
            rounds[-1].append(_Step(distance, part, parts))
            load += size
    return rounds


def _rows(indices: Tensor) -> Rows:
    """A slice where that is possible, since it needs no copy."""
    first, last = indices[[0, -1]].tolist()
    return slice(first, last + 1) if last + 1 - first == len(indices) else indices
