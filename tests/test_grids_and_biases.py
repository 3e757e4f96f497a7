"""Grid patterns and biases: against the oracle, and their errors."""

import random

import pytest
import torch
from checks import check_case
from oracle import visible
from strategies import Case, draw_bias, draw_case, draw_grid_case
from torch.testing import assert_close

import foveate as fv
from foveate.analysis.measuring import peak_bytes
from foveate.planning import Packing, Shape
from foveate.planning.dense import count_pairs
from foveate.planning.planner import make_plan

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def options(seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.float64, torch.float32, torch.bfloat16])
    return {"dtype": dtype, "sinks": draw.random() < 0.2, "softcap": draw.choice([None, None, 3.0])}


@pytest.mark.parametrize("seed", range(80))
def test_drawn_grids(seed):
    case, grid, offset = draw_grid_case(seed, 400)
    shape = Shape(case.batch, case.heads, case.q_len, case.kv_len)
    mask = case.pattern.mask(case.q_len, case.kv_len, batch=case.batch, heads=case.heads)
    assert torch.equal(mask.expand(shape), visible(case.pattern, *shape)[0])
    plan = make_plan(case.pattern, Packing(case.key_mask, case.documents), shape, torch.device("cpu"), True)
    expected = visible(case.pattern, *shape, case.key_mask, case.documents)[0].byte()
    assert torch.equal(count_pairs(plan.transposed, case.kv_len, case.q_len).mT.expand(shape), expected)
    check_case(case, bias=draw_bias(seed, case, grid, offset), **options(seed))


@pytest.mark.parametrize("seed", range(100))
def test_drawn_biases(seed):
    case = draw_case(seed, 900 if seed % 5 == 0 else 300)
    check_case(case, bias=draw_bias(seed, case), **options(seed))


@pytest.mark.parametrize(
    ("pattern", "grid", "sizes"),
    [
        (fv.Swin((28, 28), 7, 3), (28, 28), (13, 13)),
        (fv.Neighborhood((28, 28), 7), (28, 28), (13, 13)),
        (fv.Neighborhood((4, 14, 14), (3, 5, 5), causal=(True, False, False)), (4, 14, 14), (3, 5, 7)),
        (fv.Full(), None, (33,)),
    ],
    ids=repr,
)
def test_learned_tables_over_many_tiles(pattern, grid, sizes, device):
    bias = fv.RelativeBias(torch.randn(4, *sizes, requires_grad=True), grid)
    check_case(Case(pattern, 2, 4, 2, 784, 784), torch.float32, device, size=32, bias=bias)


@pytest.mark.parametrize(
    ("pattern", "picture"),
    [
        (fv.Neighborhood(5, 3), "###.. ###.. .###. ..### ..###"),
        (fv.Neighborhood(5, 2, dilation=2), "#.#.. .#.#. #.#.. .#.#. ..#.#"),
        (fv.Neighborhood(5, 2, causal=True), "#.... ##... .##.. ..##. ...##"),
        (fv.Swin(5, 3, shift=1), "#.... .###. .###. .###. ....#"),
        (fv.Axial((2, 2), 0, offset=1), "..... .#.#. ..#.# .#.#. ..#.#"),
    ],
    ids=repr,
)
def test_pictures(pattern, picture):
    assert ["".join(".#"[seen] for seen in row) for row in pattern.mask(5, 5).tolist()] == picture.split()
    assert fv.parse(repr(pattern)) == pattern


@pytest.mark.parametrize(
    "bias", [fv.ALiBi(3), fv.RelativeBias(torch.arange(27.0).view(3, 9).sin(), offset=2)], ids=repr
)
def test_a_bias_does_not_move_with_padding_or_a_cache(bias, device):
    if isinstance(bias, fv.RelativeBias):
        bias = fv.RelativeBias(bias.table.to(device), offset=bias.offset)
    x, real = torch.randn(1, 3, 400, 8, device=device), torch.arange(400, device=device) % 9 > 2
    alone = fv.attention(*[x[:, :, real]] * 3, fv.Causal(), bias=bias)
    assert_close(fv.attention(x, x, x, fv.Causal(), key_mask=real[None], bias=bias)[:, :, real], alone)
    assert_close(fv.attention(x[:, :, -1:], x, x, key_mask=real[None], bias=bias), alone[:, :, -1:])


