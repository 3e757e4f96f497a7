"""A method inside a model: against a dense mask, and padded, packed or cached against a sequence alone."""

import pytest
import torch
from hf_models import DECODERS, WINDOW, LargestTensor, assert_same, build, padding, pair, restarting_positions, tokens
from transformers.masking_utils import create_causal_mask

import foveate as fv

METHODS = {
    "sinks": fv.Sinks(2) | fv.Window(3, 1),
    "chunks": fv.Chunks(4),
    "strided": fv.Strided(3),
    "global": fv.longformer(4, [0, 7]),
    "blocks": fv.Blocks((torch.arange(64)[:, None] + torch.arange(64)) % 2 == 0, 4),
}
BY_SLOT = fv.Rule(lambda b, h, row, j: (row - j) % 2 == 0)


def impose(model, methods):
    """Give the layers of an eager model dense masks, from the methods and the model's documented windows."""
    layers = [module for module in model.modules() if hasattr(module, "is_causal")]
    for index, (layer, method) in enumerate(zip(layers, methods, strict=True)):
        kinds = getattr(model.config, "layer_types", None)
        slides = kinds[index] == "sliding_attention" if kinds else model.config.model_type == "mistral"
        pattern = (fv.Causal() if layer.is_causal else fv.Full()) & (fv.Full() if method is None else method)
        if slides:
            pattern &= fv.Window(WINDOW - 1, 0) if layer.is_causal else fv.Window(WINDOW, WINDOW)

        def replace_mask(layer, args, kwargs, pattern=pattern):
            length = (args[0] if args else kwargs["hidden_states"]).shape[1]
            return args, kwargs | {"attention_mask": torch.where(pattern.mask(length, length), 0.0, -torch.inf)}

        layer.register_forward_pre_hook(replace_mask, with_kwargs=True)
    return model


@pytest.mark.parametrize("length", [25, 200])
@pytest.mark.parametrize("method", [*METHODS.values(), BY_SLOT, fv.bigbird(4, 3, 1, 1)], ids=[*METHODS, "rule", "bird"])
@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "gpt_oss", "bert", "modernbert"])
def test_a_method_equals_its_dense_mask(family, method, length):
    own, switched = pair(family, method)
    ids, weights = tokens(2, length), torch.randn(2, length, own.config.vocab_size)
    expected, actual = impose(own, [method] * 2)(ids).logits, switched(ids).logits
    assert_same(actual, expected)
    gradients = [
        torch.autograd.grad(logits, model.get_input_embeddings().weight, weights)[0]
        for model, logits in [(switched, actual), (own, expected)]
    ]
    assert_same(*gradients)


@pytest.mark.parametrize("methods", [[None, fv.Chunks(4)], [fv.Chunks(4), None], [fv.Chunks(4), fv.Chunks(5)]])
def test_a_method_for_each_layer(methods):
    own, switched = pair("llama", methods)
    ids = tokens(2, 20)
    assert_same(switched(ids).logits, impose(own, methods)(ids).logits)


@pytest.mark.parametrize("lengths", [[21, 10, 1], [190, 173, 5]])
@pytest.mark.parametrize("layout", ["left", "right", "positions", "offsets"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["gemma3_text", "modernbert"])
@torch.no_grad()
def test_padded_or_packed_equals_alone(family, method, layout, lengths):
    model, ids = fv.hf.apply(build(family), METHODS[method]), tokens(1, sum(lengths))
    if layout in ("left", "right"):
        real = padding(layout, lengths)
        padded = torch.zeros_like(real).masked_scatter(real.bool(), ids)
        logits = model(padded, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0)).logits[real.bool()]
    else:
        options = {"position_ids": restarting_positions(lengths), "use_cache": False}
        # ModernBERT's own mask takes no notice of positions that restart.
        if layout == "offsets" or family == "modernbert":
            options["cu_seq_lens_q"] = options["cu_seq_lens_k"] = torch.tensor([0, *lengths]).cumsum(0)
        logits = model(ids, **options).logits[0]
    assert_same(logits, torch.cat([model(piece).logits[0] for piece in ids.split(lengths, 1)]))


def test_positions_restart_in_documents_under_an_overlay():
    model, lengths = fv.hf.apply(build("llama"), METHODS["sinks"]), [11, 9]

    def logits(ids, positions):
        embeddings, near = torch.empty(*ids.shape, 0), lambda b, h, row, j: row - j < 9
        mask = create_causal_mask(model.config, embeddings, None, None, positions, and_mask_function=near)
        return model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits

    ids, positions = tokens(1, 20), restarting_positions(lengths)
    alone = [logits(*piece) for piece in zip(ids.split(lengths, 1), positions.split(lengths, 1))]
    assert_same(logits(ids, positions), torch.cat(alone, 1))


