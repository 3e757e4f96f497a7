"""A batch of equal tiles of tokens, read as `(tiles, heads, size, features)` and written likewise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Lattice(NamedTuple):
    """Tiles that are a view, however far they overlap.

    Token `c` of tile `t` is `token + t * tile_step + c * token_step` of sequence `sequence + t * sequence_step`.
    """

    tiles: int
    size: int
    sequence: int
    token: int
    sequence_step: int = 0
    tile_step: int = 0
    token_step: int = 1
    nbytes: int = 0

    def indices(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The `(tiles,)` sequences and the `(tiles, size)` tokens."""
        tile, lane = torch.arange(self.tiles, device=device), torch.arange(self.size, device=device)
        tokens = self.token + tile[:, None] * self.tile_step + lane * self.token_step
        return self.sequence + tile * self.sequence_step, tokens

    def read(self, x: Tensor, heads: slice) -> Tensor:
        sequence, head, token, feature = x.stride()
        return x.as_strided(
            (self.tiles, heads.stop - heads.start, self.size, x.shape[3]),
            (self.sequence_step * sequence + self.tile_step * token, head, self.token_step * token, feature),
            x.storage_offset() + self.sequence * sequence + heads.start * head + self.token * token,
        )

    def write(self, x: Tensor, heads: slice, values: Tensor) -> None:
        self.read(x, heads).copy_(values)

    def add(self, x: Tensor, heads: slice, values: Tensor) -> None:
        target = self.read(x, heads)
        # Tiles share no token within this many of their own.
        apart = self.tile_step // math.gcd(self.tile_step, self.token_step)
        are_interleaved = 0 < self.tiles * self.tile_step <= self.token_step
        if self.tiles == 1 or self.sequence_step or apart >= self.size or are_interleaved:
            target.add_(values)
        elif apart == 0:
            target[0].add_(values.sum(0))
        else:
            axis, size = (0, 1) if apart * self.tiles < self.size else (2, apart)
            for part, value in zip(target.split(size, axis), values.split(size, axis)):
                part.add_(value)


class Gathered:
    """Tiles of any tokens, each from its own first head if `heads` are given. Those of columns may repeat a token."""

    def __init__(self, sequences: Tensor, tokens: Tensor, heads: Tensor | None = None, run: int = 1) -> None:
        self.sequences, self.tokens, self.heads = sequences, tokens, heads
        self.size, self.run = tokens.shape[1], run  # a tile is made of runs of this many tokens
        self.rows: dict[tuple[int, ...], Tensor] = {}  # for each layout of a tensor

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.tokens, *list(self.rows.values())))

    def indices(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.sequences, self.tokens

    def read(self, x: Tensor, heads: slice) -> Tensor:
        # Tokens that follow each other in memory are copied as one row.
        matrix, rows = self._locate(x, heads, self.run if x.stride()[2:] == (x.shape[3], 1) else 1)
        return matrix.index_select(0, rows).view(self.tokens.shape[0], -1, self.size, x.shape[3])

    def write(self, x: Tensor, heads: slice, values: Tensor) -> None:
        matrix, rows = self._locate(x, heads)
        values = values.to(x.dtype).reshape(len(rows), -1)
        if x.is_cpu and x.shape[3] % 8 == 0 and x.storage_offset() == 0 and x.stride(3) == 1:
            # The kernel moves one element at a time, so it gets the widest kind.
            matrix, values = matrix.view(torch.complex128), values.contiguous().view(torch.complex128)
        matrix.index_copy_(0, rows, values)

    def add(self, x: Tensor, heads: slice, values: Tensor) -> None:
        matrix, rows = self._locate(x, heads)
        matrix.index_add_(0, rows, values.to(x.dtype).reshape(len(rows), -1))

    def _locate(self, x: Tensor, heads: slice, run: int = 1) -> tuple[Tensor, Tensor]:
        """`x` as a matrix, whose first axis is three times as fast to index as any other, and the tiles' rows in it."""
        (batch, all_heads, length, features), strides, count = x.shape, x.stride(), heads.stop - heads.start
        unit = math.gcd(*strides[:3]) or 1
        _, _, sequence, head, token = layout = count, run, *(stride // unit for stride in strides[:3])
        if layout not in self.rows:
            planes = (torch.arange(count, device=x.device) * head).add(self.sequences[:, None], alpha=sequence)
            planes = planes if self.heads is None else planes.add_(self.heads[:, None], alpha=head)
            self.rows[layout] = planes[..., None].add(self.tokens[:, None, ::run], alpha=token).reshape(-1)
        last = (batch - 1) * sequence + (all_heads - heads.start - 1) * head + (length - run) * token
        shape = last + 1, run * features
        return x.as_strided(shape, (unit, strides[3]), x.storage_offset() + heads.start * strides[1]), self.rows[layout]


Tiles = Lattice | Gathered


def tiles_of(sequences: Tensor, tokens: Tensor, device: torch.device) -> Tiles:
    """A view where the `(tiles,)` sequences and `(tiles, size)` tokens allow one."""
    (count, size), listed, corner = tokens.shape, sequences.tolist(), tokens[:2, :2].tolist()
    steps = listed[1 % count] - listed[0], corner[-1][0] - corner[0][0], corner[0][-1] - corner[0][0] + (size == 1)
    if (
        min(steps[0], steps[1], steps[2] - 1) >= 0
        and listed == [listed[0] + steps[0] * tile for tile in range(count)]
        and torch.equal(tokens[1:], tokens[:-1] + steps[1])
        and bool((tokens[0].diff() == steps[2]).all())
    ):
        return Lattice(count, size, listed[0], corner[0][0], *steps)
    breaks = (tokens.diff() - 1).abs_().amax(0).nonzero()[:, 0] + 1
    return Gathered(sequences.to(device), tokens.to(device), run=math.gcd(size, *breaks.tolist()))
