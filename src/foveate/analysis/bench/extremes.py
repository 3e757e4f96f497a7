"""What the ladder does not show: the cost of a tiny call, of planning a huge one, and growth in between."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import foveate
from foveate.analysis.bench.ladder import CPU_SIZE
from foveate.analysis.bench.race import random_tensors
from foveate.analysis.measuring import median_seconds, medians_in_turns, peak_bytes
from foveate.patterns import Causal, Pattern, Sinks, Window
from foveate.planning import Packing, Shape
from foveate.planning.planner import make_plan

SMALL, HUGE, GROWN = 128, 2**20, (8192, 81920)
BURST = 20  # small calls in one sample
WINDOW, SINKS = Window(127, 0), Causal() & (Sinks(4) | Window(1023, 0))


def small_calls(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    """Seconds for a call at 128 tokens, beside SDPA on the same pairs."""
    q, k, v = torch.randn(3, 1, 8, SMALL, 64, device=device, dtype=dtype)
    found = []
    for pattern in (Causal(), Window(32, 32), Causal() & (Sinks(4) | Window(31, 0))):
        mask = None if pattern == Causal() else pattern.mask(SMALL, SMALL, device=device).to(dtype).log()
        bursts = (
            partial(_burst, foveate.attention, q, k, v, pattern),
            partial(_burst, scaled_dot_product_attention, q, k, v, mask, is_causal=mask is None),
        )
        ours, theirs = (seconds / BURST for seconds in medians_in_turns(bursts, device, 101))
        found.append({"method": repr(pattern), "tokens": SMALL, "seconds": ours, "sdpa_seconds": theirs})
    return found


def planning(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    """Seconds and bytes to plan a million tokens, with no cache."""
    packed = Packing(documents=torch.arange(HUGE, device=device)[None] // 683)
    found = []
    for pattern, packing in [(Window(4095, 0), Packing()), (SINKS, Packing()), (Causal(), packed)]:
        plan = partial(make_plan, pattern, packing, Shape(1, 8, HUGE, HUGE), device, False)
        figures = {"seconds": median_seconds(plan, device, repeats=7), "peak_bytes": peak_bytes(plan, device)}
        found.append({"method": f"{pattern!r}{', packed' * (packing is packed)}", "tokens": HUGE, **figures})
    return found


def growth(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    """By what factors pairs, time and memory grow at ten times the length, forward and backward."""
    found = []
    for pattern, width in [(WINDOW, 128), (SINKS, 1028)]:
        tensors = [random_tensors(CPU_SIZE._replace(length=length), device, dtype) for length in GROWN]
        steps = [partial(_train, pattern, [x.requires_grad_() for x in inputs], d_out) for *inputs, d_out in tensors]
        pairs = [length * width - width * (width - 1) // 2 for length in GROWN]
        memory = [peak_bytes(step, device) for step in steps]
        figures = pairs, medians_in_turns(steps, device, 5), memory
        factors = dict(zip(("pairs", "time", "memory"), (long / short for short, long in figures)))
        found.append({"method": repr(pattern), "tokens": GROWN, **factors})
    return found


EXTREMES = {"small-calls": small_calls, "planning": planning, "growth": growth}


def _train(pattern: Pattern, inputs: list[torch.Tensor], d_out: torch.Tensor) -> None:
    q, k, v = inputs
    torch.autograd.grad(foveate.attention(q, k, v, pattern), inputs, d_out)


def _burst(call: Callable[..., object], *args: Any, **options: Any) -> None:
    for _ in range(BURST):
        call(*args, **options)
