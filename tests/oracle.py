"""Attention as its definition states it, sharing no code with the library: dense, and one document at a time."""

import itertools

import torch

import foveate as fv
from foveate.patterns import base, blocks, marked


def rule(pattern, i, j, row, query_slot, key_slot, b, h, length):
    """Which keys each query sees, from their positions `i` and `j` in a document of `length` real keys."""

    def again(part):
        return rule(part, i, j, row, query_slot, key_slot, b, h, length)

    def plane(table):
        table = table[(None,) * (4 - table.ndim)]
        return table[b % table.shape[0], h % table.shape[1]]

    match pattern:
        case None | fv.Full():
            return (i == i) & (j == j)
        case base.Union(parts):
            return torch.stack(torch.broadcast_tensors(*map(again, parts))).any(0)
        case base.Intersection(parts):
            return torch.stack(torch.broadcast_tensors(*map(again, parts))).all(0)
        case fv.Causal():
            return j <= i
        case fv.Window(before, after, dilation):
            return (-after * dilation <= i - j) & (i - j <= before * dilation) & ((i - j) % dilation == 0)
        case fv.Strided(stride):
            return (i - j) % stride == 0
        case fv.Chunks(size):
            return i // size == j // size
        case fv.Sinks(count):
            return j < count
        case fv.Global(torch.Tensor() as flags):
            return (flags[b, query_slot.clamp(min=0)] & (query_slot >= 0)) | flags[b, key_slot]
        case fv.Global(tokens):
            tokens = torch.tensor(tokens, dtype=torch.long)
            return torch.isin(i, tokens) | torch.isin(j, tokens)
        case marked.Summaries(stride, count):
            return j % stride >= stride - count
        case fv.Blocks(layout, size):
            return plane(layout)[i // size, j // size]
        case blocks.BigBird():
            # Its random blocks have no formula. Their properties are tested apart.
            count = length - min(0, int(i.min()))
            return pattern.mask(count, length)[i + count - length, j]
        case fv.Mask(tensor):
            return plane(tensor)[row % tensor.shape[-2], key_slot % tensor.shape[-1]]
        case fv.Rule(mask_mod):
            return mask_mod(torch.tensor(b), torch.tensor(h), row, key_slot)
    raise NotImplementedError(pattern)


def runs(values):
    """The slots of each run of equal values."""
    return [[slot for slot, _ in run] for _, run in itertools.groupby(enumerate(values.tolist()), lambda x: x[1])]


def visible(pattern, batch, heads, q_len, kv_len, key_mask=None, documents=None):
    """The `(batch, heads, q_len, kv_len)` mask, and the `(batch, q_len)` queries whose outputs are specified."""
    mask = torch.zeros(batch, heads, q_len, kv_len, dtype=torch.bool)
    specified = torch.ones(batch, q_len, dtype=torch.bool)
    leaves = [] if pattern is None else pattern.leaves()
    voids = not all(isinstance(leaf, fv.Full | fv.Mask | fv.Rule) for leaf in leaves)
    for b in range(batch if kv_len else 0):
        real = [True] * kv_len if key_mask is None else key_mask[b].bool().tolist()
        if isinstance(documents, tuple):
            pairs = zip(runs(documents[0][b]), runs(documents[1][b]))
        else:
            key_runs = [list(range(kv_len))] if documents is None else runs(documents[b])
            shift = kv_len - q_len
            pairs = [([r for r in range(q_len) if run[0] <= max(r + shift, 0) <= run[-1]], run) for run in key_runs]
        for rows, slots in pairs:
            keys = [slot for slot in slots if real[slot]]
            before = list(itertools.accumulate((real[slot] for slot in slots), initial=0))
            queries = []
            for number, row in enumerate(rows):
                offset = number + len(slots) - len(rows)
                if offset < 0:
                    queries.append((row, offset, offset))
                elif real[slots[offset]] or not voids:
                    queries.append((row, slots[offset], before[offset]))
                else:
                    specified[b, row] = False
            if queries and keys:
                row, slot, i = torch.tensor(queries).T[:, :, None]
                key_slot, j = torch.tensor(keys), torch.arange(len(keys))
                for h in range(heads):
                    seen = rule(pattern, i, j, row, slot, key_slot, b, h, len(keys))
                    mask[b, h, row, key_slot] = seen.expand(len(row), len(keys))
    return mask, specified


def dense_attention(q, k, v, mask, scale=None, softcap=None, sink_logits=None, gain=1.0):
    """The output and lse, computed in the dtype of the inputs. `gain` multiplies the weights, as dropout does."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    sinks = torch.full((q.shape[1],), -torch.inf) if sink_logits is None else sink_logits
    sinks = sinks.to(q)[:, None, None].expand(*q.shape[:3], 1)
    scores = torch.cat([scores.masked_fill(~mask, -torch.inf), sinks], -1)
    empty = scores.amax(-1, keepdim=True) == -torch.inf
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :-1] * gain
    return weights @ v, scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
