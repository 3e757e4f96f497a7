"""A step through batched matrix products, for every option and device."""

import torch
from torch import Tensor

from foveate.kernels.cpu.steps import Budget, Step
from foveate.kernels.scoring import LOG2_E, Scoring
from foveate.kernels.tensors import wide


def budget() -> Budget:
    return Budget(pairs=torch.get_num_threads() * 2**18, rows=256, columns=1024)


def attend(q: Tensor, k: Tensor, v: Tensor, step: Step, scoring: Scoring) -> tuple[Tensor, Tensor]:
    shape, dtype = q.shape[:3], wide(q.dtype)
    q, k, v = (_matrices(x, k, dtype) for x in (q, k, v))
    scores, _ = _scores(q, k, shape, step, scoring)
    peak = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(dtype).min)
    weights = scores.sub_(peak).exp2_()
    mass = weights.sum(-1, keepdim=True)
    if scoring.seed is not None:
        weights *= _dropout(shape, step, scoring, dtype).view_as(weights)
    # The largest weight is 1, so only a row with no key has less mass.
    out = torch.bmm(weights, v).div_(mass.clamp(min=1))
    return out.view(*shape, -1), mass.log2_().add_(peak).div_(LOG2_E).view(shape)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, delta: Tensor, lse: Tensor, d_out: Tensor, step: Step, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    shapes, dtype = (q.shape, k.shape, v.shape), lse.dtype
    q, k, v, delta, lse, d_out = (_matrices(x, k, dtype) for x in (q, k, v, delta, lse, d_out))
    scores, slope = _scores(q, k, shapes[0][:3], step, scoring, with_slope=True)
    weights = kept = scores.sub_(lse, alpha=LOG2_E).exp2_()
    d_weights = torch.bmm(d_out, v.mT)
    if scoring.seed is not None:
        gain = _dropout(shapes[0][:3], step, scoring, dtype).view_as(weights)
        d_weights *= gain
        kept = gain.mul_(weights)
    d_v = torch.bmm(kept.mT, d_out)
    d_scores = d_weights.sub_(delta).mul_(weights)
    if slope is not None:
        d_scores *= slope
    d_q, d_k = _product(d_scores, k, scoring.scale), _product(d_scores.mT, q, scoring.scale)
    return d_q.view(shapes[0]), d_k.view(shapes[1]), d_v.view(shapes[2])


def _scores(
    q: Tensor, k: Tensor, shape: torch.Size, step: Step, scoring: Scoring, with_slope: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The one definition of a score on this back end, and the slope of the soft cap there."""
    slope = None
    if scoring.softcap is None:
        scores = _product(q, k.mT, scoring.scale * LOG2_E)
    else:
        scores = _product(q, k.mT, scoring.scale / scoring.softcap).tanh_()
        slope = scores.square().neg_().add_(1) if with_slope else None
        scores *= scoring.softcap * LOG2_E
    if step.mask is not None:
        scores.view(*shape, -1).add_(step.mask)
    return scores, slope


def _dropout(shape: torch.Size, step: Step, scoring: Scoring, dtype: torch.dtype) -> Tensor:
    """The gain of each pair, from a hash of the seed and the pair's indices, as in the Triton kernels."""
    assert scoring.seed is not None
    rows, device = step.rows, scoring.seed.device
    sequence, head = (
        torch.arange(x.start, x.stop, dtype=torch.int32, device=device) for x in (rows.sequences, rows.heads)
    )
    plane = _mix(_mix(scoring.seed + sequence)[:, None] + head)[..., None, None]
    pairs = _mix(plane + _mix(rows.tokens(device))) ^ _mix(~step.columns.tokens(device)).mT
    return (_mix(pairs) >= scoring.dropout_threshold).to(dtype).mul_(scoring.dropout_gain)


def _mix(x: Tensor) -> Tensor:
    x = x * 0x2C1B3C6D
    return x.bitwise_xor_((x >> 15).bitwise_and_(0x1FFFF)).mul_(0x297A2D39)


def _matrices(x: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
    """One matrix for each tile and key head, with the query heads of a group stacked."""
    return x.to(dtype).reshape(k.shape[0] * k.shape[1], -1, x.shape[3])


def _product(left: Tensor, right: Tensor, factor: float) -> Tensor:
    out = left.new_empty(*left.shape[:2], right.shape[2])
    return out.baddbmm_(left, right, beta=0, alpha=factor) if factor else out.zero_()
