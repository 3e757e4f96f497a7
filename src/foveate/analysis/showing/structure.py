"""Which pairs a method weighs whatever the content, and a length at which its pattern can be made out."""

import math
from functools import reduce
from operator import or_
from typing import NamedTuple

from foveate import methods, patterns
from foveate.methods import Method
from foveate.patterns import Causal, Chunks, Full, Pattern, Window
from foveate.patterns.base import Nothing, immutable
from foveate.patterns.blocks import BigBird
from foveate.patterns.grids import OnGrid
from foveate.patterns.ranges import FAR, Ranges
from foveate.patterns.tokens import Tokens

SHORTEST = 32
REPEATS = 4  # of a window, a chunk or a stride


class Structure(NamedTuple):
    exact: Pattern  # the pairs that get a softmax score of their own
    reached: Pattern  # those, and the pairs whose key reaches the query through a state or a summary


def structure_of(method: Pattern | Method, tokens: int) -> Structure:
    if isinstance(method, Pattern):
        return Structure(method, method)
    dense = Causal() if method.causal else Full()
    match method:
        case methods.LearnedBlocks():
            method.check(method.heads, tokens)
            return structure_of(method.freeze(), tokens)
        case methods.Linear(chunk=int(chunk)):
            return Structure(Nothing(), dense & Chunks(chunk))
        case methods.LocalLinear(window=window):
            return Structure(Window(window - 1, 0 if method.causal else window - 1), dense)
        case methods.Pooled(causal=True):
            return Structure(Nothing(), CompleteBlocks(method.block))
        case methods.Linear() | methods.Performer() | methods.Pooled():
            return Structure(Nothing(), dense)
        case methods.Mix():
            return _united([structure_of(part, tokens) for part in method.methods])
        case methods.ByLength():
            used = [one for one in zip(method.methods, method.lengths, method.limits) if one[1] <= tokens]
            if not method.causal:
                return structure_of(used[-1][0], tokens)
            parts = [(structure_of(x, min(tokens, limit - 1)), Rows(least - 1, limit - 1)) for x, least, limit in used]
            return _united([Structure(part.exact & rows, part.reached & rows) for part, rows in parts])
    raise ValueError(
        f"what {method!r} weighs depends on the content or on its weights, so it has no pattern to show: "
        "draw it on a model and a text with foveate inspect --method"
    )


def natural_length(method: Pattern | Method, most: int) -> int:
    """That of a grid or a table, or else a power of two that holds the widest part a few times."""
    parts = _parts(method)
    if fixed := [length for part in parts if (length := _own_length(part))]:
        return min(fixed)
    return min(max(1 << (max(map(_extent, parts)) - 1).bit_length(), SHORTEST), most)


@immutable
class CompleteBlocks(Pattern):
    """The block of `j` ends at or before `i`."""

    size: int

    def reach(self, queries: Tokens) -> Ranges:
        return Ranges.between(-FAR, (queries.position + 1) // self.size * self.size, queries.position)

    def is_causal(self) -> bool:
        return True


@immutable
class Rows(Pattern):
    """`start <= i < stop`."""

    start: int
    stop: int

    def reach(self, queries: Tokens) -> Ranges:
        start, stop = ((queries.position >= edge).int() * (2 * FAR) - FAR for edge in (self.stop, self.start))
        return Ranges.between(start, stop, start)


def _united(parts: list[Structure]) -> Structure:
    return Structure(*(reduce(or_, side) for side in zip(*parts)))


def _parts(method: Pattern | Method) -> list[Pattern | Method]:
    if isinstance(method, Pattern):
        return [*method.leaves()]
    inner = method.methods if isinstance(method, methods.Mix | methods.ByLength) else ()
    return [method, *(part for one in inner for part in _parts(one))]


def _own_length(part: Pattern | Method) -> int:
    match part:
        case OnGrid():
            return part.offset + math.prod(part.grid)
        case patterns.Mask():
            return side if (side := max(part.tensor.shape[-2:])) > 1 else 0
        case patterns.Blocks():
            return min(part.layout.shape[-2:]) * part.size
        case methods.LearnedBlocks():
            return part.max_length
    return 0


def _extent(part: Pattern | Method) -> int:
    match part:
        case Window():
            return REPEATS * (part.before + part.after) * part.dilation
        case BigBird():
            return REPEATS * part.block * (part.window_blocks + part.global_blocks + part.random_blocks)
        case patterns.Global():
            return int(max(part.tokens, default=0)) + 1
        case methods.ByLength():
            return 2 * part.lengths[-1]
    return REPEATS * max(
        getattr(part, name, 0) or 0 for name in ("size", "stride", "count", "window", "block", "chunk")
    )
