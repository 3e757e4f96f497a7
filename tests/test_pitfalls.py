"""Inputs that break attention libraries, for every method. The six laws have their own suite."""

import copy
import gc
import importlib
import io
import mmap
import pkgutil
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_cache import in_chunks
from test_laws import ADAPTIVE, BY_POSITION, OTHERS, SELF_ONLY, draw, every, honours, trains, with_gradients
from torch.testing import assert_close

import foveate as fv
from foveate.methods import routing
from foveate.nn.scores import Additive, Relative
from foveate.planning import cache as plans

pytestmark = pytest.mark.usefixtures("poisoned_memory")
torch.manual_seed(0)
SCORES = [Relative(fv.Window(20, 0), 4, 16), Relative(fv.Full(), 4, 16), Additive(fv.Window(20, 0), 4, 16)]
METHODS = BY_POSITION + OTHERS + SELF_ONLY + ADAPTIVE + SCORES
CAUSAL = [x for x in METHODS if (x.is_causal() if isinstance(x, fv.Pattern) else x.causal)]


def for_shape(size, heads):
    """Each kind of method, for heads of this size."""
    texts = [
        f"{start}causal={causal})"
        for causal in (True, False)
        for start in [
            "Linear(",
            f"Linear(Exp({size}), ",
            f"Performer({size}, 40, ",
            "LocalLinear(20, ",
            "Pooled(8, ",
            "LSH(8, buckets=4, ",
            f"Routing({size}, 4, 8, ",
            f"Router({size}, 16, 2, ",
            f"LearnedBlocks({heads}, 300, 16, ",
            "Adaptive(1e-30, dense_below=0, ",
        ]
    ]
    built = [fv.parse(text) for text in [*texts, "Linformer(300, 12)", "Nystrom(16)", "sparse_transformer(12)"]]
    return [x.eval() if isinstance(x, fv.Method) else x for x in built]


def in_float64(method):
    return copy.deepcopy(method).double() if isinstance(method, fv.Method) else method


@every(METHODS)
def test_no_tokens_and_no_sequences(method, device):
    for batch, q_len, kv_len in [(2, 0, 0), (0, 9, 9), (2, 0, 9), (2, 9, 0)]:
        inputs = [draw(q_len, device, batch)[0], *draw(kv_len, device, batch)[1:]]
        key_mask = torch.ones(batch, kv_len, dtype=torch.bool, device=device)
        for options in {}, {"key_mask": key_mask, "documents": key_mask.long()}:
            found = with_gradients(inputs, method, torch.ones_like(inputs[0]), **options)
            assert_close(found, [torch.zeros_like(x) for x in (inputs[0], *inputs)][: len(found)])


@every(METHODS)
def test_lengths_around_a_tile_equal_their_documents(method, device):
    """A plain call and a packed one cut their tiles differently. Each is the other's oracle."""
    lengths, method = [1, 63, 65, 2, 128, 129], in_float64(method) if device == "cpu" else method
    inputs = [x.double() if device == "cpu" else x for x in draw(sum(lengths), device, 1)]
    packed = fv.attention(*inputs, method, documents=torch.repeat_interleave(torch.tensor(lengths))[None].to(device))
    assert_close(packed, torch.cat([fv.attention(*x, method) for x in zip(*(x.split(lengths, 2) for x in inputs))], 2))


@pytest.mark.parametrize(("size", "value_size"), [(24, 40), (80, 80), (96, 1)])
def test_odd_head_sizes_and_groups_of_seven(size, value_size):
    q, k, v = (torch.randn(1, heads, 70, x).double() for heads, x in [(14, size), (2, size), (2, value_size)])
    for method in map(in_float64, for_shape(size, 14)):
        weights = torch.randn(1, 14, 70, value_size).double()
        grouped = with_gradients([q, k, v], method, weights)
        repeated = with_gradients([q, k.repeat_interleave(7, 1), v.repeat_interleave(7, 1)], method, weights)
        repeated[2:] = [x.unflatten(1, (2, 7)).sum(2) for x in repeated[2:]]
        assert_close(grouped, repeated, msg=repr(method))


