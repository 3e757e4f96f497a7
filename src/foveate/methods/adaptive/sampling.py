"""What the choice of keys is made from: three vectors for each tile of queries, and two numbers for each key.

Queries that see no key, and padded keys and values, hold zeros here.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate import kernels
from foveate.kernels.picking import Tiles
from foveate.kernels.tensors import wide
from foveate.methods.adaptive.rows import Rows, by_tile, tile_views
from foveate.planning import TILE
from foveate.planning.counting import count_below, take
from foveate.planning.packing import ordinals

SPREAD_PAIRS = 512  # of queries, from which their spread within tiles is estimated
VARIANCE_GAIN = 0.3  # it would be 0.5, and the deviation would not count, if scores were Gaussian


def tiles_of(q: Tensor, rows: Rows, scale: float, span: int) -> Tiles:
    """Of all queries, which are cut into spans of `span` tiles."""
    sums = torch.cat([x.sum(3, dtype=wide(q.dtype)) for x in tile_views(q)], 2)
    centroids = sums * scale / by_tile(rows.pairs > 0).sum(2).clamp(min=1)[:, None, :, None]
    # Probes step through the rows of their tiles, so that no period of the input is always missed. Scouts are central.
    tile = torch.arange(centroids.shape[2], dtype=torch.int32, device=q.device)
    probe, scout = (tile % span * 27 + 13) % TILE, TILE // 2 - 8 + tile % span * 5 % 16
    scout += scout == probe
    picked = (tile * TILE + torch.stack([probe, scout])).clamp(max=q.shape[2] - 1)
    ranges = torch.stack([rows.start[:, picked], rows.stop[:, picked]], 3)
    hulls, owns = rows.hull(rows.start, rows.stop), rows.hull(rows.seat, rows.seat + 1)
    centroids, samples = centroids.to(q.dtype).contiguous(), (q[:, :, picked] * scale).contiguous()
    return Tiles(centroids, samples, ranges, TILE // 2 - scout, hulls, owns)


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
    # A shift of all keys changes no softmax.
    count = k.shape[2] if real is None else real.sum(1).clamp(min=1).view(-1, 1, 1, 1)
    centres = k.sum(2, True, dtype=wide(k.dtype)) / count
    variances = kernels.picker_for(k.device).variances(k, centres, _covariances(q, rows, scale)).clamp_(min=0)
    priors = variances.sqrt().add_(variances, alpha=VARIANCE_GAIN)
    priors.unflatten(1, (k.shape[1], -1)).add_(stakes.clamp(min=1e-30).log_()[:, :, None], alpha=0.5)
    return priors


def _covariances(q: Tensor, rows: Rows, scale: float) -> Tensor:
    """Of each head's scaled queries within a tile. The difference of two varies twice as much as either."""
    length, step = q.shape[2], q.shape[2] // SPREAD_PAIRS | 1
    first = torch.arange(0, length, step, device=q.device)
    second = (first - first % TILE + (first * 5 + first // TILE * 6 + 1) % TILE).clamp(max=length - 1)
    both = ((rows.pairs[:, first] > 0) & (rows.pairs[:, second] > 0))[:, None, :, None]
    spread = (q[:, :, ::step].to(wide(q.dtype)) - q.index_select(2, second)) * both
    return spread.mT @ spread * (scale**2 / 2) / both.sum(2, True).clamp(min=1)
