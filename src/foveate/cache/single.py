"""The commonest step on a CPU: one token for each sequence, under windows and sinks, at a modest length.

There the host's work would take longer than the attention. So the host finds the keys with Python's integers, and each
layer makes one call of the fused kernel.
"""

import math
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.cache.seeing import ranges_at
from foveate.cache.step import Step
from foveate.cache.table import Sequence, pages_for
from foveate.kernels.cpu import fused
from foveate.kernels.paging import PAGE, Pages
from foveate.methods.base import Call
from foveate.patterns import Pattern

# Beyond these the host's time is slight, and the kernel for pages makes better use of threads and caches.
MOST_KEYS = 4096
MOST_COPIED = 2**21  # bytes of keys


class Viewed(NamedTuple):
    """Equal runs of slots at even distances, which are read as a contiguous cache is."""

    width: int
    start: int
    newest: int
    stride: int
    mask: None = None

    def updated(self, held: Tensor, new: Tensor) -> Tensor:
        """Store the token's keys or values, and give all that it sees."""
        batch, heads, _, size = shape = new.shape
        strides = self.stride * size, held.stride(0), size, 1
        held.as_strided(shape, strides, self.newest * size).copy_(new)
        return held.as_strided((batch, heads, self.width, size), strides, self.start * size)


class Gathered(NamedTuple):
    """A short sequence is filled up with a slot that it has already, since any other may hold NaN."""

    width: int
    slots: Tensor  # (batch * kv_heads * width,) among those of all key heads
    newest: Tensor  # (batch * kv_heads,)
    mask: Tensor | None  # (batch, 1, 1, width)

    def updated(self, held: Tensor, new: Tensor) -> Tensor:
        batch, heads, _, size = new.shape
        rows = held.view(-1, size).index_copy_(0, self.newest, new.reshape(-1, size))
        return rows.index_select(0, self.slots).view(batch, heads, -1, size)


def attend(call: Call, step: Step, pattern: Pattern, pool: Pages) -> Tensor | None:
    """Store the token and attend. For any other step, do nothing and give None."""
    q, k, v, _, scoring = call[:5]
    if step.length > 1 or scoring.bias is not None or scoring.sink_logits is not None:
        return None
    if not fused.serves(q, v, scoring) or pool.keys.dtype != q.dtype or q.stride(3) != 1:
        return None
    keys = step.once((id(pattern), shape := k.shape, q.dtype), lambda: _keys_of(step, pattern, pool.keys))
    if keys is None:
        return None
    if call.work is not None:
        call.work.append(shape[0] * q.shape[1] * keys.width)
    rows, k, v = q.view(*shape[:2], -1, shape[3]), keys.updated(pool.keys, k), keys.updated(pool.values, v)
    return fused.attend(rows, k, v, keys.mask, None, scoring.scale)[0].reshape(q.shape)


def _keys_of(step: Step, pattern: Pattern, held: Tensor) -> Viewed | Gathered | None:
    if step.real is not None or step.is_static:
        return None
    runs, newest, widths = [], [], []
    for sequence, position in zip(step.sequences, step.starts):
        ranges, place = ranges_at(pattern, position), sequence.pages.get(position // PAGE)
        widths.append(sum(map(len, ranges)))
        if not 0 < widths[-1] <= MOST_KEYS or place is None:
            return None
        runs.append(_runs(sequence, ranges))
        newest.append(place * PAGE + position % PAGE)
    width, start, stride = max(widths), runs[0][0].start, newest[len(newest) > 1] - newest[0]
    shifts = [row * stride for row in range(len(runs))]
    is_even = newest == [newest[0] + x for x in shifts] and runs == [
        [range(start + x, start + x + width)] for x in shifts
    ]
    if is_even and stride >= 0:
        return Viewed(width, start, newest[0], stride)
    heads, pages, _, size = held.shape
    if len(runs) * heads * width * size * held.itemsize > MOST_COPIED:
        return None
    listed = array("q")
    for own, count, last in zip(runs, widths, newest):
        for run in (*own, [own[0].start] * (width - count), [last]):
            listed.extend(run)
    slots = torch.frombuffer(listed, dtype=torch.int64).view(len(runs), 1, -1)
    slots = slots + torch.arange(0, heads * pages * PAGE, pages * PAGE, device="cpu")[:, None]
    mask = None
    if min(widths) < width:
        is_filler = torch.arange(width, device="cpu") >= torch.tensor(widths, device="cpu").view(-1, 1, 1, 1)
        mask = held.new_zeros(is_filler.shape).masked_fill_(is_filler, -math.inf)
    return Gathered(width, slots[..., :-1].flatten(), slots[..., -1].flatten(), mask)


def _runs(sequence: Sequence, ranges: list[range]) -> list[range]:
    """The slots that hold these positions."""
    runs: list[range] = []
    for positions in ranges:
        for number in range(positions.start // PAGE, pages_for(positions.stop)):
            shift = (sequence.pages[number] - number) * PAGE
            start, stop = max(positions.start, number * PAGE) + shift, min(positions.stop, (number + 1) * PAGE) + shift
            runs.append(range(runs.pop().start if runs and runs[-1].stop == start else start, stop))
    return runs
