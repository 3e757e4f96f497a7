"""`LSH` and `Routing`, against a dense mask that is chosen one query at a time."""

import copy
import itertools
import random
from functools import partial

import pytest
import torch
from checks import assert_as_accurate, results
from oracle import dense_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from triton_processes import interpreted

import foveate as fv
from foveate.analysis.measuring import peak_bytes
from foveate.kernels import Scoring
from foveate.methods.base import Call
from foveate.planning import Packing, Shape
from foveate.planning.buckets import Buckets
from foveate.planning.dense import count_pairs

BOTH = pytest.mark.parametrize("text", ["LSH(8, causal=True, buckets=4)", "Routing(16, 4, 8, causal=True)"])


def runs(values):
    return [list(run) for _, run in itertools.groupby(range(len(values)), values.__getitem__)]


def seats(q_len, real, documents, query_documents):
    """Each real query's row and position, with the slots of its document's real keys."""
    key_runs = runs(documents)
    if query_documents is None:
        shift = len(real) - q_len
        row_runs = [[slot - shift for slot in run if slot >= shift] for run in key_runs]
        row_runs[0] = [*range(-shift), *row_runs[0]]
    else:
        row_runs = runs(query_documents)
    for rows, slots in zip(row_runs, key_runs):
        keys = [slot for slot in slots if real[slot]]
        for place, row in enumerate(rows, len(slots) - len(rows)):
            if place < 0 or real[slots[place]]:
                yield row, place if place < 0 else keys.index(slots[place]), keys


