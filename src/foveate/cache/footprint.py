"""What one layer's cache would hold for a sequence of any length, without filling it.

A real cache that is given one token tells the size of a page and refuses what does not fit the layer. The method's
decoder tells which pages stay.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from typing import NamedTuple

import torch

from foveate.cache.decoders import Decoder, PatternDecoder, decoder_for
from foveate.cache.decoders.blocks import PooledDecoder, SummaryDecoder
from foveate.cache.decoders.hybrids import ByLengthDecoder, HybridDecoder
from foveate.cache.decoders.linear import LinearDecoder
from foveate.cache.paged import PagedCache
from foveate.cache.table import pages_for
from foveate.engine.arguments import LONGEST, checked_inputs, checked_scoring
from foveate.kernels.paging import PAGE
from foveate.kernels.tensors import wide
from foveate.methods.base import Call, Method
from foveate.patterns import Blocks, Causal, Chunks, Global, Pattern
from foveate.planning import Packing

MOST_QUESTIONS = 2**17  # to a decoder, for one length


class Form(NamedTuple):
    """Of a layer's attention."""

    heads: int
    kv_heads: int
    size: int
    value_size: int
    options: tuple[str, ...] = ()  # of `fv.attention`, which its method must honour


class Footprint:
    """For a layer that computes in `dtype`, and stores its keys and values in that or in `stored`."""

    @torch.no_grad()
    def __init__(self, method: Pattern | Method, form: Form, dtype: torch.dtype, stored: torch.dtype | None) -> None:
        self.decoder = decoder_for(deepcopy(method).cpu().eval() if isinstance(method, Method) else method)
        self.decoder.check_options(list(form.options))
        shapes = (form.heads, form.size), (form.kv_heads, form.size), (form.kv_heads, form.value_size)
        q, k, v = checked_inputs(*(torch.zeros(1, heads, 1, size, dtype=dtype) for heads, size in shapes))
        call = Call(q, k, v, Packing(), checked_scoring(q, None, None, None, 0), Causal())
        paged = PagedCache(self.decoder, dtype=stored, pages=1)
        paged.extend([paged.add()])
        paged.run(call, 0)
        self.margin, self._units = paged.margin, {part: _unit(part, call) for part in self.decoder.family()}
        self.page_bytes = paged.nbytes - self._state_bytes(self.decoder, 1)
        self.longest = _longest(self.decoder)
        self.nbytes = cache(self._nbytes)

    def peak(self, length: int) -> int:
        """The most that it holds at any length up to this one."""
        lengths = {length}
        edges = [edge for part in self.decoder.family() for edge in _edges(part)]
        lengths |= {edge + self.margin - 1 for edge in edges if edge + self.margin <= length}
        for period in {period for part in self.decoder.family() for period in _periods(part)}:
            for last in [(stop - self.margin + 1) // period for stop in lengths]:
                # Chunks lie across pages in so many ways.
                numbers = range(last, max(last - PAGE // math.gcd(PAGE, period), 0), -1)
                lengths |= {number * period + self.margin - 1 for number in numbers}
        return max(map(self.nbytes, lengths))

    def _nbytes(self, length: int) -> int:
        """Once it has read so many tokens in one step."""
        return self._capacity(length) * self.page_bytes + self._state_bytes(self.decoder, length)

    def _capacity(self, length: int) -> int:
        """The pages that stay, and the room that `PagedCache` leaves beside them."""
        runs, last = self._kept(length), pages_for(length) - 1
        if (kept := sum(map(len, runs))) > last:
            return max(kept, 2)
        # What it held when its last page opened, it will hold again.
        near = {page for page in (last, last - 1) if not any(page in run for run in runs[-2:])}
        near |= {run.start - 1 for run in runs}
        opening = last * PAGE + 1 - self.margin
        return kept + 1 + sum(self._needs(opening, page, page + 1) for page in near if page >= 0)

    def _kept(self, length: int) -> list[range]:
        """By halving, so that a window or dense attention takes a few questions at any length."""
        runs, query, waiting = list[range](), length - self.margin, [(0, pages_for(length))]
        for _ in range(MOST_QUESTIONS):
            if not waiting:
                return runs
            start, stop = waiting.pop()
            if not self._needs(query, start, stop):
                continue
            # With its bounds crossed, the question is whether one stretch reaches from the first page to the last.
            if self._needs(query, stop - 1, start + 1):
                runs.append(range(runs.pop().start if runs and runs[-1].stop == start else start, stop))
            else:
                waiting += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
        raise ValueError(f"the pages of {self.decoder.method!r} are too scattered to count at {length:,} tokens")

    def _needs(self, query: int, start: int, stop: int) -> bool:
        return self.decoder.needs(max(query, 0), start * PAGE, stop * PAGE)

    def _state_bytes(self, decoder: Decoder, length: int) -> int:
        if isinstance(decoder, HybridDecoder):
            outgrown = decoder._part_at(length - self.margin) if isinstance(decoder, ByLengthDecoder) else 0
            return sum(self._state_bytes(part, length) for part in decoder.parts[outgrown:])
        if isinstance(decoder, LinearDecoder):
            return self._units[decoder] * (length - self.margin - decoder.window >= PAGE)
        return self._units[decoder] * (length // decoder.method.block) if isinstance(decoder, SummaryDecoder) else 0


def _unit(decoder: Decoder, call: Call) -> int:
    """The bytes of its state, or of its summary of one block."""
    if isinstance(decoder, LinearDecoder):
        return sum(x.nbytes for x in decoder.method.sums(call).state if x is not None)
    if isinstance(decoder, SummaryDecoder):
        return sum(x.nbytes for x in decoder.summarise(call, *(x.to(wide(x.dtype)) for x in (call.k, call.v))))
    return 0


def _leaves(decoder: Decoder) -> list[Pattern]:
    return decoder.method.leaves() if isinstance(decoder, PatternDecoder) else []


def _edges(decoder: Decoder) -> Iterator[int]:
    """Positions from which many pages may go at once."""
    if isinstance(decoder, ByLengthDecoder):
        yield from (length - 1 for length in decoder.method.lengths[1:])
    for leaf in _leaves(decoder):
        if isinstance(leaf, Global):
            yield max(leaf.tokens, default=0) + 1
        elif isinstance(leaf, Blocks):
            yield from range(leaf.size, leaf.layout.shape[-2] * leaf.size, leaf.size)


def _periods(decoder: Decoder) -> list[int]:
    """The same, for those that recur."""
    if isinstance(decoder, PooledDecoder):
        return [decoder.method.block]
    return [leaf.size for leaf in _leaves(decoder) if isinstance(leaf, Chunks)]


def _longest(decoder: Decoder) -> int:
    """A layout of blocks ends somewhere."""
    if isinstance(decoder, ByLengthDecoder):
        parts = zip(map(_longest, decoder.parts), decoder.method.lengths, decoder.method.limits)
        return min([LONGEST, *(max(most, least - 1) for most, least, limit in parts if most < limit - 1)])
    if isinstance(decoder, HybridDecoder):
        return min(map(_longest, decoder.parts))
    if learned := getattr(decoder, "learned", None):
        return min(learned.max_length, LONGEST)
    return min([LONGEST, *(min(x.layout.shape[-2:]) * x.size for x in _leaves(decoder) if isinstance(x, Blocks))])
