"""`foveate bench` races the same computation, and reports what it measured."""

import gc
import json

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from foveate.analysis.bench import extremes, floor, ladder, peers, race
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
    status, out, _ = run(capsys, "--device", "cpu", "--tokens", "300", "--json")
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


def test_a_peer_with_another_result_counts_for_nothing(capsys, monkeypatch):
    monkeypatch.setattr(peers, "_masked_sdpa", lambda *_: lambda q, k, v, packed: scaled_dot_product_attention(q, k, v))
    status, out, _ = run(capsys, "local-32", "planning", "--device", "cpu", "--tokens", "300", "--no-backward")
    assert status == 0 and "SDPA by chunk" in out and "Planning" in out and "and backward" not in out
    assert "masked SDPA cannot run any row: its result and foveate's differ" in out


@pytest.mark.parametrize(("arguments", "message"), [(["nope"], "unknown row 'nope'"), (["--tokens", "3"], "from 128")])
def test_bad_input_gets_one_line(arguments, message, capsys):
    status, out, error = run(capsys, *arguments)
    assert status == 1 and out == "" and message in error and error.count("\n") == 1
