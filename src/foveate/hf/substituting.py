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
    """Sets changes in an attention's output, once projected, against the residual stream that they join.

    That is the block's input plus the projection. The block's output would hide a first layer's errors, which its
    feed-forward part magnifies. Models name the projection in many ways, so it is taken to be the next matrix to run on
    an input of that width.
    """

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows
        self._changes: Tensor | None = None
        self._input: Tensor
        self._report: Callable[[list[float]], None]

    def follow(self, changes: Tensor, report: Callable[[list[float]], None]) -> None:
        """For `(changes, rows, features)`, report each one's mean squared size as a share of the residual stream's."""
        self._changes, self._report = changes, report

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for path in block_paths(model):
                hooks.enter_context(model.get_submodule(path).register_forward_pre_hook(self._enter, with_kwargs=True))
            for module in model.modules():
                if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                    hooks.enter_context(module.register_forward_hook(self._project))
            yield

    def _enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._input = self._sampled(args[0] if args else kwargs["hidden_states"])

    def _project(self, module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        changes = self._changes
        if changes is None or not inputs or inputs[0].shape[-1] != changes.shape[2]:
            return
        self._changes, stream = None, self._sampled(output)
        if stream.shape == self._input.shape:
            stream = stream + self._input
        # The difference takes the bias away.
        projected = module.forward(changes).float() - module.forward(torch.zeros_like(changes[:1])).float()
        self._report((projected.square().sum(2) / stream.square().sum(1).clamp(min=1e-30)).mean(1).tolist())

    def _sampled(self, x: Tensor) -> Tensor:
        return x.flatten(0, -2)[self._rows].float()
