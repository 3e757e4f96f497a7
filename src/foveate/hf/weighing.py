"""One pass of a model, in which each layer's call is shown to an observer. The model itself is not touched."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from foveate.hf.attention import spelled_out
from foveate.hf.heads import SplitModel
from foveate.hf.layers import block_paths, self_attention_layers
from foveate.hf.switching import NAME, apply
from foveate.hf.watching import around_attention
from foveate.methods.base import Call, Method
from foveate.patterns import Pattern

Observer = Callable[[Pattern | Method, Call, bool], None]  # takes what `spelled_out` returns
_TABLES = frozenset({"_modules", "_parameters", "_buffers"})


def observe(
    model: PreTrainedModel, ids: list[int], method: Pattern | Method | None, observer: Observer
) -> tuple[int, str] | None:
    """Return the number and the path of the first layer whose output is not finite, if there is one.

    Without `method`, a model that is already switched keeps its methods.
    """
    twin = _twin(model.base_model).eval()
    split = SplitModel(twin)  # type: ignore[arg-type]
    # Through foveate the pass needs no L x L matrix, whichever attention the model was loaded with.
    if method is not None or model.config._attn_implementation != NAME:
        apply(twin, method)
    layers, calls = self_attention_layers(twin), 0
    outputs: list[tuple[int, str, Tensor]] = []

    def attend(call: partial[Any]) -> Any:
        nonlocal calls
        result = call()
        if call.args[0] in layers:
            observer(*spelled_out(*call.args, **call.keywords))
            calls += 1
        return result

    def note(path: str, block: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append((calls - 1, path, tree_leaves(output)[0].isfinite().all()))

    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    for path in block_paths(twin):
        twin.get_submodule(path).register_forward_hook(partial(note, prefix + path))
    with torch.no_grad(), around_attention(attend):
        split.hidden_states(torch.tensor(ids, device=model.device))
    return next(((number, path) for number, path, is_finite in outputs if not is_finite), None)


def _twin(model: nn.Module) -> nn.Module:
    """A copy of the modules that shares their tensors, and whatever objects their hooks belong to."""
    shared: list[Any] = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                shared += value.values()
            elif name not in _TABLES:
                shared += [x for x in tree_leaves(value) if isinstance(x, Tensor)]
    return copy.deepcopy(model, {id(x): x for x in shared})
