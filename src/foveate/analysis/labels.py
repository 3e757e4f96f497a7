"""Words and figures as people read them, in tables, plots and messages."""

import re
from typing import Any

import torch


def one_line(text: str) -> str:
    """`text` on one line, with what a terminal would act on spelled out: an escape becomes `\\x1b`."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in " ".join(text.split()))


def machine(environment: dict[str, Any]) -> str:
    """One line for what `measuring.environment` returns."""
    threads = environment["threads"]
    cores = f", {threads} thread{'s' * (threads != 1)}" if environment["device"] == "cpu" else ""
    return f"{environment['hardware']}{cores}, torch {environment['versions']['torch']}"


def is_out_of_memory(error: Exception) -> bool:
    # On a CPU, PyTorch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def cause(error: Exception) -> str:
    """What went wrong, in one line."""
    if is_out_of_memory(error):
        asked = re.search(r"tried to allocate ([\d.]+ \w+)", str(error), re.IGNORECASE)
        return "out of memory" + (f" when asking for {asked[1]}" if asked else "")
    return one_line(str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")
