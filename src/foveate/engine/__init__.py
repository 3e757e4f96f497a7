"""The softmax engine: plan a call, run it on a back end, and give it gradients."""

from typing import Any

import torch
from torch import Tensor

from foveate.engine import passes, vendor
from foveate.kernels import Scoring
from foveate.patterns import Pattern
from foveate.planning import Packing, Plan

__all__ = ["attend", "attend_planned", "needs_gradients"]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    packing: Packing,
    scoring: Scoring,
    *,
    needs_lse: bool,
    plans: dict[Any, Plan | None] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention on checked arguments. A caller whose `packing` cannot change may keep its `plans` between calls."""
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        q, k, v = map(passes.with_dense_features, (q, k, v))
    if not needs_lse and vendor.serves(q, k, v, pattern, packing, scoring):
        return vendor.attend(q, k, v, pattern, scoring), None
    if torch.compiler.is_compiling() or type(q) is not Tensor or q.is_meta:
        # Imported late, since it imports Dynamo.
        from foveate.engine import operators

        return operators.attend(q, k, v, pattern, packing, scoring)

    trains = needs_gradients(q, k, v, scoring)
    if plans is None:
        plan = passes.plan(q, k, pattern, packing, trains)
    else:
        key = pattern, q.shape, k.shape, q.device, trains
        plan = plans[key] = plans.get(key) or passes.plan(q, k, pattern, packing, trains)
    return _run(q, k, v, plan, scoring, trains)


def attend_planned(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The output and lse for a plan that the caller made, in eager mode.

    If the call `needs_gradients` and its back end `NEEDS_TRANSPOSED`, the plan must hold its transposed passes.
    """
    q, k, v = map(passes.with_dense_features, (q, k, v))
    return _run(q, k, v, plan, scoring, needs_gradients(q, k, v, scoring))


def needs_gradients(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> bool:
    inputs = q, k, v, *scoring.tensors()[:2]
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in inputs])  # noqa: C419


def _run(q: Tensor, k: Tensor, v: Tensor, plan: Plan | None, scoring: Scoring, trains: bool) -> tuple[Tensor, Tensor]:
    if trains:
        return _Attend.apply(q, k, v, *scoring.tensors()[:2], plan, scoring)
    return passes.forward(q, k, v, plan, scoring)


class _Attend(torch.autograd.Function):
    """In eager mode the plan itself goes to the backward pass, which an operator's arguments would not allow."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        bias: Tensor | None,
        plan: Plan | None,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor]:
        out, lse = passes.forward(q, k, v, plan, scoring)
        ctx.save_for_backward(q, k, v, out, lse, *scoring.tensors())
        ctx.plan, ctx.scoring = plan, scoring.numbers()
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *tensors = ctx.saved_tensors
        scoring = Scoring.of(ctx.scoring, tensors)
        return *passes.backward(q, k, v, out, lse, d_out, d_lse, ctx.plan, scoring, ctx.needs_input_grad[4]), None, None
