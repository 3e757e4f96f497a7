"""Join a model's own mask, a layer's method and a batch's documents into the engine's terms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.engine.arguments import Documents, checked_packing
from foveate.functional import documents_from_cu_seqlens
from foveate.hf.masks import ModelMask
from foveate.hf.probing import shifted
from foveate.methods.base import Method
from foveate.patterns import Full, Pattern, Rule
from foveate.patterns.blocks import BigBird
from foveate.patterns.grids import OnGrid
from foveate.planning import Packing, Plan

UNPACKED = Packing()


class Layout(NamedTuple):
    pattern: Pattern
    packing: Packing
    plans: dict[Any, Plan | None] | None = None


def layout_for(mask: ModelMask, method: Pattern, q: Tensor, k: Tensor, arguments: dict[str, Any]) -> Layout:
    """The first layer with a method works it out and plans it, and the others find it with the mask."""
    # A mask that came as a tensor serves one layer.
    if mask.is_dense or torch.compiler.is_compiling():
        return Layout(*_join(mask, method, q, k, arguments))
    key = method, q.shape, k.shape, q.dtype, q.device, id(arguments.get("cu_seq_lens_q"))
    layout = mask.layouts.get(key)
    if layout is None:
        layout = mask.layouts[key] = Layout(*_join(mask, method, q, k, arguments), {})
    return layout


def _join(mask: ModelMask, method: Pattern, q: Tensor, k: Tensor, arguments: dict[str, Any]) -> tuple[Pattern, Packing]:
    q_len, kv_len = q.shape[2], k.shape[2]
    # A mask that only pads may serve any number of queries.
    has_rows = mask.key_ranges is not None or not isinstance(mask.pattern, Full)
    if has_rows and (mask.q_len != q_len or mask.kv_len != kv_len):
        raise ValueError(
            f"the model's mask is for {mask.q_len} queries and {mask.kv_len} keys, but a layer has {q_len} and {kv_len}"
        )
    documents = listed_documents(q, k, arguments)
    # The model's mask goes by slot. Only a method needs to know the positions.
    first_query = dropped = None
    if not isinstance(method, Full):
        first_query, dropped = mask.first_query, mask.dropped
        if mask.is_partial:
            method = _for_cache(method, mask)
        if documents is None and mask.cuts is not None:
            documents = _inferred_documents(mask.cuts, arguments.get("position_ids")).expand(len(q), -1).to(q.device)
    elif documents is None and mask.key_mask is None and mask.key_ranges is None:
        return mask.pattern, UNPACKED
    # A model's layers may lie on several devices.
    key_mask, key_ranges, first_query, dropped = (
        x if x is None else x.to(q.device) for x in (mask.key_mask, mask.key_ranges, first_query, dropped)
    )
    packing = checked_packing(q, k, key_mask, documents)
    return mask.pattern & method, Packing(*packing[:3], key_ranges, first_query, dropped)


def _for_cache(method: Pattern, mask: ModelMask) -> Pattern:
    """The method for a call whose queries are not all of the text."""
    if mask.is_dense:
        raise ValueError(
            f"{method!r} needs the queries' positions in the cache, but the layer got a dense mask, which hides them. "
            "`generate` makes one unless its own model is switched: call fv.hf.apply on the outermost model, and give "
            "any attention_mask two axes"
        )
    check_self_attention(method, mask)
    first_query = mask.kv_len - mask.q_len if mask.first_query is None else mask.first_query

    def follow(leaf: Pattern) -> Pattern:
        check_cacheable(leaf)
        if isinstance(leaf, Rule):
            return Rule(shifted(leaf.mask_mod, first_query + mask.kv_offset, mask.kv_offset))
        return leaf

    return method.replace(follow)


def check_self_attention(method: Pattern | Method, mask: ModelMask) -> None:
    # `apply` knows cross-attention by its name. Here it shows as a first query with more or fewer keys than queries.
    if not mask.causal and mask.first_query is not None and not torch.compiler.is_compiling() and not mask.first_query:
        raise ValueError(f"{method!r} was given to what looks like cross-attention: list None for that layer")


def check_cacheable(leaf: Pattern) -> None:
    if isinstance(leaf, BigBird):
        raise ValueError("bigbird's layout depends on the length, so it cannot use a cache: pass use_cache=False")
    if isinstance(leaf, OnGrid):
        raise ValueError(f"{leaf!r} needs its whole grid in one call, so it cannot use a cache: pass use_cache=False")


def listed_documents(q: Tensor, k: Tensor, arguments: dict[str, Any]) -> Documents | None:
    """From flash-attn's cumulative lengths, which `DataCollatorWithFlattening` supplies."""
    of_queries, of_keys = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if of_queries is None:
        return None
    (batch, _, q_len, _), kv_len = q.shape, k.shape[2]
    if batch != 1:
        raise ValueError(f"cu_seq_lens_q describes one packed row, not a batch of {batch}")
    of_keys = of_queries if of_keys is None else of_keys
    queries, keys = (_documents(x.to(q.device), length) for x, length in [(of_queries, q_len), (of_keys, kv_len)])
    return keys if of_keys is of_queries and q_len == kv_len else (queries, keys)


def _documents(offsets: Tensor, length: int) -> Tensor:
    if not offsets.is_cpu or torch.compiler.is_compiling():
        return documents_from_cu_seqlens(offsets, length=length)
    documents = documents_from_cu_seqlens(offsets)
    if documents.shape[1] > length:
        raise ValueError(f"cu_seq_lens lists {documents.shape[1]} tokens, but the row has {length}")
    return pad(documents, (0, length - documents.shape[1]), value=-1)


def _inferred_documents(cuts: Tensor, position_ids: Tensor | None) -> Tensor:
    # A model's own chunks cut its mask as well, but their positions run on.
    if position_ids is not None and position_ids.ndim == 2:
        cuts = cuts & pad(position_ids.diff() != 1, (1, 0)).to(cuts.device)
    return cuts.cumsum(1)
