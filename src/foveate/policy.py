"""A method for each layer of one model, by length, and its file."""

import json
import math
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from foveate.files import reading, replacing
from foveate.methods import ByLength, Method
from foveate.parsing import parse
from foveate.patterns import Pattern

FORMAT = "foveate policy"
VERSION = 1  # files of every earlier version must still open
LONGEST_TEXT = 2**18  # characters
DEEPEST = 16  # objects and lists within each other
MOST_METHODS = 4096  # over all layers and lengths
MOST_WEIGHTS = 2**24  # shared out evenly between those


@dataclass(frozen=True, repr=False)
class Policy:
    """What `foveate tune` finds, for `fv.hf.apply`. Any fault in it raises ValueError.

    Args:
        layers: For each self-attention layer, text for `fv.parse` by the length from which it applies, as in
            `ByLength`: `[{0: "Full()", 2048: "Adaptive(causal=True)"}, ...]`.
        model: What tells the model that it is for from others. Without it, only the number of layers is checked.
        measured: Figures for people to read. They change nothing.
        path: The file that it came from, which names it.
    """

    layers: Sequence[Mapping[int, str]]
    model: Mapping[str, Any] | None = None
    measured: Mapping[str, Any] = field(default_factory=dict)
    path: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.layers, list | tuple) and self.layers and all(map(_is_layer, self.layers))):
            raise ValueError('a policy\'s layers must be a list such as [{"0": "Full()", "512": "Window(511, 0)"}]')
        if self.model is not None and not _is_model(self.model):
            raise ValueError("a policy's model must have a name, an architecture and samples of its weights")
        if not isinstance(self.measured, Mapping):
            raise ValueError("what a policy has measured must be an object")
        self.methods()

    def methods(self) -> list[Pattern | Method]:
        """One for each layer. `fv.hf.apply` takes this list for any model with as many layers."""
        if (count := sum(map(len, self.layers))) > MOST_METHODS:
            raise ValueError(f"a policy may have {MOST_METHODS:,} methods, not {count:,}")
        parsed: dict[str, Pattern | Method] = {}
        methods = []
        for number, layer in enumerate(self.layers):
            try:
                for text in layer.values():
                    if text not in parsed:
                        parsed[text] = parse(text, most_weights=MOST_WEIGHTS // count)
                parts = {length: parsed[text] for length, text in layer.items()}
                methods.append(parts[0] if list(parts) == [0] else ByLength(parts))
            except (ValueError, TypeError) as error:
                raise ValueError(f"layer {number}: {error}") from None
        return methods

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        with reading(path) as file:
            text = file.read(LONGEST_TEXT + 1)
        try:
            return cls(*_fields(text), path=os.fspath(path))
        except ValueError as error:
            raise ValueError(f"cannot use the policy {path}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """The file is replaced whole or not at all."""
        text = self.to_json()
        _fields(text)  # so that no file is written that cannot be read
        with replacing(path) as draft:
            draft.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def from_json(cls, text: str) -> "Policy":
        return cls(*_fields(text))

    def to_json(self) -> str:
        """With one line for each layer."""
        layers = [dict(sorted(layer.items())) for layer in self.layers]
        parts = {"format": FORMAT, "version": VERSION, "layers": layers, "model": self.model, "measured": self.measured}
        return _written(parts)

    def __repr__(self) -> str:
        return f"Policy({len(self.layers)} layers)" if self.path is None else f"Policy({self.path})"


def _fields(text: str) -> tuple[Any, Any, Any]:
    if len(text) >= LONGEST_TEXT:
        raise ValueError(f"a policy must have fewer than {LONGEST_TEXT:,} characters")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text: it holds a NUL character")
    too_deep = ValueError(f"a policy may nest objects and lists {DEEPEST} deep")
    try:
        found = json.loads(text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    except RecursionError:
        raise too_deep from None
    if _is_deeper(found, DEEPEST):
        raise too_deep
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    if type(version := found.get("version")) is not int or version < 1:
        raise ValueError(f"its version must be a whole number from 1, not {reprlib.repr(version)}")
    if version > VERSION:
        raise ValueError(
            f"a newer foveate wrote it in version {reprlib.repr(version)} of the format, and this one reads up to "
            f"{VERSION}: upgrade foveate, or tune again"
        )
    if unknown := found.keys() - {"format", "version", "layers", "model", "measured"}:
        raise ValueError(f"it has the unknown key {reprlib.repr(min(unknown))}")
    layers = found.get("layers")
    if isinstance(layers, list):
        layers = [{_length(key): x[key] for key in x} if isinstance(x, dict) else x for x in layers]
    return layers, found.get("model"), found.get("measured", {})


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"a key is given twice among {reprlib.repr([key for key, _ in pairs])}")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"its numbers must be finite, unlike {reprlib.repr(text)}")
    return number


def _length(key: str) -> int:
    if not re.fullmatch("0|[1-9][0-9]{0,9}", key):
        raise ValueError(f'a layer\'s keys must be lengths such as "0" and "4096", not {reprlib.repr(key)}')
    return int(key)


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return depth == 0 or any(_is_deeper(x, depth - 1) for x in (value.values() if isinstance(value, dict) else value))


def _is_layer(layer: Any) -> bool:
    return isinstance(layer, Mapping) and all(type(key) is int and isinstance(layer[key], str) for key in layer)


def _is_model(model: Any) -> bool:
    match model:
        case {"name": str(), "architecture": {}, "weights": [*samples]}:
            return all(map(_is_sample, samples))
    return False


def _is_sample(sample: Any) -> bool:
    match sample:
        case {"layer": int(), "shape": [int(), int()], "first": [*values]}:
            # Other writers of JSON drop a fraction of zero.
            return all(isinstance(x, int | float) and abs(x) < 2**128 for x in values)
    return False


def _written(value: Any, indent: str = "") -> str:
    """JSON in which only what holds objects takes more than one line."""
    inner = indent + "  "
    if isinstance(value, Mapping) and (not indent or any(isinstance(x, Mapping) for x in value.values())):
        lines, ends = [f"{json.dumps(str(key))}: {_written(x, inner)}" for key, x in value.items()], "{}"
    elif isinstance(value, list | tuple) and any(isinstance(x, Mapping) for x in value):
        lines, ends = [_written(x, inner) for x in value], "[]"
    else:
        return json.dumps(value)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"
