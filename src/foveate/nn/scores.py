"""Softmax attention under a pattern, with a learned score in place of `q·k`. `fv.nn.Attention` builds these."""

import torch
from torch import Tensor, nn

from foveate.cache.decoders import Decoder, PatternDecoder
from foveate.cache.reading import Reading
from foveate.engine.arguments import LARGEST_HEAD
from foveate.engine.rows import dot_products, softmax_rows
from foveate.functional import merge
from foveate.kernels.cpu import additive
from foveate.kernels.scoring import Bias
from foveate.kernels.tensors import wide
from foveate.methods.base import OPTIONS, Call, Method, Result, run, weights_shape
from foveate.patterns import Full, Pattern
from foveate.patterns.bands import Offsets
from foveate.patterns.ranges import FAR
from foveate.planning.rows import visible_to

RADIUS = 16


class Scored(Method):
    options = OPTIONS

    def __init__(self, pattern: Pattern | Method, *shape: int) -> None:
        super().__init__()
        if not isinstance(pattern, Pattern):
            name = type(self).__name__.lower()
            raise ValueError(f"{pattern!r} cannot honour the {name} score, which needs a pattern such as fv.Causal()")
        self.pattern, self.causal = pattern, pattern.is_causal()
        self.weight = nn.Parameter(torch.empty(weights_shape(self, *shape)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def is_causal(self, within: Pattern) -> bool:
        return (within & self.pattern).is_causal()

    def weigh(self, call: Call, rows: Tensor) -> Tensor:
        visible = visible_to(rows, call.within & self.pattern, call.packing, call.shape)
        return softmax_rows(self._products(call, rows), rows, visible, call.scoring)[0]

    def extra_repr(self) -> str:
        return repr(self.pattern)

    def _products(self, call: Call, rows: Tensor) -> Tensor:
        """What takes the place of `q·k` in these rows, in float32 or wider."""
        raise NotImplementedError


class Additive(Scored):
    """`weight[head]·tanh(q_i + k_j)` (Bahdanau et al., 2015)."""

    def __init__(self, pattern: Pattern | Method, heads: int, head_dim: int) -> None:
        super().__init__(pattern, heads, head_dim)
        self.positional = type(pattern) is not Full

    def forward(self, call: Call) -> Result:
        call = call._replace(q=self._with_weight(call.q), scoring=call.scoring._replace(is_additive=True))
        return call.softmax(call.within & self.pattern)

    def _products(self, call: Call, rows: Tensor) -> Tensor:
        q, k = self._with_weight(call.q[:, :, rows]).to(wide(call.q.dtype)), call.k.flatten(0, 1)
        return additive.products(q.reshape(len(k), -1, q.shape[3]), k.to(q.dtype)).view(*q.shape[:3], -1)

    def _with_weight(self, q: Tensor) -> Tensor:
        return torch.cat([q, self.weight.to(q.dtype)[:, None].expand_as(q)], 3)


class Relative(Scored):
    """`q_i·(k_j + weight[clamp(j - i, -radius, radius) + radius])` (Shaw et al., 2018).

    Each band of offsets `j - i` is a plain dot product, which the engine's kernels compute, and the bands are merged.
    """

    def __init__(self, pattern: Pattern | Method, radius: int, head_dim: int) -> None:
        super().__init__(pattern, 2 * self._count("radius", radius) + 1, head_dim)
        if head_dim >= LARGEST_HEAD:
            raise ValueError(f"the relative score needs heads of fewer than {LARGEST_HEAD} features, not {head_dim}")
        self.radius = len(self.weight) // 2

    def forward(self, call: Call) -> Result:
        pattern, scoring, (q_len, size) = call.within & self.pattern, call.scoring, call.q.shape[2:]
        if q_len <= 2 * size and scoring.bias is None and scoring.softcap is None:
            # The bias of so few rows is about as large as the keys and values, and one pass is faster than several.
            bias = Bias(self._terms(call, slice(None), scoring.scale))
            return call._replace(scoring=scoring._replace(bias=bias)).softmax(pattern)

        start, stop, room = 1 - self.radius, 1 if pattern.is_causal() else self.radius, LARGEST_HEAD - size
        bands = [(first, min(first + room, stop)) for first in range(start, stop, room)]
        bands += [(-FAR, start)] if pattern.is_causal() else [(-FAR, start), (stop, FAR)]
        bands = [(first, last) for first, last in bands if first < q_len and last > 1 - call.k.shape[2]]
        # The sinks count once.
        scorings = [scoring] + [scoring._replace(sink_logits=None)] * (len(bands) - 1)
        results = [
            self._within(call._replace(scoring=own, needs_lse=True), *band).softmax(pattern & Offsets(*band))
            for band, own in zip(bands, scorings)
        ]
        return merge(*results)  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        return f"{self.pattern!r}, radius={self.radius}"

    def _within(self, call: Call, start: int, stop: int) -> Call:
        """The call whose dot products are the scores of this band.

        Beyond the radius, all keys get one vector. Within it, a key's position modulo the band's width tells its
        offset. So keys get that residue as one-hot features, and queries their products with the offsets in that order.
        """
        if start == -FAR or stop == FAR:
            return call._replace(k=call.k + self.weight[0 if start == -FAR else -1].to(call.k.dtype))
        q, k, numbering = call.q, call.k, call.numbering(positional=False)
        residues = torch.arange(width := stop - start, device=q.device)
        products = q @ self.weight[start + self.radius : stop + self.radius].to(q.dtype).T
        order = (residues - start - numbering.queries.position[:, None, :, None]) % width
        one_hot = (numbering.keys.position[:, None, :, None] % width == residues).to(k.dtype)
        q = torch.cat([q, products.gather(3, order.expand_as(products))], 3)
        return call._replace(q=q, k=torch.cat([k, one_hot.expand(*k.shape[:3], -1)], 3))

    def _products(self, call: Call, rows: Tensor) -> Tensor:
        return dot_products(call.q[:, :, rows], call.k).add_(self._terms(call, rows, 1))

    def _terms(self, call: Call, rows: Tensor | slice, scale: float) -> Tensor:
        """`(batch, heads, rows, kv_len)`: what the offsets add to the scores."""
        q, numbering = call.q[:, :, rows], call.numbering(positional=False)
        offsets = numbering.keys.position[:, None, None] - numbering.queries.position[:, None, rows, None]
        entries = offsets.clamp(-self.radius, self.radius).long() + self.radius
        return (q @ (self.weight * scale).to(q.dtype).T).gather(3, entries.expand(*q.shape[:3], -1))


def scored(method: Pattern | Method, score: str, radius: int | None, heads: int, head_dim: int) -> Pattern | Method:
    """What a layer with this score passes to `fv.attention`."""
    if score == "relative":
        return Relative(method, RADIUS if radius is None else radius, head_dim)
    if radius is not None:
        raise ValueError(f"only the relative score has a radius, and this one is {score!r}")
    return Additive(method, heads, head_dim) if score == "additive" else method


class ScoredDecoder(Decoder):
    """It keeps every page from the first that its pattern may still see, so that positions have no gaps."""

    def __init__(self, method: Scored) -> None:
        super().__init__(method)
        self.plain = PatternDecoder(method.pattern)

    def rerun(self, reading: Reading) -> Result:
        return run(self.method, reading.recent())

    def needs(self, query: int, start: int, stop: int) -> bool:
        return self.plain.needs(query, 0, stop)
