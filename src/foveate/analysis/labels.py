"""Words and figures as people read them, in tables, plots and messages."""

from typing import Any


def one_line(text: str) -> str:
    """`text` on one line, with what a terminal would act on spelled out: an escape becomes `\\x1b`."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in " ".join(text.split()))


def machine(environment: dict[str, Any]) -> str:
    """One line for what `measuring.environment` returns."""
    threads = environment["threads"]
    cores = f", {threads} thread{'s' * (threads != 1)}" if environment["device"] == "cpu" else ""
    return f"{environment['hardware']}{cores}, torch {environment['versions']['torch']}"
