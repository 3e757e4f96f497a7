"""A model reads a text with its own attention and with each method."""

import os
from collections.abc import Callable, Sequence

import torch

from foveate.analysis import quality
from foveate.analysis.measuring import environment
from foveate.analysis.results import Comparison
from foveate.analysis.setup import DEFAULT_MODEL, Setup
from foveate.methods import Method
from foveate.parsing import parse
from foveate.patterns import Pattern
from foveate.policy import Policy


def compare(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    methods: Sequence[str | Pattern | Method | Policy] = (),
    *,
    text: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    progress: Callable[[str], None] = lambda doing: None,
) -> Comparison:
    """Measure the time, memory and quality of a causal model or an encoder under each method.

    Bad input raises ValueError before the first full pass. A method that fails as it runs gets an `error` row.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        methods: Patterns, other methods, policies, or text for `fv.parse`. The default is a few that suit the model.
        text: A string to read, or a `Path` to a UTF-8 file. The default is Python's reference manual.
        tokens: The input's length. The default is 8,192, or as many as the model takes and the text has.
        device: The default is a GPU if there is one.
        dtype: The default is float32 on a CPU and the checkpoint's own on a GPU.
        progress: Called with a few words before each slow step.
    """
    named = [
        _named(method) for method in ([methods] if isinstance(methods, str | Pattern | Method | Policy) else methods)
    ]
    setup = Setup.of(model, text, tokens, device, dtype)
    checkpoint, ids = setup.checkpoint, setup.ids

    # These need transformers.
    from foveate.analysis.trial import measure_rows
    from foveate.hf.identity import check_made_for

    named = named or [_named(method) for method in default_methods(len(ids), checkpoint.causal)]
    for _, method in named:
        checkpoint.check(method)
    loaded = setup.load(progress)
    for _, method in named:
        if isinstance(method, Policy):
            check_made_for(method, loaded.model)  # now that there are weights
    task = quality.task_for(ids, checkpoint, loaded.has_head)
    return Comparison(
        model=checkpoint.name,
        causal=checkpoint.causal,
        text=setup.text.name,
        tokens=len(ids),
        dtype=str(loaded.model.dtype).removeprefix("torch."),
        environment=environment(setup.device),
        results=measure_rows(loaded, task, named, progress),
    )


def default_methods(length: int, causal: bool) -> list[str]:
    """The model's own mask, `Adaptive`, and two patterns whose sizes follow the length."""
    span = length // 8
    if causal:
        return [
            "Causal()",
            "Adaptive(causal=True)",
            f"Sinks(4) | Window({span - 1}, 0)",
            f"sparse_transformer({max(span // 8, 2)})",
        ]
    return ["Full()", "Adaptive(causal=False)", f"longformer({span // 2 * 2}, [0])", f"bigbird({max(span // 8, 1)})"]


def _named(method: str | Pattern | Method | Policy) -> tuple[str, Pattern | Method | Policy]:
    return (method, parse(method)) if isinstance(method, str) else (repr(method), method)
