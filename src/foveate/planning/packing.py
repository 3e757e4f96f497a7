"""Where the real tokens of a batch lie, and the positions that follow. Nothing here waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.patterns.tokens import Shape, Tokens
from foveate.planning.counting import count_below, take


class Packing(NamedTuple):
    """How sequences are laid out in a call's slots. A batch axis may be 1."""

    key_mask: Tensor | None = None  # (batch, kv_len) bool: True marks a real token
    documents: Tensor | None = None  # (batch, kv_len) a document starts where the value changes
    query_documents: Tensor | None = None  # (batch, q_len) the same, where the queries are packed apart from the keys
    # The rest describes a model's own mask and cache.
    key_ranges: Tensor | None = None  # (2, batch, q_len) each query stays within these slots, which never fall
    first_query: Tensor | None = None  # () the slot of the first query, where the queries are not the last slots
    dropped: Tensor | None = None  # (batch, 1) how many real tokens came before slot 0


class Numbering(NamedTuple):
    """Tensors are `(batch or 1, length)`. A key's rank is the number of real keys before it in its sequence."""

    queries: Tokens
    keys: Tokens
    key_rank: Tensor
    origin: Tensor | int  # the rank of position 0 of each query's document
    start: Tensor  # each query stays within the positions from `start` to `stop`
    stop: Tensor
    real_queries: Tensor | None
    real_keys: Tensor | None
    whole: int = 0  # the length of the sequence, where the keys are only some of its slots, in order


def number(packing: Packing, shape: Shape, device: torch.device, *, positional: bool) -> Numbering:
    """Give each token its position. Unless the pattern is `positional`, a query at a padded slot stays real."""
    key_mask, documents, query_documents, key_ranges, first_query, dropped = packing
    keys = Tokens.last(shape.kv_len, shape.kv_len, device)
    aligned = shape.q_len == shape.kv_len and query_documents is None and first_query is None
    queries = keys if aligned else Tokens.last(shape.q_len, shape.kv_len, device)
    zero, end = keys.slot.new_zeros(1, 1), keys.length[:, :1]
    if all(part is None for part in packing):
        return Numbering(queries, keys, keys.slot, 0, zero, end, None, None)

    ranks = None if key_mask is None else pad(key_mask.cumsum(1, dtype=torch.int32), (1, 0))
    document = edges = None
    if documents is not None:
        document = ordinals(documents)
        edges = count_below(document, max(shape.q_len, shape.kv_len))

    def rank(slots: Tensor) -> Tensor:
        return slots if ranks is None else take(ranks, slots)

    def extent(document: Tensor | None, edges: Tensor | None) -> tuple[Tensor, Tensor]:
        return (
            (zero, end) if document is None or edges is None else (take(edges, document), take(edges[:, 1:], document))
        )

    key_rank = rank(keys.slot)
    first, last = map(rank, extent(document, edges))
    origin = first if dropped is None else first - dropped.int()
    keys = Tokens(*torch.broadcast_tensors(keys.index, keys.slot, key_rank - origin, last - origin))
    queries_are_real = key_mask
    if aligned:
        queries = keys
    else:
        slot = queries.slot if first_query is None else queries.index + first_query.int()
        if query_documents is not None:
            document = ordinals(query_documents)
            from_end = take(count_below(document, shape.q_len)[:, 1:], document) - queries.index
            slot = extent(document, edges)[1] - from_end
        elif document is not None:
            document = take(document, slot.clamp(0, shape.kv_len - 1))
        first_slot, last_slot = extent(document, edges)
        first, last = rank(first_slot), rank(last_slot)
        origin = first if dropped is None else first - dropped.int()
        # Queries that outnumber their document's keys count backwards from its start.
        ahead = (slot - first_slot).clamp(max=0)
        seat = (slot - ahead).clamp(max=shape.kv_len)
        slot = torch.where(ahead < 0, ahead, slot)
        queries = Tokens(*torch.broadcast_tensors(queries.index, slot, rank(seat) + ahead - origin, last - origin))
        if key_mask is not None:
            queries_are_real = take(key_mask, seat.clamp(max=shape.kv_len - 1)) | (ahead < 0)

    start, stop = zero if dropped is None else dropped.int(), queries.length
    if key_ranges is not None:
        start, stop = ((rank(slots.int()) - origin).clamp(start, stop) for slots in key_ranges)
    return Numbering(queries, keys, key_rank, origin, start, stop, queries_are_real if positional else None, key_mask)


def ordinals(documents: Tensor) -> Tensor:
    """The number of each token's document in its row."""
    return pad(documents[:, 1:] != documents[:, :-1], (1, 0)).cumsum(1)[:, : documents.shape[1]]
