"""Launch settings, from a table: nothing is searched for on a first call."""

from functools import cache
from typing import NamedTuple

import torch

from foveate.planning import TILE, ListedPass, Pass


class Tiling(NamedTuple):
    """The constants of a compiled kernel. None is a string, which Triton 3.6 cannot hand from one function to another."""

    height: int  # rows in a tile
    width: int  # columns in a visit
    warps: int
    stages: int
    size: int
    value_size: int
    group: int  # query heads for each key head
    tf32: bool


_HOPPER = {
    "forward": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 4, 3)},
    "query_gradient": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 4, 2)},
    "key_value_gradient": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 8, 2)},
}
_AMPERE = {
    "forward": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 4, 2)},
    "query_gradient": {64: (64, 64, 4, 3), 128: (64, 32, 4, 3), 256: (32, 32, 4, 2)},
    "key_value_gradient": {64: (64, 32, 4, 3), 128: (64, 32, 4, 3), 256: (32, 32, 8, 2)},
}
_FLOAT32 = {
    "forward": {64: (64, 32, 4, 2), 128: (32, 32, 4, 2), 256: (16, 16, 4, 2)},
    "query_gradient": {64: (32, 32, 4, 2), 128: (32, 16, 4, 2), 256: (16, 16, 4, 2)},
    "key_value_gradient": {64: (32, 32, 4, 2), 128: (32, 16, 4, 2), 256: (16, 16, 4, 2)},
}


def tiling_for(
    kernel: str, one: Pass, size: int, value_size: int, group: int, dtype: torch.dtype, device: torch.device
) -> Tiling:
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    lookups = 2 if isinstance(one, ListedPass) else 0 if one.columns is None else 1
    return _tiling(kernel, lookups, size, value_size, group, dtype, tf32, is_hopper(device))


@cache
def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


@cache
def _tiling(
    kernel: str, lookups: int, size: int, value_size: int, group: int, dtype: torch.dtype, tf32: bool, hopper: bool
) -> Tiling:
    table = _FLOAT32 if dtype == torch.float32 else _HOPPER if hopper else _AMPERE
    height, width, warps, stages = next(row for most, row in table[kernel].items() if max(size, value_size) <= most)
    if lookups == 2 and height > TILE:
        height, warps = TILE, warps * TILE // height
    if lookups:
        stages = 2 + lookups
    return Tiling(height, width, warps, stages, size, value_size, group, tf32)
