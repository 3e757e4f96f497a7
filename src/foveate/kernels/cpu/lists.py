"""Cut a listed pass into strips: the tiles of a sequence and head that have equally many visits."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.cpu.steps import Call, Step, Tiles, spans
from foveate.planning import TILE, ListedPass
from foveate.planning.dense import unpack_bits


class ListStrip(NamedTuple):
    sequence: int | None  # None for all
    head: int | None
    source: ListedPass
    rows: Tensor  # (tiles, height)
    visits: Tensor  # (tiles, visits) the start of each in the pass's columns
    masks: Tensor | None  # (tiles, visits) the number of each one's mask, or -1
    merges: bool

    def pairs(self, batch: int, heads: int) -> int:
        planes = (batch if self.sequence is None else 1) * (heads if self.head is None else 1)
        return self.rows.numel() * self.visits.shape[1] * TILE * planes

    def steps(self, call: Call) -> Iterator[Step]:
        (count, height), windows = self.rows.shape, self.source.columns.unfold(0, TILE, 1)
        for visits in spans(self.visits.shape[1], call.budget.columns // TILE):
            width, masked = (visits.stop - visits.start) * TILE, None
            for tiles, sequences, heads, kv_heads in call.batches(
                self.sequence, count, count, height, width, self.head
            ):
                if tiles != masked:
                    masked, (mask, empty) = tiles, self._mask(tiles, visits, call)
                    rows, columns = self.rows[tiles], windows[self.visits[tiles, visits]].flatten().long()
                yield Step(
                    Tiles(sequences, heads, rows.flatten(), len(rows), height, height),
                    Tiles(sequences, kv_heads, columns, len(rows), width, width),
                    mask,
                    empty,
                    self.merges or visits.start > 0,
                )

    def _mask(self, tiles: slice, visits: slice, call: Call) -> tuple[Tensor | None, Tensor | None]:
        if self.masks is None:
            return None, None
        numbers, height = self.masks[tiles, visits], self.rows.shape[1]
        words = self.source.bits[numbers].masked_fill_(numbers[..., None, None] < 0, -1)
        words = words.flatten(1, 2).mT[:, None, :height].contiguous()
        return unpack_bits(words, _octet_masks(call.dtype, call.device)), (words == 0).all(-1)


def list_strips(one: ListedPass, merges: bool) -> list[ListStrip]:
    batch, heads, tile_count, _ = one.spans.shape
    lane = torch.arange(TILE, device=one.rows.device)
    found = []
    for sequence, head in itertools.product(range(batch), range(heads)):
        first, middle, stop, first_mask = one.spans[sequence, head].long().unbind(1)
        tops = torch.arange(tile_count, device=lane.device) * TILE
        heights = (one.real_rows[sequence] - tops).clamp(0, TILE)
        kinds, kind_of_tile = torch.stack([stop - first, heights, stop > middle], 1).unique(dim=0, return_inverse=True)
        for number, (visit_count, height, is_masked) in enumerate(kinds.tolist()):
            if visit_count:
                tiles = (kind_of_tile == number).nonzero()
                visits = first[tiles] + torch.arange(visit_count, device=lane.device)
                masks = (visits - middle[tiles] + first_mask[tiles]).where(visits >= middle[tiles], -1)
                found.append(
                    ListStrip(
                        sequence if batch > 1 else None,
                        head if heads > 1 else None,
                        one,
                        one.rows[sequence][tops[tiles] + lane[:height]].long(),
                        one.visits[visits],
                        masks.int() if is_masked else None,
                        merges,
                    )
                )
    return found


@cache
def _octet_masks(dtype: torch.dtype, device: torch.device) -> Tensor:
    """`(256, 8)`: 0 for each set bit of a byte, and -inf for each clear one."""
    return (torch.arange(256)[:, None] >> torch.arange(8) & 1).to(device, dtype).log()
