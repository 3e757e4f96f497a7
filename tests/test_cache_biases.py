"""ALiBi and relative tables against a cache, compared with their formulas on each sequence alone."""

import pytest
import torch
from oracle import dense_attention
from test_cache import PATTERNS, STREAMING, draw, drawn_sizes, in_chunks, step
from torch.testing import assert_close

import foveate as fv
from foveate.kernels.cpu import paging
from foveate.methods.base import OPTIONS, Method

pytestmark = pytest.mark.usefixtures("poisoned_memory")
KINDS = ["slopes", "narrow", "wide", "offset"]


class Own(Method):
    """A method that the cache has no decoder for."""

    options, causal = OPTIONS, True

    def forward(self, call):
        return call.softmax(fv.Causal() & fv.Strided(3))


def bias_of(kind, device="cpu"):
    """The slopes are gentle and the wide table reaches far, so that a sink's true distance matters."""
    if kind == "slopes":
        return fv.ALiBi([0.5, 0.02, 0.001, -0.004])
    table = torch.randn(11 if kind == "narrow" else 801, 4, device=device).T
    return fv.RelativeBias(table, offset=70 * (kind == "offset"))


def formula(inputs, pattern, bias, **options):
    j = torch.arange(inputs[0].shape[2])
    if isinstance(bias, fv.ALiBi):
        added = -bias.slopes[:, None, None] * (j - j[:, None]).abs()
    else:
        radius = bias.table.shape[1] // 2
        added = bias.table.cpu()[:, (j - j[:, None]).clamp(-radius, radius) + radius].double()
        added *= j.minimum(j[:, None]) >= bias.offset
    mask = (pattern & fv.Causal()).mask(len(j), len(j))
    return dense_attention(*(x.cpu().double() for x in inputs), mask, bias=added, **options)[0].float()


@pytest.mark.parametrize("seed", range(2 * len(PATTERNS)))
def test_any_chunks_of_a_padded_batch_equal_the_formula(seed, device):
    pattern, bias = PATTERNS[seed // 2], bias_of(KINDS[(seed + seed // 8) % 4], device)
    inputs, slot = draw(480, batch=3, device=device), torch.arange(480)
    real = torch.stack([slot >= 0, slot >= 150, torch.rand(480) < 0.8])
    options = {"softcap": 3.0, "scale": 0.4, "sink_logits": torch.randn(4)} if seed % 3 == 0 else {}
    on_device = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    padded = [inputs[0], *(x.where(real[:, None, :, None].to(device), torch.nan) for x in inputs[1:])]
    cache, sizes = fv.PagedCache(pattern), [*drawn_sizes(seed, 440), 1, 30, 8, 1]
    found = in_chunks(cache, [cache.add() for _ in real], padded, sizes, real, bias=bias, **on_device).cpu()
    assert found.isfinite().all()
    for row, kept in enumerate(real):
        alone = [x[row, None][:, :, kept] for x in inputs]
        assert_close(found[row, None][:, :, kept], formula(alone, pattern, bias, **options))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "method",
    [Own(), fv.Mix(STREAMING & fv.Causal(), Own()), fv.ByLength({0: fv.Causal(), 100: Own(), 200: fv.Window(9, 0)})],
    ids=["own", "mix", "by length"],
)
def test_hybrids_and_a_method_with_no_decoder_equal_one_call(method, kind, device):
    inputs, bias, cache = draw(340, batch=2, device=device), bias_of(kind, device), fv.PagedCache(method.to(device))
    real = torch.arange(340) >= torch.tensor([[0], [90]])
    found = in_chunks(cache, [cache.add(), cache.add()], inputs, [95, 1, 9, 150, 1, 60, 20, 4], real, bias=bias)
    expected = fv.attention(*inputs, method, key_mask=real.to(device), bias=bias)
    assert_close(found.transpose(1, 2)[real], expected.transpose(1, 2)[real])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [None, "int8"])
def test_evicted_pages_forks_and_roll_backs_keep_true_distances(dtype, kind, device):
    inputs, bias, cache = draw(400, device=device), bias_of(kind, device), fv.PagedCache(STREAMING, dtype=dtype)
    step(cache, [first := cache.add()], [x[:, :, :370] for x in inputs], bias=bias)
    cache.roll_back(second := cache.fork(first), 20)
    assert cache.used_pages < 6
    rest = [torch.cat([x[:, :, 370:], x[:, :, 350:380]]) for x in inputs]
    found = in_chunks(cache, [first, second], rest, [1, 3, 25, 1], bias=bias).cpu()
    whole = formula(inputs, STREAMING, bias)
    expected = torch.cat([whole[:, :, 370:], whole[:, :, 350:380]])
    assert (found - expected).norm() < (0.025 if dtype else 1e-5) * expected.norm()


