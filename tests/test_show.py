"""`foveate show` against dense masks and the methods' own weights."""

import io
import json
import random
import sys
from xml.etree import ElementTree

import pytest
import torch
from hf_models import LargestTensor

import foveate as fv
from foveate import analysis
from foveate.cli import main

LEAVES = [
    "Full()",
    "Causal()",
    "Window(9, 3)",
    "Window(5, 0, dilation=3)",
    "Strided(7)",
    "Strided(4)",
    "Chunks(50)",
    "Sinks(3)",
    "Summaries(20, 3)",
    "Global([0, 77, 149])",
    "bigbird(16, 3, 1, 2)",
    "Blocks([[[1, 0, 1], [0, 1, 0], [1, 1, 0]], [[0, 0, 1], [1, 0, 0], [0, 0, 0]]], 64)",
    "Neighborhood((10, 15), (3, 5), dilation=2)",
    "Neighborhood((3, 7, 7), 3, causal=(True, False, False), offset=3)",
    "Swin((10, 15), 4, shift=2)",
    "Axial((10, 15), 0, radius=2)",
]


def run(capfd, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["show", *arguments])
    return stop.value.code or 0, *capfd.readouterr()


@pytest.mark.parametrize("seed", range(64))
def test_cells_are_the_means_of_the_dense_mask(seed):
    draw, spec = random.Random(seed), LEAVES[seed % len(LEAVES)]
    for _ in range(seed // len(LEAVES)):
        spec = f"({spec}) {draw.choice('||&')} {draw.choice(LEAVES)}"
    mask, cells = fv.parse(spec).mask(150, 150).view(-1, 150, 150).double().mean(0), draw.choice([1, 7, 32, 150])
    drawing = analysis.show(spec, 150, cells=cells, device="cpu")
    members = (torch.arange(150) * cells // 150 == torch.arange(cells)[:, None]).double()
    means = members / members.sum(1, keepdim=True)
    torch.testing.assert_close(drawing.exact, means @ mask @ means.T)
    assert drawing.density == mask.sum() / (150 * 151 // 2 if drawing.causal else 150**2)
    assert not (drawing.causal and mask.triu(1).any()) and not drawing.summarised.any()
    assert 0 < drawing.useful <= 1 if mask.any() else drawing.useful is None
    if sight := drawing.sight:
        row = mask[sight.query] > 0
        assert sight.keys == row.sum() and torch.equal(sight.seen.flatten(), row[-sight.seen.numel() :])


@pytest.mark.parametrize(
    ("spec", "exact"),
    [
        ("Linear(causal=True, chunk=10)", 0),
        ("Performer(8, causal=False)", 0),
        ("LocalLinear(2, causal=False)", 40 + 2 * 39),
        ("Pooled(7, causal=True)", 0),
        ("Mix(Window(1, 0), Pooled(8, causal=True))", 40 + 39),
        ("ByLength({0: Causal(), 11: Linear(causal=True), 31: Window(0, 0), 99: LSH(causal=True)})", 55 + 10),
        ("ByLength({0: Full(), 40: Chunks(4)})", 160),
        ("LearnedBlocks(2, 40, 10, causal=False)", 400),
    ],
)
def test_a_method_is_drawn_where_values_reach_outputs(spec, exact):
    q, k = torch.randn(2, 1, 2, 40, 8)
    weights = fv.attention(q, k, torch.eye(40).expand(1, 2, -1, -1), fv.parse(spec).eval())[0, 0]
    drawing = analysis.show(spec, 40)
    assert torch.equal(drawing.exact + drawing.summarised, (weights != 0).double()) and drawing.pairs == exact


def test_the_useful_share_counts_whole_tiles():
    assert analysis.show("bigbird()", device="cpu").useful == 1
    assert analysis.show("Window(0, 0)", 32, device="cpu").useful == 1 / 32


def test_a_long_pattern_takes_linear_memory():
    with LargestTensor() as largest:
        drawing = analysis.show("Causal() & (Sinks(4) | Window(1023, 0))", 2**16, cells=32, device="cpu")
    assert drawing.pairs == 1028 * 1029 // 2 + (2**16 - 1028) * 1028 and largest.nbytes < 100 * 2**16


@pytest.mark.parametrize(
    ("spec", "tokens"),
    [("Causal()", 32), ("Window(4095, 0)", 16384), ("Swin((6, 7), 2, offset=1)", 43), ("Mask([[1, 0], [0, 1]])", 2)],
)
def test_the_default_length_suits_the_pattern(capfd, spec, tokens):
    assert json.loads(run(capfd, spec, "--json")[1])["results"][0]["tokens"] == tokens


def test_an_ascii_terminal_gets_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit):
        main(["show", "Axial((2, 2), 1)", "--query", "2"])
    out.flush()
    lines = out.buffer.getvalue().decode().splitlines()
    first = lines.index("") + 1
    assert lines[first : first + 4] == ["####. .", "####. .", ". . ####", ". . ####"]
    assert lines[-3:] == ["On the grid, token 2 at [1, 0] sees 2 keys:", ". .", "()##"]


def test_a_narrow_terminal_gets_fewer_cells(capfd, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    lines = run(capfd, "Neighborhood((4, 30, 30), 3)")[1].splitlines()
    assert max(map(len, lines)) <= 40 and sum(set(line) <= set("·░▒▓█ ") and "░" in line for line in lines) == 16


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_several_patterns_make_one_file(capfd, tmp_path, suffix, start):
    path = tmp_path / f"des motifs é.{suffix}"
    assert run(capfd, "Window(3, 0) # $x^$ <b>", "Swin(8, 4)", "-o", str(path))[:2] == (0, "")
    assert path.read_bytes().startswith(start) and list(tmp_path.iterdir()) == [path]
    if suffix == "svg":
        assert len(ElementTree.parse(path).findall(".//{*}image")) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Adaptive(causal=True)"], "foveate inspect --method"),
        (["Mix(Causal(), LSH(causal=True))"], "foveate inspect --method"),
        (["Causal()", "--tokens", "1000000000"], "1,048,576 tokens"),
        (["Causal()", "--tokens", "0"], "at least 1"),
        (["Swin((2000, 2000), 8)"], "1,048,576 tokens"),
        (["Neighborhood((512, 512), 200)"], "tile by tile"),
        (["Swin((8, 8), 4)", "--tokens", "60"], "holds 64 tokens"),
        (["Swin((8, 8), 4)", "--query", "64"], "from 0 to 63"),
        (["Causal()", "--query", "1"], "has none"),
        (["Blocks([[1]], 8)", "--tokens", "9"], "too small"),
        (["Causal()", "-o", "picture.gif"], "unknown format"),
    ],
)
def test_bad_input_gets_one_line(capfd, arguments, cause):
    status, out, error = run(capfd, *arguments)
    assert (status, out, error.count("\n")) == (1, "", 1) and cause in error
