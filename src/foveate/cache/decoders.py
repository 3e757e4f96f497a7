"""How each method runs against a cache, and which pages it still needs."""

from foveate.cache.reading import Reading
from foveate.cache.table import Sequence
from foveate.methods.base import Method, Result, run
from foveate.patterns import Causal, Pattern

_CAUSAL = Causal()


class Decoder:
    """This one keeps every page, and runs its method on all of them."""

    def __init__(self, method: Pattern | Method) -> None:
        self.method = method

    def attend(self, reading: Reading) -> Result:
        """A decoder with a state reads it from `Sequence.states`, and leaves the next in `Step.states`."""
        return run(self.method, reading.since([0] * len(reading.step.starts)))

    def needs(self, query: int, start: int, stop: int) -> bool:
        """Whether the positions from `start` to `stop` may matter to the query at that position, or to a later one."""
        return True

    def can_return_to(self, sequence: Sequence, layer: int, length: int) -> bool:
        """Whether its state allows that, given the pages that it needs there."""
        return True


class PatternDecoder(Decoder):
    method: Pattern

    def __init__(self, pattern: Pattern) -> None:
        for leaf in pattern.leaves():
            if not leaf.goes_by_position():
                raise ValueError(f"{leaf!r} depends on a call's slots or length, so a cache cannot follow it")
        super().__init__(_CAUSAL & pattern)

    def attend(self, reading: Reading) -> Result:
        return reading.softmax(self.method)

    def needs(self, query: int, start: int, stop: int) -> bool:
        return self.method.may_see(query, start, stop)


def decoder_for(method: Pattern | Method) -> Decoder:
    if isinstance(method, Pattern):
        return PatternDecoder(method)
    if not method.is_causal(_CAUSAL):
        raise ValueError(f"{method!r} is not causal, so it cannot use a cache")
    return Decoder(method)
