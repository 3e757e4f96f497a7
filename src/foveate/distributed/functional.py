"""The public functions on shards. Every rank of the group calls them in the same order."""

import re
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate import engine
from foveate.biases import ALiBi, RelativeBias
from foveate.distributed import linear, softmax
from foveate.distributed.layout import Layout
from foveate.distributed.places import locate
from foveate.distributed.ring import Group, Ring
from foveate.distributed.routes import check_pattern
from foveate.distributed.schedule import Scheduler
from foveate.engine.arguments import Documents, checked_inputs, checked_packing, checked_scoring
from foveate.engine.biasing import checked_bias
from foveate.methods import Linear, Performer
from foveate.methods.base import Call, Method, checked_method, outside_graphs
from foveate.patterns import Full, Pattern
from foveate.patterns.flat import flatten
from foveate.planning import Packing

_EAGER = "ranks talk to each other outside the graph"


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, method: Pattern | Method | None = ..., *, return_lse: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, method: Pattern | Method | None = ..., *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    method: Pattern | Method | None = None,
    *,
    group: Group = None,
    key_mask: Tensor | None = None,
    documents: Tensor | None = None,
    bias: ALiBi | RelativeBias | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's shard of what `fv.attention` gives on the whole sequence. It is self-attention only.

    Args:
        q, k, v, key_mask, documents: This rank's shards, as `shard` cuts them.
        method: Any pattern without a `Mask` or `Rule`, or `Linear` or `Performer`. A tensor inside it is whole.
        group: A process group, or a `DeviceMesh` of one axis. None is all processes.
        bias, sink_logits: The same on every rank. Like a layer's weights, they get this rank's part of their gradient.
    """
    options = {"bias": bias, "scale": scale, "softcap": softcap, "sink_logits": sink_logits}
    options |= {"dropout_p": dropout_p, "return_lse": return_lse}
    return outside_graphs(_attention, _EAGER)(q, k, v, method, group, key_mask, documents, options)


def shard(x: Tensor, dim: int, *, group: Group = None) -> Tensor:
    """A copy of this rank's tokens of `x`, which is whole and the same on every rank. Nothing is sent."""
    return outside_graphs(_shard, _EAGER)(x, dim, group)


def gather(x: Tensor, dim: int, *, group: Group = None) -> Tensor:
    """The whole of a tensor that `shard` has cut, on every rank.

    A shard's gradient is that of the sum of all ranks' losses. Every rank must run the backward pass.
    """
    return outside_graphs(_gather, _EAGER)(x, dim, group)


def positions(
    x: Tensor, dim: int, *, group: Group = None, key_mask: Tensor | None = None, documents: Documents | None = None
) -> Tensor:
    """`(batch or 1, tokens)` int64: how many real tokens of its document come before each token of the shard `x`."""
    return outside_graphs(_positions, _EAGER)(x, dim, group, key_mask, documents)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, method: Any, group: Group, key_mask: Any, documents: Any, options: dict[str, Any]
) -> Tensor | tuple[Tensor, Tensor]:
    ring, (bias, scale, softcap, sink_logits, dropout_p, return_lse) = Ring(group), options.values()
    with ring.agreeing() as statement:
        q, k, v = checked_inputs(q, k, v)
        if q.shape[2] != k.shape[2]:
            raise ValueError(
                f"fv.distributed is for self-attention, but has {q.shape[2]} queries and {k.shape[2]} keys"
            )
        packing, method = _checked_packing(q, key_mask, documents), checked_method(method)
        scoring = checked_scoring(q, scale, softcap, sink_logits, dropout_p)
        options |= {"dropout_p": dropout_p or None, "return_lse": return_lse or None}
        check_method(method)
        if isinstance(method, Method):
            method.check_options([name for name, value in options.items() if value is not None])
        learned = {"q": q, "k": k, "v": v, "sink_logits": sink_logits, "bias": _values_of(bias, q)}
        learned |= dict(method.named_parameters()) if isinstance(method, Method) else {}
        trained = [name for name, x in learned.items() if torch.is_grad_enabled() and x is not None and x.requires_grad]
        statement.length = q.shape[2]
        statement.terms = {
            "the function": "attention",
            "the shapes of q, k and v": ", ".join(_shape(x, 2) for x in (q, k, v)),
            "the dtype": f"{q.dtype} on {q.device.type}",
            "the method": _describe(method),
            **_packing_terms(packing),
            "bias": f"{bias!r}{bias.given if isinstance(bias, ALiBi) and learned['bias'] is None else ''}",
            **{name: str(value) for name, value in zip(scoring._fields, scoring[:3])},
            "sink_logits": str(sink_logits is not None),
            "return_lse": str(bool(return_lse)),
            "what needs gradients": ", ".join(trained) or "nothing",
        }
        if isinstance(method, Pattern):
            ring.check_sends(q.device)
            scheduler = Scheduler(ring, method, packing, q, bool(trained))
            statement.offer = scheduler.offer()

    # The ranks have the same arguments, so from here on they raise the same errors.
    whole = q.new_empty(()).expand(*q.shape[:2], ring.layout.length, 1)
    checked_inputs(whole, whole, whole)
    if isinstance(bias, ALiBi) and q.is_cuda and ring.layout.length > 2**24:
        raise ValueError(f"on GPUs, fv.distributed takes ALiBi up to {2**24:,} tokens, not {ring.layout.length:,}")
    if bias is not None:
        scoring = scoring._replace(bias=checked_bias(bias, whole, whole, Packing()))
    if not whole.numel():
        out, lse = engine.attend(q, k, v, Full(), Packing(), scoring, needs_lse=True)
    elif isinstance(method, Pattern):
        by_slot = isinstance(bias, RelativeBias) and bias.grid is not None
        out, lse = softmax.attend(q, k, v, softmax.Job(ring, scheduler.schedule(statement.offer), scoring, by_slot))
    else:
        return linear.attend(ring, method, Call(q, k, v, packing, scoring, Full()))
    return (out, lse) if return_lse and lse is not None else out


