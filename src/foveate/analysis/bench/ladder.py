"""The rows of the ladder. Each states its pattern twice: for foveate, and as the rule that the peers take."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.patterns import Causal, Pattern, Sinks, Window, bigbird, longformer, sparse_transformer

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
}
ROWS = tuple(GPU_SIZES)


@dataclass(frozen=True)
class Row:
    name: str
    size: Size
    pattern: Pattern
    rule: PairRule  # whether query `i` sees key `j`
    window: tuple[int, int] | None = None  # before and after, where the pattern is just that
    document_lengths: tuple[int, ...] = ()  # packed anew at every step

    @property
    def is_dense(self) -> bool:
        return self.pattern == Causal() and not self.document_lengths


def make_row(name: str, device: torch.device, seed: int | None = None, length: int | None = None) -> Row:
    """The row as published or, with a `seed`, with its length, heads and the pattern's sizes redrawn."""
    draw = random.Random(f"{name} {seed}")

    def vary(number: int) -> int:
        return number if seed is None else round(number * 2 ** draw.uniform(-1, 1))

    size = CPU_SIZE if device.type == "cpu" else GPU_SIZES[name]
    if seed is not None:
        kv_heads = max(1, vary(size.kv_heads) // (group := draw.choice([1, 1, 2, 4])))
        # No longer than published, since a dense mask must still fit.
        shorter = draw.randint(size.length // 3, size.length)
        size = Size(size.batch, kv_heads * group * (size.heads // size.kv_heads), kv_heads, shorter, size.head_size)
    size = size._replace(length=length or size.length)

    def window(before: int, after: int) -> Row:
        return Row(
            name, size, Window(before, after), lambda i, j: (i - j <= before) & (j - i <= after), (before, after)
        )

    match name:
        case "causal-8k":
            return Row(name, size, Causal(), lambda i, j: j <= i)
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
        case "dilated":
            reach, step = vary(128), vary(4)
            pattern = Window(reach, reach, dilation=step)
            return Row(name, size, pattern, lambda i, j: ((i - j).abs() <= reach * step) & ((i - j) % step == 0))
    raise ValueError(f"unknown row {name!r}: choose from {', '.join(ROWS)}")