@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_generating_with_a_cache_equals_one_call_alone(family, method, cache, chunk):
    model, lengths, steps = fv.hf.apply(build(family), METHODS[method]), [10, 3], WINDOW + 2
    result = model.generate(
        tokens(2, 10), attention_mask=padding("left", lengths), max_new_tokens=steps, cache_implementation=cache,
        prefill_chunk_size=chunk, disable_compile=True, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    for ids, logits, length in zip(result.sequences, torch.stack(result.logits, 1), lengths):
        assert_same(logits, model(ids[None, 10 - length : -1]).logits[0, -steps:])


@pytest.mark.parametrize("method", [fv.Chunks(4), BY_SLOT], ids=["chunks", "rule"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", DECODERS)
def test_an_unpadded_cache_keeps_positions(family, cache, method):
    model, options = fv.hf.apply(build(family), method), {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(tokens(1, 3), max_new_tokens=9, cache_implementation=cache, disable_compile=True, **options)
    assert_same(torch.stack(result.logits, 1), model(result.sequences[:, :-1]).logits[:, 2:])


def test_bigbird_refuses_a_cache():
    model = fv.hf.apply(build("llama"), fv.bigbird(4))
    with pytest.raises(ValueError, match=r"bigbird.*use_cache=False"):
        model.generate(tokens(1, 20), max_new_tokens=2)
    assert model.generate(tokens(1, 20), max_new_tokens=2, use_cache=False).shape == (1, 22)


def test_a_method_refuses_a_cache_under_a_mask_with_four_axes():
    model = fv.hf.apply(build("llama"), fv.Chunks(4))
    cache = model(tokens(1, 5)).past_key_values
    with pytest.raises(ValueError, match="positions in the cache"):
        model(tokens(1, 1), attention_mask=torch.zeros(1, 1, 1, 6), past_key_values=cache)


def test_a_static_cache_asks_for_the_outermost_model():
    model = build("llama")
    fv.hf.apply(model.model, fv.Chunks(4))
    with pytest.raises(ValueError, match="apply on the outermost model"):
        model.generate(tokens(1, 5), max_new_tokens=3, cache_implementation="static", disable_compile=True)


def test_cross_attention_under_an_unknown_name_refuses_a_method():
    model = build("gpt2", add_cross_attention=True)
    for block in model.transformer.h:
        # Listed first under this name, and still found under its own.
        block.crossattention.is_cross_attention = False
        block._modules = {"lookup": block.crossattention} | block._modules
    with pytest.raises(ValueError, match="looks like cross-attention"):
        fv.hf.apply(model, fv.Chunks(4))(tokens(1, 5), encoder_hidden_states=torch.randn(1, 9, 32))


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("family", ["gemma3_text", "modernbert"])
def test_no_tensor_grows_with_the_square(family, layout):
    length = 8192
    model = fv.hf.apply(build(family, max_position_embeddings=length, num_attention_heads=2))
    inputs = {"attention_mask": padding("left", [length, length - 9])[1:]}
    if layout == "packed":
        inputs = {"position_ids": restarting_positions([length - 9, 9])}
    with LargestTensor() as largest:
        model(tokens(1, length), use_cache=False, **inputs).logits.sum().backward()
    # A dense mask takes a byte for each pair.
    assert 0 < largest.nbytes < length**2 / 2


@torch.no_grad()
def test_density_follows_the_last_pass():
    model, length = build("llama", max_position_embeddings=2048), 2048
    ids, window = tokens(1, length), fv.Window(127, 0)
    with pytest.raises(ValueError, match="needs a forward pass"):
        fv.hf.density(fv.hf.apply(model))
    model(ids)
    assert fv.hf.density(model) == 1

    fv.hf.apply(model, window)(ids)
    visible = float(window.mask(length, length).sum() / fv.Causal().mask(length, length).sum())
    sparse = fv.hf.density(model)
    assert visible <= sparse < 2 * visible
    model(ids[:, :8])
    assert fv.hf.density(model) == 1

    fv.hf.apply(model, [window, None])(ids)
    assert fv.hf.density(model) == pytest.approx((sparse + 1) / 2)


def test_density_forgets_a_model_that_has_left_foveate():
    model = fv.hf.apply(build("llama"))
    model(tokens(1, 8))
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="needs a forward pass"):
        fv.hf.density(model)


@torch.no_grad()
def test_density_counts_the_models_own_windows():
    model = build("modernbert", "foveate", max_position_embeddings=2048)
    model(tokens(1, 2048))
    assert 0.5 + WINDOW / 2048 < fv.hf.density(model) < 0.55
