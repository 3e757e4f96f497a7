"""`fv.attention_weights` against the float64 formula, and against `fv.attention` for every method."""

import copy
import random

import pytest
import torch
from oracle import dense_attention, dense_bias, visible
from strategies import draw_bias, draw_case, draw_grid_case
from test_laws import OTHERS, PATTERNS, SELF_ONLY, every
from torch.testing import assert_close

import foveate as fv
from foveate.analysis.measuring import peak_bytes
from foveate.methods import adaptive
from foveate.methods.adaptive import remainder, spans

SPARSE = fv.Adaptive(30, causal=True, dense_below=0)
WITH_ADAPTIVE = [SPARSE, fv.Mix(SPARSE, fv.Window(7, 0)), fv.ByLength({0: fv.Causal(), 100: SPARSE})]


def draw(length, device="cpu", dtype=torch.float32):
    return [torch.randn(2, heads, length, 16, device=device, dtype=dtype) for heads in (4, 2, 2)]


def inputs_of(case):
    shapes = [(case.heads, case.q_len), *[(case.kv_heads, case.kv_len)] * 2]
    return [torch.randn(case.batch, *shape, 8, dtype=torch.float64) for shape in shapes]


def assert_explains(q, k, v, method, rows, **options):
    weights = fv.attention_weights(q, k, method, rows=rows, v=v, **options)
    with torch.no_grad():
        expected = fv.attention(q, k, v, method, **options)[:, :, rows]
    assert_close(weights @ v.nan_to_num().repeat_interleave(q.shape[1] // v.shape[1], 1), expected)
    assert not weights.requires_grad
    return weights


@pytest.mark.parametrize("seed", range(90))
def test_drawn_patterns_match_the_formula(seed):
    case, *grid = draw_grid_case(seed, 100) if seed % 3 == 0 else [draw_case(seed, 150)]
    (q, k, v), choose = inputs_of(case), random.Random(seed).choice
    sizes, packing = (case.q_len, case.kv_len), {"key_mask": case.key_mask, "documents": case.documents}
    options = {"scale": choose([None, 0.7]), "softcap": choose([None, 2.0])}
    options["sink_logits"] = choose([None, torch.randn(case.heads, dtype=torch.float64)])
    bias, dense = choose([None, draw_bias(seed, case, *grid)]), 0.0
    if bias is not None:
        values = bias.table if isinstance(bias, fv.RelativeBias) else getattr(bias, "slopes", bias)
        dense = dense_bias(bias, values.detach().double(), case.batch, *sizes, **packing)
    mask, specified = visible(case.pattern, case.batch, case.heads, *sizes, **packing)
    one_hot = torch.eye(case.kv_len, dtype=torch.float64).expand(*k.shape[:2], -1, -1)
    expected, rows = dense_attention(q, k, one_hot, mask, bias=dense, **options)[0], torch.randint(case.q_len, (40,))
    if case.key_mask is not None:
        k = k.masked_fill(~case.key_mask[:, None, :, None], torch.nan)
    found = assert_explains(q, k, v, case.pattern, rows, bias=bias, **packing, **options)
    assert_close(*(x.transpose(1, 2)[specified[:, rows]] for x in (found, expected[:, :, rows])))


@every(PATTERNS + OTHERS + SELF_ONLY + WITH_ADAPTIVE)
def test_weights_times_values_are_the_output(method, device):
    q, k, v = draw(160, device)
    slot = torch.arange(160, device=device).expand(2, -1)
    assert_explains(q, k, v, method, [0, -1, 77, 77, 5])
    # Two query heads to a group take more than one pass for these rows.
    assert_explains(q, k, v, method, slice(3, 160, 2), key_mask=slot % 9 != 2, documents=(slot >= 20).long())


def test_linear_attention_matches_its_formula():
    q, k, _ = draw(100, dtype=torch.float64)
    left, right = (torch.nn.functional.elu(x) + 1 for x in (q, k.repeat_interleave(2, 1)))
    pairs = (left @ right.mT).tril()
    found = fv.attention_weights(q, k, fv.Linear(causal=True), rows=range(100))
    assert_close(found, pairs / pairs.sum(3, keepdim=True))


@pytest.mark.parametrize("seed", range(24))
def test_adaptive_with_its_remainder(seed, monkeypatch):
    monkeypatch.setattr(adaptive, "FEWEST_QUERIES", 1)
    monkeypatch.setattr(spans, "SPAN", 192)
    monkeypatch.setattr(remainder, "SAMPLES", 100)
    case, choose = draw_case(seed, 700), random.Random(seed).choice
    method = fv.Adaptive(30, causal=seed % 2 == 0, max_density=choose([1, 0.3]), dense_below=choose([0, 50]))
    options = {"softcap": choose([None, 3.0]), "sink_logits": choose([None, torch.randn(case.heads)])}
    rows = torch.randperm(case.q_len)[:200]
    assert_explains(*inputs_of(case), method, rows, key_mask=case.key_mask, documents=case.documents, **options)


def test_adaptive_gives_other_weights_than_dense_attention():
    q, k, v = draw(600)
    weights = assert_explains(q, k, v, SPARSE, [500, 580])
    assert (weights - fv.attention_weights(q, k, fv.Causal(), rows=[500, 580])).abs().max() > 1e-3
    assert_close(weights.sum(3), torch.ones(2, 4, 2))


@every([fv.Routing(16, 4, 8, causal=True), fv.Mix(fv.Router(16, 16, 2, causal=True), fv.Causal())])
def test_a_method_in_training_mode_is_left_as_it_was(method):
    (q, k, _), twin, generator = draw(100), copy.deepcopy(method).eval(), torch.get_rng_state()
    found = fv.attention_weights(q.requires_grad_(), k, method, rows=[50, 99])
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(found, fv.attention_weights(q, k, twin, rows=[50, 99]))
    assert_close(method.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(part.training for part in method.modules())
    assert all(x.grad is None for x in [q, *method.parameters()])


@every([fv.Causal(), fv.Linear(causal=True), fv.LSH(8, causal=True)])
def test_inference_mode_and_autocast(method):
    with torch.inference_mode():
        q, k, v = draw(100)
        assert_explains(q, k, v, method, [3, 90], key_mask=torch.rand(2, 100) < 0.9)
    with torch.autocast("cpu", torch.bfloat16):
        found = fv.attention_weights(q, k, method, rows=[3, 90])
    assert found.dtype == torch.bfloat16
    assert_close(found, fv.attention_weights(q.bfloat16(), k.bfloat16(), method, rows=[3, 90]))


@every([fv.Causal(), fv.Linear(causal=True)])
def test_memory_is_linear_in_the_length(method):
    q = torch.randn(1, 1, 16384, 8)
    assert peak_bytes(lambda: fv.attention_weights(q, q, method, rows=[9, -1]), q.device) < 16384**2 // 8


def test_no_rows_and_no_keys():
    q, k, _ = draw(10)
    assert fv.attention_weights(q, k, fv.Linear(causal=True), rows=[]).shape == (2, 4, 0, 10)
    assert fv.attention_weights(q, k[:, :, :0], rows=[1]).shape == (2, 4, 1, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rows": [10]}, IndexError, "row 10 is outside the 10 queries"),
        ({"rows": [0, -11]}, IndexError, "row -11"),
        ({"rows": 3}, TypeError, "rows must be a list"),
        ({"rows": None}, TypeError, "rows must be a list"),
        ({"rows": [0.5]}, TypeError, "float32"),
        ({"rows": torch.ones(10, dtype=torch.bool)}, TypeError, "bool"),
        ({"rows": [0], "method": WITH_ADAPTIVE[1]}, ValueError, "pass v"),
        ({"rows": [0], "method": fv.Linear(causal=True), "scale": 1.0}, ValueError, "cannot honour scale"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        fv.attention_weights(*draw(10)[:2], **options)