def _shard(x: Tensor, dim: int, group: Group) -> Tensor:
    ring = Ring(group)
    return x.index_select(dim, Layout(_length(x, dim), ring.size).slots(ring.rank, x.device))


def _gather(x: Tensor, dim: int, group: Group) -> Tensor:
    ring = Ring(group)
    with ring.agreeing() as statement:
        statement.length, dim = _length(x, dim), dim % x.ndim
        statement.terms = {
            "the function": "gather",
            "the shape": _shape(x, dim),
            "the dtype": f"{x.dtype} on {x.device.type}",
            "the need for gradients": str(x.requires_grad and torch.is_grad_enabled()),
        }
    sizes, longest = ring.layout.sizes, ring.layout.lengths[0]
    shards = ring.gather(pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, longest - statement.length)))
    fronts, backs, _ = zip(
        *(x.split([front, back, longest - front - back], dim) for x, front, back in zip(shards, sizes, sizes[::-1]))
    )
    return torch.cat([*fronts, *backs[::-1]], dim)


def _positions(x: Tensor, dim: int, group: Group, key_mask: Tensor | None, documents: Documents | None) -> Tensor:
    ring = Ring(group)
    with ring.agreeing() as statement:
        statement.length = _length(x, dim)
        given = [len(y) for y in (key_mask, documents) if isinstance(y, Tensor) and y.ndim]
        like = x.new_empty(()).expand(given[0] if given else 1, 1, statement.length, 1)
        packing = _checked_packing(like, key_mask, documents)
        statement.terms = {"the function": "positions", "the batch size": str(len(like)), **_packing_terms(packing)}
    return locate(ring, packing, x.device)[0].position.long()


def _length(x: Tensor, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    return x.size(dim)


def _checked_packing(q: Tensor, key_mask: Tensor | None, documents: Documents | None) -> Packing:
    if isinstance(documents, tuple | list):
        raise ValueError("fv.distributed is for self-attention, so documents must be one tensor, not a pair")
    return checked_packing(q, q, key_mask, documents)


def check_method(method: Pattern | Method) -> None:
    if isinstance(method, Pattern):
        check_pattern(method)
    elif type(method) not in (Linear, Performer):
        raise ValueError(f"fv.distributed cannot honour {method!r}: it takes patterns, Linear and Performer")


def _values_of(bias: object, q: Tensor) -> Tensor | None:
    """The tensor inside a bias, if it has one."""
    if isinstance(bias, RelativeBias):
        if bias.table.device != q.device:
            raise ValueError(f"the bias is on {bias.table.device}, but q is on {q.device}")
        return bias.table
    if bias is not None and not isinstance(bias, ALiBi):
        raise TypeError(f"fv.distributed takes fv.ALiBi or fv.RelativeBias as a bias, not {type(bias).__name__}")
    return bias.given if bias is not None and isinstance(bias.given, Tensor) else None


def _packing_terms(packing: Packing) -> dict[str, str]:
    return {name: "none" if x is None else "one" for name, x in zip(packing._fields, packing[:2])}


def _shape(x: Tensor, dim: int) -> str:
    return f"({', '.join('length' if axis == dim else str(size) for axis, size in enumerate(x.shape))})"


def _describe(method: Pattern | Method) -> str:
    """The same in every process for the same method: with checksums of its fixed tensors, and without addresses."""
    text, tensors = repr(method), flatten(method).tensors if isinstance(method, Pattern) else list(method.buffers())
    return re.sub(r" at 0x\w+", "", text) + "".join(f" with contents {_checksum(x):x}" for x in tensors)


def _checksum(x: Tensor) -> int:
    octets = x.contiguous().view(-1).view(torch.uint8)
    weights = torch.arange(1, len(octets) + 1, device=x.device) * 0x2545F4914F6CDD1D
    return int(((weights ^ weights >> 29) * octets).sum()) % 2**64
