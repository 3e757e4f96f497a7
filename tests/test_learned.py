"""`Router` and `LearnedBlocks`: against a dense formula with its straight-through gradients, and in use."""

import copy
import math
import random
from fractions import Fraction
from functools import partial
from unittest import mock

import pytest
import torch
from checks import assert_as_accurate
from torch.nn.functional import gelu, mse_loss
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from triton_processes import interpreted

import foveate as fv
from foveate.analysis.measuring import peak_bytes
from foveate.methods.base import Call, run
from foveate.methods.learned import layout, router, seating, tiling

KINDS = ["router", "layout"]
both = pytest.mark.parametrize("kind", KINDS)
both_ways = pytest.mark.parametrize("causal", [True, False])


def make(kind, causal=True, block=8, heads=4, length=400, top_k=2, density=0.3, size=8):
    """With random weights, as if trained."""
    if kind == "router":
        method = fv.Router(size, block, top_k, causal=causal)
    else:
        method = fv.LearnedBlocks(heads, length, block, density, causal=causal)
    for weight in method.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return method


def draw(length, batch=2, heads=4, kv_heads=2, size=8, **options):
    return [torch.randn(batch, count, length, size, **options) for count in (heads, kv_heads, kv_heads)]


def block_scores(method, weights, q, k, own, scale):
    """Each row's score for every block, and how many it picks."""
    if isinstance(method, fv.Router):
        means = torch.stack([x.mean(1) for x in k.split(method.block, 1)], 1)
        summaries = means + gelu(means @ weights[0].T + weights[1]) @ weights[2].T
        return scale * q @ summaries.mT, [method.top_k] * len(own)
    density, count = Fraction(str(method.density)), weights[0].shape[2]
    shares = [density * (2 * row + 1) / 2 if method.causal else max(density * count - 1, 0) for row in own.tolist()]
    return weights[0][:, own], list(map(math.floor, shares))


