"""Find the fastest plan that holds a budget, in a few real passes, and check it on other text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foveate.analysis.tuning.candidates import Plan

MARGIN = 0.7  # the share of the budget that the search spends, since another text may cost more
GAIN = 0.97  # a plan must take at most this share of another's time to count as faster
HOPELESS = 2  # times the error of a plan that has failed
MOST_PROBES = 5  # on one ladder
MOST_STRETCHES = 3  # of text


@dataclass(frozen=True)
class Trial:
    """One real pass. Figures that do not apply are None."""

    method: str
    stretch: int  # of the text, from 0
    seconds: float
    attention_seconds: float
    kl: float | None = None
    recall: float | None = None  # as a share of the model's own
    recall_error: float | None = None  # the standard error of that share
    hidden_error: float | None = None


@dataclass(frozen=True)
class Budget:
    kl: float = 0.01
    recall: float = 0.98
    hidden_error: float = 0.05  # for a checkpoint with no head, which has neither of the others

    def __post_init__(self) -> None:
        for name in ("kl", "hidden_error"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"the budget for {name} must be a finite number from 0, not {value}")
        if not 0 <= self.recall <= 1:
            raise ValueError(f"the budget for recall is a share of the model's own, from 0 to 1, not {self.recall}")

    def holds(self, trial: Trial, share: float = 1.0) -> bool:
        """Whether a trial spends no more than that share of it. NaN never does."""
        if trial.kl is None:
            return trial.hidden_error is not None and trial.hidden_error**2 <= share * self.hidden_error**2
        return trial.kl <= share * self.kl and (trial.recall is None or trial.recall >= 1 - share * (1 - self.recall))


def choose(
    dense: Plan, ladders: Sequence[Sequence[Plan]], budget: Budget, stretches: int, run: Callable[[Plan, int], Trial]
) -> tuple[Plan, Trial | None]:
    """The plan, and its trial on a stretch that had no part in choosing it, if one was left."""
    for stretch in range(stretches):
        best = _fastest(dense, ladders, lambda plan: budget.holds(run(plan, stretch), MARGIN))  # noqa: B023
        if best == dense or stretch + 1 == stretches:
            break
        if budget.holds(check := run(best, stretch + 1)):
            return best, check
        # That stretch is the harder one, so the search moves there.
        ladders = [[x for x in ladder if x.seconds > best.seconds and x.error < best.error] for ladder in ladders]
    return best, None


def _fastest(best: Plan, ladders: Sequence[Sequence[Plan]], holds: Callable[[Plan], bool]) -> Plan:
    """Bisect each ladder in the logarithm of the time, among the plans that would be a gain and have a chance."""
    failed = math.inf  # the least error of a plan that did
    for ladder in ladders:
        for _ in range(MOST_PROBES):
            if not (ladder := [x for x in ladder if x.seconds < GAIN * best.seconds and x.error <= HOPELESS * failed]):
                break
            times = [plan.seconds for plan in ladder]
            middle = math.sqrt(max(times) * min(times))
            place = min(range(len(ladder)), key=lambda place: abs(times[place] - middle))
            if holds(plan := ladder[place]):
                best, ladder = plan, ladder[place + 1 :]
            else:
                # Its near neighbours differ in a layer or two, and would fail as well.
                failed, ladder = min(failed, plan.error), [x for x in ladder[:place] if GAIN * x.seconds > plan.seconds]
    return best
