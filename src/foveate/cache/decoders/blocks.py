"""The methods that go by blocks of tokens."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from foveate.cache.decoders.base import Choices, Decoder, PatternDecoder, longest
from foveate.cache.reading import Reading
from foveate.cache.seeing import words_between
from foveate.cache.step import sent
from foveate.kernels.paging import PAGE
from foveate.methods import LearnedBlocks, Pooled, Router
from foveate.methods.base import Call, Result
from foveate.methods.pooled import attend_to_means
from foveate.methods.unpacking import segment_means


class SummaryDecoder(Decoder):
    """Its state is `(blocks, kv_heads, size)` summaries. A roll back leaves some too many, which no query sees."""

    method: Pooled | Router

    def summarise(self, call: Call, k: Tensor, v: Tensor) -> list[Tensor]:
        """From the wide means of complete blocks."""
        raise NotImplementedError

    def follow(self, reading: Reading) -> None:
        step, block, key = reading.step, self.method.block, (self, reading.layer)
        olds = [start // block for start in step.starts]
        counts = [(start + count) // block - old for start, count, old in zip(step.starts, step.counts, olds)]
        held = [sequence.states.get(key) for sequence in step.sequences]
        added = self._next(reading, olds, max(1, *counts)) if any(counts) or None in held else []
        for row, (summaries, old, count) in enumerate(zip(held, olds, counts)):
            if count or summaries is None:
                earlier = summaries or [x[row, :0] for x in added]
                summaries = [torch.cat([x[:old], y[row, :count]]) for x, y in zip(earlier, added)]
            step.states[row][key] = summaries

    def summaries(self, reading: Reading) -> list[Tensor]:
        """`(batch, kv_heads, blocks, size)`, with those of a step that it has followed."""
        rows = zip(*(states[self, reading.layer] for states in reading.step.states))
        return [(x[0][None] if len(x) == 1 else pad_sequence(list(x), True)).transpose(1, 2) for x in rows]

    def _next(self, reading: Reading, olds: list[int], count: int) -> list[Tensor]:
        """The summaries of each sequence's next `count` blocks, complete or not."""
        block = self.method.block
        call = reading.since([old * block // PAGE * PAGE for old in olds])
        ranks = sent(torch.tensor(olds)[:, None] * block % PAGE + torch.arange(count) * block, call.q.device)
        widest = min(block, call.k.shape[2])
        means = segment_means([call.k, call.v], call.packing.key_mask, ranks, torch.full_like(ranks, block), widest)
        return [x.transpose(1, 2) for x in self.summarise(call, *means)]


class PooledDecoder(SummaryDecoder):
    def summarise(self, call: Call, k: Tensor, v: Tensor) -> list[Tensor]:
        return [k.to(call.k.dtype), v.to(call.v.dtype)]

    def attend(self, reading: Reading) -> Result:
        self.follow(reading)
        call = reading.call
        stop = sent((reading.step.positions + 1).cummax(1).values // self.method.block, call.q.device)
        return attend_to_means(call, self.summaries(reading), call.packing.key_mask, torch.zeros_like(stop), stop)

    def needs(self, query: int, start: int, stop: int) -> bool:
        return stop > query - query % self.method.block


class RouterDecoder(SummaryDecoder):
    method: Router

    def summarise(self, call: Call, k: Tensor, v: Tensor) -> list[Tensor]:
        self.method.check(call.q)
        return [self.method.summarise(k)]

    def decode(self, reading: Reading) -> Result:
        (summaries,), choices, block, q = (
            self.summaries(reading),
            Choices.of(reading),
            self.method.block,
            reading.call.q,
        )
        own, blocks = choices.positions // block, summaries.shape[2]
        rows = q.to(summaries.dtype).reshape(*summaries.shape[:2], -1, q.shape[3]) * reading.call.scoring.scale
        scores = (rows @ summaries.mT).view(*q.shape[:3], blocks)
        scores.masked_fill_(torch.arange(blocks, device=q.device) >= own, -torch.inf)
        picks = scores.topk(min(self.method.top_k, blocks)).indices
        # A block of -1 lies before every key.
        picks = torch.cat([picks.where(picks < own, -1), own.expand(*q.shape[:3], 1)], 3).movedim(3, 0)[..., None]
        return reading.visit(choices.only(words_between(picks * block, (picks + 1) * block, choices.numbers)))


class LayoutDecoder(PatternDecoder):
    """`LearnedBlocks` as it was when the cache was made, since pages leave by its layout."""

    def __init__(self, method: LearnedBlocks) -> None:
        frozen, self.learned = method.freeze(), method
        super().__init__(replace(frozen, layout=frozen.layout.cpu()))

    def attend(self, reading: Reading) -> Result:
        self.learned.check(reading.call.q.shape[1], longest(reading.step))
        return super().attend(reading)

    def check_options(self, given: list[str]) -> None:
        self.learned.check_options(given)
