"""The back end made of PyTorch operations: for the CPU, and for devices that Triton does not serve.

A plan becomes a sequence of steps, each a batch of equal tiles that fits in the processor's cache. A step goes through
batched matrix products or through PyTorch's fused kernel, whichever is faster for its shape and can serve it.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from foveate.kernels.calibration import setting
from foveate.kernels.cpu import fused, onednn, picked, products
from foveate.kernels.cpu.biases import TileBias, tile_bias
from foveate.kernels.cpu.cutting import READ_COST
from foveate.kernels.cpu.schedule import ONLY_SLIGHT, TALL, Schedule, Style
from foveate.kernels.cpu.steps import Step
from foveate.kernels.cpu.tiles import Lattice
from foveate.kernels.cpu.whole import Whole
from foveate.kernels.scoring import Scoring, hiding_level, share_of
from foveate.kernels.tensors import empty_like, wide
from foveate.planning import PickedPass, Plan

NEEDS_TRANSPOSED = False
PAIRS_PER_THREAD = 2**19  # in a step


def forward(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scoring: Scoring) -> tuple[Tensor, Tensor]:
    can_fuse, sinks, dtype = fused.serves(q, v, scoring), scoring.sink_logits, wide(q.dtype)
    bias = tile_bias(scoring.bias)
    if isinstance(one := plan.passes[0], PickedPass):
        out, lse = empty_like(q, v.shape[3], dtype), q.new_full(q.shape[:3], -torch.inf, dtype=dtype)
        if not one.widths.all():
            out.zero_()
        _attend(q, k, v, out, lse, picked.steps(one, q.shape[1] // k.shape[1], _pairs(q.device), dtype), scoring, bias)
    elif can_fuse and (whole := Whole.of(plan, dtype)):
        out, lse = (whole if bias is None else whole.biased(bias, plan.shape)).attend(q, k, v, scoring.scale)
    else:
        schedule = _schedule(plan, v, can_fuse and bias is None, backward=False)
        out = empty_like(q, v.shape[3], dtype if schedule.merges or sinks is not None else q.dtype)
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=dtype)
        if not schedule.writes_every_row:
            out.zero_()
        _attend(q, k, v, out, lse, schedule.steps(plan), scoring, bias)
    if scoring.bias is not None and scoring.bias.keys is None and not (q.is_cpu and lse.min() >= hiding_level(dtype)):
        hidden = lse < hiding_level(dtype)
        out, lse = out.masked_fill_(hidden.unsqueeze(-1), 0), lse.masked_fill_(hidden, -torch.inf)
    if sinks is not None:
        total = torch.logaddexp(lse, sinks[:, None])
        out, lse = out.mul_(share_of(lse, total).unsqueeze(-1)), total
    return out if out.dtype == q.dtype else out.to(q.dtype), lse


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
    # A row with no key has only hidden scores, whose weights are zero under any finite lse.
    lse, dtype = lse.nan_to_num(nan=torch.nan, neginf=0.0).unsqueeze(-1), lse.dtype
    bias = tile_bias(scoring.bias, d_bias)
    can_fuse = fused.serves(q, v, scoring) and d_lse is None and bias is None
    if can_fuse and scoring.sink_logits is None and (whole := Whole.of(plan, dtype)):
        return *fused.gradients(*whole.cleaned(q, k, v), out, lse, d_out, whole.mask, scoring.scale), None

    delta = torch.empty_like(lse)
    for part, left, right in zip(*(x.split(1024, 2) for x in (delta, out, d_out))):
        part.copy_((left.to(dtype) * right).sum(-1, keepdim=True))
    if d_lse is not None:
        delta -= d_lse.unsqueeze(-1)

    totals = [empty_like(x, x.shape[3], dtype).zero_() for x in (q, k, v)]
    for step in _schedule(plan, v, can_fuse, backward=True).steps(plan, backward=True):
        rows, heads = step.rows, step.heads
        inputs, upstream = step.inputs(q, k, v), (rows.read(lse, heads), rows.read(d_out, heads))
        if step.fused:
            parts = fused.gradients(*inputs, rows.read(out, heads), *upstream, step.whole_mask, scoring.scale)
        else:
            parts = products.gradients(*inputs, rows.read(delta, heads), *upstream, step, scoring, bias)
        rows.add(totals[0], heads, parts[0])
        for total, part in zip(totals[1:], parts[1:]):
            step.columns.add(total, step.kv_heads, part)
    d_q, d_k, d_v = (total.to(q.dtype) for total in totals)
    return d_q, d_k, d_v, delta.squeeze(-1)


def computed_pairs(q: Tensor, v: Tensor, plan: Plan, scoring: Scoring) -> int:
    can_fuse = fused.serves(q, v, scoring)
    if can_fuse and Whole.of(plan, wide(q.dtype)):
        return math.prod(plan.shape)
    return _schedule(plan, v, can_fuse and scoring.bias is None, backward=False).pairs()


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    steps: Iterable[Step],
    scoring: Scoring,
    bias: TileBias | None,
) -> None:
    attender, lse = products.Attender(q, k, v, scoring, bias), lse.unsqueeze(-1)
    for step in steps:
        rows, heads, view = step.rows, step.heads, None
        if step.fused:
            part, part_lse = fused.attend(*step.inputs(q, k, v), step.whole_mask, step.masks.empty, scoring.scale)
        else:
            view = rows.read(out, heads) if isinstance(rows, Lattice) and not step.merges else None
            part, part_lse = attender.attend(step, view)
        part_lse = part_lse.unsqueeze(-1)
        if step.merges:
            total = torch.logaddexp(rows.read(lse, heads), part_lse)
            part, part_lse = rows.read(out, heads).lerp(part.to(out.dtype), share_of(part_lse, total)), total
        if view is None:
            rows.write(out, heads, part)
        rows.write(lse, heads, part_lse)


def _pairs(device: torch.device) -> int:
    return min(torch.get_num_threads(), 32) * setting(device, "step-pairs", PAIRS_PER_THREAD)


def _schedule(plan: Plan, v: Tensor, can_fuse: bool, backward: bool) -> Schedule:
    if not can_fuse:
        fuse_from = math.inf
    elif fused.has_matrix_unit(v.dtype):
        fuse_from = 0
    elif backward or v.dtype.itemsize == 2 or (v.dtype == torch.float32 and onednn.is_faster()):
        fuse_from = ONLY_SLIGHT
    else:
        fuse_from = TALL
    device = v.device
    style = Style(v.shape[1], _pairs(device), fuse_from, wide(v.dtype), device, setting(device, "read-cost", READ_COST))
    if style not in plan.derived:
        plan.derived[style] = Schedule(plan, style)
    return plan.derived[style]
