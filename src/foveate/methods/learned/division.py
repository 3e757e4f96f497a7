"""A call's documents, divided into blocks of real tokens."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.methods.base import Call
from foveate.planning import TILE, Packing
from foveate.planning.counting import count_below, take


class Division(NamedTuple):
    """A batch axis may be 1. Keys are named by their rank, which is the number of real keys before them."""

    block: int
    causal: bool
    order: Tensor  # (batch, kv_len) the slot of each rank, then those of the padding
    real_keys: Tensor  # (batch, 1) how many there are
    # The blocks that some query may choose, in order. Spare ones follow, with no keys.
    starts: Tensor  # (batch, blocks)
    sizes: Tensor  # (batch, blocks)
    # For each query. Within a document, blocks are numbered from 0.
    first: Tensor  # (batch, q_len) the place of its document's block 0 in `starts`
    own: Tensor  # (batch, q_len) the number of its own block, which is 0 for a query ahead of the first key
    reach: Tensor  # (batch, q_len) it may choose the other blocks whose numbers are below this
    near: Tensor  # (2, batch, q_len) the range of keys that it sees in its own block
    real_queries: Tensor | None  # (batch, q_len)

    @staticmethod
    def of(call: Call, block: int, causal: bool) -> "Division":
        numbering, (_, _, q_len, kv_len), key_mask = call.numbering(), call.shape, call.packing.key_mask
        queries, keys, block = numbering.queries, numbering.keys, min(block, kv_len)
        order, real_keys = keys.index, keys.length[:, :1].new_full((1, 1), kv_len)
        # No query chooses the only block of a document or, when causal, the last. So short documents add none.
        sizes = (keys.length - keys.position).clamp(max=block)
        opens = (keys.position % block == 0) & (keys.length > (keys.position + block if causal else block))
        if key_mask is not None:
            order, real_keys = key_mask.argsort(dim=1, descending=True, stable=True), key_mask.sum(1, keepdim=True)
            opens &= key_mask
        count = -(-kv_len // block) if causal or call.packing.documents is None else 2 * kv_len // block
        starts, slots = numbering.key_rank.where(opens, kv_len).long().topk(min(count, kv_len), largest=False)

        position, length, origin = queries.position.long(), queries.length, numbering.origin
        own = position.clamp(min=0) // block
        stop = (position + 1).clamp(min=0) if causal else (own + 1) * block
        near = torch.stack([own * block, stop]).minimum(length) + origin
        reach = own if causal else -(-length.expand(-1, q_len) // block)
        if numbering.real_queries is not None:
            reach = reach * numbering.real_queries
        first = take(count_below(starts, kv_len), torch.zeros_like(own) + origin)
        sizes = take(sizes, slots) * (starts < kv_len)
        return Division(
            block, causal, order.int(), real_keys, starts, sizes, first, own, reach, near, numbering.real_queries
        )

    def columns(self) -> Tensor:
        """`(batch, kv_len + TILE)`: `order` with the last real key repeated, so that no visit loads padding."""
        ranks = torch.arange(self.order.shape[1] + TILE, device=self.order.device)
        return take(self.order, ranks.minimum(self.real_keys - 1).clamp_(min=0))

    def own_blocks(self, key_mask: Tensor | None) -> Packing:
        """The packing that keeps each query to its own block."""
        if key_mask is None:
            return Packing(key_ranges=self.near)
        slots = pad(self.order, (0, 1))
        edges = [take(slots, ranks).where(ranks < self.real_keys, key_mask.shape[1]) for ranks in self.near]
        return Packing(key_mask, key_ranges=torch.stack(edges))


def largest(x: Tensor, bound: int) -> int:
    """The largest of `x` where reading it is free, and elsewhere a `bound` on it."""
    return min(int(x.max()), bound) if x.is_cpu else bound


def bit_masks(start: Tensor, stop: Tensor) -> Tensor:
    """The `bits` of a listed pass, from the `(..., TILE)` range of a visit's columns that each row sees."""
    halves = torch.arange(0, TILE, 32, device=stop.device)[:, None]
    low, high = (1 << (x[..., None, :].long() - halves).clamp_(0, 32) for x in (start, stop))
    return (high - low).int().reshape(-1, 2, TILE)
