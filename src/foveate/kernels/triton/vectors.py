"""Load and store the vectors of a tile's tokens."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Vectors(NamedTuple):
    """A `(batch, heads, length, features)` tensor. Its features are dense, and it starts on a 16-byte boundary."""

    pointer: Tensor | None
    batch_stride: tl.int64
    head_stride: tl.int64
    token_stride: tl.int32


def vectors_of(x: Tensor | None) -> Vectors:
    """Copies `x` if it is less aligned than a fresh tensor, so that alignment depends on the head size alone."""
    if x is None:
        return Vectors(None, 0, 0, 0)
    batch_stride, head_stride, token_stride, _ = x.stride()
    if x.data_ptr() % 16 or (batch_stride | head_stride | token_stride) % math.gcd(x.shape[3], 8) or token_stride >> 31:
        return vectors_of(x.clone(memory_format=torch.contiguous_format))
    return Vectors(x, batch_stride, head_stride, token_stride)


@triton.jit
def load(vectors: Vectors, sequence: tl.tensor, head: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`(tokens, SIZE)`, with zeros up to a size that tensor cores take."""
    addresses, is_feature = block_of(vectors, sequence, head, tokens, 0, padded(SIZE), SIZE)
    return tl.load(addresses, is_feature, 0.0)


@triton.jit
def store(
    vectors: Vectors, sequence: tl.tensor, head: tl.tensor, tokens: tl.tensor, values: tl.tensor, exists: tl.tensor,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    addresses, is_feature = block_of(vectors, sequence, head, tokens, 0, padded(SIZE), SIZE)
    tl.store(addresses, values, exists[:, None] & is_feature)


@triton.jit
def accumulate(
    vectors: Vectors, sequence: tl.tensor, head: tl.tensor, tokens: tl.tensor, values: tl.tensor, exists: tl.tensor,
    carries: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Store, on top of what the earlier passes left if this one `carries` on."""
    if carries:
        values += load(vectors, sequence, head, tokens, SIZE)
    store(vectors, sequence, head, tokens, values, exists, SIZE)


@triton.jit
def zeros(HEIGHT: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return tl.zeros([HEIGHT, padded(SIZE)], tl.float32)


@triton.jit
def block_of(
    vectors: Vectors, sequence: tl.tensor, head: tl.tensor, tokens: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> Any:  # fmt: skip
    """The `(tokens, WIDTH)` addresses of one block of features, and which of those features exist."""
    ALIGNMENT: tl.constexpr = SIZE & -SIZE if SIZE % 8 else 8  # `gcd(SIZE, 8)`, which `vectors_of` has seen to
    plane = tl.multiple_of(sequence * vectors.batch_stride + head * vectors.head_stride, ALIGNMENT)
    offsets = tl.multiple_of(_wide(tokens) * _wide(vectors.token_stride), ALIGNMENT)
    features = block * WIDTH + tl.arange(0, WIDTH)[None, :]
    return vectors.pointer + plane + features + offsets[:, None], features < SIZE


@triton.jit
def _wide(x: tl.tensor) -> tl.tensor:
    # With no sign to extend, a 64-bit product is one instruction.
    return x.to(tl.uint32).to(tl.int64)


@triton.constexpr_function
def padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())
