"""Nyströmformer (Xiong et al., 2021): softmax attention rebuilt from its rows and columns at a few landmarks."""

import torch
from torch import Tensor

from foveate.kernels.tensors import wide, without_autocast
from foveate.methods.base import Call, Result, only_real
from foveate.methods.opaque import Opaque
from foveate.methods.unpacking import block_means, by_document, real_tokens, segment_means
from foveate.patterns import Full
from foveate.planning import Packing

ITERATIONS = 6


class Nystrom(Opaque):
    """`A(q, k̃) A(q̃, k̃)⁺ A(q̃, k) v`, where `A` is the softmax of scaled scores. Self-attention only, and not causal.

    The landmarks `q̃` and `k̃` are the means of segments, and token `t` of `n` joins segment `t * landmarks // n`.
    A sequence of at most `landmarks` tokens gets exact attention. All of it runs in float32 or wider.
    """

    options = frozenset({"scale"})
    settings = ("landmarks",)

    def __init__(self, landmarks: int) -> None:
        super().__init__()
        self.landmarks = self._count("landmarks", landmarks)

    def extra_repr(self) -> str:
        return str(self.landmarks)

    def forward(self, call: Call) -> Result:
        _, _, q_len, kv_len = call.shape
        if q_len != kv_len:
            raise ValueError(f"{self!r} is for self-attention, not for {q_len} queries against {kv_len} keys")
        if call.packing.query_documents is not None:
            raise ValueError(f"{self!r} is for self-attention, so documents must be one tensor, not a pair")
        return self.eagerly(call) if call.packing.documents is None else self.opaquely(call)

    def eagerly(self, call: Call) -> Result:
        q, k, v = (x.to(wide(x.dtype)) for x in (only_real(call.q, call.packing.key_mask), call.k, call.v))
        with without_autocast(q):
            out, _ = by_document(self._attend, call._replace(q=q, k=k, v=v))
        return out.to(call.q.dtype), None

    def _attend(self, call: Call) -> Result:
        if call.shape.kv_len <= self.landmarks:
            return call.softmax(Full())
        group, key_mask = call.q.shape[1] // call.k.shape[1], call.packing.key_mask
        queries, keys = self._means(call)
        keys = keys.repeat_interleave(group, 1)
        inverse = _pseudo_inverse((call.scoring.scale * queries @ keys.mT).softmax(3))
        values, packing = inverse @ call._replace(q=queries).softmax(Full())[0], Packing()
        if key_mask is not None:
            # The landmarks of a short sequence are its keys, so its own values make the last step exact.
            lengths, ranks = key_mask.sum(1, keepdim=True), torch.arange(self.landmarks, device=keys.device)[None]
            own = real_tokens([call.v], key_mask, ranks)[0].repeat_interleave(group, 1)
            values, packing = own.where(lengths[..., None, None] <= self.landmarks, values), Packing(ranks < lengths)
        return call._replace(k=keys, v=values, packing=packing).softmax(Full())

    def _means(self, call: Call) -> list[Tensor]:
        count, slots, key_mask = self.landmarks, call.shape.kv_len, call.packing.key_mask
        if key_mask is None and slots % count == 0:
            return [block_means(x, slots // count) for x in (call.q, call.k)]
        lengths = slots if key_mask is None else key_mask.sum(1, keepdim=True).clamp(min=count)
        edges = (torch.arange(count + 1, device=call.q.device)[None] * lengths + count - 1) // count
        return segment_means([call.q, call.k], key_mask, edges[:, :-1], edges.diff(), (slots + count - 1) // count)


def _pseudo_inverse(weights: Tensor) -> Tensor:
    """Iterate `Z ← Z (13 - P (15 - P (7 - P))) / 4` with `P = A Z`, for each matrix `A` of softmax weights."""
    matrix = weights.flatten(0, 1)
    # Rows sum to 1, so the largest sum of a column bounds the squared norm, which makes the iteration converge.
    inverse = matrix.mT / matrix.sum(1, keepdim=True).amax(2, keepdim=True)
    for _ in range(ITERATIONS):
        series = product = matrix @ inverse
        for coefficient in (7, 15):
            series = torch.baddbmm(product, product, series, beta=coefficient, alpha=-1)
        inverse = torch.baddbmm(inverse, inverse, series, beta=13 / 4, alpha=-1 / 4)
    return inverse.reshape(weights.shape)
