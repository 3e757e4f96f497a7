"""Attention to each row's chosen blocks, joined to that of its own block by their lse, and the gates' gradients."""

from typing import Any

import torch
from torch import Tensor

from foveate import kernels
from foveate.engine import passes
from foveate.kernels import Scoring
from foveate.kernels.scoring import share_of
from foveate.kernels.tensors import wide
from foveate.methods.base import Call
from foveate.methods.learned import tiling
from foveate.methods.learned.division import Division
from foveate.methods.learned.seating import Choice, Seating, seatings
from foveate.patterns import Full
from foveate.planning import TILE, Plan

ROWS_AT_ONCE = 2048


def attend_to_choice(call: Call, division: Division, choice: Choice, gates: Tensor | None) -> tuple[Tensor, Tensor]:
    """`gates` have the shape of the choice's numbers. Each counts as 1, whatever it holds."""
    near = call._replace(packing=division.own_blocks(call.packing.key_mask), needs_lse=True).softmax(Full())
    inputs = map(passes.with_dense_features, (call.q, call.k, call.v))
    return _Join.apply(*near, gates, *inputs, division, choice, call.scoring, call.work, False)


def with_gates(
    result: tuple[Tensor, Tensor], call: Call, division: Division, choice: Choice, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """Give `gates` their gradients from a `result` that already covers the choice."""
    inputs = (passes.with_dense_features(x.detach()) for x in (call.q, call.k, call.v))
    return _Join.apply(*result, gates, *inputs, division, choice, call.scoring, None, True)


class _Join(torch.autograd.Function):
    """No block's own result is kept. The backward pass computes each again, since its gate's gradient needs it."""

    @staticmethod
    def forward(
        ctx: Any, near: Tensor, near_lse: Tensor, gates: Tensor | None, q: Tensor, k: Tensor, v: Tensor,
        division: Division, choice: Choice, scoring: Scoring, work: list[Tensor] | None, is_complete: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        out, lse = (x.detach() if is_complete else torch.empty_like(x) for x in (near, near_lse))
        for number, seating in enumerate(() if is_complete else seatings(choice, division, k.shape[1])):
            at, arguments = seating.at, _arguments(seating, q, k, v, scoring, number)
            parts, part_lses = passes.forward(*arguments)
            lses = torch.cat([near_lse[at][..., None], part_lses.take(seating.seats)], 3)
            lse[at] = lses.logsumexp(3)
            shares = share_of(lses, lse[at][..., None])
            out[at] = torch.addcmul(seating.summed(parts, shares[..., 1:]), near[at], shares[..., :1])
            if work is not None:
                work.append(seating.visits.sum() * TILE**2)
        # Saved like the rest, so that checkpointing frees the choice too.
        ctx.save_for_backward(near, near_lse, q, k, v, out, lse, *choice)
        ctx.division, ctx.scoring, ctx.is_complete = division, scoring, is_complete
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        near, near_lse, q, k, v, out, lse, *saved = ctx.saved_tensors
        choice, needs_inputs = Choice(*saved), any(ctx.needs_input_grad[3:6])
        delta = _dots(out, d_out) - d_lse
        if ctx.is_complete and tiling.has_plain_blocks(q, ctx.division):
            found = tiling.gate_gradients(q, k, v, lse, d_out, delta, choice.numbers[0], ctx.scoring)
            return d_out, d_lse, found, *[None] * 8
        d_gates = lse.new_zeros(choice.numbers.shape) if ctx.needs_input_grad[2] else None
        d_inputs = [torch.zeros_like(x, dtype=lse.dtype) for x in (q, k, v) if needs_inputs]
        transposed = needs_inputs and kernels.backend_for(q.device).NEEDS_TRANSPOSED
        for number, seating in enumerate(seatings(choice, ctx.division, k.shape[1], transposed)):
            arguments, d_parts = _arguments(seating, q, k, v, ctx.scoring, number), seating.seated(d_out)
            parts, part_lses = passes.forward(*arguments)
            shares = share_of(part_lses, seating.seated(lse)).where(seating.taken, 0)
            # A gate of 1 has the gradient of its block's lse.
            d_lses = (shares * (_dots(parts, d_parts) - seating.seated(delta))).where(seating.taken, 0)
            if d_gates is not None:
                d_gates[seating.at[:2]].scatter_add_(2, seating.lines, d_lses.take(seating.seats))
            if needs_inputs:
                upstream = parts, part_lses, d_parts.mul_(shares[..., None]), d_lses
                d_q, d_k, d_v, _, _ = passes.backward(*arguments[:3], *upstream, *arguments[3:], False)
                d_inputs[0][seating.at] = seating.summed(d_q)
                for total, part in zip(d_inputs[1:], (d_k, d_v)):
                    total[:, seating.kv_heads] += part[:, 0].unflatten(0, (len(q), -1))
        if not ctx.is_complete:
            share = share_of(near_lse, lse)
            d_out, d_lse = d_out * share[..., None], share * (_dots(near, d_out) - delta)
        return d_out, d_lse, d_gates, *d_inputs, *[None] * (8 - len(d_inputs))


def _arguments(
    seating: Seating, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, number: int
) -> tuple[Tensor, Tensor, Tensor, Plan, Scoring]:
    # The sinks are in the own block's lse. With one seed, every span would drop the same pairs.
    seed = None if scoring.seed is None else scoring.seed ^ (number + 1) * 0x2C1B3C6D % 2**31
    scoring = scoring._replace(sink_logits=None, seed=seed)
    return seating.seated(q), seating.planes(k), seating.planes(v), seating.plan, scoring


def _dots(x: Tensor, y: Tensor) -> Tensor:
    """The CPU takes them in pieces, since fresh memory for all products would cost more than they do."""
    pieces = zip(*(z.split(ROWS_AT_ONCE if x.is_cpu else x.shape[2], 2) for z in (x, y)))
    return torch.cat([(left.to(wide(x.dtype)) * right).sum(3) for left, right in pieces], 2)
