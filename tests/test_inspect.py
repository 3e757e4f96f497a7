"""`foveate inspect`, against the weights of transformers' eager attention."""

import copy
import json
import math
import warnings
from dataclasses import replace

import numpy
import pytest
import torch
from checkpoints import TEXT, save
from hf_models import FAMILIES, LargestTensor, assert_same, build
from matplotlib.image import imread
from transformers import AutoTokenizer, T5Config, T5EncoderModel

import foveate as fv
from foveate import analysis
from foveate.analysis.inspecting import profiling
from foveate.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    model = save(folder / "llama", "LlamaForCausalLM")
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = math.nan
    save(folder / "broken", "LlamaForCausalLM")
    model.save_pretrained(folder / "broken")
    (folder / "plain.txt").write_bytes(TEXT.encode())
    (folder / "é [bold] $x^$.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "utf-16.txt").write_bytes(TEXT.encode("utf-16"))
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder / "llama")


@pytest.fixture
def run(folder, capfd, monkeypatch):
    monkeypatch.chdir(folder)

    def run(*options):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["inspect", "--model", "llama", "--device", "cpu", *options])
        return stop.value.code or 0, *capfd.readouterr()

    return run


@torch.no_grad()
def eager(model, tokenizer, length):
    ids = torch.tensor([tokenizer(TEXT)["input_ids"][:length]], device=model.device)
    return torch.cat(model(ids, output_attentions=True).attentions).cpu()


def measures_of(weights, causal):
    weights, slots = weights.double(), torch.arange(weights.shape[2])
    mass, pairs = weights.sum(3), (slots + 1).sum() if causal else len(slots) ** 2
    held = weights.sort(descending=True).values.cumsum(3) / mass[..., None]
    return {
        "keys_90": ((held < 0.9).sum(3) + 1).sum(2) / pairs,
        "keys_99": ((held < 0.99).sum(3) + 1).sum(2) / pairs,
        "distance": ((weights * (slots - slots[:, None]).abs()).sum(3) / mass).mean(2),
        "sink": (weights[..., 0] + 1 - mass).mean(2),
    }


def pooled(weights, pool):
    columns = torch.stack([part.sum(3) for part in weights.split(pool, 3)], 3)
    return torch.stack([part.mean(2) for part in columns.split(pool, 2)], 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_short_text_gives_the_eager_weights(family, tokenizer, device):
    model = build(family).to(device)
    found, weights = analysis.inspect(model, TEXT[:29], tokenizer=tokenizer), eager(model, tokenizer, 30)
    assert (found.labels, found.rows, found.not_finite_layer) == (["<s>", *TEXT[:29]], 30, None)
    assert_same(found.maps, weights)
    for name, expected in measures_of(weights, causal="bert" not in family).items():
        assert_same(found.measures[name], expected.float())


@pytest.mark.parametrize("length", [1, 20, 100])  # T5's bias is a table from 65 tokens
def test_a_position_bias_is_honoured(length, tokenizer):
    config = T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4, attn_implementation="eager"
    )
    model = T5EncoderModel(config).eval()
    found = analysis.inspect(model, TEXT, tokenizer=tokenizer, tokens=length)
    assert_same(found.maps, eager(model, tokenizer, length))


@pytest.mark.parametrize(("family", "length"), [("gemma2", 131), ("modernbert", 200)])
def test_a_longer_text_is_pooled_a_few_rows_at_a_time(family, length, tokenizer, monkeypatch):
    monkeypatch.setattr(profiling, "STEP", 4 * length * 37)
    model = build(family)
    found = analysis.inspect(model, TEXT, tokenizer=tokenizer, tokens=length)
    weights = eager(model, tokenizer, length)
    assert found.pool == math.ceil(length / 64) and len(found.labels) == found.maps.shape[2]
    assert_same(found.maps, pooled(weights, found.pool))
    assert_same(found.measures["distance"], measures_of(weights, family == "gemma2")["distance"].float())


def test_sampled_rows_do_not_fall_in_step_with_chunks(tokenizer):
    model, options = build("llama"), {"tokenizer": tokenizer, "tokens": 509, "method": "Chunks(4)"}
    exact, sampled = analysis.inspect(model, TEXT, **options), analysis.inspect(model, TEXT, rows=128, **options)
    assert (exact.rows, sampled.rows) == (509, 128) and "Estimated from 128 queries" in sampled.basis()
    assert_same(sampled.maps.sum(3), torch.ones(2, 4, 64))
    # One place in every chunk would be off by a fifth or more.
    for name in ("keys_99", "distance"):
        assert abs(sampled.measures[name].mean() / exact.measures[name].mean() - 1) < 0.1


def test_no_tensor_holds_every_pair(tokenizer):
    model = build("gemma2", max_position_embeddings=4096, num_attention_heads=2)
    with LargestTensor() as largest:
        found = analysis.inspect(model, TEXT * 3, tokenizer=tokenizer, rows=64)
    assert found.tokens == 4096 and largest.nbytes < 4096**2


