"""The one definition of a score, of its gradient and of dropout, which all three kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import scoring

LOG2_E = tl.constexpr(scoring.LOG2_E)


class Score(NamedTuple):
    """`Scoring` as a kernel's argument. An option that is None compiles to nothing.

    A score in base 2 is `unit` times a logit. The unit is positive, so a kernel takes the maximum of the logits as they
    are, and one fused instruction scales and shifts each.
    """

    scale: float
    unit: float
    cap_scale: float | None  # a logit is `tanh(cap_scale * q·k)`,
    plain_scale: float | None  # or `plain_scale * q·k`, or else `q·k`
    sink_logits: Tensor | None
    seed: Tensor | None
    dropout_threshold: tl.int32
    dropout_gain: float


class Pairs(NamedTuple):
    """Where a tile of scores lies. One of `queries` and `keys` is a column, and the other a row."""

    sequence: tl.tensor
    head: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


def score_of(options: scoring.Scoring) -> Score:
    scale, softcap = options.scale, options.softcap
    unit, cap_scale, plain_scale = scale, None, None
    if softcap is not None:
        unit, cap_scale = softcap, scale / softcap
    elif scale < 1e-30:  # not positive in float32
        unit, plain_scale = 1.0, scale
    dropout = options.seed, options.dropout_threshold, options.dropout_gain
    return Score(scale, unit * scoring.LOG2_E, cap_scale, plain_scale, options.sink_logits, *dropout)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32" if TILING.tf32 else "ieee")


@triton.jit
def logits_of(products: tl.tensor, score: Score) -> Any:
    """The logits for products `q·k`, and the slope of the soft cap at each."""
    logits, slope = products, 1.0
    if score.cap_scale is not None:
        logits = _tanh(products * score.cap_scale)
        slope = 1.0 - logits * logits
    elif score.plain_scale is not None:
        logits = products * score.plain_scale
    return logits, slope


@triton.jit
def dropped(weights: tl.tensor, score: Score, pairs: Pairs) -> tl.tensor:
    """Dropout by a hash of the seed and each pair's indices, on which every pass, order and back end agrees."""
    if score.seed is not None:
        plane = _mix(_mix(tl.load(score.seed) + pairs.sequence.to(tl.int32)) + pairs.head.to(tl.int32))
        hashes = _mix(_mix(plane + _mix(pairs.queries)) ^ _mix(~pairs.keys))
        weights *= tl.where(hashes >= score.dropout_threshold, score.dropout_gain, 0.0)
    return weights


@triton.jit
def differentiate(
    products: tl.tensor, d_weights: tl.tensor, lse: tl.tensor, delta: tl.tensor, score: Score, pairs: Pairs
) -> Any:
    """The weights that the forward pass gave the values, and the gradient of `scale * q·k`. `lse` is in base 2."""
    logits, slope = logits_of(products, score)
    weights = tl.exp2(logits * score.unit - lse)
    return dropped(weights, score, pairs), weights * (dropped(d_weights, score, pairs) - delta) * slope


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x *= 0x2C1B3C6D
    return (x ^ ((x >> 15) & 0x1FFFF)) * 0x297A2D39


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the quotient cancels, and a large cap would magnify that. The series is exact to float32 there.
    square = x * x
    series = x * (1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))
