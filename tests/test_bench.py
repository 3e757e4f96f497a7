"""`foveate bench` races the same computation, and reports what it measured."""

import gc
import itertools
import json
import re
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import foveate as fv
from foveate.analysis.bench import (
    bench,
    decoding,
    extremes,
    floor,
    ladder,
    methods,
    page,
    peers,
    race,
    sweeps,
    targets,
    turns,
)
from foveate.analysis.bench.floor import visible_pairs
from foveate.cli import main

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Compiling FlexAttention would take most of a minute, and here it shows how a failure is reported."""

    def flex(*arguments):
        raise RuntimeError("no compiler\nand more")

    monkeypatch.setattr(peers, "_flex", flex)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(turns, "ROUNDS", 1)
    monkeypatch.setattr(floor.Rates, "measure", lambda *_: floor.Rates(1e11, 1e10))
    for name, value in [("BURST", 1), ("HUGE", 4096), ("GROWN", (1100, 2200))]:
        monkeypatch.setattr(extremes, name, value)


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["bench", *arguments])
    return exit.value.code or 0, *capsys.readouterr()


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("name", ladder.ROWS)
def test_the_peers_rule_is_foveates_pattern(name, seed):
    row = ladder.make_row(name, CPU, seed, 1500)
    mask, index = row.pattern.mask(row.size.length, row.size.length), torch.arange(row.size.length)
    assert torch.equal(row.rule(index[:, None], index), mask)
    if row.document_lengths:
        document = torch.repeat_interleave(torch.tensor(row.document_lengths))
        mask &= document[:, None] == document
    assert visible_pairs(row, CPU) == row.size.heads * mask.sum()


def test_json_has_every_row_beside_its_peers(capsys):
    status, out, _ = run(capsys, *ladder.ROWS, *extremes.EXTREMES, "--device", "cpu", "--tokens", "300", "--json")
    report = json.loads(out)
    assert status == 0 and [row["row"] for row in report["rows"]] == list(ladder.ROWS)
    for standing in (row[mode] for row in report["rows"] for mode in ("forward", "backward")):
        assert [(x["name"], x["problem"]) for x in standing["peers"] if x["problem"]] == [
            ("FlexAttention", "no compiler")
        ]
        fastest = min(x["seconds"] for x in standing["peers"] if x["seconds"])
        assert standing["speedup"] == pytest.approx(fastest / standing["foveate"]["seconds"])
        assert standing["foveate"]["peak_bytes"] >= 8 * 280 * 64 * 4 and standing["floor_seconds"] > 0
    assert [len(report[name]) for name in ("small_calls", "planning", "growth")] == [3, 3, 2]


@pytest.mark.parametrize("shapes", [[], ["--random-shapes", "1"]], ids=["published", "random"])
def test_methods_share_their_timings_of_dense_attention(shapes, capsys, monkeypatch):
    prepared, prepare = [], peers._sdpa
    monkeypatch.setattr(peers, "_sdpa", lambda backend, causal: prepared.append(causal) or prepare(backend, causal))
    names = [name for name in methods.METHOD_ROWS if name != "linear-polynomial" or not shapes]
    status, out, _ = run(capsys, *names, "--device", "cpu", "--tokens", "128", "--json", *shapes)
    report = json.loads(out)
    assert status == 0 and [row["row"] for row in report["rows"]] == names and not report["sparse_geometric_means"]
    # Two head sizes when causal, and one when not.
    assert sorted(prepared) == [False, True, True]
    assert [row["row"] for row in report["rows"] if "backward" not in row] == ["adaptive", "adaptive-long"]
    for mode in ("forward", "backward"):
        rows = [row for row in report["rows"] if mode in row]
        dense = {row["row"]: row[mode]["peers"] for row in rows}
        assert dense["linformer"] == dense["nystrom"] != dense["pooled"] == dense["mix-pooled"]
        for row in rows:
            [peer] = row[mode]["peers"]
            assert row[mode]["speedup"] == pytest.approx(peer["seconds"] / row[mode]["foveate"]["seconds"])
            assert (row[mode]["floor_seconds"] is not None) == (row["row"] in ("linear-64", "linear-128"))


def test_every_method_has_a_row(capsys):
    rows = {name: methods.make_method_row(name, CPU) for name in methods.METHOD_ROWS}
    assert {type(row.method).__name__ for row in rows.values()} == set(fv.methods.__all__) - {"Method"}
    assert (rows["linear-128"].size, rows["pooled"].size) == ((1, 8, 8, 8192, 128), (1, 8, 8, 16384, 64))
    status, out, _ = run(capsys, "linear-64", "nystrom", "--device", "cpu", "--tokens", "128", "--no-backward")
    assert status == 0 and out.count("dense SDPA") == 2 and "geometric mean" not in out


def test_flash_linear_attention_is_handed_features_with_heads_inside_tokens(monkeypatch):
    def chunk_linear_attn(q, k, v, normalize):
        weights = torch.einsum("bihd,bjhd->bhij", q, k).tril()
        return torch.einsum("bhij,bjhd->bihd", weights / weights.sum(3, keepdim=True) ** normalize, v), None

    monkeypatch.setitem(sys.modules, "fla.ops.linear_attn", SimpleNamespace(chunk_linear_attn=chunk_linear_attn))
    q, (k, v) = torch.randn(1, 4, 9, 8), torch.randn(2, 1, 2, 9, 8)
    torch.testing.assert_close(peers._fla("chunk")(q, k, v, None), fv.attention(q, k, v, fv.Linear(causal=True)))


def test_a_peer_with_another_result_counts_for_nothing(capsys, monkeypatch):
    monkeypatch.setattr(peers, "_masked_sdpa", lambda *_: lambda q, k, v, packed: scaled_dot_product_attention(q, k, v))
    status, out, _ = run(capsys, "local-32", "planning", "--device", "cpu", "--tokens", "300", "--no-backward")
    assert status == 0 and "SDPA by chunk" in out and "Planning" in out and "and backward" not in out
    assert "masked SDPA cannot run any row: its result and foveate's differ" in out


@pytest.fixture
def small_caches(monkeypatch):
    for name, batch in [("decode-long", 1), ("decode-batch", 3)]:
        monkeypatch.setitem(decoding.DECODING_SIZES, name, ladder.Size(batch, 4, 2, 640 // batch, 64))
    for name, value in [("CHUNK", 200), ("ROUNDS", 2), ("WINDOW_LENGTHS", (1280, 2560))]:
        monkeypatch.setattr(decoding, name, value)
    monkeypatch.setattr(decoding, "WINDOW_SIZE", ladder.Size(1, 2, 1, 0, 16))


def test_decoding_is_reported_beside_sdpa_and_flat_under_a_window(small_caches, device, capsys):
    status, out, _ = run(capsys, *decoding.DECODING_SIZES, "decode-window", "--device", device, "--json")
    report = json.loads(out)
    assert status == 0 and [row["row"] for row in report["decoding"]] == list(decoding.DECODING_SIZES)
    for row in report["decoding"]:
        held = row["batch"] * row["length"] * 2 * 2 * 64 * getattr(torch, report["dtype"]).itemsize
        assert held <= row["own"]["nbytes"] < 1.25 * held and row["int8"]["nbytes"] < 0.55 * row["own"]["nbytes"]
        for ours in (row["own"], row["int8"]):
            assert ours["speedup"] == pytest.approx(row["sdpa_seconds"] / ours["seconds"])
            assert ours["share_of_copy_rate"] == pytest.approx(ours["nbytes"] / ours["seconds"] / 1e10)
    short, long = report["decode_window"]
    assert (short["tokens"], long["tokens"]) == (1280, 2560) and short["nbytes"] == long["nbytes"]


@pytest.mark.parametrize("options", [["--no-peers"], ["--random-shapes", "3"], ["--tokens", "205"]])
def test_the_tables_of_decoding(options, small_caches, capsys):
    status, out, _ = run(capsys, "decode-batch", "--device", "cpu", *options)
    lines = [line.rstrip() for line in out.splitlines() if "decode-batch" in line]
    assert status == 0 and [line.endswith("×") for line in lines] == ["--no-peers" not in options] * 2
    assert ("3 × 205" in out) == ("--tokens" in options)


def test_decoding_with_another_result_gives_no_figure(small_caches, monkeypatch, capsys):
    monkeypatch.setattr(decoding, "scaled_dot_product_attention", lambda q, k, v, **_: q)
    status, out, error = run(capsys, "decode-long", "--device", "cpu", "--json")
    assert status == 1 and "decoding" not in json.loads(out) and "differ" in error


def runner(name, setting, seconds, first, log):
    """A contender whose calls take these seconds, on a clock that `timed` reads from their results."""
    return turns.Runner(turns.Entry(name, setting, None, first), lambda _: lambda: log.append(setting) or next(seconds))


def test_slow_contenders_get_three_samples_from_as_few_calls_as_can_be(monkeypatch):
    monkeypatch.setattr(turns, "ROUNDS", 9)
    monkeypatch.setattr(turns, "timed", lambda call, device: (None, call()))
    log = []
    runners = [
        runner("quick", "a", itertools.repeat(0.05), 0.06, log),
        runner("slow", "b", iter([3.0, 5.0]), 4.0, log),
        runner("compiled", "c", iter([1.0, 1.1, 1.2]), 20.0, log),
        runner("compiled", "d", iter([2.0]), 20.0, log),
        runner("broken", "e", (1 / x for x in (1, 0)), 9.0, log),
    ]
    entries = turns.take_turns(runners, CPU)
    assert "".join(log) == "abcde" + "abce" + "ac" + "a" * 7
    assert [(x.setting, x.seconds) for x in entries.values()] == [("a", 0.05), ("b", 4.0), ("c", 1.1), ("e", None)]
    assert entries["broken"].problem == "division by zero"


@pytest.mark.parametrize(
    ("seconds", "room", "goes_on"),
    [([0.1, 0.4], 4000, True), ([0.025, 0.4], 4000, False), ([0.1, 0.4], 3999, False), ([1.6, 1.6], 4000, False)],
)
def test_a_curve_ends_ahead_of_a_call_that_is_too_slow_or_too_large(seconds, room, goes_on):
    curve = [{"length": n, "seconds": x, "peak_bytes": n, "problem": None} for n, x in zip((250, 1000), seconds)]
    assert sweeps._affords(curve, 4000, room) == goes_on


def test_a_sweep_has_every_method_and_times_no_wrong_result(capsys, monkeypatch):
    def attention(q, k, v, method, right=fv.attention, **options):
        factor = {"Window(127, 0)": 1.01, "Nystrom": torch.nan}
        return right(q, k, v, method, **options) * factor.get(repr(method), factor.get(type(method).__name__, 1))

    monkeypatch.setattr(fv, "attention", attention)
    status, out, _ = run(capsys, "throughput", "--device", "cpu", "--tokens", "128", "--no-backward", "--json")
    report = json.loads(out)
    missing = set(methods.MAKERS) - {point["name"] for point in report["throughput"] if point["seconds"]}
    assert status == 1 and missing == {"window-128", "nystrom", *sweeps.RESIZED} and len(report["failures"]) == 2


def test_a_page_is_redrawn_from_its_json_and_a_failed_row_costs_no_other(small_caches, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(methods.METHOD_ROWS, "nystrom", lambda size, vary: "Nystrom(0)")
    monkeypatch.setattr(sweeps, "LENGTHS", (128, 160, 1024))
    rows = "nystrom", "sinks", "pooled", "adaptive", "decode-long", "decode-window", "planning", "lengths"
    first, second = tmp_path / "first.md", tmp_path / "second.md"
    status, out, error = run(capsys, *rows, "--device", "cpu", "--tokens", "160", "--json", "--page", str(first))
    report, text = json.loads(out), first.read_text(encoding="utf-8")
    assert status == 1 and list(report["failures"]) == ["nystrom"] and "nystrom was not measured" in error
    assert {point["length"] for point in report["lengths"]} == {128, 160}
    headings = "Not measured", "Targets", "Time and memory against length", "The ladder", "Other methods", "Decoding"
    assert re.findall("^## (.*)", text, re.MULTILINE) == [*headings, "Small calls, planning and growth"]
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table.splitlines()}) == 1
    assert [(tmp_path / name).read_bytes()[1:4] for name in re.findall(r"!\[.*\]\((.*)\)", text)] == [b"PNG"] * 2

    (saved := tmp_path / "saved.json").write_text(out)
    monkeypatch.setattr(race.Race, "enter", None)
    monkeypatch.setattr(page.curves, "draw", lambda points, quantity, path: path.write_text(quantity))
    assert "ms by length" in run(capsys, "--from", str(saved), "--page", str(second))[1]
    assert second.read_text(encoding="utf-8") == text.replace("(first-", "(second-")

    def draw_one(points, quantity, path):
        path.write_text("new")
        if quantity == "memory":
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(page.curves, "draw", draw_one)
    second.write_text("old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "No space left" in run(capsys, "--from", str(saved), "--page", str(second))[2]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("device", "verdict"),
    [
        ("cpu", "| ≥ 2× | 0.80× (sinks): **missed** by 2 of 3 |"),
        ("cuda", "| ≥ 1× | 0.80× (sinks): **missed** by 1 of 3 |"),
    ],
)
def test_a_page_shows_losses_and_missed_targets(device, verdict, tmp_path):
    report = bench(["sinks", "strided", "dilated"], device="cpu", length=128, backward=False)
    report["environment"]["device"] = device
    for row, ratio in zip(report["rows"], (0.8, 1.5, 2)):
        row["forward"]["foveate"]["seconds"], row["forward"]["peers"][1]["seconds"] = 1, ratio
        row["forward"]["speedup"] = ratio
    text = page.markdown(report, tmp_path / "page.md")
    assert verdict in text and "| **0.80× masked SDPA** |" in text and "| 1.50× masked SDPA |" in text
    assert "Behind a peer: sinks." in text and {*targets.CHOOSING, *targets.SUMMING} < set(methods.METHOD_ROWS)


def test_what_is_measured_within_the_minutes_is_kept(monkeypatch):
    done = []
    monkeypatch.setattr(time, "monotonic", lambda: 61.0 * any("512 tokens" in doing for doing in done))
    report = bench(["lengths", "planning"], device="cpu", backward=False, minutes=1, progress=done.append)
    assert {point["length"] for point in report["lengths"]} == {128}
    assert list(report["failures"]) == ["lengths", "planning"]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"rows": 3, "failures": null}', "[" * 10**5], ids=lambda x: x[:9])
def test_a_file_that_is_no_result_is_refused(text, tmp_path, capsys):
    (saved := tmp_path / "saved.json").write_text(text)
    status, out, error = run(capsys, "--from", str(saved), "--page", str(tmp_path / "page.md"))
    assert (status, out) == (1, "") and "is not a result" in error and list(tmp_path.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope"], "unknown row 'nope'"),
        (["--tokens", "3"], "from 128"),
        (["--minutes", "0"], "more than 0"),
        (["--page", "page.txt"], "must end in"),
        (["--page", "no/such/folder.md"], "cannot write"),
        (["--from", "no-such.json"], "cannot read"),
        (["sinks", "--from", "saved.json"], "measures nothing"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    status, out, error = run(capsys, *arguments)
    assert status == 1 and out == "" and message in error and error.count("\n") == 1
