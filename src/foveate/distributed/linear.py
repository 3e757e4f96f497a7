"""Linear attention over shards. No rank waits for another's scan, and only states travel.

Each chunk first sums its own keys. The ranks then add those sums up, each for a slice of the features, and every chunk
scans from the state that comes back. Autograd runs the same steps in reverse.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.distributed.layout import by_rank, in_order
from foveate.distributed.places import Places, locate
from foveate.distributed.ring import Ring
from foveate.methods import Linear, Performer
from foveate.methods.base import Call, State
from foveate.methods.mapped import NO_LEVEL
from foveate.methods.sights import Sight
from foveate.planning import Packing


def attend(ring: Ring, method: Linear | Performer, call: Call) -> Tensor:
    size, (key_mask, documents) = call.q.shape[2], call.packing[:2]
    chunk = method.chunk if isinstance(method, Linear) else None
    places, _ = locate(ring, call.packing, call.q.device)

    # A rank's two chunks become two sequences of the batch. A shorter one is filled with padding.
    half = max(1, size - size // 2)
    extra = 2 * half - size

    def folded(x: Tensor) -> Tensor:
        return (pad(x, (0, 0, 0, extra)) if extra else x).unflatten(2, (2, half)).transpose(1, 2).flatten(0, 1)

    table = torch.stack(places).expand(-1, len(call.q), -1)
    filler = table[..., -1:].clone() if size else table.new_zeros(*table.shape[:2], 1)
    filler[-1] = 0
    places = Places(*torch.cat([table, *[filler] * extra], 2).view(len(table), -1, half))
    real = places.real.bool() if extra or key_mask is not None else None
    call = call._replace(q=folded(call.q), k=folded(call.k), v=folded(call.v), packing=Packing(real))
    offset = places.position if chunk is None else places.position % chunk
    is_cut = chunk is not None or documents is not None
    if method.causal:
        out = _causal(ring, method, call, (offset == 0) & places.real.bool() if is_cut else None)
    else:
        out = _both_ways(ring, method, call, (places.count - offset).where(places.length > 0, -1), is_cut)
    return out.unflatten(0, (-1, 2)).transpose(1, 2).flatten(2, 3)[:, :, :size]


def _causal(ring: Ring, method: Linear | Performer, call: Call, openers: Tensor | None) -> Tensor:
    real, (batch, _, size, _), device = call.packing.key_mask, call.q.shape, call.q.device
    state = _summed(method, call, real, openers)
    counts = torch.full((batch,), size, device=device) if real is None else real.sum(1)
    opens = torch.zeros_like(counts) if openers is None else openers.sum(1)
    # What lies between the end of one chunk and the start of a later one: (2, batch, 1, later, earlier).
    own = _of_all_chunks(ring, torch.stack([counts, opens], 1)).permute(2, 1, 0)[:, :, None]
    ends = own.cumsum(3)
    tokens, opened = (ends - own)[..., None] - ends[..., None, :]
    reaches = (opened == 0).tril(-1)
    if not isinstance(method, Linear) or method.decay is None:
        state = _shared(ring, [state], reaches)[0]
    else:
        state = _shared(ring, [state], reaches, tokens * method.rates_for(call)[..., None] * math.log(2))[0]
    return method.sums(call._replace(state=state), Sight(True, real, real, openers)).out


def _both_ways(ring: Ring, method: Linear | Performer, call: Call, segments: Tensor, is_cut: bool) -> Tensor:
    """A query sees its segment: a document or a chunk of one. Only a chunk's first and last can go on in another."""
    real, ends = call.packing.key_mask, torch.cat([segments[:, :1], segments[:, -1:]], 1)
    if not is_cut:
        everywhere = torch.ones(1, 1, 2 * ring.size, 2 * ring.size, dtype=torch.bool, device=call.q.device)
        return _read(method, call, _shared(ring, [_summed(method, call, real)], everywhere)[0])
    first, last = (segments == end[:, None] for end in ends.T)
    states = [_summed(method, call, keys if real is None else keys & real) for keys in (first, last & ~first)]
    labels = _of_all_chunks(ring, ends).transpose(0, 1).flatten(1)[:, None]
    out = method(call._replace(packing=Packing(real, segments)))[0]
    for queries, state in zip((first, last), _shared(ring, states, labels[..., None] == labels[..., None, :])):
        out = _read(method, call, state).where(queries[:, None, :, None], out)
    return out


def _summed(method: Linear | Performer, call: Call, keys: Tensor | None, openers: Tensor | None = None) -> State:
    return method.sums(call._replace(q=call.q[:, :, :1].detach()), Sight(False, None, keys, openers)).state


def _read(method: Linear | Performer, call: Call, state: State) -> Tensor:
    k, v = (x[:, :, :0].detach() for x in (call.k, call.v))
    return method.sums(call._replace(k=k, v=v, state=state), Sight(False)).out


def _of_all_chunks(ring: Ring, x: Tensor) -> Tensor:
    """From `(batch * 2, ...)` on each rank to `(chunks, batch, ...)`."""
    return in_order(ring.gather(x.unflatten(0, (-1, 2)).transpose(0, 1)))


def _shared(ring: Ring, states: list[State], reaches: Tensor, logarithms: Tensor | float = 0.0) -> list[State]:
    """Each state becomes the sum of those that reach it, times the exponentials of `logarithms`.

    Both are `(batch or 1, heads or 1, to, from)`, over the states of the first chunk, then of the second, and so on.
    """
    sums = torch.stack([state.sums for state in states if state.sums is not None], 2)
    count, (size, value_size) = len(states), sums.shape[3:]
    levels: list[Tensor | None] = [None] * count
    if own := [state.level for state in states if state.level is not None]:
        # Exponential features are relative to a level. A sum takes the highest among its terms.
        given = _of_all_chunks(ring, torch.cat(own, 2)).movedim(0, 2).flatten(2)[:, :, None]
        highest = given.where(reaches, NO_LEVEL).amax(3, keepdim=True)
        logarithms = logarithms + (given - highest).to(sums.dtype)
        mine = by_rank(highest.unflatten(2, (-1, count)).movedim(2, 0))[ring.rank]
        levels = list(mine.transpose(0, 1).flatten(0, 1).unbind(2))
    weights = (sums.new_zeros(()) + logarithms).where(reaches, -torch.inf).exp()

    flat = pad(sums.flatten(3), (0, -size * value_size % ring.size))
    # (ranks, 2, batch, heads, states, slice)
    slices = flat.unflatten(3, (ring.size, -1)).unflatten(0, (-1, 2)).permute(4, 1, 0, 2, 3, 5)
    # Neither autocast nor TF32 rounds a product in float64, and this one is small.
    totals = (weights.double() @ in_order(ring.swap(slices)).movedim(0, 2).flatten(2, 3).double()).to(sums.dtype)
    slices = ring.swap(by_rank(totals.unflatten(2, (-1, count)).movedim(2, 0)))
    flat = slices.permute(2, 1, 3, 4, 0, 5).flatten(4).flatten(0, 1)[..., : size * value_size]
    return [State(x.contiguous(), level) for x, level in zip(flat.unflatten(3, (size, -1)).unbind(2), levels)]
