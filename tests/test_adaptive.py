"""`Adaptive` against dense attention. With one-hot values its output is its weights, which shows what it picked."""

import random
from dataclasses import replace

import pytest
import torch
from checks import assert_as_accurate
from oracle import dense_attention, visible
from strategies import draw_case
from torch.testing import assert_close

import foveate as fv
from foveate import methods
from foveate.analysis.measuring import peak_bytes
from foveate.engine.arguments import checked_packing, checked_scoring
from foveate.kernels.cpu import picked, picking
from foveate.methods import adaptive
from foveate.methods.adaptive import spans

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture
def small_parts(monkeypatch):
    """A short call is cut as often as a long one."""
    for module, name, value in [
        (adaptive, "FEWEST_QUERIES", 1),
        (spans, "SPAN", 192),
        (picking, "BLOCK_TILES", 2),
        (picking, "SCORES_PER_THREAD", 1),
        (picked, "MOST_COLUMNS", 128),
    ]:
        monkeypatch.setattr(module, name, value)


def drawn(seed, longest, dtype, device):
    """A case, its inputs and options, and the dense mask with the rows that it specifies."""
    draw, case = random.Random(seed), draw_case(seed, longest)
    case = replace(case, pattern=draw.choice([fv.Causal(), fv.Full()]))
    shapes = [(case.heads, case.q_len), *[(case.kv_heads, case.kv_len)] * 2]
    inputs = [torch.randn(case.batch, length, heads, 8).transpose(1, 2).mul(1.5).to(dtype) for heads, length in shapes]
    options = {"softcap": draw.choice([None, None, 4.0]), "scale": draw.choice([None, 0.5])}
    mask, specified = visible(
        case.pattern, case.batch, case.heads, case.q_len, case.kv_len, case.key_mask, case.documents
    )
    if case.key_mask is not None and case.q_len == case.kv_len and not isinstance(case.documents, tuple):
        specified &= case.key_mask
    return case.to(device), inputs, options, mask, specified[:, None].expand(-1, case.heads, -1)


def attend(case, inputs, method, device, **options):
    q, k, v = (x.to(device) for x in inputs)
    if case.key_mask is not None:
        k, v = (x.masked_fill(~case.key_mask[:, None, :, None], torch.nan) for x in (k, v))
    found = fv.attention(q, k, v, method, key_mask=case.key_mask, documents=case.documents, return_lse=True, **options)
    assert found[0].isfinite().all() and found[0].dtype == q.dtype
    return [x.cpu() for x in found]


def with_density(method, q, k, v, **packing):
    packing, work = checked_packing(q, k, packing.get("key_mask"), packing.get("documents")), []
    call = methods.base.Call(q, k, v, packing, checked_scoring(q, None, None, None, 0), fv.Full(), work=work)
    out, length = methods.base.run(method, call)[0], q.shape[2]
    return out, sum(map(int, work)) / q.shape[:3].numel() / ((length + 1) / 2 if method.causal else length)


def error(found, exact):
    return float((found - exact).square().sum() / exact.square().sum())


@pytest.mark.parametrize("seed", range(60))
def test_with_every_key_picked_it_is_dense_attention(seed, device, small_parts):
    dtype = [torch.float64 if device == "cpu" else torch.float32, torch.float32, torch.bfloat16][seed % 3]
    case, inputs, options, mask, specified = drawn(seed, 600, dtype, device)
    sinks = torch.randn(case.heads) if seed % 4 == 0 else None
    method = fv.Adaptive(1e-30, causal=case.pattern == fv.Causal(), dense_below=0)
    found = attend(case, inputs, method, device, sink_logits=sinks if sinks is None else sinks.to(device), **options)
    plain, exact = (
        dense_attention(*x, mask, sink_logits=sinks, **options) for x in (inputs, [y.double() for y in inputs])
    )
    for versions in zip(found, plain, exact):
        assert_as_accurate(*(x[specified] for x in versions))


