"""Exact softmax attention among the tokens that point the same way."""

from functools import lru_cache

import torch
from torch import Tensor

from foveate.kernels.scoring import Bias
from foveate.kernels.tensors import wide, without_autocast
from foveate.methods.base import OPTIONS, Call, Method, Result, is_free_to_read
from foveate.patterns import Full, Window
from foveate.planning.buckets import Buckets

MOST_BUCKETS = 2**14
MOST_ROUNDS = 64
SMALL, MOST_PAIRS = 256, 2**22  # the length of a call whose pairs are all compared, and those of all its rounds


class Bucketed(Method):
    """A query sees the `window` keys of its own bucket and document that are nearest by position."""

    options = OPTIONS - {"bias"}

    def __init__(self, window: int, causal: bool) -> None:
        super().__init__()
        self.window, self.causal = self._count("window", window), self._flag("causal", causal)

    def buckets_of(self, x: Tensor) -> Tensor:
        """`(rounds, batch, heads, length)`, for queries or keys."""
        raise NotImplementedError

    def _attend(self, call: Call, queries: Tensor, keys: Tensor, count: int) -> Result:
        """Given each token's `(rounds, batch, heads, length)` buckets, of which there are `count`."""
        (batch, heads, q_len, _), kv_heads, sinks = call.shape, call.k.shape[1], call.scoring.sink_logits
        if (mask := self._mask(call, queries, keys)) is not None:
            # Unlike `Full`, a window voids padded queries.
            pattern = Window(SMALL, 0 if self.causal else SMALL) if call.is_packed else Full()
            return call._replace(scoring=call.scoring._replace(bias=Bias(mask))).softmax(pattern)
        queries = queries.unflatten(2, (kv_heads, -1)).mT.flatten(3)
        buckets = Buckets(queries, keys, count, heads // kv_heads, self.window, self.causal)

        def folded(x: Tensor) -> Tensor:
            return x.unflatten(1, (kv_heads, -1)).transpose(2, 3).reshape(batch * kv_heads, 1, -1, x.shape[3])

        def unfolded(x: Tensor) -> Tensor:
            return x.squeeze(1).unflatten(1, (q_len, -1)).transpose(1, 2).reshape(batch, heads, q_len, *x.shape[3:])

        q, k, v, scoring = *map(folded, call[:3]), call.scoring._replace(sink_logits=None)
        out, lse = call._replace(q=q, k=k, v=v, scoring=scoring, needs_lse=True).softmax(buckets)
        assert lse is not None
        out, lse = unfolded(out), unfolded(lse)
        if sinks is None:
            return out, lse
        # The engine saw one head, so the sinks join here. The floor keeps a row with no key from NaN.
        floor = torch.finfo(lse.dtype).min
        total = torch.logaddexp(lse.clamp(min=floor), sinks[:, None])
        return (out * (lse - total).exp()[..., None]).to(out.dtype), total.where(total > floor, -torch.inf)

    def _mask(self, call: Call, queries: Tensor, keys: Tensor) -> Tensor | None:
        """The additive mask of a call too small to repay sorting, if no bucket has more keys than a window."""
        rounds, (batch, heads, q_len, kv_len) = len(keys), call.shape
        if (
            max(q_len, kv_len) > SMALL
            or rounds * batch * heads * q_len * kv_len > MOST_PAIRS
            or not is_free_to_read(keys)
        ):
            return None
        # In floats, since operations on bools are not vectorised.
        queries, keys = queries.float().unflatten(2, (keys.shape[2], -1)), keys.float()[:, :, :, None]
        alike = torch.eq(queries[..., None], keys[..., None, :], out=keys.new_empty(0)).flatten(2, 3)
        if kv_len > self.window and alike.sum(4).amax() > self.window:
            return None
        seen = alike[0] if rounds == 1 else alike.amax(0)
        seen = seen.tril_(kv_len - q_len) if self.causal and not call.is_packed else seen
        return torch.threshold_(seen.sub_(1), -0.5, -torch.inf).to(call.q.dtype)

    def _at_most(self, name: str, value: int, most: int) -> int:
        if self._count(name, value) > most:
            raise ValueError(f"{type(self).__name__}'s {name} must be at most {most:,}, not {value:,}")
        return int(value)


class LSH(Bucketed):
    """Reformer's hashing (Kitaev et al., 2020): `x` falls into the bucket `argmax([x R, -x R])` of a random `R`.

    Args:
        window: How many keys of its bucket a query sees in each round: the last at or before it if `causal`, or else
            the nearest on either side, the earlier of two equally near.
        rounds: How many hashes there are. A query sees the keys of all, and a key that is found twice counts once.
        buckets: How many each hash has. An odd number leaves out the last of `-x R`.
        seed: Decides `R`, which all heads and devices share.
    """

    def __init__(self, window: int = 64, rounds: int = 2, *, causal: bool, buckets: int = 32, seed: int = 0) -> None:
        super().__init__(window, causal)
        self.rounds, self.seed = self._at_most("rounds", rounds, MOST_ROUNDS), self._seed(seed)
        self.buckets = self._at_most("buckets", buckets, MOST_BUCKETS)

    def reset_parameters(self) -> None:
        """There are none: the seed decides all."""

    def extra_repr(self) -> str:
        seed = f", seed={self.seed}" if self.seed else ""
        return f"{self.window}, {self.rounds}, causal={self.causal}, buckets={self.buckets}{seed}"

    def rotation(self, head_dim: int, device: torch.device | str = "cpu") -> Tensor:
        """The columns of each round's `R`, as `(rounds, ceil(buckets / 2), head_dim)` unit vectors."""
        shape = self.rounds, (self.buckets + 1) // 2, head_dim
        return torch.ops.foveate.rotation(shape, self.seed % 2**63, torch.device(device))

    def buckets_of(self, x: Tensor) -> Tensor:
        return closest(x, self.rotation(x.shape[3], x.device), self.buckets)

    def forward(self, call: Call) -> Result:
        rotation = self.rotation(call.q.shape[3], call.q.device)
        queries, keys = (closest(x, rotation, self.buckets) for x in (call.q, call.k))
        return self._attend(call, queries, keys, self.buckets)


def closest(x: Tensor, directions: Tensor, count: int) -> Tensor:
    """`(rounds, batch, heads, length)`: which of `count` directions is closest in angle; the first in a tie.

    They are each round's unit `directions`, and then their opposites.
    """
    (rounds, given, _), dtype, found = directions.shape, wide(x.dtype), []
    directions = directions.flatten(0, 1).to(dtype)
    with without_autocast(x):
        for piece in pieces(x.detach(), rounds * count):
            scores = (directions @ piece.to(dtype).mT).unflatten(2, (rounds, given))
            if count > given:
                scores = torch.cat([scores, -scores[:, :, :, : count - given]], 3)
            if x.is_cpu:
                # Unlike argmax, these are vectorised there.
                countdown = torch.arange(count - 1, -1, -1, dtype=dtype, device=x.device)[:, None]
                found.append(count - 1 - scores.eq_(scores.amax(3, keepdim=True)).mul_(countdown).amax(3))
            else:
                found.append(scores.argmax(3))
    return torch.cat(found, 3).permute(2, 0, 1, 3).short()


def pieces(x: Tensor, width: int) -> tuple[Tensor, ...]:
    """`(batch, heads, length, ...)` in runs of tokens whose `width` scores fit a CPU's cache, or keep a GPU busy."""
    if torch.compiler.is_compiling():
        return (x,)
    return x.split(max((2**19 if x.is_cpu else 2**26) // (x.shape[0] * x.shape[1] * width), 64), 2)


def random_directions(seed: int, *shape: int) -> Tensor:
    """Unit vectors along the last axis, drawn on the CPU so that every device has the same."""
    vectors = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu")
    return (vectors / vectors.norm(dim=-1, keepdim=True)).float()


@lru_cache(64)
def _rotation(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    return random_directions(seed, *shape).to(device)


# As an operator, the cache and its generator stay out of a compiled graph. The graph may write to its copy.
_NAME = "foveate::rotation"
torch.library.define(_NAME, "(SymInt[] shape, SymInt seed, Device device) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
torch.library.impl(_NAME, "default", lambda shape, seed, device: _rotation(tuple(shape), seed, device).clone())
torch.library.register_fake(_NAME, lambda shape, seed, device: torch.empty(shape, dtype=torch.float32, device=device))
