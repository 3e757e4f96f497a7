"""A `Rule` as an operator's argument, which cannot be a function: a tensor that holds its number in a register.

A compiled graph takes that tensor as an input, so each call gets its own rule with no new compilation.
"""

import itertools
import weakref
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from foveate.patterns.base import Pattern, immutable
from foveate.patterns.tracing import MaskMod

_functions: dict[int, MaskMod] = {}
_numbers = itertools.count()


@immutable
class Ticket(Pattern):
    number: Tensor | int
    captured: tuple[Tensor, ...]  # they travel along, so that autograd notices a change before the backward pass

    @staticmethod
    def issue(function: MaskMod) -> "Ticket":
        """The function stays registered as long as anything holds the number, as a backward pass to come does."""
        with torch.inference_mode(False):
            number = torch.tensor(registered := register(function), device="cpu")
        weakref.finalize(number.untyped_storage(), _functions.pop, registered)
        return Ticket(number, tuple(_captured(function, set())))

    def function(self) -> MaskMod:
        return _functions[int(self.number)]


def register(function: MaskMod) -> int:
    _functions[number := next(_numbers)] = function
    return number


def _captured(value: Any, seen: set[int]) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [] if value.requires_grad or value.is_inference() else [value]
    if isinstance(value, FunctionType) and id(value) not in seen:
        seen.add(id(value))
        held = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # its variable is not set yet
                held.append(cell.cell_contents)
        return _captured(tuple(held), seen)
    return [tensor for item in value for tensor in _captured(item, seen)] if isinstance(value, tuple) else []
