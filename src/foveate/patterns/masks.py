"""Patterns that the caller spells out by slot, as a tensor or a function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveate.patterns.base import Pattern, immutable
from foveate.patterns.tables import Table
from foveate.patterns.tickets import Ticket
from foveate.patterns.tokens import Shape, Tokens
from foveate.patterns.tracing import MaskMod, trace

# What PyTorch turns off by default.
_EXCLUDED = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


@immutable
class Mask(Table):
    """`tensor[..., row, j]`, for a bool tensor that broadcasts to `(batch, heads, q_len, kv_len)`."""

    tensor: Tensor
    positional = False

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        rows, columns = self.tensor.shape
        return self.tensor[queries.index % rows, keys.index % columns]

    def planes(self, shape: Shape) -> tuple[int, int]:
        rows, columns = self.tensor.shape[-2:]
        if rows not in (1, shape.q_len) or columns not in (1, shape.kv_len):
            raise ValueError(f"{self!r} does not broadcast to {shape.q_len} queries and {shape.kv_len} keys")
        return super().planes(shape)


@immutable
class Rule(Pattern):
    """`mask_mod(b, h, row, j)`, a FlexAttention mask function as it is."""

    mask_mod: MaskMod
    arithmetic = False
    positional = False

    def __post_init__(self) -> None:
        if not callable(self.mask_mod):
            raise TypeError(f"Rule takes a function of (b, h, row, j), not {type(self.mask_mod).__name__}")
        object.__setattr__(self, "ticket", None if torch.compiler.is_compiling() else Ticket.issue(self.mask_mod))

    def __reduce__(self) -> tuple[Any, ...]:
        return Rule, (self.mask_mod,)

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        zero = queries.index.new_zeros((), dtype=torch.long)
        for_row = torch.vmap(lambda row, j: self.mask_mod(zero, zero, row, j), in_dims=(None, 0))
        # An operator may run inside a dispatch mode, which turns vmap off. A compiled graph does on its first call.
        with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), _EXCLUDED), _IndexUnderVmap():
            return torch.vmap(torch.vmap(for_row, in_dims=(0, None)))(
                queries.index[:, :, 0].long(), keys.index[:, 0].long()
            )

    def planes(self, shape: Shape) -> tuple[int, int]:
        traced = trace(self.mask_mod)
        return shape.batch if traced.reads_sequence else 1, shape.heads if traced.reads_head else 1

    def plane(self, sequence: int, head: int, device: torch.device) -> Pattern:
        return Rule(lambda b, h, row, j: self.mask_mod(b + sequence, h + head, row, j))


class _IndexUnderVmap(TorchFunctionMode):
    """`table[row]` reads a scalar index with `item()`, which vmap cannot. Keep the index a tensor."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **kwargs or {})
        table, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        for axis, item in reversed(list(enumerate(index))):
            if isinstance(item, int):
                table = table.select(axis, item)
        index = tuple(item for item in index if not isinstance(item, int))
        if any(isinstance(item, Tensor) for item in index) and all(
            isinstance(item, Tensor) or item == slice(None) for item in index
        ):
            return torch.ops.aten.index(table, [item if isinstance(item, Tensor) else None for item in index])
        return func(*args)
