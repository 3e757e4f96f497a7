"""`foveate inspect`."""

import os
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Argument, Option

from foveate import analysis
from foveate.analysis.inspecting.inspection import CAUTION, FORMATS, MEASURES
from foveate.analysis.setup import DEFAULT_MODEL
from foveate.cli import options, printing
from foveate.files import check_writable


def inspect(
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="A short text, in place of --text.")] = None,
    model: options.Model = DEFAULT_MODEL,
    text: options.Text = None,
    tokens: options.Tokens = None,
    method: Annotated[
        str | None, Option(metavar="SPEC", help="Show the weights of a method such as 'Sinks(4) | Window(63, 0)'.")
    ] = None,
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", metavar="FILE", help="Write a .html page or a .png picture. Repeat it for both."),
    ] = None,
    layer: Annotated[
        int | None, Option(metavar="N", help="The layer to draw, or to open the page at. By default, the middle one.")
    ] = None,
    head: Annotated[int, Option(metavar="N", help="The head to draw, or to open the page at.")] = 0,
    rows: Annotated[
        int | None,
        Option(metavar="N", help="The most queries to weigh. By default, all of a short text and 256 of a long one."),
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Draw where a model's attention goes, and measure each head.

    The table gives each layer's mean over its heads. The page, the picture and --json give every head. If a layer's
    output is not finite, the command writes what it can, names the first such layer and fails.
    """
    if prompt is not None and text is not None:
        raise ValueError("give a prompt or --text, not both")
    if prompt is not None and prompt != prompt.encode(errors="replace").decode():
        raise ValueError("the prompt is not UTF-8 text")
    if prompt is not None and os.path.isfile(prompt):
        raise ValueError(f"{prompt} is a file, and a prompt is the text itself: pass --text {prompt}")
    for path in output or ():
        check_writable(path, FORMATS)
    with printing.progress() as progress:
        found = analysis.inspect(
            model,
            text or prompt,
            method=method,
            tokens=tokens,
            rows=rows,
            layer=layer,
            head=head,
            device=device,
            dtype=dtype,
            progress=progress,
        )
    # Files come first, so that a closed pipe does not cost them.
    for path in output or ():
        found.save(path)
    if json:
        printing.print_json(found.figures())
    else:
        advice = [] if output else ["For each head's map, add --output attention.html or --output attention.png."]
        printing.console().print(found.title(), "", _table(found), "", found.basis(), CAUTION, *advice, sep="\n")
    if alarm := found.alarm():
        raise ValueError(alarm)


def _table(found: analysis.Inspection) -> Table:
    table = printing.table("layer", *(f" {measure.heading}" for measure in MEASURES))
    spans = {str(layer): slice(layer, layer + 1) for layer in range(len(found.maps))} | {"all": slice(None)}
    for name, layers in spans.items():
        table.add_row(name, *(x.show(float(found.measures[x.name][layers].mean())) for x in MEASURES))
    return table
