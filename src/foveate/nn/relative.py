"""Learned biases by relative position. Calling one gives the `bias` for `fv.attention`."""

import math

import torch
from torch import Tensor, nn

from foveate.biases import ALiBi, RelativeBias
from foveate.kernels.tensors import constant
from foveate.methods.base import weights_shape
from foveate.patterns.base import whole_number
from foveate.patterns.layouts import PerAxis, checked_grid

FARTHEST = 2**20


class LearnedBias(nn.Module):
    heads: int
    weight: nn.Parameter

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)


class RelativeTable(LearnedBias):
    """A bias for each head and each difference of positions up to `radius`. Farther pairs share the last entry.

    On a `grid`, which follows `offset` other tokens, the radius may be given for each axis, and by default spans it.
    """

    def __init__(
        self, heads: int, radius: PerAxis | None = None, *, grid: PerAxis | None = None, offset: int = 0
    ) -> None:
        super().__init__()
        self.heads, self.offset = whole_number(heads, "RelativeTable's heads", 1), offset
        self.grid = None if grid is None else checked_grid(grid, "RelativeTable")
        if radius is None:
            if self.grid is None:
                raise ValueError("RelativeTable needs a radius, or a grid")
            radius = [extent - 1 for extent in self.grid]
        axes = 1 if self.grid is None else len(self.grid)
        radii = radius if isinstance(radius, tuple | list) else [radius] * axes
        sizes = [2 * whole_number(one, "RelativeTable's radius", 0) + 1 for one in radii]
        self.weight = nn.Parameter(torch.empty(weights_shape(self, heads, *sizes)))
        self.reset_parameters()
        self()  # checks the rest

    def forward(self) -> RelativeBias:
        return RelativeBias(self.weight, self.grid, self.offset)

    def extra_repr(self) -> str:
        return f"{self.heads}, {tuple(size // 2 for size in self.weight.shape[1:])}, grid={self.grid}"


class RelativeBuckets(LearnedBias):
    """T5's bias: a bucket for each near distance, then ever wider ones up to `max_distance`.

    Unless it is `causal`, each direction has half of the buckets. `weight` is T5's `relative_attention_bias.weight`.
    """

    def __init__(self, heads: int, buckets: int = 32, max_distance: int = 128, *, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = whole_number(heads, "RelativeBuckets' heads", 1), causal
        count = whole_number(buckets, "RelativeBuckets' buckets", 4) // (1 if causal else 2)
        exact = count // 2
        if whole_number(max_distance, "RelativeBuckets' max_distance", exact + 1) > FARTHEST:
            raise ValueError(f"RelativeBuckets' max_distance may be {FARTHEST:,}, not {max_distance:,}")
        # T5 finds the edges in float32, and its checkpoints depend on how they round.
        distance = torch.arange(max_distance + 1, dtype=torch.float32, device="cpu")
        wider = (distance.clamp(min=exact) / exact).log() / math.log(max_distance / exact) * (count - exact)
        earlier = (distance.clamp(max=exact).long() + wider.long()).clamp(max=count - 1).tolist()
        self.buckets = (*earlier[::-1], *(0 if causal else count + bucket for bucket in earlier[1:]))
        self.weight = nn.Parameter(torch.empty(weights_shape(self, buckets, heads)))
        self.reset_parameters()

    def forward(self) -> RelativeBias:
        return RelativeBias(self.weight.T.index_select(1, constant(self.buckets, torch.int64, self.weight.device)))

    def extra_repr(self) -> str:
        return f"{self.heads}, {len(self.weight)}, {len(self.buckets) // 2}, causal={self.causal}"


class LearnedSlopes(LearnedBias):
    """Makes the parameter in an `ALiBi` one of a layer's."""

    def __init__(self, slopes: Tensor) -> None:
        super().__init__()
        self.heads, self.weight = len(slopes), slopes  # type: ignore[assignment]

    def reset_parameters(self) -> None:
        self.weight.detach().copy_(ALiBi(self.heads).slopes)

    def forward(self) -> ALiBi:
        return ALiBi(self.weight)
