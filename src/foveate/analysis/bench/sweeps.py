"""Many methods on one shape, all in turns with dense SDPA: every method at one length, and a few at every length."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import torch

from foveate.analysis.bench.ladder import CPU_SIZE, Row, Size
from foveate.analysis.bench.methods import MAKERS
from foveate.analysis.bench.peers import dense_peers
from foveate.analysis.bench.race import Race, random_tensors
from foveate.analysis.bench.turns import take_turns

DENSE = {True: "causal SDPA", False: "full SDPA"}  # by causality
RESIZED = ("linear-128", "adaptive-long")  # rows that differ from another in their shape alone
CURVES = {
    "Patterns": ("causal-8k", "window-128", "sinks", "strided"),
    "Other methods": ("adaptive", "linear-64", "local-linear", "lsh"),
}
LENGTHS = tuple(2**power for power in (7, 9, 11, 13, 15, 17, 20))
LONGEST_CALL = 6.0  # seconds

Point = dict[str, Any]


def throughput(
    device: torch.device, dtype: torch.dtype, length: int | None, modes: Sequence[str], progress: Callable[[str], None]
) -> Iterator[Point]:
    size = CPU_SIZE if device.type == "cpu" else Size(4, 16, 16, 8192, 64)
    names = [*DENSE.values(), *(name for name in MAKERS if name not in RESIZED)]
    size = size._replace(length=length or size.length)
    yield from _side_by_side(dict.fromkeys(modes, names), size, device, dtype, progress)


def lengths(
    device: torch.device, dtype: torch.dtype, length: int | None, modes: Sequence[str], progress: Callable[[str], None]
) -> Iterator[Point]:
    """A curve ends at `length`, or before a call that would take too long or too much memory."""
    heads = 2 if device.type == "cpu" else 16
    names = [DENSE[True], *(name for group in CURVES.values() for name in group)]
    curves: dict[str, dict[str, list[Point]]] = {mode: {name: [] for name in names} for mode in modes}
    for tokens in [tokens for tokens in LENGTHS if length is None or tokens <= length]:
        size = Size(1, heads, heads, tokens, 64)
        room = _free_bytes(device) // 2 - 4 * heads * tokens * size.head_size * dtype.itemsize
        going = {mode: [name for name in names if _affords(curves[mode][name], tokens, room)] for mode in modes}
        for point in _side_by_side(going, size, device, dtype, progress):
            curves[point["mode"]][point["name"]].append(point)
            yield point


def _affords(curve: list[Point], tokens: int, room: int) -> bool:
    """Time is taken to grow by the power that it last did, from linear to quadratic, and memory linearly."""
    if not curve or curve[-1]["problem"]:
        return not curve
    earlier, last = curve[max(0, len(curve) - 2)], curve[-1]
    power = math.log(last["seconds"] / earlier["seconds"], max(2, last["length"] / earlier["length"]))
    factor = tokens / last["length"]
    return last["seconds"] * factor ** min(max(power, 1), 2) <= LONGEST_CALL and last["peak_bytes"] * factor <= room


def _free_bytes(device: torch.device) -> int:
    import psutil  # type: ignore[import-untyped]

    if device.type == "cpu":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _side_by_side(
    names: dict[str, list[str]], size: Size, device: torch.device, dtype: torch.dtype, progress: Callable[[str], None]
) -> Iterator[Point]:
    """A point for each mode and each of its names."""
    tensors = cache(partial(random_tensors, device=device, dtype=dtype))  # a grid rounds the length
    for mode in names:
        rows = [_row(name, size, device) for name in names[mode]]
        rows, runners = [row for row in rows if mode == "forward" or row.has_gradients], []
        for row in rows:
            progress(f"{size.length:,} tokens, {mode}: {row.name}")
            race = Race(row, tensors(row.size))
            for peer in dense_peers(row, device, row.name) if row.name in DENSE.values() else [race.ours(row.name)]:
                runners.append(race.enter(peer, mode == "backward", race.spot_check))
        progress(f"{size.length:,} tokens, {mode}: timing")
        for row, entry in zip(rows, take_turns(runners, device).values()):
            subject = {"mode": mode, "method": row.label, "causal": row.pattern.is_causal()}
            yield asdict(entry) | subject | row.size._asdict()


def _row(name: str, size: Size, device: torch.device) -> Row:
    if name in MAKERS:
        return MAKERS[name](name, device, None, size.length, size)
    return Row.dense(name, size, name == DENSE[True])
