"""The scan's launch settings, from a table. They were chosen from the compiled code, and have not been timed."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.calibration import setting
from foveate.kernels.scanning import TILE, Scan
from foveate.kernels.triton import settings
from foveate.kernels.triton.scan.precision import BFLOAT16, FLOAT32, TF32, TF32_THRICE
from foveate.kernels.triton.scan.sides import FEATURES
from foveate.kernels.triton.vectors import padded

# A segment's state costs as much traffic as a hundred or two of its tokens.
SHORTEST_SEGMENT = 4 * TILE
# To correct the output's rounding, a program needs the whole state, and registers to spare.
WIDEST_CORRECTED = 64


class Tiling(NamedTuple):
    """The constants of a compiled kernel."""

    height: int  # tokens in a tile
    warps: int
    stages: int
    programs: int  # enough to fill a card
    size: int
    value_size: int
    width: int  # features in a program's block of the state
    value_width: int
    blocks: int
    value_blocks: int
    group: int  # query heads for each key head
    features: int
    precision: int
    causal: bool
    reverse: bool  # whether queries write the state and keys read it, from the last token to the first
    refines: bool = False  # whether a second product reads what rounding takes from the state


# The widest block of a row, then (height, warps, stages, programs). The first row that fits counts, or else the last.
_HOPPER = [(64, (64, 4, 3, 512)), (128, (64, 8, 3, 256))]
_AMPERE = [(64, (64, 4, 2, 512)), (128, (32, 8, 2, 256))]
_WIDE_OPERANDS = {
    TF32.value: [(64, (32, 4, 2, 512))],
    TF32_THRICE.value: [(64, (16, 4, 2, 512))],
    FLOAT32.value: [(64, (16, 8, 2, 256))],
}


def tilings_for(q: Tensor, k: Tensor, v: Tensor, scan: Scan) -> tuple[Tiling, Tiling]:
    """For the scan along the tokens, and for the one against them."""
    if v.dtype == torch.float32:
        precision = TF32 if settings.uses_tf32(v.dtype) else FLOAT32
    elif torch.float32 in (q.dtype, k.dtype):
        precision = TF32_THRICE
    else:
        precision = BFLOAT16 if v.dtype == torch.bfloat16 else TF32
    shape = q.shape[3], v.shape[3], q.shape[1] // k.shape[1]
    return _tilings(*shape, scan.features, precision.value, scan.causal, settings.is_hopper(q.device))


def refined(tiling: Tiling, device: torch.device) -> Tiling:
    """For a walk that needs more bits of the state than an operand has."""
    if tiling.precision not in (BFLOAT16.value, TF32.value):
        return tiling
    # Before Hopper, all operands are in registers, and one more does not fit beside a full tile.
    return tiling._replace(refines=True, height=tiling.height if settings.is_hopper(device) else tiling.height // 2)


def segments_for(length: int, states: int, tiling: Tiling, device: torch.device) -> tuple[int, int]:
    """Into how many segments to cut each of several scans, and the tokens in one."""
    programs = int(tiling.programs * setting(device, "scan-segments", 1))
    wanted = max(programs // max(states * tiling.blocks * tiling.value_blocks, 1), 1)
    span = max(-(-length // (wanted * TILE)) * TILE, SHORTEST_SEGMENT)
    return max(-(-length // span), 1), span


@cache
def _tilings(
    size: int, value_size: int, group: int, features: str, precision: int, causal: bool, hopper: bool
) -> tuple[Tiling, Tiling]:
    table = _WIDE_OPERANDS.get(precision, _HOPPER if hopper else _AMPERE)
    widest, choice = next((row for row in table if max(size, value_size) <= row[0]), table[-1])
    width, value_width = min(padded(size), widest), min(padded(value_size), widest)
    blocks = width, value_width, -(-size // width), -(-value_size // value_width)
    along = Tiling(*choice, size, value_size, *blocks, group, FEATURES[features].value, precision, causal, False)
    return along, along._replace(reverse=True)
