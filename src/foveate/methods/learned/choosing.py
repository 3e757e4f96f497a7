"""Gumbel top-k with a straight-through estimate, which both learned methods choose by."""

from typing import ClassVar

import torch
from torch import Tensor

from foveate.kernels.tensors import without_autocast
from foveate.methods.base import OPTIONS, Call, Result, only_real
from foveate.methods.learned.division import Division
from foveate.methods.opaque import Opaque
from foveate.patterns import Full


class Chooser(Opaque):
    """Exact softmax attention to a query's own block, and to the other blocks that score highest.

    Training divides the scores by `temperature` and adds Gumbel noise, which samples blocks without replacement. The
    weights of a chosen block are multiplied by a gate of 1, which has the gradient of the block's softmax against the
    best one that was not chosen. Eval mode has neither noise nor gates.
    """

    options = OPTIONS - {"bias"}
    settings: ClassVar[tuple[str, ...]] = ("block", "causal", "training", "_temperature")

    def __init__(self, block: int, causal: bool) -> None:
        super().__init__()
        self.block, self.causal = self._count("block", block), self._flag("causal", causal)
        self.temperature = 1.0

    @property
    def temperature(self) -> float:
        """The lower it is, the closer training's choice comes to that of eval mode."""
        return float(self._temperature)

    @temperature.setter
    def temperature(self, value: float) -> None:
        if self._number("temperature", value) <= 0:
            raise ValueError(f"{type(self).__name__}'s temperature must be positive, not {value}")
        # A graph would be compiled anew for each value of a float.
        self._temperature = torch.tensor(float(value), dtype=torch.float64, device="cpu")

    def forward(self, call: Call) -> Result:
        return call.softmax(Full()) if call.q.is_meta else self.opaquely(call)

    def eagerly(self, call: Call) -> Result:
        division = Division.of(call, self.block, self.causal)
        with without_autocast(call.q):
            return self._attend(call._replace(q=only_real(call.q, division.real_queries)), division)

    def _attend(self, call: Call, division: Division) -> Result:
        raise NotImplementedError


def gumbel_like(scores: Tensor) -> Tensor:
    return torch.rand_like(scores).clamp_(min=torch.finfo(scores.dtype).tiny).log_().neg_().log_().neg_()


def gates_of(chosen: Tensor, runner_up: Tensor) -> Tensor:
    """From scores, which are -inf where there is no block. With no runner-up, there is nothing to learn."""
    least = torch.finfo(chosen.dtype).min / 2
    # Nothing was seen of the runner-up. Blaming it for the others' use would bury a block before it is ever tried.
    return (chosen.clamp(min=least) - runner_up.detach().clamp(min=least)).sigmoid()
