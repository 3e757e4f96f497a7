"""A drawing in letters, with no colour, so that it reads the same in a terminal and a log."""

from collections.abc import Iterator

from torch import Tensor

from foveate.analysis.labels import one_line
from foveate.analysis.showing import Drawing
from foveate.analysis.showing.grids import laid_flat

BLOCKS, ASCII = "·░▒▓█", ".:+*#"  # no pair of a cell, up to a third, up to two thirds, nearly all, and all
SUMMARISED = "~"
WIDEST = 64  # cells, each of two letters


def cells_for(width: int, tokens: int) -> int:
    """One for each token if they fit. A power of two keeps the edges of most patterns sharp."""
    most = min(max(width // 2, 1), WIDEST)
    return tokens if tokens <= most else min(1 << most.bit_length() - 1, WIDEST // 2)


def lines(drawing: Drawing, width: int, shades: str) -> Iterator[str]:
    exact, summarised = drawing.exact, drawing.summarised
    backend = [f"Computed by {drawing.backend}"] if drawing.backend else []
    yield from (one_line(drawing.method), *drawing.captions(), *backend, "")
    levels = ((exact * 3).ceil().long() + (exact == 1)).masked_fill((exact == 0) & (summarised > 0), len(shades))
    marks = [shades[0] + " ", *(2 * shade for shade in shades[1:] + SUMMARISED)]
    yield from _rows(levels, marks)
    legend = [f"Queries go down and keys across. {shades[-1]} seen, {shades[0]} hidden"]
    if len(exact) < drawing.tokens:
        legend += [f"{shades[1:-1]} in part; a cell is {drawing.tokens / len(exact):,.6g} tokens wide"]
    yield ", ".join(legend + [f"{SUMMARISED} through a state or a summary"] * bool(summarised.any()))
    if drawing.sight is not None:
        codes, caption = laid_flat(drawing.sight, min(max(width // 2, 1), WIDEST))
        yield from ("", f"On the grid, {caption}:", *_rows(codes, ["  ", marks[0], 2 * shades[-1], "()"]))


def _rows(codes: Tensor, marks: list[str]) -> Iterator[str]:
    return ("".join(marks[code] for code in row).rstrip() for row in codes.tolist())
