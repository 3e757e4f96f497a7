"""Join the splits of long rows by their log-sum-exp, in a fixed order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.tensors import empty_like
from foveate.kernels.triton.kernels import NO_PEAK
from foveate.kernels.triton.launcher import launch
from foveate.kernels.triton.scores import LOG2_E
from foveate.kernels.triton.vectors import Vectors, load, padded, store, vectors_of


class Tiling(NamedTuple):
    size: int
    height: int = 32  # splits at a time
    warps: int = 4
    stages: int = 1


class Sums(NamedTuple):
    of_splits: Tensor
    lse: Tensor
    sink_logits: Tensor | None
    heads: tl.int32
    q_len: tl.int32
    splits: tl.int32


def merged(q: Tensor, outputs: Tensor, lses: Tensor, sink_logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """From contiguous `(splits * batch, heads, q_len, ...)` results."""
    (batch, heads, q_len, _), size = q.shape, outputs.shape[3]
    out, lse = empty_like(q, size, q.dtype), q.new_empty(batch, heads, q_len, dtype=torch.float32)
    sums = Sums(lses, lse, sink_logits, heads, q_len, outputs.shape[0] // max(batch, 1))
    launch(merge, batch * heads * q_len, (vectors_of(outputs), vectors_of(out), sums), Tiling(size), q.device)
    return out, lse


@triton.jit
def merge(Outputs: Vectors, Out: Vectors, sums: Sums, TILING: tl.constexpr) -> None:
    """One query. A sink logit is the lse of a split whose output is zero."""
    query = tl.program_id(0).to(tl.int64)
    plane, token = query // sums.q_len, query % sums.q_len + tl.arange(0, 1)
    sequence, head = plane // sums.heads, plane % sums.heads
    peak, mass = tl.full([], NO_PEAK, tl.float32), tl.full([], 0.0, tl.float32)
    if sums.sink_logits is not None:
        sink = tl.load(sums.sink_logits + head) * LOG2_E
        peak = tl.maximum(peak, sink)
        mass = tl.exp2(sink - peak)
    total = tl.full([padded(TILING.size)], 0.0, tl.float32)
    for first in range(0, sums.splits, TILING.height):
        splits = first + tl.arange(0, TILING.height)
        rows = tl.minimum(splits, sums.splits - 1) * tl.num_programs(0) + query
        lse = tl.load(sums.of_splits + rows, splits < sums.splits, float("-inf")) * LOG2_E
        new_peak = tl.maximum(peak, tl.max(lse, 0))
        weights, shrink = tl.exp2(lse - new_peak), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights[:, None] * load(Outputs, 0, 0, rows, TILING.size), 0)
        peak, mass = new_peak, mass * shrink + tl.sum(weights, 0)
    total *= tl.where(mass == 0, 0.0, 1.0 / mass)
    store(Out, sequence, head, token, total[None, :], token < sums.q_len, TILING.size)
    tl.store(sums.lse + query, (peak + tl.log2(mass)) * (1 / LOG2_E))
