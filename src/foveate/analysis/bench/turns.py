"""Contenders take turns, so that a change in the machine's speed falls on all alike."""

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from foveate.analysis.measuring import peak_bytes, timed

ROUNDS = 9
FEWEST_SAMPLES, PATIENCE = 3, 1.0  # a contender sits out once it has had both these samples and these seconds
SHORTEST_SAMPLE = 0.02  # seconds; calls are queued back to back until they take this long
SLOW = 0.2  # seconds; no call that takes longer is made only to warm up or to measure memory
FAR = 1.5  # times


@dataclass
class Entry:
    """One contender's figures, or why there are none."""

    name: str
    setting: str = ""
    seconds: float | None = None
    first_call_seconds: float | None = None
    peak_bytes: int | None = None
    problem: str | None = None

    def fail(self, error: Exception) -> None:
        # The compiler wraps an error that it meets while tracing.
        found = re.search(r"NotImplementedError\((.+?\.)\s", str(error)) or re.search(r"(\S.*)", str(error))
        self.seconds, self.problem = None, found[1].lstrip("['\"")[:200] if found else type(error).__name__


@dataclass
class Runner:
    """A contender that has made its first call, or failed at it."""

    entry: Entry
    calls: Callable[[int], Callable[[], object]]  # so many calls, ready to be timed
    samples: list[float] = field(default_factory=list)

    def wants_turn(self, runners: list["Runner"]) -> bool:
        if self.entry.problem or not self.samples:
            return not self.entry.problem
        best = min(x for other in runners if other.entry.name == self.entry.name for x in other.samples)
        if min(self.samples) > max(SLOW, FAR * best):  # another of its settings will count
            return False
        return len(self.samples) < FEWEST_SAMPLES or sum(self.samples) < PATIENCE

    def take_turn(self, device: torch.device) -> None:
        count = 1 + int(SHORTEST_SAMPLE / min(self.samples, default=1))
        calls, first = self.calls(count), self.entry.first_call_seconds

        def sample() -> None:
            self.samples.append(timed(calls, device)[1] / count)

        if self.entry.peak_bytes is None and min(self.samples, default=0) > SLOW:
            self.entry.peak_bytes = peak_bytes(sample, device)
        else:
            sample()
        # A first call that compiled nothing is as good a sample as any.
        if len(self.samples) == 1 and first and SLOW < first < FAR * self.samples[0]:
            self.samples.append(first)
        self.entry.seconds = statistics.median(self.samples)


def take_turns(runners: list[Runner], device: torch.device) -> dict[str, Entry]:
    """Each name's entry at its fastest setting, in the order given. One that fails drops out alone."""
    for _ in range(ROUNDS):
        for runner in runners:
            if runner.wants_turn(runners):
                try:
                    runner.take_turn(device)
                except Exception as error:
                    runner.entry.fail(error)
    entries = {}
    for name in dict.fromkeys(runner.entry.name for runner in runners):
        fastest = min((x for x in runners if x.entry.name == name), key=lambda x: x.entry.seconds or torch.inf)
        entry = entries[name] = fastest.entry
        if entry.seconds and entry.peak_bytes is None:
            entry.peak_bytes = peak_bytes(fastest.calls(1), device)
    return entries
