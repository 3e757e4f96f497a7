"""Walk a tile of rows through its part of a pass. The three kernels differ only in what they do on each visit.

Rows past the end, and columns past a range, repeat the last one. So no load needs a mask, and no column is padding.
Full and partly visible visits share one loop, and so one pipeline of loads: a narrow window has only two or three.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate import planning
from foveate.kernels.triton.scattered import INTERPRETS

TILE = tl.constexpr(planning.TILE)
BAND = tl.constexpr(16)  # tiles of one head that start together


class Grid(NamedTuple):
    """What one launch covers."""

    batch: tl.int32
    heads: tl.int32
    rows: tl.int32
    columns: tl.int32
    carries: tl.int32  # whether earlier passes have left partial results


class Route(NamedTuple):
    """A pass of any kind. Which tensors are None decides what is compiled."""

    rows: Tensor | None
    rows_stride: tl.int32  # between sequences, like the next two: 0 where they share one entry
    columns: Tensor | None
    columns_stride: tl.int32
    stride: tl.int64  # of `bounds` or `spans`
    bounds: Tensor | None = None
    ranges: tl.int32 = 0
    head_stride: tl.int32 = 0  # of `bounds` or `spans`
    spans: Tensor | None = None
    visits: Tensor | None = None
    bits: Tensor | None = None


class Visit(NamedTuple):
    head: tl.tensor  # of the queries
    columns: tl.tensor  # (width,) the index of each
    is_partial: tl.tensor
    visible: tl.tensor  # (height, width) for `hide`, into whose branch the compiler moves its arithmetic


def route_of(one: planning.Pass) -> Route:
    if isinstance(one, planning.RangePass):
        bounds, stride = strided(one.bounds)
        return Route(*strided(one.rows), *strided(one.columns), stride, bounds, one.bounds.shape[1])
    if isinstance(one, planning.PickedPass):
        bounds, stride = strided(one.bounds)
        _, heads, _, rows = one.bounds.shape
        return Route(None, 0, one.columns, 0, stride, bounds, 1, 2 * rows if heads > 1 else 0)
    spans, stride = strided(one.spans)
    _, heads, tiles, _ = one.spans.shape
    head_stride = 4 * tiles if heads > 1 else 0
    return Route(*strided(one.rows), one.columns, 0, stride, None, 0, head_stride, spans, one.visits, one.bits)


def strided(x: Tensor | None) -> tuple[Tensor | None, int]:
    """`x`, and its stride between sequences."""
    if x is None:
        return None, 0
    x = x.contiguous()
    return x, x.stride(0) if x.shape[0] > 1 else 0


@triton.jit
def locate(grid: Grid, route: Route, HEIGHT: tl.constexpr, LAST_FIRST: tl.constexpr) -> Any:
    """This program's sequence, head and first place in the pass's order; its rows' indices, and which of them exist.

    One axis of the grid holds all tiles, since the others end at 65,535. It takes a band of tiles from each head in
    turn: a band's reads meet in the L2 cache, and every head starts its longest tiles early. Those lie at both ends
    (global tokens, sinks), which the first band holds, and then towards the last queries or the first keys (causal).
    """
    program, tiles, planes = tl.program_id(0), tl.cdiv(grid.rows, HEIGHT), grid.batch * grid.heads
    started = program // planes // BAND * BAND
    band, place = tl.minimum(tiles - started, BAND), program - started * planes
    plane, tile = place // band, started + place % band - tl.minimum(BAND // 2, tiles)
    tile = tl.where(tile < 0, tile + tiles, tile)
    top = (tiles - 1 - tile if LAST_FIRST else tile) * HEIGHT

    sequence, rows = (plane // grid.heads).to(tl.int64), _places(grid, top, HEIGHT)
    if route.rows is not None:
        rows = tl.load(route.rows + sequence * route.rows_stride + rows)
    return sequence, (plane % grid.heads).to(tl.int64), top, rows, top + tl.arange(0, HEIGHT) < grid.rows


@triton.jit
def walk(
    STEP: tl.constexpr, state: tl.tuple, context: tl.tuple, grid: Grid, route: Route,
    sequence: tl.tensor, head: tl.tensor, top: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr,
) -> Any:  # fmt: skip
    """Fold `STEP(state, context, visit, TILING)` over a tile's visits, in `HEADS` query heads from `head` on."""
    if route.bounds is not None:
        plane = route.bounds + sequence * route.stride + head * route.head_stride
        for number in range(route.ranges):
            bounds = plane + tl.cast(number, tl.int64) * 2 * grid.rows
            places = _places(grid, top, TILING.height)
            start, stop = tl.load(bounds + places), tl.load(bounds + grid.rows + places)
            state = _walk_range(STEP, state, context, route, sequence, head, start, stop, HEADS, TILING)
    else:
        # Each head may have a list of its own.
        for member in range(HEADS):
            state = _walk_list(STEP, state, context, route, sequence, head + member, top, TILING)
    return state


