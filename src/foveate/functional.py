"""The public functions on tensors."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from foveate import engine
from foveate.engine.arguments import Documents, checked_inputs, checked_packing, checked_scoring
from foveate.engine.biasing import AnyBias, checked_bias
from foveate.kernels.tensors import wide
from foveate.methods.base import Call, Method, Result, checked_method, is_free_to_read, run
from foveate.methods.linear import Linear
from foveate.patterns import Full, Pattern


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, method: Pattern | Method | None = ..., *, key_mask: Tensor | None = ...,
    documents: Documents | None = ..., bias: AnyBias | None = ..., scale: float | None = ...,
    softcap: float | None = ..., sink_logits: Tensor | None = ..., dropout_p: float = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, method: Pattern | Method | None = ..., *, key_mask: Tensor | None = ...,
    documents: Documents | None = ..., bias: AnyBias | None = ..., scale: float | None = ...,
    softcap: float | None = ..., sink_logits: Tensor | None = ..., dropout_p: float = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    method: Pattern | Method | None = None,
    *,
    key_mask: Tensor | None = None,
    documents: Documents | None = None,
    bias: AnyBias | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the pairs that a pattern sees, or the attention of another method.

    Queries are the last positions: row `r` sits at `r + kv_len - q_len`. A padded or packed sequence gets the result
    that it would get alone, and a row with no key gives zeros.

    Args:
        q: `(batch, heads, q_len, size)`.
        k: `(batch, kv_heads, kv_len, size)`, where `kv_heads` divides `heads`.
        v: `(batch, kv_heads, kv_len, value_size)`.
        method: A pattern, such as `Causal() & Window(1023, 0)`, or a method such as `Linear(causal=True)`, which
            refuses the options that it cannot honour. None is full attention.
        key_mask: `(batch, kv_len)`, bool or 0/1. True marks a real token.
        documents: `(batch, kv_len)` integers; a new document starts wherever the value changes. For packed
            cross-attention, a pair (the queries', the keys'), matched in order.
        bias: Added to the scores: `ALiBi`, `RelativeBias`, or a float tensor that broadcasts to
            `(batch, heads, q_len, kv_len)`. Tables and tensors get gradients.
        scale: Multiplies `q·k`. The default is `size ** -0.5`.
        softcap: Makes the score `softcap * tanh(scale * q·k / softcap) + bias`.
        sink_logits: `(heads,)` logits that join the softmax denominator only.
        dropout_p: The share of weights to drop, drawn from PyTorch's generator.
        return_lse: Also return the `(batch, heads, q_len)` natural log-sum-exp, in float32 or wider.

    Returns:
        `(batch, heads, q_len, value_size)`, or that and the log-sum-exp.
    """
    q, k, v = checked_inputs(q, k, v)
    packing = checked_packing(q, k, key_mask, documents)
    scoring = checked_scoring(q, scale, softcap, sink_logits, dropout_p)
    if bias is not None:
        scoring = scoring._replace(bias=checked_bias(bias, q, k, packing))
    method = checked_method(method)
    if isinstance(method, Pattern):
        out, lse = engine.attend(q, k, v, method, packing, scoring, needs_lse=return_lse)
    else:
        options = {"bias": bias, "scale": scale, "softcap": softcap, "sink_logits": sink_logits}
        options |= {"dropout_p": dropout_p or None, "return_lse": return_lse or None}
        method.check_options([name for name, value in options.items() if value is not None])
        out, lse = run(method, Call(q, k, v, packing, scoring, Full(), return_lse))
    # With gradients, one document's NaN spoils the shared weights anyway.
    if documents is not None and is_free_to_read(out) and not out.requires_grad and out.sum().isnan():
        out, lse = _confined(method, Call(q, k, v, packing, scoring, Full(), return_lse), out, lse)
    return (out, lse) if return_lse and lse is not None else out


