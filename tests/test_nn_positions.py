"""Positions against their formulas, and under padding, packing and the cache."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import T5Config
from transformers.models.t5.modeling_t5 import T5Attention

import foveate as fv


def rotated(x, positions, size, interleaved, base=10_000):
    """Each pair as a complex number, in float64."""
    x = x.double()
    first, second = (
        (slice(0, size, 2), slice(1, size, 2)) if interleaved else (slice(size // 2), slice(size // 2, size))
    )
    angles = positions[:, None, :, None] * base ** (-torch.arange(0, size, 2).double() / size)
    turned, out = torch.complex(x[..., first], x[..., second]) * (1j * angles).exp(), x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("size", [16, 6])
def test_rotary_multiplies_pairs_by_a_phase(size, interleaved):
    x, positions = torch.randn(2, 3, 9, 16).double(), torch.randint(10**6, (2, 9))
    found = fv.nn.Rotary(size, 500, interleaved=interleaved)(x, positions)
    assert_close(found, rotated(x, positions, size, interleaved, 500))
    given = fv.nn.Rotary(size, interleaved=interleaved, frequencies=500 ** (-torch.arange(0, size, 2).double() / size))
    assert_close(given(x, positions), found)


def test_rotary_angles_stay_in_float32_far_out(device):
    x, positions = torch.randn(1, 2, 8, 64).bfloat16(), torch.arange(30_000, 30_008)[None]
    with torch.autocast(device, torch.bfloat16):
        found = fv.nn.Rotary(64).bfloat16()(x.to(device), positions.to(device))
    assert (found.cpu() - rotated(x, positions, 64, False)).norm() < torch.finfo(x.dtype).eps * x.norm()


def test_sinusoids_follow_the_paper():
    waves = [[(math.sin, math.cos)[n % 2](t / 10_000 ** ((n - n % 2) / 12)) for n in range(12)] for t in range(50)]
    assert_close(fv.nn.SinusoidalPositions(12)(torch.ones(1, 50, 12).double())[0], torch.tensor(waves, dtype=float) + 1)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (8, 20), (64, 256), (7, 9)])
def test_buckets_equal_t5s(buckets, distance, causal):
    sizes = {"relative_attention_num_buckets": buckets, "relative_attention_max_distance": distance}
    source = T5Attention(T5Config(num_heads=2, is_decoder=causal, **sizes), True, 0)
    positions = fv.nn.RelativeBuckets(2, buckets, distance, causal=causal)
    positions.load_state_dict(source.relative_attention_bias.state_dict())
    q, k, v = torch.randn(3, 1, 2, 300, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, source.compute_bias(300, 300))
    assert_close(fv.attention(q, k, v, bias=positions()), expected)


def test_a_grids_table_spans_it():
    positions, (q, k, v) = fv.nn.RelativeTable(2, grid=(3, 4)), torch.randn(3, 1, 2, 12, 8)
    torch.nn.init.normal_(positions.weight)
    rows, columns = torch.arange(12) // 4, torch.arange(12) % 4
    bias = positions.weight[:, rows - rows[:, None] + 2, columns - columns[:, None] + 3]
    assert_close(fv.attention(q, k, v, bias=positions()), (q @ k.mT / 8**0.5 + bias).softmax(3) @ v)


KINDS = {
    "sinusoidal": lambda: fv.nn.SinusoidalPositions(16),
    "learned": lambda: fv.nn.LearnedPositions(300, 16),
    "rotary": lambda: fv.nn.Rotary(8),
    "partial": lambda: fv.nn.Rotary(4, interleaved=True),
    "alibi": lambda: fv.ALiBi(2),
    "buckets": lambda: fv.nn.RelativeBuckets(2, 8, 20, causal=True),
    "table": lambda: fv.nn.RelativeTable(2, 30),
}


class Model(torch.nn.Module):
    def __init__(self, kind, method):
        super().__init__()
        positions, is_absolute = KINDS[kind](), kind in ("sinusoidal", "learned")
        if hasattr(positions, "weight"):
            torch.nn.init.normal_(positions.weight)
        self.embed = positions if is_absolute else lambda x, *rest: x
        self.layer = fv.nn.Attention(
            16, 2, kv_heads=1, method=fv.parse(method), positions=None if is_absolute else positions
        )
        self.double().eval()

    def forward(self, x, key_mask=None, documents=None, cache=None):
        return self.layer(self.embed(x, key_mask, documents, cache), None, key_mask, documents, cache)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999))
def test_padded_and_packed_equals_alone(kind, seed):
    torch.manual_seed(seed)
    model, x = Model(kind, "Sinks(2) | Window(9, 3)"), torch.randn(2, 60, 16).double()
    real, documents = torch.rand(2, 60) > 0.2, (torch.rand(2, 60) < 0.05).cumsum(1)
    found = model(x, real.long(), documents)
    for row in range(2):
        for document in documents[row, real[row]].unique():
            own = real[row] & (documents[row] == document)
            assert_close(found[row, own], model(x[row, own][None])[0])


CACHED = [(kind, "Causal() & (Sinks(2) | Window(20, 0))") for kind in KINDS] + [
    ("rotary", method)
    for method in [
        "Causal()",
        "Linear(causal=True)",
        "Mix(Window(7, 0), Pooled(8, causal=True))",
        "LSH(4, causal=True)",
    ]
]


@pytest.mark.parametrize(("kind", "method"), CACHED)
@pytest.mark.parametrize("padded", [True, False])
def test_steps_through_a_cache_equal_one_call(kind, method, padded):
    model, x = Model(kind, method), torch.randn(2, 260, 16).double()
    real, cache, sizes = torch.rand(2, 260) > 0.1 * padded, model.layer.new_cache(2), [200, 1, 1, 5, 40, 13]
    steps = [
        model(part, mask if padded else None, None, cache)
        for part, mask in zip(x.split(sizes, 1), real.split(sizes, 1))
    ]
    assert_close(torch.cat(steps, 1)[real], model(x, real)[real])
    assert cache.lengths == real.sum(1).tolist()


@torch.no_grad()
def test_a_decoder_block_keeps_its_context_through_reordering_and_rolling_back(device):
    block = fv.nn.DecoderBlock(16, 2, positions=fv.nn.Rotary(8), device=device).eval()
    x, context = torch.randn(2, 12, 16, device=device), torch.randn(2, 7, 16, device=device)
    mask, rows = torch.rand(2, 7, device=device) > 0.3, torch.tensor([1, 1, 0], device=device)
    expected, cache = block(x, context, context_mask=mask), block.new_cache(2)
    assert_close(block(x[:, :9], context, context_mask=mask, cache=cache), expected[:, :9])
    twin = copy.deepcopy(cache)
    mask.fill_(True)
    cache.reorder(rows)
    cache.roll_back(3)
    assert_close(block(x[rows, 6:], cache=cache), expected[rows, 6:])
    assert_close(block(x[:, 9:], cache=twin), expected[:, 9:])


@torch.no_grad()
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("method", ["Window(5, 0)", "Mix(Window(5, 0), Linear(causal=True))"])
def test_a_cache_is_copied_together_with_its_block(method, clone):
    block, (x, context) = fv.nn.DecoderBlock(16, 2, method=fv.parse(method)), torch.randn(2, 2, 12, 16)
    block(x[:, :9], context, cache=(cache := block.new_cache(2)))
    for one, own in (clone((block, cache)), (block, cache)):
        assert_close(one(x[:, 9:], cache=own), block(x, context)[:, 9:])


@torch.no_grad()
def test_a_compiled_block_generates_without_compiling_again():
    torch.compiler.reset()
    block = fv.nn.EncoderBlock(16, 2, method=fv.Window(5, 0), positions=fv.nn.Rotary(8))
    compiled, x, cache = torch.compile(block, backend="eager"), torch.randn(2, 70, 16), block.new_cache(2)
    steps = [compiled(step, cache=cache) for step in x[:, :2].split(1, 1)]
    with torch.compiler.set_stance("fail_on_recompile"):
        steps += [compiled(step, cache=cache) for step in x[:, 2:].split(1, 1)]
    assert_close(torch.cat(steps, 1), block(x))


@torch.no_grad()
def test_beams_move_their_context_only_when_it_differs():
    layer, (x, context) = fv.nn.Attention(16, 2), torch.randn(2, 3, 5, 16)
    cache = layer.new_cache(3)
    for _ in range(2):
        layer(x, held := context, cache=cache)
        for rows, moves in [([0, 0, 2], True), ([1, 0, 2], False), ([2, 0, 1], True), ([0, 2, 2], False)]:
            before, held = cache.context, held[rows]
            cache.reorder(rows)
            assert (cache.context is not before) == moves
            assert_close(layer(x, cache=cache), layer(x, held))


def test_a_cache_refuses_a_method_that_replaced_its_own():
    layer = fv.nn.Attention(16, 2, method=fv.Causal())
    cache, layer.method = layer.new_cache(2), fv.Window(1, 0)
    with pytest.raises(ValueError, match="method was replaced"):
        layer(X, cache=cache)


def test_a_learned_table_takes_a_device_and_dtype():
    weight = fv.nn.LearnedPositions(8, 4, device="meta", dtype=torch.float16).weight
    assert (weight.is_meta, weight.dtype) == (True, torch.float16)


def test_a_windows_cache_stops_growing():
    layer, sizes = fv.nn.Attention(16, 2, method=fv.Window(63, 0)), []
    cache = layer.new_cache(1, dtype="int8")
    for _ in range(12):
        layer(torch.randn(1, 256, 16), cache=cache)
        sizes.append(cache.nbytes)
    assert 0 < sizes[-1] == sizes[2] < 256 * 16 * 4


def test_a_position_beyond_a_learned_table_is_an_error():
    positions, x = fv.nn.LearnedPositions(8, 4), torch.zeros(1, 12, 4)
    assert_close(positions(x, documents=torch.arange(12)[None] // 8)[0], positions.weight[[*range(8), *range(4)]])
    assert_close(positions(x, torch.arange(12)[None] < 8)[0, :8], positions.weight)
    with pytest.raises(ValueError, match="table of 8 positions, but a sequence has 12 tokens"):
        positions(x)
    with pytest.raises(RuntimeError, match="table of 8 positions"):
        torch.compile(positions, fullgraph=True, backend="eager")(x)
    layer = fv.nn.Attention(4, 1, method=fv.Causal())
    layer(x[:, :8], cache=(cache := layer.new_cache(1)))
    with pytest.raises(ValueError, match="a sequence has 9 tokens"):
        positions(x[:, :1], cache=cache)


X = torch.zeros(2, 3, 16)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda block, cache: block(X[:1], cache=cache), "2 sequences, but the batch has 1"),
        (lambda block, cache: copy.deepcopy(block)(X, cache=cache), "another layer"),
        (lambda block, cache: block(X, cache=fv.PagedCache()), "new_cache"),
        (lambda block, cache: block(X, X[:1], cache=cache), "2 sequences, but the batch has 1"),
        (lambda block, cache: block(X, X.double(), cache=cache), "dtype"),
        (lambda block, cache: block(X, X, torch.ones(2, 6), cache=cache), "key_mask must be"),
        (lambda block, cache: block(X, context_mask=torch.ones(2, 3), cache=cache), "only with another context"),
        (lambda block, cache: block.train()(X, cache=cache), "eval"),
        (lambda block, cache: block.self_attn(X, documents=torch.ones(2, 3).long(), cache=cache), "documents"),
        (lambda block, cache: block.self_attn(X, X, cache=cache), "takes no context"),
        (lambda block, cache: cache.roll_back([1, 4]), "cannot roll back 4"),
        (lambda block, cache: cache.reorder([0, 2]), "rows 0 to 1"),
    ],
)
def test_a_misused_cache_says_so_and_loses_nothing(misuse, cause):
    block, x, context = (
        fv.nn.DecoderBlock(16, 2, attention_dropout=0.1).eval(),
        torch.randn(2, 6, 16),
        torch.randn(2, 3, 16),
    )
    block(x[:, :3], context, cache=(cache := block.new_cache(2)))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        misuse(block, cache)
    assert_close(block.eval()(x[:, 3:], cache=cache), block(x, context)[:, 3:])


def test_a_cache_refuses_what_would_differ_from_one_call():
    full, window = fv.nn.Attention(16, 2), fv.nn.Attention(16, 2, method=fv.Window(1, 0))
    with pytest.raises(ValueError, match="must be causal"):
        full(X, cache=full.new_cache(2))
    with pytest.raises(ValueError, match="reads positions"):
        window(X, X, cache=window.new_cache(2))
    linear, x = fv.nn.Attention(16, 2, method=fv.Linear(causal=False)), torch.randn(2, 5, 16)
    assert_close(linear(x[:, :1], x, cache=linear.new_cache(2)), linear(x, x)[:, :1])
