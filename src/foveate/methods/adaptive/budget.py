"""How many keys each tile takes: as many as are worth their cost, within the call's budget."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.picking import Grades
from foveate.planning import TILE

BANDS = 8  # of a span; the tiles of a band and head take the same levels
POOLED = 0.4  # rare rows cause most of the error and a band has few probes, so it also heeds the rest of its head
CAUTION = 8  # probes miss rare rows, and dropped values are not independent. Set by recall at the default tolerance.
LEAST_KEPT = 0.1  # of a probe's weight, as the remainder makes up for some of what is dropped


class Budget(NamedTuple):
    price: Tensor  # (batch,) the error that one more key for every query must save
    allowed: Tensor | None  # (batch,) the most pairs in all heads, if there is a limit
    exempt: Tensor  # (batch or 1, 1, tiles) bool: the tiles that do not count towards it
    unsure: Tensor  # likewise: those that their probes do not stand for. They take every key, if the limit allows.


def widths_for(grades: Grades, budget: Budget, unit: int) -> Tensor:
    """The `(batch, heads, tiles)` multiples of `unit` that minimise `error + price * keys`."""
    tiles, (price, allowed, exempt, unsure) = grades.counts.shape[2], budget
    size = -(-tiles // BANDS)

    def by_band(x: Tensor) -> Tensor:
        return pad(x, (0, 0, 0, -tiles % size)).unflatten(2, (-1, size)).sum(3)

    widths = _rounded(grades.counts.cumsum(3, dtype=torch.int32), unit, up=True)
    errors, costs = by_band(_errors(grades)), by_band(widths)

    def at(prices: Tensor) -> Tensor:
        """The widths at each of `(count, batch)` prices."""
        levels = (errors + prices[:, :, None, None, None] * costs).argmin(4, keepdim=True)
        return widths[None].take_along_dim(levels.repeat_interleave(size, 3)[..., :tiles, :], 4)[..., 0]

    wanted = widths[..., -1].where(unsure, at(price[None]))
    if allowed is None:
        return wanted[0]
    # Raise the price until the budget holds, and spend what is left on the way back to the price before.
    prices = torch.arange(-28, 8, 0.5, dtype=price.dtype, device=price.device).exp2()[:, None].maximum(price)
    choices = torch.cat([wanted, at(prices), widths[None, ..., 0]])
    totals = (choices * ~exempt).sum((2, 3)) * TILE
    first = (totals > allowed).sum(0, keepdim=True).clamp(max=len(choices) - 1)
    pair = torch.cat([first, (first - 1).clamp(min=0)])
    (low, high), (spent, excessive) = choices.take_along_dim(pair[..., None, None], 0), totals.gather(0, pair)
    share = ((allowed - spent) / (excessive - spent).clamp(min=1)).clamp(0, 1).view(-1, 1, 1)
    return _rounded(low + ((high - low) * share).int(), unit, up=False)


def _errors(grades: Grades) -> Tensor:
    """The squared error of each tile that stops after each level, relative to that of its sequence's outputs.

    A dropped key costs its weight times its value, and more as the kept weights are scaled up to replace it.
    """
    from_level = grades.errors.flip(3).cumsum(3).flip(3)
    whole = from_level[..., :1].mean((1, 2), keepdim=True)
    errors = CAUTION * from_level[..., 1:] / whole / (grades.masses[..., :-1].cumsum(3) + LEAST_KEPT).square()
    # Where the probes tell nothing, or keys are free, a tile takes them all.
    return pad(errors.lerp(errors.mean(2, keepdim=True), POOLED).nan_to_num(1.0).clamp(min=1e-20), (0, 1))


def _rounded(counts: Tensor, unit: int, up: bool) -> Tensor:
    """To a multiple of `unit` with three binary digits, so that few widths occur."""
    grain = (1 << (counts.float().frexp().exponent - 3).clamp(min=0)).clamp(min=unit)
    return (counts + grain - 1 if up else counts) // grain * grain
