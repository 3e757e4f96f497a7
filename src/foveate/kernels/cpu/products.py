"""A step through batched matrix products, for every option and device."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from foveate.kernels.cpu import additive, onednn
from foveate.kernels.cpu.batching import LANES, LOWEST
from foveate.kernels.cpu.biases import TileBias
from foveate.kernels.cpu.steps import Step
from foveate.kernels.scoring import LOG2_E, Scoring, without_subnormals
from foveate.kernels.tensors import wide

LOW_PEAK, HIGH_PEAK = -32, 64  # in base 2: a row whose largest score lies between them needs no shift


class Attender:
    """The steps of one call. Most models' scores need no shift, and finding each row's peak takes two passes.

    So steps skip those until a row's mass shows that they may not. A row gets the same bits either way.
    """

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, bias: TileBias | None) -> None:
        self.q, self.k, self.v, self.scoring, self.bias = q, k, v, scoring, bias
        self.skips_peaks = not torch._C._is_tracing()  # a trace would keep one branch

    def attend(self, step: Step, out: Tensor | None) -> tuple[Tensor, Tensor]:
        q = step.queries(self.q)
        with _library(q, step):
            weights, mass, lse = self._weigh(q, step)
            if self.scoring.seed is not None:
                weights *= _dropout(step, self.scoring, weights.dtype).view_as(weights)
            # Read only now, the values take the keys' place in the cache.
            v = _matrices(step.columns.read(self.v, step.kv_heads), step)
            sums = torch.bmm(weights, v)
            if q.is_cpu and not abs(sums.sum().item()) < torch.inf:
                # Weights above 1 can make huge values overflow.
                is_finite = sums.isfinite()
                sums, mass = sums.where(is_finite, torch.bmm(weights.div_(mass), v)), mass.where(is_finite, 1)
        shape = q.shape[:3]
        return torch.div(sums.view(*shape, -1), mass.view(*shape, -1), out=out), lse.view(shape)

    def _weigh(self, q: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, a positive divisor for each row, and its lse."""
        k = _matrices(step.columns.read(self.k, step.kv_heads), step)
        score = partial(_scores, _matrices(q, step), k, q.shape[:3], step, self.scoring, self.bias)
        # A device would make the host wait. Narrow tiles gain nothing, and a shift keeps a lone key's value exact.
        may_stay = q.is_cpu and k.shape[1] > 2 * LANES
        if may_stay and self.skips_peaks and step.masks.empty is None:
            weights = _weights(score()[0], self.bias)
            mass = weights.sum(-1, keepdim=True)
            least, most = map(float, mass.aminmax())
            if least > 2 * k.shape[1] * 2.0**LOW_PEAK and most < 2.0**HIGH_PEAK / 2:
                return weights, mass, mass.log()
            self.skips_peaks = False
        scores, limits = score()[0], torch.finfo(k.dtype)
        shift = scores.amax(-1, keepdim=True).clamp_(min=limits.min)
        if may_stay:
            shift.masked_fill_(shift == shift.clamp(LOW_PEAK, HIGH_PEAK), 0)
        weights = _weights(scores.sub_(shift), self.bias)
        mass = weights.sum(-1, keepdim=True)
        return weights, mass.clamp(min=limits.tiny), mass.log_().add_(shift, alpha=1 / LOG2_E)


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
    with _library(q, step):
        q, k, v, delta, lse, d_out = (_matrices(x, step) for x in (q, k, v, delta, lse, d_out))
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


def _library(q: Tensor, step: Step) -> AbstractContextManager[None]:
    # Steps of generation and the ends of sequences have new shapes each time, and oneDNN would generate code for each.
    recurs = q.shape[2] >= (LANES if q.shape[0] > 1 else LOWEST) and step.columns.size % LANES == 0
    return onednn.products() if q.is_cpu and recurs and onednn.is_faster() else nullcontext()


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


def _matrices(x: Tensor, step: Step) -> Tensor:
    """One matrix for each tile and key head, with the query heads of a group stacked."""
    # oneDNN would copy a view after it is transposed, which is much slower.
    x = x.to(wide(x.dtype), memory_format=torch.contiguous_format).contiguous()
    return x.view(x.shape[0] * (step.kv_heads.stop - step.kv_heads.start), -1, x.shape[3])


def _product(left: Tensor, right: Tensor, factor: float) -> Tensor:
    out = left.new_empty(*left.shape[:2], right.shape[2])
    return out.baddbmm_(left, right, beta=0, alpha=factor) if factor else out.zero_()
