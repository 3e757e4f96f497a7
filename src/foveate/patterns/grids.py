"""Patterns on a row-major grid of slots, for images and video. The first `offset` slots match nothing."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from foveate.patterns.base import Full, Lanes, Pattern, immutable, whole_number
from foveate.patterns.layouts import by, check_length, checked_grid, coordinates, flat
from foveate.patterns.ranges import FAR, Ranges
from foveate.patterns.tokens import Shape, Tokens

BOX = 64  # queries in a tile of the planner's


class OnGrid(Pattern):
    grid: Any
    offset: int
    positional = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid", checked_grid(self.grid, type(self).__name__))
        self._count("offset", 0)

    def planes(self, shape: Shape) -> tuple[int, int]:
        check_length(self.grid, self.offset, shape.kv_len, type(self).__name__)
        return 1, 1

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in self.__match_args__)})"

    def _coordinates(self, tokens: Tokens) -> list[Tensor]:
        return coordinates(tokens.slot, self.grid, self.offset)

    def _per_axis(self, name: str, least: int | None) -> None:
        """Check a field, which holds flags if there is no `least`, and store one value for each axis."""
        owner, values = type(self).__name__, getattr(self, name)
        values = tuple(values) if isinstance(values, tuple | list) else (values,) * len(self.grid)
        if len(values) != len(self.grid):
            raise ValueError(f"{owner}'s {name} has {len(values)} axes, but its grid has {len(self.grid)}")
        if least is None and not all([value in (False, True) for value in values]):  # noqa: C419
            raise TypeError(f"{owner}'s {name} must be True or False, or one of those for each axis, not {values}")
        checked = [bool(x) if least is None else whole_number(x, f"{owner}'s {name}", least) for x in values]
        object.__setattr__(self, name, tuple(checked))

    def _check_fits(self, window: Sequence[int], note: str = "") -> None:
        if any([size > extent for size, extent in zip(window, self.grid)]):  # noqa: C419
            raise ValueError(
                f"{type(self).__name__}'s window of {by(window)}{note} is larger than its grid of {by(self.grid)}"
            )


class GridLanes(OnGrid, Lanes):
    """Each axis is cut into classes, and a lane is one class on every axis."""

    def classes(self, cells: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    @property
    def class_counts(self) -> list[int]:
        raise NotImplementedError

    @property
    def count(self) -> int:
        return math.prod(self.class_counts) + 2

    def lane(self, tokens: Tokens, of_queries: bool) -> Tensor:
        # The queries ahead of the grid have a lane with no key, and the keys one with no query.
        lane = flat(self.classes(self._coordinates(tokens)), self.class_counts)
        return lane.where(tokens.slot >= self.offset, self.count - 1 - of_queries)


@immutable
class Swin(GridLanes):
    """On every axis, `(x_i + size - shift) // size == (x_j + size - shift) // size` (Liu et al., 2021).

    `size` need not divide the grid. `size` and `shift` may be given for each axis.
    """

    grid: Any
    size: Any
    shift: Any = 0
    offset: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._per_axis("size", 1)
        self._per_axis("shift", 0)
        self._check_fits(self.size)

    def classes(self, cells: list[Tensor]) -> list[Tensor]:
        return [(x + -shift % size) // size for x, size, shift in zip(cells, self.size, self.shift)]

    @property
    def class_counts(self) -> list[int]:
        return [extent // size + 2 for extent, size in zip(self.grid, self.size)]


@immutable
class Axial(OnGrid):
    """`i` and `j` differ only along `axis`, and by at most `radius`: a band in time or space."""

    grid: Any
    axis: int
    radius: int | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        axes = len(self.grid)
        if whole_number(self.axis, "Axial's axis", -axes) >= axes:
            raise ValueError(f"Axial's axis is {self.axis}, but its grid of {by(self.grid)} has {axes} axes")
        object.__setattr__(self, "axis", whole_number(self.axis % axes, "Axial's axis", 0))
        if self.radius is not None:
            self._count("radius", 0)

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        ((lines, band),) = self.by_lanes().items()
        return (lines & band).sees(queries, keys)

    def by_lanes(self) -> dict[Lanes, Pattern]:
        grid = self.grid
        lines = Swin(grid, [extent if axis == self.axis else 1 for axis, extent in enumerate(grid)], 0, self.offset)
        return {lines: Full() if self.radius is None else Near(self.radius * math.prod(grid[self.axis + 1 :]))}


@immutable
class Near(Pattern):
    """The slots of `i` and `j` are at most `distance` apart."""

    distance: int
    positional, reaches_slots = False, True

    def reach(self, queries: Tokens) -> Ranges:
        distance = min(self.distance, FAR)
        return Ranges.between(queries.slot - distance, queries.slot + (distance + 1), queries.slot)


@immutable
class Neighborhood(OnGrid):
    """`j` is in a box of `size` around `i`, which slides inwards at the grid's edges (Hassani et al., 2023).

    On each axis the box starts at `clamp(x - size // 2, 0, extent - size)`, within each residue of the dilation. On a
    causal axis it ends at `x`. `size`, `dilation` and `causal` may be given for each axis.
    """

    grid: Any
    size: Any
    dilation: Any = 1
    causal: Any = False
    offset: int = 0
    arithmetic, reaches_slots = False, True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._per_axis("size", 1)
        self._per_axis("dilation", 1)
        self._per_axis("causal", None)
        spans = [size * dilation for size, dilation in zip(self.size, self.dilation)]
        self._check_fits(spans, ", dilation included," * (spans != list(self.size)))

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        seen = (
            [(queries.slot >= self.offset) & (keys.slot >= self.offset)]
            if self.offset or queries.slot.min() < 0
            else []
        )
        for (first, last), y, dilation in zip(self._box(queries), self._coordinates(keys), self.dilation):
            seen.append(y.clamp(first, last) == y)
            if dilation > 1:
                seen.append(y % dilation == last % dilation)
        return reduce(operator.and_, seen)

    def reach(self, queries: Tokens) -> Ranges:
        """One range for each line of the box along the last axis."""
        *leading, (first, last) = self._box(queries)
        cells, exists = [], (queries.slot >= self.offset)[None]
        for axis, (start, stop) in enumerate(leading):
            steps = torch.arange(1 - self.size[axis], 1, dtype=torch.int32, device=stop.device) * self.dilation[axis]
            cell = stop + steps.view(-1, *[1] * (len(leading) - axis - 1 + stop.ndim))
            # The lines that a causal box lacks are empty ranges at its first.
            cells.append(cell.maximum(start))
            exists = exists & (cell >= start)
        begin = (flat([*cells, first[None]], self.grid) + self.offset).reshape(-1, *first.shape)
        end = begin + (last + 1 - first) * exists.reshape(-1, *first.shape)
        return Ranges(*(edge.flip(0).cummin(0).values.flip(0) for edge in (begin, end)))

    def by_lanes(self) -> dict[Lanes, Pattern]:
        return {Boxes(self.grid, self.size, self.dilation, self.offset): self}

    def _box(self, queries: Tokens) -> list[tuple[Tensor, Tensor]]:
        """The first and last coordinate on each axis."""
        box = []
        for x, extent, size, step, causal in zip(
            self._coordinates(queries), self.grid, self.size, self.dilation, self.causal
        ):
            residue, span = x % step, (size - 1) * step
            final = extent - 1 - (extent - 1 - residue) % step
            first = (x - span).maximum(residue) if causal else (x - size // 2 * step).clamp(residue, final - span)
            box.append((first, x if causal else first + span))
        return box


@immutable
class Boxes(GridLanes):
    """The residues of a neighbourhood's dilation. Within each, tokens are seated so that every tile is a box."""

    grid: Any
    size: Any
    dilation: Any
    offset: int

    def classes(self, cells: list[Tensor]) -> list[Tensor]:
        return [x % dilation for x, dilation in zip(cells, self.dilation)]

    @property
    def class_counts(self) -> list[int]:
        return list(self.dilation)

    def seat(self, tokens: Tokens) -> Tensor | None:
        """Along the last axis, a cross-section at a time: any run of seats is then a box, whatever the extents."""
        *leading, last = (x.long() // dilation for x, dilation in zip(self._coordinates(tokens), self.dilation))
        *extents, length = (-(-extent // dilation) for extent, dilation in zip(self.grid, self.dilation))
        section = _cross_section((*extents, length), self.size)
        bars = [x // side for x, side in zip(leading, section)]
        return flat([*bars, last, *(x % side for x, side in zip(leading, section))], [*extents, length, *section])


@lru_cache(maxsize=1024)
def _cross_section(extents: tuple[int, ...], window: tuple[int, ...]) -> tuple[int, ...]:
    """The sides, on all axes but the last, of the box whose neighbourhoods together hold the fewest keys."""

    def keys_per_query(section: tuple[int, ...]) -> float:
        box = [min(side, extent) for side, extent in zip((*section, max(BOX // math.prod(section), 1)), extents)]
        return math.prod(map(_reach, box, window, extents)) / math.prod(box)

    sections = itertools.product([1, 2, 4, 8, 16, 32, 64], repeat=len(extents) - 1)
    return min((section for section in sections if math.prod(section) <= BOX), key=keys_per_query)


def _reach(side: int, size: int, extent: int) -> float:
    """The keys that a box sees along an axis, on average. Near the borders, neighbourhoods do not move."""
    return size + max(extent - size, 0) * (side - 1) / extent
