"""How a pair of a query and a key becomes a weight."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)  # kernels keep scores in base 2, where the exponential is cheapest


class Bias(NamedTuple):
    """What is added to a score after the soft cap. With `d = keys[b, j] - queries[b, i]`, by the axes of `values`:

    1. slopes, `(heads,)`: `-values[h] * abs(d)`. They get no gradient.
    2. a table, `(heads, entries)`: `values[h, clamp(d, 0, entries - 1)]`.
    4. a tensor of any float dtype and strides, whose axes may have size 1: `values[b, h, i, j]`. It may hold `-inf`.

    Slopes and tables are contiguous, in the dtype of the lse.
    """

    values: Tensor
    queries: Tensor | None = None  # (batch or 1, q_len) int32 codes; none for a tensor
    keys: Tensor | None = None  # (batch or 1, kv_len)


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    dropout_p: float = 0.0
    sink_logits: Tensor | None = None  # (heads,), in the dtype of the lse
    seed: Tensor | None = None  # () int32 on the device, with dropout
    bias: Bias | None = None
    is_additive: bool = False  # `w·tanh(q + k)` takes the place of `q·k`, and each query's features are `q`, then `w`

    def numbers(self) -> tuple[float, float | None, float, bool]:
        return self.scale, self.softcap, self.dropout_p, self.is_additive

    def tensors(self) -> tuple[Tensor | None, ...]:
        """The first two may get gradients."""
        values, queries, keys = self.bias or (None, None, None)
        return self.sink_logits, values, queries, keys, self.seed

    @staticmethod
    def of(numbers: Sequence[Any], tensors: Sequence[Tensor | None]) -> "Scoring":
        """From `numbers()` and `tensors()`."""
        (scale, softcap, dropout_p, is_additive), (sink_logits, values, queries, keys, seed) = numbers, tensors
        bias = None if values is None else Bias(values, queries, keys)
        return Scoring(scale, softcap, dropout_p, sink_logits, seed, bias, is_additive)

    @property
    def dropout_threshold(self) -> int:
        """A pair is dropped where its hash, as an int32, is below this."""
        return min(round(self.dropout_p * 2**32), 2**32 - 1) - 2**31

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    """The soft cap on scaled scores, in place."""
    return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)


def hiding_level(dtype: torch.dtype) -> float:
    """A row whose bias tensor leaves no score above this has no key: rounding has taken its scores and its lse."""
    return -1 / torch.finfo(dtype).eps


def share_of(part: Tensor, total: Tensor) -> Tensor:
    """From two lses. A row with no key in either has none."""
    return (part - total.clamp(min=torch.finfo(total.dtype).min)).exp_()


def without_subnormals(logarithms: Tensor) -> Tensor:
    """In base 2 and in place: -inf for weights so small that products would crawl on them."""
    return torch.threshold_(logarithms, math.log2(torch.finfo(logarithms.dtype).tiny) + 26, -torch.inf)
