"""The time and the memory that a call takes, and the machine that it ran on."""

import ctypes
import gc
import importlib.metadata
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch._C._autograd import _enable_record_function
from torch._C._profiler import _ExtraFields_Allocation, _ProfilerEvent

import foveate

Result = TypeVar("Result")


def usable_device(name: str | torch.device | None = None) -> torch.device:
    """The CPU or the CUDA device of that name; by default a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not (match := re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", str(name))):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {str(name)!r}")
    if match[0] != "cpu" and int(match[1] or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no device {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device(name)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def timed(call: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """The result of one call and its seconds, until the device has finished its work."""
    synchronize(device)
    start = time.perf_counter()
    result = call()
    synchronize(device)
    return result, time.perf_counter() - start


def median_seconds(call: Callable[[], object], device: torch.device, *, repeats: int = 3, budget: float = 0.0) -> float:
    """The median time of `repeats` calls, and of more until `budget` seconds are spent. The caller warms up."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < repeats or time.perf_counter() < deadline:
        times.append(timed(call, device)[1])
    return statistics.median(times)


def medians_in_turns(calls: Sequence[Callable[[], object]], device: torch.device, turns: int) -> list[float]:
    """The median seconds of each call. They take turns, so that a change in the machine's speed falls on all alike."""
    samples = [[timed(call, device)[1] for call in calls] for _ in range(turns)]
    return [statistics.median(times) for times in zip(*samples)]


class Stopwatch:
    """Adds up the time of many calls inside a longer one. On a GPU it uses events, which keep nothing waiting."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._laps: list[tuple[Any, Any]] = []

    def time(self, call: Callable[[], Result]) -> Result:
        start = self._now()
        result = call()
        self._laps.append((start, self._now()))
        return result

    def seconds(self) -> float:
        synchronize(self._device)
        if self._device.type == "cuda":
            return sum(start.elapsed_time(end) for start, end in self._laps) / 1000
        return sum(end - start for start, end in self._laps)

    def _now(self) -> float | torch.cuda.Event:
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most memory that tensors made by one call hold at a time, its result included.

    This counts PyTorch's allocations, so what earlier calls left behind plays no part, as it would in the size of the
    process. On a CPU, recording them adds a fraction of a microsecond to each, which shows only in a very short call.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before

    # The profiler's library logs each start and stop at a level above that of errors.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    _enable_record_function(False)  # operators are most of what a profile costs
    try:
        with _no_native_warnings(), torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
    finally:
        _enable_record_function(True)
    # A release counts only if the block was made here, so blocks are followed by address.
    live: dict[int, int] = {}
    held = peak = 0
    for _, address, size in sorted(_allocations(profile.kineto_results.experimental_event_tree())):
        held += max(size, 0) - live.pop(address, 0)
        peak = max(peak, held)
        if size > 0:
            live[address] = size
    return peak


@contextmanager
def _no_native_warnings() -> Iterator[None]:
    """Under the profiler, PyTorch's C++ logs a warning when a block from before the profile is released.

    Python has no switch for that log once torch is imported. Redirecting stderr would hold back the caller's output.
    """
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):  # this build does not export it
        level = ctypes.c_int()
    before = level.value
    level.value = max(before, 2)  # errors and worse
    try:
        yield
    finally:
        level.value = before


def _allocations(events: Iterable[_ProfilerEvent]) -> Iterator[tuple[int, int, int]]:
    """The time, address and size of every allocation under `events`. A release has a negative size."""
    for event in events:
        if isinstance(fields := event.extra_fields, _ExtraFields_Allocation):
            yield event.start_time_ns, fields.ptr, fields.alloc_size
        yield from _allocations(event.children)


def environment(device: torch.device) -> dict[str, Any]:
    """The hardware and the versions that a figure depends on."""
    versions = {"foveate": foveate.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def _processor() -> str:
    # On Linux, `platform` knows only the architecture.
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()
