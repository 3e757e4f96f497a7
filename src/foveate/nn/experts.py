"""A mixture of experts over attention heads, after Mixture of Attention Heads (Zhang et al., 2022)."""

from typing import Any

import torch
from torch import Tensor, nn

from foveate import distributed
from foveate.engine.arguments import Documents
from foveate.kernels.tensors import wide
from foveate.methods.base import weights_shape
from foveate.nn.attention import Attention
from foveate.nn.blocks import Block
from foveate.nn.caching import Cache
from foveate.nn.positions import check_tokens, checked_rows
from foveate.nn.routed import Routes, routed_product
from foveate.patterns.base import whole_number


class MixtureOfHeads(Attention):
    """Attention whose `heads` are those of the `top_k` experts that each token scores highest.

    An expert has the query and output projections of `heads // top_k` heads, and all experts share the keys and values.
    A chosen expert's output is multiplied by `2 * sigmoid(score)`. No token is dropped, so none affects another's
    route. An option with a value for each head, such as ALiBi, goes by the rank of a choice, not by the expert.

    Args:
        kv_heads: Divides `heads // top_k`, which is the default.
        options: As for `Attention`.
    """

    def __init__(
        self, dim: int, heads: int, *, experts: int, top_k: int = 2, kv_heads: int | None = None, **options: Any
    ) -> None:
        experts, top_k = whole_number(experts, "experts", 1), whole_number(top_k, "top_k", 1)
        if top_k > experts or whole_number(heads, "heads", 1) % top_k:
            raise ValueError(f"top_k must divide the {heads} heads, and be at most the {experts} experts, not {top_k}")
        super().__init__(dim, heads, kv_heads=heads // top_k if kv_heads is None else kv_heads, **options)
        if heads // top_k % self.kv_heads:
            raise ValueError(f"kv_heads must divide the {heads // top_k} heads of an expert, but is {kv_heads}")
        self.experts, self.top_k = experts, top_k
        width, like, has_bias = heads // top_k * self.head_dim, self.q_proj.weight, self.q_proj.bias is not None
        del self.q_proj, self.o_proj
        self.q_weight = nn.Parameter(like.new_empty(weights_shape(self, experts, dim, width)))
        self.o_weight = nn.Parameter(like.new_empty(experts, width, dim))
        self.q_bias = nn.Parameter(like.new_empty(experts, width)) if has_bias else None
        self.o_bias = nn.Parameter(like.new_empty(dim)) if has_bias else None
        self.router = nn.Linear(dim, experts, False, like.device, like.dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """At the scale of `Attention`'s projections."""
        super().reset_parameters()
        sides = [(self.q_weight, self.q_bias, self.dim), (self.o_weight, self.o_bias, self.heads * self.head_dim)]
        for weight, bias, inputs in sides:
            nn.init.uniform_(weight, -(inputs**-0.5), inputs**-0.5)
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        key_mask: Tensor | None = None,
        documents: Documents | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        q, scores, routes = self._routed_queries(x)
        out = self._attended(q, x, context, key_mask, documents, cache).unflatten(1, (self.kv_heads, self.top_k, -1))
        out = out.permute(0, 4, 2, 1, 3, 5) * (2 * scores.sigmoid())[..., None, None, None]
        out = routed_product(out.flatten(3).flatten(0, 2), self.o_weight, routes, x.shape[0] * x.shape[1])
        return (out if self.o_bias is None else out + self.o_bias.to(out.dtype)).view_as(x)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, experts={self.experts}, top_k={self.top_k}"

    def _routed_queries(self, x: Tensor) -> tuple[Tensor, Tensor, Routes]:
        """And the `(batch, length, top_k)` scores of the chosen experts."""
        check_tokens("x", x, self.dim)
        scores, choices = self.router(x).topk(self.top_k)
        routes = Routes.of(choices, self.experts)
        # The scores have autocast's dtype.
        q = routed_product(x.flatten(0, 1).to(scores.dtype), self.q_weight, routes, choices.numel())
        if self.q_bias is not None:
            q = q + self.q_bias.index_select(0, choices.flatten()).to(q.dtype)
        # The heads that share a key head must be neighbours.
        q = q.unflatten(0, choices.shape).unflatten(3, (self.kv_heads, -1)).transpose(2, 3)
        return self._heads(q.flatten(2), self.q_norm), scores, routes

    def _queries(self, x: Tensor) -> Tensor:
        return self._routed_queries(x)[0]


def balancing_loss(module: MixtureOfHeads | Block, x: Tensor, key_mask: Tensor | None = None) -> Tensor:
    """`experts * Σ share of choices * mean softmax(scores)` over the real tokens, which is 1 when the load is even.

    `x` is the input of `module`: a mixture, or a block whose self-attention is one. The scores are computed again,
    since a value that a forward pass left on the layer would survive neither checkpointing nor compilation.
    If the layer has a group, every rank gets the loss of the whole sequence.
    """
    layer = module.self_attn if isinstance(module, Block) else module
    if not isinstance(layer, MixtureOfHeads):
        raise TypeError(f"balancing_loss takes a MixtureOfHeads or a block with one, not {type(layer).__name__}")
    real, _ = checked_rows(x, layer.dim, key_mask, None)
    x = x if real is None else x.where(real[..., None], 0)
    scores = layer.router(module.norm1(x) if isinstance(module, Block) and module.norm_first else x).flatten(0, 1)
    odds = scores.softmax(1, dtype=wide(scores.dtype))
    chosen = torch.zeros_like(odds).scatter_(1, scores.topk(layer.top_k).indices, 1 / layer.top_k)
    loads = torch.stack([chosen, odds])
    loads = (loads if real is None else loads * real.reshape(-1, 1)).sum(1)
    if layer.group is not None:
        loads = distributed.gather(loads[None], 0, group=layer.group).sum(0)
    # Each real token adds 1 to the choices.
    shares, means = loads / loads[0].sum().clamp(min=1)
    return layer.experts * (shares * means).sum()
