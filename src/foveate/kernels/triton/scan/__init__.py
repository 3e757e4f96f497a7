"""The linear scan on NVIDIA GPUs.

The length is cut into enough segments to fill the card. One kernel sums each segment, a second carries those sums
along, and a third walks each segment from its own first state. The backward pass is the same scan in both directions.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.scanning import Scan
from foveate.kernels.tensors import empty_like
from foveate.kernels.triton.launcher import launch
from foveate.kernels.triton.scan import kernels
from foveate.kernels.triton.scan.gates import gates_of
from foveate.kernels.triton.scan.kernels import ENTRIES, Masses
from foveate.kernels.triton.scan.places import Grid
from foveate.kernels.triton.scan.precision import BFLOAT16, FLOAT32
from foveate.kernels.triton.scan.settings import WIDEST_CORRECTED, Tiling, refined, segments_for, tilings_for
from foveate.kernels.triton.scan.sides import Tokens
from foveate.kernels.triton.scan.states import States
from foveate.kernels.triton.vectors import Vectors, vectors_of
from foveate.kernels.triton.walk import strided

_NO_MASSES = Masses(None)


class _Side(NamedTuple):
    """The queries or the keys."""

    arguments: tuple[Vectors, Vectors, Tokens]
    grid: Grid  # with a program for each of this side's heads
    gates: Tensor | None  # those that pass with its tokens
    device: torch.device


def forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, scan: Scan) -> tuple[Tensor, Tensor, Tensor]:
    along, _ = tilings_for(q, k, v, scan)
    queries, keys = _sides(q, None, None, k, v, scan, along)
    last = _new_states(keys, along)
    states = _starts(keys, first, along, last) if scan.causal else States(_sum(keys, first, along, last), 0)
    return *_output(q, queries, keys, states, along, v.dtype), last


def backward(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    results: tuple[Tensor, Tensor, Tensor],
    upstream: tuple[Tensor, Tensor | None, Tensor | None],
    scan: Scan,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (q, k, v, first), (out, mass, last), (d_out, d_mass, d_last) = inputs, results, upstream
    along, against = tilings_for(q, k, v, scan)
    d_total = out.new_empty(out.shape, dtype=torch.bfloat16 if along.precision == BFLOAT16.value else torch.float32)
    queries, keys = _sides(q, d_total, mass.new_empty(mass.shape), k, v, scan, along)
    states = _starts(keys, first, along) if scan.causal else States(last, 0)

    # Where the values share an offset, a query's gradient is a small difference of large sums, which the rounding of
    # the state or of the output would swamp. So the state is read finely, and the output's error is taken out: by the
    # walk itself, given the masses, or else by computing the output anew.
    masses, fine = Masses(mass.contiguous(), _contiguous(d_mass)), refined(along, q.device)
    is_rounded, is_small = along.precision != FLOAT32.value, max(along.size, along.value_size) <= WIDEST_CORRECTED
    if is_rounded and not is_small:
        out, _ = _output(q, queries, keys, states, fine, torch.float32)
    _undivide(queries, out, d_out, masses, along)
    d_q = _new_shares(q, along.size, q.dtype, along.value_blocks)
    _read(queries, keys, states, fine, d_x=d_q, masses=masses if is_rounded and is_small else _NO_MASSES)

    d_first = _new_states(keys, against)
    if scan.causal:
        states = _starts(queries, d_last, against, d_first)
    elif scan.gates is None:
        states = States(_sum(queries, d_last, against, d_first), 0)
    else:
        # All queries write before the first gate, so on its way back their state only decays.
        segments = _new_states(keys, against, keys.grid.segments + 1).zero_()
        _carry(keys, segments, _sum(queries, d_last, against, _new_states(keys, against)), d_first, against)
        states = States(segments, segments.stride(0))
    d_k = _new_shares(k, along.size, k.dtype, along.value_blocks)
    d_v = _new_shares(v, along.value_size, v.dtype, along.blocks)
    _read(keys, queries, states, against, out=d_v, d_x=d_k)
    return _joined(d_q, q), _joined(d_k, k), _joined(d_v, v), d_first


def _sides(
    q: Tensor, d_total: Tensor | None, extras: Tensor | None, k: Tensor, v: Tensor, scan: Scan, tiling: Tiling
) -> tuple[_Side, _Side]:
    def side(
        x: Tensor, values: Tensor | None, extras: Tensor | None, real: Tensor | None, gates: Tensor | None
    ) -> _Side:
        (batch, heads, length, _), kv_heads = x.shape, k.shape[1]
        grid = Grid(batch, heads, kv_heads, length, *segments_for(length, batch * kv_heads, tiling, x.device))
        return _Side((vectors_of(x), vectors_of(values), Tokens(*strided(real), extras, heads)), grid, gates, x.device)

    queries = side(q, d_total, extras, scan.real_queries, scan.gates if scan.causal else None)
    return queries, side(k, v, None, scan.real_keys, scan.gates)


def _output(
    q: Tensor, queries: _Side, keys: _Side, states: States, tiling: Tiling, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The output and its mass."""
    out = _new_shares(q, tiling.value_size, dtype, tiling.blocks)
    mass = q.new_empty(out.shape[:3], dtype=torch.float32)
    _read(queries, keys, states, tiling, out=out, masses=Masses(mass))
    if tiling.blocks > 1:
        mass = mass.unflatten(0, (tiling.blocks, len(q))).sum(0)
        total = out.unflatten(0, (tiling.blocks, len(q))).sum(0)
        out = torch.div(total, mass[..., None], out=empty_like(q, tiling.value_size, dtype))
        out.masked_fill_(mass[..., None] == 0, 0)
    return out, mass


