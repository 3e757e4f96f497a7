"""One pass for each set of lanes in a pattern: by arithmetic where that is possible, else by looking at pairs."""

from functools import reduce
from operator import or_

import torch

from foveate.patterns.base import Lanes, Nothing, Pattern
from foveate.patterns.tokens import Shape
from foveate.planning.listing import list_passes
from foveate.planning.ordering import Ordering
from foveate.planning.packing import Numbering, Packing, number
from foveate.planning.plan import Pass, Plan, RangePass

MOST_PASSES = 64


def make_plan(pattern: Pattern, packing: Packing, shape: Shape, device: torch.device, transposed: bool) -> Plan:
    pattern.planes(shape)
    numbering = number(packing, shape, device, positional=any(leaf.positional for leaf in pattern.leaves()))
    return Plan(shape, *make_passes(pattern, numbering, shape, transposed))


def make_passes(
    pattern: Pattern, numbering: Numbering, shape: Shape, transposed: bool
) -> tuple[list[Pass], list[Pass]]:
    """The passes and their transposes. `shape` is that of the whole call, even if only some tokens are numbered."""
    forward: list[Pass] = []
    backward: list[Pass] = []
    for lanes, part, earlier in _terms(pattern):
        if _is_arithmetic(lanes, part, earlier):
            without = reduce(or_, earlier.values(), Nothing())
            ordering = Ordering(numbering, lanes, [part, without])
            bounds = ordering.bounds(part, without)
            forward.append(RangePass(ordering.rows, ordering.columns, bounds))
            if transposed:
                backward.append(ordering.transpose(bounds))
        else:
            without = reduce(or_, [term & other for other, term in earlier.items()], Nothing())
            passes = list_passes(numbering, lanes, part, without, shape, transposed)
            forward.append(passes[0])
            backward.extend(passes[1:])
    return forward, backward


def is_arithmetic(pattern: Pattern) -> bool:
    """Whether planning takes only a few tensor operations, none of which waits for the device."""
    return all(_is_arithmetic(*term) for term in _terms(pattern))


def _terms(pattern: Pattern) -> list[tuple[Lanes, Pattern, dict[Lanes, Pattern]]]:
    """Each set of lanes with its part of the pattern, and the earlier parts, whose pairs it must leave out."""
    terms = sorted(pattern.by_lanes().items(), key=lambda term: term[0].count)
    if len(terms) > MOST_PASSES:
        raise ValueError(f"a pattern may combine {MOST_PASSES} different strides and grids, not {len(terms)}")
    return [(lanes, part, dict(terms[:index])) for index, (lanes, part) in enumerate(terms)]


def _is_arithmetic(lanes: Lanes, part: Pattern, earlier: dict[Lanes, Pattern]) -> bool:
    # An earlier part is ranges in this pass's order only if each of these lanes lies within one of its own.
    return all(map(lanes.refines, earlier)) and all(
        leaf.arithmetic for term in [part, *earlier.values()] for leaf in term.leaves()
    )
