"""`fv.attention`'s arguments, `fv.merge` and the converter from cumulative lengths."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import dense_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import foveate as fv

WINDOW = fv.Window(20, 5)


def test_two_causal_queries_see_four_and_five_of_five_keys(device):
    q, k = torch.zeros(1, 1, 2, 8, device=device), torch.zeros(1, 1, 5, 8, device=device)
    _, lse = fv.attention(q, k, k, fv.Causal(), return_lse=True)
    assert_close(lse.exp().cpu(), torch.tensor([[[4.0, 5.0]]]))


@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0), (1, 2, 0, 0)], ids=str)
@pytest.mark.parametrize("method", [None, WINDOW], ids=repr)
def test_empty_calls(method, shape, device):
    batch, heads, q_len, kv_len = shape
    inputs = [torch.randn(batch, heads, n, 8, device=device, requires_grad=True) for n in (q_len, kv_len, kv_len)]
    out, lse = fv.attention(*inputs, method, return_lse=True)
    assert out.shape == inputs[0].shape and (out == 0).all() and (lse == -torch.inf).all()
    assert_close(torch.autograd.grad(out.sum(), inputs), tuple(map(torch.zeros_like, inputs)))


LAYOUTS = {
    "heads inside tokens": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "features apart": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.nn.functional.pad(x, (1, 2, 3, 4, 1, 0))[:, 1:, 3:-4, 1:-2],
    "one sequence": lambda x: x[:1].expand_as(x),
    "one head": lambda x: x[:, :1].expand_as(x),
    "one token": lambda x: x[:, :, :1].expand_as(x),
    "one number": lambda x: x[:1, :1, :1, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", [fv.Causal(), WINDOW, fv.longformer(16, [3], 2), fv.bigbird(16)], ids=repr)
@pytest.mark.parametrize("q_len", [1, 400])
def test_any_strides(q_len, method, layout, device):
    shapes = [(4, q_len), (2, 400), (2, 400), (4, q_len)]
    dtype = torch.float64 if device == "cpu" else torch.float32
    strided = [LAYOUTS[layout](torch.randn(2, *shape, 16, device=device, dtype=dtype)) for shape in shapes]
    found = []
    for *inputs, d_out in (strided, [x.contiguous() for x in strided]):
        out = fv.attention(*(x.requires_grad_() for x in inputs), method)
        found.append([out, *torch.autograd.grad(out, inputs, d_out)])
    assert_close(*found)


def test_cross_attention_keeps_its_queries_under_a_key_mask(device):
    q, k, v = (torch.randn(2, 2, length, 16, device=device) for length in (200, 300, 300))
    key_mask = torch.arange(300, device=device) < torch.tensor([[120], [300]], device=device)
    expected = scaled_dot_product_attention(q, k, v, key_mask[:, None, None])
    assert_close(fv.attention(q, k, v, key_mask=key_mask), expected)


@pytest.mark.parametrize("name", ["key_mask", "documents", "Mask", "Global", "Rule"])
def test_a_tensor_changed_in_place_counts(name, device):
    q, flags = torch.randn(1, 2, 300, 8, device=device), torch.arange(300, device=device)[None] < 100

    def attend(x):
        patterns = {"Mask": fv.Mask(x), "Global": fv.Global(x), "Rule": fv.Rule(lambda b, h, row, j: x[0, j])}
        return fv.attention(q, q, q, patterns[name]) if name in patterns else fv.attention(q, q, q, **{name: x})

    expected, first = attend(torch.arange(300, device=device)[None] < 200), attend(flags)
    flags.data[:, :200] = True  # not even the version counter moves
    assert_close(attend(flags), expected)
    assert not torch.allclose(first, expected)


@pytest.mark.parametrize("method", [fv.Causal(), WINDOW, fv.bigbird(16), fv.sparse_transformer(16)], ids=repr)
def test_every_call_equals_the_first(method, device):
    q, documents = torch.randn(1, 8, 1000, 32, device=device), torch.arange(1000, device=device)[None] // 333
    first, *later = (fv.attention(q, q, q, method, documents=documents) for _ in range(4))
    assert all(torch.equal(first, out) for out in later)


def test_a_plan_made_in_inference_mode_serves_training():
    q = torch.randn(1, 2, 333, 8, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        for _ in range(2):
            fv.attention(q, q, q, WINDOW)
    expected = dense_attention(q, q, q, WINDOW.mask(333, 333))[0]
    assert_close(*(torch.autograd.grad(out.sum(), q) for out in (fv.attention(q, q, q, WINDOW), expected)))


def test_calls_from_several_threads():
    q, methods = torch.randn(1, 4, 700, 32), [WINDOW, fv.Causal(), fv.bigbird(), fv.Chunks(50)] * 8
    with ThreadPoolExecutor(4) as pool:
        for method, out in zip(methods, pool.map(lambda method: fv.attention(q, q, q, method), methods)):
            assert_close(out, scaled_dot_product_attention(q, q, q, method.mask(700, 700)))
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_default_dtype_and_device_play_no_part():
    q = torch.randn(1, 2, 700, 8)
    methods = [fv.Window(77, 3), fv.bigbird(32, seed=5), fv.longformer(10, [5])]
    expected = [scaled_dot_product_attention(q, q, q, method.mask(700, 700)) for method in methods]
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            found = [fv.attention(q, q, q, method) for method in methods]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(found, expected)


@pytest.mark.parametrize("method", [fv.Full(), WINDOW, fv.sparse_transformer(8), fv.bigbird(16)], ids=repr)
def test_dropout_has_its_rate_and_the_same_mask_backward(method, device):
    q, k, v, d_out = torch.randn(4, 2, 2, 200, 16, device=device)
    mask, identity = method.mask(200, 200, device=device), torch.eye(200, device=device).expand(2, 2, -1, -1)

    def attend(*inputs):
        torch.manual_seed(7)
        return fv.attention(*inputs, method, dropout_p=0.25)

    kept = attend(q, k, identity) > 0
    assert abs(kept[..., mask].float().mean() - 0.75) < 0.02
    assert not torch.equal(kept[0], kept[1]) and not torch.equal(kept[:, 0], kept[:, 1])
    assert not torch.equal(kept, fv.attention(q, k, identity, method, dropout_p=0.25) > 0)
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    outs = attend(*inputs), dense_attention(*inputs, mask, gain=kept / 0.75)[0]
    assert_close(*([out, *torch.autograd.grad(out, inputs, d_out)] for out in outs))


def test_gradcheck_through_every_option():
    inputs = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 2, 7, 3)] * 3 + [(2,)]]
    assert torch.autograd.gradcheck(
        lambda q, k, v, sinks: fv.attention(q, k, v, fv.Window(2, 1), softcap=2.0, sink_logits=sinks, return_lse=True),
        inputs,
    )


def test_merge_joins_disjoint_keys_and_their_gradients(device):
    q, k, v = inputs = [torch.randn(1, 2, 60, 8, device=device, requires_grad=True) for _ in range(3)]
    seen = torch.rand(60, 60, device=device) < 0.05
    seen[7] = False
    parts = [
        fv.attention(q, k[:, :, keys], v[:, :, keys], fv.Mask(seen[:, keys]), return_lse=True)
        for keys in (slice(0, 1), slice(1, 25), slice(25, 60))
    ]
    results = fv.merge(*parts), dense_attention(q, k, v, seen)
    assert_close(*results)
    losses = [out.square().sum() + lse.nan_to_num(neginf=0).sum() for out, lse in results]
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


def test_cumulative_lengths_become_documents():
    offsets = torch.tensor([0, 2, 2, 5], dtype=torch.int32)
    assert fv.documents_from_cu_seqlens(offsets).tolist() == [[0, 0, 2, 2, 2]]
    assert fv.documents_from_cu_seqlens(offsets, length=6).tolist() == [[0, 0, 2, 2, 2, 3]]
    q, k = torch.randn(1, 1, 5, 8), torch.randn(1, 1, 9, 8)
    out = fv.attention(q, k, k, documents=fv.documents_from_cu_seqlens(offsets, torch.tensor([0, 6, 6, 9])))
    parts = [scaled_dot_product_attention(a, b, b) for a, b in zip(q.split([2, 3], 2), k.split([6, 3], 2))]
    assert_close(out, torch.cat(parts, 2))
    with pytest.raises(ValueError, match="start at 0"):
        fv.documents_from_cu_seqlens(torch.tensor([2, 5]))


X = torch.zeros(2, 4, 6, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": X[0]}, r"q must be \(batch, heads, length, head size\), not \(4, 6, 8\)"),
        ({"k": X.numpy()}, "k must be a tensor, not ndarray"),
        ({"k": X[:1]}, "same batch size"),
        ({"k": X[:, :3], "v": X[:, :3]}, "3 key heads must divide the 4 query heads"),
        ({"v": X[:, :, :5]}, "same heads and length"),
        ({"k": X[..., :4]}, "same head size"),
        ({"v": torch.zeros(2, 4, 6, 300)}, "from 1 to 256"),
        ({"v": X.half()}, "one dtype"),
        ({"q": X.long(), "k": X.long(), "v": X.long()}, "not torch.int64"),
        ({"k": X.to("meta")}, "one device"),
        ({"method": "Causal()"}, "fv.parse"),
        ({"method": fv.Causal}, "call it"),
        ({"method": fv.Mask(torch.ones(5, 6, dtype=torch.bool))}, "does not broadcast to 6 queries and 6 keys"),
        ({"method": fv.Blocks(torch.ones(2, 2, dtype=torch.bool), 2)}, "too small for 6 tokens"),
        ({"method": fv.Global(torch.ones(2, 5, dtype=torch.bool))}, r"Global's tensor is \(2, 5\)"),
        ({"method": fv.Rule(lambda b, h, row, j: row - j)}, "must return one bool"),
        ({"key_mask": torch.ones(2, 5)}, r"key_mask must be \(batch, length\), here \(2, 6\), not \(2, 5\)"),
        ({"key_mask": torch.full((2, 6), -torch.inf)}, "only 0 and 1"),
        ({"documents": torch.zeros(2, 6)}, "documents must be integers"),
        ({"sink_logits": torch.zeros(2)}, r"sink_logits must be \(heads,\)"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"scale": torch.nan}, "scale must be finite"),
        ({"dropout_p": 1.5}, "from 0 to 1"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fv.attention(**{"q": X, "k": X, "v": X} | change)


def test_a_window_over_a_million_tokens():
    length, window = 2**20, fv.Window(63, 0)
    inputs = [torch.randn(1, 1, length, 16, requires_grad=True) for _ in range(3)]
    out = fv.attention(*inputs, window)
    found = [out, *torch.autograd.grad(out.sum(), inputs)]
    tail = [x.detach()[:, :, -300:].double().requires_grad_() for x in inputs]
    expected = dense_attention(*tail, window.mask(300, 300))[0]
    for ours, theirs in zip(found, [expected, *torch.autograd.grad(expected.sum(), tail)]):
        assert_close(ours[:, :, -200:], theirs[:, :, -200:].float())


def test_a_call_loads_nothing_heavy():
    program = """
import sys, torch, foveate as fv
q = torch.randn(1, 2, 600, 8, requires_grad=True)
for method in (fv.Window(5, 5), fv.bigbird(), fv.Causal()):
    fv.attention(q, q, q, method).sum().backward()
print(*{"transformers", "matplotlib", "triton", "typer", "torch._dynamo", "sympy"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""
