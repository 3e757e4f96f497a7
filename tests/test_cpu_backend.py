"""What the CPU back end assumes of PyTorch's private kernel and of oneDNN, and its views of tiles."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
from checks import assert_as_accurate
from oracle import dense_attention
from strategies import draw_documents, draw_key_mask
from torch.testing import assert_close

import foveate as fv
from foveate.engine import vendor
from foveate.kernels import Scoring
from foveate.kernels.calibration import trying
from foveate.kernels.cpu import fused, onednn
from foveate.kernels.cpu.schedule import ONLY_SLIGHT, TALL, Schedule, Style
from foveate.kernels.cpu.tiles import Gathered, Lattice, tiles_of
from foveate.planning import Packing, Shape, plan_for
from foveate.planning.dense import count_pairs


def test_the_fused_kernel_takes_overlapping_views_groups_and_empty_rows():
    q, d_out = torch.randn(2, 3, 4, 8, 16)
    k, v = (x.unfold(1, 24, 8).permute(1, 0, 3, 2).requires_grad_() for x in torch.randn(2, 2, 40, 16))
    seen = torch.rand(3, 1, 8, 24) < 0.5
    seen[1, 0, 2] = False
    expected = dense_attention(q.requires_grad_(), k, v, seen, scale=0.3)
    with torch.no_grad():
        out, lse = fused.attend(q, k, v, seen.float().log(), ~seen.any(-1), 0.3)
        gradients = fused.gradients(q, k, v, out, lse.nan_to_num(neginf=0)[..., None], d_out, seen.float().log(), 0.3)
    assert_close((out, lse), expected)
    assert_close(gradients, torch.autograd.grad(expected[0], (q, k, v), d_out))


@pytest.mark.skipif(not onednn.SUITS_PROCESSOR, reason="oneDNN is chosen on AMD's processors only")
@pytest.mark.parametrize("shape", [(64, 32, 96), (2, 256, 4096), (1, 33, 1001)], ids=str)
def test_onednn_keeps_every_bit_of_float32(shape):
    assert onednn.is_faster()
    count, rows, columns = shape
    values, picks = torch.randn(count, columns, 64), torch.eye(rows, columns).repeat(count, 1, 1)
    with onednn.products():
        assert torch.equal(picks @ values, values[:, :rows])
        assert torch.equal(values.mT @ picks.mT, values[:, :rows].mT)


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.mkldnn.matmul], ids=["inherited", "own"])
def test_the_callers_precision_setting_is_left_as_it_was(owner):
    q = torch.randn(1, 8, 1024, 32)
    owner.fp32_precision = "tf32"
    try:
        fv.attention(q, q, q, fv.Window(255, 0))
        with pytest.raises(KeyError), onednn.products(), onednn.products():
            raise KeyError
        assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    finally:
        owner.fp32_precision = "none"
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_a_lattice_reads_and_adds_as_a_gather_does():
    x, heads = torch.randn(4, 3, 80, 2), slice(1, 3)
    for steps in itertools.product([0, 1], [0, 1, 2, 3, 4, 6, 9], [1, 2, 4, 6]):
        lattice = Lattice(4, 7, 0, 5, *steps)
        indices = lattice.indices(x.device)
        assert tiles_of(*indices, x.device) == lattice
        values, sums = lattice.read(x, heads), torch.zeros(2, *x.shape)
        assert torch.equal(values, Gathered(*indices).read(x, heads))
        for tiles, total in zip((lattice, Gathered(*indices)), sums):
            tiles.add(total, heads, values)
        assert_close(*sums)


@pytest.mark.parametrize("first_seed", range(0, 1000, 100))
def test_steps_visit_the_plans_pairs_once(first_seed):
    """Round sizes make the coincidences that tiling can trip over, and with no arithmetic many calls are quick."""
    for draw in map(random.Random, range(first_seed, first_seed + 100)):
        length, batch, host = draw.choice([256, 512, 700]), draw.choice([1, 1, 2]), torch.device("cpu")
        q_len, sizes = draw.choice([length] * 5 + [1, 7, 200]), draw.choices([1, 4, 16, 32, 64, 100, 128, 256], k=6)
        leaves = [
            fv.Global([0]),
            fv.Window(*sizes[:2]),
            fv.Window(sizes[2], sizes[2]),
            fv.Chunks(sizes[3]),
            fv.Causal(),
        ]
        pattern, *others = draw.sample([*leaves, fv.Sinks(sizes[4]), fv.Strided(sizes[5])], draw.randint(1, 4))
        for other in others:
            pattern = pattern | other if draw.random() < 0.8 else pattern & other
        packing = Packing(
            *(x(draw, batch, length) if draw.random() < 0.3 else None for x in (draw_key_mask, draw_documents))
        )
        plan = plan_for(pattern, packing, Shape(batch, 8, q_len, length), host, False)
        style = Style(
            8, draw.choice([2**17, 2**20]), draw.choice([0, TALL, ONLY_SLIGHT, math.inf]), torch.float32, host
        )
        visits = torch.zeros(batch, 1, q_len, length)
        for step in (step for step in Schedule(plan, style).steps(plan) if step.heads.start == 0):
            (sequences, rows), (_, columns) = step.rows.indices(host), step.columns.indices(host)
            pairs = (sequences[:, None, None] * q_len + rows[..., None]) * length + columns[:, None]
            mask = torch.zeros(pairs.shape)
            for span, part in step.masks.spans:
                mask[..., span] += part[:, 0]
            visits.view(-1).index_add_(0, pairs.flatten(), mask.exp().flatten())
        assert torch.equal(visits, count_pairs(plan.passes, q_len, length).float().expand_as(visits)), pattern


@pytest.mark.parametrize("heads_inside", [False, True])
def test_runs_of_tokens_are_gathered_whole(heads_inside):
    x = torch.randn(2, 40, 3, 4).transpose(1, 2) if heads_inside else torch.randn(2, 3, 40, 4)
    sequences, tokens = torch.tensor([1, 0]), (torch.tensor([[36, 1, 5], [7, 30, 2]])[..., None] + torch.arange(4))
    tiles = tiles_of(sequences, tokens.flatten(1), x.device)
    assert tiles.run == 4
    expected = torch.stack([x[sequence, 1:, row.flatten()] for sequence, row in zip(sequences, tokens)])
    assert torch.equal(tiles.read(x, slice(1, 3)), expected)


def shifted_scores(shifts):
    """Inputs whose scores at a scale of 1 are ordinary ones, plus each row's shift."""
    q, k, v = torch.randn(3, 1, 4, len(shifts), 16) / 2
    q[..., 0], k[..., 0] = shifts, 1
    return q, k, v