def _undivide(queries: _Side, out: Tensor, d_out: Tensor, masses: Masses, tiling: Tiling) -> None:
    (_, d_total, tokens), grid = queries.arguments, queries.grid
    arguments = vectors_of(out), vectors_of(d_out), d_total, tokens, masses, grid
    launch(kernels.undivide, grid.batch * grid.heads * -(-grid.length // tiling.height), arguments, tiling, out.device)


def _starts(writers: _Side, first: Tensor | None, tiling: Tiling, last: Tensor | None = None) -> States:
    """The state that each segment begins with. The final segment needs no summary: its readers fill in `last`."""
    segments = _summaries(writers, writers.grid.segments - 1, tiling)
    _carry(writers, segments, first, None, tiling)
    return States(segments, segments.stride(0), last=last)


def _sum(writers: _Side, first: Tensor | None, tiling: Tiling, last: Tensor) -> Tensor:
    """Fill `last` with the state after all writers."""
    _carry(writers, _summaries(writers, writers.grid.segments, tiling), first, last, tiling)
    return last


def _summaries(writers: _Side, count: int, tiling: Tiling) -> Tensor:
    """Room for the first state, and then the summaries of `count` segments."""
    segments, grid = _new_states(writers, tiling, count + 1), writers.grid._replace(heads=writers.grid.kv_heads)
    arguments = *writers.arguments, gates_of(writers.gates), States(segments, segments.stride(0)), grid
    launch(kernels.summarize, _programs(grid, count, tiling), arguments, tiling, writers.device)
    return segments


def _carry(side: _Side, segments: Tensor, first: Tensor | None, last: Tensor | None, tiling: Tiling) -> None:
    grid, gates = side.grid, side.gates
    if gates is not None:
        gates = pad(gates, (0, grid.segments * grid.span - grid.length)).unflatten(2, (-1, grid.span)).sum(3)
        gates = gates.flip(2) if tiling.reverse else gates
    states = States(segments, segments.stride(0), _contiguous(first), last)
    arguments = gates_of(gates), states, grid._replace(segments=len(segments) - 1)
    programs = grid.batch * grid.kv_heads * -(-tiling.size * (tiling.value_size + 1) // ENTRIES.value)
    launch(kernels.carry, programs, arguments, tiling, side.device)


def _read(
    readers: _Side, writers: _Side, states: States, tiling: Tiling, *, out: Tensor | None = None,
    masses: Masses = _NO_MASSES, d_x: Tensor | None = None,
) -> None:  # fmt: skip
    grid, results = readers.grid, (vectors_of(out), vectors_of(d_x), masses)
    arguments = *readers.arguments, *writers.arguments, *results, gates_of(readers.gates), states, grid
    walks = (out is not None) + (d_x is not None)
    launch(kernels.read, walks * _programs(grid, grid.segments, tiling), arguments, tiling, readers.device)


def _programs(grid: Grid, segments: int, tiling: Tiling) -> int:
    return segments * grid.batch * grid.heads * tiling.blocks * tiling.value_blocks


def _new_states(side: _Side, tiling: Tiling, *count: int) -> Tensor:
    shape = *count, side.grid.batch, side.grid.kv_heads, tiling.size, tiling.value_size + 1
    return torch.empty(shape, dtype=torch.float32, device=side.device)


def _new_shares(x: Tensor, size: int, dtype: torch.dtype, blocks: int) -> Tensor:
    """Room for a result with the tokens of `x`. If several blocks add up to it, each has a float32 batch of its own."""
    if blocks == 1:
        return empty_like(x, size, dtype)
    return x.new_empty(blocks * len(x), *x.shape[1:3], size, dtype=torch.float32)


def _joined(shares: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, from its shares."""
    if len(shares) == len(x):
        return shares.to(x.dtype)
    return empty_like(x, x.shape[3], x.dtype).copy_(shares.unflatten(0, (-1, len(x))).sum(0))


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
