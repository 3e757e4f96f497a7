"""Ring attention beside gathering all keys: `torchrun --nproc-per-node 2 benchmarks/ring.py`.

Times and memory are those of a forward and backward pass on the rank that needs most. The error is the largest
against `fv.attention` on the whole sequence, over the output and the gradients.
"""

import argparse
import os
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import foveate as fv
from foveate.analysis.measuring import median_seconds, peak_bytes, synchronize
from foveate.distributed import attention, gather, shard

METHODS = "Causal()", "Window(255, 0)", "Linear('elu', causal=True)"


def gathered(q: Tensor, k: Tensor, v: Tensor, method: fv.Pattern) -> Tensor:
    """The usual way without a ring: every rank fetches all keys, and attends from its two chunks."""
    k, v, chunks = gather(k, 2), gather(v, 2), 2 * dist.get_world_size()
    stops = [k.shape[2] * count // chunks for count in (dist.get_rank() + 1, chunks - dist.get_rank())]
    return torch.cat([fv.attention(x, k[:, :, :n], v[:, :, :n], method) for x, n in zip(q.chunk(2, 2), stops)], 2)


def step(attend: Callable[..., Tensor], inputs: list[Tensor], method: fv.Pattern | fv.Method) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    out = attend(*leaves, method)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3])]


def largest(value: float, device: torch.device) -> float:
    dist.all_reduce(result := torch.tensor(float(value), device=device), dist.ReduceOp.MAX)
    return result.item()


def cost(call: Callable[[], object], device: torch.device) -> str:
    synchronize(device)
    dist.barrier()
    if device.type == "cuda":
        seconds = median_seconds(call, device)
    else:
        # Ranks may share cores, so on a CPU each counts its own time, that of its transfers included.
        seconds = statistics.median(timeit.repeat(call, timer=time.process_time, number=1, repeat=3))
    return f"{largest(seconds, device) * 1000:,.0f} | {largest(peak_bytes(call, device), device) / 2**20:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="rounded up to a multiple of twice the ranks")
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--store", type=Path, help="a new file through which the ranks meet, in place of a port")
    options, rank, ranks = parser.parse_args(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, dtype, backend = torch.device("cpu"), torch.float32, "gloo"
    if torch.cuda.is_available():
        device, dtype = torch.device("cuda", int(os.environ["LOCAL_RANK"])), torch.bfloat16
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, options.store and options.store.absolute().as_uri(), world_size=ranks, rank=rank)

    torch.manual_seed(0)
    whole = list(torch.randn(4, 1, options.heads, options.tokens + -options.tokens % (2 * ranks), 64).to(device, dtype))
    local = [shard(x, 2) for x in whole]
    rows = ["| Method | Ring, ms | MiB | Gathered, ms | MiB | Error |", "|---|---|---|---|---|---|"]
    for text in METHODS:
        method = fv.parse(text)
        # Both run once first, which warms up the plans and the allocator.
        found, _ = ([gather(x, 2) for x in step(attend, local, method)] for attend in (attention, gathered))
        costs = [cost(partial(step, attend, local, method), device) for attend in (attention, gathered)]
        if rank == 0:
            error = max(float((x - y).abs().max()) for x, y in zip(found, step(fv.attention, whole, method)))
            rows.append(f"| `{text}` | {' | '.join(costs)} | {error:.0e} |")
    if rank == 0:
        print(*rows, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
