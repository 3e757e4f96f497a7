"""Which part of a scan a program takes: one segment of one head's tokens, and one block of the state."""

from typing import NamedTuple

import triton
import triton.language as tl


class Grid(NamedTuple):
    """What one launch covers."""

    batch: tl.int32
    heads: tl.int32
    kv_heads: tl.int32
    length: tl.int32
    segments: tl.int32
    span: tl.int32  # tokens in a segment


class Place(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor
    kv_head: tl.tensor
    turn: tl.tensor  # how many segments the scan passes before this one
    block: tl.tensor  # of features
    value_block: tl.tensor
    start: tl.tensor  # the segment's first token
    tiles: tl.tensor


@triton.jit
def locate(program: tl.tensor, grid: Grid, TILING: tl.constexpr) -> Place:
    """Programs that read the same tokens are neighbours, so that they meet in the L2 cache."""
    value_block, block = program % TILING.value_blocks, program // TILING.value_blocks % TILING.blocks
    plane = program // (TILING.value_blocks * TILING.blocks)
    head, sequence, turn = plane % grid.heads, plane // grid.heads % grid.batch, plane // grid.heads // grid.batch
    kv_head = head // (grid.heads // grid.kv_heads)
    start = (grid.segments - 1 - turn if TILING.reverse else turn) * grid.span
    tiles = tl.cdiv(tl.minimum(grid.span, grid.length - start), TILING.height)
    return Place(sequence.to(tl.int64), head.to(tl.int64), kv_head.to(tl.int64), turn, block, value_block, start, tiles)


@triton.jit
def tokens_of(place: Place, step: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    tile = place.tiles - 1 - step if TILING.reverse else step
    return place.start + tile * TILING.height + tl.arange(0, TILING.height)
