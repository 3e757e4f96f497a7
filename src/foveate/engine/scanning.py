"""The linear engine: run a scan on a back end, and give it gradients.

It is two `torch.library` operators, so that `torch.compile` and checkpointing take it as it is.
"""

from typing import Any

import torch
from torch import Tensor

from foveate import kernels
from foveate.engine.passes import with_dense_features
from foveate.kernels.scanning import Scan
from foveate.kernels.tensors import empty_like, wide

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? first"
_SCAN = "str features, bool causal, Tensor? real_queries, Tensor? real_keys, Tensor? gates"
_TAGS = (torch.Tag.needs_exact_strides,)
torch.library.define("foveate::scan", f"({_INPUTS}, {_SCAN}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
torch.library.define(
    "foveate::scan_backward",
    f"({_INPUTS}, Tensor out, Tensor mass, Tensor last, Tensor? d_out, Tensor? d_mass, Tensor? d_last, {_SCAN})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


def scan(q: Tensor, k: Tensor, v: Tensor, state: Tensor | None, options: Scan) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its mass and the last state, as `foveate.kernels.scanning` defines them. All have gradients."""
    return torch.ops.foveate.scan.default(*map(with_dense_features, (q, k, v)), state, *options)


def _state_like(k: Tensor, v: Tensor) -> Tensor:
    return v.new_empty(*k.shape[:2], k.shape[3], v.shape[3] + 1, dtype=wide(v.dtype))


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return empty_like(q, v.shape[3], v.dtype), q.new_empty(q.shape[:3], dtype=wide(v.dtype)), _state_like(k, v)


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return *(empty_like(x, x.shape[3], x.dtype) for x in (q, k, v)), _state_like(k, v)


def _forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        return kernels.scanner_for(q.device).forward(q, k, v, first, Scan(*options))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, results, (d_out, d_mass, d_last) = arguments[:4], arguments[4:7], arguments[7:10]
    d_out = torch.zeros_like(results[0]) if d_out is None else with_dense_features(d_out)
    d_mass, d_last = (x if x is None else x.contiguous() for x in (d_mass, d_last))
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        return kernels.scanner_for(d_out.device).backward(
            inputs, results, (d_out, d_mass, d_last), Scan(*arguments[10:])
        )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, *inputs[6:])
    ctx.kind = inputs[4:6]
    ctx.set_materialize_grads(False)


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    *gradients, d_first = torch.ops.foveate.scan_backward.default(*saved[:7], *upstream, *ctx.kind, *saved[7:])
    return *gradients, None if saved[3] is None else d_first, None, None, None, None, None


torch.library.impl("foveate::scan", "default", _forward)
torch.library.impl("foveate::scan_backward", "default", _backward)
torch.library.register_fake("foveate::scan", _fake_forward)
torch.library.register_fake("foveate::scan_backward", _fake_backward)
torch.library.register_autograd("foveate::scan", _differentiate, setup_context=_save)
