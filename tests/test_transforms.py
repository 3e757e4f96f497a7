"""Autocast, activation checkpointing and `torch.compile`."""

import copy
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import foveate as fv

LAYOUT = torch.rand(20, 20, generator=torch.Generator().manual_seed(0)) < 0.5
METHODS = [
    fv.Causal(),
    fv.Causal() & (fv.Sinks(4) | fv.Window(31, 0)),
    fv.longformer(16, [0, 9]),
    fv.bigbird(16),
    fv.Blocks(LAYOUT, 32),
    fv.Rule(lambda b, h, row, j: row >= j),
]
every_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: repr(method).partition("<f")[0])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def draw(length, device):
    return [torch.randn(2, length, heads, 32, device=device).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]


def with_gradients(attend, inputs):
    torch.manual_seed(1)
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out.float().square().sum(), [x for x in inputs if x.requires_grad])]


@every_method
def test_autocast_equals_casting_the_inputs(method, device):
    inputs = draw(300, device)
    with torch.autocast(device, torch.bfloat16):
        found = with_gradients(lambda *x: fv.attention(*x, method), inputs)
        assert fv.attention(*inputs, method, return_lse=True)[1].dtype == torch.float32
    assert_close(found, with_gradients(lambda *x: fv.attention(*(y.bfloat16() for y in x), method), inputs))


OTHERS = [
    fv.Linear(causal=True, decay=[0.9, 0.8, 1, 0.99]),
    fv.Linear(fv.features.Exp(32), causal=False, chunk=50),
    fv.Linear(fv.features.Polynomial(), causal=True),
    fv.Performer(32, 16, causal=True),
    fv.LocalLinear(20, causal=False),
    fv.Mix(fv.Window(15, 0), fv.Pooled(16, causal=True)),
    fv.ByLength({0: fv.Causal(), 100: fv.Linear(causal=True)}),
    fv.Linformer(1000, 8),
    fv.Nystrom(8),
]


@pytest.mark.parametrize("method", OTHERS, ids=repr)
@pytest.mark.parametrize("reentrant", [False, True])
def test_other_methods_train_under_autocast_and_checkpointing(method, reentrant, device):
    inputs, method = draw(600, device), copy.deepcopy(method).to(device)
    leaves = [*inputs, *method.parameters()]
    out = fv.attention(*(x.bfloat16() for x in inputs), method)
    expected = [out, *torch.autograd.grad(out.float().square().sum(), leaves)]
    with torch.autocast(device, torch.bfloat16):
        out = checkpoint(fv.attention, *inputs, method, use_reentrant=reentrant)
    out.float().square().sum().backward()
    assert_close([out, *(x.grad for x in leaves)], expected)


@pytest.mark.parametrize(("method", "dynamic"), [(OTHERS[0], True), *((x, False) for x in OTHERS[1:])], ids=repr)
def test_other_methods_compile_whole(method, dynamic, device, monkeypatch):
    # An eager CPU call would compute a polynomial's pairs directly, where a graph goes through its features.
    monkeypatch.setattr("foveate.methods.mapped.is_free_to_read", lambda x: False)

    def attend(q, k, v, key_mask):
        return fv.attention(q, k, v, method) + fv.attention(q, k, v, method, key_mask=key_mask)

    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for length in (301, 333)[: 1 + dynamic]:
        inputs = [*draw(length, device), torch.arange(length, device=device).expand(2, -1) > 4]
        with torch.compiler.set_stance("default" if length == 301 else "fail_on_recompile"):
            assert_close(with_gradients(compiled, inputs), with_gradients(attend, inputs), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant, device):
    def attend(*inputs):
        return fv.attention(*inputs, METHODS[1], dropout_p=0.3)

    inputs = draw(300, device)
    expected = with_gradients(attend, inputs)
    torch.manual_seed(1)
    checkpoint(attend, *inputs, use_reentrant=reentrant).square().sum().backward()
    assert_close([x.grad for x in inputs], expected[1:])


@every_method
def test_compiles_whole_with_every_option(method, device):
    def attend(q, k, v, sinks, key_mask, documents):
        options = {"key_mask": key_mask, "documents": documents, "sink_logits": sinks, "softcap": 5.0}
        out, lse = fv.attention(q, k, v, method, dropout_p=0.1, return_lse=True, **options)
        return out * lse[..., None] + fv.attention(q, k, v, method)

    slot = torch.arange(300, device=device).expand(2, -1)
    inputs = [*draw(300, device), torch.randn(4, device=device, requires_grad=True), (slot > 4).long(), slot // 170]
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, inputs), with_gradients(attend, inputs))


