"""`Adaptive`, span by span: sample the queries, grade the keys, set budgets, pick, attend, and add the remainder.

What does not depend on the grades is worked out once for all spans, since a GPU pays for every operation.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate import engine, kernels
from foveate.kernels.picking import Keys, Tiles
from foveate.kernels.tensors import empty_like, wide
from foveate.methods.adaptive.budget import Budget, legal_widths, prices_from, widths_for
from foveate.methods.adaptive.remainder import Remainder, add_remainder, remainder_of, sees_all_others, stride_for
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


class Edges(NamedTuple):
    """Each edge of a row's range is an end of its tile's list, or lies among the tile's own keys, all picked.

    Tensors are `(batch or 1, 1, 2, tiles, TILE)`.
    """

    offsets: Tensor  # from the first of those keys
    is_last: Tensor
    is_first: Tensor

    @staticmethod
    def of(tiles: Tiles, rows: Rows, real: Tensor | None) -> "Edges":
        edges = by_tile(torch.stack([rows.start, rows.stop], 1))
        first, last = tiles.owns[:, None, :, :, None].unbind(3)
        inside = torch.cat([edges.clamp(first, last), first.expand(-1, 2, -1, -1)], 3)
        if real is not None:
            inside = take(pad(real.cumsum(1, dtype=torch.int32), (1, 0)), inside.flatten(1)).view(-1, *inside.shape[1:])
        is_first = (edges < first) | by_tile(rows.pairs == 0)[:, None]
        return Edges(*(x[:, None] for x in (inside[..., :-1] - inside[..., -1:], edges > last, is_first)))


class Span(NamedTuple):
    rows: slice
    q: Tensor
    keys: Keys
    v: Tensor
    tiles: Tiles
    budget: Budget
    edges: Edges


def attend(call: Call, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the lse and the number of pairs computed."""
    (q, parts, applies), remainders, widths = spans_of(call, settings), [], []
    if len(parts) > 1:
        out, lse = empty_like(q, call.v.shape[3], q.dtype), q.new_empty(q.shape[:3], dtype=wide(q.dtype))
    for span in parts:
        (one, dropped), k = choose(span, call.scoring.softcap), span.keys.k
        plan = Plan(Shape(len(q), q.shape[1], span.q.shape[2], k.shape[2]), [one], [])
        result = engine.attend_planned(span.q, k, span.v, plan, call.scoring)
        if len(parts) > 1:
            out[:, :, span.rows], lse[:, :, span.rows] = result
        else:
            out, lse = result
        remainders.append(remainder_of(k, span.v, dropped, span.tiles)[1])
        widths.append(one.widths)
        del one, plan, result  # before the next span's lists are made
    add_remainder(out, lse, q, Remainder(*(torch.cat(x, 2) for x in zip(*remainders))), applies, call.scoring)
    return out, lse, torch.cat(widths, 2).sum() * TILE


def spans_of(call: Call, settings: Settings) -> tuple[Tensor, list[Span], Tensor]:
    """The queries without their padding, their spans, and the `(batch or 1, tiles, TILE)` that get a remainder."""
    (batch, heads, q_len, kv_len), real, scale = call.shape, call.packing.key_mask, call.scoring.scale
    # Padded queries must not steer the choice. In cross-attention, nothing tells which they are.
    is_self = q_len == kv_len and call.packing.query_documents is None
    numbering = call.numbering(positional=settings.causal or is_self)
    rows = Rows.of(numbering, settings.causal, settings.dense_below)
    q = call.q if real is None else only_real(call.q, rows.pairs > 0)
    k, v = only_real(call.k, real), only_real(call.v, real)
    stakes = stakes_of(v, call.packing.documents, numbering.keys.length)
    forced = (numbering.keys.length < settings.dense_below).expand(batch, -1) if call.is_packed else None
    keys = Keys(k, priors_of(q, k, stakes, rows, real, scale), stakes, real, forced)

    places = spans(q_len, max(1, min(SPAN // TILE, MOST_LEVELS // (batch * heads * kv_len))) * TILE, TILE)
    size, is_limited = -(-places[0].stop // TILE), settings.max_density < 1
    tiles = tiles_of(q, rows, scale, size)
    edges, applies = Edges.of(tiles, rows, real), sees_all_others(tiles, rows)
    # The tolerance is the price of a density of 1: of as many keys as the mean query sees.
    price = (rows.pairs > 0).sum(1).to(stakes.dtype) * settings.tolerance / rows.pairs.sum(1).clamp(min=1)
    prices = prices_from(price.expand(batch), is_limited)
    legal = legal_widths(kernels.picker_for(q.device).UNIT, q.device)
    pairs = pad(rows.pairs * ~rows.is_short, (0, -q_len % (size * TILE))).unflatten(1, (-1, size * TILE)).sum(2)
    allowed, counted = pairs * heads * settings.max_density / TILE, ~by_tile(rows.is_short).any(2)[:, None]
    # Rows with other keys than their own tile's to lose, but no remainder: the tile lies in two documents.
    unsure = (by_tile(rows.pairs > TILE) & ~applies).any(2)[:, None]

    def span(number: int, place: slice) -> Span:
        run = slice(number * size, (number + 1) * size)
        ends_early = settings.causal and call.packing.query_documents is None
        seen = slice(max(1, place.stop + kv_len - q_len) if ends_early else kv_len)
        budget = Budget(legal, prices, allowed[:, number] if is_limited else None, counted[..., run], unsure[..., run])
        inputs = q[:, :, place], keys.part(seen), v[:, :, seen]
        return Span(place, *inputs, tiles.part(run), budget, Edges(*(x[..., run, :] for x in edges)))

    return q, [span(*numbered) for numbered in enumerate(places)], applies


def choose(span: Span, softcap: float | None) -> tuple[PickedPass, Tensor]:
    """The pass over the picked keys, and the sampled slots that each tile has dropped."""
    picker, kv_len = kernels.picker_for(span.q.device), span.v.shape[2]
    grades, stride = picker.grade(span.tiles, span.keys, softcap), stride_for(kv_len)
    widths = widths_for(grades, span.budget)
    # A tile fills its width with the next best keys, if it has so many.
    counts = widths.minimum(grades.counts.sum(3, dtype=torch.int32))
    picks = picker.pick(span.tiles, grades, counts, stride, -(-kv_len // stride))
    earlier, counts, starts = (x[:, :, None, :, None] for x in (picks.earlier, counts, picks.starts))
    offsets, is_last, is_first = span.edges
    bounds = counts.where(is_last, offsets + earlier).masked_fill_(is_first, 0).add_(starts)
    return PickedPass(picks.columns, bounds.flatten(3)[..., : span.q.shape[2]].contiguous(), widths), picks.dropped
