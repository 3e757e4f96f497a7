"""Which keys a few rows see, by the pattern's rule and with no plan."""

import itertools

import torch
from torch import Tensor

from foveate.patterns import Pattern
from foveate.patterns.tokens import Shape, Tokens
from foveate.planning.packing import Packing, number


def visible_to(rows: Tensor, pattern: Pattern, packing: Packing, shape: Shape) -> Tensor:
    """`(batch or 1, heads or 1, rows, kv_len)` bool."""
    batch, heads = pattern.planes(shape)
    numbering = number(packing, shape, rows.device, positional=any(leaf.positional for leaf in pattern.leaves()))

    def chosen(x: Tensor) -> Tensor:
        return x.expand(-1, shape.q_len)[:, rows, None]

    queries, keys = numbering.queries.map(chosen), numbering.keys.map(lambda x: x[:, None])
    batch = max(batch, len(queries.position), len(keys.position))
    if numbering.real_queries is not None:
        # Padding may lie past the end of a layout.
        queries = queries._replace(position=queries.position * chosen(numbering.real_queries))
    visible = rows.new_empty(batch, heads, len(rows), shape.kv_len, dtype=torch.bool)
    for sequence, head in itertools.product(range(batch), range(heads)):
        rule = pattern.plane(sequence, head, rows.device)
        visible[sequence, head] = rule.sees(_of_sequence(queries, sequence), _of_sequence(keys, sequence))[0]
    if any(part is not None for part in packing):
        start, stop = (chosen(x + numbering.origin) for x in (numbering.start, numbering.stop))
        stop = stop if numbering.real_queries is None else stop * chosen(numbering.real_queries)
        rank = numbering.key_rank[:, None]
        visible &= ((rank >= start) & (rank < stop))[:, None]
    return visible if numbering.real_keys is None else visible & numbering.real_keys[:, None, None]


def _of_sequence(tokens: Tokens, sequence: int) -> Tokens:
    return tokens.map(lambda x: x[sequence % len(x), None])
