"""What only a GPU can show of the Triton kernels."""

import pytest
import torch
from checks import assert_as_accurate, check_case, results
from oracle import dense_attention
from strategies import Case, draw_bias, draw_grid_case
from triton_processes import make_bias

import foveate as fv

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROUTES = {
    "ranges": fv.Causal() & (fv.Sinks(3) | fv.Window(300, 0)),
    "gathered": fv.sparse_transformer(16),
    "listed": fv.bigbird(48),
}
each_route = pytest.mark.parametrize("pattern", ROUTES.values(), ids=list(ROUTES))


def tensors(*shape, dtype=torch.bfloat16, device="cuda"):
    """`q`, `k`, `v` and the gradient of the output."""
    return [torch.randn(shape, dtype=dtype, device=device) for _ in range(4)]


def train(pattern, inputs, attention=fv.attention, **options):
    return results(lambda *leaves: (attention(*leaves, pattern, **options),), inputs[:3], inputs[3:])


def assert_equal(found, expected):
    assert all(torch.equal(x.to(y.device), y) for x, y in zip(found, expected, strict=True))


@each_route
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("size", "value_size"), [(7, 7), (32, 32), (64, 64), (64, 16), (80, 128), (256, 256)])
def test_every_tiling(pattern, dtype, size, value_size, poisoned_memory):
    case = Case(pattern, 2, 4, 2, 700, 700)
    check_case(case, dtype, "cuda", size=size, value_size=value_size, sinks=True, d_lse=True)


@each_route
@pytest.mark.parametrize("q_len", [1, 70])
def test_few_queries_on_a_long_sequence(pattern, q_len, poisoned_memory):
    check_case(Case(pattern, 2, 4, 2, q_len, 9000), torch.bfloat16, "cuda", size=64, sinks=True, d_lse=True)


@each_route
def test_every_run_is_identical(pattern):
    inputs = tensors(2, 8, 4096, 64)
    first = train(pattern, inputs)
    for _ in range(10):
        assert_equal(train(pattern, inputs), first)


@each_route
def test_backward_pass_drops_what_the_forward_pass_dropped(pattern):
    inputs, mask = tensors(1, 2, 256, 256, dtype=torch.float32), pattern.mask(256, 256)
    torch.manual_seed(1)
    identity = torch.eye(256, device="cuda").expand(1, 2, -1, -1)
    gain = (fv.attention(*inputs[:2], identity, pattern, dropout_p=0.5) != 0).cpu() * 2
    torch.manual_seed(1)
    found = train(pattern, inputs, dropout_p=0.5)

    def oracle(q, k, v, pattern):
        return dense_attention(q, k, v, mask, gain=gain)[0]

    plain, exact = (
        train(pattern, [x.to("cpu", dtype) for x in inputs], oracle) for dtype in (torch.float, torch.double)
    )
    for versions in zip(found, plain, exact):
        assert_as_accurate(*versions)


@pytest.fixture(params=[False, True], ids=["float sums", "deterministic"])
def either_mode(request):
    torch.use_deterministic_algorithms(request.param, warn_only=True)
    yield request.param
    torch.use_deterministic_algorithms(False)


@each_route
@pytest.mark.parametrize("kind", ["slopes", "table", "tensor"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 64), (torch.float16, 128), (torch.float32, 32)])
def test_every_bias(pattern, kind, dtype, size, either_mode):
    case = Case(pattern, 2, 4, 2, 700, 700)
    check_case(case, dtype, "cuda", size=size, bias=make_bias(kind, 4, 700, 700), sinks=True, d_lse=True)


@pytest.mark.parametrize("seed", range(16))
def test_drawn_grid_and_bias(seed):
    case, *grid = draw_grid_case(seed, 600)
    check_case(case, torch.bfloat16, "cuda", size=32, bias=draw_bias(seed, case, *grid))