def chosen(method, q, k, key_mask, documents, query_documents):
    """The `(batch, heads, q_len, kv_len)` mask."""
    (batch, heads, q_len, size), (_, kv_heads, kv_len, _) = q.shape, k.shape
    if isinstance(method, fv.LSH):
        directions = torch.cat([method.rotation(size), -method.rotation(size)], 1)[:, : method.buckets]
    else:
        directions = method.centroids[None].cpu()
    of_q, of_k = (torch.einsum("rcd,bhld->bhrlc", directions.double(), x.double()).argmax(4).tolist() for x in (q, k))
    mask = torch.zeros(batch, heads, q_len, kv_len, dtype=torch.bool).numpy()
    for b in range(batch):
        packing = [None if x is None else x[b].tolist() for x in (key_mask, documents, query_documents)]
        for row, i, keys in seats(q_len, *packing):
            positions = [j for j in range(len(keys)) if j <= i or not method.causal]
            slots = [keys[j] for j in sorted(positions, key=lambda j: (abs(i - j), j))]
            for head in range(heads):
                for own, theirs in zip(of_q[b][head], of_k[b][head * kv_heads // heads]):
                    mask[b, head, row, [slot for slot in slots if theirs[slot] == own[row]][: method.window]] = True
    return torch.from_numpy(mask)


def cut_into(count, batch, length, draw):
    starts = [draw.sample(range(1, length), count - 1) for _ in range(batch)]
    return torch.tensor([[sum(start <= slot for start in row) % 2 for slot in range(length)] for row in starts])


def check_drawn_call(seed, longest, dtypes, device="cpu"):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group, size = (
        draw.choice([1, 2]),
        draw.choice([1, 2]),
        draw.choice([1, 1, 3]),
        draw.choice([7, 16]),
    )
    kv_len = draw.choice([1, 64, 65, *(draw.randint(2, longest) for _ in range(3)), longest])
    q_len, heads = draw.choice([kv_len, kv_len, kv_len, 1, 3, draw.randint(1, longest)]), kv_heads * group
    window, count, causal = draw.choice([1, 2, 5, 20, 64, 70, 10**6]), draw.choice([1, 2, 3, 8, 50]), seed % 2 == 0
    method = fv.LSH(window, draw.randint(1, 3), causal=causal, buckets=count, seed=seed)
    method = fv.Routing(size, count, window, causal=causal).eval() if seed % 5 == 4 else method

    key_mask = torch.rand(batch, kv_len) < torch.tensor([[draw.choice([0, 0.3, 0.9, 1, 1])] for _ in range(batch)])
    pieces = min(draw.choice([1, 1, 2, 6]), q_len, kv_len)
    documents = cut_into(pieces, batch, kv_len, draw)
    query_documents = cut_into(pieces, batch, q_len, draw) if draw.random() < 0.3 else None
    dtype, value_size, softcap = draw.choice(dtypes), draw.choice([size, size, 5]), draw.choice([None, None, 2.0])
    shapes = (heads, q_len, size), (kv_heads, kv_len, size), (kv_heads, kv_len, value_size)
    inputs = [torch.randn(batch, length, count, width).transpose(1, 2) for count, length, width in shapes]
    # Crowd the queries into some buckets, and the keys into others.
    inputs[:2] = [x + draw.choice([0, 0, 2]) * torch.randn(size) for x in inputs[:2]]
    inputs = [x.to(dtype) for x in inputs + [torch.randn(heads)] * (draw.random() < 0.3)]
    mask = chosen(method, *inputs[:2], key_mask, documents, query_documents)
    upstream = [torch.randn(batch, heads, q_len, value_size).to(dtype), torch.randn(mask.shape[:3]).to(dtype)]
    upstream = [upstream[0], upstream[1] * mask.any(3)][: draw.randint(1, 2)]

    def oracle(q, k, v, sinks=None):
        return dense_attention(q, k, v, mask, scale=0.3, softcap=softcap, sink_logits=sinks)

    def library(q, k, v, sinks=None):
        options = {"scale": 0.3, "softcap": softcap, "sink_logits": sinks, "return_lse": True}
        if not key_mask.all():
            options["key_mask"] = key_mask.to(device)
        if query_documents is not None:
            options["documents"] = query_documents.to(device), documents.to(device)
        elif pieces > 1:
            options["documents"] = documents.to(device)
        return fv.attention(q, k, v, method.to(device), **options)

    exact, plain = results(oracle, [x.double() for x in inputs], upstream), results(oracle, inputs, upstream)
    inputs[1:3] = [x.masked_fill(~key_mask[:, None, :, None], torch.nan) for x in inputs[1:3]]
    found = results(library, [x.to(device) for x in inputs], upstream)
    assert found[0].dtype == dtype
    for name, *versions in zip(["out", "lse", "d_q", "d_k", "d_v", "d_sinks"], found, plain, exact):
        assert_as_accurate(*versions, name)


def draw_inputs(length=200, **options):
    return [torch.randn(2, heads, length, 16, **options) for heads in (4, 2, 2)]


@pytest.mark.parametrize("seed", range(60))
def test_drawn_call(seed, device, poisoned_memory):
    dtypes = [torch.float32, torch.bfloat16, torch.float16] + [torch.float64] * 3 * (device == "cpu")
    check_drawn_call(seed, 330, dtypes, device)


@pytest.mark.parametrize("seed", range(100, 108))
@interpreted
def test_drawn_call_in_triton(seed):
    check_drawn_call(seed, 100, [torch.float16])


@pytest.mark.parametrize("seed", range(40))
def test_both_sides_of_a_plan_visit_the_same_pairs_once(seed):
    draw = random.Random(seed)
    q_len, kv_len, count = draw.randint(1, draw.choice([30, 400])), draw.randint(1, 400), draw.choice([1, 2, 5])
    queries, keys = (torch.randint(count, (3, 2, 1, length)) for length in (2 * q_len, kv_len))
    pattern = Buckets(queries, keys, count, 2, draw.choice([1, 2, 63, 64, 65, 130]), seed % 2 == 0)
    packing = Packing(torch.rand(2, kv_len) < draw.choice([0.1, 1]), (torch.rand(2, kv_len) < 0.005).cumsum(1))
    plan = pattern.plan(packing, Shape(2, 1, 2 * q_len, kv_len), transposed=True)
    counts = count_pairs(plan.passes, 2 * q_len, kv_len)
    assert counts.max() <= 1 and torch.equal(counts, count_pairs(plan.transposed, kv_len, 2 * q_len).mT)


@pytest.mark.parametrize("causal", [True, False])
def test_planning_reads_nothing_from_the_device(causal):
    queries = torch.empty(2, 1, 2, 300, dtype=torch.int16, device="meta")
    packing = Packing(queries[0, 0, :1].bool(), queries[0, 0, :1].long())
    plan = Buckets(queries, queries, 4, 1, 16, causal).plan(packing, Shape(2, 1, 300, 300), transposed=True)
    assert len(plan.passes) == len(plan.transposed) == 2


@pytest.mark.parametrize("text", ["LSH(32, causal=True)", "Routing(32, 32, 32, causal=True)"])
def test_finds_far_matches_that_a_window_of_the_same_cost_misses(text):
    method, length, work = fv.parse(text).eval(), 2048, []
    q, k, v = torch.randn(3, 1, 2, length, 32)
    sources = torch.arange(0, 200, 2) + length // 2
    targets = sources + 600
    q[:, :, targets] = 4 * k[:, :, sources] + 0.4 * torch.randn(100, 32)
    out, _ = method(Call(q, k, v, Packing(), Scoring(32**-0.5), fv.Full(), work=work))
    cost = sum(map(int, work)) // (2 * length)

    def recall(out):
        return (torch.cosine_similarity(out[:, :, targets], v[:, :, sources], dim=3) > 0.9).float().mean()

    assert 32 <= cost < 400
    assert recall(out) > 0.75 and recall(fv.attention(q, k, v, fv.Window(cost, 0))) == 0


def test_a_few_queries_read_few_keys():
    q, k, work = torch.randn(1, 4, 2, 16), torch.randn(1, 1, 20000, 16), []
    fv.LSH(causal=True)(Call(q, k, k, Packing(), Scoring(0.25), fv.Full(), work=work))
    assert 64 <= int(work[0]) / 8 < 20000 / 8


@BOTH
def test_later_tokens_change_earlier_outputs_only_by_rounding(text):
    inputs = draw_inputs(500, dtype=torch.float64)
    changed = [torch.cat([x[:, :, :333], 100 * torch.randn_like(x[:, :, 333:])], 2) for x in inputs]
    before, after = (fv.attention(*x, fv.parse(text))[:, :, :333] for x in (inputs, changed))
    assert_close(before, after, rtol=0, atol=1e-14)


@pytest.mark.parametrize("sign", [1, -1])
def test_memory_is_linear_when_tokens_crowd(sign):
    q = torch.ones(1, 1, 14000, 16, requires_grad=True)
    peak = peak_bytes(lambda: fv.attention(q, sign * q, q, fv.LSH(causal=False)).sum().backward(), q.device)
    assert peak < 14000**2 // 4


@BOTH
def test_dropout_keeps_its_mask_for_the_backward_pass(text):
    (q, k, v), method = draw_inputs(dtype=torch.float64), fv.parse(text).eval()
    out = fv.attention(q, k, v.requires_grad_(), method, dropout_p=0.5)
    assert (out - fv.attention(q, k, v, method)).abs().max() > 0.1
    assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum())


@BOTH
def test_autocast_chooses_as_half_precision_does(text):
    inputs, method = draw_inputs(dtype=torch.bfloat16), fv.parse(text)
    other = copy.deepcopy(method)
    with torch.autocast("cpu", torch.bfloat16):
        out = fv.attention(*inputs, method)
    assert torch.equal(out, fv.attention(*inputs, other))
    assert_close(method.state_dict(), other.state_dict(), rtol=0, atol=0)


@BOTH
@pytest.mark.parametrize("training", [False, True])
def test_compiles(text, training):
    torch.compiler.reset()
    inputs, methods = draw_inputs(), [fv.parse(text).train(training) for _ in range(2)]
    key_mask, upstream = torch.rand(2, 200) < 0.9, [torch.randn_like(inputs[0])]
    eager, traced = (lambda *x, one=one: [fv.attention(*x, one, key_mask=key_mask)] for one in methods)
    traced = torch.compile(traced, backend="aot_eager", fullgraph=True)
    assert_close(results(traced, inputs, upstream), results(eager, inputs, upstream))
    assert_close(*(one.state_dict() for one in methods))


def test_the_seed_alone_decides_the_rotation(device):
    first, again, other = (fv.LSH(causal=True, buckets=5, seed=seed) for seed in (0, 0, 1))
    assert_close(first.rotation(7).norm(dim=2), torch.ones(2, 3))
    assert torch.equal(first.rotation(7), again.half().rotation(7, device).cpu())
    assert not torch.equal(first.rotation(7), other.rotation(7))


def test_routing_learns_after_it_assigns_and_from_real_tokens_alone():
    (q, k, v), method = draw_inputs(), fv.Routing(16, 4, 8, causal=True, decay=0.75)
    first, key_mask = method.centroids.clone(), torch.rand(2, 200) < 0.7
    expected = fv.attention(q, k, v, method.eval(), key_mask=key_mask)
    fv.attention(q, k, v, method.train(), key_mask=torch.zeros_like(key_mask))
    assert torch.equal(method.centroids, first)
    k.masked_fill_(~key_mask[:, None, :, None], torch.nan)
    assert torch.equal(fv.attention(q, k, v, method, key_mask=key_mask), expected)

    def unit(x):
        return x / x.norm(dim=-1, keepdim=True)

    tokens = unit(torch.cat([q, k], 1).transpose(1, 2)[key_mask].flatten(0, 1))
    means = torch.stack([tokens[(tokens @ first.T).argmax(1) == cluster].mean(0) for cluster in range(4)])
    assert_close(method.centroids, unit(0.75 * first + 0.25 * unit(means)))


def test_dead_clusters_come_back():
    method = fv.Routing(16, 8, 4, causal=False, decay=0.7)
    x = torch.randn(1, 1, 256, 16) + 50 * method.centroids[0]

    def in_use():
        return len((x @ method.centroids.T).argmax(3).unique())

    assert in_use() == 1
    for _ in range(40):
        fv.attention(x, x, x, method)
    assert in_use() == 8


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("calls", "preserves"), [(3, True), (1, False)])
def test_a_checkpoint_repeats_the_choice_and_not_the_update(reentrant, calls, preserves):
    inputs, found = draw_inputs(100), []
    for checkpoints in (False, True):
        method, (q, k, v) = fv.Routing(16, 4, 8, causal=True, decay=0.1), [x.clone().requires_grad_() for x in inputs]
        out, options = q, {"use_reentrant": reentrant, "preserve_rng_state": preserves}
        for _ in range(calls):
            arguments = out, k, v, method
            out = checkpoint(fv.attention, *arguments, **options) if checkpoints else fv.attention(*arguments)
        out.square().sum().backward()
        found.append([out, q.grad, k.grad, v.grad, method.centroids])
    assert_close(*found)


