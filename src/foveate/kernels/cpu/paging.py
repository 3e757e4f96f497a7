"""Attention to pages with PyTorch's operations."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from foveate.kernels.cpu import fused
from foveate.kernels.cpu.page_reads import Gather, Limits, Scratch, View, distances_of, reads_of
from foveate.kernels.paging import PAGE, Pages, Visits
from foveate.kernels.scoring import Bias, Scoring, capped
from foveate.kernels.tensors import wide

# In bytes of keys and values as they are multiplied.
LEAST = 2**20  # to copy so many costs about as much as one more read
PIECE = 2**21  # for each thread: a copy that is still in the cache when it is read
INT8_PIECE = 2**22  # each takes more calls
DEVICE_PIECE = 2**26  # elsewhere, launches cost more than misses


def read(pool: Pages, pages: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The `(batch, kv_heads, count * PAGE, size)` keys and values of `(batch, count)` pages."""

    def take(x: Tensor, per: int, scratch: Scratch) -> Tensor:
        return x.index_select(1, pages.flatten()).view(len(x), len(pages), -1, x.shape[-1]).transpose(0, 1)

    k, v, scales = _keys_and_values(pool, take, dtype if pool.token_scales is None else wide(dtype), Scratch())
    if scales is not None:
        k, v = k.mul_(scales[..., :1]), v.mul_(scales[..., 1:])
    return k.to(dtype), v.to(dtype)


def decode(q: Tensor, pool: Pages, visits: Visits, scoring: Scoring) -> tuple[Tensor, Tensor]:
    (batch, heads, q_len, size), is_fused = q.shape, pool.token_scales is None and fused.serves(q, pool.values, scoring)
    form = pool.keys.shape, pool.values.shape[3], pool.keys.dtype, heads * q_len, q.dtype
    limits = _limits(*form, is_fused, torch.get_num_threads() if q.is_cpu else 0)
    if (found := visits.derived.get(limits)) is None:
        found = visits.derived[limits] = reads_of(visits, limits)
    (reads, owners, empty), scratch = found, Scratch()

    # The heads of a group and their tokens are the rows of one read.
    rows = q.reshape(batch, limits.kv_heads, limits.rows, size).to(dtype=limits.dtype)
    rows = rows if owners is None else rows.index_select(0, owners)
    masks = (x.mask for x in reads) if scoring.bias is None else _biased_masks(reads, scoring.bias, visits, limits)
    if len(reads) == 1:
        out, lse = _attend(rows, reads[0], next(masks), pool, scoring, is_fused, scratch)
    else:
        parts = zip(rows.split([len(x.owners) for x in reads]), reads, masks)
        out, lse = map(torch.cat, zip(*(_attend(*part, pool, scoring, is_fused, scratch) for part in parts)))
    if empty is not None:
        out, lse = out.masked_fill_(empty[..., None], 0), lse.masked_fill_(empty, -torch.inf)
    if owners is not None or scoring.sink_logits is not None:
        out, lse = _merged(out, lse, owners, batch, scoring.sink_logits)
    return out.reshape(batch, heads, q_len, -1).to(dtype=q.dtype), lse.reshape(batch, heads, q_len)