def test_gradient_of_a_contended_table(either_mode):
    """Thousands of programs add to each entry, and nothing waits for the device."""
    *inputs, d_out = tensors(32, 3, 28 * 28, 32)
    inputs.append(torch.randn(3, 13, 13, device="cuda"))

    def attend(q, k, v, table):
        return (fv.attention(q, k, v, fv.Swin((28, 28), 7, 3), bias=fv.RelativeBias(table, (28, 28))),)

    first = results(attend, inputs, [d_out])
    torch.cuda.set_sync_debug_mode("error")
    try:
        runs = [results(attend, inputs, [d_out]) for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    plain, exact = (
        results(attend, [x.to("cpu", dtype) for x in inputs], [d_out])[-1] for dtype in (torch.bfloat16, torch.double)
    )
    for run in runs:
        assert_equal(run[:-1], first[:-1])
        assert_as_accurate(run[-1].bfloat16(), plain, exact)
        assert torch.equal(run[-1], first[-1]) or not either_mode


def captured(function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        outputs = function()
    return graph, outputs


@each_route
def test_cuda_graph_replays_on_new_inputs(pattern):
    inputs = tensors(2, 4, 512, 64)
    graph, outputs = captured(lambda: train(pattern, inputs))
    for x in inputs:
        x.normal_()
    graph.replay()
    assert_equal(outputs, train(pattern, inputs))


def test_cuda_graph_replays_on_new_padding_and_documents():
    inputs, slots = tensors(2, 4, 512, 64), torch.arange(512, device="cuda").repeat(2, 1)
    packing = {"key_mask": slots >= 0, "documents": slots // 100}
    graph, outputs = captured(lambda: train(fv.Causal(), inputs, **packing))
    packing["key_mask"].copy_(slots >= 30)
    packing["documents"].copy_(slots // 77)
    graph.replay()
    assert_equal(outputs, train(fv.Causal(), inputs, **packing))


def test_cuda_graph_draws_new_dropout():
    q = tensors(1, 1, 128, 64)[0]
    graph, out = captured(lambda: fv.attention(q, q, q, fv.Window(9, 9), dropout_p=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_new_documents_do_not_wait_for_the_device():
    inputs, slots = tensors(1, 4, 512, 64), torch.arange(512, device="cuda")[None]
    expected = train(fv.Causal(), inputs, documents=slots // 50)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = train(fv.Causal(), inputs, documents=slots // 50)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_route
def test_tensors_on_another_device(pattern):
    inputs = tensors(1, 2, 512, 64, device="cuda:1")
    with torch.cuda.device(1):
        expected = train(pattern, inputs)
    with torch.cuda.device(0):
        assert_equal(train(pattern, inputs), expected)
        assert torch.cuda.current_device() == 0


def test_more_than_65535_heads_in_all():
    inputs = tensors(1100, 64, 16, 16)
    found = train(fv.Window(3, 3), inputs)
    assert_equal([x[-1:] for x in found], train(fv.Window(3, 3), [x[-1:] for x in inputs]))


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB")
    inputs = [torch.randn(1, 17, 2**20, 128, dtype=torch.bfloat16, device="cuda")] * 4
    found = train(fv.Window(16, 16), inputs)
    assert_equal([x[:, -1:] for x in found], train(fv.Window(16, 16), [x[:, -1:] for x in inputs]))


def test_tf32_follows_pytorch(monkeypatch):
    case = Case(fv.Window(50, 50), 1, 2, 2, 256, 256)
    check_case(case, torch.float32, "cuda", size=64)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with pytest.raises(AssertionError, match="is off by"):
        check_case(case, torch.float32, "cuda", size=64)
    # TF32 has the ten bits of float16.
    inputs, mask = [x.half() for x in tensors(1, 2, 256, 64, device="cpu")[:3]], case.pattern.mask(256, 256)
    plain, exact = (dense_attention(*(x.to(dtype) for x in inputs), mask)[0] for dtype in (torch.half, torch.double))
    assert_as_accurate(fv.attention(*(x.cuda().float() for x in inputs), case.pattern).half(), plain, exact)


@each_route
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(pattern, mode):
    torch.compiler.reset()
    attention = torch.compile(fv.attention, fullgraph=True, mode=mode)
    for length in (512, 512, 512, 700):
        inputs = tensors(2, 4, length, 64)
        assert_equal(train(pattern, inputs, attention), train(pattern, inputs))
