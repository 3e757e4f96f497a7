"""Plan a pattern that is not a few ranges: apply its rule to the tiles that it may reach, and pack what it sees."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.patterns.base import Lanes, Nothing, Pattern
from foveate.patterns.tokens import Shape, Tokens
from foveate.planning.counting import expand_counts
from foveate.planning.ordering import Ordering
from foveate.planning.packing import Numbering
from foveate.planning.plan import TILE, ListedPass

ROWS_AT_ONCE = 64 * TILE
TILES_AT_ONCE = 512


def list_passes(
    numbering: Numbering, lanes: Lanes, pattern: Pattern, without: Pattern, shape: Shape, transposed: bool
) -> list[ListedPass]:
    """The pass over `lanes & pattern` less `without`, and its transpose if that is asked for."""
    batch, heads = map(max, pattern.planes(shape), without.planes(shape))
    batch = max(batch, len(numbering.queries.position), len(numbering.start), len(numbering.stop))
    device = numbering.key_rank.device
    forward, backward = _Lists(batch, heads), _Lists(batch, heads)
    for sequence, head in itertools.product(range(batch), range(heads)):
        seen, hidden = (x.plane(sequence, head, device) for x in (pattern, without))
        plane = _Plane(_of_sequence(numbering, sequence), lanes, seen, hidden)
        tiles, blocks = plane.candidates()
        forward.add(plane.rows, plane.columns, tiles, blocks, plane.visible)
        if transposed:
            blocks, order = blocks.sort(stable=True)
            backward.add(plane.columns, plane.rows, blocks, tiles[order], plane.visible_transposed)
    return [forward.finish(), backward.finish()] if transposed else [forward.finish()]


class _Plane:
    """The pairs of one sequence and head, in squares: a tile of rows against a block of columns."""

    def __init__(self, numbering: Numbering, lanes: Lanes, pattern: Pattern, without: Pattern) -> None:
        self.ordering = ordering = Ordering(numbering, lanes, [pattern])
        self.numbering, self.pattern, self.without = numbering, pattern, without
        self.rule = pattern & lanes if lanes.count > 1 else pattern
        self.rows = (numbering.queries.index if ordering.rows is None else ordering.rows)[0]
        self.columns = (numbering.keys.index if ordering.columns is None else ordering.columns)[0]
        self.real_rows, self.real_columns = (
            len(order) if real is None else int(real.sum())
            for order, real in [(self.rows, numbering.real_queries), (self.columns, numbering.real_keys)]
        )

    def candidates(self) -> tuple[Tensor, Tensor]:
        """The tile and block of each square that the pattern may reach, in order."""
        block_count = -(-len(self.columns) // TILE)
        squares = [self.rows.new_empty(0, dtype=torch.long)]
        for first in range(0, self.real_rows, ROWS_AT_ONCE):
            rows = slice(first, min(first + ROWS_AT_ONCE, self.real_rows))
            start, stop = self.ordering.bounds(self.pattern, Nothing(), rows)[0].long().unbind(1)
            base = torch.arange(rows.start, rows.stop, device=start.device) // TILE * block_count
            runs = torch.stack([base + start // TILE, (start < stop) * ((stop - 1) // TILE - start // TILE + 1)])
            # Most rows reach the same blocks as the row above.
            is_new = pad((runs[..., 1:] != runs[..., :-1]).any(0), (1, 0), value=True)
            begin, count = runs[:, is_new]
            owner, place = expand_counts(count)
            squares.append((begin[owner] + place).unique())
        square = torch.cat(squares)
        return square // block_count, square % block_count

    def visible(self, tiles: Tensor, blocks: Tensor) -> Tensor:
        """`(squares, TILE, TILE)`, or 1 in place of an axis along which nothing changes."""
        numbering, lane = self.numbering, torch.arange(TILE, device=tiles.device)
        rows, columns = tiles[:, None, None] * TILE + lane[:, None], blocks[:, None, None] * TILE + lane
        row, column = (
            self.rows[rows.clamp(max=self.real_rows - 1)],
            self.columns[columns.clamp(max=self.real_columns - 1)],
        )
        queries, keys = numbering.queries.map(lambda x: x[0][row]), numbering.keys.map(lambda x: x[0][column])
        visible = self.rule.sees(queries, keys)
        if not isinstance(self.without, Nothing):
            visible = visible & ~self.without.sees(queries, keys)
        start, stop = (
            (x + numbering.origin).expand(1, len(self.rows))[0][row] for x in (numbering.start, numbering.stop)
        )
        rank = numbering.key_rank[0][column]
        # Most squares lie wholly within a document, and keep their small shape.
        if bool((rank.amin(2) < start.amax(1)).any() | (rank.amax(2) >= stop.amin(1)).any()):
            visible = visible & (rank >= start) & (rank < stop)
        for real in (rows < self.real_rows, columns < self.real_columns):
            visible = visible if bool(real.all()) else visible & real
        return visible.expand(len(tiles), -1, -1)

    def visible_transposed(self, blocks: Tensor, tiles: Tensor) -> Tensor:
        return self.visible(tiles, blocks).mT


class _Lists:
    """Collects the visits of one plane after another."""

    def __init__(self, batch: int, heads: int) -> None:
        self.batch, self.heads = batch, heads
        self.rows: list[Tensor] = []
        self.columns: list[Tensor] = []
        self.column_count = self.order_start = 0
        self.keys: list[Tensor] = []  # of each visit: twice its tile's number over all planes, plus 1 if it has a mask
        self.visits: list[Tensor] = []
        self.bits: list[Tensor] = []

    def add(
        self,
        rows: Tensor,
        columns: Tensor,
        tiles: Tensor,
        blocks: Tensor,
        visible: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        first_tile = len(self.rows) * -(-len(rows) // TILE)
        # The heads of a sequence share its orders.
        if len(self.rows) % self.heads == 0:
            self.order_start = self._store(columns)
        self.rows.append(rows)
        for tile, block in zip(tiles.split(TILES_AT_ONCE), blocks.split(TILES_AT_ONCE)) if len(tiles) else []:
            seen = visible(tile, block)
            # Reductions over bytes are vectorised, and those over bools are not.
            needed, by_all = seen.view(torch.uint8).amax(1).bool(), seen.view(torch.uint8).amin((1, 2)).bool()
            self.keys.append((first_tile + tile[by_all]) * 2)
            self.visits.append(self.order_start + block[by_all] * TILE)
            square, lane = (needed & ~by_all[:, None]).expand(-1, TILE).nonzero(as_tuple=True)
            if len(square):
                seen = seen.expand(-1, TILE, TILE).mT[square, lane]
                self._pack(first_tile + tile[square], columns[block[square] * TILE + lane], seen)

    def finish(self) -> ListedPass:
        rows = torch.stack(self.rows[:: self.heads])
        nothing = rows.new_empty(0, dtype=torch.long)
        keys, order = torch.cat([nothing, *self.keys]).sort(stable=True)
        counts = keys.bincount(minlength=2 * len(self.rows) * -(-rows.shape[1] // TILE)).view(-1, 2)
        stop, masked = counts.sum(1).cumsum(0), counts[:, 1]
        spans = torch.stack([stop - counts.sum(1), stop - masked, stop, masked.cumsum(0) - masked], 1)
        # A spare entry gives each tensor an address, even when there is nothing to list.
        visits = pad(torch.cat([nothing, *self.visits])[order], (0, 1))
        bits = torch.cat([*self.bits, rows.new_zeros(1, 2, TILE)])
        spans = spans.view(self.batch, self.heads, -1, 4)
        return ListedPass(rows, torch.cat(self.columns), spans.int(), visits.int(), bits)

    def _store(self, columns: Tensor) -> int:
        self.columns.append(columns)
        self.column_count += len(columns)
        if self.column_count >= 2**31:
            raise ValueError("the pattern has more than 2³¹ columns in partly visible tiles: use coarser blocks")
        return self.column_count - len(columns)

    def _pack(self, tile: Tensor, column: Tensor, seen: Tensor) -> None:
        """Fill visits with single columns. `seen[n]` says which rows of `tile[n]` see `column[n]`."""
        tile, count = tile.unique_consecutive(return_counts=True)
        owner, place = expand_counts(-(-count // TILE))
        lane = place[:, None] * TILE + torch.arange(TILE, device=tile.device)
        count, first = count[owner, None], (count.cumsum(0) - count)[owner, None]
        # Spare lanes repeat the last column, unseen, so that a kernel loads only keys that the tile needs.
        entry = first + lane.minimum(count - 1)
        start = self._store(column[entry].flatten())
        self.keys.append(tile[owner] * 2 + 1)
        self.visits.append(start + torch.arange(len(owner), device=tile.device) * TILE)
        flags = (seen[entry] & (lane < count)[..., None]).view(torch.uint8).view(-1, 2, 4, 8, TILE)
        octets = flags[:, :, :, 0].clone()
        for bit in range(1, 8):
            octets.add_(flags[:, :, :, bit], alpha=1 << bit)
        self.bits.append(octets.mT.contiguous().view(torch.int32).squeeze(-1))


def _of_sequence(numbering: Numbering, sequence: int) -> Numbering:
    def select(x: Tensor) -> Tensor:
        return x[sequence % len(x), None]

    return Numbering._make(
        x.map(select) if isinstance(x, Tokens) else select(x) if isinstance(x, Tensor) else x for x in numbering
    )
