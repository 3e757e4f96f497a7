"""Every method that is not a pattern, by its quadratic formula, one document at a time."""

import copy
import math

import low_rank_oracle
import torch
from checks import assert_as_accurate
from oracle import dense_attention, documents_of, visible

import foveate as fv


def kernel(features, q, k):
    """`φ(q_i)·φ(k_j)` of every pair."""
    if isinstance(features, fv.features.Polynomial):
        return (q @ k.mT + features.c) ** features.degree

    def phi(x):
        if isinstance(features, fv.features.Exp):
            return (x @ features.weight.to(x).T + features.bias.to(x)).exp()
        if features == "elu":
            return torch.where(x > 0, x + 1, x.clamp(max=0).exp())
        return x.relu() if features == "relu" else features(x)

    return phi(q) @ phi(k).mT


def normalised(weights, v):
    mass = weights.sum(-1, keepdim=True)
    return weights / mass.where(mass != 0, 1) * (mass != 0) @ v


def alone(method, q, k, v, scale):
    """One unpadded sequence, with `k` and `v` repeated for the group."""
    heads, q_len, kv_len = q.shape[1], q.shape[2], k.shape[2]
    i, j = torch.arange(kv_len - q_len, kv_len)[:, None], torch.arange(kv_len)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if isinstance(method, fv.Pattern):
        return dense_attention(q, k, v, visible(method, 1, heads, q_len, kv_len)[0], scale)[0]
    seen = (j <= i) | (not method.causal)
    match method:
        case fv.Linear():
            weights = kernel(method.features, q, k) * seen
            if method.decay:
                decay = torch.tensor(method.decay, dtype=torch.float64).repeat_interleave(heads // len(method.decay))
                weights = weights * (decay[:, None, None] ** (i - j).clamp(min=0)).to(q)
            return normalised(weights * (i // method.chunk == j // method.chunk) if method.chunk else weights, v)
        case fv.Performer():
            x, y = q * math.copysign(abs(scale) ** 0.5, scale), k * abs(scale) ** 0.5
            x, y = (z @ method.projection.to(z).T - z.square().sum(-1, keepdim=True) / 2 for z in (x, y))
            return dense_attention(q, k, v, seen, 0, bias=(x[:, :, :, None] + y[:, :, None]).logsumexp(-1))[0]
        case fv.LocalLinear():
            near = (i - j).abs() < method.window
            return normalised(torch.where(near, (scale * q @ k.mT).exp(), kernel(method.features, q, k)) * seen, v)
        case fv.Mix():
            parts = zip(method.logits.to(q).softmax(0), method.methods)
            return sum(share * alone(part, q, k, v, scale) for share, part in parts)
        case fv.ByLength():
            out, lengths = 0, i + 1 if method.causal else torch.full_like(i, kv_len)
            for part, least, limit in zip(method.methods, method.lengths, [*method.lengths[1:], math.inf]):
                if (rows := (lengths.clamp(min=0) >= least) & (lengths < limit)).any():
                    out = out + rows * alone(part, q, k, v, scale)
            return out
    return getattr(low_rank_oracle, type(method).__name__.lower())(method, q, k, v, scale)


def voids_queries(method):
    """Whether a query at a padded slot has no specified output."""
    is_free = isinstance(method, fv.Linear | fv.Performer | fv.Linformer) and not getattr(method, "chunk", None)
    return method.causal or not is_free


def formula(method, q, k, v, key_mask=None, documents=None, scale=None):
    """The output, and the `(batch, q_len)` queries for which it is specified."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    out, specified = q.new_zeros(*q.shape[:3], v.shape[3]), torch.zeros(len(q), q.shape[2], dtype=torch.bool)
    layout = len(q), q.shape[2], k.shape[2], key_mask, documents, voids_queries(method)
    for b, rows, _, _, slots, _ in documents_of(*layout):
        specified[b, rows] = True
        if len(rows) and len(slots):
            out[b][:, rows[:, 0]] = alone(
                method, q[[b]][:, :, rows[:, 0]], k[[b]][:, :, slots], v[[b]][:, :, slots], scale
            )[0]
    return out + 0 * q.sum(), specified


def check_method(method, case, dtype=torch.float64, device="cpu", *, size=8, value_size=None, scale=None, spread=1.0):
    """Check the output and the gradients of inputs and parameters, with NaN in padded keys and values."""
    shapes = [(case.heads, case.q_len, size), (case.kv_heads, case.kv_len, size)]
    inputs = [(spread * torch.randn(case.batch, *shape)).to(dtype) for shape in shapes]
    inputs.append(torch.randn(case.batch, case.kv_heads, case.kv_len, value_size or size).to(dtype))
    specified = formula(method, *inputs, case.key_mask, case.documents)[1][:, None, :, None]
    upstream = [torch.randn(case.batch, case.heads, case.q_len, value_size or size).to(dtype) * specified]

    def found_by(attend, inputs):
        own = copy.deepcopy(method).to(inputs[0].device)
        for parameter in own.parameters():
            parameter.data = parameter.data.to(inputs[0].dtype)
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = attend(own, *leaves)
        gradients = torch.autograd.grad(out, [*leaves, *own.parameters()], upstream[0].to(out), materialize_grads=True)
        assert out.isfinite().all()
        return [out.cpu() * specified, *gradients]

    def oracle(own, q, k, v):
        return formula(own, q, k, v, case.key_mask, case.documents, scale)[0]

    def library(own, q, k, v):
        call = case.to(device)
        return fv.attention(q, k, v, own, key_mask=call.key_mask, documents=call.documents, scale=scale)

    method = copy.deepcopy(method)
    for parameter in method.parameters():
        parameter.data = parameter.data.to(dtype)
    exact, plain = found_by(oracle, [x.double() for x in inputs]), found_by(oracle, inputs)
    if case.key_mask is not None:
        inputs[1:] = [x.masked_fill(~case.key_mask[:, None, :, None], torch.nan) for x in inputs[1:]]
    found = found_by(library, [x.to(device) for x in inputs])
    assert found[0].dtype == dtype
    names = ["out", "d_q", "d_k", "d_v", *dict(method.named_parameters())]
    for number, (name, *versions) in enumerate(zip(names, found, plain, exact)):
        # A parameter's gradient sums a term from every row.
        assert_as_accurate(*versions, name, terms=upstream[0].numel() if number > 3 else 1)
