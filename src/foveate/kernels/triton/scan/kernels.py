"""The scan's kernels. Writers add to the state and readers read it: keys and queries, or in reverse the other way."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels import scanning
from foveate.kernels.triton.scan.gates import Gates, decay_of
from foveate.kernels.triton.scan.places import Grid, Place, locate, tokens_of
from foveate.kernels.triton.scan.precision import product, rounded
from foveate.kernels.triton.scan.sides import Tile, Tokens, are_real, load_tile, store_gradient, store_values
from foveate.kernels.triton.scan.states import States, absorb, load_state, store_state
from foveate.kernels.triton.vectors import Vectors, load, store

ENTRIES = tl.constexpr(512)  # of a state, for each program of `carry`
LEAST_MASS = tl.constexpr(scanning.LEAST_MASS[torch.float32])


class Masses(NamedTuple):
    """Contiguous float32 tensors with an entry for each query."""

    mass: Tensor | None
    d_mass: Tensor | None = None


@triton.jit
def summarize(
    X: Vectors, Values: Vectors, writers: Tokens, gates: Gates, states: States, grid: Grid, TILING: tl.constexpr
) -> None:
    """The state that each segment would leave if it began with zeros, in the place of the next segment's."""
    MEMBERS: tl.constexpr = TILING.group if TILING.reverse else 1
    place = locate(tl.program_id(0), grid, TILING)
    matrix = tl.full([TILING.value_width, TILING.width], 0.0, tl.float32)
    column = tl.full([TILING.width], 0.0, tl.float32)
    for step in tl.range(place.tiles, num_stages=TILING.stages):
        tokens = tokens_of(place, step, TILING)
        decay = decay_of(gates, grid, place, tokens, TILING)
        matrix, column = matrix * decay.carries, column * decay.carries
        for member in range(MEMBERS):
            tile = load_tile(X, Values, writers, grid, place, place.kv_head * MEMBERS + member, tokens, TILING)
            matrix, column = absorb(matrix, column, tile, decay, gates, True, TILING)
    store_state(states.segments + (place.turn + 1) * states.stride, matrix, column, grid, place, True, TILING)


