"""A result of `bench` as a page of Markdown, with its pictures beside it."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

from foveate.analysis.bench import curves, tables
from foveate.analysis.bench.ladder import ROWS
from foveate.analysis.bench.sweeps import DENSE, LONGEST_CALL
from foveate.analysis.bench.tables import MEANS, MODES, Report, Table
from foveate.analysis.bench.targets import Target, targets
from foveate.analysis.labels import one_line
from foveate.files import check_writable, reading, replacing

GUIDE = "bench.md"  # linked to where it stands beside the page
LONGEST_RESULT = 2**24  # characters


def check_page(path: Path) -> None:
    """Refuse a path ahead of the measurements."""
    check_writable(path, (".md",))
    for quantity in curves.QUANTITIES:
        check_writable(_picture(path, quantity))


def read_report(path: Path) -> Report:
    with reading(path) as file:
        text = file.read(LONGEST_RESULT)
    try:
        report = json.loads(text)
        markdown(report, path)  # which reads every part
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise ValueError(f"{path} is not a result of foveate bench --json") from None
    return report


def write_page(report: Report, path: Path) -> None:
    """No file is replaced until all are ready."""
    with ExitStack() as stack:
        stack.enter_context(replacing(path)).write_text(markdown(report, path), encoding="utf-8")
        if points := _points(report):
            for quantity in curves.QUANTITIES:
                curves.draw(points, quantity, stack.enter_context(replacing(_picture(path, quantity))))


def markdown(report: Report, path: Path) -> str:
    sections = {
        "Not measured": _failures(report),
        "Targets": _targets(report),
        "Throughput": _throughput(report),
        "Time and memory against length": _lengths(report, path),
        "The ladder": _ladder(report),
        "Other methods": _methods(report),
        "Decoding": _decoding(report),
        "Small calls, planning and growth": _titled(tables.extremes(report)),
    }
    blocks = ["# Performance", *_opening(report, path)]
    for heading, section in sections.items():
        if found := list(section):
            blocks += [f"## {heading}", *found]
    return "\n\n".join(blocks) + "\n"


def _opening(report: Report, path: Path) -> Iterator[str]:
    machine, rates = report["environment"], report["rates"]
    guide = f" [`foveate bench`]({GUIDE}) has the options, the peers, the way of timing, and whole models."
    yield (
        f"`foveate bench --page` wrote this page from one run of {max(1, round(report['seconds'] / 60))} min. "
        f"Times are medians, and MiB is the peak of the tensors that a call makes."
    ) + guide * path.with_name(GUIDE).exists()
    threads = f", {machine['threads']} thread{'s' * (machine['threads'] != 1)}" * (machine["device"] == "cpu")
    facts = {
        "Hardware": f"{machine['hardware']}{threads}, {machine['system']}",
        "Measured rates": f"{rates['flops_per_second'] / 1e9:,.0f} GFLOP/s in a large matrix product, and "
        f"{rates['bytes_per_second'] / 1e9:,.0f} GB/s read and written by a copy",
        "Versions": ", ".join(f"{package} {version}" for package, version in machine["versions"].items()),
        "Dtype": report["dtype"],
    }
    yield "\n".join(f"- **{name}:** {_text(fact)}" for name, fact in facts.items())


def _failures(report: Report) -> Iterator[str]:
    if lines := [[name, problem] for name, problem in report["failures"].items()]:
        yield _table(["Row", "Why"], [[*map(_text, line)] for line in lines], words=2)


def _targets(report: Report) -> Iterator[str]:
    def verdict(target: Target, mode: str) -> str:
        if not (figures := target.figures.get(mode)):
            return ""
        worst, missed = target.worst(figures, key=figures.get), target.missed(mode)
        if len(figures) == 1:
            return target.show(figures[worst]) + (": **missed**" if missed else ": met")
        outcome = f"**missed** by {len(missed)} of {len(figures)}" if missed else "met"
        return f"{target.show(figures[worst])} ({_cell(worst)}): {outcome}"

    if found := targets(report):
        yield "Where a target covers several rows, the figure is the worst row's."
        if report["tokens"] is not None or report["random_shapes"] is not None:
            yield "The targets are set for the default shapes, and **this run used others**."
        lines = [
            [x.subject, f"{'≥' if x.worst is min else '≤'} {x.goal:,g}{x.unit}", *(verdict(x, mode) for mode in MODES)]
            for x in found
        ]
        yield _table(["What", "Target", *MODES.values()], lines, words=4)


def _throughput(report: Report) -> Iterator[str]:
    for title, headings, lines in tables.throughput(report):
        methods = {x["name"]: _code(x["method"]) for x in report["throughput"] if x["name"] not in DENSE.values()}
        yield (
            f"{title}. All rows take turns. Dense is SDPA, causal where the method is. Most methods give another "
            "result, so the table shows their cost and not their quality."
        )
        lines = [[_text(name), methods.get(name, ""), *cells] for name, *cells in lines]
        yield _table([headings[0], "Method", *headings[1:]], lines, words=2)


def _lengths(report: Report, path: Path) -> Iterator[str]:
    if points := _points(report):
        yield (
            f"One sequence with {tables.heads(points[0])}. The rows take turns at each length. A curve ends before a "
            f"call that would take over {LONGEST_CALL:g} s, or half of the free memory."
        )
        for quantity in curves.QUANTITIES:
            yield f"![{quantity.capitalize()} against length]({quote(_picture(path, quantity).name)})"
        yield from _titled(tables.lengths(report))


def _ladder(report: Report) -> Iterator[str]:
    def gains(standing: Report) -> str:
        texts = [f"{ratio:.2f}× {_text(peer['name'])}" for peer, ratio in tables.timed_peers(standing)]
        return ", ".join(f"**{text}**" if float(text.partition("×")[0]) < 1 else text for text in texts)

    if not (ladder := [row for row in report["rows"] if row["row"] in ROWS]):
        return
    shapes: dict[str, list[str]] = {}
    for row in ladder:
        shapes.setdefault(tables.shape(row), []).append(row["row"])
    usual, *others = sorted(shapes, key=lambda shape: -len(shapes[shape]))
    exceptions = "".join(f"; for {' and '.join(shapes[shape])}, {shape}" for shape in others)
    yield (
        f"Each pattern races peers that give the same result, at {_text(usual + exceptions)}. The fastest peer "
        "comes first, and **a loss is in bold**. The floor is the least time that the measured rates allow."
    )
    for mode, title in MODES.items():
        if not (rows := [row for row in ladder if mode in row]):
            continue
        yield f"### {title}"
        lines = [[row["row"], gains(row[mode]), *tables.own_cells(row[mode])] for row in rows]
        yield _table(["Row", "Speed-up over each peer", "ms", "First call, ms", "MiB", "× floor"], lines, words=2)
        if means := report["sparse_geometric_means"].get(mode):
            both = ", and ".join(f"{mean:.2f}× {MEANS[figure]}" for figure, mean in means.items())
            losses = [row["row"] for row in rows if round(row[mode]["speedup"] or 1, 2) < 1]
            yield f"Over the sparse rows, the geometric mean is {both}. Behind a peer: {', '.join(losses) or 'none'}."
        yield from map(_text, tables.problems(rows, mode))


def _methods(report: Report) -> Iterator[str]:
    def cells(standing: Report | None) -> list[str]:
        if standing is None:
            return [""] * 3
        time, _, memory, _ = tables.own_cells(standing)
        gains = (f"{ratio:.1f}× {_text(peer['name'])}" for peer, ratio in tables.timed_peers(standing))
        return [time, memory, ", ".join(gains).replace(" dense SDPA", "")]

    if rows := [row for row in report["rows"] if row["row"] not in ROWS]:
        yield "Those that are not patterns, beside dense SDPA. The density is the share of its pairs that they score."
        lines = [
            [
                _text(row["row"]),
                tables.shape(row),
                f"{row['density']:.3f}",
                *cells(row["forward"]),
                *cells(row.get("backward")),
            ]
            for row in rows
        ]
        headings = ["Row", "Shape", "Density", "Forward, ms", "MiB", "× dense", "With backward, ms", "MiB", "× dense"]
        yield _table(headings, lines, words=2)
        for mode in MODES:
            yield from map(_text, tables.problems([row for row in rows if mode in row], mode))


def _decoding(report: Report) -> Iterator[str]:
    if found := report.get("decoding"):
        yield (
            f"One layer with {tables.heads(found[0])}, beside SDPA on a contiguous cache. Shared is what a step pays "
            "once for all layers. Of copy is the cache's bytes a second, as a share of the copy rate."
        )
    yield from _titled(tables.decoding(report))


def _titled(found: Iterable[Table]) -> Iterator[str]:
    for title, headings, lines in found:
        yield f"{_text(title)}:"
        yield _table(headings, [[*map(_cell, line)] for line in lines])


def _table(headings: list[str], lines: list[list[str]], words: int = 1) -> str:
    """The first columns hold words, and the others figures."""
    rule = ["---"] * words + ["--:"] * (len(headings) - words)
    return "\n".join("| " + " | ".join(x.replace("|", r"\|") for x in line) + " |" for line in (headings, rule, *lines))


def _cell(text: str) -> str:
    return _code(text) if "(" in text else _text(text)


def _code(text: str) -> str:
    """A method as code, and in plain words what follows it."""
    method, bracket, rest = one_line(text).replace("`", "'").rpartition(")")
    return f"`{method}{bracket}`{_text(rest)}"


def _text(text: str) -> str:
    """An error's message may hold what Markdown would act on."""
    return re.sub(r"([\\`*<\[])", r"\\\1", one_line(text))


def _points(report: Report) -> list[Report]:
    return [point for point in report.get("lengths", []) if point["seconds"]]


def _picture(page: Path, quantity: str) -> Path:
    return page.with_name(f"{page.stem}-{quantity}.png")
