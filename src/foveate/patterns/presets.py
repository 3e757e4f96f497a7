"""The patterns of well-known papers."""

from collections.abc import Sequence

from torch import Tensor

from foveate.patterns.bands import Causal, Chunks, Window
from foveate.patterns.base import Pattern, Strided, whole_number
from foveate.patterns.blocks import BigBird
from foveate.patterns.marked import Global, Summaries


def longformer(window: int, global_tokens: Sequence[int] | Tensor, dilation: int = 1) -> Pattern:
    """A window of `window // 2` keys on each side, and global tokens (Beltagy et al., 2020)."""
    if whole_number(window, "longformer's window", 0) % 2:
        raise ValueError(f"longformer's window counts both sides, so it must be even, not {window}")
    return Window(window // 2, window // 2, dilation) | Global(global_tokens)


def bigbird(
    block: int = 64, window_blocks: int = 3, global_blocks: int = 2, random_blocks: int = 3, seed: int = 0
) -> Pattern:
    """The first blocks are global; every other sees a window of blocks and random ones (Zaheer et al., 2020).

    The random blocks are distinct from the rest, and depend on the seed and on the document's real length.
    """
    return BigBird(block, window_blocks, global_blocks, random_blocks, seed)


def sparse_transformer(stride: int, kind: str = "strided", summary: int = 1) -> Pattern:
    """The causal patterns of Child et al., 2019.

    `"strided"` is a window of `stride` keys and every `stride`-th key before it. `"fixed"` is the query's own chunk
    and the last `summary` keys of every earlier one.
    """
    stride = whole_number(stride, "sparse_transformer's stride", 1)
    if kind == "fixed":
        return Causal() & (Chunks(stride) | Summaries(stride, summary))
    if kind != "strided":
        raise ValueError(f"sparse_transformer's kind is 'strided' or 'fixed', not {kind!r}")
    if summary != 1:
        raise ValueError("sparse_transformer's summary applies to kind='fixed', not to 'strided'")
    return Causal() & (Window(stride - 1, 0) | Strided(stride))
