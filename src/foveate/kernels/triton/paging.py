"""Decode from pages where they lie: the visits are dealt out to splits that fill the card, and then merged."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import paging
from foveate.kernels.calibration import setting
from foveate.kernels.paging import Pages, Visits
from foveate.kernels.scoring import Scoring
from foveate.kernels.triton import int8
from foveate.kernels.triton.biases import ACROSS, BEFORE, Bias, Lookup
from foveate.kernels.triton.kernels import NO_PEAK
from foveate.kernels.triton.launcher import launch
from foveate.kernels.triton.merging import merged
from foveate.kernels.triton.scores import LOG2_E, Score, logits_of, product, score_of
from foveate.kernels.triton.settings import uses_tf32
from foveate.kernels.triton.vectors import Vectors, block_of, padded, vectors_of, zeros

PAGE = tl.constexpr(paging.PAGE)
PROGRAMS = 6 * 132  # whole waves on an H100, whether two or three fit on a multiprocessor
FEWEST_VISITS = 4  # in a split, to pay for its start and its share of the merge


class Tiling(NamedTuple):
    height: int  # rows in a tile: the new tokens of each query head in a group
    width: int  # slots in a tile, which divide a page
    size: int
    value_size: int
    group: int
    tf32: bool
    stages: int  # which Triton divides between a list's entries and the tiles that they lead to
    warps: int


class Work(NamedTuple):
    """`Visits`, and the sizes of a call."""

    pages: Tensor
    words: Tensor
    lists: Tensor  # (programs, depth, 3) int64, see `_list_visits`
    capacity: tl.int64  # of the pool
    kv_heads: tl.int32
    page_heads: tl.int32
    word_heads: tl.int32
    visits: tl.int32


class Shares(NamedTuple):
    lses: Tensor  # (splits * batch, heads, q_len), like the outputs
    batch: tl.int32
    heads: tl.int32
    q_len: tl.int32
    splits: tl.int32


def decode(q: Tensor, pool: Pages, visits: Visits, scoring: Scoring) -> tuple[Tensor, Tensor]:
    (batch, heads, q_len, size), (kv_heads, capacity, _, value_size) = q.shape, pool.values.shape
    (_, page_heads, count), group, device = visits.pages.shape, heads // kv_heads, q.device
    tiling = _tiling(group, q_len, size, value_size, q.dtype, pool.keys.dtype, uses_tf32(q.dtype))
    tiles = batch * kv_heads * -(-group * q_len // tiling.height)
    splits = max(1, min(setting(device, "decode-programs", PROGRAMS) // max(tiles, 1), count // FEWEST_VISITS))
    lists = visits.words.new_empty(tiles * splits, -(-count // splits), 3)
    work = Work(visits.pages, visits.words, lists, capacity, kv_heads, page_heads, visits.words.shape[1], count)
    lses = q.new_empty(splits * batch, heads, q_len, dtype=torch.float32)
    outputs, shares = lses.new_empty(*lses.shape, value_size), Shares(lses, batch, heads, q_len, splits)
    arguments = vectors_of(q), vectors_of(outputs), pool, work, shares, score_of(scoring), _bias_of(scoring)
    launch(attend, tiles * splits, arguments, tiling, device)
    return merged(q, outputs, lses, scoring.sink_logits)


def _bias_of(scoring: Scoring) -> Bias:
    if scoring.bias is None:
        return Bias()
    values, queries, keys = scoring.bias
    slopes, table = (values, None) if values.ndim == 1 else (None, values)
    entries = values.numel() // len(values)
    return Bias(slopes, table, rows=queries, columns=keys, head_stride=entries, last=entries - 1)


@cache
def _tiling(
    group: int, q_len: int, size: int, value_size: int, dtype: torch.dtype, stored: torch.dtype, tf32: bool
) -> Tiling:
    """A tile of keys and values takes at most 32 KB, so that two programs or more share a multiprocessor."""
    features, is_float32, height = padded(max(size, value_size)), dtype == torch.float32, 16
    if group * q_len > height and not is_float32:
        height = min(64, (2**13 if stored == dtype else 2**12) // features)  # converting takes registers too
    width = min(paging.PAGE, 2**11 // height, 2**14 // (features * max(dtype.itemsize, stored.itemsize)))
    stages, warps = 7 if stored == torch.int8 else 5, 8 if is_float32 and features > 64 else 4
    return Tiling(height, width, size, value_size, group, tf32, stages, warps)


@triton.jit
def attend(
    Q: Vectors, Outputs: Vectors, pool: Pages, work: Work, shares: Shares, score: Score, bias: Bias,
    TILING: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that read the same pages are neighbours, so that the later ones find them in the card's cache.
    program, blocks = tl.program_id(0), tl.cdiv(TILING.group * shares.q_len, TILING.height)
    split, plane = program // blocks % shares.splits, program // blocks // shares.splits
    sequence, kv_head = (plane // work.kv_heads).to(tl.int64), plane % work.kv_heads
    rows = program % blocks * TILING.height + tl.arange(0, TILING.height)
    exists = rows < TILING.group * shares.q_len
    rows = tl.where(exists, rows, 0)
    heads, tokens = kv_head * TILING.group + rows // shares.q_len, rows % shares.q_len

    features = tl.arange(0, padded(TILING.size) if pool[2] is None else 2 * int8.half(TILING.size))[None, :]
    offsets = sequence * Q.batch_stride + heads * Q.head_stride + tokens.to(tl.int64) * Q.token_stride
    q = tl.load(Q.pointer + offsets[:, None] + features, features < TILING.size, 0.0)
    words = _words_of(work, shares, sequence, heads) + tokens * work.visits
    entries = work.lists + program.to(tl.int64) * tl.cdiv(work.visits, shares.splits) * 3
    count = _list_visits(entries, work, shares, sequence, kv_head, split, TILING)
    lookup = None
    if bias.rows is not None:
        queries = tl.load(bias.rows + sequence * shares.q_len + tokens)[:, None]
        # Each visit reads its columns from here, and lies before a table if they are all below the least query.
        lookup = heads[:, None] * bias.head_stride, queries, bias.columns + sequence * work.visits, tl.min(queries)

    peak, mass = tl.full([TILING.height], NO_PEAK, tl.float32), tl.full([TILING.height], 0.0, tl.float32)
    if pool[2] is None:
        total = zeros(TILING.height, TILING.value_size)
    else:
        q, total = int8.begin(q, TILING)
    state = total, peak, mass
    for first in range(0, count * PAGE, TILING.width):
        entry = entries + first // PAGE * 3
        state = _visit(state, q, pool, words, entry, first % PAGE.value, score, bias, lookup, TILING)
    total, peak, mass = state
    if pool[2] is not None:
        total = tl.interleave(total[0], total[1])

    places = (split * shares.batch * work.kv_heads + plane) * TILING.group * shares.q_len + rows
    addresses, is_feature = block_of(Outputs, 0, 0, places, 0, total.shape[1], TILING.value_size)
    tl.store(addresses, total * tl.where(mass == 0, 0.0, 1.0 / mass)[:, None], exists[:, None] & is_feature)
    tl.store(shares.lses + places, (peak + tl.log2(mass)) * (1 / LOG2_E), exists)


@triton.jit
def _words_of(work: Work, shares: Shares, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    plane = sequence * work.word_heads + head // (shares.heads // work.word_heads)
    return work.words + plane * shares.q_len * work.visits


@triton.jit
def _list_visits(
    entries: tl.tensor, work: Work, shares: Shares, sequence: tl.tensor, kv_head: tl.tensor, split: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Count the split's visits in which the group sees a slot, and note each one's number, page and seen slots.

    A branch around the others would keep the main loop from loading ahead.
    """
    pages = work.pages + (sequence * work.page_heads + kv_head % work.page_heads) * work.visits
    words, count = _words_of(work, shares, sequence, kv_head * TILING.group), 0
    LANES: tl.constexpr = 32 * TILING.warps
    for first in range(split, work.visits, LANES * shares.splits):
        visits, seen = first + tl.arange(0, LANES) * shares.splits, tl.full([LANES], 0, tl.int64)
        page = kv_head * work.capacity + tl.load(pages + visits, visits < work.visits, 0)
        for row in range(tl.cdiv(work.word_heads, work.kv_heads) * shares.q_len):
            seen |= tl.load(words + row * work.visits.to(tl.int64) + visits, visits < work.visits, 0)
        is_seen = (seen != 0).to(tl.int32)
        entry = entries + (count + tl.cumsum(is_seen, 0) - 1) * 3
        tl.store(entry, visits, seen != 0)
        tl.store(entry + 1, page, seen != 0)
        tl.store(entry + 2, seen, seen != 0)
        count += tl.sum(is_seen, 0)
    tl.debug_barrier()  # every thread reads what the others wrote
    return count


