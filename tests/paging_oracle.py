"""Drawn pools of pages, and attention to them as its definition states it."""

import random
from typing import NamedTuple

import torch
from checks import assert_as_accurate
from oracle import dense_attention

from foveate import kernels
from foveate.kernels.paging import PAGE, Pages, Visits
from foveate.kernels.scoring import Bias, Scoring

LAYOUTS = ("runs", "ring", "shared", "scattered", "by head")
SIGHTS = ("causal", "window", "strided", "random", "none")


class Decoding(NamedTuple):
    """One call. Each slot that no query sees holds NaN, and so do the scales of each such slot or page."""

    lengths: tuple[int, ...] = (200,)  # the tokens of each sequence, its queries included
    heads: int = 4
    kv_heads: int = 2
    q_len: int = 1
    size: int = 16
    value_size: int = 16
    layout: str = "runs"  # where the pages lie
    sight: str = "causal"  # which slots the queries see
    word_heads: int = 1  # or `heads` or `kv_heads`. Those after the first see less.
    padded: bool = False  # some queries see nothing
    dtype: torch.dtype = torch.float32
    storage: torch.dtype | None = None
    softcap: float | None = None
    sinks: bool = False
    bias: str | None = None  # "slopes" or "table"
    seed: int = 0

    def inputs(self, device="cpu"):
        """The arguments of `Pager.decode`."""
        generator, draw = torch.Generator().manual_seed(self.seed), random.Random(self.seed)
        (pages, capacity), seen = self._pages(draw), self._seen(generator)
        # Visits come in any order.
        order = torch.arange(pages.shape[2])
        if self.layout in ("scattered", "by head"):
            order = torch.randperm(pages.shape[2], generator=generator)
            pages, seen = pages[..., order], seen[:, :, :, order]
        is_seen = torch.zeros(self.kv_heads, capacity, PAGE, dtype=torch.bool)
        by_kv_head = seen.expand(-1, self.heads if seen.shape[1] == 1 else -1, -1, -1, -1)
        for own_pages, own in zip(pages.expand(-1, self.kv_heads, -1), by_kv_head.unflatten(1, (self.kv_heads, -1))):
            is_seen.index_put_((torch.arange(self.kv_heads)[:, None], own_pages), own.any(1).any(1), accumulate=True)

        q = torch.randn(len(pages), self.q_len, self.heads, self.size, generator=generator).transpose(1, 2)
        words = (seen * (1 << torch.arange(PAGE))).sum(4)
        sink_logits = torch.randn(self.heads, generator=generator).to(torch.promote_types(self.dtype, torch.float32))
        pool = Pages(*(x.to(device) for x in self._pool(is_seen, generator)))
        bias = self.bias and Bias(*(x.to(device) for x in self._bias(order, sink_logits.dtype, generator)))
        return (
            q.to(device, self.dtype),
            pool,
            Visits(pages.to(device, torch.int32).contiguous(), words.to(device).contiguous(), {}),
            Scoring(
                0.9 * self.size**-0.5, self.softcap, 0.0, sink_logits.to(device) if self.sinks else None, None, bias
            ),
        )

    def _bias(self, order, dtype, generator):
        """Codes beyond float32's integers, with a gap after the first visit as if pages had been evicted there."""
        lengths, radius = torch.tensor(self.lengths)[:, None], 90 * (self.bias == "table")
        keys = (order - len(order) + (lengths + PAGE - 1) // PAGE - 2 * (order == 0)) * PAGE
        queries = lengths - self.q_len + torch.arange(self.q_len) - radius
        values = torch.randn(self.heads, 2 * radius + 1, generator=generator, dtype=dtype)
        return values if radius else values[:, 0].abs() ** 3 / 20, (queries + 2**26).int(), (keys + 2**26).int()

    def _pages(self, draw):
        """Each sequence's, last in its row, and the size of the pool."""
        counts = [-(-length // PAGE) for length in self.lengths]
        width = max(*counts, 1)
        capacity, rows = len(counts) * (width + 1), []
        for sequence, count in enumerate(counts):
            first, turn = sequence * (width + 1), draw.randrange(count + 1)
            planes = {
                "runs": [range(first, first + count)],
                "ring": [[first + (number + turn) % (count + 1) for number in range(count)]],
                "shared": [[number + first * (number >= min(counts) - 1) for number in range(count)]],
                "scattered": [draw.sample(range(capacity), count)],
                "by head": [draw.sample(range(capacity), count) for _ in range(self.kv_heads)],
            }[self.layout]
            rows.append([[0] * (width - count) + list(plane) for plane in planes])
        return torch.tensor(rows), capacity

    def _seen(self, generator):
        """`(batch, word_heads, q_len, visits, PAGE)` bools."""
        lengths = torch.tensor(self.lengths)[:, None, None, None]
        counts = (lengths + PAGE - 1) // PAGE
        width = max(int(counts.max()), 1)
        i, j = lengths - self.q_len + torch.arange(self.q_len)[:, None], torch.arange(width * PAGE)
        j, head = j - (width - counts) * PAGE, torch.arange(self.word_heads)[:, None, None]
        shape = len(lengths), self.word_heads, self.q_len, width * PAGE
        seen = {
            "causal": j >= 0,
            "window": (j < 4) | (i - j < max(self.lengths) // 2),
            "strided": ((i - j) % 50 == 0) | (i - j < 20),
            "random": torch.rand(shape, generator=generator) < 0.5,
            "none": j < 0,
        }[self.sight]
        seen = seen & (j >= 37 * head) & (j <= i)
        if self.padded:
            seen = seen & (torch.rand(len(lengths), 1, self.q_len, 1, generator=generator) < 0.6)
        return seen.unflatten(3, (width, PAGE))

    def _pool(self, is_seen, generator):
        k, v = (torch.randn(*is_seen.shape, size, generator=generator) for size in (self.size, self.value_size))
        if self.storage != torch.int8:
            return [x.where(is_seen[..., None], torch.nan).to(self.storage or self.dtype) for x in (k, v)]
        channels = torch.rand(*is_seen.shape[:2], self.size, generator=generator) + 0.5
        tokens = (torch.rand(*is_seen.shape, 2, generator=generator) + 0.5) / 40
        scales = channels.where(is_seen.any(2, keepdim=True), torch.nan), tokens.where(is_seen[..., None], torch.nan)
        return [(x * 40).clamp(-127, 127).to(torch.int8) for x in (k, v)] + [x.bfloat16() for x in scales]


def drawn(seed, longest=700, sizes=(8, 16, 24)):
    draw = random.Random(seed)
    kv_heads, size = draw.randint(1, 3), draw.choice(sizes)
    heads = kv_heads * draw.choice([1, 2, 3])
    lengths = [draw.choice([draw.randint(0, longest), draw.randint(1, 3) * PAGE + draw.randint(-1, 1)]) for _ in "abcd"]
    return Decoding(
        tuple(draw.choice([lengths, lengths, lengths[:1] * 4])[: draw.randint(1, 4)]),
        heads,
        kv_heads,
        q_len=draw.choice([1, 1, 1, 2, 5, 16]),
        size=size,
        value_size=draw.choice([size, size, *sizes]),
        layout=draw.choice(LAYOUTS),
        sight=draw.choices(SIGHTS, [6, 6, 3, 3, 1])[0],
        word_heads=draw.choice([1, 1, 1, kv_heads, heads]),
        padded=draw.random() < 0.25,
        dtype=draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
        storage=draw.choice([None, None, None, torch.int8, torch.int8, torch.bfloat16, torch.float32]),
        softcap=draw.choice([None, None, None, 1.5]),
        sinks=draw.random() < 0.3,
        bias=draw.choice([None, None, "slopes", "table"]),
        seed=seed,
    )


def formula(q, pool, visits, scoring, dtype=torch.float64):
    """The output and lse, computed on the CPU in that dtype."""
    k, v = pool.keys.cpu().double(), pool.values.cpu().double()
    if pool.token_scales is not None:
        channels, tokens = pool.channel_scales.cpu().double(), pool.token_scales.cpu().double()
        k, v = k * channels[:, :, None] * tokens[..., :1], v * tokens[..., 1:]
    heads, pages = torch.arange(len(k))[:, None], visits.pages.cpu().long()
    # A NaN that a query does see would now give another result than the kernel's.
    k, v = (x[heads, pages].flatten(2, 3).nan_to_num().to(dtype) for x in (k, v))
    mask = (visits.words.cpu()[..., None] >> torch.arange(PAGE) & 1).flatten(3).bool()
    mask = mask.repeat_interleave(q.shape[1] // mask.shape[1], 1)
    sink_logits = None if scoring.sink_logits is None else scoring.sink_logits.cpu()
    bias = 0.0
    if scoring.bias is not None:
        values, queries, keys = (x.cpu() for x in scoring.bias)
        distances = (keys[..., None] + torch.arange(PAGE)).flatten(1)[:, None] - queries[..., None]
        if values.ndim == 1:
            bias = (-values.double()[:, None, None] * distances[:, None].abs()).to(dtype)
        else:
            bias = values[:, distances.clamp(0, values.shape[1] - 1)].transpose(0, 1).to(dtype)
    return dense_attention(q.to("cpu", dtype), k, v, mask, scoring.scale, scoring.softcap, sink_logits, bias=bias)


def check_decoding(case, device="cpu", decode=None):
    """Check two layers of a step, which share what the back end derives."""
    q, pool, visits, scoring = case.inputs(device)
    for layer in (q, -q):
        found = (decode or kernels.pager_for(q.device).decode)(layer, pool, visits, scoring)
        assert [x.dtype for x in found] == [q.dtype, torch.promote_types(q.dtype, torch.float32)]
        plain, exact = (formula(layer, pool, visits, scoring, dtype) for dtype in (q.dtype, torch.float64))
        for name, *versions in zip(("out", "lse"), found, plain, exact):
            assert_as_accurate(*versions, name)
