"""A layer's call as one call of SDPA, which the first layer works out and the others repeat.

On short inputs and in generation, checks and plans in every layer would take longer than the attention. They run just
after the projections have emptied the processor's caches, so they take several times as long as they do alone.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from foveate.cache.seeing import ranges_at
from foveate.engine import needs_gradients, vendor
from foveate.hf.layouts import UNPACKED, Layout
from foveate.hf.masks import ModelMask
from foveate.hf.recording import Record, keep
from foveate.kernels.scoring import Bias, Scoring
from foveate.patterns import Causal, Full, Pattern
from foveate.planning import Packing, Shape
from foveate.planning.rows import visible_to

Slots = slice | Tensor | None  # the keys to take, unless it is all of them
# A dense mask serves so many pairs of one head, or so many queries, which may copy or read in vain so many keys.
FEW_PAIRS, FEW_QUERIES, FEW_KEYS = 160 * 160, 16, 2048
_FULL = Full()


class Shortcut(NamedTuple):
    pattern: Pattern  # `Full()` or `Causal()`
    scoring: Scoring  # whose bias holds the mask
    slots: Slots
    may_meet_nan: bool  # in padding or unused slots, from which a mask does not protect
    record: Record

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        """None if the engine must run the call after all."""
        if self.may_meet_nan and needs_gradients(q, k, v, self.scoring):
            return None
        if isinstance(slots := self.slots, slice):
            k, v = k[:, :, slots], v[:, :, slots]
        elif slots is not None:
            k, v = k.index_select(2, slots), v.index_select(2, slots)
        out = vendor.attend(q, k, v, self.pattern, self.scoring)
        if self.may_meet_nan and not math.isfinite(out.sum().item()):
            return None
        keep(layer, self.record)
        return out


def form_of(q: Tensor, k: Tensor, v: Tensor, *others: Hashable) -> Hashable:
    """What a shortcut and the checks before it depend on, besides the mask and the bias."""
    modes = torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()
    return q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, modes, others


def shortcut_for(q: Tensor, k: Tensor, v: Tensor, mask: ModelMask, layout: Layout, scoring: Scoring) -> Shortcut | None:
    """`k` and `v` are without the mask's spare slots, which the shortcut cuts off itself."""
    (pattern, packing, _), shape = layout, Shape(*q.shape[:3], k.shape[2])  # type: ignore[call-arg]
    slots: Slots = slice(shape.kv_len) if mask.spare else None
    width, may_meet_nan = shape.kv_len, False
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return None
    bias = None if scoring.bias is None else scoring.bias.values
    is_small = q.is_cpu and (shape.q_len <= FEW_QUERIES or shape.q_len * shape.kv_len <= FEW_PAIRS) and 0 not in shape
    if is_small and bias is not None and bias.ndim == 4 and bias.stride(3) != 1:  # as T5's is
        scoring = scoring._replace(bias=Bias(bias := bias.contiguous()))
    if type(pattern) is Causal and shape.q_len == 1 and packing is UNPACKED:
        pattern = _FULL
    if not vendor.serves(q, k, v, pattern, packing, scoring):
        if not is_small or (bias is not None and (bias.ndim != 4 or bias.dtype != q.dtype)):
            return None
        if needs_gradients(q, k, v, scoring) or (visible := _visible(pattern, packing, shape)) is None:
            return None
        if type(pattern) not in (Full, Causal) and bias is None and (seen := _seen_slots(visible)) is not None:
            slots, visible = seen, visible[..., seen]
        width = visible.shape[3]
        hidden = (1 - int(visible.count_nonzero()) / visible.numel()) * width
        if hidden > FEW_KEYS or (isinstance(slots, Tensor) and width > FEW_KEYS):
            return None
        if hidden:
            bias = torch.where(visible, 0.0 if bias is None else bias, -torch.inf)
            may_meet_nan = packing.key_mask is not None or packing.first_query is not None
        pattern, scoring = _FULL, scoring._replace(bias=None if bias is None else Bias(bias.to(q.dtype)))
        if not vendor.serves(q, k[:, :, :width], v, pattern, UNPACKED, scoring):
            return None
    pairs = shape.batch * shape.heads * (shape.q_len * width - (type(pattern) is Causal) * math.comb(shape.q_len, 2))
    record = Record((pairs,), q.shape, shape.kv_len, mask.causal, mask.first_query)
    return Shortcut(pattern, scoring, slots, may_meet_nan, record)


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
