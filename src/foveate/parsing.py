"""Methods from text. The text is parsed and walked, never evaluated."""

import ast
import difflib
import inspect
import operator
import reprlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from foveate import features, methods, patterns
from foveate.methods import Method
from foveate.patterns import Pattern

LONGEST_TEXT = 2**20  # characters
MOST_METHODS = 256
DEEPEST = 16  # methods within methods
MOST_WEIGHTS = 2**26  # of all methods in a text together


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


_PATTERNS = {name: getattr(patterns, name) for name in patterns.__all__ if name not in ("Pattern", "Rule")}
_PATTERNS |= {"Blocks": _from_lists(patterns.Blocks), "Mask": _from_lists(patterns.Mask)}
_FEATURES = {name: getattr(features, name) for name in features.__all__}
_BUILDERS = _PATTERNS | {name: getattr(methods, name) for name in methods.__all__ if name != "Method"} | _FEATURES
_PREFIXES = {"": _BUILDERS, "fv": _BUILDERS, "features": _FEATURES, "fv.features": _FEATURES}
_JOINS = {ast.BitOr: operator.or_, ast.BitAnd: operator.and_}


def parse(text: str, *, most_weights: int = MOST_WEIGHTS) -> Pattern | Method:
    """Build a method from text such as `"Causal() & (Sinks(4) | Window(511, 0))"` or `"Linear(Exp(64), causal=True)"`.

    Arguments are literals, or the methods and feature maps within a method. Weights are made on the CPU, from a
    fixed seed, and there may be `most_weights` of them.
    """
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
    kinds = [type(node) for node in ast.walk(tree)]
    if max(kinds.count(ast.Call), 1 + kinds.count(ast.BinOp) + kinds.count(ast.UnaryOp)) > MOST_METHODS:
        raise ValueError(f"a method's text may combine {MOST_METHODS} methods at most")
    with torch.device("cpu"), _FreshWeights(most_weights):
        method = _build(tree, text.strip(), 0)
    if not isinstance(method, Pattern | Method):
        raise ValueError(f"{method!r} is a feature map, not a method: write Linear({method!r}, causal=...)")
    return method


def _build(node: ast.expr, text: str, depth: int) -> Any:
    if depth > DEEPEST:
        raise ValueError(f"a method's text may nest methods {DEEPEST} deep at most")
    if isinstance(node, ast.BinOp) and type(node.op) in _JOINS:
        sides = _build(node.left, text, depth), _build(node.right, text, depth)
        try:
            return _JOINS[type(node.op)](*sides)
        except TypeError as error:
            raise ValueError(str(error)) from None
    if isinstance(node, ast.BoolOp):
        raise ValueError("combine methods with `|` and `&`, not `or` and `and`")
    name = _name(node, text)
    signature = inspect.signature(_BUILDERS[name])
    usage = f"{name}({', '.join(str(x.replace(annotation=x.empty)) for x in signature.parameters.values())})"
    if not isinstance(node, ast.Call):
        raise ValueError(f"{name} needs brackets: write {usage}")
    args = [_argument(arg, name, text, depth) for arg in node.args]
    kwargs = {keyword.arg or "**": _argument(keyword.value, name, text, depth) for keyword in node.keywords}
    if len(kwargs) < len(node.keywords):
        raise ValueError(f"{usage}: an argument is given twice")
    try:
        signature.bind(*args, **kwargs)
        return _BUILDERS[name](*args, **kwargs)
    except (TypeError, OverflowError, RuntimeError) as error:  # the last two: absurd sizes
        raise ValueError(f"{usage}: {error}") from None


def _name(node: ast.expr, text: str) -> str:
    """The builder that a call names."""
    callee, words = node.func if isinstance(node, ast.Call) else node, []
    while isinstance(callee, ast.Attribute):
        words.append(callee.attr)
        callee = callee.value
    prefix, _, name = ".".join([getattr(callee, "id", ""), *reversed(words)]).rpartition(".")
    if not isinstance(callee, ast.Name) or prefix not in _PREFIXES:
        raise ValueError(f"expected a method such as Window(511, 0), not {_quoted(ast.get_source_segment(text, node))}")
    if name not in (known := _PREFIXES[prefix]):
        close = difflib.get_close_matches(name.lower(), lowered := {one.lower(): one for one in known}, 1)
        advice = f"did you mean {lowered[close[0]]}?" if close else f"choose from {', '.join(known)}"
        raise ValueError(f"unknown method {_quoted(name)}: {advice}")
    return name


def _argument(node: ast.expr, owner: str, text: str, depth: int) -> Any:
    if owner in _PATTERNS or not isinstance(
        node, ast.Dict | ast.Call | ast.BinOp | ast.BoolOp | ast.Name | ast.Attribute
    ):
        return _literal(node, owner)
    if not isinstance(node, ast.Dict):
        return _build(node, text, depth + 1)
    keys = [_literal(key, owner) for key in node.keys]
    if not all(isinstance(key, int | float | str) for key in keys) or len(set(keys)) < len(keys):
        raise ValueError(f"the keys in {owner} must be numbers or strings, each given once")
    return {key: _argument(value, owner, text, depth) for key, value in zip(keys, node.values)}


def _literal(node: Any, owner: str) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ValueError(f"the arguments of {owner} must be literal numbers, strings or lists") from None


class _FreshWeights(TorchFunctionMode):
    """Counts each new tensor before it is allocated, and draws from a generator of its own: threads share PyTorch's."""

    MAKERS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.eye)
    DRAWERS = (torch.rand, torch.randn)

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most, self.spent, self.generator = most, 0, torch.Generator().manual_seed(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self.MAKERS + self.DRAWERS:
            # Drawing on the meta device would import Dynamo, which takes seconds.
            outline = torch.empty if function in self.DRAWERS else partial(function, **kwargs)
            self.spent += outline(*args, device="meta").numel()
            if self.spent > self.most:
                raise ValueError(
                    f"a method's text may make {self.most:,} weights at most: build a larger one in Python"
                )
        # The functions of `nn.init` always name their generator.
        if ("generator" in kwargs or function in self.DRAWERS) and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return function(*args, **kwargs)


def _quoted(text: str | None) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = 80
    return shortener.repr(text)
