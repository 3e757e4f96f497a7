"""`fv.hf.Cache` gives what a model gives with its own cache, or with none."""

import copy
import pickle
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from hf_models import DECODERS, GROUPED, assert_same, build, padding, pair, tokens
from test_hf_media import IMAGE, SMALL, with_copy

import foveate as fv

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
SPARSE = fv.Sinks(2) | fv.Window(9, 0)
GREEDY = {"max_new_tokens": 5, "do_sample": False}
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "chunked prefill": {"prefill_chunk_size": 20},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def in_chunks(model, cache, ids, sizes, mask=None, positions=None):
    """The logits of the tokens that follow those in the cache."""
    logits = []
    for size in sizes:
        start = cache.get_seq_length()
        given = {} if mask is None else {"attention_mask": mask[:, : start + size]}
        given |= {} if positions is None else {"position_ids": positions[:, start : start + size]}
        logits.append(model(ids[:, start : start + size], past_key_values=cache, **given).logits)
    return torch.cat(logits, 1)


def generated(model, ids, **options):
    torch.manual_seed(0)
    return model.generate(ids, **GREEDY | options)


def assert_same_generation(own, model, ids, cache, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected, actual = generated(own, ids, **options), generated(model, ids, past_key_values=cache, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    return actual.sequences


@pytest.mark.parametrize("family", DECODERS)
def test_any_chunks_of_a_padded_batch_equal_eager_attention(family):
    (own, model), ids, mask = pair(family), tokens(2, 170), padding("left", [170, 95])
    cache, real = fv.hf.Cache(model), mask.bool()
    actual = in_chunks(model, cache, ids, [70, 1, 9, 60, 1, 1, 28], mask)
    assert_same(actual[real], own(ids, attention_mask=mask).logits[real])
    assert cache.get_seq_length() == 170


def test_a_models_own_chunks_evict():
    sizes = {"attention_chunk_size": 20, "no_rope_layers": [1, 1], "moe_layers": [], "intermediate_size_mlp": 48}
    (own, model), ids, mask = pair("llama4_text", **GROUPED, **sizes), tokens(2, 400), padding("left", [400, 393])
    cache, real = fv.hf.Cache(model), mask.bool()
    assert_same(in_chunks(model, cache, ids, [385, 1, 14], mask)[real], own(ids, attention_mask=mask).logits[real])
    with pytest.raises(ValueError, match="evicted"):
        cache.crop(-200)


@pytest.mark.parametrize(
    "method",
    [SPARSE, [None, fv.Chunks(16)], fv.Linear(causal=True), [fv.LocalLinear(8, causal=True), fv.Strided(3)]],
    ids=str,
)
def test_a_method_decodes_as_it_reads(method):
    model, ids, mask = pair("llama", method)[1], tokens(2, 170), padding("left", [170, 150])
    actual = in_chunks(model, fv.hf.Cache(model), ids, [130, 1, 5, 33, 1], mask)
    assert_same(actual[mask.bool()], model(ids, attention_mask=mask, use_cache=False).logits[mask.bool()])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_generate(family, mode):
    (own, model), mask = pair(family), padding("left", [62, 35])
    assert_same_generation(own, model, tokens(2, 62), fv.hf.Cache(model), attention_mask=mask, **MODES[mode])


@pytest.mark.parametrize("method", [SPARSE, fv.Linear(causal=True)], ids=str)
@pytest.mark.parametrize("drafter", ["assistant", "lookup"])
def test_drafts_longer_than_the_margin_are_taken_back(drafter, method):
    model, assistant, ids = pair("llama", method)[1], build("llama", num_hidden_layers=1), tokens(1, 100).repeat(1, 2)
    assistant.generation_config.update(num_assistant_tokens=90, assistant_confidence_threshold=0)
    options = {"assistant_model": assistant} if drafter == "assistant" else {"prompt_lookup_num_tokens": 90}
    # A draft may be as long as the tokens that are left, and this stops after the first few.
    stop = transformers.StoppingCriteriaList([lambda ids, scores, **_: torch.tensor([200 + 2 <= ids.shape[1] < 250])])
    cache = fv.hf.Cache(model)
    actual = generated(model, ids, past_key_values=cache, max_new_tokens=100, stopping_criteria=stop, **options)
    assert torch.equal(actual, generated(model, ids, max_new_tokens=actual.shape[1] - 200, use_cache=False))
    assert cache.get_seq_length() == actual.shape[1] - 1


def test_a_second_turn_has_padding_in_the_middle():
    model, mask = pair("llama", SPARSE)[1], padding("left", [140, 120])
    cache = fv.hf.Cache(model)
    first = assert_same_generation(model, model, tokens(2, 140), cache, attention_mask=mask)
    mask = torch.cat([mask, torch.ones(2, 5, dtype=torch.long), padding("left", [3, 20])], 1)
    assert_same_generation(model, model, torch.cat([first, tokens(2, 20)], 1), cache, attention_mask=mask)


def test_a_models_own_window_skips_padding_in_the_middle():
    (own, model), ids, mask = pair("mistral"), tokens(1, 30), torch.ones(1, 30, dtype=torch.long)
    mask[:, 20:24] = 0
    actual = in_chunks(model, fv.hf.Cache(model), ids, [22, 4, 4], mask, mask.cumsum(1) - 1)
    assert_same(actual[mask.bool()], own(ids[mask.bool()][None]).logits[0])


@pytest.mark.parametrize("method", [SPARSE, fv.Linear(fv.features.Exp(8), causal=True)], ids=str)
def test_a_copy_goes_its_own_way(method):
    model, ids = pair("llama", method)[1], tokens(1, 80)
    cache, expected = fv.hf.Cache(model), model(ids).logits[:, 70:]
    in_chunks(model, cache, ids, [70])
    twin = copy.deepcopy(cache)
    in_chunks(model, cache, tokens(1, 80), [5])
    assert_same(in_chunks(model, twin, ids, [1, 9]), expected)
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length()) == (0, 0)
    assert_same(in_chunks(model, cache, ids.repeat(2, 1), [70, 10])[1:, 70:], expected)


def test_a_pickled_prompt_serves_beams():
    (own, model), ids = pair("llama"), tokens(1, 70)
    cache = fv.hf.Cache(model)
    in_chunks(model, cache, ids, [66])
    cache = pickle.loads(pickle.dumps(cache))
    with pytest.raises(ValueError, match="batch_repeat_interleave"):
        generated(model, ids, past_key_values=cache, num_beams=2)
    cache.batch_repeat_interleave(2)
    assert_same_generation(own, model, ids, cache, num_beams=2)


@pytest.mark.parametrize(("family", "method"), [("mistral", None), ("llama", SPARSE)])
def test_memory_stays_level_and_density_falls(family, method):
    model, ids, sizes = pair(family, method)[1], tokens(1, 1281), []
    cache = fv.hf.Cache(model)
    for _ in range(5):
        in_chunks(model, cache, ids, [256])
        sizes.append(cache.nbytes)
    token_bytes = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, features, float32
    assert len(set(sizes)) == 1
    assert 0 < sizes[0] <= 4 * 64 * token_bytes
    in_chunks(model, cache, ids, [1])
    assert 0 < fv.hf.density(model) <= 3 * 64 / 1281


def test_padding_is_not_stored():
    model, sizes = pair("llama")[1], []
    for length in (10, 300):
        model(
            tokens(1, length),
            attention_mask=padding("left", [10, length])[:1],
            past_key_values=(cache := fv.hf.Cache(model)),
        )
        sizes.append(cache.nbytes)
        assert cache.get_seq_length() == length
    assert sizes[0] == sizes[1]


def test_int8_is_smaller_and_near():
    model, ids = pair("llama", head_dim=64)[1], tokens(1, 100)
    small, half = fv.hf.Cache(model, "int8"), fv.hf.Cache(model, torch.bfloat16)
    actual, expected = (in_chunks(model, cache, ids, [80, 10, 10]).log_softmax(2) for cache in (small, half))
    assert small.nbytes <= 0.55 * half.nbytes
    assert 0 < (expected.exp() * (expected - actual)).sum(2)[:, 80:].mean() <= 0.01


def test_crop_counts_padding():
    model, ids, mask = pair("llama", SPARSE)[1], tokens(2, 30), padding("left", [30, 8])
    cache = fv.hf.Cache(model)
    expected = in_chunks(model, cache, ids, [30], mask)
    for count in (5, 12, 30):
        cache.crop(torch.tensor(-count))
        real = mask[:, -count:].bool()
        assert_same(in_chunks(model, cache, ids, [count], mask)[real], expected[:, -count:][real])


def test_a_crop_that_cannot_be_done_changes_nothing():
    (own, model), ids = pair("qwen2", layer_types=["full_attention", "sliding_attention"]), tokens(1, 301)
    cache, wide = fv.hf.Cache(model), fv.hf.Cache(model, margin=200)
    for one in (cache, wide):
        in_chunks(model, one, ids, [300])
    for count, message in [(-200, "evicted"), (-301, "from -300 to 0"), (5, "from -300 to 0")]:
        with pytest.raises(ValueError, match=message):
            cache.crop(count)
    wide.crop(-200)
    assert_same(in_chunks(model, cache, ids, [1]), own(ids).logits[:, 300:])
    assert_same(in_chunks(model, wide, ids, [1]), own(ids).logits[:, 100:101])


def fail_in_second_layer(model, cache, ids):
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids, past_key_values=cache)


