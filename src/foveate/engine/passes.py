"""The forward and backward pass, as far as they are the same on every back end."""

import torch
from torch import Tensor

from foveate import kernels
from foveate.kernels import Scoring, cpu
from foveate.kernels.tensors import empty_like, wide
from foveate.patterns import Pattern
from foveate.planning import Packing, Plan, Shape, plan_for, template_for


def plan(q: Tensor, k: Tensor, pattern: Pattern, packing: Packing, trains: bool) -> Plan | None:
    """None for a call with no pairs."""
    batch, heads, q_len, _ = q.shape
    shape, device = Shape(batch, heads, q_len, k.shape[2]), q.device
    if 0 in shape:
        return None
    backend = kernels.backend_for(device)
    call = pattern, packing, shape, device, trains and backend.NEEDS_TRANSPOSED
    if backend is not cpu and (template := template_for(*call)):
        from foveate.kernels.triton.packing import packed

        return packed(template, packing, shape, any(leaf.positional for leaf in pattern.leaves()))
    return plan_for(*call)


def forward(q: Tensor, k: Tensor, v: Tensor, plan: Plan | None, scoring: Scoring) -> tuple[Tensor, Tensor]:
    if plan is None:
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=wide(q.dtype))
        if scoring.sink_logits is not None:
            lse[:] = scoring.sink_logits[:, None]
        return empty_like(q, v.shape[3], q.dtype).zero_(), lse
    # Sums stay wide under autocast, and schedules on the host under a default device. The public guards are slower.
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        return _backend(q, scoring).forward(q, k, v, plan, scoring)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    plan: Plan | None,
    scoring: Scoring,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of `q`, `k`, `v`, the sink logits and, if it is asked for, the bias."""
    d_bias = lse.new_zeros(scoring.bias.values.shape) if needs_bias and scoring.bias else None
    d_out = torch.zeros_like(out) if d_out is None else with_dense_features(d_out)
    delta: Tensor | None
    if plan is None:
        d_q, d_k, d_v = map(torch.zeros_like, (q, k, v))
        delta = torch.zeros_like(lse) if d_lse is None else -d_lse
    else:
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            d_q, d_k, d_v, delta = _backend(q, scoring).backward(q, k, v, out, lse, d_out, d_lse, d_bias, plan, scoring)
    if d_bias is not None and scoring.bias:
        d_bias = d_bias.to(scoring.bias.values.dtype)
    if scoring.sink_logits is None or delta is None:
        return d_q, d_k, d_v, None, d_bias
    # A sink is a key whose value is zero.
    weights = (scoring.sink_logits[:, None] - lse.clamp(min=torch.finfo(lse.dtype).min)).exp_()
    return d_q, d_k, d_v, -(weights * delta).sum((0, 2)), d_bias


def _backend(q: Tensor, scoring: Scoring) -> kernels.Backend:
    """The additive score has no Triton kernel."""
    return cpu if scoring.is_additive else kernels.backend_for(q.device)


def with_dense_features(x: Tensor) -> Tensor:
    """Every kernel takes any strides but the last."""
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)
