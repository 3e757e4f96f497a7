"""How a pair of a query and a key becomes a weight."""

import math
from typing import NamedTuple

from torch import Tensor

LOG2_E = math.log2(math.e)  # kernels keep scores in base 2, where the exponential is cheapest


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    dropout_p: float = 0.0
    sink_logits: Tensor | None = None  # (heads,), in the dtype of the lse
    seed: Tensor | None = None  # () int32 on the device, with dropout

    @property
    def dropout_threshold(self) -> int:
        """A pair is dropped where its hash, as an int32, is below this."""
        return min(round(self.dropout_p * 2**32), 2**32 - 1) - 2**31

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0
