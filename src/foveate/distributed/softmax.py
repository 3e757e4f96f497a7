"""Softmax attention over shards. Keys travel from their owner straight to those who need them, and gradients back."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.distributed.ring import Parcels, Ring, Transfer
from foveate.distributed.schedule import Block, Round, Schedule
from foveate.engine import passes
from foveate.kernels.scoring import Bias, Scoring, share_of
from foveate.kernels.tensors import wide


class Job(NamedTuple):
    ring: Ring
    schedule: Schedule
    scoring: Scoring  # a bias has the codes of one unpadded sequence
    bias_by_slot: bool

    def scoring_of(self, block: Block) -> Scoring:
        scoring, own = self.scoring, self.schedule.own
        if block is not own:
            scoring = scoring._replace(sink_logits=None)
        if scoring.seed is not None:
            # Dropout hashes indices within the block, and ranks may have drawn the same seed.
            salt = ((self.ring.rank * self.ring.size + block.source) * 2 + block.part) * 0x9E3779B1 % 2**31
            scoring = scoring._replace(seed=scoring.seed ^ salt)
        if scoring.bias is not None:
            values, query_codes, key_codes = scoring.bias
            assert query_codes is not None and key_codes is not None
            queries, keys = (x.slots if self.bias_by_slot else x.positions for x in (own, block))
            scoring = scoring._replace(bias=Bias(values, query_codes[0][queries[:, block.rows]], key_codes[0][keys]))
        return scoring

    def circulate(self, k: Tensor, v: Tensor, own: Callable[[], None], visit: Callable[[Round, Parcels], None]) -> None:
        """Work on this rank's keys, then on each round's, always while those of the next round travel."""

        def start(round: Round) -> Transfer:
            sends = [(peer, [x[:, :, rows].contiguous() for x in (k, v)]) for peer, rows, _ in round.sends]
            return self.ring.start(sends, [(x.source, _buffers(k, v, x.slots.shape[1])) for x in round.blocks])

        transfers = map(start, self.schedule.rounds)
        travelling = list(islice(transfers, 1))
        own()
        for round in self.schedule.rounds:
            # What has been sent is let go before the next round takes its buffers.
            arrived = travelling.pop().wait()
            travelling += islice(transfers, 1)
            visit(round, arrived)


def attend(q: Tensor, k: Tensor, v: Tensor, job: Job) -> tuple[Tensor, Tensor]:
    return _Attend.apply(*map(passes.with_dense_features, (q, k, v)), *job.scoring.tensors()[:2], job)


class _Attend(torch.autograd.Function):
    """Only this rank's shards are saved. The backward pass fetches the others again."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bias: Tensor | None, job: Job
    ) -> tuple[Tensor, Tensor]:
        totals: list[Tensor] = []

        def own() -> None:
            out, lse = passes.forward(q, k, v, job.schedule.own.plan, job.scoring_of(job.schedule.own))
            totals.extend([out.to(lse.dtype), lse])

        def visit(round: Round, arrived: Parcels) -> None:
            out, lse = totals
            for block, (_, (keys, values)) in zip(round.blocks, arrived):
                rows = block.rows
                part, part_lse = passes.forward(q[:, :, rows], keys, values, block.plan, job.scoring_of(block))
                lse[:, :, rows] = total = torch.logaddexp(lse[:, :, rows], part_lse)
                # Assigning a view to itself copies nothing.
                out[:, :, rows] = out[:, :, rows].lerp_(part.to(out.dtype), share_of(part_lse, total).unsqueeze(-1))

        job.circulate(k, v, own, visit)
        out, lse = totals[0].to(q.dtype), totals[1]
        ctx.save_for_backward(q, k, v, out, lse, *job.scoring.tensors())
        ctx.job = job._replace(scoring=job.scoring._replace(sink_logits=None, seed=None, bias=None))
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *tensors = ctx.saved_tensors
        ctx.job.ring.agree_on_backward()
        job, dtype = ctx.job._replace(scoring=Scoring.of(ctx.job.scoring.numbers(), tensors)), wide(q.dtype)
        d_out = torch.zeros_like(out) if d_out is None else passes.with_dense_features(d_out)
        totals: list[Any] = []
        returning: list[tuple[Round, Transfer]] = []

        def gradients(block: Block, keys: Tensor, values: Tensor) -> list[Any]:
            """Under the lse of the whole row, a block's gradients are its exact share."""
            rows = block.rows
            saved = q[:, :, rows], keys, values, out[:, :, rows], lse[:, :, rows].contiguous()
            upstream = d_out[:, :, rows], None if d_lse is None else d_lse[:, :, rows].contiguous()
            return list(passes.backward(*saved, *upstream, block.plan, job.scoring_of(block), ctx.needs_input_grad[4]))

        def own() -> None:
            totals.extend(x if x is None else x.to(dtype) for x in gradients(job.schedule.own, k, v))

        def collect() -> None:
            while returning:
                round, transfer = returning.pop()
                for (_, rows, _), (_, parts) in zip(round.sends, transfer.wait()):
                    for total, part in zip(totals[1:3], parts):
                        total[:, :, rows] += part

        def visit(round: Round, arrived: Parcels) -> None:
            sends = []
            for block, (source, (keys, values)) in zip(round.blocks, arrived):
                d_q, d_k, d_v, _, d_bias = gradients(block, keys, values)
                totals[0][:, :, block.rows] += d_q
                if d_bias is not None:
                    totals[4] += d_bias
                sends.append((source, [d_k.contiguous(), d_v.contiguous()]))
            collect()
            receives = [(peer, _buffers(k, v, count)) for peer, _, count in round.sends]
            returning.append((round, job.ring.start(sends, receives)))

        job.circulate(k, v, own, visit)
        collect()
        return *(total.to(q.dtype) for total in totals[:3]), *totals[3:], None


def _buffers(k: Tensor, v: Tensor, count: int) -> list[Tensor]:
    return [x.new_empty(*x.shape[:2], count, x.shape[3]) for x in (k, v)]
