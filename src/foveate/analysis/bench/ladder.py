"""The rows of the ladder. Each states its pattern twice: for foveate, and as the rule that the peers take."""

import itertools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.biases import ALiBi, RelativeBias
from foveate.methods import Method
from foveate.patterns import (
    Causal,
    Full,
    Neighborhood,
    Pattern,
    Sinks,
    Swin,
    Window,
    bigbird,
    longformer,
    sparse_transformer,
)

PairRule = Callable[[Tensor, Tensor], Tensor]


class Size(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_size: int


CPU_SIZE = Size(1, 8, 8, 8192, 64)
GPU_SIZES = {
    "causal-8k": Size(2, 16, 16, 8192, 128),
    "window-4096": Size(1, 32, 8, 32768, 128),
    "window-128": Size(1, 64, 8, 32768, 64),
    "local-32": Size(8, 12, 12, 8192, 64),
    "sinks": Size(1, 32, 8, 32768, 128),
    "documents": Size(1, 16, 16, 32768, 128),
    "longformer": Size(2, 12, 12, 16384, 64),
    "bigbird": Size(2, 12, 12, 16384, 64),
    "strided": Size(2, 16, 16, 16384, 64),
    "dilated": Size(1, 16, 16, 32768, 64),
    "grid-2d": Size(4, 8, 8, 128 * 128, 64),
    "grid-3d": Size(1, 12, 12, 16 * 48 * 48, 128),
    "swin": Size(128, 3, 3, 56 * 56, 32),
    "alibi": Size(2, 16, 16, 8192, 128),
    "t5": Size(4, 12, 12, 4096, 64),
}
GRIDS = {"grid-2d": ((96, 96), (128, 128)), "grid-3d": ((8, 32, 32), (16, 48, 48)), "swin": ((96, 96), (56, 56))}
ROWS = tuple(GPU_SIZES)
LINEAR_HEAD_SIZES = {"linear-64": 64, "linear-128": 128}


@dataclass(frozen=True)
class Row:
    name: str
    size: Size
    pattern: Pattern
    rule: PairRule  # whether query `i` sees key `j`
    window: tuple[int, int] | None = None  # before and after, where the pattern is just that
    document_lengths: tuple[int, ...] = ()  # packed anew at every step
    bias: ALiBi | RelativeBias | None = None
    pair_bias: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # the same for head `h`, `i` and `j`
    method: Method | None = None  # what foveate runs in place of the pattern, which is then dense

    @staticmethod
    def dense(name: str, size: Size, causal: bool, method: Method | None = None) -> "Row":
        if causal:
            return Row(name, size, Causal(), lambda i, j: j <= i, method=method)
        return Row(name, size, Full(), lambda i, j: i + j >= 0, method=method)

    @property
    def subject(self) -> Pattern | Method:
        return self.pattern if self.method is None else self.method

    @property
    def label(self) -> str:
        """Its subject, with long lists of numbers left out, and what else the call is given."""
        text = re.sub(r"([\[(])(?:[\d.]+, ){4,}[\d.]+([\])])", r"\1…\2", repr(self.subject))
        text += f", {len(self.document_lengths)} documents" if self.document_lengths else ""
        return text if self.bias is None else f"{text}, {type(self.bias).__name__}"

    @property
    def has_gradients(self) -> bool:
        return self.method is None or self.method.has_gradients

    @property
    def kind(self) -> str:
        if self.method is not None:
            return "linear" if self.name in LINEAR_HEAD_SIZES else "method"
        if self.pattern not in (Causal(), Full()) or self.document_lengths:
            return "sparse"
        return "dense" if self.bias is None else "biased"


class Draw(random.Random):
    """The redrawn sizes of a subject, such as a row. With no seed they stay as published."""

    def __init__(self, subject: str, seed: int | None) -> None:
        super().__init__(f"{subject} {seed}")
        self._varies = seed is not None

    def vary(self, number: int) -> int:
        return round(number * 2 ** self.uniform(-1, 1)) if self._varies else number

    def size(self, size: Size) -> Size:
        if not self._varies:
            return size
        kv_heads = max(1, self.vary(size.kv_heads) // (group := self.choice([1, 1, 2, 4])))
        # No longer than published, since a dense mask must still fit.
        shorter = self.randint(size.length // 3, size.length)
        return Size(size.batch, kv_heads * group * (size.heads // size.kv_heads), kv_heads, shorter, size.head_size)


def make_row(
    name: str, device: torch.device, seed: int | None = None, length: int | None = None, size: Size | None = None
) -> Row:
    """The row as published or, with a `seed`, with its length, heads and the pattern's sizes redrawn."""
    draw = Draw(name, seed)
    vary, size = draw.vary, size or draw.size(CPU_SIZE if device.type == "cpu" else GPU_SIZES[name])
    if name in GRIDS:
        grid = GRIDS[name][device.type != "cpu"]
        if seed is not None or length is not None:
            factor = ((length or size.length) / math.prod(grid)) ** (1 / len(grid))
            grid = tuple(max(1, round(extent * factor)) for extent in grid)
        return _on_grid(name, size._replace(length=math.prod(grid)), grid, vary, device)
    size = size._replace(length=length or size.length)

    def window(before: int, after: int) -> Row:
        return Row(
            name, size, Window(before, after), lambda i, j: (i - j <= before) & (j - i <= after), (before, after)
        )

    match name:
        case "causal-8k":
            return Row.dense(name, size, True)
        case "window-4096":
            return window(vary(4096) - 1, 0)
        case "window-128":
            return window(vary(128) - 1, 0)
        case "local-32":
            return window(*[vary(32)] * 2)
        case "sinks":
            sinks, width = vary(4), vary(1024)
            pattern = Causal() & (Sinks(sinks) | Window(width - 1, 0))
            return Row(name, size, pattern, lambda i, j: (j <= i) & ((j < sinks) | (i - j < width)))
        case "documents":
            cuts = [0, *sorted(draw.sample(range(1, size.length), vary(48) - 1)), size.length]
            lengths = tuple(stop - start for start, stop in itertools.pairwise(cuts))
            return Row(name, size, Causal(), lambda i, j: j <= i, document_lengths=lengths)
        case "longformer":
            reach, tokens = vary(256), sorted(draw.sample(range(size.length), vary(32)))
            marks = torch.zeros(size.length, dtype=torch.bool, device=device)
            marks[tokens] = True
            pattern = longformer(2 * reach, tokens)
            return Row(name, size, pattern, lambda i, j: ((i - j).abs() <= reach) | marks[i] | marks[j])
        case "bigbird":
            block, random_blocks = 64 if seed is None else draw.choice([32, 48, 64, 128]), vary(3)
            # The layout depends only on the number of blocks.
            layout = bigbird(1, random_blocks=random_blocks).mask(*[-(-size.length // block)] * 2, device=device)
            return Row(
                name, size, bigbird(block, random_blocks=random_blocks), lambda i, j: layout[i // block, j // block]
            )
        case "strided":
            stride = vary(128)
            pattern = sparse_transformer(stride, "strided")
            return Row(name, size, pattern, lambda i, j: (j <= i) & ((i - j < stride) | ((i - j) % stride == 0)))
        case "alibi":
            alibi = ALiBi(size.heads)
            slopes = alibi.slopes.to(device, torch.float32)
            return Row(
                name, size, Causal(), lambda i, j: j <= i, bias=alibi, pair_bias=lambda h, i, j: slopes[h] * (j - i)
            )
        case "t5":
            table = _table(device, size.heads, 2 * (radius := vary(128)) + 1)

            def relative(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return table[h, (j - i).clamp(-radius, radius) + radius]

            return Row(name, size, Full(), lambda i, j: i + j >= 0, bias=RelativeBias(table), pair_bias=relative)
        case _:
            reach, step = vary(128), vary(4)
            pattern = Window(reach, reach, dilation=step)
            return Row(name, size, pattern, lambda i, j: ((i - j).abs() <= reach * step) & ((i - j) % step == 0))


def _on_grid(name: str, size: Size, grid: tuple[int, ...], vary: Callable[[int], int], device: torch.device) -> Row:
    sides = {"grid-2d": [13] * 2, "grid-3d": [5, 17, 17], "swin": [7] * 2}[name]
    sides = [min(vary(side), extent) for side, extent in zip(sides, grid)]
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]

    def axes(i: Tensor, j: Tensor) -> list[tuple[Tensor, Tensor, int, int]]:
        return [(i // step % n, j // step % n, side, n) for step, n, side in zip(strides, grid, sides)]

    def is_near(i: Tensor, j: Tensor) -> Tensor:
        seen = i >= 0
        for x, y, side, extent in axes(i, j):
            start = (x - side // 2).clamp(0, extent - side)
            seen = seen & (y >= start) & (y < start + side)
        return seen

    def shares_window(i: Tensor, j: Tensor) -> Tensor:
        down, across = [
            (x + side - side // 2) // side == (y + side - side // 2) // side for x, y, side, _ in axes(i, j)
        ]
        return down & across

    def relative(h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        down, across = [(y - x).clamp(1 - side, side - 1) + side - 1 for x, y, side, _ in axes(i, j)]
        return table[h, down, across]

    if name != "swin":
        return Row(name, size, Neighborhood(grid, sides), is_near)
    table, pattern = (
        _table(device, size.heads, *(2 * side - 1 for side in sides)),
        Swin(grid, sides, [side // 2 for side in sides]),
    )
    return Row(name, size, pattern, shares_window, bias=RelativeBias(table, grid), pair_bias=relative)


def _table(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
