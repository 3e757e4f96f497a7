"""One more key stands for all that a tile has dropped.

Under any weights `p` on the dropped keys, `log Σ exp(q·k_j) >= q·Σ p_j k_j + entropy(p)`, with equality for their own
softmax. So with the centroid's softmax as `p`, the mean key is exact for the centroid, and too light for other queries.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.picking import HIDDEN, Tiles
from foveate.kernels.scoring import Scoring, capped
from foveate.kernels.tensors import wide
from foveate.methods.adaptive.rows import Rows, by_tile, tile_views

SAMPLES = 1024  # dropped keys are many and light, so about this many slots stand for all


class Remainder(NamedTuple):
    """Tensors are `(batch, heads, tiles, ...)`."""

    key: Tensor
    value: Tensor
    entropy: Tensor


def stride_for(kv_len: int) -> int:
    """It is odd, so that it does not follow the rows of an image."""
    return kv_len // SAMPLES | 1


def remainder_of(k: Tensor, v: Tensor, dropped: Tensor, tiles: Tiles) -> tuple[Tensor, Remainder]:
    """`p` on the sampled slots, and the key that follows. `dropped` marks those that each tile has left out."""
    stride, shape, k = stride_for(k.shape[2]), dropped.shape[:3], _sampled(k)
    centroids = tiles.centroids.to(k.dtype).reshape(*k.shape[:2], -1, k.shape[3])
    scores = (centroids @ k.mT).add_((~dropped).view(*centroids.shape[:3], -1), alpha=HIDDEN)
    shares = scores.softmax(3)
    key, value = shares @ k, shares @ _sampled(v)
    entropy = scores.amax(3) - shares.amax(3).log() - torch.linalg.vecdot(centroids, key) + math.log(stride)
    entropy = entropy.where(entropy > HIDDEN / 2, -torch.inf)
    return shares.view(*shape, -1), Remainder(*(x.view(*shape, -1) for x in (key, value, entropy)))


def _sampled(x: Tensor) -> Tensor:
    # A weight of zero would not keep one document's infinity from the others.
    return x[:, :, :: stride_for(x.shape[2])].to(wide(x.dtype)).nan_to_num(0, 0, 0)


def add_remainder(out: Tensor, lse: Tensor, q: Tensor, remainder: Remainder, applies: Tensor, scoring: Scoring) -> None:
    """Change `out` and `lse` in place, in the rows to which it `applies`."""
    key, value, entropy = remainder
    key, value = key[:, :, :, None].to(q.dtype), value[:, :, :, None].to(out.dtype)
    first = 0
    for queries, outs, lses in zip(*map(tile_views, (q, out, lse))):
        run, height = slice(first, first := first + queries.shape[2]), queries.shape[3]
        logits = (key[:, :, run] @ queries.mT)[:, :, :, 0].to(lse.dtype) * scoring.scale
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
