"""A step through PyTorch's fused CPU kernel. The operators are private, so only this file names them."""

import torch
from torch import Tensor

from foveate.kernels.scoring import Scoring

_forward = torch._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_capabilities = torch.cpu.get_capabilities()
_NATIVE = {torch.bfloat16: _capabilities.get("amx_bf16"), torch.float16: _capabilities.get("amx_fp16")}


def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether the kernel multiplies half precision faster than products in float32 would."""
    return bool(_NATIVE.get(dtype))


def serves(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    is_plain = scoring.softcap is None and scoring.seed is None and not scoring.is_additive
    return q.is_cpu and q.shape[3] == v.shape[3] and is_plain


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, empty: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    batch, heads, rows, size = q.shape
    if rows == 1 and heads != k.shape[1] and (mask is None or mask.shape[1] == 1):
        # A group's heads share one read of the keys.
        out, lse = _forward(q.reshape(batch, k.shape[1], -1, size), k, v, attn_mask=mask, scale=scale)
        out, lse = out.reshape(q.shape), lse.reshape(batch, heads, 1)
    else:
        out, lse = _forward(q, k, v, attn_mask=mask, scale=scale)
    # The kernel gives a row with no key an lse of 0.
    return out, lse if empty is None else lse.masked_fill_(empty, -torch.inf)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    return _backward(d_out, q, k, v, out, lse.squeeze(-1), 0.0, False, attn_mask=mask, scale=scale)
