"""How each layer of a model rotates its queries and keys, found by watching it do so.

Configs do not tell which features rotate or how they pair up, and some layers do not rotate at all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from foveate.hf.handles import Handle
from foveate.hf.layers import parts
from foveate.hf.serving import cache_keyword
from foveate.kernels.tensors import wide
from foveate.methods.base import Call

FAR = 1_000_003  # a position at which every pair has turned, and any scale that grows with the position shows
MOST_ERROR = 0.03  # a few times bfloat16's rounding


class Turn(NamedTuple):
    cos: Tensor  # (batch or 1, 1, length, size)
    sin: Tensor
    partners: Tensor  # (size,)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.index_select(3, self.partners), self.sin).to(x.dtype)


@dataclass(frozen=True, eq=False)
class Rotary:
    module: nn.Module
    name: str  # of its buffer of frequencies, which is read when it is needed, since casting a model rounds it
    partners: Tensor  # (size,) each feature's
    pairs: Tensor  # (size,) the number of its frequency
    signs: Tensor  # (size,) -1 and 1 within a pair, and 0 where a feature does not rotate

    def angles(self, positions: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """`(batch, 1, length, size)` in float64 on the host, but rounded to `dtype`. Models round to float32."""
        frequencies = self.module.get_buffer(self.name).cpu().to(dtype)[self.pairs] * self.signs
        return (positions.cpu().to(dtype)[:, None, :, None] * frequencies).double()

    def turn(self, angles: Tensor, like: Tensor) -> Turn:
        cos, sin = (x.to(wide(like.dtype)).to(like.device) for x in (angles.cos(), angles.sin()))
        return Turn(cos, sin, self.partners.to(like.device))

    def correction(self, positions: Tensor, like: Tensor) -> Turn:
        """Takes the rounding out of the model's angles. At a million tokens that is up to 0.03 radians."""
        return self.turn(self.angles(positions) - self.angles(positions, torch.float32), like)


class _Watcher(transformers.Cache):
    """Notes each layer's queries and keys. Its attention gives zeros, so no layer's input depends on a position."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.seen: dict[int, Tensor] = {}

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        return (Handle(partial(self._attend, layer_idx), key_states, value_states),) * 2

    def _attend(self, index: int, layer: nn.Module, call: Call, *unused: Any) -> Tensor:
        self.seen[index] = torch.cat([call.q, call.k], 1).float().cpu()
        return call.q.new_zeros(*call.q.shape[:3], call.v.shape[3])


@torch.no_grad()
def rotaries(model: nn.Module) -> list[Rotary | None]:
    """Each layer's, from one token at the positions 0 and `FAR`. Layers that rotate alike share one."""
    outermost, refusal = parts(model)[0], f"positions='cache' has no meaning for {type(model).__name__}"
    sources = [
        (module, name)
        for module in outermost.get_decoder().modules()
        for name, _ in module.named_buffers(recurse=False)
        if name.endswith("inv_freq") and "original" not in name
    ]
    if not sources:
        raise ValueError(f"{refusal}: it has no rotary positions")
    for module, _ in sources:
        if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
            raise ValueError(f"{refusal}: its rotary frequencies ({module.rope_type}) change with the text's length")
    positions, watcher = torch.tensor([[0], [FAR]], device=outermost.device), _Watcher()
    tokens = torch.full_like(positions, outermost.config.get_text_config().vocab_size // 2)
    outermost(input_ids=tokens, position_ids=positions, use_cache=True, **{cache_keyword(outermost): watcher})
    sizes = {x.shape[3] for x in watcher.seen.values()}
    candidates = {size: [None, *(x for source in sources for x in _layouts(*source, size))] for size in sizes}
    found = []
    for index, x in watcher.seen.items():
        fitting = (one for one in candidates[x.shape[3]] if _fits(one, *x.split(1)))
        try:
            found.append(next(fitting))
        except StopIteration:
            raise ValueError(f"{refusal}: positions do more than rotate layer {index}'s queries and keys") from None
    return found


def _layouts(module: nn.Module, name: str, size: int) -> Iterator[Rotary]:
    """The first or the last features rotate, in pairs of neighbours or across halves, one way or the other."""
    count = len(module.get_buffer(name))
    within = torch.arange(2 * count)
    orders = [within.view(2, -1), within.view(-1, 2).T] if 2 * count <= size else []
    for order, start, sign in product(orders, {0, size - 2 * count}, (1, -1)):
        partners, (pairs, signs), features = torch.arange(size), torch.zeros(2, size, dtype=torch.int64), order + start
        partners[features], pairs[features] = features.flip(0), torch.arange(count)
        signs[features] = torch.tensor([[-sign], [sign]])
        yield Rotary(module, name, partners, pairs, signs)


def _fits(rotary: Rotary | None, near: Tensor, far: Tensor) -> bool:
    if rotary is not None:
        near = rotary.turn(rotary.angles(torch.tensor([[FAR]]), torch.float32), near)(near)
    return bool((near - far).norm() < MOST_ERROR * far.norm())
