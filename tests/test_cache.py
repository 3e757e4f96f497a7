"""The paged cache against one full call, in every order of its operations."""

import copy
import random
import weakref

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from oracle import dense_attention, visible
from torch.testing import assert_close

import foveate as fv
from foveate.cache.pool import Pool
from foveate.kernels.cpu import paging

pytestmark = pytest.mark.usefixtures("poisoned_memory")
STREAMING = fv.Sinks(4) | fv.Window(99, 0)
LAYOUT = torch.rand(4, 30, 30, generator=torch.Generator().manual_seed(0)) < 0.1
PATTERNS = [
    fv.Full(),
    fv.Window(63, 0),
    fv.Window(0, 0),
    STREAMING,
    fv.Window(20, 5, dilation=3),
    fv.Chunks(100),
    fv.Sinks(70),
    fv.longformer(16, [2, 150, 400]),
    fv.sparse_transformer(12),
    fv.sparse_transformer(200, "fixed", 2),
    fv.Blocks(LAYOUT | torch.eye(30, dtype=torch.bool), 24),
]


def draw(length, batch=1, size=16, device="cpu"):
    return [torch.randn(batch, length, heads, size, device=device).transpose(1, 2) for heads in (4, 2, 2)]


def step(cache, sequences, inputs, key_mask=None, **options):
    cache.extend(sequences, inputs[0].shape[2] if key_mask is None else key_mask)
    return cache.attend(*inputs, **options)


def in_chunks(cache, sequences, inputs, sizes, key_mask=None, **options):
    masks = [None] * len(sizes) if key_mask is None else key_mask.split(sizes, 1)
    parts = zip(*(x.split(sizes, 2) for x in inputs))
    return torch.cat([step(cache, sequences, part, mask, **options) for part, mask in zip(parts, masks)], 2)


def drawn_sizes(seed, total):
    draw, sizes = random.Random(seed), []
    while sum(sizes) < total:
        sizes.append(min(total - sum(sizes), draw.choice([1, 1, 1, 2, 16, 17, 63, 64, 130, 200])))
    return sizes


@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
@pytest.mark.parametrize("seed", range(4))
def test_any_chunks_equal_the_formula(pattern, seed, device):
    inputs, slot = draw(640, batch=3), torch.arange(640)
    key_mask = torch.stack([slot >= 0, slot >= 150, torch.rand(640) < 0.8]) if seed % 2 else None
    options = {"softcap": 3.0, "scale": 0.4, "sink_logits": torch.randn(4)} if seed == 3 else {}
    mask, specified = visible(pattern & fv.Causal(), 3, 4, 640, 640, key_mask)
    expected = dense_attention(*(x.double() for x in inputs), mask, **options)[0].float()
    if key_mask is not None:
        inputs[1:] = [x.masked_fill(~key_mask[:, None, :, None], torch.nan) for x in inputs[1:]]
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    cache = fv.PagedCache(pattern, pages=40 if seed == 2 else None)
    sequences, inputs = [cache.add() for _ in range(3)], [x.to(device) for x in inputs]
    found = in_chunks(cache, sequences, inputs, drawn_sizes(seed, 640), key_mask, **options).cpu()
    assert found.isfinite().all()
    assert_close(found.transpose(1, 2)[specified], expected.transpose(1, 2)[specified])


@pytest.mark.parametrize("prompt", [1, 63, 64, 65, 99, 100, 101, 127, 128, 129, 500])
def test_single_tokens_across_the_edges_of_pages_and_of_the_window(prompt, device):
    inputs, cache = draw(prompt + 70, device=device), fv.PagedCache(STREAMING)
    found = in_chunks(cache, [cache.add()], inputs, [prompt] + [1] * 70)
    assert_close(found, fv.attention(*inputs, STREAMING & fv.Causal()))


def test_a_window_runs_forever_in_the_same_memory():
    cache = fv.PagedCache(fv.Sinks(4) | fv.Window(1023, 0))
    sequence, sizes = cache.add(), set()
    for count in [2048, *[1] * 130, 5000, *[1] * 130, *[16] * 50, 32768, 1]:
        step(cache, [sequence], draw(count, size=4))
        sizes.add(cache.nbytes)
    # A page of sinks, 1,024 tokens and the margin at any offset, and the page that is being opened.
    assert sizes == {20 * 64 * 2 * 2 * 4 * 4}


