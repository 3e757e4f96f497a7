"""What one layer keeps between the steps of a batch."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveate.cache import PagedCache
from foveate.cache.step import sent
from foveate.methods.base import Method, outside_graphs
from foveate.nn.scores import Scored, ScoredDecoder
from foveate.patterns import Full, Pattern
from foveate.patterns.base import whole_number
from foveate.planning import Packing

LARGEST_BATCH = 2**20
UNCOMPILED = "a cache keeps its books in Python, and they change at every step"


class Context(NamedTuple):
    """Cross-attention projects its context once."""

    k: Tensor
    v: Tensor
    key_mask: Tensor | None


class Owner(NamedTuple):
    """What a cache was made for."""

    layer: nn.Module
    method: Pattern | Method

    def __deepcopy__(self, memo: dict[int, Any]) -> "Owner":
        """A cache's copy serves the same layer, unless that is being copied too."""
        return Owner._make(copy.deepcopy(tuple(self), memo)) if id(self.layer) in memo else self


class Cache:
    """Made by a layer's or block's `new_cache`. Row `n` of every call continues sequence `n`."""

    def __init__(self, layer: nn.Module, method: Pattern | Method, batch: int, **options: Any) -> None:
        if whole_number(batch, "a cache's batch", 1) > LARGEST_BATCH:
            raise ValueError(f"a cache's batch may be {LARGEST_BATCH:,}, not {batch:,}")
        self._owner, self._is_causal = Owner(layer, method), is_causal(method)
        decoder = ScoredDecoder(method) if self._is_causal and isinstance(method, Scored) else method
        self._pages = PagedCache(decoder if self._is_causal else None, **options)
        self._sequences = [self._pages.add() for _ in range(batch)]
        self.context: Context | None = None
        self._sources: list[int] = []  # for each row of the context, the row that it was given as
        self.cross: Cache | None = None  # of a decoder block's second layer

    @property
    def lengths(self) -> list[int]:
        """The real tokens that each sequence has seen."""
        return list(map(self._pages.length, self._sequences))

    @property
    def nbytes(self) -> int:
        context = sum(x.nbytes for x in self.context or () if x is not None)
        return self._pages.nbytes + context + (self.cross.nbytes if self.cross else 0)

    def roll_back(self, tokens: int | Sequence[int]) -> None:
        """Forget the last tokens of every sequence, or so many of each. If one cannot, none does."""
        counts = tokens.tolist() if isinstance(tokens, Tensor) else tokens
        counts = counts if isinstance(counts, Sequence) else [counts] * len(self._sequences)
        if len(counts) != len(self._sequences):
            raise ValueError(f"the cache has {len(self._sequences)} sequences, so it cannot roll back {len(counts)}")
        for action in (self._pages.check_roll_back, self._pages.roll_back):
            for sequence, count in zip(self._sequences, counts):
                action(sequence, count)

    def reorder(self, rows: Sequence[int] | Tensor) -> None:
        """Go on with these rows, as beam search does. Rows that repeat share their pages."""
        chosen = [whole_number(row, "a row", 0) for row in (rows.tolist() if isinstance(rows, Tensor) else rows)]
        if not chosen or max(chosen) >= len(self._sequences):
            raise ValueError(f"reorder takes one or more of the rows 0 to {len(self._sequences) - 1}, not {chosen}")
        earlier, self._sequences = self._sequences, [self._pages.fork(self._sequences[row]) for row in chosen]
        for sequence in earlier:
            self._pages.free(sequence)
        # Beams soon descend from one row, and from then on their contexts need no moving.
        if self.context is not None and (sources := [self._sources[row] for row in chosen]) != self._sources:
            self.context, self._sources = Context._make(x if x is None else x[chosen] for x in self.context), sources
        if self.cross is not None:
            self.cross.reorder(chosen)

    def keep(self, context: Context) -> None:
        self.context, self._sources = context, list(range(len(self._sequences)))

    def check_call(self, layer: nn.Module, x: Tensor) -> None:
        if self._owner.layer is not layer:
            raise ValueError("this cache belongs to another layer: each needs its own, from its new_cache()")
        if self._owner.method is not layer.method:
            raise ValueError("the layer's method was replaced after this cache was made: call new_cache() again")
        self._check_batch(x)

    def positions(self, q: Tensor, packing: Packing) -> Tensor:
        """Of the next tokens."""
        self._check_step(q, packing)
        return outside_graphs(self._positions, UNCOMPILED)(q, packing.key_mask)

    def position_of(self, q: Tensor) -> int | None:
        """Of the next token, if `q` has just one for each sequence, and all are equally long."""
        if q.shape[2] != 1 or torch.compiler.is_compiling():
            return None
        lengths = self.lengths
        return lengths[0] if min(lengths) == max(lengths) else None

    def _positions(self, q: Tensor, mask: Tensor | None) -> Tensor:
        lengths = self.lengths
        if mask is None and min(lengths) == max(lengths):
            return torch.arange(lengths[0], lengths[0] + q.shape[2], device=q.device)[None]
        offsets = torch.arange(q.shape[2], device=q.device) if mask is None else mask.cumsum(1) - 1
        return sent(torch.tensor(lengths, device="cpu")[:, None], q.device) + offsets

    def attend(self, q: Tensor, k: Tensor, v: Tensor, packing: Packing, **options: Any) -> Tensor:
        self._check_step(q, packing)
        if not self._is_causal:
            raise ValueError("self-attention with a cache must be causal: give the layer a method such as fv.Causal()")
        return outside_graphs(self._attend, UNCOMPILED)(q, k, v, packing.key_mask, options)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
        self._pages.extend(self._sequences, q.shape[2] if mask is None else mask)
        return self._pages.attend(q, k, v, **options)

    def _check_step(self, q: Tensor, packing: Packing) -> None:
        self._check_batch(q)
        if packing.documents is not None:
            raise ValueError("a cache cannot honour documents: give each document a row of its own")

    def _check_batch(self, x: Tensor) -> None:
        if x.shape[0] != len(self._sequences):
            raise ValueError(f"the cache has {len(self._sequences)} sequences, but the batch has {len(x)}")


def checked_cache(cache: object) -> Cache:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must come from a layer's new_cache(), not be a {type(cache).__name__}")
    return cache


def is_causal(method: Pattern | Method) -> bool:
    return method.is_causal() if isinstance(method, Pattern) else method.is_causal(Full())
