"""The linear scan under any feature map.

The kernels apply the simple maps themselves. Any other is applied piece by piece, with the state handed on, so that its
features stay in the cache and those of a long sequence never exist at once.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from foveate.engine.scanning import scan
from foveate.features import Exponential, FeatureMap, Polynomial
from foveate.kernels.scanning import LEAST_MASS, TILE, Scan
from foveate.kernels.scoring import LOG2_E
from foveate.kernels.tensors import wide
from foveate.methods.base import Method, State, is_free_to_read, only_real
from foveate.methods.direct import direct_scan

Features = str | Callable[[Tensor], Tensor]
Engine = Callable[[Tensor, Tensor, Tensor, Tensor | None, Scan], tuple[Tensor, Tensor, Tensor | None]]
FUSED = ("elu", "relu")
PIECE = {"cpu": 2**20, "cuda": 2**28}  # features of the queries at one time
# The longest call that a CPU computes as one tile, and its most pairs. A polynomial's pairs spare it many features.
SMALL, SMALL_POLYNOMIAL = (4 * TILE, 2**18), (16 * TILE, 2**23)
FAR = 2**30  # beyond every logarithm of a feature
NO_LEVEL = -2 * FAR  # of a state without keys
HEADROOM = 16  # the logarithm of a token's largest exponential feature, which leaves more room for its smallest


class Sums(NamedTuple):
    out: Tensor
    mass: Tensor  # (batch, heads, q_len) each query's weights add up to `mass * exp(level)`
    level: Tensor
    state: State  # after the last key

    def map(self, function: Callable[[Tensor], Tensor]) -> "Sums":
        return Sums(function(self.out), function(self.mass), function(self.level), self.state)


def checked_features(owner: object, features: Features) -> Features:
    if isinstance(features, type):
        raise TypeError(f"{type(owner).__name__}'s features are a class: call it, as in {features.__name__}(...)")
    if isinstance(features, Method) or (not callable(features) and features not in FUSED):
        raise ValueError(
            f"{type(owner).__name__}'s features must be 'elu', 'relu' or a map of tokens, not {features!r}"
        )
    return features


def mapped_scan(
    features: Features, q: Tensor, k: Tensor, v: Tensor, state: State, options: Scan, keeps_state: bool
) -> Sums:
    """As the engine's scan, but causal queries are the last positions of any number of keys.

    Unless it `keeps_state`, the state in the result is unspecified.
    """
    q_len, kv_len = q.shape[2], k.shape[2]
    if options.causal and q_len > kv_len:
        ahead, real = q_len - kv_len, options.real_queries
        options = options._replace(real_queries=None if real is None else real[:, ahead:])
        sums = mapped_scan(features, q[:, :, ahead:], k, v, state, options, keeps_state)
        return sums.map(lambda x: pad(x, (0, 0) * (x.ndim - 3) + (ahead, 0)))

    width = features.width(q.shape[3]) if isinstance(features, FeatureMap) else q.shape[3]
    kernel = features if type(features) is Polynomial and is_free_to_read(q) else None
    longest, most_pairs = SMALL_POLYNOMIAL if kernel and not keeps_state and state.sums is None else SMALL
    is_small = is_free_to_read(q) and max(q_len, kv_len) <= longest and q.shape[:3].numel() * kv_len <= most_pairs

    def step(keeps_state: bool, *arguments: Any) -> Sums:
        engine: Engine = partial(direct_scan, kernel, keeps_state) if kernel or is_small else scan
        return _step(engine, "identity" if kernel else features, *arguments)

    if is_small:
        return step(keeps_state, q, k, v, state, options)
    most = None if isinstance(features, str) else _most_tokens(q, width)
    most = 4 * TILE if kernel and most else most
    of_queries, of_keys = _cuts(q_len, kv_len, options.causal, most)
    recomputes = len(of_keys) > 1 and width > 8 * q.shape[3] and torch.is_grad_enabled()
    run = partial(checkpoint, step, use_reentrant=False) if recomputes else step

    parts = []
    pieces = zip(_split(of_queries, q, options.real_queries), _split(of_keys, k, v, options.real_keys, options.gates))
    for number, ((queries, real_queries), (keys, values, real_keys, gates)) in enumerate(pieces, 1):
        own = Scan("identity", options.causal and queries.shape[2] == keys.shape[2], real_queries, real_keys, gates)
        *results, state = run(keeps_state or number < len(of_keys), queries, keys, values, state, own)
        parts += [results] if queries.shape[2] else []
    out, mass, level = parts[0] if len(parts) == 1 else (torch.cat(x, 2) for x in zip(*parts))
    return Sums(out, mass, level, state)


def can_divide_by(mass: Tensor) -> Tensor:
    """Whether a gradient stays finite over this mass, even times a feature that the headroom has made large."""
    return mass.abs() > LEAST_MASS[mass.dtype] * math.exp(HEADROOM)


def _most_tokens(q: Tensor, width: int) -> int | None:
    """In one piece. A compiler would unroll the loop, and anew for each length."""
    if torch.compiler.is_compiling():
        return None
    elements = PIECE["cpu" if q.is_cpu else "cuda"]
    return max(2, elements // (q.shape[0] * q.shape[1] * width * TILE)) * TILE


def _cuts(q_len: int, kv_len: int, causal: bool, most: int | None) -> tuple[list[int], list[int]]:
    """How many queries and keys each piece has. Keys that all queries see come first."""
    if (q_len == kv_len or not causal) and (most is None or max(q_len, kv_len) <= most):
        return [q_len], [kv_len]

    def sizes(length: int) -> list[int]:
        return [length] if most is None else [min(most, length - start) for start in range(0, length, most)]

    shared = kv_len - q_len if causal else kv_len
    before, queries = sizes(shared) if shared else [], sizes(q_len)
    return [0] * len(before) + queries, before + (queries if causal else [0] * len(queries))


def _split(sizes: list[int], *tensors: Tensor | None) -> list[tuple[Any, ...]]:
    """Along the tokens. One `split` has one gradient, where each slice would have one as large as the input."""
    if len(sizes) == 1:
        return [tensors]
    return list(zip(*([None] * len(sizes) if x is None else x.split(sizes, min(2, x.ndim - 1)) for x in tensors)))


def _step(engine: Engine, features: Features, q: Tensor, k: Tensor, v: Tensor, state: State, options: Scan) -> Sums:
    if not isinstance(features, str):
        # The kernels hide padding, but its NaN would reach the gradients of the map.
        q, k = only_real(q, options.real_queries), only_real(k, options.real_keys)
    if isinstance(features, Exponential):
        return _exponential_step(engine, features.logarithm(q), features.logarithm(k), v, state, options)
    if isinstance(features, str):
        options = options._replace(features=features)
    else:
        q, k = _called(features, q, k)
    out, mass, sums = engine(q, k, v, state.sums, options)
    return Sums(out, mass, mass.new_zeros(()).expand_as(mass), State(sums))


def _exponential_step(engine: Engine, q: Tensor, k: Tensor, v: Tensor, state: State, options: Scan) -> Sums:
    """From the features' logarithms. Keys are relative to the largest so far, and gates rescale the state."""
    peaks = k.detach().amax(3).nan_to_num().clamp(-FAR, FAR).long() - HEADROOM
    if options.real_keys is not None:
        peaks = peaks.where(options.real_keys[:, None], NO_LEVEL)
    peaks = pad(peaks, (1, 0), value=NO_LEVEL) if state.level is None else torch.cat([state.level, peaks], 2)
    # Each document is lifted above the one before, so that one running maximum serves all.
    lift = 0 if options.gates is None else pad((options.gates == -torch.inf).cumsum(2), (1, 0)) * (4 * FAR)
    levels = (peaks + lift).cummax(2).values - lift
    gates = levels.diff().to(k.dtype).mul(-LOG2_E).clamp(max=0)
    gates = gates if options.gates is None else gates + options.gates

    query_level, key_level = q.detach().amax(3) - HEADROOM, levels[..., 1:].to(k.dtype)
    # A padded key may lie far above the level.
    q, k = (q - query_level[..., None]).exp_(), only_real(k - key_level[..., None], options.real_keys).exp_()
    out, mass, sums = engine(q, k, v, state.sums, options._replace(gates=gates))
    if out.requires_grad:
        out = out.where(can_divide_by(mass)[..., None], out.detach())
    met = key_level[..., -q.shape[2] :] if options.causal else levels[..., -1:].to(k.dtype)
    level = (query_level.unflatten(1, (k.shape[1], -1)) + met[:, :, None]).flatten(1, 2)
    return Sums(out, mass, level, State(sums, levels[..., -1:]))


def _called(features: Callable[[Tensor], Tensor], q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """A piece may have no queries or no keys, and the map is spared those."""

    def call(x: Tensor) -> Tensor:
        y = features(x)
        if not isinstance(y, Tensor) or y.shape[:-1] != x.shape[:-1] or not y.is_floating_point() or not y.shape[-1]:
            found = f"{y.dtype} {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise ValueError(f"a feature map must turn {tuple(x.shape)} into floats along the last axis, not {found}")
        return y if y.dtype == x.dtype else y.to(wide(x.dtype))

    if not q.shape[2]:
        return (k := call(k)).new_empty(*q.shape[:3], k.shape[3]), k
    return (q := call(q)), call(k) if k.shape[2] else q.new_empty(*k.shape[:3], q.shape[3])
