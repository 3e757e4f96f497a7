"""A step: new tokens for some sequences. The host works it out once, and every layer then runs it on the device."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from foveate.cache.pool import Writes
from foveate.cache.seeing import words_of
from foveate.cache.table import Sequence
from foveate.kernels.paging import MOST_QUERIES, PAGE, Visits
from foveate.patterns import Pattern

Found = TypeVar("Found")


class Listing(NamedTuple):
    """`(batch, pages)` int32 on the host. Each sequence's come last in its row, after numbers of -1."""

    numbers: Tensor
    places: Tensor


class Step:
    """Its sequences have their new pages already, but keep their old lengths and states until every layer has run."""

    def __init__(self, sequences: list[Sequence], length: int, real: Tensor | None, opened: list[list[int]]) -> None:
        self.sequences, self.length, self.real, self.opened = sequences, length, real, opened
        self.starts = [sequence.length for sequence in sequences]
        self.counts = [length] * len(sequences) if real is None else real.sum(1).tolist()
        offsets = torch.arange(length, dtype=torch.int32) if real is None else real.cumsum(1, dtype=torch.int32) - 1
        positions = torch.tensor(self.starts, dtype=torch.int32)[:, None] + offsets
        self.positions = positions if real is None else positions.where(real, -1)  # (batch, length) on the host
        self.states: list[dict[Any, Any]] = [{} for _ in sequences]  # what changes in each sequence's
        self.done: set[int] = set()  # layers
        self.shared: dict[Hashable, Any] = {}

    @property
    def is_short(self) -> bool:
        """Whether the kernels for decoding take it."""
        return self.length <= MOST_QUERIES

    def once(self, key: Hashable, make: Callable[[], Found]) -> Found:
        """What the first layer has worked out, for the others."""
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    def key_mask(self, device: torch.device) -> Tensor | None:
        return self.once(("key_mask", device), lambda: None if self.real is None else self.real.to(device))

    def writes(self, device: torch.device) -> Writes:
        return self.once(
            ("writes", device), lambda: Writes._make(x if x is None else x.to(device) for x in self._writes())
        )

    def visits(self, pattern: Pattern, heads: int, device: torch.device) -> Visits:
        def make() -> Visits:
            numbers, places = self.listing([list(sequence.pages) for sequence in self.sequences])
            return Visits(places[:, None].to(device), words_of(pattern, heads, self.positions, numbers).to(device), {})

        return self.once(("visits", pattern, heads, device), make)

    def listing(self, numbers: list[list[int]]) -> Listing:
        """Of these pages of each sequence. It has at least one column."""
        width = max(1, *map(len, numbers))
        places = [list(map(sequence.pages.__getitem__, own)) for sequence, own in zip(self.sequences, numbers)]
        return Listing._make(
            torch.tensor([[fill] * (width - len(row)) + row for row in rows], dtype=torch.int32)
            for rows, fill in [(numbers, -1), (places, 0)]
        )

    def _writes(self) -> Writes:
        pages, latest = [], []
        for sequence, start, opened in zip(self.sequences, self.starts, self.opened):
            numbers, is_new = range(start // PAGE, start // PAGE + self.length // PAGE + 2), set(opened)
            pages.append([(sequence.pages.get(number, -1), number in is_new) for number in numbers])
            latest.append(sequence.pages.get((start - 1) // PAGE, -1))
        columns = (self.positions // PAGE - torch.tensor(self.starts)[:, None] // PAGE).clamp_(min=0)
        places, opens = torch.tensor(pages).take_along_dim(columns[..., None], 1).flatten(0, 1).unbind(1)
        slots, kept = places * PAGE + self.positions.flatten() % PAGE, (places >= 0) & (self.positions.flatten() >= 0)
        tokens = None if kept.all() else kept.nonzero()[:, 0]
        return Writes(
            tokens, *(x.contiguous() if tokens is None else x[tokens] for x in (slots, opens)), torch.tensor(latest)
        )
