"""A layout of blocks for each head, which is trained with the model and can then be frozen into a pattern."""

import math

import torch
from torch import Tensor, nn

from foveate.kernels.scoring import Bias
from foveate.kernels.tensors import wide
from foveate.methods.base import Call, Result, weights_shape
from foveate.methods.learned import tiling
from foveate.methods.learned.choosing import Chooser, gates_of, gumbel_like
from foveate.methods.learned.division import Division, largest
from foveate.methods.learned.joining import attend_to_choice, with_gates
from foveate.methods.learned.seating import Choice
from foveate.patterns import Blocks, Causal, Full
from foveate.patterns.blocks import CausalBlocks

SMALL = 128  # the length up to which training spells its choice out as a bias


class LearnedBlocks(Chooser):
    """Each block of queries sees itself, and the blocks with its highest `logits[head, query block, key block]`.

    The layout is that of `max_length` tokens, whatever a call's length. It starts as a window.

    Args:
        heads: The number of query heads.
        max_length: The most real tokens that a document may have.
        block: The side of a block. Multiples of 64 are the fastest.
        density: The share of dense attention's pairs that each row of blocks sees, its own block included.
        causal: Whether a query sees only earlier blocks, and its own up to itself.
    """

    settings = (*Chooser.settings, "heads", "max_length", "blocks", "_share", "logits")

    def __init__(self, heads: int, max_length: int, block: int = 64, density: float = 0.25, *, causal: bool) -> None:
        super().__init__(block, causal)
        self.heads, self.max_length = self._count("heads", heads), self._count("max_length", max_length)
        self.density, self.blocks = density, -(-self.max_length // self.block)
        self.logits = nn.Parameter(torch.empty(weights_shape(self, self.heads, self.blocks, self.blocks)))
        self.reset_parameters()

    @property
    def density(self) -> float:
        return self._given_density

    @density.setter
    def density(self, value: float) -> None:
        self._given_density = self._density("density", value)
        self._share = math.ceil(self._given_density * 2**32)  # integers round alike on every device

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """A block's odds fall inversely with its distance."""
        numbers = torch.arange(self.blocks, device=self.logits.device)
        self.logits.copy_(-(numbers - numbers[:, None]).abs().log1p())

    def extra_repr(self) -> str:
        return f"{self.heads}, {self.max_length}, block={self.block}, density={self.density}, causal={self.causal}"

    def freeze(self) -> Blocks:
        """The pattern that eval mode computes. That of a causal method is itself causal, with no `& Causal()`."""
        return self._frozen(self.blocks, self.logits.device, self.logits.dtype)

    def check(self, heads: int, longest: Tensor | int) -> None:
        """Refuse what the layout does not cover, given the real tokens of the longest document."""
        if heads != self.heads:
            raise ValueError(f"LearnedBlocks has a layout for {self.heads} heads, but q has {heads}")
        problem = f"LearnedBlocks has a layout for max_length={self.max_length} real tokens in a document"
        if isinstance(longest, Tensor) and not longest.is_cpu:
            torch._assert_async(longest <= self.max_length, f"{problem}, and one has more")
        elif longest > self.max_length:
            raise ValueError(f"{problem}, but one has {int(longest)}")

    def eagerly(self, call: Call) -> Result:
        _, heads, q_len, kv_len = call.shape
        may_fit = call.is_packed and kv_len > self.max_length
        self.check(heads, call.numbering().keys.length.amax() if may_fit else kv_len)
        is_aligned = call.q.is_cpu and q_len == kv_len and call.packing.query_documents is None
        if is_aligned and not self.training:
            # A pattern's plan is kept, and where the layout is free to read it is found again.
            return call.softmax(self._frozen(self._rows(kv_len), call.q.device, call.q.dtype))
        if is_aligned and not call.is_packed and kv_len <= SMALL:
            scoring = call.scoring._replace(bias=Bias(self._sampled_bias(kv_len, call.q.dtype)))
            return call._replace(scoring=scoring).softmax(Causal() if self.causal else Full())
        return super().eagerly(call)

    def _sampled_bias(self, length: int, dtype: torch.dtype) -> Tensor:
        """`(1, heads, length, length)` on the CPU: the logarithm of each pair's gate, or -inf."""
        numbers, gates = self._choose(0, rows := self._rows(length), torch.device("cpu"), dtype, trains=True)
        assert gates is not None
        own = torch.eye(rows, rows + 1, dtype=gates.dtype, device="cpu").log().expand(self.heads, -1, -1)
        blocks = torch.arange(length, device="cpu") // self.block
        return own.scatter(2, numbers, gates - gates.detach()).index_select(2, blocks).index_select(1, blocks)[None]

    def _rows(self, length: int) -> int:
        return min(-(-length // self.block), self.blocks)

    @torch.no_grad()
    def _frozen(self, rows: int, device: torch.device, dtype: torch.dtype) -> Blocks:
        numbers, _ = self._choose(0, rows, device, dtype, trains=False)
        return (CausalBlocks if self.causal else Blocks)(_layout(numbers), self.block)

    def _attend(self, call: Call, division: Division) -> Result:
        batch, _, q_len, kv_len = call.shape
        stop = largest(torch.maximum(division.own + 1, division.reach), self._rows(kv_len))
        start = 0 if call.is_packed else max(0, kv_len - q_len) // self.block
        numbers, gates = self._choose(start, stop, call.q.device, call.q.dtype, self.training)
        choice = Choice(numbers.expand(batch, -1, -1, -1), division.own.clamp(max=stop - 1) - start)
        gates = gates.expand_as(choice.numbers) if gates is not None and gates.requires_grad else None
        if not tiling.serves(call, self.block):
            return attend_to_choice(call, division, choice, gates)
        result = tiling.attend_to_layout(call, division, _layout(numbers))
        return result if gates is None else with_gates(result, call, division, choice, gates)

    def _choose(
        self, start: int, stop: int, device: torch.device, dtype: torch.dtype, trains: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The rising `(heads, rows, slots)` numbers that these rows choose, with `stop` for any beyond, and gates."""
        rows = torch.arange(start, stop, device=device)[:, None]
        columns = torch.arange(stop if self.causal else self.blocks, device=device)
        scores = self.logits[:, start:stop, : len(columns)]
        # Rounding must not change the choice.
        scores = scores.to(device, wide(torch.promote_types(scores.dtype, dtype)))
        if trains:
            scores = scores / self.temperature + gumbel_like(scores)
        scores = scores.masked_fill(columns >= rows if self.causal else columns == rows, -torch.inf)
        counts = self._counts(rows)
        slots = max(1, int(self._counts(torch.tensor(stop - 1, device="cpu"))))
        order = scores.argsort(dim=2, descending=True, stable=True)
        chosen = order[..., :slots].where(columns[:slots] < counts, stop).clamp_(max=stop)
        numbers = chosen.sort(dim=2).values[..., :stop]
        if not trains:
            return numbers, None
        runner_up = order.gather(2, counts.expand(self.heads, -1, -1))
        return numbers, gates_of(scores.gather(2, numbers.clamp(max=stop - 1)), scores.gather(2, runner_up))

    def _counts(self, rows: Tensor) -> Tensor:
        """How many other blocks each row sees. A causal row has half of its own, which rounding down makes up for."""
        if self.causal:
            return self._share * (2 * rows + 1) >> 33
        return torch.full_like(rows, max(0, (self._share * self.blocks >> 32) - 1))


def _layout(numbers: Tensor) -> Tensor:
    """`(heads, rows, rows)`, from the choices of the first rows."""
    heads, rows, _ = numbers.shape
    own = torch.eye(rows, rows + 1, dtype=torch.bool, device=numbers.device)
    return own.repeat(heads, 1, 1).scatter_(2, numbers, True)[..., :rows]