def _limits(
    shape: torch.Size, value_size: int, stored: torch.dtype, rows: int, dtype: torch.dtype, is_fused: bool, threads: int
) -> Limits:
    (kv_heads, pages, _, size), unit = shape, PAGE if stored == torch.int8 else 1
    dtype = dtype if is_fused and stored == dtype and fused.has_matrix_unit(dtype) else wide(dtype)
    slot, rows = kv_heads * (size + value_size) * dtype.itemsize, rows // kv_heads
    # Every piece leaves a result, and those should be small beside the pieces.
    piece = max(((INT8_PIECE if stored == torch.int8 else PIECE) * threads or DEVICE_PIECE) // slot, 16 * rows, unit)
    most = piece if stored != dtype else pages * PAGE if is_fused else 16 * piece
    return Limits(kv_heads, rows, pages * PAGE, dtype, unit, LEAST // slot, piece, most, threads * is_fused)


def _biased_masks(reads: list[View | Gather], bias: Bias, visits: Visits, limits: Limits) -> Iterator[Tensor]:
    """Each read's mask plus its bias, `(tiles, kv_heads, rows, width)`."""
    values, queries, keys = bias
    assert queries is not None and keys is not None
    has_slopes, key = values.ndim == 1, (limits, values.shape[1:], queries, keys)
    if key not in visits.derived:
        distances = (distances_of(read, queries, keys) for read in reads)
        visits.derived[key] = [
            x.abs_().neg_().to(values.dtype) if has_slopes else x.clamp_(0, values.shape[1] - 1) for x in distances
        ]
    if not has_slopes:
        values = values.clamp(min=torch.finfo(values.dtype).min)  # or a tile of -inf would pass for an lse of 0
    values = values.view(limits.kv_heads, len(values) // limits.kv_heads, 1, -1)
    for read, pairs in zip(reads, visits.derived[key]):
        shape = len(pairs), *values.shape[:2], pairs.shape[3], -1
        mask = (values * pairs if has_slopes else values.expand(shape).gather(4, pairs.expand(shape))).flatten(2, 3)
        yield mask if read.mask is None else mask.add_(read.mask)


def _attend(
    q: Tensor, read: View | Gather, mask: Tensor | None, pool: Pages, scoring: Scoring, is_fused: bool, scratch: Scratch
) -> tuple[Tensor, Tensor]:
    """A row with no key may give anything."""
    k, v, scales = _keys_and_values(pool, read.take, q.dtype, scratch)
    if is_fused:
        return fused.attend(q, k, v, mask, None, scoring.scale)
    scores = q * scoring.scale @ k.mT
    # There are far fewer scores and weights to scale than features.
    scores = capped(scores if scales is None else scores.mul_(scales[:, :, None, :, 0]), scoring.softcap)
    if mask is not None:
        scores += mask
    weights = scores.softmax(3)
    if scoring.bias is not None:
        torch.threshold_(weights, torch.finfo(q.dtype).tiny * 2**26, 0)  # products would crawl on subnormal weights
    lse = scores.amax(3) - weights.amax(3).log_()
    return (weights if scales is None else weights.mul_(scales[:, :, None, :, 1])) @ v, lse


def _keys_and_values(
    pool: Pages, take: Callable[[Tensor, int, Scratch], Tensor], dtype: torch.dtype, scratch: Scratch
) -> tuple[Tensor, Tensor, Tensor | None]:
    """In int8, still to be multiplied by the tokens' scales, which come third."""

    def taken(x: Tensor, per: int = 1) -> Tensor:
        found = take(x, per, scratch)
        return found if x.dtype == dtype else scratch.of(x, found.shape, dtype).copy_(found)

    k, v = taken(pool.keys), taken(pool.values)
    if pool.channel_scales is None or pool.token_scales is None:
        return k, v, None
    channels = taken(pool.channel_scales, PAGE)
    k.unflatten(2, (channels.shape[2], -1)).mul_(channels.unsqueeze(3))
    return k, v, taken(pool.token_scales)


def _merged(
    outs: Tensor, lses: Tensor, owners: Tensor | None, batch: int, sink_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    """From the results of tiles to those of their sequences."""
    shape = batch, *lses.shape[1:]
    owners = torch.arange(batch, device=lses.device) if owners is None else owners
    sinks = lses.new_full(shape, -torch.inf)
    if sink_logits is not None:
        sinks.view(batch, len(sink_logits), -1).copy_(sink_logits[:, None])
    peak = sinks.clamp(min=torch.finfo(lses.dtype).min)
    peak.scatter_reduce_(0, owners.view(-1, 1, 1).expand_as(lses), lses, "amax")
    weights = lses.sub_(peak.index_select(0, owners)).exp_()
    mass = sinks.sub_(peak).exp_().index_add_(0, owners, weights)
    out = lses.new_zeros(*shape, outs.shape[3]).index_add_(0, owners, outs * weights.unsqueeze(3))
    # The largest weight is 1, so only a row with no key has less mass.
    return out.div_(mass.clamp(min=1).unsqueeze(3)), mass.log_().add_(peak)
