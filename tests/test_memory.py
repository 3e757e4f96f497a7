"""`foveate memory` against real caches."""

# Configs read best as keywords.
# ruff: noqa: C408

import json
import random

import pytest
import torch
from hf_models import GROUPED, LargestTensor, build, tokens
from transformers import AutoConfig

import foveate as fv
from foveate import analysis
from foveate.cache.footprint import Footprint, Form
from foveate.cli import main
from foveate.hf.serving import cache_keyword

LAYOUT = [[int(column in (0, row) or (row + column) % 5 == 0) for column in range(8)] for row in range(8)]
METHODS = [
    "Causal()",
    "Window(99, 0)",
    "Sinks(4) | Window(40, 0, dilation=3)",
    "Sinks(70)",
    "Chunks(150)",
    "Chunks(256) & Window(100, 0)",
    "Global([3, 300]) | Window(9, 0)",
    "sparse_transformer(200, 'fixed', summary=70)",
    "sparse_transformer(16)",
    f"Blocks({LAYOUT}, 100)",
    "Linear(causal=True)",
    "Linear(Polynomial(2), causal=True, decay=[0.9, 0.9, 0.95, 1.0])",
    "Linear(causal=True, chunk=100)",
    "Performer(8, 32, causal=True)",
    "Linear(Exp(8), causal=True)",
    "LocalLinear(100, causal=True)",
    "Pooled(1, causal=True)",
    "Pooled(150, causal=True)",
    "Router(8, 32, 2, causal=True)",
    "LearnedBlocks(4, 800, causal=True)",
    "LSH(16, causal=True)",
    "Routing(8, 4, 16, causal=True)",
    "Adaptive(causal=True)",
    "Mix(Window(63, 0), Pooled(64, causal=True), Linear(causal=True))",
    "ByLength({0: Causal(), 300: Window(20, 0)})",
    "ByLength({0: Linear(causal=True), 200: Pooled(16, causal=True), 500: LocalLinear(8, causal=True)})",
    "ByLength({0: Window(20, 0), 400: Adaptive(causal=True)})",
]
SIZES = ["--layers", "32", "--kv-heads", "32", "--head-size", "128"]


@torch.no_grad()
def held(model, length, batch=1, dtype=None):
    cache = fv.hf.Cache(model, dtype)
    model(tokens(batch, length), **{cache_keyword(model): cache})
    return cache.nbytes


def saved(model, folder):
    model.config.save_pretrained(folder)
    return folder


def run(capfd, *options):
    with pytest.raises(SystemExit) as stop:
        main(["memory", *options])
    return stop.value.code or 0, *capfd.readouterr()


@pytest.mark.parametrize("spec", METHODS, ids=lambda spec: spec[:40])
def test_it_is_what_a_cache_holds_after_a_prompt(spec):
    model, draw = fv.hf.apply(build("llama", max_position_embeddings=1024), fv.parse(spec)), random.Random(spec)
    for length in [1, 95, 96, 256, *draw.sample(range(2, 800), 5)]:
        batch, dtype = draw.choice([1, 2]), draw.choice([None, "int8"])
        footprint = Footprint(fv.parse(spec), Form(4, 2, 8, 8), torch.float32, dtype and torch.int8)
        assert 2 * batch * footprint.nbytes(length) == held(model, length, batch, dtype), (length, batch, dtype)


@pytest.mark.parametrize("spec", ["Causal()", "Sinks(4) | Window(99, 0)", "Chunks(200)", "Linear(causal=True)"])
@torch.no_grad()
def test_a_cache_that_decodes_stays_within_a_page_of_the_peak(spec):
    footprint, cache = Footprint(fv.parse(spec), Form(1, 1, 8, 8), torch.float32, None), fv.PagedCache(fv.parse(spec))
    sequence, x, most = cache.add(), torch.randn(1, 1, 3, 8), 0
    for length in range(3, 600, 3):
        cache.extend([sequence], 3)
        cache.attend(x, x, x)
        most = max(most, cache.nbytes)
        assert abs(most - footprint.peak(length)) <= footprint.page_bytes, length


@pytest.mark.parametrize("spec", METHODS, ids=lambda spec: spec[:40])
def test_the_longest_context_is_where_the_budget_is_first_exceeded(spec):
    footprint = Footprint(fv.parse(spec), Form(4, 2, 8, 8), torch.float16, None)
    sizes = [footprint.nbytes(length) for length in range(1, 701)]
    for budget in {sizes[0] - 1, sizes[150], sizes[400], max(sizes) - 1} - {max(sizes)}:
        found = analysis.memory(None, spec, layers=1, heads=4, kv_heads=2, head_size=8, tokens=1, budget=budget)
        assert found.results[1].longest == next(length for length, size in enumerate(sizes) if size > budget)
        assert not found.results[1].unlimited


