"""How many of a plan's pairs fall in each cell of a small square, in time that follows the plan's size."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from foveate.planning import TILE, ListedPass, Plan, RangePass
from foveate.planning.counting import expand_counts
from foveate.planning.dense import unpack_bits

VISITS_AT_ONCE = 256
_OCTETS = (torch.arange(256)[:, None] >> torch.arange(8) & 1).float()


def cells_of(length: int, cells: int) -> Tensor:
    """Each token's."""
    return torch.arange(length) * cells // length


def pooled(plan: Plan, cells: int) -> Tensor:
    """`(cells, cells)` int64, summed over the heads of one sequence that attends to itself."""
    cell, counts = cells_of(plan.shape.q_len, cells), torch.zeros(cells, cells, dtype=torch.long)
    for one in plan.passes:
        if isinstance(one, RangePass):
            counts += _of_ranges(one, cell, cells) * plan.shape.heads
        elif isinstance(one, ListedPass):
            counts += _of_lists(one, cell, cells) * (plan.shape.heads // one.spans.shape[1])
    return counts


def _of_ranges(one: RangePass, cell: Tensor, cells: int) -> Tensor:
    """In the pass's order the columns form runs that each lie in one cell. A bound has some runs, and part of one."""
    bounds = one.bounds[0] if one.rows is None else one.bounds[0][..., one.rows[0].argsort()]
    # One more run holds the bounds that lie past the last column.
    ordered = pad(cell if one.columns is None else cell[one.columns[0]], (0, 1), value=cells)
    run_cells, run_of, sizes = ordered.unique_consecutive(return_inverse=True, return_counts=True)
    firsts, signs, counts = sizes.cumsum(0) - sizes, torch.tensor([[-1], [1]]), cell.new_zeros(cells, cells + 1)
    for row, some in zip(counts, bounds.split(cell.bincount().tolist(), 2)):
        runs, sign = run_of[some].flatten(), signs.expand_as(some).flatten()
        row.scatter_add_(0, run_cells[runs], sign * (some.flatten() - firsts[runs]))
        row.scatter_add_(0, run_cells, torch.zeros_like(sizes).scatter_add_(0, runs, -sign).cumsum_(0).mul_(sizes))
    return counts[:, :-1]


def _of_lists(one: ListedPass, cell: Tensor, cells: int) -> Tensor:
    """A tile's rows lie in a few cells, and one product sums a visit's bits over the rows of each."""
    first, middle, stop, first_mask = one.spans.view(-1, 4).long().unbind(1)
    tiles, places = expand_counts(stop - first)
    row_cells = pad(cell[one.rows[0]], (0, -len(cell) % TILE)).view(-1, TILE)
    ordered, order = row_cells.sort()
    ranks = pad(ordered.diff() > 0, (1, 0)).cumsum(1)
    groups = torch.empty_like(ranks).scatter_(1, order, ranks)
    group_cells = ranks.new_zeros(len(ranks), int(ranks.max()) + 1).scatter_(1, ranks, ordered)
    counts = cell.new_zeros(cells * cells)
    for tile, place in zip(tiles.split(VISITS_AT_ONCE), places.split(VISITS_AT_ONCE)) if len(tiles) else []:
        visit, own = first[tile] + place, tile % len(groups)
        is_masked = visit >= middle[tile]
        words = one.bits[(visit - middle[tile] + first_mask[tile]) * is_masked].where(is_masked[:, None, None], -1)
        seen = one_hot(groups[own], group_cells.shape[1]).float().mT @ unpack_bits(words.mT.contiguous(), _OCTETS)
        columns = cell[one.columns[one.visits[visit, None] + torch.arange(TILE)]]
        counts.scatter_add_(0, (group_cells[own, :, None] * cells + columns[:, None]).flatten(), seen.flatten().long())
    return counts.view(cells, cells)