def test_a_pass_that_fails_leaves_no_trace():
    model, ids = pair("llama", SPARSE)[1], tokens(1, 80)
    cache = fv.hf.Cache(model)
    fail_in_second_layer(model, cache, tokens(3, 9))
    in_chunks(model, cache, ids, [70])
    fail_in_second_layer(model, cache, tokens(1, 200))
    assert_same(in_chunks(model, cache, ids, [10]), model(ids).logits[:, 70:])


def test_a_pass_that_fails_between_kinds_of_layer_needs_a_reset():
    (own, model), ids = pair("gemma2"), tokens(1, 20)
    cache = fv.hf.Cache(model)
    fail_in_second_layer(model, cache, ids)
    for use in (lambda: model(ids, past_key_values=cache), lambda: cache.crop(0), lambda: cache.reorder_cache([0])):
        with pytest.raises(ValueError, match="reset"):
            use()
    cache.reset()
    assert_same(in_chunks(model, cache, ids, [20]), own(ids).logits)


def test_the_model_must_stay_switched_as_it_was():
    (own, model), ids = pair("llama", SPARSE), tokens(1, 20)
    with pytest.raises(ValueError, match=r"call fv\.hf\.apply"):
        fv.hf.Cache(own)
    cache = fv.hf.Cache(model)
    in_chunks(model, cache, ids, [15])
    with pytest.raises(ValueError, match="switched again"):
        in_chunks(fv.hf.apply(model), cache, ids, [5])
    with pytest.raises(AttributeError, match="no longer switched"):
        in_chunks(fv.hf.remove(model), cache, ids, [5])
    fv.hf.apply(model, fv.Sinks(2) | fv.Window(9, 0))
    assert_same(in_chunks(model, cache, ids, [5]), model(ids).logits[:, 15:])
    model.config.num_hidden_layers = 1
    with pytest.raises(ValueError, match="where there were 2"):
        model(ids, past_key_values=cache)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "must cover the whole text"),
        ({"attention_mask": torch.ones(2, 1)}, "must cover the whole text"),
        ({"attention_mask": torch.ones(2, 1, 1, 11, dtype=torch.bool)}, "two axes"),
        ({"attention_mask": padding("left", [11, 7]), "cu_seq_lens_q": torch.tensor([0, 1])}, "packed"),
        ({"attention_mask": padding("left", [11, 7]), "position_bias": torch.ones(1, 4, 1, 11)}, "bias"),
    ],
)
def test_calls_that_are_refused(inputs, message):
    model = pair("llama")[1]
    cache = fv.hf.Cache(model)
    in_chunks(model, cache, tokens(2, 10), [10], padding("left", [10, 6]))
    with pytest.raises(ValueError, match=message):
        model(tokens(2, 1), past_key_values=cache, **inputs)
    assert cache.get_seq_length() == 10


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {}, "no causal attention"),
        ("lfm2", {**GROUPED, "layer_types": ["conv", "full_attention"]}, "of the kind 'conv'"),
        ("gemma4_text", {**GROUPED, "num_kv_shared_layers": 1, "global_head_dim": 8, "vocab_size_per_layer_input": 64,
                         "layer_types": ["full_attention"] * 2}, "share"),
    ],
)  # fmt: skip
def test_models_that_are_refused(family, changes, message):
    with pytest.raises(ValueError, match=message):
        fv.hf.Cache(fv.hf.apply(build(family, **changes)))


