"""`foveate show`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foveate.analysis import showing
from foveate.analysis.showing import text
from foveate.analysis.showing.structure import natural_length
from foveate.cli import options, printing
from foveate.files import check_writable
from foveate.parsing import parse

MOST_SPECS = 32


def show(
    specs: Annotated[
        list[str], Argument(metavar="SPEC...", help="A pattern such as 'Causal() & (Sinks(4) | Window(63, 0))'.")
    ],
    tokens: Annotated[
        int | None, Option(metavar="N", help="The length. By default a grid's own, or one that suits the pattern.")
    ] = None,
    query: Annotated[
        int | None, Option(metavar="N", help="The token whose keys are marked on a grid. By default the middle one.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Draw all of them in one .png, .svg or .pdf, not the terminal."),
    ] = None,
    device: options.Device = None,
    json: Annotated[bool, Option("--json", help="Print the figures as one JSON object.")] = False,
) -> None:
    """Draw patterns, with their density and the share of computed pairs that are useful."""
    if len(specs) > MOST_SPECS:
        raise ValueError(f"one command draws {MOST_SPECS} patterns at most, not {len(specs)}")
    if output:
        from foveate.analysis import plotting
        from foveate.analysis.showing.picture import draw

        check_writable(output, plotting.FORMATS)
    console, drawings = printing.console(), []
    for spec in specs:
        length = natural_length(parse(spec), showing.MOST_TOKENS) if tokens is None else tokens
        cells = (256 if len(specs) == 1 else 128) if output else text.cells_for(console.width, length)
        drawings.append(showing.show(spec, length, cells=cells, query=query, device=device))
    if output:
        draw(drawings, output)
    if json:
        printing.print_json({"results": [drawing.figures() for drawing in drawings]})
    elif not output:
        shades = text.ASCII if console.options.ascii_only else text.BLOCKS
        console.print("\n\n".join("\n".join(text.lines(drawing, console.width, shades)) for drawing in drawings))
