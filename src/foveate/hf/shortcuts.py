"""A layer's call as one call of SDPA, where that is the fastest.

On short inputs and in generation, checks and plans in every layer would take longer than the attention. They run just
after the projections have emptied the processor's caches, so they take several times as long as they do alone.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveate.cache.seeing import ranges_at
from foveate.engine import vendor
from foveate.engine.arguments import checked_inputs
from foveate.engine.passes import with_dense_features
from foveate.hf.layouts import UNPACKED, Layout, layout_for
from foveate.hf.masks import FEW_PAIRS, ModelMask, starts_with_bias
from foveate.hf.recording import Record, keep
from foveate.kernels.scoring import Bias, Scoring
from foveate.patterns import Causal, Full, Pattern
from foveate.planning import Packing, Shape
from foveate.planning.rows import visible_to

Slots = slice | Tensor | None  # the keys to take, unless it is all of them
FEW_QUERIES, FEW_KEYS = 16, 2048  # a dense mask serves so many queries, which may copy or read in vain so many keys
FEW_DROPPED = 90 * 90  # pairs of one head, beyond which the engine's dropout is the faster
_CAUSAL, _FULL = Causal(), Full()


class Shortcut(NamedTuple):
    """It holds no activation, so a checkpointed layer does the same whether it makes one or finds one."""

    pattern: Pattern  # `Full()` or `Causal()`
    record: Record
    hiding: Tensor | None = None  # 0 or -inf
    slots: Slots = None
    may_meet_nan: bool = False  # in padding or unused slots, from which a mask does not protect


def attend(
    layer: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: object,
    method: Pattern,
    scoring: Scoring,
    bias: Tensor | None,
    arguments: dict[str, Any],
) -> Tensor | None:
    """None if the engine must run the call."""
    (batch, heads, q_len, size), (_, _, kv_len, value_size) = q.shape, v.shape
    pairs, packed = q_len * kv_len, arguments.get("cu_seq_lens_q")
    is_short = q.is_cpu and pairs > 0 and (pairs <= FEW_PAIRS or q_len <= FEW_QUERIES) and size == value_size
    if isinstance(mask, ModelMask):
        added, causal = mask.bias, mask.causal
        is_bare = mask.is_bare and mask.kv_len == kv_len and not (causal and q_len > 1 and q_len != kv_len)
    elif isinstance(mask, Tensor) and is_short and mask.ndim == 4 and mask.shape[1] > 1 and starts_with_bias(mask):
        added, causal, is_bare = mask, False, True
    else:
        return None
    if added is not None:
        if bias is not None:
            return None
        bias = added
    if bias is not None:
        if not is_short or bias.ndim != 4 or bias.dtype != q.dtype:
            return None
        is_bare = is_bare and not (causal and q_len > 1)
    elif scoring.dropout_p and not (is_short and pairs <= FEW_DROPPED):
        return None

    found: Shortcut | None
    if is_short and is_bare and type(method) is Full and packed is None:
        # SDPA checks such a call, as it does for the model's own attention.
        record = Record((batch * heads * pairs,), q.shape, kv_len, causal, None)
        found = Shortcut(_CAUSAL if causal else _FULL, record)
    elif isinstance(mask, ModelMask):
        # The first layer works it out, and the others find it with the mask.
        dtypes = q.dtype, k.dtype, v.dtype, torch._C._is_any_autocast_enabled()
        form = q.shape, k.shape, v.shape, dtypes, q.device, id(method), id(packed), bias is None
        if form not in mask.layouts:
            inputs = checked_inputs(q, *(x[:, :, : kv_len - mask.spare] for x in (k, v)))
            layout = layout_for(mask, method, *inputs[:2], arguments)
            # The entry holds the objects whose ids are in its key, so that no others can get those ids.
            mask.layouts[form] = _shortcut_for(*inputs, mask, layout, is_short, bias is not None), method, packed
        found = mask.layouts[form][0]
    else:
        return None
    return _run(found, layer, q, k, v, scoring, bias) if found and scoring.scale > 0 else None


def _run(
    shortcut: Shortcut, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, bias: Tensor | None
) -> Tensor | None:
    pattern, record, hiding, slots, may_meet_nan = shortcut
    if isinstance(slots, slice):
        k, v, bias = k[:, :, slots], v[:, :, slots], None if bias is None else bias[..., slots]
    elif slots is not None:
        k, v = k.index_select(2, slots), v.index_select(2, slots)
    if bias is not None:
        bias = with_dense_features(bias)
        hiding = bias if hiding is None else bias + hiding
    out = vendor.attend(q, k, v, pattern, scoring if hiding is None else Scoring(*scoring[:5], Bias(hiding)))
    if may_meet_nan and not math.isfinite(out.sum().item()):
        return None
    keep(layer, record)
    return out


def _shortcut_for(
    q: Tensor, k: Tensor, v: Tensor, mask: ModelMask, layout: Layout, is_short: bool, has_bias: bool
) -> Shortcut | None:
    (pattern, packing, _), shape = layout, Shape(*q.shape[:3], k.shape[2])  # type: ignore[call-arg]
    slots: Slots = slice(shape.kv_len) if mask.spare else None
    width, hiding, plain = shape.kv_len, None, Scoring(1.0)
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return None
    if has_bias or not vendor.serves(q, k, v, pattern, packing, plain):
        if not (is_short and vendor.serves(q, k, v, _FULL, UNPACKED, plain)):
            return None
        if (visible := _visible(pattern, packing, shape)) is None:
            return None
        if type(pattern) not in (Full, Causal) and not has_bias and (seen := _seen_slots(visible)) is not None:
            slots, visible = seen, visible[..., seen]
        pattern, width = _FULL, visible.shape[3]
        hidden = (1 - int(visible.count_nonzero()) / visible.numel()) * width
        if hidden > FEW_KEYS or (isinstance(slots, Tensor) and width > FEW_KEYS):
            return None
        if hidden:
            hiding = q.new_full(visible.shape, -math.inf).masked_fill_(visible, 0)
    pairs = shape.batch * shape.heads * (shape.q_len * width - (type(pattern) is Causal) * math.comb(shape.q_len, 2))
    record = Record((pairs,), q.shape, shape.kv_len, mask.causal, mask.first_query)
    has_gaps = packing.key_mask is not None or mask.first_query is not None
    return Shortcut(pattern, record, hiding, slots, has_gaps and hiding is not None)


def _seen_slots(visible: Tensor) -> Slots:
    """A copy takes about half as long as attention does, so it must leave out a third of the keys."""
    if not (count := len(seen := visible.any((0, 1, 2)).nonzero()[:, 0])):
        return None
    start, stop = int(seen[0]), int(seen[-1]) + 1
    return seen if 3 * count < 2 * (stop - start) else slice(start, stop)


def _visible(pattern: Pattern, packing: Packing, shape: Shape) -> Tensor | None:
    """Four axes of bools, where that takes less than a plan."""
    (_, _, q_len, kv_len), is_causal = shape, type(pattern) is Causal and packing.first_query is None
    is_last = q_len == 1 and all(part is None for part in packing) and pattern.is_causal()
    if is_last and (runs := ranges_at(pattern, kv_len - 1)):
        visible = torch.zeros(1, 1, 1, kv_len, dtype=torch.bool, device="cpu")
        for run in runs:
            visible[..., run.start : run.stop] = True
        return visible
    if packing.documents is not None or not (type(pattern) is Full or is_causal):
        # A prompt's plan is kept for the next of its length, but a cache's length is new at every step.
        is_cheap = q_len <= min(FEW_QUERIES, kv_len - 1) and all(leaf.goes_by_position() for leaf in pattern.leaves())
        return visible_to(torch.arange(q_len, device="cpu"), pattern, packing, shape) if is_cheap else None
    if packing.key_mask is None:
        visible = torch.ones(1, 1, 1, kv_len, dtype=torch.bool, device="cpu")
    else:
        visible = packing.key_mask[:, None, None]
    if packing.key_ranges is not None:
        slots, (starts, stops) = torch.arange(kv_len, device="cpu"), packing.key_ranges[:, :, None, :, None]
        visible = visible & ((slots >= starts) & (slots < stops))
    return visible.expand(-1, -1, q_len, -1).tril(kv_len - q_len) if is_causal and q_len > 1 else visible
