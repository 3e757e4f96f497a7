"""Patterns as flat lists, which a cache can compare and a `torch.library` operator can take."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from foveate.patterns.base import KINDS, Pattern
from foveate.patterns.tracing import MaskMod


class Flat(NamedTuple):
    words: list[str]  # the structure, in prefix order
    numbers: list[int]
    tensors: list[Tensor]
    functions: list[MaskMod]


def flatten(value: Any) -> Flat:
    """Take apart a pattern, or tuples of patterns, integers, tensors and `None`."""
    flat = Flat([], [], [], [])
    _append(value, flat)
    return flat


def unflatten(structure: list[str], numbers: list[int], tensors: list[Tensor]) -> Any:
    """The reverse, for a value that holds no function."""
    words = iter(structure)
    sources: dict[str, Iterator[Any]] = {"int": iter(numbers), "tensor": iter(tensors)}

    def build(word: str) -> Any:
        if word in KINDS:
            return KINDS[word](*[build(next(words)) for _ in KINDS[word].__match_args__])
        if word == "(":
            return tuple(build(item) for item in iter(words.__next__, ")"))
        return None if word == "none" else next(sources[word])

    return build(next(words))


def _append(value: Any, flat: Flat) -> None:
    if isinstance(value, int):
        flat.words.append("int")
        flat.numbers.append(int(value) if isinstance(value, bool) else value)
    elif isinstance(value, Pattern):
        flat.words.append(type(value).__name__)
        for name in value.__match_args__:
            _append(getattr(value, name), flat)
    elif isinstance(value, tuple):
        flat.words.append("(")
        for item in value:
            _append(item, flat)
        flat.words.append(")")
    elif value is None:
        flat.words.append("none")
    elif isinstance(value, Tensor):
        flat.words.append("tensor")
        flat.tensors.append(value)
    else:
        flat.words.append("function")
        flat.functions.append(value)
