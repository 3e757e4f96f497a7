"""A hybrid decodes each part with that part's decoder, and keeps what any of them needs."""

from bisect import bisect_right
from collections.abc import Callable, Container

import torch
from torch import Tensor

from foveate.cache.decoders.base import CAUSAL, Decoder, longest
from foveate.cache.reading import Reading
from foveate.cache.step import Step, sent
from foveate.cache.table import Sequence
from foveate.engine.arguments import LONGEST
from foveate.methods import ByLength, Method, Mix
from foveate.methods.base import Result
from foveate.methods.hybrids import Hybrid, chosen
from foveate.patterns import Pattern
from foveate.planning import Packing


class HybridDecoder(Decoder):
    def __init__(self, method: Hybrid, decoder_for: Callable[[Pattern | Method], Decoder]) -> None:
        super().__init__(method)
        self.parts = list(map(decoder_for, method.methods))

    def family(self) -> list[Decoder]:
        return [self, *(member for part in self.parts for member in part.family())]


class MixDecoder(HybridDecoder):
    method: Mix

    def attend(self, reading: Reading) -> Result:
        return self.method.mixed(reading.call.q, (part.attend(reading) for part in self.parts))

    def follow(self, reading: Reading) -> None:
        for part in self.parts:
            part.follow(reading)

    def needs(self, query: int, start: int, stop: int) -> bool:
        return any(part.needs(query, start, stop) for part in self.parts)

    def can_return_to(self, sequence: Sequence, layer: int, length: int) -> bool:
        return all(part.can_return_to(sequence, layer, length) for part in self.parts)


class ByLengthDecoder(HybridDecoder):
    """Parts follow a sequence from its start, until it has outgrown them by the margin. The state counts those."""

    method: ByLength

    def attend(self, reading: Reading) -> Result:
        step, result, followers = reading.step, None, []
        for part, least, limit in zip(self.parts, self.method.lengths, self.method.limits):
            spans = enumerate(zip(step.starts, step.counts))
            rows = [row for row, (start, count) in spans if max(start + 1, least) <= min(start + count, limit - 1)]
            if rows:
                # A part may refuse the tokens past its last.
                narrowed = _narrowed(reading, rows, limit - 1)
                own = _spread(part.attend(narrowed), rows, len(step.starts))
                followers += [part] if narrowed is reading else []
                is_due = step.positions[:, None] + 1 >= least
                result = own if result is None else chosen(sent(is_due, own[0].device), own, result)
        self.follow(reading, followers)
        return result or reading.since(step.starts).softmax(CAUSAL)

    def follow(self, reading: Reading, followers: Container[Decoder] = ()) -> None:
        """The `followers` have done so already."""
        step, layer = reading.step, reading.layer
        outgrown = [
            max(self._outgrown(sequence, layer), self._part_at(sequence.length + count - step.margin))
            for sequence, count in zip(step.sequences, step.counts)
        ]
        for states, count in zip(step.states, outgrown):
            states[self, layer] = count
            states.update(((member, layer), None) for part in self.parts[:count] for member in part.family())
        for number, part in enumerate(self.parts):
            if part not in followers and (rows := [row for row, count in enumerate(outgrown) if count <= number]):
                part.follow(_narrowed(reading, rows, LONGEST))

    def needs(self, query: int, start: int, stop: int) -> bool:
        return any(part.needs(query, start, stop) for part in self.parts[self._part_at(query) :])

    def can_return_to(self, sequence: Sequence, layer: int, length: int) -> bool:
        outgrown = self._outgrown(sequence, layer)
        parts = self.parts[outgrown:]
        return outgrown <= self._part_at(length) and all(x.can_return_to(sequence, layer, length) for x in parts)

    def _part_at(self, position: int) -> int:
        return bisect_right(self.method.lengths, max(position + 1, 0)) - 1

    def _outgrown(self, sequence: Sequence, layer: int) -> int:
        return sequence.states.get((self, layer)) or 0


def _narrowed(reading: Reading, rows: list[int], stop: int) -> Reading:
    """The same for these rows alone, with padding from a position on."""
    call, whole = reading.call, reading.step
    if len(rows) == len(whole.starts) and longest(whole) <= stop:
        return reading

    def narrow() -> Step:
        real = (whole.positions[rows] >= 0) & (whole.positions[rows] < stop)
        step = Step([whole.sequences[row] for row in rows], whole.length, None if real.all() else real, whole.margin)
        step.states = [whole.states[row] for row in rows]
        return step

    step, (q, k, v) = whole.once(("narrowed", stop, *rows), narrow), (x[rows] for x in call[:3])
    return reading._replace(call=call._replace(q=q, k=k, v=v, packing=Packing(step.key_mask(q.device))), step=step)


def _spread(result: Result, rows: list[int], batch: int) -> Result:
    """The result of some rows, among zeros for the rest."""

    def spread(x: Tensor) -> Tensor:
        return x.new_zeros(batch, *x.shape[1:]).index_copy_(0, torch.tensor(rows, device=x.device), x)

    out, lse = result
    return result if len(rows) == batch else (spread(out), lse if lse is None else spread(lse))
