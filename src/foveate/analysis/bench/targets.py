"""The project's targets of speed, each beside the worst figure that a result of `bench` has for it."""

from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from foveate.analysis.bench.ladder import LINEAR_HEAD_SIZES, ROWS
from foveate.analysis.bench.methods import METHOD_ROWS
from foveate.analysis.bench.sweeps import DENSE
from foveate.analysis.bench.tables import MODES, Report, timed_peers

BIASED = ("alibi", "t5")
SPARSE = tuple(name for name in ROWS if name not in ("causal-8k", *BIASED))
CHOOSING = ("adaptive-long", "lsh", "routing", "router", "learned-blocks")
SUMMING = tuple(set(METHOD_ROWS) - {*CHOOSING, *LINEAR_HEAD_SIZES, "adaptive", "linear-polynomial"})
LEVEL = 0.95

Figures = dict[str, dict[str, float]]  # by mode, then by row


class Target(NamedTuple):
    subject: str
    goal: float
    figures: Figures
    unit: str = "×"
    worst: Callable[..., Any] = min  # `max` where the goal is a ceiling

    def show(self, figure: float) -> str:
        return f"{figure:.2f}×" if self.unit == "×" else f"{figure:,.1f}{self.unit}"

    def missed(self, mode: str) -> list[str]:
        return [name for name, figure in self.figures[mode].items() if self.worst(figure, self.goal) != self.goal]


def targets(report: Report) -> list[Target]:
    """Those that the report has a figure for."""
    on_cpu = report["environment"]["device"] == "cpu"
    found = [*(_on_cpu(report) if on_cpu else _on_gpu(report)), *_anywhere(report, on_cpu)]
    return [target for target in found if any(target.figures.values())]


def _on_cpu(report: Report) -> Iterator[Target]:
    general, split = ("FlexAttention", "masked SDPA"), ("SDPA by chunk", "SDPA by document")
    mean, narrow = _mean(report, "speedup_over_general"), set(SPARSE) - {"window-4096"}
    yield Target("Sparse rows over the faster of FlexAttention and masked SDPA, geometric mean", 5, mean)
    yield Target("The same, each row but window-4096", 2, _speedups(report, narrow, general))
    yield Target("Sparse rows over SDPA by chunk or by document", 1, _speedups(report, SPARSE, split))
    yield Target("alibi and t5 over SDPA with a dense bias", 1, _speedups(report, BIASED, ["masked SDPA"]))
    yield Target("linear-64 and linear-128 over dense SDPA", 8, _speedups(report, LINEAR_HEAD_SIZES))
    yield Target("Other linear, low-rank and hybrid rows, but linear-polynomial", 4, _speedups(report, SUMMING))
    yield Target("adaptive over dense SDPA", 3, _speedups(report, ["adaptive"]))
    yield Target("Other rows that choose their keys", 3, _speedups(report, CHOOSING))
    decoding = {row["row"]: row["own"]["speedup"] for row in report.get("decoding", []) if row["own"]["speedup"]}
    yield Target("Decoding over SDPA on a contiguous cache", LEVEL, {"forward": decoding})


def _on_gpu(report: Report) -> Iterator[Target]:
    yield Target("Sparse and biased rows over the fastest peer, geometric mean", 2, _mean(report, "speedup"))
    yield Target("The same, each row", 1, _speedups(report, SPARSE + BIASED))
    linear = _speedups(report, LINEAR_HEAD_SIZES, ["flash-linear-attention"])
    yield Target("linear-64 and linear-128 over flash-linear-attention", 2, linear)
    times = {(x["name"], x["mode"], x["length"]): x["seconds"] for x in report.get("lengths", []) if x["seconds"]}
    ahead: Figures = {mode: {} for mode in MODES}
    for (name, mode, length), seconds in times.items():
        if name == DENSE[True] and length >= 4096 and (ours := times.get(("linear-64", mode, length))):
            ahead[mode][f"{length:,} tokens"] = seconds / ours
    yield Target("linear-64 over dense SDPA, from 4,096 tokens", 1, ahead)
    yield Target("adaptive over dense SDPA", 5, _speedups(report, ["adaptive"]))
    rows = report.get("decoding", [])
    shares = {row["row"]: 100 * row["own"]["share_of_copy_rate"] for row in rows}
    yield Target("Decoding, of the copy rate", 85, {"forward": shares}, "%")
    gains = {row["row"]: row["own"]["seconds"] / row["int8"]["seconds"] for row in rows}
    yield Target("Decoding from int8 over decoding from floats", 1.6, {"forward": gains})


def _anywhere(report: Report, on_cpu: bool) -> Iterator[Target]:
    def each(part: str, figure: Callable[[Report], float], mode: str = "forward") -> Figures:
        return {mode: {row["method"]: figure(row) for row in report.get(part, [])}}

    yield Target("causal-8k over SDPA", LEVEL, _speedups(report, ["causal-8k"], ["SDPA"]))
    if found := report.get("decode_window"):
        factors = {"time": found[1]["seconds"] / found[0]["seconds"], "memory": found[1]["nbytes"] / found[0]["nbytes"]}
        yield Target("Decoding under a window, the longer text over the shorter", 1.05, {"forward": factors}, "×", max)
    ours = {row["row"]: row["forward"]["foveate"] for row in report["rows"] if row["row"] in ROWS}
    waits = {name: 1e3 * (entry["first_call_seconds"] - entry["seconds"]) for name, entry in ours.items()}
    yield Target(
        "A first call on the ladder, beyond a later one", 200 if on_cpu else 3000, {"forward": waits}, " ms", max
    )
    extra = each("small_calls", lambda row: 1e6 * (row["seconds"] - row["sdpa_seconds"]))
    yield Target("A small call, beyond SDPA's", 30, extra, " µs", max)
    yield Target("Planning, time", 50, each("planning", lambda row: 1e3 * row["seconds"]), " ms", max)
    yield Target("Planning, memory", 100, each("planning", lambda row: row["peak_bytes"] / 1e6), " MB", max)
    slowing = each("growth", lambda row: row["time"] / row["pairs"], "backward")
    yield Target("Growth of time over growth of pairs", 1.2, slowing, "×", max)
    yield Target("Growth of memory", 12, each("growth", lambda row: row["memory"], "backward"), "×", max)


def _mean(report: Report, figure: str) -> Figures:
    return {mode: {"": means[figure]} for mode, means in report["sparse_geometric_means"].items() if figure in means}


def _speedups(report: Report, names: Container[str], peers: Container[str] | None = None) -> Figures:
    """Of each of these rows, over the fastest of these peers."""
    found: Figures = {mode: {} for mode in MODES}
    for row in [row for row in report["rows"] if row["row"] in names]:
        for mode in row.keys() & MODES:
            if ratios := [ratio for peer, ratio in timed_peers(row[mode]) if peers is None or peer["name"] in peers]:
                found[mode][row["row"]] = ratios[0]
    return found
