"""`Adaptive` picks pages for each token, from the range of each page's keys in every channel (as in Quest)."""

import math

import torch
from torch import Tensor

from foveate.cache.decoders.base import CAUSAL, Choices, Decoder, longest
from foveate.cache.reading import Reading
from foveate.cache.step import sent
from foveate.functional import merge
from foveate.kernels.cpu.paging import read
from foveate.kernels.paging import PAGE
from foveate.kernels.scoring import capped
from foveate.methods import Adaptive
from foveate.methods.base import Result, is_free_to_read

LATEST = 3  # pages that a query always sees, its own included, besides the first
REACH = 0.3  # of the ranges' bound on a score, which is so loose that it would pick every page
CAUTION = 100  # the errors of dropped pages add up, and their weights are only estimates
# A CPU copies picked pages before it reads them, and reads all pages where they lie.
CPU_FEWEST_KEYS = 16384
CPU_MOST_PICKED = 0.4


class AdaptiveDecoder(Decoder):
    """Its notes of a page are the ranges' centres and radii. They are written whenever a step fills the page."""

    method: Adaptive

    def follow(self, reading: Reading) -> None:
        step, k = reading.step, reading.call.k
        notes = reading.pool.notes(self, k.new_empty(0, 0, 2 * k.shape[3]))
        if filled := [
            sequence.pages[number]
            for sequence, start, count in zip(step.sequences, step.starts, step.counts)
            for number in range(start // PAGE, (start + count) // PAGE)
        ]:
            places = sent(torch.tensor(filled), k.device)
            keys = read(reading.pool.pages, places[None], k.dtype)[0][0].unflatten(1, (-1, PAGE))
            low, high = keys.amin(2) / 2, keys.amax(2) / 2
            notes.index_copy_(1, places, torch.cat([high + low, high - low], 2))

    def decode(self, reading: Reading) -> Result:
        method, call, length = self.method, reading.call, longest(reading.step)
        is_free = method.max_density == 1  # to take every page
        prefers_all = is_free and is_free_to_read(call.q)
        if (
            length < method.dense_below
            or (is_free and method.tolerance == 0)
            or (prefers_all and length < CPU_FEWEST_KEYS)
        ):
            return reading.softmax(CAUSAL)
        choices = Choices.of(reading)
        is_sure = (choices.numbers <= 0) | (choices.numbers > choices.positions // PAGE - LATEST)
        is_sure |= choices.positions + 1 < method.dense_below
        sure = reading.visit(choices.only(-is_sure.long()))
        picked = self._picked(reading, choices, is_sure, sure[1])
        if prefers_all and picked.any(2).float().mean() > CPU_MOST_PICKED:
            picked = ~is_sure
        rest = reading._replace(call=call._replace(scoring=call.scoring._replace(sink_logits=None)))
        return merge(sure, rest.visit(choices.only(-picked.long())))

    def _picked(self, reading: Reading, choices: Choices, is_sure: Tensor, lse: Tensor) -> Tensor:
        """`(batch, kv_heads, q_len, pages)`: the other pages that are worth their price to some head of a group."""
        method, q, scoring = self.method, reading.call.q, reading.call.scoring
        notes = choices.gather(reading.pool.extras[self]).to(lse.dtype)
        rows = q.to(lse.dtype).reshape(*notes.shape[:2], -1, q.shape[3]) * scoring.scale
        scores = capped(torch.cat([rows, rows.abs() * REACH], 3) @ notes.mT, scoring.softcap)
        # The logarithm of a page's weight over that of the sure ones. Its square stands for the error of dropping it.
        shares = (scores.view(*q.shape[:3], -1) - lse[..., None]).unflatten(1, (notes.shape[1], -1)).amax(2)
        shares = shares.nan_to_num_(math.inf).masked_fill_(is_sure, -math.inf)
        pages = choices.positions.clamp(min=0) // PAGE + 1
        picked = shares > (method.tolerance / CAUTION / pages).log() / 2
        if method.max_density < 1:
            ranks = shares.argsort(dim=3, descending=True).argsort(dim=3)
            picked &= ranks < (pages * method.max_density).int() - (LATEST + 1)
        return picked
