"""Outputs and gradients against the float64 oracle, for drawn shapes, composed patterns, padding and packing."""

import contextlib
import random

import pytest
import torch
from checks import check_case
from strategies import Case, draw_case

import foveate as fv
from foveate.kernels.cpu import fused, onednn

pytestmark = pytest.mark.usefixtures("poisoned_memory")
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["onednn", "mkl", "matrix unit"])
def processor(request, monkeypatch):
    """Each kind of processor gets other tiles and kernels, and all of them run anywhere."""
    if not onednn.is_faster():
        monkeypatch.setattr(onednn, "products", contextlib.nullcontext)
    monkeypatch.setattr(onednn, "is_faster", lambda: request.param == "onednn")
    monkeypatch.setattr(fused, "has_matrix_unit", lambda dtype: request.param == "matrix unit")


def drawn_options(seed):
    draw = random.Random(seed)
    return {
        "dtype": draw.choice(DTYPES),
        "sinks": draw.random() < 0.2,
        "d_lse": draw.random() < 0.2,
        "softcap": draw.choice([None, None, None, 3.0]),
        "value_size": draw.choice([None, None, None, 5]),
    }


@pytest.mark.parametrize("seed", range(120))
def test_drawn_calls(seed, processor):
    check_case(draw_case(seed, 500), **drawn_options(seed))


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_long_drawn_calls(seed, processor):
    check_case(draw_case(seed, 1800), **drawn_options(seed))


LADDER = [
    fv.Full(),
    fv.Causal(),
    fv.Window(599, 0),
    fv.Window(32, 32),
    fv.Causal() & (fv.Sinks(4) | fv.Window(255, 0)),
    fv.longformer(128, [0, 17, 700]),
    fv.bigbird(),
    fv.sparse_transformer(32),
    fv.sparse_transformer(32, "fixed", 4),
    fv.Window(16, 16, dilation=4),
    fv.Chunks(100),
    fv.Global([0]) | fv.Window(128, 128) | fv.Chunks(32),
]


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("pattern", LADDER, ids=repr)
def test_the_ladders_patterns(pattern, dtype, device):
    check_case(Case(pattern, 1, 4, 2, 1025, 1025), dtype, device, size=32, lse=False)


def test_a_gap_between_ranges_as_wide_as_an_overlap(processor):
    check_case(Case(fv.Global([0]) | fv.Window(128, 128) | fv.Chunks(32), 1, 8, 8, 512, 512), torch.float32)


@pytest.mark.parametrize("q_len", [1, 3, 40])
@pytest.mark.parametrize("pattern", [fv.Full(), fv.Causal() & (fv.Sinks(4) | fv.Window(17000, 0))], ids=repr)
def test_rows_wider_than_a_step(pattern, q_len, processor):
    key_mask = torch.arange(40000) >= torch.tensor([[0], [1500]])
    check_case(Case(pattern, 2, 2, 1, q_len, 40000, key_mask), torch.float32)


@pytest.mark.parametrize("length", [1, 63, 65, 1025])
def test_lengths_around_a_tile_and_below_the_window(length, device):
    check_case(Case(fv.Window(99, 0), 1, 2, 2, length, length), torch.float32, device)


@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (24, 24), (80, 80), (96, 40), (256, 256)])
def test_head_sizes_and_uneven_groups(size, value_size, device):
    check_case(Case(fv.Window(40, 3), 1, 14, 2, 200, 200), torch.float32, device, size=size, value_size=value_size)


@pytest.mark.parametrize("scale", [0.0, -0.3, 2.0])
@pytest.mark.parametrize("pattern", [fv.Causal(), fv.Window(9, 9)], ids=repr)
@pytest.mark.parametrize("length", [50, 400])
def test_any_scale(length, pattern, scale, device):
    check_case(Case(pattern, 1, 2, 2, length, length), torch.float32, device, scale=scale, lse=False)
