"""Check a caller's arguments, and put them in the engine's terms."""

import math

import torch
from torch import Tensor

from foveate.kernels import Scoring
from foveate.kernels.tensors import wide
from foveate.planning import Packing

Documents = Tensor | tuple[Tensor, Tensor]
LARGEST_HEAD = 256
LONGEST = 2**27
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_UNPACKED = Packing()


def checked_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`q`, `k` and `v`, in autocast's dtype if that is on."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.ndim != 4:
            raise ValueError(f"{name} must be (batch, heads, length, head size), not {tuple(x.shape)}")
    device = q.device
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v must be on one device, not on {device}, {k.device} and {v.device}")
    if torch._C._is_any_autocast_enabled() and not q.is_meta and torch.is_autocast_enabled(device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(device.type)) if x.dtype in _DTYPES else x for x in (q, k, v))
    dtype = q.dtype
    if k.dtype != dtype or v.dtype != dtype:
        raise TypeError(f"q, k and v must have one dtype, not {dtype}, {k.dtype} and {v.dtype}")
    if dtype not in _DTYPES and not (dtype == torch.float64 and q.is_cpu):
        raise TypeError(f"attention takes float32, bfloat16, float16 or, on the CPU, float64, not {dtype} on {device}")

    (batch, heads, q_len, size), (k_batch, kv_heads, kv_len, k_size), v_shape = q.shape, k.shape, v.shape
    problem = None
    if k_batch != batch or v_shape[0] != batch:
        problem = "q, k and v must have the same batch size"
    elif v_shape[1] != kv_heads or v_shape[2] != kv_len:
        problem = "k and v must have the same heads and length"
    elif k_size != size:
        problem = "q and k must have the same head size"
    elif kv_heads == 0 or heads % kv_heads:
        problem = f"the {kv_heads} key heads must divide the {heads} query heads"
    elif not (0 < size <= LARGEST_HEAD and 0 < v_shape[3] <= LARGEST_HEAD):
        problem = f"head sizes must be from 1 to {LARGEST_HEAD}"
    elif q_len > LONGEST or kv_len > LONGEST:
        problem = f"lengths must be at most {LONGEST:,}"
    if problem:
        raise ValueError(f"{problem}: q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}")
    return q, k, v


def checked_packing(q: Tensor, k: Tensor, key_mask: Tensor | None, documents: Documents | None) -> Packing:
    if key_mask is None and documents is None:
        return _UNPACKED
    query_documents = None
    if isinstance(documents, tuple | list):
        if len(documents) != 2:
            raise ValueError(
                f"documents must be a tensor or a pair (the queries', the keys'), not {len(documents)} items"
            )
        query_documents, documents = documents
        _check_per_token("the queries' documents", query_documents, q)
    if documents is not None or query_documents is not None:
        _check_per_token("documents", documents, k)
    if key_mask is not None:
        _check_per_token("key_mask", key_mask, k, may_be_float=True)
        if key_mask.dtype != torch.bool:
            # An additive mask (0 to keep, -inf to hide) would be read backwards. Under compilation, this check runs
            # inside the graph; on a GPU, without waiting for it.
            is_binary, problem = ((key_mask == 0) | (key_mask == 1)).all(), "key_mask must hold only 0 and 1, or bools"
            if not key_mask.is_cpu or torch.compiler.is_compiling():
                if key_mask.is_floating_point():
                    torch._assert_async(is_binary, problem)
            elif not is_binary:
                raise ValueError(problem)
            key_mask = key_mask != 0
    return Packing(key_mask, documents, query_documents)


def checked_scoring(
    q: Tensor, scale: float | None, softcap: float | None, sink_logits: Tensor | None, dropout_p: float
) -> Scoring:
    scale = q.shape[3] ** -0.5 if scale is None else checked_number("scale", scale)
    if softcap is not None and not 1e-20 <= checked_number("softcap", softcap) <= 1e20:
        raise ValueError(f"softcap must be positive, from 1e-20 to 1e20, or None for no cap, not {softcap}")
    if sink_logits is not None:
        if not isinstance(sink_logits, Tensor) or not sink_logits.is_floating_point():
            raise TypeError("sink_logits must be a float tensor")
        _check_place("sink_logits", sink_logits, "(heads,)", (q.shape[1],), q.device)
        sink_logits = sink_logits.to(wide(q.dtype)).contiguous()
    seed = None
    if dropout_p != 0:
        if not 0 < checked_number("dropout_p", dropout_p) <= 1:
            raise ValueError(f"dropout_p must be from 0 to 1, not {dropout_p}")
        seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device=q.device)
    return Scoring(scale, None if softcap is None else float(softcap), float(dropout_p), sink_logits, seed)


def checked_number(name: str, value: float) -> float:
    # `torch.compile(dynamic=True)` makes a float symbolic, and cannot look up its attributes.
    if not isinstance(value, int | float) and (isinstance(value, Tensor | str) or not hasattr(value, "__float__")):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def _check_per_token(name: str, x: object, like: Tensor, may_be_float: bool = False) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_floating_point() and not may_be_float:
        raise TypeError(f"{name} must be integers, not {x.dtype}")
    _check_place(name, x, "(batch, length)", (like.shape[0], like.shape[2]), like.device)


def _check_place(name: str, x: Tensor, axes: str, shape: tuple[int, ...], device: torch.device) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must be {axes}, here {shape}, not {tuple(x.shape)}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but q is on {device}")
