"""Attention under a layout whose blocks are whole tiles, planned on the device with no wait for it."""

import itertools
from functools import partial

import torch
from torch import Tensor

from foveate import engine, kernels
from foveate.kernels.cpu import onednn
from foveate.kernels.scoring import LOG2_E, Scoring, capped
from foveate.methods import direct
from foveate.methods.base import Call, only_real
from foveate.methods.learned.division import Division, bit_masks
from foveate.planning import TILE, ListedPass, Pass, Plan

SCORES_AT_ONCE = 2**19


def serves(call: Call, block: int) -> bool:
    """Whether every tile of queries lies within one block. Dropout goes by seats, which the gates' gradients use."""
    is_aligned = block % TILE == 0 and call.shape.q_len == call.shape.kv_len and call.packing.documents is None
    return is_aligned and call.scoring.seed is None


def attend_to_layout(call: Call, division: Division, layout: Tensor) -> tuple[Tensor, Tensor]:
    """`layout` is `(heads, blocks, blocks)`."""
    q, k, v, real, count = call.q, call.k, call.v, call.packing.key_mask, division.real_keys
    lefts = torch.arange(0, call.shape.kv_len, TILE, device=q.device)
    blocks = (lefts // division.block).clamp_(max=layout.shape[1] - 1)  # only padding lies beyond
    seen = layout[:, blocks][:, :, blocks] & (torch.maximum(lefts, lefts[:, None]) < count[..., None, None])
    # Padding in a sequence's last tile sees what the last real token does, and its results are dropped.
    ranks = (lefts[:, None] + torch.arange(TILE, device=q.device)).minimum(count[..., None] - 1)
    start, stop = torch.zeros_like(ranks), count[..., None].expand_as(ranks)
    forward = _listed(seen, start, ranks + 1 if division.causal else stop, division)
    backward: list[Pass] = []
    if engine.needs_gradients(q, k, v, call.scoring) and kernels.backend_for(q.device).NEEDS_TRANSPOSED:
        backward.append(_listed(seen.mT, ranks if division.causal else start, stop, division))
        k, v = only_real(k, real), only_real(v, real)
    if call.work is not None:
        call.work.append(forward.spans[..., :3].diff().sum() * (TILE**2 * len(q) // len(seen)))
    out, lse = engine.attend_planned(q, k, v, Plan(call.shape, [forward], backward), call.scoring)
    return only_real(out, real), lse


def has_plain_blocks(q: Tensor, division: Division) -> bool:
    """Whether `gate_gradients` serves. A GPU is better off with the engine's kernels, which store no scores."""
    return q.is_cpu and division.real_queries is None and q.shape[2] % division.block == 0


def gate_gradients(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor, d_out: Tensor, delta: Tensor, numbers: Tensor, scoring: Scoring
) -> Tensor:
    """Each is the sum of its square's gradients of scores. `numbers` are `(heads, rows, slots)`, void ones last."""
    (heads, rows, slots), block = numbers.shape, q.shape[2] // numbers.shape[1]
    product, is_chosen = partial(direct.product, onednn.is_faster()), numbers < rows
    gradients, height = lse.new_zeros(len(q), *numbers.shape), max(1, SCORES_AT_ONCE // (slots * block**2))
    for sequence, head in itertools.product(range(len(q)), range(heads)):
        queries, upstream, totals, deltas, keys, values = (
            x[sequence, head * x.shape[1] // heads].to(lse.dtype).reshape(rows, block, -1)
            for x in (q, d_out, lse, delta, k, v)
        )
        counts = is_chosen[head].sum(1).tolist()
        for top in range(0, rows, height):
            if width := max(counts[span := slice(top, top + height)]):
                chosen = numbers[head, span, :width].clamp(max=rows - 1).flatten()
                own_keys, own_values = (
                    x.index_select(0, chosen).view(-1, width * block, x.shape[2]) for x in (keys, values)
                )
                scores = capped(product(own_keys, (queries[span] * scoring.scale).mT), scoring.softcap)
                weights = torch.add(totals[span].mT * -LOG2_E, scores, alpha=LOG2_E, out=scores).exp2_()
                d_scores = product(own_values, upstream[span].mT).sub_(deltas[span].mT).mul_(weights)
                gradients[sequence, head, span, :width] = d_scores.view(-1, width, block**2).sum(2)
    return gradients.where(is_chosen, 0)


def _listed(seen: Tensor, start: Tensor, stop: Tensor, division: Division) -> ListedPass:
    """The `(batch, heads, tiles, tiles)` squares that are `seen`, within each row's `(batch, tiles, TILE)` range."""
    (batch, heads, tiles, _), columns = seen.shape, division.columns()
    lefts, start, stop = torch.arange(tiles, device=seen.device) * TILE, start[:, None], stop[:, None]
    # No bound falls from one row to the next.
    seen = seen & (lefts + TILE > start[..., :1]) & (lefts < stop[..., -1:])
    is_full = seen & (lefts >= start[..., -1:]) & (lefts + TILE <= stop[..., :1])
    visits = (seen.byte() + is_full).argsort(dim=3, descending=True, stable=True).int() * TILE
    number, full = torch.arange(batch * heads * tiles, device=seen.device).view(seen.shape[:3]), is_full.sum(3)
    spans = torch.stack([number * tiles, number * tiles + full, number * tiles + seen.sum(3), number * 2], 3)
    # Only the diagonal and a sequence's last tile can need a mask.
    masked = visits.gather(3, torch.stack([full, full + 1], 3).clamp_(max=tiles - 1))[..., None]
    bits = bit_masks(start[..., None, :] - masked, stop[..., None, :] - masked)
    visits += torch.arange(batch, device=seen.device).view(-1, 1, 1, 1) * columns.shape[1]
    return ListedPass(division.order, columns.flatten(), spans.int(), visits.flatten(), bits)
