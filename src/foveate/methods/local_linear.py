"""Exact attention nearby and linear attention beyond, under one normaliser (as in Based and LoLCATs)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.methods import sights
from foveate.methods.base import Call, Method, Result, is_free_to_read
from foveate.methods.mapped import Features, Sums, can_divide_by, checked_features
from foveate.methods.sights import Sight, linear_sums
from foveate.methods.unpacking import tokens_at
from foveate.patterns import Window
from foveate.planning.counting import take


class LocalLinear(Method):
    """A pair weighs `exp(scale * q·k)` where `abs(i - j) < window`, and `φ(q)·φ(k)` elsewhere. See `Linear` for φ."""

    options = frozenset({"scale"})

    def __init__(self, window: int, features: Features = "elu", *, causal: bool) -> None:
        super().__init__()
        self.window, self.causal = self._count("window", window), self._flag("causal", causal)
        self.features = checked_features(self, features)

    def forward(self, call: Call) -> Result:
        reach = self.window - 1
        near, lse = call._replace(needs_lse=True).softmax(Window(reach, 0 if self.causal else reach))
        assert lse is not None
        return _joined(near, lse, far) if (far := self._far(call)) else near, None

    def sums(self, call: Call) -> Sums:
        """The causal ones, as if there were no window."""
        return linear_sums(call, self.features, sights.up_to_own(call, None), keeps_state=True)

    def extra_repr(self) -> str:
        return f"{self.window}, {self.features!r}, causal={self.causal}"

    def _far(self, call: Call) -> list[Sums]:
        """The sums over the keys before each query's window, and over those after it, if there can be any."""
        (_, _, q_len, kv_len), window = call.shape, self.window
        earlier = later = Sight(True)
        sits_apart, has_gaps = call.packing.query_documents is not None or q_len > kv_len, _may_have_gaps(call)
        if call.is_packed or sits_apart:
            numbering = call.numbering()
            position = numbering.queries.position
            earlier = sights.before(numbering, 0, position - window + 1, numbering.keys.position == 0)
            later = later if self.causal else sights.after(numbering, position + window)

        def sums(q: Tensor, k: Tensor, v: Tensor, sight: Sight, count: int) -> Sums:
            """The queries are the last of `count` slots."""
            if has_gaps and not sits_apart:
                # Each real slot gets the key that lies a window before it.
                assert sight.real_keys is not None
                real = sight.real_keys[:, :count]
                ranks = real.cumsum(1) - (window + 1)
                slots = take(real.argsort(dim=1, descending=True, stable=True), ranks.clamp(min=0))
                k, v = tokens_at(k, slots), tokens_at(v, slots)
                sight = sight.causal_on(lambda marks: take(marks, slots) & real & (ranks >= 0))
            elif not sits_apart:
                # Without the last keys, each query is a window ahead of those that it sees.
                k, v = k[:, :, : count - window], v[:, :, : count - window]
                sight = sight.causal_on(lambda marks: marks[:, : count - window])
            return linear_sums(call._replace(q=q, k=k, v=v), self.features, sight)

        far = [sums(call.q, call.k, call.v, earlier, kv_len)] if kv_len > window else []
        if not self.causal and (q_len > window or sits_apart):
            reverse = sums(call.q.flip(2), call.k.flip(2), call.v.flip(2), later, q_len)
            far.append(reverse.map(lambda x: x.flip(2)))
        return far


def _may_have_gaps(call: Call) -> bool:
    """Whether padding may lie between real tokens."""
    real = call.packing.key_mask
    return real is not None and not (is_free_to_read(real) and pad(real, (1, 1)).diff().sum(1).amax() <= 2)


def _joined(near: Tensor, lse: Tensor, far: list[Sums]) -> Tensor:
    """`fv.merge`, but for masses, which a user's features can make negative."""
    levels = torch.stack([lse, *(sums.level for sums in far)])
    masses = torch.stack([(lse > -torch.inf).to(lse.dtype), *(sums.mass for sums in far)])
    masses, sizes = masses.where(can_divide_by(masses), masses.detach()), masses.detach().abs()
    peak = (levels.detach() + sizes.log()).amax(0).nan_to_num(neginf=0)
    # An empty part may have any level, and `exp(level - peak)` alone can overflow where the mass is tiny.
    sizes = sizes.where(sizes > 0, 1)
    weights = masses / sizes * (levels + sizes.log() - peak).where(masses != 0, -torch.inf).exp()
    total = weights.sum(0)
    shares = (weights / total.where(total != 0, torch.inf)).unsqueeze(-1).unbind()
    out = near * shares[0]
    for sums, share in zip(far, shares[1:]):
        out = out.addcmul_(sums.out, share)
    return out.to(near.dtype)
