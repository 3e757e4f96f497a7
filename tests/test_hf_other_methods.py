"""Methods that are not patterns inside a model: against their formulas, and padded, packed or cached against alone."""

import pytest
import torch
import transformers
from hf_models import GROUPED, assert_same, assert_same_gradients, build, padding, pair, restarting_positions, tokens
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import elu
from transformers.masking_utils import create_causal_mask, sdpa_mask

import foveate as fv

LINEAR = fv.Linear(causal=True)
CAUSAL = {
    "decay": "Linear(Exp(8), causal=True, decay=0.9, chunk=8)",
    "performer": "Performer(8, 16, causal=True)",
    "local": "LocalLinear(3, causal=True)",
    "mix": "Mix(Sinks(1) | Window(2, 2), Pooled(4, causal=True))",
    "by-length": "ByLength({0: Full(), 7: Linear(causal=True)})",
}
TWO_WAY = {"linear": "Linear(causal=False)", "linformer": "Linformer(32, 4)", "nystrom": "Nystrom(4)"}


def softmax(q, k, v, seen, scale):
    return (scale * q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ v


def linear(q, k, v, seen, scale):
    weights = (elu(q) + 1) @ (elu(k) + 1).mT * seen
    return weights @ v / weights.sum(-1, keepdim=True)


def window(q, k, v, seen, scale):
    return softmax(q, k, v, seen.triu(-2).tril(2), scale)


def mixed(*arguments):
    return (window(*arguments) + linear(*arguments)) / 2


def by_length(*arguments):
    return torch.cat([window(*arguments)[:, :, :9], linear(*arguments)[:, :, 9:]], 2)


def with_formulas(model, formulas):
    """Each layer computes its formula in float64, under the dense mask that transformers makes."""

    def attend(layer, q, k, v, seen, scaling, **unused):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        out = formulas[layer.layer_idx](q.double(), k.double(), v.double(), seen, scaling)
        return out.float().transpose(1, 2).contiguous(), None

    def mask(**arguments):
        return sdpa_mask(**arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})

    transformers.AttentionInterface.register("formula", attend)
    transformers.AttentionMaskInterface.register("formula", mask)
    model.set_attn_implementation("formula")
    return model


@pytest.mark.parametrize("length", [4, 70])
@pytest.mark.parametrize(
    ("family", "method", "formulas"),
    [
        ("llama", LINEAR, [linear, linear]),
        ("qwen3", [LINEAR, fv.Window(2, 2)], [linear, window]),
        ("gpt2", fv.Mix(fv.Window(2, 2), LINEAR), [mixed, mixed]),
        ("gpt2", fv.ByLength({0: fv.Window(2, 2), 10: LINEAR}), [by_length, by_length]),
        ("gemma3_text", LINEAR, [softmax, linear]),
        ("bert", fv.Mix(fv.Window(2, 2), fv.Linear(causal=False)), [mixed, mixed]),
        ("modernbert", fv.Linear(causal=False), [linear, softmax]),
    ],
    ids=["llama", "list", "scaled", "scaled in part", "windowed", "bert", "modernbert"],
)
def test_a_method_equals_its_formula(family, method, formulas, length):
    own, switched = pair(family, method)
    fv.hf.layer_methods(switched).requires_grad_(False)
    assert_same_gradients(with_formulas(own, formulas), switched, input_ids=tokens(2, length))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "t5"])
def test_a_method_is_given_the_soft_cap_sinks_and_bias(family, cache):
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
        own = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=64, **sizes)).eval()
    else:
        own = build(family)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ids, options = tokens(1, 70), options | {"cache_implementation": cache, "disable_compile": True}
    expected = own.generate(ids, **options).logits
    actual = fv.hf.apply(own, fv.Mix(fv.Full(), fv.Full())).generate(ids, **options).logits
    assert_same(torch.stack(actual), torch.stack(expected))


