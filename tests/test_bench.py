"""`foveate bench` races the same computation, and reports what it measured."""

import gc
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import foveate as fv
from foveate.analysis.bench import decoding, extremes, floor, ladder, methods, peers, race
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
    monkeypatch.setattr(race, "ROUNDS", 1)
    monkeypatch.setattr(floor.Rates, "measure", lambda *_: floor.Rates(1e11, 1e10))
    for name, value in [("HUGE", 4096), ("GROWN", (1100, 2200))]:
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
    # Two head sizes when causal and one when not, each with and without the backward pass.
    assert sorted(prepared) == [False] * 2 + [True] * 4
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


def test_decoding_with_another_result_gives_no_figure(small_caches, monkeypatch):
    monkeypatch.setattr(decoding, "scaled_dot_product_attention", lambda q, k, v, **_: q)
    with pytest.raises(ArithmeticError, match="differ"):
        main(["bench", "decode-long", "--device", "cpu"])


@pytest.mark.parametrize(("arguments", "message"), [(["nope"], "unknown row 'nope'"), (["--tokens", "3"], "from 128")])
def test_bad_input_gets_one_line(arguments, message, capsys):
    status, out, error = run(capsys, *arguments)
    assert status == 1 and out == "" and message in error and error.count("\n") == 1
