"""`foveate compare`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Option

from foveate import analysis
from foveate.analysis.labels import one_line
from foveate.analysis.setup import DEFAULT_MODEL
from foveate.cli import options, printing
from foveate.files import check_writable
from foveate.policy import Policy


def compare(
    model: options.Model = DEFAULT_MODEL,
    text: options.Text = None,
    tokens: options.Tokens = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="SPEC", help="A method such as 'Sinks(4) | Window(1023, 0)'. Repeat it for more rows."),
    ] = None,
    policy: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A policy that `foveate tune` wrote. Its row comes last.")
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw the table, as .png, .svg or .pdf.")] = None,
    json: options.Json = False,
) -> None:
    """Measure a model's time, memory, quality and decoding speed under each method.

    The model reads a text with its own attention, then with each method. A pattern is intersected with the model's own
    mask. Any other method takes the place of the layers that have no window, with untrained weights.
    """
    if plot:
        from foveate.analysis import plotting

        check_writable(plot, plotting.FORMATS)
    methods = [*(method or ()), *map(Policy.load, policy or ())]
    with printing.progress() as progress:
        comparison = analysis.compare(
            model, methods, text=text, tokens=tokens, device=device, dtype=dtype, progress=progress
        )
    if json:
        printing.print_json(asdict(comparison))
    else:
        printing.console().print(comparison.title(), "", _table(comparison), sep="\n")
    if plot:
        plotting.plot(comparison, plot)
    if failures := [f"{row.method} failed: {row.error}" for row in comparison.results if row.error]:
        raise ValueError("; ".join(failures))


def _table(comparison: analysis.Comparison) -> Table:
    columns = comparison.columns()
    table = printing.table("method", *(column.heading for column in columns))
    for row in comparison.results:
        cells = ["failed"] if row.error else [column.cell(row) for column in columns]
        table.add_row(one_line(row.method), *cells)
    return table
