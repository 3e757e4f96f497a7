"""`foveate bench`."""

import textwrap
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.table import Table

from foveate.analysis import labels
from foveate.cli import printing

PEER_COLUMNS = "peer", "its ms", "its MiB", "speed-up"
MODES = {"forward": "Forward", "backward": "Forward and backward"}


def bench(
    rows: Annotated[
        list[str] | None,
        typer.Argument(
            help="Rows of the ladder, decode-long, decode-batch, decode-window, small-calls, planning or growth. "
            "With --calibrate, the beginnings of settings' names. By default, all of them."
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")] = None,
    tokens: Annotated[int | None, typer.Option(help="Run the rows of the ladder at about this length.")] = None,
    random_shapes: Annotated[
        int | None, typer.Option(metavar="SEED", help="Redraw lengths, head counts and the methods' sizes.")
    ] = None,
    backward: Annotated[bool, typer.Option(help="Also time forward and backward together.")] = True,
    peers: Annotated[bool, typer.Option(help="Time the peers too, which takes most of the run.")] = True,
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Find this device's fastest settings, and keep them for later calls.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the tables.")] = False,
) -> None:
    """Time foveate beside FlexAttention, SDPA, FlashAttention and flash-linear-attention."""
    from foveate.analysis import bench as ladder
    from foveate.analysis.bench import calibrating

    if calibrate and (tokens is not None or random_shapes is not None or not backward or not peers):
        raise ValueError("--calibrate times calls of its own, and takes no option but --device and --json")
    with printing.progress() as progress:
        if calibrate:
            report = calibrating.calibrate(rows or (), device=device, progress=progress)
        else:
            options = {"length": tokens, "random_shapes": random_shapes, "backward": backward, "peers": peers}
            report = ladder.bench(rows or (), device=device, progress=progress, **options)  # type: ignore[arg-type]
    if as_json:
        printing.print_json(report)
        return
    console = printing.console()
    console.print(labels.machine(report["environment"]) + ("" if calibrate else f", {report['dtype']}"))
    for part in _calibration(report) if calibrate else (*_ladder(report), *_decoding(report), *_extremes(report)):
        console.print(part)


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
    for mode, title in MODES.items():
        if not (rows := [row for row in report["rows"] if mode in row]):
            continue
        yield f"\n{title}"
        has_peers = any(row[mode]["peers"] for row in rows)
        table = printing.table("row", "ms", "first ms", "MiB", "× floor", *(PEER_COLUMNS if has_peers else ()))
        problems: dict[str, list[str]] = {}
        for row in rows:
            ours, peers, floor = (row[mode][part] for part in ("foveate", "peers", "floor_seconds"))
            cells = [row["row"], _ms(ours["seconds"]), _ms(ours["first_call_seconds"]), _mib(ours["peak_bytes"])]
            cells.append("" if floor is None else f"{ours['seconds'] / floor:.1f}")
            lines = [
                [
                    peer["name"],
                    _ms(peer["seconds"]),
                    _mib(peer["peak_bytes"]),
                    f"{peer['seconds'] / ours['seconds']:.2f}×",
                ]
                for peer in sorted((peer for peer in peers if peer["seconds"]), key=lambda peer: peer["seconds"])
            ]
            for number, line in enumerate(lines or [[]]):
                table.add_row(*([""] * len(cells) if number else cells), *line)
            for peer in (peer for peer in peers if peer["problem"]):
                problems.setdefault(f"{peer['name']} cannot run {{}}: {peer['problem']}", []).append(row["row"])
        yield table
        against = {"speedup": "the fastest peer", "speedup_over_general": "FlexAttention or masked SDPA"}
        for figure, mean in report["sparse_geometric_means"].get(mode, {}).items():
            yield f"Sparse rows, geometric mean: {mean:.2f}× {against[figure]}"
        for problem, names in problems.items():
            yield labels.one_line(problem.replace("{}", "any row" if len(names) == len(rows) else ", ".join(names), 1))


def _decoding(report: dict[str, Any]) -> Iterator[Table | str]:
    if found := report.get("decoding"):
        yield "\nOne token against a paged cache"
        table = printing.table("row", "tokens", "stored", "MiB", "ms", "shared ms", "of copy", "SDPA ms", "speed-up")
        for row in found:
            for stored, ours in [(report["dtype"], row["own"]), ("int8", row["int8"])]:
                cells = [row["row"], f"{row['batch']} × {row['length']:,}", stored, _mib(ours["nbytes"])]
                cells += [_ms(ours["seconds"]), _ms(ours["shared_seconds"]), f"{ours['share_of_copy_rate']:.0%}"]
                peer = [_ms(row["sdpa_seconds"]), f"{ours['speedup']:.2f}×"] if ours["speedup"] else []
                table.add_row(*cells, *peer)
        yield table
    if found := report.get("decode_window"):
        yield f"\nOne token under {found[0]['method']}"
        table = printing.table("tokens", "ms", "MiB")
        for row in found:
            table.add_row(f"{row['tokens']:,}", _ms(row["seconds"]), f"{row['nbytes'] / 2**20:.1f}")
        yield table


def _extremes(report: dict[str, Any]) -> Iterator[Table | str]:
    if found := report.get("small_calls"):
        yield f"\nCalls at {found[0]['tokens']} tokens"
        table = printing.table("method", "µs", "SDPA's µs")
        for row in found:
            table.add_row(row["method"], f"{row['seconds'] * 1e6:.0f}", f"{row['sdpa_seconds'] * 1e6:.0f}")
        yield table
    if found := report.get("planning"):
        yield f"\nPlanning {found[0]['tokens']:,} tokens"
        table = printing.table("method", "ms", "MiB")
        for row in found:
            table.add_row(row["method"], _ms(row["seconds"]), _mib(row["peak_bytes"]))
        yield table
    if found := report.get("growth"):
        yield "\nGrowth from {:,} to {:,} tokens, forward and backward".format(*found[0]["tokens"])
        table = printing.table("method", *(factors := ("pairs", "time", "memory")))
        for row in found:
            table.add_row(row["method"], *(f"{row[factor]:.1f}×" for factor in factors))
        yield table


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{3 if seconds < 1e-2 else 1 if seconds < 1 else 0}f}"


def _mib(count: int) -> str:
    return f"{count / 2**20:,.0f}"
