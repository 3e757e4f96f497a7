"""The low-rank methods as their definitions state them, sharing no code with the library.

Each formula takes one unpadded sequence as `(1, heads, length, size)` tensors, with `k` and `v` repeated for the group,
and computes in their dtype.
"""

import torch
from oracle import dense_attention


def linformer(method, q, k, v, scale):
    return dense_attention(q, *mixtures(method, q, k, v), scale)[0]


def pooled(method, q, k, v, scale):
    return dense_attention(q, *summaries(method, q, k, v), scale)[0]


def nystrom(method, q, k, v, scale):
    def weights(queries, keys):
        return (queries @ keys.mT * (q.shape[3] ** -0.5 if scale is None else scale)).softmax(-1)

    length, count = k.shape[2], method.landmarks
    if length <= count:
        return weights(q, k) @ v
    segment = torch.arange(length) * count // length
    q_means, k_means = (torch.stack([x[:, :, segment == s].mean(2) for s in range(count)], 2) for x in (q, k))
    middle, one = weights(q_means, k_means), torch.eye(count).to(q)
    inverse = middle.mT / middle.sum(-2).amax(-1)[..., None, None]
    for _ in range(6):
        product = middle @ inverse
        inverse = inverse @ (13 * one - product @ (15 * one - product @ (7 * one - product))) / 4
    return weights(q, k_means) @ inverse @ (weights(q_means, k) @ v)


def mixtures(method, q, k, v):
    """Linformer's keys and values, and which of them each query sees."""
    length = k.shape[2]
    seen = torch.full((q.shape[2], method.rank), length > 0, device=q.device)
    return method.key_projection[:, :length].to(k) @ k, method.value_projection[:, :length].to(v) @ v, seen


def summaries(method, q, k, v):
    """The same for `Pooled`."""
    length, block = k.shape[2], method.block
    starts = range(0, length, block)
    k, v = (
        torch.cat([x[:, :, :0], *(x[:, :, s : s + block].mean(2, keepdim=True) for s in starts)], 2) for x in (k, v)
    )
    positions = torch.arange(length - q.shape[2], length, device=q.device)[:, None]
    return k, v, (q.new_tensor(starts, dtype=torch.long) + block - 1 <= positions) | (not method.causal)
