"""Switching on and off, copies of a switched model, and what is refused."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from hf_models import assert_same, build, padding, pair, tokens
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, EncoderDecoderModel

import foveate as fv

METHOD = fv.Window(2, 0)


def state(model):
    """All that switching could touch."""
    return [
        (sorted(vars(module)), id(config), getattr(config, "_attn_implementation", None))
        for module in model.modules()
        for config in [getattr(module, "config", None)]
    ]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_remove_undoes_any_number_of_applies(implementation):
    model, ids = build("llama", implementation), tokens(1, 12)
    own, attributes = model(ids).logits, [sorted(vars(module)) for module in model.modules()]
    assert fv.hf.apply(model, METHOD) is model
    assert not torch.allclose(model(ids).logits, own, atol=0.01)
    assert_same(fv.hf.apply(model)(ids).logits, own)

    assert fv.hf.remove(fv.hf.remove(model)) is model
    assert model.config._attn_implementation == implementation
    assert [sorted(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(ids).logits, own)


def test_models_that_share_a_config_are_switched_apart():
    first, ids = build("llama", "sdpa"), tokens(1, 12)
    second = type(first)(first.config).eval()
    assert second.config is first.config
    before, own = state(second), second(ids).logits
    fv.hf.apply(first, METHOD)
    assert state(second) == before and torch.equal(second(ids).logits, own)
    assert first.model.layers[0].self_attn.config is first.config

    third = type(first)(first.config)
    fv.hf.remove(first)
    assert third.config._attn_implementation == "foveate"


def test_a_wrapper_or_an_inner_model_may_be_given():
    model, ids = build("llama"), tokens(1, 12)
    own, expected = model(ids).logits, fv.hf.apply(copy.deepcopy(model), METHOD)(ids).logits
    for given in (torch.nn.Sequential(model), model.model):
        fv.hf.apply(given, METHOD)
        assert torch.equal(model(ids).logits, expected)
        assert torch.equal(fv.hf.remove(model)(ids).logits, own)


def test_each_part_gets_its_own_implementation_back():
    model = EncoderDecoderModel(encoder=build("bert").bert, decoder=build("gpt2", "sdpa", add_cross_attention=True))
    before = [implementation for _, _, implementation in state(model)]
    assert {implementation for _, _, implementation in state(fv.hf.apply(model))} == {"foveate", None}
    assert [implementation for _, _, implementation in state(fv.hf.remove(model))] == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_method_and_is_independent(duplicate):
    own, model = pair("gpt2", METHOD)
    ids, real = tokens(2, 12), padding("left", [12, 7])
    expected = model(ids, attention_mask=real).logits
    twin = duplicate(model)
    fv.hf.remove(model)
    with pytest.raises(ValueError, match="needs a forward pass"):
        fv.hf.density(twin)
    assert torch.equal(twin(ids, attention_mask=real).logits, expected)
    assert torch.equal(fv.hf.remove(twin)(ids).logits, own(ids).logits)


def test_a_pickled_model_runs_in_a_process_that_has_not_imported_foveate(tmp_path):
    model, ids = fv.hf.apply(build("llama"), METHOD), tokens(1, 12)
    torch.save((model, ids, model(ids).logits.detach()), tmp_path / "model.pt")
    script = (
        "import torch; model, ids, logits = torch.load('model.pt', weights_only=False); "
        "torch.testing.assert_close(model(ids).logits, logits)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_a_checkpoint_holds_no_trace_and_loads_with_foveate(tmp_path):
    own, model = pair("mistral", METHOD)
    ids = tokens(1, 12)
    model(ids)
    model.save_pretrained(tmp_path)
    assert "foveate" not in (tmp_path / "config.json").read_text()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, own(ids).logits)

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="foveate")
    assert_same(loaded(ids).logits, own(ids).logits)
    assert fv.hf.density(loaded) == 1
    assert fv.hf.remove(loaded).config._attn_implementation == "sdpa"


def test_a_pass_leaves_no_activation_behind():
    model, seen = fv.hf.apply(build("gpt_oss"), METHOD), []
    projection = model.model.layers[0].self_attn.v_proj
    projection.register_forward_hook(lambda module, inputs, output: seen.append(weakref.ref(output.untyped_storage())))
    model(tokens(1, 12))
    gc.collect()
    assert [reference() for reference in seen] == [None]


SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
UNSWITCHABLE = {
    "bloom": (SMALL, "AttentionInterface"),
    "longformer": (SMALL, "AttentionInterface"),
    "big_bird": (SMALL, "AttentionInterface"),
    "nystromformer": (SMALL, "AttentionInterface"),
    "reformer": ({}, "AttentionInterface"),
    "bigbird_pegasus": (SMALL, "BigBirdPegasusEncoder"),
    "doge": (SMALL, "a mask of its own making"),
    "llama": (SMALL | {"head_dim": 512}, "512 features"),
    "bert": (SMALL | {"output_attentions": True}, "output_attentions"),
}


@pytest.mark.parametrize("family", UNSWITCHABLE)
def test_a_model_that_cannot_be_switched_is_left_as_it_was(family):
    sizes, reason = UNSWITCHABLE[family]
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(family, **sizes))
    before = state(model)
    with pytest.raises(ValueError, match=f"cannot be switched.*{reason}"):
        fv.hf.apply(model)
    assert state(model) == before


def test_such_a_model_loaded_with_foveate_says_so_when_it_runs():
    model = AutoModel.from_config(AutoConfig.for_model("bloom", **SMALL), attn_implementation="foveate")
    with pytest.raises(TypeError, match="cannot run on foveate"):
        model(tokens(1, 8))


@pytest.mark.parametrize(
    ("method", "error", "message"),
    [
        ("Causal()", TypeError, "fv.parse"),
        ([METHOD], ValueError, "has 2 self-attention layers, not 1"),
        ([METHOD, 3], TypeError, "must be a pattern"),
    ],
)
def test_a_bad_method_changes_nothing(method, error, message):
    model = build("llama")
    before = state(model)
    with pytest.raises(error, match=message):
        fv.hf.apply(model, method)
    assert state(model) == before


@pytest.mark.parametrize("function", [fv.hf.apply, fv.hf.remove, fv.hf.density])
@pytest.mark.parametrize("given", ["gpt2", torch.nn.Linear(1, 1)])
def test_only_transformers_models_are_taken(function, given):
    with pytest.raises(TypeError, match="takes a transformers model"):
        function(given)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"head_mask": torch.ones(2, 4)}, "head_mask"),
        ({"attention_mask": torch.ones(1, 1, 8, 8).tril().long()}, "bools, or floats"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 9])}, "lists 9 tokens"),
    ],
)
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_no_argument_is_ignored(family, arguments, message):
    with pytest.raises(ValueError, match=message):
        fv.hf.apply(build(family))(tokens(1, 8), **arguments)
