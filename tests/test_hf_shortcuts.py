"""Short calls, which go straight to SDPA, and models that treat their masks in ways of their own."""

import copy

import pytest
import torch
import transformers
from hf_models import GROUPED, assert_same, assert_same_gradients, build, padding, pair, tokens
from torch.nn.functional import scaled_dot_product_attention

import foveate as fv
from foveate.engine import passes
from foveate.hf import shortcuts
from foveate.hf.attention import attend
from foveate.hf.masks import describe

pytestmark = pytest.mark.usefixtures("poisoned_memory")
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def decoded(model, ids, mask, sizes):
    cache, stop, logits = transformers.DynamicCache(config=model.config), 0, []
    for part in ids.split(sizes, 1):
        stop += part.shape[1]
        logits.append(model(part, attention_mask=mask[:, :stop], past_key_values=cache).logits)
    return torch.cat(logits, 1)[mask.bool()]


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("lengths", [[30], [30, 21]])
@pytest.mark.parametrize(
    "method", [None, fv.Causal(), fv.Window(3, 0), fv.Sinks(2) | fv.Window(3, 0), fv.Strided(3), fv.Sinks(0)], ids=repr
)
@torch.no_grad()
def test_steps_equal_the_engines_and_plan_nothing(family, lengths, method, monkeypatch):
    model, ids, mask = fv.hf.apply(build(family), method), tokens(len(lengths), 30), padding("left", lengths)
    with monkeypatch.context() as patch:
        patch.setattr(shortcuts, "attend", lambda *arguments: None)
        expected = model(ids, attention_mask=mask).logits[mask.bool()]
    plan, planned = passes.plan, []
    monkeypatch.setattr(passes, "plan", lambda q, *rest: planned.append(q.shape[2]) or plan(q, *rest))
    assert_same(decoded(model, ids, mask, [22, 1, 1, 4, 1, 1]), expected)
    assert set(planned) <= ({22} if method not in (None, fv.Causal()) else set())


@pytest.mark.parametrize("family", ["llama", "bert"])
@torch.no_grad()
def test_nan_in_padding_reaches_no_real_token(family):
    (own, switched), mask, embeddings = pair(family), padding("left", [9, 5]), torch.randn(2, 9, 32)
    expected = own(inputs_embeds=embeddings, attention_mask=mask).logits[mask.bool()]
    embeddings[mask == 0] = torch.nan
    assert_same(switched(inputs_embeds=embeddings, attention_mask=mask).logits[mask.bool()], expected)


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_a_frozen_first_layer_leaves_the_gradients_right(checkpointing):
    models, mask = pair("llama"), padding("left", [9, 5])
    for model in models:
        model.train().model.embed_tokens.requires_grad_(False)
        model.model.layers[0].requires_grad_(False)
        if checkpointing is not None:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    assert_same_gradients(*models, mask.bool(), input_ids=tokens(2, 9), attention_mask=mask, use_cache=False)


@pytest.mark.parametrize("family", ["llama", "qwen2", "bert", "modernbert"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_engine_serves_the_same_masks(family, side, monkeypatch):
    """It gets only longer calls on the CPU."""
    monkeypatch.setattr(shortcuts, "attend", lambda *arguments: None)
    mask = padding(side, [20, 13])
    assert_same_gradients(*pair(family), mask.bool(), input_ids=tokens(2, 20), attention_mask=mask)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_drop_the_same_pairs_under_a_learned_bias(reentrant):
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    model = fv.hf.apply(transformers.T5EncoderModel(transformers.T5Config(dropout_rate=0.3, **sizes))).train()
    ids, mask, gradients = tokens(2, 9), padding("right", [9, 5]), []
    table = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight
    for _ in range(2):
        torch.manual_seed(1)
        model(ids, attention_mask=mask).last_hidden_state[..., 0].sum().backward()
        gradients.append(table.grad)
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert gradients[0].any()
    assert_same(*gradients)


def paligemma(implementation):
    text = {"model_type": "gemma", "vocab_size": 64, "initializer_range": 0.2, **SMALL, **GROUPED}
    vision = {"model_type": "siglip_vision_model", "image_size": 8, "patch_size": 4, **SMALL}
    config = transformers.PaliGemmaConfig(
        text_config=text, vision_config=vision, vocab_size=64, image_token_index=2, projection_dim=32
    )
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_paligemma_keeps_the_results_of_the_attention_that_it_had(implementation):
    own, ids, mask = paligemma(implementation), tokens(2, 9), padding("left", [9, 5])
    switched, prefix = fv.hf.apply(fv.hf.apply(copy.deepcopy(own))), (torch.arange(9) > 5).long().expand(2, -1)
    for inputs in ({}, {"attention_mask": mask}, {"attention_mask": mask | 1}, {"token_type_ids": prefix}):
        assert_same(*(model(ids, **inputs).logits[mask.bool()] for model in (switched, own)))
    assert torch.equal(*(model.generate(ids, max_new_tokens=3) for model in (switched, own)))
    assert not any("foveate_two_way" in vars(layer) for layer in fv.hf.remove(switched).modules())


def test_layers_that_ignore_their_causal_mask_are_refused():
    model = build("gemma", use_bidirectional_attention=True, **GROUPED)
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ValueError, match=r"cannot be switched.*ignore its causal mask"):
        fv.hf.apply(model)


@pytest.mark.parametrize("bias", ["use_relative_position_bias", "use_shared_relative_position_bias"])
def test_beit_adds_its_bias_to_the_mask(bias, device):
    config = transformers.BeitConfig(
        image_size=8, patch_size=2, num_labels=8, attn_implementation="eager", **SMALL, **{bias: True}
    )
    own = transformers.BeitForImageClassification(config).eval().to(device)
    for parameter in own.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    switched, images = fv.hf.apply(copy.deepcopy(own)), torch.randn(2, 3, 8, 8, device=device)
    assert_same_gradients(own, switched, pixel_values=images)
    for mask in (None, padding("right", [17, 11]).to(device)):
        with torch.no_grad():
            assert_same(*(model.beit(images, attention_mask=mask).last_hidden_state for model in (switched, own)))


@torch.no_grad()
def test_a_new_method_never_finds_the_shortcut_of_one_that_has_gone():
    layer, mask = torch.nn.Module(), describe(1, 1, 9, q_offset=8)
    q, k, v = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 9, 8), torch.randn(1, 2, 9, 8)
    for _ in range(2):  # equal methods share a layout, which holds only the first
        layer.foveate_method = fv.Window(1, 0)
        attend(layer, q, k, v, mask)
    gone = id(layer.foveate_method)
    del layer.foveate_method
    layer.foveate_method = max([fv.Window(4, 0) for _ in range(10_000)], key=lambda method: id(method) == gone)
    out, _ = attend(layer, q, k, v, mask)
    assert_same(out.transpose(1, 2), scaled_dot_product_attention(q, k[:, :, 4:], v[:, :, 4:]))
