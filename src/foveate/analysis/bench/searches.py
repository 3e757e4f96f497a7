"""What calibration searches on each kind of device: the settings, and the calls that each is judged by."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import foveate
from foveate.analysis.bench.ladder import Size
from foveate.engine.vendor import TILES_FROM
from foveate.kernels import Scoring, backend_for, cpu, pager_for
from foveate.kernels.calibration import CANDIDATES, HEADS, KERNELS, TILINGS
from foveate.kernels.cpu import cutting, onednn, whole
from foveate.kernels.cpu.scan.cutting import ELEMENTS_PER_THREAD
from foveate.kernels.paging import PAGE, Pages, Visits
from foveate.methods import Linear, Method
from foveate.patterns import Causal, Chunks, Full, Neighborhood, Pattern, Window, bigbird

Mode = Literal["forward", "backward", "training", "decoding"]
BOTH: tuple[Mode, ...] = "forward", "training"
LONGEST_ON_CPU = 2048  # of a dense call: one twice as long would double the whole run


class Workload(NamedTuple):
    method: Pattern | Method
    size: Size
    mode: Mode
    dtype: torch.dtype = torch.float32

    def prepare(self, device: torch.device) -> Callable[[], list[Tensor]]:
        """A call that can be repeated, and that returns all that it computes."""
        batch, heads, kv_heads, length, size = self.size
        draw = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=self.dtype)
        if self.mode == "decoding":
            pages = torch.arange(batch * (length // PAGE), dtype=torch.int32, device=device).view(batch, 1, -1)
            pool = Pages(*(draw(kv_heads, pages.numel(), PAGE, size) for _ in range(2)))
            visits = Visits(pages, torch.full_like(pages, -1, dtype=torch.int64)[:, None], {})
            token = draw(batch, heads, 1, size)
            return lambda: list(pager_for(device).decode(token, pool, visits, Scoring(size**-0.5)))
        q, k, v, d_out = (draw(batch, count, length, size) for count in (heads, kv_heads, kv_heads, heads))
        leaves = [x.requires_grad_(self.mode != "forward") for x in (q, k, v)]
        attend = partial(foveate.attention, q, k, v, self.method)
        if self.mode == "forward":
            return lambda: [attend()]
        if self.mode == "training":
            return lambda: [(out := attend()).detach(), *torch.autograd.grad(out, leaves, d_out)]
        kept = attend()
        return lambda: list(torch.autograd.grad(kept, leaves, d_out, retain_graph=True))


class Search(NamedTuple):
    built_in: Any
    candidates: list[Any]
    workloads: list[Workload]
    # A crossover only picks one of two routes. This gives, for a value and a length, a value that picks the same.
    route: Callable[[Any, int], Any] = lambda value, length: value


def searches_for(device: torch.device) -> dict[str, Search]:
    """In the order in which they run: a crossover depends on the settings before it."""
    return _on_cpu() if backend_for(device) is cpu else _on_gpu(device)


def _on_cpu() -> dict[str, Search]:
    # A call must span several steps, and those grow with the threads.
    size = Size(min(max(torch.get_num_threads() // 2, 1), 16), 8, 8, 2048, 64)
    patterns = Window(32, 32), Window(511, 0), Causal() & Chunks(700), Neighborhood((32, 64), 13)
    tiled = [Workload(pattern, size, mode) for pattern in patterns for mode in BOTH]
    tiled.append(Workload(Window(1023, 1023), size, "forward"))
    longer = size._replace(length=4096)
    scans = [Workload(Linear("elu", causal=causal), longer, mode) for causal in (True, False) for mode in BOTH]
    found = {
        "onednn": Search(onednn.SUITS_PROCESSOR, CANDIDATES["onednn"], tiled + scans),
        "step-pairs": Search(cpu.PAIRS_PER_THREAD, CANDIDATES["step-pairs"], tiled),
        "read-cost": Search(cutting.READ_COST, CANDIDATES["read-cost"], tiled),
        "scan-elements": Search(ELEMENTS_PER_THREAD, CANDIDATES["scan-elements"], scans),
        "whole-up-to": _whole_up_to(),
        "tiles-from": _tiles_from(TILES_FROM["cpu"], LONGEST_ON_CPU, [64], torch.float32),
    }
    if not (onednn.KEEPS_PRECISION and torch.backends.mkldnn.is_available()):
        del found["onednn"]
    return found


def _on_gpu(device: torch.device) -> dict[str, Search]:
    from foveate.kernels.triton import paging, settings

    found, half, hopper = {}, torch.bfloat16, settings.is_hopper(device)
    for row, candidates in TILINGS.items():
        precision, most, *listed = row.split("-")
        dtype, length = (half, 16384) if precision == "half" else (torch.float32, 4096)
        # Each candidate is compiled once for both patterns of a row.
        patterns = [bigbird(), bigbird(random_blocks=16)] if listed else [Window(127, 0), Window(2047, 0)]
        size = Size(2, 16, 4, length, int(most))
        for kernel in KERNELS:
            workloads = [Workload(x, size, "forward" if kernel == "forward" else "backward", dtype) for x in patterns]
            built_in = settings.built_in(kernel, bool(listed), size.head_size, False, dtype, hopper)
            found[f"{kernel}-{row}"] = Search(built_in, candidates, workloads)
    linear = Linear("elu", causal=True)
    scans = [Workload(linear, Size(1, 16, 16, 32768, size), mode, half) for size in (64, 128) for mode in BOTH]
    steps = [Workload(Causal(), Size(batch, 32, 8, 2**18 // batch, 128), "decoding", half) for batch in (1, 8, 32)]
    return found | {
        "scan-segments": Search(1, CANDIDATES["scan-segments"], scans),
        "decode-programs": Search(paging.PROGRAMS, CANDIDATES["decode-programs"], steps),
        "tiles-from": _tiles_from(TILES_FROM["cuda"], 16384, [64, 128], half),
    }


def _whole_up_to() -> Search:
    lengths, patterns = CANDIDATES["whole-up-to"], (Window(32, 32), Window(127, 0))
    sizes = [Size(1, HEADS, HEADS, length, 64) for length in lengths]
    workloads = [Workload(pattern, size, mode) for size in sizes for pattern in patterns for mode in BOTH]
    return Search(whole.WHOLE_UP_TO, lengths, workloads, lambda value, length: lengths[-1 if length <= value else 0])


def _tiles_from(built_in: int | None, longest: int, head_sizes: list[int], dtype: torch.dtype) -> Search:
    lengths = [length for length in CANDIDATES["tiles-from"] if length and length <= longest]
    sizes = [Size(1, HEADS, HEADS, length, size) for length in lengths for size in head_sizes]
    workloads = [
        Workload(pattern, size, mode, dtype) for size in sizes for pattern in (Full(), Causal()) for mode in BOTH
    ]
    return Search(
        built_in, [*lengths, None], workloads, lambda value, length: lengths[0] if value and length >= value else None
    )
