"""Exact attention nearby and linear attention beyond, under one normaliser (as in Based and LoLCATs)."""

import torch
from torch import Tensor

from foveate.methods import sights
from foveate.methods.base import Call, Method, Result
from foveate.methods.mapped import Features, Sums, checked_features
from foveate.methods.sights import Sight, linear_sums
from foveate.patterns import Window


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
        far = self._earlier(call) + ([] if self.causal else self._later(call))
        return _joined(near, lse, far) if far else near, None

    def extra_repr(self) -> str:
        return f"{self.window}, {self.features!r}, causal={self.causal}"

    def _earlier(self, call: Call) -> list[Sums]:
        if (count := call.k.shape[2] - self.window) <= 0:
            return []
        if call.is_packed:
            numbering = call.numbering()
            sight = sights.before(
                numbering, 0, numbering.queries.position - self.window + 1, numbering.keys.position == 0
            )
            return [linear_sums(call, self.features, sight)]
        # Queries are the last positions, so without the last keys each is a window ahead of those that it sees.
        return [linear_sums(call._replace(k=call.k[:, :, :count], v=call.v[:, :, :count]), self.features, Sight(True))]

    def _later(self, call: Call) -> list[Sums]:
        """The same in reverse order."""
        q_len, kv_len = call.q.shape[2], call.k.shape[2]
        if call.is_packed or q_len > kv_len:
            numbering, count = call.numbering(), kv_len
            sight = sights.after(numbering, numbering.queries.position + self.window)
        elif (count := q_len - self.window) > 0:
            sight = Sight(True)
        else:
            return []
        reverse = call._replace(q=call.q.flip(2), k=call.k[:, :, -count:].flip(2), v=call.v[:, :, -count:].flip(2))
        return [linear_sums(reverse, self.features, sight).map(lambda x: x.flip(2))]


def _joined(near: Tensor, lse: Tensor, far: list[Sums]) -> Tensor:
    """`fv.merge`, but for masses, which a user's features can make negative."""
    levels = torch.stack([lse, *(sums.level for sums in far)])
    masses = torch.stack([(lse > -torch.inf).to(lse.dtype), *(sums.mass for sums in far)])
    sizes = masses.detach().abs()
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
