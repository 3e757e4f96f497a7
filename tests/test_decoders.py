"""Every causal method against a cache equals one full call, and keeps no more than it needs."""

import copy
import random

import pytest
import torch
from test_cache import draw, drawn_sizes, in_chunks, step
from torch.testing import assert_close

import foveate as fv
from foveate.kernels import Scoring
from foveate.methods.base import Call
from foveate.planning import Packing

pytestmark = pytest.mark.usefixtures("poisoned_memory")
LINEAR = [
    "Linear(causal=True)",
    "Linear('relu', causal=True, decay=[0.9, 0.99, 0.999, 1])",
    "Linear(Exp(16), causal=True, decay=0.98, chunk=150)",
    "Linear(Polynomial(2), causal=True, chunk=24)",
    "Performer(16, 32, causal=True)",
    "LocalLinear(1, causal=True)",
    "LocalLinear(90, Exp(16), causal=True)",
    "Mix(Linear(causal=True), Causal() & Sinks(4) | Window(70, 0))",
    "ByLength({0: Causal(), 130: Pooled(8, causal=True), 200: Linear(causal=True)})",
]
METHODS = [
    *LINEAR,
    "Pooled(7, causal=True)",
    "Pooled(150, causal=True)",
    "ByLength({0: Linear(causal=True), 50: Mix(Window(9, 0), ByLength({0: Causal(), 300: Pooled(3, causal=True)}))})",
    "ByLength({0: LearnedBlocks(4, 192, 16, causal=True), 193: LSH(8, causal=True), 330: Adaptive(0, causal=True)})",
    "Adaptive(0, causal=True, dense_below=0)",
    "Adaptive(10, causal=True)",
    "LSH(8, 2, causal=True, buckets=5)",
    "Routing(16, 4, 8, causal=True)",
    "Router(16, 24, 2, causal=True)",
    "Router(16, 100, 1, causal=True)",
    "LearnedBlocks(4, 1000, 40, causal=True)",
]


def built(text):
    """With weights that are not the first ones, and in training mode, which a cache must not heed."""
    method = fv.parse(text).double()
    for weight in method.parameters():
        weight.data += torch.randn_like(weight) / 4
    return method.train(), copy.deepcopy(method).eval()


def wide(length, batch=1, device="cpu"):
    return [x.double() for x in draw(length, batch, device=device)]


