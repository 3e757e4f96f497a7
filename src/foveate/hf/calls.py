"""Put a layer's call in the terms of a method that is not a pattern, or say why that cannot be done."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from foveate.engine.arguments import checked_packing
from foveate.hf.layouts import check_cacheable, check_self_attention, listed_documents
from foveate.hf.masks import ModelMask
from foveate.kernels.scoring import Bias, Scoring
from foveate.methods.base import Call, Method
from foveate.methods.hybrids import leaves
from foveate.patterns import Causal, Full, Rule
from foveate.planning import Packing

_CAUSAL, _FULL = Causal(), Full()
_OTHERWISE = "give that layer a pattern, or None"
_ADVICE = {
    "dropout_p": "set the attention dropout in the model's config to 0 before loading it, or call model.eval()",
    "softcap": f"set the config's attn_logit_softcapping to None before loading the model, or {_OTHERWISE}",
}


class _Keys(NamedTuple):
    """The keys as a method must get them, with the queries as their last slots."""

    slots: slice | Tensor | None  # those to take, unless it is all of them
    packing: Packing


def call_for(
    method: Method,
    layer: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ModelMask,
    scoring: Scoring,
    arguments: dict[str, Any],
) -> Call:
    if mask.causal:
        check_causal(method, layer)
    _check_mask(method, layer, mask)
    check_options(method, layer, scoring)
    if mask.is_partial:
        _check_cache(method, layer, mask)
    if torch.compiler.is_compiling():
        slots, packing = _keys(mask, q, k, arguments)
    else:
        # The first layer works this out, and the others find it with the mask.
        key = Method, q.shape, k.shape, q.device, id(arguments.get("cu_seq_lens_q"))
        slots, packing = mask.layouts[key] = mask.layouts.get(key) or _keys(mask, q, k, arguments)
    if slots is not None:
        k, v = k[:, :, slots], v[:, :, slots]
        if scoring.bias is not None:
            scoring = scoring._replace(bias=_bias_at(scoring.bias, slots))
    return Call(q, k, v, packing, scoring, within=_CAUSAL if mask.causal else _FULL)


def check_causal(method: Method, layer: nn.Module) -> None:
    if not method.is_causal(_CAUSAL):
        raise ValueError(
            f"{method!r} is not causal, so it would let the causal {type(layer).__name__} see later tokens: "
            "pass causal=True, or choose a method that takes it"
        )


def _refuse(method: Method, layer: nn.Module, what: str, advice: str) -> NoReturn:
    raise ValueError(f"{method!r} cannot honour {what}, which {type(layer).__name__} uses: {advice}")


def _check_mask(method: Method, layer: nn.Module, mask: ModelMask) -> None:
    if mask.is_dense:
        advice = f"give any attention_mask two axes and call fv.hf.apply on the outermost model, or {_OTHERWISE}"
        _refuse(method, layer, "a dense attention mask", advice)
    if mask.has_overlay():
        _refuse(method, layer, "a mask with an overlay, such as blocks of image tokens", _OTHERWISE)


def check_options(method: Method, layer: nn.Module, scoring: Scoring) -> None:
    used = {"dropout_p": scoring.dropout_p or None, "softcap": scoring.softcap}
    for option, value in (used | {"sink_logits": scoring.sink_logits, "bias": scoring.bias}).items():
        if value is not None and not method.honours(option):
            _refuse(method, layer, option, _ADVICE.get(option, _OTHERWISE))


def _check_cache(method: Method, layer: nn.Module, mask: ModelMask) -> None:
    check_self_attention(method, mask)
    if mask.dropped is not None:
        _refuse(method, layer, "a cache that drops keys", "pass one that keeps them all")
    for leaf in leaves(method):
        check_cacheable(leaf)
        if isinstance(leaf, Rule):
            raise ValueError(f"a Rule within {type(method).__name__} cannot use a cache: pass use_cache=False")


def _keys(mask: ModelMask, q: Tensor, k: Tensor, arguments: dict[str, Any]) -> _Keys:
    slots: slice | Tensor | None = None
    key_mask = None if mask.key_mask is None else mask.key_mask.to(q.device)
    # A static cache hands over its whole buffer, which has unused slots after the queries.
    if mask.first_query is not None:
        if torch.compiler.is_compiling():
            # A graph's shapes are fixed, so those slots go to the front, as padding.
            slots = torch.arange(-k.shape[2], 0, device=q.device) + mask.first_query.to(q.device) + q.shape[2]
            used = (slots >= 0).expand(len(q), -1)
            key_mask = used if key_mask is None else key_mask[:, slots] & used
        else:
            slots = slice(int(mask.first_query) + q.shape[2])
            k, key_mask = k[:, :, slots], None if key_mask is None else key_mask[:, slots]
    documents = listed_documents(q, k, arguments)
    if isinstance(documents, tuple) and q.shape[2] == k.shape[2]:
        documents = documents[1]
    if mask.cuts is not None:
        cuts = mask.cuts.to(q.device)
        if isinstance(documents, Tensor):
            cuts = cuts | pad(documents.diff() != 0, (1, 0))
        documents = cuts.cumsum(1).expand(len(q), -1)
    return _Keys(slots, checked_packing(q, k, key_mask, documents))


def _bias_at(bias: Bias, slots: slice | Tensor) -> Bias:
    if bias.keys is not None:
        return bias._replace(keys=bias.keys[:, slots].contiguous())
    return bias if bias.values.shape[3] == 1 else Bias(bias.values[..., slots])
