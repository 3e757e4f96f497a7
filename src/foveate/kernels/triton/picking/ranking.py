"""The second walk: store each key's level, and count the levels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import picking
from foveate.kernels.triton.picking import counting, spans
from foveate.kernels.triton.picking.spans import BINS, HIDDEN, LEVELS, SCORED, Numbers, Place, Span
from foveate.kernels.triton.picking.surveying import Survey
from foveate.kernels.triton.scores import LOG2_E
from foveate.kernels.triton.vectors import Vectors, load

STRIPE, STRIPE_LEVEL = tl.constexpr(picking.STRIPE), tl.constexpr(picking.STRIPE_LEVEL)


class Ranking(NamedTuple):
    scout_shifts: Tensor
    counts: Tensor  # (batch, heads, tiles, segments, LEVELS) int32


@triton.jit
def rank(
    Centroids: Vectors, K: Vectors, Levels: Vectors, priors: Numbers, span: Span, found: Survey, ranking: Ranking,
    TILING: tl.constexpr,
) -> None:  # fmt: skip
    place = spans.locate(span, TILING)
    centroids = load(Centroids, place.sequence, place.head, place.tiles, TILING.size)
    lse = tl.load(found.centroid_lse + place.entries) * LOG2_E
    stripe, stripe_level = _stripe(found, ranking, place)
    plain, planes = spans.plain_slots(span, place, place.hull, TILING), counting.no_counts(TILING)
    rows, lanes = Levels.pointer + place.entries * spans.row_length(span, TILING), tl.arange(0, TILING.width)
    for visit in tl.range(place.visits, num_stages=TILING.stages):
        left = place.first + visit * TILING.width
        slots = left + lanes
        k = spans.keys_at(K, span, place, slots, TILING)
        guesses = spans.guesses_of(centroids, k, priors, span, place, slots, TILING)
        is_striped = (lanes[None, :] + (left - stripe)[:, None]).to(tl.uint32) <= 2 * STRIPE
        worst = tl.where(is_striped, stripe_level[:, None], LEVELS - 1.0)
        levels = tl.maximum(tl.minimum(lse[:, None] - guesses * LOG2_E, worst), SCORED).to(tl.int32)
        if spans.needs_masks(plain, left, TILING):
            own, near, scored = spans.kinds(span, place, left, TILING)
            levels = spans.where(near, 1, spans.where(scored, levels, LEVELS, TILING), TILING)
            levels = spans.where(own, 0, levels, TILING)
        tl.store(rows[:, None] + slots[None, :], levels, place.exists[:, None])
        planes = counting.count(planes, levels)

    bins = tl.arange(0, BINS)[None, :]
    counts = ranking.counts + (place.entries * span.segments + place.segment)[:, None] * LEVELS + bins
    tl.store(counts, counting.counts_of(planes, TILING), place.exists[:, None] & (bins < LEVELS))


@triton.jit
def _stripe(found: Survey, ranking: Ranking, place: Place) -> Any:
    """Its first slot, and its level before rounding."""
    heaviest, lse = tl.load(found.heaviest + place.entries), tl.load(found.scout_lse + place.entries)
    level = tl.minimum(STRIPE_LEVEL + tl.maximum(lse - heaviest, 0.0) * LOG2_E, LEVELS - 1.0)
    start = tl.load(found.slots + place.entries) + tl.load(ranking.scout_shifts + place.tiles) - STRIPE
    return start, tl.where(heaviest > HIDDEN / 2, level, LEVELS - 1.0)
