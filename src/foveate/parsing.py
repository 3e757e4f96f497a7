"""Methods from text. The text is parsed and walked, never evaluated."""

import ast
import difflib
import inspect
import operator
import reprlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from foveate import patterns
from foveate.patterns import Pattern

LONGEST_TEXT = 2**20  # characters
MOST_METHODS = 256


def _from_lists(kind: Callable[..., Pattern]) -> Callable[..., Pattern]:
    """Text has no tensors, so nested lists stand in for a pattern's table."""

    def build(*args: Any, **kwargs: Any) -> Pattern:
        return kind(*map(as_table, args), **{name: as_table(value) for name, value in kwargs.items()})

    def as_table(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        with suppress(ValueError, TypeError, RuntimeError, OverflowError):
            if (((table := torch.tensor(value)) == 0) | (table == 1)).all():
                return table.bool()
        raise TypeError("a table is nested lists of equal lengths, which hold 0 and 1, or True and False")

    build.__signature__ = inspect.signature(kind)  # type: ignore[attr-defined]
    return build


_BUILDERS: dict[str, Callable[..., Pattern]] = {
    name: getattr(patterns, name) for name in patterns.__all__ if name not in ("Pattern", "Rule")
} | {"Blocks": _from_lists(patterns.Blocks), "Mask": _from_lists(patterns.Mask)}
_JOINS = {ast.BitOr: operator.or_, ast.BitAnd: operator.and_}


def parse(text: str) -> Pattern:
    """Build a method from text such as `"Causal() & (Sinks(4) | Window(511, 0))"`. Arguments must be literals."""
    if not isinstance(text, str):
        raise TypeError(f"parse takes text, not {type(text).__name__}")
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"a method's text may have {LONGEST_TEXT:,} characters, not {len(text):,}")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"cannot read the method {_quoted(text)}: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise ValueError(f"cannot read the method {_quoted(text)}: it is nested too deeply") from None
    if sum(isinstance(node, ast.BinOp | ast.UnaryOp | ast.Attribute) for node in ast.walk(tree)) >= MOST_METHODS:
        raise ValueError(f"a method's text may combine {MOST_METHODS} methods at most")
    return _build(tree, text.strip())


def _build(node: ast.expr, text: str) -> Pattern:
    if isinstance(node, ast.BinOp) and type(node.op) in _JOINS:
        return _JOINS[type(node.op)](_build(node.left, text), _build(node.right, text))
    if isinstance(node, ast.BoolOp):
        raise ValueError("combine methods with `|` and `&`, not `or` and `and`")
    callee = node.func if isinstance(node, ast.Call) else node
    if isinstance(callee, ast.Attribute) and isinstance(callee.value, ast.Name) and callee.value.id == "fv":
        name = callee.attr
    elif isinstance(callee, ast.Name):
        name = callee.id
    else:
        raise ValueError(f"expected a method such as Window(511, 0), not {_quoted(ast.get_source_segment(text, node))}")
    if name not in _BUILDERS:
        close = difflib.get_close_matches(name.lower(), lowered := {known.lower(): known for known in _BUILDERS}, 1)
        advice = f"did you mean {lowered[close[0]]}?" if close else f"choose from {', '.join(_BUILDERS)}"
        raise ValueError(f"unknown method {_quoted(name)}: {advice}")
    signature = inspect.signature(_BUILDERS[name])
    usage = f"{name}({', '.join(str(x.replace(annotation=x.empty)) for x in signature.parameters.values())})"
    if not isinstance(node, ast.Call):
        raise ValueError(f"{name} needs brackets: write {usage}")
    try:
        args = [ast.literal_eval(arg) for arg in node.args]
        kwargs = {keyword.arg or "**": ast.literal_eval(keyword.value) for keyword in node.keywords}
    except (ValueError, TypeError):
        raise ValueError(f"the arguments of {name} must be literal numbers, strings or lists") from None
    if len(kwargs) < len(node.keywords):
        raise ValueError(f"{usage}: an argument is given twice")
    try:
        signature.bind(*args, **kwargs)
        return _BUILDERS[name](*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"{usage}: {error}") from None


def _quoted(text: str | None) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = 80
    return shortener.repr(text)
