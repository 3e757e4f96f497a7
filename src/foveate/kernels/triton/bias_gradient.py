"""The gradient of a table or a tensor: the scores' gradients, which the queries' kernel adds up with atomics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.tensors import broadcast_strides
from foveate.kernels.triton.biases import ACROSS, BEFORE, Bias, Lookup, addresses_in, is_near
from foveate.kernels.triton.scattered import add, fetch
from foveate.kernels.triton.scores import Pairs
from foveate.planning import Shape

# Atomics on one address take turns, so programs are dealt out among copies of a small gradient.
MOST_COPIES, MOST_COPIED_ENTRIES = 64, 2**20


class Gradient(NamedTuple):
    """Where the scores' gradients go: into `sums`, into `magnitudes`, or nowhere."""

    sums: Tensor | None = None  # (copies, *the bias's shape) float32, or int64 in fixed point
    scale: Tensor | None = None  # () from float32 to fixed point
    magnitudes: Tensor | None = None  # (batch, heads, q_len) each row's sum of absolute values
    copies: tl.int32 = None
    copy_stride: tl.int64 = None
    batch_stride: tl.int64 = None  # for a tensor, like the next three
    head_stride: tl.int64 = None
    query_stride: tl.int64 = None
    key_stride: tl.int64 = None


def add_gradient(d_bias: Tensor, shape: Shape, run: Callable[[Gradient], None]) -> None:
    """Add to `d_bias`, given a way to `run` the queries' kernel over every pass."""
    is_shared = tuple(d_bias.shape) != shape  # else each entry has one term
    copies = max(1, min(MOST_COPIES, MOST_COPIED_ENTRIES // max(d_bias.numel(), 1))) if is_shared else 1
    layout = copies, d_bias.numel(), *(broadcast_strides(d_bias) if d_bias.ndim == 4 else ())
    if is_shared and torch.are_deterministic_algorithms_enabled():
        # Sums of integers do not depend on their order. A first run finds a bound on them all, and so the finest
        # scale that cannot overflow. A bound that is not finite makes the gradient NaN, but never the scale: the zeros
        # of hidden pairs must stay zero, since their addresses may lie outside the table.
        magnitudes, sums = d_bias.new_zeros(shape[:3]), d_bias.new_zeros(copies, *d_bias.shape, dtype=torch.int64)
        run(Gradient(magnitudes=magnitudes))
        scale = torch.exp2(62 - magnitudes.sum().log2().ceil().clamp(min=-64)).nan_to_num(0)
        run(Gradient(sums, scale, None, *layout))
        d_bias += sums.sum(0) / scale.where(scale > 0, torch.nan)
    elif copies > 1:
        sums = d_bias.new_zeros(copies, *d_bias.shape)
        run(Gradient(sums, None, None, *layout))
        d_bias += sums.sum(0)
    else:
        run(Gradient(d_bias, None, None, *layout))


@triton.jit
def collect(
    held: tl.tuple,
    d_scores: tl.tensor,
    gradient: Gradient,
    bias: Bias,
    lookup: Lookup,
    pairs: Pairs,
    TILING: tl.constexpr,
) -> Any:
    """Add a visit's gradients, which are zero at hidden pairs, but for three sums that each row holds until `deposit`.

    Those are its magnitude, and the gradients of its pairs beyond either end of a table, which would all meet there.
    """
    magnitude, first, last = held
    if gradient.magnitudes is not None:
        magnitude += tl.sum(tl.abs(d_scores), 1)
    elif gradient.sums is not None:
        if bias.tensor is not None:
            plane = pairs.sequence * gradient.batch_stride + pairs.head * gradient.head_stride
            places = plane + pairs.queries * gradient.query_stride + pairs.keys * gradient.key_stride
            add(_copy(gradient) + places, _terms(d_scores, gradient), TILING)
        elif is_near(lookup):
            if lookup.reach == ACROSS:
                d_scores, first = _hold(d_scores, lookup.columns < lookup.rows, first)
                d_scores, last = _hold(d_scores, lookup.columns > lookup.rows + bias.last, last)
            add(addresses_in(_copy(gradient) + lookup.plane, lookup), _terms(d_scores, gradient), TILING)
        else:
            total = tl.sum(d_scores, 1)
            first += tl.where(lookup.reach == BEFORE, total, 0.0)
            last += tl.where(lookup.reach == BEFORE, 0.0, total)
    return magnitude, first, last


@triton.jit
def deposit(
    held: tl.tuple, gradient: Gradient, bias: Bias, head: tl.tensor, entries: tl.tensor, exists: tl.tensor
) -> None:
    """Add what `collect` held back. `entries` are the rows' places in `(batch, heads, q_len)`."""
    magnitude, first, last = held
    if gradient.magnitudes is not None:
        # A row has one program in each pass, so these come in order.
        tl.atomic_add(gradient.magnitudes + entries, magnitude, exists, sem="relaxed")
    elif gradient.sums is not None and bias.table is not None:
        plane = head * bias.head_stride
        tl.atomic_add(_copy(gradient) + plane, _terms(tl.sum(first), gradient), sem="relaxed")
        tl.atomic_add(_copy(gradient) + plane + bias.last, _terms(tl.sum(last), gradient), sem="relaxed")


@triton.jit
def _hold(d_scores: tl.tensor, is_beyond: tl.tensor, total: tl.tensor) -> Any:
    # The difference is exact. A second choice would keep a predicate for each pair alive, in registers.
    rest = tl.where(is_beyond, 0.0, d_scores)
    return rest, total + tl.sum(d_scores - rest, 1)


@triton.jit
def _copy(gradient: Gradient) -> tl.tensor:
    return gradient.sums + tl.program_id(0) % gradient.copies * gradient.copy_stride


@triton.jit
def _terms(x: tl.tensor, gradient: Gradient) -> tl.tensor:
    if gradient.scale is not None:
        x = (x * fetch(gradient.scale)).to(tl.int64)
    return x
