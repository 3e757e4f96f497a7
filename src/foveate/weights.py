"""The attention weights of chosen rows, for any method."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from foveate.engine.arguments import Documents, checked_inputs, checked_packing, checked_scoring
from foveate.engine.biasing import AnyBias, checked_bias
from foveate.kernels.tensors import without_autocast
from foveate.methods import Adaptive
from foveate.methods.base import Call, Method, checked_method, weigh
from foveate.methods.hybrids import Hybrid
from foveate.patterns import Full, Pattern

Rows = Sequence[int] | slice | Tensor


def attention_weights(
    q: Tensor,
    k: Tensor,
    method: Pattern | Method | None = None,
    *,
    rows: Rows,
    v: Tensor | None = None,
    key_mask: Tensor | None = None,
    documents: Documents | None = None,
    bias: AnyBias | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """The weights that some queries give to every key: times the values, they are those rows of `fv.attention`.

    They have no gradient, and a method runs as in eval mode. The other arguments are those of `fv.attention`.

    Args:
        rows: Indices of queries, as a list, range, slice or tensor. Negative ones count from the end.
        v: Only `Adaptive` needs the values, since its choice of keys depends on them.

    Returns:
        `(batch, heads, len(rows), kv_len)`, in the dtype of the attention's output.
    """
    method = checked_method(method)
    if isinstance(method, Method):
        options = {"bias": bias, "scale": scale, "softcap": softcap, "sink_logits": sink_logits}
        method.check_options([name for name, value in options.items() if value is not None])
        if v is None and any(isinstance(part, Adaptive) for part in method.modules()):
            raise ValueError(f"the weights of {method!r} depend on the values: pass v")
    with torch.no_grad():
        q, k, v = checked_inputs(q, k, k if v is None else v)
        indices, packing = _checked_rows(rows, q), checked_packing(q, k, key_mask, documents)
        scoring = checked_scoring(q, scale, softcap, sink_logits, 0)
        if bias is not None:
            scoring = scoring._replace(bias=checked_bias(bias, q, k, packing))
        if 0 in (shape := (*q.shape[:2], len(indices), k.shape[2])):
            return q.new_zeros(shape)
        with without_autocast(q):
            return weigh(_evaluating(method), Call(q, k, v, packing, scoring, Full()), indices).to(q.dtype)


def _checked_rows(rows: Rows, q: Tensor) -> Tensor:
    q_len = q.shape[2]
    rows = range(q_len)[rows] if isinstance(rows, slice) else rows
    problem = "rows must be a list, range, slice or tensor of integers along one axis, such as [0, -1]"
    try:
        indices = torch.as_tensor(rows, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{problem}, not this {type(rows).__name__}") from error
    is_whole = not (indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool)
    if indices.ndim != 1 or (len(indices) and not is_whole):
        raise TypeError(f"{problem}, not {indices.dtype} {tuple(indices.shape)}")
    indices = indices.long()
    if len(outside := indices[(indices < -q_len) | (indices >= q_len)]):
        raise IndexError(f"row {int(outside[0])} is outside the {q_len} queries")
    return indices.where(indices >= 0, indices + q_len).to(q.device)


def _evaluating(module: Any) -> Any:
    """A copy in eval mode that shares the weights, so that it draws no noise, learns nothing and disturbs no thread."""
    if not isinstance(module, torch.nn.Module):
        return module
    parts = {name: _evaluating(part) for name, part in module._modules.items()}
    vars(twin := copy(module)).update(training=False, _modules=parts)
    if isinstance(twin, Hybrid):
        twin.methods = tuple(map(_evaluating, twin.methods))
    return twin
