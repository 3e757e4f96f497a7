"""Large results in huge pages. On small pages, faulting in a fresh tensor can take as long as a narrow window does.

Many Linux systems give huge pages only to memory that asks for them, as NumPy's arrays do and PyTorch's tensors do not.
"""

import ctypes
import mmap

import torch
from torch import Tensor

from foveate.kernels import tensors

HUGE_PAGE = 2**21
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = None if _ADVICE is None else ctypes.CDLL(None)


def empty_like(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    out = tensors.empty_like(x, size, dtype)
    if _libc is not None and out.is_cpu and out.nbytes >= 2 * HUGE_PAGE:
        skipped = -out.data_ptr() % HUGE_PAGE
        length = (out.nbytes - skipped) // HUGE_PAGE * HUGE_PAGE
        # It is only advice, so a refusal is no error.
        _libc.madvise(ctypes.c_void_p(out.data_ptr() + skipped), ctypes.c_size_t(length), _ADVICE)
    return out
