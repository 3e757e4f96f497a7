"""A bounded cache of plans, by value: a tensor changed in place gets a new plan, and an equal one the old plan."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveate.patterns.base import Pattern
from foveate.patterns.flat import flatten
from foveate.patterns.tokens import Shape
from foveate.patterns.tracing import trace
from foveate.planning.buckets import Buckets
from foveate.planning.packing import Packing
from foveate.planning.plan import Plan
from foveate.planning.planner import is_arithmetic, make_plan

MOST_PLANS = 64
MOST_ADDRESSES = 1024
MOST_BYTES = 256 * 2**20  # the newest plan stays, whatever its size


@dataclass(eq=False)
class _Entry:
    key: tuple[Any, ...]
    contents: list[Tensor]  # copies of the tensors that the plan was made from
    addresses: set[tuple[int, ...]]  # where those of them on a GPU lay, in calls that got no later plan
    stream: int | None  # another stream could read the plan before it is written
    plan: Plan

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes + sum(tensor.nbytes for tensor in self.contents)


_entries: tuple[_Entry, ...] = ()  # the latest used first; replaced whole, so that readers need no lock
_lock = threading.Lock()
_captured: dict[int, Plan] = {}  # a CUDA graph holds only the addresses of its plan


def plan_for(pattern: Pattern, packing: Packing, shape: Shape, device: torch.device, transposed: bool) -> Plan:
    """The plan for a call, with the `transposed` passes if they are asked for."""
    if isinstance(pattern, Buckets):  # they follow the content, which does not recur
        return pattern.plan(packing, shape, transposed)
    words, numbers, tensors, functions = flatten(pattern)
    traces = [trace(function) for function in functions]
    tensors += [tensor for traced in traces for tensor in traced.captured]
    packed = [tensor for tensor in packing if tensor is not None]
    tensors += packed
    given = [tensor is not None for tensor in packing] if packed else None
    key = shape, numbers, words, given, transposed, device, [traced.operations for traced in traces]
    stream = None
    if device.type == "cuda":
        # Comparing would wait for the device, which costs more than the arithmetic.
        if any(tensor.is_cuda for tensor in tensors) and is_arithmetic(pattern):
            return make_plan(pattern, packing, shape, device, transposed)
        if torch.cuda.is_current_stream_capturing():
            plan = None if packed else _plan_to_capture(key, tensors)
            if plan is None and not is_arithmetic(pattern):
                reason = "key_mask or documents" if packed else "no earlier call on the same tensors"
                raise RuntimeError(
                    f"{pattern!r} is planned on the host, so a CUDA graph cannot capture it with {reason}"
                )
            return plan or make_plan(pattern, packing, shape, device, transposed)
        stream = torch._C._cuda_getCurrentRawStream(device.index)

    for entry in _entries:
        if entry.key == key and entry.stream == stream and all(map(_equal, entry.contents, tensors)):
            break
    else:
        plan = make_plan(pattern, packing, shape, device, transposed)
        entry = _Entry(key, [tensor.detach().clone() for tensor in tensors], set(), stream, plan)
    if stream is not None:
        if len(entry.addresses) >= MOST_ADDRESSES:
            entry.addresses.clear()
        for other in _entries if any(tensor.is_cuda for tensor in tensors) else ():
            if other.key == key:
                other.addresses.discard(_addresses(tensors))
        entry.addresses.add(_addresses(tensors))
    if not _entries or entry is not _entries[0]:
        _remember(entry)
    return entry.plan


def _remember(newest: _Entry) -> None:
    global _entries
    with _lock:
        kept, nbytes = [newest], newest.nbytes
        for entry in _entries:
            if entry is not newest and len(kept) < MOST_PLANS and nbytes + entry.nbytes <= MOST_BYTES:
                kept.append(entry)
                nbytes += entry.nbytes
        _entries = tuple(kept)


def _plan_to_capture(key: tuple[Any, ...], tensors: list[Tensor]) -> Plan | None:
    """The plan of the warm-up. Tensors on the device cannot be read now, so they are known by their addresses."""
    for entry in _entries:
        on_host = (tensor.is_cuda or _equal(tensor, copy) for tensor, copy in zip(tensors, entry.contents))
        if entry.key == key and _addresses(tensors) in entry.addresses and all(on_host):
            return _captured.setdefault(id(entry.plan), entry.plan)
    return None


def _addresses(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for tensor in tensors if tensor.is_cuda)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.device == second.device and torch.equal(first, second)