@pytest.mark.parametrize("seed", range(100, 180))
def test_picked_pairs_are_exact_hidden_ones_absent_and_the_remainder_no_heavier_than_the_rest(
    seed, device, small_parts
):
    case, (q, k, _), options, mask, specified = drawn(seed, 256, torch.float32, device)
    inputs = q, k, torch.eye(case.kv_len).expand(*k.shape[:2], -1, -1)
    method = fv.Adaptive([0.3, 30][seed % 2], causal=case.pattern == fv.Causal(), dense_below=seed % 3 * 20)
    weights, lse = (x[specified].double() for x in attend(case, inputs, method, device, **options))
    exact, exact_lse = (x[specified] for x in dense_attention(*(x.double() for x in inputs), mask, **options))
    mask = mask[specified]
    assert (weights[~mask] == 0).all() and torch.equal(lse == -torch.inf, ~mask.any(1))
    assert_close(weights.sum(1), mask.any(1).double(), atol=1e-5, rtol=0)
    weights = weights * (lse - exact_lse).nan_to_num().exp()[:, None]
    is_exact = mask & ((weights - exact).abs() <= 1e-4 * exact + 1e-6)
    assert torch.equal(is_exact.any(1), mask.any(1))
    if options["softcap"] is None:
        assert (lse <= exact_lse + 1e-4).all()
    if not method.causal:
        assert is_exact[mask.sum(1) < method.dense_below].equal(mask[mask.sum(1) < method.dense_below])


@pytest.mark.parametrize("causal", [True, False])
def test_tolerance_0_short_inputs_and_decoding_are_dense(causal, device):
    q, k, v = torch.randn(3, 1, 2, 1100, 16, device=device)
    for method, rows, length in [((0,), 1100, 1100), ((9,), 1023, 1023), ((9,), 1, 1100)]:
        inputs = q[:, :, :rows], k[:, :, :length], v[:, :, :length]
        dense = fv.attention(*inputs, fv.Causal() if causal else None)
        assert torch.equal(fv.attention(*inputs, fv.Adaptive(*method, causal=causal)), dense)


@pytest.mark.parametrize("causal", [True, False])
def test_a_short_sequence_is_exact_beside_a_long_one(causal, device):
    inputs, slot = torch.randn(3, 2, 2, 1500, 16, device=device), torch.arange(1500, device=device)
    packing = {"key_mask": torch.stack([slot >= 1200, slot >= 0]), "documents": torch.stack([slot < 0, slot >= 1200])}
    found = fv.attention(*inputs, fv.Adaptive(99, causal=causal), **packing)
    dense = fv.attention(*inputs, fv.Causal() if causal else None, **packing)
    assert_close(found[:, :, 1200:], dense[:, :, 1200:])
    assert error(found[1, :, :1200], dense[1, :, :1200]) > 0.01


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("length", "most"), [(1024, 0.125), (2100, 0.1), (3000, 0.25), (9000, 1 / 16)])
def test_a_call_stays_within_its_density_and_uses_it(length, most, causal, device):
    inputs = [torch.randn(2, heads, length, 16, device=device) for heads in (4, 2, 2)]
    assert 0.8 * most < with_density(fv.Adaptive(0, causal=causal, max_density=most), *inputs)[1] <= most


