import os

import pytest
import torch
import torch.nn.functional as F
from checkpoints import END, MASK, START, TEXT, UNKNOWN, encoded, save, save_with_vision
from hf_models import assert_same

import foveate as fv
from foveate import engine
from foveate.analysis import compare, measuring, passes, quality
from foveate.analysis.texts import FIRST_READ, Text
from foveate.hf.decoding import Resumed, Taped
from foveate.hf.loading import Checkpoint
from foveate.hf.watching import around_attention

ENCODER = "<s> $A </s>"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save(folder, "LlamaForCausalLM")
    return folder


@torch.no_grad()
def dense_output(model, tokens, visible=None):
    """The whole model in one call, with the pattern as a dense mask."""
    mask = None if visible is None else torch.where(visible, 0, torch.finfo(torch.float32).min)[None, None]
    # OPT would count its positions from the mask.
    positions = {"position_ids": torch.arange(len(tokens))[None]} if model.config.model_type == "opt" else {}
    return model(tokens[None], attention_mask=mask, **positions)[0][0].double()


def divergence(own, logits):
    return (own.softmax(-1) * (own.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean().item()


def distances(length):
    return torch.arange(length)[:, None] - torch.arange(length)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", {"num_key_value_heads": 2}),
        ("GPT2LMHeadModel", {}),
        ("OPTForCausalLM", {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.3}),
        ("GraniteForCausalLM", {"logits_scaling": 4.0}),
        ("Gemma2ForCausalLM", {"head_dim": 8, "final_logit_softcapping": 1.0, "attn_logit_softcapping": 0.5}),
    ],
)
def test_causal_figures_match_the_whole_model_under_a_dense_mask(tmp_path, device, name, settings):
    model = save(tmp_path, name, **settings)
    own, exact, window = compare(tmp_path, ["Causal()", "Window(7, 0)"], text=TEXT, tokens=480, device=device).results

    tokens = quality.next_tokens([START, *encoded(TEXT[:479])]).tokens
    recalled = torch.tensor([432 + 12 * passage + offset for passage in range(4) for offset in range(8, 12)])
    own_logits = dense_output(model, tokens)
    window_logits = dense_output(model, tokens, (distances(480) >= 0) & (distances(480) <= 7))
    for row, logits in [(own, own_logits), (exact, own_logits), (window, window_logits)]:
        assert row.loss == pytest.approx(F.cross_entropy(logits[:-1], tokens[1:]).item(), rel=1e-4)
        assert row.kl == pytest.approx(divergence(own_logits[:-1], logits[:-1]), rel=1e-3, abs=1e-6)
        assert row.recall == (logits[recalled - 1].argmax(-1) == tokens[recalled]).double().mean()
        assert 0 < row.attention_seconds < row.seconds
        assert row.attention_speedup == own.attention_seconds / row.attention_seconds
    assert window.kl > 1e-4
    assert window.density < own.density == 1


@pytest.mark.parametrize(
    ("name", "text", "vision"),
    [
        ("LlavaForConditionalGeneration", "llama", "clip_vision_model"),
        ("Mistral3ForConditionalGeneration", "mistral", "pixtral"),
    ],
)
def test_a_vision_language_model_is_a_causal_model_of_its_text(tmp_path, name, text, vision):
    model = save_with_vision(tmp_path, name, text, vision)
    comparison = compare(tmp_path, ["Window(7, 0)"], text=TEXT, tokens=300)
    own, window = comparison.results

    tokens = quality.next_tokens([START, *encoded(TEXT[:299])]).tokens
    for row, visible in [(own, None), (window, (distances(300) >= 0) & (distances(300) <= 7))]:
        logits = dense_output(model, tokens, visible)
        assert row.loss == pytest.approx(F.cross_entropy(logits[:-1], tokens[1:]).item(), rel=1e-4)
    assert (comparison.causal, window.kl > 1e-4, window.recall is not None) == (True, True, True)


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("LlamaForCausalLM", ["Performer(8, 16, causal=True)", "Mix(Window(7, 0), Pooled(8, causal=True))"]),
        ("BertForMaskedLM", ["Linformer(64, 8)", "Nystrom(8)"]),
    ],
)
def test_other_methods_give_the_figures_of_the_switched_model(tmp_path, name, texts):
    model = save(tmp_path, name)
    rows = compare(tmp_path, [texts[0], fv.parse(texts[1])], text=TEXT, tokens=64).results[1:]
    ids = [START, *encoded(TEXT[:63])]
    task = quality.next_tokens(ids) if "Causal" in name else quality.masked_tokens(ids, MASK)
    for row, text in zip(rows, texts, strict=True):
        logits = dense_output(fv.hf.apply(model, fv.parse(text)), task.tokens)
        assert row.loss == pytest.approx(F.cross_entropy(logits[task.positions], task.targets).item(), rel=1e-4)
        assert row.kl > 1e-4 and 0 < row.density <= 1


