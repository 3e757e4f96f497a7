"""Pick keys with PyTorch's operations, in blocks of tiles and heads that fit the processor's cache."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.cpu import onednn
from foveate.kernels.picking import HIDDEN, LEVELS, NEAR, STRIPE, STRIPE_LEVEL, Grades, Keys, Picks, Tiles
from foveate.kernels.scoring import LOG2_E, capped
from foveate.planning.counting import spans

UNIT = 32
BLOCK_TILES = 16
SCORES_PER_THREAD = 2**18  # of one kind of row in a block
STRETCH = 128  # columns
BINS = 8  # for each level, so that a sum need not wait for the one before


class Block(NamedTuple):
    at: tuple[int, slice, slice]  # its sequence, heads and tiles
    first: int  # the slot of its first column
    levels: Tensor  # (heads, tiles, columns) uint8, with `LEVELS` for none


def variances(k: Tensor, centres: Tensor, covariances: Tensor) -> Tensor:
    batch, kv_heads, kv_len, size = k.shape
    covariances, parts = covariances.unflatten(1, (kv_heads, -1)).movedim(2, 3).flatten(3).contiguous(), []
    for part in k.split(512, 2):
        part = (part - centres).contiguous()
        with _fastest_products(k):
            products = part @ covariances
        parts.append(products.unflatten(3, (-1, size)).mul_(part.unsqueeze(3)).sum(4).mT)
    return torch.cat(parts, 3).reshape(batch, -1, kv_len).contiguous()


def grade(tiles: Tiles, keys: Keys, softcap: float | None) -> Grades:
    (batch, heads, count, _), kv_heads, dtype = tiles.centroids.shape, keys.k.shape[1], keys.priors.dtype
    group, blocks, k = heads // kv_heads, [], keys.k.to(dtype).contiguous()
    rows = torch.cat([tiles.centroids[:, :, None], tiles.rows], 2).to(dtype)
    sums = k.new_zeros(3, batch, heads, count, BINS * (LEVELS + 1))
    # One buffer serves every block, since fresh pages would cost more than the products.
    most = torch.get_num_threads() * SCORES_PER_THREAD
    room = k.new_empty(3 * most)
    lanes, ones = (torch.arange(k.shape[2], device=k.device) % BINS).to(torch.uint8), k.new_ones(k.shape[2])
    for sequence, run, columns in _runs(tiles, batch):
        fixed, is_free, mask = _geometry(tiles, keys, sequence, run, columns)
        for shared in spans(kv_heads, max(1, most // (group * fixed.numel()))):
            index = sequence, slice(shared.start * group, shared.stop * group), run
            scores = _products(rows[sequence, index[1], :, run], k[sequence, shared, columns], room)
            capped(scores[:, 1:], softcap)
            scores += mask
            guesses = torch.add(scores[:, 0], keys.priors[sequence, index[1], None, columns]).log_softmax(2)
            levels = _bytes(guesses.mul_(-LOG2_E).nan_to_num_().clamp_(2, LEVELS - 1))
            _add_stripes(levels, scores[:, 2].softmax(2).add_(mask[0]), tiles.scout_shifts[run])
            blocks.append(Block(index, columns.start, levels.mul_(is_free).add_(fixed)))

            bins, probes = lanes[columns].add(levels, alpha=BINS).long(), scores[:, 1].softmax(2)
            counts, masses, errors = sums[:, *index]
            counts.scatter_add_(2, bins, ones[: bins.shape[2]].expand_as(bins))
            masses.scatter_add_(2, bins, probes)
            probes.square_().unflatten(0, (-1, group)).mul_(keys.stakes[sequence, shared, None, None, columns])
            errors.scatter_add_(2, bins, probes)
    sums = sums.unflatten(4, (-1, BINS))[..., :-1, :]
    return Grades(blocks, sums[0].sum(4, dtype=torch.int32), sums[1].sum(4), sums[2].sum(4))


def pick(tiles: Tiles, grades: Grades, counts: Tensor, stride: int, samples: int) -> Picks:
    # The worst level that each tile takes, and how many of its keys are too many.
    totals = grades.counts.cumsum(3, dtype=torch.int32)
    worst = (totals < counts[..., None]).sum(3, keepdim=True)
    surplus, worst = totals.gather(3, worst) - counts[..., None], worst.to(torch.uint8)
    starts, earlier, columns, total = torch.zeros_like(counts), torch.zeros_like(counts), [counts.new_empty(0)], 0
    dropped = counts.new_zeros(*counts.shape, samples, dtype=torch.bool)
    for index, first, levels in grades.levels:
        # Comparisons are vectorised only where the result has the dtype of the operands.
        ties = torch.eq(levels, worst[index], out=torch.empty_like(levels)).cumsum(2, dtype=torch.int32)
        limits = _bytes(ties.gt_(surplus[index])).add_(worst[index])
        kept = limits.gt_(levels).view(torch.bool)
        places, width = kept.view(-1).nonzero()[:, 0], levels.shape[2]
        corners = torch.arange(0, kept.numel(), width, device=kept.device).view(kept.shape[:2])
        own = (tiles.owns[index[0] % len(tiles.owns), index[2], 0] - first).clamp(0, width)
        begin, middle = torch.searchsorted(places, torch.stack([corners, corners + own]))
        starts[index], earlier[index] = begin + total, middle - begin
        columns.append(places.int().remainder_(width).add_(first))
        total += len(places)
        taken = slice(-first % stride, None, stride)
        left = (levels[..., taken] < LEVELS) & ~kept[..., taken]
        dropped[index].narrow(2, -(-first // stride), left.shape[2]).copy_(left)
    return Picks(torch.cat(columns), starts, earlier, dropped)


def _runs(tiles: Tiles, batch: int) -> Iterator[tuple[int, slice, slice]]:
    """Each sequence's tiles a few at a time, with the slots that they may see."""
    hulls = tiles.hulls.expand(batch, -1, -1).tolist()
    for sequence in range(batch):
        for run in spans(len(hulls[sequence]), BLOCK_TILES):
            if seen := [(start, stop) for start, stop in hulls[sequence][run] if start < stop]:
                yield sequence, run, slice(min(start for start, _ in seen), max(stop for _, stop in seen))


