"""What each self-attention layer is given, out of what the caller asked for."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from foveate.hf.calls import check_causal
from foveate.hf.identity import check_made_for
from foveate.hf.layers import is_causal, is_local, self_attention_layers
from foveate.methods.base import Method, checked_method
from foveate.patterns import Full, Pattern
from foveate.policy import Policy

Choice = Pattern | Method | None


def placements(model: nn.Module, choice: Choice | Sequence[Choice] | Policy) -> dict[nn.Module, Pattern | Method]:
    """Each layer's method. The model is not changed, so a refusal leaves it as it was."""
    if isinstance(choice, Policy):
        check_made_for(choice, model)
        choice = choice.methods()
    layers = self_attention_layers(model)
    listed: Sequence[Any] = choice if isinstance(choice, list | tuple) else [choice] * len(layers)
    if len(listed) != len(layers):
        raise ValueError(f"{type(model).__name__} has {len(layers)} self-attention layers, not {len(listed)}")
    placed, equals = {}, dict[Pattern | Method, Pattern | Method]()
    for layer, one in zip(layers, listed):
        # Layers with the very same pattern share what they work out.
        placed[layer] = equals.setdefault(own := _for_layer(checked_method(one), layer), own)
    asked = [one for one in listed if isinstance(one, Method)]
    if asked and not any(isinstance(one, Method) for one in placed.values()):
        problem = f"{asked[0]!r} changes nothing in {type(model).__name__}: it leaves layers with a window as they are"
        warnings.warn(problem, stacklevel=3)
    return placed


def layer_methods(model: nn.Module) -> nn.ModuleDict:
    """The layers' own copies of their methods, by the layer's number. Patterns have no weights, and are left out."""
    held = (getattr(layer, "foveate_method", None) for layer in self_attention_layers(model))
    return nn.ModuleDict({str(number): one for number, one in enumerate(held) if isinstance(one, Method)})


@torch.inference_mode(False)
def _for_layer(method: Pattern | Method, layer: nn.Module) -> Pattern | Method:
    if isinstance(method, Pattern):
        return method
    if is_causal(layer):
        check_causal(method, layer)
    if is_local(layer):
        return Full()
    own = copy.deepcopy(method).train(layer.training)
    for module in own.modules():
        # Or resizing the model's embeddings would initialise the layers inside a feature map again.
        module._is_hf_initialized = True  # type: ignore[assignment]
    weight = next(layer.parameters(), None)
    return own if weight is None else own.to(weight.device)
