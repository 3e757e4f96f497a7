"""Linear attention over the keys that each query sees: from the start of a document or chunk, up to some key."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.scanning import TILE, Scan
from foveate.kernels.tensors import wide
from foveate.methods.base import Call
from foveate.methods.mapped import Features, Sums, mapped_scan
from foveate.methods.unpacking import tokens_at
from foveate.planning.counting import count_below, take
from foveate.planning.packing import Numbering


class Sight(NamedTuple):
    """Tensors are `(batch or 1, length)`."""

    causal: bool  # a query sees the keys up to its own slot. If not, it sees all, or those before its stop.
    real_queries: Tensor | None = None  # those that see any key
    real_keys: Tensor | None = None
    openers: Tensor | None = None  # real keys that hide all earlier ones
    stops: Tensor | None = None  # slots, which never fall

    def causal_on(self, function: Callable[[Tensor], Tensor]) -> "Sight":
        """The same sight without its stops, for a caller who knows that these follow from moving the keys so."""
        real_keys, openers = (None if x is None else function(x) for x in (self.real_keys, self.openers))
        return Sight(True, self.real_queries, real_keys, openers)


def before(numbering: Numbering, start: Tensor | int, stop: Tensor, openers: Tensor | None) -> Sight:
    """Each query sees the positions from `start`, which is that of an opener, up to `stop`."""
    stop = stop.clamp(min=0).minimum(numbering.queries.length)
    seeing = _and(stop > start, numbering.real_queries)
    return Sight(False, seeing, numbering.real_keys, _and(openers, numbering.real_keys), _slots(numbering, stop))


def after(numbering: Numbering, start: Tensor) -> Sight:
    """Each query sees the rest of its document from `start` on. This is for queries and keys in reverse order."""
    keys, length = numbering.keys, numbering.queries.length
    start = start.clamp(min=0).minimum(length)
    seeing, last = _and(start < length, numbering.real_queries), keys.position == keys.length - 1
    parts = seeing, numbering.real_keys, _and(last, numbering.real_keys), keys.slot.shape[1] - _slots(numbering, start)
    return Sight(False, *(None if part is None else part.flip(1) for part in parts))


def up_to_own(call: Call, openers: Tensor | None) -> Sight:
    """Causal attention where the queries are the last slots."""
    if (real := call.packing.key_mask) is None:
        return Sight(True, openers=openers)
    return Sight(True, pad(real, (call.q.shape[2] - real.shape[1], 0)), real, _and(openers, real))


def linear_sums(
    call: Call, features: Features, sight: Sight, decay: Tensor | None = None, *, keeps_state: bool = False
) -> Sums:
    """`decay` is `(1, kv_heads or 1, 1)` logarithms in base 2, one for each real key."""
    q, k, v = call.q, call.k, call.v
    if sight.stops is not None:
        return _interleaved(call, features, sight, decay, keeps_state)
    gates = None
    if decay is not None:
        gates = decay.expand(-1, -1, k.shape[2]) if sight.real_keys is None else decay * sight.real_keys[:, None]
    if sight.openers is not None:
        gates = torch.where(
            sight.openers[:, None], -torch.inf, v.new_zeros((), dtype=wide(v.dtype)) if gates is None else gates
        )
    if call.work is not None and sight.causal:
        call.work.append(q.shape[0] * q.shape[1] * q.shape[2] * min(q.shape[2], TILE))
    options = Scan("identity", sight.causal, sight.real_queries, sight.real_keys, gates)
    return mapped_scan(features, q, k, v, call.state, options, keeps_state)


def _interleaved(call: Call, features: Features, sight: Sight, decay: Tensor | None, keeps_state: bool) -> Sums:
    """Seat each query just after the last key that it sees. Any sight is then causal, and no size is read back."""
    assert sight.stops is not None
    (batch, _, q_len, kv_len), device = call.shape, call.q.device
    sequences = torch.arange(batch, device=device)[:, None]
    query_seats = sight.stops + torch.arange(q_len, device=device)
    key_seats = count_below(sight.stops, kv_len)[:, 1:] + torch.arange(kv_len, device=device)

    def seated(x: Tensor, seats: Tensor) -> Tensor:
        return x.new_zeros(batch, q_len + kv_len, *x.shape[2:]).index_put_((sequences, seats), x)

    def marked(marks: Tensor | None, seats: Tensor) -> Tensor:
        return seated(torch.ones_like(seats, dtype=torch.bool) if marks is None else marks, seats)

    q, k, v = (
        seated(x.transpose(1, 2), seats).transpose(1, 2)
        for x, seats in [(call.q, query_seats), (call.k, key_seats), (call.v, key_seats)]
    )
    openers = None if sight.openers is None else marked(sight.openers, key_seats)
    joint = Sight(True, marked(sight.real_queries, query_seats), marked(sight.real_keys, key_seats), openers)
    sums = linear_sums(call._replace(q=q, k=k, v=v), features, joint, decay, keeps_state=keeps_state)
    return sums.map(lambda x: tokens_at(x, query_seats))


def _slots(numbering: Numbering, positions: Tensor) -> Tensor:
    """The slot that follows the last real key before each query's position."""
    return take(count_below(numbering.key_rank, numbering.key_rank.shape[1]), numbering.origin + positions)


def _and(marks: Tensor | None, real: Tensor | None) -> Tensor | None:
    return marks if marks is None or real is None else marks & real
