"""Softmax attention of a few queries to pages of keys where they lie, on every back end."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from foveate.kernels.scoring import Scoring

PAGE = 64  # tokens, one for each bit of a word
MOST_QUERIES = 16  # of a sequence in one call


class Pages(NamedTuple):
    """One layer's pool. All are contiguous, and start on 16 bytes. A slot that no query sees may hold anything.

    In int8, a key is `keys * channel_scales * token_scales[..., 0]`, and a value `values * token_scales[..., 1]`.
    """

    keys: Tensor  # (kv_heads, pages, PAGE, size) of any float dtype, or int8
    values: Tensor  # (kv_heads, pages, PAGE, value_size) likewise
    channel_scales: Tensor | None = None  # (kv_heads, pages, size) bfloat16
    token_scales: Tensor | None = None  # (kv_heads, pages, PAGE, 2) bfloat16


class Visits(NamedTuple):
    """The pages that each sequence reads, in any order. One whose words are all zero should cost next to nothing."""

    pages: Tensor  # (batch, kv_heads or 1, visits) int32, contiguous
    words: (
        Tensor  # (batch, heads or kv_heads or 1, q_len, visits) int64, contiguous: bit `s` says that slot `s` is seen
    )
    derived: dict[Any, Any]  # what a back end has worked out on the host from their values, for the other layers


class Pager(Protocol):
    def decode(self, q: Tensor, pool: Pages, visits: Visits, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """The output in the dtype of `q`, and the natural lse. A row with no key gives zeros, and -inf or its sink.

        `q` has dense features. There is at least one visit. `scoring` has no dropout. Its bias may be slopes or a
        table, with contiguous codes for every sequence. The keys' codes are `(batch, visits)`, those of each page's
        slot 0, and rise by one from slot to slot.
        """
