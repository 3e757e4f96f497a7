"""What may be added to the scores, besides a tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveate.patterns.base import whole_number
from foveate.patterns.layouts import PerAxis, checked_grid


class ALiBi:
    """`-slope * abs(i - j)`, with a slope for each query head (Press et al., 2022).

    Args:
        heads: The number of query heads, or their slopes.
        slopes: By default BLOOM's, for any number of heads. A tensor may require a gradient.
    """

    def __init__(self, heads: int | Sequence[float] | Tensor, slopes: Sequence[float] | Tensor | None = None) -> None:
        if slopes is None and (isinstance(heads, tuple | list) or (isinstance(heads, Tensor) and heads.ndim)):
            slopes = heads
            heads = len(slopes)
        self.heads = whole_number(heads, "ALiBi's heads", 1)
        if slopes is None:
            # A power of two gets a geometric series. Further heads take every other slope of the next power's.
            power = 1 << self.heads.bit_length() - 1
            steps = [2 * head + 2 if head < power else 2 * (head - power) + 1 for head in range(self.heads)]
            slopes = [2 ** (-4 * step / power) for step in steps]
        if not hasattr(slopes, "__len__"):
            raise TypeError(f"ALiBi's slopes must be a list or a tensor, not {slopes!r}")
        shape = tuple(slopes.shape) if isinstance(slopes, Tensor) else (len(slopes),)
        if shape != (self.heads,):
            raise ValueError(f"ALiBi for {self.heads} heads needs as many slopes, not {shape}")
        self.given = slopes if isinstance(slopes, Tensor) else tuple([float(slope) for slope in slopes])

    @property
    def slopes(self) -> Tensor:
        return self.given if isinstance(self.given, Tensor) else torch.tensor(self.given, dtype=torch.float64)

    def __repr__(self) -> str:
        return f"ALiBi({self.heads})"


class RelativeBias:
    """`table[head, clamp(j - i, -R, R) + R]`, for a `(heads, 2 * R + 1)` table, which gets a gradient.

    With a `grid`, the table has one such axis for each of the grid's, and `i` and `j` are the coordinates on it. The
    first `offset` tokens come ahead of the grid, and no pair with one of them gets a bias.
    """

    def __init__(self, table: Tensor, grid: PerAxis | None = None, offset: int = 0) -> None:
        if not isinstance(table, Tensor) or not table.is_floating_point():
            found = table.dtype if isinstance(table, Tensor) else type(table).__name__
            raise TypeError(f"RelativeBias takes a float tensor, not {found}")
        self.table, self.offset = table, whole_number(offset, "RelativeBias's offset", 0)
        self.grid = None if grid is None else checked_grid(grid, "RelativeBias")
        axes = 1 if self.grid is None else len(self.grid)
        if table.ndim != 1 + axes or any([size % 2 == 0 for size in table.shape[1:]]):  # noqa: C419
            place = "without a grid" if self.grid is None else f"for the grid {self.grid}"
            raise ValueError(
                f"RelativeBias's table must be (heads{', 2R + 1' * axes}) {place}, not {tuple(table.shape)}"
            )

    def __repr__(self) -> str:
        return f"RelativeBias(<tensor {tuple(self.table.shape)}>, grid={self.grid}, offset={self.offset})"
