"""The ladder: foveate beside its peers, row by row, with the distance to what the hardware could do."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch

from foveate.analysis.bench.decoding import DECODING_SIZES, decode_row, decode_window
from foveate.analysis.bench.extremes import EXTREMES
from foveate.analysis.bench.floor import Rates, visible_pairs
from foveate.analysis.bench.ladder import ROWS, make_row
from foveate.analysis.bench.methods import METHOD_ROWS, make_method_row
from foveate.analysis.bench.race import Entry, Race, Yardsticks
from foveate.analysis.measuring import environment, usable_device

MAKERS = dict.fromkeys(ROWS, make_row) | dict.fromkeys(METHOD_ROWS, make_method_row)
OTHERS = {"decode-window": decode_window, **EXTREMES}
NAMES = (*MAKERS, *DECODING_SIZES, *OTHERS)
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
    progress: Callable[[str], None] = lambda doing: None,
) -> dict[str, Any]:
    """Run the named rows, or all of them. The result is what `foveate bench --json` prints."""
    place, names = usable_device(device), list(dict.fromkeys(names or NAMES))
    dtype = torch.float32 if place.type == "cpu" else torch.bfloat16
    for name in names:
        if name not in NAMES:
            raise ValueError(f"unknown row {name!r}: choose from {', '.join(NAMES)}")
    longest = LONGEST_WITH_MASKS if peers and place.type == "cpu" else LONGEST
    if length is not None and not SHORTEST <= length <= longest:
        raise ValueError(f"the length must be from {SHORTEST} to {longest:,}, not {length:,}")

    # On a GPU, biased rows count among the sparse ones.
    counted = ["sparse"] if place.type == "cpu" else ["sparse", "biased"]
    rates, rows = Rates.measure(place, dtype), []
    yardsticks: Yardsticks = {}
    for row in [MAKERS[name](name, place, random_shapes, length) for name in names if name in MAKERS]:
        race, pairs = Race(row, place, dtype, peers, yardsticks), visible_pairs(row, place)
        result = {"row": row.name, "method": repr(row.subject), "kind": row.kind, **row.size._asdict()}
        trains = backward and (row.method is None or row.method.has_gradients)
        for mode in ("forward", "backward") if trains else ("forward",):
            entries = race.run(mode == "backward", lambda doing: progress(f"{row.name}, {mode}: {doing}"))  # noqa: B023
            result[mode] = _standings(entries, rates.floor(row, pairs, dtype, mode == "backward"))
        rows.append(result | {"pairs": pairs, "density": race.density()})
    report: dict[str, Any] = {"environment": environment(place), "dtype": str(dtype).removeprefix("torch.")}
    report["rates"] = rates._asdict()
    report |= {"rows": rows, "sparse_geometric_means": _means([row for row in rows if row["kind"] in counted])}
    for name in [name for name in DECODING_SIZES if name in names]:
        progress(name)
        report.setdefault("decoding", []).append(decode_row(name, place, dtype, rates, random_shapes, length, peers))
    for name in [name for name in OTHERS if name in names]:
        progress(name)
        report[name.replace("-", "_")] = OTHERS[name](place, dtype)
    return report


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
