"""The Routing Transformer's buckets (Roy et al., 2021): spherical k-means, learned online."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from foveate.features import checked_width
from foveate.kernels.tensors import wide, without_autocast
from foveate.methods.base import Call, Result, outside_graphs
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
        if self.training:
            learn = outside_graphs(self._learn, "a graph could not tell Routing's recomputation from a new call")
            queries, keys = learn(call)
        else:
            queries, keys = self.buckets_of(call.q), self.buckets_of(call.k)
        return self._attend(call, queries, keys, clusters)

    @torch.no_grad()
    def _learn(self, call: Call) -> tuple[Tensor, Tensor]:
        """Assign the tokens, and then update. A checkpoint's recomputation repeats the first step alone."""
        ticket = int(torch.randint(2**62, (), device="cpu"))
        if torch._C._current_graph_task_id() != -1:
            return _assign(call, self._history.recall(ticket))
        self._history.remember(ticket, self.centroids.clone())
        queries, keys = _assign(call, self.centroids)
        real_queries = None if call.packing.key_mask is None else call.numbering().real_queries
        with without_autocast(call.q):
            sums = self._sums(call.q, queries, real_queries) + self._sums(call.k, keys, call.packing.key_mask)
            sizes = sums.norm(dim=1, keepdim=True)
            targets = normalize(sums.where(sizes > 0, sums.index_select(0, sizes.argmax(0))))
            moved = normalize(self.centroids.to(targets).lerp(targets, 1 - self.decay))
        self.centroids.copy_(moved.where(sizes.amax() > 0, self.centroids))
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


def _assign(call: Call, centroids: Tensor) -> tuple[Tensor, Tensor]:
    directions = centroids.to(call.q.device)[None]
    return closest(call.q, directions, len(centroids)), closest(call.k, directions, len(centroids))


class _History:
    """The centroids that recent calls used, by a random ticket: a checkpoint restores the generator that drew it."""

    def __init__(self) -> None:
        self.centroids: dict[int, Tensor] = {}
        self.calls = 0  # since the last recomputation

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
