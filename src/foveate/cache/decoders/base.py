"""What a cache asks of a method, and the answers for a pattern and for any method at all."""

from copy import copy
from typing import NamedTuple

from torch import Tensor

from foveate.cache.reading import Reading
from foveate.cache.step import Step, sent
from foveate.cache.table import Sequence
from foveate.kernels.paging import Visits
from foveate.methods.base import Method, Result, run
from foveate.patterns import Causal, Pattern

CAUSAL = Causal()


class Decoder:
    """This one keeps every page, and runs its method on all of them.

    One with a state reads it from `Sequence.states`, and leaves the next in `Step.states`, both under `(self, layer)`.
    """

    def __init__(self, method: Pattern | Method) -> None:
        self.method = method

    def attend(self, reading: Reading) -> Result:
        """Give the step's result, and `follow` it."""
        self.follow(reading)
        if reading.step.is_short and any(reading.step.starts):
            return self.decode(reading)
        return self.rerun(reading)

    def decode(self, reading: Reading) -> Result:
        """The result of a short step that it has followed."""
        return self.rerun(reading)

    def rerun(self, reading: Reading) -> Result:
        method = self.method
        if isinstance(method, Method) and method.training:
            # A choice that is noisy, or that learns, would differ from step to step. The copy shares its weights.
            method = copy(method)
            method.training = False
        return run(method, reading.since([0] * len(reading.step.starts)))

    def follow(self, reading: Reading) -> None:
        """Take note of the step's tokens for later steps. Doing so twice changes nothing."""

    def needs(self, query: int, start: int, stop: int) -> bool:
        """Whether the positions from `start` to `stop` may matter to the query at that position, or to a later one."""
        return True

    def can_return_to(self, sequence: Sequence, layer: int, length: int) -> bool:
        """Whether its state allows that, given the pages that it needs there."""
        return True

    def check_options(self, given: list[str]) -> None:
        if isinstance(self.method, Method):
            self.method.check_options(given)

    def family(self) -> list["Decoder"]:
        """Itself, and all that it is made of."""
        return [self]


class PatternDecoder(Decoder):
    method: Pattern

    def __init__(self, pattern: Pattern) -> None:
        for leaf in pattern.leaves():
            if not leaf.goes_by_position():
                raise ValueError(f"{leaf!r} depends on a call's slots or length, so a cache cannot follow it")
        super().__init__(CAUSAL & pattern)

    def attend(self, reading: Reading) -> Result:
        return reading.softmax(self.method)

    def needs(self, query: int, start: int, stop: int) -> bool:
        return self.method.may_see(query, start, stop)


class Choices(NamedTuple):
    """All pages of a short step's sequences, for a decoder to choose from. Tensors are on the device."""

    causal: Visits  # the same for every head
    numbers: Tensor  # (batch, 1, 1, pages) each page's in its sequence, or -1
    positions: Tensor  # (batch, 1, q_len, 1) each query's, or -1

    @staticmethod
    def of(reading: Reading) -> "Choices":
        step, q = reading.step, reading.call.q

        def make() -> Choices:
            numbers = step.held().numbers[:, None, None]
            indices = (sent(x, q.device) for x in (numbers, step.positions[:, None, :, None]))
            return Choices(step.visits(CAUSAL, q.shape[1], q.device), *indices)

        return step.once(("choices", q.device), make)

    def gather(self, notes: Tensor) -> Tensor:
        """`(batch, kv_heads, pages, ...)` from a pool's notes."""
        pages = self.causal.pages
        return notes.index_select(1, pages.flatten()).unflatten(1, (len(pages), -1)).transpose(0, 1)

    def only(self, words: Tensor) -> Visits:
        return Visits(self.causal.pages, (self.causal.words & words).contiguous(), {})


def longest(step: Step) -> int:
    """Of its sequences, once it has run."""
    return max(start + count for start, count in zip(step.starts, step.counts))
