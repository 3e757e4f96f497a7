"""What `Blocks` and `Mask` share: a bool tensor with optional axes for sequences and heads."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from foveate.patterns.base import Pattern
from foveate.patterns.tokens import Shape


class Table(Pattern):
    """A pattern whose first field is a `([[batch,] heads,] rows, columns)` bool tensor."""

    arithmetic = False

    @property
    def table(self) -> Tensor:
        return getattr(self, self.__match_args__[0])

    def __post_init__(self) -> None:
        name, table = type(self).__name__, self.table
        if not isinstance(table, Tensor) or table.dtype != torch.bool:
            found = table.dtype if isinstance(table, Tensor) else type(table).__name__
            raise TypeError(f"{name} takes a bool tensor, not {found}")
        if not 2 <= table.ndim <= 4:
            raise ValueError(f"{name} takes a tensor with 2 to 4 axes, not {tuple(table.shape)}")

    def own_planes(self) -> tuple[int, int]:
        batch, heads = (1, 1, *self.table.shape)[-4:-2]
        return batch, heads

    def planes(self, shape: Shape) -> tuple[int, int]:
        batch, heads = self.own_planes()
        if batch not in (1, shape.batch) or heads not in (1, shape.heads):
            raise ValueError(
                f"{self!r} is for {batch} sequences and {heads} heads, but the call has {shape.batch} and {shape.heads}"
            )
        return batch, heads

    def plane(self: Any, sequence: int, head: int, device: torch.device) -> Pattern:
        batch, heads = self.own_planes()
        table = self.table.reshape(batch, heads, *self.table.shape[-2:])[sequence % batch, head % heads]
        return dataclasses.replace(self, **{self.__match_args__[0]: table.to(device)})
