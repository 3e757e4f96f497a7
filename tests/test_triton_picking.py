"""The Triton kernels that pick keys and attend to them: their results in the interpreter, and what they compile to."""

import pytest
import torch
from checks import assert_as_accurate
from triton_processes import interpreted

from foveate import kernels
from foveate.kernels import Scoring
from foveate.planning import TILE, PickedPass, Plan, Shape


def masked_attention(q, k, v, visible):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT).masked_fill(~visible, -torch.inf)
    return scores.softmax(3).nan_to_num() @ v, scores.logsumexp(3)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 16), (torch.float16, 128)])
@interpreted
def test_a_picked_pass(dtype, size):
    (q, k, v), most = (torch.randn(2, *shape, size).to(dtype) / 2 for shape in [(2, 70), (1, 150), (1, 150)]), 100
    columns = torch.rand(2, 2, 2, 150).argsort(3)[..., :most]
    bounds = torch.randint(most + 1, (2, 2, 2, 70)).sort(2).values
    bounds[0, 1, :, TILE:] = 0
    places, tile = torch.arange(most), torch.arange(70) // TILE
    taken = (places >= bounds[:, :, 0, :, None]) & (places < bounds[:, :, 1, :, None])
    visible = torch.zeros(2, 2, 70, 150, dtype=torch.bool).scatter_(3, columns[:, :, tile], taken)
    bounds += most * torch.arange(8).view(2, 2, 1, 2)[..., tile]
    one = PickedPass(columns.flatten().int(), bounds.int(), torch.full((2, 2, 2), most, dtype=torch.int32))
    backend, plan = kernels.backend_for(q.device), Plan(Shape(2, 2, 70, 150), [one], [])
    exact, plain = masked_attention(q.double(), k.double(), v.double(), visible), masked_attention(q, k, v, visible)
    for results in zip(backend.forward(q, k, v, plan, Scoring(1.0)), plain, exact):
        assert_as_accurate(*results)
    assert visible.sum() <= backend.computed_pairs(q, v, plan, Scoring(1.0)) <= 7 * TILE * 128