@triton.jit
def carry(gates: Gates, states: States, grid: Grid, TILING: tl.constexpr) -> None:
    """Turn each summary into the state that the next segment begins with. Here a gate is that of a whole segment."""
    SIZE: tl.constexpr = TILING.size * (TILING.value_size + 1)
    PARTS: tl.constexpr = (SIZE + ENTRIES - 1) // ENTRIES
    plane = (tl.program_id(0) // PARTS).to(tl.int64)
    entries = tl.program_id(0) % PARTS * ENTRIES + tl.arange(0, ENTRIES)
    exists, offsets = entries < SIZE, plane * SIZE + entries
    state = tl.zeros([ENTRIES], tl.float32)
    if states.first is not None:
        state = tl.load(states.first + offsets, exists)
    tl.store(states.segments + offsets, state, exists)
    # With so little arithmetic, only loads far ahead hide their latency.
    for turn in tl.range(grid.segments, num_stages=8):
        if gates.pointer is not None:
            row = plane // grid.kv_heads * gates.batch_stride + plane % grid.kv_heads * gates.head_stride
            state *= tl.exp2(tl.load(gates.pointer + row + turn))
        addresses = states.segments + (turn + 1) * states.stride + offsets
        state += tl.load(addresses, exists)
        tl.store(addresses, state, exists)
    if states.last is not None:
        tl.store(states.last + offsets, state, exists)


@triton.jit
def read(
    X: Vectors, Values: Vectors, readers: Tokens, WriterX: Vectors, WriterValues: Vectors, writers: Tokens,
    Out: Vectors, DX: Vectors, masses: Masses, gates: Gates, states: States, grid: Grid, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """Walk each segment, for either result or both.

    `Out` is `features · state`: the output for queries, and the values' gradient for keys.
    `DX` is `state · [values, extra]`, taken through φ: the gradient of the queries, or of the keys.
    `masses` are filled in beside `Out`. Beside the queries' `DX` they are given, to correct the extras with.
    """
    program = tl.program_id(0)
    context = X, Values, readers, WriterX, WriterValues, writers, masses, gates, states, grid
    if DX.pointer is None:
        _walk(Out, program, context, True, TILING)
    elif Out.pointer is None:
        _walk(DX, program, context, False, TILING)
    # One program has too few registers for both. Neighbours take one each, and share their loads in the L2 cache.
    elif program % 2:
        _walk(Out, program // 2, context, True, TILING)
    else:
        _walk(DX, program // 2, context, False, TILING)


@triton.jit
def _walk(
    Result: Vectors, program: tl.tensor, context: tl.tuple, TO_VALUES: tl.constexpr, TILING: tl.constexpr
) -> None:
    """Match readers with writers by features and sum their values, or the other way round.

    Results have a column for each token, and the state a row for each row of the result. So the warps share out rows of
    both, and the state goes from one product to the next without leaving its registers.
    """
    X, Values, readers, WriterX, WriterValues, writers, masses, gates, states, grid = context
    MEMBERS: tl.constexpr = TILING.group if TILING.reverse else 1
    CORRECTS: tl.constexpr = not TO_VALUES and masses.mass is not None
    place = locate(program, grid, TILING)
    matrix, column = load_state(states.segments + place.turn * states.stride, grid, place, TO_VALUES, TILING)
    lags = tl.arange(0, TILING.height)[:, None] - tl.arange(0, TILING.height)[None, :]
    sees = lags <= 0 if TILING.reverse else lags >= 0
    for step in tl.range(place.tiles, num_stages=TILING.stages):
        tokens = tokens_of(place, step, TILING)
        decay = decay_of(gates, grid, place, tokens, TILING)
        reader = load_tile(X, Values, readers, grid, place, place.head, tokens, TILING)
        extras = tl.where(place.value_block == 0, reader.extras, 0.0)  # only one block of values may count them
        probe = reader.features if TO_VALUES else reader.contents
        mass, earlier = tl.sum(reader.features.to(tl.float32) * column[None, :], 1) * decay.reads, column
        total = None if TO_VALUES else column[:, None] * extras[None, :]
        leading = rounded(matrix, TILING)
        total = product(leading, tl.trans(probe), total, TILING)
        if TILING.refines:
            total = product(rounded(matrix - leading.to(tl.float32), TILING), tl.trans(probe), total, TILING)
        total *= decay.reads[None, :]
        matrix, column = matrix * decay.carries, column * decay.carries
        if TILING.causal:
            for member in range(MEMBERS):
                head = place.kv_head * MEMBERS + member
                writer = load_tile(WriterX, WriterValues, writers, grid, place, head, tokens, TILING)
                match = writer.features if TO_VALUES else writer.contents
                summand = writer.contents if TO_VALUES else writer.features
                weights = None if TO_VALUES else extras[:, None] * writer.extras[None, :]
                weights = product(probe, tl.trans(match), weights, TILING)
                weights = rounded(tl.where(sees, weights * decay.pairs, 0.0), TILING)
                total = product(tl.trans(summand), tl.trans(weights), total, TILING)
                mass += tl.sum(weights.to(tl.float32), 1)
                if CORRECTS:
                    missing = _missing_extras(total, reader, masses, grid, place, tokens)
                    total += earlier[:, None] * (missing * decay.reads)[None, :]
                    weights = rounded(tl.where(sees, missing[:, None] * decay.pairs, 0.0), TILING)
                    total = product(tl.trans(summand), tl.trans(weights), total, TILING)
                matrix, column = absorb(matrix, column, writer, decay, gates, TO_VALUES, TILING)
        elif CORRECTS:
            total += earlier[:, None] * _missing_extras(total, reader, masses, grid, place, tokens)[None, :]
        if TO_VALUES:
            store_values(Result, masses.mass, total, mass, grid, place, tokens, TILING)
        else:
            store_gradient(Result, total, reader, grid, place, tokens, TILING)

    if TO_VALUES and states.last is not None:  # noqa: SIM102
        # Both walks, and every head of a group, arrive at this state. Only one may store it: their last bits differ.
        if (place.turn == grid.segments - 1) & (place.head % (grid.heads // grid.kv_heads) == 0):
            store_state(states.last, matrix, column, grid, place, TO_VALUES, TILING)


@triton.jit
def _missing_extras(
    d_features: tl.tensor, queries: Tile, masses: Masses, grid: Grid, place: Place, tokens: tl.tensor
) -> tl.tensor:
    """What the output's rounding took from the queries' extras.

    Scaling `φ(q)` leaves the output as it is, so `φ(q) · dφ(q)` must be `mass * d_mass`.
    """
    entries, exists = (place.sequence * grid.heads + place.head) * grid.length + tokens, tokens < grid.length
    mass = tl.load(masses.mass + entries, exists, 0.0)
    missing = -tl.sum(queries.features.to(tl.float32) * tl.trans(d_features), 1) / mass
    if masses.d_mass is not None:
        missing += tl.load(masses.d_mass + entries, exists, 0.0)
    return tl.where(tl.abs(mass) < LEAST_MASS, 0.0, missing)


@triton.jit
def undivide(
    Out: Vectors, DOut: Vectors, DTotal: Vectors, queries: Tokens, masses: Masses, grid: Grid, TILING: tl.constexpr
) -> None:
    """Fill in the queries' values and extras: the gradients of total and mass, given that of their quotient."""
    tiles = tl.cdiv(grid.length, TILING.height)
    plane = (tl.program_id(0) // tiles).to(tl.int64)
    tokens = tl.program_id(0) % tiles * TILING.height + tl.arange(0, TILING.height)
    exists, tokens = tokens < grid.length, tl.minimum(tokens, grid.length - 1)
    sequence, head, entries = plane // grid.heads, plane % grid.heads, plane * grid.length + tokens
    d_out = load(DOut, sequence, head, tokens, TILING.value_size).to(tl.float32)
    mass = tl.load(masses.mass + entries)[:, None]
    d_total = rounded(tl.where(tl.abs(mass) < LEAST_MASS, 0.0, d_out / mass), TILING)
    extras = -tl.sum(d_total.to(tl.float32) * load(Out, sequence, head, tokens, TILING.value_size).to(tl.float32), 1)
    if masses.d_mass is not None:
        extras += tl.load(masses.d_mass + entries)
    store(DTotal, sequence, head, tokens, d_total, exists, TILING.value_size)
    tl.store(queries.extras + entries, tl.where(are_real(queries, sequence, tokens, exists), extras, 0.0), exists)
