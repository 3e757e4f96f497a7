"""Try other methods on a layer's call, and see what they would change in the residual stream."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from foveate.hf.layers import block_paths
from foveate.methods import Method
from foveate.patterns import Pattern


def attend_with(method: Pattern | Method, call: partial[Any]) -> Tensor:
    """A switched layer's call under another method, as `(tokens, features)` of its first sequence."""
    held = vars(call.args[0])
    own, held["foveate_method"] = held["foveate_method"], method
    try:
        return call()[0][0].flatten(1)
    finally:
        held["foveate_method"] = own


def last_pairs(layer: nn.Module) -> int:
    """How many the layer's last call computed."""
    return sum(map(int, vars(layer)["foveate_call"].work))


class Residuals:
    """Follows changes in an attention's output through its projection, to the end of its block.

    Models name the projection in many ways, so it is taken to be the next matrix to run on an input of that width.
    """

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows
        self._changes: Tensor | None = None
        self._is_projected = False
        self._report: Callable[[list[float]], None]

    def follow(self, changes: Tensor, report: Callable[[list[float]], None]) -> None:
        """For `(changes, rows, features)`, report each one's mean squared size as a share of the residual stream's."""
        self._changes, self._report, self._is_projected = changes, report, False

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for path in block_paths(model):
                hooks.enter_context(model.get_submodule(path).register_forward_hook(self._finish))
            for module in model.modules():
                if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                    hooks.enter_context(module.register_forward_pre_hook(self._project))
            yield

    def _project(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        changes = self._changes
        if changes is not None and not self._is_projected and inputs and inputs[0].shape[-1] == changes.shape[2]:
            self._is_projected = True
            # The difference takes the bias away.
            self._changes = module.forward(changes).float() - module.forward(torch.zeros_like(changes[:1])).float()

    def _finish(self, block: nn.Module, inputs: Any, output: Any) -> None:
        if self._changes is not None:
            stream = (output if isinstance(output, Tensor) else output[0]).flatten(0, -2)[self._rows].float()
            shares = self._changes.float().square().sum(2) / stream.square().sum(1).clamp(min=1e-30)
            self._changes = None
            self._report(shares.mean(1).tolist())
