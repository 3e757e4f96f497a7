"""A program's block of a state: a `(width, value_width)` matrix, and the `(width,)` column of extra entries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.triton.scan.gates import Decay, Gates
from foveate.kernels.triton.scan.places import Grid, Place
from foveate.kernels.triton.scan.precision import product, rounded
from foveate.kernels.triton.scan.sides import Tile


class States(NamedTuple):
    segments: Tensor  # a contiguous state for each segment, in the order of the scan
    stride: tl.int64  # between them: 0 where all segments share one
    first: Tensor | None = None
    last: Tensor | None = None


@triton.jit
def load_state(pointer: tl.tensor, grid: Grid, place: Place, TRANSPOSED: tl.constexpr, TILING: tl.constexpr) -> Any:
    rows, is_feature, columns, is_entry = _entries(pointer, grid, place, TILING)
    matrix = tl.load(rows[:, None] + columns, is_entry, 0.0)
    return tl.trans(matrix) if TRANSPOSED else matrix, tl.load(rows + TILING.value_size, is_feature, 0.0)


@triton.jit
def store_state(
    pointer: tl.tensor, matrix: tl.tensor, column: tl.tensor, grid: Grid, place: Place, TRANSPOSED: tl.constexpr,
    TILING: tl.constexpr,
) -> None:  # fmt: skip
    rows, is_feature, columns, is_entry = _entries(pointer, grid, place, TILING)
    tl.store(rows[:, None] + columns, tl.trans(matrix) if TRANSPOSED else matrix, is_entry)
    if place.value_block == 0:
        tl.store(rows + TILING.value_size, column, is_feature)


@triton.jit
def absorb(
    matrix: tl.tensor, column: tl.tensor, tile: Tile, decay: Decay, gates: Gates, TRANSPOSED: tl.constexpr,
    TILING: tl.constexpr,
) -> Any:  # fmt: skip
    """Add a tile's tokens to a state that has already decayed over the tile."""
    features = tile.features
    if gates.pointer is not None:
        features = rounded(features.to(tl.float32) * decay.writes[:, None], TILING)
    column += tl.sum(features.to(tl.float32) * tile.extras[:, None], 0)
    left, right = (tile.contents, features) if TRANSPOSED else (features, tile.contents)
    return product(tl.trans(left), right, matrix, TILING), column


@triton.jit
def _entries(pointer: tl.tensor, grid: Grid, place: Place, TILING: tl.constexpr) -> Any:
    features = place.block * TILING.width + tl.arange(0, TILING.width)
    columns = place.value_block * TILING.value_width + tl.arange(0, TILING.value_width)[None, :]
    rows = ((place.sequence * grid.kv_heads + place.kv_head) * TILING.size + features) * (TILING.value_size + 1)
    is_feature = features < TILING.size
    return pointer + rows, is_feature, columns, is_feature[:, None] & (columns < TILING.value_size)
