"""What `Adaptive` saves and loses beside a window, on three kinds of text: `python benchmarks/adaptive.py NOVEL.txt`.

It prints the tables of docs/adaptive.md and draws its plot. No stretch of text here guided the design of `Adaptive`.
"""

import inspect
import sys
from pathlib import Path
from pydoc_data.topics import topics

from matplotlib.figure import Figure

from foveate.analysis import Comparison, Row, compare

PLOT = Path(__file__).parent.parent / "docs" / "adaptive.png"
# For each length, the default tolerance and one for a density of about 1/8; at the longer also one for 1/16.
TOLERANCES = {4096: [0.02, 1], 8192: [0.02, 0.25, 12]}
WINDOWS = {4096: [224], 8192: [1024, 480, 208]}
COLOURS = {"Adaptive": "#2a6fb0", "Sinks and a window": "#d1741f"}


def measure(text: str, tokens: int) -> Comparison:
    methods = [f"Adaptive({tolerance}, causal=True)" for tolerance in TOLERANCES[tokens]]
    return compare(
        methods=methods + [f"Sinks(4) | Window({size - 1}, 0)" for size in WINDOWS[tokens]], text=text, tokens=tokens
    )


def line(first: str, row: Row, own: Row) -> str:
    name = "Its own" if row is own else "`" + row.method.replace("|", "\\|").replace(", causal=True", "") + "`"
    last = f"{row.hidden_error:.3f}" if own.recall is None else f"{row.recall:.3f}"
    figures = f"{row.density:.3f} | {row.kl:.4f} | {last} | {row.attention_speedup:.1f}× | {row.seconds:.1f}"
    return f"| {first} | {name} | {figures} |"


def plot(comparisons: dict[str, Comparison]) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    axes = [(y, x) for y in ("recall", "kl") for x in ("density", "seconds")]
    for panels, (name, comparison) in zip(figure.subplots(len(comparisons), len(axes)), comparisons.items()):
        own, *rows = comparison.results
        for panel, (y, x) in zip(panels, axes):
            for label, colour in COLOURS.items():
                points = [(getattr(row, x), getattr(row, y)) for row in rows if row.method[:5] == label[:5]]
                panel.plot(*zip(*points), "o-", color=colour, label=label)
            if y == "recall":
                panel.axhline(own.recall, color="grey", linestyle=":", label="The model's own attention")
                panel.set_ylim(0, 1)
            else:
                panel.set_yscale("log")
            if x == "density":
                panel.set_xscale("log")
                panel.set_xticks([1 / 16, 1 / 8, 1 / 4], ["1/16", "1/8", "1/4"])
                panel.set_xticks([], minor=True)
            else:
                panel.axvline(own.seconds, color="grey", linestyle=":")
            panel.set(xlabel=x if x == "density" else "seconds for the whole model", ylabel=f"{name}: {y}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(PLOT, dpi=100)


def main(novel: Path) -> None:
    texts = {
        "Prose": novel.read_text(encoding="utf-8-sig")[120000:],
        "Code": inspect.getsource(inspect),
        "Manual": "\n".join(topics.values())[200000:],
    }
    for tokens in TOLERANCES:
        comparisons = {name: measure(text, tokens) for name, text in texts.items()}
        print(f"\n{tokens:,} tokens")
        for name, comparison in comparisons.items():
            for number, row in enumerate(comparison.results):
                print(line("" if number else name, row, comparison.results[0]), flush=True)
    plot(comparisons)

    methods = ["Full()", "Adaptive(causal=False)", "Adaptive(0.25, causal=False)", "longformer(1024, [0])"]
    encoder = compare("answerdotai/ModernBERT-base", methods, text=texts["Prose"], tokens=8192)
    print("\nModernBERT-base")
    for row in encoder.results:
        print(line("", row, encoder.results[0]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
