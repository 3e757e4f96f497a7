"""Where tokens lie, and embeddings of that to add to a model's input."""

import torch
from torch import Tensor, nn

from foveate import distributed
from foveate.distributed.ring import Group
from foveate.engine.arguments import LONGEST, Documents, checked_packing
from foveate.methods.base import weights_shape
from foveate.nn.caching import Cache, checked_cache
from foveate.nn.rotary import angles, geometric
from foveate.patterns.base import whole_number
from foveate.planning import Shape
from foveate.planning.packing import number


def positions_of(
    q: Tensor, k: Tensor, key_mask: Tensor | None, documents: Documents | None, cache: Cache | None, group: Group = None
) -> tuple[Tensor, Tensor]:
    """The `(batch or 1, length)` positions of queries and keys, as patterns count them. Often they are one tensor."""
    if group is not None:
        if cache is not None:
            raise ValueError("positions with a group take no cache")
        positions = distributed.positions(k, 2, group=group, key_mask=key_mask, documents=documents)
        return positions, positions
    packing, shape = checked_packing(q, k, key_mask, documents), Shape(q.shape[0], 1, q.shape[2], k.shape[2])
    if cache is not None:
        positions = checked_cache(cache).positions(q, packing)
        return positions, positions
    numbering = number(packing, shape, q.device, positional=False)
    return numbering.queries.position, numbering.keys.position


def check_tokens(name: str, x: object, dim: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.ndim != 3 or x.shape[2] != dim:
        raise ValueError(f"{name} must be (batch, length, {dim}), not {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must hold floats, not {x.dtype}")


def checked_rows(
    x: Tensor, dim: int, key_mask: Tensor | None, documents: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The mask, as bools, and the documents of a `(batch, length, dim)` input."""
    check_tokens("x", x, dim)
    if isinstance(documents, tuple | list):
        raise TypeError("documents must be one tensor: a pair is for cross-attention")
    packing = checked_packing(x[:, None], x[:, None], key_mask, documents)
    return packing.key_mask, packing.documents


class AbsolutePositions(nn.Module):
    dim: int
    group: Group = None  # as for `Attention`

    def forward(
        self, x: Tensor, key_mask: Tensor | None = None, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        """Add the embeddings to `(batch, length, dim)`. `cache` is that of any layer that has yet to see `x`."""
        key_mask, documents = checked_rows(x, self.dim, key_mask, documents)
        _, positions = positions_of(x.unsqueeze(1), x.unsqueeze(1), key_mask, documents, cache, self.group)
        if key_mask is not None:
            positions = positions * key_mask
        most = x.shape[1] + (0 if cache is None else max(cache.lengths))
        return x + self.embed(positions, most if self.group is None else LONGEST, x.dtype).to(x.dtype)

    def embed(self, positions: Tensor, most: int, dtype: torch.dtype) -> Tensor:
        """All positions are below `most`."""
        raise NotImplementedError


class SinusoidalPositions(AbsolutePositions):
    """Features `2n` and `2n + 1` are the sine and cosine of `position * base ** (-2n / dim)` (Vaswani et al., 2017)."""

    def __init__(self, dim: int, base: float = 10_000.0, *, group: Group = None) -> None:
        super().__init__()
        self.group = group
        self.dim, self.frequencies = dim, geometric(dim, base, "SinusoidalPositions")

    def embed(self, positions: Tensor, most: int, dtype: torch.dtype) -> Tensor:
        turned = angles(positions, self.frequencies, dtype)
        return torch.stack([turned.sin(), turned.cos()], 3).flatten(2)

    def extra_repr(self) -> str:
        return str(self.dim)


class LearnedPositions(AbsolutePositions):
    """A learned vector for each of the first `max_length` positions of a document."""

    def __init__(
        self,
        max_length: int,
        dim: int,
        *,
        group: Group = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.group = group
        self.max_length = whole_number(max_length, "LearnedPositions' max_length", 1)
        self.dim = whole_number(dim, "LearnedPositions' dim", 1)
        self.weight = nn.Parameter(torch.empty(weights_shape(self, max_length, dim), device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def embed(self, positions: Tensor, most: int, dtype: torch.dtype) -> Tensor:
        # A packed row may be longer than the table, if none of its documents is. Only then is the device asked.
        if most > self.max_length:
            last = nn.functional.pad(positions.flatten(), (1, 0)).max()
            if self.group is not None:
                # Ranks that hold only early positions must raise too, or they would wait for the others.
                last = distributed.gather(last[None], 0, group=self.group).max()
            problem = f"LearnedPositions has a table of {self.max_length} positions, but a sequence has"
            if torch.compiler.is_compiling():
                torch._assert_async(last < self.max_length, f"{problem} more tokens")
                positions = positions.clamp(max=self.max_length - 1)
            elif (longest := int(last) + 1) > self.max_length:
                raise ValueError(f"{problem} {longest} tokens")
        return nn.functional.embedding(positions, self.weight)

    def extra_repr(self) -> str:
        return f"{self.max_length}, {self.dim}"
