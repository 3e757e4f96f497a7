"""The results of the Triton kernels, in Triton's interpreter. Half precision is float16 here."""

import mmap
import random
from unittest import mock

import pytest
import torch
from checks import assert_as_accurate, check_case, results
from oracle import dense_attention
from strategies import Case, draw_bias, draw_case, draw_grid_case
from triton_processes import Driver, interpreted, make_bias

import foveate as fv
from foveate import kernels
from foveate.planning import Packing, Shape, plan_for

# One for each way in which a kernel finds its columns.
ROUTES = {
    "ranges": fv.Causal() & (fv.Sinks(3) | fv.Window(140, 0)),
    "gathered": fv.sparse_transformer(5),
    "listed": fv.Blocks(torch.tensor([[1, 0, 1], [1, 1, 0], [0, 1, 1]]).bool(), 70),
}


def check_drawn_case(seed, longest):
    check_with_drawn_options(seed, draw_case(seed, longest))


def check_with_drawn_options(seed, case, bias=None):
    draw = random.Random(seed)
    Driver.architecture = draw.choice([80, 90])
    check_case(
        case,
        draw.choice([torch.float32, torch.float16, torch.float16]),
        size=draw.choice([1, 7, 16, 24, 64, 80]),
        value_size=draw.choice([None, None, 5, 32]),
        sinks=draw.random() < 0.3,
        d_lse=draw.random() < 0.3,
        softcap=draw.choice([None, None, 2.0, 50.0]),
        bias=bias,
    )


@pytest.mark.parametrize("seed", range(32))
@interpreted
def test_drawn_case(seed):
    check_drawn_case(seed, 150)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("on_grid", [False, True])
@interpreted
def test_drawn_bias(seed, on_grid):
    case, *grid = draw_grid_case(seed, 100) if on_grid else [draw_case(seed, 100)]
    torch.use_deterministic_algorithms(seed % 3 == 0)
    check_with_drawn_options(seed, case, draw_bias(seed, case, *grid))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("architecture", "dtype", "size", "value_size"),
    [
        *[
            (architecture, torch.float16, *sizes)
            for architecture in (80, 90)
            for sizes in [(64, 64), (96, 128), (256, 40)]
        ],
        (90, torch.float32, 130, 256),
    ],
)
@interpreted
def test_every_tiling(route, architecture, dtype, size, value_size):
    Driver.architecture = architecture
    length = 200 if dtype == torch.float16 else 150
    check_case(Case(ROUTES[route], 1, 2, 1, length, length), dtype, size=size, value_size=value_size)


@pytest.mark.parametrize(
    ("route", "dtype", "kind"),
    [("ranges", torch.float16, "table"), ("gathered", torch.float16, None), ("listed", torch.float32, "tensor")],
)
@interpreted
def test_few_queries_split_their_keys(route, dtype, kind):
    backend, key_mask = kernels.backend_for(torch.device("cpu")), torch.arange(200) >= torch.tensor([[0], [130]])
    case, bias = Case(ROUTES[route], 2, 2, 1, 3, 200, key_mask), kind and make_bias(kind, 2, 3, 200)
    with mock.patch.multiple(backend, SHORTEST_SPLIT=50, merged=mock.Mock(wraps=backend.merged)):
        check_case(case, dtype, size=24, bias=bias, sinks=True, d_lse=True)
        assert len(backend.merged.call_args.args[1]) == 4 * 2


each_kind = pytest.mark.parametrize("kind", ["slopes", "table", "tensor"])


@each_kind
@pytest.mark.parametrize("route", ROUTES)
@interpreted
def test_bias_with_every_option(route, kind):
    torch.use_deterministic_algorithms(route == "gathered")
    case, options = Case(ROUTES[route], 2, 2, 1, 140, 140), {"sinks": True, "d_lse": True, "softcap": 2.0}
    check_case(case, torch.float16, bias=make_bias(kind, 2, 140, 140), **options)


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("reach", [0, 70])
@interpreted
def test_visits_inside_across_and_beyond_a_table(reach, is_deterministic):
    torch.use_deterministic_algorithms(is_deterministic)
    bias = fv.RelativeBias(torch.randn(1, 2 * reach + 1, requires_grad=True))
    check_case(Case(fv.Full(), 1, 1, 1, 170, 170), torch.float32, bias=bias, d_lse=True)


@interpreted
def test_swin_with_its_table():
    bias = fv.RelativeBias(torch.randn(2, 13, 13, requires_grad=True), (14, 14))
    check_case(Case(fv.Swin((14, 14), 7, 3), 2, 2, 2, 196, 196), torch.float16, size=32, bias=bias)


