"""Transformer blocks. Their parts have PyTorch's names, so they load the weights of its layers."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from foveate.methods.base import checked_method
from foveate.nn import converting
from foveate.nn.attention import Attention
from foveate.nn.caching import Cache, is_causal
from foveate.nn.positions import check_tokens
from foveate.patterns import Causal, Pattern
from foveate.patterns.base import whole_number

Step = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Step] = {"gelu": nn.functional.gelu, "relu": nn.functional.relu, "silu": nn.functional.silu}


class Block(nn.Module):
    """Residual self-attention and feed-forward layers.

    Args:
        dim: The size of a token.
        heads: The number of query heads.
        hidden: The width of the feed-forward layer. By default `4 * dim`.
        activation: `"gelu"`, `"relu"`, `"silu"` or a function.
        norm_first: Put LayerNorm ahead of each layer, and not after its residual.
        eps: LayerNorm's.
        dropout: Of each layer's output, and of the hidden features.
        attention_dropout: Of the attention weights, which not every method has.
        checkpoint: Keep only the block's input, and compute the rest again in the backward pass.
        attention: A ready self-attention layer, in place of one made from `options`.
        options: For the self-attention, as for `Attention`.
    """

    mirrors: ClassVar[type[nn.Module]]

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        hidden: int | None = None,
        activation: str | Step = "gelu",
        norm_first: bool = True,
        eps: float = 1e-5,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        checkpoint: bool = False,
        bias: bool = True,
        attention: Attention | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        if attention is None:
            attention = Attention(dim, heads, dropout=attention_dropout, **shared, **options)
        elif options or attention_dropout:
            raise ValueError(f"a ready attention layer takes no {', '.join(options) or 'attention_dropout'}")
        elif attention.dim != dim:
            raise ValueError(f"the attention layer has dim={attention.dim}, but the block {dim}")
        if not callable(activation) and activation not in ACTIVATIONS:
            raise ValueError(f"activation must be a function or one of {', '.join(ACTIVATIONS)}, not {activation!r}")
        hidden = 4 * dim if hidden is None else whole_number(hidden, "hidden", 1)
        self.self_attn = attention.to(device, dtype)
        self.linear1, self.linear2 = nn.Linear(dim, hidden, **shared), nn.Linear(hidden, dim, **shared)
        self.norm1, self.norm2 = (nn.LayerNorm(dim, eps, **shared) for _ in range(2))
        self.activation = activation if callable(activation) else ACTIVATIONS[activation]
        self.dropout = nn.Dropout(dropout)
        self.norm_first, self.checkpoint = norm_first, checkpoint

    @classmethod
    def from_torch(cls, source: Any, **options: Any) -> Self:
        """A block with a copy of the weights of PyTorch's, which is batch first whatever the source was."""
        if not isinstance(source, cls.mirrors):
            raise TypeError(f"{cls.__name__}.from_torch takes a {cls.mirrors.__name__}, not {type(source).__name__}")
        block = cls(**converting.block_options(source) | options)
        converting.take_weights(block, source)
        return block

    def new_cache(self, batch: int, **options: Any) -> Cache:
        return self.self_attn.new_cache(batch, **options)

    def _run(self, layers: Callable[..., Tensor], cache: Cache | None, x: Tensor, *rest: Any) -> Tensor:
        """`layers(x, *rest)`, which must read no other tensor of the caller's."""
        check_tokens("x", x, self.self_attn.dim)
        # Running a step again would add its tokens to the cache twice.
        if not self.checkpoint or cache is not None or not torch.is_grad_enabled():
            return layers(x, *rest)
        # A loader may refill its masks before the backward pass reads them again. Autograd guards the larger inputs.
        kept = [one.clone() if isinstance(one, Tensor) and one.ndim == 2 else one for one in rest]
        return checkpoint(layers, x, *kept, use_reentrant=False)

    def _residual(self, x: Tensor, norm: nn.LayerNorm, step: Callable[..., Tensor], *rest: Any) -> Tensor:
        if self.norm_first:
            return x + self._dropped(step(norm(x), *rest))
        return norm(x + self._dropped(step(x, *rest)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self._dropped(self.activation(self.linear1(x))))

    def _dropped(self, x: Tensor) -> Tensor:
        return self.dropout(x) if self.dropout.p else x


class EncoderBlock(Block):
    """Self-attention and a feed-forward layer. With a causal method, it is the block of a language model."""

    mirrors = nn.TransformerEncoderLayer

    def forward(
        self, x: Tensor, key_mask: Tensor | None = None, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        def layers(x: Tensor, *packing: Tensor | None) -> Tensor:
            x = self._residual(x, self.norm1, self.self_attn, None, *packing, cache)
            return self._residual(x, self.norm2, self._feed_forward)

        return self._run(layers, cache, x, key_mask, documents)


class DecoderBlock(Block):
    """Causal self-attention, cross-attention to a context, and a feed-forward layer.

    A pattern is intersected with `Causal()`. The cross-attention is full, over tokens of `context_dim`, unless a ready
    `cross_attention` layer is given.
    """

    mirrors = nn.TransformerDecoderLayer

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        context_dim: int | None = None,
        cross_attention: Attention | None = None,
        **options: Any,
    ) -> None:
        if options.get("attention") is None and isinstance(method := checked_method(options.get("method")), Pattern):
            options["method"] = method if method.is_causal() else Causal() & method
        super().__init__(dim, heads, **options)
        if not is_causal(self.self_attn.method):
            raise ValueError(f"a decoder's self-attention must be causal, and {self.self_attn.method!r} is not")
        if cross_attention is None:
            names = "kv_heads", "head_dim", "qk_norm", "bias", "device", "dtype"
            shared = {name: options[name] for name in names if name in options}
            cross_attention = Attention(dim, heads, context_dim=context_dim, dropout=self.self_attn.dropout, **shared)
        elif context_dim is not None:
            raise ValueError("a ready cross_attention layer takes no context_dim")
        elif cross_attention.dim != dim:
            raise ValueError(f"the cross_attention layer has dim={cross_attention.dim}, but the block {dim}")
        if self.self_attn.group is not None or cross_attention.group is not None:
            raise ValueError("a DecoderBlock takes no group, since cross-attention cannot run on shards")
        self.multihead_attn = cross_attention.to(options.get("device"), options.get("dtype"))
        self.norm3 = copy.deepcopy(self.norm1)

    def new_cache(self, batch: int, **options: Any) -> Cache:
        cache = super().new_cache(batch, **options)
        cache.cross = self.multihead_attn.new_cache(batch)
        return cache

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        key_mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        documents: Tensor | None = None,
        context_documents: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """A cache keeps `context` and `context_mask`, so only the first step needs them."""
        if (documents is None) != (context_documents is None):
            raise ValueError("documents are matched in order with context_documents, so give both or neither")
        if cache is not None:
            self.self_attn.check_cache(cache, x)
        cross = None if cache is None else cache.cross
        # A bad context is refused before the self-attention stores anything, and a good one is stored after it.
        if cross is not None:
            self.multihead_attn.check_cache(cross, x)
            self.multihead_attn.is_crossing(cross, context, context_mask, documents)
        if context is None and (cross is None or cross.context is None):
            raise ValueError("a DecoderBlock needs a context: with none, use an EncoderBlock with a causal method")

        def layers(x: Tensor, context: Tensor | None, *packing: Tensor | None) -> Tensor:
            key_mask, context_mask, documents, context_documents = packing
            pair = None if documents is None else (documents, context_documents)
            x = self._residual(x, self.norm1, self.self_attn, None, key_mask, documents, cache)
            x = self._residual(x, self.norm2, self.multihead_attn, context, context_mask, pair, cross)
            return self._residual(x, self.norm3, self._feed_forward)

        return self._run(layers, cache, x, context, key_mask, context_mask, documents, context_documents)