def _geometry(tiles: Tiles, keys: Keys, sequence: int, run: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
    """The levels that no score decides; 1 for the others; and what to add to the scores of each kind of row."""
    width = columns.stop - columns.start
    hull, own, ranges = (x[sequence % len(x), ..., run, :] for x in (tiles.hulls, tiles.owns, tiles.ranges))
    sink = hull[:, :1] + hull.new_tensor([0, 1])
    edges = torch.stack([hull, *ranges, own, own + own.new_tensor([-NEAR, NEAR]), sink])
    # Copying a row of a ramp is several times as fast as comparing indices.
    ramp = pad(hull.new_ones(width, dtype=torch.uint8), (width, 0)).unfold(0, width, 1)
    steps = ramp.index_select(0, (columns.stop - edges).clamp_(0, width).flatten()).view(*edges.shape, width)
    within = steps[:, :, 0] - steps[:, :, 1]
    if keys.real is not None:
        within[:3] &= keys.real[sequence, columns].view(torch.uint8)
    seen, _, _, is_own, is_near, is_sink = within
    if keys.forced is not None:
        is_own |= keys.forced[sequence, columns].view(torch.uint8)
    is_near = is_near | is_own | is_sink
    fixed = (is_near - is_own).mul_(seen).add_(1 - seen, alpha=LEVELS)
    seen &= 1 - is_near
    return fixed, seen, within[:3].to(keys.priors.dtype).sub_(1).mul_(-HIDDEN)


def _products(rows: Tensor, k: Tensor, room: Tensor) -> Tensor:
    """Head by head, since oneDNN would copy a batch of slices of the keys."""
    scores = room.resize_(*rows.shape[:3], k.shape[1])
    with _fastest_products(k):
        for left, right, out in zip(rows.reshape(len(k), -1, k.shape[2]), k, scores.view(len(k), -1, k.shape[1])):
            torch.mm(left, right.T, out=out)
    return scores


def _bytes(x: Tensor) -> Tensor:
    """Of numbers below 128. Only the signed conversion is vectorised."""
    return x.to(torch.int8).view(torch.uint8)


def _fastest_products(x: Tensor) -> AbstractContextManager[None]:
    return onednn.products() if x.is_cpu and onednn.is_faster() else nullcontext()


def _heaviest(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x.max(2, keepdim=True)`, which is not vectorised: first the stretch that holds it, then its place there."""
    spare = -x.shape[2] % STRETCH
    x = (pad(x, (0, spare), value=-torch.inf) if spare else x).unflatten(2, (-1, STRETCH))
    stretch = x.amax(3).argmax(2, keepdim=True)
    weight, place = x.take_along_dim(stretch[..., None], 2).max(3)
    return weight, place.add_(stretch, alpha=STRETCH)


def _add_stripes(levels: Tensor, scouts: Tensor, shifts: Tensor) -> None:
    weight, column = _heaviest(scouts)
    level = (STRIPE_LEVEL - weight.clamp_(min=0).log2_()).nan_to_num_(LEVELS).clamp_(max=LEVELS - 1).to(torch.uint8)
    stripe = column + shifts[:, None] + torch.arange(-STRIPE, STRIPE + 1, device=levels.device)
    stripe.clamp_(0, levels.shape[2] - 1)
    levels.scatter_(2, stripe, levels.gather(2, stripe).minimum(level))
