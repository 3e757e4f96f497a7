"""Find the fastest method for each layer of a model, within a budget of quality."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict
from statistics import median
from typing import Any

import torch

from foveate.analysis import quality
from foveate.analysis.measuring import environment
from foveate.analysis.setup import DEFAULT_MODEL, Setup
from foveate.analysis.tuning.candidates import DENSE, SHORTEST, Plan, candidates, ladders, uniform
from foveate.analysis.tuning.searching import GAIN, MOST_STRETCHES, Budget, Trial, choose
from foveate.policy import Policy

FEWEST_TOKENS = max(2 * SHORTEST, quality.FEWEST_FOR_RECALL)


def tune(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    text: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    kl: float = Budget.kl,
    recall: float = Budget.recall,
    hidden_error: float = Budget.hidden_error,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    progress: Callable[[str], None] = lambda doing: None,
) -> Policy:
    """The fastest policy that it finds for a causal model or an encoder on this device. Its `measured` tells the rest.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        text: A string, or a `Path` to a UTF-8 file, of at least twice `tokens`: it searches on one stretch, and checks
            on the next. The default is Python's reference manual.
        tokens: The length to tune for. The default is 8,192, or as many as the model takes and half of the text has.
        kl: The most mean KL(own ‖ policy) of the predictions, in nats.
        recall: The least recall, as a share of the model's own.
        hidden_error: The most relative error of the last hidden states. It binds only a checkpoint with no head.
        device: The default is a GPU if there is one.
        dtype: The default is float32 on a CPU and the checkpoint's own on a GPU.
        progress: Called with a few words before each slow step.
    """
    budget = Budget(kl, recall, hidden_error)
    setup = Setup.of(model, text, tokens, device, dtype, fewest=FEWEST_TOKENS)
    checkpoint, stretches = setup.checkpoint, _stretches(setup, is_fixed=tokens is not None)

    # These need transformers.
    from foveate.analysis.tuning.judging import Judge
    from foveate.analysis.tuning.surveying import survey
    from foveate.hf.identity import identity

    loaded = setup.load(progress)
    tasks = [quality.task_for(ids, checkpoint, loaded.has_head) for ids in stretches]
    judge, offered = Judge(loaded, tasks, progress), candidates(len(stretches[0]), checkpoint.causal)
    trials: dict[tuple[Plan, int], Trial] = {}

    def run(plan: Plan, stretch: int) -> Trial:
        if (plan, stretch) not in trials:
            trials[plan, stretch] = judge.run(plan.name, Policy(found.by_length(plan.choices)), stretch)
        return trials[plan, stretch]

    with torch.inference_mode():
        own = judge.reference(0).trial
        found = survey(loaded, tasks[0], offered, checkpoint.causal, progress)
        dense = uniform(DENSE, found.costs)
        baseline = run(dense, 0)
        plan, check = choose(dense, ladders(offered, found.costs), budget, len(tasks), run)
    own_trials = [trial for (tried, _), trial in trials.items() if tried == plan]
    # The search went by the times of single calls.
    if median(trial.attention_seconds for trial in own_trials) > GAIN * baseline.attention_seconds:
        plan, check, own_trials = dense, None, [baseline]
    measured = {
        "text": setup.text.name,
        "tokens": len(stretches[0]),
        "dtype": str(loaded.model.dtype).removeprefix("torch."),
        "environment": environment(setup.device),
        "budget": asdict(budget),
        "outcome": "dense" if plan == dense else "checked" if check else "unchecked",
        "own": _figures(own),
        "dense": _figures(baseline),
        "policy": _figures(own_trials[-1]),
        "trials": list(map(_figures, judge.trials)),
    }
    return Policy(found.by_length(plan.choices), identity(loaded.model, checkpoint.name), measured)


def _stretches(setup: Setup, is_fixed: bool) -> list[list[int]]:
    """Inputs that share no text, each between the model's own marks."""
    encode, length = setup.checkpoint.encode, len(setup.ids)
    marks, ids = encode("", length), setup.text.tokens(encode, MOST_STRETCHES * length)
    opening = next((place for place, mark in enumerate(marks) if mark != ids[place]), len(marks))
    body = ids[opening : len(ids) - len(marks) + opening]
    least = (length if is_fixed else FEWEST_TOKENS) - len(marks)
    if (size := min(length - len(marks), len(body) // 2)) < least:
        raise ValueError(
            f"{setup.text.name} is too short: it gives {len(body):,} of the {2 * least:,} tokens needed, "
            "half for the search and half for the check"
        )
    starts = range(0, len(body) - size + 1, size)[:MOST_STRETCHES]
    return [marks[:opening] + body[start : start + size] + marks[opening:] for start in starts]


def _figures(trial: Trial) -> dict[str, Any]:
    """To four digits, and None where JSON has no number."""

    def rounded(value: float) -> float | None:
        return float(f"{value:.4g}") if math.isfinite(value) else None

    return {name: rounded(value) if isinstance(value, float) else value for name, value in asdict(trial).items()}
