"""Patterns that single out tokens. The planner moves those together, so that they fill a few tiles."""

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

import torch
from torch import Tensor

from foveate.patterns.base import Pattern, immutable, whole_number
from foveate.patterns.tokens import Shape, Tokens


class Marked(Pattern):
    """Every query sees the marked keys."""

    # Marked queries also see every key.
    mutual: ClassVar[bool] = False

    def marks(self, tokens: Tokens) -> Tensor:
        raise NotImplementedError

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        return self.marks(keys) | self.marks(queries) if self.mutual else self.marks(keys)


@immutable
class Global(Marked):
    """`i` or `j` is a global token. `tokens` lists positions, or is a `(batch, kv_len)` bool tensor over slots."""

    tokens: Sequence[int] | Tensor
    mutual = True

    def __post_init__(self) -> None:
        tokens = self.tokens
        if isinstance(tokens, Tensor) and tokens.dtype == torch.bool and tokens.ndim == 2:
            return
        if isinstance(tokens, Tensor) and (tokens.ndim != 1 or tokens.dtype == torch.bool):
            raise ValueError(
                f"Global takes positions or a (batch, length) bool tensor, not {tokens.dtype} {tuple(tokens.shape)}"
            )
        if not hasattr(tokens, "__iter__"):
            raise TypeError(f"Global takes a list of positions, such as [0, 1], not {tokens!r}")
        listed = tokens.tolist() if isinstance(tokens, Tensor) else tokens
        object.__setattr__(self, "tokens", tuple([whole_number(x, "a global token's position", 0) for x in listed]))

    def marks(self, tokens: Tokens) -> Tensor:
        device = tokens.slot.device
        if isinstance(self.tokens, Tensor):
            flags, slot = self.tokens.to(device), tokens.slot.clamp(0, self.tokens.shape[1] - 1).long()
            return (flags[0, slot] if len(flags) == 1 else flags.take_along_dim(slot, 1)) & (tokens.slot >= 0)
        # Unlike `isin`, this never waits for the device.
        positions, position = _positions_on(device, tuple(self.tokens)), tokens.position.contiguous()
        return torch.searchsorted(positions, position) != torch.searchsorted(positions, position, right=True)

    def may_see(self, query: int, start: int, stop: int) -> bool:
        return any(position >= query or start <= position < stop for position in self.tokens)

    def goes_by_position(self) -> bool:
        return not isinstance(self.tokens, Tensor)

    def own_planes(self) -> tuple[int, int]:
        return len(self.tokens) if isinstance(self.tokens, Tensor) else 1, 1

    def planes(self, shape: Shape) -> tuple[int, int]:
        if isinstance(self.tokens, Tensor) and self.tokens.shape not in [
            (1, shape.kv_len),
            (shape.batch, shape.kv_len),
        ]:
            raise ValueError(
                f"Global's tensor is {tuple(self.tokens.shape)}, but (batch, kv_len) is {shape.batch, shape.kv_len}"
            )
        return self.own_planes()

    def plane(self, sequence: int, head: int, device: torch.device) -> Pattern:
        if isinstance(self.tokens, Tensor):
            return Global(self.tokens[sequence % len(self.tokens), None].to(device))
        return self


@immutable
class Summaries(Marked):
    """`j % stride >= stride - count`: the last `count` keys of every chunk."""

    stride: int
    count: int

    def __post_init__(self) -> None:
        self._count("stride", 1)
        self._count("count", 1)
        if self.count > self.stride:
            raise ValueError(f"a summary of {self.count} keys does not fit in a stride of {self.stride}")

    def marks(self, tokens: Tokens) -> Tensor:
        return tokens.position % self.stride >= self.stride - self.count

    def may_see(self, query: int, start: int, stop: int) -> bool:
        return start - start % self.stride + self.stride - self.count < stop


@lru_cache(maxsize=1024)
def _positions_on(device: torch.device, positions: tuple[int, ...]) -> Tensor:
    """Copied to the device once, since a copy waits for it."""
    return torch.tensor(sorted(positions), dtype=torch.int32, device=device)