@every(METHODS)
def test_transposed_sliced_and_expanded_tensors(method, device):
    q = torch.randn(2, 150, 4, 33, device=device).transpose(1, 2)[..., 1::2]
    k = torch.randn(1, 1, 16, 150, device=device).mT.expand(2, 2, -1, -1)
    v, weights = torch.randn(2, 2, 301, 1, device=device)[:, :, 1::2].expand(-1, -1, -1, 16), q[:1, :1, :1].expand_as(q)
    marks = {"key_mask": torch.rand(150, 2, device=device).T < 0.9}
    marks["documents"] = (torch.arange(300, device=device) // 170)[::2].expand(2, -1)
    for options in {}, marks:
        dense = [x.contiguous() for x in (q, k, v)], method, weights.contiguous()
        expected = with_gradients(*dense, **{name: x.contiguous() for name, x in options.items()})
        assert_close(with_gradients([q, k, v], method, weights, **options), expected, atol=1e-4, rtol=1e-5)


@every(METHODS)
def test_nothing_is_left_over_from_earlier_calls(method, device):
    """Not from a longer call, from one in inference mode, or from the same tensors with other contents."""
    inputs, slot = draw(150, device), torch.arange(150, device=device).repeat(2, 1)
    given = {"key_mask": slot > 4, "documents": slot // 60}
    copies = [x.clone() for x in inputs]
    first = fv.attention(*inputs, method, **given)
    reused = {"key_mask": slot < 140, "documents": slot // 33}
    with torch.inference_mode():
        fv.attention(*draw(290, device), method)
        fv.attention(*inputs, method, **reused)
    for name, x in reused.items():
        x.data.copy_(given[name])  # which does not even count as a new version
    assert_close(with_gradients(inputs, method, inputs[0], **reused)[0], first)
    assert all(map(torch.equal, inputs, copies))


@every([x for x in METHODS if isinstance(x, fv.Method)])
def test_a_saved_method_gives_the_same_bits(method):
    inputs, file = draw(150, "cpu"), io.BytesIO()
    torch.save(method, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(fv.attention(*inputs, loaded), fv.attention(*inputs, method))


@every([x for x in METHODS if honours(x, "dropout_p")])
def test_dropout_follows_the_seed_and_keeps_its_mask_backward(method, device):
    (q, k, v), weights = draw(150, device), torch.randn(2, 4, 150, 16, device=device)
    torch.manual_seed(1)
    out, *_, d_v = with_gradients([q, k, v], method, weights, dropout_p=0.5)
    torch.manual_seed(1)
    assert_close(fv.attention(q, k, v, method, dropout_p=0.5), out)
    # Under one mask the output is linear in the values.
    assert_close((d_v * v).sum((2, 3)).sum(1), (out * weights).sum((1, 2, 3)), atol=2e-3, rtol=1e-4)


@every([x for x in METHODS if honours(x, "return_lse") and honours(x, "sink_logits")])
def test_the_lse_is_the_natural_log_of_the_denominator(method, device):
    inputs, sinks = draw(150, device), torch.randn(4, device=device)
    out, lse = fv.attention(*inputs, method, scale=0.3, return_lse=True)
    with_sinks = fv.attention(*inputs, method, scale=0.3, sink_logits=sinks, return_lse=True)
    assert_close(with_sinks, (out * (lse - sinks[:, None]).sigmoid()[..., None], lse.logaddexp(sinks[:, None])))


@every([x for x in METHODS if trains(x)])
def test_gradients_are_the_slope_of_the_output(method):
    method, inputs = in_float64(method), [x.double() for x in draw(110, "cpu", 1)]
    weights, directions = torch.randn_like(inputs[0]), list(map(torch.randn_like, inputs))
    slope = sum((x * y).sum() for x, y in zip(with_gradients(inputs, method, weights)[1:], directions))
    ahead, behind = (fv.attention(*(x + e * y for x, y in zip(inputs, directions)), method) for e in (1e-8, -1e-8))
    assert_close(slope, ((ahead - behind) * weights).sum() / 2e-8, atol=1e-4, rtol=1e-5)


@every(METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_near_minus_seven(method, dtype, device):
    """Computing in half precision loses little more than rounding the inputs to it does."""
    q, k, v = draw(200, device, 1)
    inputs = [q / 4 - 7, k / 4 - 7, v]
    half = [x.to(dtype) for x in inputs]
    found, rounded, exact = (fv.attention(*x, method) for x in (half, [x.float() for x in half], inputs))
    assert found.dtype == dtype
    assert (found - exact).norm() <= 4 * (rounded - exact).norm() + torch.finfo(dtype).eps * exact.norm()


@every(METHODS)
@pytest.mark.parametrize("lengths", [[5] * 12, [150, 100, 170]], ids=["short", "long"])
def test_an_infinity_or_nan_stays_in_its_document(method, lengths):
    inputs, documents = draw(sum(lengths), "cpu", 3), torch.repeat_interleave(torch.tensor(lengths)).expand(3, -1)
    options = {"documents": documents, "return_lse": honours(method, "return_lse")}
    with torch.no_grad():
        expected, others = fv.attention(*inputs, method, **options), documents[0] != 1
        for row, (x, value) in enumerate(zip(inputs, [torch.nan, torch.inf, torch.nan])):
            x[row, :, lengths[0] : lengths[0] + 3, 0] = value
        found = fv.attention(*inputs, method, **options)
    found, expected = (x if isinstance(x, tuple) else (x,) for x in (found, expected))
    assert_close([x[:, :, others] for x in found], [x[:, :, others] for x in expected])
    assert found[0][2].isnan().any() or not expected[0][2, :, ~others].any()  # it is not hidden


@pytest.mark.parametrize("huge", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("length", [40, 600])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_huge_bias_hides_as_minus_infinity_does(huge, length, softcap, device):
    inputs, hidden = draw(length, device, 1), torch.rand(length, length, device=device) < 0.5
    hidden[::3] = True

    def results(value):
        options = {"bias": torch.where(hidden, value, 0.0), "softcap": softcap}
        lse = fv.attention(*inputs, fv.Causal(), return_lse=True, **options)[1]
        weights = fv.attention_weights(*inputs[:2], fv.Causal(), rows=[0, 1, 3], **options)
        return [*with_gradients(inputs, fv.Causal(), inputs[0], **options), lse, weights]

    assert_close(results(huge), results(-torch.inf))


@pytest.mark.parametrize(
    "options",
    [
        {"positions": fv.nn.Rotary(8)},
        {"positions": fv.ALiBi(2)},
        {"score": "relative"},
        {"method": fv.Window(9, 2)},
        {"method": fv.Linear(causal=True, decay=0.9)},
    ],
    ids=str,
)
def test_queries_end_at_a_context_whose_padding_is_a_document(options):
    layer, x, context = fv.nn.Attention(16, 2, **options), torch.randn(3, 20, 16), torch.randn(3, 50, 16)
    real = torch.arange(50) < torch.tensor([[50], [31], [7]])
    out = layer(x, context, real, (torch.zeros(3, 20, dtype=torch.long), (~real).long()))
    for row in range(3):
        assert_close(out[row, None], layer(x[row, None], context[row, None, real[row]]))


def test_more_than_65535_heads_in_all(device):
    inputs = torch.randn(3, 2**14 + 1, 4, 3, 2, device=device)
    for method in for_shape(2, 4):
        if not isinstance(method, fv.Adaptive):  # it has no choice among so few keys
            assert_close(fv.attention(*inputs, method)[-2:], fv.attention(*inputs[:, -2:], method), msg=repr(method))


@pytest.mark.parametrize("axis", range(3))
def test_offsets_beyond_32_bits(axis):
    shape, strides = (3, 3, 300), [2**12, 2**14, 2**16]
    strides[axis] = 2**31 // (shape[axis] - 1) + 1
    # Only the pages that are touched take memory.
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 2**26), dtype=torch.float16)
    x = memory.as_strided((*shape, 8), (*strides, 1)).copy_(torch.randn(*shape, 8))
    key_mask = torch.rand(3, 300) < 0.6
    for method in for_shape(8, 3):
        found, expected = (fv.attention(y, y, y, method, key_mask=key_mask) for y in (x, x.contiguous()))
        assert_close(found, expected, msg=repr(method))


@every(CAUSAL)
def test_a_cache_with_nan_in_unused_slots_at_the_edges_of_pages(method, device):
    inputs = draw(130, device, 1)
    cache, poisoned = fv.PagedCache(method), [torch.full_like(x, torch.nan) for x in inputs]
    with torch.no_grad():
        keeper, gone = cache.add(), cache.add()
        in_chunks(cache, [gone], poisoned, [130])
        cache.free(gone)
        found = in_chunks(cache, [keeper], inputs, [62, 1, 1, 1, 62, 1, 1, 1])
        assert_close(found, fv.attention(*inputs, method))


def test_threads_share_methods_plans_and_the_parser(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 4)  # so that plans are dropped while they are used
    inputs, documents = draw(270, "cpu", 1), torch.arange(270)[None] // 100
    learner = fv.Mix(fv.Routing(16, 4, 8, causal=True), fv.Router(16, 16, 2, causal=True))
    centroids = copy.deepcopy(learner.state_dict())

    def work(method):
        found = with_gradients(inputs, method, inputs[0], documents=documents)
        found += fv.parse("Mix(Linformer(8, 2), Linear(Exp(4), causal=False), Router(4, causal=False))").parameters()
        with torch.no_grad():
            found.append(fv.attention_weights(*(x[:, :, :64] for x in inputs[:2]), learner, rows=[-1]))
            if method in CAUSAL:
                cache = fv.PagedCache(method)
                found.append(in_chunks(cache, [cache.add()], inputs, [268, 1, 1]))
        return found

    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, [x for x in METHODS for _ in range(2)]))
    for method, first, second in zip(METHODS, found[::2], found[1::2]):
        assert_close([first, second], [work(method)] * 2, msg=f"{method!r}: {{}}".format)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(learner.state_dict(), centroids, rtol=0, atol=0)
    assert all(x.training for x in learner.modules())


def test_calls_of_changing_length_keep_no_more_tensors(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 1)
    monkeypatch.setattr(routing, "MOST_REMEMBERED", 2)
    methods = [*for_shape(16, 4), fv.Routing(16, 4, 8, causal=True), *SCORES]
    biases = fv.ALiBi(4), fv.RelativeBias(torch.randn(4, 9))

    def tensors_after(lengths):
        for length in lengths:
            inputs, documents = draw(length, "cpu", 1), torch.arange(length)[None] // 9
            fv.attention(*inputs, fv.Rule(lambda b, h, row, j: j <= row), bias=biases[length % 2])
            for method in methods[length % 6 :: 6]:
                fv.attention(*inputs, method, documents=documents)
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    full = tensors_after([*range(20, 60), 20])  # by now every cache that goes by length is full
    assert tensors_after([*range(60, 72), 20]) <= full


def test_only_functions_of_a_dtype_or_device_are_memoised_without_a_bound():
    names = [x.name for x in pkgutil.walk_packages(fv.__path__, "foveate.") if not re.search(r"\.(triton|hf)", x.name)]
    functions = [x for name in names for x in vars(importlib.import_module(name)).values() if hasattr(x, "cache_info")]
    assert functions
    for function in functions:
        kinds = {kind for argument, kind in function.__annotations__.items() if argument != "return"}
        assert function.cache_parameters()["maxsize"] or kinds <= {torch.dtype, torch.device, bool}, function


def test_a_short_text_that_multiplies_out_without_end_is_refused():
    text = " & ".join(f"(Sinks({size}) | Window({size}, 0, {size % 3 + 1}))" for size in range(60))
    with pytest.raises(ValueError, match="1,024 parts"):
        fv.attention(*draw(20, "cpu"), fv.parse(text))


NAMES = st.sampled_from([*fv.patterns.__all__, *fv.methods.__all__, *fv.features.__all__])
SIZES = st.sampled_from(["0", "1", "2", "4", "4", "7", "65", "2147483647", "9" * 19, "9" * 400])
LITERALS = SIZES | st.sampled_from(["-1", "0.5", "1e999", "1e-320", "1j", "True", "None", "'relu'", "'fixed'", "..."])
KEYWORDS = st.sampled_from(["", "", "", "seed=", "chunk=", "decay=", "offset=", "buckets=", "dense_below=", "shift="])


def calls(inner):
    arguments = st.lists(st.builds("{}{}".format, KEYWORDS, SIZES | inner), max_size=4)
    ending = st.sampled_from([[], ["causal=True"], ["causal=False"]])
    return st.builds(
        lambda name, x, end: f"{name}({', '.join(sorted(x, key=lambda y: '=' in y) + end)})", NAMES, arguments, ending
    )


def compounds(inner):
    forms = st.sampled_from(["({}, {})", "[{}, {}]", "{{0: {}, 9: {}}}", "{} | {}", "{} & {}", "Mix({}, {})"])
    return calls(inner) | st.builds(str.format, forms, inner, inner)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(calls(LITERALS) | st.recursive(LITERALS, compounds, max_leaves=6) | st.text())
def test_any_text_gives_a_method_that_runs_or_a_value_error(text):
    q = torch.randn(1, 4, 16, 4)
    try:
        out = fv.attention(q, q, q, fv.parse(text))
    except ValueError:
        return
    assert out.shape == q.shape and out.isfinite().all()
