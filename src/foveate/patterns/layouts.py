"""Where tokens lie on a grid."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from foveate.patterns.base import whole_number

PerAxis = int | Sequence[int]


def checked_grid(grid: Any, owner: str) -> tuple[int, ...]:
    extents = tuple(grid) if isinstance(grid, tuple | list) else (grid,)
    if not 1 <= len(extents) <= 3:
        raise ValueError(f"{owner}'s grid must have 1, 2 or 3 axes, not {len(extents)}")
    return tuple([whole_number(extent, f"each extent of {owner}'s grid", 1) for extent in extents])


def check_length(grid: tuple[int, ...], offset: int, kv_len: int, owner: str) -> None:
    if offset + math.prod(grid) != kv_len:
        ahead = f" after {offset} others" if offset else ""
        raise ValueError(
            f"{owner}'s grid of {by(grid)} holds {math.prod(grid)} tokens{ahead}, but the call has {kv_len} keys"
        )


def coordinates(slots: Tensor, grid: tuple[int, ...], offset: int) -> list[Tensor]:
    """On each axis of a row-major grid. The slots ahead of it get those of its first token."""
    cells = (slots - offset).clamp(min=0)
    return [cells // math.prod(grid[axis + 1 :]) % extent for axis, extent in enumerate(grid)]


def flat(indices: Sequence[Tensor], extents: Sequence[int]) -> Tensor:
    """The row-major number of a cell."""
    number = indices[0]
    for index, extent in zip(indices[1:], extents[1:]):
        number = number * extent + index
    return number


def by(sizes: Sequence[int]) -> str:
    return " × ".join(map(str, sizes))
