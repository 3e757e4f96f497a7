"""`Adaptive` as one `torch.library` operator, since a compiler should not unroll its loops."""

from typing import Any

import torch
from torch import Tensor

from foveate.engine.passes import with_dense_features
from foveate.kernels.scoring import Scoring
from foveate.kernels.tensors import empty_like, laid_out, wide
from foveate.methods.adaptive import spans
from foveate.methods.adaptive.spans import Settings
from foveate.methods.base import Call
from foveate.patterns import Full
from foveate.planning import Packing

torch.library.define(
    "foveate::adaptive",
    "(Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? documents, Tensor? query_documents, Tensor? sink_logits, "
    "float scale, float? softcap, float tolerance, bool causal, float max_density, int dense_below)"
    " -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.needs_exact_strides,),
)


def attend(call: Call, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the lse and the number of pairs computed."""
    inputs, scoring = map(with_dense_features, (call.q, call.k, call.v)), call.scoring
    return torch.ops.foveate.adaptive.default(*inputs, *call.packing[:3], scoring.sink_logits, *scoring[:2], *settings)


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    lse = q.new_empty(q.shape[:3], dtype=wide(q.dtype))
    return empty_like(q, v.shape[3], q.dtype), lse, q.new_empty((), dtype=torch.int64)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, documents: Tensor | None, query_documents: Tensor | None,
    sink_logits: Tensor | None, scale: float, softcap: float | None, *settings: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    call = Call(q, k, v, Packing(key_mask, documents, query_documents), Scoring(scale, softcap, 0, sink_logits), Full())
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        out, lse, pairs = spans.attend(call, Settings(*settings))
        return laid_out(out, q), lse.contiguous(), pairs


torch.library.impl("foveate::adaptive", "default", _attend)
torch.library.register_fake("foveate::adaptive", _fake)
