"""A bias for the tiles of a step, and its gradient."""

import torch
from torch import Tensor

from foveate.kernels.cpu.steps import Step
from foveate.kernels.cpu.tiles import Lattice, Tiles
from foveate.kernels.scoring import Bias
from foveate.kernels.tensors import broadcast_strides
from foveate.planning.counting import take_from


class TensorBias:
    def __init__(self, bias: Bias, gradient: Tensor | None) -> None:
        self.values, self.gradient = bias.values, gradient

    def read(self, step: Step) -> Tensor:
        """It broadcasts to `(tiles, heads, rows, columns)`."""
        if isinstance(step.rows, Lattice) and isinstance(step.columns, Lattice):
            return _view(self.values, step.rows, step.columns, step.heads)
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.values.shape, self.values.stride()))
        offsets = _offsets(self.values, step)
        return self.values.as_strided((span,), (1,)).index_select(0, offsets.flatten()).view(offsets.shape)

    def add_gradient(self, step: Step, d_scores: Tensor) -> None:
        assert self.gradient is not None
        rows, columns = step.rows, step.columns
        if isinstance(rows, Lattice) and isinstance(columns, Lattice) and _are_apart(self.gradient, rows, columns):
            target = _view(self.gradient, rows, columns, step.heads)
            target += d_scores.sum_to_size(target.shape)
        else:
            offsets = _offsets(self.gradient, step)
            self.gradient.view(-1).scatter_add_(0, offsets.flatten(), d_scores.sum_to_size(offsets.shape).flatten())


class LineBias:
    """A function of the difference of two codes. It is worked out along a line, and the tiles are read from that."""

    def __init__(self, bias: Bias, gradient: Tensor | None) -> None:
        self.bias, self.gradient = bias, gradient
        self.known: tuple[Tiles, Tiles, _Differences] | None = None

    def read(self, step: Step) -> Tensor:
        differences, values = self._differences(step), self.bias.values[step.heads]
        if values.ndim == 1:
            return differences.spread(-values[:, None] * differences.line.abs())
        return differences.spread(values.index_select(1, differences.line.clamp(0, values.shape[1] - 1)))

    def add_gradient(self, step: Step, d_scores: Tensor) -> None:
        assert self.gradient is not None
        differences, target = self._differences(step), self.gradient[step.heads]
        d_line = differences.collect(d_scores)
        target.scatter_add_(1, differences.line.clamp(0, target.shape[1] - 1).expand_as(d_line), d_line)

    def _differences(self, step: Step) -> "_Differences":
        """Steps that differ only in their heads come together."""
        if self.known is None or self.known[0] is not step.rows or self.known[1] is not step.columns:
            assert self.bias.queries is not None and self.bias.keys is not None
            queries, keys = _codes(self.bias.queries, step.rows), _codes(self.bias.keys, step.columns)
            entries = self.bias.values.shape[1] if self.bias.values.ndim == 2 else None
            self.known = step.rows, step.columns, _Differences(queries, keys, entries)
        return self.known[2]


