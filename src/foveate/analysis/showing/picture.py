"""Drawings side by side in a file."""

import math
import os
import textwrap
from collections.abc import Sequence

import matplotlib
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from foveate.analysis.labels import one_line
from foveate.analysis.plotting import FORMATS, METHOD_COLOUR
from foveate.analysis.showing import Drawing, Sight
from foveate.analysis.showing.grids import laid_flat
from foveate.files import check_writable, replacing

HIDDEN, SUMMARISED, QUERY = "#f1f3f4", "#f3cf9b", "#d1352b"
FAINTEST = 0.25  # a single pair must show in a cell of millions
ACROSS = 4
GRID_CELLS = 256


@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 8})
def draw(drawings: Sequence[Drawing], path: str | os.PathLike[str]) -> None:
    """Write a .png, .svg or .pdf with a panel for each drawing, and a second for each grid."""
    check_writable(path, FORMATS)
    if not (count := sum(1 + (one.sight is not None) for one in drawings)):
        raise ValueError("there is nothing to draw")
    across = min(count, ACROSS)
    down, side = math.ceil(count / across), 4.5 if count <= 2 else 2.9
    figure = Figure(figsize=(side * across, (side + 0.6) * down + 0.6))
    figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.08)
    panels = (figure.add_subplot(down, across, number + 1) for number in range(count))
    for one in drawings:
        _draw_pairs(next(panels), one, int(side * 14))
        if one.sight is not None:
            _draw_sight(next(panels), one.sight)
    notes = ["Queries go down and keys across. A paler cell has fewer of its pairs."]
    notes += ["Orange keys come through a state or a summary."] * any(one.summarised.any() for one in drawings)
    notes += [f"Computed by {name}." for name in dict.fromkeys(one.backend for one in drawings) if name]
    figure.supxlabel(textwrap.fill(" ".join(notes), int(side * across * 17)), fontsize=7.5, color="#555555")
    with replacing(path) as draft:
        figure.savefig(draft, dpi=150)


def _draw_pairs(panel: Axes, drawing: Drawing, letters: int) -> None:
    image, tokens = torch.tensor(to_rgb(HIDDEN)), drawing.tokens
    for shares, colour in [(drawing.summarised, SUMMARISED), (drawing.exact, METHOD_COLOUR)]:
        strength = (FAINTEST + (1 - FAINTEST) * shares.float()) * (shares > 0)
        image = image.lerp(torch.tensor(to_rgb(colour)), strength[..., None])
    panel.imshow(image.numpy(), interpolation="none", extent=(0, tokens, tokens, 0))
    title = textwrap.fill(one_line(drawing.method), letters, max_lines=2)
    panel.set_title(title, fontsize=8, fontweight="bold")
    _finish(panel, "\n".join(drawing.captions()))


def _draw_sight(panel: Axes, sight: Sight) -> None:
    codes, caption = laid_flat(sight, GRID_CELLS)
    colours = torch.tensor([to_rgb(colour) for colour in ("white", HIDDEN, METHOD_COLOUR, QUERY)])
    panel.imshow(colours[codes].numpy(), interpolation="none")
    panel.set_title("and one query on its grid", fontsize=8)
    _finish(panel, textwrap.fill(caption, 44))


def _finish(panel: Axes, caption: str) -> None:
    """With no frame, which would hide the first keys."""
    panel.set(xticks=[], yticks=[], xlabel=caption, frame_on=False)
