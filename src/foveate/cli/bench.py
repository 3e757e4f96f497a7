"""`foveate bench`."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from foveate.analysis import labels
from foveate.analysis.bench import tables
from foveate.cli import printing

PEER_COLUMNS = "peer", "its ms", "its MiB", "speed-up"


def bench(
    rows: Annotated[
        list[str] | None,
        typer.Argument(
            help="Rows of the ladder, decode-long, decode-batch, decode-window, small-calls, planning, growth, "
            "throughput or lengths. With --calibrate, the beginnings of settings' names. By default, all of them."
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")] = None,
    tokens: Annotated[int | None, typer.Option(help="Run the rows of the ladder at about this length.")] = None,
    random_shapes: Annotated[
        int | None, typer.Option(metavar="SEED", help="Redraw lengths, head counts and the methods' sizes.")
    ] = None,
    backward: Annotated[bool, typer.Option(help="Also time forward and backward together.")] = True,
    peers: Annotated[bool, typer.Option(help="Time the peers too, which takes most of the run.")] = True,
    minutes: Annotated[float | None, typer.Option(help="Stop after this long, and keep what is measured.")] = None,
    page: Annotated[
        Path | None, typer.Option(metavar="FILE.md", help="Also write the results as a page, with pictures beside it.")
    ] = None,
    saved: Annotated[
        Path | None, typer.Option("--from", metavar="FILE.json", help="Measure nothing, and show what --json printed.")
    ] = None,
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Find this device's fastest settings, and keep them for later calls.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the tables.")] = False,
) -> None:
    """Time foveate beside FlexAttention, SDPA, FlashAttention and flash-linear-attention."""
    from foveate.analysis import bench as ladder
    from foveate.analysis.bench import calibrating

    is_shaped = (tokens, random_shapes, minutes, backward, peers) != (None, None, None, True, True)
    if calibrate and (is_shaped or page or saved):
        raise ValueError("--calibrate times calls of its own, and takes no option but --device and --json")
    if saved and (is_shaped or rows or device):
        raise ValueError("--from measures nothing, and takes no rows and no option but --page and --json")
    if page or saved:
        from foveate.analysis.bench.page import check_page, read_report, write_page
    if page:
        check_page(page)
    with printing.progress() as progress:
        if calibrate:
            report = calibrating.calibrate(rows or (), device=device, progress=progress)
        elif saved:
            report = read_report(saved)
        else:
            options = {"length": tokens, "random_shapes": random_shapes, "backward": backward, "peers": peers}
            report = ladder.bench(rows or (), device=device, minutes=minutes, progress=progress, **options)  # type: ignore[arg-type]
    if as_json:
        printing.print_json(report)
    else:
        console = printing.console()
        console.print(labels.machine(report["environment"]) + ("" if calibrate else f", {report['dtype']}"))
        for part in _calibration(report) if calibrate else (*_ladder(report), *_others(report)):
            console.print(part)
    if page:
        write_page(report, page)
    if failures := report.get("failures"):
        name, problem = next(iter(failures.items()))
        others = f" (and {len(failures) - 1} more)" * (len(failures) > 1)
        raise ValueError(f"{name} was not measured{others}: {problem}")


def _calibration(report: dict[str, Any]) -> Iterator[Table | str]:
    table, rows = printing.table("setting", "built-in", "before", "now", "speed-up"), report["settings"]
    for row in rows:
        gain = "" if row["value"] == row["built_in"] else f"{row['speedup']:.2f}×"
        table.add_row(row["setting"], *(_value(row[column]) for column in ("built_in", "before", "value")), gain)
    yield table
    for row in rows:
        for dropped in row["dropped"]:
            yield f"{row['setting']} cannot be {_value(dropped['value'])}: {dropped['problem']}"
    changed = sum(row["value"] != row["before"] for row in rows)
    yield f"{changed} of {len(rows)} changed. Saved in {labels.one_line(report['path'])}"


def _value(value: object) -> str:
    return "never" if value is None else str(value).lower()


def _ladder(report: dict[str, Any]) -> Iterator[Table | str]:
    if report["rows"]:
        table = printing.table("row", "batch", "heads", "kv heads", "length", "size", "density", "method")
        for row in report["rows"]:
            sizes = (f"{row[name]:,}" for name in ("batch", "heads", "kv_heads", "length", "head_size"))
            density = "" if row["density"] is None else f"{row['density']:.3f}"
            table.add_row(row["row"], *sizes, density, textwrap.shorten(row["method"], 40, placeholder=" …"))
        yield table
    for mode, title in tables.MODES.items():
        if not (rows := [row for row in report["rows"] if mode in row]):
            continue
        yield f"\n{title}"
        has_peers = any(row[mode]["peers"] for row in rows)
        table = printing.table("row", "ms", "first ms", "MiB", "× floor", *(PEER_COLUMNS if has_peers else ()))
        for row in rows:
            cells = [row["row"], *tables.own_cells(row[mode])]
            lines = [
                [peer["name"], tables.ms(peer["seconds"]), tables.mib(peer["peak_bytes"]), f"{speedup:.2f}×"]
                for peer, speedup in tables.timed_peers(row[mode])
            ]
            for number, line in enumerate(lines or [[]]):
                table.add_row(*([""] * len(cells) if number else cells), *line)
        yield table
        for figure, mean in report["sparse_geometric_means"].get(mode, {}).items():
            yield f"Sparse rows, geometric mean: {mean:.2f}× {tables.MEANS[figure]}"
        yield from map(labels.one_line, tables.problems(rows, mode))


def _others(report: dict[str, Any]) -> Iterator[Table | str]:
    for part in (tables.throughput, tables.lengths, tables.decoding, tables.extremes):
        for title, headings, lines in part(report):
            yield f"\n{title}"
            table = printing.table(*headings)
            for line in lines:
                table.add_row(*line)
            yield table
    for name, problem in report["failures"].items():
        yield labels.one_line(f"Not measured: {name}: {problem}")
