"""Cut the rows of a range pass into tiles. A tall tile reads its keys less often, and computes more hidden pairs.

Tiles start where documents, chunks and residues do, and each such segment gets the height that suits its shape.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.planning.counting import expand_counts

NEVER = 2**30
READ_COST = 12  # the pairs that could be computed in the time that it takes to read a key for one more tile
LONE_COST = 2**17  # likewise, to give a tile a step of its own
RAGGED_COST = 24576  # or a place in a step of gathered tiles


def cut(
    start: Tensor, stop: Tensor, length: int, heads: int, group: int, for_fused: bool, read_cost: int
) -> tuple[Tensor, Tensor]:
    """The first row and the height of each tile, given `(ranges, rows)` bounds of sequences that follow each other.

    An empty range starts at `NEVER` and stops at 0.
    """
    tops, are_alike = _segments(start, stop, length)
    sizes = _sizes(tops, start.shape[1])
    rows = tops + sizes * torch.tensor([[4], [5], [6]]) // 8
    start, stop = start[:, rows], stop[:, rows]
    widths = (stop - start).clamp_(min=0).sum(0)
    # A band's edges both advance by one column a row, a triangle has one such edge, and a box none.
    advance = ((start[:, 2] - start[:, 0]).abs() + (stop[:, 2] - stop[:, 0]).abs()).amax(0)
    slope = (advance.float() / (2 * (rows[2] - rows[0]).clamp_(min=1))).clamp_(1 / 64, 1)
    cost = read_cost * widths[0].float() / (1 if for_fused else group)
    if not are_alike:
        # The tiles of a band share steps, and those of many short documents nearly do.
        is_ragged_band = sizes > 2 * widths.amax(0)
        lone_cost = torch.where(is_ragged_band, RAGGED_COST, LONE_COST) / max(heads, 8)
        cost += lone_cost * ((widths.diff(dim=0).abs().amax(0) > 2) | (slope < 0.9)).float()
    # The fused kernel takes larger blocks from 192 rows, and again from 768.
    choices = torch.tensor([32, 64, 192, 768] if for_fused else [32, 64, 128, 192, 256])
    heights = choices[(cost[:, None] / choices + slope[:, None] * choices).argmin(1)]

    # The last tile of a segment takes what is left.
    segment, place = expand_counts(((sizes + heights // 2) // heights).clamp_(min=1))
    tops = tops[segment] + place * heights[segment]
    return tops, _sizes(tops, int(sizes.sum()))


def _segments(start: Tensor, stop: Tensor, length: int) -> tuple[Tensor, bool]:
    """The rows that share no column with the row above, and whether those are evenly spaced within a sequence."""
    first, last = start.amin(0), stop.amax(0)
    is_new = pad((first[1:] >= last[:-1]) | (last[1:] < last[:-1]), (1, 0))
    is_new[::length] = True
    tops = is_new.nonzero()[:, 0]
    sizes = _sizes(tops, len(first))
    usual = int(sizes.repeat_interleave(sizes)[::16].median())
    are_alike = 16 <= usual < length and 4 * int(sizes[(sizes - usual).abs() <= 1].sum()) > 3 * len(first)
    is_long = sizes >= (16 if are_alike else 256)
    tops = tops[is_long | is_long.roll(1) | (tops % length == 0)]
    if not are_alike:
        # Heights that are multiples of 32 recur, and so does the code that is generated for them.
        tops = tops + (-(tops % length) % 32).minimum(-tops % length)
        tops = torch.cat([tops, torch.arange(length // 32 * 32, len(first), length)])
    # Rows that see far more than the last, as global ones do, would widen the tile above.
    widths = (stop - start).clamp_(min=0).sum(0, dtype=torch.int32)
    leaps = (pad(widths[1:] > 2 * widths[:-1] + 128, (1, 0)) & ~is_new).nonzero()[:, 0]
    return torch.cat([tops[tops < len(first)], leaps]).unique(), are_alike


def _sizes(tops: Tensor, end: int) -> Tensor:
    return tops.diff(append=tops.new_tensor([end]))
