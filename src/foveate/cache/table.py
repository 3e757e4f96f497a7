"""Which sequence holds which page. This is bookkeeping on the host, and touches no tensor."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from foveate.kernels.paging import PAGE


class PoolFull(RuntimeError):
    """A step needs more pages than a cache of fixed size has free. Every sequence is as it was."""


@dataclass(eq=False)
class Sequence:
    length: int = 0
    pages: dict[int, int] = field(default_factory=dict)  # from a page's number in the sequence, rising, to its place
    states: dict[Any, Any] = field(default_factory=dict)  # of methods. Forks share the values, so none is ever changed.
    cursor: int = -1  # the best place for its next page


def pages_for(length: int) -> int:
    return -(-length // PAGE)


class Table:
    """Pages that follow each other in a sequence do so in the pool where they can, so that a CPU reads them as one."""

    def __init__(self, capacity: int) -> None:
        self.users = [0] * capacity
        self.taken = bytearray(capacity)

    @property
    def free(self) -> int:
        return self.taken.count(0)

    @property
    def used(self) -> int:
        return self.taken.count(1)

    def share(self, places: Iterable[int]) -> None:
        for place in places:
            self.users[place] += 1

    def release(self, sequence: Sequence, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            place = sequence.pages.pop(number)
            self.users[place] -= 1
            self.taken[place] = self.users[place] > 0

    def take(self, sequence: Sequence, count: int) -> list[int]:
        """Free places for a sequence's next pages."""
        places = []
        for left in range(count, 0, -1):
            if not 0 <= sequence.cursor < len(self.taken) or self.taken[sequence.cursor]:
                sequence.cursor = self._room_for(left)
            places.append(place := sequence.cursor)
            self.users[place], self.taken[place], sequence.cursor = 1, True, place + 1
        return places

    def repack(self, room: dict[Sequence, int]) -> list[int]:
        """Lay out all sequences, each with so many free pages after it. Gives each new place's old one, or -1."""
        moved, sources = dict[int, int](), list[int]()
        for sequence, free in room.items():
            for place in sequence.pages.values():
                if place not in moved:
                    moved[place] = len(sources)
                    sources.append(place)
            sequence.pages = {number: moved[place] for number, place in sequence.pages.items()}
            sequence.cursor = len(sources)
            sources += [-1] * free
        self.users = [0 if place < 0 else self.users[place] for place in sources]
        self.taken = bytearray(place >= 0 for place in sources)
        return sources

    def _room_for(self, count: int) -> int:
        """In the middle of the widest gap, which leaves the sequence before it room to grow as well."""
        start, stop = max((gap.span() for gap in re.finditer(b"\0+", self.taken)), key=lambda gap: gap[1] - gap[0])
        return start and start + max(0, stop - start - count) // 2