def test_an_encoder_decoder_is_refused():
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    with pytest.raises(ValueError, match="encoder-decoder"):
        fv.hf.Cache(fv.hf.apply(transformers.T5ForConditionalGeneration(config)))


def test_a_layer_that_works_on_cached_values_is_refused():
    model = pair("diffllama", **GROUPED)[1]
    with pytest.raises((TypeError, AttributeError), match="work on the keys and values"):
        model(tokens(1, 5), past_key_values=fv.hf.Cache(model))


def with_images(name, text, vision, **settings):
    tower = {"model_type": vision, "image_size": 8, "patch_size": 4, **SMALL}
    own, model = with_copy(name, text_config=build(text).config.to_dict(), vision_config=tower, **settings)
    ids = tokens(1, 20).clamp(max=IMAGE - 1)
    ids[:, 5:9] = IMAGE
    return own, model, ids, torch.randn(1, 3, 8, 8)


def test_a_model_that_reads_images_causally():
    own, model, ids, image = with_images(
        "LlavaForConditionalGeneration", "llama", "clip_vision_model", image_token_index=IMAGE, image_seq_length=4
    )
    assert_same_generation(own, model, ids, fv.hf.Cache(model), pixel_values=image)


def test_an_overlay_is_refused():
    own, model, ids, image = with_images(
        "Gemma3ForConditionalGeneration",
        "gemma3_text",
        "siglip_vision_model",
        image_token_index=IMAGE,
        mm_tokens_per_image=4,
    )
    cache = fv.hf.Cache(model)
    with pytest.raises(ValueError, match="overlay"):
        model(ids, pixel_values=image, token_type_ids=(ids == IMAGE).long(), past_key_values=cache)
    assert_same_generation(own, model, ids[:, 9:], cache)


