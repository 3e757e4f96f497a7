"""The engine as two `torch.library` operators, for `torch.compile`. Planning happens inside, out of the graph."""

from typing import Any

import torch
from torch import Tensor

from foveate.engine import passes
from foveate.kernels import Scoring
from foveate.kernels.tensors import empty_like, wide
from foveate.patterns import Pattern
from foveate.patterns.flat import Flat, flatten, unflatten
from foveate.patterns.tracing import MaskMod
from foveate.planning import Packing, Plan

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink_logits, Tensor? seed, Tensor[] tensors, "
    "str words, SymInt[] numbers, int[] functions, float scale, float? softcap, float dropout_p"
)
# Inductor's CUDA graphs own all memory allocated in them, and cached plans outlive a call: these run between graphs.
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
torch.library.define("foveate::attend", f"({_CALL}) -> (Tensor, Tensor)", tags=_TAGS)
torch.library.define(
    "foveate::attend_backward",
    f"(Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
_functions: list[MaskMod] = []  # of every `Rule` in a compiled graph, which holds them by number


def attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, packing: Packing, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    words, numbers, tensors, functions = flatten((pattern, tuple(packing)))
    structure = " ".join(words), numbers, [_register(function) for function in functions]
    return torch.ops.foveate.attend(q, k, v, scoring.sink_logits, scoring.seed, tensors, *structure, *scoring[:3])


@torch.compiler.assume_constant_result
def _register(function: MaskMod) -> int:
    if function not in _functions:
        _functions.append(function)
    return _functions.index(function)


def _unpack(q: Tensor, k: Tensor, call: tuple[Any, ...], trains: bool) -> tuple[Plan | None, Scoring]:
    sink_logits, seed, tensors, words, numbers, functions, scale, softcap, dropout_p = call
    pattern, packing = unflatten(Flat(words.split(), numbers, tensors, [_functions[number] for number in functions]))
    return passes.plan(q, k, pattern, Packing(*packing), trains), Scoring(scale, softcap, dropout_p, sink_logits, seed)


def _laid_out(results: tuple[Tensor, ...], fakes: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A compiled graph relies on the strides that the fake promised."""
    return tuple(x if x.stride() == fake.stride() else fake.copy_(x) for x, fake in zip(results, fakes))


@torch.library.register_fake("foveate::attend")
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, ...]:
    return empty_like(q, v.shape[3], q.dtype), q.new_empty(q.shape[:3], dtype=wide(q.dtype))


@torch.library.register_fake("foveate::attend_backward")
def _fake_backward(
    out: Tensor, lse: Tensor, d_out: Tensor | None, d_lse: Tensor | None, *call: Any
) -> tuple[Tensor, ...]:
    return *(empty_like(x, x.shape[3], x.dtype) for x in call[:3]), lse.new_empty(lse.shape[1])


def _forward(q: Tensor, k: Tensor, v: Tensor, *call: Any) -> tuple[Tensor, ...]:
    return _laid_out(passes.forward(q, k, v, *_unpack(q, k, call, False)), _fake_forward(q, k, v))


def _backward(out: Tensor, lse: Tensor, d_out: Tensor | None, d_lse: Tensor | None, *call: Any) -> tuple[Tensor, ...]:
    q, k, v = call[:3]
    d_q, d_k, d_v, d_sinks = passes.backward(q, k, v, out, lse, d_out, d_lse, *_unpack(q, k, call[3:], True))
    gradients = d_q, d_k, d_v, lse.new_zeros(lse.shape[1]) if d_sinks is None else d_sinks
    return _laid_out(gradients, _fake_backward(out, lse, d_out, d_lse, q, k, v))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5], *inputs[5])
    ctx.rest = inputs[6:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, q, k, v, sinks, seed, *tensors = ctx.saved_tensors
    *gradients, d_sinks = torch.ops.foveate.attend_backward(
        out, lse, d_out, d_lse, q, k, v, sinks, seed, tensors, *ctx.rest
    )
    # Autograd wants a list back for each argument that could be a list of tensors, which an empty one could.
    rest: list[Any] = [[] if value == [] else None for value in ctx.rest]
    return *gradients, None if sinks is None else d_sinks, None, [None] * len(tensors), *rest


torch.library.impl("foveate::attend", "default", _forward)
torch.library.impl("foveate::attend_backward", "default", _backward)
torch.library.register_autograd("foveate::attend", _differentiate, setup_context=_save)
