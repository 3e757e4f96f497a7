"""The linear scan through batched matrix products. A value has a last feature of 1, whose sum is the mass."""

import torch
from torch import Tensor

from foveate.kernels.cpu.scan.cutting import Span, groups, spans
from foveate.kernels.cpu.scan.fading import Fading
from foveate.kernels.cpu.scan.spoiling import spoiled_documents
from foveate.kernels.scanning import LEAST_MASS, Scan
from foveate.kernels.tensors import empty_like, wide


def forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, scan: Scan) -> tuple[Tensor, Tensor, Tensor]:
    out, mass, last = _forward(q, k, v, first, scan)
    for sequence, queries, keys, own, is_first, _ in spoiled_documents(last, scan):
        state = first[sequence] if is_first and first is not None else None
        out[queries], mass[queries], last[sequence] = _forward(q[queries], k[keys], v[keys], state, own)
    return out, mass, last


def backward(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    results: tuple[Tensor, Tensor, Tensor],
    upstream: tuple[Tensor, Tensor | None, Tensor | None],
    scan: Scan,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (q, k, v, first), (out, mass, last), (d_out, d_mass, d_last) = inputs, results, upstream
    d_q, d_k, d_v, d_first = _backward(inputs, results, upstream, scan)
    for sequence, queries, keys, own, is_first, is_last in spoiled_documents(d_first, scan):
        state = first[sequence] if is_first and first is not None else None
        d_state = d_last[sequence] if is_last and d_last is not None else None
        d_q[queries], d_k[keys], d_v[keys], d_state = _backward(
            (q[queries], k[keys], v[keys], state),
            (out[queries], mass[queries], last[sequence]),
            (d_out[queries], None if d_mass is None else d_mass[queries], d_state),
            own,
        )
        if is_first:
            d_first[sequence] = d_state
    return d_q, d_k, d_v, d_first


def _forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, scan: Scan) -> tuple[Tensor, Tensor, Tensor]:
    dtype, last = wide(v.dtype), _copy_of(first, k, v)
    out, mass = empty_like(q, v.shape[3], v.dtype), q.new_empty(*q.shape[:3], 1, dtype=dtype)

    def write(span: Span, sums: Tensor) -> None:
        sums = span.unstacked(sums)
        masses = span.view(mass).copy_(sums[..., -1:])
        torch.div(sums[..., :-1], masses.masked_fill(masses == 0, torch.inf), out=span.view(out))

    for sequences in groups(q, v, max(q.shape[2], k.shape[2])):
        state = last[sequences]
        for span in spans(q, v, sequences, k.shape[2], scan.causal, dtype):
            with span.products(q):
                fading, keys, values = Fading(span, scan.gates), *_keys(span, k, v, scan)
                states, state = fading.carry(state, keys, fading.to_end(values))
                if scan.causal:
                    write(span, _read(fading, _queries(span, q, scan), keys, values, states))
        last[sequences] = state
        for span in [] if scan.causal else spans(q, v, sequences, q.shape[2], False, dtype):
            with span.products(q):
                write(span, torch.bmm(_queries(span, q, scan), state.flatten(0, 1)))
    return out, mass.squeeze(-1), last


