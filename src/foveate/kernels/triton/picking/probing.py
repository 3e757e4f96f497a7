"""The third walk: sum the probes' weights by level.

A sum by level takes four instructions for every key and level, so a long sequence is thinned first. Of `period` keys
that lie a visit apart, the heaviest counts as it is. The one whose turn it is stands for the others, `period` times
over, unless it is the heaviest. Turns rotate with the lane and the tile. Over all turns, each key counts exactly once.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.triton.picking import spans
from foveate.kernels.triton.picking.spans import BINS, HIDDEN, LEVELS, PROBE, Numbers, Span
from foveate.kernels.triton.scattered import fetch, fetch_byte
from foveate.kernels.triton.scores import LOG2_E
from foveate.kernels.triton.vectors import Vectors, load


class Probing(NamedTuple):
    """Weights are those of a softmax over one segment."""

    period: tl.int32  # a power of two
    lse: Tensor  # (batch, heads, tiles, segments), and finite
    masses: Tensor  # (batch, heads, tiles, segments, LEVELS)
    errors: Tensor  # likewise


@triton.jit
def probe(
    Probes: Vectors, K: Vectors, Levels: Vectors, stakes: Numbers, span: Span, probing: Probing, TILING: tl.constexpr
) -> None:
    VISITS: tl.constexpr = TILING.segment // TILING.width
    place = spans.locate(span, TILING)
    probes = load(Probes, place.sequence, place.head, place.tiles, TILING.size)
    seen = spans.range_of(span, place, PROBE)
    plain, lanes = spans.plain_slots(span, place, seen, TILING), tl.arange(0, TILING.width)
    rows = Levels.pointer + place.entries * spans.row_length(span, TILING)
    nothing = tl.full([TILING.height, BINS], 0, tl.float32)
    sums = tl.full([TILING.height], HIDDEN / 2, tl.float32), nothing, nothing
    for first in range(0, place.visits, probing.period):
        hidden = spans.marked(tl.full([TILING.height, TILING.width], HIDDEN, tl.float32), first, VISITS)
        heaviest, sample = hidden, hidden
        for visit in range(first, tl.minimum(first + probing.period, place.visits)):
            left = place.first + visit * TILING.width
            scores = spans.scores_of(probes, spans.keys_at(K, span, place, left + lanes, TILING), span, TILING)
            if spans.needs_masks(plain, left, TILING):
                scores = spans.where(spans.visible(span, place, seen, left, TILING), scores, HIDDEN, TILING)
            scores = spans.marked(scores, visit, VISITS)
            has_turn = (lanes[None, :] ^ (place.tiles + visit)[:, None]) & (probing.period - 1) == 0
            heaviest, sample = tl.maximum(heaviest, scores), tl.where(has_turn, scores, sample)

        kept, times = heaviest, 1.0
        sample = tl.where(sample == heaviest, hidden, sample)
        for _ in range(tl.minimum(probing.period, 2)):
            slots = place.first + spans.mark_of(kept, VISITS) * TILING.width + lanes[None, :]
            stake = fetch(spans.plane_of(stakes, place, place.head // span.group) + spans.existing(span, slots))
            sums = _add(sums, kept * LOG2_E, times, fetch_byte(rows[:, None] + slots), stake)
            kept, times = sample, probing.period.to(tl.float32)

    peak, masses, errors = sums
    mass, bins = tl.maximum(tl.sum(masses, 1), 1e-10), tl.arange(0, BINS)[None, :]
    entries, exists = place.entries * span.segments + place.segment, place.exists[:, None] & (bins < LEVELS)
    tl.store(probing.lse + entries, (peak + tl.log2(mass)) * (1 / LOG2_E), place.exists)
    share = (1 / mass)[:, None]
    tl.store(probing.masses + entries[:, None] * LEVELS + bins, masses * share, exists)
    tl.store(probing.errors + entries[:, None] * LEVELS + bins, errors * share * share, exists)


@triton.jit
def _add(sums: tl.tuple, scores: tl.tensor, times: tl.tensor, levels: tl.tensor, stakes: tl.tensor) -> Any:
    """`sums` are a running peak, and the masses and errors under it. Scores are in base 2."""
    peak, masses, errors = sums
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
    masses, errors, squares = masses * shrink, errors * shrink * shrink, weights * weights * stakes
    for level in range(LEVELS):
        # One instruction compares floats and gives a float.
        is_level = (levels.to(tl.float32) == tl.cast(level, tl.float32)).to(tl.float32)
        gain = tl.where(tl.arange(0, BINS) == level, times, 0.0)[None, :]
        masses += tl.sum(weights * is_level, 1)[:, None] * gain
        errors += tl.sum(squares * is_level, 1)[:, None] * gain
    return new_peak, masses, errors
