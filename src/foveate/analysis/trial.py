"""The rows of a comparison: a loaded model on one task, with its own attention and then with each method."""

from collections.abc import Callable

import torch
from torch import Tensor

from foveate.analysis import passes, quality
from foveate.analysis.labels import cause
from foveate.analysis.passes import Pass, Switch
from foveate.analysis.quality import Task
from foveate.analysis.results import Row
from foveate.hf.decoding import can_decode
from foveate.hf.heads import SplitModel
from foveate.patterns import Full


@torch.inference_mode()
def measure_rows(
    model: SplitModel, task: Task, methods: list[tuple[str, Switch]], progress: Callable[[str], None]
) -> list[Row]:
    tokens = task.tokens.to(model.model.device)
    progress("Warming up")
    failures = [_warm_up(model, tokens, name, method) for name, method in methods]
    with passes.switched(model, Full()):
        decodes = model.has_head and can_decode(model.model)
    passes.warm_up(model, tokens)

    name = f"own ({model.model.config._attn_implementation})"
    progress(f"1/{len(methods) + 1} {name}")
    own = passes.measure(model, tokens, decodes=decodes)
    rows = [_row(name, model, task, own, own)]
    for (name, method), failure in zip(methods, failures):
        progress(f"{len(rows) + 1}/{len(methods) + 1} {name}")
        if failure:
            rows.append(failure)
            continue
        try:
            with passes.switched(model, method):
                run = passes.measure(model, tokens, like=own, decodes=decodes and can_decode(model.model))
            rows.append(_row(name, model, task, run, own))
        except Exception as error:  # whatever it is, it must not cost the other rows
            rows.append(Row(name, error=cause(error)))
    return rows


def _warm_up(model: SplitModel, tokens: Tensor, name: str, method: Switch) -> Row | None:
    """The method's row, if it fails already. A method that does not suit the input is bad input, and is refused."""
    try:
        with passes.switched(model, method):
            passes.warm_up(model, tokens)
    except ValueError as error:
        raise ValueError(f"cannot run {name} on {len(tokens):,} tokens: {error}") from error
    except Exception as error:
        return Row(name, error=cause(error))
    return None


def _row(name: str, model: SplitModel, task: Task, run: Pass, own: Pass) -> Row:
    return Row(
        name,
        seconds=run.seconds,
        attention_seconds=run.attention_seconds,
        attention_speedup=own.attention_seconds / run.attention_seconds,
        peak_bytes=run.peak_bytes,
        density=run.density,
        decoding_speed=run.decoding_speed,
        cache_bytes=run.cache_bytes,
        hidden_error=quality.hidden_error(run.hidden, own.hidden),
        **quality.score(task, model.logits, run.hidden, own.hidden),
    )