@pytest.mark.parametrize(
    ("text", "message"),
    [("Nystrom(8)", r"Nystrom\(8\) is not causal"), ("Performer(64, causal=True)", "size 64, but these have size 8")],
)
def test_a_method_that_does_not_suit_the_model_is_refused(llama, text, message):
    with pytest.raises(ValueError, match=message):
        compare(llama, fv.parse(text), text=TEXT, tokens=64)


def test_a_vision_language_model_that_sees_ahead_is_refused(tmp_path):
    save_with_vision(tmp_path, "PaliGemmaForConditionalGeneration", "gemma", "siglip_vision_model")
    with pytest.raises(ValueError, match="paligemma reads its prompt both ways"):
        compare(tmp_path, text=TEXT)


@pytest.mark.parametrize("length", [256, 1001, 8192])
def test_the_last_tenth_repeats_four_passages_from_the_first_half(length):
    task = quality.next_tokens(list(range(length)))
    repeated = task.tokens[task.tokens != torch.arange(length)].view(4, -1)
    assert torch.equal(repeated.flatten(), task.tokens[-repeated.numel() :])
    assert repeated.numel() == pytest.approx(max(length / 10, 48), abs=4)
    assert (repeated.diff() == 1).all()
    assert 0 < repeated.min() < repeated.max() < length // 2
    assert len(repeated.unique()) == repeated.numel()
    assert (repeated[:, 0] % 16).any()
    assert torch.equal(task.targets[task.recalled], repeated[:, 8:].flatten())
    assert torch.equal(task.tokens, quality.next_tokens(list(range(length))).tokens)


def test_recall_counts_only_the_recalled_tokens():
    task = quality.next_tokens(list(range(800)))
    # Right everywhere but in the last passage, and in the cue of the first.
    answers = task.tokens.roll(-1)
    answers[779:], answers[719:727] = 0, 0
    logits = F.one_hot(answers, 800).float()
    assert quality.score(task, lambda rows: rows, logits, logits)["recall"] == 0.75


def test_a_short_input_is_left_whole_and_has_no_recall(tmp_path):
    model = save(tmp_path, "LlamaForCausalLM")
    own, _ = compare(tmp_path, fv.Causal(), text=TEXT[:99]).results
    tokens = torch.tensor([[START, *encoded(TEXT[:99])]])
    assert own.loss == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-4)
    assert own.recall is None


@pytest.mark.parametrize("name", ["BertForMaskedLM", "RobertaForMaskedLM"])
def test_an_encoder_is_scored_on_masked_tokens(tmp_path, name):
    model = save(tmp_path, name, ENCODER)
    own, window = compare(tmp_path, ["Window(3, 3)"], text=TEXT, tokens=200).results

    text = torch.tensor([START, *encoded(TEXT[:198]), END])
    tokens = quality.masked_tokens(text.tolist(), MASK).tokens
    masked = tokens != text
    assert tokens[masked].tolist() == [MASK] * 30
    own_logits = dense_output(model, tokens)[masked]
    for row, logits in [(own, own_logits), (window, dense_output(model, tokens, distances(200).abs() <= 3)[masked])]:
        assert row.loss == pytest.approx(F.cross_entropy(logits, text[masked]).item(), rel=1e-4)
        assert row.kl == pytest.approx(divergence(own_logits, logits), rel=1e-3, abs=1e-6)
        assert row.recall is None


