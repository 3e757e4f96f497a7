"""The kernels. Each program owns a tile of its result, so only the gradient of a bias is added with atomics."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import scoring
from foveate.kernels.triton.bias_gradient import Gradient, collect, deposit
from foveate.kernels.triton.biases import Bias, look_up, rows_of
from foveate.kernels.triton.scores import LOG2_E, Pairs, Score, differentiate, dropped, logits_of, product
from foveate.kernels.triton.vectors import Vectors, accumulate, load, store, zeros
from foveate.kernels.triton.walk import Grid, Route, Visit, hide, locate, walk

# The peak of a row that has seen no key. It is finite, so that no difference of peaks is NaN.
NO_PEAK = tl.constexpr(-1e38)
HIDING_LEVEL = tl.constexpr(scoring.hiding_level(torch.float32) * scoring.LOG2_E)


class Statistics(NamedTuple):
    """Contiguous float32 tensors with an entry for each query."""

    lse: Tensor | None  # (batch, heads, q_len)
    d_lse: Tensor | None = None  # likewise
    shifts: Tensor | None = None  # (batch, heads, q_len, 2) the lse in base 2 beside delta, so that one load has both


@triton.jit
def forward(
    Q: Vectors, K: Vectors, V: Vectors, Out: Vectors,
    bias: Bias, statistics: Statistics, score: Score, grid: Grid, route: Route, TILING: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head, top, rows, exists = locate(grid, route, TILING.height, True)
    q = load(Q, sequence, head, rows, TILING.size)
    context = q, K, V, score, bias, rows_of(bias, sequence, rows), sequence, rows
    peak, mass = tl.full([TILING.height], NO_PEAK, tl.float32), tl.full([TILING.height], 0.0, tl.float32)
    state = zeros(TILING.height, TILING.value_size), peak, mass
    total, peak, mass = walk(_attend, state, context, grid, route, sequence, head, top, 1, TILING)

    # Join the earlier passes by their lse. A sink logit is the lse of a pass whose output is zero. Starting the loop
    # from them would be shorter, but on Hopper the assembler then serialises its products.
    sequence += tl.program_id(1) * grid.batch  # each split has results of its own
    lse = statistics.lse + (sequence * grid.heads + head) * grid.rows + rows
    earlier = tl.full([TILING.height], float("-inf"), tl.float32)
    if grid.carries:
        earlier = tl.load(lse) * LOG2_E
    elif score.sink_logits is not None:
        earlier = tl.where(tl.program_id(1) == 0, tl.load(score.sink_logits + head) * LOG2_E, earlier)
    new_peak = tl.maximum(peak, earlier)
    shrink, earlier_mass = tl.exp2(peak - new_peak), tl.exp2(earlier - new_peak)
    mass = mass * shrink + earlier_mass
    if bias.tensor is not None:
        mass = tl.where(new_peak < HIDING_LEVEL, 0.0, mass)
    share = tl.where(mass == 0, 0.0, 1.0 / mass)
    total *= (shrink * share)[:, None]
    if grid.carries:
        total += load(Out, sequence, head, rows, TILING.value_size) * (earlier_mass * share)[:, None]
    store(Out, sequence, head, rows, total, exists, TILING.value_size)
    tl.debug_barrier()  # several threads may read the entry that one now overwrites
    tl.store(lse, (new_peak + tl.log2(mass)) * (1 / LOG2_E), exists)


@triton.jit
def _attend(state: tl.tuple, context: tl.tuple, visit: Visit, TILING: tl.constexpr) -> Any:
    total, peak, mass = state
    q, K, V, score, bias, bias_rows, sequence, rows = context
    k = load(K, sequence, visit.head // TILING.group, visit.columns, TILING.size)
    lookup = look_up(bias, bias_rows, visit)
    logits, level, _ = logits_of(product(q, tl.trans(k), None, TILING), score, bias, lookup)
    logits = hide(logits, visit, float("-inf"), bias.table is not None)
    highest = tl.max(logits, 1) * score.unit
    new_peak = tl.maximum(peak, highest if bias.table is None else highest + level)
    weights, shrink = tl.exp2(logits * score.unit - (new_peak - level)[:, None]), tl.exp2(peak - new_peak)
    mass = mass * shrink + tl.sum(weights, 1)
    weights = dropped(weights, score, Pairs(sequence, visit.head, rows[:, None], visit.columns[None, :]))
    v = load(V, sequence, visit.head // TILING.group, visit.columns, TILING.value_size)
    return product(weights, v, total * shrink[:, None], TILING), new_peak, mass


@triton.jit
def query_gradient(
    Q: Vectors, K: Vectors, V: Vectors, Out: Vectors, DOut: Vectors, DQ: Vectors, bias: Bias,
    gradient: Gradient, statistics: Statistics, score: Score, grid: Grid, route: Route, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """The first pass also stores the `shifts`, for the later ones and for `key_value_gradient`."""
    sequence, head, top, rows, exists = locate(grid, route, TILING.height, True)
    q, d_out = load(Q, sequence, head, rows, TILING.size), load(DOut, sequence, head, rows, TILING.value_size)
    entries = (sequence * grid.heads + head) * grid.rows + rows
    lse, shifts = tl.load(statistics.lse + entries) * LOG2_E, statistics.shifts + entries * 2
    if score.bias_scale is not None:
        # Zero the weights of a row that the bias empties, which no mask hides, and of one that repeats the last.
        lse = tl.where(exists & (lse != float("-inf")), lse, float("inf"))
    if grid.carries:
        delta = tl.load(shifts + 1)
    else:
        delta = tl.sum(load(Out, sequence, head, rows, TILING.value_size).to(tl.float32) * d_out.to(tl.float32), 1)
        if statistics.d_lse is not None:
            delta -= tl.load(statistics.d_lse + entries)
        tl.store(shifts, lse, exists)
        tl.store(shifts + 1, delta, exists)

    context = q, K, V, d_out, lse, delta, score, bias, rows_of(bias, sequence, rows), gradient, sequence, rows
    nothing = tl.full([TILING.height], 0.0, tl.float32)
    state = zeros(TILING.height, TILING.size), (nothing, nothing, nothing)
    d_q, held = walk(_add_to_queries, state, context, grid, route, sequence, head, top, 1, TILING)
    accumulate(DQ, sequence, head, rows, d_q * score.scale, exists, grid.carries, TILING.size)
    deposit(held, gradient, bias, head, entries, exists)


@triton.jit
def _add_to_queries(state: tl.tuple, context: tl.tuple, visit: Visit, TILING: tl.constexpr) -> Any:
    d_q, held = state
    q, K, V, d_out, lse, delta, score, bias, bias_rows, gradient, sequence, rows = context
    k = load(K, sequence, visit.head // TILING.group, visit.columns, TILING.size)
    v = load(V, sequence, visit.head // TILING.group, visit.columns, TILING.value_size)
    lookup = look_up(bias, bias_rows, visit)
    products, d_weights = product(q, tl.trans(k), None, TILING), product(d_out, tl.trans(v), None, TILING)
    pairs = Pairs(sequence, visit.head, rows[:, None], visit.columns[None, :])
    _, d_scores, d_dots = differentiate(products, d_weights, lse[:, None], delta[:, None], score, pairs, bias, lookup)
    d_dots = hide(d_dots, visit, 0.0, bias.table is not None)
    d_scores = d_dots if score.cap_scale is None else hide(d_scores, visit, 0.0)
    held = collect(held, d_scores, gradient, bias, lookup, pairs, TILING)
    return product(d_dots, k, d_q, TILING), held


@triton.jit
def key_value_gradient(
    Q: Vectors, K: Vectors, V: Vectors, DOut: Vectors, DK: Vectors, DV: Vectors,
    bias: Bias, statistics: Statistics, score: Score, grid: Grid, route: Route, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """On a transposed pass: rows are keys, and columns are the queries of every head in their group."""
    sequence, head, top, rows, exists = locate(grid, route, TILING.height, False)
    k, v = load(K, sequence, head, rows, TILING.size), load(V, sequence, head, rows, TILING.value_size)
    context = Q, k, v, DOut, statistics.shifts, score, bias, rows_of(bias, sequence, rows), grid, sequence, rows
    state = zeros(TILING.height, TILING.size), zeros(TILING.height, TILING.value_size)
    d_k, d_v = walk(_add_to_keys, state, context, grid, route, sequence, head * TILING.group, top, TILING.group, TILING)
    accumulate(DK, sequence, head, rows, d_k * score.scale, exists, grid.carries, TILING.size)
    accumulate(DV, sequence, head, rows, d_v, exists, grid.carries, TILING.value_size)


@triton.jit
def _add_to_keys(state: tl.tuple, context: tl.tuple, visit: Visit, TILING: tl.constexpr) -> Any:
    d_k, d_v = state
    Q, k, v, DOut, shifts, score, bias, bias_rows, grid, sequence, rows = context
    q = load(Q, sequence, visit.head, visit.columns, TILING.size)
    d_out = load(DOut, sequence, visit.head, visit.columns, TILING.value_size)
    plane = tl.multiple_of(shifts + (sequence * grid.heads * TILING.group + visit.head) * grid.columns * 2, 8)  # bytes
    lse, delta = tl.split(tl.load(plane + (visit.columns[:, None] * 2 + tl.arange(0, 2)[None, :])))
    lookup = look_up(bias, bias_rows, visit)
    products, d_weights = product(k, tl.trans(q), None, TILING), product(v, tl.trans(d_out), None, TILING)
    pairs = Pairs(sequence, visit.head, visit.columns[None, :], rows[:, None])
    lse, delta = lse[None, :], delta[None, :]
    weights, _, d_dots = differentiate(products, d_weights, lse, delta, score, pairs, bias, lookup)
    # Both are selected, not multiplied: a padded key may be NaN, and a query with no key has infinite weights.
    weights, d_dots = hide(weights, visit, 0.0), hide(d_dots, visit, 0.0)
    return product(d_dots, q, d_k, TILING), product(weights, d_out, d_v, TILING)