@pytest.mark.parametrize(("family", "text"), [*(("llama", x) for x in CAUSAL), *(("bert", x) for x in TWO_WAY)])
@torch.no_grad()
def test_padded_or_packed_equals_alone(family, text):
    model, lengths = fv.hf.apply(build(family), fv.parse((CAUSAL | TWO_WAY)[text])), [21, 10, 1]
    ids, positions = tokens(1, sum(lengths)), restarting_positions(lengths)
    alone = torch.cat([model(piece).logits[0] for piece in ids.split(lengths, 1)])
    for real in (padding("left", lengths), padding("right", lengths)):
        padded, counted = torch.zeros_like(real).masked_scatter(real.bool(), ids), (real.cumsum(1) - 1).clamp(min=0)
        assert_same(model(padded, attention_mask=real, position_ids=counted).logits[real.bool()], alone)
    offsets = {name: torch.tensor([0, *lengths]).cumsum(0) for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    for options in [offsets, {}] if family == "llama" else [offsets]:
        assert_same(model(ids, position_ids=positions, use_cache=False, **options).logits[0], alone)


@pytest.mark.parametrize(("cache", "chunk"), [("dynamic", None), ("dynamic", 4), ("static", None), ("static", 4)])
@pytest.mark.parametrize("text", CAUSAL)
def test_generating_with_a_cache_equals_one_call_alone(text, cache, chunk):
    model, lengths, steps = fv.hf.apply(build("qwen2"), fv.parse(CAUSAL[text])), [10, 3], 6
    result = model.generate(
        tokens(2, 10), attention_mask=padding("left", lengths), max_new_tokens=steps, cache_implementation=cache,
        prefill_chunk_size=chunk, disable_compile=True, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    for ids, logits, length in zip(result.sequences, torch.stack(result.logits, 1), lengths):
        assert_same(logits, model(ids[None, 10 - length : -1]).logits[0, -steps:])


def test_decoding_with_a_static_cache_stays_in_one_graph():
    torch.compiler.reset()
    model = fv.hf.apply(build("llama", num_hidden_layers=1), fv.Mix(fv.Chunks(4), LINEAR))
    options = {"input_ids": tokens(2, 6), "attention_mask": padding("left", [6, 3]), "max_new_tokens": 5}
    options |= {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
    expected, counter = model.generate(**options).logits, CompileCounter()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    assert_same(torch.stack(model.generate(**options).logits), torch.stack(expected))
    assert counter.frame_count <= 2


def test_checkpointed_training_on_a_packed_row_stays_in_one_graph():
    torch.compiler.reset()
    model = fv.hf.apply(build("gpt2", num_hidden_layers=1), fv.Mix(fv.Chunks(4), LINEAR)).train()
    model.gradient_checkpointing_enable()
    inputs = {"input_ids": tokens(1, 20), "position_ids": restarting_positions([7, 13]), "use_cache": False}

    def gradients(function):
        return torch.autograd.grad(function(**inputs).logits.square().mean(), list(model.parameters()))

    for actual, expected in zip(gradients(torch.compile(model, fullgraph=True, backend="aot_eager")), gradients(model)):
        assert_same(actual, expected)


@pytest.mark.parametrize("length", [3, 20])
def test_windowed_and_chunked_layers_stay_as_they_are(length):
    chunked = GROUPED | {"attention_chunk_size": 4, "intermediate_size_mlp": 48, "num_local_experts": 2}
    for family, changes in [("mistral", {}), ("llama4_text", chunked)]:
        with pytest.warns(UserWarning, match="changes nothing"):
            own, switched = pair(family, fv.Mix(LINEAR), **changes)
        ids = tokens(1, length)
        assert_same(switched(ids).logits, own(ids).logits)
        assert switched.state_dict().keys() == own.state_dict().keys()


def test_a_window_that_only_the_mask_shows_stays_too(monkeypatch):
    monkeypatch.setattr(fv.hf.placing, "is_local", lambda layer: False)
    (own, switched), ids = pair("mistral", LINEAR), tokens(1, 3)
    assert_same(switched(ids).logits, own(ids).logits)


def test_a_setting_that_the_model_does_not_read_makes_no_window():
    model = fv.hf.apply(build("llama", sliding_window=4), LINEAR)
    assert list(fv.hf.layer_methods(model)) == ["0", "1"]


@pytest.mark.parametrize("text", [*TWO_WAY.values(), "Mix(Causal(), Pooled(4, causal=False))"])
def test_a_causal_layer_refuses_a_method_that_is_not(text):
    model, ids = fv.hf.apply(build("llama"), LINEAR), tokens(1, 9)
    expected = model(ids).logits
    with pytest.raises(ValueError, match=r"is not causal.*LlamaAttention"):
        fv.hf.apply(model, [None, fv.parse(text)])
    assert torch.equal(model(ids).logits, expected)
    model.model.layers[1].self_attn.foveate_method = fv.parse(text)
    with pytest.raises(ValueError, match=r"is not causal.*LlamaAttention"):
        model(ids)


def test_a_decoder_without_its_causal_mask_takes_any_method():
    (own, switched), ids = pair("llama", fv.Linear(causal=False), is_causal=False), tokens(1, 9)
    assert_same(switched(ids).logits, with_formulas(own, [linear] * 2)(ids).logits)


@pytest.mark.parametrize(
    ("family", "changes", "inputs", "message"),
    [
        ("llama", {"attention_dropout": 0.1}, {}, "dropout_p, which LlamaAttention uses: set"),
        ("gemma2", {}, {}, "softcap, which Gemma2Attention uses: set"),
        ("gpt_oss", {}, {}, "sink_logits, which GptOssAttention uses: give"),
        ("llama", {}, {"attention_mask": torch.ones(1, 1, 9, 9).bool()}, "a dense attention mask.*two axes"),
    ],
)
def test_an_option_is_refused_by_name(family, changes, inputs, message):
    model = fv.hf.apply(build(family, **changes), LINEAR).train()
    with pytest.raises(ValueError, match=rf"Linear\(.*\) cannot honour {message}"):
        model(tokens(1, 9), **inputs)


@pytest.mark.parametrize("positions", [None, restarting_positions([5, 4])], ids=["alone", "packed"])
@pytest.mark.parametrize(
    "overlay",
    [{"and_mask_function": lambda b, h, i, j: i - j < 3}, {"block_sequence_ids": torch.tensor([[0] * 3 + [-1] * 6])}],
    ids=["function", "blocks"],
)
def test_an_overlay_is_refused(overlay, positions):
    model = fv.hf.apply(build("llama"), LINEAR)
    mask = create_causal_mask(model.config, torch.empty(1, 9, 0), None, None, positions, **overlay)
    with pytest.raises(ValueError, match="cannot honour a mask with an overlay"):
        model(tokens(1, 9), attention_mask=mask, use_cache=False)


@pytest.mark.parametrize("pattern", [fv.bigbird(4), fv.Rule(lambda b, h, row, j: j <= row)], ids=["bigbird", "rule"])
def test_a_pattern_that_cannot_follow_a_cache_is_found_within_a_method(pattern):
    model = fv.hf.apply(build("llama"), fv.Mix(LINEAR, fv.Mix(pattern)))
    with pytest.raises(ValueError, match="use_cache=False"):
        model.generate(tokens(1, 9), max_new_tokens=2)


@torch.no_grad()
def test_density_adds_up_a_methods_parts():
    model, ids, densities = build("llama", max_position_embeddings=2048), tokens(1, 2048), []
    for method in (LINEAR, fv.Window(63, 0), fv.Mix(LINEAR, fv.Window(63, 0))):
        fv.hf.apply(model, method)(ids)
        densities.append(fv.hf.density(model))
    assert 0 < densities[0] < 0.25
    assert densities[2] == pytest.approx(densities[0] + densities[1])
