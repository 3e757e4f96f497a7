"""What a mask function computes, as a value: a plan is reused exactly as long as the function's answers hold."""

from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_LITERALS = (int, float, str, NoneType, EllipsisType, torch.dtype, torch.device)


class Trace(NamedTuple):
    operations: list[Any]  # equal for two functions that compute the same from equal captured tensors
    captured: list[Tensor]
    reads_sequence: bool
    reads_head: bool


def trace(mask_mod: MaskMod, device: torch.device | str = "cpu") -> Trace:
    """Run the function on one pair, and record every tensor operation."""
    indices = torch.zeros(4, dtype=torch.long, device=device).unbind()
    try:
        with _Recorder(indices) as recorder:
            result = mask_mod(*indices)
    except RuntimeError:
        # Indices on the host never wait for a device, but a few operations refuse them beside its tensors.
        if device != "cpu" or not (elsewhere := [x.device for x in recorder.captured if not x.is_cpu]):
            raise
        return trace(mask_mod, elsewhere[0])
    if not isinstance(result, Tensor) or result.dtype != torch.bool or result.ndim:
        found = f"{result.dtype} {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"a Rule's function must return one bool tensor element for a pair, not {found}")
    recorder.operations.append(recorder.describe(result))
    return Trace(recorder.operations, recorder.captured, 0 in recorder.read, 1 in recorder.read)


class _Recorder(TorchFunctionMode):
    def __init__(self, indices: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.tensors = list(indices)  # held, so that no two share an identity
        self.operations: list[Any] = []
        self.captured: list[Tensor] = []
        self.read: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # `b.new_ones(())`, with which FlexAttention starts `and_masks`, does not read `b`.
        operands = args[1:] if getattr(func, "__name__", "").startswith("new_") else args
        self.operations.append((func, self.describe(operands), self.describe(list(kwargs.items()))))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.tensors.append(result)
        elif isinstance(result, int | float) and args[0].ndim == 0:
            # The value steers Python code, and other pairs may take a branch that this one did not.
            self.operations.append(object())
        return result

    def describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            number = next((number for number, known in enumerate(self.tensors) if known is value), len(self.tensors))
            if number == len(self.tensors):
                self.tensors.append(value)
                self.captured.append(value)
            self.read.add(number)
            return Tensor, number
        if isinstance(value, slice):
            return slice, self.describe((value.start, value.stop, value.step))
        if isinstance(value, tuple | list):
            return [self.describe(item) for item in value]
        return (type(value), value) if isinstance(value, _LITERALS) else object()
