"""Attention to the means of blocks: the coarse level of a hierarchy."""

import torch
from torch import Tensor

from foveate.methods.base import OPTIONS, Call, Result, only_real
from foveate.methods.opaque import Opaque
from foveate.methods.unpacking import block_means, by_document, segment_means, with_finite_padding
from foveate.patterns import Full
from foveate.planning import Packing
from foveate.planning.counting import count_below, take


class Pooled(Opaque):
    """Softmax attention to the mean key and mean value of each `block` real tokens of a document.

    Args:
        block: How many tokens a summary stands for.
        causal: If true, query `i` sees the complete blocks whose last token is at or before `i`, so the first
            `block - 1` queries get zeros. If not, every query sees every block, a short last one included.
    """

    options = OPTIONS - {"bias"}
    settings = ("block",)

    def __init__(self, block: int, *, causal: bool) -> None:
        super().__init__()
        self.block, self.causal = self._count("block", block), self._flag("causal", causal)

    def extra_repr(self) -> str:
        return f"{self.block}, causal={self.causal}"

    def forward(self, call: Call) -> Result:
        if self.causal:
            return self._attend_to_earlier(call)
        return self.eagerly(call) if call.packing.documents is None else self.opaquely(call)

    def eagerly(self, call: Call) -> Result:
        return by_document(self._attend_to_all, with_finite_padding(call))

    def _attend_to_all(self, call: Call) -> Result:
        slots, key_mask = call.shape.kv_len, call.packing.key_mask
        block = min(self.block, slots)
        if key_mask is None:
            return _attend(call, [block_means(x, block) for x in (call.k, call.v)], Packing())
        start = torch.arange(0, slots, block, device=key_mask.device)[None]
        sizes = (key_mask.sum(1, keepdim=True) - start).clamp(0, block)
        return _attend(call, segment_means([call.k, call.v], key_mask, start, sizes, block), Packing(sizes > 0))

    def _attend_to_earlier(self, call: Call) -> Result:
        """Complete blocks are few however the documents fall, so these stay in place and nothing is read back."""
        numbering, slots, key_mask = call.numbering(), call.shape.kv_len, call.packing.key_mask
        block = min(self.block, slots + 1)
        count, real = slots // block, numbering.real_queries
        # A query has passed its own key, unless that is padding.
        passed = (numbering.queries.position + (1 if real is None else real)).clamp(min=0)
        if count == 0 or (key_mask is None and call.packing.documents is None):
            means = [block_means(x[:, :, : count * block], block) for x in (call.k, call.v)]
            first = torch.zeros_like(passed)
        else:
            closes = numbering.keys.position % block == block - 1
            # The rank of each block's last key, in order. Spare summaries start beyond every key.
            last = numbering.key_rank.where(closes if key_mask is None else closes & key_mask, slots + block)
            last = last.sort().values[:, :count].long()
            means = segment_means([call.k, call.v], key_mask, last - (block - 1), torch.full_like(last, block), block)
            origin = (torch.zeros_like(passed) + numbering.origin).long()
            first = take(count_below(last, slots + block), origin)
        return attend_to_means(call, means, real, first, first + passed // block)


def attend_to_means(call: Call, means: list[Tensor], real: Tensor | None, start: Tensor, stop: Tensor) -> Result:
    """Each real query sees the blocks from its `start` to its `stop`, neither of which ever falls."""
    packing = Packing(key_ranges=torch.stack([start, stop]))
    return _attend(call._replace(q=only_real(call.q, real)), means, packing)


def _attend(call: Call, means: list[Tensor], packing: Packing) -> Result:
    k, v = (x.to(call.q.dtype) for x in means)
    return call._replace(k=k, v=v, packing=packing).softmax(Full())
