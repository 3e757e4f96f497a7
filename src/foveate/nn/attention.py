"""Multi-head attention with any method."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from foveate import distributed
from foveate.biases import ALiBi
from foveate.distributed.functional import check_method
from foveate.distributed.ring import Group
from foveate.engine.arguments import LARGEST_HEAD, Documents, checked_packing, checked_scoring
from foveate.functional import attention
from foveate.methods.base import Method, checked_method
from foveate.nn import converting
from foveate.nn.caching import Cache, Context, checked_cache
from foveate.nn.positions import check_tokens, positions_of
from foveate.nn.relative import LearnedBias, LearnedSlopes
from foveate.nn.rotary import Rotary
from foveate.nn.scores import scored
from foveate.patterns import Full, Pattern
from foveate.patterns.base import whole_number
from foveate.weights import Rows, attention_weights

Positions = Rotary | ALiBi | LearnedBias
SCORES = ("scaled", "dot", "relative", "additive")


class HeadNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast the dtypes differ, which would rule out the fused kernel.
        return nn.functional.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    """Self- or cross-attention on `(batch, length, dim)`.

    `load_state_dict` also takes the weights of a `torch.nn.MultiheadAttention`, and of Llama's or Qwen3's attention.

    Args:
        dim: The size of a token.
        heads: The number of query heads.
        kv_heads: Of key and value heads, which divides `heads`. 1 is multi-query attention.
        method: A pattern or method, as for `fv.attention`. Its weights become the layer's. None is full attention.
        head_dim: By default `dim // heads`.
        context_dim: The size of a token of the context. By default `dim`.
        positions: `Rotary`, `fv.ALiBi`, `RelativeBuckets` or `RelativeTable`.
        score: `"scaled"` or plain `"dot"` product, or under a pattern the learned `"relative"` or `"additive"` score.
        radius: The relative score tells offsets apart up to this distance, by default 16.
        scale: Multiplies the scaled product, in place of `head_dim ** -0.5`.
        softcap: As for `fv.attention`.
        qk_norm: RMS-normalise each head of the queries and keys, ahead of any rotation.
        sink_logits: Learn a logit for each head that joins the softmax denominator only.
        dropout: The share of attention weights to drop in training mode.
        bias: Whether the four projections add one.
        group: The ranks that each hold a shard of the input, as for `fv.distributed.attention`. None is no sharding.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        method: Pattern | Method | None = None,
        head_dim: int | None = None,
        context_dim: int | None = None,
        positions: Positions | None = None,
        score: str = "scaled",
        radius: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        qk_norm: bool = False,
        sink_logits: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        group: Group = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads = whole_number(dim, "dim", 1), whole_number(heads, "heads", 1)
        self.kv_heads = _checked_divisor(heads if kv_heads is None else kv_heads, self.heads, "heads")
        self.head_dim = _checked_head_dim(head_dim, self.dim, self.heads)
        self.context_dim = self.dim if context_dim is None else whole_number(context_dim, "context_dim", 1)
        if score not in SCORES:
            raise ValueError(f"score must be one of {', '.join(map(repr, SCORES))}, not {score!r}")
        if score == "dot" and scale is not None:
            raise ValueError("a plain dot product has no scale")
        self.scale = 1.0 if scale is None and score in ("dot", "additive") else scale
        self.softcap, self.dropout, self.group = softcap, dropout, group

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.q_proj = nn.Linear(self.dim, self.heads * self.head_dim, bias, **place)
        self.k_proj = nn.Linear(self.context_dim, self.kv_heads * self.head_dim, bias, **place)
        self.v_proj = nn.Linear(self.context_dim, self.kv_heads * self.head_dim, bias, **place)
        self.o_proj = nn.Linear(self.heads * self.head_dim, self.dim, bias, **place)
        self.q_norm, self.k_norm = (HeadNorm(self.head_dim, 1e-6) if qk_norm else None for _ in "qk")
        self.sinks = nn.Parameter(torch.zeros(self.heads)) if sink_logits else None
        self.method = scored(checked_method(method), score, radius, self.heads, self.head_dim)
        self.positions = _checked_positions(positions, self.heads, self.head_dim)
        self.to(**place)
        self.register_load_state_dict_pre_hook(converting.rename_multihead)

        # What a call would refuse is refused now.
        checked_scoring(torch.empty(0, 0, 0, 1, device="meta"), self.scale, softcap, None, dropout)
        if group is not None:
            check_method(self.method)
        if isinstance(self.method, Method):
            given = self._options() | {"dropout_p": dropout or None}
            self.method.check_options([name for name, value in given.items() if value is not None])

    @classmethod
    def from_torch(cls, source: nn.MultiheadAttention, **options: Any) -> Self:
        """A layer with a copy of its weights, which is batch first whatever the source was."""
        layer = cls(**converting.multihead_options(source) | options)
        converting.take_weights(layer, source)
        return layer

    def with_kv_heads(self, kv_heads: int) -> Self:
        """A copy with fewer key and value heads, each the mean of those that it replaces."""
        count = _checked_divisor(kv_heads, self.kv_heads, "present key heads")
        layer = copy.deepcopy(self, {id(self.group): self.group})
        layer.kv_heads = count
        for projection in (layer.k_proj, layer.v_proj):
            converting.pool_heads(projection, count, self.head_dim)
        return layer

    def new_cache(self, batch: int, *, dtype: str | torch.dtype | None = None, margin: int = 32) -> Cache:
        """For generating with this layer. `dtype` and `margin` are as for `fv.PagedCache`."""
        self._check_whole(True)
        return Cache(self, self.method, batch, dtype=dtype, margin=margin)

    def reset_parameters(self) -> None:
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        key_mask: Tensor | None = None,
        documents: Documents | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Attend from `x` to `context`, or to itself.

        Args:
            x: `(batch, length, dim)`.
            context: `(batch, context length, context_dim)`.
            key_mask: As for `fv.attention`. With a cache, it covers this call's keys alone.
            documents: As for `fv.attention`.
            cache: Self-attention adds `x` to it, and sees all that came before. Cross-attention keeps its `context`
                and `key_mask` there, and later calls that give no context reuse them.
        """
        check_tokens("x", x, self.dim)
        out = self._attended(self._queries(x), x, context, key_mask, documents, cache)
        return self.o_proj(out.transpose(1, 2).flatten(2))

    def _attended(
        self,
        q: Tensor,
        x: Tensor,
        context: Tensor | None,
        key_mask: Tensor | None,
        documents: Documents | None,
        cache: Cache | None,
    ) -> Tensor:
        """All between the query and output projections, which a mixture of heads replaces."""
        self._check_whole(context is not None or cache is not None)
        if cache is not None:
            self.check_cache(cache, x)
        if cache is not None and self.is_crossing(cache, context, key_mask, documents):
            if context is not None:
                mask = None if key_mask is None else key_mask != 0  # a copy
                cache.keep(Context(*self._keys_and_values(context), mask))
            assert cache.context is not None
            (k, v, key_mask), cache = cache.context, None
        else:
            q, k, v = self.project(x, context, key_mask, documents, cache, q)
        return self.attend(q, k, v, key_mask, documents, cache)

    @torch.no_grad()
    def weights(
        self,
        x: Tensor,
        rows: Rows,
        context: Tensor | None = None,
        key_mask: Tensor | None = None,
        documents: Documents | None = None,
    ) -> Tensor:
        """`(batch, heads, len(rows), keys)`: the weights of these queries, as for `fv.attention_weights`."""
        check_tokens("x", x, self.dim)
        if self.group is not None:
            raise ValueError("a layer with a group gives no weights, since each rank has only some of the keys")
        (q, k, v), options = self.project(x, context, key_mask, documents, None), self._options()
        return attention_weights(q, k, self.method, rows=rows, v=v, key_mask=key_mask, documents=documents, **options)

    def project(
        self,
        x: Tensor,
        context: Tensor | None,
        key_mask: Tensor | None,
        documents: Documents | None,
        cache: Cache | None,
        q: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values that `attend` takes."""
        q, (k, v) = self._queries(x) if q is None else q, self._keys_and_values(x if context is None else context)
        if not isinstance(rotary := self.positions, Rotary):
            return q, k, v
        if cache is not None and key_mask is None and (position := cache.position_of(q)) is not None:
            turn = rotary.turn_at(position, k)
            return turn(q), turn(k), v
        queries, keys = positions_of(q, k, key_mask, documents, cache, self.group)
        turn = rotary.turn(keys, k.dtype)
        return (turn if queries is keys else rotary.turn(queries, q.dtype))(q), turn(k), v

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, documents: Documents | None, cache: Cache | None
    ) -> Tensor:
        dropout_p, options = self.dropout if self.training else 0.0, self._options()
        if cache is None:
            options |= {"key_mask": key_mask, "documents": documents, "dropout_p": dropout_p}
            if self.group is not None:
                return distributed.attention(q, k, v, self.method, group=self.group, **options)
            return attention(q, k, v, self.method, **options)
        if dropout_p:
            raise ValueError("a cache cannot honour dropout: call eval() first")
        return cache.attend(q, k, v, checked_packing(q, k, key_mask, documents), **options)

    def extra_repr(self) -> str:
        values = [f"{name}={x!r}" for name in ("method", "positions") if (x := vars(self).get(name)) is not None]
        return ", ".join([f"{self.dim}, {self.heads}, kv_heads={self.kv_heads}", *values])

    def _check_whole(self, is_needed: bool) -> None:
        if is_needed and self.group is not None:
            raise ValueError("a layer with a group takes no context or cache")

    def _options(self) -> dict[str, Any]:
        positions = self.positions
        bias = (
            positions() if isinstance(positions, LearnedBias) else None if isinstance(positions, Rotary) else positions
        )
        return {"bias": bias, "scale": self.scale, "softcap": self.softcap, "sink_logits": self.sinks}

    def _queries(self, x: Tensor) -> Tensor:
        return self._heads(self.q_proj(x), self.q_norm)

    def _keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        check_tokens("the context", source, self.context_dim)
        return self._heads(self.k_proj(source), self.k_norm), self._heads(self.v_proj(source), None)

    def _heads(self, x: Tensor, norm: HeadNorm | None) -> Tensor:
        x = x.view(x.shape[0], x.shape[1], x.shape[2] // self.head_dim, self.head_dim)
        return (x if norm is None else norm(x)).transpose(1, 2)

    def check_cache(self, cache: Cache, x: Tensor) -> None:
        checked_cache(cache).check_call(self, x)

    def is_crossing(
        self, cache: Cache, context: Tensor | None, key_mask: Tensor | None, documents: Documents | None
    ) -> bool:
        """Whether a call with a cache is cross-attention, whose arguments this then checks."""
        if context is None and cache.context is None:
            return False
        if any(cache.lengths):
            raise ValueError("this cache holds self-attention, so it takes no context")
        # Queries are the last positions of a call, so those of a step would lie elsewhere than in one long call.
        is_positional = self.method.positional if isinstance(self.method, Method) else type(self.method) is not Full
        if is_positional or self.positions is not None or documents is not None:
            raise ValueError(
                "cross-attention with a cache takes no positions, documents or method that reads positions"
            )
        if context is not None:
            check_tokens("the context", context, self.context_dim)
            cache.check_call(self, context)
            self.k_proj(context[:, :1])  # only the projection knows which dtypes and devices it takes
            checked_packing(context.unsqueeze(1), context.unsqueeze(1), key_mask, None)
        elif key_mask is not None:
            raise ValueError("the cache has kept the context's key_mask: pass another only with another context")
        return True


def _checked_divisor(kv_heads: int, count: int, name: str) -> int:
    if count % (kv_heads := whole_number(kv_heads, "kv_heads", 1)):
        raise ValueError(f"kv_heads must divide the {count} {name}, but is {kv_heads}")
    return kv_heads


def _checked_head_dim(head_dim: int | None, dim: int, heads: int) -> int:
    if head_dim is None and dim % heads:
        raise ValueError(f"{heads} heads do not divide dim={dim}: give head_dim")
    if (size := dim // heads if head_dim is None else whole_number(head_dim, "head_dim", 1)) > LARGEST_HEAD:
        raise ValueError(f"a head may have {LARGEST_HEAD} features, not {size}: use more heads, or give head_dim")
    return size


def _checked_positions(positions: Positions | None, heads: int, head_dim: int) -> Positions | None:
    if not isinstance(positions, Positions | None):
        raise TypeError(
            f"positions must be Rotary, ALiBi, RelativeBuckets or RelativeTable, not {type(positions).__name__}: "
            "SinusoidalPositions and LearnedPositions are called on a model's input"
        )
    if isinstance(positions, Rotary) and positions.size > head_dim:
        raise ValueError(f"Rotary turns {positions.size} features, but a head has {head_dim}")
    if isinstance(positions, ALiBi | LearnedBias) and positions.heads != heads:
        raise ValueError(f"{positions!r} is for {positions.heads} heads, but the layer has {heads}")
    if isinstance(positions, ALiBi) and isinstance(positions.given, nn.Parameter):
        return LearnedSlopes(positions.given)
    return positions
