"""How many keys each tile takes: as many as are worth their cost, within the call's budget."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.picking import Grades

BANDS = 8  # of a span; the tiles of a band and head take the same levels
POOLED = 0.4  # rare rows cause most of the error and a band has few probes, so it also heeds the rest of its head
CAUTION = 8  # probes miss rare rows, and dropped values are not independent. Set by recall at the default tolerance.
LEAST_KEPT = 0.1  # of a probe's weight, as the remainder makes up for some of what is dropped


class Budget(NamedTuple):
    """A price is the error that one more key for every query must save."""

    legal: Tensor  # (any,) int32: the widths that a tile may have, in order
    prices: Tensor  # (count, batch, 1, 1, 1) the caller's and, if there is a limit, higher ones to try
    allowed: Tensor | None  # (batch or 1,) that limit: the most keys in all tiles and heads
    counted: Tensor  # (batch or 1, 1, tiles) bool: the tiles that count towards it
    unsure: Tensor  # likewise: those that their probes do not stand for. They take every key, if the limit allows.


def legal_widths(unit: int, device: torch.device) -> Tensor:
    """Multiples of `unit` with three binary digits, so that few widths occur. They pass the longest sequence."""
    numbers = torch.arange(21, dtype=torch.int32, device=device)
    return torch.cat([numbers[:4], (numbers[4:8] << numbers[:, None]).flatten()]) * unit


def prices_from(price: Tensor, is_limited: bool) -> Tensor:
    prices = price[None]
    if is_limited:
        higher = torch.arange(-28, 8, 0.5, dtype=price.dtype, device=price.device).exp2()[:, None].maximum(price)
        prices = torch.cat([prices, higher])
    return prices[..., None, None, None]


def widths_for(grades: Grades, budget: Budget) -> Tensor:
    """The `(batch, heads, tiles)` widths that minimise `error + price * keys`."""
    tiles, (legal, prices, allowed, counted, unsure) = grades.counts.shape[2], budget
    size = -(-tiles // BANDS)

    def by_band(x: Tensor) -> Tensor:
        x = pad(x, (0, 0, 0, -tiles % size)) if tiles % size else x
        return x.unflatten(2, (-1, size)).sum(3, dtype=prices.dtype)

    widths = legal[torch.bucketize(grades.counts.cumsum(3, dtype=torch.int32), legal)]
    levels = by_band(_errors(grades)).addcmul(prices, by_band(widths)).argmin(4, keepdim=True)
    levels = levels.repeat_interleave(size, 3)[..., :tiles, :]
    at_prices = widths.expand(len(prices), *widths.shape).gather(4, levels)[..., 0]
    wanted = widths[..., -1].where(unsure, at_prices[0])
    if allowed is None:
        return wanted
    # Raise the price until the budget holds, and spend what is left on the way back to the price before.
    choices = torch.cat([wanted[None], at_prices[1:], widths[None, ..., 0]])
    totals = (choices * counted).sum((2, 3), keepdim=True)
    first = (totals[:-1] > allowed[:, None, None]).sum(0)
    pair = torch.stack([first, (first - 1).clamp_(min=0)])
    (low, high), (spent, excessive) = choices.gather(0, pair.expand(2, *wanted.shape)), totals.gather(0, pair)
    share = ((allowed[:, None, None] - spent) / (excessive - spent).clamp_(min=1)).clamp_(0, 1)
    return legal[torch.bucketize(low + ((high - low) * share).int(), legal[1:], right=True)]


def _errors(grades: Grades) -> Tensor:
    """The squared error of each tile that stops after each level, relative to that of its sequence's outputs.

    A dropped key costs its weight times its value, and more as the kept weights are scaled up to replace it.
    """
    from_level = grades.errors.flip(3).cumsum(3).flip(3)
    whole = from_level[..., :1].mean((1, 2), keepdim=True)
    errors = CAUTION * from_level[..., 1:] / whole / (grades.masses[..., :-1].cumsum(3) + LEAST_KEPT).square()
    # Where the probes tell nothing, or keys are free, a tile takes them all.
    return pad(errors.lerp(errors.mean(2, keepdim=True), POOLED).nan_to_num(1.0).clamp(min=1e-20), (0, 1))
