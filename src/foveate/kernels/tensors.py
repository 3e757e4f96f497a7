"""The dtypes and layouts of results, which every back end shares."""

from collections.abc import Sequence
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
    batch, heads, length, _ = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty(batch, length, heads, size, dtype=dtype).transpose(1, 2)
    return x.new_empty(batch, heads, length, size, dtype=dtype)


def laid_out(results: Sequence[Tensor], fakes: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A compiled graph relies on the strides that an operator's fake promised."""
    return tuple(x if x.stride() == fake.stride() else fake.copy_(x) for x, fake in zip(results, fakes))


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
