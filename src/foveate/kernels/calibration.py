"""The settings that `foveate bench --calibrate` has found for a device. Nothing is searched for here.

A file can only choose among `CANDIDATES`, each of which gives right results. So whatever it holds costs only speed.
"""

import hashlib
import importlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

HOST = torch.device("cpu")
LARGEST_FILE = 2**16  # bytes
HEADS = 8  # a crossover's length is that of a call with this many heads in all

KERNELS = "forward", "query_gradient", "key_value_gradient"
# (height, width, warps, stages) by precision and largest head size. No tile of a listed pass is taller than the plan's.
TILINGS = {
    "half-64": [(64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3)],
    "half-64-listed": [(64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3)],
    "half-128": [(128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 3), (128, 32, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3)],
    "half-128-listed": [(64, 64, 4, 3), (64, 64, 4, 2), (64, 64, 8, 2), (64, 32, 4, 3)],
    "half-256": [(64, 64, 8, 2), (64, 32, 4, 3), (64, 32, 8, 2), (32, 32, 8, 2)],
    "float32-64": [(32, 32, 4, 2), (64, 32, 4, 2), (64, 32, 8, 2)],
    "float32-128": [(32, 32, 8, 2), (32, 32, 4, 2), (32, 16, 4, 2)],
    "float32-256": [(16, 16, 4, 2), (32, 16, 8, 2)],
}
CANDIDATES: dict[str, list[Any]] = {
    "onednn": [False, True],
    "step-pairs": [2**17, 2**18, 2**19, 2**20, 2**21],
    "read-cost": [3, 6, 12, 24, 48],
    "scan-elements": [2**15, 2**16, 2**17, 2**18, 2**19],
    "whole-up-to": [160, 192, 256, 384, 512],
    "tiles-from": [256, 512, 1024, 2048, 4096, 8192, 16384, None],
    "scan-segments": [0.25, 0.5, 1, 2, 4],
    "decode-programs": [216, 264, 324, 396, 528, 648, 792, 1056, 1584],
    **{f"{kernel}-{row}": tilings for row, tilings in TILINGS.items() for kernel in KERNELS},
}

_log = logging.getLogger("foveate")
_settings: dict[torch.device, dict[str, Any]] = {}
_on_trial: set[torch.device] = set()


def setting(device: torch.device, name: str, built_in: Any = None) -> Any:
    """The device's file is read once, by the first call."""
    if (found := _settings.get(device)) is None:
        found = _settings[device] = read(device)
    return found.get(name, built_in)


# This is all that `torch.compiler.assume_constant_result` does, besides importing Dynamo, which takes seconds.
setting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def give_up(device: torch.device, name: str | None, error: Exception) -> bool:
    """After a failed launch, whether it had a stored setting. This process then goes back to the built-in one."""
    if name is None or device in _on_trial or _settings[device].pop(name, None) is None:
        return False
    _log.warning("foveate: the calibrated %s failed (%s), so the built-in one is used", name, type(error).__name__)
    return True


@contextmanager
def trying(device: torch.device, settings: dict[str, Any]) -> Iterator[None]:
    """Use just these settings, in all threads, and let a launch that fails raise its error."""
    before = _settings.get(device)
    try:
        _settings[device] = settings
        _on_trial.add(device)
        yield
    finally:
        _on_trial.discard(device)
        _settings[device] = read(device) if before is None else before


def reload() -> None:
    _settings.clear()


def read(device: torch.device) -> dict[str, Any]:
    """Those settings in the device's file that are candidates."""
    try:
        if device.type not in ("cpu", "cuda") or not folder().is_dir() or not (file := path(device)).is_file():
            return {}
        with file.open("rb") as stream:
            stored = json.loads(stream.read(LARGEST_FILE).decode("utf-8-sig"))["settings"]
        # As text, so that neither 1 passes for true nor 64.0 for 64.
        texts = {name: json.dumps(value) for name, value in stored.items()}
    except Exception as error:
        _log.warning("foveate: cannot read the calibration (%s): run foveate bench --calibrate", type(error).__name__)
        return {}
    return {name: x for name, text in texts.items() for x in CANDIDATES.get(name, ()) if json.dumps(x) == text}


def folder() -> Path:
    if chosen := os.environ.get("FOVEATE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "foveate")


def path(device: torch.device) -> Path:
    """Each kind of device and set of versions has its own file, so that machines can share a folder with no lock."""
    digest = hashlib.sha256(json.dumps(identity(device), sort_keys=True).encode()).hexdigest()
    return folder() / f"{device.type}-{digest[:16]}.json"


def identity(device: torch.device) -> dict[str, Any]:
    """All that the fastest settings depend on."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        hardware = {"name": card.name, "capability": [card.major, card.minor], "units": card.multi_processor_count}
    else:
        hardware = {name: value for name, value in torch.cpu.get_capabilities().items() if value}
    packages = ["foveate", "torch", "triton"] if device.type == "cuda" else ["foveate", "torch"]
    return {"hardware": hardware, **{name: str(importlib.import_module(name).__version__) for name in packages}}
