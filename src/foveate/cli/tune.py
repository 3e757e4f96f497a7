"""`foveate tune`."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from typer import Option

from foveate import analysis
from foveate.analysis.labels import machine, one_line
from foveate.analysis.setup import DEFAULT_MODEL
from foveate.analysis.tuning.searching import Budget
from foveate.cli import options, printing
from foveate.files import check_writable
from foveate.policy import Policy

COLUMNS = {
    "seconds": ("seconds", ".3g"),
    "attention_seconds": ("attention\nseconds", ".3g"),
    "kl": ("kl", ".4f"),
    "recall": ("share of\nrecall", ".3f"),
    "hidden_error": ("hidden\nerror", ".3f"),
}


def tune(
    model: options.Model = DEFAULT_MODEL,
    text: options.Text = None,
    tokens: options.Tokens = None,
    kl: Annotated[
        float, Option(metavar="NATS", help="The most mean KL(own || policy) of the predictions.")
    ] = Budget.kl,
    recall: Annotated[
        float, Option(metavar="SHARE", help="The least recall, as a share of the model's own.")
    ] = Budget.recall,
    hidden_error: Annotated[
        float, Option(metavar="SHARE", help="For a checkpoint with no head: the most error of the last hidden states.")
    ] = Budget.hidden_error,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to write the policy, as .json.")
    ] = Path("policy.json"),
    device: options.Device = None,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Find the fastest method for each layer within a budget of quality, and write it as a policy.

    It times dense attention, windows and Adaptive on this device, searches on one stretch of the text, and checks the
    result on the next. So the text needs twice --tokens.
    """
    check_writable(output, (".json",))
    with printing.progress() as progress:
        policy = analysis.tune(
            model,
            text=text,
            tokens=tokens,
            kl=kl,
            recall=recall,
            hidden_error=hidden_error,
            device=device,
            dtype=dtype,
            progress=progress,
        )
    try:
        policy.save(output)
    except ValueError:
        typer.echo(policy.to_json())  # or the whole search would be lost
        raise
    if json:
        typer.echo(policy.to_json())
        return
    measured = policy.measured
    title = one_line(f"{model} on {measured['tokens']:,} tokens of {measured['text']}")
    title += f"\n{measured['dtype']}, {machine(measured['environment'])}"
    ending = f"{_verdict(measured)}\nWrote {one_line(str(output))}"
    printing.console().print(title, "", _trials(measured["trials"]), "", _layers(policy), "", ending, sep="\n")


def _trials(trials: list[dict[str, Any]]) -> Table:
    shown = {name: column for name, column in COLUMNS.items() if any(trial[name] is not None for trial in trials)}
    table = printing.table("pass", "stretch", *(heading for heading, _ in shown.values()))
    for trial in trials:
        cells = ("-" if trial[name] is None else format(trial[name], form) for name, (_, form) in shown.items())
        table.add_row(trial["method"], str(trial["stretch"] + 1), *cells)
    return table


def _layers(policy: Policy) -> Table:
    numbers = defaultdict(list)
    for number, layer in enumerate(policy.layers):
        numbers[max(layer.items())].append(number)
    table = printing.table("layers", "from\nlength", "method")
    for (length, text), same in numbers.items():
        runs = [[number for _, number in run] for _, run in groupby(enumerate(same), lambda x: x[1] - x[0])]
        table.add_row(", ".join(f"{x[0]}-{x[-1]}" if x[1:] else str(x[0]) for x in runs), f"{length:,}", text)
    return table


def _verdict(measured: Mapping[str, Any]) -> str:
    own, dense, policy, budget = (measured[name] for name in ("own", "dense", "policy", "budget"))
    speed = f"{own['attention_seconds'] / policy['attention_seconds']:.1f}× as fast as the model's own"
    if measured["outcome"] == "dense":
        verdict = f"Nothing beats dense attention within this budget, so the policy keeps it.\nIt is {speed}."
        if any(_is_close_call(trial, budget) for trial in measured["trials"] if (trial["kl"] or 0) > 0):
            verdict += "\nRecall was within its noise of the budget, so a lower --recall may find more."
        return verdict
    lines = [
        f"Attention is {speed}, and {dense['attention_seconds'] / policy['attention_seconds']:.1f}× as fast as Full().",
        "It holds the budget on text that the search did not use."
        if measured["outcome"] == "checked"
        else "A bolder policy failed its check. This one holds the budget on that text, but no unused text was left to "
        "check it on: run foveate compare --policy on another.",
    ]
    if policy["recall"] is not None:
        doubt = ": too close to the budget to tell for other texts" * _is_close_call(policy, budget)
        lines.append(f"Its recall is {policy['recall']:.3f} ± {policy['recall_error']:.3f} of the model's own{doubt}.")
    return "\n".join(lines)


def _is_close_call(trial: Mapping[str, Any], budget: Mapping[str, float]) -> bool:
    return trial["recall"] is not None and abs(trial["recall"] - budget["recall"]) < trial["recall_error"]
