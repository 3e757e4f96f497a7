"""One step of the linear scan on a CPU, as a single tile.

That spares a small call most of the scan's operations, and a polynomial kernel its features within the tile.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.engine import scanning
from foveate.features import Polynomial
from foveate.kernels.cpu import onednn
from foveate.kernels.cpu.scan.fading import CLOSED
from foveate.kernels.scanning import LEAST_MASS, TILE, Scan
from foveate.kernels.scoring import LOG2_E, without_subnormals
from foveate.kernels.tensors import wide
from foveate.methods.base import only_real


def direct_scan(
    kernel: Polynomial | None, keeps_state: bool, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, scan: Scan
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As the engine's scan, under the features of a `kernel` if there is one. Causal queries may be the last few."""
    if kernel:
        q, k, v = only_real(q, scan.real_queries), only_real(k, scan.real_keys), only_real(v, scan.real_keys)
    out, mass, last = _in_one_tile(kernel, keeps_state, q, k, v, first, scan)
    if abs((out if q.shape[2] or last is None else last).sum().item()) < torch.inf:
        return out.to(v.dtype), mass, last
    # Masks here are products, which spread the NaN of padding or of another document. The engine's do not.
    q, k = (kernel(q), kernel(k)) if kernel else (q, k)
    extra, real = k.shape[2] - q.shape[2] if scan.causal else 0, scan.real_queries
    scan = scan._replace(real_queries=None if real is None else pad(real, (extra, 0)))
    out, mass, last = scanning.scan(pad(q, (0, 0, extra, 0)), k, v, first, scan)
    return out[:, :, extra:], mass[:, :, extra:], last


def _in_one_tile(
    kernel: Polynomial | None, keeps_state: bool, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, scan: Scan
) -> tuple[Tensor, Tensor, Tensor | None]:
    (batch, heads, q_len, _), (_, kv_heads, kv_len, size), dtype = q.shape, v.shape, wide(v.dtype)
    # oneDNN generates code for each new shape, which an odd length would not repay.
    times = partial(product, q_len % TILE == kv_len % TILE == 0 and onednn.is_faster())
    q, k, values = q.to(dtype).reshape(batch, kv_heads, heads // kv_heads * q_len, q.shape[3]), k.to(dtype), v.to(dtype)
    q, k = map(_MAPS[scan.features], (q, k))
    ages = None if scan.gates is None else _ages(scan.gates, dtype)

    def by_row(x: Tensor) -> Tensor:
        return x.view(batch, kv_heads, heads // kv_heads, q_len, x.shape[3])

    weights = times(q, k.mT)
    weights = by_row(kernel.of_products(weights) if kernel else weights)
    left = None  # of the first state and of each key, for each query
    if ages is not None:
        left = _left_of(ages[..., kv_len + 1 - q_len :] if scan.causal else ages[..., -1:], ages)[:, :, None]
        weights = weights * left[..., 1:]
    if scan.real_keys is not None:
        weights = weights * scan.real_keys[:, None, None, None].to(dtype)
    if scan.causal:
        weights = weights.tril(kv_len - q_len) if weights.requires_grad else weights.tril_(kv_len - q_len)
    total, mass = by_row(times(weights.flatten(2, 3), values)), weights.sum(4, keepdim=True)
    if first is not None and q_len:
        earlier = by_row(times(kernel(q) if kernel else q, first))
        totals, masses = (earlier if left is None else earlier * left[..., :1]).split([size, 1], 4)
        total, mass = total + totals, mass + masses
    if scan.real_queries is not None:
        mass = mass * scan.real_queries[:, None, None, :, None]
    out, last = _quotient(total, mass), first
    if keeps_state and kv_len:
        values = pad(values, (0, 1), value=1)
        if scan.real_keys is not None:
            values = values * scan.real_keys[:, None, :, None]
        if ages is not None:
            # A product with zero would let in the NaN of a later document's gradient.
            of_first, of_keys = _left_of(ages[..., -1:], ages).mT.split([1, kv_len], 2)
            k, values = k.where(of_keys > 0, 0), values.where(of_keys > 0, 0) * of_keys
            first = None if first is None else first.where(of_first > 0, 0) * of_first
        last = times((kernel(k) if kernel else k).mT, values)
        last = last if first is None else last + first
    return out.view(batch, heads, q_len, size), mass.view(batch, heads, q_len), last


def _ages(gates: Tensor, dtype: torch.dtype) -> Tensor:
    """Running sums in two parts, so that in their differences a large gate swamps no later ones."""
    gates = pad(gates, (1, 0)).clamp_(min=CLOSED).double()
    coarse = (gates * 2**20).round_().div_(2**20)
    leading = (exact := coarse.cumsum(2)).to(dtype)
    return torch.stack([leading, (exact - leading + (gates - coarse).cumsum(2)).to(dtype)]).unsqueeze(3)


def _left_of(now: Tensor, then: Tensor) -> Tensor:
    return without_subnormals((now[0].mT - then[0]).add_(now[1].mT).sub_(then[1]).clamp_(max=0)).exp2_()


def _quotient(total: Tensor, mass: Tensor) -> Tensor:
    if not mass.numel() or mass.amin().item() >= LEAST_MASS[mass.dtype]:
        return total / mass
    is_tiny = mass.abs() < LEAST_MASS[mass.dtype]
    out = total / mass.masked_fill(is_tiny, torch.inf)
    rest = mass.detach().where(is_tiny & (mass != 0), torch.inf)
    return out.addcdiv(total.detach(), rest)


def _elu(x: Tensor) -> Tensor:
    """`elu(x) + 1` would round away the small features of negative inputs."""
    return (x - (above := x.relu())).mul_(LOG2_E).exp2_() + above


_MAPS: dict[str, Callable[[Tensor], Tensor]] = {"elu": _elu, "relu": torch.relu, "identity": lambda x: x}


def product(by_onednn: bool, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, which autocast leaves wide."""
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        return _Product.apply(by_onednn, left, right)
    with torch._C._DisableAutocast(), onednn.products() if by_onednn else nullcontext():
        return left @ right


class _Product(torch.autograd.Function):
    """The backward pass uses the same library."""

    @staticmethod
    def forward(ctx: Any, by_onednn: bool, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.by_onednn = by_onednn
        return product(by_onednn, left, right)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        return None, product(ctx.by_onednn, d_out, right.mT), product(ctx.by_onednn, left.mT, d_out)
