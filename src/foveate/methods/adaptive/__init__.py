"""Sparse attention for a pretrained model, chosen from the content."""

from torch import Tensor

from foveate import engine
from foveate.methods.adaptive.operator import attend
from foveate.methods.adaptive.spans import Settings
from foveate.methods.adaptive.weights import picked_weights
from foveate.methods.base import Call, Method, Result, is_free_to_read, weigh
from foveate.patterns import Causal, Full

FEWEST_QUERIES = 128  # for fewer, choosing would read the keys more often than attending to all of them does
EXACT_ROWS = 16


class Adaptive(Method):
    """Each tile of 64 queries attends to the keys that it needs. It needs no training, and is for inference only.

    Args:
        tolerance: The relative squared error of the output that is worth a density of 1. Each head takes keys until
            more would save less. 0 is exact, and a larger one is sparser.
        causal: No query sees a later key, though later tokens may change which earlier keys it sees.
        max_density: The most of dense attention's pairs that a call computes, whatever the error. A tile always
            computes its own 64 keys, and what is exact by `dense_below` does not count.
        dense_below: A shorter sequence or document gets exact attention. So does a call with fewer than 128 queries.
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
        if self._is_dense(call):
            return call.softmax(Causal() if self.causal else Full())
        out, lse, pairs = attend(call, self._settings())
        if call.work is not None:
            call.work.append(pairs)
        if self._ends_exactly(call):
            last = call._replace(q=call.q[:, :, -EXACT_ROWS:], needs_lse=True)
            for whole, part in zip((out, lse), last.softmax(Causal())):
                whole[:, :, -EXACT_ROWS:] = part  # type: ignore[assignment]
        return out, lse

    def weigh(self, call: Call, rows: Tensor) -> Tensor:
        if self._is_dense(call):
            return weigh(Causal() if self.causal else Full(), call, rows)
        weights = picked_weights(call, self._settings(), rows)
        if self._ends_exactly(call) and (is_last := rows >= call.shape.q_len - EXACT_ROWS).any():
            weights[:, :, is_last] = weigh(Causal(), call, rows[is_last])
        return weights

    def _settings(self) -> Settings:
        return Settings(self.tolerance, self.causal, self.max_density, self.dense_below)

    def _ends_exactly(self, call: Call) -> bool:
        """No probe stands for a key that one query alone wants, and a prompt's last rows decide its answer."""
        return self.causal and self.max_density == 1 and call.packing.query_documents is None

    def _is_dense(self, call: Call) -> bool:
        _, _, q_len, longest = call.shape
        if (self.tolerance == 0 and self.max_density == 1) or q_len < FEWEST_QUERIES:
            return True
        if call.is_packed and longest >= self.dense_below and is_free_to_read(call.q):
            longest = int(call.numbering().keys.length.max())
        return longest < self.dense_below

    def extra_repr(self) -> str:
        density = f", max_density={self.max_density}" if self.max_density < 1 else ""
        below = f", dense_below={self.dense_below}" if self.dense_below != 1024 else ""
        return f"{self.tolerance}, causal={self.causal}{density}{below}"
