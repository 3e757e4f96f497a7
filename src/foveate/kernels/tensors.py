"""The dtypes and layouts of results, which every back end shares."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums, and of the lse."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def empty_like(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """With `size` features, and with heads inside tokens if `x` has them so, which spares a model a copy."""
    return x.new_empty_strided(*_layout(x, size), dtype=dtype)


def laid_out(result: Tensor, x: Tensor) -> Tensor:
    """As `empty_like(x)` is. A compiled graph relies on the strides that an operator's fake promised."""
    size = result.shape[3]
    return result if result.stride() == _layout(x, size)[1] else empty_like(x, size, result.dtype).copy_(result)


def _layout(x: Tensor, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    (batch, heads, length, _), (_, head_stride, token_stride, _) = x.shape, x.stride()
    inner = (size, heads * size) if head_stride < token_stride else (length * size, size)
    return (batch, heads, length, size), (heads * length * size, *inner, 1)


def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copied to a device once, since a copy waits for it and a CUDA graph cannot capture one."""
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return _constant(values, dtype, device)


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def broadcast_strides(x: Tensor) -> list[int]:
    """The strides of `x`, with 0 along each axis of size 1."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride())]
