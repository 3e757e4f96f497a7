"""Methods that scan keep one state of the distant past, and pages of the rest."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate.cache.decoders.base import Decoder
from foveate.cache.reading import Reading
from foveate.cache.step import sent
from foveate.cache.table import Sequence, pages_for
from foveate.kernels.paging import PAGE
from foveate.methods import Linear, LocalLinear, Performer
from foveate.methods.base import Call, Result, State
from foveate.methods.mapped import NO_LEVEL


class Past(NamedTuple):
    horizon: int = 0  # the state holds the tokens before this position, which starts a page
    state: State = State()


class LinearDecoder(Decoder):
    """The state lags by the cache's margin, since a token cannot be taken out of it again."""

    method: Linear | LocalLinear | Performer

    def __init__(self, method: Linear | LocalLinear | Performer, window: int = 0) -> None:
        super().__init__(method)
        self.window = window  # so many keys before a query stay out of the state

    def attend(self, reading: Reading) -> Result:
        result = self.method(call := self._recall(reading))
        self._advance(reading, call)
        return result

    def follow(self, reading: Reading) -> None:
        self._advance(reading, None)

    def needs(self, query: int, start: int, stop: int) -> bool:
        return stop > query - self.window

    def can_return_to(self, sequence: Sequence, layer: int, length: int) -> bool:
        first = self._past(sequence, layer, length).horizon // PAGE
        return all(number in sequence.pages for number in range(first, pages_for(length)))

    def _past(self, sequence: Sequence, layer: int, length: int) -> Past:
        """One that has rolled back into its state starts again, from pages that were kept for another's sake."""
        past = sequence.states.get((self, layer))
        return past if past is not None and past.horizon <= length - self.window else Past()

    def _pasts(self, reading: Reading) -> list[Past]:
        return [self._past(sequence, reading.layer, sequence.length) for sequence in reading.step.sequences]

    def _recall(self, reading: Reading) -> Call:
        horizons, states = zip(*self._pasts(reading))
        sums, levels = zip(*states)
        return reading.since(list(horizons))._replace(state=State(_batched(sums, 0), _batched(levels, NO_LEVEL)))

    def _advance(self, reading: Reading, call: Call | None) -> None:
        step, pasts, key = reading.step, self._pasts(reading), (self, reading.layer)
        horizons = [
            max(past.horizon, (start + count - step.margin - self.window) // PAGE * PAGE)
            for past, start, count in zip(pasts, step.starts, step.counts)
        ]
        if moved := [row for row, past in enumerate(pasts) if past.horizon < horizons[row]]:
            call = self._recall(reading) if call is None else call
            kept = call.numbering().keys.position < sent(torch.tensor(horizons)[:, None], call.q.device)
            kept = kept if call.packing.key_mask is None else kept & call.packing.key_mask
            only_keys = call._replace(q=call.q[:, :, -1:], packing=call.packing._replace(key_mask=kept), work=None)
            state = self.method.sums(only_keys).state
            for row in moved:
                pasts[row] = Past(horizons[row], State(*(x if x is None else x[row, None].clone() for x in state)))
        for states, past in zip(step.states, pasts):
            states[key] = past


def _batched(rows: tuple[Tensor | None, ...], empty: int) -> Tensor | None:
    some = next((row for row in rows if row is not None), None)
    if some is None or len(rows) == 1:
        return some
    return torch.cat([torch.full_like(some, empty) if row is None else row for row in rows])
