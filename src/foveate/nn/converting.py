"""Weights from PyTorch's layers, and for fewer key heads."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def rename_multihead(module: nn.Module, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    """Before a layer loads: give the weights of a `torch.nn.MultiheadAttention` their names here."""
    for kind in ("weight", "bias"):
        if (joined := state.pop(f"{prefix}in_proj_{kind}", None)) is not None:
            # Copies, since with `assign=True` they become the parameters, which safetensors refuses to save as views.
            state.update({f"{prefix}{name}_proj.{kind}": x.clone() for name, x in zip("qkv", joined.chunk(3))})
    names = {f"{name}_proj_weight": f"{name}_proj.weight" for name in "qkv"}
    for old, new in (names | {"out_proj.weight": "o_proj.weight", "out_proj.bias": "o_proj.bias"}).items():
        if prefix + old in state:
            state[prefix + new] = state.pop(prefix + old)


def multihead_options(source: nn.MultiheadAttention) -> dict[str, Any]:
    """The arguments of the `Attention` that takes its weights."""
    if not isinstance(source, nn.MultiheadAttention):
        raise TypeError(f"from_torch takes a torch.nn.MultiheadAttention, not {type(source).__name__}")
    if source.bias_k is not None or source.add_zero_attn or source.kdim != source.vdim:
        raise ValueError("a MultiheadAttention with add_bias_kv, add_zero_attn or kdim != vdim has no equal here")
    weight = source.out_proj.weight
    sizes = {"dim": source.embed_dim, "heads": source.num_heads, "context_dim": source.kdim}
    return sizes | {
        "dropout": source.dropout,
        "bias": source.in_proj_bias is not None,
        "device": weight.device,
        "dtype": weight.dtype,
    }


def block_options(source: Any) -> dict[str, Any]:
    """Likewise for a `TransformerEncoderLayer` or `TransformerDecoderLayer`."""
    options = multihead_options(source.self_attn)
    del options["context_dim"]
    return options | {
        "hidden": source.linear1.out_features,
        "activation": copy.deepcopy(source.activation),
        "norm_first": source.norm_first,
        "eps": source.norm1.eps,
        "dropout": source.dropout.p,
        "attention_dropout": source.self_attn.dropout,
    }


def take_weights(module: nn.Module, source: nn.Module) -> None:
    """What the source lacks, such as a method's weights, stays as it is."""
    if unknown := module.load_state_dict(source.state_dict(), strict=False).unexpected_keys:
        raise ValueError(f"{type(module).__name__} has no place for the weights {', '.join(unknown)}")
    module.train(source.training)


def pool_heads(projection: nn.Linear, heads: int, size: int) -> None:
    """Replace each group of neighbouring heads by its mean (Ainslie et al., 2023)."""
    projection.out_features = heads * size
    for name, x in list(projection.named_parameters(recurse=False)):
        with torch.no_grad():
            pooled = x.unflatten(0, (heads, -1, size)).mean(1).flatten(0, 1)
        setattr(projection, name, nn.Parameter(pooled, x.requires_grad))
