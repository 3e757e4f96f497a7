"""Lay ragged runs of tokens out as padded batches: a call's documents, or the segments of a sequence.

Tokens are gathered and never scattered, since a scattered sum takes atomics on a GPU, and differs from run to run.
"""

from collections.abc import Callable
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels.tensors import wide
from foveate.methods.base import Call, Result, is_free_to_read, only_real
from foveate.planning import Packing
from foveate.planning.counting import take

ROWS_FOR_A_CALL = 512  # queries of one head, which take about as long as a call's fixed work


def by_document(function: Callable[[Call], Result], call: Call) -> Result:
    """Run a `function` that knows only key masks, on a few left-padded batches of documents of similar lengths.

    Padding at most doubles the tokens, and repeats a document's first query. A query beyond the number of its
    document's keys may sit at a padded slot, so a `function` that takes such calls must void no query.
    """
    if call.packing.documents is None:
        return function(call)
    return _in_batches(function, call)


def one_by_one(function: Callable[[Call], Result], call: Call) -> Tensor | None:
    """The output of a `function` on a view of each document. None unless they are known to be few enough for that."""
    (batch, heads, q_len, kv_len), (key_mask, documents, query_documents) = call.shape, call.packing[:3]
    if documents is None or query_documents is not None or q_len != kv_len or not is_free_to_read(documents):
        return None
    rows = [row.unique_consecutive(return_counts=True)[1] for row in documents.expand(batch, -1)]
    if sum(map(len, rows)) > 4 + batch * heads * q_len // ROWS_FOR_A_CALL:
        return None

    def views(x: Tensor, dim: int) -> list[Tensor]:
        sequences = x.split(1) if batch > 1 else [x]
        return [view for one, lengths in zip(sequences, rows) for view in one.split(lengths.tolist(), dim)]

    masks = repeat(None) if key_mask is None else views(key_mask.expand(batch, -1), 1)
    parts = zip(*(views(x, 2) for x in call[:3]), masks)
    outs = [function(call._replace(q=q, k=k, v=v, packing=Packing(real)))[0] for q, k, v, real in parts]
    return _as_batch(torch.cat([_as_tokens(out) for out in outs]), batch)


def with_finite_padding(call: Call) -> Call:
    """For methods that void no query: one at a padded slot becomes zero if it holds NaN, to spare the gradients."""
    real = None if call.packing.key_mask is None else call.numbering().real_queries
    if real is None:
        return call
    finite = call.q.detach().sum((1, 3), dtype=wide(call.q.dtype)).isfinite()
    return call._replace(q=only_real(call.q, real | finite))


def real_tokens(
    inputs: list[Tensor], key_mask: Tensor | None, ranks: Tensor, wanted: Tensor | None = None
) -> list[Tensor]:
    """Each input's real tokens of these `(batch or 1, count)` ranks; zeros for any missing or not `wanted`."""
    length = inputs[0].shape[2]
    slots, found = ranks % length, ranks < length
    if key_mask is not None:
        slots = take(key_mask.argsort(dim=1, descending=True, stable=True), slots)
        found = found & take(key_mask, slots)
    found = found if wanted is None else found & wanted
    return [only_real(tokens_at(x, slots), found) for x in inputs]


def tokens_at(x: Tensor, slots: Tensor) -> Tensor:
    """`x[b, :, slots[b]]`, for `(batch or 1, count)` slots. Whole rows are the fastest to gather."""
    batch, heads, length = x.shape[:3]
    if x.stride(1) < x.stride(2):
        rows = slots + length * torch.arange(batch, device=x.device)[:, None]
        return _as_batch(_as_tokens(x).index_select(0, rows.flatten()), batch)
    rows = slots[:, None] + length * torch.arange(batch * heads, device=x.device).view(batch, heads, 1)
    return x.flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def segment_means(
    inputs: list[Tensor], key_mask: Tensor | None, start: Tensor, sizes: Tensor, widest: int
) -> list[Tensor]:
    """The wide means of `sizes` real tokens from each rank in `start`; both are `(batch or 1, segments)`."""
    places, sizes = torch.arange(widest, device=start.device), sizes[..., None]
    tokens = real_tokens(inputs, key_mask, (start[..., None] + places).flatten(1), (places < sizes).flatten(1))
    return [x.unflatten(2, (-1, widest)).sum(3, dtype=wide(x.dtype)) / sizes[:, None].clamp(min=1) for x in tokens]