@pytest.mark.parametrize(
    "text", ["Sinks(1) | Window(3, 0)", "Linear(causal=True)", "Adaptive(causal=True)", "LocalLinear(4, causal=True)"]
)
def test_a_methods_weights_give_its_output(text, tokenizer):
    model, seen = build("llama"), {}
    found = analysis.inspect(model, TEXT[:29], tokenizer=tokenizer, method=text)
    layer = fv.hf.apply(model, fv.parse(text)).model.layers[1].self_attn
    layer.v_proj.register_forward_hook(lambda module, inputs, output: seen.update(v=output[0]))
    layer.o_proj.register_forward_pre_hook(lambda module, inputs: seen.update(out=inputs[0][0]))
    with torch.no_grad():
        model(**tokenizer(TEXT[:29], return_tensors="pt"))
    values = seen["v"].view(30, 2, 8).transpose(0, 1).repeat_interleave(2, 0)
    assert_same((found.maps[1] @ values).transpose(0, 1).flatten(1), seen["out"])
    assert_same(analysis.inspect(model, TEXT[:29], tokenizer=tokenizer).maps, found.maps)  # a switched model keeps it


def test_a_loaded_model_and_its_tokenizer_stay_as_they_were(tokenizer):
    model, tokenizer = (
        fv.hf.apply(build("llama", attention_dropout=0.5), fv.Window(2, 0)).train(),
        copy.deepcopy(tokenizer),
    )
    tokenizer.truncation_side = "left"

    def state():
        modules = [{name: (id(x), repr(x)) for name, x in vars(module).items()} for module in model.modules()]
        weights = [x.tolist() for x in model.state_dict().values()]
        return modules, weights, model.config._attn_implementation, tokenizer.backend_tokenizer.to_str()

    before = state()
    found = analysis.inspect(model, TEXT, tokenizer=tokenizer, tokens=9, method=fv.Causal())
    assert state() == before and tokenizer.truncation_side == "left"
    own = fv.hf.remove(model).eval()
    assert_same(found.maps, eager(own, tokenizer, 9))


def test_a_prompts_marks_are_tokens(tokenizer):
    assert analysis.inspect(build("bert"), "a<mask>", tokenizer=tokenizer).labels == ["<s>", "a", "<mask>"]


def test_the_first_layer_that_is_not_finite_is_named_and_the_rest_drawn(run, folder):
    status, out, error = run("abc de", "--model", "broken", "--json", "-o", "nan.html", "-o", "nan.png", "--layer", "2")
    figures = json.loads(out)
    assert status == 1 and "Layer 1 (model.layers.1) is the first whose output is not finite" in error
    assert figures["not_finite_layer"] == 1 and None not in figures["sink"][1] and figures["sink"][2] == [None] * 4
    assert "Layer 1 (model.layers.1)" in (folder / "nan.html").read_text("utf-8")
    assert imread(folder / "nan.png").std() > 0


def test_files_as_people_save_them_give_the_same_table(run):
    (_, plain, _), (status, out, _) = (
        run("--text", name, "--tokens", "40") for name in ("plain.txt", "é [bold] $x^$.txt")
    )
    assert status == 0 and out == plain.replace("plain.txt", "é [bold] $x^$.txt")
    assert "keys for 99%" in out and "not explanations" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--text", "utf-16.txt"], "is not UTF-8"),
        (["a\udcff"], "is not UTF-8"),
        (["abc", "--text", "plain.txt"], "not both"),
        (["plain.txt"], "pass --text plain.txt"),
        ([""], "is empty"),
        (["abc", "-o", "map.gif"], "must end in one of .html, .png"),
        (["abc", "-o", "missing/map.png"], "cannot write"),
        (["abc", "--layer", "3"], "layers are 0 to 2"),
        (["abc", "--head", "4"], "heads are 0 to 3"),
        (["abc", "--rows", "0"], "rows must be"),
        (["abc", "--method", "Linear(causal=False)"], "is not causal"),
        (["--tokens", "513"], "at most 512 tokens"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(run, options, message):
    status, out, error = run(*options)
    assert (status, out) == (1, "") and message in error and "Loading" not in error


def test_bad_calls_from_python(tokenizer):
    with pytest.raises(TypeError, match="needs its transformers tokenizer"):
        analysis.inspect(build("llama"), "abc")
    with pytest.raises(ValueError, match="pass no device or dtype"):
        analysis.inspect(build("llama"), "abc", tokenizer=tokenizer, dtype="float16")
    with pytest.raises(ValueError, match="brings its own"):
        analysis.inspect("name", "abc", tokenizer=tokenizer)


def test_a_picture_takes_any_token_as_text(tokenizer, tmp_path):
    found = analysis.inspect(build("llama", num_attention_heads=2), "abc", tokenizer=tokenizer)
    pictures = []
    for letter in "中文":
        with warnings.catch_warnings(action="error"):  # of a missing glyph
            replace(found, labels=[r"$\nonsense^$", letter, "\x1b\n", "𓀀"]).save(tmp_path / "map.PNG")
        pictures.append(imread(tmp_path / "map.PNG", "png"))
    assert not numpy.array_equal(*pictures)


def test_an_interrupted_save_keeps_the_old_file(tokenizer, tmp_path, monkeypatch):
    def interrupt(found, path):
        path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr("foveate.analysis.inspecting.picture.draw", interrupt)
    (path := tmp_path / "map.png").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        analysis.inspect(build("llama"), "abc", tokenizer=tokenizer).save(path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]
