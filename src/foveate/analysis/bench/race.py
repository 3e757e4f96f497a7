"""Time foveate and its peers on one row: on the same inputs, in turns, once their results agree."""

import random
import re
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import SupportsInt

import torch
from torch import Tensor

import foveate
from foveate.analysis.bench.ladder import Row, Size
from foveate.analysis.bench.peers import Attend, Packed, Peer, peers_for
from foveate.analysis.measuring import peak_bytes, timed
from foveate.kernels import Scoring
from foveate.methods.base import Call, run
from foveate.patterns import Full, Pattern
from foveate.planning import Packing

ROUNDS = 9
FEWEST_ROUNDS, PATIENCE = 3, 2.0  # a contender sits out once it has had both these rounds and these seconds
SHORTEST_SAMPLE = 0.02  # seconds; calls are queued back to back until they take this long


@dataclass
class Entry:
    """One contender's figures, or why there are none."""

    name: str
    setting: str = ""
    seconds: float | None = None
    first_call_seconds: float | None = None
    peak_bytes: int | None = None
    problem: str | None = None


@dataclass
class _Runner:
    entry: Entry
    call: Callable[[Packed | None], list[Tensor]]
    samples: list[float] = field(default_factory=list)


Yardsticks = dict[tuple[Size, Pattern, bool], Entry]  # by size, dense pattern and whether the backward pass counts


class Race:
    def __init__(
        self, row: Row, device: torch.device, dtype: torch.dtype, with_peers: bool, yardsticks: Yardsticks
    ) -> None:
        self.row, self.device, self.yardsticks = row, device, yardsticks
        batch, heads, kv_heads, length, size = row.size
        generator = torch.Generator(device).manual_seed(0)
        *self.inputs, self.d_out = (
            torch.randn(batch, count, length, size, generator=generator, device=device, dtype=dtype)
            for count in (heads, kv_heads, kv_heads, heads)
        )
        self.peers = peers_for(row, device, dtype) if with_peers else []
        self.shuffler = random.Random(0)
        # Compiled peers of earlier rows would count against the limit on recompilation.
        if with_peers:
            torch.compiler.reset()

    def run(self, backward: bool, progress: Callable[[str], None]) -> list[Entry]:
        """foveate's entry, then each peer's at its fastest setting."""
        packed = self._packing()
        ours, expected = self._enter(Peer("foveate", "", lambda: self._attend), backward, packed)
        runners, failed = [ours], []
        key = self.row.size, self.row.pattern, backward
        known = self.yardsticks.get(key)
        for peer in [peer for peer in self.peers if not (known and peer.is_yardstick)]:
            progress(f"{peer.name} {peer.setting}")
            try:
                runner, found = self._enter(peer, backward, packed)
                if not peer.is_yardstick:
                    check_agreement(found, expected)
                runners.append(runner)
            except Exception as error:
                failed.append(Entry(peer.name, peer.setting, problem=_first_line(error)))
        progress("timing")
        for runner in self._fastest_settings(runners):
            runner.entry.peak_bytes = peak_bytes(partial(runner.call, self._packing()), self.device)
        entries: dict[str, Entry] = {}
        for entry in [runner.entry for runner in runners if runner.entry.peak_bytes is not None] + failed:
            entries.setdefault(entry.name, entry)
        if yardstick := next((peer.name for peer in self.peers if peer.is_yardstick), None):
            entries[yardstick] = self.yardsticks[key] = known or entries[yardstick]
        return list(entries.values())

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

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, packed: Packed | None) -> Tensor:
        documents = packed.documents if packed else None
        return foveate.attention(q, k, v, self.row.subject, documents=documents, bias=self.row.bias)

    def _packing(self) -> Packed | None:
        """New lengths in a new order, so that nothing can be reused, with about the same work at every step."""
        lengths = sorted(self.row.document_lengths)
        for first in range(0, len(lengths) - 1, 2):
            moved = self.shuffler.randint(0, lengths[first] // 8)
            lengths[first : first + 2] = lengths[first] - moved, lengths[first + 1] + moved
        return Packed.of(self.shuffler.sample(lengths, len(lengths)), self.device) if lengths else None

    def _enter(self, peer: Peer, backward: bool, packed: Packed | None) -> tuple[_Runner, list[Tensor]]:
        q, k, v = leaves = [x.detach().requires_grad_(backward) for x in self.inputs]
        if isinstance(self.row.bias, foveate.RelativeBias):
            leaves.append(self.row.bias.table.requires_grad_(backward))
        if self.row.method is not None:
            leaves += self.row.method.train(backward).requires_grad_(backward).parameters()

        def call(attend: Attend, packed: Packed | None) -> list[Tensor]:
            out = attend(q, k, v, packed)
            gradients = torch.autograd.grad(out, leaves, self.d_out, allow_unused=True) if backward else ()
            return [out.detach(), *(x for x in gradients if x is not None)]

        with warnings.catch_warnings(action="ignore"):
            attend, preparing = timed(peer.prepare, self.device)
            results, seconds = timed(partial(call, attend, packed), self.device)
        entry = Entry(peer.name, peer.setting, first_call_seconds=preparing + seconds)
        return _Runner(entry, partial(call, attend)), results

    def _fastest_settings(self, runners: list[_Runner]) -> list[_Runner]:
        """Time all in turns, so that a change in the machine's speed falls on all alike."""
        for turn in range(ROUNDS):
            for runner in runners:
                if turn < FEWEST_ROUNDS or sum(runner.samples) < PATIENCE:
                    count = 1 + int(SHORTEST_SAMPLE / min(runner.samples, default=1))
                    steps = partial(_repeat, runner.call, [self._packing() for _ in range(count)])
                    runner.samples.append(timed(steps, self.device)[1] / count)
        fastest: dict[str, _Runner] = {}
        for runner in sorted(runners, key=lambda runner: statistics.median(runner.samples)):
            runner.entry.seconds = statistics.median(runner.samples)
            fastest.setdefault(runner.entry.name, runner)
        return list(fastest.values())


def _repeat(call: Callable[[Packed | None], object], packings: list[Packed | None]) -> None:
    for packed in packings:
        call(packed)


def check_agreement(found: list[Tensor], expected: list[Tensor], limit: float | None = None) -> None:
    limit = limit or (1e-4 if expected[0].dtype == torch.float32 else 2e-2)
    for theirs, ours in zip(found, expected):
        error = float((theirs - ours).norm(dtype=torch.float32) / ours.norm(dtype=torch.float32))
        if not error <= limit:
            raise ArithmeticError(f"its result and foveate's differ, by {error:.1e} of their norm")


def _first_line(error: Exception) -> str:
    # The compiler wraps an error that it meets while tracing.
    found = re.search(r"NotImplementedError\((.+?\.)\s", str(error)) or re.search(r"(\S.*)", str(error))
    return found[1].lstrip("['\"")[:200] if found else type(error).__name__
