"""The memory of a cache under each method, and the longest context that fits a budget."""

import os
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch

from foveate.cache.footprint import Footprint, Form
from foveate.cache.paged import DTYPES
from foveate.engine.arguments import LARGEST_HEAD, LONGEST
from foveate.methods import Method
from foveate.parsing import parse
from foveate.patterns import Full, Pattern
from foveate.patterns.base import whole_number
from foveate.policy import Policy

DEFAULT_TOKENS = 8192
MOST_LAYERS = MOST_HEADS = 1024
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in [("b", 1000), ("ib", 1024)]
}
Layers = list[tuple[Form, Pattern]]  # each with its own window or chunks


@dataclass(frozen=True)
class Size:
    method: str
    nbytes: int  # what `fv.hf.Cache.nbytes` is once it has read the tokens
    peak_bytes: int  # the most at any length up to theirs
    longest: int | None  # the most tokens of each sequence whose peak fits the budget, if there is one
    unlimited: bool  # it fits the budget, and has stopped growing


@dataclass(frozen=True)
class Sizing:
    model: str | None
    layers: int
    tokens: int
    batch: int
    dtype: str
    budget: int | None
    model_tokens: int | None  # the positions that the model's config states
    results: list[Size]  # full attention, or the model's own, and then the methods


def memory(
    model: str | os.PathLike[str] | None = None,
    methods: Sequence[str | Pattern | Method | Policy] = (),
    *,
    layers: int | None = None,
    kv_heads: int | None = None,
    head_size: int | None = None,
    heads: int | None = None,
    tokens: int = DEFAULT_TOKENS,
    batch: int = 1,
    dtype: str | None = None,
    budget: int | str | None = None,
) -> Sizing:
    """Size `fv.hf.Cache` with no weights, for a model's config or for `layers`, `kv_heads` and `head_size`.

    Args:
        model: A hub name or a folder.
        methods: Each is placed as `fv.hf.apply` places it.
        heads: Of the queries, which only methods with a part for each head need. By default `kv_heads`.
        tokens: In each of `batch` sequences.
        dtype: The model's, or `"int8"` for the cache alone. By default the config's, and with no model float16.
        budget: Bytes, or text such as `"8GiB"`.
    """
    if tokens > LONGEST:
        raise ValueError(f"a cache takes {LONGEST:,} tokens in a sequence, not {tokens:,}")
    tokens, batch = whole_number(tokens, "tokens", 1), _within(batch, "batch", LONGEST)
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"the dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    room = None if budget is None else _bytes(str(budget))
    listed = [methods] if isinstance(methods, str | Pattern | Method | Policy) else methods
    named = [(one, parse(one)) if isinstance(one, str) else (repr(one), one) for one in listed]

    if model is None:
        found, own_dtype, model_tokens = _described(layers, kv_heads, head_size, heads), torch.float16, None
    elif (layers, kv_heads, head_size, heads) != (None,) * 4:
        raise ValueError("give a model, or the numbers of layers and heads and their size, but not both")
    else:
        model = os.fspath(model)
        found, own_dtype, model_tokens = _configured(model, [one for one in listed if isinstance(one, Policy)])
    stored = own_dtype if dtype is None else DTYPES[dtype]
    dtypes = own_dtype if stored == torch.int8 else stored, stored

    first = "full attention" if all(isinstance(own, Full) for _, own in found) else "the model's own"
    rows = [(name, _footprints(method, found, *dtypes)) for name, method in [(first, Full()), *named]]
    results = [_size(name, footprints, tokens, batch, room) for name, footprints in rows]
    return Sizing(model, len(found), tokens, batch, str(stored).removeprefix("torch."), room, model_tokens, results)


def _described(layers: int | None, kv_heads: int | None, head_size: int | None, heads: int | None) -> Layers:
    if layers is None or kv_heads is None or head_size is None:
        raise ValueError("give a model, or all three of --layers, --kv-heads and --head-size")
    kv_heads, size = _within(kv_heads, "key heads", MOST_HEADS), _within(head_size, "the head size", LARGEST_HEAD)
    form = Form(kv_heads if heads is None else _within(heads, "heads", MOST_HEADS), kv_heads, size, size)
    return [(form, Full())] * _within(layers, "layers", MOST_LAYERS)


def _configured(name: str, policies: list[Policy]) -> tuple[Layers, torch.dtype, int | None]:
    from foveate.hf.forms import layer_forms
    from foveate.hf.identity import check_made_for
    from foveate.hf.loading import outline_of

    outline, *_ = outline_of(name)
    for policy in policies:
        check_made_for(policy, outline)
    most = getattr(outline.config.get_text_config(), "max_position_embeddings", None)
    return layer_forms(outline), outline.dtype, most


def _footprints(
    choice: Pattern | Method | Policy, layers: Layers, dtype: torch.dtype, stored: torch.dtype
) -> dict[Footprint, int]:
    """Each kind of layer, and how many there are."""
    methods = choice.methods() if isinstance(choice, Policy) else [choice] * len(layers)
    if len(methods) != len(layers):
        raise ValueError(f"{choice!r} is for {len(methods)} layers, not {len(layers)}")
    placed = Counter(
        (method & own if isinstance(method, Pattern) else method if isinstance(own, Full) else own, form)
        for method, (form, own) in zip(methods, layers)
    )
    return {Footprint(method, form, dtype, stored): count for (method, form), count in placed.items()}


def _size(name: str, footprints: dict[Footprint, int], tokens: int, batch: int, budget: int | None) -> Size:
    def peak(length: int) -> int:
        return batch * sum(count * one.peak(length) for one, count in footprints.items())

    if tokens > (most := min(one.longest for one in footprints)):
        raise ValueError(f"{name} has a layout for {most:,} tokens, not {tokens:,}")
    nbytes = batch * sum(count * one.nbytes(tokens) for one, count in footprints.items())
    if budget is None:
        return Size(name, nbytes, peak(tokens), None, False)
    # From below, since a longer sequence may take longer to count.
    stop = 1
    while stop < most and peak(stop) <= budget:
        stop = min(2 * stop, most)
    longest = bisect_right(range(stop + 1), budget, stop // 2 + 1, key=peak) - 1
    return Size(name, nbytes, peak(tokens), longest, longest == LONGEST and peak(LONGEST // 2) == peak(LONGEST))


def _within(value: int, name: str, most: int) -> int:
    if (number := whole_number(value, name, 1)) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value:,}")
    return number


def _bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f"a budget is a number of bytes, or a size such as 8GiB, 1.5GB or 512MiB, not {text!r}")
    return int(Fraction(match[1]) * _UNITS[match[2]])
