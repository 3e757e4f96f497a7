"""Switch a model's attention to foveate, and back."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import nn
from transformers import PreTrainedConfig

from foveate.hf import buckets
from foveate.hf.layers import check_switchable, leaves_causality_to_kernel, parts, self_attention_layers
from foveate.hf.placing import Choice, placements
from foveate.policy import Policy

NAME = "foveate"
_KEPT_MANAGER = "_cached_continuous_batching_manager"  # its blocks hold keys that the earlier attention made
_OF_A_SWITCH = "foveate_method", "foveate_call", "foveate_two_way", _KEPT_MANAGER
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Before:
    """A model's earlier implementation. Unpickling this imports `foveate.hf`, which a switched model needs."""

    implementation: str | None = None  # None for the default


def apply(model: Model, method: Choice | Sequence[Choice] | Policy = None) -> Model:
    """Switch a transformers model to foveate in place, and return it. A second call replaces the first.

    Args:
        model: A transformers model, or a module that wraps one. If it cannot be switched, it is left as it was.
        method: For every self-attention layer, or a list or a `fv.Policy` with one for each. A pattern is intersected
            with the model's own mask. Of any other method, each layer without a window gets its own copy, whose
            weights join the model's. None keeps the model's own masks and results.
    """
    check_switchable(model)
    methods, two_way = placements(model, method), _two_way_layers(model)

    for part in parts(model):
        current = part.config._attn_implementation
        vars(part)["foveate_before"] = _before(part) if current == NAME else Before(current)
    for config in _own_configs(model):
        config._attn_implementation_internal = NAME
    _forget(model, *_OF_A_SWITCH)
    for layer, one in methods.items():
        layer.foveate_method = one  # type: ignore[assignment]
    for layer in two_way:
        vars(layer)["foveate_two_way"] = True
    buckets.attach(model)
    return model


def remove(model: Model) -> Model:
    """Give a model its earlier attention back, or its default if it was loaded with foveate's, and return it."""
    switched = [part for part in parts(model) if part.config._attn_implementation == NAME]
    if switched:
        _own_configs(model)
    # Outer parts come first, so each config is left with the choice of the innermost part that reads it.
    for part in switched:
        implementation = _before(part).implementation or part.get_correct_attn_implementation(None)
        for _, _, config in _held_configs(part):
            config._attn_implementation_internal = implementation
    _forget(model, "foveate_before", *_OF_A_SWITCH)
    buckets.detach(model)
    return model


def _two_way_layers(model: nn.Module) -> list[nn.Module]:
    """Those that see later tokens only because their implementation takes no mask. They must go on doing so."""
    found = []
    for layer in filter(leaves_causality_to_kernel, self_attention_layers(model)):
        current = layer.config._attn_implementation  # type: ignore[union-attr]
        if "flash" in str(current):
            raise ValueError(
                f"{type(model).__name__} cannot be switched to foveate: under {current} its layers ignore its causal "
                "mask, so load it with sdpa or eager attention"
            )
        if current == "sdpa" or (current == NAME and "foveate_two_way" in vars(layer)):
            found.append(layer)
    return found


def _before(part: nn.Module) -> Before:
    return vars(part).get("foveate_before", Before())


def _own_configs(model: nn.Module) -> list[PreTrainedConfig]:
    """Give the model copies of its configs. They name the implementation, and another model may share them."""
    held = _held_configs(model)
    copies = copy.deepcopy([config for _, _, config in held])
    for (module, name, _), config in zip(held, copies):
        setattr(module, name, config)
    return copies


def _held_configs(model: nn.Module) -> list[tuple[nn.Module, str, PreTrainedConfig]]:
    return [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, PreTrainedConfig)
    ]


def _forget(model: nn.Module, *names: str) -> None:
    for module in list(model.modules()):
        for name in names:
            if name in vars(module) or name in module._modules:
                delattr(module, name)
