"""Find a model's attention layers, and tell whether foveate can stand in for them."""

import ast
import inspect
import re
import textwrap
from functools import cache
from types import FunctionType

from torch import nn
from transformers import PreTrainedModel

from foveate.engine.arguments import LARGEST_HEAD
from foveate.methods.base import Method, checked_method
from foveate.patterns import Pattern

# What a layer may hand to its attention function: foveate honours it, or it cannot change the result.
_UNDERSTOOD = frozenset(
    {"query", "key", "value", "attention_mask", "scaling", "dropout", "softcap", "s_aux", "is_causal", "sliding_window"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids", "output_attentions"}
    | {"deterministic", "position_bias"}
)
_CROSS = re.compile("cross_?att|encoder_attn|encdec", re.IGNORECASE)
_LOCAL = re.compile("sliding|chunked")


def check_switchable(model: nn.Module) -> None:
    outermost, *inner = parts(model)
    for part in (outermost, *inner):
        # An inner part, such as a convolutional encoder, need have no attention at all.
        should_attend = part is outermost or any("Attention" in type(module).__name__ for module in part.modules())
        if should_attend and not _attention_layers(part):
            raise _refusal(model, f"{type(part).__name__} has no attention that goes through AttentionInterface")
        if part.config.output_attentions:
            raise _refusal(model, "its config sets output_attentions, and foveate never forms the weights")
    for layer in _attention_layers(model).values():
        if needs := [need for method in _callers(layer) for need in _unmet_needs(method)]:
            raise _refusal(model, f"{type(layer).__name__} needs {' and '.join(needs)}, which foveate cannot honour")
        if isinstance(size := getattr(layer, "head_dim", None), int) and size > LARGEST_HEAD:
            raise _refusal(model, f"its heads have {size} features, and foveate takes up to {LARGEST_HEAD}")


def _refusal(model: nn.Module, reason: str) -> ValueError:
    return ValueError(f"{type(model).__name__} cannot be switched to foveate: {reason}")


def parts(model: nn.Module) -> list[PreTrainedModel]:
    """The transformers models within `model`, which may be one itself or wrap one."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    if found := [module for module in modules if isinstance(module, PreTrainedModel)]:
        return found
    raise TypeError(f"fv.hf takes a transformers model, not {type(model).__name__}")


def method_of(layer: nn.Module) -> Pattern | Method:
    return checked_method(getattr(layer, "foveate_method", None))


def self_attention_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for path, layer in _attention_layers(model).items() if not _is_cross(path, layer)]


def block_paths(model: nn.Module) -> set[str]:
    """The entries of the model's lists of layers that hold its self-attention."""
    return {_block_of(path, model) for path, layer in _attention_layers(model).items() if not _is_cross(path, layer)}


def is_causal(layer: nn.Module) -> bool:
    """As far as the layer tells before it runs. A config can take a decoder's causal mask away."""
    declared = getattr(layer, "is_causal", getattr(layer, "is_decoder", False))
    return bool(declared and getattr(getattr(layer, "config", None), "is_causal", True))


def leaves_causality_to_kernel(layer: nn.Module) -> bool:
    """PaliGemma's layers get a causal mask, but say that they are not causal. Without the mask, they see both ways."""
    is_asked = getattr(getattr(layer, "config", None), "use_bidirectional_attention", None) in (True, "all")
    return is_asked and not getattr(layer, "is_causal", True)


def is_local(layer: nn.Module) -> bool:
    """Whether the model keeps this layer to a window or to chunks, as far as it tells before it runs."""
    config, index = getattr(layer, "config", None), getattr(layer, "layer_idx", None)
    kinds = getattr(config, "layer_types", None) or []
    if index is not None and index < len(kinds):
        return bool(_LOCAL.search(kinds[index]))
    # A config may carry a `sliding_window` that its model has no code for.
    can_slide = any(_LOCAL.search(name) for method in _callers(layer) for name in method.__globals__)
    return can_slide and bool(getattr(layer, "sliding_window", getattr(config, "sliding_window", None)))


def _block_of(path: str, model: nn.Module) -> str:
    block = path
    while block:
        parent = block.rpartition(".")[0]
        if isinstance(model.get_submodule(parent), nn.ModuleList):
            return block
        block = parent
    return path


def _is_cross(path: str, layer: nn.Module) -> bool:
    """transformers has no one flag for this."""
    return bool(getattr(layer, "is_cross_attention", False) or _CROSS.search(f"{path} {type(layer).__name__}"))


def _attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if _callers(module)}


def _callers(module: nn.Module) -> list[FunctionType]:
    """The methods that look up an attention function."""
    if isinstance(module, PreTrainedModel):
        return []
    kinds = [kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")]
    methods = [inspect.unwrap(x) for kind in kinds for x in vars(kind).values() if inspect.isfunction(x)]
    return [x for x in methods if inspect.isfunction(x) and "ALL_ATTENTION_FUNCTIONS" in x.__code__.co_names]


@cache
def _unmet_needs(method: FunctionType) -> list[str]:
    """Read from the source, so that a model is refused before it is changed. A call checks its arguments again."""
    needs: set[str] = set()
    # Only transformers' makers of masks give a description, which a layer cannot work on. Swin uses none of them.
    gets_description = any(re.fullmatch("create_.*_mask", name) for name in method.__globals__)
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))))
    except (OSError, SyntaxError):
        nodes = []
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "attention_interface":
            keywords = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
            needs |= keywords.keys() - _UNDERSTOOD
            mask = node.args[4] if len(node.args) > 4 else keywords.get("attention_mask")
            is_new = isinstance(mask, ast.Name) and mask.id not in inspect.signature(method).parameters
            if is_new and gets_description:
                needs.add("a mask of its own making")
    return sorted(needs)
