"""What one layer can read during a step: the new tokens, and the pages."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import kernels
from foveate.biases import ALiBi, RelativeBias
from foveate.cache.pool import Pool
from foveate.cache.seeing import mask_of, positions_in
from foveate.cache.step import Step
from foveate.cache.table import pages_for
from foveate.engine.biasing import checked_bias
from foveate.functional import merge
from foveate.kernels.cpu.paging import read
from foveate.kernels.paging import PAGE, Visits
from foveate.kernels.scoring import Bias
from foveate.methods.base import Call, Result
from foveate.patterns import Mask, Pattern, Sinks
from foveate.patterns.bands import From
from foveate.planning import Packing
from foveate.planning.counting import spans

MOST_PAIRS = 2**24  # in one mask


class Reading(NamedTuple):
    """The new tokens are in the pool already, but for those that no query after the step can see."""

    call: Call  # of the new tokens alone, with their key mask. Its bias has no codes until the keys are chosen.
    step: Step
    layer: int
    pool: Pool
    offset: int = 0  # so many first tokens get no bias

    def softmax(self, pattern: Pattern) -> Result:
        """Attention under a causal pattern, which sees only pages that the cache has kept."""
        call, step = self.call, self.step
        if not any(step.starts) and not step.is_static:
            return self._biased(call).softmax(pattern)
        if self.offset:
            return self._split_at_offset(pattern)
        if step.is_short:
            return self.visit(step.visits(pattern, call.q.shape[1], call.q.device))
        firsts, older = step.once("runs", self._runs)
        recent = self.since(firsts)
        if not any(older):
            return recent.softmax(pattern)
        parts: list[Any] = [recent._replace(needs_lse=True).softmax(pattern), self._attend_to_older(pattern, older)]
        return merge(*parts)

    def visit(self, visits: Visits) -> tuple[Tensor, Tensor]:
        """A short step's attention to these slots of pages, where they lie."""
        call, scoring, device = self.call, self.call.scoring, self.call.q.device
        if call.work is not None:
            call.work.append(_Pairs(visits.words, call.q.shape[1]))
        if (bias := scoring.bias) is not None:
            scoring = scoring._replace(bias=Bias(bias.values, *self.step.codes(_radius(bias), device)))
        return kernels.pager_for(device).decode(call.q, self.pool.pages, visits, scoring)

    def recent(self) -> Call:
        """The call with each sequence's last unbroken run of pages."""
        return self.since(self.step.once("runs", self._runs)[0])

    def since(self, firsts: list[int]) -> Call:
        """The call with each sequence's earlier tokens too, from a position that starts a page or the step."""
        call, step, device = self.call, self.step, self.call.q.device
        places, width, packing = step.once(("since", *firsts, device), lambda: self._layout(firsts))
        if width == 0:
            return self._biased(call._replace(packing=packing))
        k, v = read(self.pool.pages, places, call.q.dtype)
        k, v = (torch.cat([old[:, :, :width], new], 2) for old, new in [(k, call.k), (v, call.v)])
        return self._biased(call._replace(k=k, v=v, packing=packing))

    def _biased(self, call: Call) -> Call:
        """For keys with no gap among their positions."""
        if call.scoring.bias is None:
            return call
        values = call.scoring.bias.values.detach()
        bias = ALiBi(values) if values.ndim == 1 else RelativeBias(values, offset=self.offset)
        return call._replace(scoring=call.scoring._replace(bias=checked_bias(bias, call.q, call.k, call.packing)))

    def _split_at_offset(self, pattern: Pattern) -> Result:
        """A query before the offset sees only keys before it, so the keys alone tell which pairs get a bias."""
        biased = self._replace(call=self.call._replace(needs_lse=True), offset=0)
        scoring = self.call.scoring._replace(bias=None, sink_logits=None)
        plain = biased._replace(call=biased.call._replace(scoring=scoring))
        parts: list[Any] = [plain.softmax(pattern & Sinks(self.offset)), biased.softmax(pattern & From(self.offset))]
        return merge(*parts)

    def _layout(self, firsts: list[int]) -> tuple[Tensor, int, Packing]:
        step, device = self.step, self.call.q.device
        numbers, places = step.listing(
            [list(range(pages_for(x), pages_for(stop))) for x, stop in zip(firsts, step.starts)]
        )
        positions = positions_in(numbers)
        real = (positions >= 0) & (positions < torch.tensor(step.starts)[:, None])
        width = int((real.any(0) * torch.arange(1, real.shape[1] + 1)).max())
        real = torch.cat([real[:, :width], step.positions >= 0], 1)
        dropped = torch.tensor(firsts, device=device)[:, None] if any(firsts) else None
        return places.to(device), width, Packing(None if real.all() else real.to(device), dropped=dropped)

    def _runs(self) -> tuple[list[int], list[list[int]]]:
        """Where each sequence's last unbroken run of pages starts, and its pages before that."""
        firsts, older = [], []
        for sequence, start in zip(self.step.sequences, self.step.starts):
            number = pages_for(start)
            while number - 1 in sequence.pages:
                number -= 1
            firsts.append(min(number * PAGE, start))
            older.append([held for held in sequence.pages if held < number and held * PAGE < start])
        return firsts, older

    def _attend_to_older(self, pattern: Pattern, older: list[list[int]]) -> Result:
        """Sinks and the like. Their positions have gaps, which the planner does not know, so the rule makes a mask."""
        call, (numbers, places) = self.call, (x.to(self.call.q.device) for x in self.step.listing(older))
        k, v = read(self.pool.pages, places, call.q.dtype)
        real = (numbers >= 0).repeat_interleave(PAGE, 1)
        call = call._replace(k=k, v=v, packing=Packing(real), needs_lse=True)
        parts, scoring = [], call.scoring._replace(sink_logits=None)
        for rows in spans(self.step.length, max(1, MOST_PAIRS // real.numel())):
            positions = self.step.positions[:, rows].to(k.device)
            if (bias := scoring.bias) is not None:
                scoring = scoring._replace(bias=Bias(bias.values, positions - _radius(bias), positions_in(numbers)))
            mask = mask_of(pattern, call.q.shape[1], positions, numbers)
            parts.append(call._replace(q=call.q[:, :, rows], scoring=scoring).softmax(Mask(mask)))
        out, lse = (torch.cat(x, 2) for x in zip(*parts))
        return out, lse


def _radius(bias: Bias) -> int:
    return 0 if bias.values.ndim == 1 else bias.values.shape[1] // 2


class _Pairs(NamedTuple):
    words: Tensor
    heads: int

    def __int__(self) -> int:
        return int((self.words != 0).sum()) * PAGE * self.heads // self.words.shape[1]
