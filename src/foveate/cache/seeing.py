"""Which slots of which pages a step's queries see under a pattern."""

from functools import lru_cache

import torch
from torch import Tensor

from foveate.kernels.paging import PAGE
from foveate.patterns import Causal, Chunks, Full, Pattern, Sinks, Window
from foveate.patterns.bands import From
from foveate.patterns.tokens import Shape, Tokens


def words_of(pattern: Pattern, heads: int, positions: Tensor, numbers: Tensor) -> Tensor:
    """`(batch, heads or 1, q_len, pages)`: bit `s` says that a query sees slot `s` of a page.

    Args:
        pattern: A causal one.
        heads: Of the queries.
        positions: `(batch, q_len)` int32, negative for padding.
        numbers: `(batch, pages)` int32, each page's in its sequence, and negative for none.
    """
    if all(map(_is_range, pattern.leaves())):
        reach = pattern.reach(_tokens(positions.clamp(min=0)[:, :, None]))
        words = words_between(reach.start, reach.stop, numbers[:, None])[:, None]
    else:
        words = packed(mask_of(pattern, heads, positions, numbers))
    return words * ((positions >= 0)[:, None, :, None] & (numbers >= 0)[:, None, None])


def ranges_at(pattern: Pattern, position: int) -> list[range]:
    """The positions that one query sees under a causal pattern, or none at all if they are not a few ranges."""
    return _ranges_in_page(pattern, position // PAGE)[position % PAGE]


def words_between(starts: Tensor, stops: Tensor, numbers: Tensor) -> Tensor:
    """For the disjoint ranges of positions along the first axis."""
    low, high = (-1 << (x - numbers * PAGE).clamp_(0, PAGE).long() for x in (starts, stops))
    return (low & ~high).sum(0)


def packed(seen: Tensor) -> Tensor:
    """From bools along the last axis to words."""
    return (seen.unflatten(-1, (-1, PAGE)) * (1 << torch.arange(PAGE, device=seen.device))).sum(-1)


def mask_of(pattern: Pattern, heads: int, positions: Tensor, numbers: Tensor) -> Tensor:
    """What `words_of` gives, as `(batch, heads or 1, q_len, pages * PAGE)` bools."""
    slots, length = positions_in(numbers), int(positions.max()) + 1
    queries, keys = _tokens(positions.clamp(min=0)[:, :, None]), _tokens(slots.clamp(0, max(length - 1, 0))[:, None])
    planes = range(pattern.planes(Shape(1, heads, 1, max(length, 1)))[1])
    exists = (slots >= 0)[:, None] & (slots[:, None] <= positions[..., None])
    return torch.stack([pattern.plane(0, head, slots.device).sees(queries, keys) & exists for head in planes], 1)


def positions_in(numbers: Tensor) -> Tensor:
    """Of all slots of the pages along the last axis."""
    return (numbers[..., None] * PAGE + torch.arange(PAGE, dtype=torch.int32, device=numbers.device)).flatten(-2)


@lru_cache(maxsize=256)
def _ranges_in_page(pattern: Pattern, number: int) -> list[list[range]]:
    """The rule takes as long for a page of queries as for one."""
    if not all(map(_is_range, pattern.leaves())):
        return [[]] * PAGE
    reach = pattern.reach(_tokens(positions_in(torch.tensor([number], dtype=torch.int32, device="cpu"))))
    starts, stops = (x.clamp(min=0).T.tolist() for x in (reach.start, reach.stop))
    return [[range(start, stop) for start, stop in zip(*query) if start < stop] for query in zip(starts, stops)]


def _is_range(leaf: Pattern) -> bool:
    return isinstance(leaf, Full | Causal | Chunks | Sinks | From) or (isinstance(leaf, Window) and leaf.dilation == 1)


def _tokens(positions: Tensor) -> Tokens:
    return Tokens(positions, positions, positions, positions + 1)
