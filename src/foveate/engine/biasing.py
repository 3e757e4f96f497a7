"""Check a caller's bias, and put it in the kernels' terms: values, and a code for each token.

The codes of a grid are numbered so that the difference of two tells the difference on every axis. So one look-up in
one flat table serves every number of axes, and autograd carries its gradient back to the caller's table.
"""

import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.biases import ALiBi, RelativeBias
from foveate.kernels.scoring import Bias
from foveate.kernels.tensors import constant, wide
from foveate.patterns.layouts import check_length, coordinates, flat
from foveate.planning import Packing, Shape
from foveate.planning.packing import number

AnyBias = ALiBi | RelativeBias | Tensor
APART = 2**29  # the code of a token with no bias is this far out, so that its pairs read a table's last entry


def checked_bias(bias: AnyBias, q: Tensor, k: Tensor, packing: Packing) -> Bias | None:
    shape = Shape(q.shape[0], q.shape[1], q.shape[2], k.shape[2])
    if isinstance(bias, Tensor):
        return _of_tensor(bias, shape, q.device)
    if not isinstance(bias, ALiBi | RelativeBias):
        raise TypeError(f"bias must be fv.ALiBi, fv.RelativeBias or a float tensor, not {type(bias).__name__}")
    table = checked_values(bias, q)
    if isinstance(bias, RelativeBias) and bias.grid is not None:
        check_length(bias.grid, bias.offset, shape.kv_len, "RelativeBias")
    if q.numel() == 0 or shape.kv_len == 0:
        # No kernel runs, and what is learned gets a gradient of zeros.
        values = bias.given if isinstance(bias, ALiBi) else bias.table
        return Bias(values) if isinstance(values, Tensor) else None
    if isinstance(bias, ALiBi):
        return _of_slopes(table, shape, packing)
    if bias.grid is not None:
        return _of_grid(table, bias.grid, bias.offset, shape, packing)
    queries, keys, has_bias = _positions(packing, shape, q.device, bias.offset)
    if has_bias is None:
        return Bias(table.contiguous(), queries - table.shape[1] // 2, keys)
    span = shape.q_len + shape.kv_len
    table = pad(table.index_select(1, _entries((span,), tuple(table.shape[1:]), q.device)), (0, 1))
    return Bias(table, (queries - (span - 1)).where(has_bias[0], -APART), keys.where(has_bias[1], APART))


def checked_values(bias: ALiBi | RelativeBias, q: Tensor) -> Tensor:
    """The slopes or the table, on the device of `q` and in the dtype of its lse."""
    heads, dtype = bias.heads if isinstance(bias, ALiBi) else bias.table.shape[0], wide(q.dtype)
    if heads != q.shape[1]:
        raise ValueError(f"{bias!r} is for {heads} heads, but q has {q.shape[1]}")
    if isinstance(bias, RelativeBias):
        _check_device(bias.table, q.device)
        return bias.table.to(dtype)
    if isinstance(bias.given, Tensor):
        return bias.given.to(q.device, dtype)
    return constant(bias.given, dtype, q.device)


def _of_tensor(bias: Tensor, shape: Shape, device: torch.device) -> Bias:
    if not bias.is_floating_point():
        hint = ": wrap a bool mask in fv.Mask" * (bias.dtype == torch.bool)
        raise TypeError(f"a bias tensor must hold floats, not {bias.dtype}{hint}")
    _check_device(bias, device)
    if bias.ndim > 4 or any([size != 1 and size != full for size, full in zip(bias.shape[::-1], shape[::-1])]):  # noqa: C419
        raise ValueError(f"a bias of {tuple(bias.shape)} does not broadcast to the scores, {tuple(shape)}")
    return Bias(bias[(None,) * (4 - bias.ndim)])


def _of_slopes(slopes: Tensor, shape: Shape, packing: Packing) -> Bias:
    queries, keys, _ = _positions(packing, shape, device := slopes.device, 0)
    if not slopes.requires_grad:
        return Bias(slopes.contiguous(), queries, keys)
    span = shape.q_len + shape.kv_len
    return Bias(-slopes[:, None] * torch.arange(-span, span + 1, device=device).abs(), queries - span, keys)


def _of_grid(table: Tensor, grid: tuple[int, ...], offset: int, shape: Shape, packing: Packing) -> Bias:
    device, sizes = table.device, tuple(table.shape[1:])
    if packing.query_documents is None and packing.first_query is None:
        slots = _last_slots(shape.q_len, shape.kv_len, device)
    else:
        slots = number(packing, shape, device, positional=False).queries.slot
    keys = _last_slots(shape.kv_len, shape.kv_len, device)
    is_ahead = offset > 0 or shape.q_len > shape.kv_len or packing.query_documents is not None
    if len(grid) == 1 and not is_ahead:
        return Bias(table.contiguous(), slots - sizes[0] // 2, keys)
    entries, codes = _entries(grid, sizes, device), _grid_codes(grid, offset, device)
    table = table.flatten(1).index_select(1, entries)
    queries = (codes if slots is keys else codes[0, slots.clamp(0, shape.kv_len - 1)]) - len(entries) // 2
    if is_ahead:
        table, queries = pad(table, (0, 1)), queries.where(slots >= offset, -APART)
    return Bias(table, queries, codes)


def _positions(
    packing: Packing, shape: Shape, device: torch.device, offset: int
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Codes that differ as positions do within a document and, with an `offset`, which tokens come after it."""
    if offset == 0 and packing.key_mask is None and packing.query_documents is None and packing.first_query is None:
        return _last_slots(shape.q_len, shape.kv_len, device), _last_slots(shape.kv_len, shape.kv_len, device), None
    numbering = number(packing, shape, device, positional=False)
    queries, keys = numbering.queries.position, numbering.keys.position
    return (
        queries + numbering.origin,
        numbering.key_rank.contiguous(),
        (queries >= offset, keys >= offset) if offset else None,
    )


def _check_device(x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"the bias is on {x.device}, but q is on {device}")


def _kept(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep a small constant on its device, the last argument: making it takes as long as a small call."""
    cached = lru_cache(maxsize=32)(torch.inference_mode(False)(make))

    @wraps(make)
    def get(*args: Any) -> Tensor:
        # A CUDA graph would hold the address of a constant that is later dropped.
        is_traced = torch.compiler.is_compiling() or (
            args[-1].type == "cuda" and torch.cuda.is_current_stream_capturing()
        )
        return (make if is_traced else cached)(*args)

    return get


@_kept
def _last_slots(count: int, kv_len: int, device: torch.device) -> Tensor:
    return torch.arange(kv_len - count, kv_len, dtype=torch.int32, device=device)[None]


@_kept
def _entries(grid: tuple[int, ...], sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """For every difference of two cells, in row-major order, its entry in a flattened table of `sizes`."""
    axes = [
        (torch.arange(1 - extent, extent, device=device) + size // 2).clamp(0, size - 1)
        for extent, size in zip(grid, sizes)
    ]
    return flat(torch.meshgrid(*axes, indexing="ij"), sizes).flatten()


@_kept
def _grid_codes(grid: tuple[int, ...], offset: int, device: torch.device) -> Tensor:
    slots = torch.arange(offset + math.prod(grid), dtype=torch.int32, device=device)[None]
    return flat(coordinates(slots, grid, offset), [2 * extent - 1 for extent in grid]).where(slots >= offset, APART)
