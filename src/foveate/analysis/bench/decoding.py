"""One new token against a paged cache, beside SDPA on a contiguous one."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveate.analysis.bench.extremes import SINKS
from foveate.analysis.bench.floor import Rates
from foveate.analysis.bench.ladder import Draw, Size
from foveate.analysis.bench.race import check_agreement
from foveate.analysis.measuring import median_seconds, medians_in_turns, timed
from foveate.cache import PagedCache
from foveate.cache.table import pages_for
from foveate.kernels import Scoring
from foveate.kernels.paging import PAGE
from foveate.methods.base import Call
from foveate.patterns import Causal
from foveate.planning import Packing

DECODING_SIZES = {"decode-long": Size(1, 32, 8, 131072, 128), "decode-batch": Size(32, 32, 8, 8192, 128)}
WINDOW_SIZE, WINDOW_LENGTHS = Size(1, 32, 8, 0, 128), (2048, 32768)
CHUNK = 8192  # tokens in one step of filling
ROUNDS = 11
INT8_ERROR = 0.05  # of the result's norm

Step = Callable[[], tuple[Tensor, dict[str, float]]]  # decodes the token once, and gives its result and figures


def decode_row(
    name: str, device: torch.device, dtype: torch.dtype, rates: Rates, seed: int | None, length: int | None, peers: bool
) -> dict[str, Any]:
    """The two paged caches and the contiguous one take turns."""
    size = Draw(name, seed).size(DECODING_SIZES[name])
    tokens = _Tokens(size._replace(length=length or size.length), device, dtype)
    steps = {"own": _paged(tokens, None), "int8": _paged(tokens, torch.int8)}
    steps |= {"sdpa": _contiguous(tokens)} if peers else {}
    outs = {storage: step()[0] for storage, step in steps.items()}
    for storage in ("own", "int8"):
        check_agreement([outs.get("sdpa", outs["own"])], [outs[storage]], INT8_ERROR if storage == "int8" else None)
    turns = [[step()[1] for step in steps.values()] for _ in range(ROUNDS)]
    medians = {
        storage: {figure: statistics.median(sample[figure] for sample in samples) for figure in samples[0]}
        for storage, samples in zip(steps, zip(*turns))
    }
    peer_seconds = medians.pop("sdpa")["seconds"] if peers else None
    row: dict[str, Any] = {"row": name, **tokens.size._asdict(), "sdpa_seconds": peer_seconds}
    for storage, figures in medians.items():
        row[storage] = figures | {
            "speedup": peer_seconds and peer_seconds / figures["seconds"],
            "share_of_copy_rate": figures["nbytes"] / figures["seconds"] / rates.bytes_per_second,
        }
    return row


def decode_window(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    """A whole step of one layer. A sample is a page of tokens, so that it includes an eviction."""

    def page_of_tokens(cache: PagedCache, sequences: list[int], tokens: _Tokens) -> None:
        for _ in range(PAGE):
            cache.extend(sequences)
            cache.attend(*tokens.new)

    caches, calls = [PagedCache(SINKS) for _ in WINDOW_LENGTHS], []
    for cache, length in zip(caches, WINDOW_LENGTHS):
        tokens = _Tokens(WINDOW_SIZE._replace(length=length), device, dtype)
        calls.append(partial(page_of_tokens, cache, tokens.fill(cache), tokens))
    return [
        {"method": repr(SINKS), "tokens": length, "seconds": seconds / PAGE, "nbytes": cache.nbytes}
        for length, seconds, cache in zip(WINDOW_LENGTHS, medians_in_turns(calls, device, ROUNDS), caches)
    ]


class _Tokens:
    """Random keys and values that can be made again piece by piece, and the token that follows them."""

    def __init__(self, size: Size, device: torch.device, dtype: torch.dtype) -> None:
        self.size, self.device, (batch, heads, kv_heads, length, features) = size, device, size
        draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
        q, k, v = (draw(batch, count, 1, features) for count in (heads, kv_heads, kv_heads))
        self.new = q, k, v
        self._chunk = draw(2, 1, kv_heads, min(CHUNK, length), features)
        self._shifts = draw(batch, -(-length // CHUNK), 2, 1, kv_heads, 1, features)

    def old(self, sequence: int) -> Iterator[tuple[int, Tensor]]:
        """Where each chunk starts, and its keys and values."""
        for start, shift in zip(range(0, self.size.length - 1, CHUNK), self._shifts[sequence]):
            yield start, self._chunk[:, :, :, : self.size.length - 1 - start] + shift

    def fill(self, cache: PagedCache) -> list[int]:
        """Without attending, since a prefill of these lengths would take minutes."""
        sequences = [cache.add() for _ in range(self.size.batch)]
        for row, sequence in enumerate(sequences):
            for _, (k, v) in self.old(row):
                cache.extend([sequence], k.shape[2])
                cache.store(Call(k, k, v, Packing(), Scoring(1.0), Causal()), 0)
        return sequences


def _paged(tokens: _Tokens, stored: torch.dtype | None) -> Step:
    pages = tokens.size.batch * pages_for(tokens.size.length)
    cache, q = PagedCache(Causal(), dtype=stored, pages=pages), tokens.new[0]
    sequences = tokens.fill(cache)

    def begin() -> None:
        """The indices of pages, which the first layer of a step works out for all."""
        cache.extend(sequences)
        assert cache.step is not None
        cache.step.writes(q.device)
        cache.step.visits(Causal(), q.shape[1], q.device)

    def step() -> tuple[Tensor, dict[str, float]]:
        shared = timed(begin, tokens.device)[1]
        out, seconds = timed(partial(cache.attend, *tokens.new), tokens.device)
        for sequence in sequences:
            cache.roll_back(sequence, 1)
        return out, {"seconds": seconds, "shared_seconds": shared, "nbytes": cache.nbytes}

    return step


def _contiguous(tokens: _Tokens) -> Step:
    """SDPA, with a group's heads as heads or as rows, whichever is faster."""
    (batch, _, kv_heads, length, features), (q, *new) = tokens.size, tokens.new
    k, v = held = q.new_empty(2, batch, kv_heads, length, features)
    held[:, :, :, -1:] = torch.stack(new)
    for sequence in range(batch):
        for start, chunk in tokens.old(sequence):
            held[:, sequence, None, :, start : start + chunk.shape[3]] = chunk
    as_heads = partial(scaled_dot_product_attention, q, k, v, enable_gqa=True)
    as_rows = partial(scaled_dot_product_attention, q.view(batch, kv_heads, -1, features), k, v)
    fastest = min(as_heads, as_rows, key=partial(median_seconds, device=tokens.device))

    def step() -> tuple[Tensor, dict[str, float]]:
        out, seconds = timed(fastest, tokens.device)
        return out.reshape(q.shape), {"seconds": seconds}

    return step
