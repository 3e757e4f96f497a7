"""What `inspect` finds, and the words and colours that its page, picture and table share."""

import html
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from foveate.analysis.labels import one_line
from foveate.files import check_writable, replacing
from foveate.patterns.base import whole_number

FORMATS = (".html", ".png")
CAUTION = "Attention weights are not explanations: they show where a head reads, not why the model answers."
COLOURS = ("#ffffff", "#d9ecf5", "#86c3dd", "#3a86c4", "#27479b", "#17153f")
MISSING_COLOUR = "#f0a39b"
ROOT = 3  # a map's colour follows this root of the weight, or a sink would hide all else
TICKS = (0, 0.01, 0.1, 0.3, 1)


class Measure(NamedTuple):
    name: str
    heading: str
    meaning: str
    is_share: bool = True

    def show(self, value: float) -> str:
        return "n/a" if not math.isfinite(value) else f"{value:.1%}" if self.is_share else f"{value:,.1f}"


MEASURES = (
    Measure("keys_90", "keys for 90%", "The share of keys that holds 90% of a query's weight"),
    Measure("keys_99", "keys for 99%", "The share of keys that holds 99% of a query's weight"),
    Measure("distance", "distance", "The mean distance from a query to the keys that it reads, in tokens", False),
    Measure("sink", "sink mass", "The weight on the first token, and on a sink logit if there is one"),
)


@dataclass(frozen=True, eq=False)
class Inspection:
    """A model's attention on one text. A figure is NaN where the weights that it comes from are not finite."""

    model: str
    text: str
    method: str | None
    tokens: int
    rows: int  # the queries weighed. With fewer than `tokens`, maps and measures are estimates.
    pool: int  # tokens on a side of a map's cell
    labels: list[str] = field(repr=False)  # each cell's token, or its first few
    maps: Tensor = field(repr=False)  # (layers, heads, cells, cells) what a cell's mean query gives to all of its keys
    measures: dict[str, Tensor] = field(repr=False)  # (layers, heads) by the names in MEASURES
    not_finite_layer: int | None  # the first whose output is not finite
    not_finite_module: str | None  # its path in the model
    layer: int = 0  # with `head`, the map that is drawn first
    head: int = 0

    def at(self, layer: int | None, head: int = 0) -> "Inspection":
        """The same, showing another head first. The default layer is the middle one of those that are finite."""
        check_place(layer, head, *self.maps.shape[:2])
        finite = len(self.maps) if self.not_finite_layer is None else self.not_finite_layer
        return replace(self, layer=finite // 2 if layer is None else int(layer), head=int(head))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained `.html` page, or a `.png` picture."""
        from foveate.analysis.inspecting import page, picture

        check_writable(path, FORMATS)
        with replacing(path) as draft:
            if Path(path).suffix.lower() == ".png":
                picture.draw(self, draft)
            else:
                draft.write_text(page.render(self), encoding="utf-8")

    def _repr_html_(self) -> str:
        from foveate.analysis.inspecting import page

        frame = 'sandbox="allow-scripts" title="Attention" style="width: 100%; height: 980px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(page.render(self))}"></iframe>'

    def figures(self) -> dict[str, Any]:
        """What `foveate inspect --json` prints."""
        names = "model", "text", "method", "tokens", "rows", "not_finite_layer", "not_finite_module"
        return {name: getattr(self, name) for name in names} | {name: x.tolist() for name, x in self.measures.items()}

    def title(self) -> str:
        method = f", with {self.method}" if self.method else ""
        return one_line(f"{self.model} on {self.tokens:,} token{'s' * (self.tokens != 1)} of {self.text}{method}")

    def basis(self) -> str:
        if self.rows == self.tokens:
            return "Every query is weighed."
        return f"Estimated from {self.rows:,} queries spread evenly over the text, each weighed against every key."

    def cell(self) -> str:
        if self.pool == 1:
            return "Each cell is the weight that a query (row) gives to a key (column)."
        return f"Each cell is the weight that {self.pool:,} keys (column) get from the mean of as many queries (row)."

    def alarm(self) -> str | None:
        if self.not_finite_layer is None:
            return None
        return f"Layer {self.not_finite_layer} ({self.not_finite_module}) is the first whose output is not finite."

    def legible_labels(self) -> list[str]:
        """On one line, with a sign for a line's end and for a token that is only spaces."""
        return [one_line(label.replace("\n", "↵")) or "␣" for label in self.labels]


def check_place(layer: int | None, head: int, layers: int, heads: int) -> None:
    for name, index, count in ("layer", 0 if layer is None else layer, layers), ("head", head, heads):
        if whole_number(index, f"the {name}", 0) >= count:
            raise ValueError(f"there is no {name} {index}: the model's {name}s are 0 to {count - 1}")