def test_a_step_of_padding_alone_gives_zeros():
    cache, real = fv.PagedCache(fv.ByLength({0: fv.Causal(), 9: Own()})), torch.zeros(1, 3, dtype=torch.bool)
    step(cache, [sequence := cache.add()], draw(20), bias=fv.ALiBi(4))
    assert not step(cache, [sequence], draw(3), real, bias=fv.ALiBi(4)).any()


def test_a_table_may_hide_far_keys(device, monkeypatch):
    monkeypatch.setattr(paging, "LEAST", 0)
    inputs, bias, cache = draw(400, device=device), bias_of("narrow", device), fv.PagedCache(STREAMING)
    bias.table[:, 0] = -torch.inf
    found = in_chunks(cache, [cache.add()], inputs, [360, 1, 2, 37], bias=bias)
    assert_close(found.cpu(), formula(inputs, STREAMING, bias))


def test_the_layers_of_a_step_may_have_different_biases():
    inputs, biases = draw(300), [None, *map(bias_of, KINDS), bias_of("wide"), fv.ALiBi(4)]
    cache = fv.PagedCache(STREAMING, layers=len(biases))
    sequence = cache.add()
    for part in zip(*(x.split([298, 2], 2) for x in inputs)):
        cache.extend([sequence], part[0].shape[2])
        found = [cache.attend(*part, layer, bias=bias) for layer, bias in enumerate(biases)]
    for out, bias in zip(found, biases):
        assert_close(out, formula(inputs, STREAMING, bias or fv.ALiBi([0] * 4))[:, :, 298:])


@pytest.mark.parametrize("kind", KINDS)
def test_static_steps_keep_the_codes_where_a_graph_reads_them(kind, monkeypatch):
    inputs, bias, cache = draw(330), bias_of(kind), fv.PagedCache(STREAMING, pages=8)
    step(cache, [sequence := cache.add()], [x[:, :, :310] for x in inputs], bias=bias)
    decode, scorings, found = paging.decode, [], []
    monkeypatch.setattr(paging, "decode", lambda *x: scorings.append(x[3]) or decode(*x))
    for part in zip(*(x[:, :, 310:].split(2, 2) for x in inputs)):
        with cache.static_step([sequence], 2):
            # A replay runs no code of the layers', so the codes must be in place before they run.
            held = [x.clone() for x in scorings[-1].bias[1:]] if scorings else []
            found.append(cache.attend(*part, bias=bias))
            assert all(map(torch.equal, held, scorings[-1].bias[1:]))
    assert len({tuple(x.data_ptr() for x in one.bias[1:]) for one in scorings if one.bias}) == 1
    assert_close(torch.cat(found, 2), formula(inputs, STREAMING, bias)[:, :, 310:])


@pytest.mark.parametrize("name", ["slopes", "table", "sink_logits"])
def test_what_is_learned_runs_forward_and_raises_backward(name):
    weights = torch.rand((4, 9) if name == "table" else 4, requires_grad=True)
    options = (
        {"bias": fv.ALiBi(weights) if name == "slopes" else fv.RelativeBias(weights)}
        if name != "sink_logits"
        else {name: weights}
    )
    inputs, cache = draw(100), fv.PagedCache()
    found = in_chunks(cache, [cache.add()], inputs, [70, 1, 29], **options)
    assert_close(found, fv.attention(*inputs, fv.Causal(), **options))
    with pytest.raises(RuntimeError, match="no gradients"):
        found.sum().backward()


@pytest.mark.parametrize(
    ("method", "bias", "message"),
    [
        ("Causal()", torch.zeros(4, 5, 5), "ALiBi or fv.RelativeBias, not Tensor"),
        ("Causal()", fv.RelativeBias(torch.zeros(4, 3), grid=5), "has a grid"),
        ("Causal()", fv.ALiBi(3), "for 3 heads, but q has 4"),
        ("Causal()", fv.RelativeBias(torch.zeros(4, 3, device="meta")), "bias is on meta"),
        ("LSH(8, causal=True)", fv.ALiBi(4), "LSH.* cannot honour bias"),
        ("LearnedBlocks(4, 64, 16, causal=True)", fv.ALiBi(4), "LearnedBlocks.* cannot honour bias"),
        ("Mix(Causal(), Linear(causal=True))", fv.ALiBi(4), "Mix.* cannot honour bias"),
    ],
)
def test_a_refused_bias_is_named_and_the_step_can_still_run(method, bias, message):
    inputs, cache = draw(5), fv.PagedCache(fv.parse(method))
    with pytest.raises((TypeError, ValueError), match=message):
        step(cache, [sequence := cache.add()], inputs, bias=bias)
    cache.attend(*inputs)
    assert cache.length(sequence) == 5
