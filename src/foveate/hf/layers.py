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

# What a layer may hand to its attention function: foveate honours it, or it cannot change the result.
_UNDERSTOOD = frozenset(
    {"query", "key", "value", "attention_mask", "scaling", "dropout", "softcap", "s_aux", "is_causal", "sliding_window"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "position_ids", "output_attentions"}
    | {"deterministic"}
)
_CROSS = re.compile("cross_?att|encoder_attn|encdec", re.IGNORECASE)


def check_switchable(model: nn.Module) -> None:
    for part in parts(model):
        bypasses = part is model or any("Attention" in type(module).__name__ for module in part.modules())
        if bypasses and not _attention_layers(part):
            raise refusal(model, f"{type(part).__name__} has no attention that goes through AttentionInterface")
        if part.config.output_attentions:
            raise refusal(model, "its config sets output_attentions, and foveate never forms the weights")
    for layer in _attention_layers(model).values():
        if needs := _unmet_needs(type(layer)):
            raise refusal(model, f"{type(layer).__name__} needs {' and '.join(needs)}, which foveate cannot honour")
        if isinstance(size := getattr(layer, "head_dim", None), int) and size > LARGEST_HEAD:
            raise refusal(model, f"its heads have {size} features, and foveate takes up to {LARGEST_HEAD}")


def refusal(model: nn.Module, reason: str) -> ValueError:
    return ValueError(f"{type(model).__name__} cannot be switched to foveate: {reason}")


def parts(model: nn.Module) -> list[PreTrainedModel]:
    """The transformers models within `model`, which may be one itself or wrap one."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    if found := [module for module in modules if isinstance(module, PreTrainedModel)]:
        return found
    raise TypeError(f"fv.hf takes a transformers model, not {type(model).__name__}")


def self_attention_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for path, layer in _attention_layers(model).items() if not _is_cross(path, layer)]


def _is_cross(path: str, layer: nn.Module) -> bool:
    """transformers has no one flag for this."""
    return bool(getattr(layer, "is_cross_attention", False) or _CROSS.search(f"{path} {type(layer).__name__}"))


def _attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if _callers(type(module))}


@cache
def _callers(kind: type) -> list[FunctionType]:
    """The methods that look up an attention function."""
    methods = [inspect.unwrap(x) for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x)]
    return [
        method
        for method in methods
        if inspect.isfunction(method)
        and "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names
        and not issubclass(kind, PreTrainedModel)
    ]


@cache
def _unmet_needs(kind: type) -> list[str]:
    """Read from the source, so that a model is refused before it is changed. A call checks its arguments again."""
    needs: set[str] = set()
    for method in _callers(kind):
        # Swin and BEiT pass their bias as a mask.
        if any("position_bias" in name for name in method.__code__.co_names):
            needs.add("position_bias")
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, SyntaxError):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "attention_interface":
                needs.update(keyword.arg for keyword in node.keywords if keyword.arg)
    return sorted(needs - _UNDERSTOOD)
