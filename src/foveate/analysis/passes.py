"""One pass of a model over its input, with the time and the memory that it takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import hf
from foveate.analysis.measuring import Stopwatch, peak_bytes, timed
from foveate.hf.decoding import Resumed, Taped
from foveate.hf.heads import SplitModel
from foveate.hf.watching import around_attention
from foveate.methods import Method
from foveate.patterns import Pattern
from foveate.policy import Policy

FEWEST_WARM_LAYERS = 2
LONG_PASS = 2.0  # seconds
REPEATS = 3
DECODED_TOKENS = 12

Switch = Pattern | Method | Policy


class Pass(NamedTuple):
    hidden: Tensor
    seconds: float
    attention_seconds: float
    peak_bytes: int
    repeated: bool  # the times are the median of further passes
    density: float
    decoding_speed: float | None = None
    cache_bytes: int | None = None


class _Warm(Exception):
    """Ends a pass early."""


@contextmanager
def switched(model: SplitModel, method: Switch) -> Iterator[None]:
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


def measure(model: SplitModel, tokens: Tensor, like: Pass | None = None, *, decodes: bool = False) -> Pass:
    """Measure the model's own pass, or a method's in the same way as that one."""
    first: list[tuple[Tensor, float, float]] = []
    tape: list[Taped] | None = [] if decodes else None
    peak = peak_bytes(lambda: first.append(timed_pass(model, tokens, tape)), tokens.device)
    [(hidden, seconds, attention_seconds)] = first
    repeated = like.repeated if like else needs_repeats(tokens, seconds)
    if repeated:
        seconds, attention_seconds = median_times(model, tokens)
    run = Pass(hidden, seconds, attention_seconds, peak, repeated, hf.density(model.model) if like else 1.0)
    # A cache that does not fit must not cost the other figures.
    with suppress(torch.OutOfMemoryError):
        if tape:
            # The input's own last tokens, since a model may have no position beyond them.
            resumed = Resumed(model.model, tape, len(tokens) - DECODED_TOKENS)
            tape.clear()
            times = [timed(partial(resumed.step, token), tokens.device)[1] for token in tokens[-DECODED_TOKENS:]]
            return run._replace(decoding_speed=1 / median(times), cache_bytes=resumed.nbytes)
    return run


def needs_repeats(tokens: Tensor, seconds: float) -> bool:
    """A long pass on a CPU is steady at once. A short one is not, and a GPU spends its first in reserving memory."""
    return tokens.is_cuda or seconds < LONG_PASS


def median_times(model: SplitModel, tokens: Tensor) -> tuple[float, float]:
    return sorted(timed_pass(model, tokens)[1:] for _ in range(REPEATS))[REPEATS // 2]


def timed_pass(model: SplitModel, tokens: Tensor, tape: list[Taped] | None = None) -> tuple[Tensor, float, float]:
    """The last hidden states, the seconds of the pass, and those of its attention calls."""
    attention, taping = Stopwatch(tokens.device), Stopwatch(tokens.device)

    def attend(call: partial[Any]) -> Any:
        if tape is not None:
            tape.append(taping.time(partial(Taped.of, call)))
        return attention.time(call)

    with around_attention(attend):
        hidden, seconds = timed(lambda: model.hidden_states(tokens), tokens.device)
    return hidden, seconds - taping.seconds(), attention.seconds()
