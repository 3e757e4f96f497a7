"""Time foveate and its peers on one row: on the same inputs, in turns, once their results agree."""

import random
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import SupportsInt

import torch
from torch import Tensor

import foveate
from foveate.analysis.bench.ladder import Row, Size
from foveate.analysis.bench.peers import Attend, Packed, Peer, peers_for, sdpa
from foveate.analysis.bench.turns import Entry, Runner, take_turns
from foveate.analysis.measuring import timed
from foveate.kernels import Scoring
from foveate.methods.base import Call, run
from foveate.patterns import Full, Pattern
from foveate.planning import Packing

CHECKED_ROWS = 16

Yardsticks = dict[tuple[Size, Pattern, bool], Entry]  # by size, dense pattern and whether the backward pass counts


def random_tensors(size: Size, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    counts = size.heads, size.kv_heads, size.kv_heads, size.heads
    return [draw(size.batch, count, size.length, size.head_size) for count in counts]


class Race:
    def __init__(self, row: Row, tensors: list[Tensor], with_peers: bool = False) -> None:
        self.row, (*self.inputs, self.d_out), self.device = row, tensors, tensors[0].device
        self.shuffler = random.Random(0)
        # What a peer prepares serves both with and without the backward pass.
        peers = peers_for(row, self.device, self.d_out.dtype) if with_peers else []
        self.peers = [peer._replace(prepare=cache(peer.prepare)) for peer in peers]
        # Compiled peers of earlier rows would count against the limit on recompilation.
        if with_peers:
            torch.compiler.reset()

    def run(self, backward: bool, yardsticks: Yardsticks, progress: Callable[[str], None]) -> list[Entry]:
        """foveate's entry, then each peer's at its fastest setting."""
        packed, expected = self._packing(), list[Tensor]()
        runners = [self.enter(self.ours("foveate"), backward, expected.extend, packed)]
        key = self.row.size, self.row.pattern, backward
        known = yardsticks.get(key)
        for peer in [peer for peer in self.peers if expected and not (known and peer.is_yardstick)]:
            progress(f"{peer.name} {peer.setting}")
            check = check_finite if peer.is_yardstick else partial(check_agreement, expected=expected)
            runners.append(self.enter(peer, backward, check, packed))
        progress("timing")
        entries = take_turns(runners, self.device)
        if problem := entries["foveate"].problem:
            raise ValueError(problem)
        check_finite(expected)
        if yardstick := next((peer.name for peer in self.peers if peer.is_yardstick), None):
            entries[yardstick] = yardsticks[key] = known or entries[yardstick]
        return list(entries.values())

    def ours(self, name: str) -> Peer:
        def attend(q: Tensor, k: Tensor, v: Tensor, packed: Packed | None) -> Tensor:
            documents = packed.documents if packed else None
            return foveate.attention(q, k, v, self.row.subject, documents=documents, bias=self.row.bias)

        return Peer(name, "", lambda: attend)

    def enter(
        self, peer: Peer, backward: bool, check: Callable[[list[Tensor]], None], packed: Packed | None = None
    ) -> Runner:
        """Make the first call, and hand its output and gradients to `check`."""
        q, k, v = leaves = [x.detach().requires_grad_(backward) for x in self.inputs]
        if isinstance(self.row.bias, foveate.RelativeBias):
            leaves.append(self.row.bias.table.requires_grad_(backward))
        if self.row.method is not None:
            leaves += self.row.method.train(backward).requires_grad_(backward).parameters()

        def call(attend: Attend, packed: Packed | None) -> list[Tensor]:
            out = attend(q, k, v, packed)
            gradients = torch.autograd.grad(out, leaves, self.d_out, allow_unused=True) if backward else ()
            return [out.detach(), *(x for x in gradients if x is not None)]

        def repeat(packings: list[Packed | None]) -> None:
            for packed in packings:
                call(attend, packed)

        entry = Entry(peer.name, peer.setting)
        try:
            with warnings.catch_warnings(action="ignore"):
                attend, preparing = timed(peer.prepare, self.device)
                results, seconds = timed(partial(call, attend, packed or self._packing()), self.device)
            check(results)
            entry.first_call_seconds = preparing + seconds
        except Exception as error:
            entry.fail(error)
        return Runner(entry, lambda count: partial(repeat, [self._packing() for _ in range(count)]))

    def spot_check(self, results: list[Tensor]) -> None:
        """What any length can afford: all is finite, and a plain pattern's last rows are SDPA's under its rule."""
        check_finite(results)
        if self.row.method is None and self.row.bias is None and not self.row.document_lengths:
            (q, k, v), index = self.inputs, torch.arange(self.row.size.length, device=self.device)
            expected = sdpa(
                q[:1, :1, -CHECKED_ROWS:], k[:1, :1], v[:1, :1], self.row.rule(index[-CHECKED_ROWS:, None], index)
            )
            check_agreement([results[0][:1, :1, -CHECKED_ROWS:]], [expected])

    @torch.no_grad()
    def density(self) -> float | None:
        """The share of its dense peer's pairs that a method computes in eval mode."""
        if self.row.method is None:
            return None
        (q, k, v), work = self.inputs, list[SupportsInt]()
        run(self.row.method.eval(), Call(q, k, v, Packing(), Scoring(q.shape[3] ** -0.5), Full(), work=work))
        return (
            sum(map(int, work)) / q.shape[:3].numel() / ((q.shape[2] + 1) / 2 if self.row.method.causal else q.shape[2])
        )

    def _packing(self) -> Packed | None:
        """New lengths in a new order, so that nothing can be reused, with about the same work at every step."""
        lengths = sorted(self.row.document_lengths)
        for first in range(0, len(lengths) - 1, 2):
            moved = self.shuffler.randint(0, lengths[first] // 8)
            lengths[first : first + 2] = lengths[first] - moved, lengths[first + 1] + moved
        return Packed.of(self.shuffler.sample(lengths, len(lengths)), self.device) if lengths else None


def check_finite(results: list[Tensor]) -> None:
    if not all(x.sum(dtype=torch.float32).isfinite() for x in results):
        raise ArithmeticError("its result is not finite")


def check_agreement(found: list[Tensor], expected: list[Tensor], limit: float | None = None) -> None:
    limit = limit or (1e-4 if expected[0].dtype == torch.float32 else 2e-2)
    for theirs, ours in zip(found, expected):
        error = float((theirs - ours).norm(dtype=torch.float32) / ours.norm(dtype=torch.float32))
        if not error <= limit:
            raise ArithmeticError(f"its result and foveate's differ, by {error:.1e} of their norm")
