"""A small network that picks blocks of keys for each token."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from foveate.kernels.tensors import wide, without_autocast
from foveate.methods.base import Call, Result, only_real, weights_shape
from foveate.methods.learned.choosing import Chooser, gates_of, gumbel_like
from foveate.methods.learned.division import Division, largest
from foveate.methods.learned.joining import attend_to_choice
from foveate.methods.learned.seating import Choice
from foveate.methods.unpacking import block_means, segment_means
from foveate.patterns import Causal, Full
from foveate.patterns.ranges import FAR

SCORES_AT_ONCE = 2**20  # at least


class Router(Chooser):
    """Each query sees its own block, and the `top_k` others with the highest `scale * q·summary`.

    A block's summary is `m + W₂ gelu(W₁ m + b)`, where `m` is its mean key. Heads share the weights. `W₂` starts at
    zero, so a fresh router ranks blocks by their mean score.

    Args:
        head_dim: The size of a query.
        block: How many real tokens a block has. Multiples of 64 are the fastest.
        top_k: How many blocks a query picks besides its own.
        causal: Whether a query picks only from earlier blocks, and sees its own up to itself.
    """

    settings = (*Chooser.settings, "top_k", "hidden_weight", "hidden_bias", "output_weight")

    def __init__(self, head_dim: int, block: int = 64, top_k: int = 8, *, causal: bool) -> None:
        super().__init__(block, causal)
        self.head_dim, self.top_k = self._count("head_dim", head_dim), self._count("top_k", top_k)
        shape = weights_shape(self, 2 * self.head_dim, self.head_dim)
        self.hidden_weight, self.hidden_bias = nn.Parameter(torch.empty(shape)), nn.Parameter(torch.empty(shape[0]))
        self.output_weight = nn.Parameter(torch.empty(shape[::-1]))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.hidden_weight, std=self.head_dim**-0.5)
        nn.init.zeros_(self.hidden_bias)
        nn.init.zeros_(self.output_weight)

    def extra_repr(self) -> str:
        return f"{self.head_dim}, block={self.block}, top_k={self.top_k}, causal={self.causal}"

    def check(self, q: Tensor) -> None:
        if q.shape[3] != self.head_dim:
            raise ValueError(f"Router is for heads of size {self.head_dim}, but q has {q.shape[3]}")

    def summarise(self, means: Tensor) -> Tensor:
        weight, bias, output = (x.to(means) for x in (self.hidden_weight, self.hidden_bias, self.output_weight))
        return means + linear(gelu(linear(means, weight, bias)), output)

    def forward(self, call: Call) -> Result:
        self.check(call.q)
        if call.shape.kv_len > (self.top_k + 1) * self.block:
            return super().forward(call)
        # Every block is chosen, so there is nothing to learn. DDP still waits for a gradient of each weight.
        q = call.q if self.causal or not call.is_packed else only_real(call.q, call.numbering().real_queries)
        if self.training and torch.is_grad_enabled():
            q = q + torch.cat([x.flatten()[:0] for x in self.parameters()]).sum().to(q.device)
        return call._replace(q=q).softmax(Causal() if self.causal else Full())

    def _attend(self, call: Call, division: Division) -> Result:
        q, q_len = call.q, call.shape.q_len
        factor = call.scoring.scale / (self.temperature if self.training else 1)
        slots = min(self.top_k, division.starts.shape[1])
        summaries = self._summaries(call, division) * factor
        scores, numbers = _Best.apply(q, summaries, division, slots + self.training, self.training)
        gates = gates_of(scores[..., :slots], scores[..., slots:]) if self.training else None
        choice = Choice(numbers[..., :slots], torch.arange(q_len, device=q.device)[None])
        return attend_to_choice(call, division, choice, gates)

    def _summaries(self, call: Call, division: Division) -> Tensor:
        if call.is_packed:
            (means,) = segment_means([call.k], call.packing.key_mask, division.starts, division.sizes, division.block)
        else:
            means = block_means(call.k, division.block)
        return self.summarise(means)


class _Best(torch.autograd.Function):
    """Each query's highest scores in order, and their blocks' numbers; -inf and `FAR` where it has too few."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, summaries: Tensor, division: Division, count: int, trains: bool
    ) -> tuple[Tensor, Tensor]:
        best = summaries.new_full((*q.shape[:3], count), -torch.inf)
        numbers = torch.full_like(best, FAR, dtype=torch.int32)
        ctx.spans = list(_spans(q, division))
        for rows, blocks in ctx.spans:
            scores = (_stacked(q[:, :, rows], summaries) @ summaries[:, :, blocks].mT).view(
                *best[:, :, rows].shape[:3], -1
            )
            if trains:
                scores += gumbel_like(scores)
            first, own, reach = (x[:, None, rows, None] for x in (division.first, division.own, division.reach))
            number = torch.arange(blocks.start, blocks.stop, device=q.device) - first
            scores.masked_fill_((number < 0) | (number == own) | (number >= reach), -torch.inf)
            found, places = scores.topk(width := min(count, scores.shape[3]))
            best[:, :, rows, :width] = found
            numbers[:, :, rows, :width] = (places + (blocks.start - first)).masked_fill_(found == -torch.inf, FAR)
        ctx.save_for_backward(q, summaries, numbers, division.first)
        ctx.mark_non_differentiable(numbers, *[best] * (not trains))
        return best, numbers

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_best: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, summaries, numbers, first = ctx.saved_tensors
        d_q, d_summaries = torch.zeros_like(q), torch.zeros_like(summaries)
        for rows, blocks in ctx.spans:
            width, chosen = blocks.stop - blocks.start, numbers[:, :, rows]
            # Two products cost less than adding with atomics. One more column takes the void choices.
            places = (chosen + (first[:, None, rows, None] - blocks.start)).long().clamp_(max=width)
            d_scores = d_best.new_zeros(*chosen.shape[:3], width + 1).scatter_(3, places, d_best[:, :, rows])
            d_scores = _stacked(d_scores, summaries)[..., :width]
            with without_autocast(q):
                d_q[:, :, rows] = (d_scores @ summaries[:, :, blocks]).view(*chosen.shape[:3], -1)
                d_summaries[:, :, blocks] += d_scores.mT @ _stacked(q[:, :, rows], summaries)
        return d_q, d_summaries, None, None, None


def _spans(q: Tensor, division: Division) -> Iterator[tuple[slice, slice]]:
    """Some rows, and the blocks that they may reach. The CPU wants their scores in its cache, a GPU few launches."""
    (batch, heads, q_len, _), count = q.shape, division.starts.shape[1]
    height = max(1, max(SCORES_AT_ONCE, 0 if q.is_cpu else q.numel()) // (batch * heads * count))
    for top in range(0, q_len, height):
        rows = slice(top, top + height)
        first = division.first[:, rows]
        start, stop = -largest(-first, 0), largest(first + division.reach[:, rows], count)
        if start < stop:
            yield rows, slice(start, stop)


def _stacked(x: Tensor, summaries: Tensor) -> Tensor:
    """The rows of each key head's group, one after another."""
    return x.to(wide(x.dtype)).reshape(*summaries.shape[:2], -1, x.shape[3])
