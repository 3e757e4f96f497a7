"""Which rank holds which tokens.

A sequence is cut into twice as many chunks as there are ranks, and rank `r` holds chunk `r` from the front and chunk
`r` from the back. So each has the same causal work, and the chunks next to its own are on the ranks next to it.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    length: int
    ranks: int

    @property
    def lengths(self) -> list[int]:
        """Of the shards."""
        return [self.length // self.ranks + (rank < self.length % self.ranks) for rank in range(self.ranks)]

    @property
    def sizes(self) -> list[int]:
        """Of the chunks, in the order of the sequence."""
        return [length - length // 2 for length in self.lengths] + [length // 2 for length in self.lengths[::-1]]

    @property
    def edges(self) -> list[int]:
        return [0, *accumulate(self.sizes)]

    def chunks(self, rank: int) -> tuple[int, int]:
        return rank, 2 * self.ranks - 1 - rank

    def slots(self, rank: int, device: torch.device) -> Tensor:
        edges = self.edges
        return torch.cat([torch.arange(*edges[c : c + 2], dtype=torch.int32, device=device) for c in self.chunks(rank)])


def in_order(by_rank: Tensor) -> Tensor:
    """From `(ranks, 2, ...)` to `(chunks, ...)`."""
    return torch.cat([by_rank[:, 0], by_rank[:, 1].flip(0)])


def by_rank(in_order: Tensor) -> Tensor:
    """The reverse."""
    front, back = in_order.chunk(2)
    return torch.stack([front, back.flip(0)], 1)
