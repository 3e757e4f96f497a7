"""The rows of a comparison: a loaded model on one task, with its own attention and then with each method."""

from collections.abc import Callable

import torch

from foveate import hf
from foveate.analysis import passes, quality
from foveate.analysis.labels import cause
from foveate.analysis.results import Row
from foveate.hf.heads import SplitModel
from foveate.patterns import Pattern


@torch.inference_mode()
def measure_rows(
    model: SplitModel, task: quality.Task, methods: list[tuple[str, Pattern]], progress: Callable[[str], None]
) -> list[Row]:
    tokens = task.tokens.to(model.model.device)
    own_name = f"own ({model.model.config._attn_implementation})"

    def row(name: str, run: passes.Pass, density: float) -> Row:
        return Row(
            name,
            **run.times._asdict(),
            attention_speedup=own.times.attention_seconds / run.times.attention_seconds,
            peak_bytes=run.peak_bytes,
            density=density,
            hidden_error=quality.hidden_error(run.hidden, own.hidden),
            **quality.score(task, model.logits, run.hidden, own.hidden),
        )

    def settled(run: passes.Pass) -> passes.Pass:
        return run._replace(times=passes.median_times(model, tokens)) if repeat else run

    def method_row(name: str, method: Pattern) -> Row:
        with passes.switched(model, method):
            run = settled(passes.first_pass(model, tokens))
            density = hf.density(model.model)
        return row(name, run, density)

    progress("Warming up")
    for name, method in methods:
        with passes.switched(model, method):
            try:
                passes.warm_up(model, tokens)
            except ValueError as error:
                raise ValueError(f"cannot run {name} on {len(tokens):,} tokens: {error}") from error
    passes.warm_up(model, tokens)

    progress(f"1/{len(methods) + 1} {own_name}")
    own = passes.first_pass(model, tokens)
    repeat = passes.needs_repeats(own)  # decided once, so that every row is timed alike
    own = settled(own)
    rows = [row(own_name, own, density=1.0)]
    for name, method in methods:
        progress(f"{len(rows) + 1}/{len(methods) + 1} {name}")
        try:
            rows.append(method_row(name, method))
        except Exception as error:  # whatever it is, it must not cost the other rows
            rows.append(Row(name, error=cause(error)))
    return rows
