"""What the gates of a span leave of a state, and of each pair. Every factor is at most 1, so none can overflow."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.cpu.scan.cutting import Span
from foveate.kernels.scoring import without_subnormals

CLOSED = -4096.0  # a gate that leaves nothing, and can still be multiplied by zero


class Fading:
    def __init__(self, span: Span, gates: Tensor | None) -> None:
        self.span, self.gates = span, None
        if gates is not None:
            gates = span.view(gates.unsqueeze(-1))
            # Most spans of packed documents have no edge.
            if not gates.is_cpu or gates.any():
                # A fixed decay is the same in every tile.
                self.gates = (gates[:1] if gates.stride(0) == 0 else gates).clamp(min=CLOSED)
                self.since_start = _factors(self.gates.cumsum(-2))
                self.until_end = _factors(pad(self.gates[..., 1:, :], (0, 0, 0, 1)).flip(-2).cumsum(-2).flip(-2))

    def pairs(self, products: Tensor) -> Tensor:
        """Weigh the products of a tile's queries and keys, in place. A query has none with later keys."""
        tiles = self.span.unstacked(products).tril_()
        if self.gates is not None:
            tiles *= self._between
        return products

    @cached_property
    def _between(self) -> Tensor:
        """Each pair sums its own gates. A difference of running sums would lose small gates after a large one."""
        assert self.gates is not None
        ones = self.gates.new_ones(self.span.size, self.span.size)
        return _factors((ones.tril() * self.gates.mT) @ ones.tril(-1))

    def from_start(self, rows: Tensor) -> Tensor:
        """Each row, times what is left by then of the state before its tile."""
        return rows if self.gates is None else (self.span.unstacked(rows) * self.since_start).view_as(rows)

    def to_end(self, rows: Tensor) -> Tensor:
        """Each row, times what the end of its tile leaves of it."""
        return rows if self.gates is None else (self.span.unstacked(rows) * self.until_end).view_as(rows)

    def across(self, state: Tensor) -> Tensor:
        """What a span of one tile leaves of a state."""
        return state if self.gates is None else state * self.since_start[0, :, :, 0, -1:]

    def carry(self, state: Tensor, left: Tensor, right: Tensor, backwards: bool = False) -> tuple[Tensor, Tensor]:
        """The state that each tile meets, and the last, where each tile adds its `left.mT @ right`."""
        tiles = self.span.tiles
        states = state.new_empty(tiles + 1, *state.shape)
        added, met = (states[:-1], states[1:]) if backwards else (states[1:], states[:-1])
        torch.bmm(left.mT, right, out=added.flatten(0, 2))
        order, factors = states.unbind(), None
        if self.gates is not None:
            factors = self.since_start[:, :, :, 0, -1:].expand(tiles, -1, -1, 1, 1).unbind()
        if backwards:
            order, factors = order[::-1], factors and factors[::-1]
        order[0].copy_(state)
        for tile in range(tiles):
            if factors is None:
                order[tile + 1].add_(order[tile])
            else:
                order[tile + 1].addcmul_(order[tile], factors[tile])
        return met.flatten(0, 2), order[-1]


def _factors(logarithms: Tensor) -> Tensor:
    return without_subnormals(logarithms).exp2_()
