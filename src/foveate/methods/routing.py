"""The Routing Transformer's buckets (Roy et al., 2021): spherical k-means, learned online."""

from collections.abc import Callable
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import normalize

from foveate.features import checked_width
from foveate.kernels.tensors import wide, without_autocast
from foveate.methods.base import Call, Result
from foveate.methods.bucketed import MOST_BUCKETS, Bucketed, closest, pieces, random_directions

MOST_REMEMBERED = 64  # calls whose backward pass may still recompute them


class Routing(Bucketed):
    """A token's bucket is the centroid that is closest in angle. All heads share the buffer `centroids`.

    In training mode, a call first assigns its tokens, and then moves each centroid towards the mean direction of its
    real queries and keys. One that got none moves towards the largest cluster, and in time splits it.

    Args:
        window: How many keys of its cluster a query sees: the last at or before it if `causal`, or else the nearest on
            either side, the earlier of two equally near.
        decay: The share of a centroid that each update keeps.
        seed: Decides the first centroids.
    """

    centroids: Tensor  # (clusters, head_dim) unit vectors

    def __init__(
        self, head_dim: int, clusters: int, window: int = 64, *, causal: bool, decay: float = 0.99, seed: int = 0
    ) -> None:
        super().__init__(window, causal)
        if isinstance(decay, bool) or not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise ValueError(f"Routing's decay must be a number from 0 to 1, not {decay!r}")
        self.decay, self.seed = float(decay), self._seed(seed)
        shape = self._at_most("clusters", clusters, MOST_BUCKETS), self._at_most("head_dim", head_dim, 256)
        self.register_buffer("centroids", torch.empty(shape, dtype=torch.float32))
        self._history = _History()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.centroids.copy_(random_directions(self.seed, *self.centroids.shape))

    def extra_repr(self) -> str:
        (clusters, head_dim), seed = self.centroids.shape, f", seed={self.seed}" if self.seed else ""
        decay = "" if self.decay == 0.99 else f", decay={self.decay}"
        return f"{head_dim}, {clusters}, {self.window}, causal={self.causal}{decay}{seed}"

    def buckets_of(self, x: Tensor) -> Tensor:
        return closest(x, self.centroids.to(x.device)[None], checked_width(self, self.centroids, x.shape[3]))

    def forward(self, call: Call) -> Result:
        clusters = checked_width(self, self.centroids, call.q.shape[3])
        queries, keys = self._learn(call) if self.training else map(self.buckets_of, (call.q, call.k))
        return self._attend(call, queries, keys, clusters)

    @torch.no_grad()
    def _learn(self, call: Call) -> tuple[Tensor, Tensor]:
        real_keys, ticket = call.packing.key_mask, torch.randint(2**62, (), device="cpu")
        real_queries = None if real_keys is None else call.numbering().real_queries
        arguments = call.q, call.k, real_queries, real_keys, self.centroids, self.decay, self._history.name, ticket
        queries, keys, moved = torch.ops.foveate.route(*arguments)
        self.centroids.copy_(moved)
        return queries, keys

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The centroids follow a model to its device, but not to half precision, which would round updates away."""
        before = self.centroids
        super()._apply(fn, recurse)
        if self.centroids.dtype != wide(self.centroids.dtype):
            self.centroids = before.to(self.centroids.device, torch.float32)
        return self


class _History:
    """The centroids that recent calls used, by a random ticket: a checkpoint restores the generator that drew it."""

    def __init__(self) -> None:
        self.centroids: dict[int, Tensor] = {}
        self.calls = 0  # since the last recomputation
        self.name = torch.tensor(id(self), device="cpu")  # a tensor, so that layers can share a compiled graph
        _HISTORIES[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, under its own name."""
        return _History, ()

    def remember(self, ticket: int, centroids: Tensor) -> None:
        self.centroids.pop(ticket, None)
        self.centroids[ticket], self.calls = centroids, self.calls + 1
        if len(self.centroids) > MOST_REMEMBERED:
            del self.centroids[next(iter(self.centroids))]

    def recall(self, ticket: int) -> Tensor:
        calls, self.calls = self.calls, 0
        if ticket in self.centroids:
            return self.centroids[ticket]
        if calls != 1:
            raise RuntimeError(
                "Routing cannot tell which call a checkpoint is recomputing: keep preserve_rng_state=True, and make "
                f"at most {MOST_REMEMBERED} calls in training mode before their backward pass"
            )
        return next(reversed(self.centroids.values()))


def _route(
    q: Tensor, k: Tensor, real_queries: Tensor | None, real_keys: Tensor | None, latest: Tensor, decay: float,
    name: Tensor, ticket: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The tokens' buckets, and the centroids after them. A checkpoint's recomputation repeats the first step alone."""
    history, is_new = _HISTORIES[int(name)], torch._C._current_graph_task_id() == -1
    if is_new:
        history.remember(int(ticket), latest.clone())
    directions = (latest if is_new else history.recall(int(ticket))).to(q.device)[None]
    queries, keys = (closest(x, directions, len(latest)).contiguous().view(1, *x.shape[:3]) for x in (q, k))
    if not is_new:
        return queries, keys, latest.clone()
    with without_autocast(q):
        sums = _sums(q, queries, real_queries, len(latest)) + _sums(k, keys, real_keys, len(latest))
        sizes = sums.norm(dim=1, keepdim=True)
        targets = normalize(sums.where(sizes > 0, sums.index_select(0, sizes.argmax(0))))
        moved = normalize((before := latest.to(targets)).lerp(targets, 1 - decay))
    return queries, keys, torch.empty_like(latest).copy_(moved.where(sizes.amax() > 0, before))


def _fake_route(q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return *(x.new_empty(1, *x.shape[:3], dtype=torch.short) for x in (q, k)), torch.empty_like(others[2])


def _sums(x: Tensor, buckets: Tensor, real: Tensor | None, count: int) -> Tensor:
    """Of each cluster's unit vectors. A product needs no atomics, so a GPU gives the same sums on every run."""
    dtype, clusters = wide(x.dtype), torch.arange(count, device=x.device)[:, None]
    buckets = buckets[0] if real is None else buckets[0].where(real[:, None], -1)
    sums = x.new_zeros(count, x.shape[3], dtype=dtype)
    for piece, own in zip(pieces(x, max(sums.shape)), pieces(buckets, max(sums.shape))):
        # Padding may hold NaN, and so may a step whose activations overflowed.
        units = normalize(piece.to(dtype), dim=3).nan_to_num_(0)
        sums += ((own[:, :, None] == clusters).to(dtype) @ units).sum((0, 1))
    return sums


_HISTORIES: WeakValueDictionary[int, _History] = WeakValueDictionary()
# An operator, since a graph alone could not tell its recomputation from a new call.
torch.library.define(
    "foveate::route",
    "(Tensor q, Tensor k, Tensor? real_queries, Tensor? real_keys, Tensor latest, float decay, Tensor name, "
    "Tensor ticket) -> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)
torch.library.impl("foveate::route", "default", _route)
torch.library.register_fake("foveate::route", _fake_route)
