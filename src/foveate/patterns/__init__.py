"""Which keys each query sees: small immutable values that combine with `|` and `&`."""

from foveate.patterns.bands import Causal, Chunks, Sinks, Strided, Window
from foveate.patterns.base import Full, Pattern
from foveate.patterns.blocks import Blocks
from foveate.patterns.marked import Global, Summaries
from foveate.patterns.masks import Mask, Rule
from foveate.patterns.presets import bigbird, longformer, sparse_transformer

__all__ = [
    "Blocks",
    "Causal",
    "Chunks",
    "Full",
    "Global",
    "Mask",
    "Pattern",
    "Rule",
    "Sinks",
    "Strided",
    "Summaries",
    "Window",
    "bigbird",
    "longformer",
    "sparse_transformer",
]
