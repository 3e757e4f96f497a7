"""Linformer (Wang et al., 2020): attention to a few learned mixtures of the keys and values."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from foveate.kernels.tensors import wide, without_autocast
from foveate.methods.base import OPTIONS, Call, Result, weights_shape
from foveate.methods.opaque import Opaque
from foveate.methods.unpacking import by_document, real_tokens, with_finite_padding
from foveate.patterns import Full
from foveate.planning import Packing


class Linformer(Opaque):
    """`softmax(scale * q (E k)ᵀ) F v`, where `E` is `key_projection` and `F` is `value_projection`. Not causal.

    Both are learned `(rank, max_length)` matrices that heads share, and a token's column is its position in its
    document. The position of a query plays no part, so cross-attention works.

    Args:
        max_length: The most real keys that a document may have. Padding does not count.
        rank: How many mixtures each query sees.
    """

    options = OPTIONS - {"bias"}
    positional = False
    settings = ("max_length", "rank", "key_projection", "value_projection")

    def __init__(self, max_length: int, rank: int) -> None:
        super().__init__()
        self.max_length, self.rank = self._count("max_length", max_length), self._count("rank", rank)
        shape = weights_shape(self, self.rank, self.max_length)
        self.key_projection, self.value_projection = nn.Parameter(torch.empty(shape)), nn.Parameter(torch.empty(shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """A mixture of `max_length` independent tokens starts as large as one of them."""
        for projection in (self.key_projection, self.value_projection):
            nn.init.normal_(projection, std=self.max_length**-0.5)

    def extra_repr(self) -> str:
        return f"{self.max_length}, {self.rank}"

    def forward(self, call: Call) -> Result:
        return self.eagerly(call) if call.packing.documents is None else self.opaquely(call)

    def eagerly(self, call: Call) -> Result:
        with without_autocast(call.q):
            return by_document(self._attend, with_finite_padding(call))

    def _attend(self, call: Call) -> Result:
        q, k, v, key_mask = call.q, call.k, call.v, call.packing.key_mask
        self._check_length(k.shape[2], key_mask)
        length, dtype, has_keys = min(k.shape[2], self.max_length), wide(q.dtype), None
        if key_mask is not None:
            k, v = real_tokens([k, v], key_mask, torch.arange(length, device=q.device)[None])
            has_keys = key_mask.any(1, keepdim=True)
        k, v = k.to(dtype), v.to(dtype)
        for_keys, for_values = (x[:, :length].to(q.device, dtype) for x in (self.key_projection, self.value_projection))
        if length < max(k.shape[3], v.shape[3]):
            return _attend_to_few(call._replace(k=k, v=v), for_keys, for_values, has_keys)
        packing = Packing(None if has_keys is None else has_keys.expand(-1, self.rank))
        k, v = (for_keys @ k).to(q.dtype), (for_values @ v).to(q.dtype)
        return call._replace(k=k, v=v, packing=packing).softmax(Full())

    def _check_length(self, slots: int, key_mask: Tensor | None) -> None:
        if slots <= self.max_length:
            return
        problem = f"Linformer has columns for max_length={self.max_length} real keys in a document"
        if key_mask is not None and _cannot_read(key_mask):
            torch._assert_async(key_mask.sum(1).amax() <= self.max_length, f"{problem}, and one has more")
        elif (longest := slots if key_mask is None else int(key_mask.sum(1).amax())) > self.max_length:
            raise ValueError(f"{problem}, but one has {longest}")


def _attend_to_few(call: Call, for_keys: Tensor, for_values: Tensor, has_keys: Tensor | None) -> Result:
    """The same product as `(softmax((q kᵀ) Eᵀ) F) v`, where every sequence attends to the projections themselves.

    Otherwise each of many short documents would hold `rank` keys and values of its own.
    """
    (batch, heads, q_len, size), (_, kv_heads, length, _) = call.q.shape, call.k.shape
    scores = (call.q.to(call.k.dtype).reshape(batch, kv_heads, -1, size) @ call.k.mT).view(batch, heads, q_len, length)
    # The length serves as the head size, and a GPU compiles a kernel for each of those.
    q, k, v = (pad(x, (0, -length % 16)) for x in (scores.transpose(0, 1).flatten(1, 2), for_keys, for_values))
    weights, lse = call._replace(q=q[None], k=k[None, None], v=v[None, None], packing=Packing()).softmax(Full())
    weights = (
        weights[0, :, :, :length].unflatten(1, (batch, q_len)).transpose(0, 1).reshape(batch, kv_heads, -1, length)
    )
    if lse is not None:
        lse, sinks = lse.reshape(heads, batch, q_len).transpose(0, 1), call.scoring.sink_logits
        if has_keys is not None:
            lse = lse.where(has_keys[..., None], -torch.inf if sinks is None else sinks[:, None])
    return (weights @ call.v).view(batch, heads, q_len, -1).to(call.q.dtype), lse


def _cannot_read(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())
