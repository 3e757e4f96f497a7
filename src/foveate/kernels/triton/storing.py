"""Quantise a short step's keys and values into their pages in one launch, where PyTorch's operations take dozens."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.paging import MOST_QUERIES, Pages
from foveate.kernels.triton.launcher import launch
from foveate.kernels.triton.paging import PAGE
from foveate.kernels.triton.vectors import Vectors, load, padded, vectors_of

REACH = tl.constexpr(MOST_QUERIES)  # a sequence's tokens lie within this many entries of each other


class Constants(NamedTuple):
    size: int
    value_size: int
    memory: float
    warps: int = 4
    stages: int = 1


class Places(NamedTuple):
    """The cache's `Writes`, and the sizes of a call."""

    tokens: Tensor | None
    slots: Tensor
    opens: Tensor
    latest: Tensor
    count: tl.int32
    length: tl.int32
    capacity: tl.int64


def store(
    k: Tensor, v: Tensor, pool: Pages, writes: tuple[Tensor | None, Tensor, Tensor, Tensor], memory: float
) -> None:
    """What the cache's `Pool.write` does in int8, bit for bit, for at most `MOST_QUERIES` tokens of each sequence."""
    (_, kv_heads, length, size), count = k.shape, writes[1].shape[0]
    arguments = vectors_of(k), vectors_of(v), pool, Places(*writes, count, length, pool.keys.shape[1])
    launch(quantise, kv_heads * count, arguments, Constants(size, v.shape[3], memory), k.device)


@triton.jit
def quantise(K: Vectors, V: Vectors, pool: Pages, places: Places, CONSTANTS: tl.constexpr) -> None:
    head, entry = (tl.program_id(0) // places.count).to(tl.int64), tl.program_id(0) % places.count
    token, slot = _token(places, entry), head * places.capacity * PAGE + tl.load(places.slots + entry)
    sequence, row = token // places.length, tl.full([1], 0, tl.int64) + token % places.length
    features = tl.arange(0, padded(CONSTANTS.size))[None, :]
    addresses = pool[2] + slot // PAGE * CONSTANTS.size + features
    if tl.load(places.opens + entry):
        # Each token of a new page works out the same scales, so none waits for another.
        channel_scales = _channel_scales(K, pool[2], places, sequence, head, entry, CONSTANTS)
        tl.store(addresses, channel_scales, features < CONSTANTS.size)
    else:
        channel_scales = tl.load(addresses, features < CONSTANTS.size, 1.0)
    k = tl.div_rn(load(K, sequence, head, row, CONSTANTS.size).to(tl.float32), channel_scales.to(tl.float32))
    v = load(V, sequence, head, row, CONSTANTS.value_size).to(tl.float32)
    _store(k, pool[0] + slot * CONSTANTS.size, pool[3] + slot * 2, CONSTANTS.size)
    _store(v, pool[1] + slot * CONSTANTS.value_size, pool[3] + slot * 2 + 1, CONSTANTS.value_size)


@triton.jit
def _token(places: Places, entries: tl.tensor) -> tl.tensor:
    return entries.to(tl.int64) if places.tokens is None else tl.load(places.tokens + entries)


@triton.jit
def _channel_scales(
    K: Vectors, scales: tl.tensor, places: Places, sequence: tl.tensor, head: tl.tensor, entry: tl.tensor,
    CONSTANTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tokens = _token(places, tl.minimum(tl.maximum(entry + tl.arange(0, 2 * REACH) - REACH, 0), places.count - 1))
    k = tl.abs(load(K, sequence, head, tokens % places.length, CONSTANTS.size).to(tl.float32))
    sizes = tl.max(tl.where((tokens // places.length == sequence)[:, None] & (k < float("inf")), k, 0.0), 0)
    features, latest = tl.arange(0, padded(CONSTANTS.size)), tl.load(places.latest + sequence)[None]
    before = scales + (head * places.capacity + latest) * CONSTANTS.size + features
    before = tl.load(before, (features < CONSTANTS.size) & (latest >= 0), 0.0)
    sizes = tl.maximum(sizes, before.to(tl.float32) * CONSTANTS.memory)
    # Positive floats are in the order of their bits, so the median is found one bit at a time.
    bits, median = sizes.to(tl.int32, bitcast=True), tl.full([], 0, tl.int32)
    for place in range(31):
        trial = median | (2**30 >> place)
        median = tl.where(tl.sum((bits >= trial).to(tl.int32), 0) >= (CONSTANTS.size + 1) // 2, trial, median)
    return tl.maximum(tl.maximum(sizes, median.to(tl.float32, bitcast=True)), 1e-20).to(tl.bfloat16)[None, :]


@triton.jit
def _store(x: tl.tensor, vector: tl.tensor, scale_address: tl.tensor, SIZE: tl.constexpr) -> None:
    # A maximum of floats would pass over a NaN, which must reach the scale.
    largest = tl.max(tl.abs(x).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    scale = tl.div_rn(largest, 126.0)
    scale = tl.where(scale < 1e-30, 1e-30, scale).to(tl.bfloat16)
    WHOLE: tl.constexpr = 1.5 * 2**23  # a float this large has no fraction, so the sum rounds to even
    features = tl.arange(0, padded(SIZE))[None, :]
    tl.store(vector + features, (tl.div_rn(x, scale.to(tl.float32)) + WHOLE - WHOLE).to(tl.int8), features < SIZE)
    tl.store(scale_address, scale)
