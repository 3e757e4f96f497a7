"""A layer's weights, a few rows at a time, summed into a map and the measures of each head."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.tensors import without_autocast
from foveate.methods.base import Call, Method, weigh
from foveate.patterns import Pattern

MOST_LABELLED = 128  # tokens that each get a row and a column
MOST_CELLS = 64  # on a side of a pooled map
PAIRS = 2**21  # weighed in each head by default
FEWEST_ROWS = 256  # by default
STEP = 2**24  # weights held at a time
MASSES = (0.9, 0.99)


class Sample(NamedTuple):
    """One query from each run of neighbours, which stands for the run."""

    rows: Tensor
    counts: Tensor  # the length of each run
    pool: int  # tokens on a side of a map's cell: a whole number of runs

    @classmethod
    def of(cls, length: int, most: int | None) -> "Sample":
        stride = math.ceil(length / (most or max(PAIRS // length, FEWEST_ROWS)))
        starts = torch.arange(0, length, stride)
        counts = (length - starts).clamp(max=stride)
        # The same place in every run would fall in step with chunks and strides.
        places = torch.randint(2**31, counts.shape, generator=torch.Generator().manual_seed(0)) % counts
        return cls(starts + places, counts, stride * math.ceil(_least_pool(length) / stride))


def _least_pool(length: int) -> int:
    return 1 if length <= MOST_LABELLED else math.ceil(length / MOST_CELLS)


def profile(method: Pattern | Method, call: Call, causal: bool, sample: Sample) -> tuple[Tensor, Tensor]:
    """The `(heads, cells, cells)` maps and the `(heads, 4)` measures, on the CPU."""
    (_, heads, length, _), device, pool = call.shape, call.q.device, sample.pool
    cells, step = math.ceil(length / pool), max(STEP // (heads * length), 1)
    maps = torch.zeros(heads, cells, cells, device=device)
    sums = torch.zeros(heads, 4, device=device)
    for rows, counts in zip(sample.rows.split(step), sample.counts.split(step)):
        width = int(rows[-1]) + 1 if causal else length
        rows, counts = rows.to(device), counts.to(device, torch.float32)
        with without_autocast(call.q):
            # A few methods, such as Nystrom, give negative weights.
            weights = weigh(method, call, rows)[0, :, :, :width].float().abs_()
            pooled = _pooled(weights, pool)
            maps[..., : pooled.shape[2]].index_add_(1, rows // pool, pooled * counts[:, None])
            sums += counts @ _measures(weights, pooled.sum(2), rows, call.scoring.sink_logits is not None)
    maps = maps.cpu() / (length - torch.arange(cells) * pool).clamp(max=pool)[:, None]
    pairs = int(((sample.rows + 1) * sample.counts).sum()) if causal else length**2
    return maps, sums.cpu() / torch.tensor([pairs, pairs, length, length])


def _pooled(weights: Tensor, pool: int) -> Tensor:
    whole = weights.shape[2] // pool * pool
    sums = weights[..., :whole].unflatten(2, (whole // pool, pool)).sum(3)
    return sums if whole == weights.shape[2] else torch.cat([sums, weights[..., whole:].sum(2, keepdim=True)], 2)


def _measures(weights: Tensor, mass: Tensor, rows: Tensor, has_sink_logits: bool) -> Tensor:
    """`(heads, rows, 4)`: the two numbers of keys, the distance and the sink mass. It overwrites `weights`."""
    gaps = (rows[:, None] - torch.arange(weights.shape[2], device=rows.device)).abs().float()
    distance = torch.einsum("hrk,rk->hr", weights, gaps) / mass.where(mass > 0, 1)
    sink = weights[..., 0] + ((1 - mass).clamp(min=0) if has_sink_logits else 0)
    # The smallest weights are summed first, so that none is lost to rounding.
    spared = _sorted(weights).cumsum_(2).contiguous()
    allowed = torch.stack([spared[..., -1] * (1 - share) for share in MASSES], 2)
    keys = weights.shape[2] - torch.searchsorted(spared, allowed, right=True)
    return torch.dstack([keys, distance, sink]).where(mass.isfinite()[..., None], torch.nan)


def _sorted(weights: Tensor) -> Tensor:
    if not weights.is_cpu:
        return weights.sort(2).values
    weights.numpy().sort()  # NumPy's sort is vectorised, and PyTorch's is not
    return weights
