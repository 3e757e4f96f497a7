"""What each layer of a model gives its cache, found with no weights.

Configs name their heads and sizes in many ways, so one token goes through the model on the meta device.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from foveate.cache.footprint import Form
from foveate.hf.cache import Cache
from foveate.hf.handles import NOT_A_TENSOR
from foveate.hf.serving import cache_keyword
from foveate.hf.switching import apply
from foveate.methods.base import Call
from foveate.patterns import Pattern

_LATENT = "its layers work on what a cache returns, as latent attention does, so fv.hf.Cache cannot serve it"


def layer_forms(outline: PreTrainedModel) -> list[tuple[Form, Pattern]]:
    """Each layer's form, and its own window or chunks. It refuses what `fv.hf.Cache` does."""
    apply(outline).eval().set_experts_implementation("eager")
    cache, refusal = _Listener(outline), f"cannot size the cache of {type(outline).__name__}"
    try:
        with torch.no_grad(), _ValuesAreZero():
            token = torch.zeros(1, 1, dtype=torch.long, device="meta")
            outline(input_ids=token, use_cache=True, **{cache_keyword(outline): cache})
    except Exception as error:  # of any model's own code. One after the last layer's attention does no harm.
        if len(cache.found) < len(cache):
            raise ValueError(f"{refusal}: {_LATENT if str(error) == NOT_A_TENSOR else error}") from error
    if len(cache.found) != len(cache):
        raise ValueError(f"{refusal}: not every layer uses it once")
    return cache.found


class _Listener(Cache):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.found: list[tuple[Form, Pattern]] = []

    def _attend(self, index: int, layer: Any, call: Call, given: object, arguments: dict[str, Any]) -> Tensor:
        (q, k, v), scoring, served = call[:3], call.scoring, self._served[index]
        served.check(layer, call, given, arguments)
        options = tuple(name for name in ("softcap", "sink_logits") if getattr(scoring, name) is not None)
        self.found.append((Form(q.shape[1], k.shape[1], k.shape[3], v.shape[3], options), served.own))
        return q.new_empty(*q.shape[:3], v.shape[3])


class _ValuesAreZero(TorchDispatchMode):
    """Masks, rotary positions and mixtures of experts look at values, which a meta tensor lacks."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if function is torch.ops.aten.nonzero.default and args[0].is_meta:
            return args[0].new_empty(0, args[0].ndim, dtype=torch.long)
        return function(*args, **kwargs or {})
