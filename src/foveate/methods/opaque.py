"""Methods whose steps depend on what tensors hold. To a compiled graph, such a call is one operator.

An operator cannot hand autograd's record on, so the backward operator runs the call again, as a checkpoint would.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, SupportsInt
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from foveate.kernels import Scoring
from foveate.kernels.tensors import empty_like, wide
from foveate.methods.base import Call, Method, Result, outside_graphs
from foveate.patterns import Full
from foveate.patterns.flat import flatten, unflatten
from foveate.planning import Packing

_KINDS: dict[str, type["Opaque"]] = {}
_WORK: WeakKeyDictionary[torch.UntypedStorage, list[SupportsInt]] = WeakKeyDictionary()  # by a call's random state


class Opaque(Method):
    settings: ClassVar[tuple[str, ...]]  # all the attributes that `eagerly` reads, which are integers or tensors

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls

    def eagerly(self, call: Call) -> Result:
        raise NotImplementedError

    def opaquely(self, call: Call) -> Result:
        # A subclass that lists no settings of its own may read any attribute.
        if not torch.compiler.is_compiling() or "settings" not in type(self).__dict__:
            return outside_graphs(self.eagerly, "this method's steps depend on what its tensors hold")(call)
        settings = tuple([getattr(self, name) for name in self.settings])
        words, numbers, tensors, _ = flatten((call[:3], tuple(call.packing), call.scoring.tensors(), settings))
        description = " ".join([type(self).__name__, *words])
        out, lse, state = torch.ops.foveate.method(
            tensors, description, numbers, call.needs_lse, *call.scoring.numbers()
        )
        if call.work is not None:
            call.work.append(_Pairs(state))
        return out, lse if call.needs_lse else None


class _Pairs(NamedTuple):
    """Counted only when somebody asks, since that waits for the device."""

    state: Tensor

    def __int__(self) -> int:
        return sum(map(int, _WORK[self.state.untyped_storage()]))


def _run(
    work: list[SupportsInt] | None, tensors: list[Tensor], words: str, numbers: list[int], needs_lse: bool, *rest: Any
) -> Result:
    name, *structure = words.split()
    (q, k, v), packing, scoring, settings = unflatten(structure, numbers, tensors)
    method = object.__new__(_KINDS[name])
    vars(method).update(zip(method.settings, settings))
    return method.eagerly(Call(q, k, v, Packing(*packing), Scoring.of(rest, scoring), Full(), needs_lse, work))


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextmanager
def _as_before(state: Tensor, device: torch.device) -> Iterator[None]:
    """With the forward pass's random numbers, and with autograd, which is shut off inside an operator."""
    keys, allow = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        allow(keys.AutogradFunctionality, False),
        allow(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def _results_like(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    return empty_like(q, v.shape[3], q.dtype), q.new_zeros(q.shape[:3], dtype=wide(q.dtype))


def _fake_forward(tensors: list[Tensor], *call: Any) -> tuple[Tensor, ...]:
    state = torch.empty(_random_state(tensors[0].device).shape, dtype=torch.uint8, device="cpu")
    return *_results_like(*tensors), state


def _fake_backward(
    d_out: Tensor, d_lse: Tensor, state: Tensor, wanted: list[bool], tensors: list[Tensor], *call: Any
) -> list[Tensor]:
    return [torch.empty_like(x) for x, is_wanted in zip(tensors, wanted) if is_wanted]


@torch.no_grad()
def _forward(tensors: list[Tensor], *call: Any) -> tuple[Tensor, ...]:
    state = _random_state(tensors[0].device)
    results = _run(_WORK.setdefault(state.untyped_storage(), []), tensors, *call)
    return *(like if x is None else like.copy_(x) for x, like in zip(results, _results_like(*tensors))), state


def _backward(
    d_out: Tensor, d_lse: Tensor, state: Tensor, wanted: list[bool], tensors: list[Tensor], *call: Any
) -> list[Tensor]:
    with _as_before(state, d_out.device):
        leaves = [x.detach().requires_grad_(is_wanted) for x, is_wanted in zip(tensors, wanted)]
        pairs = [(x, d_x) for x, d_x in zip(_run(None, leaves, *call), (d_out, d_lse)) if x is not None and x.grad_fn]
        torch.autograd.backward([x for x, _ in pairs], [d_x for _, d_x in pairs])
    gradients = zip(_fake_backward(d_out, d_lse, state, wanted, tensors), (x.grad for x in leaves if x.requires_grad))
    return [like.zero_() if x is None else like.copy_(x) for like, x in gradients]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[2], *inputs[0])
    ctx.wanted, ctx.rest = [x.requires_grad for x in inputs[0]], inputs[1:]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    state, *tensors = ctx.saved_tensors
    found = iter(torch.ops.foveate.method_backward(d_out, d_lse, state, ctx.wanted, tensors, *ctx.rest))
    return [next(found) if is_wanted else None for is_wanted in ctx.wanted], *[None] * len(ctx.rest)


_CALL = (
    "Tensor[] tensors, str words, SymInt[] numbers, bool needs_lse, "
    "float scale, float? softcap, float dropout_p, bool is_additive"
)
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
torch.library.define(
    "foveate::method", f"({_CALL}) -> (Tensor, Tensor, Tensor)", tags=(*_TAGS, torch.Tag.nondeterministic_seeded)
)
torch.library.define(
    "foveate::method_backward",
    f"(Tensor d_out, Tensor d_lse, Tensor state, bool[] wanted, {_CALL}) -> Tensor[]",
    tags=_TAGS,
)
torch.library.impl("foveate::method", "default", _forward)
torch.library.impl("foveate::method_backward", "default", _backward)
torch.library.register_fake("foveate::method", _fake_forward)
torch.library.register_fake("foveate::method_backward", _fake_backward)
torch.library.register_autograd("foveate::method", _differentiate, setup_context=_save)
