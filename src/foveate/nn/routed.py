"""Multiply each token by the weights of the experts that it chose, and by no others.

These are `torch.library` operators, since the size of each product depends on the data. PyTorch's `grouped_mm` cannot
stand in their place: it compiles only in bfloat16, and takes neither float64 nor unaligned sizes.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm


class Routes(NamedTuple):
    """A pair is a token and one of its choices. Pairs are numbered token by token."""

    order: Tensor  # (pairs,) sorted by expert
    ends: Tensor  # (experts,) int32: where each expert's pairs end in that order

    @staticmethod
    def of(choices: Tensor, experts: int) -> "Routes":
        ranked, order = choices.flatten().int().sort(stable=True)
        numbers = torch.arange(experts, dtype=torch.int32, device=choices.device)
        return Routes(order, torch.searchsorted(ranked, numbers, right=True, out_int32=True))

    def rows(self, count: int) -> Tensor:
        """Each sorted pair's row in a tensor that has one for each pair, or for each token."""
        return self.order if count == len(self.order) else self.order // (len(self.order) // count)

    def runs(self) -> Iterator[tuple[int, slice]]:
        """The experts that have pairs, and those."""
        spans = enumerate(pairwise([0, *self.ends.tolist()]))
        return ((expert, slice(start, stop)) for expert, (start, stop) in spans if start < stop)


torch.library.define("foveate::routed", "(Tensor x, Tensor weight, Tensor order, Tensor ends, SymInt rows) -> Tensor")
torch.library.define("foveate::routed_backward", "(Tensor x, Tensor d_out, Tensor order, Tensor ends) -> Tensor")


def routed_product(x: Tensor, weight: Tensor, routes: Routes, rows: int) -> Tensor:
    """`x @ weight[expert]` for each pair, in the dtype of `x`.

    `x` has a row for each pair or each token. So has the result, where a token's row is the sum over its pairs.
    """
    return torch.ops.foveate.routed.default(x, weight, *routes, rows)


def has_grouped_kernel(x: Tensor, width: int) -> bool:
    """Whether one launch serves all experts. Elsewhere `grouped_mm` is itself a loop that waits for the device."""
    return x.is_cuda and x.dtype == torch.bfloat16 and len(x) > 0 and x.shape[1] % 8 == 0 and width % 8 == 0


def _forward(x: Tensor, weight: Tensor, order: Tensor, ends: Tensor, rows: int) -> Tensor:
    routes, width = Routes(order, ends), weight.shape[2]
    sources = routes.rows(len(x))
    with torch._C._DisableAutocast():
        if has_grouped_kernel(x, width):
            products = grouped_mm(x.index_select(0, sources), weight.to(x.dtype), offs=ends)
            out = torch.empty_like(products).index_copy_(0, order, products)
            return out if rows == len(order) else out.view(rows, -1, width).sum(1)
        out, targets = x.new_zeros(rows, width), routes.rows(rows)
        for expert, run in routes.runs():
            out.index_add_(0, targets[run], x.index_select(0, sources[run]) @ weight[expert].to(x.dtype))
        return out


def _backward(x: Tensor, d_out: Tensor, order: Tensor, ends: Tensor) -> Tensor:
    """The weights' gradient."""
    routes = Routes(order, ends)
    sources, targets = routes.rows(len(x)), routes.rows(len(d_out))
    with torch._C._DisableAutocast():
        if has_grouped_kernel(x, d_out.shape[1]):
            return grouped_mm(x.index_select(0, sources).T, d_out.index_select(0, targets), offs=ends)
        d_weight = x.new_zeros(len(ends), x.shape[1], d_out.shape[1])
        for expert, run in routes.runs():
            torch.mm(x.index_select(0, sources[run]).T, d_out.index_select(0, targets[run]), out=d_weight[expert])
        return d_weight


def _fake_forward(x: Tensor, weight: Tensor, order: Tensor, ends: Tensor, rows: int) -> Tensor:
    return x.new_empty(rows, weight.shape[2])


def _fake_backward(x: Tensor, d_out: Tensor, order: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(ends.shape[0], x.shape[1], d_out.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, *routes), (needs_x, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    d_x = routed_product(d_out, weight.mT, Routes(*routes), x.shape[0]) if needs_x else None
    d_weight = torch.ops.foveate.routed_backward.default(x, d_out, *routes) if needs_weight else None
    return d_x, d_weight, None, None, None


torch.library.impl("foveate::routed", "default", _forward)
torch.library.impl("foveate::routed_backward", "default", _backward)
torch.library.register_fake("foveate::routed", _fake_forward)
torch.library.register_fake("foveate::routed_backward", _fake_backward)
torch.library.register_autograd("foveate::routed", _differentiate, setup_context=_save)
