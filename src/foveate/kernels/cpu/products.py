"""A step through batched matrix products, for every option and device."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from foveate.kernels.cpu import additive, onednn
from foveate.kernels.cpu.batching import LANES
from foveate.kernels.cpu.biases import TileBias
from foveate.kernels.cpu.steps import Step
from foveate.kernels.scoring import LOG2_E, Scoring, without_subnormals
from foveate.kernels.tensors import wide


def attend(
    q: Tensor, k: Tensor, v: Tensor, step: Step, scoring: Scoring, bias: TileBias | None
) -> tuple[Tensor, Tensor]:
    shape, dtype = q.shape[:3], wide(q.dtype)
    with _library(q):
        scores, _ = _scores(_matrices(q, k), _matrices(k, k), shape, step, scoring, bias)
        peak = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(dtype).min)
        weights = _weights(scores.sub_(peak), bias)
        mass = weights.sum(-1, keepdim=True)
        if scoring.seed is not None:
            weights *= _dropout(step, scoring, dtype).view_as(weights)
        # The largest weight is 1, so only a row with no key has less mass.
        out = torch.bmm(weights, _matrices(v, k)).div_(mass.clamp(min=1))
    return out.view(*shape, -1), mass.log2_().add_(peak).div_(LOG2_E).view(shape)


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    delta: Tensor,
    lse: Tensor,
    d_out: Tensor,
    step: Step,
    scoring: Scoring,
    bias: TileBias | None,
) -> tuple[Tensor, Tensor, Tensor]:
    shapes = q.shape, k.shape, v.shape
    with _library(q):
        q, k, v, delta, lse, d_out = (_matrices(x, k) for x in (q, k, v, delta, lse, d_out))
        scores, slope = _scores(q, k, shapes[0][:3], step, scoring, bias, with_slope=True)
        scores.sub_((lse * LOG2_E).clamp_(min=torch.finfo(lse.dtype).min))
        # A row with only huge negative biases has an lse too coarse to keep its weights below 1.
        weights = kept = _weights(scores if bias is None else scores.clamp_(max=1), bias)
        d_weights = torch.bmm(d_out, v.mT)
        if scoring.seed is not None:
            gain = _dropout(step, scoring, lse.dtype).view_as(weights)
            d_weights *= gain
            kept = gain.mul_(weights)
        d_v = torch.bmm(kept.mT, d_out)
        d_scores = d_weights.sub_(delta).mul_(weights)
        if bias is not None and bias.gradient is not None:
            bias.add_gradient(step, d_scores.view(*shapes[0][:3], -1))
        if slope is not None:
            d_scores *= slope
        if scoring.is_additive:
            d_q, d_k = additive.gradients(q, k, d_scores.mul_(scoring.scale))
        else:
            d_q, d_k = _product(d_scores, k, scoring.scale), _product(d_scores.mT, q, scoring.scale)
    return d_q.view(shapes[0]), d_k.view(shapes[1]), d_v.view(shapes[2])


def _library(q: Tensor) -> AbstractContextManager[None]:
    # The few rows of a step of generation meet a new width each time, and oneDNN would generate code for each.
    return onednn.products() if q.is_cpu and q.shape[2] >= LANES and onednn.is_faster() else nullcontext()


def _scores(
    q: Tensor,
    k: Tensor,
    shape: torch.Size,
    step: Step,
    scoring: Scoring,
    bias: TileBias | None,
    with_slope: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The one definition of a score on this back end, and the slope of the soft cap there."""
    slope, factor = None, scoring.scale * LOG2_E if scoring.softcap is None else scoring.scale / scoring.softcap
    scores = additive.products(q, k).mul_(factor) if scoring.is_additive else _product(q, k.mT, factor)
    if scoring.softcap is not None:
        scores.tanh_()
        slope = scores.square().neg_().add_(1) if with_slope else None
        scores *= scoring.softcap * LOG2_E
    if bias is not None:
        scores.view(*shape, -1).add_(bias.read(step), alpha=LOG2_E)
    for columns, mask in step.masks.spans:
        scores.view(*shape, -1)[..., columns].add_(mask)
    return scores, slope


def _weights(scores: Tensor, bias: TileBias | None) -> Tensor:
    # A bias that falls with distance makes whole bands of subnormal weights.
    return (scores if bias is None else without_subnormals(scores)).exp2_()


def _dropout(step: Step, scoring: Scoring, dtype: torch.dtype) -> Tensor:
    """The gain of each pair, from a hash of the seed and the pair's indices, as in the Triton kernels."""
    assert scoring.seed is not None
    device = scoring.seed.device
    sequences, rows, _, columns = (x.int() for tiles in (step.rows, step.columns) for x in tiles.indices(device))
    heads = torch.arange(step.heads.start, step.heads.stop, dtype=torch.int32, device=device)
    planes = _mix(_mix(scoring.seed + sequences)[:, None] + heads)[..., None]
    pairs = _mix(planes + _mix(rows)[:, None])[..., None] ^ _mix(~columns)[:, None, None]
    return (_mix(pairs) >= scoring.dropout_threshold).to(dtype).mul_(scoring.dropout_gain)


def _mix(x: Tensor) -> Tensor:
    x = x * 0x2C1B3C6D
    return x.bitwise_xor_((x >> 15).bitwise_and_(0x1FFFF)).mul_(0x297A2D39)


def _matrices(x: Tensor, k: Tensor) -> Tensor:
    """One matrix for each tile and key head, with the query heads of a group stacked."""
    x = x.to(wide(x.dtype)).reshape(k.shape[0] * k.shape[1], -1, x.shape[3])
    # oneDNN would copy a view after it is transposed, which is much slower.
    return x.contiguous()


def _product(left: Tensor, right: Tensor, factor: float) -> Tensor:
    out = left.new_empty(*left.shape[:2], right.shape[2])
    return out.baddbmm_(left, right, beta=0, alpha=factor) if factor else out.zero_()
