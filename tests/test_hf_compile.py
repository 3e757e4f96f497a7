"""A switched model under `torch.compile`."""

import pytest
import torch
from hf_models import assert_same, build, padding, restarting_positions, tokens
from torch._dynamo.testing import CompileCounter
from transformers.masking_utils import create_causal_mask

import foveate as fv

METHOD = fv.Sinks(2) | fv.Window(3, 0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def batch(layout, length):
    if layout == "packed":
        return {"input_ids": tokens(1, length), "position_ids": restarting_positions([7, length - 7])}
    return {"input_ids": tokens(2, length), "attention_mask": padding("left", [length, length - 7])}


@pytest.mark.parametrize(
    ("family", "method", "layout", "checkpointing"),
    [("gemma2", METHOD, "packed", False), ("gpt2", METHOD, "padded", True), ("modernbert", None, "padded", False)],
)
def test_training_in_one_graph(family, method, layout, checkpointing):
    model = fv.hf.apply(build(family), method).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    inputs = batch(layout, 20)

    def results(function):
        logits = function(**inputs, use_cache=False).logits
        return logits, *torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)

    for actual, expected in zip(results(torch.compile(model, fullgraph=True, backend="aot_eager")), results(model)):
        assert_same(actual, expected)


@torch.no_grad()
def test_new_lengths_share_a_graph_and_are_recorded():
    model, counter = fv.hf.apply(build("qwen2"), METHOD), CompileCounter()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for length in (20, 45, 300):
        inputs = batch("padded", length)
        actual, density = compiled(**inputs, use_cache=False).logits, fv.hf.density(model)
        assert_same(actual, model(**inputs).logits)
        assert density == fv.hf.density(model)
    assert density < 1
    assert counter.frame_count <= 2


@pytest.mark.parametrize(("family", "method"), [("llama", None), ("gemma2", METHOD)])
def test_decoding_with_a_static_cache_does_not_compile_each_step(family, method):
    model, counter = fv.hf.apply(build(family), method), CompileCounter()
    options = batch("padded", 10) | {"max_new_tokens": 12, "cache_implementation": "static"}
    expected = model.generate(**options)
    model.forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    assert torch.equal(model.generate(**options), expected)
    # The prefill and a step, which a sliding cache compiles again when it sees its counter change.
    assert counter.frame_count <= (2 if family == "llama" else 3)


@torch.no_grad()
def test_an_overlay_follows_its_tensor():
    model, ids = fv.hf.apply(build("llama", num_hidden_layers=1)), tokens(1, 12)

    def logits(marked):
        mask = create_causal_mask(
            model.config, torch.empty(1, 12, 0), None, None, or_mask_function=lambda b, h, row, j: marked[j]
        )
        return model(ids, attention_mask=mask, use_cache=False).logits

    compiled = torch.compile(logits, backend="eager")
    for stride in (3, 5):
        marked = torch.arange(12) % stride == 0
        assert_same(compiled(marked), logits(marked))


@torch.no_grad()
def test_one_graph_takes_a_float_mask_whatever_it_holds():
    model, ids = fv.hf.apply(build("llama", num_hidden_layers=1)), tokens(1, 12)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    hiding = torch.where(fv.Causal().mask(12, 12), 0.0, -torch.inf)[None, None]
    for mask in (hiding, hiding + torch.randn(12, 12)):
        assert_same(*(run(ids, attention_mask=mask, use_cache=False).logits for run in (compiled, model)))