class _Differences:
    """`keys[tile, column] - queries[tile, row]`, as places on a `line`. Tiles of one kind are looked up once."""

    def __init__(self, queries: Tensor, keys: Tensor, entries: int | None) -> None:
        (count, self.height), self.width, device = queries.shape, keys.shape[1], keys.device
        shapes, self.kinds = torch.cat([queries, keys], 1) - keys[:, :1], None
        if count > 1 and torch.equal(shapes[1:], shapes[:-1]):
            shapes = shapes[:1]
        elif count > 1:
            shapes, self.kinds = shapes.unique(dim=0, return_inverse=True)
        queries, keys = shapes.split([self.height, self.width], 1)
        low, high = int((keys.amin(1) - queries.amax(1)).min()), int((keys.amax(1) - queries.amin(1)).max())
        self.places: Tensor | None = None  # of each pair,
        self.starts: Tensor | None = None  # or of each row, whose columns follow each other on the line
        if entries is not None and (high <= 0 or low >= entries - 1):
            # The whole step lies beyond the table's reach.
            self.line, self.kinds = torch.tensor([low], device=device), None
        elif high - low < 4 * (self.height + self.width) and bool((keys.diff() == 1).all()):
            self.line, self.starts = torch.arange(low, high + 1, device=device), -queries - low
        else:
            places = keys[:, None] - queries[..., None]
            if entries is not None:
                places, low, high = places.clamp_(0, entries - 1), max(low, 0), min(high, entries - 1)
            is_short = high - low < places.numel()
            self.line = torch.arange(low, high + 1, device=device) if is_short else places.flatten()
            self.places = places - low if is_short else torch.arange(places.numel(), device=device).view(places.shape)

    def spread(self, line: Tensor) -> Tensor:
        """From `(heads, line)` to `(tiles or 1, heads, rows or 1, columns or 1)`."""
        heads, length = line.shape
        if self.starts is not None:
            starts = self.starts[:, None] + torch.arange(heads, device=line.device)[:, None] * length
            tiles = line.flatten().unfold(0, self.width, 1).index_select(0, starts.flatten()).view(*starts.shape, -1)
        elif self.places is not None:
            places = self.places.flatten(1)[:, None].expand(-1, heads, -1)
            tiles = line.expand(len(places), -1, -1).gather(2, places).unflatten(2, (self.height, self.width))
        else:
            return line[None, :, :, None]
        return tiles if self.kinds is None else tiles.index_select(0, self.kinds)

    def collect(self, tiles: Tensor) -> Tensor:
        """The reverse: sums."""
        places = self.places if self.starts is None else self.starts
        if places is None:
            return tiles.sum((0, 2, 3))[:, None]
        if self.kinds is not None:
            tiles = tiles.new_zeros(len(places), *tiles.shape[1:]).index_add_(0, self.kinds, tiles)
        elif len(tiles) > 1:
            tiles = tiles.sum(0, keepdim=True)
        if self.starts is not None and len(tiles) == 1 and bool((self.starts.diff() == -1).all()):
            # Each row is moved one place to the left of the last, which lines up the diagonals.
            skewed = tiles.new_zeros(tiles.shape[1], self.height, length := len(self.line))
            skewed.as_strided(tiles.shape[1:], (self.height * length, max(length - 1, 1), 1), self.height - 1).copy_(
                tiles[0]
            )
            return skewed.sum(1)
        if self.starts is not None:
            places = places[..., None] + torch.arange(self.width, device=tiles.device)
        tiles = tiles.transpose(0, 1).flatten(1)
        return tiles.new_zeros(len(tiles), len(self.line)).scatter_add_(1, places.flatten().expand_as(tiles), tiles)


TileBias = TensorBias | LineBias


def tile_bias(bias: Bias | None, gradient: Tensor | None = None) -> TileBias | None:
    return None if bias is None else (TensorBias if bias.keys is None else LineBias)(bias, gradient)


def _codes(codes: Tensor, tiles: Tiles) -> Tensor:
    return take_from(codes, *tiles.indices(codes.device)).long()


def _are_apart(x: Tensor, rows: Lattice, columns: Lattice) -> bool:
    """Whether any two tiles have all of their entries in `x` in common, or none."""
    if rows.sequence_step:
        return x.shape[0] > 1 or rows.tile_step == columns.tile_step == 0
    return x.shape[2] > 1 or columns.tile_step == 0


def _view(x: Tensor, rows: Lattice, columns: Lattice, heads: slice) -> Tensor:
    """With a size of 1 along every axis that changes nothing."""
    sequence, head, row, column = broadcast_strides(x)
    tile = rows.sequence_step * sequence + rows.tile_step * row + columns.tile_step * column
    strides = tile, head, rows.token_step * row, columns.token_step * column
    sizes = rows.tiles, heads.stop - heads.start, rows.size, columns.size
    offset = rows.sequence * sequence + heads.start * head + rows.token * row + columns.token * column
    return x.as_strided(
        [size if stride else 1 for size, stride in zip(sizes, strides)], strides, x.storage_offset() + offset
    )


def _offsets(x: Tensor, step: Step) -> Tensor:
    """Where each pair's entry lies in memory, with a size of 1 along every axis that changes nothing."""
    (sequences, rows), (_, columns) = step.rows.indices(x.device), step.columns.indices(x.device)
    heads = torch.arange(step.heads.start, step.heads.stop, device=x.device)
    indices = sequences[:, None, None, None], heads[:, None, None], rows[:, None, :, None], columns[:, None, None]
    return sum(
        (index * stride for index, stride in zip(indices, broadcast_strides(x)) if stride), rows.new_zeros(1, 1, 1, 1)
    )
