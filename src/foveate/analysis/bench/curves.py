"""Time and memory against length, as pictures: a panel for each group of methods and each mode."""

import textwrap
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from foveate.analysis.bench.sweeps import CURVES, DENSE, Point
from foveate.analysis.bench.tables import MODES

QUANTITIES: dict[str, tuple[str, Callable[[Point], float]]] = {
    "time": ("ms for a call", lambda point: 1e3 * point["seconds"]),
    # In all, memory grows with the length for every method, and the curves would lie on one another.
    "memory": ("peak KiB for each token", lambda point: point["peak_bytes"] / point["length"] / 2**10),
}
STYLES = [("#555555", "o--"), ("#0072b2", "s-"), ("#e69f00", "^-"), ("#009e73", "D-"), ("#cc79a7", "v-")]


@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9})
def draw(points: list[Point], quantity: str, path: Path) -> None:
    (unit, value), modes = QUANTITIES[quantity], list(dict.fromkeys(point["mode"] for point in points))
    lengths = sorted({point["length"] for point in points})
    figure = Figure(figsize=(3 + 3.8 * len(modes), 3.3 * len(CURVES)), layout="constrained")
    grid = figure.subplots(len(CURVES), len(modes), sharex=True, sharey=True, squeeze=False)
    for panels, (group, names) in zip(grid, CURVES.items()):
        for panel, mode in zip(panels, modes):
            for name, (colour, style) in zip((DENSE[True], *names), STYLES):
                if curve := [point for point in points if (point["name"], point["mode"]) == (name, mode)]:
                    xs, ys = [point["length"] for point in curve], [value(point) for point in curve]
                    label = name if name == DENSE[True] else textwrap.fill(curve[0]["method"], 24)
                    panel.loglog(xs, ys, style, color=colour, markersize=4, linewidth=1.4, label=label)
            panel.set_title(f"{group}: {MODES[mode].lower()}", loc="left", fontsize=10, fontweight="bold")
            panel.set_xticks(lengths, map(_short, lengths))
            panel.yaxis.set_major_locator(LogLocator(subs=(1,) if quantity == "time" else (1, 2, 5)))
            panel.yaxis.set(major_formatter=FuncFormatter(lambda y, _: f"{y:,g}"), minor_formatter=NullFormatter())
            panel.minorticks_off()
            panel.tick_params(labelbottom=True)
            panel.grid(color="#e4e4e4")
            panel.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel(unit)
        panels[-1].legend(
            *panels[0].get_legend_handles_labels(), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
    for panel in grid[-1]:
        panel.set_xlabel("tokens")
    figure.savefig(path, dpi=110)


def _short(length: int) -> str:
    return f"{length >> 20}M" if length >= 2**20 else f"{length >> 10}K" if length >= 2**10 else str(length)
