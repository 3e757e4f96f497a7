"""The function that a switched layer calls."""

from typing import Any, SupportsInt

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from foveate import engine
from foveate.biases import RelativeBias
from foveate.engine.arguments import checked_inputs, checked_scoring
from foveate.engine.biasing import checked_bias
from foveate.engine.work import Work
from foveate.hf import batching, buckets, shortcuts
from foveate.hf.calls import call_for
from foveate.hf.handles import Handle
from foveate.hf.layers import method_of
from foveate.hf.layouts import UNPACKED, layout_for
from foveate.hf.masks import ModelMask, from_argument
from foveate.hf.recording import record
from foveate.kernels.scoring import Bias, Scoring
from foveate.methods.base import Call, Method, outside_graphs, run
from foveate.patterns import Causal, Full, Pattern, Rule
from foveate.planning import Packing

_CAUSAL = Causal()
# Models hand all of their keyword arguments down, and most have nothing to do with attention. These would change it.
_REFUSED = frozenset({"head_mask", "indices", "block_indices", "sinks"})


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor | Handle,
    value: Tensor,
    attention_mask: ModelMask | Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """The function for `AttentionInterface`. It returns `(batch, q_len, heads, value_size)`, and no weights."""
    _check_arguments(module, arguments)
    if isinstance(key, Handle):
        serve = outside_graphs(_attend_to_cache, "a paged cache works out its steps on the host")
        return serve(module, query, key, attention_mask, position_bias, (scaling, softcap, s_aux, dropout), arguments)
    method, is_batched = method_of(module), arguments.get("read_index") is not None
    given = buckets.received(module, position_bias)
    is_plain = (
        softcap is None and s_aux is None and 0 <= dropout < 1 and not (is_batched or torch.compiler.is_compiling())
    )
    if is_plain and isinstance(method, Pattern) and not isinstance(given, RelativeBias):
        scoring = Scoring(query.shape[3] ** -0.5 if scaling is None else scaling, None, dropout)
        out = shortcuts.attend(
            module, query, key, value, _own(module, attention_mask), method, scoring, given, arguments
        )
        if out is not None:
            return out.transpose(1, 2).contiguous(), None
    q, k, v = checked_inputs(query, key, value)
    scoring = checked_scoring(q, scaling, softcap, s_aux, dropout)
    if is_batched:
        return batching.attend(module, q, k, v, scoring, position_bias, arguments), None
    mask = _mask(module, attention_mask, q, k, arguments)
    if mask.spare:
        k, v = k[:, :, : -mask.spare], v[:, :, : -mask.spare]
    bias = _bias(given, mask, q, k)
    if bias is not None:
        scoring = scoring._replace(bias=bias)
    if isinstance(method, Method) and not mask.is_local:
        out = _run_method(module, q, k, v, mask, method, scoring, arguments)
    else:
        pattern = method if isinstance(method, Pattern) else Full()
        # A rule made within a graph holds that graph's tensors, which the planner cannot reach.
        runner = _run_outside_graph if torch.compiler.is_compiling() and _makes_rule(mask, pattern) else _run_pattern
        out = runner(module, q, k, v, mask, pattern, scoring, arguments)
    return out.transpose(1, 2).contiguous(), None


def spelled_out(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: ModelMask | Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **arguments: Any,
) -> tuple[Pattern | Method, Call, bool]:
    """What `attend` runs for these arguments, with no cache or dropout, and whether the layer is causal."""
    q, k, v = checked_inputs(query, key, value)
    mask, method = _mask(module, attention_mask, q, k, arguments), method_of(module)
    bias = _bias(buckets.received(module, position_bias), mask, q, k)
    scoring = checked_scoring(q, scaling, softcap, s_aux, 0)._replace(bias=bias)
    if isinstance(method, Method) and not mask.is_local:
        return method, call_for(method, module, q, k, v, mask, scoring, arguments), mask.causal
    pattern, packing, _ = layout_for(mask, method if isinstance(method, Pattern) else Full(), q, k, arguments)
    return pattern, Call(q, k, v, packing, scoring, Full()), mask.causal


def _own(module: nn.Module, given: ModelMask | Tensor | None) -> ModelMask | Tensor | None:
    if "foveate_two_way" in module.__dict__ and isinstance(given, ModelMask):
        given.drop_causality()
    return given


def _mask(
    module: nn.Module, given: ModelMask | Tensor | None, q: Tensor, k: Tensor, arguments: dict[str, Any]
) -> ModelMask:
    if isinstance(given := _own(module, given), ModelMask):
        return given
    causal = getattr(module, "is_causal", True) if arguments.get("is_causal") is None else arguments["is_causal"]
    return from_argument(given, q, k, causal, arguments.get("sliding_window"))


def _attend_to_cache(
    module: nn.Module,
    query: Tensor,
    handle: Handle,
    mask: ModelMask | Tensor | None,
    bias: Tensor | None,
    options: tuple[float | None, float | None, Tensor | None, float],
    arguments: dict[str, Any],
) -> tuple[Tensor, None]:
    q, k, v = checked_inputs(query, handle.new_keys, handle.new_values)
    scoring = checked_scoring(q, *options)
    call = Call(q, k, v, UNPACKED, scoring if bias is None else scoring._replace(bias=Bias(bias)), _CAUSAL, False, [])
    return handle.attend(module, call, mask, arguments).transpose(1, 2).contiguous(), None


def _bias(bias: RelativeBias | Tensor | None, mask: ModelMask, q: Tensor, k: Tensor) -> Bias | None:
    """The layer's own bias, with that in its mask. A table comes only with a mask that holds none."""
    if isinstance(bias, Tensor) and mask.spare:
        bias = bias[..., : mask.kv_len]
    if mask.bias is not None:
        bias = bias + mask.bias if isinstance(bias, Tensor) else mask.bias
    if bias is None:
        return None
    # It goes by slot, whatever the padding.
    packing = UNPACKED if mask.first_query is None else Packing(first_query=mask.first_query.to(q.device))
    return checked_bias(bias, q, k, packing)


def _run_method(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ModelMask,
    method: Method,
    scoring: Scoring,
    arguments: dict[str, Any],
) -> Tensor:
    work: list[SupportsInt] = []
    out, _ = run(method, call_for(method, module, q, k, v, mask, scoring, arguments)._replace(work=work))
    record(module, work, q, k, mask)
    return out


def _run_pattern(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: ModelMask,
    method: Pattern,
    scoring: Scoring,
    arguments: dict[str, Any],
) -> Tensor:
    pattern, packing, plans = layout_for(mask, method, q, k, arguments)
    record(module, (Work.of(q, k, v, pattern, packing, scoring),), q, k, mask)
    return engine.attend(q, k, v, pattern, packing, scoring, needs_lse=False, plans=plans)[0]


_run_outside_graph = torch.compiler.disable(_run_pattern)


def _makes_rule(mask: ModelMask, method: Pattern) -> bool:
    return isinstance(mask.pattern, Rule) or (mask.is_partial and any(isinstance(x, Rule) for x in method.leaves()))


def _check_arguments(module: nn.Module, arguments: dict[str, Any]) -> None:
    # Some models keep `output_attentions` from their layers, and only the collector of outputs knows.
    if arguments.get("output_attentions") or "attentions" in (_active_collector.get() or ()):
        raise ValueError("foveate never forms the weights that output_attentions asks for: use eager attention")
    for name in _REFUSED.intersection(arguments):
        if arguments[name] is not None:
            raise ValueError(f"foveate cannot honour {name}, which {type(module).__name__} was given")
