"""The weights of a method that has been applied to a model."""

import copy
import pickle

import pytest
import torch
from hf_models import assert_same, build, padding, tokens
from safetensors.torch import load_file

import foveate as fv

TEXT = "Mix(Window(3, 0), Linear(Exp(8), causal=True), Performer(8, 16, causal=True))"


def trained(family="llama"):
    """A model after one step on its methods' weights alone."""
    model, ids = fv.hf.apply(build(family), fv.parse(TEXT)), tokens(2, 12)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(fv.hf.layer_methods(model).parameters(), lr=1).step()
    return model


def test_each_layer_trains_a_copy_of_its_own():
    method, own, ids = fv.parse(TEXT), build("llama"), tokens(2, 12)
    model = fv.hf.apply(copy.deepcopy(own), method)
    assert len(model.state_dict()) == len(own.state_dict()) + 2 * len(method.state_dict())
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    for weights in zip(method.parameters(), *(one.parameters() for one in fv.hf.layer_methods(model).values())):
        assert len({tuple(weight.flatten().tolist()) for weight in weights}) == 3


def test_a_copy_follows_its_layers_device_mode_and_dtype():
    model, method = build("llama"), fv.parse(TEXT)
    model.model.layers[1].to("meta").train()
    first, second = fv.hf.layer_methods(fv.hf.apply(model, method)).values()
    assert [{x.device.type for x in one.state_dict().values()} for one in (first, second)] == [{"cpu"}, {"meta"}]
    assert [{x.training for x in one.modules()} for one in (first, second)] == [{False}, {True}]
    model.to(torch.float64)
    assert (first.logits.dtype, method.logits.dtype) == (torch.float64, torch.float32)


def test_remove_and_a_second_apply_take_the_weights_away():
    model, ids = build("qwen2"), tokens(1, 9)
    names, expected = model.state_dict().keys(), model(ids).logits
    for undo in (fv.hf.remove, fv.hf.apply, lambda model: fv.hf.apply(model, fv.Causal())):
        assert list(fv.hf.layer_methods(fv.hf.apply(model, fv.parse(TEXT)))) == ["1"]
        assert undo(model).state_dict().keys() == names
        assert_same(model(ids).logits, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copied_model_has_weights_of_its_own(duplicate):
    model, ids = trained(), tokens(1, 9)
    expected, twin = model(ids).logits, duplicate(model)
    for weight in fv.hf.layer_methods(model).parameters():
        weight.data.zero_()
    assert torch.equal(twin(ids).logits, expected)
    assert not torch.allclose(model(ids).logits, expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_trained_weights_come_back(family, tmp_path):
    model, ids = trained(family), tokens(1, 9)
    model.save_pretrained(tmp_path)
    torch.save(fv.hf.layer_methods(model).state_dict(), tmp_path / "methods.pt")
    for load in (
        lambda new: fv.hf.layer_methods(new).load_state_dict(torch.load(tmp_path / "methods.pt")),
        lambda new: new.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False),
        lambda new: new.load_state_dict(model.state_dict()),
    ):
        new = fv.hf.apply(type(model).from_pretrained(tmp_path), fv.parse(TEXT))
        assert not torch.allclose(new(ids).logits, model(ids).logits)
        load(new)
        assert_same(new(ids).logits, model(ids).logits)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
def test_checkpointing_changes_no_gradient(precision, reentrant):
    model = build("llama").to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    model, ids = fv.hf.apply(model, fv.parse(TEXT)).train(), tokens(2, 12)

    def gradients():
        model.zero_grad()
        with torch.autocast("cpu", enabled=precision == "autocast"):
            loss = model(ids, attention_mask=padding("right", [12, 7]), labels=ids, use_cache=False).loss
        loss.backward()
        return [weight.grad.float() for weight in model.parameters()]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for actual, one in zip(gradients(), expected):
        assert one.isfinite().all() and one.any()
        assert_same(actual, one)
