"""FAVOR+ (Choromanski et al., 2021): linear attention whose random features estimate softmax attention."""

import math

import torch
from torch import Tensor

from foveate.features import Exponential, checked_shape, checked_width
from foveate.kernels.tensors import wide, without_autocast
from foveate.methods.base import Call, Method, Result
from foveate.methods.linear import sight_of
from foveate.methods.mapped import Sums
from foveate.methods.sights import Sight, linear_sums
from foveate.methods.unpacking import one_by_one


class Performer(Method):
    """Estimates each weight `exp(scale * q·k)` without bias, by positive random features.

    The features are a buffer, `projection`. They stay as they are until `redraw()`.

    Args:
        orthogonal: Draw them in orthogonal blocks, which lowers the error, or independently.
    """

    options = frozenset({"scale"})
    projection: Tensor  # (features, head_dim)

    def __init__(
        self, head_dim: int, features: int = 256, *, causal: bool, seed: int = 0, orthogonal: bool = True
    ) -> None:
        super().__init__()
        self.causal, self.orthogonal = self._flag("causal", causal), self._flag("orthogonal", orthogonal)
        self.positional = causal
        self.seed = self._seed(seed)
        self.register_buffer("projection", torch.empty(checked_shape("Performer", features, head_dim)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.redraw(torch.Generator().manual_seed(self.seed))

    @torch.inference_mode(False)
    def redraw(self, generator: torch.Generator | None = None) -> None:
        """Draw new features, from PyTorch's generator for the CPU unless another is given."""
        count, size = self.projection.shape
        rows = torch.randn(-(-count // size), size, size, generator=generator, dtype=torch.float64, device="cpu")
        if self.orthogonal:
            # QR's own choice of signs would favour some directions. Directions and lengths are independent.
            basis, triangle = torch.linalg.qr(rows.mT)
            rows = (basis * triangle.diagonal(dim1=1, dim2=2).sign()[:, None]).mT * rows.norm(dim=2, keepdim=True)
        # A new tensor, since a backward pass may still need the old one.
        self.projection = rows.flatten(0, 1)[:count].to(self.projection).contiguous()

    def feature_map(self, scale: float) -> "RandomFeatures":
        """φ, such that `φ(q)·φ(k)` estimates `exp(scale * q·k)`."""
        return RandomFeatures(self.projection, scale)

    def forward(self, call: Call) -> Result:
        out = None if self.causal else one_by_one(self.forward, call)
        return self.sums(call, keeps_state=False).out if out is None else out, None

    def sums(self, call: Call, sight: Sight | None = None, keeps_state: bool = True) -> Sums:
        checked_width(self, self.projection, call.q.shape[3])
        if (scale := call.scoring.scale) < 0:
            call = call._replace(q=-call.q)
        sight = sight or sight_of(call, self.causal)
        return linear_sums(call, self.feature_map(abs(scale)), sight, keeps_state=keeps_state)

    def extra_repr(self) -> str:
        (features, head_dim), seed = self.projection.shape, f", seed={self.seed}" if self.seed else ""
        return f"{head_dim}, {features}, causal={self.causal}{seed}{'' if self.orthogonal else ', orthogonal=False'}"


class RandomFeatures(Exponential):
    """`exp(w·x - |x|² / 2) / √features` of `x = √scale * token`."""

    def __init__(self, projection: Tensor, scale: float) -> None:
        super().__init__()
        self.projection, self.scale = projection, scale

    def width(self, head_dim: int) -> int:
        return len(self.projection)

    def logarithm(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            x = x.to(wide(x.dtype)) * self.scale**0.5
            return (x @ self.projection.to(x).T).sub_(
                (x.square().sum(-1, keepdim=True) + math.log(len(self.projection))) / 2
            )
