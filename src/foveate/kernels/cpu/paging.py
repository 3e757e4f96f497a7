"""Attention to pages with PyTorch's operations."""

import torch
from torch import Tensor

from foveate.kernels.paging import PAGE, Pages, Visits
from foveate.kernels.scoring import Scoring
from foveate.kernels.tensors import wide


def read(pool: Pages, pages: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The `(batch, kv_heads, count * PAGE, size)` keys and values of `(batch, count)` pages."""
    k, v, channels, tokens = (x if x is None else x.index_select(1, pages.flatten()) for x in pool)
    assert k is not None and v is not None
    if channels is not None and tokens is not None:
        tokens = tokens.to(wide(dtype))
        k, v = (k * tokens[..., :1]).mul_(channels[:, :, None]), v * tokens[..., 1:]
    k, v = (x.to(dtype).view(len(x), len(pages), -1, x.shape[3]).transpose(0, 1) for x in (k, v))
    return k, v


def decode(q: Tensor, pool: Pages, visits: Visits, scoring: Scoring) -> tuple[Tensor, Tensor]:
    heads, dtype, kv_heads = q.shape[1], wide(q.dtype), len(pool.keys)
    pages = visits.pages.expand(-1, kv_heads, -1)
    parts = [read(Pages(*(x if x is None else x[h, None] for x in pool)), pages[:, h], dtype) for h in range(kv_heads)]
    k, v = (torch.cat(x, 1).repeat_interleave(heads // kv_heads, 1) for x in zip(*parts))
    seen = (visits.words[..., None] >> torch.arange(PAGE, device=q.device) & 1).flatten(3).bool()
    seen = seen.repeat_interleave(heads // seen.shape[1], 1)
    scores = q.to(dtype) @ k.mT * scoring.scale
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~seen, -torch.inf)
    lse = scores.logsumexp(3)
    lse = lse if scoring.sink_logits is None else torch.logaddexp(lse, scoring.sink_logits[:, None])
    return ((scores - lse[..., None]).exp().where(seen, 0) @ v.where(seen.any(2)[..., None], 0)).to(q.dtype), lse
