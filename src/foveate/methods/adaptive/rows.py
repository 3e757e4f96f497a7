"""The slots that each query sees, and the same for a tile of queries."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.patterns.ranges import FAR
from foveate.planning import TILE
from foveate.planning.counting import count_below, take
from foveate.planning.packing import Numbering


class Rows(NamedTuple):
    """Tensors are `(batch or 1, rows)`. A query that sees no key has an empty range."""

    start: Tensor  # the slot of its first real key
    stop: Tensor
    seat: Tensor  # the real key nearest to its own position
    pairs: Tensor  # how many real keys it sees
    is_short: Tensor  # its document is, and gets exact attention

    @staticmethod
    def of(numbering: Numbering, causal: bool, dense_below: int) -> "Rows":
        position, length, kv_len = numbering.queries.position, numbering.queries.length, numbering.key_rank.shape[1]
        pairs = (position + 1).clamp(min=0).minimum(length) if causal else length
        pairs = pairs if numbering.real_queries is None else pairs * numbering.real_queries
        slots = count_below(numbering.key_rank, kv_len)[:, 1:] - 1  # of the real key of each rank
        start, last, seat = (
            take(slots, (numbering.origin + x).clamp(0, kv_len - 1))
            for x in (torch.zeros_like(pairs), pairs - 1, position.clamp(min=0).minimum(pairs - 1))
        )
        return Rows(
            start,
            torch.where(pairs > 0, last + 1, start),
            seat,
            *(x.expand_as(start) for x in (pairs, (pairs > 0) & (length < dense_below))),
        )

    def hull(self, start: Tensor, stop: Tensor) -> Tensor:
        """`(batch or 1, tiles, 2)`: the range that holds those of a tile's rows, or an empty one."""
        sees = self.pairs > 0
        stop = by_tile(stop * sees).amax(2)
        return torch.stack([by_tile(start.where(sees, FAR), FAR).amin(2).minimum(stop), stop], 2)


def by_tile(x: Tensor, fill: int = 0) -> Tensor:
    """The last axis as `(tiles, TILE)`."""
    return pad(x, (0, -x.shape[-1] % TILE), value=fill).unflatten(-1, (-1, TILE))


def tile_views(x: Tensor) -> list[Tensor]:
    """`(batch, heads, rows, ...)` as `(batch, heads, tiles, height, ...)`: its whole tiles, and a short last one."""
    whole = x.shape[2] - x.shape[2] % TILE
    parts = x[:, :, :whole], x[:, :, whole:]
    return [part.unflatten(2, (-1, min(part.shape[2], TILE))) for part in parts if part.shape[2]]
