"""An inspection as one HTML page, which needs nothing else."""

import base64
import html
import json
import zlib
from importlib.resources import files
from string import Template

import torch

from foveate.analysis.inspecting.inspection import CAUTION, COLOURS, MEASURES, MISSING_COLOUR, ROOT, TICKS, Inspection

LEVELS = 254  # the next byte marks a weight that is not finite


def render(found: Inspection) -> str:
    levels = found.maps.clamp(max=1).pow_(1 / ROOT).mul_(LEVELS).round_().nan_to_num_(LEVELS + 1).to(torch.uint8)
    measures = [
        measure._asdict()
        | {"shown": list(map(measure.show, values.tolist())), "values": values.nan_to_num(-1).tolist()}
        for measure, values in ((x, found.measures[x.name].flatten().double().round(decimals=5)) for x in MEASURES)
    ]
    data = {name: getattr(found, name) for name in ("tokens", "pool", "layer", "head")} | {
        "shape": found.maps.shape,
        "labels": found.legible_labels(),
        "measures": measures,
        "scale": {"colours": COLOURS, "missing": MISSING_COLOUR, "root": ROOT, "levels": LEVELS, "ticks": TICKS},
        "maps": base64.b64encode(zlib.compress(levels.numpy().tobytes())).decode(),
    }
    words = {"title": found.title(), "basis": found.basis(), "cell": found.cell(), "alarm": found.alarm() or ""}
    return Template(_read("page.html")).substitute(
        {name: html.escape(text) for name, text in words.items()},
        caution=CAUTION,
        style=_read("page.css"),
        script=_read("page.js"),
        # With no "<", no token can end the element or open a comment.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    return files("foveate.analysis.inspecting").joinpath(name).read_text(encoding="utf-8")
