"""T5's bucketed position bias, as a table in place of a `(1, heads, q_len, kv_len)` tensor.

The first layer of a stack makes the bias unless it is handed one, and the stack passes it on to the others. So a hook
hands that layer the table. It travels as a plain tensor, since reentrant checkpointing follows nothing else.
"""

from typing import Any

from torch import Tensor, nn

from foveate.biases import RelativeBias
from foveate.hf.masks import FEW_PAIRS, ModelMask

# Their stacks never look into the bias.
_LAYERS = frozenset({"T5Attention", "MT5Attention"})
FEW_QUERIES = 64  # up to here the tensor is small, and making it once is faster than reading a table in every layer


def attach(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__ in _LAYERS and not layer.layer_idx and "foveate_hook" not in vars(layer):
            vars(layer)["foveate_hook"] = layer.register_forward_pre_hook(_supply_table, with_kwargs=True)


def detach(model: nn.Module) -> None:
    for layer in model.modules():
        if hook := vars(layer).pop("foveate_hook", None):
            hook.remove()


def received(layer: nn.Module, position_bias: Tensor | None) -> RelativeBias | Tensor | None:
    """What a layer's `position_bias` stands for."""
    if position_bias is None or position_bias.ndim != 2 or type(layer).__name__ not in _LAYERS:
        return position_bias
    return RelativeBias(position_bias) if position_bias.numel() else None


def _supply_table(layer: Any, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    # Any other mask is for another implementation, or does not tell where the queries lie in a cache.
    if named.get("position_bias") is not None or not isinstance(named.get("mask"), ModelMask):
        return None
    if not layer.has_relative_attention_bias:
        # Cross-attention would make a dense tensor of zeros.
        return args, named | {"position_bias": args[0].new_empty(0, 0)}
    q_len, kv_len = named["mask"].shape[2:]
    if q_len <= FEW_QUERIES or (args[0].is_cpu and q_len * kv_len <= FEW_PAIRS):
        return None
    # All farther keys share the last bucket, so the table is the bias of one query with this many on each side.
    reach = layer.relative_attention_max_distance
    table = layer.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0]
    return args, named | {"position_bias": table.contiguous()}