def _backward(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    results: tuple[Tensor, Tensor, Tensor],
    upstream: tuple[Tensor, Tensor | None, Tensor | None],
    scan: Scan,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A sweep forwards gives the queries' gradient, and one backwards the rest. No tile's state is stored."""
    (q, k, v, first), (out, mass, last), (d_out, d_mass, d_last) = inputs, results, upstream
    dtype, d_first, first = wide(v.dtype), _copy_of(d_last, k, v), _copy_of(first, k, v)
    d_q, d_k, d_v = (empty_like(x, x.shape[3], x.dtype) for x in (q, k, v))
    inverse = mass.reciprocal().masked_fill_(mass.abs() < LEAST_MASS[dtype], 0).unsqueeze(-1)
    d_whole_mass = torch.zeros_like(inverse) if d_mass is None else d_mass.unsqueeze(-1).clone()

    def d_sums(span: Span) -> Tensor:
        sums = span.extended(d_out, span.view(d_whole_mass))
        span.unstacked(sums)[..., :-1] *= span.view(inverse)
        return sums

    for sequences in groups(q, v, max(q.shape[2], k.shape[2])):
        state, d_state = (first if scan.causal else last)[sequences], d_first[sequences]
        for span in spans(q, v, sequences, q.shape[2], scan.causal, dtype):
            with span.products(q):
                queries, states, exact = _queries(span, q, scan), state.flatten(0, 1), span.view(out)
                if scan.causal:
                    fading, keys, values = Fading(span, scan.gates), *_keys(span, k, v, scan)
                    states, state = fading.carry(state, keys, fading.to_end(values))
                if exact.dtype != dtype:
                    # A query's gradient is a small difference of large sums, which the output's rounding would swamp.
                    sums = _read(fading, queries, keys, values, states) if scan.causal else torch.bmm(queries, states)
                    exact = span.unstacked(sums)[..., :-1].mul_(span.view(inverse))
                delta = (exact * span.view(d_out)).sum(-1, keepdim=True)
                span.view(d_whole_mass).addcmul_(delta, span.view(inverse), value=-1)
                sums = d_sums(span)
                if scan.causal:
                    d_queries = _read(fading, sums, values, keys, states.mT)
                else:
                    d_queries = torch.bmm(sums, states.mT)
                    d_state.flatten(0, 1).baddbmm_(queries.mT, sums)
            span.write_gradient(d_q, d_queries, queries, scan.features, scan.real_queries)

        for span in reversed(spans(q, v, sequences, k.shape[2], scan.causal, dtype)):
            with span.products(q):
                fading, keys, values = Fading(span, scan.gates), *_keys(span, k, v, scan)
                if scan.causal:
                    queries, sums = _queries(span, q, scan), d_sums(span)
                    d_states, d_state = fading.carry(d_state, queries, fading.from_start(sums), backwards=True)
                else:
                    d_states, d_state = d_state.flatten(0, 1), fading.across(d_state)
                d_keys = torch.bmm(fading.to_end(values), d_states.mT)
                d_values = fading.to_end(torch.bmm(keys, d_states))
                if scan.causal:
                    d_keys.baddbmm_(fading.pairs(torch.bmm(sums, values.mT)).mT, queries)
                    d_values.baddbmm_(fading.pairs(torch.bmm(queries, keys.mT)).mT, sums)
            span.write_gradient(d_k, d_keys, keys, scan.features, scan.real_keys)
            span.write(d_v, d_values[..., :-1], scan.real_keys)
        d_first[sequences] = d_state
    return d_q, d_k, d_v, d_first


def _read(fading: Fading, queries: Tensor, keys: Tensor, values: Tensor, states: Tensor) -> Tensor:
    """Each query's sum over the state before its tile, and over the tile's keys up to its own."""
    return fading.from_start(torch.bmm(queries, states)).baddbmm_(fading.pairs(torch.bmm(queries, keys.mT)), values)


def _queries(span: Span, q: Tensor, scan: Scan) -> Tensor:
    return span.features(q, scan.features, scan.real_queries)


def _keys(span: Span, k: Tensor, v: Tensor, scan: Scan) -> tuple[Tensor, Tensor]:
    return span.features(k, scan.features, scan.real_keys), span.extended(v, 1, scan.real_keys)


def _copy_of(state: Tensor | None, k: Tensor, v: Tensor) -> Tensor:
    if state is not None:
        return state.clone(memory_format=torch.contiguous_format)
    return v.new_zeros(*k.shape[:2], k.shape[3], v.shape[3] + 1, dtype=wide(v.dtype))
