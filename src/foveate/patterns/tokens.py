"""What a pattern is told about a call and its tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Shape(NamedTuple):
    batch: int
    heads: int  # query heads
    q_len: int
    kv_len: int


class Tokens(NamedTuple):
    """Queries or keys. The fields are int32 tensors of one shape."""

    index: Tensor  # type: ignore[assignment]  # along the token's own tensor
    slot: Tensor  # the index of the key that it sits at; negative for a query ahead of all keys
    position: Tensor  # how many real tokens of its document come before it
    length: Tensor  # how many real keys its document has

    @staticmethod
    def last(count: int, kv_len: int, device: torch.device) -> "Tokens":
        """The last `count` tokens of one unpadded document, with the shape `(1, count)`."""
        index = torch.arange(count, dtype=torch.int32, device=device)[None]
        slot = index if count == kv_len else index + (kv_len - count)
        return Tokens(index, slot, slot, index.new_full((), kv_len).expand(1, count))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens(*map(function, self))
