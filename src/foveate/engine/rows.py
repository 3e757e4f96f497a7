"""The softmax weights of a few rows, spelled out. Nothing here has gradients."""

import torch
from torch import Tensor

from foveate.kernels.scoring import Bias, Scoring, capped, hiding_level, share_of
from foveate.kernels.tensors import wide


def dot_products(q: Tensor, k: Tensor) -> Tensor:
    """`(batch, heads, rows, kv_len)`, in float32 or wider."""
    q, k = q.to(wide(q.dtype)), k.to(wide(q.dtype))
    return (q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT).view(*q.shape[:3], -1)


def softmax_rows(products: Tensor, rows: Tensor, visible: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The weights, and the `(batch, heads, rows, 1)` lse. It overwrites `products`."""
    scores = capped(products.mul_(scoring.scale), scoring.softcap)
    if scoring.bias is not None:
        scores += _bias_of(rows, scoring.bias)
    peak = scores.masked_fill_(~visible, -torch.inf).amax(3, keepdim=True)
    is_tensor = scoring.bias is not None and scoring.bias.keys is None
    weights, is_empty = scores.softmax(3), peak <= (hiding_level(peak.dtype) if is_tensor else -torch.inf)
    lse = (peak - weights.amax(3, keepdim=True).log()).masked_fill_(is_empty, -torch.inf)
    if not scores.is_cpu or is_empty.any():
        weights.masked_fill_(is_empty, 0)
    if scoring.sink_logits is None:
        return weights, lse
    total = torch.logaddexp(lse, scoring.sink_logits[:, None, None])
    return weights.mul_(share_of(lse, total)), total


def _bias_of(rows: Tensor, bias: Bias) -> Tensor:
    values, queries, keys = bias
    if queries is None or keys is None:
        return values[:, :, rows % values.shape[2]]
    differences = keys[:, None] - queries[:, rows, None]
    if values.ndim == 1:
        return -values[:, None, None] * differences.abs()[:, None]
    return values[:, differences.clamp_(0, values.shape[1] - 1)].transpose(0, 1)
