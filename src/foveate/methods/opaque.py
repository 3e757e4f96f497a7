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
_WORK: WeakKeyDictionary[torch.UntypedStorage, list[SupportsInt]] = WeakKeyDictionary()  # by a call's receipt


class Opaque(Method):
    settings: ClassVar[tuple[str, ...]]  # all the attributes that `eagerly` reads, which are integers or tensors
    _kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        # A caller's subclass may have the name of its base.
        cls._kind = f"{cls.__module__}.{cls.__qualname__}"
        _KINDS[cls._kind] = cls

    def eagerly(self, call: Call) -> Result:
        raise NotImplementedError

    def opaquely(self, call: Call) -> Result:
        # A subclass that lists no settings of its own may read any attribute.
        if not torch.compiler.is_compiling() or "settings" not in type(self).__dict__:
            return outside_graphs(self.eagerly, "this method's steps depend on what its tensors hold")(call)
        settings = tuple([getattr(self, name) for name in self.settings])
        words, numbers, tensors, _ = flatten((call[:3], tuple(call.packing), call.scoring.tensors(), settings))
        description = " ".join([self._kind, *words])
        # The graph draws the seed, since not every compiler replays an operator's own random numbers in a checkpoint.
        seed = torch.randint(2**62, (), device="cpu") if self.training and "training" in self.settings else None
        arguments = seed, tensors, description, numbers, call.needs_lse, *call.scoring.numbers()
        out, lse, receipt = torch.ops.foveate.method(*arguments)
        if call.work is not None:
            call.work.append(_Pairs(receipt))
        return out, lse if call.needs_lse else None


class _Pairs(NamedTuple):
    """Counted only when somebody asks, since that waits for the device."""

    receipt: Tensor

    def __int__(self) -> int:
        return sum(map(int, _WORK[self.receipt.untyped_storage()]))


def _run(
    work: list[SupportsInt] | None, tensors: list[Tensor], words: str, numbers: list[int], needs_lse: bool, *rest: Any
) -> Result:
    name, *structure = words.split()
    (q, k, v), packing, scoring, settings = unflatten(structure, numbers, tensors)
    method = object.__new__(_KINDS[name])
    vars(method).update(zip(method.settings, settings))
    return method.eagerly(Call(q, k, v, Packing(*packing), Scoring.of(rest, scoring), Full(), needs_lse, work))


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], enabled=seed is not None, device_type=device.type):
        if seed is not None:
            state = torch.Generator(device).manual_seed(int(seed)).get_state()
            torch.set_rng_state(state) if is_cpu else torch.get_device_module(device).set_rng_state(state, device)
        yield


def _results_like(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    return empty_like(q, v.shape[3], q.dtype), q.new_zeros(q.shape[:3], dtype=wide(q.dtype))


def _fake_forward(seed: Tensor | None, tensors: list[Tensor], *call: Any) -> tuple[Tensor, ...]:
    return *_results_like(*tensors), torch.zeros(1, dtype=torch.uint8, device="cpu")


def _fake_backward(
    d_out: Tensor, d_lse: Tensor, wanted: list[bool], seed: Tensor | None, tensors: list[Tensor], *call: Any
) -> list[Tensor]:
    return [torch.empty_like(x) for x, is_wanted in zip(tensors, wanted) if is_wanted]


def _forward(seed: Tensor | None, tensors: list[Tensor], *call: Any) -> tuple[Tensor, ...]:
    *likes, receipt = _fake_forward(seed, tensors)
    with torch.no_grad(), _seeded(seed, tensors[0].device):
        results = _run(_WORK.setdefault(receipt.untyped_storage(), []), tensors, *call)
    return *(like if x is None else like.copy_(x) for x, like in zip(results, likes)), receipt


def _backward(
    d_out: Tensor, d_lse: Tensor, wanted: list[bool], seed: Tensor | None, tensors: list[Tensor], *call: Any
) -> list[Tensor]:
    # Inside an operator, autograd is shut off.
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        leaves = [x.detach().requires_grad_(is_wanted) for x, is_wanted in zip(tensors, wanted)]
        with _seeded(seed, d_out.device):
            results = _run(None, leaves, *call)
        pairs = [(x, d_x) for x, d_x in zip(results, (d_out, d_lse)) if x is not None and x.requires_grad]
        torch.autograd.backward([x for x, _ in pairs], [d_x for _, d_x in pairs])
    gradients = zip(_fake_backward(d_out, d_lse, wanted, seed, tensors), (x.grad for x in leaves if x.requires_grad))
    return [like.zero_() if x is None else like.copy_(x) for like, x in gradients]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], *inputs[1])
    ctx.wanted, ctx.rest = [x.requires_grad for x in inputs[1]], inputs[2:]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    seed, *tensors = ctx.saved_tensors
    found = iter(torch.ops.foveate.method_backward(d_out, d_lse, ctx.wanted, seed, tensors, *ctx.rest))
    return None, [next(found) if is_wanted else None for is_wanted in ctx.wanted], *[None] * len(ctx.rest)


_CALL = (
    "Tensor? seed, Tensor[] tensors, str words, SymInt[] numbers, bool needs_lse, "
    "float scale, float? softcap, float dropout_p, bool is_additive"
)
_TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
torch.library.define("foveate::method", f"({_CALL}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
torch.library.define(
    "foveate::method_backward", f"(Tensor d_out, Tensor d_lse, bool[] wanted, {_CALL}) -> Tensor[]", tags=_TAGS
)
torch.library.impl("foveate::method", "default", _forward)
torch.library.impl("foveate::method_backward", "default", _backward)
torch.library.register_fake("foveate::method", _fake_forward)
torch.library.register_fake("foveate::method_backward", _fake_backward)
torch.library.register_autograd("foveate::method", _differentiate, setup_context=_save)
