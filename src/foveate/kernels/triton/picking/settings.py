"""Launch settings for picking. They were chosen from the compiled code, and have not been timed."""

from typing import NamedTuple

import torch

from foveate.kernels.triton.settings import uses_tf32

SEGMENT = 2048  # keys for each program, so that a span of one sequence fills a card
FEWEST_KEPT = 512  # heavy keys of a probe, with as many that stand for the others


class Tiling(NamedTuple):
    height: int  # tiles for each program
    width: int  # keys in a visit
    warps: int
    stages: int
    segment: int
    size: int
    tf32: bool


def tiling_for(size: int, dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        shape = (32, 32, 8, 2) if size <= 128 else (16, 16, 4, 2)
    else:
        # Tall, so that the keys are read once for each head of a span.
        shape = (128, 64, 8, 2) if size <= 128 else (64, 32, 4, 2)
    return Tiling(*shape, SEGMENT, size, uses_tf32(dtype))


def period_for(kv_len: int, tiling: Tiling) -> int:
    """Of how many keys a probe keeps two. They lie in one segment."""
    return min(1 << max(1, kv_len // FEWEST_KEPT).bit_length() - 1, tiling.segment // tiling.width)
