"""Sets of keys as a few ranges for each query, and their algebra.

Every operation is built from minima and maxima of the bounds. So if no bound falls from one query to the next, no bound
of the result does, and such a staircase can be transposed by counting.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

FAR = 2**30 - 1  # beyond every position, and twice it still fits in int32


@dataclass(frozen=True)
class Ranges:
    """Query `i` has the keys `start[r, ..., i] <= j < stop[r, ..., i]`. Along `r` they are disjoint and in order."""

    start: Tensor
    stop: Tensor

    @staticmethod
    def between(start: Tensor | int, stop: Tensor | int, like: Tensor) -> "Ranges":
        """One range for each query of `like`. `start` must not exceed `stop`."""
        start, stop = (x if isinstance(x, Tensor) else like.new_full((), x) for x in (start, stop))
        return Ranges(start.expand(1, *like.shape), stop.expand(1, *like.shape))

    def __len__(self) -> int:
        return len(self.start)

    def __or__(self, other: "Ranges") -> "Ranges":
        # A union does not change when starts and stops are sorted apart from each other.
        start, stop = _sorted(self.start, other.start), _sorted(self.stop, other.stop)
        start[1:].clamp_(min=stop[:-1])
        return Ranges(start, stop)

    def __and__(self, other: "Ranges") -> "Ranges":
        if len(other) == 1:
            return self.clamp(other.start, other.stop)
        if len(self) == 1:
            return other & self
        # A key is in both where a range starts before the previous one has stopped.
        start, stop = _sorted(self.start, other.start)[1:], _sorted(self.stop, other.stop)[:-1]
        return Ranges(start, torch.maximum(start, stop))

    def __invert__(self) -> "Ranges":
        far = torch.full_like(self.start[:1], FAR)
        return Ranges(torch.cat([-far, self.stop]), torch.cat([self.start, far]))

    def clamp(self, start: Tensor, stop: Tensor) -> "Ranges":
        return Ranges(self.start.clamp(start, stop), self.stop.clamp(start, stop))

    def contains(self, keys: Tensor) -> Tensor:
        inside = (keys >= self.start[0]) & (keys < self.stop[0])
        for start, stop in zip(self.start[1:], self.stop[1:]):
            inside |= (keys >= start) & (keys < stop)
        return inside


def _sorted(first: Tensor, second: Tensor) -> Tensor:
    """Merge two tensors that are each sorted along their first axis."""
    if len(first) * len(second) > 16:
        return torch.cat([first, second]).sort(dim=0).values
    # `sort` is slow on a million lists of three.
    merged = list(first)
    for carried in second:
        for index, held in enumerate(merged):
            merged[index], carried = torch.minimum(held, carried), torch.maximum(held, carried)
        merged.append(carried)
    return torch.stack(merged)
