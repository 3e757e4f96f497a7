"""The training example and its table, on a few steps of tiny models."""

import copy
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

ROOT = Path(__file__).parent.parent
TABLE = runpy.run_path(str(ROOT / "benchmarks" / "training.py"))
EXAMPLE, training = TABLE["EXAMPLE"], TABLE["training"]
IGNORED = EXAMPLE["IGNORED"]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("row", TABLE["ROWS"])
def test_every_method_trains_in_mixed_precision(row, precision, device):
    run = training(row, "--task", "recall", "--batch", "1", "--precision", precision, "--device", device, length=64)
    dtypes = set()
    run.model.head.register_forward_hook(lambda module, inputs, logits: dtypes.add(logits.dtype))
    # The scaler starts high on purpose, and skips the steps that overflow. Here none may.
    run.scaler = torch.amp.GradScaler(device, init_scale=256, enabled=precision == "float16")
    for _ in range(3):
        assert run.step().isfinite()
        assert all(weight.grad.isfinite().all() for weight in run.model.parameters())
    assert not [name for name, weight in run.model.named_parameters() if not weight.grad.any()]
    assert dtypes == {getattr(torch, precision)}


@pytest.mark.parametrize("row", ["dense", "sinks", "global", "strided", "experts", "two-sided-global", "bigbird"])
def test_training_follows_masked_sdpa(row):
    def through_sdpa(layer):
        def attend(q, k, v, *_):
            mask = layer.method.mask(q.shape[2], k.shape[2])
            calls.append(layer)
            return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

        return attend

    ours, plain = (training(row, "--task", "recall", "--batch", "2", length=80) for _ in range(2))
    calls, start = [], copy.deepcopy(ours.model.double())
    for block in plain.model.double().blocks:
        block.self_attn.attend = through_sdpa(block.self_attn)
    for _ in range(8):
        torch.testing.assert_close(ours.step(), plain.step())
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())
    assert len(calls) == 16 and not torch.allclose(ours.model.own.weight, start.own.weight)


def test_dense_attention_learns_to_recall():
    run = training("dense", "--task", "recall", "--steps", "300", "--layers", "1", length=48)
    assert run.run()[1] > 0.95


@pytest.mark.parametrize("length", [48, 128, 250])
def test_recall_asks_for_what_stood_after_the_key(length):
    tokens, targets = EXAMPLE["Recall"](length).draw(16, torch.Generator().manual_seed(0))
    for row, answers in zip(tokens.tolist(), targets.tolist()):
        asked = [place for place, answer in enumerate(answers) if answer != IGNORED]
        assert len(asked) == length // 8
        for place in asked:
            fact = row.index(row[place]) + 1
            assert row[fact] == answers[place] and fact < 3 * length / 8 and row[place + 1] == 0


@pytest.mark.parametrize(
    ("row", "reaches"),
    [("window", False), ("two-sided", False), ("global", True), ("hierarchy", True), ("memory", True)],
)
def test_only_long_range_parts_bring_the_facts_to_a_question(row, reaches):
    run = training(row, "--task", "recall")
    tokens, targets = run.task.draw(2, run.generator)
    # The questions stay, and each row gets the other's facts.
    swapped = torch.cat([tokens[:, :48].flip(0), tokens[:, 48:]], 1)
    answers, others = (run.model(x)[0][targets != IGNORED] for x in (tokens, swapped))
    assert torch.equal(answers, others) != reaches


def test_text_is_shifted_or_masked_and_its_end_is_held_out(tmp_path):
    (path := tmp_path / "text.txt").write_text("abc" * 300 + "yz" * 50)
    generator = torch.Generator().manual_seed(0)
    causal, masked = (EXAMPLE["Bytes"](path, 20, causal) for causal in (True, False))
    tokens, targets = causal.draw(256, generator)
    assert torch.equal(targets, (tokens + 1) % 3)
    assert causal.draw(256, generator, held_out=True)[0].unique().tolist() == [3, 4]

    tokens, targets = masked.draw(8, generator)
    hidden = tokens == 5
    assert torch.equal(hidden, targets != IGNORED) and (hidden.sum(1) == 3).all()
    assert (targets.where(hidden, tokens).diff() % 3 == 1).all()


@pytest.mark.parametrize("row", TABLE["ROWS"])
def test_only_the_masked_rows_see_ahead(row, tmp_path):
    (path := tmp_path / "text.txt").write_text("abcdefg" * 100)
    run = training(row, "--text", str(path), length=64)
    tokens = torch.randint(7, (1, 64))
    changed = torch.cat([tokens[:, :42], 6 - tokens[:, 42:]], 1)
    with torch.no_grad():
        before, after = (run.model.eval()(x)[0][:, :42] for x in (tokens, changed))
    assert torch.allclose(before, after, atol=1e-5) == run.task.causal == (row in TABLE["CAUSAL"])


def test_the_example_runs_from_the_command_line():
    arguments = ["--method", "Window(7, 0)", "--global-tokens", "1", "--memory", "4", "--experts", "3"]
    command = [sys.executable, ROOT / "examples" / "train.py", *arguments, "--steps=30", "--length=32", "--batch=4"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert 2 < float(re.search(r"held out: loss (\S+),", printed)[1]) < 4  # untrained, it is near log(112) = 4.7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "Windw(3, 0)"], "did you mean Window"),
        (["--method", "Linformer(64, 8)"], "max_length"),
        (["--method", "Adaptive(causal=True)"], "Adaptive"),
        (["--method", "Linear(causal=True)", "--global-tokens", "2"], "--global-tokens needs a pattern"),
        (["--text", "missing.txt"], "cannot read missing.txt"),
        (["--text", "short.txt"], "has 5 bytes, and needs 1,290"),
        (["--text", "short.txt", "--task", "recall"], "reads no --text"),
        (["--task", "recall", "--length", "49"], "even length"),
        (["--steps", "0"], "at least 1"),
        (["--rate", "-1"], "learning rate"),
        (["--heads", "5"], "heads"),
        (["--device", "tpu"], "cpu, cuda or cuda:N"),
    ],
)
def test_bad_input_is_explained(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("short")
    with pytest.raises(SystemExit):
        EXAMPLE["main"](["--steps", "1", *arguments])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_table_keeps_its_rows(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)  # it would outlast the test
    common = ["--results", str(tmp_path / "results.jsonl"), "--steps=1", "--batch=1", "--dim=16", "--layers=1"]
    TABLE["main"]([*common, "--rows", "sinks"])
    first = capsys.readouterr().out
    assert re.search(r"\| sinks \| `.*\\\|.*` \| [\d,]+ \| \d\.\d+ \| \d+% \| [\d,]+ \| \d+ \|", first)

    TABLE["main"]([*common, "--rows", "sinks", "nystrom"])
    second = capsys.readouterr()
    assert second.out.startswith(first) and "| nystrom |" in second.out and "sinks" not in second.err


@pytest.mark.parametrize(("option", "message"), [("--memory=4", "the rows set --memory"), ("--heads=5", "dense: ")])
def test_the_table_explains_bad_input(option, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with pytest.raises(SystemExit):
        TABLE["main"](["--results", str(tmp_path / "results.jsonl"), option])
    assert message in capsys.readouterr().err
