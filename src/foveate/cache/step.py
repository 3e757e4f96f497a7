"""A step: new tokens for some sequences. The host works it out once, and every layer then runs it on the device."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from foveate.cache.pool import Writes
from foveate.cache.seeing import words_of
from foveate.cache.table import Sequence
from foveate.kernels.paging import MOST_QUERIES, PAGE, Visits
from foveate.patterns import Pattern

YOUNG = 16
Found = TypeVar("Found")
Indices = TypeVar("Indices", Writes, Visits, "Codes")
Buffers = dict[tuple[Any, ...], Any]  # the indices of static steps, by the arguments that made them


class Listing(NamedTuple):
    """`(batch, pages)` int32 on the host. Each sequence's come last in its row, after numbers of -1."""

    numbers: Tensor
    places: Tensor


class Codes(NamedTuple):
    """Of a bias, as `Pager.decode` takes them."""

    queries: Tensor
    keys: Tensor


class Known(dict[Hashable, Any]):
    """A step's indices on their devices. A copy starts empty."""

    def __reduce__(self) -> tuple[type["Known"], tuple[()]]:
        return Known, ()


_KNOWN = WeakValueDictionary[Hashable, Known]()  # by the lengths and pages that they follow from


class Step:
    """Its sequences have their new pages already, but keep their old lengths and states until every layer has run."""

    def __init__(self, sequences: list[Sequence], length: int, real: Tensor | None, margin: int) -> None:
        self.sequences, self.length, self.real, self.margin = sequences, length, real, margin
        self.starts = [sequence.length for sequence in sequences]
        self.counts = [length] * len(sequences) if real is None else real.sum(1).tolist()
        self.states: list[dict[Any, Any]] = [{} for _ in sequences]  # what changes in each sequence's
        self.done: set[int] = set()  # layers
        self.shared: dict[Hashable, Any] = {}
        self.known: Known | None = None
        self._buffers: Buffers | None = None
        self._width = 0  # of a static step's visits

    @cached_property
    def positions(self) -> Tensor:
        """`(batch, length)` int32 on the host, and -1 at padding."""
        starts = torch.tensor([[start] for start in self.starts], dtype=torch.int32)
        if self.real is not None:
            return (starts + self.real.cumsum(1, dtype=torch.int32) - 1).where(self.real, -1)
        return starts if self.length == 1 else starts + torch.arange(self.length, dtype=torch.int32)

    @cached_property
    def young(self) -> list[int]:
        """The rows that write to a first page which holds only a few tokens."""
        return [
            row for row, x in enumerate(self.sequences) if 0 < x.length <= YOUNG and self.counts[row] and 0 in x.pages
        ]

    @property
    def is_static(self) -> bool:
        return self._buffers is not None

    def make_static(self, buffers: Buffers, pages: int) -> None:
        """Put its indices in these, since a replayed graph reads them there and runs none of this code."""
        self._buffers, self._width, self.known = buffers, pages, Known()
        for name, *arguments in buffers:
            getattr(self, name)(*arguments)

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
        return self._on_device(("writes", device), self._writes)

    def visits(self, pattern: Pattern, heads: int, device: torch.device) -> Visits:
        def make() -> Visits:
            numbers, places = self.held()
            return Visits(places[:, None], words_of(pattern, heads, self.positions, numbers), {})

        return self._on_device(("visits", pattern, heads, device), make)

    def codes(self, radius: int, device: torch.device) -> Codes:
        """For its visits, and a table that reaches so far."""
        return self._on_device(
            ("codes", radius, device), lambda: Codes(self.positions - radius, self.held().numbers * PAGE)
        )

    def held(self) -> Listing:
        """Of all pages of its sequences."""
        return self.once("held", lambda: self.listing([list(sequence.pages) for sequence in self.sequences]))

    def listing(self, numbers: list[list[int]]) -> Listing:
        """Of these pages of each sequence. It has at least one column."""
        width = max(1, self._width, *map(len, numbers))
        places = [list(map(sequence.pages.__getitem__, own)) for sequence, own in zip(self.sequences, numbers)]
        return Listing._make(
            torch.tensor([[fill] * (width - len(row)) + row for row in rows], dtype=torch.int32)
            for rows, fill in [(numbers, -1), (places, 0)]
        )

    def _on_device(self, key: tuple[Any, ...], make: Callable[[], Indices]) -> Indices:
        # A copy to the device may still be under way, which only its own stream waits for.
        stream = key[-1].type == "cuda" and not self.is_static and torch._C._cuda_getCurrentRawStream(key[-1].index)
        if self.known is None:
            self.known = self._known_to_others()
        if (found := self.known.get((key, stream))) is None:
            made = make()
            held = [None] * len(made) if self._buffers is None else self._buffers.get(key, [None] * len(made))
            found = self.known[key, stream] = type(made)(*(_moved(*pair, key[-1]) for pair in zip(made, held)))
            if self._buffers is not None:
                self._buffers[key] = found
        return found

    def _known_to_others(self) -> Known:
        """Equal steps of other caches share their indices, for as long as one of those caches holds them.

        Where each layer of a model has a cache of its own, only the first then works them out.
        """
        if self.real is not None or not self.is_short:
            return Known()
        layout = self.length, *((x.length, *x.pages, *x.pages.values()) for x in self.sequences)
        return _KNOWN.setdefault(layout, Known())

    def _writes(self) -> Writes:
        pages, latest = [], []
        for sequence, start in zip(self.sequences, self.starts):
            numbers = range(start // PAGE, start // PAGE + self.length // PAGE + 2)
            pages.append([(sequence.pages.get(number, -1), number * PAGE >= start) for number in numbers])
            latest.append(sequence.pages.get((start - 1) // PAGE, -1))
        columns = (self.positions // PAGE - torch.tensor(self.starts)[:, None] // PAGE).clamp_(min=0)
        places, opens = torch.tensor(pages).take_along_dim(columns[..., None], 1).flatten(0, 1).unbind(1)
        slots, kept = places * PAGE + self.positions.flatten() % PAGE, (places >= 0) & (self.positions.flatten() >= 0)
        tokens = None if kept.all() else kept.nonzero()[:, 0]
        if self.is_static and tokens is not None:
            raise ValueError("a static step keeps all of its tokens, but this cache's pattern never sees some of them")
        slots, opens = (x.contiguous() if tokens is None else x[tokens] for x in (slots, opens))
        return Writes(tokens, slots, opens, torch.tensor(latest))


def sent(x: Tensor, device: torch.device) -> Tensor:
    """From the host, without waiting for the kernels that are queued on the device."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def _moved(x: Any, buffer: Tensor | None, device: torch.device) -> Any:
    """A field of a step's indices, on its device."""
    if not isinstance(x, Tensor):
        return x
    if buffer is None:
        return sent(x, device)
    with torch.inference_mode():  # in which the buffer may have been made
        buffer.copy_(sent(x, device))
    return buffer
