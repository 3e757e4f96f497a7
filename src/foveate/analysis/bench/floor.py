"""The least time that a row could take: its useful arithmetic or its bytes, at the device's measured rates."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from foveate.analysis.bench.ladder import Row
from foveate.analysis.measuring import timed
from foveate.kernels.cpu import onednn


class Rates(NamedTuple):
    flops_per_second: float
    bytes_per_second: float  # read and written

    @staticmethod
    def measure(device: torch.device, dtype: torch.dtype) -> "Rates":
        side = 2048 if device.type == "cpu" else 8192
        left, right, product = torch.randn(3, side, side, device=device, dtype=dtype)
        source, target = torch.ones(2, 2**26, device=device)
        multiply = partial(torch.mm, left, right, out=product)
        multiplying, copying = (_best(call, device) for call in (multiply, partial(target.copy_, source)))
        if device.type == "cpu" and onednn.is_faster():
            with onednn.products():
                multiplying = min(multiplying, _best(multiply, device))
        return Rates(2 * side**3 / multiplying, 2 * source.nbytes / copying)

    def floor(self, row: Row, pairs: int | None, dtype: torch.dtype, backward: bool) -> float | None:
        batch, heads, kv_heads, length, size = row.size
        if row.kind == "linear":
            # To write a token into the state and read it for a query takes the arithmetic of `size` pairs.
            pairs = batch * heads * length * size
        if pairs is None:
            return None
        # Forward has two products and touches q, k, v and out. Backward has five, and also touches their gradients.
        products, touches = (7, 3) if backward else (2, 1)
        moved = touches * 2 * batch * (heads + kv_heads) * length * size * dtype.itemsize
        return max(products * 2 * size * pairs / self.flops_per_second, moved / self.bytes_per_second)


def visible_pairs(row: Row, device: torch.device) -> int | None:
    if row.method is not None:
        return None
    planes = row.size.batch * row.size.heads
    if row.document_lengths:
        return planes * sum(length * (length + 1) // 2 for length in row.document_lengths)
    index = torch.arange(row.size.length, dtype=torch.int32, device=device)
    return planes * sum(int(row.rule(rows[:, None], index).count_nonzero()) for rows in index.split(256))


def _best(call: Callable[[], object], device: torch.device) -> float:
    return min(timed(call, device)[1] for _ in range(5))
