"""Methods that learn which blocks of keys to attend to."""

from foveate.methods.learned.layout import LearnedBlocks
from foveate.methods.learned.router import Router

__all__ = ["LearnedBlocks", "Router"]
