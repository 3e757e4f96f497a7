"""The back end for NVIDIA GPUs: one launch of a Triton kernel for each pass of a plan, and no wait for the device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.calibration import give_up
from foveate.kernels.scoring import Scoring
from foveate.kernels.tensors import empty_like
from foveate.kernels.triton import kernels
from foveate.kernels.triton.bias_gradient import Gradient, add_gradient
from foveate.kernels.triton.biases import Bias, bias_of, transposed
from foveate.kernels.triton.kernels import Statistics
from foveate.kernels.triton.launcher import launch
from foveate.kernels.triton.merging import merged
from foveate.kernels.triton.scores import score_of
from foveate.kernels.triton.settings import setting_name, tiling_for
from foveate.kernels.triton.vectors import vectors_of
from foveate.kernels.triton.walk import Grid, route_of
from foveate.planning import TILE, ListedPass, Pass, Plan, RangePass

NEEDS_TRANSPOSED = True
FEWEST_PROGRAMS = 2 * 132  # that fill an H100. A forward pass with far fewer tiles splits their keys.
SHORTEST_SPLIT = 2048  # keys, to pay for the launch that merges


def forward(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scoring: Scoring) -> tuple[Tensor, Tensor]:
    (batch, heads, q_len, kv_len), size, dtype = plan.shape, v.shape[3], _carried(q.dtype, plan)
    splits = max(1, min(FEWEST_PROGRAMS // (batch * heads * -(-q_len // TILE)), kv_len // SHORTEST_SPLIT))
    lse = q.new_empty(splits * batch, heads, q_len, dtype=torch.float32)
    out = q.new_empty(*lse.shape, size, dtype=dtype) if splits > 1 else empty_like(q, size, dtype)
    options = Statistics(lse), score_of(scoring)
    _run(kernels.forward, plan.passes, (q, k, v, out), bias_of(scoring.bias), *options, splits=splits)
    return merged(q, out, lse, None) if splits > 1 else (out.to(q.dtype), lse)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    d_bias: Tensor | None,
    plan: Plan,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    d_q, d_k, d_v = (empty_like(x, x.shape[3], _carried(q.dtype, plan)) for x in (q, k, v))
    shifts = lse.new_empty(*lse.shape, 2)
    statistics = Statistics(lse.contiguous(), None if d_lse is None else d_lse.contiguous(), shifts)
    score, bias = score_of(scoring), bias_of(scoring.bias)

    def to_queries(gradient: Gradient) -> None:
        _run(kernels.query_gradient, plan.passes, (q, k, v, out, d_out, d_q), bias, gradient, statistics, score)

    if d_bias is None:
        to_queries(Gradient())
    else:
        add_gradient(d_bias, plan.shape, to_queries)
    statistics = Statistics(None, shifts=shifts)
    _run(kernels.key_value_gradient, plan.transposed, (q, k, v, d_out, d_k, d_v), transposed(bias), statistics, score)
    return d_q.to(q.dtype), d_k.to(q.dtype), d_v.to(q.dtype), shifts[..., 1]


def computed_pairs(q: Tensor, v: Tensor, plan: Plan, scoring: Scoring) -> int:
    batch, heads, q_len, _ = plan.shape
    total, has_bias = 0, scoring.bias is not None
    for one in plan.passes:
        height, width = tiling_for("forward", one, q.shape[3], v.shape[3], 1, has_bias, q.dtype, q.device)[:2]
        if isinstance(one, ListedPass):
            columns = (one.spans[..., 2] - one.spans[..., 0]) * TILE
            columns = columns.repeat_interleave(TILE // height, 2)[..., : -(-q_len // height)]
        else:
            start, stop = pad(one.bounds, (0, -q_len % height)).unflatten(3, (-1, height)).unbind(2)
            hull = stop.where(start < stop, 0).amax(3) - start.where(start < stop, 2**30).amin(3)
            columns = -(-hull.clamp(min=0) // width) * width
            columns = columns.sum(1, keepdim=True) if isinstance(one, RangePass) else columns
        total += height * int(columns.expand(batch, heads, -1).sum())
    return total


def _carried(dtype: torch.dtype, plan: Plan) -> torch.dtype:
    """The dtype in which passes hand on a result.

    Two passes round it once more than one does, which is less than the weights are rounded and spares a float32 copy
    of every result. With more passes the error would grow.
    """
    return dtype if len(plan.passes) <= 2 else torch.float32


def _run(
    kernel: Any, passes: list[Pass], tensors: tuple[Tensor, ...], bias: Bias, *options: tuple[Any, ...], splits: int = 1
) -> None:
    q, _, v = tensors[:3]
    (batch, heads, rows, size), (_, kv_heads, columns, value_size) = q.shape, v.shape
    group, has_bias, device = heads // kv_heads, bias.head_stride is not None, q.device
    if kernel is kernels.key_value_gradient:
        heads, rows, columns = kv_heads, columns, rows
    shared = *map(vectors_of, tensors), bias, *options
    for number, one in enumerate(passes):
        arguments = *shared, Grid(batch, heads, rows, columns, number), route_of(one)
        while True:
            tiling = tiling_for(kernel.__name__, one, size, value_size, group, has_bias, q.dtype, device)
            try:
                launch(kernel, batch * heads * -(-rows // tiling.height), arguments, tiling, device, splits)
                break
            except Exception as error:
                # A kernel that does not compile or fit has written nothing.
                is_short, largest = not isinstance(one, RangePass), max(size, value_size)
                name = setting_name(kernel.__name__, is_short, largest, has_bias, q.dtype, tiling.tf32)
                if not give_up(device, name, error):
                    raise