@pytest.mark.parametrize("values", [1, 1e-20, 1e35])
@pytest.mark.parametrize("shift", [-300, -60, -24, -15, 30, 42, 60, 300])
def test_scores_of_any_size_with_values_of_any_size(shift, values):
    (q, k, v), pattern = shifted_scores(torch.full([640], float(shift))), fv.Window(127, 0)
    out, lse = fv.attention(q, k, v * values, pattern, scale=1, return_lse=True)
    plain, exact = (
        dense_attention(*x, pattern.mask(640, 640), scale=1) for x in ((q, k, v), map(torch.Tensor.double, (q, k, v)))
    )
    assert_as_accurate(out / values, plain[0], exact[0])
    assert_as_accurate(lse, plain[1], exact[1])


@pytest.mark.parametrize("softcap", [None, 500.0])
def test_a_row_keeps_its_bits_when_later_rows_need_a_shift(softcap):
    q, k, v = shifted_scores(torch.linspace(-15, 38, 1024)[torch.randperm(1024)])
    attend = partial(fv.attention, method=fv.Window(127, 0), scale=1, softcap=softcap, return_lse=True)
    expected = attend(q, k, v)
    for shift, value in (200, 1), (-200, 1), (40, 1e30):
        q[:, :, 300:, 0], v[:, :, 300:] = shift, value
        found = attend(q, k, v)
        assert found[0].isfinite().all()
        assert all(torch.equal(x[:, :, :300], y[:, :, :300]) for x, y in zip(found, expected))


@pytest.mark.parametrize("pattern", [fv.Window(127, 0), fv.Causal() & (fv.Sinks(4) | fv.Window(255, 0))], ids=repr)
def test_changing_lengths_meet_few_shapes_of_product(pattern):
    """oneDNN keeps most of a megabyte of code for each."""
    host, shapes = torch.device("cpu"), set()
    for length in random.Random(0).sample(range(300, 6000), 60):
        plan = plan_for(pattern, Packing(None, None), Shape(1, 8, length, length), host, False)
        for step in Schedule(plan, Style(8, 2**20, ONLY_SLIGHT, torch.float32, host)).steps(plan):
            (tiles, height), width = step.rows.indices(host)[1].shape, step.columns.indices(host)[1].shape[1]
            shapes |= set() if step.fused else {(tiles * (step.heads.stop - step.heads.start), height, width)}
    assert 0 < len(shapes) <= 20


@pytest.mark.parametrize("compiled", [False, True])
def test_dense_calls_go_to_sdpa_where_onednn_is_turned_off(monkeypatch, compiled):
    q, found = torch.randn(1, 8, 512, 32), []
    for is_enabled in True, False:
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_enabled)
        torch.compiler.reset()
        serves = torch.compile(vendor.serves, fullgraph=True, backend="eager") if compiled else vendor.serves
        with trying(q.device, {"tiles-from": 256}):
            found.append(serves(q, q, q, fv.Causal(), Packing(None, None), Scoring(1.0)))
    assert found == [False, True]
