"""Turn a tile's gates into weights. Each is 2 to the sum of a run of gates, so none exceeds 1."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.tensors import broadcast_strides
from foveate.kernels.triton.scan.places import Grid, Place

CLOSED = tl.constexpr(-256.0)  # 2 to this is zero in float32, as it is for any lower gate
STEPS = tl.constexpr(256.0)  # in a unit of a gate's coarse part: a tile's sum of them fits float32's 24 bits


class Gates(NamedTuple):
    """A `(batch, kv_heads, length)` float32 tensor, dense along the length."""

    pointer: Tensor | None
    batch_stride: tl.int64
    head_stride: tl.int64


class Decay(NamedTuple):
    """A tile's weights, in the direction of the scan."""

    reads: tl.tensor  # (height,) of the incoming state, for each token
    writes: tl.tensor  # (height,) of each token, in the outgoing state
    carries: tl.tensor  # of the incoming state, in the outgoing one
    pairs: tl.tensor  # (height, height) of a writer, for a reader that sees it


def gates_of(x: Tensor | None) -> Gates:
    if x is None:
        return Gates(None, 0, 0)
    x = x.contiguous()
    return Gates(x, *broadcast_strides(x)[:2])


@triton.jit
def decay_of(gates: Gates, grid: Grid, place: Place, tokens: tl.tensor, TILING: tl.constexpr) -> Decay:
    """Without gates every weight is the constant 1, and the compiler drops its products."""
    ones = tl.full([TILING.height], 1.0, tl.float32)
    reads, writes, carries, pairs = ones, ones, 1.0, 1.0
    if gates.pointer is not None:
        row = gates.pointer + place.sequence * gates.batch_stride + place.kv_head * gates.head_stride
        gate = tl.maximum(tl.load(row + tokens, tokens < grid.length, 0.0), CLOSED)
        # A run's sum is a difference of running sums, in which a low gate before the run would swamp the small ones
        # inside it. So each gate is split into a coarse part, whose sums are exact, and a tiny rest.
        coarse = tl.ceil(gate * STEPS) * (1 / STEPS)
        fine = gate - coarse
        coarse_total, fine_total = tl.sum(coarse), tl.sum(fine)
        coarse, fine = tl.cumsum(coarse), tl.cumsum(fine)
        reads, writes = tl.exp2(coarse + fine), tl.exp2((coarse_total - coarse) + (fine_total - fine))
        carries = tl.exp2(coarse_total + fine_total)
        pairs = tl.exp2(-tl.abs((coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])))
        if TILING.reverse:
            reads, writes = writes, reads
    return Decay(reads, writes, carries, pairs)
