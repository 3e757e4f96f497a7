"""Softmax attention over a plan, and the linear scan. The back ends see plans, never patterns."""

from functools import cache
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from foveate.kernels import cpu
from foveate.kernels.cpu import paging as cpu_paging
from foveate.kernels.cpu import picking as cpu_picking
from foveate.kernels.cpu import scan as cpu_scan
from foveate.kernels.paging import Pager
from foveate.kernels.picking import Picker
from foveate.kernels.scanning import Scanner
from foveate.kernels.scoring import Scoring
from foveate.planning import Plan

__all__ = ["Backend", "Scoring", "backend_for", "pager_for", "picker_for", "scanner_for"]


class Backend(Protocol):
    NEEDS_TRANSPOSED: bool  # for the backward pass

    def forward(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """The output, and the natural log-sum-exp in float32 or wider."""

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        d_out: Tensor,
        d_lse: Tensor | None,
        d_bias: Tensor | None,
        plan: Plan,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of `q`, `k` and `v`, and `delta`, the sum of `out * d_out` less `d_lse` for each row.

        `delta` may be None where there are no sink logits, whose gradient needs it. If `d_bias` is given, the
        gradient of the bias's values is added to it. It is contiguous, with their shape and the dtype of the lse.
        """

    def computed_pairs(self, q: Tensor, v: Tensor, plan: Plan, scoring: Scoring) -> int:
        """How many scores the forward pass computes, hidden ones included."""


@cache
def backend_for(device: torch.device) -> Backend:
    if device.type != "cuda":
        return cpu
    if find_spec("triton") is None:
        raise RuntimeError("foveate's GPU kernels need Triton, which is not installed: pip install triton")
    from foveate.kernels import triton

    return triton


@cache
def scanner_for(device: torch.device) -> Scanner:
    if backend_for(device) is cpu:
        return cpu_scan
    from foveate.kernels.triton import scan

    return scan


@cache
def picker_for(device: torch.device) -> Picker:
    if backend_for(device) is cpu:
        return cpu_picking
    from foveate.kernels.triton import picking

    return picking


@cache
def pager_for(device: torch.device) -> Pager:
    if backend_for(device) is cpu:
        return cpu_paging
    from foveate.kernels.triton import paging

    return paging
