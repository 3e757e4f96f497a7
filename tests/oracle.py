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
        case fv.Neighborhood() | fv.Axial() | fv.Swin():
            seen = (query_slot >= pattern.offset) & (key_slot >= pattern.offset)
            cells = (on_grid(slot, pattern.grid, pattern.offset) for slot in (query_slot, key_slot))
            for axis, (x, y) in enumerate(zip(*cells)):
                seen = seen & along_axis(pattern, axis)[x, y]
            return seen
        case fv.Mask(tensor):
            return plane(tensor)[row % tensor.shape[-2], key_slot % tensor.shape[-1]]
        case fv.Rule(mask_mod):
            return mask_mod(torch.tensor(b), torch.tensor(h), row, key_slot)
    raise NotImplementedError(pattern)


def on_grid(slot, grid, offset):
    return torch.unravel_index((slot - offset).clamp(min=0), grid)


def along_axis(pattern, axis):
    """`(extent, extent)`: which coordinates see which."""
    extent = pattern.grid[axis]
    x, y = torch.arange(extent)[:, None], torch.arange(extent)
    if isinstance(pattern, fv.Axial):
        return (x - y).abs() <= (0 if axis != pattern.axis else extent if pattern.radius is None else pattern.radius)
    size = pattern.size[axis]
    if isinstance(pattern, fv.Swin):
        return (x + size - pattern.shift[axis]) // size == (y + size - pattern.shift[axis]) // size
    seen, dilation = torch.zeros(extent, extent, dtype=torch.bool), pattern.dilation[axis]
    for residue in (list(range(first, extent, dilation)) for first in range(dilation)):
        for place, cell in enumerate(residue):
            start = place - size + 1 if pattern.causal[axis] else min(max(place - size // 2, 0), len(residue) - size)
            seen[cell, residue[max(start, 0) : start + size]] = True
    return seen


def dense_bias(bias, values, batch, q_len, kv_len, key_mask=None, documents=None):
    """The bias of every pair within a document, from its table, tensor or slopes in `values`."""
    if isinstance(bias, torch.Tensor):
        return values
    dense = values.new_zeros(batch, len(values), q_len, kv_len)
    for b, row, slot, i, key_slot, j in documents_of(batch, q_len, kv_len, key_mask, documents, voids=False):
        if isinstance(bias, fv.ALiBi):
            dense[b][:, row, key_slot] = -values[:, None, None] * (i - j).abs()
            continue
        axes = [(i, j)]
        if bias.grid is not None:
            i, j = slot, key_slot
            axes = zip(on_grid(i, bias.grid, bias.offset), on_grid(j, bias.grid, bias.offset))
        entries = [(y - x).clamp(-(n // 2), n // 2) + n // 2 for (x, y), n in zip(axes, values.shape[1:])]
        has_bias = (i >= bias.offset) & (j >= bias.offset) if bias.offset or bias.grid else True
        dense[b][:, row, key_slot] = values[:, *entries] * has_bias
    return dense


def runs(values):
    """The slots of each run of equal values."""
    return [[slot for slot, _ in run] for _, run in itertools.groupby(enumerate(values.tolist()), lambda x: x[1])]


def documents_of(batch, q_len, kv_len, key_mask, documents, voids):
    """For each document: its sequence, its queries' rows, slots and positions, and its keys' slots and positions."""
    for b in range(batch if kv_len else 0):
        real = [True] * kv_len if key_mask is None else key_mask[b].bool().tolist()
        if isinstance(documents, tuple):
            pairs = zip(runs(documents[0][b]), runs(documents[1][b]))
        else:
            key_runs = [list(range(kv_len))] if documents is None else runs(documents[b])
            shift = kv_len - q_len
            pairs = [([r for r in range(q_len) if run[0] <= max(r + shift, 0) <= run[-1]], run) for run in key_runs]
        for rows, slots in pairs:
            keys = torch.tensor([slot for slot in slots if real[slot]], dtype=torch.long)
            before = list(itertools.accumulate((real[slot] for slot in slots), initial=0))
            queries = []
            for number, row in enumerate(rows):
                offset = number + len(slots) - len(rows)
                if offset < 0:
                    queries.append((row, offset, offset))
                elif real[slots[offset]] or not voids:
                    queries.append((row, slots[offset], before[offset]))
            yield b, *torch.tensor(queries, dtype=torch.long).view(-1, 3).T[:, :, None], keys, torch.arange(len(keys))


def visible(pattern, batch, heads, q_len, kv_len, key_mask=None, documents=None):
    """The `(batch, heads, q_len, kv_len)` mask, and the `(batch, q_len)` queries whose outputs are specified."""
    mask = torch.zeros(batch, heads, q_len, kv_len, dtype=torch.bool)
    specified = torch.ones(batch, q_len, dtype=torch.bool)
    by_slot = fv.Full | fv.Mask | fv.Rule | fv.Neighborhood | fv.Axial | fv.Swin
    voids = not all(isinstance(leaf, by_slot) for leaf in ([] if pattern is None else pattern.leaves()))
    for b, row, *_ in documents_of(batch, q_len, kv_len, key_mask, documents, voids=False):
        specified[b, row] = False
    for b, row, slot, i, key_slot, j in documents_of(batch, q_len, kv_len, key_mask, documents, voids):
        specified[b, row] = True
        for h in range(heads if len(row) and len(j) else 0):
            mask[b, h, row, key_slot] = rule(pattern, i, j, row, slot, key_slot, b, h, len(j)).expand(len(row), len(j))
    return mask, specified


def dense_attention(q, k, v, mask, scale=None, softcap=None, sink_logits=None, gain=1.0, bias=0.0):
    """The output and lse, computed in the dtype of the inputs. `gain` multiplies the weights, as dropout does."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    sinks = torch.full((q.shape[1],), -torch.inf) if sink_logits is None else sink_logits
    sinks = sinks.to(q)[:, None, None].expand(*q.shape[:3], 1)
    scores = torch.cat([(scores + bias).masked_fill(~mask, -torch.inf), sinks], -1)
    empty = scores.amax(-1, keepdim=True) == -torch.inf
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :-1] * gain
    return weights @ v, scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
