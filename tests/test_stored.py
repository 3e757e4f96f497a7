"""Users keep `state_dict`s, so these names and shapes may change only with a migration."""

import pytest

import foveate as fv

STORED = {
    "Linear(Exp(8, 12), causal=True, decay=0.9)": {"features.weight": (12, 8), "features.bias": (12,)},
    "LocalLinear(4, Exp(8), causal=True)": {"features.weight": (8, 8), "features.bias": (8,)},
    "Performer(8, 20, causal=True)": {"projection": (20, 8)},
    "Linformer(30, 4)": {"key_projection": (4, 30), "value_projection": (4, 30)},
    "Mix(Causal(), Performer(8, 20, causal=True))": {"logits": (2,), "1.projection": (20, 8)},
    "ByLength({9: Performer(8, 20, causal=True), 0: Causal()})": {"1.projection": (20, 8)},
    "Routing(8, 5, causal=True)": {"centroids": (5, 8)},
    "Router(8, causal=True)": {"hidden_weight": (16, 8), "hidden_bias": (16,), "output_weight": (8, 16)},
    "LearnedBlocks(2, 200, causal=True)": {"logits": (2, 4, 4)},
    "Mix(Nystrom(4), Pooled(4, causal=True), LSH(causal=True), Adaptive(causal=True))": {"logits": (4,)},
}


@pytest.mark.parametrize("text", STORED)
def test_a_state_dict_has_its_released_form(text):
    assert {name: x.shape for name, x in fv.parse(text).state_dict().items()} == STORED[text]
