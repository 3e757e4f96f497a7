"""The Triton kernels that plan padding and documents give the very tensors that the planner does."""

import random
from unittest import mock

import pytest
import torch
from triton_processes import Driver, compilations, compiled, interpreted

import foveate as fv
from foveate.engine import passes
from foveate.planning import Packing, Shape, template_for, templates
from foveate.planning.planner import make_plan

CPU = torch.device("cpu")
PATTERNS = [
    fv.Full(),
    fv.Causal(),
    fv.Window(5, 9),
    fv.Causal() & (fv.Sinks(3) | fv.Window(7, 0)),
    fv.Chunks(6) | fv.Window(2, 40) | fv.Sinks(1),
]


def draw_call(seed, device):
    draw = random.Random(seed)
    batch, kv_len, trains = draw.choice([1, 3]), draw.choice([1, 31, 32, 33, 64, 100]), seed % 2 == 0
    q_len = kv_len if trains else draw.choice([1, kv_len, draw.randint(1, kv_len)])
    shape, rows = Shape(batch, 1, q_len, kv_len), [1, batch]
    key_mask = (torch.rand(kv_len, draw.choice(rows)) < draw.choice([0, 0.5, 0.9, 0.9])).T
    documents = (torch.rand(draw.choice(rows), kv_len) < draw.choice([0, 0.1, 0.1, 1])).cumsum(1) % 2
    documents = documents.to(draw.choice([torch.int64, torch.int32, torch.bool]))
    packing = Packing(*draw.choice([(key_mask, None), (None, documents), (key_mask, documents)]))
    if not trains:
        key_ranges = torch.randint(kv_len + 1, (2, draw.choice(rows), q_len)).sort(2).values.sort(0).values
        first_query = torch.tensor(draw.randint(0, kv_len - q_len + 2))
        packing = packing._replace(
            key_ranges=draw.choice([None, key_ranges]), first_query=draw.choice([None, first_query])
        )
    return draw.choice(PATTERNS), Packing(*(x if x is None else x.to(device) for x in packing)), shape, trains


def check(seed, device):
    pattern, packing, shape, trains = draw_call(seed, device)
    q, k = (torch.empty(shape.batch, 1, length, 1, device=device) for length in shape[2:])
    with mock.patch.object(passes, "plan_for", None):
        found = passes.plan(q, k, pattern, packing, trains)
    expected = make_plan(pattern, packing, shape, q.device, trains)
    for ours, theirs in zip(found.passes + found.transposed, expected.passes + expected.transposed, strict=True):
        for x, y in zip(ours, theirs):
            assert (x is None and y is None) or torch.equal(x, y.expand_as(x))


@pytest.mark.parametrize("first", range(0, 80, 20))
@interpreted
def test_drawn_packings(first):
    from foveate.kernels.triton import packing

    small = packing.Constants(32, 1)
    with mock.patch.multiple(packing, NUMBERING=small, PLACING=small), mock.patch.object(templates, "GRAIN", 32):
        for seed in range(first, first + 20):
            check(seed, CPU)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("seed", range(40))
def test_on_a_gpu(seed):
    check(seed, "cuda")


def test_a_pattern_that_may_read_a_length_has_no_template():
    class Mine(fv.Causal):
        pass

    arguments = Packing(documents=torch.zeros(1, 9).long()), Shape(1, 1, 9, 9), CPU, False
    for pattern in Mine(), fv.Window(1, 1, dilation=2), fv.bigbird(), fv.Causal() | fv.Global([0]):
        assert template_for(pattern, *arguments) is None


@pytest.mark.parametrize(("architecture", "trains"), [(80, False), (90, True)])
@compiled
def test_they_compile_once(architecture, trains):
    Driver.architecture = architecture
    with compilations() as found:
        for batch, length, pattern in [(1, 1, PATTERNS[1]), (2, 5000, PATTERNS[3])]:
            q, slots = torch.empty(batch, 1, length, 1), torch.arange(length).expand(batch, -1)
            others = [] if trains else [None, torch.stack([slots, slots]), slots[0, 0]]
            passes.plan(q, q, pattern, Packing(slots > 3, slots, *others), trains)
    assert [kernel.name for kernel in found] == ["number", "place"]
