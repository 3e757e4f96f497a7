"""A comparison as a picture: one panel of bars for each figure."""

import math
import os
import textwrap

import matplotlib
from matplotlib.figure import Figure

from foveate.analysis.labels import one_line
from foveate.analysis.results import Comparison
from foveate.files import replacing

FORMATS = (".png", ".svg", ".pdf")
OWN_COLOUR, METHOD_COLOUR = "#9aa0a6", "#2a6fb0"


@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9})
def plot(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    rows, columns = comparison.results, comparison.columns()
    figure = Figure(figsize=(2.5 + 1.4 * len(columns), 1.1 + 0.45 * len(rows)), layout="constrained")
    figure.suptitle(comparison.title(), fontsize=10)
    panels = figure.subplots(1, len(columns), sharey=True)
    for panel, column in zip(panels, columns):
        values = [getattr(row, column.field) for row in rows]
        labels = [column.cell(row) for row in rows]
        # What is too small to print gets no bar either, or rounding noise would fill a panel.
        widths = [
            value if value is not None and math.isfinite(value) and label != column.show(0) else 0
            for value, label in zip(values, labels)
        ]
        bars = panel.barh(range(len(rows)), widths, 0.65, color=[OWN_COLOUR] + [METHOD_COLOUR] * (len(rows) - 1))
        panel.bar_label(bars, labels, padding=3)
        panel.set(xlim=(0, 1.5 * max(widths) or 1), xticks=[])
        panel.set_title(column.heading.replace("\n", " "), loc="left", fontsize=9, fontweight="bold")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0].set_yticks(range(len(rows)), [textwrap.fill(one_line(row.method), 34, max_lines=2) for row in rows])
    panels[0].invert_yaxis()
    with replacing(path) as draft:
        figure.savefig(draft, dpi=150)
