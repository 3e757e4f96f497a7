"""What the choice of keys is made from: three vectors for each tile of queries, and two numbers for each key.

Queries that see no key, and padded keys and values, hold zeros here.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.picking import Tiles
from foveate.kernels.tensors import wide
from foveate.methods.adaptive.rows import Rows, by_tile, tile_views
from foveate.planning import TILE
from foveate.planning.counting import count_below, take
from foveate.planning.packing import ordinals

SPREAD_PAIRS = 512  # of queries, from which their spread within tiles is estimated
VARIANCE_GAIN = 0.3  # it would be 0.5, and the deviation would not count, if scores were Gaussian


def tiles_of(q: Tensor, rows: Rows, scale: float) -> Tiles:
    sums = torch.cat([x.sum(3, dtype=wide(q.dtype)) for x in tile_views(q)], 2)
    centroids = sums * scale / by_tile(rows.pairs > 0).sum(2).clamp(min=1)[:, None, :, None]
    # Probes step through the rows of their tiles, so that no period of the input is always missed. Scouts are central.
    tile = torch.arange(centroids.shape[2], dtype=torch.int32, device=q.device)
    probe, scout = (tile * 27 + 13) % TILE, TILE // 2 - 8 + tile * 5 % 16
    scout += scout == probe
    picked = (tile * TILE + torch.stack([probe, scout])).clamp(max=q.shape[2] - 1)
    ranges = torch.stack([rows.start[:, picked], rows.stop[:, picked]], 3)
    hulls, owns = rows.hull(rows.start, rows.stop), rows.hull(rows.seat, rows.seat + 1)
    return Tiles(centroids.to(q.dtype), q[:, :, picked] * scale, ranges, TILE // 2 - scout, hulls, owns)


def stakes_of(v: Tensor, documents: Tensor | None, lengths: Tensor) -> Tensor:
    """The squared size of each value, relative to its document's, so that one with large values starves no other."""
    stakes = torch.linalg.vector_norm(v, dim=3, dtype=wide(v.dtype)).square_().nan_to_num_(0, 0)
    if documents is None:
        return stakes
    numbers, totals = ordinals(documents), pad(stakes.mean(1).cumsum(1), (1, 0))
    sums = take(take(totals, count_below(numbers, v.shape[2])).diff(), numbers)
    return stakes * (lengths / sums).where(sums > 0, 1)[:, None]


def priors_of(q: Tensor, k: Tensor, stakes: Tensor, rows: Rows, real: Tensor | None, scale: float) -> Tensor:
    """What a key gains over its product with a centroid.

    One whose score varies much within tiles is heavy for some queries, however light for their mean. And one with a
    large value costs more when it is dropped.
    """
    (batch, kv_heads, kv_len, size), dtype = k.shape, wide(k.dtype)
    covariances = _covariances(q, rows, scale).unflatten(1, (kv_heads, -1)).movedim(2, 3).flatten(3).contiguous()
    # A shift of all keys changes no softmax.
    centre = k.sum(2, True, dtype=dtype) / (kv_len if real is None else real.sum(1).clamp(min=1).view(-1, 1, 1, 1))
    variances = []
    for part in k.split(512 if k.is_cpu else 16384, 2):
        part = (part - centre).contiguous()
        variances.append((part @ covariances).unflatten(3, (-1, size)).mul_(part.unsqueeze(3)).sum(4).mT)
    variance = torch.cat(variances, 3).clamp_(min=0)
    priors = variance.sqrt().add_(variance, alpha=VARIANCE_GAIN).add_(stakes.clamp(min=1e-30).log_()[:, :, None] / 2)
    return priors.reshape(batch, -1, kv_len)


def _covariances(q: Tensor, rows: Rows, scale: float) -> Tensor:
    """Of each head's scaled queries within a tile. The difference of two varies twice as much as either."""
    length = q.shape[2]
    first = torch.arange(0, length, length // SPREAD_PAIRS | 1, device=q.device)
    second = (first - first % TILE + (first * 5 + first // TILE * 6 + 1) % TILE).clamp(max=length - 1)
    both = ((rows.pairs[:, first] > 0) & (rows.pairs[:, second] > 0))[:, None, :, None]
    spread = (q[:, :, first].to(wide(q.dtype)) - q[:, :, second]) * both
    return spread.mT @ spread * (scale**2 / 2) / both.sum(2, True).clamp(min=1)
