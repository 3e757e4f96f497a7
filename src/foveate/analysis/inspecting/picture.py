"""An inspection as a picture: one head's map, the other heads of its layer, and every head's measures."""

import math
import textwrap
from contextlib import suppress
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator, PercentFormatter

from foveate.analysis.inspecting.inspection import CAUTION, COLOURS, MEASURES, MISSING_COLOUR, ROOT, TICKS, Inspection

FONT = "DejaVu Sans"  # it comes with matplotlib
FAINT, LINE, MARK, ALARM = "#626c80", "#c9d0db", "#e8590c", "#9c1f12"
LONGEST_LABEL = 18
PALETTE = LinearSegmentedColormap.from_list("foveate", COLOURS).with_extremes(bad=MISSING_COLOUR)


def draw(found: Inspection, path: Path) -> None:
    labels = found.legible_labels() if found.pool == 1 else []
    labels = [label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 1]}…" for label in labels]
    families, spelled = _fonts("".join([found.title(), *labels]))
    style = {"font.family": families, "font.size": 9, "axes.edgecolor": LINE, "axes.titlesize": 10}
    style |= {"text.parse_math": False, "text.usetex": False, "xtick.major.size": 0, "ytick.major.size": 0}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(15, 9.4), layout="constrained")
        figure.suptitle(textwrap.fill(found.title().translate(spelled), 130, max_lines=2), fontsize=13)
        figure.supxlabel(f"{found.cell()} {found.basis()}\n{CAUTION}", fontsize=9, color=FAINT)
        left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(4, 3)).flat
        _chosen_head(left, found, [label.translate(spelled) for label in labels])
        top, bottom = right.subfigures(2, 1, height_ratios=(2, 3))
        _layer(top, found)
        _measures(bottom, found)
        if alarm := found.alarm():
            left.suptitle(alarm, color=ALARM, fontsize=11)
        figure.savefig(path, dpi=130, format="png")


def _map(panel: Axes, found: Inspection, head: int) -> AxesImage:
    weights = found.maps[found.layer, head]
    edge = len(weights) * found.pool - 0.5
    norm, extent = PowerNorm(1 / ROOT, 0, 1), (-0.5, edge, edge, -0.5)
    return panel.imshow(weights.numpy(), cmap=PALETTE, norm=norm, extent=extent, interpolation="nearest")


def _chosen_head(part: SubFigure, found: Inspection, labels: list[str]) -> None:
    panel = part.subplots()
    part.colorbar(_map(panel, found, found.head), ticks=TICKS, format="%g", shrink=0.45, aspect=30, pad=0.015)
    figures = (f"{x.heading}: {x.show(float(found.measures[x.name][found.layer, found.head]))}" for x in MEASURES)
    panel.set(title=f"Layer {found.layer}, head {found.head}\n{'    '.join(figures)}", xlabel="key", ylabel="query")
    if labels:
        size = min(10, 440 / len(labels))
        panel.set_xticks(range(len(labels)), labels, rotation=90, fontsize=size)
        panel.set_yticks(range(len(labels)), labels, fontsize=size)


def _layer(part: SubFigure, found: Inspection) -> None:
    heads = found.maps.shape[1]
    rows = max(round(math.sqrt(heads / 2)), 1)
    grid = part.add_gridspec(rows, math.ceil(heads / rows))
    part.suptitle(f"The heads of layer {found.layer}", fontsize=10)
    for head in range(heads):
        panel = part.add_subplot(grid[head], xticks=[], yticks=[])
        _map(panel, found, head)
        panel.set_title(str(head), color=FAINT, fontsize=8, pad=3)
        panel.spines[:].set_position(("outward", 1))  # or the frame would cover a sink
        if head == found.head:
            panel.spines[:].set(color=MARK, linewidth=1.5)


def _measures(part: SubFigure, found: Inspection) -> None:
    panels = part.subplots(1, len(MEASURES), sharey=True)
    for panel, measure in zip(panels, MEASURES):
        values = found.measures[measure.name]
        known = values[values.isfinite()].tolist() or [0, 1]
        norm = PowerNorm(0.5, min(known), max(known))
        image = panel.imshow(values.numpy(), cmap=PALETTE, norm=norm, aspect="auto", interpolation="nearest")
        shown = PercentFormatter(1, decimals=0) if measure.is_share else None
        part.colorbar(image, location="bottom", ticks=MaxNLocator(3, prune="lower"), format=shown, aspect=14, pad=0.01)
        panel.plot(found.head, found.layer, "o", color=MARK, markersize=4)
        panel.set(title=measure.heading, xlabel="head")
        panel.locator_params(integer=True, min_n_ticks=1)
    panels[0].set_ylabel("layer")


def _fonts(text: str) -> tuple[list[str], dict[int, str]]:
    """Installed fonts that have the letters of `text`, and an escape for each letter that none has."""
    families, lacking = [FONT], _lacking(font_manager.findfont(FONT), set(map(ord, text)))
    # The system is asked, since matplotlib's own list misses fonts that were installed after its first run.
    for path in sorted(font_manager.findSystemFonts(), key=lambda x: ("bold" in x.lower(), x)) if lacking else ():
        with suppress(OSError, RuntimeError, ValueError):  # a damaged font, or one of bitmaps
            if (rest := _lacking(path, lacking)) != lacking:
                font_manager.fontManager.addfont(path)
                families, lacking = [*families, font_manager.get_font(path).family_name], rest
        if not lacking:
            break
    return families, {code: ascii(chr(code))[1:-1] for code in lacking}


def _lacking(path: str, codes: set[int]) -> set[int]:
    return codes - font_manager.get_font(path).get_charmap().keys()
