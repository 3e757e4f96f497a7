"""An associative memory that is carried from segment to segment, on the state of the linear scan."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from foveate.engine.arguments import LARGEST_HEAD, checked_number
from foveate.engine.scanning import scan
from foveate.kernels.scanning import Scan
from foveate.kernels.tensors import wide
from foveate.methods.base import weights_shape
from foveate.nn.positions import checked_rows
from foveate.patterns.base import whole_number

SHARPNESS = 4.0  # of addresses: at first, a few slots hold most of each
PRIOR = 0.1  # the weight of a zero that every read averages in


class MemoryState(NamedTuple):
    """What a `Memory` holds. Zeros are an empty one."""

    sums: Tensor  # (batch, heads, slots, head_dim + 1) each slot's weighted sum of values, and its sum of weights
    address: Tensor  # (batch, heads, slots) of the last real token, under which the next is written
    document: Tensor  # (batch,) the last value of `documents`

    def detach(self) -> "MemoryState":
        """The same contents, at which gradients stop."""
        return MemoryState(*[x.detach() for x in self])

    def reset(self, rows: Tensor) -> "MemoryState":
        """With the sequences emptied that a `(batch,)` bool tensor marks."""
        if not isinstance(rows, Tensor) or rows.dtype != torch.bool or rows.shape != self.document.shape:
            raise ValueError(f"reset takes a bool tensor that marks some of the {len(self.document)} sequences")
        return MemoryState(*[x.masked_fill(rows.view(-1, *[1] * (x.ndim - 1)), 0) for x in self])


class Memory(nn.Module):
    """A residual block that recalls what followed similar tokens, from a state of fixed size.

    A token's address is a softmax over the slots. The token writes a gated value at the address of the token before
    it, and then reads the mean of the values at its own. So the result does not depend on where segments are cut.

    Args:
        slots: In each head. About this many pairs can be told apart.
        decay: In (0, 1]. Each real token shrinks all earlier writes by this factor.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        slots: int = 64,
        decay: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads = whole_number(dim, "dim", 1), whole_number(heads, "heads", 1)
        self.slots, self.decay = whole_number(slots, "slots", 1), checked_number("decay", decay)
        if dim % heads or dim // heads > LARGEST_HEAD:
            raise ValueError(f"{heads} heads must divide dim={dim} into parts of at most {LARGEST_HEAD}")
        if not 0 < decay <= 1:
            raise ValueError(f"decay must be above 0 and at most 1, not {decay}")
        weights_shape(self, heads * slots, dim)
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.norm = nn.LayerNorm(dim, **place)
        self.address_proj = nn.Linear(dim, heads * slots, bias=False, **place)
        self.gate_proj = nn.Linear(dim, heads, **place)
        self.v_proj = nn.Linear(dim, dim, **place)
        self.o_proj = nn.Linear(dim, dim, **place)

    def new_state(self, batch: int) -> MemoryState:
        """An empty memory. It is float32 or wider, since it sums many tokens."""
        weight, shape = self.v_proj.weight, (batch, self.heads, self.slots)
        sums = weight.new_zeros(*shape, self.dim // self.heads + 1, dtype=wide(weight.dtype))
        return MemoryState(sums, sums.new_zeros(shape), sums.new_zeros(batch, dtype=torch.int64))

    def forward(
        self,
        x: Tensor,
        state: MemoryState | None = None,
        key_mask: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> tuple[Tensor, MemoryState]:
        """`x` plus what it reads, and the state after it.

        Padding is neither written nor counted. The memory is emptied wherever the value of `documents` changes, from
        the end of the previous segment on.
        """
        real, documents = checked_rows(x, self.dim, key_mask, documents)
        state = self.new_state(len(x)) if state is None else self._checked(state, len(x))
        if not x.numel():
            return x, state
        dtype = state.sums.dtype
        # NaN in padding would reach the gradients of the weights.
        normed = self.norm(x if real is None else x.where(real[..., None], 0))
        addresses = (self.address_proj(normed).unflatten(2, (self.heads, -1)).to(dtype) * SHARPNESS).softmax(3)
        strengths = self.gate_proj(normed).to(dtype).sigmoid()
        values = self.v_proj(normed).unflatten(2, (self.heads, -1))

        gates = opens = None
        if self.decay < 1:
            gates = strengths.new_full(x.shape[:2], math.log2(self.decay))
            gates = gates if real is None else gates * real
        if documents is not None:
            opens = documents != torch.cat([state.document[:, None], documents[:, :-1]], 1)
            gates = torch.where(opens, -torch.inf, strengths.new_zeros(()) if gates is None else gates)
            strengths = strengths * ~opens[..., None]
        previous, last = _shifted(addresses, state.address, real, opens)
        q, k, v = (part.transpose(1, 2) for part in (addresses, previous * strengths[..., None], values))
        options = Scan("identity", True, real, real, None if gates is None else gates[:, None])
        read, mass, sums = scan(q, k, v, state.sums.contiguous(), options)
        # An address that was hardly written reads little, and not the mean of whatever grazed it.
        read = read * (mass / (mass + PRIOR)).to(read.dtype)[..., None]
        document = state.document if documents is None else documents[:, -1].to(torch.int64, copy=True)
        return x + self.o_proj(read.transpose(1, 2).flatten(2)), MemoryState(sums, last, document)

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.heads}, slots={self.slots}, decay={self.decay}"

    def _checked(self, state: MemoryState, batch: int) -> MemoryState:
        if not isinstance(state, MemoryState):
            raise TypeError(f"state must be a MemoryState, or None for an empty one, not {type(state).__name__}")
        weight, sums = self.v_proj.weight, state.sums
        needed = (batch, self.heads, self.slots, self.dim // self.heads + 1), wide(weight.dtype), weight.device
        if (found := (tuple(sums.shape), sums.dtype, sums.device)) != needed:
            raise ValueError(f"this memory and batch need a state whose sums are {needed}, not {found}")
        return state


def _shifted(addresses: Tensor, first: Tensor, real: Tensor | None, opens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The address of the last real token before each slot, and after them all. It is zeros if its document has none."""
    held = torch.cat([first[:, None], addresses if real is None else addresses * real[..., None, None]], 1)
    if real is not None:
        batch, length = held.shape[:2]
        rows = torch.arange(batch * length, device=held.device).view(batch, length)
        latest = (rows * pad(real if opens is None else real | opens, (1, 0), value=True)).cummax(1).values
        held = held.flatten(0, 1).index_select(0, latest.flatten()).view_as(held)
    previous, last = held.split([addresses.shape[1], 1], 1)
    return previous, last[:, 0].clone()
