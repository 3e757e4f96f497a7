"""A step: what a kernel is given at one time."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.cpu.tiles import Tiles


class Masks(NamedTuple):
    """What hides pairs in a batch of tiles. Columns outside every span are seen by all rows."""

    spans: list[tuple[slice, Tensor]]  # some columns, and their (tiles or 1, 1, rows, columns) of 0 or -inf
    empty: Tensor | None  # (tiles or 1, 1, rows) bool: the rows that see nothing, if there are any

    def to(self, device: torch.device) -> "Masks":
        empty = None if self.empty is None else self.empty.to(device)
        return Masks([(columns, mask.to(device)) for columns, mask in self.spans], empty)


class Step(NamedTuple):
    heads: slice
    kv_heads: slice
    rows: Tiles
    columns: Tiles
    masks: Masks
    merges: bool  # an earlier step may have had these rows
    fused: bool  # it is for the fused kernel, so a mask spans all columns

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.columns.nbytes + sum(mask.nbytes for _, mask in self.masks.spans)

    def queries(self, q: Tensor) -> Tensor:
        q, empty = self.rows.read(q, self.heads), self.masks.empty
        # A padded query may hold NaN, which a mask does not stop.
        return q if empty is None else q.masked_fill(empty[..., None], 0)

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries(q), self.columns.read(k, self.kv_heads), self.columns.read(v, self.kv_heads)

    @property
    def whole_mask(self) -> Tensor | None:
        return self.masks.spans[0][1] if self.masks.spans else None
