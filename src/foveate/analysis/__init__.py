"""Measurements of methods: their time, their memory and what they do to a model."""

from foveate.analysis.bench.calibrating import calibrate
from foveate.analysis.comparing import compare
from foveate.analysis.inspecting import Inspection, inspect
from foveate.analysis.results import Comparison, Row
from foveate.analysis.showing import Drawing, show
from foveate.analysis.sizing import Sizing, memory
from foveate.analysis.tuning import tune

__all__ = [
    "Comparison",
    "Drawing",
    "Inspection",
    "Row",
    "Sizing",
    "calibrate",
    "compare",
    "inspect",
    "memory",
    "show",
    "tune",
]
