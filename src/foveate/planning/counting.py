"""Index arithmetic on rows of tensors."""

import torch
from torch import Tensor


def take(table: Tensor, index: Tensor) -> Tensor:
    """`table[b, index[b, i]]`, where either may have one row for all `b`."""
    batch = len(index) if len(table) == 1 else len(table)
    return table.expand(batch, -1).gather(1, index.expand(batch, -1))


def take_from(table: Tensor, rows: Tensor, index: Tensor) -> Tensor:
    """`table[rows[n], index[n, i]]`, where the table may have one row for all."""
    return table.take(index.add(rows[:, None] % len(table), alpha=table.shape[1]))


def count_below(values: Tensor, limit: int) -> Tensor:
    """`result[b, x]`, for `x` up to `limit`: how many of `values[b]`, each from 0 to `limit`, are below `x`."""
    counts = values.new_zeros(len(values), limit + 2, dtype=torch.int32)
    counts[:, 1:].scatter_add_(1, values, counts.new_ones(()).expand(values.shape))
    return counts.cumsum_(1)[:, :-1]


def expand_counts(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For `counts[n]` items of each owner `n`: every item's owner, and its place among that owner's."""
    owner = torch.repeat_interleave(counts)
    return owner, torch.arange(len(owner), device=counts.device) - (counts.cumsum(0) - counts)[owner]


def spans(length: int, most: int, unit: int = 1) -> list[slice]:
    """Cut `length` into the fewest parts of at most `most`, about equal. They and `most` are multiples of `unit`."""
    size = -(-length // -(-length // most))
    size += -size % unit
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]
