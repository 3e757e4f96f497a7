"""A scan in spans: a few tiles of a few sequences, which fit the processor's cache."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.calibration import setting
from foveate.kernels.cpu import onednn
from foveate.kernels.scanning import TILE
from foveate.kernels.scoring import LOG2_E

ELEMENTS_PER_THREAD = 2**17  # of the queries in a span


class Span(NamedTuple):
    """Its tokens are read as matrices, one for each tile, sequence and key head, with a group's heads stacked."""

    sequences: slice
    kv_heads: int
    start: int
    tiles: int
    size: int  # of a tile
    dtype: torch.dtype  # of sums

    def view(self, x: Tensor) -> Tensor:
        """`(tiles, sequences, kv_heads, group, size, features)`. The batch or heads of `x` may be 1."""
        (batch, heads, _, features), (sequence, head, token, feature) = x.shape, x.stride()
        first, count = (self.sequences.start, self.sequences.stop - self.sequences.start) if batch > 1 else (0, 1)
        kv_heads = min(heads, self.kv_heads)
        return x.as_strided(
            (self.tiles, count, kv_heads, heads // kv_heads, self.size, features),
            (self.size * token, sequence, heads // kv_heads * head, head, token, feature),
            x.storage_offset() + first * sequence + self.start * token,
        )

    def unstacked(self, matrices: Tensor, rows: int | None = None) -> Tensor:
        """With the axes of `view`."""
        count = self.sequences.stop - self.sequences.start
        return matrices.view(self.tiles, count, self.kv_heads, -1, rows or self.size, matrices.shape[2])

    def features(self, x: Tensor, kind: str, real: Tensor | None) -> Tensor:
        view = self.view(x)
        tiles = x.new_empty(view.shape, dtype=self.dtype).copy_(view)
        if kind == "elu":
            # `elu(x) + 1` would round away the small features of negative inputs.
            tiles = tiles.clamp(max=0).mul_(LOG2_E).exp2_().add_(tiles.relu_())
        return self._cleared(tiles.relu_() if kind == "relu" else tiles, real)

    def extended(self, x: Tensor, last: Tensor | float, real: Tensor | None = None) -> Tensor:
        """With one more feature, which belongs to the mass."""
        view = self.view(x)
        tiles = x.new_empty(*view.shape[:-1], view.shape[-1] + 1, dtype=self.dtype)
        tiles[..., :-1], tiles[..., -1:] = view, last
        return self._cleared(tiles, real)

    def write_gradient(
        self, target: Tensor, gradient: Tensor, features: Tensor, kind: str, real: Tensor | None
    ) -> None:
        """From that of the `features`, which this overwrites. The slope of each map follows from its value."""
        if kind != "identity":
            gradient *= features.clamp_(max=1) if kind == "elu" else features.sign_()
        self.write(target, gradient, real)

    def write(self, target: Tensor, matrices: Tensor, real: Tensor | None) -> None:
        self.view(target).copy_(self.unstacked(self._cleared(self.unstacked(matrices), real)))

    def products(self, x: Tensor) -> AbstractContextManager[None]:
        # oneDNN generates code for each new shape, which a short or odd tile would not repay.
        return onednn.products() if x.is_cpu and self.size % TILE == 0 and onednn.is_faster() else nullcontext()

    def _cleared(self, tiles: Tensor, real: Tensor | None) -> Tensor:
        if real is not None:
            padded = ~self.view(real[:, None, :, None])
            if not tiles.is_cpu or padded.any():
                # All bits on or off: `masked_fill` is not vectorised, and a product would keep NaN.
                bits = tiles.view(torch.int32)
                bits &= padded.int().sub_(1)
        return tiles.flatten(0, 2).flatten(1, 2)


def groups(q: Tensor, v: Tensor, length: int) -> Iterator[slice]:
    """The sequences that are scanned together."""
    count = max(1, _tokens(q, v) // max(length, 1))
    return (slice(first, min(first + count, len(q))) for first in range(0, len(q), count))


def spans(q: Tensor, v: Tensor, sequences: slice, length: int, causal: bool, dtype: torch.dtype) -> list[Span]:
    """Unless the scan is causal no pair is computed, and a span is one tall tile."""
    most, whole = _tokens(q, v), length - length % TILE
    runs = [(start, min(most, whole - start)) for start in range(0, whole, most)]
    runs += [(whole, length - whole)] * (whole < length)
    sizes = [min(count, TILE) if causal else count for _, count in runs]
    return [Span(sequences, v.shape[1], start, count // size, size, dtype) for (start, count), size in zip(runs, sizes)]


def _tokens(q: Tensor, v: Tensor) -> int:
    threads = min(torch.get_num_threads(), 32) if q.is_cpu else 32
    elements = threads * setting(q.device, "scan-elements", ELEMENTS_PER_THREAD)
    return math.ceil(elements / (q.shape[1] * max(q.shape[3], v.shape[3], TILE) * TILE)) * TILE