EXPERTS = dict(GROUPED, num_local_experts=2, num_experts_per_tok=1)
CHUNKED = dict(intermediate_size_mlp=48, attention_chunk_size=100, no_rope_layers=[1, 0])
NARROW_VALUES = dict(GROUPED, v_head_dim=4, head_dim=12, num_key_value_heads=1, sliding_window=70, n_routed_experts=2)
FAMILIES = {
    "gpt2": {},
    "gpt_neox": dict(intermediate_size=48),
    "gpt_bigcode": {},
    "qwen3": dict(head_dim=16),
    "mistral": dict(sliding_window=100),
    "gemma2": {},
    "gpt_oss": {},
    "mixtral": EXPERTS,
    "llama4_text": EXPERTS | CHUNKED,
    "llama": dict(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)),
    "mimo_v2_flash": NARROW_VALUES | dict(num_experts_per_tok=1, moe_intermediate_size=8),
}


@pytest.mark.filterwarnings("ignore:.*changes nothing in Mistral")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_gives_the_models_cache(family, tmp_path):
    model, specs = build(family, **FAMILIES[family]), ["Sinks(4) | Window(150, 0)", "Pooled(32, causal=True)"]
    found = analysis.memory(saved(model, tmp_path), specs, tokens=450, batch=2)
    for row, method in zip(found.results, [None, *map(fv.parse, specs)], strict=True):
        assert row.nbytes == held(fv.hf.apply(model, method), 450, 2)


def test_a_large_multimodal_config_needs_no_weights(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    text = dict(num_hidden_layers=2, layer_types=kinds, num_key_value_heads=4, head_dim=256, sliding_window=1024)
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=dict(num_hidden_layers=1), dtype="bfloat16")
    config.save_pretrained(tmp_path / "un modèle")
    full, page = analysis.memory(tmp_path / "un modèle", tokens=2**16).results[0], 2 * 64 * 4 * 256 * 2
    assert full.method == "the model's own"
    assert 0 < full.nbytes - (2**16 + 1024) // 64 * page <= 3 * page


@pytest.mark.parametrize(
    ("family", "changes", "spec", "cause"),
    [
        ("bert", {}, "Causal()", "BertForMaskedLM: it has no causal attention"),
        ("bloom", {}, "Causal()", "BloomForCausalLM cannot be switched"),
        ("lfm2", dict(GROUPED, layer_types=["conv", "full_attention"]), "Causal()", "layers of the kind 'conv'"),
        ("gemma2", {}, "Linear(causal=True)", "cannot honour softcap"),
        ("llama", {}, "Performer(16, causal=True)", "16"),
    ],
)
def test_what_the_cache_refuses_is_refused(family, changes, spec, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        analysis.memory(saved(build(family, **changes), tmp_path), spec)


def test_the_command_gives_four_gibibytes_and_an_unlimited_window(capfd):
    options = *SIZES, "--tokens", "8192", "--dtype", "float16", "--method", "Window(1023, 0)", "--budget", "8GiB"
    full, window = json.loads(run(capfd, *options, "--json")[1])["results"]
    assert (full["nbytes"], full["longest"], full["unlimited"], window["unlimited"]) == (4 * 2**30, 16384, False, True)
    rows = [line.split() for line in run(capfd, *options)[1].splitlines()[-2:]]
    assert rows[0] == ["full", "attention", "4", "GiB", "100.0%", "16,384"] and rows[1][-1] == "unlimited"


def test_the_longest_cache_is_sized_without_being_filled():
    with LargestTensor() as largest:
        found = analysis.memory(layers=1, kv_heads=1, head_size=8, tokens=2**27, budget="1.5 tb").results[0]
    assert (found.nbytes, found.longest, found.unlimited) == (2**27 * 32, 2**27, False)
    assert largest.nbytes < 2**16


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--tokens", "1000000000"], "134,217,728 tokens"),
        (["--tokens", "0"], "tokens must be at least 1"),
        (["--batch", "-1"], "batch must be at least 1"),
        (["--dtype", "int4"], "'int4'"),
        (["--budget", "8G"], "such as 8GiB"),
        (["--head-size", "512"], "at most 256"),
        (["--heads", "48"], "must divide"),
        (["--model", "any"], "not both"),
        (["--method", "bigbird()"], "a cache cannot follow it"),
        (["--method", "Nystrom(8)"], "not causal"),
        (["--method", "LearnedBlocks(32, 1000, causal=True)"], "layout for 1,000 tokens"),
        (["--method", "Summaries(128, 1)", "--tokens", "100000000"], "too scattered"),
    ],
)
def test_bad_input_gets_one_line(capfd, options, cause):
    status, out, error = run(capfd, *SIZES, *options)
    assert (status, out, error.count("\n")) == (1, "", 1) and cause in error


def test_a_policy_is_sized_layer_by_layer(capfd, tmp_path):
    model, policy = build("llama"), fv.Policy([{0: "Full()", 200: "Window(63, 0)"}, {0: "Adaptive(causal=True)"}])
    policy.save(path := tmp_path / "policy.json")
    out = run(capfd, "--model", str(saved(model, tmp_path)), "--policy", str(path), "--tokens", "500", "--json")[1]
    assert json.loads(out)["results"][1]["nbytes"] == held(fv.hf.apply(model, policy), 500)
    assert "is for 2 layers, not 32" in run(capfd, *SIZES, "--policy", str(path))[2]