def _confined(method: Pattern | Method, call: Call, out: Tensor, lse: Tensor | None) -> Result:
    """Give back the documents that only share a tile or a state with an infinity or NaN: zero times that is NaN."""
    has_own_queries = call.packing.query_documents is not None or call.q.shape[2] != call.k.shape[2]
    inputs = {"k": call.k, "v": call.v} | ({} if has_own_queries else {"q": call.q})
    is_bad = ~torch.stack([x.isfinite().all((1, 3), keepdim=True) for x in inputs.values()]).all(0)
    q, k = (x.new_zeros(len(x), 1, x.shape[2], 1, dtype=torch.float32) for x in (call.q, call.k))
    # With equal weights, each query gets the share of its own document's tokens that are bad.
    is_spoiled = run(Linear(causal=False), call._replace(q=q, k=k, v=is_bad.float()))[0] > 0
    cleaned: dict[str, Any] = {name: x.masked_fill(is_bad, 0) for name, x in inputs.items()}
    clean, clean_lse = run(method, call._replace(**cleaned))
    lse = None if lse is None or clean_lse is None else lse.where(is_spoiled[..., 0], clean_lse)
    return out.where(is_spoiled, clean), lse


def merge(*results: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Join the `(out, lse)` of the same queries over disjoint keys into the `(out, lse)` over all of them."""
    if not results or not all(
        isinstance(x, tuple | list) and list(map(torch.is_tensor, x)) == [True, True] for x in results
    ):
        raise TypeError("merge takes one or more (out, lse) pairs, as attention(..., return_lse=True) returns them")
    shape, dtype = results[0][0].shape, results[0][0].dtype
    for out, lse in results:
        if out.shape != shape or lse.shape != shape[:-1]:
            raise ValueError(
                f"merge needs every out to be {tuple(shape)} and every lse {tuple(shape[:-1])}, "
                f"not {tuple(out.shape)} and {tuple(lse.shape)}"
            )
    lses = torch.stack([lse.to(wide(lse.dtype)) for _, lse in results])
    # A row with no key anywhere would have NaN for its shares and gradients.
    empty = (lses == -torch.inf).all(0)
    total = lses.masked_fill(empty, 0).logsumexp(0)
    parts = [out * share for (out, _), share in zip(results, (lses - total).exp().unsqueeze(-1))]
    return sum(parts[1:], parts[0]).to(dtype), total.masked_fill(empty, -torch.inf)


@overload
def documents_from_cu_seqlens(cu_seqlens: Tensor, *, length: int | None = ...) -> Tensor: ...
@overload
def documents_from_cu_seqlens(cu_seqlens: Tensor, cu_seqlens_k: Tensor) -> tuple[Tensor, Tensor]: ...
def documents_from_cu_seqlens(
    cu_seqlens: Tensor, cu_seqlens_k: Tensor | None = None, *, length: int | None = None
) -> Documents:
    """The `(1, length)` `documents` for flash-attn's cumulative lengths, or the pair for its queries' and keys'.

    Without `length`, the offsets are checked and the last one is the length. With it, nothing is read from the device,
    and slots past the last offset form one more document.
    """
    if cu_seqlens.ndim != 1 or len(cu_seqlens) == 0 or cu_seqlens.is_floating_point():
        raise ValueError(
            f"cu_seqlens must be integers along one axis, not {cu_seqlens.dtype} {tuple(cu_seqlens.shape)}"
        )
    if cu_seqlens_k is not None:
        if length is not None:
            raise ValueError("length applies to one cu_seqlens, not to a pair")
        # Documents are matched in order, and an empty one leaves no trace in them.
        if not torch.equal(cu_seqlens.diff() == 0, cu_seqlens_k.diff() == 0):
            raise ValueError("both cu_seqlens must list the same sequences, and none may be empty on one side only")
        return documents_from_cu_seqlens(cu_seqlens), documents_from_cu_seqlens(cu_seqlens_k)
    if length is None:
        if cu_seqlens[0] != 0 or (cu_seqlens.diff() < 0).any():
            raise ValueError("cu_seqlens must start at 0 and never fall")
        length = int(cu_seqlens[-1])
    return torch.bucketize(torch.arange(length, device=cu_seqlens.device), cu_seqlens[1:].contiguous(), right=True)[
        None
    ]
