"""With no method, a switched model gives the results of its own eager attention."""

import pytest
import torch
from hf_models import (
    DECODERS,
    FAMILIES,
    GROUPED,
    WINDOW,
    assert_same,
    assert_same_gradients,
    build,
    padding,
    pair,
    restarting_positions,
    tokens,
)
from transformers import AutoConfig, AutoModelForSeq2SeqLM, DynamicCache, StaticCache
from transformers.masking_utils import create_causal_mask

import foveate as fv


@pytest.mark.parametrize("length", [20, 200])
@pytest.mark.parametrize("layout", ["plain", "left", "right", "holes", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, layout, length, device):
    inputs, real = {"input_ids": tokens(3, length)}, torch.ones(3, length, dtype=torch.bool)
    if layout == "packed":
        lengths = [[length], [1, length - 8, 7], [length // 2, length // 2]]
        inputs["position_ids"] = torch.cat([restarting_positions(row) for row in lengths])
    elif layout != "plain":
        real = torch.rand(3, length) < 0.7 if layout == "holes" else padding(layout, [length, length - 7, 1]).bool()
        inputs["attention_mask"] = real.long()
    own, switched = (model.to(device) for model in pair(family))
    inputs = {name: x.to(device) for name, x in inputs.items()}
    assert_same_gradients(own, switched, real.to(device), use_cache=False, **inputs)


@pytest.mark.parametrize("family", ["llama", "bert", "modernbert"])
def test_padded_queries_keep_their_results(family):
    """ColBERT reads the outputs of tokens that no other token may see."""
    own, switched = pair(family)
    inputs = {"input_ids": tokens(2, 20), "attention_mask": padding("right", [20, 20 - WINDOW])}
    assert_same(switched(**inputs).logits, own(**inputs).logits)


@pytest.mark.parametrize("length", [1, WINDOW, WINDOW + 1, WINDOW + 2])
@pytest.mark.parametrize("family", ["mistral", "modernbert"])
def test_lengths_at_the_edge_of_the_window(family, length):
    own, switched = pair(family)
    ids = tokens(2, length)
    assert_same(switched(ids).logits, own(ids).logits)


GENERATIONS = {
    "dynamic": {},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "chunked": {"prefill_chunk_size": 4},
    "static chunked": {"cache_implementation": "static", "disable_compile": True, "prefill_chunk_size": 4},
    "beams": {"num_beams": 3},
    "no cache": {"use_cache": False},
}


@pytest.mark.parametrize("lengths", [[3, 3], [11, 4]])
@pytest.mark.parametrize("kind", GENERATIONS)
@pytest.mark.parametrize("family", DECODERS)
def test_generate(family, kind, lengths, device):
    inputs = {"input_ids": tokens(2, max(lengths)).to(device), "attention_mask": padding("left", lengths).to(device)}
    options = {"max_new_tokens": WINDOW + 1, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (x.to(device).generate(**inputs, **options, **GENERATIONS[kind]) for x in pair(family))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))


def test_assisted_generation():
    own, switched = pair("llama")
    ids = tokens(1, 6).repeat(1, 3)
    assert torch.equal(
        switched.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=3), own.generate(ids, max_new_tokens=12)
    )


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_a_cache_fed_by_hand_with_no_mask(family, static):
    own, switched = pair(family)
    ids = tokens(2, 200)
    cache = StaticCache(own.config, max_cache_len=256) if static else DynamicCache(config=own.config)
    pieces = [switched(piece, past_key_values=cache).logits for piece in ids.split([2, 1, 3, 1, 170, 1, 22], 1)]
    assert_same(torch.cat(pieces, 1), own(ids).logits)


@torch.no_grad()
def test_nan_in_the_unused_slots_of_a_static_cache_has_no_effect():
    own, switched = pair("llama")
    ids, cache = tokens(2, 9), StaticCache(own.config, max_cache_len=16)
    switched(ids[:, :5], past_key_values=cache)
    for layer in cache.layers:
        layer.keys[:, :, 5:] = layer.values[:, :, 5:] = torch.nan
    pieces = [switched(piece, past_key_values=cache).logits for piece in ids[:, 5:].split([1, 3], 1)]
    assert_same(torch.cat(pieces, 1), own(ids).logits[:, 5:])


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert", "modernbert"])
def test_cumulative_lengths_separate_documents(family):
    own, switched = pair(family)
    lengths, ids = [9, 1, 20], tokens(1, 30)
    offsets = torch.tensor([0, 9, 10, 30], dtype=torch.int32)
    packed = switched(
        ids, position_ids=restarting_positions(lengths), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets.clone()
    )
    assert_same(packed.logits, torch.cat([own(piece).logits for piece in ids.split(lengths, 1)], 1))


@pytest.mark.parametrize("family", ["llama", "mistral", "modernbert"])
def test_a_layer_called_with_no_mask_keeps_its_causality_and_window(family):
    own, switched = pair(family)
    for layer in switched.modules():
        if hasattr(layer, "is_causal"):
            layer.register_forward_pre_hook(lambda _, x, named: (x, named | {"attention_mask": None}), with_kwargs=True)
    ids = tokens(2, 20)
    assert_same(switched(ids).logits, own(ids).logits)


@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float32).min, -1e4])
def test_a_mask_with_four_axes(hidden):
    own, switched = pair("llama")
    ids, visible = tokens(2, 20), (torch.rand(2, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    given = visible if hidden is None else torch.where(visible, 0.0, hidden)
    expected = own(ids, attention_mask=torch.where(visible, 0.0, -torch.inf)).logits
    assert_same(switched(ids, attention_mask=given).logits, expected)


MARKED = torch.arange(40).view(2, 20) % 3 == 0
OVERLAYS = {
    "or": {"or_mask_function": lambda b, h, row, j: MARKED[b, j]},
    "and": {"and_mask_function": lambda b, h, row, j: (row - j) % 3 == 0},
    "blocks": {"block_sequence_ids": torch.where(MARKED, 0, -1)},
}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_overlays(overlay):
    ids, real = tokens(2, 20), padding("right", [20, 15])

    def logits(model):
        mask = create_causal_mask(model.config, torch.empty(2, 20, 0), real, None, **OVERLAYS[overlay])
        return model(ids, attention_mask=mask).logits[real.bool()]

    own, switched = pair("llama")
    assert_same(logits(switched), logits(own))


@pytest.mark.parametrize(
    ("family", "changes"), [("mistral", {"is_causal": False}), ("gemma3_text", {"use_bidirectional_attention": True})]
)
def test_a_decoder_made_bidirectional(family, changes):
    own, switched = pair(family, **changes)
    real = padding("right", [30, 22])
    assert_same_gradients(own, switched, real.bool(), input_ids=tokens(2, 30), attention_mask=real, use_cache=False)


def test_a_model_with_chunks_of_its_own():
    sizes = dict(GROUPED, intermediate_size_mlp=48, moe_layers=[])
    own, switched = pair("llama4_text", attention_chunk_size=5, no_rope_layers=[1, 0], **sizes)
    inputs = {"input_ids": tokens(2, 13), "attention_mask": padding("left", [13, 10]), "max_new_tokens": 8}
    assert torch.equal(switched.generate(**inputs), own.generate(**inputs))


@pytest.mark.parametrize("method", [None, fv.Window(2, 2)])
@pytest.mark.parametrize("source_length", [12, 17])
def test_cross_attention_keeps_every_query_and_takes_no_method(source_length, method):
    own, switched = pair("gpt2", method, add_cross_attention=True)
    source = {
        "encoder_hidden_states": torch.randn(2, source_length, 32),
        "encoder_attention_mask": padding("right", [source_length, 3]),
    }
    ids, visible = tokens(2, 12), (fv.Causal() if method is None else fv.Causal() & method).mask(12, 12)
    expected = own(ids, attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None], **source).logits
    assert_same(switched(ids, **source).logits, expected)


def test_an_encoder_with_a_decoder():
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = AutoConfig.for_model("bart", vocab_size=64, d_model=16, init_std=0.2, **sizes)
    model = AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    inputs = {"input_ids": tokens(2, 9), "attention_mask": padding("right", [9, 4]), "max_new_tokens": 6}
    options = {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options).logits
    # Two encoder layers and two decoder layers: cross-attention is not counted.
    actual = fv.hf.apply(model, [fv.Window(50, 50)] * 4).generate(**inputs, **options).logits
    assert_same(torch.stack(actual), torch.stack(expected))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "modernbert"])
def test_gradient_checkpointing(family, reentrant):
    own, switched = (model.train() for model in pair(family))
    switched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    real = padding("right", [30, 22])
    assert_same_gradients(own, switched, real.bool(), input_ids=tokens(2, 30), attention_mask=real, use_cache=False)


def test_dropout_acts_in_training_and_survives_checkpointing():
    model, ids = fv.hf.apply(build("mistral", attention_dropout=0.5)), tokens(2, 30)

    def gradient(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, model.model.embed_tokens.weight)[0]

    assert torch.equal(gradient(1), gradient(2))
    model.train()
    expected = gradient(1)
    assert not torch.allclose(gradient(2), expected)
    model.gradient_checkpointing_enable()
    assert_same(gradient(1), expected)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "modernbert"])
def test_autocast_is_as_accurate_as_eager_attention(family):
    own, switched = pair(family)
    inputs = {"input_ids": tokens(4, 50), "attention_mask": padding("right", [50, 50, 47, 45])}
    exact = own(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        own_error, error = ((model(**inputs).logits - exact).abs().mean() for model in (own, switched))
    assert error <= 2 * own_error
    error.backward()
    assert all(x.grad.isfinite().all() for x in switched.parameters())
