"""Real checkpoints keep their logits and their greedy tokens."""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import foveate as fv

pytestmark = pytest.mark.pretrained
TEXTS = [topics["assignment"][:1200], topics["while"][:300]]


def load(kind, name, side):
    inputs = AutoTokenizer.from_pretrained(name, padding_side=side)(TEXTS, padding=True, return_tensors="pt")
    model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return model, {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"]}


def assert_own_logits(model, inputs):
    """As near to eager attention as transformers' SDPA is, which differs from it by rounding alone."""

    def logits():
        padded = model(**inputs).logits[inputs["attention_mask"].bool()]
        return torch.cat([padded, model(inputs["input_ids"][:1]).logits[0]])

    expected = logits()
    model.set_attn_implementation("sdpa")
    rounding = (logits() - expected).abs().mean()
    fv.hf.apply(model)
    actual = logits()
    assert (actual - expected).abs().mean() <= 2 * rounding
    assert torch.equal(actual.argmax(1), expected.argmax(1))


@torch.no_grad()
def test_smollm2():
    model, inputs = load(AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", "left")
    assert_own_logits(model, inputs)
    short = {name: x[:, -100:] for name, x in inputs.items()}
    assert not short["attention_mask"].all()

    def generate():
        batches = short, {name: x[:1] for name, x in short.items()}
        return [model.generate(**batch, max_new_tokens=12, do_sample=False).tolist() for batch in batches]

    actual = generate()
    fv.hf.remove(model)
    assert actual == generate()


@torch.no_grad()
def test_modernbert():
    model, inputs = load(AutoModelForMaskedLM, "answerdotai/ModernBERT-base", "left")
    assert inputs["input_ids"].shape[1] > 2 * model.config.local_attention
    assert_own_logits(model, inputs)
