"""Measurements of methods: their time, their memory and what they do to a model."""

from foveate.analysis.comparing import compare
from foveate.analysis.results import Comparison, Row

__all__ = ["Comparison", "Row", "compare"]
