"""`positions="cache"` is the model's own eager attention on the tokens that are kept, numbered from zero."""

import pytest
import torch
from hf_models import GROUPED, assert_same, padding, pair, tokens
from test_hf_cache import in_chunks

import foveate as fv

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
SINKS, BEFORE = 2, 9
METHOD = fv.Sinks(SINKS) | fv.Window(BEFORE, 0)
FULL = {"layer_types": ["full_attention"]}


def rotary(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


# With one layer, a key depends on its own token alone, so reading the kept tokens afresh is an exact oracle.
MODELS = {
    "halves": ("llama", {}),
    "neighbours": ("cohere", GROUPED),
    "partial": ("gpt_neox", {"intermediate_size": 48, **rotary("default", partial_rotary_factor=0.5)}),
    "partial neighbours": ("glm", GROUPED),
    "yarn": ("llama", rotary("yarn", factor=4.0, original_max_position_embeddings=128)),
    "linear": ("llama", rotary("linear", factor=3.0)),
    "no rotation": ("smollm3", {**GROUPED, "no_rope_layers": [0]}),
    "soft cap": ("gemma2", FULL),
    "sink logits": ("gpt_oss", FULL),
    "frequencies by kind of layer": ("gemma3_text", {"layer_types": ["sliding_attention"], "sliding_window": 20}),
    "own window inside": ("mistral", {"sliding_window": 6}),
    "own window on a sink": ("mistral", {"sliding_window": SINKS + BEFORE}),
    "own window outside": ("mistral", {"sliding_window": 30}),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def on_kept_tokens(own, ids):
    """The logits of one sequence."""
    full = SINKS + BEFORE + 1
    windows = ids[SINKS:].unfold(0, BEFORE + 1, 1)[1:]
    later = own(torch.cat([ids[:SINKS].expand(len(windows), -1), windows], 1)).logits[:, -1]
    return torch.cat([own(ids[None, :full]).logits[0], later])


@pytest.mark.parametrize("name", MODELS)
def test_any_chunks_equal_the_renumbered_tokens(name):
    family, changes = MODELS[name]
    own, model = pair(family, METHOD, num_hidden_layers=1, **changes)
    ids, mask = tokens(2, 230), padding("left", [230, 205])
    actual = in_chunks(model, fv.hf.Cache(model, positions="cache"), ids, [30, 1, 160, 1, 8, 30], mask)
    for row, real in enumerate(mask.bool()):
        assert_same(actual[row, real], on_kept_tokens(own, ids[row, real]))


def test_angles_are_exact_after_a_million_tokens():
    (own, model), ids = pair("llama", METHOD, num_hidden_layers=1), tokens(1, 40)
    cache, positions = fv.hf.Cache(model, positions="cache"), torch.arange(40)[None] + 1_234_567
    assert_same(in_chunks(model, cache, ids, [30, 1, 9], positions=positions)[0], on_kept_tokens(own, ids[0]))


def test_layers_of_several_kinds_agree_in_any_chunks_and_in_generate():
    model, ids = pair("gemma3_text", [None, fv.Causal() & METHOD])[1], tokens(1, 140)
    ids = model.generate(ids, past_key_values=fv.hf.Cache(model, positions="cache"), max_new_tokens=4)
    whole = in_chunks(model, fv.hf.Cache(model, positions="cache"), ids, [144])
    assert_same(in_chunks(model, fv.hf.Cache(model, positions="cache"), ids, [5, 130, 8, 1]), whole)
    assert torch.equal(whole[:, 139:-1].argmax(2), ids[:, 140:])


def test_a_model_in_bfloat16_is_recognised():
    own, model = (x.bfloat16() for x in pair("llama", METHOD, num_hidden_layers=1))
    ids = tokens(1, 100)
    actual = in_chunks(model, fv.hf.Cache(model, positions="cache"), ids, [90, 10])[0]
    rounded, exact = on_kept_tokens(own, ids[0]), on_kept_tokens(own.float(), ids[0])
    assert (actual - exact).abs().mean() <= 2 * (rounded - exact).abs().mean()


@pytest.mark.parametrize(
    ("family", "changes", "method", "message"),
    [
        ("gpt2", {}, METHOD, "no rotary positions"),
        ("llama", rotary("dynamic", factor=2.0), METHOD, "change with the text's length"),
        ("ministral3", GROUPED, METHOD, "more than rotate"),
        ("llama", {}, None, "needs a window"),
        ("llama", {}, [METHOD, None], "needs a window"),
        ("llama", {}, METHOD | fv.Strided(7), "needs a window"),
        ("llama", {}, fv.Sinks(2) | fv.Window(9, 0, 2), "needs a window"),
        ("llama", {}, fv.Linear(causal=True), "needs a window"),
    ],
)
def test_refusals(family, changes, method, message):
    with pytest.raises(ValueError, match=message):
        fv.hf.Cache(pair(family, method, **changes)[1], positions="cache")
