"""Feature maps for `Linear` and `LocalLinear`. Each takes `(..., head_dim)` and gives `(..., features)`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from foveate.kernels.tensors import wide, without_autocast
from foveate.patterns.base import whole_number

__all__ = ["Exp", "Polynomial"]
MOST_FEATURES = 2**18


class FeatureMap(nn.Module):
    """Computed in float32 or wider."""

    def width(self, head_dim: int) -> int:
        """The number of features. Raises if the map does not suit this head size."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"


class Exponential(FeatureMap):
    """Attention asks for the logarithms of these features, and so never meets one that overflows."""

    def logarithm(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.logarithm(x).exp()


class Exp(Exponential):
    """The learned `exp(W x + b)`, which heads, queries and keys share. It has `head_dim` features by default."""

    def __init__(self, head_dim: int, features: int | None = None) -> None:
        super().__init__()
        features, head_dim = checked_shape("Exp", head_dim if features is None else features, head_dim)
        self.weight, self.bias = nn.Parameter(torch.empty(features, head_dim)), nn.Parameter(torch.empty(features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=(3 * self.weight.shape[1]) ** -0.5)
        nn.init.zeros_(self.bias)

    def width(self, head_dim: int) -> int:
        return checked_width(self, self.weight, head_dim)

    def logarithm(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            x = x.to(wide(x.dtype))
            return linear(x, self.weight.to(x), self.bias.to(x))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {len(self.weight)}"


class Polynomial(FeatureMap):
    """Features whose product is exactly `(q·k + c) ** degree`. Degree 2 has about `head_dim ** 2 / 2` of them."""

    def __init__(self, degree: int = 2, c: float = 1.0) -> None:
        super().__init__()
        self.degree = whole_number(degree, "Polynomial's degree", 2)
        if self.degree % 2 or self.degree > 16:
            raise ValueError(f"Polynomial's degree must be even, so that no weight is negative, up to 16, not {degree}")
        if isinstance(c, bool) or not isinstance(c, int | float):
            raise TypeError(f"Polynomial's c must be a number, not {c!r}")
        if not 0 <= c <= 1e9:
            raise ValueError(f"Polynomial's c must be from 0 to 1e9, not {c}")
        self.c = float(c)

    def width(self, head_dim: int) -> int:
        if (count := _count(head_dim + 1, self.degree)) > MOST_FEATURES:
            raise ValueError(
                f"{self!r} needs {count:,} features for heads of {head_dim}, and {MOST_FEATURES:,} is the most"
            )
        return count

    def forward(self, x: Tensor) -> Tensor:
        self.width(x.shape[-1])
        return _power(pad(x.to(wide(x.dtype)), (0, 1), value=self.c**0.5), self.degree)

    def of_products(self, products: Tensor) -> Tensor:
        """The kernel itself, from `q·k`."""
        return (products + self.c) ** self.degree

    def extra_repr(self) -> str:
        return f"{self.degree}, c={self.c}"


def _power(x: Tensor, degree: int) -> Tensor:
    """Features whose product is that of the `x`, to the power of `degree`."""
    if degree == 1:
        return x
    if degree % 2:
        return (_power(x, degree - 1).unsqueeze(-1) * x.unsqueeze(-2)).flatten(-2)
    return _Pairs.apply(_power(x, degree // 2)).flatten(-2)


class _Pairs(torch.autograd.Function):
    """Each pair of features once: row `s` has those that lie `s` apart on a ring, for `s` up to half way round.

    A pair stands for both of its orders, except in the first row and, for an even size, the last.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        rotations, x = _ring(x).unfold(-1, size := x.shape[-1], 1), x.unsqueeze(-2)
        # Left to itself, the product would take the layout of the overlapping view.
        room = None if torch.compiler.is_compiling() else x.new_empty(rotations.shape)
        pairs = torch.mul(rotations, x * 2**0.5, out=room)
        pairs[..., :: (size + 1) // 2, :] = rotations[..., :: (size + 1) // 2, :] * x
        return pairs

    @staticmethod
    def backward(ctx: Any, d_pairs: Tensor) -> Tensor:
        """Row by row, since autograd would make several tensors as large as the pairs."""
        (x,), size = ctx.saved_tensors, d_pairs.shape[-1]
        d_x, d_ring = torch.zeros_like(x), torch.zeros_like(ring := _ring(x))
        for shift, d_row in enumerate(d_pairs.unbind(-2)):
            weight = 2**0.5 if shift % ((size + 1) // 2) else 1
            d_x.addcmul_(d_row, ring[..., shift : shift + size], value=weight)
            d_ring[..., shift : shift + size].addcmul_(d_row, x, value=weight)
        return d_x + d_ring[..., :size] + pad(d_ring[..., size:], (0, size - size // 2))


def _ring(x: Tensor) -> Tensor:
    return torch.cat([x, x[..., : x.shape[-1] // 2]], -1)


def _count(size: int, degree: int) -> int:
    if degree % 2:
        return size * (_count(size, degree - 1) if degree > 1 else 1)
    size = _count(size, degree // 2)
    return size * (size // 2 + 1)


def checked_shape(owner: str, features: int, head_dim: int) -> tuple[int, int]:
    head_dim, features = (
        whole_number(head_dim, f"{owner}'s head_dim", 1),
        whole_number(features, f"{owner}'s features", 1),
    )
    if head_dim > 256 or features > MOST_FEATURES:
        raise ValueError(
            f"{owner} takes a head_dim up to 256 and {MOST_FEATURES:,} features, not {head_dim} and {features}"
        )
    return features, head_dim


def checked_width(owner: nn.Module, weight: Tensor, head_dim: int) -> int:
    if head_dim != weight.shape[1]:
        raise ValueError(f"{owner!r} is for heads of size {weight.shape[1]}, but these have size {head_dim}")
    return len(weight)
