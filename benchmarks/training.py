"""Train the example's model with every method at an equal budget: `python benchmarks/training.py`."""

import argparse
import json
import runpy
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

from foveate.analysis.measuring import median_seconds, peak_bytes

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "train.py"))
LENGTH, TIMED_LENGTH = 128, 4096
# Each row's method, and any further arguments of the example.
CAUSAL = {
    "dense": ("Causal()", ""),
    "window": ("Window(15, 0)", ""),
    "sinks": ("Causal() & (Sinks(4) | Window(15, 0))", ""),
    "global": ("Window(15, 0)", "--global-tokens 1"),
    "hierarchy": ("Mix(Window(15, 0), Pooled(4, causal=True))", ""),
    "memory": ("Window(15, 0)", "--memory 16"),
    "strided": ("sparse_transformer(16)", ""),
    "fixed": ("sparse_transformer(16, 'fixed', 2)", ""),
    "elu": ("Linear('elu', causal=True)", ""),
    "relu": ("Linear('relu', causal=True)", ""),
    "exp": ("Linear(Exp(16), causal=True)", ""),
    "polynomial": ("Linear(Polynomial(2), causal=True)", ""),
    "decay": ("Linear(causal=True, decay=[0.5, 0.9, 0.99, 1])", ""),
    "performer": ("Performer(16, 64, causal=True)", ""),
    "local-linear": ("LocalLinear(16, causal=True)", ""),
    "lsh": ("LSH(16, causal=True, buckets=4)", ""),
    "routing": ("Routing(16, 4, 32, causal=True)", ""),
    "router": ("Router(16, 16, 2, causal=True)", ""),
    "learned-blocks": ("LearnedBlocks(4, {length}, 16, 0.5, causal=True)", ""),
    "experts": ("Causal()", "--experts 4"),
}
MASKED = {
    "full": ("Full()", ""),
    "two-sided": ("Window(8, 8)", ""),
    "two-sided-global": ("Window(8, 8)", "--global-tokens 8"),
    "longformer": ("longformer(16, [0, 1, 2, 3])", ""),
    "bigbird": ("bigbird(8, 3, 1, 1)", ""),
    "linformer": ("Linformer({length}, 32)", ""),
    "nystrom": ("Nystrom(32)", ""),
}
ROWS = CAUSAL | MASKED


def training(name: str, *arguments: str, length: int = LENGTH) -> Any:
    method, extras = ROWS[name]
    own = ["--method", method.format(length=length), "--length", str(length), *extras.split()]
    return EXAMPLE["Training"](EXAMPLE["parser"].parse_args([*arguments, *own]))


def quality(name: str, arguments: list[str]) -> dict[str, float]:
    text, recall = (training(name, *arguments, "--task", task) for task in ("text", "recall"))
    weights = sum(x.numel() for x in text.model.parameters())
    return {"weights": weights, "loss": text.run(lambda _: None)[0], "recall": recall.run(lambda _: None)[1]}


def speed(name: str, arguments: list[str]) -> dict[str, float]:
    """Of whole steps, the optimiser included, at a length where the method matters."""
    run = training(name, *arguments, "--batch", "1", length=TIMED_LENGTH)
    run.step()
    seconds = median_seconds(run.step, run.device, budget=0.3)
    return {"tokens": TIMED_LENGTH / seconds, "mebibytes": peak_bytes(run.step, run.device) / 2**20}


def print_table(names: list[str], results: dict[str, dict[str, float]]) -> None:
    print("\n| Row | Method | Weights | Loss | Recall | Tokens a second | MiB |\n|---|---|--:|--:|--:|--:|--:|")
    styles = {"weights": ",", "loss": ".3f", "recall": ".0%", "tokens": ",.0f", "mebibytes": ".0f"}
    for name in names:
        method = ", ".join(f"`{part}`" for part in ROWS[name] if part).format(length=LENGTH).replace("|", r"\|")
        figures = (format(results[name][key], style) if key in results[name] else "" for key, style in styles.items())
        print(f"| {' | '.join([name, method, *figures])} |")


def main(arguments: list[str] | None = None) -> None:
    phases = {"quality": quality, "speed": speed}
    epilog = "Other options, such as --device=cuda or --seed=1, go to the example."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--only", choices=phases)
    parser.add_argument("--results", type=Path, default=Path("build/training.jsonl"), help="to keep and resume from")
    options, passed = parser.parse_known_args(arguments)
    given = vars(EXAMPLE["parser"].parse_args(passed))
    for name in ("method", "task", "length", "global_tokens", "memory", "experts"):
        if given[name] != EXAMPLE["parser"].get_default(name):
            parser.error(f"the rows set --{name.replace('_', '-')}: run examples/train.py to choose your own")
    torch.set_num_threads(1)

    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    kept = dict(map(json.loads, options.results.read_text().splitlines()))
    results: dict[str, dict[str, float]] = {name: {} for name in options.rows}
    for phase in [options.only] if options.only else phases:
        for name in options.rows:
            if (key := shlex.join([phase, *ROWS[name], *passed])) not in kept:
                print(f"{phase} of {name}", file=sys.stderr)
                try:
                    kept[key] = phases[phase](name, passed)
                except ValueError as error:
                    parser.error(f"{name}: {error}")
                with options.results.open("a") as file:
                    print(json.dumps([key, kept[key]]), file=file)
            results[name] |= kept[key]
    for group in CAUSAL, MASKED:
        if names := [name for name in group if name in results]:
            print_table(names, results)


if __name__ == "__main__":
    main()
