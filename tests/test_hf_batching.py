"""transformers' continuous batching on switched models, against `generate` on one prompt at a time."""

import gc

import pytest
import torch
from hf_models import DECODERS, GROUPED, LargestTensor, assert_same, build, pair, tokens
from torch import nn
from transformers import CompileConfig, ContinuousBatchingConfig, ContinuousBatchingManager, GenerationConfig

import foveate as fv
from foveate.hf import batching

NEW, BLOCK, PATIENCE = 5, 4, 30
PACKAGE = "transformers.generation.continuous_batching"
STREAMING = fv.Sinks(2) | fv.Window(3, 0)


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    # A manager collects garbage as it stops, which takes longer than a tiny model's whole run.
    monkeypatch.setattr(gc, "collect", lambda: 0)
    # Without psutil, older transformers finds no memory on the CPU, even for a cache of a given size.
    memory = torch.device("cpu"), 2**32, 0, 0
    monkeypatch.setattr(f"{PACKAGE}.cache.get_device_and_memory_breakdown", lambda: memory, raising=False)


def settings(sequences=1, **changes):
    size = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
    batches = {size: BLOCK, "num_blocks": 128, "max_batch_tokens": 11, "return_logprobs": True} | changes
    sampling = {"do_sample": True, "top_k": 1, "num_return_sequences": sequences} if sequences > 1 else {}
    return {
        "generation_config": GenerationConfig(max_new_tokens=NEW, eos_token_id=-1, **sampling),
        "continuous_batching_config": ContinuousBatchingConfig(**batches),
    }


def prompts_of(*lengths):
    return [tokens(1, length)[0].tolist() for length in lengths]


def alone(model, prompt):
    """The new tokens, and their log-probabilities, which show a wrong key that changes no token."""
    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(ids, max_new_tokens=NEW, do_sample=False, output_logits=True, return_dict_in_generate=True)
    return out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits).log_softmax(1).amax(1).cpu()


def assert_generates(result, reference):
    new, logprobs = alone(reference, result.prompt_ids)
    assert result.generated_tokens == new
    assert_same(torch.tensor(result.logprobs), logprobs)


def assert_batch_generates(model, reference, lengths=(1, 3, 9, 26), **changes):
    results = model.generate_batch(prompts_of(*lengths), **settings(**changes))
    assert len(results) == len(lengths)
    for result in results.values():
        assert_generates(result, reference)


@pytest.mark.parametrize("family", DECODERS)
def test_own_attention(family, device):
    own, switched = (model.to(device) for model in pair(family))
    assert_batch_generates(switched, own)


def test_loaded_by_name_with_whole_prompts_in_one_step():
    own, loaded = build("gemma2"), build("gemma2", "foveate")
    loaded.load_state_dict(own.state_dict())
    assert_batch_generates(loaded, own, max_batch_tokens=64)


def blocks(*planes):
    """Some rows see nothing, not even their own token."""
    return fv.Blocks(torch.rand(*planes, 16, 16, generator=torch.Generator().manual_seed(0)) < 0.4, 2)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize(
    "method",
    [STREAMING, fv.Chunks(5) | fv.Strided(3), blocks(), blocks(4), fv.Sinks(0), [fv.Chunks(4), STREAMING]],
    ids=["streaming", "chunks", "blocks", "heads", "nothing", "by layer"],
)
def test_patterns_go_by_each_request(family, method):
    model = fv.hf.apply(build(family), method)
    assert_batch_generates(model, model, (1, 7, 26))


@pytest.mark.parametrize(
    "text",
    [
        "Linear(causal=True, decay=0.9)",
        "Performer(8, 16, causal=True)",
        "Mix(LocalLinear(4, causal=True), Pooled(3, causal=True), Chunks(4))",
        "ByLength({0: Full(), 9: LSH(3, causal=True, buckets=4)})",
        "Router(8, 4, 2, causal=True)",
        "Adaptive(0, causal=True, dense_below=8)",
    ],
)
def test_other_methods(text):
    model = fv.hf.apply(build("llama"), fv.parse(text))
    for weight in fv.hf.layer_methods(model).parameters():
        nn.init.normal_(weight)
    assert_batch_generates(model, model, (1, 7, 18))


