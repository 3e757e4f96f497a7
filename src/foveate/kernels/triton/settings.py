"""Launch settings, from a table or from the device's calibration: nothing is searched for on a first call.

The table was chosen from the compiled code, and has not been timed. Up to head size 64, where tensor cores have time to
spare, tiles are small: they waste least on narrow patterns, and several run at once on a multiprocessor.
"""

from functools import cache
from typing import NamedTuple

import torch

from foveate.kernels.calibration import KERNELS, setting
from foveate.planning import TILE, ListedPass, Pass, RangePass

Choice = tuple[int, int, int, int]


class Tiling(NamedTuple):
    """The constants of a compiled kernel.

    Triton 3.6 reads a field as a bare Python value, which a function takes only as a number on its own: not as a
    string, and not inside a list or tuple.
    """

    height: int  # rows in a tile
    width: int  # columns in a visit, at most `TILE`
    warps: int
    stages: int
    size: int
    value_size: int
    group: int  # query heads for each key head
    tf32: bool


# The largest head size of a row, then (height, width, warps, stages) for each of the `KERNELS`. The first row that fits
# counts; a listed or picked pass fits no tile taller than its own.
_HOPPER = [
    (64, [(64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)]),
    (128, [(128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)]),
    (128, [(64, 64, 4, 2), (64, 64, 4, 2), (64, 32, 4, 3)]),
    (256, [(64, 32, 4, 3), (64, 32, 4, 3), (32, 32, 8, 3)]),
]
# These two serve every other card, and fit the smallest shared memory: 99 KB.
_AMPERE = [
    (64, [(64, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 3)]),
    (128, [(128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 8, 2)]),
    (128, [(64, 64, 4, 3), (64, 32, 4, 3), (64, 64, 8, 2)]),
    (256, [(64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)]),
]
_FLOAT32 = [
    (64, [(32, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2)]),
    (128, [(32, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)]),
    (256, [(16, 16, 4, 2), (16, 16, 4, 2), (16, 16, 4, 2)]),
]


def tiling_for(
    kernel: str, one: Pass, size: int, value_size: int, group: int, has_bias: bool, dtype: torch.dtype,
    device: torch.device,
) -> Tiling:  # fmt: skip
    listed, gathers = isinstance(one, ListedPass), one.columns is not None
    is_short, largest, tf32 = not isinstance(one, RangePass), max(size, value_size), uses_tf32(dtype)
    name, hopper = setting_name(kernel, is_short, largest, has_bias, dtype, tf32), is_hopper(device)
    choice = (name and setting(device, name)) or built_in(kernel, is_short, largest, has_bias, dtype, hopper)
    return _tiling(choice, gathers + listed, size, value_size, group, tf32)


@cache
def setting_name(kernel: str, is_short: bool, size: int, has_bias: bool, dtype: torch.dtype, tf32: bool) -> str | None:
    """None for the kernels that calibration does not time: a bias or TF32 changes what a tile holds."""
    if has_bias or tf32:
        return None
    most = next(most for most in (64, 128, 256) if size <= most)
    if dtype == torch.float32:
        return f"{kernel}-float32-{most}"
    return f"{kernel}-half-{most}{'-listed' * (is_short and most < 256)}"


@cache
def built_in(kernel: str, is_short: bool, size: int, has_bias: bool, dtype: torch.dtype, hopper: bool) -> Choice:
    table = _FLOAT32 if dtype == torch.float32 else _HOPPER if hopper else _AMPERE
    # On Ampere, the gradient of a bias spills a tall tile's registers.
    is_short |= has_bias and kernel == "query_gradient" and not hopper
    choices = (row[KERNELS.index(kernel)] for most, row in table if size <= most)
    return next(choice for choice in choices if choice[0] <= TILE or not is_short)


def uses_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


@cache
def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


@cache
def _tiling(choice: Choice, indirections: int, size: int, value_size: int, group: int, tf32: bool) -> Tiling:
    height, width, warps, stages = choice
    # Triton divides its stages among the loads of a chain: a visit's place, its columns, their vectors.
    return Tiling(height, width, warps, 1 + (stages - 1) * (1 + indirections), size, value_size, group, tf32)
