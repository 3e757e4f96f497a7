"""Patterns that give query `i` one range of positions `j`, whole or at a stride."""

from torch import Tensor

from foveate.patterns.base import Lanes, Pattern, Strided, immutable
from foveate.patterns.ranges import FAR, Ranges
from foveate.patterns.tokens import Tokens


@immutable
class Causal(Pattern):
    """`j <= i`."""

    def reach(self, queries: Tokens) -> Ranges:
        return Ranges.between(-FAR, queries.position + 1, queries.position)

    def is_causal(self) -> bool:
        return True


@immutable
class Window(Pattern):
    """`-after * dilation <= i - j <= before * dilation` and `(i - j) % dilation == 0`.

    `sliding_window=4096` in transformers is `Window(4095, 0)`.
    """

    before: int
    after: int
    dilation: int = 1

    def __post_init__(self) -> None:
        self._count("before", 0)
        self._count("after", 0)
        self._count("dilation", 1)

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        near = super().sees(queries, keys)
        return near if self.dilation == 1 else near & Strided(self.dilation).sees(queries, keys)

    def reach(self, queries: Tokens) -> Ranges:
        before, after = (min(side * self.dilation, FAR) for side in (self.before, self.after))
        return Ranges.between(queries.position - before, queries.position + (after + 1), queries.position)

    def is_causal(self) -> bool:
        return self.after == 0

    def may_see(self, query: int, start: int, stop: int) -> bool:
        return stop > query - self.before * self.dilation

    def by_lanes(self) -> dict[Lanes, Pattern]:
        return {Strided(self.dilation): Window(self.before * self.dilation, self.after * self.dilation)}

    def __repr__(self) -> str:
        return f"Window({self.before}, {self.after}{f', dilation={self.dilation}' * (self.dilation > 1)})"


@immutable
class Chunks(Pattern):
    """`i // size == j // size`."""

    size: int

    def __post_init__(self) -> None:
        self._count("size", 1)

    def reach(self, queries: Tokens) -> Ranges:
        start = queries.position - queries.position % self.size
        return Ranges.between(start, start + self.size, start)

    def may_see(self, query: int, start: int, stop: int) -> bool:
        return stop > query - query % self.size


@immutable
class Sinks(Pattern):
    """`j < count`."""

    count: int

    def __post_init__(self) -> None:
        self._count("count", 0)

    def reach(self, queries: Tokens) -> Ranges:
        return Ranges.between(-FAR, self.count, queries.position)

    def may_see(self, query: int, start: int, stop: int) -> bool:
        return start < self.count


@immutable
class From(Pattern):
    """`j >= first`: all that `Sinks(first)` does not see."""

    first: int

    def reach(self, queries: Tokens) -> Ranges:
        return Ranges.between(self.first, FAR, queries.position)


@immutable
class Offsets(Pattern):
    """`start <= j - i < stop`. It cuts another pattern into bands, so it voids no query that the other keeps."""

    start: int
    stop: int
    positional = False

    def reach(self, queries: Tokens) -> Ranges:
        start, stop = ((queries.position + offset).clamp(-FAR, FAR) for offset in (self.start, self.stop))
        return Ranges.between(start, stop, start)
