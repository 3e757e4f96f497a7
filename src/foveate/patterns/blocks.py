"""Patterns over square blocks of positions."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.patterns.bands import Causal
from foveate.patterns.base import Pattern, immutable
from foveate.patterns.ranges import FAR, Ranges
from foveate.patterns.tables import Table
from foveate.patterns.tokens import Tokens

FINEST_REACH = 64  # positions. No tile skips a smaller gap, and a fine layout has thousands in a row.


@immutable
class Blocks(Table):
    """`layout[..., i // size, j // size]`, for a bool layout with optional head or batch-and-head axes."""

    layout: Tensor
    size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count("size", 1)

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        # Keys past the layout belong to other documents, which the planner hides.
        columns = (keys.position // self.size).clamp(0, self.layout.shape[1] - 1)
        return self.layout[_squeezed(self._rows(queries), 1), _squeezed(columns, 2)]

    def reach(self, queries: Tokens) -> Ranges:
        rows, row_of_query = self._rows(queries).unique(return_inverse=True)
        layout, width = self.layout[rows], max(1, FINEST_REACH // self.size)
        layout = pad(layout, (0, -layout.shape[1] % width)).unflatten(1, (-1, width)).any(2)
        row, column = pad(layout, (1, 1)).diff().nonzero(as_tuple=True)
        # A row's edges are the starts and stops of its runs, in turn.
        turn = torch.arange(len(row), device=row.device) - torch.searchsorted(row.contiguous(), row.contiguous())
        edges = queries.position.new_full((int(turn.max()) + 1 if len(turn) else 2, len(rows)), FAR)
        edges[turn, row] = (column * (width * self.size)).clamp(max=FAR).int()
        return Ranges(edges[0::2, row_of_query], edges[1::2, row_of_query])

    def may_see(self, query: int, start: int, stop: int) -> bool:
        return bool(self.layout[..., query // self.size :, start // self.size : -(-stop // self.size)].any())

    def goes_by_position(self) -> bool:
        return self.own_planes()[0] == 1

    def _rows(self, queries: Tokens) -> Tensor:
        first, last, length = int(queries.position.min()), int(queries.position.max()), int(queries.length.max())
        rows, columns = self.layout.shape
        if first < 0:
            raise ValueError("Blocks has no row for a query ahead of the first key: there are more queries than keys")
        if last >= rows * self.size or length > columns * self.size:
            raise ValueError(
                f"a layout of {rows} × {columns} blocks of {self.size} is too small for {length} tokens, "
                f"which need {last // self.size + 1} × {-(-length // self.size)}"
            )
        return queries.position // self.size


@immutable
class CausalBlocks(Blocks):
    """`Blocks & Causal()`. A layout alone cannot hide the later keys of a query's own block."""

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        return super().sees(queries, keys) & Causal().sees(queries, keys)

    def reach(self, queries: Tokens) -> Ranges:
        return super().reach(queries) & Causal().reach(queries)

    def is_causal(self) -> bool:
        return True


@immutable
class BigBird(Pattern):
    """Global blocks, a window of blocks and random blocks. See `bigbird`."""

    block: int
    window_blocks: int
    global_blocks: int
    random_blocks: int
    seed: int
    arithmetic = False

    def __post_init__(self) -> None:
        for name, least in zip(self.__match_args__, (1, 1, 0, 0, 0)):
            if name == "seed" and isinstance(self.seed, int):
                object.__setattr__(self, "seed", self.seed % FAR)
            self._count(name, least)
        if self.window_blocks % 2 == 0:
            raise ValueError(f"bigbird's window is centred, so window_blocks must be odd, not {self.window_blocks}")

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        columns = _squeezed(keys.position // self.block, 2)
        return self._blocks(_squeezed(queries.position // self.block, 1), _squeezed(queries.length, 1)).contains(
            columns
        )

    def reach(self, queries: Tokens) -> Ranges:
        blocks = self._blocks(queries.position // self.block, queries.length)
        return Ranges(*((edge * self.block).clamp(-FAR, FAR).int() for edge in (blocks.start, blocks.stop)))

    def goes_by_position(self) -> bool:
        return False

    def _blocks(self, row: Tensor, length: Tensor) -> Ranges:
        """The key blocks of each query block. They are hashed, not drawn, so that each document gets its own."""
        row, count = torch.broadcast_tensors(row.long(), -(-length.long() // self.block))
        first, half = count.clamp(max=self.global_blocks), self.window_blocks // 2
        start, stop = (row - half).clamp(first, count), (row + half + 1).clamp(first, count)
        is_global = (row >= 0) & (row < self.global_blocks)
        blocks = Ranges.between(0, torch.where(is_global, count, first), row) | Ranges.between(start, stop, row)
        free = count - first - (stop - start)
        taken: list[Tensor] = []
        for draw in range(min(self.random_blocks, int(free.max()))):
            pick = _hash(self.seed, draw, row, count) % (free - draw).clamp(min=1)
            for earlier in torch.stack(taken).sort(dim=0).values if taken else []:
                pick = pick + (pick >= earlier)
            taken.append(pick)
            block = first + pick + (first + pick >= start) * (stop - start)
            blocks |= Ranges.between(block, block + (draw < free), row)
        return blocks

    def __repr__(self) -> str:
        return f"bigbird({', '.join(f'{name}={getattr(self, name)}' for name in self.__match_args__)})"


def _squeezed(values: Tensor, axis: int) -> Tensor:
    """Keep one entry of an axis along which nothing changes: tiles that lie inside blocks then cost one look-up."""
    first = values.narrow(axis, 0, 1)
    return first if bool((values == first).all()) else values


def _hash(seed: int, draw: int, *values: Tensor) -> Tensor:
    """32 well-mixed bits, the same on every device and release."""
    state = torch.full_like(values[0], seed)
    for value in (torch.full_like(state, draw), *values):
        state = state + value + 0x3C6EF372
        for _ in range(2):
            state = state & 0xFFFFFFFF
            state = (state ^ state >> 16) * 0x45D9F3B & 0xFFFFFFFF
        state = state ^ state >> 16
    return state
