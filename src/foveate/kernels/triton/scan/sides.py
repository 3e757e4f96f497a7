"""Load a tile of queries or keys, and store what they read.

The two sides have one form: features `φ(x)`, and values with an extra entry. A key's are `[v, 1]`. A query's are the
gradients of its `[total, mass]`, so the gradient of the state is itself a scan, which queries write and keys read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.triton.scan.places import Grid, Place
from foveate.kernels.triton.scan.precision import rounded
from foveate.kernels.triton.scores import LOG2_E
from foveate.kernels.triton.vectors import Vectors, block_of

ELU, RELU = tl.constexpr(0), tl.constexpr(1)
FEATURES = {"elu": ELU, "relu": RELU, "identity": tl.constexpr(2)}


class Tokens(NamedTuple):
    """What a side has besides its two `Vectors`."""

    real: Tensor | None
    real_stride: tl.int64  # between sequences
    extras: Tensor | None  # (batch, heads, length) float32 and contiguous. None stands for ones.
    heads: tl.int32


class Tile(NamedTuple):
    features: tl.tensor  # (height, width), zero for a token that is not real
    contents: tl.tensor  # (height, value_width) the values: a tuple in Triton has `values` of its own
    extras: tl.tensor  # (height,)
    is_real: tl.tensor


@triton.jit
def load_tile(
    X: Vectors, Values: Vectors, side: Tokens, grid: Grid, place: Place, head: tl.tensor, tokens: tl.tensor,
    TILING: tl.constexpr,
) -> Tile:  # fmt: skip
    exists = tokens < grid.length
    is_real = are_real(side, place.sequence, tokens, exists)

    # The mask selects after the loads, which would otherwise have to wait for it.
    addresses, is_feature = _features(X, place.sequence, place, head, tokens, TILING)
    x = tl.load(addresses, exists[:, None] & is_feature, 0.0).to(tl.float32)
    if TILING.features == ELU:
        x = tl.where(x > 0, x + 1.0, tl.exp2(x * LOG2_E))
    elif TILING.features == RELU:
        x = tl.where(x < 0, 0.0, x)
    features = rounded(tl.where(is_real[:, None] & is_feature, x, 0.0), TILING)

    values = tl.zeros_like(features)  # never read: queries have none in the forward pass
    if Values.pointer is not None:
        addresses, is_value = _values(Values, place.sequence, place, head, tokens, TILING)
        values = tl.load(addresses, exists[:, None] & is_value, 0.0)
        if side.real is not None:
            values = tl.where(is_real[:, None], values, tl.zeros_like(values))

    extras = tl.full([TILING.height], 1.0, tl.float32)
    if side.extras is not None:
        extras = tl.load(side.extras + (place.sequence * side.heads + head) * grid.length + tokens, exists, 0.0)
    return Tile(features, rounded(values, TILING), extras, is_real)


@triton.jit
def are_real(side: Tokens, sequence: tl.tensor, tokens: tl.tensor, exists: tl.tensor) -> tl.tensor:
    if side.real is not None:
        exists = tl.load(side.real + sequence * side.real_stride + tokens, exists, 0) != 0
    return exists


@triton.jit
def store_values(
    Out: Vectors, masses: tl.tensor, total: tl.tensor, mass: tl.tensor, grid: Grid, place: Place, tokens: tl.tensor,
    TILING: tl.constexpr,
) -> None:  # fmt: skip
    """`total` is `(value_width, height)`, and is divided by the mass if it is whole.

    If not, each block of features has a batch of its own for its share.
    """
    sequence, exists = place.sequence + place.block * grid.batch, tokens < grid.length
    if masses is not None:
        entries = (sequence * grid.heads + place.head) * grid.length + tokens
        if place.value_block == 0:
            tl.store(masses + entries, mass, exists)
        if TILING.blocks == 1:
            # The inverse of a subnormal mass may overflow.
            total *= tl.where(mass == 0, 0.0, tl.clamp(1.0 / mass, -3e38, 3e38))[None, :]
    addresses, is_value = _values(Out, sequence, place, place.head, tokens, TILING)
    tl.store(addresses, tl.trans(total), exists[:, None] & is_value)


@triton.jit
def store_gradient(
    DX: Vectors, d_features: tl.tensor, tile: Tile, grid: Grid, place: Place, tokens: tl.tensor, TILING: tl.constexpr
) -> None:
    """The gradient of `x`, from that of `φ(x)ᵀ`. Each block of values has a batch of its own for its share."""
    d_features = tl.trans(d_features)
    if TILING.features == ELU:
        d_features *= tl.minimum(tile.features.to(tl.float32), 1.0)
    elif TILING.features == RELU:
        d_features = tl.where(tile.features.to(tl.float32) > 0, d_features, 0.0)
    sequence = place.sequence + place.value_block * grid.batch
    addresses, is_feature = _features(DX, sequence, place, place.head, tokens, TILING)
    tl.store(addresses, tl.where(tile.is_real[:, None], d_features, 0.0), (tokens < grid.length)[:, None] & is_feature)


@triton.jit
def _features(
    X: Vectors, sequence: tl.tensor, place: Place, head: tl.tensor, tokens: tl.tensor, TILING: tl.constexpr
) -> Any:
    return block_of(X, sequence, head, tokens, place.block, TILING.width, TILING.size)


@triton.jit
def _values(
    X: Vectors, sequence: tl.tensor, place: Place, head: tl.tensor, tokens: tl.tensor, TILING: tl.constexpr
) -> Any:
    return block_of(X, sequence, head, tokens, place.value_block, TILING.value_width, TILING.value_size)
