"""What a layer may be given, and the policies that are worth a real pass."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

WINDOW_SHARES = (4, 8, 32)  # of the length
TOLERANCES = (0.005, 0.02, 0.05, 0.12, 0.25, 0.6, 1.5, 6)
SHORTEST = 128  # below this length, nothing beats the fused kernel of dense attention
ADAPTIVE_FROM = 1024  # its `dense_below`


class Candidate(NamedTuple):
    family: str
    text: str
    least: int  # a shorter input gains nothing from it


DENSE = Candidate("dense", "Full()", 0)


class Cost(NamedTuple):
    seconds: float
    error: float  # squared, as a share of the residual stream


class Plan(NamedTuple):
    """A candidate for each layer, with the sums of their costs."""

    name: str
    choices: tuple[Candidate, ...]
    seconds: float
    error: float


Costs = Sequence[dict[Candidate, Cost]]  # for each layer, of the candidates that it takes


def candidates(length: int, causal: bool) -> list[Candidate]:
    """The simplest family first, and in each the safest first."""
    spans = [span for share in WINDOW_SHARES if (span := length // share // 64 * 64)]
    windows = [f"Sinks(4) | Window({span - 1}, 0)" if causal else f"longformer({span}, [0])" for span in spans]
    found = [
        DENSE,
        *(Candidate("window", text, max(span, SHORTEST)) for text, span in zip(windows, spans)),
        *(Candidate("adaptive", f"Adaptive({x}, causal={causal})", ADAPTIVE_FROM) for x in TOLERANCES),
    ]
    return [candidate for candidate in dict.fromkeys(found) if candidate.least <= length]


def uniform(candidate: Candidate, costs: Costs) -> Plan:
    """One candidate in every layer that it speeds up."""
    gains = [candidate in layer and layer[candidate].seconds < layer[DENSE].seconds for layer in costs]
    return _plan(candidate.text, [candidate if gain else DENSE for gain in gains], costs)


def ladders(offered: Sequence[Candidate], costs: Costs) -> list[list[Plan]]:
    """Plans from the safest to the boldest: one candidate in all layers, family by family, and then mixtures."""
    others = [candidate for candidate in offered if candidate != DENSE]
    families = [[uniform(x, costs) for x in family] for _, family in groupby(others, lambda x: x.family)]
    # A window loses more recall than its error shows, so mixtures with none get a ladder of their own.
    windowless = [{x: cost for x, cost in layer.items() if x.family != "window"} for layer in costs]
    return [*families, mixtures(windowless), mixtures(costs)]


def mixtures(costs: Costs) -> list[Plan]:
    """Every plan that minimises `seconds + multiplier * error` for some multiplier, as that falls from infinity."""
    choices = [DENSE] * len(costs)
    plans: list[Plan] = []
    while True:
        steps = [
            ((cost.error - layer[now].error) / (layer[now].seconds - cost.seconds), number, candidate)
            for number, (layer, now) in enumerate(zip(costs, choices))
            for candidate, cost in layer.items()
            if cost.seconds < layer[now].seconds
        ]
        if not steps:
            return plans
        _, number, choices[number] = min(steps)
        plans.append(_plan(_counted(choices), choices, costs))


def _plan(name: str, choices: Sequence[Candidate], costs: Costs) -> Plan:
    seconds, errors = zip(*(layer[choice] for layer, choice in zip(costs, choices)))
    return Plan(name, tuple(choices), sum(seconds), sum(errors))


def _counted(choices: Sequence[Candidate]) -> str:
    families = sorted(choice.family for choice in choices)
    return "by layer: " + ", ".join(f"{len(list(same))} {family}" for family, same in groupby(families))
