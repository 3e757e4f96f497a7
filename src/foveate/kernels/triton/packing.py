"""Plan padding and documents in two launches, where tensor operations would take dozens at every call.

Each document gets the result that it would get alone. So if a pattern reads only positions, a token's ranges are those
of its position in one long, plain sequence, cut to its document and moved there. That sequence's plan is the template.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.tensors import broadcast_strides
from foveate.kernels.triton.launcher import launch
from foveate.planning import Packing, Pass, Plan, RangePass, Shape


class Constants(NamedTuple):
    block: int  # tokens at a time
    warps: int
    positional: bool = False  # else a query at a padded slot stays real
    stages: int = 1


NUMBERING = Constants(4096, 8)
PLACING = Constants(256, 4)


class Given(NamedTuple):
    """A `(batch or 1, tokens)` tensor."""

    pointer: Tensor | None
    batch_stride: tl.int64 = 0
    token_stride: tl.int64 = 0


class Numbers(NamedTuple):
    """For each sequence and each slot up to `kv_len`: the real keys before it, and its document's number.

    Then the first slot of each document.
    """

    pointer: Tensor  # (batch, 3, kv_len + 1) int32
    kv_len: tl.int32


class Side(NamedTuple):
    """Queries or keys. The tensors are contiguous, and those of a `RangePass`."""

    length: tl.int32
    order: Tensor | None
    bounds: Tensor | None = None
    template: Tensor | None = None  # its bounds
    ranges: tl.int32 = 0
    positions: tl.int32 = 0  # in the template
    first: Tensor | None = None  # () the slot of the first token, unless they are the last slots


def packed(template: Plan, packing: Packing, shape: Shape, positional: bool) -> Plan:
    """The plan that the planner would make, given that of `planning.template_for`."""
    key_mask, documents, _, key_ranges, first_query, _ = packing
    given = key_mask, documents, *((None, None) if key_ranges is None else key_ranges)
    batch = max([1, *[x.shape[0] for x in given if x is not None]])
    mask, labels, starts, stops = [Given(None) if x is None else Given(x, *broadcast_strides(x)) for x in given]
    plain: Any = template.passes[0]
    new, device = plain.bounds.new_empty, plain.bounds.device

    def side(length: int, passes: list[Any], first: Tensor | None) -> Side:
        order = None if key_mask is None else new(batch, length)
        if not passes:
            return Side(length, order)
        _, ranges, _, positions = passes[0].bounds.shape
        return Side(length, order, new(batch, ranges, 2, length), passes[0].bounds, ranges, positions, first)

    numbers = Numbers(new(batch, 3, shape.kv_len + 1), shape.kv_len)
    launch(number, batch, (mask, labels, numbers), NUMBERING, device)
    queries, keys = side(shape.q_len, template.passes, first_query), side(shape.kv_len, template.transposed, None)
    arguments, constants = (numbers, queries, keys, starts, stops), Constants(*PLACING[:2], positional)
    launch(place, batch * -(-shape.kv_len // PLACING.block), arguments, constants, device)
    return Plan(shape, _passes(queries, keys), _passes(keys, queries))


def _passes(rows: Side, columns: Side) -> list[Pass]:
    return [] if rows.bounds is None else [RangePass(rows.order, columns.order, rows.bounds)]


@triton.jit
def number(mask: Given, labels: Given, numbers: Numbers, CONSTANTS: tl.constexpr) -> None:
    sequence, kv_len = tl.program_id(0).to(tl.int64), numbers.kv_len
    ranks, documents, edges = _tables(numbers, sequence)
    real_count, document_count = 0, 0
    for first in range(0, kv_len + 1, CONSTANTS.block):
        slots = first + tl.arange(0, CONSTANTS.block)
        exists, inside, is_real = (
            slots <= kv_len,
            tl.minimum(slots, kv_len - 1),
            tl.full([CONSTANTS.block], 1, tl.int32),
        )
        is_edge = (slots == 0) | (slots == kv_len)
        if mask.pointer is not None:
            is_real = _read(mask, sequence, inside).to(tl.int32)
        if labels.pointer is not None:
            is_edge |= _read(labels, sequence, inside) != _read(labels, sequence, tl.maximum(inside - 1, 0))
        document = document_count + tl.cumsum(is_edge.to(tl.int32), 0) - 1
        tl.store(ranks + slots, real_count + tl.cumsum(is_real, 0) - is_real, exists)
        tl.store(documents + slots, document, exists)
        tl.store(edges + document, slots, exists & is_edge)
        real_count, document_count = real_count + tl.sum(is_real), tl.max(document) + 1


@triton.jit
def place(numbers: Numbers, queries: Side, keys: Side, starts: Given, stops: Given, CONSTANTS: tl.constexpr) -> None:
    blocks, kv_len = tl.cdiv(numbers.kv_len, CONSTANTS.block), numbers.kv_len
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    indices = tl.program_id(0) % blocks * CONSTANTS.block + tl.arange(0, CONSTANTS.block)

    first = kv_len - queries.length
    if queries.first is not None:
        first = tl.maximum(tl.load(queries.first), 0).to(tl.int32)
    rows = tl.minimum(indices, queries.length - 1)
    places, is_real, _ = _seat(numbers, sequence, first, queries.length, rows)
    if not CONSTANTS.positional:
        places, is_real = rows, rows >= 0
    position, _, _, origin, end = _locate(numbers, sequence, first + rows)
    start, stop = origin, end
    if starts.pointer is not None:
        start = _clamp(_rank(numbers, sequence, _read(starts, sequence, rows).to(tl.int32)), origin, end)
        stop = _clamp(_rank(numbers, sequence, _read(stops, sequence, rows).to(tl.int32)), origin, end)
    start, stop = tl.where(is_real, start, kv_len), tl.where(is_real, stop, kv_len)
    _write(queries, sequence, indices, places, position, origin, start, stop)

    slots = tl.minimum(indices, kv_len - 1)
    places, is_real, count = _seat(numbers, sequence, 0, kv_len, slots)
    position, first_slot, end_slot, origin, end = _locate(numbers, sequence, slots)
    if not CONSTANTS.positional:
        origin, end, count = first_slot, end_slot, kv_len
    start, stop = tl.where(is_real, origin, count), tl.where(is_real, end, count)
    _write(keys, sequence, indices, places, position, origin, start, stop)


@triton.jit
def _write(
    side: Side, sequence: tl.tensor, indices: tl.tensor, places: tl.tensor, position: tl.tensor, origin: tl.tensor,
    start: tl.tensor, stop: tl.tensor,
) -> None:  # fmt: skip
    exists = indices < side.length
    if side.order is not None:
        tl.store(side.order + sequence * side.length + places, indices, exists)
    if side.bounds is not None:
        template, bounds = side.template + position, side.bounds + sequence * 2 * side.ranges * side.length + places
        for _ in range(2 * side.ranges):
            tl.store(bounds, _clamp(origin + tl.load(template), start, stop), exists)
            template, bounds = template + side.positions, bounds + side.length


@triton.jit
def _seat(numbers: Numbers, sequence: tl.tensor, first: tl.tensor, length: tl.tensor, indices: tl.tensor) -> Any:
    """Of `length` tokens from slot `first` on: the places of some, with padding last; which are real; how many are."""
    rank, earlier = _rank(numbers, sequence, first + indices), _rank(numbers, sequence, first)
    is_real = _rank(numbers, sequence, first + indices + 1) > rank
    count = _rank(numbers, sequence, first + length) - earlier
    return tl.where(is_real, rank - earlier, count + indices - (rank - earlier)), is_real, count


@triton.jit
def _locate(numbers: Numbers, sequence: tl.tensor, slots: tl.tensor) -> Any:
    """The position of each slot, and the start and stop of its document: in slots, and in ranks."""
    ranks, documents, edges = _tables(numbers, sequence)
    edge = edges + tl.load(documents + tl.minimum(slots, numbers.kv_len - 1))
    start, stop = tl.load(edge), tl.load(edge + 1)
    origin = tl.load(ranks + start)
    return tl.load(ranks + tl.minimum(slots, numbers.kv_len)) - origin, start, stop, origin, tl.load(ranks + stop)


@triton.jit
def _rank(numbers: Numbers, sequence: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Slots past the end are like the last."""
    ranks, _, _ = _tables(numbers, sequence)
    inside = _clamp(slots, 0, numbers.kv_len - 1)
    rank = tl.load(ranks + inside)
    return rank + (slots - inside) * (tl.load(ranks + inside + 1) - rank)


@triton.jit
def _tables(numbers: Numbers, sequence: tl.tensor) -> Any:
    length = numbers.kv_len + 1
    ranks = numbers.pointer + sequence * 3 * length
    return ranks, ranks + length, ranks + 2 * length


@triton.jit
def _read(given: Given, sequence: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.load(given.pointer + sequence * given.batch_stride + tokens * given.token_stride)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)
