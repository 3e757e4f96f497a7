"""The rows that `benchmarks/models.py` runs on a GPU, at tiny sizes."""

import importlib.util
from pathlib import Path

import pytest
import torch
from transformers import AttentionInterface

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "sliding_window": 8, "vocab_size": 64}


@pytest.fixture
def script():
    spec = importlib.util.spec_from_file_location("models", Path(__file__).parent.parent / "benchmarks" / "models.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.MISTRAL |= TINY
    module.CHUNK, module.MOST_TURNS = 16, 3
    return module


def test_every_step_is_timed_and_peers_that_fail_are_shown(script, monkeypatch):
    def exhausted(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(AttentionInterface._global_mapping, "flex_attention", exhausted)
    monkeypatch.setattr(script.transformers.utils, "is_flash_attn_2_available", lambda: False)
    monkeypatch.setitem(script.transformers.AttentionMaskInterface._global_mapping, "flex_attention", exhausted)
    monkeypatch.setattr(script.gc, "collect", lambda: None)
    rows = [row._replace(length=40) for row in script.GPU_ROWS[:4]]
    head, _, *lines = (line.strip("| ").split(" | ") for line in script.table(rows, torch.device("cpu")))
    assert head[3:] == ["sdpa, ms", "flex_attention, ms", "flash_attention_2, ms", "foveate, ms", "Speed-up"]
    assert [line[-7] for line in lines] == ["Prefill", "One more token", "The same, `fv.hf.Cache`", "Training step"]
    for *_, own, flex, flash, ours, ratio in lines:
        assert (flex, flash) == ("out of memory", "not installed")
        assert float(own) > 0 and float(ours) > 0 and ratio.endswith("×")


def test_a_word_that_names_no_row_is_refused(script, capsys):
    with pytest.raises(SystemExit):
        script.main(["--device", "cpu", "decode", "llama"])
    assert "no row's name holds 'llama'" in capsys.readouterr().err
