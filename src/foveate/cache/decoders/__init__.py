"""How each method runs against a cache, and which pages it still needs."""

from collections.abc import Callable
from typing import Any

from foveate import methods
from foveate.cache.decoders.adaptive import AdaptiveDecoder
from foveate.cache.decoders.base import CAUSAL, Decoder, PatternDecoder
from foveate.cache.decoders.blocks import LayoutDecoder, PooledDecoder, RouterDecoder
from foveate.cache.decoders.bucketed import BucketDecoder
from foveate.cache.decoders.hybrids import ByLengthDecoder, MixDecoder
from foveate.cache.decoders.linear import LinearDecoder
from foveate.methods import Method
from foveate.patterns import Pattern

__all__ = ["Decoder", "PatternDecoder", "decoder_for"]

# By exact type, since a subclass may compute anything.
DECODERS: dict[type[Method], Callable[[Any], Decoder]] = {
    methods.Linear: LinearDecoder,
    methods.Performer: LinearDecoder,
    methods.LocalLinear: lambda method: LinearDecoder(method, method.window),
    methods.Pooled: PooledDecoder,
    methods.Router: RouterDecoder,
    methods.LearnedBlocks: LayoutDecoder,
    methods.LSH: BucketDecoder,
    methods.Routing: BucketDecoder,
    methods.Adaptive: AdaptiveDecoder,
    methods.Mix: lambda method: MixDecoder(method, decoder_for),
    methods.ByLength: lambda method: ByLengthDecoder(method, decoder_for),
}


def decoder_for(method: Pattern | Method) -> Decoder:
    if isinstance(method, Pattern):
        return PatternDecoder(method)
    if not method.is_causal(CAUSAL):
        raise ValueError(f"{method!r} is not causal, so it cannot use a cache")
    return DECODERS.get(type(method), Decoder)(method)