@pytest.mark.parametrize(("name", "causal"), [("BertModel", False), ("LlamaModel", True)])
def test_a_checkpoint_without_its_head_reports_the_hidden_error_only(tmp_path, name, causal):
    model = save(tmp_path, name)
    own, window = compare(tmp_path, ["Window(3, 3)"], text=TEXT, tokens=300).results

    tokens = torch.tensor([START, *encoded(TEXT[:299])])
    hidden = dense_output(model, tokens)
    change = dense_output(model, tokens, (distances(300) <= 3) & (distances(300) >= (0 if causal else -3))) - hidden
    assert window.hidden_error == pytest.approx((change.norm() / hidden.norm()).item(), rel=1e-4)
    assert own.hidden_error == 0
    assert {figure for row in (own, window) for figure in (row.loss, row.kl, row.recall)} == {None}


@pytest.mark.parametrize(
    ("name", "architectures", "scored"),
    [
        ("LlamaModel", ["LlamaModel"], False),
        ("LlamaForSequenceClassification", ["LlamaForSequenceClassification"], False),
        ("GPT2Model", ["GPT2Model"], False),
        ("GPT2DoubleHeadsModel", ["GPT2DoubleHeadsModel"], True),
        ("LlamaForCausalLM", ["LLaMAForCausalLM"], True),
        ("LlamaForCausalLM", None, True),
        ("BertForMaskedLM", ["BertModel"], True),  # its head has weights, and they are there
    ],
)
def test_a_tied_head_counts_only_if_the_checkpoint_had_it(tmp_path, name, architectures, scored):
    config = save(tmp_path, name, tie_word_embeddings=True).config
    config.architectures = architectures
    config.save_pretrained(tmp_path)
    own, _ = compare(tmp_path, ["Full()"], text=TEXT, tokens=64).results
    assert (own.loss is not None) == scored


@pytest.mark.parametrize(
    ("name", "text", "tokens", "first"),
    [
        ("LlamaForCausalLM", TEXT, 512, "Causal()"),
        ("LlamaForCausalLM", TEXT[:15], 16, "Causal()"),
        ("ModernBertForMaskedLM", TEXT, 512, "Full()"),
        ("ModernBertForMaskedLM", TEXT[:15], 16, "Full()"),
        ("RobertaForMaskedLM", TEXT, 510, "Full()"),
    ],
    ids=lambda value: value if len(str(value)) < 30 else "long",
)
def test_the_defaults_suit_the_model_and_the_text(tmp_path, name, text, tokens, first):
    save(tmp_path, name, cls_token_id=START, sep_token_id=END)
    comparison = compare(tmp_path, text=text)
    _, exact, adaptive, *sparse = comparison.results
    assert comparison.tokens == tokens
    assert (exact.method, exact.hidden_error) == (first, pytest.approx(0, abs=1e-4))
    # So short a text is below its `dense_below`.
    assert adaptive.method.startswith("Adaptive(") and adaptive.hidden_error == pytest.approx(0, abs=1e-4)
    assert [row.hidden_error > 1e-3 for row in sparse] == [True, True]


def test_a_cpu_computes_in_float32_unless_told_otherwise(tmp_path):
    save(tmp_path, "LlamaForCausalLM").bfloat16().save_pretrained(tmp_path)
    wide, narrow = (compare(tmp_path, ["Full()"], text=TEXT, device="cpu", dtype=x) for x in (None, torch.bfloat16))
    assert (wide.dtype, narrow.dtype) == ("float32", "bfloat16")
    assert narrow.results[1].loss == pytest.approx(wide.results[1].loss, rel=0.02)


def test_a_rows_memory_does_not_depend_on_the_rows_before_it(llama):
    methods = ["Window(7, 0)", "bigbird(8)", "Causal()", "Window(7, 0)"]
    forwards, backwards = (compare(llama, order, text=TEXT).results[1:] for order in (methods, methods[::-1]))
    assert [row.peak_bytes for row in forwards] == [row.peak_bytes for row in backwards[::-1]]
    assert forwards[0].peak_bytes == forwards[3].peak_bytes > 512 * 32 * 4


