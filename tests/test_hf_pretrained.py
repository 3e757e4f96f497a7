"""Real checkpoints keep their logits and their greedy tokens."""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

import foveate as fv
from foveate.hf.layers import parts

pytestmark = pytest.mark.pretrained
TEXTS = [topics["assignment"][:1200], topics["while"][:300]]


def load(kind, name, side):
    inputs = AutoTokenizer.from_pretrained(name, padding_side=side)(TEXTS, padding=True, return_tensors="pt")
    model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return model, {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"]}


def assert_own_results(model, logits):
    """As near to eager attention as transformers' SDPA is, which differs from it by rounding alone."""
    expected = logits(model)
    # T5 does not pass the choice on to its encoder and decoder.
    for part in parts(model):
        part.set_attn_implementation("sdpa")
    rounding = (logits(model) - expected).abs().mean()
    actual = logits(fv.hf.apply(model))
    assert (actual - expected).abs().mean() <= 2 * rounding
    assert torch.equal(actual.argmax(-1), expected.argmax(-1))


def assert_own_logits(model, inputs):
    def logits(model):
        padded = model(**inputs).logits[inputs["attention_mask"].bool()]
        return torch.cat([padded, model(inputs["input_ids"][:1]).logits[0]])

    assert_own_results(model, logits)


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


@pytest.mark.parametrize("name", ["microsoft/swin-tiny-patch4-window7-224", "google/vit-base-patch16-224"])
@torch.no_grad()
def test_image_classifiers(name):
    model = AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager")
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bicubic")
    assert_own_results(model, lambda model: model(images).logits)


@torch.no_grad()
def test_t5():
    model, inputs = load(AutoModelForSeq2SeqLM, "google-t5/t5-small", "right")
    labels = inputs["input_ids"][:1, :150].repeat(2, 1)
    assert labels.shape[1] > model.config.relative_attention_max_distance
    expected = model.generate(**inputs, max_new_tokens=12)
    assert_own_results(model, lambda model: model(**inputs, labels=labels).logits)
    assert torch.equal(model.generate(**inputs, max_new_tokens=12), expected)


@torch.no_grad()
def test_whisper():
    model = AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny", attn_implementation="eager")
    sound, labels = torch.randn(1, 80, 3000) / 2, torch.randint(1000, (1, 20))
    expected = model.generate(sound, language="en", max_new_tokens=6)
    assert_own_results(model, lambda model: model(sound, labels=labels).logits)
    assert torch.equal(model.generate(sound, language="en", max_new_tokens=6), expected)
