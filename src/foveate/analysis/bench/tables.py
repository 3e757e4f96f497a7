"""A result of `bench` as tables of text, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from foveate.analysis.bench.sweeps import DENSE

MODES = {"forward": "Forward", "backward": "Forward and backward"}
MEANS = {"speedup": "the fastest peer", "speedup_over_general": "the faster of FlexAttention and masked SDPA"}

Report = dict[str, Any]


class Table(NamedTuple):
    title: str
    headings: list[str]
    lines: list[list[str]]


def throughput(report: Report) -> Iterator[Table]:
    if not (points := report.get("throughput")):
        return
    timed = {(point["name"], point["mode"]): point for point in points if point["seconds"]}

    def cells(name: str, mode: str) -> list[str]:
        if not (point := timed.get((name, mode))):
            return [""] * 3
        dense = timed.get((DENSE[point["causal"]], mode))
        ratio = f"{_rate(point) / _rate(dense):.1f}×" if dense else ""
        return [f"{_rate(point) / 1e3:,.1f}", ratio, mib(point["peak_bytes"])]

    modes, names = ([*dict.fromkeys(point[key] for point in points)] for key in ("mode", "name"))
    headings = {"forward": "Forward", "backward": "With backward"}
    yield Table(
        f"Thousands of tokens a second, at {shape(points[0])}",
        ["Row", *(heading for mode in modes for heading in (headings[mode], "× dense", "MiB"))],
        [[name, *(cell for mode in modes for cell in cells(name, mode))] for name in names],
    )


def lengths(report: Report) -> Iterator[Table]:
    for mode, title in MODES.items():
        if points := [point for point in report.get("lengths", []) if point["mode"] == mode and point["seconds"]]:
            times = {(point["name"], point["length"]): ms(point["seconds"]) for point in points}
            names, tokens = ([*dict.fromkeys(keys)] for keys in zip(*times))
            lines = [[name, *(times.get((name, length), "") for length in tokens)] for name in names]
            yield Table(f"{title}, ms by length", ["Row", *(f"{length:,}" for length in tokens)], lines)


def decoding(report: Report) -> Iterator[Table]:
    lines = []
    for row in report.get("decoding", []):
        for stored, ours in [(report["dtype"], row["own"]), ("int8", row["int8"])]:
            cells = [row["row"], f"{row['batch']} × {row['length']:,}", stored, mib(ours["nbytes"])]
            cells += [ms(ours["seconds"]), ms(ours["shared_seconds"]), f"{ours['share_of_copy_rate']:.0%}"]
            lines.append(
                cells + ([ms(row["sdpa_seconds"]), f"{ours['speedup']:.2f}×"] if ours["speedup"] else [""] * 2)
            )
    if lines:
        headings = ["Row", "Tokens", "Stored", "MiB", "ms", "Shared ms", "Of copy", "SDPA ms", "Speed-up"]
        yield Table("One token against a paged cache", headings, lines)
    if found := report.get("decode_window"):
        lines = [[f"{row['tokens']:,}", ms(row["seconds"]), f"{row['nbytes'] / 2**20:.1f}"] for row in found]
        yield Table(f"A whole step under {found[0]['method']}", ["Tokens so far", "ms", "MiB"], lines)


def extremes(report: Report) -> Iterator[Table]:
    if found := report.get("small_calls"):
        lines = [[row["method"], *(f"{row[key] * 1e6:.0f}" for key in ("seconds", "sdpa_seconds"))] for row in found]
        yield Table(f"Calls at {found[0]['tokens']} tokens", ["Method", "µs", "SDPA on the same pairs, µs"], lines)
    if found := report.get("planning"):
        lines = [[row["method"], ms(row["seconds"]), mib(row["peak_bytes"])] for row in found]
        yield Table(f"Planning {found[0]['tokens']:,} tokens", ["Method", "ms", "MiB"], lines)
    if found := report.get("growth"):
        lines = [[row["method"], *(f"{row[factor]:.1f}×" for factor in ("pairs", "time", "memory"))] for row in found]
        title = "Growth from {:,} to {:,} tokens, forward and backward".format(*found[0]["tokens"])
        yield Table(title, ["Method", "Pairs", "Time", "Memory"], lines)


def timed_peers(standing: dict[str, Any]) -> list[tuple[dict[str, Any], float]]:
    """The peers that ran, fastest first, each with foveate's speed-up over it."""
    peers = sorted((peer for peer in standing["peers"] if peer["seconds"]), key=lambda peer: peer["seconds"])
    return [(peer, peer["seconds"] / standing["foveate"]["seconds"]) for peer in peers]


def own_cells(standing: dict[str, Any]) -> list[str]:
    """foveate's time, first call, memory and distance to the floor."""
    ours, floor = standing["foveate"], standing["floor_seconds"]
    distance = "" if floor is None else f"{ours['seconds'] / floor:.1f}"
    return [ms(ours["seconds"]), ms(ours["first_call_seconds"]), mib(ours["peak_bytes"]), distance]


def problems(rows: list[dict[str, Any]], mode: str) -> Iterator[str]:
    """Which peers could not run which of these rows, and why."""
    found: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer in (peer for peer in row[mode]["peers"] if peer["problem"]):
            found.setdefault((peer["name"], peer["problem"]), []).append(row["row"])
    for (peer, problem), names in found.items():
        yield f"{peer} cannot run {'any row' if len(names) == len(rows) else ', '.join(names)}: {problem}"


def shape(row: dict[str, Any]) -> str:
    return f"{row['batch']} × {row['length']:,} tokens, {heads(row)}"


def heads(row: dict[str, Any]) -> str:
    grouped = f" on {row['kv_heads']}" * (row["kv_heads"] != row["heads"])
    return f"{row['heads']} heads{grouped} of {row['head_size']}"


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{3 if seconds < 1e-2 else 1 if seconds < 1 else 0}f}"


def mib(count: int) -> str:
    return f"{count / 2**20:,.0f}"


def _rate(point: dict[str, Any]) -> float:
    return point["batch"] * point["length"] / point["seconds"]
