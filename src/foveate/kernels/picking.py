"""How keys are picked from the content, on every back end.

Each tile of queries gives every key a level, from 0 for those that it must have to `LEVELS - 1` for the least use:

- 0 for its own slots, and for keys that are `forced`.
- 1 for the first key that it may see, which models use as a sink, and for `NEAR` slots on either side of its own.
- Otherwise `-log2` of the key's share of the softmax of `centroid·key + prior` over those other keys, rounded down and
  kept from 2 to `LEVELS - 1`.
- At most `STRIPE_LEVEL - log2(weight)` within `STRIPE` slots of where a diagonal through its scout's heaviest other key
  meets the middle of the tile. A head that copies a passage follows such a diagonal, which a centroid blurs.

A tile then takes its keys by level, and within a level the latest first. Keys outside its hull or not real get none.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

LEVELS = 24
NEAR = 16
STRIPE = 56
STRIPE_LEVEL = 6
HIDDEN = -1e30  # added to a score. It is finite, so that a row with no key has a softmax.


class Tiles(NamedTuple):
    """Tiles of queries. Vectors are dense, scaled and in the dtype of the keys, and slots are int32."""

    centroids: Tensor  # (batch, heads, tiles, size)
    rows: Tensor  # (batch, heads, 2, tiles, size) two of each tile's queries: its probe, and its scout
    ranges: Tensor  # (batch or 1, 2, tiles, 2) the start and stop of the slots that those see, within the hull
    scout_shifts: Tensor  # (tiles,) the rows from each scout to the middle of its tile
    hulls: Tensor  # (batch or 1, tiles, 2) the slots that any query of a tile sees; the first is real, unless none is
    owns: Tensor  # (batch or 1, tiles, 2) the slots that its queries sit at, within the hull

    def part(self, run: slice) -> "Tiles":
        return Tiles(*(x[run] if x.ndim == 1 else x[..., run, :] for x in self))


class Keys(NamedTuple):
    """The padding in `k` is finite. Only last strides are known: they are 1."""

    k: Tensor  # (batch, kv_heads, kv_len, size)
    priors: Tensor  # (batch, heads, kv_len) float32 or wider
    stakes: Tensor  # (batch, kv_heads, kv_len) likewise: the squared size of each value
    real: Tensor | None  # (batch, kv_len) bool
    forced: Tensor | None  # likewise

    def part(self, slots: slice) -> "Keys":
        real, forced = (x if x is None else x[:, slots] for x in (self.real, self.forced))
        return Keys(self.k[:, :, slots], self.priors[..., slots], self.stakes[..., slots], real, forced)


class Grades(NamedTuple):
    """Sums over the keys of each level are `(batch, heads, tiles, LEVELS)`."""

    levels: Any  # for `pick`
    counts: Tensor  # int32
    masses: Tensor  # of the probe's softmax weights
    errors: Tensor  # of their squares, times the stakes


class Picks(NamedTuple):
    columns: Tensor  # (any,) int32: the rising slots of each tile, one tile after another in any order
    starts: Tensor  # (batch, heads, tiles) int32: where those of each tile start
    earlier: Tensor  # likewise: how many of them come before its own slots
    dropped: Tensor  # (batch, heads, tiles, samples) bool: which of the sampled slots have a level, but are not picked


class Picker(Protocol):
    UNIT: int  # a tile's keys are computed this many at a time

    def variances(self, k: Tensor, centres: Tensor, covariances: Tensor) -> Tensor:
        """`x·Cx` as a contiguous `(batch, heads, kv_len)`, where `x` is a key less its head's centre.

        `centres` are `(batch, kv_heads, 1, size)` and `covariances` `(batch, heads, size, size)`, in float32 or wider.
        """

    def grade(self, tiles: Tiles, keys: Keys, softcap: float | None) -> Grades:
        """The soft cap applies to probes and scouts."""

    def pick(self, tiles: Tiles, grades: Grades, counts: Tensor, stride: int, samples: int) -> Picks:
        """The `(batch, heads, tiles)` best `counts`, which are int32. Sample `n` is slot `n * stride`."""
