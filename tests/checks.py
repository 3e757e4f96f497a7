"""Compare `fv.attention` with the float64 oracle, within a tolerance that is derived and not chosen."""

import torch
from oracle import dense_attention, dense_bias, visible

import foveate as fv


def assert_as_accurate(found, plain, exact, name="result", terms=1):
    """The error against `exact` is at most twice that of `plain` PyTorch in the same dtype, plus rounding.

    Where an element sums many `terms` that may cancel, their roundings add up as a random walk does.
    """
    assert found.shape == exact.shape, name
    precision = torch.finfo(found.dtype).eps
    found, plain, exact = (x.detach().cpu().double() for x in (found, plain, exact))
    finite = exact.isfinite()
    assert torch.equal(found[~finite], exact[~finite]), name
    if finite.any():
        found, plain, exact = found[finite], plain[finite], exact[finite]
        # Half precision is rounded once from a wide sum. A wide result is that sum, whose order is free, and the
        # float64 oracle is itself one.
        steps = 1 if precision > 1e-4 else 16 if precision > 1e-10 else 1024
        limit = 2 * (plain - exact).abs().max() + steps * precision * exact.abs().max().clamp(min=terms**0.5)
        error = (found - exact).abs().max()
        assert error <= limit, f"{name} is off by {error:.3g}, more than {limit:.3g}"


def results(attend, inputs, upstream):
    """The outputs of `attend`, and the gradients of its inputs."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = attend(*leaves)
    upstream = [gradient.to(output) for gradient, output in zip(upstream, outputs)]
    return [*outputs, *torch.autograd.grad(outputs[: len(upstream)], leaves, upstream, materialize_grads=True)]


def check_case(
    case,
    dtype=torch.float64,
    device="cpu",
    *,
    size=8,
    value_size=None,
    sinks=False,
    d_lse=False,
    lse=True,
    bias=None,
    **scoring,
):
    """Check the output, the lse and all gradients of one call, with NaN in its padded keys and values."""
    batch, heads, kv_heads, q_len, kv_len = case.batch, case.heads, case.kv_heads, case.q_len, case.kv_len
    mask, specified = visible(case.pattern, batch, heads, q_len, kv_len, case.key_mask, case.documents)
    value_size, specified = value_size or size, specified[:, None].expand(-1, heads, -1)
    shapes = [(heads, q_len, size), (kv_heads, kv_len, size), (kv_heads, kv_len, value_size)]
    inputs = [torch.randn(batch, *shape).to(dtype) for shape in shapes] + [torch.randn(heads).to(dtype)] * sinks
    values = bias.table if isinstance(bias, fv.RelativeBias) else bias.slopes if isinstance(bias, fv.ALiBi) else bias
    learns = values is not None and values.requires_grad
    inputs += [values.detach().to(dtype)] if learns else []
    upstream = [torch.randn(batch, heads, q_len, value_size).to(dtype) * specified[..., None]]
    upstream += [torch.randn(batch, heads, q_len).to(dtype) * specified * mask.any(-1)] * d_lse

    def oracle(q, k, v, *others):
        options = {"sink_logits": others[0] if sinks else None, **scoring}
        if bias is not None:
            own = others[-1] if learns else values.to(dtype).to(q.dtype)
            options["bias"] = dense_bias(bias, own, batch, q_len, kv_len, case.key_mask, case.documents)
        return dense_attention(q, k, v, mask, **options)

    def library(q, k, v, *others):
        call = case.to(device)
        options = {"key_mask": call.key_mask, "documents": call.documents, "sink_logits": others[0] if sinks else None}
        if bias is not None:
            options["bias"] = own = others[-1] if learns else values.to(device, dtype)
            if isinstance(bias, fv.RelativeBias):
                options["bias"] = fv.RelativeBias(own, bias.grid, bias.offset)
            elif isinstance(bias, fv.ALiBi):
                options["bias"] = fv.ALiBi(own)
        found = fv.attention(q, k, v, call.pattern, return_lse=lse, **options, **scoring)
        return found if lse else (found,)

    exact, plain = results(oracle, [x.double() for x in inputs], upstream), results(oracle, inputs, upstream)
    if case.key_mask is not None:
        inputs[1:3] = [x.masked_fill(~case.key_mask[:, None, :, None], torch.nan) for x in inputs[1:3]]
    found = [x.cpu() for x in results(library, [x.to(device) for x in inputs], upstream)]

    assert found[0].dtype == dtype
    assert found[0].isfinite().all()
    names = ["out", "lse", "d_q", "d_k", "d_v", *["d_sinks"] * sinks, "d_bias"]
    if not lse:
        del names[1], plain[1], exact[1]
    for name, *versions in zip(names, found, plain, exact):
        # An entry of a table sums a term from every row.
        terms = batch * q_len if name == "d_bias" and not isinstance(bias, torch.Tensor) else 1
        # A slope's gradient weighs each of those by a distance.
        terms *= kv_len if name == "d_bias" and isinstance(bias, fv.ALiBi) else 1
        assert_as_accurate(*(x[specified] if name in ("out", "lse") else x for x in versions), name, terms)
