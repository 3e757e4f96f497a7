"""One more key stands for all that a tile has dropped.

Under any weights `p` on the dropped keys, `log Σ exp(q·k_j) >= q·Σ p_j k_j + entropy(p)`, with equality for their own
softmax. So with the centroid's softmax as `p`, the mean key is exact for the centroid, and too light for other queries.
"""

import math

import torch
from torch import Tensor

from foveate.kernels.picking import HIDDEN, Tiles
from foveate.kernels.scoring import Scoring, capped
from foveate.kernels.tensors import wide
from foveate.methods.adaptive.rows import Rows, by_tile, tile_views

SAMPLES = 1024  # dropped keys are many and light, so about this many slots stand for all


def stride_for(kv_len: int) -> int:
    """It is odd, so that it does not follow the rows of an image."""
    return kv_len // SAMPLES | 1


def remainder_of(k: Tensor, dropped: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
    """Each `(batch, heads, tiles, ...)`: `p` on the sampled slots, the mean key, and the entropy."""
    stride, shape, k = stride_for(k.shape[2]), dropped.shape[:3], _sampled(k)
    centroids = tiles.centroids.to(k.dtype).reshape(*k.shape[:2], -1, k.shape[3])
    scores = (centroids @ k.mT).add_((~dropped).view(*centroids.shape[:3], -1), alpha=HIDDEN)
    shares = scores.softmax(3)
    key = shares @ k
    entropy = scores.amax(3) - shares.amax(3).log() - torch.linalg.vecdot(centroids, key) + math.log(stride)
    return (
        shares.view(*shape, -1),
        key.view(*shape, -1),
        entropy.where(entropy > HIDDEN / 2, -torch.inf).view(*shape, 1),
    )


def _sampled(x: Tensor) -> Tensor:
    # A weight of zero would not keep one document's infinity from the others.
    return x[:, :, :: stride_for(x.shape[2])].to(wide(x.dtype)).nan_to_num(0, 0, 0)


def add_remainder(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, dropped: Tensor, tiles: Tiles, rows: Rows,
    scoring: Scoring,
) -> None:  # fmt: skip
    """Change `out` and `lse` in place. `dropped` marks the sampled slots that each tile has left out."""
    shares, key, entropy = remainder_of(k, dropped, tiles)
    value = shares.view(*v.shape[:2], -1, shares.shape[3]) @ _sampled(v)
    key, value = key[..., None].to(q.dtype), value.view(*shares.shape[:3], 1, -1).to(out.dtype)
    applies = sees_all_others(tiles, rows)

    first = 0
    for queries, outs, lses in zip(*map(tile_views, (q, out, lse))):
        run, height = slice(first, first := first + queries.shape[2]), queries.shape[3]
        logits = (queries @ key[:, :, run])[..., 0].to(lse.dtype) * scoring.scale
        logits = (capped(logits, scoring.softcap) + entropy[:, :, run]).where(
            applies[:, None, run, :height], -torch.inf
        )
        lses.copy_(torch.logaddexp(lses, logits))
        outs.lerp_(value[:, :, run], (logits - lses).exp_().nan_to_num_()[..., None].to(out.dtype))


def sees_all_others(tiles: Tiles, rows: Rows) -> Tensor:
    """The rows that may see every key that their tile can drop. Those of a tile's other documents do not."""
    (first, last), (own_first, own_last) = (x[..., None].unbind(2) for x in (tiles.hulls, tiles.owns))
    start, stop = by_tile(rows.start), by_tile(rows.stop)
    return (start < stop) & ((start <= first) | (own_first <= first)) & ((stop >= last) | (own_last >= last))
