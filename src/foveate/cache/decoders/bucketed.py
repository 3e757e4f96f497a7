"""`LSH` and `Routing` note each key's buckets once, and then read only the keys that a query sees."""

from functools import reduce

import torch
from torch import Tensor

from foveate.cache.decoders.base import Choices, Decoder
from foveate.cache.reading import Reading
from foveate.cache.seeing import packed, positions_in
from foveate.kernels.paging import PAGE
from foveate.methods.base import Result
from foveate.methods.bucketed import Bucketed


class BucketDecoder(Decoder):
    """Its notes of a page are `(PAGE, rounds)` buckets."""

    method: Bucketed

    def follow(self, reading: Reading) -> None:
        writes = reading.step.writes(reading.call.k.device)
        buckets = self.method.buckets_of(reading.call.k).permute(2, 1, 3, 0).flatten(1, 2)
        buckets = buckets if writes.tokens is None else buckets.index_select(1, writes.tokens)
        notes = reading.pool.notes(self, buckets[:, :, None].expand(-1, -1, PAGE, -1))
        notes.flatten(1, 2).index_copy_(1, writes.slots, buckets)

    def decode(self, reading: Reading) -> Result:
        choices, q = Choices.of(reading), reading.call.q
        keys = choices.gather(reading.pool.extras[self]).flatten(2, 3).permute(3, 0, 1, 2).contiguous()
        queries = self.method.buckets_of(q).unflatten(2, (keys.shape[2], -1))
        is_earlier = positions_in(choices.numbers) <= choices.positions

        def seen(queries: Tensor, keys: Tensor) -> Tensor:
            # Slots before a sequence's first page may match, but are counted last, and stay hidden.
            matches = (queries[..., None] == keys[:, :, None, None]).flatten(1, 2) & is_earlier
            counts = matches.cumsum(3, dtype=torch.int32)
            return matches & (counts > counts[..., -1:] - self.method.window)

        return reading.visit(choices.only(packed(reduce(torch.logical_or, map(seen, queries, keys)))))