@triton.jit
def hide(x: tl.tensor, visit: Visit, FILL: tl.constexpr, AFTER_BRANCH: tl.constexpr = False) -> tl.tensor:
    """`FILL` in place of the pairs that a visit does not see. A full visit branches around the mask."""
    hidden = x
    if visit.is_partial:
        hidden = tl.where(visit.visible, x, FILL)
        if AFTER_BRANCH and not INTERPRETS:
            # An empty statement with a side effect. Without it, after another branch, LLVM masks every visit.
            tl.inline_asm_elementwise("", "=r", [], tl.int32, is_pure=False, pack=1)
    # This choice compiles to nothing. It shows Triton that one product feeds the next, which it cannot see through a
    # branch; on Ampere it would then lay them out differently, and pass the tile through shared memory.
    return tl.where(visit.is_partial, hidden, x)


@triton.jit
def _walk_range(
    STEP: tl.constexpr, state: tl.tuple, context: tl.tuple, route: Route,
    sequence: tl.tensor, head: tl.tensor, start: tl.tensor, stop: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr,
) -> Any:  # fmt: skip
    WIDTH: tl.constexpr = TILING.width
    # The columns that some row sees, and those that all see.
    sees = start < stop
    first, end, shared_first, shared_end = tl.reduce(
        (tl.where(sees, start, 2**30), tl.where(sees, stop, 0), start, stop), 0, _hull_and_core
    )
    stop = tl.maximum(start, stop)
    first, end = _own_split(first, end, WIDTH)
    for step in range(tl.cdiv(tl.maximum(end - first, 0), WIDTH) * HEADS):
        left = first + step // HEADS * WIDTH
        columns = tl.minimum(left + tl.arange(0, WIDTH), end - 1)
        if route.columns is not None:
            columns = tl.load(route.columns + sequence * route.columns_stride + columns)
        is_partial = (left < shared_first) | (left + WIDTH > shared_end)
        low, high = word(start - left, stop - left), word(start - left - 32, stop - left - 32)
        visible = unpack(low, high, tl.arange(0, WIDTH))
        state = STEP(state, context, Visit(head + step % HEADS, columns, is_partial, visible), TILING)
    return state


@triton.jit
def _walk_list(
    STEP: tl.constexpr, state: tl.tuple, context: tl.tuple, route: Route,
    sequence: tl.tensor, head: tl.tensor, top: tl.tensor, TILING: tl.constexpr,
) -> Any:  # fmt: skip
    # A kernel with small tiles takes the plan's in parts.
    WIDTH: tl.constexpr = TILING.width
    PARTS: tl.constexpr = TILE // WIDTH
    span = route.spans + sequence * route.stride + head * route.head_stride + top // TILE * 4
    first, first_partial, end, first_mask = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    first, end = _own_split(first, end, 1)
    for step in range((end - first) * PARTS):
        visit = first + step // PARTS
        lanes = tl.arange(0, WIDTH) + (step - step // PARTS * PARTS) * WIDTH
        columns = tl.load(route.columns + tl.load(route.visits + visit) + lanes)
        is_partial = visit >= first_partial
        # A full visit loads a mask too, and ignores it: a load inside the branch would not be pipelined.
        mask = route.bits + (first_mask + tl.maximum(visit - first_partial, 0)).to(tl.int64) * 2 * TILE
        words = mask + top % TILE + tl.arange(0, TILING.height)
        visible = unpack(tl.load(words), tl.load(words + TILE), lanes)
        state = STEP(state, context, Visit(head, columns, is_partial, visible), TILING)
    return state


@triton.jit
def _own_split(first: tl.tensor, end: tl.tensor, UNIT: tl.constexpr) -> Any:
    """The grid's second axis shares out a tile's visits."""
    if tl.num_programs(1) > 1:
        length = tl.cdiv(tl.maximum(end - first, 0), UNIT * tl.num_programs(1)) * UNIT
        first += tl.program_id(1) * length
        end = tl.minimum(end, first + length)
    return first, end


@triton.jit
def word(start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Those of 32 bits that lie in a range. Testing a bit takes half the instructions of testing two bounds."""
    start, stop = tl.minimum(tl.maximum(start, 0), 32), tl.minimum(tl.maximum(stop, 0), 32)
    return ((1 << stop.to(tl.int64)) - (1 << start.to(tl.int64))).to(tl.int32)


@triton.jit
def unpack(low: tl.tensor, high: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """`(rows, lanes)`: whether each bit of a row's two words is set."""
    return tl.where(lanes[None, :] < 32, low[:, None], high[:, None]) & (1 << (lanes[None, :] & 31)) != 0


@triton.jit
def _places(grid: Grid, top: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    return tl.minimum(top + tl.arange(0, HEIGHT), grid.rows - 1)


@triton.jit
def _hull_and_core(
    first: tl.tensor, end: tl.tensor, shared_first: tl.tensor, shared_end: tl.tensor,
    first_2: tl.tensor, end_2: tl.tensor, shared_first_2: tl.tensor, shared_end_2: tl.tensor,
) -> Any:  # fmt: skip
    first, end = tl.minimum(first, first_2), tl.maximum(end, end_2)
    return first, end, tl.maximum(shared_first, shared_first_2), tl.minimum(shared_end, shared_end_2)
