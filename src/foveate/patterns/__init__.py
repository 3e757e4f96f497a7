"""Which keys each query sees: small immutable values that combine with `|` and `&`."""

from foveate.patterns.bands import Causal, Chunks, Sinks, Window
from foveate.patterns.base import Full, Pattern, Strided
from foveate.patterns.blocks import Blocks
from foveate.patterns.grids import Axial, Neighborhood, Swin
from foveate.patterns.marked import Global, Summaries
from foveate.patterns.masks import Mask, Rule
from foveate.patterns.presets import bigbird, longformer, sparse_transformer

__all__ = [
    "Axial",
    "Blocks",
    "Causal",
    "Chunks",
    "Full",
    "Global",
    "Mask",
    "Neighborhood",
    "Pattern",
    "Rule",
    "Sinks",
    "Strided",
    "Summaries",
    "Swin",
    "Window",
    "bigbird",
    "longformer",
    "sparse_transformer",
]
