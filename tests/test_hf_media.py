"""Tiny models of images and sound, against their eager attention."""

import copy

import pytest
import torch
import transformers
from hf_models import DECODERS, assert_same, assert_same_gradients, build, padding, tokens

import foveate as fv

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
IMAGE, GRID = 63, (10, 10)


def with_copy(name, method=None, **settings):
    kind = getattr(transformers, name)
    own = kind(kind.config_class(attn_implementation="eager", **settings)).eval()
    for parameter in own.parameters():
        # Sharp attention, and biases that do not start at zero.
        if parameter.ndim > 1 and parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    return own, fv.hf.apply(copy.deepcopy(own), method)


def vit(method=None):
    return with_copy("ViTForImageClassification", method, image_size=20, patch_size=2, num_labels=8, **SMALL)


@pytest.mark.parametrize("size", [32, 38])
def test_swin(size, device):
    sizes = {
        "image_size": 32,
        "patch_size": 2,
        "embed_dim": 16,
        "depths": [2, 2],
        "num_heads": [1, 4],
        "window_size": 4,
    }
    own, switched = (x.to(device) for x in with_copy("SwinForImageClassification", num_labels=8, **sizes))
    images = torch.randn(2, 3, size, size, device=device)
    assert_same_gradients(own, switched, pixel_values=images)
    with torch.no_grad():
        assert_same(switched(images).logits, own(images).logits)


@pytest.mark.parametrize(
    "method",
    [
        fv.Full(),
        fv.Neighborhood(GRID, 7, offset=1) | fv.Global([0]),
        fv.Swin(GRID, 4, 2, offset=1) | fv.Global([0]),
        fv.Axial(GRID, 0, offset=1) | fv.Axial(GRID, 1, offset=1) | fv.Global([0]),
    ],
    ids=["own", "neighborhood", "swin", "axial"],
)
def test_vit_on_a_grid_equals_its_dense_mask(method, device):
    own, switched = (model.to(device) for model in vit(method))
    mask = torch.where(method.mask(101, 101, device=device), 0.0, -torch.inf)[None, None]
    own.register_forward_pre_hook(lambda _, x, named: (x, named | {"attention_mask": mask}), with_kwargs=True)
    assert_same_gradients(own, switched, pixel_values=torch.randn(2, 3, 20, 20, device=device))


def test_a_grid_that_forgets_the_class_token_says_so():
    with pytest.raises(ValueError, match="100 tokens, but the call has 101"):
        vit(fv.Neighborhood(GRID, 3))[1](torch.randn(1, 3, 20, 20))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_grid_refuses_a_cache(cache):
    model = fv.hf.apply(build("llama"), fv.Neighborhood((4, 4), 3) | fv.Sinks(1))
    with pytest.raises(ValueError, match=r"Neighborhood.*cannot use a cache"):
        model.generate(tokens(1, 16), max_new_tokens=2, cache_implementation=cache, disable_compile=True)


def assert_same_generation(own, switched, cache, **inputs):
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    expected, actual = (model.generate(**inputs, **options, cache_implementation=cache) for model in (own, switched))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))


def whisper():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    return with_copy(
        "WhisperForConditionalGeneration", vocab_size=64, d_model=32, num_mel_bins=8, max_source_positions=40,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=None,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )  # fmt: skip


def test_whisper_trains():
    assert_same_gradients(*whisper(), input_features=torch.randn(2, 8, 80), decoder_input_ids=tokens(2, 9))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_whisper_generates(cache):
    assert_same_generation(*whisper(), cache, input_features=torch.randn(2, 8, 80))


def gemma3():
    """Two prompts, one of them padded, that hold three images of nine tokens: more than the sliding window."""
    own, switched = with_copy(
        "Gemma3ForConditionalGeneration", mm_tokens_per_image=9, image_token_index=IMAGE,
        text_config=SMALL | DECODERS["gemma3_text"] | {"vocab_size": 64, "eos_token_id": None},
        vision_config=SMALL | {"image_size": 12, "patch_size": 2, "vision_use_head": False},
    )  # fmt: skip
    ids = tokens(2, 30).clamp(max=IMAGE - 1)
    ids[0, 2:11] = ids[0, 15:24] = ids[1, 12:21] = IMAGE
    inputs = {"input_ids": ids, "attention_mask": padding("left", [30, 24]), "token_type_ids": (ids == IMAGE).long()}
    return own, switched, inputs | {"pixel_values": torch.randn(3, 3, 12, 12)}


def test_the_image_tokens_of_gemma3_see_each_other_both_ways():
    own, switched, inputs = gemma3()
    real = inputs["attention_mask"].bool()
    assert_same_gradients(own, switched, real, **inputs)
    both_ways, causal = (switched(**inputs | x).logits[0] for x in ({}, {"token_type_ids": torch.zeros_like(real)}))
    assert_same(both_ways[:2], causal[:2])
    assert not torch.allclose(both_ways[2], causal[2], atol=0.01)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma3_generates_from_images(cache):
    own, switched, inputs = gemma3()
    assert_same_generation(own, switched, cache, **inputs)
