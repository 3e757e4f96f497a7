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
        """Assign the tokens, and then update. A checkpoint's recomputation repeats the first step alone."""
        ticket = torch.randint(2**62, (), device="cpu")
        centroids, is_new = torch.ops.foveate.centroids(self.centroids, self._history.name, ticket)
        queries, keys = (closest(x, centroids.to(x.device)[None], len(centroids)) for x in (call.q, call.k))
        if not torch.compiler.is_compiling() and _is_recomputing():
            return queries, keys
        real_queries = None if call.packing.key_mask is None else call.numbering().real_queries
        with without_autocast(call.q):
            sums = self._sums(call.q, queries, real_queries) + self._sums(call.k, keys, call.packing.key_mask)
            sizes = sums.norm(dim=1, keepdim=True)
            targets = normalize(sums.where(sizes > 0, sums.index_select(0, sizes.argmax(0))))
            moved = normalize(self.centroids.to(targets).lerp(targets, 1 - self.decay))
        self.centroids.copy_(moved.to(centroids).where(is_new & (sizes.amax() > 0).to(is_new), self.centroids))
        return queries, keys

    def _sums(self, x: Tensor, buckets: Tensor, real: Tensor | None) -> Tensor:
        """Of each cluster's unit vectors. A product needs no atomics, so a GPU gives the same sums on every run."""
        dtype, clusters = wide(x.dtype), torch.arange(len(self.centroids), device=x.device)[:, None]
        buckets = buckets[0] if real is None else buckets[0].where(real[:, None], -1)
        sums = x.new_zeros(self.centroids.shape, dtype=dtype)
        for piece, own in zip(pieces(x, max(sums.shape)), pieces(buckets, max(sums.shape))):
            # Padding may hold NaN, and so may a step whose activations overflowed.
            units = normalize(piece.to(dtype), dim=3).nan_to_num_(0)
            sums += ((own[:, :, None] == clusters).to(dtype) @ units).sum((0, 1))
        return sums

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


def _is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


def _centroids(latest: Tensor, name: Tensor, ticket: Tensor) -> tuple[Tensor, Tensor]:
    """Those that this call must use, and whether it is a new one."""
    history, is_new = _HISTORIES[int(name)], not _is_recomputing()
    if is_new:
        history.remember(int(ticket), latest.clone())
    return (latest if is_new else history.recall(int(ticket))).clone(), latest.new_full((), is_new, dtype=torch.bool)


_HISTORIES: WeakValueDictionary[int, _History] = WeakValueDictionary()
# An operator, since a graph alone could not tell its recomputation from a new call.
_NAME = "foveate::centroids"
torch.library.define(
    _NAME, "(Tensor latest, Tensor name, Tensor ticket) -> (Tensor, Tensor)", tags=torch.Tag.cudagraph_unsafe
)
torch.library.impl(_NAME, "default", _centroids)
torch.library.register_fake(_NAME, lambda x, name, ticket: (torch.empty_like(x), x.new_empty((), dtype=torch.bool)))