@pytest.mark.parametrize("graph_is_inside", [True, False])
def test_a_checkpoint_and_a_graph_together_repeat_the_choice(graph_is_inside):
    torch.compiler.reset()
    whole, again = partial(torch.compile, backend="aot_eager", fullgraph=True), partial(checkpoint, use_reentrant=False)
    both = partial(again, whole(fv.attention)) if graph_is_inside else whole(lambda *x: again(fv.attention, *x))
    inputs, method, found = draw_inputs(100), fv.Routing(16, 4, 8, causal=True, decay=0.1), []
    for attend, own in [(fv.attention, copy.deepcopy(method)), (both, method)]:
        q, k, v = (x.clone().requires_grad_() for x in inputs)
        (out := attend(q, k, v, own)).square().sum().backward()
        found.append([out, q.grad, k.grad, v.grad, own.centroids])
    assert_close(*found)


def test_a_recomputation_that_cannot_be_matched_is_refused():
    arguments = *draw_inputs(20, requires_grad=True), fv.Routing(16, 4, causal=True)
    outs = [checkpoint(fv.attention, *arguments, use_reentrant=False, preserve_rng_state=False) for _ in range(2)]
    with pytest.raises(RuntimeError, match="keep preserve_rng_state=True"):
        sum(outs).sum().backward()