def test_a_tables_gradient_is_deterministic_and_needs_no_memory_for_all_pairs(device):
    q, table = torch.randn(1, 1, 10000, 8, device=device), torch.randn(1, 257, device=device, requires_grad=True)
    found = []

    def differentiate():
        found.extend(torch.autograd.grad(fv.attention(q, q, q, bias=fv.RelativeBias(table)).square().sum(), table))

    assert peak_bytes(differentiate, q.device) < 10000**2 // 2
    differentiate()
    assert torch.equal(*found)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"method": fv.Swin((3, 5), 2)}, "grid of 3 × 5 holds 15 tokens, but the call has 12 keys"),
        (lambda: {"method": fv.Axial((3, 4), 0, offset=1)}, "12 tokens after 1 others, but the call has 12"),
        (lambda: {"method": fv.Neighborhood((3, 4), 4)}, "window of 4 × 4 is larger than its grid of 3 × 4"),
        (lambda: {"method": fv.Neighborhood((3, 4), 2, 2)}, "4 × 4, dilation included, is larger than its grid"),
        (lambda: {"method": fv.Swin((3, 4), (2, 2, 2))}, "size has 3 axes, but its grid has 2"),
        (lambda: {"method": fv.Axial((3, 4), 2)}, "axis is 2, but its grid of 3 × 4 has 2 axes"),
        (lambda: {"bias": fv.RelativeBias(torch.zeros(2, 4))}, r"\(heads, 2R \+ 1\) without a grid, not \(2, 4\)"),
        (lambda: {"bias": fv.RelativeBias(torch.zeros(2, 3), (3, 4))}, r"for the grid \(3, 4\), not \(2, 3\)"),
        (lambda: {"bias": fv.RelativeBias(torch.zeros(2, 3, 3), (4, 4))}, "holds 16 tokens, but the call has 12"),
        (lambda: {"bias": fv.RelativeBias(torch.zeros(5, 3))}, "for 5 heads, but q has 2"),
        (lambda: {"bias": fv.ALiBi(3)}, "for 3 heads, but q has 2"),
        (lambda: {"bias": fv.ALiBi(2, [0.5])}, "as many slopes"),
        (lambda: {"bias": torch.zeros(3, 12)}, r"\(3, 12\) does not broadcast to the scores, \(1, 2, 12, 12\)"),
        (lambda: {"bias": torch.ones(12, 12, dtype=torch.bool)}, "fv.Mask"),
        (lambda: {"bias": fv.ALiBi(2, 0.5)}, "slopes must be a list"),
        (lambda: {"method": fv.Swin(torch.tensor([3, 4]), 2)}, "Swin's grid must be an integer"),
        (lambda: {"bias": "alibi"}, "bias must be"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors_give_both_sizes(make, message):
    q = torch.zeros(1, 2, 12, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        fv.attention(q, q, q, **make())


@pytest.mark.parametrize("q_len", [1, 20])
def test_a_fixed_bias_that_hides_whole_rows(q_len, device):
    bias = torch.randn(2, 4, q_len, 30)
    bias[0, 1], bias[..., 5] = -torch.inf, -torch.inf
    check_case(Case(fv.Full(), 2, 4, 2, q_len, 30), torch.float32, device, bias=bias, lse=False)


@pytest.mark.parametrize("hidden", [-1e9, -3e38, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("length", [40, 600])
def test_padding_hidden_by_a_huge_bias_spoils_no_gradient(length, hidden, device):
    """As in the additive masks of older models, the padded rows are hidden whole."""
    x, real = torch.randn(1, 2, length, 32, device=device, requires_grad=True), length - 7
    bias = torch.full((length, length), hidden, device=device)
    bias[:real, :real] = 0
    outs = fv.attention(x, x, x, fv.Causal(), bias=bias)[:, :, :real], fv.attention(*[x[:, :, :real]] * 3, fv.Causal())
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


def test_an_empty_batch_gives_a_table_a_gradient_of_zeros():
    q, table = torch.zeros(0, 2, 9, 8), torch.ones(2, 3, 3, requires_grad=True)
    fv.attention(q, q, q, bias=fv.RelativeBias(table, (3, 3))).sum().backward()
    assert torch.equal(table.grad, torch.zeros(2, 3, 3))
