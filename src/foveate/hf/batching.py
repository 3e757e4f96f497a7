"""transformers' continuous batching on a switched model. Its scheduler and its blocks stay as they are."""

from contextlib import ExitStack
from inspect import signature
from itertools import accumulate, groupby
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import ContinuousBatchingManager
from transformers.generation.continuous_batching import PagedAttentionCache

from foveate import engine
from foveate.cache.seeing import mask_of
from foveate.hf.calls import call_for
from foveate.hf.layers import is_causal, is_local, method_of, self_attention_layers
from foveate.hf.layouts import layout_for
from foveate.hf.masks import ModelMask
from foveate.hf.switching import NAME
from foveate.kernels.paging import PAGE
from foveate.kernels.scoring import Scoring
from foveate.methods.base import Method, run
from foveate.methods.hybrids import leaves
from foveate.patterns import Causal, Full, Pattern, Window

_KINDS = _WHOLE, _SLIDING = "full_attention", "sliding_attention"
_TAKES_INDICES = "read_index" in signature(PagedAttentionCache.update).parameters  # as in transformers 5.17


class _Request(NamedTuple):
    queries: int  # the last of its keys are theirs
    keys: int
    dropped: int  # the position of its first key


class _Part(NamedTuple):
    """Neighbouring requests that one call serves."""

    rows: slice
    slots: slice  # among the kept keys
    mask: ModelMask
    method: Pattern | Method
    documents: dict[str, Tensor]  # as cumulative lengths, if the call needs them


class _Step(NamedTuple):
    parts: list[_Part]
    listed: int  # how many keys transformers would read
    kept: Tensor | None  # those of them that the parts need, unless it is all


def attend(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, bias: object, arguments: dict[str, Any]
) -> Tensor:
    """For one row of packed requests. The model's own mask does not know their caches, and is not read."""
    if bias is not None:
        _refuse(f"the position_bias of {type(layer).__name__} goes by slot, and the requests share one row")
    # Older transformers leaves the cache to the attention function, and newer has used it by now.
    if (cache := arguments.get("cache")) is not None:
        k, v = _through(cache, k, v, layer.layer_idx, arguments)
    parts, listed, kept = _step(layer, arguments)
    if kept is None and k.shape[2] != listed:
        _refuse(f"{type(layer).__name__} has {k.shape[2]} keys where its requests have {listed}")
    if kept is not None and k.shape[2] != len(kept):
        k, v = (x.index_select(2, kept.to(x.device)) for x in (k, v))
    # One row of many requests has no density, and an earlier call's would mislead.
    vars(layer).pop("foveate_call", None)
    outs = [_run(layer, q[:, :, x.rows], k[:, :, x.slots], v[:, :, x.slots], x, scoring) for x in parts]
    return torch.cat([out.transpose(1, 2) for out in outs], 1)


