"""What tells one model from another, whatever its name, head, dtype, device or wrapper."""

import math
from typing import Any

import torch
from torch import nn

from foveate.hf.layers import parts, self_attention_layers
from foveate.policy import Policy

# Not the vocabulary or the longest input, which users change without making it another model.
SIZES = ("model_type", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size")
SAMPLED = 8  # weights in a layer
_PLAIN = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def identity(model: nn.Module, name: str) -> dict[str, Any]:
    """A policy's `model`."""
    layers = self_attention_layers(model)
    samples = [_sample(layers, number) for number in sorted({0, len(layers) // 2, len(layers) - 1})]
    return {"name": name, "architecture": _architecture(model), "weights": list(filter(None, samples))}


def check_made_for(policy: Policy, model: nn.Module) -> None:
    layers = self_attention_layers(model)
    made_for = policy.model or {"name": "another model", "architecture": {}, "weights": []}
    refusal = f"{policy!r} was made for {made_for['name']}"
    for key, found in _architecture(model).items():
        if (expected := made_for["architecture"].get(key, found)) != found:
            raise ValueError(f"{refusal}, whose {key} is {expected!r}, but this model's is {found!r}")
    if len(policy.layers) != len(layers):
        raise ValueError(f"{refusal}, with {len(policy.layers)} self-attention layers, but this one has {len(layers)}")
    for sample in made_for["weights"]:
        # Weights that are quantised, sharded, offloaded or stored in another shape tell nothing.
        found = _sample(layers, sample["layer"] % len(layers))
        if (
            found
            and found["shape"] == list(sample["shape"])
            and not all(map(_rounds_to, found["first"], sample["first"]))
        ):
            raise ValueError(
                f"{refusal}, and this model has other weights: tune again, or apply policy.methods() to use it anyway"
            )


def _architecture(model: nn.Module) -> dict[str, Any]:
    config = parts(model)[0].config.get_text_config()
    return {key: value for key in SIZES if isinstance(value := getattr(config, key, None), str | int)}


def _sample(layers: list[nn.Module], number: int) -> dict[str, Any] | None:
    """The first weights of a layer's first matrix. An adapter's come after those of the matrix that it wraps."""
    weight = next((x for x in layers[number].parameters() if x.ndim == 2), None)
    if type(weight) is not nn.Parameter or weight.is_meta or weight.dtype not in _PLAIN or not weight.numel():
        return None
    first = [float(f"{x:.4g}") for x in weight[0, :SAMPLED].tolist()]
    return {"layer": number, "shape": list(weight.shape), "first": first}


def _rounds_to(first: float, second: float) -> bool:
    """Either may have been through bfloat16, or through float16's subnormals."""
    return math.isclose(first, second, rel_tol=0.01, abs_tol=1e-6)
