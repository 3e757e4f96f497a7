"""Linear attention (Katharopoulos et al., 2020), with decay as in RetNet, and within chunks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels.tensors import wide
from foveate.methods import sights
from foveate.methods.base import Call, Method, Result
from foveate.methods.mapped import Features, Sums, checked_features
from foveate.methods.sights import Sight, linear_sums
from foveate.methods.unpacking import one_by_one, tokens_at


class Linear(Method):
    """`φ(q_i) · Σ φ(k_j) v_j / φ(q_i) · Σ φ(k_j)`, with no scale and no epsilon. A zero denominator gives zeros.

    Args:
        features: φ. `"elu"` (elu + 1), `"relu"`, one of `fv.features`, or a callable that maps each token on its own.
        causal: Sum over `j <= i` only.
        decay: A pair weighs `decay ** (i - j)` in both sums. In (0, 1]: one number, or one for each head. Causal only.
        chunk: Sum only within chunks of this many tokens.
    """

    def __init__(
        self,
        features: Features = "elu",
        *,
        causal: bool,
        decay: float | Sequence[float] | Tensor | None = None,
        chunk: int | None = None,
    ) -> None:
        super().__init__()
        self.features, self.causal = checked_features(self, features), self._flag("causal", causal)
        self.positional = causal or chunk is not None
        self.chunk = None if chunk is None else self._count("chunk", chunk)
        # Not a buffer: a model's `.bfloat16()` would round 0.999 to 1.
        self.decay = None if decay is None else _checked_decay(decay, causal)
        self._rates: dict[tuple[Any, ...], Tensor] = {}

    def forward(self, call: Call) -> Result:
        if not self.causal and (out := one_by_one(self.forward, call)) is not None:
            return out, None
        if self.chunk and not self.causal and _folds(call, self.chunk):
            return _by_chunks(call, self.features, self.chunk), None
        return self.sums(call, keeps_state=False).out, None

    def sums(self, call: Call, sight: Sight | None = None, keeps_state: bool = True) -> Sums:
        rates = None if self.decay is None else self.rates_for(call)
        if rates is not None and rates.shape[1] > call.k.shape[1]:
            # Heads that share keys decay apart, so each needs a state of its own.
            k, v = (x.repeat_interleave(rates.shape[1] // x.shape[1], 1) for x in (call.k, call.v))
            call = call._replace(k=k, v=v)
        sight = sight or sight_of(call, self.causal, self.chunk)
        return linear_sums(call, self.features, sight, rates, keeps_state=keeps_state)

    def extra_repr(self) -> str:
        decay = self.decay and f", decay={list(self.decay) if len(self.decay) > 1 else self.decay[0]}"
        return f"{self.features!r}, causal={self.causal}{decay or ''}{f', chunk={self.chunk}' if self.chunk else ''}"

    def rates_for(self, call: Call) -> Tensor:
        """The decay's logarithms. They stay on the device, since a CUDA graph cannot capture a copy from the host."""
        assert self.decay is not None
        heads, kv_heads, key = call.q.shape[1], call.k.shape[1], (self.decay, call.q.device, wide(call.q.dtype))
        if (count := len(self.decay)) != 1 and count != heads and count != kv_heads:
            raise ValueError(f"{self!r} has {count} decays, for {heads} heads on {kv_heads} key heads")
        if torch.compiler.is_compiling() or type(call.q) is not Tensor:
            return _logarithms(*key)
        if key not in self._rates:
            with torch.inference_mode(False):
                self._rates[key] = _logarithms(*key)
        return self._rates[key]


def sight_of(call: Call, causal: bool, chunk: int | None = None) -> Sight:
    key_mask, documents, query_documents = call.packing[:3]
    if documents is None and chunk is None:
        return sights.up_to_own(call, None) if causal else Sight(False, real_keys=key_mask)
    numbering = call.numbering(positional=causal or chunk is not None)
    position, keys = numbering.queries.position, numbering.keys
    openers = (keys.position if chunk is None else keys.position % chunk) == 0
    if causal and query_documents is None and call.q.shape[2] <= call.k.shape[2]:
        return sights.up_to_own(call, openers)
    start = 0 if chunk is None else (position - position % chunk).clamp(min=0)
    stop = (
        position + 1 if causal else numbering.queries.length if chunk is None else position - position % chunk + chunk
    )
    return sights.before(numbering, start, stop, openers)


def _folds(call: Call, chunk: int) -> bool:
    """Whether chunks are whole runs of real tokens, and long enough to be worth a state each."""
    _, _, q_len, kv_len = call.shape
    return call.packing.documents is None and q_len == kv_len and 32 <= chunk <= kv_len


def _by_chunks(call: Call, features: Features, chunk: int) -> Tensor:
    """Each chunk as a sequence of its own, once any padding has moved to the end."""
    (batch, _, length, _), real, inputs, order = call.shape, call.packing.key_mask, list(call[:3]), None
    extra = -length % chunk
    if real is not None:
        real, order = real.sort(dim=1, descending=True, stable=True)
        inputs = [tokens_at(x, pad(order, (0, extra))) for x in inputs]
    elif extra:
        real, inputs = call.q.new_ones(1, length, dtype=torch.bool), [pad(x, (0, 0, 0, extra)) for x in inputs]
    q, k, v = (x.unflatten(2, (-1, chunk)).transpose(1, 2).flatten(0, 1) for x in inputs)
    real = None if real is None else pad(real, (0, extra)).expand(batch, -1).reshape(-1, chunk)
    out = linear_sums(call._replace(q=q, k=k, v=v), features, Sight(False, real, real)).out
    out = out.unflatten(0, (batch, -1)).transpose(1, 2).flatten(2, 3)
    return out[:, :, :length] if order is None else tokens_at(out, order.argsort(dim=1))


def _logarithms(decay: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor([[[math.log2(rate)] for rate in decay]], device=device, dtype=dtype)


def _checked_decay(decay: float | Sequence[float] | Tensor, causal: bool) -> tuple[float, ...]:
    if not causal:
        raise ValueError("Linear's decay needs causal=True")
    if isinstance(decay, Tensor) and decay.requires_grad:
        raise ValueError("Linear's decay is fixed and gets no gradient, but this one requires it: detach it")
    listed = decay.tolist() if hasattr(decay, "tolist") else decay
    rates: Sequence[Any] = listed if isinstance(listed, list | tuple) else [listed]
    if not rates or not all(isinstance(rate, int | float) and not isinstance(rate, bool) for rate in rates):
        raise TypeError(f"Linear's decay must be a number, or one for each head, not {decay!r}")
    if not all(0 < rate <= 1 for rate in rates):
        raise ValueError(f"Linear's decay must be above 0 and at most 1, not {listed}")
    return tuple(map(float, rates))
