"""All that ranks say to each other. What one of them finds wrong, all of them raise."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from foveate.distributed.layout import Layout

Group = dist.ProcessGroup | DeviceMesh | None
Parcels = Sequence[tuple[int, Sequence[Tensor]]]  # contiguous tensors, by the rank at the other end

_exchanges: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()  # of statements, so far


@dataclass
class Statement:
    """What a rank says of a call."""

    terms: dict[str, str] = field(default_factory=dict)  # must be the same on every rank
    length: int = 0  # of its shard
    offer: int = 0  # stays only if all ranks make it


class Transfer(NamedTuple):
    works: list[Any]
    sent: Parcels  # held until they have left
    received: Parcels

    def wait(self) -> Parcels:
        for work in self.works:
            work.wait()
        return self.received


class Ring:
    layout: Layout  # once the ranks have agreed
    serial: int  # of that agreement, which is the same on all ranks

    def __init__(self, group: Group) -> None:
        if not dist.is_initialized():
            raise RuntimeError("fv.distributed needs torch.distributed.init_process_group(), as under torchrun")
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"group must be one axis of a mesh, such as mesh['sequence'], not {group.ndim} axes")
            group = group.get_group()
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a DeviceMesh or a process group that this rank is in, not {group!r}")
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def swap(self, x: Tensor) -> Tensor:
        """`x[r]` goes to rank `r`, and `result[r]` comes from it. It has a gradient."""
        return _Swap.apply(x, self)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`. Each pair talks directly, so every rank notices one that has died."""
        return self.swap(x.expand(self.size, *x.shape))

    def check_sends(self, device: torch.device) -> None:
        """Gloo would read a GPU's addresses as the host's."""
        if device.type == "cuda" and "cuda:gloo" in dist.get_backend_config(self.group):
            raise ValueError("gloo cannot send keys between GPUs: name the back end 'cpu:gloo,cuda:nccl'")

    def start(self, sends: Parcels, receives: Parcels) -> Transfer:
        """NCCL matches by order alone, and a group's first operation needs all ranks. So a `swap` must come first."""
        operations = [
            dist.P2POp(operation, x, group=self.group, group_peer=peer)
            for operation, parcels in [(dist.irecv, receives), (dist.isend, sends)]
            for peer, tensors in parcels
            for x in tensors
        ]
        return Transfer(dist.batch_isend_irecv(operations) if operations else [], sends, receives)

    @contextmanager
    def agreeing(self) -> Iterator[Statement]:
        """Raise on every rank if the body raises on any, or if their statements do not fit. The body must not talk."""
        statement = Statement()
        try:
            yield statement
        except Exception as error:
            self._compare(Statement({"error": f"{type(error).__name__}: {error}"}))
            raise
        headers, statements = self._compare(statement)
        for rank, terms in enumerate(statements):
            if "error" in terms:
                raise RuntimeError(f"rank {rank} failed with {terms['error']}")
        for rank, terms in enumerate(statements):
            for name, first in statements[0].items():
                if terms.get(name) != first:
                    raise ValueError(f"ranks disagree on {name}: rank 0 has {first}, rank {rank} has {terms.get(name)}")
        lengths, offers = headers
        statement.offer *= len(set(offers)) == 1
        self.layout = Layout(sum(lengths), self.size)
        if lengths != self.layout.lengths:
            raise ValueError(
                f"ranks disagree on the length: their shards have {lengths} tokens, "
                f"but fv.distributed.shard cuts {sum(lengths)} into {self.layout.lengths}"
            )

    def agree_on_backward(self) -> None:
        """Messages carry no names, so the backward passes of two calls of one shape would trade gradients."""
        with Ring(self.group).agreeing() as statement:
            statement.terms = {"the function": f"the backward pass of call {self.serial}"}

    def _compare(self, statement: Statement) -> tuple[list[list[int]], list[dict[str, str]]]:
        """All lengths and offers and, only if they differ, all terms."""
        self.serial = _exchanges[self.group] = _exchanges.get(self.group, 0) + 1
        # Through a back end for the CPU, reading the answer does not wait for the GPU.
        device = "cpu" if "cpu" in dist.get_backend_config(self.group) else torch.accelerator.current_accelerator()
        text = json.dumps(statement.terms).encode()
        digest = int.from_bytes(hashlib.sha256(text).digest()[:7])
        header = torch.tensor([digest, len(text), statement.length, statement.offer], device=device)
        digests, sizes, *headers = self.gather(header).T.tolist()
        if len(set(digests)) == 1:
            return headers, []
        texts = self.gather(torch.tensor(list(text.ljust(max(sizes))), dtype=torch.uint8, device=device))
        return headers, [json.loads(bytes(row)) for row in texts.tolist()]


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ring: Ring) -> Tensor:
        ctx.ring, result = ring, x.new_empty(x.shape)
        if x.numel():
            # As bytes, which every back end takes.
            received, sent = (y.contiguous().view(-1).view(torch.uint8) for y in (result, x))
            dist.all_to_all_single(received, sent, group=ring.group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.ring.agree_on_backward()
        return ctx.ring.swap(gradient), None
