import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hf_models import assert_same, build, padding, tokens
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate as fv
from foveate.hf.identity import identity

# Users keep policies, so this file must never change, and must open in every release.
SAMPLE = Path(__file__).with_name("policy_v1.json")
TEXT = SAMPLE.read_text(encoding="utf-8")
LAYERS = [{0: "Full()", 20: "Sinks(2) | Window(5, 0)"}, {0: "Full()", 9: "Chunks(8)", 30: "Adaptive(causal=True)"}]


def changed(**parts):
    return json.dumps(json.loads(TEXT) | parts)


def policy_for(model):
    return fv.Policy.from_json(fv.Policy(LAYERS, identity(model, "tiny")).to_json())


def test_version_1_opens_applies_and_is_written_as_it_was():
    policy = fv.Policy.load(SAMPLE)
    assert list(map(repr, policy.methods())) == [
        "Full()",
        "ByLength({0: Full(), 16: Sinks(4) | Window(7, 0)})",
        "ByLength({0: Full(), 128: Sinks(4) | Window(127, 0), 2048: Adaptive(0.25, causal=True)})",
    ]
    assert policy.to_json() + "\n" == TEXT
    model = build("llama", num_hidden_layers=3)
    model.model.layers[0].self_attn.q_proj.weight.data[0, :8] = torch.arange(8) / 8
    assert list(fv.hf.layer_methods(fv.hf.apply(model, policy))) == ["1", "2"]


def test_a_file_as_people_save_it_gives_the_same_policy(tmp_path):
    path = tmp_path / "ma stratégie.json"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert fv.Policy.load(path) == fv.Policy.load(SAMPLE)
    for encoding in ("utf-16", "utf-16-le"):
        path.write_bytes(TEXT.encode(encoding))
        with pytest.raises(ValueError, match="not UTF-8"):
            fv.Policy.load(path)
    with pytest.raises(ValueError, match="it is a folder"):
        fv.Policy.load(tmp_path)


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    fv.Policy(LAYERS).save(path := tmp_path / "policy.json")
    with pytest.raises(ValueError, match="finite"):
        fv.Policy(LAYERS, measured={"kl": float("nan")}).save(path)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fv.Policy.load(SAMPLE).save(path)
    assert (list(tmp_path.iterdir()), fv.Policy.load(path)) == ([path], fv.Policy(LAYERS))


def test_reading_a_policy_does_not_load_transformers():
    code = "import sys, foveate; foveate.Policy.load(sys.argv[1]); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, SAMPLE], check=True)


REFUSED = {
    "a newer foveate wrote it in version 2": changed(version=2, layers="anything", more=1),
    "whole number": changed(version=True),
    "not JSON": TEXT[:-9],
    'lacks "format"': "[]",
    "unknown key 'modle'": changed(modle={}),
    "given twice": TEXT.replace('"16"', '"0"'),
    "keys must be lengths": TEXT.replace('"16"', '"016"'),
    "layer 0: .*length 0": changed(layers=[{"5": "Full()"}]),
    "layer 1: unknown method 'Windo'": TEXT.replace("Window(7", "Windo(7"),
    "layers must be a list": changed(layers=[]),
    "model must have": changed(model={"name": "x", "architecture": {}, "weights": [{"layer": 0}]}),
    "finite": TEXT.replace("4096", "1e999"),
    "fewer than 262,144": TEXT + " " * 2**18,
    "16 deep": changed(measured={"x": json.loads("[" * 15 + "]" * 15)}),
    "nest objects": "[" * 200_000,
    "4,096 methods": changed(layers=[{"0": "Full()"}] * 4097),
    "weights at most": changed(layers=[{"0": "Linformer(8192, 256)"}] * 100),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_bad_policy_is_refused_with_the_reason(reason):
    with pytest.raises(ValueError, match=reason):
        fv.Policy.from_json(REFUSED[reason])


NUMBERS = st.sampled_from(
    ["0", "1", "-1", "7", "0.5", "1e999", "2147483648", "9" * 19, "9" * 400, "[1]", "'x'", "None"]
)
CALLS = st.builds(
    lambda name, numbers, causal: f"{name}({', '.join(numbers + causal)})",
    st.sampled_from(fv.__all__),
    st.lists(NUMBERS, max_size=3),
    st.sampled_from([[], ["causal=True"]]),
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | CALLS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["0", "9", "name"]), inner, max_size=3),
    max_leaves=6,
)


