"""Plans visit each visible pair once, cost what the pairs do, and stay in a bounded cache."""

import pytest
import torch
from oracle import visible
from strategies import draw_case

import foveate as fv
from foveate.analysis.measuring import peak_bytes
from foveate.kernels import Scoring, cpu
from foveate.planning import Packing, Shape, cache, plan_for
from foveate.planning.dense import count_pairs
from foveate.planning.planner import make_plan

CPU = torch.device("cpu")
SINKS = fv.Causal() & (fv.Sinks(4) | fv.Window(1023, 0))


@pytest.mark.parametrize("seed", range(2000, 2100))
def test_passes_and_their_transposes_visit_each_visible_pair_once(seed):
    case = draw_case(seed, 300)
    shape = Shape(case.batch, case.heads, case.q_len, case.kv_len)
    documents = case.documents[::-1] if isinstance(case.documents, tuple) else [case.documents]
    plan = make_plan(case.pattern, Packing(case.key_mask, *documents), shape, CPU, True)
    expected = visible(case.pattern, *shape, case.key_mask, case.documents)[0].byte()
    assert torch.equal(count_pairs(plan.passes, case.q_len, case.kv_len).expand(shape), expected)
    assert torch.equal(count_pairs(plan.transposed, case.kv_len, case.q_len).mT.expand(shape), expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("pattern", [fv.Causal(), fv.Window(4095, 0), SINKS], ids=repr)
def test_a_million_tokens_are_planned_in_under_100_megabytes(pattern, packed):
    packing = Packing(documents=torch.arange(2**20)[None] // 5000 if packed else None)
    assert peak_bytes(lambda: make_plan(pattern, packing, Shape(1, 8, 2**20, 2**20), CPU, False), CPU) < 1e8


@pytest.mark.parametrize(
    "pattern",
    [
        SINKS,
        fv.Window(32, 32),
        fv.Window(128, 128, dilation=4),
        fv.Chunks(100),
        fv.longformer(512, list(range(5, 4096, 127))),
        fv.longformer(128, [0]),
        fv.bigbird(),
        fv.sparse_transformer(64),
        fv.sparse_transformer(64, "fixed", 4),
    ],
    ids=lambda pattern: repr(pattern)[:40],
)
def test_most_computed_pairs_are_visible(pattern):
    q = torch.empty(1, 8, 4096, 64)
    plan = plan_for(pattern, Packing(), Shape(1, 8, 4096, 4096), CPU, False)
    assert 1 <= cpu.computed_pairs(q, q, plan, Scoring(1.0)) / (8 * pattern.mask(4096, 4096).sum()) < 2


def test_equal_values_share_a_plan_and_the_cache_is_bounded():
    def plan(length):
        packing = Packing(key_mask=torch.arange(length)[None] > 2)
        return plan_for(fv.Window(3, 3) | fv.Global([1]), packing, Shape(1, 1, length, length), CPU, False)

    assert plan(10) is plan(10)
    for length in range(11, 11 + 2 * cache.MOST_PLANS):
        plan(length)
    assert len(cache._entries) == cache.MOST_PLANS


def test_a_rule_is_planned_again_when_a_number_that_it_reads_changes():
    reach, q = [1], torch.zeros(1, 1, 9, 4)
    rule = fv.Rule(lambda b, h, row, j: (row - j).abs() <= reach[0])
    for reach[0] in (1, 3):
        assert fv.attention(q, q, q, rule, return_lse=True)[1][0, 0, 4].exp().round() == 2 * reach[0] + 1