def test_decoding_figures(llama):
    own, dense, window, uncached = compare(llama, ["Causal()", "Window(7, 0)", "bigbird(8)"], text=TEXT).results
    config = Checkpoint.find(str(llama)).outline.config
    token_bytes = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
    assert own.cache_bytes == 512 * token_bytes <= dense.cache_bytes <= (512 + 2 * 64) * token_bytes
    assert 0 < window.cache_bytes <= 3 * 64 * token_bytes
    assert all(row.decoding_speed > 0 for row in (own, dense, window))
    assert (uncached.decoding_speed, uncached.cache_bytes, uncached.error) == (None, None, None)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "DiffLlamaForCausalLM"])
def test_a_model_that_the_cache_does_not_serve_has_no_decoding_figures(tmp_path, name):
    save(tmp_path, name)
    rows = compare(tmp_path, ["Window(3, 0)"], text=TEXT, tokens=64).results
    assert {figure for row in rows for figure in (row.decoding_speed, row.cache_bytes, row.error)} == {None}


@torch.no_grad()
@pytest.mark.parametrize(
    "text", [None, "Sinks(2) | Window(9, 0)", "LocalLinear(8, causal=True)", "Adaptive(0, causal=True, dense_below=0)"]
)
def test_decoding_resumes_from_the_keys_of_a_pass_with_no_cache(tmp_path, text):
    model, tokens, tape = save(tmp_path, "LlamaForCausalLM"), torch.tensor(encoded(TEXT[:200])), []
    if text:
        fv.hf.apply(model, fv.parse(text))
    with around_attention(lambda call: tape.append(Taped.of(call)) or call()):
        expected = model(tokens[None], use_cache=False).logits[:, 190:]
    resumed = Resumed(model, tape, 190)
    assert_same(torch.cat([resumed.step(token).logits for token in tokens[190:]], 1), expected)


@torch.no_grad()
def test_decoding_changes_neither_the_peak_nor_the_density(llama):
    model, tokens = Checkpoint.find(str(llama)).load(torch.device("cpu"), None), torch.tensor(encoded(TEXT[:500]))
    own = passes.measure(model, tokens)
    with passes.switched(model, fv.Window(7, 0)):
        passes.warm_up(model, tokens)
        plain, decoding = (passes.measure(model, tokens, own, decodes=decodes) for decodes in (False, True))
    assert (plain.peak_bytes, plain.density) == (decoding.peak_bytes, decoding.density)


def test_the_logits_never_exist_all_at_once(tmp_path):
    save(tmp_path, "LlamaForCausalLM", vocab_size=4096, max_position_embeddings=2048)
    model = Checkpoint.find(str(tmp_path)).load(torch.device("cpu"), None)
    task, (hidden, own) = quality.next_tokens([5] * 2048), torch.randn(2, 2048, 32)
    with torch.inference_mode():
        peak = measuring.peak_bytes(lambda: quality.score(task, model.logits, hidden, own), hidden.device)
    assert peak < 2048 * 4096 * 4 / 2


def test_a_late_failure_costs_one_row(llama, monkeypatch):
    measure, outcomes = passes.measure, iter([False, True, False])

    def fails_once(*args, **kwargs):
        return torch.empty(2**60, dtype=torch.uint8) if next(outcomes) else measure(*args, **kwargs)

    monkeypatch.setattr(passes, "measure", fails_once)
    own, failed, last = compare(llama, ["Window(7, 0)", "Causal()"], text=TEXT, device="cpu").results
    assert failed.error.startswith("out of memory")
    assert (failed.seconds, last.error) == (None, None)
    assert last.loss == pytest.approx(own.loss)


@pytest.mark.parametrize(
    ("error", "cause"),
    [(torch.OutOfMemoryError("CUDA out of memory"), "out of memory"), (OSError("no compiler"), "OSError: no compiler")],
)
def test_a_failure_in_the_warm_up_costs_one_row(llama, monkeypatch, error, cause):
    attend = engine.attend

    def fails_on_windows(q, k, v, pattern, *args, **kwargs):
        if "Window" in repr(pattern):
            raise error
        return attend(q, k, v, pattern, *args, **kwargs)

    monkeypatch.setattr(engine, "attend", fails_on_windows)
    own, failed, last = compare(llama, ["Window(7, 0)", "Causal()"], text=TEXT, tokens=64).results
    assert (failed.method, failed.error, failed.seconds) == ("Window(7, 0)", cause, None)
    assert (own.method, last.error, last.loss) == ("own (sdpa)", None, pytest.approx(own.loss))


