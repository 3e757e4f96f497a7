"""Sparse attention for a pretrained model, chosen from the content."""

from foveate import engine
from foveate.methods.adaptive.operator import attend
from foveate.methods.adaptive.spans import Settings
from foveate.methods.base import Call, Method, Result
from foveate.methods.unpacking import with_finite_padding
from foveate.patterns import Causal, Full

FEWEST_QUERIES = 128  # for fewer, choosing would read the keys more often than attending to all of them does


class Adaptive(Method):
    """Each tile of 64 queries attends to the keys that it needs. It needs no training, and is for inference only.

    Args:
        tolerance: The relative squared error of the output that is worth a density of 1. Each head takes keys until
            more would save less. 0 is exact, and a larger one is sparser.
        causal: No query sees a later key, though later tokens may change which earlier keys it sees.
        max_density: The most of dense attention's pairs that a call computes, whatever the error.
        dense_below: A shorter sequence gets exact attention.
    """

    options = frozenset({"scale", "softcap", "sink_logits", "return_lse"})
    has_gradients = False

    def __init__(
        self, tolerance: float = 0.02, *, causal: bool, max_density: float = 1.0, dense_below: int = 1024
    ) -> None:
        super().__init__()
        self.tolerance, self.max_density = (
            self._number("tolerance", tolerance),
            self._density("max_density", max_density),
        )
        if self.tolerance < 0:
            raise ValueError(f"Adaptive's tolerance must be at least 0, not {tolerance}")
        self.causal, self.dense_below = self._flag("causal", causal), self._count("dense_below", dense_below, 0)

    def forward(self, call: Call) -> Result:
        if engine.needs_gradients(call.q, call.k, call.v, call.scoring):
            raise ValueError(f"{self!r} is for inference only, and has no gradients: call it under torch.no_grad()")
        _, _, q_len, kv_len = call.shape
        if (self.tolerance == 0 and self.max_density == 1) or kv_len < self.dense_below or q_len < FEWEST_QUERIES:
            return call.softmax(Causal() if self.causal else Full())
        settings = Settings(self.tolerance, self.causal, self.max_density, self.dense_below)
        out, lse, pairs = attend(call if self.causal else with_finite_padding(call), settings)
        if call.work is not None:
            call.work.append(pairs)
        return out, lse

    def extra_repr(self) -> str:
        density = f", max_density={self.max_density}" if self.max_density < 1 else ""
        below = f", dense_below={self.dense_below}" if self.dense_below != 1024 else ""
        return f"{self.tolerance}, causal={self.causal}{density}{below}"
