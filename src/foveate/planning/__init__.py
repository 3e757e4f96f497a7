"""From a pattern and a call's padding and documents to a plan: tensors that tell a kernel which keys to visit."""

from foveate.patterns.tokens import Shape
from foveate.planning.cache import plan_for
from foveate.planning.packing import Packing
from foveate.planning.plan import TILE, ListedPass, Pass, PickedPass, Plan, RangePass
from foveate.planning.templates import template_for

__all__ = [
    "TILE", "ListedPass", "Packing", "Pass", "PickedPass", "Plan", "RangePass", "Shape", "plan_for", "template_for",
]  # fmt: skip
