"""A closed gate is a product with zero, which a NaN passes. So a sequence with one is scanned again, by documents."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.scanning import Scan


class Document(NamedTuple):
    sequence: slice
    queries: tuple[slice, slice, slice]  # its part of their tensors
    keys: tuple[slice, slice, slice]
    scan: Scan
    is_first: bool
    is_last: bool


def spoiled_documents(state: Tensor, scan: Scan) -> Iterator[Document]:
    """Those of each sequence whose `state` is not finite after a sweep, as it stays once it has met a NaN."""
    if scan.gates is None or not state.is_cpu or abs(state.sum().item()) < torch.inf:
        return
    gates = scan.gates.expand(len(state), -1, -1)
    for number in (~state.isfinite().flatten(1).all(1)).nonzero()[:, 0].tolist():
        sequence = slice(number, number + 1)
        edges = [0, *(gates[number] == -torch.inf).all(0).nonzero()[:, 0].tolist(), gates.shape[2]]
        for place in range(len(edges) - 1):
            keys, is_last = slice(edges[place], edges[place + 1]), place == len(edges) - 2
            queries = keys if scan.causal else slice(None if is_last else 0)
            real_queries, real_keys = (
                None if real is None else real.expand(len(state), -1)[sequence, tokens]
                for real, tokens in [(scan.real_queries, queries), (scan.real_keys, keys)]
            )
            own = Scan(scan.features, scan.causal, real_queries, real_keys, gates[sequence, :, keys])
            yield Document(
                sequence, (sequence, slice(None), queries), (sequence, slice(None), keys), own, not place, is_last
            )
