"""What the commands print with: results go to stdout and progress to stderr."""

import io
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from foveate.analysis.labels import one_line

NARROWEST = 6  # letters in a column


def console(*, stderr: bool = False) -> Console:
    """A console on which text stays text. Into a file or a pipe it writes lines of up to 100 columns."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a letter that its encoding lacks must not cost the results
    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 100
    return plain


class _Table(Table):
    """Where it does not fit, each figure gets a line. Rich would cut digits off, and drop the names."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        cells = [list(map(str, (column.header, *column.cells))) for column in self.columns]
        names, *figures = (max(map(cell_len, "\n".join(column).split("\n"))) for column in cells)
        if min(names, NARROWEST) + sum(max(width, NARROWEST) + 1 for width in figures) <= options.max_width:
            yield from super().__rich_console__(console, options)
            return
        headings, *rows = zip(*cells)
        for row in rows:
            for column, (heading, cell) in enumerate(zip(headings, row)):
                yield Text("  " * bool(column) + f"{one_line(heading)}: {cell}")


def table(first: str, *others: str) -> Table:
    """Names in the first column, which wraps, and figures to the right of the others."""
    figures = (Column(heading, justify="right", no_wrap=True, min_width=NARROWEST) for heading in others)
    return _Table(Column(first, overflow="fold"), *figures, box=box.SIMPLE_HEAD, show_edge=False, padding=0)


def print_json(value: Any) -> None:
    """Print `value` as strict JSON, in which a figure that is not finite is null."""
    typer.echo(json.dumps(_finite(value), indent=2, allow_nan=False))


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that says what is being done: on one live line of a terminal, or a line at a time in a log."""
    errors = console(stderr=True)
    if not errors.is_interactive:
        yield lambda doing: typer.echo(one_line(doing), err=True)
        return
    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Drawing takes the interpreter from whatever is being timed, so it is rare.
    with Progress(*columns, console=errors, transient=True, refresh_per_second=2, redirect_stdout=False) as live:
        task = live.add_task("")
        yield lambda doing: live.update(task, description=one_line(doing), refresh=True)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
