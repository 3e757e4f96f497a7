"""One layer's pages of keys and values."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from foveate.kernels.paging import MOST_QUERIES, PAGE, Pages
from foveate.kernels.tensors import wide

MEMORY = 0.9  # a new page's channel scales are at least this share of the page's before


class Writes(NamedTuple):
    """Where a step's tokens go. Tensors are int64 and, but for the last, have an entry for each token that is kept."""

    tokens: Tensor | None  # among the step's `batch * length`, unless all are kept
    slots: Tensor  # among the pool's `pages * PAGE`
    opens: Tensor  # 1 if its page is new
    latest: Tensor  # (batch,) each sequence's last page before the step, or -1


class Pool:
    @torch.inference_mode(False)
    def __init__(self, capacity: int, k: Tensor, v: Tensor, dtype: torch.dtype | None) -> None:
        """For keys and values like `k` and `v`, stored in `dtype` or their own."""
        shape, self.form = (k.shape[1], capacity), form_of(k, v)
        tensors = [x.new_empty(*shape, PAGE, x.shape[3], dtype=dtype or x.dtype) for x in (k, v)]
        if dtype == torch.int8:
            tensors += [k.new_empty(*shape, *rest, dtype=torch.bfloat16) for rest in ([k.shape[3]], [PAGE, 2])]
        self.pages = Pages(*tensors)
        self.extras: dict[Hashable, Tensor] = {}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy that is made in inference mode must be written to outside it as well."""
        vars(self).update(tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, state))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._tensors())

    @torch.inference_mode(False)
    def notes(self, owner: Hashable, like: Tensor) -> Tensor:
        """Its `(kv_heads, pages, ...)` notes, which move with their pages. They start unwritten, as those do."""
        if owner not in self.extras:
            self.extras[owner] = like.new_empty(*self.pages.keys.shape[:2], *like.shape[2:])
        return self.extras[owner]

    def write(self, k: Tensor, v: Tensor, writes: Writes) -> None:
        keys, values, channel_scales, token_scales = self.pages
        batch, length = len(k), k.shape[2]
        if k.is_cuda and channel_scales is not None and length <= MOST_QUERIES:
            from foveate.kernels.triton.storing import store

            return store(k, v, self.pages, writes, MEMORY)
        k, v = (x.transpose(0, 1).flatten(1, 2) for x in (k, v))
        if writes.tokens is not None:
            k, v = k.index_select(1, writes.tokens), v.index_select(1, writes.tokens)
        if channel_scales is not None and token_scales is not None:
            rows = (torch.arange(batch * length, device=k.device) if writes.tokens is None else writes.tokens) // length
            k, key_scales = _quantised(k.to(wide(k.dtype)) / _channel_scales(k, rows, channel_scales, writes))
            v, value_scales = _quantised(v.to(wide(v.dtype)))
            token_scales.flatten(1, 2).index_copy_(1, writes.slots, torch.cat([key_scales, value_scales], 2))
        keys.flatten(1, 2).index_copy_(1, writes.slots, k.to(keys.dtype))
        values.flatten(1, 2).index_copy_(1, writes.slots, v.to(values.dtype))

    def recalibrate(self, k: Tensor, places: list[int]) -> None:
        """Widen the channel scales of one page for each row of `k`, and quantise that page's keys again.

        A text's first token is a sink, whose channels tell nothing of the others', so a page that it opened alone is
        revised for the next few.
        """
        keys, _, channel_scales, token_scales = self.pages
        assert channel_scales is not None and token_scales is not None
        before, sizes = channel_scales[:, places], k.abs().nan_to_num_(0, 0).amax(2).transpose(0, 1)
        channel_scales[:, places] = after = _floored(sizes.float().maximum(before))
        exact = keys[:, places] * token_scales[:, places, :, :1].float() * (before.float() / after)[:, :, None]
        whole, token_scales[:, places, :, :1] = _quantised(exact)
        keys[:, places] = whole.to(keys.dtype)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        places = torch.tensor([sources, targets], device=self.pages.keys.device)
        for x in self._tensors():
            x.index_copy_(1, places[1], x.index_select(1, places[0]))

    @torch.inference_mode(False)
    def rearrange(self, sources: list[int]) -> None:
        """Replace the pool by one with these pages. A source of -1 leaves a page unwritten."""
        places = torch.tensor(sources, dtype=torch.int64, device=self.pages.keys.device).clamp_(min=0)

        def moved(x: Tensor) -> Tensor:
            return x.index_select(1, places) if x.shape[1] else x.new_empty(len(x), len(sources), *x.shape[2:])

        self.pages = Pages(*(moved(x) for x in self.pages if x is not None))
        self.extras = {name: moved(x) for name, x in self.extras.items()}

    def _tensors(self) -> list[Tensor]:
        return [x for x in (*self.pages, *self.extras.values()) if x is not None]


def form_of(k: Tensor, v: Tensor) -> tuple[int, int, int, torch.dtype, torch.device]:
    return k.shape[1], k.shape[3], v.shape[3], k.dtype, k.device


def _channel_scales(k: Tensor, rows: Tensor, scales: Tensor, writes: Writes) -> Tensor:
    """Each token's, which it shares with its page.

    A few channels of keys are far larger than the rest, and stay so from token to token. So a page takes the channels'
    sizes from what is known when it opens, and keeps them. A token that exceeds them only gets a larger scale itself.
    """
    pages = writes.slots // PAGE
    if k.is_cpu and not writes.opens.any():
        return scales.index_select(1, pages)
    sizes = k.new_zeros(len(k), len(writes.latest), k.shape[2])
    sizes.scatter_reduce_(1, rows[:, None].expand_as(k), k.abs().nan_to_num_(0, 0), "amax")
    before = scales.index_select(1, writes.latest.clamp(min=0)).where(writes.latest[:, None] >= 0, 0)
    sizes = _floored(sizes.float().maximum(before * MEMORY))
    found = sizes.index_select(1, rows).where(writes.opens[:, None] > 0, scales.index_select(1, pages))
    scales.index_copy_(1, pages, found)
    return found


def _floored(sizes: Tensor) -> Tensor:
    """At the median, since a few tokens may be near zero in any channel."""
    return sizes.maximum(sizes.sort().values[..., sizes.shape[2] // 2, None]).clamp_(min=1e-20).to(torch.bfloat16)


def _quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    # 126, since the scale may be rounded down.
    scales = (x.abs().amax(-1, keepdim=True) / 126).clamp_(min=1e-30).to(torch.bfloat16)
    return (x / scales).round_(), scales
