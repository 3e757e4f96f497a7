"""Where a rank's tokens lie in the whole sequence. Ranks exchange six numbers for each chunk, not their masks.

As in `foveate.planning.packing`, a token's rank is the number of real tokens before it. Here that is called its count.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.distributed.layout import Layout, in_order
from foveate.distributed.ring import Ring
from foveate.patterns.tokens import Shape, Tokens
from foveate.planning import Packing
from foveate.planning.packing import number, ordinals


class Places(NamedTuple):
    """`(batch or 1, tokens)` int32 tensors."""

    slot: Tensor
    count: Tensor  # type: ignore[assignment]  # of real tokens before it in its sequence
    position: Tensor  # and in its document
    length: Tensor  # of its document, in real tokens
    real: Tensor  # 0 or 1

    @property
    def origin(self) -> Tensor:
        return self.count - self.position

    @property
    def tokens(self) -> Tokens:
        index = torch.arange(self.slot.shape[1], dtype=torch.int32, device=self.slot.device)
        return Tokens(index.expand_as(self.slot), self.slot, self.position, self.length)

    def at(self, rows: Tensor | slice) -> "Places":
        return Places(*(x[:, rows] for x in self))


def unpacked(layout: Layout, rank: int, device: torch.device) -> tuple[Places, Tensor]:
    """A rank's places, and the `(batch or 1, chunks + 1)` count at each edge of a chunk."""
    slot = layout.slots(rank, device)[None]
    places = Places(slot, slot, slot, torch.full_like(slot, layout.length), torch.ones_like(slot))
    return places, torch.tensor([layout.edges], dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def locate(ring: Ring, packing: Packing, device: torch.device) -> tuple[Places, Tensor]:
    """The same, following padding and documents."""
    layout, (key_mask, documents) = ring.layout, packing[:2]
    if (key_mask is None and documents is None) or not layout.length:
        return unpacked(layout, ring.rank, device)
    if key_mask is None:
        assert documents is not None
        key_mask = torch.ones_like(documents, dtype=torch.bool)
    documents = torch.zeros_like(key_mask) if documents is None else documents
    sizes, chunks = layout.sizes, layout.chunks(ring.rank)
    cuts = [sizes[chunk] for chunk in chunks]
    pieces = [_Piece.of(*x) for x in zip(key_mask.split(cuts, 1), documents.split(cuts, 1))]
    summaries = in_order(ring.gather(torch.stack([piece.summary for piece in pieces])))
    edges = pad(summaries[:, 0].T.cumsum(1), (1, 0)).int()

    # Only the first and the last document of a chunk can go on in another. Number those, and add up their lengths.
    filled = [chunk for chunk, size in enumerate(sizes) if size]
    _, head, tail, is_split, first, last = (summaries[filled] if 0 in sizes else summaries).unbind(1)
    document = torch.stack([first != last.roll(1, 0), is_split], 1).flatten(0, 1).cumsum(0)
    lengths = torch.stack([head, tail * is_split], 1).flatten(0, 1)
    found = []
    for chunk, (_, count, position, length, ordinal) in zip(chunks, pieces):
        if sizes[chunk]:
            at = 2 * filled.index(chunk)
            before = (lengths * (document == document[at]))[:at].sum(0)[:, None] * (ordinal == 0)
            after = (lengths * (document == document[at + 1]))[at + 2 :].sum(0)[:, None] * (ordinal == ordinal[:, -1:])
            count, position, length = count + edges[:, chunk, None], position + before, length + before + after
        found.append(torch.stack([count, position, length]).int())
    count, position, length = torch.cat(found, 2)
    return Places(layout.slots(ring.rank, device).expand_as(count), count, position, length, key_mask.int()), edges


class _Piece(NamedTuple):
    """A chunk, numbered as if it were alone."""

    # (6, batch): its real tokens, those of its first and last document, whether they differ, and their labels
    summary: Tensor
    count: Tensor  # type: ignore[assignment]
    position: Tensor
    length: Tensor
    ordinal: Tensor

    @staticmethod
    def of(key_mask: Tensor, documents: Tensor) -> "_Piece":
        (batch, size), documents = key_mask.shape, documents.long()
        if not size:
            return _Piece(documents.new_zeros(6, batch), documents, documents, documents, documents)
        numbering = number(Packing(key_mask, documents), Shape(batch, 1, size, size), key_mask.device, positional=True)
        _, _, position, length = numbering.keys
        ordinal = ordinals(documents)
        summary = key_mask.sum(1), length[:, 0], length[:, -1], ordinal[:, -1] > 0, documents[:, 0], documents[:, -1]
        return _Piece(torch.stack(summary), numbering.key_rank, position, length, ordinal)
