"""Find the fastest settings for a device, one after another, and keep them in its file."""

import json
import math
import statistics
import textwrap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from foveate.analysis.bench.race import check_agreement
from foveate.analysis.bench.searches import Search, Workload, searches_for
from foveate.analysis.bench.turns import SHORTEST_SAMPLE
from foveate.analysis.labels import cause
from foveate.analysis.measuring import environment, timed, usable_device
from foveate.files import check_writable, replacing
from foveate.kernels import calibration

CLEARLY = 1.05  # a winner is this much faster on the calls that it changes, and on none this much slower
ROUNDS = 9
FEWEST_ROUNDS, PATIENCE = 3, 0.7  # a workload ends once it has had both these rounds and these seconds


def calibrate(
    names: Sequence[str] = (), *, device: str | None = None, progress: Callable[[str], None] = lambda doing: None
) -> dict[str, Any]:
    """Search the settings whose names start with one of `names`, or all, and store those that beat the built-in ones.

    The others stay as they were stored. The result is what `foveate bench --calibrate --json` prints.
    """
    place = torch.empty(0, device=usable_device(device)).device  # with its index, as calls will see it
    searches = searches_for(place)
    for name in names:
        if not any(known.startswith(name) for known in searches):
            raise ValueError(f"unknown setting {name!r}: choose from {', '.join(searches)}")
    searches = {name: search for name, search in searches.items() if name.startswith(tuple(names) or "")}
    path = calibration.path(place)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make {path.parent}: {error.strerror}. Set FOVEATE_CACHE_DIR to a folder") from None
    check_writable(path)

    before, rows = calibration.read(place), []
    settings = {name: value for name, value in before.items() if name not in searches}
    for number, (name, search) in enumerate(searches.items(), 1):
        progress(f"{name} ({number} of {len(searches)})")
        contest = _Contest(name, search, place, settings)
        with torch.inference_mode(False), torch.enable_grad():
            value, speedup = contest.winner()
        if value != search.built_in:
            settings[name] = value
        values = {"built_in": search.built_in, "before": before.get(name, search.built_in), "value": value}
        dropped = [{"value": candidate, "problem": problem} for candidate, problem in contest.dropped.items()]
        rows.append({"setting": name, **values, "speedup": speedup, "dropped": dropped})

    with replacing(path) as draft:
        draft.write_text(json.dumps({**calibration.identity(place), "settings": settings}, indent=2) + "\n")
    calibration.reload()
    return {"environment": environment(place), "path": str(path), "settings": rows}


class _Contest:
    """The candidates for one setting, while the `others` hold."""

    def __init__(self, name: str, search: Search, device: torch.device, others: dict[str, Any]) -> None:
        self.name, self.search, self.device, self.others = name, search, device, others
        self.dropped: dict[Any, str] = {}

    def winner(self) -> tuple[Any, float]:
        """The value to use, and its speed-up over the built-in one on the calls that it changes."""
        built_in = self.search.built_in
        try:
            found = self._clear_gains([value for value in self.search.candidates if value != built_in])
            # The best of several was also the luckiest, so it must win again on new samples, which give its figure.
            found = found and self._clear_gains([max(found, key=lambda value: math.prod(found[value]))])
        except Exception as error:
            self.dropped[built_in], found = _problem(error), {}
        return next(((value, statistics.geometric_mean(gains)) for value, gains in found.items()), (built_in, 1.0))

    def _clear_gains(self, values: list[Any]) -> dict[Any, list[float]]:
        """The values that clearly beat the built-in one, with their speed-up on each call that they change."""
        gains: dict[Any, list[float]] = {value: [] for value in values}
        for workload in self.search.workloads:
            usual, *others = (self.search.route(x, workload.size.length) for x in (self.search.built_in, *gains))
            if routes := {value: route for value, route in zip(gains, others) if route != usual}:
                seconds, problems = self._race(workload, list(dict.fromkeys([usual, *routes.values()])))
                for value, route in routes.items():
                    if route in problems:
                        self.dropped[value] = problems[route]
                        del gains[value]
                    else:
                        gains[value].append(statistics.median(a / b for a, b in zip(seconds[usual], seconds[route])))
        return {
            value: found
            for value, found in gains.items()
            if found and statistics.geometric_mean(found) >= CLEARLY and min(found) >= 1 / CLEARLY
        }

    def _race(self, workload: Workload, values: list[Any]) -> tuple[dict[Any, list[float]], dict[Any, str]]:
        """The seconds in each round of the values whose results equal the first one's, and why the others are out."""
        with self._using(values[0]):
            call = workload.prepare(self.device)
            expected = call()
            count = 1 + int(SHORTEST_SAMPLE / self._seconds(call, 1))
        seconds: dict[Any, list[float]] = {values[0]: []}
        problems = {}
        for value in values[1:]:
            try:
                with self._using(value):
                    for _ in range(2):  # a second call keeps its steps, and later ones are as fast as they get
                        check_agreement(call(), expected)
                seconds[value] = []
            except Exception as error:
                problems[value] = _problem(error)
        # They take turns, so that a change in the machine's speed falls on all alike.
        for turn in range(ROUNDS if len(seconds) > 1 else 0):
            if turn < FEWEST_ROUNDS or count * sum(map(sum, seconds.values())) < PATIENCE:
                for value in reversed(seconds) if turn % 2 else seconds:
                    with self._using(value):
                        seconds[value].append(self._seconds(call, count))
        return seconds, problems

    def _using(self, value: Any) -> AbstractContextManager[None]:
        return calibration.trying(self.device, self.others | {self.name: value})

    def _seconds(self, call: Callable[[], list[Tensor]], count: int) -> float:
        """Of one call among `count` that are queued back to back."""

        def repeat() -> None:
            for _ in range(count):
                call()

        return timed(repeat, self.device)[1] / count


def _problem(error: Exception) -> str:
    if isinstance(error, ArithmeticError):
        return "its result differs from that of the built-in setting"
    return textwrap.shorten(cause(error), 200, placeholder=" …")
