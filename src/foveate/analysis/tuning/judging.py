"""Real passes of a model, scored against its own on each stretch of a text."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from foveate.analysis import passes, quality
from foveate.analysis.quality import Task
from foveate.analysis.tuning.searching import Trial
from foveate.hf.heads import SplitModel
from foveate.policy import Policy


class Reference(NamedTuple):
    hidden: Tensor
    hits: Tensor
    trial: Trial


class Judge:
    def __init__(self, model: SplitModel, tasks: list[Task], progress: Callable[[str], None]) -> None:
        self.trials: list[Trial] = []
        self._model, self._tasks, self._progress = model, tasks, progress
        self._references: dict[int, Reference] = {}

    def reference(self, stretch: int) -> Reference:
        if stretch not in self._references:
            name, task = f"own ({self._model.model.config._attn_implementation})", self._tasks[stretch]
            hidden, times = self._pass(name, stretch)
            if not hidden.isfinite().all():
                raise ValueError("the model's own output is not finite, so nothing can be held to it: try float32")
            # Only its recall is needed, and the head is slow.
            recalled = Task(task.tokens, *(x[task.recalled] for x in (task.positions, task.targets, task.recalled)))
            hits = quality.score_with_hits(recalled, self._model.logits, hidden, hidden)[1]
            self.trials.append(Trial(name, stretch, *times))
            self._references[stretch] = Reference(hidden, hits, self.trials[-1])
        return self._references[stretch]

    def run(self, name: str, policy: Policy, stretch: int) -> Trial:
        own = self.reference(stretch)
        with passes.switched(self._model, policy):
            hidden, times = self._pass(name, stretch)
        scores, hits = quality.score_with_hits(self._tasks[stretch], self._model.logits, hidden, own.hidden)
        recall, error = recall_share(hits, own.hits)
        hidden_error = quality.hidden_error(hidden, own.hidden)
        self.trials.append(Trial(name, stretch, *times, scores.get("kl"), recall, error, hidden_error))
        # A search that is cut short should leave what it has found.
        figures = {"kl": scores.get("kl"), "share of recall": recall, "hidden error": hidden_error}
        self._progress(", ".join(f"{name} {value:.4f}" for name, value in figures.items() if value is not None))
        return self.trials[-1]

    def _pass(self, name: str, stretch: int) -> tuple[Tensor, tuple[float, float]]:
        self._progress(f"Pass {len(self.trials) + 1}, on stretch {stretch + 1} of the text: {name}")
        tokens = self._tasks[stretch].tokens.to(self._model.model.device)
        if not self.trials:
            passes.warm_up(self._model, tokens)
        hidden, seconds, attention_seconds = passes.timed_pass(self._model, tokens)
        if passes.needs_repeats(tokens, seconds):
            return hidden, passes.median_times(self._model, tokens)
        return hidden, (seconds, attention_seconds)


def recall_share(hits: Tensor, own: Tensor) -> tuple[float | None, float | None]:
    """The share and its standard error, to which only tokens that change add. One is added for small samples."""
    if not (count := float(own.sum())):
        return None, None
    return float(hits.sum()) / count, math.sqrt(float((hits != own).sum()) + 1) / count