@st.composite
def with_one_value_replaced(draw):
    holder = whole = json.loads(TEXT)
    while True:
        key = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not isinstance(holder[key], dict | list) or draw(st.integers(0, 3)) == 0:
            holder[key] = draw(VALUES)
            return json.dumps(whole)
        holder = holder[key]


@pytest.fixture(scope="module")
def three_layers():
    return build("llama", num_hidden_layers=3)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    text=with_one_value_replaced()
    | CALLS.map(lambda call: changed(layers=[{"0": call}] * 500))
    | st.builds(
        lambda at, cut, new: TEXT[:at] + new + TEXT[at + cut :], st.integers(0, 700), st.integers(0, 9), st.text()
    )
)
def test_any_text_gives_a_policy_or_a_value_error(text, three_layers):
    try:
        policy = fv.Policy.from_json(text)
    except ValueError:
        return
    assert fv.Policy.from_json(policy.to_json()) == policy
    weights = [x.numel() for one in policy.methods() if isinstance(one, fv.Method) for x in one.state_dict().values()]
    assert sum(weights) <= 2**24
    try:
        fv.hf.apply(three_layers, policy)
    except ValueError as error:
        assert "was made for" in str(error) or "not causal" in str(error)


@torch.no_grad()
def test_a_policy_is_its_masks_and_generates_with_either_cache():
    model, ids = build("llama"), tokens(2, 40)
    row, column = torch.arange(40)[:, None], torch.arange(40)
    first = (row < 19) | (column < 2) | (row - column <= 5)
    second = (row < 8) | (row >= 29) | (row // 8 == column // 8)
    expected = fv.hf.apply(copy.deepcopy(model), [fv.Mask(first), fv.Mask(second)])(ids).logits
    fv.hf.apply(model, policy_for(model))
    assert_same(model(ids).logits, expected)
    for length, mask in [(25, None), (12, padding("left", [12, 7]))]:
        options = {"attention_mask": mask, "max_new_tokens": 20, "do_sample": False}
        uncached = model.generate(ids[:, :length], use_cache=False, **options)
        assert torch.equal(model.generate(ids[:, :length], **options), uncached)
        assert torch.equal(model.generate(ids[:, :length], past_key_values=fv.hf.Cache(model), **options), uncached)


def test_the_same_model_takes_its_policy_in_any_form(device):
    model = build("llama")
    policy, rough = policy_for(model), policy_for(copy.deepcopy(model).bfloat16())
    resized = copy.deepcopy(model)
    resized.resize_token_embeddings(80, mean_resizing=False)
    forms = [copy.deepcopy(model).to(device, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    for form in [*forms, copy.deepcopy(model).to("meta"), resized, model.model, torch.nn.Sequential(model)]:
        for one in (policy, rough):
            assert len(fv.hf.layer_methods(fv.hf.apply(form, one))) == 2


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("qwen3", {}, "whose model_type is 'llama', but this model's is 'qwen3'"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads is 2"),
        ("llama", {"num_hidden_layers": 3}, "with 2 self-attention layers, but this one has 3"),
        ("llama", {}, "other weights"),
    ],
)
def test_another_model_is_refused_and_left_as_it_was(family, changes, reason):
    policy, other = policy_for(build("llama")), build(family, **changes)
    with pytest.raises(ValueError, match=f"was made for tiny.*{reason}"):
        fv.hf.apply(other, policy)
    assert other.config._attn_implementation == "eager"


@pytest.mark.parametrize("q_len", [200, 150, 30])
def test_by_length_computes_each_row_once_and_with_its_own_method(q_len, device):
    q, k, v = torch.randn(3, 1, 200, 2, 8, device=device).transpose(2, 3)
    seen = []

    class Noting(fv.Method):
        causal, options = True, frozenset({"return_lse"})

        def forward(self, call):
            seen.append(call.shape[2:])
            return call.softmax(fv.Window(3, 0))

    method = fv.ByLength({0: fv.Causal(), 60: Noting(), 181: fv.Window(9, 0)})
    row, column = torch.arange(200 - q_len, 200)[:, None], torch.arange(200)
    hidden = (column > row) | (row - column > torch.where(row < 59, 200, torch.where(row < 180, 3, 9)))
    scores = (q[:, :, -q_len:] @ k.mT / 8**0.5).double().masked_fill(hidden.to(device), -torch.inf)
    out, lse = fv.attention(q[:, :, -q_len:], k, v, method, return_lse=True)
    torch.testing.assert_close((out, lse), ((scores.softmax(3) @ v.double()).float(), scores.logsumexp(3).float()))
    assert seen == [(180 - max(59, 200 - q_len), 180)]
