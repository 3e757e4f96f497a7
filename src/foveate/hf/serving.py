"""Which layers `fv.hf.Cache` serves, and why it cannot serve a model or a call."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from foveate.hf.calls import check_options
from foveate.hf.layers import is_causal, is_local, method_of, parts, self_attention_layers
from foveate.hf.masks import ModelMask
from foveate.hf.switching import NAME
from foveate.methods.base import Call, Method
from foveate.patterns import Chunks, Full, Pattern, Rule, Window

_KINDS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})


class Served(NamedTuple):
    """A layer as the cache found it. It holds no part of the model but the method."""

    method: Pattern | Method
    own: Pattern  # the model's window or chunks
    local_size: int | None  # their size, as the model's mask will give it
    depth: int  # the model's layers. A pass through fewer would look like one that failed, and be forgotten.

    def check(self, layer: Any, call: Call, mask: object, arguments: dict[str, Any]) -> ModelMask:
        method = method_of(layer)
        if method is not self.method and method != self.method:
            raise ValueError(
                f"this cache was made for {self.method!r}, but the model has been switched again, to {method!r}, "
                "or is another model, or was unpickled apart from it: make a new fv.hf.Cache"
            )
        if not isinstance(mask, ModelMask):
            problem = "an attention mask that is not the model's own: give attention_mask two axes"
        elif not mask.causal:
            problem = "attention that is not causal"
        elif isinstance(mask.pattern, Rule) or not (mask.is_plain or mask.is_local):
            problem = "a mask with an overlay, such as blocks of image tokens: for text alone, pass no token_type_ids"
        elif mask.local_size != self.local_size:
            problem = f"a window of {mask.local_size}, where the config gave {self.local_size}"
        elif layer.layer_idx == 0 and layer.config.num_hidden_layers != self.depth:
            problem = f"{layer.config.num_hidden_layers} layers in its config, where there were {self.depth}"
        elif call.scoring.bias is not None:
            problem = "a position bias"
        elif call.scoring.dropout_p:
            problem = "attention dropout: call model.eval()"
        elif arguments.get("cu_seq_lens_q") is not None:
            problem = "packed documents"
        else:
            if isinstance(method, Method):
                check_options(method, layer, call.scoring)
            return mask
        raise ValueError(f"fv.hf.Cache cannot serve {type(layer).__name__}, which has {problem}")


def served_layers(model: nn.Module) -> list[Served]:
    """In the order of their `layer_idx`."""
    outermost = parts(model)[0]
    config = outermost.config.get_text_config(decoder=True)
    layers: list[Any] = [x for x in self_attention_layers(model) if is_causal(x) and hasattr(x, "layer_idx")]
    shares = getattr(config, "num_kv_shared_layers", 0) or "reuse" in (getattr(config, "kv_sharing_modes", None) or ())
    if outermost.config.is_encoder_decoder:
        problem = "it is an encoder-decoder"
    elif not layers:
        problem = "it has no causal attention that goes through AttentionInterface"
    elif others := sorted(set(getattr(config, "layer_types", None) or ()) - _KINDS):
        problem = f"it has layers of the kind {others[0]!r}"
    elif [layer.layer_idx for layer in layers] != list(range(config.num_hidden_layers)):
        problem = f"its {config.num_hidden_layers} layers do not have one causal self-attention each"
    elif shares:
        problem = "some of its layers share another's keys and values"
    elif any(layer.config._attn_implementation != NAME for layer in layers):
        problem = "it is not switched to foveate, so call fv.hf.apply(model) first"
    else:
        return [Served(method_of(layer), *_own_mask(layer, config), layer.config.num_hidden_layers) for layer in layers]
    raise ValueError(f"fv.hf.Cache cannot serve {type(model).__name__}: {problem}")


def cache_keyword(model: nn.Module) -> str:
    """Newer versions of transformers have renamed it, and warn of the old name."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _own_mask(layer: Any, config: Any) -> tuple[Pattern, int | None]:
    """A step's mask shows too little of it, and the layers must be grouped before the first one runs."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer.layer_idx] == "chunked_attention":
        return Chunks(config.attention_chunk_size), config.attention_chunk_size
    return (Window(config.sliding_window - 1, 0), config.sliding_window) if is_local(layer) else (Full(), None)