def test_dense_attention_holds_at_most_a_page_more_than_its_pages():
    cache = fv.PagedCache()
    sequence = cache.add()
    for count in [1000, *[1] * 200, 3000]:
        step(cache, [sequence], draw(count, size=4))
        assert cache.nbytes <= (-(-cache.length(sequence) // 64) + 1) * 64 * 2 * 2 * 4 * 4


def test_forks_share_their_prefix():
    cache = fv.PagedCache()
    step(cache, [first := cache.add()], draw(650))
    forks = [cache.fork(first) for _ in range(3)]
    assert cache.used_pages == 11
    step(cache, [first, *forks], draw(1, batch=4))
    assert cache.used_pages == 10 + 4


def test_a_full_pool_says_what_it_needs_and_leaves_every_sequence_intact():
    inputs, cache = draw(200, batch=2), fv.PagedCache(pages=5)
    first, second = cache.add(), cache.add()
    step(cache, [first, second], [x[:, :, :128] for x in inputs])
    with pytest.raises(fv.PoolFull, match=r"needs 2 more pages of 64 tokens, but 1 of the pool's 5 are free"):
        cache.extend([first, second], 1)
    assert (cache.length(first), cache.length(second), cache.used_pages) == (128, 128, 4)
    cache.free(second)
    found = step(cache, [first], [x[:1, :, 128:] for x in inputs])
    assert_close(found, fv.attention(*inputs, fv.Causal())[:1, :, 128:])


def test_rolling_back_past_evicted_tokens_is_an_error():
    inputs, cache = draw(600), fv.PagedCache(STREAMING)
    step(cache, [sequence := cache.add()], inputs)
    with pytest.raises(ValueError, match="evicted"):
        cache.roll_back(sequence, 200)
    cache.roll_back(sequence, 32)
    found = step(cache, [sequence], [x[:, :, 568:] for x in inputs])
    assert_close(found, fv.attention(*inputs, STREAMING & fv.Causal())[:, :, 568:])


def test_layers_share_tables_and_a_step_that_fails_leaves_no_trace():
    patterns, layers = [fv.Window(9, 0), fv.Causal()], [draw(300), draw(300)]
    cache = fv.PagedCache(patterns)
    sequence = cache.add()
    for rows in (slice(0, 190), slice(190, 195), slice(195, 300)):
        cache.extend([sequence], rows.stop - rows.start)
        cache.attend(*draw(rows.stop - rows.start), 0)
        with pytest.raises(ValueError, match="but q is"):
            cache.attend(*draw(2), 1)
        cache.extend([sequence], rows.stop - rows.start)
        for layer, (pattern, inputs) in enumerate(zip(patterns, layers)):
            found = cache.attend(*(x[:, :, rows] for x in inputs), layer)
            assert_close(found, fv.attention(*inputs, pattern)[:, :, rows])
    assert (cache.length(sequence), cache.used_pages) == (300, 5)


@pytest.mark.parametrize("prompt", [1, 200])
def test_int8_is_accurate_beside_outlier_channels_in_about_half_the_bytes(prompt, device):
    q, k, v = draw(300, size=64, device=device)
    gain = torch.ones(64, device=device).index_fill(0, torch.tensor([3, 40], device=device), 200)
    inputs, exact = (q / gain, k * gain, v), fv.attention(q, k, v, fv.Causal())
    caches = [fv.PagedCache(dtype=dtype) for dtype in ("int8", torch.bfloat16)]
    for cache in caches:
        found = in_chunks(cache, [cache.add()], inputs, [prompt, *[1] * (260 - prompt), 40])
        assert (found - exact)[:, :, 200:].norm() < 0.025 * exact[:, :, 200:].norm()
    assert caches[0].nbytes <= 0.55 * caches[1].nbytes


def test_int8_does_not_take_its_scales_from_a_sink(device):
    q, k, v = draw(140, size=64, device=device)
    k[:, :, 0] *= torch.where(torch.arange(64, device=device) < 20, 3, 0.01)
    cache, exact = fv.PagedCache(dtype="int8"), fv.attention(q, k, v, fv.Causal())
    assert (in_chunks(cache, [cache.add()], (q, k, v), [1] * 140) - exact).norm() < 0.025 * exact.norm()


def test_it_survives_inference_mode_and_copying_and_refuses_gradients():
    inputs, cache = draw(101), fv.PagedCache()
    with torch.inference_mode():
        step(cache, [sequence := cache.add()], [x[:, :, :100] for x in inputs])
        twin = copy.deepcopy(cache)
    for one in (twin, cache):
        found = step(one, [sequence], [x[:, :, 100:].requires_grad_() for x in inputs])
        assert_close(found, fv.attention(*inputs, fv.Causal())[:, :, 100:])
    with pytest.raises(RuntimeError, match="no gradients"):
        found.sum().backward()


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_static_step_replays_from_the_same_tensors(dtype, device, monkeypatch):
    """On a GPU from a CUDA graph. On the CPU, the two calls that a graph would hold are made again by hand."""
    inputs, caches = draw(330, batch=2, device=device), [fv.PagedCache(STREAMING, dtype=dtype, pages=12) for _ in "ab"]
    for cache in caches:
        step(cache, [cache.add(), cache.add()], [x[:, :, :180] for x in inputs])
    expected = in_chunks(caches[0], [0, 1], [x[:, :, 180:] for x in inputs], [1] * 150)
    token, calls = [x[:, :, 180:181].clone() for x in inputs], []
    with cache.static_step([0, 1]), monkeypatch.context() as patch:
        for owner, name in [(Pool, "write"), (paging, "decode")]:
            function = getattr(owner, name)
            patch.setattr(owner, name, lambda *x, function=function: calls.append((function, x)) or function(*x))
        found = [cache.attend(*token)]
    for position in range(181, 330):
        for buffer, x in zip(token, inputs):
            buffer.copy_(x[:, :, position : position + 1])
        with cache.static_step([0, 1]):
            if device == "cpu":
                calls[1][1][2].derived.clear()
                _, (out, _) = (function(*arguments) for function, arguments in calls)
            else:
                if position == 181:
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                        out = cache.attend(*token)
                graph.replay()
        found.append(out.clone())
    assert_close(torch.cat(found, 2), expected)


def test_caches_in_step_work_out_their_indices_once_and_others_keep_their_own(device):
    inputs, patterns = draw(140, batch=2, device=device), [STREAMING, STREAMING, fv.Window(9, 0), STREAMING]
    caches, found, places = [fv.PagedCache(pattern, pages=8) for pattern in patterns], [], []
    for cache, order in zip(caches, [(0, 1), (0, 1), (0, 1), (1, 0)]):
        cache.add(), cache.add()
        # The last has the same lengths in other pages.
        for row in order:
            step(cache, [row], [x[row, None, :, :120] for x in inputs])
    for part in zip(*(x[:, :, 120:].split(1, 2) for x in inputs)):
        for cache in caches:
            cache.extend([0, 1])
            places.append(cache.step.writes(part[0].device))
            found.append(cache.attend(*part))
        assert places[-4] is places[-3] is not places[-1]
    for number, pattern in enumerate(patterns):
        assert_close(torch.cat(found[number::4], 2), fv.attention(*inputs, pattern & fv.Causal())[:, :, 120:])
    held = weakref.ref(places[-1].slots)
    places.clear()
    cache.free(0)
    assert held() is None


@pytest.mark.parametrize("pattern", [fv.Full(), STREAMING, fv.Window(0, 0), fv.Chunks(100), fv.Sinks(70)], ids=repr)
@pytest.mark.parametrize(("batch", "pages"), [(1, None), (3, None), (1, 12), (2, 24)])
def test_single_tokens_of_equally_long_sequences(pattern, batch, pages, monkeypatch):
    """Such steps list no pages. The window goes round its pages, among which unwritten slots hold NaN."""
    inputs, cache, decode, reads = draw(450, batch), fv.PagedCache(pattern, pages=pages), paging.decode, []
    monkeypatch.setattr(paging, "decode", lambda *x: reads.append(1) or decode(*x))
    found = in_chunks(cache, [cache.add() for _ in range(batch)], inputs, [1, 1, 248] + [1] * 200)
    mask, _ = visible(pattern & fv.Causal(), batch, 4, 450, 450, None)
    assert_close(found, dense_attention(*(x.double() for x in inputs), mask)[0].float())
    assert not reads or pattern == fv.Sinks(70)


def test_nan_that_has_left_the_window_is_forgotten():
    inputs, cache = draw(140), fv.PagedCache(STREAMING)
    expected = fv.attention(*inputs, STREAMING & fv.Causal())[:, :, 120:]
    inputs[1][:, :, 10] = inputs[2][:, :, 11] = torch.nan
    assert_close(in_chunks(cache, [cache.add()], inputs, [120] + [1] * 20)[:, :, 120:], expected)


def test_running_out_of_memory_while_growing_loses_nothing(monkeypatch):
    inputs, cache, rearrange = draw(200), fv.PagedCache(layers=2), Pool.rearrange
    cache.extend([sequence := cache.add()], 100)
    for layer in range(2):
        cache.attend(*(x[:, :, :100] for x in inputs), layer)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        once = iter([rearrange])
        patch.setattr(Pool, "rearrange", lambda *x: next(once)(*x))
        cache.extend([sequence], 100)
    cache.extend([sequence], 100)
    for layer in range(2):
        found = cache.attend(*(x[:, :, 100:] for x in inputs), layer)
        assert_close(found, fv.attention(*inputs, fv.Causal())[:, :, 100:])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda cache: fv.PagedCache(fv.bigbird()), "a cache cannot follow it"),
        (lambda cache: fv.PagedCache(fv.Nystrom(8)), "not causal"),
        (lambda cache: fv.PagedCache(dtype="int4"), "dtype must be one of"),
        (lambda cache: fv.PagedCache([None], layers=2), "cannot take a list of 1"),
        (lambda cache: cache.extend([0, 0]), "different sequences"),
        (lambda cache: cache.extend([7]), "no sequence 7"),
        (lambda cache: cache.extend([0], 0), "at least 1"),
        (lambda cache: cache.extend([0], torch.tensor([[0, -1e9]])), "bools, or 0 and 1"),
        (lambda cache: cache.attend(*draw(1)), "call extend"),
        (lambda cache: step(cache, [0], draw(1), layer=1), "no layer 1"),
        (lambda cache: step(cache, [0], draw(1, size=8)), r"holds .* \(2, 16, 16"),
        (lambda cache: cache.static_step([0]).__enter__(), "fixed number of pages"),
        (lambda cache: cache.roll_back(0, 6), "has 5 tokens"),
    ],
)
def test_bad_input_names_its_cause_and_loses_nothing(act, message):
    cache, inputs = fv.PagedCache(), draw(6)
    step(cache, [cache.add()], [x[:, :, :5] for x in inputs])
    with pytest.raises(ValueError, match=message):
        act(cache)
    assert_close(step(cache, [0], [x[:, :, 5:] for x in inputs]), fv.attention(*inputs)[:, :, 5:])


