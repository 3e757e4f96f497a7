"""The engine as two `torch.library` operators, for `torch.compile`. Planning happens inside, out of the graph."""

from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from foveate.engine import passes
from foveate.kernels import Scoring
from foveate.kernels.tensors import empty_like, laid_out, wide
from foveate.patterns import Pattern, Rule
from foveate.patterns.flat import flatten, unflatten
from foveate.patterns.tickets import Ticket, register
from foveate.planning import Packing, Plan

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink_logits, Tensor? bias, Tensor? query_codes, Tensor? key_codes, "
    "Tensor? seed, Tensor[] tensors, "
    "str words, SymInt[] numbers, float scale, float? softcap, float dropout_p, bool is_additive"
)
# Inductor's CUDA graphs own all memory allocated in them, and cached plans outlive a call: these run between graphs.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
torch.library.define("foveate::attend", f"({_CALL}) -> (Tensor, Tensor)", tags=_TAGS)
torch.library.define(
    "foveate::attend_backward",
    f"(Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse, bool needs_bias, {_CALL}) -> Tensor[]",
    tags=_TAGS,
)
_register = torch.compiler.assume_constant_result(register)


def attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, packing: Packing, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    words, numbers, tensors, _ = flatten(pattern.replace(_with_ticket))
    # The packing comes first: a flag for each of its parts, and those that are given.
    numbers, tensors = [int(x is not None) for x in packing] + numbers, [x for x in packing if x is not None] + tensors
    return torch.ops.foveate.attend(q, k, v, *scoring.tensors(), tensors, " ".join(words), numbers, *scoring.numbers())


def _with_ticket(leaf: Any) -> Pattern:
    if not isinstance(leaf, Rule):
        return leaf
    if (ticket := leaf.ticket) is not None:  # type: ignore[attr-defined]
        return ticket
    # The rule was built in the graph, which is guarded by the function's code but not by what it has captured.
    function = leaf.mask_mod
    if isinstance(function, FunctionType) and not function.__code__.co_freevars and not function.__defaults__:
        return Ticket(_register(function), ())
    return _issue(function)


@torch.compiler.disable(reason="build a Rule whose function captures variables outside the compiled code")
def _issue(function: Any) -> Pattern:
    return Ticket.issue(function)


def _unpack(q: Tensor, k: Tensor, call: tuple[Any, ...], trains: bool) -> tuple[Plan | None, Scoring]:
    tensors, words, numbers, parts = iter(call[5]), call[6], call[7], len(Packing._fields)
    packing, own = Packing(*[next(tensors) if is_given else None for is_given in numbers[:parts]]), tuple(tensors)
    pattern = (_rebuild if own or "Ticket" in words else _rebuild_once)(words, tuple(numbers[parts:]), own)
    return passes.plan(q, k, pattern, packing, trains), Scoring.of(call[8:], call[:5])


def _rebuild(words: str, numbers: tuple[int, ...], tensors: tuple[Tensor, ...]) -> Pattern:
    pattern = unflatten(words.split(), list(numbers), list(tensors))
    return pattern.replace(lambda leaf: Rule(leaf.function()) if isinstance(leaf, Ticket) else leaf)


_rebuild_once = lru_cache(maxsize=256)(_rebuild)


@torch.library.register_fake("foveate::attend")
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, ...]:
    return empty_like(q, v.shape[3], q.dtype), q.new_empty(q.shape[:3], dtype=wide(q.dtype))


@torch.library.register_fake("foveate::attend_backward")
def _fake_backward(
    out: Tensor, lse: Tensor, d_out: Tensor | None, d_lse: Tensor | None, needs_bias: bool, *call: Any
) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`, then those of the sink logits and the bias that there are."""
    others = [x.new_empty(x.shape) for x in call[3 : 4 + needs_bias] if x is not None]
    return [empty_like(x, x.shape[3], x.dtype) for x in call[:3]] + others


def _forward(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, ...]:
    out, lse = passes.forward(q, k, v, *_unpack(q, k, call, False))
    return laid_out(out, q), lse.contiguous()


def _backward(
    out: Tensor, lse: Tensor, d_out: Tensor | None, d_lse: Tensor | None, needs_bias: bool, *call: Any
) -> list[Tensor]:
    q, k, v = call[:3]
    gradients = passes.backward(q, k, v, out, lse, d_out, d_lse, *_unpack(q, k, call[3:], True), needs_bias)
    return [*map(laid_out, gradients[:3], call), *(x.contiguous() for x in gradients[3:] if x is not None)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:8], *inputs[8])
    ctx.rest, ctx.needs_bias = inputs[9:], inputs[4] is not None and inputs[4].requires_grad
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *saved = ctx.saved_tensors
    inputs, tensors = saved[:8], saved[8:]
    found = torch.ops.foveate.attend_backward(out, lse, d_out, d_lse, ctx.needs_bias, *inputs, tensors, *ctx.rest)
    d_sinks, d_bias = None if inputs[3] is None else found[3], found[-1] if ctx.needs_bias else None
    # Autograd wants a list back for each argument that could be a list of tensors, which an empty one could.
    rest: list[Any] = [[] if value == [] else None for value in ctx.rest]
    return *found[:3], d_sinks, d_bias, None, None, None, [None] * len(tensors), *rest


torch.library.impl("foveate::attend", "default", _forward)
torch.library.impl("foveate::attend_backward", "default", _backward)
torch.library.register_autograd("foveate::attend", _differentiate, setup_context=_save)
