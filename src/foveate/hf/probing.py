"""Learn what a transformers mask function hides, from a few of its answers for each query."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.functional import pad

from foveate.patterns.tracing import MaskMod

FAN = 8  # each round of the search narrows an edge by this factor


class Probe(NamedTuple):
    """A mask function, which counts tokens from the start of the text, and the part of the text that a call holds."""

    function: Callable[..., Tensor]
    batch: int
    q_len: int
    kv_len: int
    q_offset: Tensor | int
    kv_offset: int
    device: torch.device

    def reaches_corners(self, causal: bool) -> bool:
        """Whether a window or chunk is so wide that it hides nothing."""
        rows, slots = ([self.q_len - 1], [0]) if causal else ([self.q_len - 1, 0], [0, self.kv_len - 1])
        return bool(self._sees(*torch.tensor([rows, slots], device=self.device)).all())

    def key_ranges(self) -> Tensor:
        """`(2, batch or 1, q_len)`, for a mask that gives each query one range of slots around its own."""
        rows = torch.arange(self.q_len, device=self.device)[:, None]
        own = (rows + (self.q_offset - self.kv_offset)).clamp(0, self.kv_len - 1)
        direction = torch.arange(-1, 2, 2, device=self.device).view(2, 1, 1, 1)
        room = torch.stack([own, self.kv_len - 1 - own])[:, None]
        # A single query can afford to ask about every key at once.
        fan = self.kv_len + 1 if self.q_len == 1 else FAN
        step, multiples = 1, torch.arange(1, fan, device=self.device)
        while step * fan <= self.kv_len:
            step *= fan
        # The farthest key known to be seen on each side, one digit at a time.
        reach = torch.full_like(room, -1)
        while step:
            trial = reach + step * multiples
            seen = self._sees(rows, own + direction * trial.minimum(room), axes=2) & (trial <= room)
            reach, step = reach + step * seen.sum(3, keepdim=True), step // fan
        start, last = (own + direction * reach)[..., 0]
        return torch.stack([start, start.maximum(last + 1)]).int()

    def cuts(self, vmap: bool) -> Tensor:
        """`(batch or 1, q_len)`: True where a token and the one before it do not see each other."""
        later = torch.arange(1, self.q_len, device=self.device)
        sees = self._sees_under_vmap if vmap else self._sees
        return pad(~torch.atleast_2d(sees(later, later - 1) | sees(later - 1, later)), (1, 0))

    def _sees(self, rows: Tensor, slots: Tensor, axes: int = 1) -> Tensor:
        sequences = torch.arange(self.batch, device=self.device).view(-1, *[1] * axes)
        return shifted(self.function, self.q_offset, self.kv_offset)(sequences, rows.new_zeros(()), rows, slots)

    def _sees_under_vmap(self, rows: Tensor, slots: Tensor) -> Tensor:
        for_sequence = torch.vmap(self.function, in_dims=(None, None, 0, 0))
        sequences = torch.arange(self.batch, device=self.device)
        with TransformGetItemToIndex():
            return torch.vmap(lambda b: for_sequence(b, rows.new_zeros(()), rows, slots))(sequences)


def shifted(function: MaskMod, q_offset: Tensor | int, kv_offset: int) -> MaskMod:
    """A function of places in the text as a function of a call's rows and slots."""
    return lambda b, h, row, slot: function(b, h, row + q_offset, slot + kv_offset)
