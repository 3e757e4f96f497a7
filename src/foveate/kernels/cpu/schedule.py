"""A plan as a sequence of steps, each a batch of equal tiles that fits the processor's cache."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from foveate.kernels.cpu.batching import LANES, LOWEST, STEP_COST, Batch, batches, how_many
from foveate.kernels.cpu.cutting import READ_COST
from foveate.kernels.cpu.lists import ListTiles
from foveate.kernels.cpu.ranges import MOST_COLUMNS, RangeTiles
from foveate.kernels.cpu.steps import Masks, Step
from foveate.kernels.cpu.tiles import Lattice, Tiles, tiles_of
from foveate.planning import Plan, RangePass
from foveate.planning.counting import spans

TALL = 192  # where products are no faster than in the fused kernel, it wins from this height
ONLY_SLIGHT = 2**31  # no height: the fused kernel gets only the steps that are too slight for products
MOST_KEPT = 2**25  # bytes of masks and indices that stay with a plan which is used again


class Style(NamedTuple):
    """All that a schedule depends on, besides its plan."""

    kv_heads: int
    pairs: int  # in one step
    fuse_from: float  # the height of tiles from which the fused kernel beats products; infinite if it cannot serve
    dtype: torch.dtype  # of masks
    device: torch.device
    read_cost: int = READ_COST


class Schedule:
    def __init__(self, plan: Plan, style: Style) -> None:
        self.parts: list[_Part] = []
        for one in plan.passes:
            one, merges = tree_map_only(torch.Tensor, torch.Tensor.cpu, one), bool(self.parts)
            if isinstance(one, RangePass):
                # For a few queries, copying keys costs more than the products, so each range is a view of its own.
                for bounds in one.bounds.split(1, 1) if plan.shape.q_len < LANES else [one.bounds]:
                    group, for_fused = plan.shape.heads // style.kv_heads, style.fuse_from <= TALL
                    source = RangeTiles(
                        one._replace(bounds=bounds), plan.shape.heads, group, for_fused, style.read_cost
                    )
                    self.parts.append(_Part(source, plan, style, bool(self.parts)))
            else:
                heads = range(one.spans.shape[1]) if one.spans.shape[1] > 1 else [None]
                self.parts += [_Part(ListTiles(one, head), plan, style, merges) for head in heads]
        self.merges = any(part.merges or part.is_cut for part in self.parts)
        self.writes_every_row = sum(part.rows for part in self.parts if not part.merges) == math.prod(plan.shape[:3])
        self.runs, self.kept = [0, 0], list[Step]()
        # Tiles hold about as much again as the passes.
        plan.nbytes += sum(x.nbytes for one in plan.passes for x in one if x is not None)

    def pairs(self) -> int:
        return sum(len(x.numbers) * x.height * x.width * part.heads for part in self.parts for x in part.batches)

    def steps(self, plan: Plan, backward: bool = False) -> Iterator[Step]:
        """Made a few at a time, so that memory stays linear. A second call keeps them, if they are small."""
        self.runs[backward] += 1
        if self.kept:
            yield from self.kept
            return
        kept, nbytes = list[Step](), 0 if self.runs[backward] == 2 else MOST_KEPT
        for steps in itertools.chain.from_iterable(self.parts):
            yield from steps
            if nbytes < MOST_KEPT:
                kept += steps
                nbytes += steps[0].nbytes
        if nbytes < MOST_KEPT:
            self.kept = kept
            plan.nbytes += nbytes


class _Part:
    """The tiles of one pass. Where all sequences share the pass, its tiles are numbered once for each."""

    def __init__(self, source: RangeTiles | ListTiles, plan: Plan, style: Style, merges: bool) -> None:
        self.source, self.style, self.merges = source, style, merges
        batch, heads, q_len, _ = plan.shape
        self.group = heads // style.kv_heads
        self.heads, self.stacked = (heads, self.group) if source.head is None else (1, 1)
        self.planes, self.tops, copies = source.planes.tolist(), source.tops.tolist(), batch // source.batch
        heights, widths, room = (x.repeat(copies) for x in (source.heights, source.widths, source.room))
        pairs = STEP_COST // self.heads if q_len < LANES and source.batch > 1 else style.pairs // self.stacked
        is_coarse = style.fuse_from > TALL and q_len >= LANES
        self.batches = list(batches(heights, widths, room, self.heads, pairs, is_coarse))
        self.rows = int(source.heights[source.widths > 0].sum()) * copies * self.heads
        self.is_cut = any(x.width > self._most_columns(x) for x in self.batches)

    def __iter__(self) -> Iterator[list[Step]]:
        """Steps that differ only in their heads come together, and share their indices and masks."""
        for batch in self.batches:
            fused = self._fuses(batch)
            for span in spans(batch.width, self._most_columns(batch), 256):
                rows, columns, masks = (self._view if batch.is_view else self._gather)(batch, span, fused)
                if self.style.device.type != "cpu":
                    masks = masks.to(self.style.device)
                pairs = self.style.pairs // (len(batch.numbers) * self.stacked)
                fit = how_many(batch.height, span.stop - span.start, pairs, 2 * self.heads)
                # The fused kernel holds nothing of a view's keys.
                fit = self.heads if fused and batch.height < LANES and isinstance(columns, Lattice) else fit
                rest = rows, columns, masks, self.merges or span.start > 0, fused
                yield [Step(heads, kv_heads, *rest) for heads, kv_heads in self._heads(fit)]

    def _fuses(self, batch: Batch) -> bool:
        # Later tokens can move a listed tile into the last batch of its shape, which must give it the same bits.
        if isinstance(self.source, ListTiles) and batch[1:] == self.batches[0][1:]:
            batch = self.batches[0]
        # Products take several operations, and new code for an odd shape.
        pairs = len(batch.numbers) * batch.height * batch.width * self.heads
        is_odd = batch.height % LANES or batch.width % LANES or len(batch.numbers).bit_count() > 1
        is_remnant = batch.height < LANES or (batch.height < LOWEST and (batch.is_view or batch.width % LANES > 0))
        is_slight = is_remnant or pairs < (2 * STEP_COST if is_odd else STEP_COST // 4)
        return batch.height >= self.style.fuse_from or (is_slight and self.style.fuse_from < math.inf)

    def _most_columns(self, batch: Batch) -> int:
        fit = self.style.pairs // (batch.height * self.stacked) // 256 * 256
        return MOST_COLUMNS if self._fuses(batch) else min(max(fit, 512), MOST_COLUMNS)

    def _heads(self, fit: int) -> list[tuple[slice, slice]]:
        """The query heads and key heads of each step, which has at most `fit` key heads."""
        if (head := self.source.head) is not None:
            return [(slice(head, head + 1), slice(head // self.group, head // self.group + 1))]
        shared = spans(self.style.kv_heads, fit)
        return [(slice(x.start * self.group, x.stop * self.group), x) for x in shared]

    def _view(self, batch: Batch, span: slice, fused: bool) -> tuple[Tiles, Tiles, Masks]:
        source, (copy, tile) = self.source, divmod(batch.numbers[0], len(self.tops))
        assert isinstance(source, RangeTiles)
        sequence, top = copy + self.planes[tile], self.planes[tile] * source.length + self.tops[tile]
        rows = Lattice(1, batch.height, sequence, source.first_rows[tile])
        columns = Lattice(1, span.stop - span.start, sequence, source.first_columns[tile] + span.start)
        return rows, columns, source.masks([tile], slice(top, top + batch.height), span, fused, self.style.dtype)

    def _gather(self, batch: Batch, span: slice, fused: bool) -> tuple[Tiles, Tiles, Masks]:
        source, device, numbers = self.source, self.style.device, torch.tensor(batch.numbers)
        tiles = numbers % len(self.tops)
        planes = source.planes[tiles]
        sequences = numbers // len(self.tops) + planes
        places = source.tops[tiles, None] + torch.arange(batch.height)
        return (
            tiles_of(sequences, source.rows(tiles, places), device),
            tiles_of(sequences, source.columns(tiles, span), device),
            source.masks(
                tiles.tolist(), places.add(planes[:, None], alpha=source.length), span, fused, self.style.dtype
            ),
        )
