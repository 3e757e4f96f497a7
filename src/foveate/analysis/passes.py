"""One pass of a model over its input, with the time and the memory that it takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor

from foveate import hf
from foveate.analysis.measuring import Stopwatch, peak_bytes, timed
from foveate.hf.heads import SplitModel
from foveate.hf.watching import around_attention
from foveate.methods import Method
from foveate.patterns import Pattern

FEWEST_WARM_LAYERS = 2
LONG_PASS = 2.0  # seconds
REPEATS = 3


class Pass(NamedTuple):
    hidden: Tensor
    seconds: float
    attention_seconds: float
    peak_bytes: int
    repeated: bool  # the times are the median of further passes


class _Warm(Exception):
    """Ends a pass early."""


@contextmanager
def switched(model: SplitModel, method: Pattern | Method) -> Iterator[None]:
    hf.apply(model.model, method)
    try:
        yield
    finally:
        hf.remove(model.model)


def warm_up(model: SplitModel, tokens: Tensor) -> None:
    """Run the first layers at full length, up to one of each kind. That compiles the kernels and shows most faults."""
    kinds = list(getattr(model.model.config.get_text_config(), "layer_types", None) or [])
    layers = max([FEWEST_WARM_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
    calls = count(1)

    def attend(call: Callable[[], Any]) -> Any:
        result = call()
        if next(calls) == layers:
            raise _Warm
        return result

    with around_attention(attend), suppress(_Warm):
        model.hidden_states(tokens)


def measure(model: SplitModel, tokens: Tensor, like: Pass | None = None) -> Pass:
    """Measure a pass, in the same way as the one that it is to be compared with."""
    first: list[tuple[Tensor, float, float]] = []
    peak = peak_bytes(lambda: first.append(_timed_pass(model, tokens)), tokens.device)
    [(hidden, seconds, attention_seconds)] = first
    # A long pass on a CPU is steady at once. A short one is not, and a GPU spends its first in reserving memory.
    repeated = like.repeated if like else tokens.is_cuda or seconds < LONG_PASS
    if repeated:
        seconds, attention_seconds = sorted(_timed_pass(model, tokens)[1:] for _ in range(REPEATS))[REPEATS // 2]
    return Pass(hidden, seconds, attention_seconds, peak, repeated)


def _timed_pass(model: SplitModel, tokens: Tensor) -> tuple[Tensor, float, float]:
    attention = Stopwatch(tokens.device)
    with around_attention(attention.time):
        hidden, seconds = timed(lambda: model.hidden_states(tokens), tokens.device)
    return hidden, seconds, attention.seconds()
