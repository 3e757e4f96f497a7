"""`Adaptive`, span by span: sample the queries, grade the keys, set budgets, pick, attend, and add the remainder."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate import engine, kernels
from foveate.kernels.picking import Keys, Picks, Tiles
from foveate.kernels.scoring import Scoring
from foveate.kernels.tensors import empty_like, wide
from foveate.methods.adaptive.budget import Budget, widths_for
from foveate.methods.adaptive.remainder import add_remainder, sees_all_others, stride_for
from foveate.methods.adaptive.rows import Rows, by_tile
from foveate.methods.adaptive.sampling import priors_of, stakes_of, tiles_of
from foveate.methods.base import Call, only_real
from foveate.planning import TILE, PickedPass, Plan, Shape
from foveate.planning.counting import spans, take

SPAN = 8192  # queries that share their probes and their budget
MOST_LEVELS = 2**29  # in a span, since places in its list of keys are 32-bit


class Settings(NamedTuple):
    tolerance: float
    causal: bool
    max_density: float
    dense_below: int


class Span(NamedTuple):
    q: Tensor
    keys: Keys
    v: Tensor
    rows: Rows
    scoring: Scoring
    price: Tensor
    max_density: float


def attend(call: Call, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the lse and the number of pairs computed."""
    q, parts, pairs = call.q, list(spans_of(call, settings)), []
    if len(parts) == 1:
        return _attend_span(parts[0][1])
    out, lse = empty_like(q, call.v.shape[3], q.dtype), q.new_empty(q.shape[:3], dtype=wide(q.dtype))
    for place, span in parts:
        out[:, :, place], lse[:, :, place], count = _attend_span(span)
        pairs.append(count)
    return out, lse, torch.stack(pairs).sum()


def spans_of(call: Call, settings: Settings) -> Iterator[tuple[slice, Span]]:
    (batch, heads, q_len, kv_len), real = call.shape, call.packing.key_mask
    # Padded queries must not steer the choice. In cross-attention, nothing tells which they are.
    is_self = q_len == kv_len and call.packing.query_documents is None
    numbering = call.numbering(positional=settings.causal or is_self)
    rows = Rows.of(numbering, settings.causal, settings.dense_below)
    q = call.q if real is None else only_real(call.q, rows.pairs > 0)
    k, v = only_real(call.k, real), only_real(call.v, real)
    stakes = stakes_of(v, call.packing.documents, numbering.keys.length)
    forced = (numbering.keys.length < settings.dense_below).expand(batch, -1) if call.is_packed else None
    keys = Keys(k, priors_of(q, k, stakes, rows, real, call.scoring.scale), stakes, real, forced)
    # The tolerance is the price of a density of 1: of as many keys as the mean query sees.
    price = (rows.pairs > 0).sum(1).to(stakes.dtype) * settings.tolerance / rows.pairs.sum(1).clamp(min=1)

    most = max(1, min(SPAN // TILE, MOST_LEVELS // (batch * heads * kv_len))) * TILE
    for span in spans(q_len, most, TILE):
        ends_early = settings.causal and call.packing.query_documents is None
        seen = slice(max(1, span.stop + kv_len - q_len) if ends_early else kv_len)
        part = q[:, :, span], keys.part(seen), v[:, :, seen], rows.part(span)
        yield span, Span(*part, call.scoring, price.expand(batch), settings.max_density)


def _attend_span(span: Span) -> tuple[Tensor, Tensor, Tensor]:
    (one, dropped, tiles), q, k, v = choose(span), span.q, span.keys.k, span.v
    plan = Plan(Shape(len(q), q.shape[1], q.shape[2], k.shape[2]), [one], [])
    out, lse = engine.attend_planned(q, k, v, plan, span.scoring)
    add_remainder(out, lse, q, k, v, dropped, tiles, span.rows, span.scoring)
    return out, lse, one.widths.sum() * TILE


def choose(span: Span) -> tuple[PickedPass, Tensor, Tiles]:
    """The pass over the picked keys, the sampled slots that each tile has dropped, and the tiles."""
    q, keys, _, rows, scoring, price, max_density = span
    picker, tiles = kernels.picker_for(q.device), tiles_of(q, rows, scoring.scale)
    shape = Shape(len(q), q.shape[1], q.shape[2], keys.k.shape[2])
    grades = picker.grade(tiles, keys, scoring.softcap)
    counted = (rows.pairs * ~rows.is_short).sum(1).expand(shape.batch)
    allowed = counted * shape.heads * max_density if max_density < 1 else None
    # Rows with other keys than their own tile's to lose, but no remainder: the tile lies in two documents.
    is_apart = by_tile(rows.pairs > TILE) & ~sees_all_others(tiles, rows)
    budget = Budget(price, allowed, by_tile(rows.is_short).any(2)[:, None], is_apart.any(2)[:, None])
    widths = widths_for(grades, budget, picker.UNIT)
    # A tile fills its width with the next best keys, if it has so many.
    counts, stride = widths.minimum(grades.counts.sum(3, dtype=torch.int32)), stride_for(shape.kv_len)
    picks = picker.pick(tiles, grades, counts, stride, -(-shape.kv_len // stride))
    return PickedPass(picks.columns, _bounds(picks, counts, tiles, rows, keys.real), widths), picks.dropped, tiles


def _bounds(picks: Picks, counts: Tensor, tiles: Tiles, rows: Rows, real: Tensor | None) -> Tensor:
    """Each edge of a row's range is an end of its tile's list, or lies among the tile's own keys, all picked."""
    edges = by_tile(torch.stack([rows.start, rows.stop], 1))
    first, last = tiles.owns[:, None, :, :, None].unbind(3)
    inside = torch.cat([edges.clamp(first, last), first.expand(-1, 2, -1, -1)], 3)
    if real is not None:
        inside = take(pad(real.cumsum(1, dtype=torch.int32), (1, 0)), inside.flatten(1)).view(-1, *inside.shape[1:])
    earlier, counts, starts = (x[:, :, None, :, None] for x in (picks.earlier, counts, picks.starts))
    places = ((inside[..., :-1] - inside[..., -1:])[:, None] + earlier).where((edges <= last)[:, None], counts)
    places = places * ((edges >= first) & by_tile(rows.pairs > 0)[:, None])[:, None] + starts
    return places.flatten(3)[..., : rows.start.shape[1]].contiguous()