def table_gradient(q, k, v, d_out, table):
    def attend(table):
        return (fv.attention(q, k, v, fv.Window(40, 40), bias=fv.RelativeBias(table)),)

    return results(attend, [table], [d_out])[1]


@interpreted
def test_deterministic_gradient_does_not_depend_on_the_order_of_programs():
    tensors, table = torch.randn(4, 3, 1, 100, 16).half(), torch.randn(1, 41)
    assert torch.equal(table_gradient(*tensors, table), table_gradient(*tensors.flip(1), table))


@interpreted
def test_fixed_point_follows_the_size_of_the_gradient():
    (q, k, v, d_out), table = torch.randn(4, 1, 1, 50, 16), torch.randn(1, 41)
    expected = table_gradient(q, k, v, d_out, table)
    for factor in (0.0, 2.0**-60, 2.0**90):
        assert torch.equal(table_gradient(q, k, v, d_out * factor, table), expected * factor)
    # A loss scaler must see an overflow.
    d_out[0, 0, 7, 0] = torch.inf
    assert table_gradient(q, k, v, d_out, table).isnan().all()


@pytest.mark.parametrize("route", ROUTES)
@interpreted
def test_rows_that_a_bias_empties(route):
    bias = torch.randn(100, 100)
    bias[::3], bias[:, :70:2] = -torch.inf, -torch.inf
    inputs = [*torch.randn(3, 1, 1, 100, 8).half(), bias]

    def attend(q, k, v, bias):
        return fv.attention(q, k, v, ROUTES[route], bias=bias, return_lse=True)

    out, lse, d_q, d_k, d_v, d_bias = results(attend, inputs, [torch.randn(1, 1, 100, 8), torch.randn(1, 1, 100)])
    assert (lse[..., ::3] == -torch.inf).all()
    assert not any(x.any() for x in (out[:, :, ::3], d_q[:, :, ::3], d_k[:, :, :70:2], d_bias[bias.isinf()]))
    assert all(x.isfinite().all() and x.any() for x in (out, d_q, d_k, d_v, d_bias))


@pytest.mark.parametrize("huge", [-1e9, -3e20, torch.finfo(torch.float32).min])
@interpreted
def test_a_row_of_huge_entries_has_no_key(huge):
    (q, k, v), bias = torch.randn(3, 1, 1, 40, 8).half(), torch.full((40, 40), huge)
    out, lse, *gradients = results(lambda *x: fv.attention(*x, bias=bias, return_lse=True), [q, k, v], [v])
    assert (lse == -torch.inf).all() and not any(x.any() for x in (out, *gradients))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2])
@interpreted
def test_dtype_and_strides_of_a_bias_change_nothing(dtype):
    q, bias = torch.randn(2, 2, 70, 8).half(), torch.randn(141, 2, 70).to(dtype)[1::2].permute(1, 2, 0)

    def attend(bias):
        return results(lambda q: (fv.attention(q, q, q, fv.Window(9, 9), bias=bias),), [q], [q])

    assert all(map(torch.equal, attend(bias), attend(bias.float().expand(2, -1, -1, -1).contiguous())))


@each_kind
@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-29])
@interpreted
def test_any_scale_with_a_bias(scale, kind):
    check_case(Case(fv.Window(20, 5), 1, 1, 1, 40, 40), torch.float16, scale=scale, bias=make_bias(kind, 1, 40, 40))


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-60, 30.0])
@interpreted
def test_any_scale(scale):
    check_case(Case(fv.Window(20, 5), 1, 1, 1, 70, 70), torch.float16, scale=scale, d_lse=True)


@interpreted
def test_more_tiles_than_a_band():
    check_case(Case(fv.Window(3, 3), 1, 2, 2, 1100, 1100), torch.float16)


@interpreted
def test_heads_of_a_group_with_lists_of_their_own():
    check_case(Case(fv.Mask(torch.rand(2, 4, 70, 90) < 0.3), 2, 4, 2, 70, 90), torch.float16, sinks=True)


@interpreted
def test_many_passes_round_once():
    # With equal scores the weights are exact, and a row's mean is as close as float16 can be.
    pattern = fv.Strided(2) | fv.Strided(3) | fv.Strided(5) | fv.Strided(7) | fv.Strided(11)
    q, v = torch.zeros(1, 1, 64, 16).half(), torch.randn(1, 1, 64, 16).half()
    exact, _ = dense_attention(q.double(), q.double(), v.double(), pattern.mask(64, 64))
    error = (fv.attention(q, q, v, pattern) - exact).abs()
    assert (error <= (exact.half() - exact).abs() + 4 * torch.finfo(torch.float32).eps).all()