def test_short_documents_do_not_spend_a_long_one_s_budget(device):
    inputs, method = [x.to(device) for x in heads_of_three_kinds(4096)], fv.Adaptive(causal=True, max_density=0.5)
    documents = (torch.arange(4096, device=device)[None] // 512).clamp(min=3)
    inputs = [x[:, :2] for x in inputs]
    found, dense = (fv.attention(*inputs, x, documents=documents) for x in (method, fv.Causal()))
    assert error(found[:, :, :2048], dense[:, :, :2048]) < 0.01


def test_padded_queries_do_not_steer_the_choice(device):
    inputs, method = [x.to(device) for x in heads_of_three_kinds()], fv.Adaptive(0.1, causal=False)
    key_mask = torch.arange(2048, device=device)[None] < 1100
    first, second = (
        fv.attention(*(x.where(key_mask[..., None], filling) for x in inputs), method, key_mask=key_mask)
        for filling in (3.0, torch.nan)
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("fault", ["large", "nan"])
def test_one_document_does_not_spoil_the_next(causal, fault, device):
    q, k, v = (torch.cat([x[:, :1], x[:, 2:]], 2).to(device) for x in heads_of_three_kinds(1520))
    options = {"documents": torch.arange(3040, device=device)[None] // 1520}
    dense = fv.attention(q, k, v, fv.Causal() if causal else None, **options)
    v[:, :, :100] *= 300 if fault == "large" else torch.nan
    first = 1520 if fault == "large" else 1536  # NaN reaches the rows of a shared tile
    assert error(fv.attention(q, k, v, fv.Adaptive(causal=causal), **options)[:, :, first:], dense[:, :, first:]) < 0.01


def test_the_last_rows_find_a_key_that_no_other_wants(device):
    q, k, v = (x[:, :1].to(device) for x in heads_of_three_kinds())
    q[:, :, -1] = 3 * k[:, :, 77]
    found = fv.attention(q, k, v, fv.Adaptive(9, causal=True))
    assert_close(found[:, :, -1], fv.attention(q, k, v, fv.Causal())[:, :, -1])


def heads_of_three_kinds(length=2048, size=64):
    """Head 0 looks nearby, head 1 also at a few far keys, and head 2 anywhere."""
    q, k, v = torch.randn(3, 1, 3, length, size)
    places = torch.randn(length // 16, size).repeat_interleave(16, 0)
    q[0, :2], k[0, :2] = 1.5 * places, 1.5 * places
    topic = torch.randn(size)
    q[0, 1] += 1.5 * topic
    k[0, 1, 5::97] = 1.5 * topic
    q[0, 2] *= 4
    return q, k, v


def test_each_head_takes_what_it_needs(device):
    inputs = [x.to(device) for x in heads_of_three_kinds()]
    dense, densities = fv.attention(*inputs, fv.Causal()), []
    for head in range(3):
        out, density = with_density(fv.Adaptive(causal=True), *(x[:, [head]] for x in inputs))
        assert error(out, dense[:, [head]]) < 0.01
        densities.append(density)
    assert max(densities[:2]) < 0.2 and densities[2] > 0.9
    assert error(fv.attention(*inputs, fv.Window(255, 0))[:, 1], dense[:, 1]) > 0.05


def test_a_larger_tolerance_is_sparser_and_less_exact(device):
    q, k, v = torch.randn(3, 1, 4, 2048, 16, device=device)
    k *= torch.rand(2048, 1, device=device) * 2
    dense = fv.attention(q, k, v, fv.Causal())
    outs, densities = zip(*(with_density(fv.Adaptive(x, causal=True), q, k, v) for x in (0.002, 0.05, 1.0)))
    errors = [error(out, dense) for out in outs]
    assert densities[0] > densities[1] > densities[2] and errors[0] < errors[1] < errors[2]


def test_a_copied_passage_is_followed_along_its_diagonal(device):
    """Each query wants another key, which its tile's centroid cannot tell."""
    k, v = torch.randn(2, 1, 2, 4096, 32, device=device)
    q = 4 * torch.cat([k[:, :, :2048], k[:, :, 333:2381]], 2)
    found = fv.attention(q, k, v, fv.Adaptive(causal=True, max_density=0.125))
    assert error(found, fv.attention(q, k, v, fv.Causal())) < 0.02


def test_the_remainder_stands_for_a_diffuse_head(device):
    q, k, v = torch.randn(3, 1, 2, 2000, 16, device=device)
    q = q[:, :, :1].expand_as(q)
    out, density = with_density(fv.Adaptive(99, causal=True, max_density=0.125), q, k, v)
    assert density < 0.125
    assert_close(out, fv.attention(q, k, v, fv.Causal()))


def test_memory_is_linear(device):
    def peak(length):
        q = torch.randn(1, 1, length, 16, device=device)
        return peak_bytes(lambda: fv.attention(q, q, q, fv.Adaptive(causal=True, max_density=0.02)), q.device)

    assert peak(65536) < 4.4 * peak(16384)


def test_it_compiles_whole(device):
    inputs, method = torch.randn(3, 2, 2, 1100, 16, device=device), fv.Adaptive(0.3, causal=False)
    key_mask = torch.arange(1100, device=device).expand(2, -1) > 9

    def attend(q, k, v):
        return fv.attention(q, k, v, method, key_mask=key_mask)

    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*inputs), attend(*inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": -0.1}, "tolerance must be at least 0"),
        ({"tolerance": torch.nan}, "tolerance must be finite"),
        ({"tolerance": "0.1"}, "tolerance must be a number"),
        ({"max_density": 0}, r"max_density must be in \(0, 1\]"),
        ({"max_density": 1.5}, r"max_density must be in \(0, 1\]"),
        ({"dense_below": -1}, "dense_below must be at least 0"),
        ({}, r"inference only.*torch.no_grad\(\)"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fv.attention(*torch.randn(3, 1, 1, 9, 8, requires_grad=True), fv.Adaptive(causal=True, **options))
