"""Where a model's attention goes on a text: a heat map and four measures for each head."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from foveate.analysis.inspecting.inspection import MEASURES, Inspection, check_place
from foveate.analysis.inspecting.profiling import Sample, profile
from foveate.analysis.setup import DEFAULT_MODEL, Setup
from foveate.methods.base import Call, Method, checked_method
from foveate.parsing import parse
from foveate.patterns import Pattern
from foveate.patterns.base import whole_number

if TYPE_CHECKING:
    from foveate.hf.loading import Checkpoint

__all__ = ["Inspection", "inspect"]

EXCERPT = 12  # tokens that label a pooled cell


def inspect(
    model: str | os.PathLike[str] | nn.Module = DEFAULT_MODEL,
    text: str | os.PathLike[str] | None = None,
    *,
    tokenizer: Any = None,
    method: str | Pattern | Method | None = None,
    tokens: int | None = None,
    rows: int | None = None,
    layer: int | None = None,
    head: int = 0,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    progress: Callable[[str], None] = lambda doing: None,
) -> Inspection:
    """Map and measure the attention of a causal model or an encoder. The result shows in a notebook, and has `save`.

    Args:
        model: A name on the Hugging Face hub, a folder, or a loaded model, which is left as it was.
        text: A string to read, or a `Path` to a UTF-8 file. The default is Python's reference manual.
        tokenizer: That of a loaded model.
        method: A pattern, another method, or text for `fv.parse`. The default is the model's own attention.
        tokens: The input's length. The default is 8,192, or as many as the model takes and the text has.
        rows: The most queries to weigh in each head. The default is all up to 1,448 tokens, and at least 256.
        layer: With `head`, the map that is drawn first. The default is the middle one.
        device: For a model that is not yet loaded. The default is a GPU if there is one.
        dtype: Likewise. The default is float32 on a CPU and the checkpoint's own on a GPU.
        progress: Called with a few words before each slow step.
    """
    loaded = isinstance(model, nn.Module)
    if loaded and (device is not None or dtype is not None):
        raise ValueError("a loaded model is inspected as it is: pass no device or dtype")
    if not loaded and tokenizer is not None:
        raise ValueError("a tokenizer goes with a loaded model: one that is named brings its own")
    chosen = None if method is None else parse(method) if isinstance(method, str) else checked_method(method)
    rows = None if rows is None else whole_number(rows, "rows", 1)

    def find() -> "Checkpoint":
        from foveate.hf.loading import Checkpoint

        found = Checkpoint.of(model, tokenizer) if isinstance(model, nn.Module) else Checkpoint.find(os.fspath(model))
        return replace(found, reads_marks=True)  # prompts hold masks and a chat's marks

    setup = Setup.of(find, text, tokens, device, dtype, fewest=1)
    checkpoint, ids = setup.checkpoint, setup.ids
    config = checkpoint.outline.config.get_text_config()
    check_place(layer, head, config.num_hidden_layers, config.num_attention_heads)
    if chosen is not None:
        checkpoint.check(chosen)

    from foveate.hf.weighing import observe  # it needs transformers

    network = checkpoint.outline if loaded else setup.load(progress).model
    sample = Sample.of(len(ids), rows)
    profiles: list[tuple[Tensor, Tensor]] = []

    def weigh_layer(method: Pattern | Method, call: Call, causal: bool) -> None:
        if call.shape[2:] != (len(ids), len(ids)):
            raise ValueError(f"{checkpoint.name} attends over {call.shape.kv_len:,} slots for {len(ids):,} tokens")
        progress(f"Weighing layer {len(profiles)}")
        profiles.append(profile(method, call, causal, sample))

    not_finite = observe(network, ids, chosen, weigh_layer)
    # Layers may differ in their number of heads.
    maps, figures = (pad_sequence(list(x), batch_first=True, padding_value=torch.nan) for x in zip(*profiles))
    if sample.pool == 1:
        labels = setup.text.tokens(checkpoint.labels, len(ids))
    else:
        starts = [ids[start : start + min(sample.pool, EXCERPT)] for start in range(0, len(ids), sample.pool)]
        labels = [excerpt.strip("\N{REPLACEMENT CHARACTER}") for excerpt in checkpoint.tokenizer.batch_decode(starts)]
    return Inspection(
        model=checkpoint.name,
        text=setup.text.name,
        method=method if method is None or isinstance(method, str) else repr(method),
        tokens=len(ids),
        rows=len(sample.rows),
        pool=sample.pool,
        labels=labels,
        maps=maps,
        measures={measure.name: values for measure, values in zip(MEASURES, figures.unbind(2))},
        not_finite_layer=not_finite[0] if not_finite else None,
        not_finite_module=not_finite[1] if not_finite else None,
    ).at(layer, head)
