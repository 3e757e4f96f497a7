"""Launch a kernel that is compiled for the types of its arguments, and never for their values.

Triton's own look-up compiles anew when an integer becomes 1, a multiple of 16 or too large for 32 bits, and when a
pointer's alignment changes; inside tuples, `do_not_specialize` does not stop it. So a kernel is compiled once for
stand-ins that have no such property, and then called directly, which also takes less of the host's time.
"""

from typing import Any, Protocol

import torch
import triton.language as tl

from foveate.kernels.paging import Pages
from foveate.kernels.triton.vectors import Vectors

_compiled: dict[tuple[Any, ...], Any] = {}


class Constants(Protocol):
    """A kernel's last argument: a named tuple of all that it is compiled for, besides types."""

    @property
    def warps(self) -> int: ...

    @property
    def stages(self) -> int: ...


def launch(
    kernel: Any, programs: int, arguments: tuple[Any, ...], tiling: Constants, device: torch.device, splits: int = 1
) -> None:
    """`arguments` are flat named tuples, whose integer fields are annotated `tl.int32` or `tl.int64`.

    The kernel is compiled even for no programs, so that a later, longer call finds it ready.
    """
    key = kernel.fn, tiling, device, *[getattr(x, "dtype", x is None) for fields in arguments for x in fields]
    # Triton loads and launches on the current device. The index -1, of the interpreter's tensors, changes nothing.
    with torch.cuda.device(-1 if device.index is None else device.index):
        compiled = _compiled.get(key)
        if compiled is None:
            compiled = _compiled[key] = _compile(kernel, arguments, tiling)
        if programs:
            compiled[programs, splits, 1](*arguments, tiling)


def _compile(kernel: Any, arguments: tuple[Any, ...], tiling: Constants) -> Any:
    stand_ins = [fields._make(_stand_in(fields, name) for name in fields._fields) for fields in arguments]
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": True}
    # The interpreter has nothing to compile.
    return kernel.warmup(*stand_ins, tiling, grid=(1,), **options) or kernel


def _stand_in(fields: Any, name: str) -> Any:
    value = getattr(fields, name)
    if isinstance(value, torch.Tensor):
        # Only `Vectors` and a pool, which owns its memory, promise aligned pointers.
        return value if isinstance(fields, Vectors | Pages) else torch.empty(2, dtype=value.dtype, device="cpu")[1:]
    if value is None:
        return None
    annotation = type(fields).__annotations__[name]
    if isinstance(annotation, tl.dtype):
        return 2**32 + 3 if annotation == tl.int64 else 3
    return float(value)