def block_means(x: Tensor, block: int) -> Tensor:
    """The same without a copy, where no token is padded. The last block may be short."""
    rest, dtype = x.shape[2] % block, wide(x.dtype)
    if rest == 0:
        return x.unflatten(2, (-1, block)).mean(3, dtype=dtype)
    whole, last = x.split([x.shape[2] - rest, rest], 2)
    return torch.cat([block_means(whole, block), last.mean(2, keepdim=True, dtype=dtype)], 2)


class _Layout(NamedTuple):
    """The queries or the keys of one batch of documents."""

    indices: Tensor  # (documents, width) into the flat `batch * length` tokens
    filled: Tensor  # (documents, width) False at the padding that the layout adds
    is_ragged: bool  # whether it adds any

    @staticmethod
    def of(stops: Tensor, lengths: Tensor, shortest: int, longest: int) -> "_Layout":
        width, lengths = max(longest, 1), lengths[:, None]
        back = torch.arange(width, 0, -1, device=stops.device)
        return _Layout(stops[:, None] - back.minimum(lengths.clamp(min=1)), back <= lengths, shortest < width)


def _in_batches(function: Callable[[Call], Result], call: Call) -> Result:
    (batch, _, q_len, kv_len), key_mask, seed = call.shape, call.packing.key_mask, call.scoring.seed
    queries, keys = _layouts(call)
    inputs, results = zip(_laid_out(call.q, queries), _laid_out(call.k, keys), _laid_out(call.v, keys)), []
    for number, ((q, k, v), layout) in enumerate(zip(inputs, keys)):
        real = layout.filled if layout.is_ragged else None
        if key_mask is not None:
            real = layout.filled & key_mask.expand(batch, kv_len).take(layout.indices)
        # With one seed, every batch would drop the same pairs.
        scoring = call.scoring if seed is None else call.scoring._replace(seed=seed ^ number)
        results.append(function(call._replace(q=q, k=k, v=v, packing=Packing(real), scoring=scoring)))

    rows = torch.cat([layout.indices.where(layout.filled, batch * q_len).flatten() for layout in queries])
    places = rows.argsort()[: batch * q_len]

    def repacked(parts: list[Tensor]) -> Tensor:
        return _as_batch(torch.cat([_as_tokens(part) for part in parts]).index_select(0, places), batch)

    out = repacked([out for out, _ in results])
    return out, repacked([lse for _, lse in results if lse is not None]) if call.needs_lse else None


def _layouts(call: Call) -> list[list[_Layout]]:
    """The queries' and the keys'. Documents share a batch if both of their lengths round up to the same power of 2."""
    batch, _, q_len, kv_len = call.shape
    # Without the key mask, positions count slots.
    numbering = call._replace(packing=call.packing._replace(key_mask=None)).numbering()
    position, length = (x.expand(batch, q_len) for x in (numbering.queries.position, numbering.queries.length))
    last_rows = (position == length - 1).flatten().nonzero()[:, 0]
    key_stops = numbering.origin + length + kv_len * torch.arange(batch, device=length.device)[:, None]
    stops = torch.stack([last_rows + 1, key_stops.take(last_rows)])
    lengths = torch.stack([last_rows.diff(prepend=last_rows.new_full((1,), -1)), length.take(last_rows)])

    octaves = lengths.clamp(min=1).float().log2().ceil()
    kinds, order = (32 * octaves[0] + octaves[1]).sort(stable=True)
    counts = kinds.unique_consecutive(return_counts=True)[1].tolist()
    stops, lengths = stops[:, order], lengths[:, order]
    extremes = torch.stack([torch.stack(part.aminmax(dim=1), 1) for part in lengths.split(counts, 1)], 1).tolist()
    return [
        [_Layout.of(stop, size, *extreme) for stop, size, extreme in zip(ends.split(counts), sizes.split(counts), side)]
        for ends, sizes, side in zip(stops, lengths, extremes)
    ]


def _laid_out(x: Tensor, layouts: list[_Layout]) -> list[Tensor]:
    # One gather for all batches, since the gradient of each gather is as large as `x`.
    indices = [layout.indices.flatten() for layout in layouts]
    parts = _as_tokens(x).index_select(0, torch.cat(indices)).split([len(index) for index in indices])
    return [_as_batch(part, len(layout.indices)) for part, layout in zip(parts, layouts)]


def _as_tokens(x: Tensor) -> Tensor:
    """`(batch, heads, length, ...)` as `(batch * length, heads, ...)`."""
    return x.transpose(1, 2).flatten(0, 1)


def _as_batch(tokens: Tensor, batch: int) -> Tensor:
    return tokens.unflatten(0, (batch, -1)).transpose(1, 2)
