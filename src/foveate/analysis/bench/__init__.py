"""The ladder: foveate beside its peers, row by row, with the distance to what the hardware could do."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from foveate.analysis.bench.decoding import DECODING_SIZES, decode_row, decode_window
from foveate.analysis.bench.extremes import EXTREMES
from foveate.analysis.bench.floor import Rates, visible_pairs
from foveate.analysis.bench.methods import MAKERS
from foveate.analysis.bench.race import Race, Yardsticks, random_tensors
from foveate.analysis.bench.sweeps import lengths, throughput
from foveate.analysis.bench.turns import Entry
from foveate.analysis.labels import cause
from foveate.analysis.measuring import environment, usable_device

OTHERS = {"decode-window": decode_window, **EXTREMES}
SWEEPS = {"throughput": throughput, "lengths": lengths}
NAMES = (*MAKERS, *DECODING_SIZES, *OTHERS, *SWEEPS)
SHORTEST, LONGEST = 128, 2**17
LONGEST_WITH_MASKS = 16384  # a dense bias of this length takes 8 GiB
GENERAL_PEERS = ("FlexAttention", "masked SDPA")  # those that take any pattern


def bench(
    names: Sequence[str] = (),
    *,
    device: str | None = None,
    length: int | None = None,
    random_shapes: int | None = None,
    backward: bool = True,
    peers: bool = True,
    minutes: float | None = None,
    progress: Callable[[str], None] = lambda doing: None,
) -> dict[str, Any]:
    """Run the named rows, or all of them. The result is what `foveate bench --json` prints.

    A row that fails, or is not done within `minutes`, is listed under `failures`, and costs no other.
    """
    place, names = usable_device(device), list(dict.fromkeys(names or NAMES))
    dtype = torch.float32 if place.type == "cpu" else torch.bfloat16
    for name in names:
        if name not in NAMES:
            raise ValueError(f"unknown row {name!r}: choose from {', '.join(NAMES)}")
    longest = LONGEST_WITH_MASKS if peers and place.type == "cpu" else LONGEST
    if length is not None and not SHORTEST <= length <= longest:
        raise ValueError(f"the length must be from {SHORTEST} to {longest:,}, not {length:,}")
    if minutes is not None and not minutes > 0:
        raise ValueError(f"the minutes must be more than 0, not {minutes}")

    start, rates, yardsticks = time.monotonic(), Rates.measure(place, dtype), Yardsticks()
    modes = ("forward", "backward") if backward else ("forward",)

    def announce(*doing: str) -> None:
        if minutes is not None and time.monotonic() - start > 60 * minutes:
            raise ValueError(f"the limit of {minutes:g} minutes was reached")
        progress(", ".join(doing))

    def race_row(name: str) -> dict[str, Any]:
        row = MAKERS[name](name, place, random_shapes, length)
        race, pairs = Race(row, random_tensors(row.size, place, dtype), peers), visible_pairs(row, place)
        result = {"row": name, "method": repr(row.subject), "label": row.label, "kind": row.kind, **row.size._asdict()}
        for mode in modes if row.has_gradients else ("forward",):
            entries = race.run(mode == "backward", yardsticks, partial(announce, name, mode))
            result[mode] = _standings(entries, rates.floor(row, pairs, dtype, mode == "backward"))
        return result | {"pairs": pairs, "density": race.density()}

    def measure(name: str) -> tuple[str, Iterable[dict[str, Any]]]:
        """Where in the report its results go, and the results."""
        if name in MAKERS:
            return "rows", [race_row(name)]
        if name in DECODING_SIZES:
            return "decoding", [decode_row(name, place, dtype, rates, random_shapes, length, peers)]
        if name in SWEEPS:
            return name, SWEEPS[name](place, dtype, length, modes, partial(announce, name))
        return name.replace("-", "_"), OTHERS[name](place, dtype)

    report: dict[str, Any] = {"environment": environment(place), "dtype": str(dtype).removeprefix("torch.")}
    report |= {"tokens": length, "random_shapes": random_shapes, "rates": rates._asdict(), "rows": [], "failures": {}}
    for name in names:
        try:
            announce(name)
            part, results = measure(name)
            for result in results:  # a sweep that is cut short keeps what it has
                report.setdefault(part, []).append(result)
                if result.get("problem"):
                    where = f"{name}, {result['name']}, {result['length']:,} tokens, {result['mode']}"
                    report["failures"][where] = result["problem"]
        except Exception as error:
            report["failures"][name] = cause(error)
    # On a GPU, biased rows count among the sparse ones.
    counted = ["sparse"] if place.type == "cpu" else ["sparse", "biased"]
    report["sparse_geometric_means"] = _means([row for row in report["rows"] if row["kind"] in counted])
    return report | {"seconds": time.monotonic() - start}


def _standings(entries: list[Entry], floor: float | None) -> dict[str, Any]:
    ours, *peers = entries
    assert ours.seconds is not None
    speedups = {peer.name: peer.seconds / ours.seconds for peer in peers if peer.seconds is not None}
    return {
        "foveate": asdict(ours),
        "peers": [asdict(peer) for peer in peers],
        "floor_seconds": floor,
        "speedup": min(speedups.values(), default=None),
        "speedup_over_general": min((speedups[name] for name in GENERAL_PEERS if name in speedups), default=None),
    }


def _means(rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    means: dict[str, dict[str, float]] = {}
    for mode in ("forward", "backward"):
        for figure in ("speedup", "speedup_over_general"):
            if values := [row[mode][figure] for row in rows if row.get(mode, {}).get(figure)]:
                means.setdefault(mode, {})[figure] = statistics.geometric_mean(values)
    return means
