"""Pick keys on NVIDIA GPUs, with no atomics and no wait for the device.

The keys are cut into segments, and a program takes one segment for the tiles of one head. Three kernels grade. Each
takes its own products, which costs less than storing scores. PyTorch joins the few numbers that a segment leaves.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.kernels.picking import LEVELS, Grades, Keys, Picks, Tiles
from foveate.kernels.triton.launcher import launch
from foveate.kernels.triton.picking.forms import variances
from foveate.kernels.triton.picking.listing import Lists, write_lists
from foveate.kernels.triton.picking.probing import Probing, probe
from foveate.kernels.triton.picking.ranking import Ranking, rank
from foveate.kernels.triton.picking.settings import Tiling, period_for, tiling_for
from foveate.kernels.triton.picking.spans import Numbers, Span
from foveate.kernels.triton.picking.surveying import Survey, survey
from foveate.kernels.triton.vectors import vectors_of
from foveate.planning import TILE

__all__ = ["UNIT", "grade", "pick", "variances"]

UNIT = TILE


class Graded(NamedTuple):
    levels: Tensor  # (batch, heads, tiles, kv_len in whole visits) uint8, and unset in a segment that counts no key
    totals: Tensor  # as in `Lists`
    span: Span
    tiling: Tiling


def grade(tiles: Tiles, keys: Keys, softcap: float | None) -> Grades:
    (batch, heads, count, size), (_, kv_heads, kv_len, _) = tiles.centroids.shape, keys.k.shape
    tiling = tiling_for(size, keys.k.dtype)
    segments = -(-kv_len // tiling.segment)
    geometry: list[Any] = [tiles.hulls, tiles.owns, tiles.ranges, keys.real, keys.forced]
    geometry = [x if x is None else x.expand(batch, *x.shape[1:]).contiguous() for x in geometry]
    span = Span._make([heads, heads // kv_heads, count, kv_len, segments, *geometry, softcap and float(softcap)])
    centroids, probes, scouts = (vectors_of(x) for x in (tiles.centroids, *tiles.rows.unbind(2)))
    k, (priors, stakes) = vectors_of(keys.k), (Numbers(x, *x.stride()[:2]) for x in (keys.priors, keys.stakes))

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return keys.k.new_empty(batch, heads, count, *shape, dtype=dtype)

    def walk(kernel: Any, *arguments: tuple[Any, ...]) -> None:
        launch(kernel, batch * heads * segments * -(-count // tiling.height), arguments, tiling, keys.k.device)

    lses = keys.priors.new_empty(2, batch, heads, count, segments)
    found = Survey(lses[0], lses[1], new(segments), new(segments, dtype=torch.int32))
    walk(survey, centroids, scouts, k, priors, span, found)
    lses, (heaviest, segment) = lses.logsumexp(4), found.heaviest.max(3, keepdim=True)
    found = Survey(lses[0], lses[1], heaviest, found.slots.gather(3, segment))
    levels = new(-(-kv_len // tiling.width) * tiling.width, dtype=torch.uint8)
    ranking = Ranking(tiles.scout_shifts.contiguous(), new(segments, LEVELS, dtype=torch.int32))
    walk(rank, centroids, k, vectors_of(levels), priors, span, found, ranking)
    probing = Probing(period_for(kv_len, tiling), new(segments), new(segments, LEVELS), new(segments, LEVELS))
    walk(probe, probes, k, vectors_of(levels), stakes, span, probing)

    totals, shares = ranking.counts.cumsum(3, dtype=torch.int32), probing.lse.softmax(3)[..., None]
    masses, errors = (probing.masses * shares).sum(3), (probing.errors * shares.square()).sum(3)
    return Grades(Graded(levels, totals, span, tiling), totals[:, :, :, -1], masses, errors)


def pick(tiles: Tiles, grades: Grades, counts: Tensor, stride: int, samples: int) -> Picks:
    (levels, totals, span, tiling), counts = grades.levels, counts.contiguous()
    starts = counts.flatten().cumsum(0, dtype=torch.int32).view_as(counts).sub_(counts)
    dropped = counts.new_zeros(*counts.shape, samples, dtype=torch.bool)
    # Only the device knows how long the list is.
    picks = Picks(counts.new_empty(counts.numel() * span.kv_len), starts, torch.empty_like(counts), dropped)
    arguments = span, Lists(levels, totals, counts, stride, samples, *picks)
    launch(write_lists, counts.numel() * span.segments, arguments, tiling._replace(warps=1), counts.device)
    return picks
