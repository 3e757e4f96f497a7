"""The one definition of a score, of its gradient and of dropout, which all three kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import scoring
from foveate.kernels.triton.biases import Bias, Lookup, biased

LOG2_E = tl.constexpr(scoring.LOG2_E)


class Score(NamedTuple):
    """`Scoring` as a kernel's argument. An option that is None compiles to nothing.

    A score in base 2 is `unit` times a logit. The unit is positive, so a kernel takes the maximum of the logits as they
    are, and one fused instruction scales and shifts each.
    """

    scale: float
    unit: float
    cap_scale: float | None  # a logit is `q·k`, or `tanh(cap_scale * q·k)`,
    plain_scale: float | None  # times this,
    bias_scale: float | None  # plus the bias times this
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
    scale, softcap, bias = options.scale, options.softcap, options.bias
    unit, cap_scale = (scale, None) if softcap is None else (softcap, scale / softcap)
    unit, plain_scale = unit * scoring.LOG2_E, None
    # The unit must be positive in float32, and a bias divided by it must be finite. A tensor may be a mask of huge
    # numbers, which cancel against their peak only if they are not scaled after it is taken.
    if unit < (1e-30 if bias is None else 1e-10) or (bias is not None and bias.keys is None):
        unit, plain_scale = 1.0, unit
    bias_scale = None if bias is None else scoring.LOG2_E / unit
    dropout = options.seed, options.dropout_threshold, options.dropout_gain
    return Score(scale, unit, cap_scale, plain_scale, bias_scale, options.sink_logits, *dropout)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32" if TILING.tf32 else "ieee")


@triton.jit
def logits_of(products: tl.tensor, score: Score, bias: Bias, lookup: Lookup) -> Any:
    """The logits for products `q·k`, a level in base 2 that is added to all their scores, and the cap's slope."""
    logits, slope = products, 1.0
    if score.cap_scale is not None:
        logits = tanh(products * score.cap_scale)
        slope = 1.0 - logits * logits
    if score.plain_scale is not None:
        logits *= score.plain_scale
    logits, level = biased(logits, score.bias_scale, bias, lookup)
    return logits, level * LOG2_E, slope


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
    products: tl.tensor, d_weights: tl.tensor, lse: tl.tensor, delta: tl.tensor, score: Score, pairs: Pairs,
    bias: Bias, lookup: Lookup,
) -> Any:  # fmt: skip
    """The weights that the forward pass gave the values, and the gradients of the scores and of `scale * q·k`.

    `lse` is in base 2.
    """
    logits, level, slope = logits_of(products, score, bias, lookup)
    exponents = logits * score.unit - (lse - level)
    if bias.tensor is not None:
        # Where a row's entries are all huge, the rounding of its lse alone could overflow a weight.
        exponents = tl.where(exponents > 0, 0.0, exponents)
    weights = tl.exp2(exponents)
    kept = dropped(weights, score, pairs)
    d_scores = weights * (dropped(d_weights, score, pairs) - delta)
    return kept, d_scores, d_scores * slope


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x *= 0x2C1B3C6D
    return (x ^ ((x >> 15) & 0x1FFFF)) * 0x297A2D39


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the quotient cancels, and a large cap would magnify that. The series is exact to float32 there.
    square = x * x
    series = x * (1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))
