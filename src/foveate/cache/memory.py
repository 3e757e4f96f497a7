"""A cache's pools, one for each layer, kept in step with the table that they share."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from foveate.cache.pool import Pool, form_of
from foveate.cache.table import PoolFull, Sequence, Table
from foveate.kernels.paging import PAGE


class Memory:
    """Unless its size is fixed, it holds what the sequences need and about a page more for each."""

    def __init__(self, pages: int | None, dtype: torch.dtype | None) -> None:
        self.table, self.is_fixed, self.dtype = Table(pages or 0), pages is not None, dtype
        self.pools: dict[int, Pool] = {}
        # Pools that have yet to follow the table. Running out of memory half way then loses nothing.
        self._behind: list[tuple[Pool, list[int]]] = []

    def pool(self, layer: int, k: Tensor, v: Tensor) -> Pool:
        if self._behind:
            self._catch_up()
        if layer not in self.pools:
            self.pools[layer] = Pool(len(self.table.taken), k, v, self.dtype)
        if (found := form_of(k, v)) != (held := self.pools[layer].form):
            raise ValueError(f"layer {layer} holds (key heads, size, value size, dtype, device) {held}, not {found}")
        return self.pools[layer]

    def prepare(self, opened: dict[Sequence, list[int]], spares: Callable[[], dict[Sequence, int]]) -> None:
        """Give sequences that are about to write their new pages, and a last page of their own."""
        sharers = self._sharers(opened)
        if not sharers and not any(opened.values()):
            return
        wanted = {sequence: len(numbers) + (sequence in sharers) for sequence, numbers in opened.items()}
        if (needed := sum(wanted.values())) and needed > (free := self.table.free):
            if self.is_fixed:
                raise PoolFull(
                    f"the step needs {needed} more pages of {PAGE} tokens, but {free} of the pool's "
                    f"{len(self.table.taken)} are free: free a sequence, or make the cache with more pages"
                )
            self.repack({sequence: max(count, wanted.get(sequence, 0)) for sequence, count in spares().items()})
        if sharers:
            self._copy_last_pages(sharers)
        for sequence, numbers in opened.items():
            sequence.pages.update(zip(numbers, self.table.take(sequence, len(numbers))))

    def repack(self, room: dict[Sequence, int]) -> None:
        """Lay all sequences out again, each with so many free pages after it."""
        sources = self.table.repack(room)
        self._behind += [(pool, sources) for pool in self.pools.values()]
        self._catch_up()

    def _catch_up(self) -> None:
        while self._behind:
            Pool.rearrange(*self._behind[0])
            del self._behind[0]

    def _sharers(self, writers: Iterable[Sequence]) -> list[Sequence]:
        """Those that must copy their last page before they write to it. Of all that hold a page, one may keep it."""
        leaving: dict[int, int] = {}
        sharers = []
        for sequence in writers:
            place = sequence.pages.get(sequence.length // PAGE)
            if place is not None and self.table.users[place] - (left := leaving.get(place, 0)) > 1:
                leaving[place] = left + 1
                sharers.append(sequence)
        return sharers

    def _copy_last_pages(self, sharers: list[Sequence]) -> None:
        self._catch_up()
        targets = [self.table.take(sequence, 1)[0] for sequence in sharers]
        for pool in self.pools.values():
            pool.copy([sequence.pages[sequence.length // PAGE] for sequence in sharers], targets)
        for sequence, target in zip(sharers, targets):
            self.table.release(sequence, [number := sequence.length // PAGE])
            sequence.pages[number] = target