class Operations(RuleBasedStateMachine):
    """Each sequence has a plain copy of its tokens, against which every output is checked."""

    @initialize(method=st.sampled_from([fv.Causal(), fv.Causal() & STREAMING]), pages=st.sampled_from([None, 7, 30]))
    def start(self, method, pages):
        torch.manual_seed(0)
        self.method, self.cache, self.tokens, self.longest = method, fv.PagedCache(method, pages=pages), {}, {}
        self.add()

    def one(self, data):
        return data.draw(st.sampled_from(sorted(self.tokens)))

    @rule()
    def add(self):
        name = self.cache.add()
        self.tokens[name], self.longest[name] = draw(0), 0

    @precondition(lambda self: self.tokens)
    @rule(data=st.data())
    def fork(self, data):
        name = self.cache.fork(source := self.one(data))
        self.tokens[name], self.longest[name] = self.tokens[source], self.longest[source]

    @precondition(lambda self: self.tokens)
    @rule(data=st.data(), length=st.sampled_from([1, 1, 3, 16, 63, 64, 150]), finishes=st.integers(0, 7))
    def append(self, data, length, finishes):
        names = data.draw(st.lists(st.sampled_from(sorted(self.tokens)), min_size=1, max_size=3, unique=True))
        counts = [data.draw(st.sampled_from([length, length, length // 2])) for _ in names]
        try:
            self.cache.extend(names, torch.arange(length) < torch.tensor(counts)[:, None])
        except fv.PoolFull:
            return
        if finishes == 7:
            self.cache.free(self.cache.add())
            return
        found = self.cache.attend(*(inputs := draw(length, batch=len(names))))
        for row, (name, count) in enumerate(zip(names, counts)):
            self.tokens[name] = [torch.cat([x, y[[row], :, :count]], 2) for x, y in zip(self.tokens[name], inputs)]
            self.longest[name] = max(self.longest[name], self.cache.length(name))
            q, k, v = self.tokens[name]
            assert_close(found[[row], :, :count], fv.attention(q[:, :, q.shape[2] - count :], k, v, self.method))

    @precondition(lambda self: self.tokens)
    @rule(data=st.data(), count=st.sampled_from([0, 1, 5, 32, 64, 200]))
    def roll_back(self, data, count):
        length = self.cache.length(name := self.one(data)) - count
        try:
            self.cache.roll_back(name, count)
        except ValueError:
            assert length < 0 or length < self.longest[name] - self.cache.margin
        else:
            self.tokens[name] = [x[:, :, :length] for x in self.tokens[name]]

    @precondition(lambda self: self.tokens)
    @rule(data=st.data())
    def free(self, data):
        self.cache.free(name := self.one(data))
        del self.tokens[name]

    @invariant()
    def every_page_is_counted_once_for_each_holder(self):
        held = [place for sequence in self.cache._sequences.values() for place in sequence.pages.values()]
        assert self.cache._memory.table.users == [
            held.count(place) for place in range(len(self.cache._memory.table.users))
        ]
        assert self.cache.used_pages == len(set(held))
        assert all(self.cache.length(name) == tokens[0].shape[2] for name, tokens in self.tokens.items())


TestOperations = Operations.TestCase
TestOperations.settings = settings(
    max_examples=80, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