def alone(method, weights, q, k, v, sinks, scale, softcap):
    """One document of `(heads, length, size)`, with constant noise. The choice is made in `weights`' precision."""
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    i, j, precise = torch.arange(k.shape[1] - q.shape[1], k.shape[1]), torch.arange(k.shape[1]), weights[0].dtype
    own = i.clamp(min=0) // method.block
    scores, counts = block_scores(method, weights, q.to(precise), k.to(precise), own, scale)
    numbers, scores = torch.arange(scores.shape[2]), scores / method.temperature
    scores = scores.where(numbers < own[:, None] if method.causal else numbers != own[:, None], -1e9)
    rank, counts = scores.argsort(dim=2, descending=True).argsort(2), torch.tensor(counts)[:, None]
    gates = ((rank < counts) & (scores > -1e9)).to(precise)
    if method.training:
        runner_up = (scores * (rank == counts)).sum(2, keepdim=True).where(counts < len(numbers), -1e9)
        soft = (scores - runner_up.detach()).sigmoid()
        gates = gates * (1 + (soft - soft.detach()))
    gates = (gates + (numbers == own[:, None]))[..., j // method.block] * ((j <= i[:, None]) | (not method.causal))
    logits = scale * q @ k.mT
    terms = gates * (logits if softcap is None else softcap * (logits / softcap).tanh()).to(precise).exp()
    mass = terms.sum(2) + (0 if sinks is None else sinks.exp()[:, None])
    safe = mass.where(mass > 0, 1)
    return (terms / safe[..., None]).to(v.dtype) @ v, safe.log().where(mass > 0, -torch.inf)


def dense(method, weights, q, k, v, sinks, real, documents, scale, softcap):
    """Zeros at padded queries."""
    out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_zeros(q.shape[:3], dtype=weights[0].dtype)
    slots = torch.arange(k.shape[2] - q.shape[2], k.shape[2]).clamp(min=0)
    for sequence in range(len(q)):
        for document in documents[sequence].unique():
            keys = real[sequence] & (documents[sequence] == document)
            if (rows := keys[slots]).any():
                inputs = q[sequence][:, rows], k[sequence][:, keys], v[sequence][:, keys]
                out[sequence][:, rows], lse[sequence][:, rows] = alone(method, weights, *inputs, sinks, scale, softcap)
    return out + 0 * q.sum(), lse


def check(method, q_len, kv_len, *, real=None, documents=None, heads=4, kv_heads=2, value_size=8, sinks=False,
          scale=0.4, softcap=None, dtype=torch.float64, device="cpu", batch=2):  # fmt: skip
    """The output, the lse and every gradient, with NaN in the padding."""
    shapes = [(heads, q_len, 8), (kv_heads, kv_len, 8), (kv_heads, kv_len, value_size)]
    inputs = [torch.randn(batch, *shape).to(dtype) for shape in shapes] + [torch.randn(heads).to(dtype)] * sinks
    is_real = torch.ones(batch, kv_len, dtype=torch.bool) if real is None else real
    specified = is_real[:, None, torch.arange(kv_len - q_len, kv_len).clamp(min=0)]
    upstream = [torch.randn(batch, heads, q_len, value_size).to(dtype), torch.randn(batch, heads, q_len).to(dtype)]
    wide = torch.promote_types(dtype, torch.float32)

    def with_gradients(out, lse, leaves):
        out, lse = out.cpu().where(specified[..., None], 0), lse.cpu().where(specified, 0)
        loss = (out * upstream[0]).sum() + (lse.where(lse.isfinite(), 0) * upstream[1]).sum()
        return [out, lse, *torch.autograd.grad(loss, leaves, materialize_grads=True)]

    def oracle(low, high):
        leaves = [x.to(low).detach().requires_grad_() for x in inputs]
        weights = [x.detach().to(high).requires_grad_() for x in method.parameters()]
        labels = torch.zeros_like(is_real) if documents is None else documents
        found = dense(method, weights, *leaves[:3], leaves[3] if sinks else None, is_real, labels, scale, softcap)
        return with_gradients(*found, leaves + weights * method.training)

    exact, plain = oracle(torch.float64, torch.float64), oracle(dtype, wide)
    hidden = [~specified, ~is_real[:, None], ~is_real[:, None]]
    inputs[:3] = [x.masked_fill(padding[..., None], torch.nan) for x, padding in zip(inputs, hidden)]
    leaves, method = [x.to(device).requires_grad_() for x in inputs], method.to(wide)
    options = {"key_mask": real, "documents": documents, "sink_logits": leaves[3] if sinks else None}
    options = {name: x.to(device) for name, x in options.items() if x is not None}
    with mock.patch.object(torch, "rand_like", lambda x: torch.full_like(x, math.exp(-1))):
        out, lse = fv.attention(*leaves[:3], method, scale=scale, softcap=softcap, return_lse=True, **options)
    assert out.dtype == dtype and out.isfinite().all()
    found = with_gradients(out, lse, leaves + list(method.parameters()) * method.training)
    names = ["out", "lse", "d_q", "d_k", "d_v", *["d_sinks"] * sinks, *dict(method.named_parameters())]
    for number, (name, *versions) in enumerate(zip(names, found, plain, exact)):
        # A weight's gradient sums over every row, and is no more precise than the inputs.
        versions[0] = versions[0].to(dtype) if number > 4 else versions[0]
        assert_as_accurate(*versions, name, terms=batch * q_len if number > 4 else 1)


def random_padding(chance, length):
    slot = torch.arange(length)
    kinds = [slot >= length // 3, slot <= length // 2, torch.rand(length) < 0.8, slot >= 0, slot < 0]
    return torch.stack([chance.choice(kinds[:3]), chance.choice(kinds)])


@both
@pytest.mark.parametrize("seed", range(40))
def test_random_calls_match_the_formula(kind, seed, monkeypatch):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    block = chance.choice([1, 3, 8, 16, 64, 64, 70, 128])
    kv_len = chance.choice([1, block, block + 1, 3 * block, 4 * block + 1, min(chance.randint(block, 9 * block), 400)])
    heads, kv_heads = chance.choice([(1, 1), (4, 2), (3, 1), (2, 2)])
    options = {"heads": heads, "kv_heads": kv_heads, "value_size": chance.choice([8, 5]), "sinks": seed % 3 == 0}
    options |= {"scale": chance.choice([0.4, -0.2]), "softcap": chance.choice([None, 2.0])}
    if chance.random() < 0.5:
        options["real"] = random_padding(chance, kv_len)
    if chance.random() < 0.4:
        options["documents"] = (torch.rand(2, kv_len) < chance.choice([0.2, 0.5]) / block).cumsum(1)
    q_len = chance.choice([kv_len] * 3 + [1, chance.randint(1, kv_len), kv_len + 3 * ("real" not in options)])
    if seed % 2:
        monkeypatch.setattr(seating, "CHOICES_AT_ONCE", 1)
        monkeypatch.setattr(router, "SCORES_AT_ONCE", 1000)
    for module in [layout, router, seating] * (seed % 4 < 2):
        # A GPU goes by bounds where the CPU reads a tensor.
        monkeypatch.setattr(module, "largest", lambda x, bound: bound)
    length, density = kv_len + chance.choice([0, 200]), chance.choice([0.1, 0.4, 0.75, 1])
    method = make(kind, chance.random() < 0.5, block, heads, length, chance.randint(1, 3), density)
    method.temperature = chance.choice([1, 0.6])
    check(method.train(chance.random() < 0.7), q_len, kv_len, **options)


@both
@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_dtype(kind, causal, dtype, device):
    real = torch.stack([torch.arange(330) % 9 != 2, torch.arange(330) >= 0])
    check(make(kind, causal, 64, density=0.5), 330, 330, real=real, dtype=dtype, device=device)


@both_ways
@pytest.mark.parametrize(("softcap", "dtype"), [(2.0, torch.float64), (None, torch.bfloat16)])
def test_a_layout_of_whole_blocks(causal, softcap, dtype, monkeypatch):
    monkeypatch.setattr(tiling, "SCORES_AT_ONCE", 2**14)
    check(make("layout", causal, 64, length=500, density=0.5), 320, 320, softcap=softcap, sinks=True, dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "causal", "packs"), [("router", False, True), *[("layout", x, False) for x in (0, 1)]]
)
@interpreted
def test_triton_kernels(kind, causal, packs):
    length, slot = (90, torch.arange(90)[None]) if packs else (210, torch.arange(210)[None])
    method = make(kind, bool(causal), 24 if packs else 64, 2, length, top_k=1, density=0.75)
    options = {"real": slot % 5 != 1, "documents": (slot > 19).long() if packs else None, "dtype": torch.float32}
    check(method, length, length, batch=1, heads=2, kv_heads=1, **options)


@both
def test_packed_cross_attention_matches_each_pair_alone(kind):
    method, (q, k, v) = make(kind, False).eval(), draw(70, batch=1)
    lengths = torch.tensor([[30, 5, 35], [6, 44, 20]])
    out = fv.attention(q, k, v, method, documents=tuple(torch.repeat_interleave(x)[None] for x in lengths))
    parts = zip(q.split(lengths[0].tolist(), 2), *(x.split(lengths[1].tolist(), 2) for x in (k, v)))
    assert_close(out, torch.cat([fv.attention(*part, method) for part in parts], 2))


@both
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("block", [16, 64])
def test_later_tokens_change_no_bit_of_earlier_outputs(kind, trains, block):
    method, inputs, outs = make(kind, block=block).train(trains), draw(400), []
    for x in (inputs, [torch.cat([x[:, :, :333], 100 * torch.randn_like(x[:, :, 333:])], 2) for x in inputs]):
        torch.manual_seed(1)
        outs.append(fv.attention(*x, method)[:, :, :333])
    assert torch.equal(*outs)


@both
def test_decoding_agrees_with_one_long_call(kind):
    method, (q, k, v) = make(kind).eval(), draw(60)
    steps = [fv.attention(q[:, :, i : i + 1], k[:, :, : i + 1], v[:, :, : i + 1], method) for i in range(60)]
    assert_close(torch.cat(steps, 2), fv.attention(q, k, v, method))


@both_ways
@pytest.mark.parametrize("block", [8, 64])
def test_a_frozen_layout_is_eval_mode(causal, block):
    method, inputs = make("layout", causal, block, density=0.5), draw(300)
    frozen = method.freeze()
    assert isinstance(frozen, fv.Blocks) and frozen.is_causal() == causal
    assert bool(frozen.mask(300, 300).triu(1).any()) != causal
    for options in ({}, {"key_mask": torch.arange(300).expand(2, -1) % 7 != 0}):
        real = options.get("key_mask", torch.ones(2, 300, dtype=torch.bool))[:, None, :, None]
        assert_close(*(fv.attention(*inputs, x, **options) * real for x in (frozen, method.eval())))


@both_ways
@pytest.mark.parametrize("density", [0.125, 0.3, 1])
def test_density_is_a_share_of_the_dense_pairs(causal, density):
    seen = make("layout", causal, 4, 1, 400, density=density).freeze().mask(400, 400)
    assert seen.diagonal().all()
    assert int(seen.sum()) / (400 * 401 / 2 if causal else 400**2) == pytest.approx(density, abs=0.01)


def test_a_fresh_router_ranks_by_the_mean_key():
    q, k, _ = draw(64, 1, 1, 1)
    seen = fv.attention(q[:, :, -1:], k, torch.eye(64)[None, None], fv.Router(8, 8, 2, causal=True).eval())
    best = (k[0, 0, :56].view(7, 8, 8).mean(1) @ q[0, 0, -1]).topk(2).indices
    assert seen.view(8, 8).all(1).nonzero()[:, 0].tolist() == [*sorted(best.tolist()), 7]


def test_a_layout_follows_a_new_density():
    changed, fresh = (fv.LearnedBlocks(4, 64, 8, density, causal=True).eval() for density in (0.9, 0.2))
    changed.density, inputs = 0.2, draw(64)
    assert torch.equal(fv.attention(*inputs, changed), fv.attention(*inputs, fresh))


def test_a_graph_does_not_run_a_subclass_in_place_of_its_namesake():
    class Router(fv.Router):
        def eagerly(self, call):
            raise AssertionError("the subclass ran")

    torch.compiler.reset()
    method, inputs = make("router").eval(), draw(40)
    compiled = torch.compile(lambda *x: fv.attention(*x, method), backend="eager", fullgraph=True)
    assert_close(compiled(*inputs), fv.attention(*inputs, method))


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_training_samples_from_the_softmax_at_its_temperature(temperature):
    method, k = fv.Router(1, 1, 1, causal=True), torch.tensor([0.0, 1, -1, 0]).view(1, 1, 4, 1)
    method.temperature = temperature
    seen = fv.attention(torch.ones(1, 4000, 1, 1), k, torch.eye(4)[None, None], method) > 0
    # Four standard deviations.
    assert_close(seen.float().mean((0, 1, 2))[:3], (k.flatten()[:3] / temperature).softmax(0), atol=0.032, rtol=0)


def start_noise(seed, like_a_graph):
    """A graph draws one seed for a call's noise."""
    torch.manual_seed(seed)
    if like_a_graph:
        torch.manual_seed(torch.randint(2**62, ()))


@both
@pytest.mark.parametrize("wrap", ["checkpoint", "reentrant", "compile", "compiled checkpoint", "autocast"])
def test_wrappers_change_nothing(kind, wrap):
    method = make(kind, block=64, density=0.5)
    inputs = draw(300, dtype=torch.bfloat16 if wrap == "autocast" else None, requires_grad=True)

    def attend(q, k, v):
        return fv.attention(q, k, v, method, dropout_p=0.25 * (wrap == "reentrant")) * 2

    torch.compiler.reset()
    whole = partial(torch.compile, backend="aot_eager", fullgraph=True)
    wrapped = {
        "checkpoint": lambda *x: checkpoint(attend, *x, use_reentrant=False),
        "reentrant": lambda *x: checkpoint(attend, *x, use_reentrant=True),
        "compile": whole(attend),
        "compiled checkpoint": whole(lambda *x: checkpoint(attend, *x, use_reentrant=False)),
        "autocast": lambda *x: torch.autocast("cpu")(attend)(*(y.float() for y in x)),
    }[wrap]
    found = []
    for function in (attend, wrapped):
        start_noise(1, like_a_graph="compile" in wrap and function is attend)
        (out := function(*inputs)).square().sum().backward()
        found.append([out, *(x.grad for x in (*inputs, *method.parameters()))])
        for x in (*inputs, *method.parameters()):
            x.grad = None
    assert_close(*found, rtol=0, atol=0)


@both
def test_one_graph_serves_every_length_and_temperature_and_counts_its_pairs(kind):
    def attend(q, k, v):
        call = Call(q, k, v, fv.planning.Packing(), fv.kernels.Scoring(0.3), fv.Full(), work=[])
        return run(method, call)[0], call.work

    torch.compiler.reset()
    method, compiled = make(kind), torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, length in enumerate([70, 90, 133]):
        method.temperature, inputs, found = 1 + step / 2, draw(length), []
        for function in (attend, compiled):
            start_noise(step, like_a_graph=function is attend)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                out, work = function(*inputs)
            found.append([out, sum(map(int, work)), torch.autograd.grad(out.square().sum(), list(method.parameters()))])
        assert_close(*found, rtol=0, atol=0)


@both
def test_dropout_has_the_gradients_of_its_own_mask(kind):
    method, inputs = make(kind, block=3, heads=2, size=2).eval(), draw(14, 1, 2, 1, 2, dtype=torch.float64)

    def attend(*inputs):
        torch.manual_seed(1)
        return fv.attention(*inputs, method, dropout_p=0.5)

    assert torch.autograd.gradcheck(attend, [x.requires_grad_() for x in inputs], fast_mode=True)
    q, k, _ = draw(200, heads=2, size=2)
    weights = [fv.attention(q, k, torch.eye(200).expand(2, 2, -1, -1), method, dropout_p=p) for p in (0, 0.5)]
    assert_close(weights[1], 2 * weights[0] * (weights[1] > 0))
    assert float((weights[1] > 0).sum() / (weights[0] > 0).sum()) == pytest.approx(0.5, abs=0.03)


@both
def test_weights_round_trip_and_start_afresh(kind):
    method, inputs = make(kind).eval(), draw(100)
    fresh = fv.parse(repr(method)).eval()
    assert repr(fresh) == repr(method)
    with torch.device("meta"):
        built = make(kind)
        assert fv.attention(*draw(100), built).shape == inputs[0].shape
    torch.manual_seed(0)
    built.to_empty(device="cpu").reset_parameters()
    assert_close(built.state_dict(), fresh.state_dict())
    fresh.load_state_dict(method.state_dict())
    assert torch.equal(fv.attention(*inputs, fresh), fv.attention(*inputs, method))
    halved = copy.deepcopy(method).bfloat16()
    assert torch.equal(fv.attention(*inputs, halved), fv.attention(*inputs, copy.deepcopy(halved).float()))


@both
def test_training_is_sparse(kind):
    length, work = 8192, []
    method, q = make(kind, block=64, heads=1, length=length, density=0.125), torch.randn(1, 1, length, 8)
    assert peak_bytes(lambda: fv.attention(q, q, q, method).sum().backward(), q.device) < length**2 // 2
    run(method, Call(q, q, q, fv.planning.Packing(), fv.kernels.Scoring(1.0), fv.Full(), work=work))
    visible = length * 64 * 2.5 if kind == "router" else length**2 / 16
    assert 0.98 * visible < sum(map(int, work)) < 2 * visible


@pytest.mark.parametrize(
    ("error", "message", "attempt"),
    [
        *[(ValueError, r"in \(0, 1\]", lambda x=x: make("layout", density=x)) for x in (0, 1.01, -1)],
        (ValueError, "density must be finite", lambda: make("layout", density=math.nan)),
        (TypeError, "density must be a number", lambda: make("layout", density="0.5")),
        (ValueError, "top_k", lambda: make("router", top_k=0)),
        (ValueError, "block", lambda: make("router", block=0)),
        (TypeError, "causal", lambda: make("router", causal=1)),
        *[(ValueError, "temperature", lambda x=x: setattr(make("router"), "temperature", x)) for x in (0, math.inf)],
        (TypeError, "temperature", lambda: setattr(make("layout"), "temperature", None)),
        (ValueError, "max_length=20 .* has 21", lambda: fv.attention(*draw(21), make("layout", length=20))),
        (ValueError, "3 heads, but q has 4", lambda: fv.attention(*draw(21), make("layout", heads=3))),
        (ValueError, "size 4, but q has 8", lambda: fv.attention(*draw(21), make("router", size=4))),
        (ValueError, "cannot honour bias", lambda: fv.attention(*draw(21), make("router"), bias=fv.ALiBi(4))),
    ],
)
def test_bad_input_is_refused(error, message, attempt):
    with pytest.raises(error, match=message):
        attempt()


@both_ways
def test_max_length_counts_a_document_s_real_tokens(causal):
    slot = torch.arange(150).expand(2, -1)
    check(make("layout", causal, length=48, density=0.6), 150, 150, real=slot % 50 < 48, documents=slot // 50)
    check(make("layout", causal, 64, length=128, density=1), 150, 150, real=slot >= 22)


def link_loss(method, batch):
    """The last 4 of 64 tokens must copy the values of tokens 8 to 11, whose keys match their queries.

    Those keys also carry a mark that the queries do not look for, so their mean is no better a match than any other.
    """
    q, k, v = draw(64, batch, 1, 1, 16)
    codes = torch.randn(batch, 1, 4, 14)
    codes = 4.5 * torch.nn.functional.normalize(codes - codes.mean(2, keepdim=True), dim=3)
    q[:, :, -4:, 2:], k[:, :, 8:12, 2:] = codes, codes
    q[..., 0], q[..., 1], k[..., 0], k[:, :, 8:12, 1] = 2, 0, 0, 3
    return mse_loss(fv.attention(q, k, v, method)[:, :, -4:], v[:, :, 8:12])


@both
def test_a_planted_link_is_learned(kind):
    is_router = kind == "router"
    method = fv.Router(16, 4, 2, causal=True) if is_router else fv.LearnedBlocks(1, 64, 4, 0.15, causal=True)
    # Each of these gives the last rows two blocks too, and holds the link only by luck.
    frozen = [make("layout", True, 4, 1, 64, density=0.15).freeze() for _ in range(15)]
    assert torch.stack([link_loss(x, 8) for x in frozen]).median() > 0.7
    assert link_loss(method.eval(), 64) > 0.7
    optimiser = torch.optim.Adam(method.train().parameters(), 0.01 if is_router else 0.1)
    for step in range(120):
        method.temperature = (2 if is_router else 4) * 0.99**step
        optimiser.zero_grad()
        link_loss(method, 8).backward()
        optimiser.step()
    assert link_loss(method.eval(), 64) < 0.1


@both
def test_a_llama_generates_and_trains(kind):
    from hf_models import build, padding, tokens

    model = fv.hf.apply(build("llama"), make(kind, block=4, top_k=1))
    prompt, mask = tokens(2, 30), padding("left", [30, 23])
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(*(model.generate(prompt, use_cache=x, **options) for x in (True, False)))
    assert fv.hf.density(model) > 0
    model.train()(prompt, attention_mask=mask, labels=prompt).loss.backward()
    gradients = [x.grad for name, x in model.named_parameters() if "foveate_method" in name]
    assert gradients and all(x.isfinite().all() and x.any() for x in gradients)