@pytest.mark.parametrize(
    ("name", "settings", "layers"), [("LlamaForCausalLM", {}, 2), ("Gemma3ForCausalLM", {"head_dim": 8}, 6)]
)
def test_the_warm_up_stops_once_it_has_met_each_kind_of_layer(tmp_path, name, settings, layers):
    save(tmp_path, name, num_hidden_layers=8, **settings)
    model, calls = Checkpoint.find(str(tmp_path)).load(torch.device("cpu"), None), []
    with around_attention(lambda call: calls.append(call) or call()):
        passes.warm_up(model, torch.tensor(encoded(TEXT[:32])))
    assert len(calls) == layers


def test_a_method_that_cannot_run_is_refused_before_any_row(llama):
    steps = []
    with pytest.raises(ValueError, match=r"cannot run Mask\(.*\) on 512 tokens"):
        compare(llama, ["Causal()", "Mask([[1, 1], [1, 1]])"], text=TEXT, progress=steps.append)
    assert steps[-1] == "Warming up"


def test_a_checkpoint_that_lacks_layers_is_refused(tmp_path):
    config = save(tmp_path, "LlamaForCausalLM").config
    config.num_hidden_layers += 1
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 9 of the model's weights, such as model\.layers\.3\."):
        compare(tmp_path, text=TEXT)


def test_marks_spelled_in_the_text_stay_text(llama):
    assert Checkpoint.find(str(llama)).encode("<s>", 100) == [START, UNKNOWN, UNKNOWN, UNKNOWN]


@pytest.mark.parametrize("count", [10, FIRST_READ // 7 + 1, 40_000, 10**6])
def test_a_long_text_is_tokenised_no_further_than_needed(tmp_path, count):
    path, lengths = tmp_path / "long.txt", []
    path.write_text("abcdef " * 500_000)

    def encode(text, most):
        lengths.append(len(text))
        return [len(word) for word in text.split()][:most]

    assert Text(path).tokens(encode, count) == [6] * min(count, 500_000)
    assert max(lengths) <= max(FIRST_READ, 2.1 * 7 * count)


def test_peak_bytes_counts_what_the_call_holds_at_once(device, capfd):
    device, kept = torch.device(device), []

    def call():
        first, second = (torch.empty(size, dtype=torch.uint8, device=device) for size in (2**20, 2**21))
        del first
        kept.append(torch.empty(2**21, dtype=torch.uint8, device=device))
        return second

    assert measuring.peak_bytes(call, device) == 2**22
    assert measuring.peak_bytes(lambda: torch.empty(1024, device=device), device) == 4096
    assert capfd.readouterr() == ("", "")


def test_peak_bytes_is_quiet_when_the_call_frees_older_tensors(capfd):
    older = [torch.empty(8) for _ in range(2000)]  # PyTorch would warn of one in a thousand

    def call():
        older.clear()
        os.write(2, b"the call's own words")

    assert measuring.peak_bytes(call, torch.device("cpu")) == 0
    assert capfd.readouterr() == ("", "the call's own words")


def test_the_stopwatch_adds_up_only_its_own_calls(monkeypatch):
    clock = iter([0, 1, 10, 12])
    stopwatch = measuring.Stopwatch(torch.device("cpu"))
    with monkeypatch.context() as patch:
        patch.setattr(measuring.time, "perf_counter", lambda: next(clock))
        results = [stopwatch.time(lambda: "first"), stopwatch.time(lambda: "second")]
    assert (results, stopwatch.seconds()) == (["first", "second"], 3)


@pytest.mark.pretrained
def test_a_real_model_loses_its_recall_behind_a_window(monkeypatch):
    monkeypatch.setattr(passes, "LONG_PASS", 0)  # the times play no part here
    own, window = compare(methods=["Sinks(4) | Window(63, 0)"], tokens=640, dtype="float32").results
    assert own.loss < window.loss < 5
    assert 0.1 < window.kl < 2
    assert window.recall + 0.2 < own.recall
