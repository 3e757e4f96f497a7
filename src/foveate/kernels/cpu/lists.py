"""One head of a listed pass in tiles. A tile's columns are its visits, one after another."""

from functools import cache

import torch
from torch import Tensor

from foveate.kernels.cpu.steps import Masks
from foveate.planning import TILE, ListedPass
from foveate.planning.dense import unpack_bits


class ListTiles:
    def __init__(self, one: ListedPass, head: int | None) -> None:
        self.one, self.head, (self.batch, _, count, _) = one, head, one.spans.shape
        self.spans, numbers = one.spans[:, head or 0].flatten(0, 1).long(), torch.arange(self.batch * count)
        self.planes, self.tops = numbers // count, numbers % count * TILE
        self.heights = (one.rows.shape[1] - self.tops).clamp(max=TILE)
        first, middle, stop, first_mask = self.spans.unbind(1)
        # The spare lanes of a tile's last visit come last, so whole quarters of it can go.
        halves = one.bits[(first_mask + stop - middle - 1).clamp_(min=0)].view(torch.int16).unflatten(2, (TILE, 2))
        spare = (halves == 0).all(2).flatten(1).flip(1).cumprod(1).sum(1) * (middle < stop)
        self.widths = (stop - first) * TILE - spare * (TILE // 4)
        self.length, self.room = count * TILE, torch.zeros_like(self.widths)

    def rows(self, tiles: Tensor, places: Tensor) -> Tensor:
        return self.one.rows[self.planes[tiles, None], places].long()

    def columns(self, tiles: Tensor, span: slice) -> Tensor:
        visits, _, stop, _ = self._visits(tiles, span)
        columns = self.one.columns.unfold(0, TILE, 1)[self.one.visits[visits.minimum(stop - 1)]]
        return columns.flatten(1)[:, : span.stop - span.start].long()

    def masks(self, tiles: list[int], rows: Tensor, span: slice, whole: bool, dtype: torch.dtype) -> Masks:
        visits, middle, stop, first_mask = self._visits(tiles, span)
        full = int((visits < middle).all(0).sum())
        if full == visits.shape[1]:
            return Masks([], None)
        full *= not whole
        visits = visits[:, full:]
        words = self.one.bits[(visits.minimum(stop - 1) - middle + first_mask).clamp_(min=0)]
        words.masked_fill_((visits < middle)[..., None, None], -1).masked_fill_((visits >= stop)[..., None, None], 0)
        words = words.flatten(1, 2).mT[:, None, : rows.shape[1]].contiguous()
        empty, edge = (words == 0).all(-1), slice(full * TILE, span.stop - span.start)
        mask = unpack_bits(words, _octet_masks(dtype))[..., : edge.stop - edge.start]
        return Masks([(edge, mask)], empty if not full and empty.any() else None)

    def _visits(self, tiles: Tensor | list[int], span: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The visits in `span`, which may run past a tile's last, and the rest of each tile's entry in the plan."""
        first, middle, stop, first_mask = self.spans[tiles].split(1, 1)
        return first + torch.arange(span.start // TILE, -(-span.stop // TILE)), middle, stop, first_mask


@cache
def _octet_masks(dtype: torch.dtype) -> Tensor:
    """`(256, 8)`: 0 for each set bit of a byte, and -inf for each clear one."""
    return (torch.arange(256)[:, None] >> torch.arange(8) & 1).to(dtype).log()
