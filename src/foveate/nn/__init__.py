"""Layers to build models with."""

from foveate.nn.attention import Attention
from foveate.nn.blocks import DecoderBlock, EncoderBlock
from foveate.nn.caching import Cache
from foveate.nn.experts import MixtureOfHeads, balancing_loss
from foveate.nn.global_tokens import Extended, GlobalTokens
from foveate.nn.memory import Memory, MemoryState
from foveate.nn.positions import LearnedPositions, SinusoidalPositions
from foveate.nn.relative import RelativeBuckets, RelativeTable
from foveate.nn.rotary import Rotary

__all__ = [
    "Attention",
    "Cache",
    "DecoderBlock",
    "EncoderBlock",
    "Extended",
    "GlobalTokens",
    "LearnedPositions",
    "Memory",
    "MemoryState",
    "MixtureOfHeads",
    "RelativeBuckets",
    "RelativeTable",
    "Rotary",
    "SinusoidalPositions",
    "balancing_loss",
]
