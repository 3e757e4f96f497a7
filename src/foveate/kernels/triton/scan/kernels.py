"""The scan's kernels. Writers add to the state and readers read it: keys and queries, or in reverse the other way."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.triton.scan.gates import Gates, decay_of
from foveate.kernels.triton.scan.places import Grid, locate, tokens_of
from foveate.kernels.triton.scan.precision import product, rounded
from foveate.kernels.triton.scan.sides import Tokens, load_tile, per_mass, store_gradient, store_values
from foveate.kernels.triton.scan.states import States, absorb, load_state, store_state
from foveate.kernels.triton.vectors import Vectors, load, store

ENTRIES = tl.constexpr(512)  # of a state, for each program of `carry`


class Masses(NamedTuple):
    """Contiguous float32 tensors with an entry for each query."""

    mass: Tensor | None
    d_mass: Tensor | None = None
    extras: Tensor | None = None  # the whole gradient of the mass: `d_mass`, and what comes through the output


@triton.jit
def summarize(
    X: Vectors, Values: Vectors, writers: Tokens, gates: Gates, states: States, grid: Grid, TILING: tl.constexpr
) -> None:
    """The state that each segment would leave if it began with zeros."""
    MEMBERS: tl.constexpr = TILING.group if TILING.reverse else 1
    place = locate(grid, TILING)
    matrix = tl.zeros([TILING.width, TILING.value_width], tl.float32)
    column = tl.full([TILING.width], 0.0, tl.float32)
    for step in range(place.tiles):
        tokens = tokens_of(place, step, TILING)
        decay = decay_of(gates, grid, place, tokens, TILING)
        matrix, column = matrix * decay.carries, column * decay.carries
        for member in range(MEMBERS):
            tile = load_tile(X, Values, writers, grid, place, place.kv_head * MEMBERS + member, tokens, TILING)
            matrix, column = absorb(matrix, column, tile, decay, gates.pointer is not None, TILING)
    store_state(states.segments + place.turn * states.stride, matrix, column, grid, place, TILING)


@triton.jit
def carry(gates: Gates, states: States, grid: Grid, TILING: tl.constexpr) -> None:
    """Replace each summary by the state that its segment begins with. Here a gate is that of a whole segment."""
    SIZE: tl.constexpr = TILING.size * (TILING.value_size + 1)
    PARTS: tl.constexpr = (SIZE + ENTRIES - 1) // ENTRIES
    plane = (tl.program_id(0) // PARTS).to(tl.int64)
    entries = tl.program_id(0) % PARTS * ENTRIES + tl.arange(0, ENTRIES)
    exists, offsets = entries < SIZE, plane * SIZE + entries
    state = tl.zeros([ENTRIES], tl.float32)
    if states.first is not None:
        state = tl.load(states.first + offsets, exists)
    # With so little arithmetic, only loads far ahead hide their latency.
    for turn in tl.range(grid.segments, num_stages=8):
        addresses = states.segments + turn * states.stride + offsets
        summary = tl.load(addresses, exists)
        tl.store(addresses, state, exists)
        if gates.pointer is not None:
            row = plane // grid.kv_heads * gates.batch_stride + plane % grid.kv_heads * gates.head_stride
            state *= tl.exp2(tl.load(gates.pointer + row + turn))
        state += summary
    tl.store(states.last + offsets, state, exists)


@triton.jit
def read(
    X: Vectors, Values: Vectors, readers: Tokens, WriterX: Vectors, WriterValues: Vectors, writers: Tokens,
    Out: Vectors, DX: Vectors, masses: Masses, gates: Gates, states: States, grid: Grid, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """Walk a segment with its state in registers. Either result may be left out.

    `Out` is `features · state`: the output for queries, and the values' gradient for keys.
    `DX` is `state · [values, extra]`, taken through φ: the gradient of the queries, or of the keys.
    """
    MEMBERS: tl.constexpr = TILING.group if TILING.reverse else 1
    place = locate(grid, TILING)
    matrix, column = load_state(states.segments + place.turn * states.stride, grid, place, TILING)
    lags = tl.arange(0, TILING.height)[:, None] - tl.arange(0, TILING.height)[None, :]
    sees = lags <= 0 if TILING.reverse else lags >= 0
    for step in range(place.tiles):
        tokens = tokens_of(place, step, TILING)
        decay = decay_of(gates, grid, place, tokens, TILING)
        reader = load_tile(X, Values, readers, grid, place, place.head, tokens, TILING)
        state = rounded(matrix, TILING)
        if Out.pointer is not None:
            total = product(reader.features, state, None, TILING) * decay.reads[:, None]
            mass = tl.sum(reader.features.to(tl.float32) * column[None, :], 1) * decay.reads
        if DX.pointer is not None:
            extras = tl.where(place.value_block == 0, reader.extras, 0.0)[:, None]  # only one block may count them
            d_features = product(reader.contents, tl.trans(state), extras * column[None, :], TILING)
            d_features *= decay.reads[:, None]
        matrix, column = matrix * decay.carries, column * decay.carries

        if TILING.causal:
            for member in range(MEMBERS):
                head = place.kv_head * MEMBERS + member
                writer = load_tile(WriterX, WriterValues, writers, grid, place, head, tokens, TILING)
                if Out.pointer is not None:
                    weights = product(reader.features, tl.trans(writer.features), None, TILING)
                    weights = rounded(tl.where(sees, weights * decay.pairs, 0.0), TILING)
                    total = product(weights, writer.contents, total, TILING)
                    mass += tl.sum(weights.to(tl.float32), 1)
                if DX.pointer is not None:
                    d_weights = product(
                        reader.contents, tl.trans(writer.contents), extras * writer.extras[None, :], TILING
                    )
                    d_weights = rounded(tl.where(sees, d_weights * decay.pairs, 0.0), TILING)
                    d_features = product(d_weights, writer.features, d_features, TILING)
                matrix, column = absorb(matrix, column, writer, decay, gates.pointer is not None, TILING)

        if Out.pointer is not None:
            store_values(Out, masses.mass, total, mass, grid, place, tokens, TILING)
        if DX.pointer is not None:
            store_gradient(DX, d_features, reader, grid, place, tokens, TILING)

    if states.last is not None:  # noqa: SIM102
        # Every head of a group arrives at the same state.
        if (place.turn == grid.segments - 1) & (place.head % (grid.heads // grid.kv_heads) == 0):
            store_state(states.last, matrix, column, grid, place, TILING)


@triton.jit
def undivide(Out: Vectors, DOut: Vectors, DTotal: Vectors, masses: Masses, grid: Grid, TILING: tl.constexpr) -> None:
    """The gradients of each query's total and mass, from those of their quotient and of the mass."""
    tiles = tl.cdiv(grid.length, TILING.height)
    plane = (tl.program_id(0) // tiles).to(tl.int64)
    tokens = tl.program_id(0) % tiles * TILING.height + tl.arange(0, TILING.height)
    exists, tokens = tokens < grid.length, tl.minimum(tokens, grid.length - 1)
    sequence, head, entries = plane // grid.heads, plane % grid.heads, plane * grid.length + tokens
    d_out = load(DOut, sequence, head, tokens, TILING.value_size).to(tl.float32)
    d_total = rounded(per_mass(d_out, tl.load(masses.mass + entries)), TILING)
    extras = -tl.sum(d_total.to(tl.float32) * load(Out, sequence, head, tokens, TILING.value_size).to(tl.float32), 1)
    if masses.d_mass is not None:
        extras += tl.load(masses.d_mass + entries)
    store(DTotal, sequence, head, tokens, d_total, exists, TILING.value_size)
    tl.store(masses.extras + entries, extras, exists)
