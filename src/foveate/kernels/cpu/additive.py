"""`w·tanh(q + k)` for batches of matrices, a few rows at a time. Each row of `q` is a query and then its `w`.

`tanh(x)` is `2 * sigmoid(2 * x) - 1`, and PyTorch's sigmoid can be ten times as fast as its tanh.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from foveate.planning.counting import spans

TERMS_PER_THREAD = 2**18  # at a time: they stay in a core's cache
TERMS_ON_DEVICE = 2**25  # they outlast a launch

Place = tuple[slice, slice]  # some matrices, and some of their rows


def products(q: Tensor, k: Tensor) -> Tensor:
    """`(matrices, rows, columns)`."""
    (q, w), out = q.chunk(2, 2), q.new_empty(*q.shape[:2], k.shape[1])
    twice = w[:, :, None] * 2
    for place, sigmoids in _sigmoids(q, k):
        torch.matmul(twice[place], sigmoids.mT, out=out[place][:, :, None])
    return out.sub_(w.sum(2, keepdim=True))


def gradients(q: Tensor, k: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
    (q, w), d_k = q.chunk(2, 2), torch.zeros_like(k)
    d_q, d_w, slopes = q.new_empty(q.shape), q.new_empty(q.shape), w[:, :, None] * 4
    for place, sigmoids in _sigmoids(q, k):
        torch.matmul(d_out[place][:, :, None], sigmoids, out=d_w[place][:, :, None])
        terms = torch.ops.aten.sigmoid_backward(d_out[place][..., None], sigmoids, grad_input=sigmoids)
        torch.sum(terms.mul_(slopes[place]), 2, out=d_q[place])
        d_k[place[0]].add_(terms.sum(1))
    return torch.cat([d_q, d_w.mul_(2).sub_(d_out.sum(2, keepdim=True))], 2), d_k


def _sigmoids(q: Tensor, k: Tensor) -> Iterator[tuple[Place, Tensor]]:
    """`(matrices, rows, columns, size)`, each in the memory of the last."""
    most = TERMS_PER_THREAD * torch.get_num_threads() if q.is_cpu else TERMS_ON_DEVICE
    rows, q, k = max(1, most // k[0].numel()), q[:, :, None] * 2, k[:, None] * 2
    terms = q.new_empty(0)
    for place in itertools.product(spans(len(q), max(1, rows // q.shape[1])), spans(q.shape[1], rows)):
        yield place, torch.add(q[place], k[place[0]], out=terms.resize_(0)).sigmoid_()
