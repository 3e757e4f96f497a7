"""A step: a batch of equal tiles, and how to read and write them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

MOST_COLUMNS = 16384  # of a tile in one step


class Tiles(NamedTuple):
    """`count` tiles of `size` tokens, which start `step` apart among the tokens that `index` picks.

    They are read as `(count, heads, size, features)` from one sequence, or as `(sequences, heads, size, features)` when
    there is one tile. Where `index` is a slice that is a view, however far the tiles overlap.
    """

    sequences: slice
    heads: slice
    index: slice | Tensor
    count: int  # type: ignore[assignment]
    size: int
    step: int

    def read(self, x: Tensor) -> Tensor:
        if isinstance(self.index, slice):
            return self._cut(x[self.sequences, self.heads, self.index])
        return self._cut(_gather(x[self.sequences, self.heads], self.index))

    def write(self, x: Tensor, values: Tensor) -> None:
        """For tiles that follow each other, as rows do."""
        if isinstance(self.index, slice):
            self.read(x).copy_(values)
        else:
            x[self.sequences, self.heads].index_copy_(2, self.index, self._join(values).to(x.dtype))

    def blend(self, x: Tensor, values: Tensor, share: Tensor) -> None:
        """Move `x` towards `values` by `share`."""
        target = self.read(x)
        if target.dtype == share.dtype:
            target.lerp_(values.to(share.dtype), share)
        else:
            target.copy_(target.to(share.dtype).lerp_(values.to(share.dtype), share))
        if not isinstance(self.index, slice):
            self.write(x, target)

    def add(self, x: Tensor, values: Tensor) -> None:
        """Tiles may overlap, and tokens repeat."""
        if isinstance(self.index, slice):
            self._fold(x[self.sequences, self.heads, self.index], values)
            return
        x = x[self.sequences, self.heads]
        if self.count == 1 or self.step == self.size:
            span = self._join(values).to(x.dtype)
        else:
            span = x.new_zeros(1, x.shape[1], len(self.index), x.shape[3])
            self._fold(span, values)
        x.index_add_(2, self.index, span)

    def tokens(self, device: torch.device) -> Tensor:
        """`(count, 1, size, 1)`: the index of each token."""
        index = self.index
        index = torch.arange(index.start, index.stop, device=device) if isinstance(index, slice) else index
        return self._cut(index.int()[None, None, :, None])

    def _cut(self, span: Tensor) -> Tensor:
        if self.count == 1:
            return span
        _, heads, _, features = span.shape
        return span.as_strided(
            (self.count, heads, self.size, features), (self.step * span.stride(2), *span.stride()[1:])
        )

    def _join(self, values: Tensor) -> Tensor:
        return values if self.count == 1 else values.transpose(0, 1).flatten(1, 2)[None]

    def _fold(self, span: Tensor, values: Tensor) -> None:
        tiles = self._cut(span)
        if self.count == 1 or self.step >= self.size:
            tiles.add_(values)
        elif self.step * self.count < self.size:
            for tile, value in zip(tiles, values):
                tile.add_(value)
        else:
            # The same `step` tokens of each tile do not overlap.
            for part, value in zip(tiles.split(self.step, 2), values.split(self.step, 2)):
                part.add_(value)


class Step(NamedTuple):
    rows: Tiles
    columns: Tiles  # over the key heads of the rows' query heads
    mask: Tensor | None  # (tiles, sequences or 1, heads or 1, rows, columns): 0 or -inf
    empty: Tensor | None  # (the same, rows) bool: the rows that the mask hides whole, where there can be any
    merges: bool  # an earlier step may have had these rows


class Budget(NamedTuple):
    """The most that a kernel wants in one step."""

    pairs: int
    rows: int  # of one tile
    columns: int


class Call(NamedTuple):
    """What turns a strip into steps."""

    batch: int
    heads: int
    kv_heads: int
    dtype: torch.dtype  # of masks
    device: torch.device
    budget: Budget

    def batches(
        self, sequence: int | None, tiles: int, together: int, height: int, width: int, head: int | None = None
    ) -> Iterator[tuple[slice, slice, slice, slice]]:
        """The tiles, sequences, query heads and key heads of each step. A step has one tile or one sequence."""
        group = self.heads // self.kv_heads
        # A low or narrow tile costs what it reads and writes.
        fit = max(1, self.budget.pairs // (max(height, 32) * max(width, 128) * (group if head is None else 1)))
        if head is None:
            heads = [(slice(x.start * group, x.stop * group), x) for x in spans(self.kv_heads, fit)]
            fit = max(1, fit // self.kv_heads)
        else:
            heads = [(slice(head, head + 1), slice(head // group, head // group + 1))]
        batch = self.batch if sequence is None else 1
        tiles_fit, sequences_fit = (min(fit, together), 1) if together >= batch else (1, fit)
        sequences = spans(batch, sequences_fit) if sequence is None else [slice(sequence, sequence + 1)]
        for tile_span, sequence_span, head_spans in itertools.product(spans(tiles, tiles_fit), sequences, heads):
            yield tile_span, sequence_span, *head_spans


def spans(length: int, most: int) -> list[slice]:
    """Cut `length` into the fewest parts of at most `most`, about equal, and in multiples of 16 if `most` is one."""
    if length <= most:
        return [slice(0, length)]
    size = -(-length // -(-length // most))
    size += -size % 16 if most % 16 == 0 else 0
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]


def _gather(x: Tensor, index: Tensor) -> Tensor:
    """`x[:, :, index]`. Selecting along the first axis of a matrix is three times as fast, so see `x` as one."""
    batch, heads, _, features = x.shape
    unit = math.gcd(*x.stride()[:3]) or 1
    strides = [stride // unit for stride in x.stride()[:3]]
    matrix = x.as_strided((1 + sum((size - 1) * s for size, s in zip(x.shape, strides)), features), (unit, x.stride(3)))
    planes = [b * strides[0] + h * strides[1] for b in range(batch) for h in range(heads)]
    rows = torch.add(index.new_tensor(planes)[:, None], index, alpha=strides[2])
    return matrix.index_select(0, rows.view(-1)).view(batch, heads, -1, features)
