"""Models that add a bias to their scores: T5's table, a dense `position_bias`, and a bias within a mask."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from hf_models import LargestTensor, assert_same, assert_same_gradients, build, padding, pair, tokens
from transformers import AutoConfig, AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache, StaticCache

import foveate as fv
from foveate.hf import buckets

REACH, LONG = 12, buckets.FEW_QUERIES + 10
SIZES = {
    "vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0,
    "relative_attention_num_buckets": 8, "relative_attention_max_distance": REACH, "decoder_start_token_id": 0,
}  # fmt: skip


@pytest.fixture(autouse=True)
def early_tables(monkeypatch):
    """The CPU then takes a table as soon as a GPU does."""
    monkeypatch.setattr(buckets, "FEW_PAIRS", 0)


def build_t5(family="t5", implementation="eager"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES)
    model = AutoModelForSeq2SeqLM.from_config(config, attn_implementation=implementation)
    for name, parameter in model.named_parameters():
        if "relative_attention_bias" in name:
            torch.nn.init.normal_(parameter)
    model.generation_config.eos_token_id = None
    return model.eval()


def t5_pair(kind):
    """T5 and mT5 get a table. UMT5, and a T5 that was only loaded with foveate, keep their dense bias."""
    if kind == "loaded":
        return build_t5(), build_t5(implementation="foveate")
    return build_t5(kind), fv.hf.apply(build_t5(kind))


def batch(length, side="right"):
    return {
        "input_ids": tokens(2, length), "attention_mask": padding(side, [length, length - 5]),
        "labels": tokens(2, length - 3), "use_cache": False,
    }  # fmt: skip


@pytest.mark.parametrize(("length", "side"), [(9, "right"), (150, "left")])
@pytest.mark.parametrize("kind", ["t5", "mt5", "umt5", "loaded"])
def test_t5_logits_and_gradients(kind, length, side, device):
    inputs = {name: x if name == "use_cache" else x.to(device) for name, x in batch(length, side).items()}
    assert_same_gradients(*(model.to(device) for model in t5_pair(kind)), **inputs)


def test_t5_counts_the_slots_of_a_hole():
    assert_same_gradients(*t5_pair("t5"), **batch(LONG) | {"attention_mask": (torch.rand(2, LONG) < 0.7).long()})


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_table_gets_its_gradient_from_every_checkpointed_layer(reentrant):
    own, switched = (model.train() for model in t5_pair("t5"))
    switched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(own, switched, **batch(LONG))


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static", "disable_compile": True}, {"num_beams": 3}, {"use_cache": False}],
    ids=["dynamic", "static", "beams", "no cache"],
)
@pytest.mark.parametrize("kind", ["t5", "loaded"])
def test_t5_generates(kind, options):
    inputs = {"input_ids": tokens(2, 20), "attention_mask": padding("right", [20, 7]), "max_new_tokens": REACH + 4}
    options = options | {"output_logits": True, "return_dict_in_generate": True}
    expected, actual = (model.generate(**inputs, **options) for model in t5_pair(kind))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_the_table_follows_a_cache(static):
    (own, switched), source, ids = t5_pair("t5"), tokens(2, 9), tokens(2, 2 * LONG + 4)
    caches = [StaticCache(own.config, max_cache_len=size) if static else DynamicCache() for size in (3 * LONG, 9)]
    cache = EncoderDecoderCache(*caches)
    pieces = [switched(source, decoder_input_ids=x, past_key_values=cache) for x in ids.split([LONG, 3, LONG, 1], 1)]
    assert_same(torch.cat([piece.logits for piece in pieces], 1), own(source, decoder_input_ids=ids).logits)


def test_t5_adds_its_bias_under_a_method_and_to_a_dense_mask():
    own, ids, method = build_t5(), tokens(2, LONG), fv.longformer(6, [0])
    mask = torch.where(method.mask(LONG, LONG), 0.0, -torch.inf)[None, None]
    for given, chosen, own_mask in [
        (None, method, mask),
        (mask, None, mask),
        (noisy := mask + torch.randn(LONG), None, noisy),
    ]:
        actual = fv.hf.apply(copy.deepcopy(own), chosen).encoder(ids, attention_mask=given).last_hidden_state
        assert_same(actual, own.encoder(ids, attention_mask=own_mask).last_hidden_state)


def test_t5_makes_no_tensor_that_grows_with_the_square():
    model, length = fv.hf.apply(build_t5()), 2048
    with LargestTensor() as largest:
        model(**batch(length)).loss.backward()
    # The dense bias takes four bytes for each pair and head.
    assert 0 < largest.nbytes < 4 * length**2


def test_t5_trains_in_one_graph():
    torch.compiler.reset()
    own, switched = t5_pair("t5")
    assert_same_gradients(own, torch.compile(switched, fullgraph=True, backend="aot_eager"), **batch(LONG))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_t5_is_copied_and_switched_back(duplicate):
    (own, switched), inputs = t5_pair("t5"), batch(LONG)
    twin = duplicate(fv.hf.apply(switched))
    assert torch.equal(twin(**inputs).logits, switched(**inputs).logits)
    assert torch.equal(fv.hf.remove(twin)(**inputs).logits, own(**inputs).logits)
    assert not any(layer._forward_pre_hooks or "foveate_hook" in vars(layer) for layer in twin.modules())
    for part in (switched, switched.encoder, switched.decoder):
        part.set_attn_implementation("eager")
    assert torch.equal(switched(**inputs).logits, own(**inputs).logits)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("heads", [1, 4])
def test_a_mask_that_holds_a_bias(heads, learned):
    (own, switched), ids = pair("llama"), tokens(2, 20)
    mask = torch.randn(2, heads, 20, 20).masked_fill(~fv.Causal().mask(20, 20), -torch.inf)
    mask[:, :, -1] = 0
    mask.requires_grad_(learned)
    expected, actual = (model(ids, attention_mask=mask).logits for model in (own, switched))
    assert_same(actual, expected)
    if learned:
        assert_same(*(torch.autograd.grad(logits.square().sum(), mask)[0] for logits in (actual, expected)))


@pytest.mark.parametrize(("heads", "added"), [(1, 0.0), (4, 0.0), (1, 0.5)])
@torch.no_grad()
def test_an_additive_mask_skips_what_it_hides(heads, added):
    model = fv.hf.apply(build("bert"))
    mask = torch.where(fv.Chunks(64).mask(512, 512), added, -torch.inf).expand(1, heads, -1, -1)
    model(tokens(1, 512), attention_mask=mask)
    assert fv.hf.density(model) < 0.3


def test_a_pass_leaves_no_bias_behind():
    model, mask = fv.hf.apply(build("llama")), torch.randn(1, 4, 12, 12)
    model(tokens(1, 12), attention_mask=mask)
    reference = weakref.ref(mask.untyped_storage())
    del mask
    gc.collect()
    assert reference() is None
    assert fv.hf.density(model) == 1
