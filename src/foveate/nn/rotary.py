"""Rotary positions (Su et al., 2021)."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from foveate.engine.arguments import checked_number
from foveate.kernels.tensors import constant, wide
from foveate.patterns.base import whole_number

AHEAD = 64  # positions


class Turn(NamedTuple):
    """The rotation at some positions, for queries and keys to share."""

    cos: Tensor  # (batch or 1, 1, length, size)
    sin: Tensor  # negative for the first feature of a pair
    interleaved: bool

    def __call__(self, x: Tensor) -> Tensor:
        if (size := self.cos.shape[3]) < x.shape[3]:
            turned, rest = x.split([size, x.shape[3] - size], 3)
            return torch.cat([self(turned), rest], 3)
        if x.shape[2] == 1:
            return self._turned(x, self.cos, self.sin)
        # With heads inside tokens, as projections leave them, every operation runs along memory.
        return self._turned(x.transpose(1, 2), self.cos.transpose(1, 2), self.sin.transpose(1, 2)).transpose(1, 2)

    def _turned(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        partners = x.unflatten(3, (-1, 2)).roll(1, 4).flatten(3) if self.interleaved else x.roll(x.shape[3] // 2, 3)
        return torch.addcmul(x * cos, partners, sin)


class Rotary(nn.Module):
    """Turns pairs of features by angles that grow with the position.

    Args:
        size: How many of a head's first features turn. Less than the head's size is a partial rotation.
        base: Pair `n` turns by `base ** (-2 * n / size)` radians a token.
        interleaved: Pair neighbours, as GPT-J does, and not the two halves, as Llama does.
        frequencies: Each pair's radians a token, in place of `base`, for scaled variants.
    """

    def __init__(
        self,
        size: int,
        base: float = 10_000.0,
        *,
        interleaved: bool = False,
        frequencies: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__()
        self.size, self.interleaved = size, interleaved
        if isinstance(frequencies, Tensor):
            if frequencies.requires_grad:
                raise ValueError("Rotary does not learn its frequencies: detach them")
            frequencies = frequencies.tolist()
        given = geometric(size, base, "Rotary") if frequencies is None else frequencies
        own = [checked_number("a frequency of Rotary", float(x)) for x in given]
        if 2 * len(own) != size:
            raise ValueError(f"Rotary needs a frequency for each pair of its {size} features, not {len(own)}")
        # Numbers and not a buffer, which `model.half()` would round.
        pairs = [(-x, x) for x in own]
        self.frequencies = tuple(x for group in (pairs if interleaved else zip(*pairs)) for x in group)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """Turn `(batch, heads, length, head size)` at `(batch or 1, length)` positions, by default from 0."""
        if x.ndim != 4 or x.shape[3] < self.size:
            raise ValueError(f"Rotary takes (batch, heads, length, {self.size} or more), not {tuple(x.shape)}")
        if not x.is_floating_point():
            raise TypeError(f"Rotary takes floats, not {x.dtype}")
        positions = torch.arange(x.shape[2], device=x.device)[None] if positions is None else positions
        if positions.shape not in ((1, x.shape[2]), (x.shape[0], x.shape[2])):
            raise ValueError(f"positions must be (batch or 1, {x.shape[2]}), not {tuple(positions.shape)}")
        return self.turn(positions, x.dtype)(x)

    def turn(self, positions: Tensor, dtype: torch.dtype) -> Turn:
        turned = angles(positions, self.frequencies, dtype).unsqueeze(1)
        return Turn(turned.cos().to(dtype), turned.sin().to(dtype), self.interleaved)

    def turn_at(self, position: int, like: Tensor) -> Turn:
        """For one token. Layers with equal frequencies share it, and it is made together with the next few."""
        cos, sin = _waves(self.frequencies, position // AHEAD, like.dtype, like.device)[position % AHEAD]
        return Turn(cos, sin, self.interleaved)

    def extra_repr(self) -> str:
        return f"{self.size}, interleaved={self.interleaved}"


def geometric(size: int, base: float, owner: str) -> tuple[float, ...]:
    """A frequency for each pair of features."""
    if whole_number(size, f"{owner}'s size", 2) % 2 or size > 2**20:
        raise ValueError(f"{owner}'s size must be even, and at most {2**20:,}, not {size}")
    if checked_number(f"{owner}'s base", base) <= 0:
        raise ValueError(f"{owner}'s base must be positive, not {base}")
    return tuple(float(base) ** (-pair / size) for pair in range(0, size, 2))


def angles(positions: Tensor, frequencies: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    """In float32 or wider, also under autocast, which leaves an elementwise product alone."""
    return positions.unsqueeze(-1) * constant(frequencies, wide(dtype), positions.device)


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _waves(
    frequencies: tuple[float, ...], block: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """On the host, so that no stream of a GPU can read them before another has written them."""
    turned = angles(torch.arange(AHEAD, device="cpu") + block * AHEAD, frequencies, dtype).view(AHEAD, 1, 1, 1, -1)
    return list(zip(turned.cos().to(device, dtype), turned.sin().to(device, dtype)))