def test_shared_prefix_and_what_is_read(monkeypatch):
    model = fv.hf.apply(build("llama"), STREAMING)
    prefix, *endings = prompts_of(6 * BLOCK, 2, 3)
    manager = model.init_continuous_batching(**settings())
    manager.warmup()
    cache, calls = manager.batch_processor.cache, []
    update = cache.update

    def watched(k, *args, **options):
        read = update(k, *args, **options)
        calls.append((k.shape[2], read[0].numel() // k[:, :, 0].numel()))
        return read

    monkeypatch.setattr(cache, "update", watched)
    manager.start()
    try:
        for ending in endings:
            calls.clear()
            manager.add_request(prefix + ending)
            result = manager.get_result(timeout=PATIENCE)
            assert_generates(result, model)
    finally:
        manager.stop(timeout=PATIENCE)
    # Only the ending is computed, and then each token copies its two sinks and its window of four.
    assert calls == [(3, 27)] * 2 + [(1, 6)] * 2 * (NEW - 1)


@pytest.mark.parametrize("method", [STREAMING, fv.Linear(causal=True)], ids=repr)
def test_forked_requests(method):
    model = fv.hf.apply(build("llama"), method)
    with model.continuous_batching_context_manager(**settings(sequences=2), timeout=PATIENCE) as manager:
        manager.add_requests(prompts_of(5, 14))
        results = [manager.get_result(timeout=PATIENCE) for _ in range(4)]
    assert all(x.generated_tokens == alone(model, x.prompt_ids)[0] for x in results)


def test_no_dense_mask(monkeypatch):
    length, largest, attend = 2048, LargestTensor(), batching.attend

    def watched(*args):
        with largest:
            return attend(*args)

    monkeypatch.setattr(batching, "attend", watched)
    model = fv.hf.apply(build("llama", max_position_embeddings=length), STREAMING)
    options = settings(max_batch_tokens=2 * length, num_blocks=length // 2 + 64)
    with model.continuous_batching_context_manager(**options, timeout=PATIENCE) as manager:
        assert manager.batch_processor.inputs_and_outputs.attention_mask is None
        manager.add_requests(prompts_of(length, length - 100), max_new_tokens=2)
        assert all(len(manager.get_result(timeout=PATIENCE).generated_tokens) == 2 for _ in range(2))
    assert 0 < largest.nbytes < length * length


def test_never_moves_to_flash_attention(monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.continuous_api.is_flash_attn_2_available", lambda **_: True)
    model = fv.hf.apply(build("llama").bfloat16(), STREAMING)
    with model.continuous_batching_context_manager(**settings(), timeout=PATIENCE) as manager:
        manager.add_request([5, 6, 7])
        assert len(manager.get_result(timeout=PATIENCE).generated_tokens) == NEW
        assert model.config._attn_implementation == "foveate"


def test_switching_drops_a_kept_manager_and_leaves_no_hook():
    own, model = pair("llama")
    prompts = prompts_of(13)
    for switch in (lambda: None, lambda: fv.hf.apply(model, STREAMING), lambda: fv.hf.remove(model)):
        switch()
        name = model.config._attn_implementation
        for _ in range(2):
            (result,) = model.generate_batch(prompts, **settings(), persistent_manager=True).values()
            assert result.generated_tokens == alone(model, prompts[0])[0]
        assert model.config._attn_implementation == name
        assert not any(module._forward_pre_hooks for module in model.modules())
    assert name == "eager"
    assert type(own.init_continuous_batching(**settings())) is ContinuousBatchingManager


@pytest.mark.parametrize(
    ("family", "method", "changes", "problem"),
    [
        ("llama", fv.bigbird(), {}, "slots or length"),
        ("llama", fv.Mix(fv.Rule(lambda b, h, i, j: j % 2 == 0), fv.Linear(causal=True)), {}, "slots or length"),
        ("gemma2", fv.Linear(causal=True), {}, "softcap"),
        ("llama", None, {"is_causal": False}, "no causal attention"),
        ("llama", None, {"sliding_window": 4}, "not the layer's own mask"),
        ("llama4_text", None, GROUPED | {"intermediate_size_mlp": 8, "moe_layers": []}, "chunked_attention"),
    ],
)
def test_refusals_come_before_the_thread(family, method, changes, problem):
    with pytest.raises(ValueError, match=problem):
        fv.hf.apply(build(family, **changes), method).init_continuous_batching(**settings())


def test_compilation_is_refused():
    with pytest.raises(ValueError, match="compilation"):
        build("llama", "foveate").generate_batch([[3]], **settings(varlen_compile_config=CompileConfig()))


def test_an_error_in_the_thread_reaches_the_caller():
    model = fv.hf.apply(build("llama"), blocks())
    with pytest.raises(ValueError, match="too small for 33 tokens"):
        model.generate_batch(prompts_of(3, 31), **settings())
    assert_batch_generates(model, model, (3,))


def test_a_running_manager_does_not_outlive_the_switch():
    model = fv.hf.apply(build("llama"))
    options = settings() | {"timeout": PATIENCE}
    with (
        pytest.raises(ValueError, match="has changed"),
        model.continuous_batching_context_manager(**options) as manager,
    ):
        fv.hf.remove(model)
        manager.add_request([3, 4])
        assert "has changed" in manager.get_result(timeout=PATIENCE).error
