"""`foveate memory`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Option

from foveate.analysis import sizing
from foveate.analysis.labels import one_line
from foveate.cli import options, printing
from foveate.policy import Policy


def memory(
    model: Annotated[
        str | None, Option(metavar="NAME", help="A causal model: a hub name or a folder. Only its config is read.")
    ] = None,
    layers: Annotated[int | None, Option(metavar="N", help="In place of a model: its layers.")] = None,
    kv_heads: Annotated[int | None, Option(metavar="N", help="In place of a model: its key heads.")] = None,
    head_size: Annotated[int | None, Option(metavar="N", help="In place of a model: the size of a head.")] = None,
    heads: Annotated[
        int | None, Option(metavar="N", help="In place of a model: its query heads, if a method needs them.")
    ] = None,
    tokens: Annotated[int, Option(metavar="N", help="The length of each sequence.")] = sizing.DEFAULT_TOKENS,
    batch: Annotated[int, Option(metavar="N", help="How many sequences there are.")] = 1,
    dtype: Annotated[
        str | None,
        Option(metavar="NAME", help="float32, bfloat16, float16 or int8. By default the config's, or else float16."),
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="SPEC", help="A method such as 'Sinks(4) | Window(1023, 0)'. Repeat it for more rows."),
    ] = None,
    policy: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A policy that `foveate tune` wrote. Its row comes last.")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="SIZE", help="Also find the longest context that fits, such as in 8GiB.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Give the size of the cache under each method, and the longest context that fits a budget."""
    found = sizing.memory(
        model,
        [*(method or ()), *map(Policy.load, policy or ())],
        layers=layers,
        kv_heads=kv_heads,
        head_size=head_size,
        heads=heads,
        tokens=tokens,
        batch=batch,
        dtype=dtype,
        budget=budget,
    )
    if json:
        printing.print_json(asdict(found))
        return
    console = printing.console()
    title = f"{found.layers} layers, {f'{found.batch:,} sequences of ' * (batch > 1)}{tokens:,} tokens, {found.dtype}"
    console.print(one_line(f"{model}: {title}" if model else title), "", _table(found), sep="\n")
    if found.model_tokens and max(tokens, *(row.longest or 0 for row in found.results)) > found.model_tokens:
        console.print(f"\nThe model's config allows {found.model_tokens:,} positions.")


def _table(found: sizing.Sizing) -> Table:
    rows, full = found.results, found.results[0].nbytes
    columns = {
        "cache": [_size(row.nbytes) for row in rows],
        "share": [f"{row.nbytes / full:.1%}" for row in rows],
    }
    if any(row.peak_bytes > row.nbytes for row in rows):
        columns["most so far"] = [_size(row.peak_bytes) for row in rows]
    if found.budget is not None:
        columns[f"tokens in {_size(found.budget)}"] = ["unlimited" if x.unlimited else f"{x.longest:,}" for x in rows]
    table = printing.table("method", *columns)
    for row, *cells in zip(rows, *columns.values()):
        table.add_row(one_line(row.method), *cells)
    return table


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.2f}".rstrip("0").rstrip(".") + f" {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
