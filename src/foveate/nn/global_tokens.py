"""Learned tokens that join a sequence, and that every query sees."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from foveate.cache.step import sent
from foveate.methods.base import is_free_to_read, weights_shape
from foveate.nn.caching import Cache
from foveate.nn.positions import checked_rows, positions_of
from foveate.patterns import Global, Pattern, Summaries
from foveate.patterns.base import whole_number
from foveate.planning.counting import count_below, take


class Extended(NamedTuple):
    """A batch with global tokens in it. Room that a sequence does not use is padding at its end."""

    x: Tensor
    key_mask: Tensor | None
    documents: Tensor | None
    text_slots: Tensor  # (batch or 1, length) where the input's tokens are
    global_slots: Tensor  # (batch or 1, groups * count) and the learned ones

    def text(self, x: Tensor) -> Tensor:
        """The input's tokens, out of a `(batch, extended length, ...)` tensor."""
        return self._take(x, self.text_slots)

    def globals(self, x: Tensor) -> Tensor:
        """The learned tokens, likewise. `globals(key_mask)` tells which are real."""
        return self._take(x, self.global_slots)

    def _take(self, x: Tensor, slots: Tensor) -> Tensor:
        if x.shape[:2] != self.x.shape[:2]:
            raise ValueError(f"the extended (batch, length) is {tuple(self.x.shape[:2])}, but x is {tuple(x.shape)}")
        return x.flatten(0, 1).index_select(0, _rows(slots, x)).unflatten(0, (len(x), slots.shape[1]))


class GlobalTokens(nn.Module):
    """Puts `count` learned tokens at the front of each document, or after every so many of its real tokens.

    Join `pattern` to the layers' own with `|`. In a causal model, tokens at the front never see the text, so they
    carry nothing from it: give `every`, and a window at least that wide.

    Args:
        max_documents: The most that a row holds, for tokens at the front. Without it, each call counts them, which
            waits for the device and does not compile.
    """

    def __init__(
        self,
        dim: int,
        count: int = 1,
        *,
        every: int | None = None,
        max_documents: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.count = whole_number(dim, "dim", 1), whole_number(count, "count", 1)
        self.every = None if every is None else whole_number(every, "every", 1)
        self.max_documents = None if max_documents is None else whole_number(max_documents, "max_documents", 1)
        if every is not None and max_documents is not None:
            raise ValueError("max_documents applies to tokens at the front: with `every`, any number of documents fits")
        self.weight = nn.Parameter(torch.empty(weights_shape(self, count, dim), device=device, dtype=dtype))
        self.pattern: Pattern = Global(range(count)) if every is None else Summaries(every + count, count)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def forward(
        self, x: Tensor, key_mask: Tensor | None = None, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Extended:
        """Extend `(batch, length, dim)`. `cache` is that of any layer that has yet to see `x`."""
        (real, documents), (batch, length, _) = checked_rows(x, self.dim, key_mask, documents), x.shape
        _, position = positions_of(x[:, None], x[:, None], real, documents, cache)
        seen = [0] if cache is None else list(map(self._text_in, cache.lengths))
        if cache is not None and self.every is not None:
            learned = torch.tensor([[total - text] for total, text in zip(cache.lengths, seen)], device="cpu")
            position = position - sent(learned, x.device)
        # Each marked token brings a group of learned ones, before or after itself.
        marks = position == 0 if self.every is None else (position + 1) % self.every == 0
        marks = marks if real is None else marks & real
        groups = marks.sum(1, keepdim=True)
        room = self._room(length, seen, documents is not None, groups)
        extra = torch.arange(room * self.count, device=x.device)
        shifts = (marks.cumsum(1) - (0 if self.every is None else marks.long())).clamp(max=room) * self.count
        texts_before = count_below(shifts, room * self.count)[:, 1:].long()
        slots = shifts + torch.arange(length, device=x.device), texts_before + extra

        def joined(text: Tensor, learned: Tensor) -> Tensor:
            out = text.new_empty(batch, length + len(extra), *text.shape[2:])
            rows = out.flatten(0, 1)
            for part, places in zip((text, learned.expand(batch, *learned.shape[1:])), slots):
                rows = rows.index_copy_(0, _rows(places, out), part.flatten(0, 1))
            return rows.view_as(out)

        if documents is not None:
            documents = joined(
                documents, take(documents, (texts_before - int(self.every is not None)).clamp(max=length - 1))
            )
        if real is not None or documents is not None or min(seen) < max(seen):
            real = joined(marks.new_ones(batch, length) if real is None else real, extra < groups * self.count)
        return Extended(joined(x, self.weight.to(x.dtype).repeat(1, room, 1)), real, documents, *slots)

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.count}, every={self.every}, max_documents={self.max_documents}"

    def _text_in(self, length: int) -> int:
        """How many of a cached sequence's tokens are not learned ones."""
        if self.every is None:
            text, is_cut = max(length - self.count, 0), 0 < length <= self.count
        else:
            groups, rest = divmod(length, self.every + self.count)
            text, is_cut = groups * self.every + rest, rest >= self.every
        if is_cut:
            raise ValueError(
                f"a cached sequence of {length} tokens parts a group of global tokens from the token that brought it: "
                "roll back over both"
            )
        return text

    def _room(self, length: int, seen: list[int], is_packed: bool, groups: Tensor) -> int:
        """For how many groups of learned tokens in a row."""
        if self.every is not None:
            return (max([text % self.every for text in seen]) + length) // self.every
        if not is_packed or not groups.numel() or not length:
            return int(length > 0 and 0 in seen)
        if self.max_documents is None:
            if torch.compiler.is_compiling():
                raise ValueError("to compile GlobalTokens with documents, give it max_documents")
            return int(groups.max())
        fits, problem = groups.max() <= self.max_documents, f"a row holds more than max_documents={self.max_documents}"
        if not is_free_to_read(fits):
            torch._assert_async(fits, problem)
        elif not fits:
            raise ValueError(problem)
        return self.max_documents


def _rows(slots: Tensor, x: Tensor) -> Tensor:
    """In `x.flatten(0, 1)`, where whole rows are copied faster than `gather` copies elements."""
    return (slots + torch.arange(len(x), device=x.device)[:, None] * x.shape[1]).flatten()
