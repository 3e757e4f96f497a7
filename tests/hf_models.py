"""Tiny transformers models with random weights, and batches for them."""

# Configs read best as keywords.
# ruff: noqa: C408

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

import foveate as fv

VOCABULARY = 64
WINDOW = 6
_COMMON = dict(
    vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=512,
    pad_token_id=0, bos_token_id=1, eos_token_id=None,
    # Weights this large make attention sharp, so that a wrong key shows.
    initializer_range=0.2,
)  # fmt: skip
GROUPED = dict(intermediate_size=48, num_key_value_heads=2, head_dim=8)
_MIXED = dict(GROUPED, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
DECODERS = {
    "gpt2": dict(attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0, scale_attn_by_inverse_layer_idx=True),
    "llama": GROUPED,
    "mistral": dict(GROUPED, sliding_window=WINDOW),
    "qwen2": dict(_MIXED, use_sliding_window=True),
    "qwen3": GROUPED,
    "gemma2": dict(_MIXED, attn_logit_softcapping=1.5, query_pre_attn_scalar=4),
    "gemma3_text": dict(_MIXED, query_pre_attn_scalar=4),
    "gpt_oss": dict(
        _MIXED, num_local_experts=2, num_experts_per_tok=2, experts_implementation="eager",
        rope_parameters=dict(rope_type="default", rope_theta=10000.0),
    ),
}  # fmt: skip
ENCODERS = {
    "bert": dict(intermediate_size=48, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
    "modernbert": dict(intermediate_size=48, local_attention=2 * WINDOW, cls_token_id=1, sep_token_id=2),
}
FAMILIES = DECODERS | ENCODERS


def build(family, implementation="eager", **changes):
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | changes)
    kind = AutoModelForMaskedLM if family in ENCODERS else AutoModelForCausalLM
    return kind.from_config(config, attn_implementation=implementation).eval()


def pair(family, method=None, **changes):
    """A model with its eager attention, and a switched copy."""
    own = build(family, **changes)
    return own, fv.hf.apply(copy.deepcopy(own), method)


def tokens(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def padding(side, lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return (mask.flip(1) if side == "left" else mask).long()


def restarting_positions(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def assert_same(actual, expected):
    """To float32's rounding, which two layers of softmax and norms raise to a few parts in a million."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * max(1.0, float(expected.detach().abs().max())))


def assert_same_gradients(own, switched, real=..., **inputs):
    """The logits of the `real` tokens, and the gradient of every parameter."""
    expected, actual = (model(**inputs).logits[real] for model in (own, switched))
    assert_same(actual, expected)
    weights = torch.randn_like(expected)
    for logits in (expected, actual):
        logits.backward(weights)
    assert_same(*(torch.cat([x.grad.flatten() for x in y.parameters() if x.requires_grad]) for y in (switched, own)))


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.nbytes = max([self.nbytes, *sizes])
        return result
