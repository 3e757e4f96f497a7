"""StreamingLLM: tokens numbered within the cache, so that a model meets no distance that it was not trained on.

Rotary attention knows only distances, and within the window those are the text's. So keys stay as they were stored,
and the sinks come nearer because they are read by a query that is turned back by the number of tokens dropped.
"""

from foveate.cache.decoders import PatternDecoder
from foveate.cache.reading import Reading
from foveate.functional import merge
from foveate.hf.rotary import Rotary, Turn
from foveate.hf.serving import Served
from foveate.methods.base import Result
from foveate.patterns import Causal, Chunks, Full, Pattern, Sinks, Window
from foveate.patterns.bands import From
from foveate.patterns.base import Union


class Streaming(PatternDecoder):
    def __init__(self, pattern: Pattern, sinks: int, last: int, rotary: Rotary) -> None:
        """`last` is a query's position within a full cache."""
        super().__init__(pattern)
        self.sinks, self.window = self.method & Sinks(sinks), self.method & From(sinks)
        self.last, self.rotary = last, rotary

    def attend(self, reading: Reading) -> Result:
        call = reading.call._replace(needs_lse=True)
        turn = reading.step.once((self, call.q.device), lambda: self._turn(reading))
        if turn is None:
            return super().attend(reading)
        turned = call._replace(q=turn(call.q), scoring=call.scoring._replace(sink_logits=None))
        parts = reading._replace(call=turned).softmax(self.sinks), reading._replace(call=call).softmax(self.window)
        return merge(*parts)  # type: ignore[arg-type]

    def _turn(self, reading: Reading) -> Turn | None:
        dropped = (reading.step.positions - self.last).clamp_(min=0)
        return self.rotary.turn(self.rotary.angles(-dropped), reading.call.q) if dropped.any() else None


def renumbered(layer: Served, rotary: Rotary | None) -> PatternDecoder:
    """What serves a layer when its method, and the model's own window, go by positions within the cache."""
    method, own = layer.method, layer.own
    bare = method.replace(lambda x: Full() if isinstance(x, Causal) else x) if isinstance(method, Pattern) else None
    terms = bare.parts if isinstance(bare, Union) else [own if isinstance(bare, Full) else bare]
    windows = [x.before for x in terms if isinstance(x, Window) and x.dilation == 1]
    counts = [x.count for x in terms if isinstance(x, Sinks)]
    if not windows or len(windows) + len(counts) < len(terms) or isinstance(own, Chunks):
        within = f" within {own!r}" if isinstance(own, Chunks) else ""
        raise ValueError(
            "positions='cache' needs a window in every layer, with or without sinks, as in "
            f"fv.hf.apply(model, fv.Sinks(4) | fv.Window(1023, 0)), but one has {method!r}{within}"
        )
    assert isinstance(method, Pattern)
    sinks = max(counts, default=0)
    last = sinks + max(windows)
    # The model's own window reaches these sinks from the last position, so it always will.
    first = max(last - own.before, 0) if isinstance(own, Window) else 0
    if first >= sinks:
        return PatternDecoder(method & own)
    pattern = method & (own | (Sinks(sinks) & From(first)))
    return PatternDecoder(pattern) if rotary is None else Streaming(pattern, sinks, last, rotary)
