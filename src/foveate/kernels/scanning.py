"""What the linear scan computes, on every back end.

Each key updates a state, `S = 2**gate * S + φ(k) ⊗ [v, 1]`, and each query reads one: `[total, mass] = φ(q) · S`. Its
output is `total / mass`, or zeros where the mass is zero. A state is `(batch, kv_heads, size, value_size + 1)` and
contiguous. States, masses and gates are float32, or float64 for float64 values.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

TILE = 64  # tokens whose pairs are computed directly; earlier ones are read from a state
LEAST_MASS = {torch.float32: 2.0**-80, torch.float64: 2.0**-900}


class Scan(NamedTuple):
    features: str  # φ: "elu" (elu + 1), "relu" or "identity"
    # Query `i` reads the state after key `i`, and they are equally many. If not, all read the state after the last key.
    causal: bool
    real_queries: Tensor | None = None  # (batch or 1, q_len) bool. φ of any other is zero, even if it holds NaN.
    real_keys: Tensor | None = None  # (batch or 1, kv_len) likewise, and for its value. Its gate still counts.
    gates: Tensor | None = None  # (batch or 1, kv_heads or 1, kv_len) at most 0; -inf empties the state. No gradient.


class Scanner(Protocol):
    """`q` and `k` have the dtype of `v`, or of the state. With "identity" their size has no limit.

    Unless the scan is causal, there may be no queries or no keys. Only the last stride of `q`, `k`, `v` and `d_out` is
    known: it is 1.
    """

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, scan: Scan
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output in the dtype of `v`, the `(batch, heads, q_len)` mass, and the last state."""

    def backward(
        self,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
        results: tuple[Tensor, Tensor, Tensor],
        upstream: tuple[Tensor, Tensor | None, Tensor | None],
        scan: Scan,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of `forward`'s inputs, given its results and their gradients. A state of None is zeros.

        The output has no gradient where the size of the mass is below `LEAST_MASS`, whose inverse could overflow it.
        """
