"""The first walk over the keys: what must be known of all of them before any gets a level."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.triton.picking import spans
from foveate.kernels.triton.picking.spans import HIDDEN, SCOUT, Numbers, Span
from foveate.kernels.triton.scores import LOG2_E
from foveate.kernels.triton.vectors import Vectors, load


class Survey(NamedTuple):
    """For each tile and segment, or for each tile once its segments are joined."""

    centroid_lse: Tensor  # over the keys that are `SCORED`, with their priors
    scout_lse: Tensor  # over all that it sees
    heaviest: Tensor  # the scout's highest score for a key that is `SCORED`, or about `HIDDEN`
    slots: Tensor  # int32: of that key


@triton.jit
def survey(
    Centroids: Vectors, Scouts: Vectors, K: Vectors, priors: Numbers, span: Span, found: Survey, TILING: tl.constexpr
) -> None:
    place = spans.locate(span, TILING)
    centroids = load(Centroids, place.sequence, place.head, place.tiles, TILING.size)
    scouts = load(Scouts, place.sequence, place.head, place.tiles, TILING.size)
    seen = spans.range_of(span, place, SCOUT)
    plain, lanes = spans.plain_slots(span, place, seen, TILING), tl.arange(0, TILING.width)
    heaviest, home = tl.full([TILING.height], HIDDEN, tl.float32), tl.full([TILING.height], 0, tl.int32)
    guessed = heaviest, tl.full([TILING.height], 0, tl.float32)
    scouted = guessed
    for visit in tl.range(place.visits, num_stages=TILING.stages):
        left = place.first + visit * TILING.width
        slots = left + lanes
        k = spans.keys_at(K, span, place, slots, TILING)
        guesses = spans.guesses_of(centroids, k, priors, span, place, slots, TILING)
        scores = spans.marked(spans.scores_of(scouts, k, span, TILING), lanes[None, :], TILING.width)
        if spans.needs_masks(plain, left, TILING):
            scored, visible = spans.kinds(span, place, left, TILING)[2], spans.visible(span, place, seen, left, TILING)
            best = tl.max(spans.where(scored & visible, scores, HIDDEN, TILING), 1)
            guessed = _add(guessed, spans.where(scored, guesses, float("-inf"), TILING))
            scouted = _add(scouted, spans.where(visible, scores, float("-inf"), TILING))
        else:
            best, guessed, scouted = tl.max(scores, 1), _add(guessed, guesses), _add(scouted, scores)
        heaviest, home = tl.maximum(heaviest, best), tl.where(best > heaviest, left, home)

    entries = place.entries * span.segments + place.segment
    tl.store(found.centroid_lse + entries, _lse(guessed), place.exists)
    tl.store(found.scout_lse + entries, _lse(scouted), place.exists)
    tl.store(found.heaviest + entries, heaviest, place.exists)
    tl.store(found.slots + entries, home + spans.mark_of(heaviest, TILING.width), place.exists)


@triton.jit
def _add(softmax: tl.tuple, scores: tl.tensor) -> Any:
    """A running peak, in base 2, and the mass under it."""
    peak, mass = softmax
    new_peak = tl.maximum(peak, tl.max(scores, 1) * LOG2_E)
    return new_peak, mass * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(scores * LOG2_E - new_peak[:, None]), 1)


@triton.jit
def _lse(softmax: tl.tuple) -> tl.tensor:
    peak, mass = softmax
    return (peak + tl.log2(mass)) * (1 / LOG2_E)