def test_inductor_with_patterns_built_in_the_graph(device):
    def attend(q, k, v):
        return 2 * fv.attention(q, k, v, fv.Causal() & (fv.Global([0, 7]) | fv.Window(31, 0)) & fv.Causal())

    inputs = draw(300, device)
    assert_close(with_gradients(torch.compile(attend, fullgraph=True), inputs), with_gradients(attend, inputs))


@pytest.mark.parametrize("method", METHODS[:2], ids=repr)
def test_new_lengths_and_packings_compile_nothing(method, device):
    def attend(q, k, v, documents):
        return fv.attention(q, k, v, method, documents=documents)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (70, 129, 300, 555):
        inputs = [*draw(length, device), torch.randint(40, (2, length), device=device).eq(0).cumsum(1)]
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(with_gradients(compiled, inputs), with_gradients(attend, inputs))


def near(reach):
    return lambda b, h, row, j: (row - j).abs() < reach


@pytest.mark.parametrize("built", ["outside", "inside", "inside over a local"])
def test_rules_that_differ_only_in_what_they_capture(built, device):
    def attend(q, k, v, given):
        rule = given if built == "outside" else fv.Rule(given if built == "inside" else near(given))
        return fv.attention(q, k, v, rule)

    compiled, inputs = torch.compile(attend, fullgraph=built == "outside", backend="aot_eager"), draw(100, device)
    make = {"outside": lambda reach: fv.Rule(near(reach)), "inside": near, "inside over a local": int}[built]
    for reach in (4, 64, 9):
        found = with_gradients(lambda *x, reach=reach: compiled(*x, make(reach)), inputs)
        assert_close(found, with_gradients(lambda *x, w=reach - 1: fv.attention(*x, fv.Window(w, w)), inputs))


def causal_rule(b, h, row, j):
    return row >= j


def test_a_rule_that_captures_nothing_may_be_built_in_the_graph(device):
    compiled = torch.compile(lambda *x: fv.attention(*x, fv.Rule(causal_rule)), fullgraph=True, backend="aot_eager")
    inputs = draw(100, device)
    assert_close(compiled(*inputs), fv.attention(*inputs, fv.Causal()))


def test_a_rules_tensor_changed_before_a_compiled_backward_pass_is_an_error(device):
    labels = torch.arange(100, device=device) // 30
    rule = fv.Rule(lambda b, h, row, j: labels[row] == labels[j])
    out = torch.compile(fv.attention, fullgraph=True, backend="aot_eager")(*draw(100, device), rule)
    labels.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_dropped_rule_frees_its_function():
    function = near(3)
    reference = weakref.ref(function)
    rule = copy.deepcopy(fv.Rule(function))
    del function, rule
    assert reference() is None


@pytest.mark.parametrize("kind", ["alibi", "table", "grid", "tensor"])
def test_biases_compile_whole(kind, device):
    def attend(q, k, v, values, key_mask):
        makers = {"alibi": lambda _: fv.ALiBi(4), "table": fv.RelativeBias, "tensor": lambda x: x}
        bias = makers.get(kind, lambda x: fv.RelativeBias(x, (9, 11), offset=1))(values)
        pattern = fv.Neighborhood((9, 11), 3, offset=1) | fv.Swin((9, 11), 4, 2, 1) | fv.Axial((9, 11), 0, 2, 1)
        return fv.attention(q, k, v, pattern | fv.Global([0]), key_mask=key_mask, bias=bias)

    shape = {"table": (4, 7), "grid": (4, 5, 3)}.get(kind, (4, 100, 100))
    values = torch.randn(shape, device=device, requires_grad=kind != "alibi")
    inputs = [*draw(100, device), values, torch.arange(100, device=device).expand(2, -1) < 95]
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, inputs), with_gradients(attend, inputs))


@pytest.mark.parametrize("kind", [fv.Neighborhood, fv.Swin, fv.Axial])
def test_a_grid_that_follows_the_input(kind, device):
    def attend(x):
        return fv.attention(*[x.flatten(2, 3)] * 3, kind(x.shape[2:4], 1 if kind is fv.Axial else 5))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for side in (8, 9, 12):
        inputs = [torch.randn(1, 2, side, side, 16, device=device, requires_grad=True)]
        assert_close(with_gradients(compiled, inputs), with_gradients(attend, inputs))