def test_centroids_are_saved_and_reset_and_stay_wide():
    with torch.device("meta"):
        other = fv.Routing(16, 4, causal=True)
    method = fv.Routing(16, 4, causal=True).bfloat16()
    other.to_empty(device="cpu").reset_parameters()
    assert method.centroids.dtype == torch.float32 and torch.equal(method.centroids, other.centroids)
    inputs = draw_inputs()
    fv.attention(*inputs, method)
    assert not torch.equal(method.centroids, other.centroids)
    other.load_state_dict(method.state_dict())
    assert torch.equal(fv.attention(*inputs, method), fv.attention(*inputs, other))


@pytest.mark.parametrize(
    "text", ["LSH(5, 3, causal=False, buckets=7, seed=2)", "Routing(8, 3, 5, causal=True, decay=0.5, seed=2)"]
)
def test_text_reads_back(text):
    assert repr(fv.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("LSH(0, causal=True)", "window must be at least 1"),
        ("LSH(8, 0, causal=True)", "rounds must be at least 1"),
        ("LSH(causal=True, buckets=100000)", "buckets must be at most 16,384"),
        ("Routing(16, 0, causal=True)", "clusters must be at least 1"),
        ("Routing(16, 4, causal=True, decay=2)", "decay must be a number from 0 to 1"),
        ("Routing(8, 4, causal=True)", "for heads of size 8"),
    ],
)
def test_bad_input_names_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        fv.attention(*draw_inputs(10), fv.parse(text))