def _through(cache: Any, k: Tensor, v: Tensor, index: object, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Store the new keys and values, and read the listed ones."""
    if not _TAKES_INDICES:
        return cache.update(k, v, index, arguments)
    k, v = cache.update(k, v, index, arguments["read_index"], arguments["write_index"])
    return k.transpose(0, 1)[None], v.transpose(0, 1)[None]


def _run(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, part: _Part, scoring: Scoring) -> Tensor:
    if isinstance(part.method, Method):
        return run(part.method, call_for(part.method, layer, q, k, v, part.mask, scoring, part.documents))[0]
    pattern, packing, plans = layout_for(part.mask, part.method, q, k, part.documents)
    return engine.attend(q, k, v, pattern, packing, scoring, needs_lse=False, plans=plans)[0]


def _shared(arguments: dict[str, Any]) -> dict[Any, Any]:
    """What the layers of one step have in common. This tensor is a new object at each step."""
    return vars(arguments["cu_seq_lens_q"]).setdefault(NAME, {})


def _step(layer: Any, arguments: dict[str, Any]) -> _Step:
    """The first layer with a method works it out, and the others find it."""
    method, kind, shared = method_of(layer), _kind(layer), _shared(arguments)
    # Each layer has its own copy of a method that is not a pattern, and all such copies split a step alike.
    key = method if isinstance(method, Pattern) else Method, kind
    if key not in shared:
        own = Window(layer.config.sliding_window - 1, 0) if kind == _SLIDING else Causal()
        shared[key] = _split(_requests(layer, arguments), own, method, arguments["cu_seq_lens_q"].device)
    step = shared[key]
    return step if key[0] is method else step._replace(parts=[x._replace(method=method) for x in step.parts])


def _kind(layer: Any) -> str:
    """As transformers' blocks keep this layer."""
    if kinds := getattr(layer.config, "layer_types", None):
        return kinds[layer.layer_idx]
    return _WHOLE if getattr(layer.config, "sliding_window", None) is None else _SLIDING


def _requests(layer: nn.Module, arguments: dict[str, Any]) -> list[_Request]:
    of_queries, of_keys = arguments["cu_seq_lens_q"], arguments["cu_seq_lens_k"]
    queries, keys = of_queries.diff(), (of_keys[_kind(layer)] if isinstance(of_keys, dict) else of_keys).diff()
    dropped = torch.zeros_like(keys)
    if _kind(layer) == _SLIDING and not isinstance(method_of(layer), Full):
        if (positions := arguments.get("position_ids")) is None:
            _refuse(
                f"{method_of(layer)!r} needs positions, which {type(layer).__name__} is not given: list None for it"
            )
        dropped = (positions[0, of_queries[1:] - 1] + 1 - keys).clamp(min=0)
    return list(map(_Request._make, torch.stack([queries, keys, dropped], 1).tolist()))


def _split(requests: list[_Request], own: Pattern, method: Pattern | Method, device: torch.device) -> _Step:
    may_pick = isinstance(method, Pattern) and all(leaf.own_planes() == (1, 1) for leaf in method.leaves())

    def treatment(request: _Request) -> str | int:
        if request.queries == 0:
            return "idle"
        if request.queries == 1 and may_pick:
            return "picked"
        # The documents of a row all count from position 0, so a request that starts later is alone.
        return id(request) if request.dropped else "packed"

    parts, needed, row, slot = [], [], 0, 0
    for how, neighbours in groupby(requests, treatment):
        queries, keys, dropped = (list(x) for x in zip(*neighbours))
        seen = torch.full((sum(keys),), how != "idle", device=device)
        if how == "picked" and isinstance(method, Pattern) and not isinstance(method, Full):
            seen, keys = _seen(method, keys, dropped, device)
        needed.append(seen)
        if how == "idle":
            continue
        rows, slots = slice(row, row := row + sum(queries)), slice(slot, slot := slot + sum(keys))
        of_queries, of_keys = (
            torch.tensor([0, *accumulate(x)], dtype=torch.int32, device=device) for x in (queries, keys)
        )
        mask, documents = ModelMask(Full() if how == "picked" else own, True, 1, sum(queries), sum(keys)), {}
        if how == "picked":
            # Each query sees all that is left of its keys, which may be none.
            mask.key_ranges = torch.stack([of_keys[:-1], of_keys[1:]])[:, None] if len(keys) > 1 else None
        elif len(keys) > 1:
            documents = {"cu_seq_lens_q": of_queries, "cu_seq_lens_k": of_queries if queries == keys else of_keys}
        elif dropped[0]:
            mask.dropped = torch.tensor([dropped], device=device)
        parts.append(_Part(rows, slots, mask, Full() if how == "picked" else method, documents))
    listed = sum(request.keys for request in requests)
    return _Step(parts, listed, None if slot == listed else torch.cat(needed).nonzero()[:, 0])


def _seen(pattern: Pattern, keys: list[int], dropped: list[int], device: torch.device) -> tuple[Tensor, list[int]]:
    """Which keys of these requests their last tokens see, as one row of bools, and how many that is for each."""
    counts, firsts = torch.tensor([keys, dropped], dtype=torch.int32, device=device)[..., None]
    stops = firsts + counts
    pages = torch.arange(-(-int(stops.max()) // PAGE), dtype=torch.int32, device=device)
    seen = mask_of(pattern, 1, stops - 1, pages[None])[:, 0, 0]
    positions = torch.arange(seen.shape[1], device=device)
    held = (positions >= firsts) & (positions < stops)
    return seen[held], (seen & held).sum(1).tolist()


def _read_less(layer: nn.Module, args: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A layer's pre-hook, so that transformers copies out of its blocks only the keys that a pattern sees."""
    if arguments.get("read_index") is None or (step := _step(layer, arguments)).kept is None:
        return None
    # There is an index for each group of layers. This layer's lists all the keys, or is empty if all are new.
    return args, arguments | {
        "read_index": [x[step.kept] if len(x) == step.listed else x for x in arguments["read_index"]]
    }


class Manager(ContinuousBatchingManager):
    """transformers' manager for a switched model. It refuses in the caller's thread what it cannot honour."""

    def __init__(self, model: Any, *args: Any, **options: Any) -> None:
        self._config, self._error = model.config, None
        self._layers = list(filter(is_causal, self_attention_layers(model)))
        super().__init__(model, *args, **options)
        settings = self.continuous_batching_config
        if any(settings.cuda_graph_booleans) or settings.varlen_compile_config or settings.decode_compile_config:
            _refuse("each step is planned on the host: turn CUDA graphs and compilation off in its config")
        _check_layers(model, self._layers)

    def switch_to_cb_friendly_attn(self, model: Any, *args: Any, **options: Any) -> None:
        """transformers would refuse the name, or move to FlashAttention and drop the method."""
        # `apply` and `remove` give the model new configs.
        if model.config is not self._config or not _is_switched(model):
            _refuse("the model's attention has changed since this manager was made: make a new one")

    def stop(self, *args: Any, **options: Any) -> None:
        """Raises the error that ended the background thread, which `generate_batch` would only log."""
        super().stop(*args, **options)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run_generation_loop(self, *args: Any, **options: Any) -> None:
        with ExitStack() as hooks:
            # A sliding layer's index also marks where the new keys go, so it must stay whole.
            for layer in self._layers:
                if _kind(layer) == _WHOLE:
                    hooks.enter_context(layer.register_forward_pre_hook(_read_less, with_kwargs=True))
            super()._run_generation_loop(*args, **options)

    def _generation_step(self) -> None:
        self.switch_to_cb_friendly_attn(self.model)
        super()._generation_step()

    def _handle_critical_error(self, error: Any, *args: Any, **options: Any) -> None:
        self._error = error
        super()._handle_critical_error(error, *args, **options)


@torch.no_grad()
def _check_layers(model: Any, layers: list[nn.Module]) -> None:
    if not layers:
        _refuse(f"{type(model).__name__} has no causal attention")
    for layer in layers:
        if (kind := _kind(layer)) not in _KINDS or (kind == _SLIDING) != is_local(layer):
            _refuse(f"transformers keeps {type(layer).__name__} as {kind}, which is not the layer's own mask")
        for leaf in leaves(method_of(layer)):
            if not leaf.goes_by_position():
                _refuse(f"{leaf!r} depends on a call's slots or length, and the requests share one row")
    # A step of one token, with no cache, meets every other refusal that does not depend on the length.
    token, offsets = torch.zeros(1, 1, dtype=torch.long, device=model.device), torch.tensor([0, 1], device=model.device)
    arguments = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "read_index": []}
    model(input_ids=token, position_ids=token, use_cache=False, **arguments)
    if not _shared(arguments):
        _refuse(f"{type(model).__name__} does not hand its requests' lengths down to its attention")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"continuous batching cannot run on foveate: {reason}")


def _is_switched(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation == NAME


def register() -> None:
    """transformers has no registry for this. A model that is not switched still gets transformers' own manager."""

    def new(kind: type, model: Any = None, *args: Any, **options: Any) -> Any:
        is_ours = kind is ContinuousBatchingManager and model is not None and _is_switched(model)
        return object.__new__(Manager if is_ours else kind)

    ContinuousBatchingManager.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]
