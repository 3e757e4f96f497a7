"""`benchmarks/interfaces.py` reaches every interface in every mode, beside a peer that does the same work."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch

SURVEY = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "interfaces.py"))


@pytest.mark.parametrize("mode", ["forward", "backward", "decoding"])
@pytest.mark.parametrize("interface", ["function", "layer", "model"])
def test_a_packed_or_padded_case_runs_and_agrees_with_its_peer(interface, mode, monkeypatch):
    for name, value in [("LENGTHS", (192, 192)), ("KINDS", ["causal-8k" if interface == "model" else "window-128"])]:
        monkeypatch.setitem(SURVEY["race"].__globals__, name, value)
    monkeypatch.setitem(SURVEY["race"].__globals__, "MOST_TURNS", 1)
    case = next(
        case
        for case in map(SURVEY["draw_case"], itertools.count())
        if (case.interface, case.mode, case.dtype) == (interface, mode, torch.float32)
        and (case.documents if mode == "backward" else case.key_mask) is not None
    )
    assert case.is_exact() == (mode != "decoding") and min(SURVEY["race"](case)) > 0
