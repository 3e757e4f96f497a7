"""Drawn calls: shapes, composed patterns, padding and packing."""

import math
import random
from dataclasses import dataclass, replace

import torch

import foveate as fv


@dataclass
class Case:
    pattern: fv.Pattern
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    key_mask: torch.Tensor | None = None
    documents: torch.Tensor | tuple | None = None

    def to(self, device):
        def move(x):
            return tuple(map(move, x)) if isinstance(x, tuple) else None if x is None else x.to(device)

        return replace(self, key_mask=move(self.key_mask), documents=move(self.documents))


def draw_case(seed, longest):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, (heads, kv_heads) = draw.choice([1, 1, 2, 3]), draw.choice([(1, 1), (2, 2), (2, 1), (4, 2)])
    kv_len = draw.choice([1, 63, 64, 65, draw.randint(2, 40), *(draw.randint(2, longest) for _ in range(7))])
    q_len = draw.choice([kv_len] * 6 + [1, draw.randint(1, kv_len), draw.randint(1, longest)])
    key_mask = draw_key_mask(draw, batch, kv_len) if draw.random() < 0.4 else None
    documents = draw_documents(draw, batch, kv_len) if draw.random() < 0.4 else None
    is_pair = documents is not None and draw.random() < 0.25
    if is_pair:
        documents = draw_documents(draw, batch, q_len), documents
    pattern = draw_pattern(draw, batch, heads, q_len, kv_len, q_len <= kv_len and not is_pair, draw.randint(0, 3))
    return Case(pattern, batch, heads, kv_heads, q_len, kv_len, key_mask, documents)


def draw_key_mask(draw, batch, length):
    slot = torch.arange(length)
    rows = [
        draw.choice(
            [slot >= draw.randint(0, length), slot < draw.randint(0, length), torch.rand(length) < 0.7, slot >= 0]
        )
        for _ in range(batch)
    ]
    return torch.stack(rows)


def draw_documents(draw, batch, length):
    # Values come back, since only a change counts.
    return (torch.rand(batch, length) < draw.choice([2 / length, 6 / length, 0.4])).cumsum(1) % 3


def draw_pattern(draw, batch, heads, q_len, kv_len, allows_blocks, depth):
    if depth:
        left, right = (
            draw_pattern(draw, batch, heads, q_len, kv_len, allows_blocks, levels)
            for levels in (depth - 1, draw.randint(0, min(depth - 1, 1)))
        )
        return left | right if draw.random() < 0.6 else left & right

    def size(least=1):
        return max(least, draw.choice([0, 1, 2, 3, 8, 32, 64, draw.randint(1, kv_len), draw.randint(1, 100)]))

    def table(rows, columns):
        axes = draw.choice([(), (heads,), (batch, heads), (batch, 1)])
        return torch.rand(*axes, rows, columns) < draw.choice([0.02, 0.3, 0.9])

    def blocks():
        block = size()
        return fv.Blocks(table(-(-kv_len // block), -(-kv_len // block)), block)

    def by_function():
        reach, labels = size(), torch.randint(3, (batch, max(q_len, kv_len)))
        return draw.choice(
            [
                fv.Rule(lambda b, h, row, j: (row - j).abs() < reach * (h + 1)),
                fv.Rule(lambda b, h, row, j: labels.to(j.device)[b, row] == labels.to(j.device)[b, j]),
                fv.Rule(lambda b, h, row, j: row >= j),
            ]
        )

    makers = [
        fv.Full,
        fv.Causal,
        fv.Causal,
        lambda: fv.Window(size(0), size(0)),
        lambda: fv.Window(size(0), 0),
        lambda: fv.Window(size(0), size(0), draw.choice([2, 3, 4])),
        lambda: fv.Strided(size()),
        lambda: fv.Chunks(size()),
        lambda: fv.Sinks(size(0)),
        lambda: fv.Global([draw.randrange(kv_len + 2) for _ in range(draw.choice([0, 1, 5, 70]))]),
        lambda: fv.Global(torch.rand(batch, kv_len) < 0.05),
        lambda: fv.sparse_transformer(size(2), "fixed", draw.choice([1, 2])),
        lambda: fv.sparse_transformer(size()),
        lambda: fv.bigbird(draw.choice([4, 16, 64]), draw.choice([1, 3]), draw.randint(0, 2), draw.randint(0, 3)),
        lambda: fv.Mask(table(draw.choice([1, q_len, q_len]), kv_len)),
        by_function,
        *[blocks] * allows_blocks,
    ]
    return draw.choice(makers)()


def draw_grid_case(seed, most):
    """A call on a grid of about `most` tokens or fewer, and that grid and its offset."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    axes, offset = draw.randint(1, 3), draw.choice([0, 0, 1, 5])
    grid = tuple(draw.randint(1, round(1.4 * most ** (1 / axes))) for _ in range(axes))
    batch, (heads, kv_heads) = draw.choice([1, 1, 2]), draw.choice([(1, 1), (2, 2), (4, 2)])
    kv_len = offset + math.prod(grid)
    q_len = draw.choice([kv_len] * 8 + [1, draw.randint(1, kv_len), kv_len + 3])

    def on_grid():
        dilation = [min(draw.choice([1, 1, 2, 3]), extent) for extent in grid]
        size = [draw.randint(1, min(extent // step, 9)) for extent, step in zip(grid, dilation)]
        neighborhood = fv.Neighborhood(grid, size, dilation, [draw.random() < 0.25 for _ in grid], offset)
        axial = fv.Axial(grid, draw.randrange(-axes, axes), draw.choice([None, 0, 2, 9]), offset)
        return draw.choice(
            [neighborhood, neighborhood, axial, fv.Swin(grid, size, [draw.randint(0, 9) for _ in grid], offset)]
        )

    pattern = on_grid()
    for _ in range(draw.choice([0, 0, 1, 1, 2])):
        other = on_grid() if draw.random() < 0.4 else draw_pattern(draw, batch, heads, q_len, kv_len, False, 0)
        pattern = pattern | other if draw.random() < 0.6 else pattern & other
    key_mask = draw_key_mask(draw, batch, kv_len) if draw.random() < 0.3 else None
    documents = draw_documents(draw, batch, kv_len) if draw.random() < 0.2 else None
    return Case(pattern, batch, heads, kv_heads, q_len, kv_len, key_mask, documents), grid, offset


def draw_bias(seed, case, grid=None, offset=None):
    draw = random.Random(seed)
    learns = draw.random() < 0.8

    def table(axes):
        return torch.randn(case.heads, *(2 * draw.choice([0, 1, 3, 20]) + 1 for _ in range(axes)), requires_grad=learns)

    if grid is not None and draw.random() < 0.7:
        return fv.RelativeBias(table(len(grid)), grid, offset)
    sizes = [draw.choice([1, size, size]) for size in (case.batch, case.heads, case.q_len, case.kv_len)]
    tensor = torch.randn(sizes[draw.choice([0, 0, 1, 2]) :])
    tensor = tensor.masked_fill(tensor < draw.choice([-9, 0]), -torch.inf).requires_grad_(learns)
    slopes = fv.ALiBi(case.heads).slopes.requires_grad_(draw.random() < 0.2)
    return draw.choice([fv.ALiBi(slopes), fv.RelativeBias(table(1), offset=draw.choice([0, 0, 2])), tensor])
