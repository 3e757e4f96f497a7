"""The weights of a few rows: those of the keys that their tiles picked, and the remainder's, shared out."""

import torch
from torch import Tensor

from foveate.engine.passes import with_dense_features
from foveate.engine.rows import dot_products, softmax_rows
from foveate.kernels.scoring import Scoring, capped, share_of
from foveate.kernels.tensors import wide
from foveate.methods.adaptive.remainder import remainder_of, stride_for
from foveate.methods.adaptive.spans import Settings, Span, choose, spans_of
from foveate.methods.base import Call
from foveate.planning import TILE, PickedPass


def picked_weights(call: Call, settings: Settings, rows: Tensor) -> Tensor:
    q, k, v = map(with_dense_features, (call.q, call.k, call.v))
    weights = q.new_zeros(*q.shape[:2], len(rows), k.shape[2], dtype=wide(q.dtype))
    _, parts, applies = spans_of(call._replace(q=q, k=k, v=v), settings)
    for span in parts:
        (inside,) = ((rows >= span.rows.start) & (rows < span.rows.stop)).nonzero(as_tuple=True)
        if len(inside):
            found = _of_span(span, rows[inside] - span.rows.start, applies.flatten(1)[:, rows[inside]], call.scoring)
            weights[:, :, inside, : span.v.shape[2]] = found
    return weights


def _of_span(span: Span, rows: Tensor, applies: Tensor, scoring: Scoring) -> Tensor:
    (one, dropped), q, k = choose(span, scoring.softcap), span.q[:, :, rows], span.keys.k
    weights, lse = softmax_rows(dot_products(q, k), rows, _picked(one, rows, k.shape[2]), scoring)
    shares, (key, _, entropy) = remainder_of(k, span.v, dropped, span.tiles)
    shares, key, entropy = (x[:, :, rows // TILE] for x in (shares, key, entropy))
    logits = capped((q * key).sum(3, keepdim=True) * scoring.scale, scoring.softcap) + entropy
    logits = logits.where(applies[:, None, :, None], -torch.inf)
    share = share_of(logits, torch.logaddexp(lse, logits))
    weights.mul_(1 - share)[..., :: stride_for(k.shape[2])].addcmul_(shares, share)
    return weights


def _picked(one: PickedPass, rows: Tensor, kv_len: int) -> Tensor:
    start, stop = one.bounds[..., rows, None].unbind(2)
    places = start + torch.arange(int((stop - start).amax().clamp(min=0)), device=rows.device)
    columns = one.columns[places.clamp(max=len(one.columns) - 1)].where(places < stop, kv_len)
    picked = columns.new_zeros(*columns.shape[:3], kv_len + 1, dtype=torch.bool)
    return picked.scatter_(3, columns.long(), True)[..., :-1]