@triton.jit
def _visit(
    state: tl.tuple, q: tl.tensor, pool: Pages, words: tl.tensor, entry: tl.tensor, first: tl.tensor, score: Score,
    bias: Bias, lookup: tl.tuple, TILING: tl.constexpr,
) -> Any:  # fmt: skip
    total, peak, mass = state
    page, bits = tl.load(entry + 1), tl.full([TILING.width], 1, tl.int64) << tl.arange(0, TILING.width)
    # An unseen value may be NaN, which no weight would cancel.
    start, is_seen = page * PAGE + first, (tl.load(entry + 2) >> first) & bits != 0
    if pool[2] is None:
        k = _read(pool[0], start, is_seen, TILING.size).to(q.dtype)
        products = product(q, tl.trans(k), None, TILING)
    else:
        key_scales, value_scales = int8.token_scales(pool[3], start, is_seen)
        products = int8.products(q, pool[0], pool[2], page, start, TILING) * key_scales[None, :]
    if bias.rows is not None:
        planes, queries, keys, least = lookup
        key = tl.load(keys + tl.load(entry)) + first
        reach = tl.where(key + TILING.width <= least, BEFORE, ACROSS)
        lookup = Lookup(planes, queries, key + tl.arange(0, TILING.width)[None, :], reach)
    logits, level, _ = logits_of(products, score, bias, lookup)
    if bias.table is not None:
        logits += level * (1 / score.unit)
    logits = tl.where((tl.load(words + tl.load(entry)) >> first)[:, None] & bits[None, :] != 0, logits, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(logits, 1) * score.unit)
    weights, shrink = tl.exp2(logits * score.unit - new_peak[:, None]), tl.exp2(peak - new_peak)
    if pool[2] is None:
        v = _read(pool[1], start, is_seen, TILING.value_size).to(q.dtype)
        total = product(weights, v, total * shrink[:, None], TILING)
    else:
        total = int8.add_values(total, shrink, (weights * value_scales[None, :]).to(q[0].dtype), pool[1], start, TILING)
    return total, new_peak, mass * shrink + tl.sum(weights, 1)


@triton.jit
def _read(pointer: tl.tensor, start: tl.tensor, is_seen: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    slots, features = tl.arange(0, is_seen.shape[0])[:, None], tl.arange(0, padded(SIZE))[None, :]
    return tl.load(pointer + start * SIZE + (slots * SIZE + features), is_seen[:, None] & (features < SIZE), 0.0)
