"""A step of generation on the CPU under the model's own mask. That mask is one row, which costs less than a plan."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveate.kernels import Scoring
from foveate.patterns import Full, Pattern
from foveate.planning import Packing


def row_mask(q: Tensor, k: Tensor, pattern: Pattern, packing: Packing) -> Tensor | None:
    """`(batch or 1, 1, 1, kv_len)` to add to the scores, or None for any other kind of call."""
    if q.shape[2] != 1 or not q.is_cpu or not isinstance(pattern, Full) or packing.documents is not None:
        return None
    seen = packing.key_mask
    if packing.key_ranges is not None:
        slots, (start, stop) = torch.arange(k.shape[2]), packing.key_ranges
        within = (slots >= start) & (slots < stop)
        seen = within if seen is None else seen & within
    return None if seen is None else torch.where(seen, 0.0, -torch.inf).to(q.dtype)[:, None, None]


def attend(q: Tensor, k: Tensor, v: Tensor, row: Tensor, scoring: Scoring) -> Tensor | None:
    """None where the engine has to step in."""
    if scoring.softcap is not None or scoring.sink_logits is not None or scoring.seed is not None:
        return None
    batch, heads, _, size = q.shape
    # A group's heads share one read of the keys.
    out = scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, size), k, v, row, scale=scoring.scale)
    # A mask does not stop NaN in padding or in unused slots.
    return None if math.isnan(out.sum().item()) else out.reshape(batch, heads, 1, -1)