@pytest.mark.parametrize("text", METHODS)
@pytest.mark.parametrize("is_padded", [False, True])
def test_any_chunks_equal_one_call(text, is_padded, device):
    (method, frozen), inputs, slot = built(text), wide(440, 3, device), torch.arange(440)
    real = torch.stack([slot >= 0, slot >= 150, torch.rand(440) < 0.8]) if is_padded else None
    cache = fv.PagedCache(method.to(device))
    padded = inputs if real is None else [x.where(real[:, None, :, None].to(device), torch.nan) for x in inputs]
    sizes = [*drawn_sizes(len(text) + is_padded, 420), *[1] * 20]
    found = in_chunks(cache, [cache.add() for _ in range(3)], padded, sizes, real)
    for row in range(3):
        kept = slot if real is None else slot[real[row]]
        alone = fv.attention(*(x[row, None][:, :, kept] for x in inputs), frozen.to(device))
        assert_close(found[row, None][:, :, kept], alone)
    assert_close(method.state_dict(), frozen.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("text", METHODS)
def test_ragged_batches_with_forks_roll_backs_and_abandoned_steps(text):
    (method, frozen), choose = built(text), random.Random(text)
    cache = fv.PagedCache(method)
    tokens, longest = {cache.add(): wide(0), cache.add(): wide(0)}, {0: 0, 1: 0}
    for _ in range(24):
        name = choose.choice(list(tokens))
        if choose.random() < 0.3:
            fork = cache.fork(name)
            tokens[fork], longest[fork] = tokens[name], longest[name]
            if len(tokens) > 3:
                cache.free(gone := choose.choice(list(tokens)))
                del tokens[gone]
        elif (length := cache.length(name) - choose.choice([1, 20, 32, 100])) >= 0:
            try:
                cache.roll_back(name, cache.length(name) - length)
                tokens[name] = [x[:, :, :length] for x in tokens[name]]
            except ValueError:
                assert length < longest[name] - cache.margin
        names, size = choose.sample(list(tokens), 2), choose.choice([1, 1, 5, 16, 40, 64, 100])
        counts, inputs = [choose.choice([size, size, size // 2]) for _ in names], wide(size, 2)
        cache.extend(names, 70)
        found = step(cache, names, inputs, torch.arange(size) < torch.tensor(counts)[:, None])
        for row, (name, count) in enumerate(zip(names, counts)):
            q, k, v = tokens[name] = [torch.cat([x, y[row, None, :, :count]], 2) for x, y in zip(tokens[name], inputs)]
            longest[name] = max(longest[name], q.shape[2])
            assert_close(found[row, None, :, :count], fv.attention(q[:, :, q.shape[2] - count :], k, v, frozen))


@pytest.mark.parametrize("text", LINEAR)
def test_a_state_keeps_memory_flat_and_refuses_a_roll_back_into_it(text):
    cache, sizes = fv.PagedCache(fv.parse(text)), set()
    sequence = cache.add()
    for count in [600, *[16] * 5, 1, 2000, *[16] * 5]:
        step(cache, [sequence], draw(count))
        sizes.add(cache.nbytes)
    assert len(sizes) == 1
    assert cache.used_pages <= 4
    with pytest.raises(ValueError, match="evicted"):
        cache.roll_back(sequence, 130)


def test_a_state_is_rebuilt_from_pages_that_another_layer_has_kept():
    inputs, method = wide(400), fv.Linear(causal=True, decay=0.99)
    cache = fv.PagedCache([method, None])
    sequence = cache.add()
    for part, undone in [(inputs, 300), ([x[:, :, 100:] for x in inputs], 0)]:
        found = step(cache, [sequence], part)
        cache.attend(*part, 1)
        cache.roll_back(sequence, undone)
    assert_close(found, fv.attention(*inputs, method)[:, :, 100:])


def test_pooled_keeps_its_means_and_the_unfinished_block():
    cache = fv.PagedCache(fv.Pooled(64, causal=True))
    step(cache, [cache.add()], draw(6440))
    assert cache.used_pages == 1
    assert cache.nbytes == (100 + 3 * 64) * 2 * 2 * 16 * 4  # room for an unfinished block, the margin and a new page


def needle(length, page, device):
    """Queries that look at the first key, and one page whose keys they want as much."""
    q, k, v = wide(length, device=device)
    q[..., 0], k[:, :, 0, 0], k[:, :, page * 64 : page * 64 + 64, 0] = 8, 8, 6
    return q, k, v


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_adaptive_picks_the_page_that_matters_after_forks_roll_backs_and_reuse(dtype, device):
    cache = fv.PagedCache(fv.Adaptive(causal=True, max_density=0.9, dense_below=0), dtype=dtype, pages=20)
    step(cache, [gone := cache.add()], needle(700, 2, device))
    cache.free(gone)
    first, second = needle(700, 3, device), needle(700, 5, device)
    second[1][:, :, 330:384, 0] = 12  # it shares its page with ten plain keys, which lower the estimate
    step(cache, [one := cache.add()], [x[:, :, :684] for x in first])
    cache.roll_back(other := cache.fork(one), 684 - 330)
    second = [torch.cat([x[:, :, :330], y[:, :, 330:]], 2) for x, y in zip(first, second)]
    in_chunks(cache, [other], [x[:, :, 330:684] for x in second], [16] * 4 + [290])
    inputs, sinks = [torch.cat(x) for x in zip(first, second)], torch.full((4,), 15.0, device=device).double()
    found = step(cache, [one, other], [x[:, :, 684:] for x in inputs], sink_logits=sinks)
    kept = torch.tensor([[page in pages for page in range(11)] for pages in [(0, 3, 8, 9, 10), (0, 3, 5, 8, 9, 10)]])
    mask = fv.Mask(kept.repeat_interleave(64, 1)[:, None, None, :700].expand(-1, -1, 16, -1).to(device))
    expected = fv.attention(inputs[0][:, :, 684:], *inputs[1:], mask & fv.Causal(), sink_logits=sinks)
    assert (found - expected).norm() < (0.05 if dtype else 1e-12) * expected.norm()


def test_adaptive_keeps_to_its_density_but_for_short_sequences():
    cache = fv.PagedCache(fv.Adaptive(0, causal=True, max_density=0.5, dense_below=600))
    q, k, v = wide(1000, 2)
    v = torch.eye(16).double().repeat_interleave(64, 0)[:1000].expand_as(v)  # an output shows the pages that it read
    sequences, real = [cache.add(), cache.add()], torch.arange(999) < torch.tensor([[999], [500]])
    step(cache, sequences, [x[:, :, :999] for x in (q, k, v)], real)
    read = step(cache, sequences, [x[:, :, 999:] for x in (q, k, v * 0)])[:, :, 0] > 0
    assert (read[0].sum(1) == 8).all()
    assert read[0, :, [0, 13, 14, 15]].all()
    assert read[1, :, :8].all()


def test_adaptive_on_a_cpu_reads_all_pages_once_it_needs_many(monkeypatch):
    monkeypatch.setattr("foveate.cache.decoders.adaptive.CPU_FEWEST_KEYS", 0)
    (q, k, v), cache = wide(701), fv.PagedCache(fv.Adaptive(causal=True, dense_below=0))
    k[:, :, 64:128] = -q[:, ::2, -1:] - q[:, 1::2, -1:]  # the one page that it would leave out
    found = in_chunks(cache, [cache.add()], (q, k, v), [700, 1])
    assert_close(found[:, :, -1:], fv.attention(q[:, :, -1:], k, v), rtol=0, atol=1e-12)


@pytest.mark.parametrize("text", METHODS)
def test_half_precision_stored_without_attending_survives_inference_mode_and_copying(text):
    inputs, method = [x.bfloat16() for x in draw(301)], fv.parse(text).eval()
    cache = fv.PagedCache(method)
    with torch.inference_mode():
        cache.extend([sequence := cache.add()], 300)
        cache.store(Call(*(x[:, :, :300] for x in inputs), Packing(), Scoring(0.25), fv.Causal()), 0)
    expected = fv.attention(*(x.float() for x in inputs), method)[:, :, 300:]
    for one in (copy.deepcopy(cache), cache):
        found = step(one, [sequence], [x[:, :, 300:] for x in inputs])
        assert found.dtype == torch.bfloat16
        assert (found - expected).norm() < 2**-6 * expected.norm()
