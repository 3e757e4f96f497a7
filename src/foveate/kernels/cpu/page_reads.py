"""Turn a step's visits into a few reads of the pool: views where slots follow each other, and gathers elsewhere.

A read is a batch of tiles. A tile is some slots of one sequence, for every key head. Its rows are the queries of a
group's heads.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.paging import PAGE, Visits

# The bits of each byte, as eight bools in one int64.
_SPREAD = torch.tensor([sum((x >> bit & 1) << 8 * bit for bit in range(8)) for x in range(256)], device="cpu")


class Limits(NamedTuple):
    """All that the reads depend on besides the visits. Sizes are in slots."""

    kv_heads: int
    rows: int
    capacity: int
    dtype: torch.dtype  # of masks
    unit: int  # a view starts and ends at a multiple of this
    least: int  # a shorter run is cheaper to copy than to read apart
    piece: int  # the most that a read copies
    most: int  # that a read views
    threads: int  # or 0, if a view can have only one tile


class Scratch:
    """Memory for copies that follow one another. Fresh memory for each takes longer to map than to fill."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, torch.dtype], Tensor] = {}

    def of(self, source: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For the next copy from that tensor of the pool."""
        key, count = (id(source), dtype), math.prod(shape)
        held = self._held.get(key)
        if held is None or held.numel() < count:
            held = self._held[key] = source.new_empty(shape, dtype=dtype)
        return held if held.shape == shape else held.view(-1)[:count].view(shape)


class View(NamedTuple):
    """Every row sees all of its slots, or nothing at all."""

    owners: list[int]  # each tile's sequence
    bits: list[int]  # where it starts among the bits of all visits
    start: int
    width: int
    stride: int = 0
    mask: None = None

    def take(self, x: Tensor, per: int, scratch: Scratch) -> Tensor:
        """`(tiles, kv_heads, width // per, size)` from a tensor of the pool that has one entry for so many slots."""
        size = x.shape[-1]
        return x.as_strided(
            (len(self.owners), x.shape[0], self.width // per, size),
            (self.stride // per * size, x.stride(0), size, 1),
            x.storage_offset() + self.start // per * size,
        )


class Gather(NamedTuple):
    """A short tile is filled up with a slot that it has already, since any other may hold NaN."""

    owners: list[int]
    bits: Tensor  # (tiles, kv_heads or 1, width) among those of all words, on the host
    slots: Tensor  # (tiles, kv_heads, width) among those of all key heads
    mask: Tensor | None  # (tiles, kv_heads or 1, rows or 1, width) of 0 or -inf

    def take(self, x: Tensor, per: int, scratch: Scratch) -> Tensor:
        index, size = (self.slots if per == 1 else self.slots // per).view(-1), x.shape[-1]
        copy = scratch.of(x, (index.numel(), size), x.dtype)
        return torch.index_select(x.view(-1, size), 0, index, out=copy).view(*self.slots.shape, size)


class Reads(NamedTuple):
    reads: list[View | Gather]
    owners: Tensor | None  # (tiles,) of all reads, unless each sequence has one tile, in order
    empty: Tensor | None  # (tiles, kv_heads or 1, rows or 1) bool: the rows that see nothing there, if there are any


@dataclass(order=True, slots=True)
class _Run:
    length: int
    sequence: int
    bit: int  # where it starts among the bits of all visits
    start: int  # and in the pool


def reads_of(visits: Visits, limits: Limits) -> Reads:
    device, pages, words = visits.pages.device, visits.pages.cpu(), visits.words.cpu()
    words = words.view(len(words), min(words.shape[1], limits.kv_heads), -1, words.shape[3])
    idle = ~words.any(3)
    runs = _runs(pages[:, 0], words, idle, limits) if pages.shape[1] == 1 else []
    gathers, blind = _gathers(pages, _without(words, runs) if runs else words, limits, device)
    # With no key at all, any slots will do.
    views = _joined(runs, limits) if runs or gathers else [View([0], [0], 0, limits.unit)]

    reads: list[View | Gather] = [x for view in views for x in ([view] if view.owners[1:] else _cut(view, limits))]
    reads += gathers
    owners = [owner for read in reads for owner in read.owners]
    empty = idle[owners]
    if blind is not None:
        empty = torch.cat([empty[: -len(blind)].expand(-1, *blind.shape[1:]), blind])
    return Reads(
        reads,
        None if owners == list(range(len(words))) else torch.tensor(owners, device=device),
        _for_all_rows(empty, limits).to(device) if empty.any() else None,
    )


def distances_of(read: View | Gather, queries: Tensor, keys: Tensor) -> Tensor:
    """`(tiles, kv_heads or 1, 1, q_len, width)`: the code of each slot less that of each query."""
    if isinstance(read, View):
        bits = (torch.tensor(read.bits, device="cpu")[:, None] + torch.arange(read.width, device="cpu"))[:, None]
    else:
        bits = read.bits
    bits, owners = bits.to(keys.device), torch.tensor(read.owners, device=keys.device)
    codes = keys[owners[:, None, None], (bits >> 6) % keys.shape[1]] + (bits & PAGE - 1)
    return codes[:, :, None, None] - queries[owners, None, None, :, None]


def _runs(pages: Tensor, words: Tensor, idle: Tensor, limits: Limits) -> list[_Run]:
    """The long stretches of the pool that all of a sequence's rows see, but for those that see nothing."""
    common = words.flatten(1, 2)
    if common.shape[1] > 1:
        common = _folded(words.masked_fill(idle[..., None], -1).flatten(1, 2), torch.bitwise_and)
        common = common * ~idle.flatten(1).all(1)[:, None, None]
    runs = []
    for sequence, (places, own) in enumerate(zip(pages.tolist(), common[:, 0].tolist())):
        run = _Run(0, sequence, -1, -1)
        for visit, (place, word) in enumerate(zip(places, own), sequence * len(own)):
            if word == -1:
                low, length = 0, PAGE
            elif word and limits.unit == 1:
                # Only its lowest stretch of ones. Adding the lowest one carries through that stretch.
                low = (word & -word).bit_length() - 1
                length = (word & ~(word + (1 << low)) & (1 << PAGE) - 1).bit_count()
            else:
                continue
            bit, start = visit * PAGE + low, place * PAGE + low
            if bit - run.bit == start - run.start == run.length:
                run.length += length
            else:
                runs.append(run := _Run(length, sequence, bit, start))
    # Short runs stay too if one view has them all, and rows that agree leave nothing to gather beside it.
    if (
        limits.unit == words.shape[1] == words.shape[2] == 1
        and len(runs) <= len(words)
        and len(_joined(runs, limits)) == 1
    ):
        return runs
    return [run for run in runs if run.length >= limits.least]


def _without(words: Tensor, runs: list[_Run]) -> Tensor:
    batch, _, _, visits = words.shape
    bits = sum((1 << run.length) - 1 << run.bit for run in runs).to_bytes(batch * visits * 8, "little")
    return words & ~torch.frombuffer(bytearray(bits), dtype=torch.int64).view(batch, 1, 1, visits)


def _joined(runs: list[_Run], limits: Limits) -> list[View]:
    """Runs of one length at even distances are read together."""
    views: list[View] = []
    for run in sorted(runs):
        if views and limits.threads and (last := views[-1]).width == run.length:
            count = len(last.owners)
            stride = last.stride if count > 1 else run.start - last.start
            if stride >= 0 and run.start == last.start + count * stride and (count + 1) * run.length <= limits.most:
                views[-1] = View([*last.owners, run.sequence], [*last.bits, run.bit], last.start, run.length, stride)
                continue
        views.append(View([run.sequence], [run.bit], run.start, run.length))
    return views


def _cut(view: View, limits: Limits) -> Iterator[View]:
    """One run in pieces for the cache, and in tiles for the threads."""
    start, stop = view.start, view.start + view.width
    while left := min(stop - start, limits.most) // limits.unit:
        count = min(_tiles_for_threads(limits), left) if stop - start >= limits.piece else 1
        width = left // count * limits.unit
        bit = view.bits[0] + start - view.start
        yield View(view.owners * count, list(range(bit, bit + count * width, width)), start, width, width)
        start += count * width


def _gathers(pages: Tensor, words: Tensor, limits: Limits, device: torch.device) -> tuple[list[Gather], Tensor | None]:
    """Of every slot that the words show, and the rows that see none of those in each tile."""
    if not words.any():
        return [], None
    words = words.expand(-1, max(words.shape[1], pages.shape[1]), -1, -1)
    batch, heads, rows, visits = words.shape
    bits = _set_bits(_folded(words.flatten(0, 1), torch.bitwise_or))
    bounds = torch.searchsorted(bits, torch.arange(batch * heads + 1, device="cpu") * (visits * PAGE))
    lengths = bounds.diff().view(batch, heads).amax(1).tolist()
    # Tiles are about as wide as most sequences need, so that a long one does not pad all the others.
    widest = min(2 * sum(lengths) // sum(map(bool, lengths)), -(-limits.piece // _tiles_for_threads(limits)))
    width = math.ceil(max(lengths) / math.ceil(max(lengths) / widest))
    tiles = [(sequence, offset) for sequence, length in enumerate(lengths) for offset in range(0, length, width)]
    owners, offsets = torch.tensor(tiles, device="cpu").unbind(1)

    starts, stops = (x.view(batch, heads, 1).index_select(0, owners) for x in (bounds[:-1], bounds[1:]))
    ranks = starts + offsets[:, None, None] + torch.arange(width, device="cpu")
    visible, bits = (ranks < stops)[:, :, None], bits.take(ranks.minimum(stops - 1))
    visit, slot = bits >> 6, bits & PAGE - 1
    if rows > 1:
        visible = visible & (words.mT.reshape(-1, rows)[visit] >> slot[..., None] & 1).bool().mT
    slots = pages.expand(-1, heads, -1).take(visit).long() * PAGE + slot
    slots = (slots + torch.arange(limits.kv_heads, device="cpu")[:, None] * limits.capacity).to(device)

    gathers, step = [], max(limits.piece // width, 1)
    for part in (slice(first, first + step) for first in range(0, len(tiles), step)):
        mask = None if visible[part].all() else _additive(_for_all_rows(visible[part], limits), limits.dtype).to(device)
        gathers.append(Gather(owners[part].tolist(), bits[part], slots[part], mask))
    return gathers, ~visible.any(3)


def _tiles_for_threads(limits: Limits) -> int:
    """The fused kernel deals out whole heads of tiles, so their number should be a multiple of the threads'."""
    return max(limits.threads // math.gcd(limits.threads, limits.kv_heads), 1)


def _for_all_rows(x: Tensor, limits: Limits) -> Tensor:
    return x if x.shape[2] in (1, limits.rows) else torch.cat([x] * (limits.rows // x.shape[2]), 2)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return visible.new_full(visible.shape, -math.inf, dtype=dtype).masked_fill_(visible, 0)


def _folded(words: Tensor, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Along the second axis. The halves may overlap, which neither `and` nor `or` minds."""
    while (half := -(-words.shape[1] // 2)) < words.shape[1]:
        words = join(words[:, :half], words[:, -half:])
    return words


def _set_bits(words: Tensor) -> Tensor:
    """Their indices among the bits of all words."""
    index = words.flatten().nonzero()[:, 0]
    found = _SPREAD.index_select(0, words.take(index).view(torch.uint8).int()).view(torch.bool).nonzero()[:, 0]
    return index.take(found >> 6) * PAGE + (found & PAGE - 1)
