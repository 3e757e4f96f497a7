"""What the CPU back end assumes of PyTorch's private kernel and of oneDNN, and its views of tiles."""

import itertools

import pytest
import torch
from oracle import dense_attention
from torch.testing import assert_close

import foveate as fv
from foveate.kernels.cpu import fused, onednn
from foveate.kernels.cpu.tiles import Gathered, Lattice, tiles_of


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
