"""The back end made of PyTorch operations: for the CPU, and for devices that Triton does not serve.

A plan becomes a sequence of steps, each a batch of equal tiles that fits in the processor's cache. A step goes through
PyTorch's fused kernel where that can serve it, and through matrix products where it cannot.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from foveate.kernels.cpu import fused, products, schedule
from foveate.kernels.cpu.steps import Budget, Call, Step
from foveate.kernels.scoring import Scoring
from foveate.kernels.tensors import empty_like, wide
from foveate.planning import Plan

NEEDS_TRANSPOSED = False


def forward(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scoring: Scoring) -> tuple[Tensor, Tensor]:
    can_fuse, sinks, dtype = fused.serves(q, v, scoring), scoring.sink_logits, wide(q.dtype)
    if can_fuse and sinks is None and schedule.is_small(plan):
        whole = schedule.whole(plan, dtype)
        return fused.attend(*whole.cleaned(q, k, v), whole.mask, whole.empty, scoring.scale)

    lse = q.new_full((*q.shape[:3], 1), -torch.inf, dtype=dtype)
    if sinks is not None:
        lse[:] = sinks[:, None, None]
    merges = sinks is not None or any(strip.merges for strip in schedule.strips(plan))
    out = _zeros_like(q, v.shape[3], dtype if merges else q.dtype)
    for step in _steps(plan, k, fused.budget(backward=False) if can_fuse else products.budget()):
        rows, columns = step.rows, step.columns
        inputs = rows.read(q), columns.read(k), columns.read(v)
        if can_fuse:
            part, part_lse = fused.attend(*inputs, step.mask, step.empty, scoring.scale)
        else:
            part, part_lse = products.attend(*inputs, step, scoring)
        part_lse = part_lse.unsqueeze(-1)
        if step.merges or sinks is not None:
            total = torch.logaddexp(rows.read(lse), part_lse)
            rows.blend(out, part, (part_lse - total.clamp(min=torch.finfo(dtype).min)).exp_())
            rows.write(lse, total)
        else:
            rows.write(out, part)
            rows.write(lse, part_lse)
    return out.to(q.dtype), lse.squeeze(-1)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    plan: Plan,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    # A row with no key has only hidden scores, whose weights are zero under any finite lse.
    lse, dtype = lse.nan_to_num(nan=torch.nan, neginf=0.0).unsqueeze(-1), lse.dtype
    can_fuse = fused.serves(q, v, scoring) and d_lse is None
    if can_fuse and scoring.sink_logits is None and schedule.is_small(plan):
        whole = schedule.whole(plan, dtype)
        return *fused.gradients(*whole.cleaned(q, k, v), out, lse, d_out, whole.mask, scoring.scale), None

    delta = torch.empty_like(lse)
    for part, left, right in zip(*(x.split(1024, 2) for x in (delta, out, d_out))):
        part.copy_((left.to(dtype) * right).sum(-1, keepdim=True))
    if d_lse is not None:
        delta -= d_lse.unsqueeze(-1)

    # The fused kernel multiplies half precision as it is. In float32, plain products are faster.
    can_fuse = can_fuse and q.dtype != dtype
    totals = [_zeros_like(x, x.shape[3], dtype) for x in (q, k, v)]
    for step in _steps(plan, k, fused.budget(backward=True) if can_fuse else products.budget()):
        rows, columns = step.rows, step.columns
        inputs, upstream = (rows.read(q), columns.read(k), columns.read(v)), (rows.read(lse), rows.read(d_out))
        if can_fuse:
            parts = fused.gradients(*inputs, rows.read(out), *upstream, step.mask, scoring.scale)
        else:
            parts = products.gradients(*inputs, rows.read(delta), *upstream, step, scoring)
        for tiles, total, part in zip((rows, columns, columns), totals, parts):
            tiles.add(total, part)
    d_q, d_k, d_v = (total.to(q.dtype) for total in totals)
    return d_q, d_k, d_v, delta.squeeze(-1)


def computed_pairs(plan: Plan, head_size: int, dtype: torch.dtype, device: torch.device) -> int:
    batch, heads, q_len, kv_len = plan.shape
    if schedule.is_small(plan):
        return batch * heads * q_len * kv_len
    return sum(strip.pairs(batch, heads) for strip in schedule.strips(plan))


def _steps(plan: Plan, k: Tensor, budget: Budget) -> Iterator[Step]:
    call = Call(plan.shape.batch, plan.shape.heads, k.shape[1], wide(k.dtype), k.device, budget)
    for strip in schedule.strips(plan):
        yield from strip.steps(call)


def _zeros_like(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return empty_like(x, size, dtype).zero_()