def test_other_refusals():
    model = pair("llama", attention_dropout=0.1)[1]
    for options, message in [
        ({"dtype": "int4"}, "dtype"),
        ({"positions": "slots"}, "positions"),
        ({"margin": -1}, "margin"),
    ]:
        with pytest.raises(ValueError, match=message):
            fv.hf.Cache(model, **options)
    with pytest.raises(ValueError, match="dropout"):
        model.train()(tokens(1, 5), past_key_values=fv.hf.Cache(model))
    with pytest.raises(ValueError, match="cache cannot follow"):
        fv.hf.Cache(fv.hf.apply(model, fv.bigbird(4)))
    capped = pair("gemma2", fv.Linear(causal=True))[1]
    with pytest.raises(ValueError, match="softcap"):
        capped(tokens(1, 5), past_key_values=fv.hf.Cache(capped))


@pytest.mark.pretrained
def test_smollm2_gives_the_tokens_of_its_own_cache():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    own = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = fv.hf.apply(copy.deepcopy(own, {id(x): x for x in own.parameters()}))
    ids, mask = (
        tokenizer([topics["while"][:300], "The sea is"], padding=True, return_tensors="pt")[x]
        for x in ("input_ids", "attention_mask")
    )

    def agreed(ids, cache=None, **options):
        actual = generated(model, ids, past_key_values=cache or fv.hf.Cache(model), **options)
        assert torch.equal(actual, generated(own, ids, **options))
        return actual

    first = agreed(ids, cache := fv.hf.Cache(model), attention_mask=mask, **MODES["chunked prefill"])
    longer = torch.cat([mask, torch.ones(2, 5 + 4, dtype=torch.long)], 1)
    agreed(torch.cat([first, ids[:, -4:]], 1), cache, attention_mask=longer)
    for mode in ("greedy", "sampling", "beams"):
        agreed(ids[:, -8:], attention_mask=mask[:, -8:], **MODES[mode])
    agreed(ids[:1, :12].repeat(1, 2), prompt_lookup_num_tokens=4)
    agreed(ids[:1, :12], assistant_model=own)
