"""The rows of methods that are not patterns. No peer takes them as a rule, so they run beside dense attention."""

from collections.abc import Callable

import torch

from foveate.analysis.bench.ladder import CPU_SIZE, LINEAR_HEAD_SIZES, ROWS, Draw, Row, Size, make_row
from foveate.methods import Method
from foveate.parsing import parse
from foveate.patterns import Full

LONG_CPU_SIZE = CPU_SIZE._replace(length=16384)
GPU_SIZE = Size(1, 16, 16, 32768, 64)
GPU_SIZES = {"adaptive": Size(1, 32, 8, 131072, 128), "adaptive-long": Size(1, 32, 8, 262144, 128)}

# The text of each row's method, from the row's size and a function that redraws a number.
METHOD_ROWS: dict[str, Callable[[Size, Callable[[int], int]], str]] = {
    **dict.fromkeys(LINEAR_HEAD_SIZES, lambda size, vary: "Linear(causal=True)"),
    "linear-full": lambda size, vary: "Linear(causal=False)",
    "linear-relu": lambda size, vary: "Linear('relu', causal=True)",
    "linear-exp": lambda size, vary: f"Linear(Exp({size.head_size}), causal=True)",
    "linear-polynomial": lambda size, vary: "Linear(Polynomial(2), causal=True)",
    "linear-decay": lambda size, vary: f"Linear(causal=True, decay={_decays(size.heads)})",
    "linear-chunk": lambda size, vary: f"Linear(causal=True, chunk={vary(1024)})",
    "performer": lambda size, vary: f"Performer({size.head_size}, {vary(256)}, causal=True)",
    "linformer": lambda size, vary: f"Linformer({size.length}, {vary(256)})",
    "nystrom": lambda size, vary: f"Nystrom({vary(64)})",
    "local-linear": lambda size, vary: f"LocalLinear({vary(128)}, causal=True)",
    "pooled": lambda size, vary: f"Pooled({vary(64)}, causal=True)",
    **dict.fromkeys(["adaptive", "adaptive-long"], lambda size, vary: "Adaptive(causal=True, max_density=0.125)"),
    "lsh": lambda size, vary: f"LSH({vary(64)}, causal=True)",
    "routing": lambda size, vary: f"Routing({size.head_size}, {vary(32)}, {vary(64)}, causal=True)",
    "router": lambda size, vary: f"Router({size.head_size}, top_k={vary(8)}, causal=True)",
    "learned-blocks": lambda size, vary: f"LearnedBlocks({size.heads}, {size.length}, density=0.12, causal=True)",
    "mix-chunks": lambda size, vary: f"Mix(Linear(causal=True, chunk={vary(1024)}), Causal() & Strided({vary(128)}))",
    "mix-pooled": lambda size, vary: f"Mix(Window({vary(256) - 1}, 0), Pooled({vary(64)}, causal=True))",
    "by-length": lambda size, vary: f"ByLength({{0: Causal(), {vary(size.length // 8)}: Linear(causal=True)}})",
}


def make_method_row(
    name: str, device: torch.device, seed: int | None = None, length: int | None = None, size: Size | None = None
) -> Row:
    """The row as published or, with a `seed`, with its length, heads and the method's sizes redrawn."""
    if device.type == "cpu":
        published = CPU_SIZE if name in (*LINEAR_HEAD_SIZES, "adaptive") else LONG_CPU_SIZE
    else:
        published = GPU_SIZES.get(name, GPU_SIZE)
    # One draw serves all of these rows, so that they can share their timings of dense attention.
    size = size or Draw("methods", seed).size(published)
    size = size._replace(length=length or size.length, head_size=LINEAR_HEAD_SIZES.get(name, size.head_size))
    method = parse(METHOD_ROWS[name](size, Draw(name, seed).vary))
    assert isinstance(method, Method)
    return Row.dense(name, size, method.is_causal(Full()), method.to(device))


MAKERS = dict.fromkeys(ROWS, make_row) | dict.fromkeys(METHOD_ROWS, make_method_row)


def _decays(heads: int) -> list[float]:
    """From a memory of 32 tokens to one of about 4,096."""
    return [round(1 - 2 ** (-5 - 7 * head / heads), 5) for head in range(heads)]
