"""The relative and additive scores, against their formulas in float64."""

import random

import pytest
import torch
from checks import assert_as_accurate, results
from oracle import dense_attention, dense_bias, documents_of, visible
from strategies import Case, draw_bias, draw_case, draw_grid_case
from torch.func import functional_call
from torch.testing import assert_close

import foveate as fv
from foveate.analysis.measuring import peak_bytes
from foveate.kernels.cpu import additive
from foveate.methods.base import Call
from foveate.nn import scores

both = pytest.mark.parametrize("score", ["relative", "additive"])


class Attend(torch.nn.Module):
    def __init__(self, method):
        super().__init__()
        self.method = method

    def forward(self, q, k, v, **options):
        return fv.attention(q, k, v, self.method, **options)


def naive_products(score, case, q, k, weight):
    k = k.repeat_interleave(case.heads // case.kv_heads, 1)
    if score == "additive":
        return (torch.tanh(q[:, :, :, None] + k[:, :, None]) * weight[:, None, None]).sum(4)
    entries, radius = torch.zeros(case.batch, case.q_len, case.kv_len, dtype=torch.long), len(weight) // 2
    for b, row, _, i, slot, j in documents_of(*entries.shape, case.key_mask, case.documents, voids=False):
        entries[b, row, slot] = (j - i).clamp(-radius, radius) + radius
    return (q[:, :, :, None] * (k[:, :, None] + weight[entries][:, None])).sum(4)


def check(score, case, dtype=torch.float64, device="cpu", radius=3, bias=None, softcap=None, sinks=None):
    """The output, all gradients and the weights of one call, with NaN in its padded keys and values."""
    sizes, packing = (case.q_len, case.kv_len), {"key_mask": case.key_mask, "documents": case.documents}
    mask, specified = visible(case.pattern, case.batch, case.heads, *sizes, **packing)
    method = scores.scored(case.pattern, score, radius if score == "relative" else None, case.heads, 4)
    shapes = [(case.heads, case.q_len), *[(case.kv_heads, case.kv_len)] * 2]
    inputs = [torch.randn(case.batch, *shape, 4).to(dtype) for shape in shapes] + [method.weight.detach().to(dtype)]
    upstream, dense = [torch.randn_like(inputs[0]) * specified[:, None, :, None]], torch.zeros(())
    if bias is not None:
        values = bias.table if isinstance(bias, fv.RelativeBias) else getattr(bias, "slopes", bias)
        dense = dense_bias(bias, values.detach().double(), case.batch, *sizes, **packing)
    options = {"key_mask": case.to(device).key_mask, "documents": case.to(device).documents, "scale": 0.7}
    options |= {"bias": bias, "softcap": softcap, "sink_logits": sinks}

    def formula(q, k, v, weight):
        logits = naive_products(score, case, q, k, weight) * 0.7
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        out, _ = dense_attention(q, k, v, mask, 0, sink_logits=sinks, bias=logits + dense.to(q.dtype))
        return [out * specified[:, None, :, None]]

    def library(q, k, v, weight):
        out = functional_call(Attend(method), {"method.weight": weight}, (q, k, v), options)
        return [out * specified[:, None, :, None].to(device)]

    exact, plain = results(formula, [x.double() for x in inputs], upstream), results(formula, inputs, upstream)
    v = inputs[2].repeat_interleave(case.heads // case.kv_heads, 1)
    if case.key_mask is not None:
        inputs[1:3] = [x.masked_fill(~case.key_mask[:, None, :, None], torch.nan) for x in inputs[1:3]]
    found = results(library, [x.to(device) for x in inputs], upstream)
    for name, *versions in zip(["out", "d_q", "d_k", "d_v", "d_weight"], found, plain, exact):
        assert_as_accurate(*versions, name, case.batch * case.q_len if name == "d_weight" else 1)
    if dtype == torch.float64:
        weights = fv.attention_weights(*inputs[:2], method.double(), rows=slice(None), **options)
        assert_close(weights @ v * specified[:, None, :, None], exact[0])


@both
@pytest.mark.parametrize("seed", range(40))
def test_drawn_calls(score, seed, monkeypatch, poisoned_memory):
    case, *grid = draw_grid_case(seed, 80) if seed % 4 == 0 else [draw_case(seed, 150)]
    choose = random.Random(seed).choice
    monkeypatch.setattr(additive, "TERMS_PER_THREAD", choose([2**12, 2**18]))
    monkeypatch.setattr(scores, "LARGEST_HEAD", choose([256, 20]))
    options = {"bias": choose([None, None, draw_bias(seed, case, *grid)]), "softcap": choose([None, None, 1.5])}
    sinks = choose([None, torch.randn(case.heads, dtype=torch.float64)])
    check(score, case, radius=choose([1, 3, 16, 40]), sinks=sinks, **options)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("pattern", "q_len"), [(fv.Causal(), 200), (fv.Window(20, 9), 200), (fv.Full(), 5)], ids=repr)
def test_lower_precision(score, pattern, q_len, dtype, device):
    check(score, Case(pattern, 1, 4, 2, q_len, 200), dtype, device)


@both
def test_the_layer_matches_the_formula(score):
    layer, case = fv.nn.Attention(16, 4, kv_heads=2, context_dim=6, score=score).double(), Case(None, 2, 4, 2, 30, 50)
    x, context = torch.randn(2, 30, 16).double(), torch.randn(2, 50, 6).double()
    case.key_mask = torch.arange(50) < torch.tensor([[50], [35]])
    projected = layer.q_proj(x), layer.k_proj(context), layer.v_proj(context)
    q, k, v = (y.unflatten(2, (-1, 4)).transpose(1, 2) for y in projected)
    logits = naive_products(score, case, q, k, layer.method.weight) * (0.5 if score == "relative" else 1)
    weights = logits.masked_fill(~case.key_mask[:, None, None], -torch.inf).softmax(3)
    expected = layer.o_proj((weights @ v.repeat_interleave(2, 1)).transpose(1, 2).flatten(2))
    assert_close(layer(x, context, case.key_mask), expected)
    assert_close(layer.weights(x, [3, -1], context, case.key_mask), weights[:, :, [3, -1]])


@both
def test_gradcheck_with_dropout(score):
    layer = fv.nn.Attention(4, 2, method=fv.Window(30, 2), score=score, dropout=0.3, dtype=torch.float64)
    x = torch.randn(1, 24, 4, dtype=torch.float64, requires_grad=True)

    def run(x, weight):
        torch.manual_seed(1)
        return functional_call(layer, {"method.weight": weight}, x)

    assert torch.autograd.gradcheck(run, (x, layer.method.weight), fast_mode=True)
    assert not torch.allclose(layer(x), layer.eval()(x))


@both
@pytest.mark.parametrize("text", ["Causal()", "Window(40, 0)", "Causal() & (Sinks(2) | Chunks(50))"])
@torch.no_grad()
def test_a_cache_equals_one_call(score, text, device):
    layer = fv.nn.Attention(16, 4, kv_heads=2, method=fv.parse(text), score=score, positions=fv.ALiBi(4), device=device)
    x, cache = torch.randn(2, 400, 16, device=device), layer.new_cache(2)
    real = torch.arange(400, device=device) >= torch.tensor([[0], [70]], device=device)
    sizes = [200, 1, 1, 60, 3, 130, 1, 4]
    steps = [layer(part, key_mask=mask, cache=cache) for part, mask in zip(x.split(sizes, 1), real.split(sizes, 1))]
    assert_close(torch.cat(steps, 1)[real], layer(x, key_mask=real)[real])


@both
@torch.no_grad()
def test_a_window_evicts(score):
    layer, sizes = fv.nn.Attention(8, 2, method=fv.Window(40, 0), score=score), []
    x, cache = torch.randn(1, 3000, 8), layer.new_cache(1)
    for part in x[:, :-1].split(100, 1):
        layer(part, cache=cache)
        sizes.append(cache.nbytes)
    assert max(sizes) == max(sizes[:10])
    assert_close(layer(x[:, -1:], cache=cache), layer(x)[:, -1:])


@torch.no_grad()
def test_additive_cross_attention_keeps_its_context():
    layer, x, context = fv.nn.Attention(8, 2, score="additive"), torch.randn(1, 2, 8), torch.randn(1, 9, 8)
    cache = layer.new_cache(1)
    assert_close(torch.cat([layer(x[:, :1], context, cache=cache), layer(x[:, 1:], cache=cache)], 1), layer(x, context))


@both
def test_autocast_and_compilation(score):
    layer, x = fv.nn.Attention(16, 2, kv_heads=1, method=fv.Window(30, 20), score=score), torch.randn(2, 50, 16)
    options = {"key_mask": torch.rand(2, 50) < 0.9, "documents": torch.arange(50).expand(2, -1) // 40}
    found = []
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        out = run(x, **options)
        found.append([out, *torch.autograd.grad(out.square().sum(), list(layer.parameters()))])
    assert_close(*found)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x, **options)
    assert out.dtype == torch.bfloat16
    assert torch.autograd.grad(out.sum(), layer.method.weight)[0].isfinite().all()


@both
def test_memory_and_work_follow_the_length_and_the_window(score):
    method, q = scores.scored(fv.Window(31, 0), score, None, 1, 8), torch.randn(1, 1, 16384, 8, requires_grad=True)
    assert peak_bytes(lambda: fv.attention(q, q, q, method).sum().backward(), q.device) < 16384**2 // 8
    work = []
    method(Call(q, q, q, fv.planning.Packing(), fv.kernels.Scoring(1.0), fv.Full(), work=work))
    assert 16384 * 32 <= sum(map(int, work)) <= 16384 * 256


@both
def test_full_attention_holds_no_matrix(score):
    method, q = scores.scored(fv.Full(), score, None, 1, 2), torch.randn(1, 1, 6144, 2, requires_grad=True)
    threads = torch.get_num_threads()
    assert peak_bytes(lambda: fv.attention(q, q, q, method).sum().backward(), q.device) < threads * 6144**2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "additive", "method": fv.Linear(causal=True)}, r"Linear\(.* cannot honour the additive score"),
        ({"score": "relative", "method": fv.Mix(fv.Causal())}, r"Mix\(.* cannot honour the relative score"),
        ({"score": "relative", "radius": 0}, "radius must be at least 1"),
        ({"score": "relative", "radius": 2**28}, "weights in a tensor"),
        ({"score": "relative", "head_dim": 256}, "fewer than 256 features"),
        ({"radius": 4}, "only the relative score has a radius"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fv.nn.Attention(16, 2, **options)
