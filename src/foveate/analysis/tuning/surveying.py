"""One dense pass, in which every candidate is timed on each layer's own queries, keys and values."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from statistics import linear_regression, median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.analysis import passes
from foveate.analysis.measuring import median_seconds, medians_in_turns, timed
from foveate.analysis.quality import Task
from foveate.analysis.tuning.candidates import DENSE, SHORTEST, Candidate, Cost, Costs
from foveate.functional import attention
from foveate.hf.heads import SplitModel
from foveate.hf.layers import is_local, self_attention_layers
from foveate.hf.substituting import Residuals, attend_with, last_pairs
from foveate.hf.watching import around_attention
from foveate.methods import ByLength, Method
from foveate.parsing import parse
from foveate.patterns import Causal, Full, Pattern

ROWS = 1024  # on which errors are measured
STEADY = 0.02  # seconds. A shorter call is timed again.
CROSSOVER_LAYERS = 3


class Survey(NamedTuple):
    costs: Costs
    crossovers: dict[Candidate, int]  # the length from which each takes over from dense attention
    windowed: set[int]  # layers with a window of their own, which take only patterns

    def by_length(self, choices: Sequence[Candidate]) -> list[dict[int, str]]:
        return [
            {0: x.text} if number in self.windowed else {0: DENSE.text, self.crossovers.get(x, x.least): x.text}
            for number, x in enumerate(choices)
        ]


class Timing(NamedTuple):
    number: int  # of the layer
    candidate: Candidate
    pairs: int
    seconds: float


def survey(
    model: SplitModel, task: Task, offered: Sequence[Candidate], causal: bool, progress: Callable[[str], None]
) -> Survey:
    device, layers = model.model.device, self_attention_layers(model.model)
    methods = {candidate: parse(candidate.text) for candidate in offered}
    rows = _rows(task).to(device)
    residuals = Residuals(rows)
    windowed = {number for number, layer in enumerate(layers) if is_local(layer)}
    unbounded = [number for number in range(len(layers)) if number not in windowed]
    sampled = {
        unbounded[len(unbounded) * (2 * x + 1) // (2 * CROSSOVER_LAYERS)] for x in range(CROSSOVER_LAYERS) if unbounded
    }
    timings: dict[object, list[Timing]] = defaultdict(list)
    errors: list[dict[Candidate, float]] = [defaultdict(float) for _ in layers]
    gaps: dict[Candidate, dict[int, float]] = defaultdict(lambda: defaultdict(float))

    def attend(call: partial[Any]) -> Any:
        layer, q, k, v, *_ = call.args
        if layer not in layers:
            return call()
        number, result = layers.index(layer), call()
        progress(f"Timing candidates in layer {number + 1}/{len(layers)}")
        dense, dense_pairs, changes = result[0][0, rows].flatten(1), last_pairs(layer), {}
        for candidate, method in methods.items():
            if number in windowed and isinstance(method, Method):
                continue
            if number not in windowed and candidate != DENSE:
                method = ByLength({0: Full(), candidate.least: method})
            # A layer with a bias, for instance, refuses some methods.
            with suppress(*[ValueError] * (candidate != DENSE)):
                out, seconds = _steadily(partial(attend_with, method, call), device)
                if (pairs := last_pairs(layer)) >= dense_pairs and candidate != DENSE:
                    continue
                changes[candidate] = out[rows] - dense
                # The tolerance changes Adaptive's time only through the pairs that it computes.
                alike = candidate.family if candidate.family == "adaptive" else candidate
                kind = alike, number in windowed, q.shape, k.shape
                timings[kind].append(Timing(number, candidate, pairs, seconds))
        if number in sampled:
            _add_gaps(gaps, {x: methods[x] for x in changes}, q, k, v, call.keywords.get("scaling"), causal)

        def report(found: list[float]) -> None:
            for candidate, error in zip(changes, found):
                errors[number][candidate] += error  # some models call one layer many times

        residuals.follow(torch.stack(list(changes.values())), report)
        return result

    with passes.switched(model, Full()), residuals.watching(model.model), around_attention(attend):
        model.hidden_states(task.tokens.to(device))

    costs = [{DENSE: Cost(0.0, 0.0)} for _ in layers]  # a vision tower's layers never run
    for timing in (timing for alike in timings.values() for timing in smoothed(alike)):
        layer, candidate = costs[timing.number], timing.candidate
        if math.isfinite(error := errors[timing.number][candidate]):
            layer[candidate] = Cost(layer.get(candidate, Cost(0, 0)).seconds + timing.seconds, error)
    return Survey(costs, {candidate: crossover(gap, causal) for candidate, gap in gaps.items()}, windowed)


def smoothed(timings: list[Timing]) -> list[Timing]:
    """Put calls of one kind on a line through their pairs, so that no layer chooses by the noise of its clock."""
    pairs, slope = [timing.pairs for timing in timings], 0.0
    if max(pairs) > 1.1 * min(pairs):
        slope = max(linear_regression(pairs, [timing.seconds for timing in timings]).slope, 0)
    fixed = max(median(timing.seconds - slope * timing.pairs for timing in timings), 0)
    return [timing._replace(seconds=fixed + slope * timing.pairs) for timing in timings]


def crossover(gaps: dict[int, float], causal: bool) -> int:
    """From how many seconds a candidate takes longer than dense attention, at each length."""
    if causal:
        # The rows before it are dense at every length, so it lies where that saves the most.
        return max(gaps, key=lambda length: (gaps[length], -length))
    # The shortest length beyond which it never loses.
    losing = max((length for length, gap in gaps.items() if gap > 0), default=0)
    return min((length for length in gaps if length > losing), default=losing)


def _add_gaps(
    gaps: dict[Candidate, dict[int, float]],
    methods: dict[Candidate, Pattern | Method],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
) -> None:
    within, longest = Causal() if causal else Full(), q.shape[2]
    # A causal method that took over at the full length would get one row.
    halves = [longest >> shift for shift in range(causal, longest.bit_length()) if longest >> shift >= SHORTEST]
    for length in halves:
        inputs = [x[:, :, :length] for x in (q, k, v)]
        due = {x: within & y if isinstance(y, Pattern) else y for x, y in methods.items() if x.least <= length}
        calls = [partial(attention, *inputs, method, scale=scale) for method in due.values()]
        seconds = medians_in_turns(calls, q.device, 1)
        if q.is_cuda or max(seconds) < STEADY:
            seconds = medians_in_turns(calls, q.device, passes.REPEATS)
        for candidate, own in list(zip(due, seconds))[1:]:
            gaps[candidate][length] += own - seconds[0]


def _steadily(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    out, seconds = timed(call, device)
    return out, median_seconds(call, device) if device.type == "cuda" or seconds < STEADY else seconds


def _rows(task: Task) -> Tensor:
    """A seeded sample. A quarter of it must recall, since few rows do and they have a budget of their own."""
    draw, recalled = torch.Generator().manual_seed(0), task.positions[task.recalled]
    rows = torch.randperm(len(task.tokens), generator=draw)[:ROWS]
    return torch.cat([rows, recalled[torch.randperm(len(recalled), generator=draw)[: len(rows) // 4]]])