@pytest.mark.parametrize("route", ROUTES)
@interpreted
def test_nan_at_padded_tokens_reaches_nothing(route):
    real = torch.rand(2, 150) < 0.7
    padded = ~real[:, None, :, None]
    tensors = torch.randn(4, 2, 1, 150, 16).half()

    def attend(q, k, v):
        return fv.attention(q, k, v, ROUTES[route], key_mask=real, softcap=5.0, return_lse=True)

    clean, dirty = (
        results(attend, x[:3], x[3:]) for x in (tensors.masked_fill(padded, 0), tensors.masked_fill(padded, torch.nan))
    )
    assert all(map(torch.equal, clean, dirty))
    assert not any(gradient.masked_select(padded).any() for gradient in dirty[2:])


@pytest.mark.parametrize(("route", "has_table"), [*[(route, False) for route in ROUTES], ("listed", True)])
@interpreted
def test_dropout_is_that_of_the_cpu_back_end(route, has_table):
    inputs = [torch.randn(2, heads, 150, 8).half() for heads in (2, 1, 1)] + [torch.randn(2, 41).half()] * has_table
    upstream = [torch.randn(2, 2, 150, 8).half()]

    def attend(q, k, v, *table):
        torch.manual_seed(1)
        return (fv.attention(q, k, v, ROUTES[route], bias=fv.RelativeBias(*table) if table else None, dropout_p=0.3),)

    found = results(attend, inputs, upstream)
    with mock.patch.object(kernels, "backend_for", lambda device: kernels.cpu):
        plain, exact = results(attend, inputs, upstream), results(attend, [x.double() for x in inputs], upstream)
    for versions in zip(found, plain, exact):
        assert_as_accurate(*versions)


LAYOUTS = {
    "heads inside tokens": lambda: torch.randn(2, 70, 2, 8).transpose(1, 2),
    "fused projection": lambda: torch.randn(2, 70, 3, 2, 8)[:, :, 1].transpose(1, 2),
    "expanded": lambda: torch.randn(1, 1, 70, 8).expand(2, 2, -1, -1),
    "odd strides": lambda: torch.randn(2, 2, 70, 9)[..., :8],
    "odd start": lambda: torch.randn(2241)[1:].view(2, 2, 70, 8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@interpreted
def test_strides_change_nothing(layout):
    def attend(q, k, v):
        return fv.attention(q, k, v, fv.Window(9, 9), return_lse=True)

    tensors = [LAYOUTS[layout]() for _ in range(4)]
    tensors.append(tensors[3][..., 0])
    copies = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
    assert all(map(torch.equal, results(attend, tensors[:3], tensors[3:]), results(attend, copies[:3], copies[3:])))


@pytest.mark.parametrize("strides", [(2**30, 8, 32), (8, 2**30, 32), (8, 32, 2**30)])
@interpreted
def test_offsets_beyond_32_bits(strides):
    # Only the pages that are touched take memory.
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096), dtype=torch.float16)
    x = memory.as_strided((3, 3, 3, 8), (*strides, 1)).copy_(torch.randn(3, 3, 3, 8))
    copy, pattern = x.contiguous(), fv.Window(1, 1)
    assert torch.equal(fv.attention(x, x, x, pattern), fv.attention(copy, copy, copy, pattern))
    for bias in (x[..., :3], x[..., :3].mT):
        found, expected = (
            results(lambda q, bias: (fv.attention(q, q, q, pattern, bias=bias),), [copy, one], [copy])
            for one in (bias, bias.contiguous())
        )
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@interpreted
def test_computed_pairs_counts_the_scores(route, dtype):
    q = torch.randn(1, 2, 150, 128).to(dtype)
    backend, packing = kernels.backend_for(q.device), Packing(documents=torch.arange(150)[None] // 145)
    with mock.patch.object(backend.kernels, "logits_of", wraps=backend.kernels.logits_of) as logits_of:
        fv.attention(q, q, q, ROUTES[route], documents=packing.documents)
    scores = sum(int(call.args[0].numel) for call in logits_of.call_args_list)
    plan = plan_for(ROUTES[route], packing, Shape(1, 2, 150, 150), q.device, False)
    assert backend.computed_pairs(q, q, plan, kernels.Scoring(1.0)) == scores > 0
