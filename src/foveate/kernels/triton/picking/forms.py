"""A quadratic form of each key. PyTorch would store a float32 vector for each key and query head, and read it twice."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.triton.launcher import launch
from foveate.kernels.triton.scores import product
from foveate.kernels.triton.settings import uses_tf32
from foveate.kernels.triton.vectors import Vectors, block_of, load, vectors_of


class Tiling(NamedTuple):
    height: int  # keys for each program
    width: int  # rows of a covariance at a time
    warps: int
    stages: int
    size: int
    tf32: bool


class Forms(NamedTuple):
    pointer: Tensor  # (batch, heads, kv_len) contiguous
    heads: tl.int32
    group: tl.int32
    kv_len: tl.int32


def variances(k: Tensor, centres: Tensor, covariances: Tensor) -> Tensor:
    (batch, kv_heads, kv_len, size), heads = k.shape, covariances.shape[1]
    # TF32 has at least the bits of half precision.
    tf32 = k.dtype != torch.float32 or uses_tf32(k.dtype)
    tiling = Tiling(128, 16, 8, 2, size, tf32) if tf32 and size <= 128 else Tiling(32, 16, 4, 2, size, tf32)
    forms = Forms(centres.new_empty(batch, heads, kv_len), heads, heads // kv_heads, kv_len)
    arguments = vectors_of(k), vectors_of(centres.contiguous()), vectors_of(covariances.contiguous()), forms
    launch(quadratic_forms, batch * heads * -(-kv_len // tiling.height), arguments, tiling, k.device)
    return forms.pointer


@triton.jit
def quadratic_forms(K: Vectors, Centres: Vectors, Covariances: Vectors, forms: Forms, TILING: tl.constexpr) -> None:
    """Heads come first in the grid, so that those of a group find their keys in the L2 cache."""
    head, rest = (tl.program_id(0) % forms.heads).to(tl.int64), tl.program_id(0) // forms.heads
    blocks, kv_head, only = tl.cdiv(forms.kv_len, TILING.height), head // forms.group, tl.arange(0, 1)
    sequence, slots = (rest // blocks).to(tl.int64), rest % blocks * TILING.height + tl.arange(0, TILING.height)
    keys = tl.minimum(slots, forms.kv_len - 1)
    x = load(K, sequence, kv_head, keys, TILING.size) - load(Centres, sequence, kv_head, only, TILING.size)
    terms = tl.full([TILING.height, TILING.width], 0.0, tl.float32)
    for block in range(tl.cdiv(TILING.size, TILING.width)):
        features = tl.minimum(block * TILING.width + tl.arange(0, TILING.width), TILING.size - 1)
        matrix = load(Covariances, sequence, head, features, TILING.size)
        part, is_feature = block_of(K, sequence, kv_head, keys, block, TILING.width, TILING.size)
        centre, _ = block_of(Centres, sequence, kv_head, only, block, TILING.width, TILING.size)
        part = tl.load(part, is_feature, 0.0) - tl.load(centre, is_feature, 0.0)
        terms = tl.fma(product(x, tl.trans(matrix), None, TILING), part, terms)
    places = (sequence * forms.heads + head) * forms.kv_len + slots
    tl.store(forms.pointer + places, tl.sum(terms, 1), slots < forms.kv_len)
