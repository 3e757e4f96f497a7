"""Full and plain causal attention, where PyTorch's own kernels are the fastest."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveate.kernels import Scoring
from foveate.kernels.calibration import HEADS, setting
from foveate.kernels.cpu import fused, onednn
from foveate.patterns import Causal, Full, Pattern
from foveate.planning import Packing

# The length from which our tiles beat SDPA, if any. On a CPU it multiplies with MKL, so they do where oneDNN is faster.
TILES_FROM = {"cpu": 512 if onednn.SUITS_PROCESSOR else None, "cuda": None}


def serves(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, packing: Packing, scoring: Scoring) -> bool:
    """Whether SDPA computes this very call with a fused kernel. Its fall-back would take quadratic memory."""
    (_, _, q_len, size), kv_len = q.shape, k.shape[2]
    # SDPA aligns a causal mask with the first key, not the last.
    if not (type(pattern) is Full or (type(pattern) is Causal and q_len in (1, kv_len))):
        return False
    if any([part is not None for part in (*packing, scoring.softcap, scoring.sink_logits, scoring.seed)]):  # noqa: C419
        return False
    if scoring.bias is not None and not (type(pattern) is Full and _takes_as_mask(scoring.bias.values, q, kv_len)):
        return False
    if scoring.is_additive:
        return False
    if size != v.shape[3] or q.numel() == 0 or kv_len == 0 or scoring.scale <= 0 or not _flash_is_enabled():
        return False
    if not q.is_cuda:
        return q.is_cpu and not _is_outrun(q, kv_len)
    # Its backward pass adds with atomics, and below sm90 lacks the largest heads.
    return (
        q.dtype != torch.float32
        and size % 8 == 0
        and size <= 192
        and max(q.shape[:2]) < 2**16
        and torch.cuda.get_device_capability(q.device)[0] >= 8
        and not torch.are_deterministic_algorithms_enabled()
        and not _is_outrun(q, kv_len)
    )


def attend(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, scoring: Scoring) -> Tensor:
    """With dropout, or a bias that needs its gradient, SDPA takes quadratic memory."""
    (batch, heads, q_len, size), scale, dropout = q.shape, scoring.scale, scoring.dropout_p
    mask = None if scoring.bias is None else scoring.bias.values
    if mask is not None and mask.requires_grad and not torch.is_grad_enabled():
        mask = mask.detach()
    if q_len == 1 and heads != k.shape[1] and q.is_cpu and (mask is None or mask.shape[1] == 1):
        # A group's heads share one read of the keys.
        rows = q.reshape(batch, k.shape[1], -1, size)
        return scaled_dot_product_attention(rows, k, v, mask, dropout, scale=scale).reshape(q.shape)
    # Under `torch.compile` a comparison of sizes is symbolic, and SDPA wants a plain bool.
    is_causal = True if type(pattern) is Causal and q_len > 1 else False  # noqa: SIM210
    is_grouped = True if heads != k.shape[1] else False  # noqa: SIM210
    return scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped)


def _takes_as_mask(bias: Tensor, q: Tensor, kv_len: int) -> bool:
    """The fused kernel gives a mask no gradient, and one of another form would be copied."""
    is_fixed = not (bias.requires_grad and torch.is_grad_enabled())
    has_rows = bias.ndim == 4 and bias.shape[3] == kv_len and bias.stride(3) == 1
    return q.is_cpu and bias.dtype == q.dtype and is_fixed and has_rows


def _is_outrun(q: Tensor, kv_len: int) -> bool:
    """Whether a call is large enough for our tiles to win, and like those on which that was measured."""
    (batch, heads, q_len, size), device = q.shape, q.device
    length = setting(device, "tiles-from", TILES_FROM[device.type])
    if length is None or min(q_len, kv_len) < length // 2 or batch * heads * q_len * kv_len < HEADS * length**2:
        return False
    if q.is_cuda:
        return size == 64 or size == 128
    return size >= 32 and q.dtype != torch.float64 and not fused.has_matrix_unit(q.dtype) and onednn.is_enabled()


def _flash_is_enabled() -> bool:
    return torch._C._get_flash_sdp_enabled()
