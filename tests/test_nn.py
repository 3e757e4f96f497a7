"""Layers and blocks, against PyTorch's and transformers' own with the same weights."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import foveate as fv

WINDOW = fv.Sinks(2) | fv.Window(9, 0)


def shaken(module):
    """Fresh norms and biases are ones and zeros, which would hide a swap."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    return module


def with_gradients(run, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = run(*leaves)
    return out, torch.autograd.grad(out, leaves, torch.linspace(-1, 1, out.numel()).view(out.shape).to(out))


def real_tokens(length, device="cpu"):
    return (torch.arange(length) < torch.tensor([[length], [length - 5]])).to(device)


def future(length, device):
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("causal", [True, False])
def test_self_attention_equals_multihead_attention(bias, causal, device):
    source = shaken(nn.MultiheadAttention(32, 4, bias=bias, batch_first=True)).to(device)
    layer = fv.nn.Attention.from_torch(source, method=fv.Causal() if causal else None)
    x, real = torch.randn(2, 70, 32, device=device), real_tokens(70, device)
    masks = {"key_padding_mask": ~real, "attn_mask": future(70, device) if causal else None}
    assert_close(
        with_gradients(lambda x: layer(x, key_mask=real)[real], x),
        with_gradients(lambda x: source(x, x, x, **masks)[0][real], x),
    )


@pytest.mark.parametrize("context_dim", [32, 20])
def test_cross_attention_loads_multihead_attention_within_a_model(context_dim, device):
    source = shaken(nn.MultiheadAttention(32, 4, kdim=context_dim, vdim=context_dim, batch_first=True)).to(device)
    model = nn.ModuleDict({"mixer": fv.nn.Attention(32, 4, context_dim=context_dim, device=device)})
    state = nn.ModuleDict({"mixer": source}).state_dict()
    names = list(state)
    model.load_state_dict(state)
    assert list(state) == names
    inputs, real = [torch.randn(2, *x, device=device) for x in [(40, 32), (17, context_dim)]], real_tokens(17, device)
    assert_close(
        with_gradients(lambda x, context: model.mixer(x, context, real), *inputs),
        with_gradients(lambda x, context: source(x, context, context, ~real)[0], *inputs),
    )


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@pytest.mark.parametrize(
    ("config", "attention", "rotary"),
    [
        (LlamaConfig, llama.LlamaAttention, llama.LlamaRotaryEmbedding),
        (Qwen3Config, qwen3.Qwen3Attention, qwen3.Qwen3RotaryEmbedding),
    ],
)
def test_it_equals_llamas_and_qwens_attention(config, attention, rotary, kv_heads):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": kv_heads, "head_dim": 16}
    config = config(**sizes, attn_implementation="eager")
    source, x = shaken(attention(config, 0)), torch.randn(2, 70, 32)
    options = {"kv_heads": kv_heads, "head_dim": 16, "qk_norm": hasattr(source, "q_norm"), "bias": False}
    layer = fv.nn.Attention(32, 4, method=fv.Causal(), positions=fv.nn.Rotary(16), **options)
    layer.load_state_dict(source.state_dict())
    angles, mask = rotary(config)(x, torch.arange(70)[None]), torch.zeros(70, 70).masked_fill(future(70, "cpu"), -1e30)
    assert_close(with_gradients(layer, x), with_gradients(lambda x: source(x, angles, mask[None, None])[0], x))


@pytest.mark.parametrize("checkpoint", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
def test_blocks_equal_pytorchs(norm_first, checkpoint, device):
    options = {"dropout": 0.0, "batch_first": True, "norm_first": norm_first, "layer_norm_eps": 0.01, "device": device}
    encoder = shaken(nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", **options))
    decoder = shaken(nn.TransformerDecoderLayer(32, 4, 48, **options))
    x, context = torch.randn(2, 30, 32, device=device), torch.randn(2, 19, 32, device=device)
    real, real_context = real_tokens(30, device), real_tokens(19, device)
    block = fv.nn.EncoderBlock.from_torch(encoder, checkpoint=checkpoint)
    assert_close(
        with_gradients(lambda x: block(x, real)[real], x),
        with_gradients(lambda x: encoder(x, src_key_padding_mask=~real)[real], x),
    )
    block = fv.nn.DecoderBlock.from_torch(decoder, checkpoint=checkpoint)
    masks = future(30, device), None, ~real, ~real_context
    assert_close(
        with_gradients(lambda *inputs: block(*inputs, real, real_context)[real], x, context),
        with_gradients(lambda *inputs: decoder(*inputs, *masks)[real], x, context),
    )


@pytest.mark.parametrize(
    "method", ["Window(9, 0)", "Routing(8, 3, 4, causal=True)", "LearnedBlocks(4, 64, 8, causal=True)"]
)
def test_checkpointing_keeps_less_and_changes_nothing(method):
    found, x = [], torch.randn(2, 40, 32)
    for checkpoint in (False, True):
        torch.manual_seed(1)
        block, kept = fv.nn.EncoderBlock(32, 4, method=fv.parse(method), dropout=0.2, checkpoint=checkpoint), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x) or x, lambda x: x):
            out = block(x)
        out.square().sum().backward()
        found.append((sum(x.nbytes for x in kept), [out, block.state_dict(), [x.grad for x in block.parameters()]]))
    assert found[1][0] <= x.nbytes < found[0][0]
    assert_close(found[1][1], found[0][1])


@pytest.mark.parametrize("kind", [fv.nn.EncoderBlock, fv.nn.DecoderBlock])
def test_checkpointing_survives_masks_that_are_refilled_before_the_backward_pass(kind):
    block, (x, context), found = kind(32, 4), torch.randn(2, 2, 20, 32), []
    for block.checkpoint in (False, True):
        real, documents = real_tokens(20), torch.arange(20) // torch.tensor([[7], [9]])
        decoding = context, real, real, documents, documents
        out = block(x, *decoding) if kind is fv.nn.DecoderBlock else block(x, real, documents)
        for packing in (real, documents):
            packing.copy_(packing.flip(0))
        found.append(torch.autograd.grad(out.square().sum(), list(block.parameters())))
    assert_close(*found)


def test_checkpointing_notices_a_changed_context():
    x, context = torch.randn(2, 2, 20, 32).unbind()
    out = fv.nn.DecoderBlock(32, 4, checkpoint=True)(x, context := context.clone())
    context.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_packed_decoder_block_equals_its_documents_alone():
    block = fv.nn.DecoderBlock(32, 4, method=fv.Window(5, 5), positions=fv.nn.Rotary(8), context_dim=12)
    x, context = torch.randn(1, 30, 32), torch.randn(1, 20, 12)
    packed = block(x, context, documents=torch.arange(30)[None] // 18, context_documents=torch.arange(20)[None] // 13)
    assert_close(packed, torch.cat([block(*pair) for pair in zip(x.split(18, 1), context.split(13, 1))], 1))


def test_pooling_averages_neighbouring_key_heads():
    layer, x = fv.nn.Attention(32, 4, method=WINDOW), torch.randn(2, 20, 32)
    pooled = layer.with_kv_heads(2)
    assert (layer.kv_heads, len(layer.k_proj.weight)) == (4, 32)
    q, k, v = (part(x).view(2, 20, 4, 8).transpose(1, 2) for part in (layer.q_proj, layer.k_proj, layer.v_proj))
    k, v = ((x[:, 0::2] + x[:, 1::2]) / 2 for x in (k, v))
    out = nn.functional.scaled_dot_product_attention(q, k, v, WINDOW.mask(20, 20), enable_gqa=True)
    assert_close(pooled(x), layer.o_proj(out.transpose(1, 2).flatten(2)))
    fv.nn.Attention(32, 4, kv_heads=2).load_state_dict(pooled.state_dict())


@pytest.mark.parametrize(
    ("options", "scale"),
    [({"score": "dot"}, 1), ({"scale": 0.3}, 0.3), ({"softcap": 0.5, "sink_logits": True}, 8**-0.5)],
)
def test_scores_follow_their_formula(options, scale):
    layer, x = shaken(fv.nn.Attention(32, 4, dtype=torch.float64, **options)), torch.randn(2, 20, 32).double()
    q, k, v = (part(x).view(2, 20, 4, 8).transpose(1, 2) for part in (layer.q_proj, layer.k_proj, layer.v_proj))
    scores = scale * q @ k.mT
    weights = (0.5 * (scores / 0.5).tanh() if "softcap" in options else scores).exp()
    total = weights.sum(3, keepdim=True) + (0 if layer.sinks is None else layer.sinks.exp()[:, None, None])
    assert_close(layer(x), layer.o_proj((weights / total @ v).transpose(1, 2).flatten(2)))


def test_dropout_acts_in_training_alone_and_keeps_the_mean():
    layer, x = fv.nn.Attention(16, 2, dropout=0.5), torch.randn(1, 12, 16)
    drawn, exact = layer(x.expand(4000, -1, -1)), layer.eval()(x)
    assert torch.equal(exact, layer(x))
    assert (drawn[0] - exact[0]).abs().max() > 0.05
    assert ((drawn.mean(0) - exact[0]).abs() < 5 * drawn.std(0) / 4000**0.5).all()


def whole_model(method, positions):
    options = {"method": fv.parse(method), "positions": positions, "kv_heads": 2, "qk_norm": True}
    return shaken(fv.nn.DecoderBlock(32, 4, **options))


MODELS = [
    ("Causal()", lambda: fv.nn.RelativeBuckets(4, causal=True)),
    ("Sinks(2) | Window(9, 0)", lambda: fv.nn.Rotary(4, interleaved=True)),
    ("Window(9, 0)", lambda: fv.ALiBi(nn.Parameter(torch.rand(4)))),
    ("Mix(Window(9, 0), Performer(8, 16, causal=True))", lambda: fv.nn.Rotary(8)),
]


@pytest.mark.parametrize(("method", "positions"), MODELS)
def test_a_block_compiles_whole(method, positions, device):
    torch.compiler.reset()
    block = whole_model(method, positions()).to(device)
    block.checkpoint = True
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    inputs, real = [torch.randn(2, n, 32, device=device) for n in (40, 9)], real_tokens(40, device)
    found, expected = (with_gradients(lambda *x, run=run: run(*x, real)[real], *inputs) for run in (compiled, block))
    assert_close(found, expected)


@pytest.mark.parametrize(("method", "positions"), MODELS)
def test_a_block_survives_saving_copying_and_the_meta_device(method, positions):
    block, file, inputs = whole_model(method, positions()), io.BytesIO(), torch.randn(2, 2, 20, 32)
    torch.save(block.state_dict(), file)
    file.seek(0)
    with torch.device("meta"):
        empty = whole_model(method, positions())
    empty.load_state_dict(torch.load(file), assign=True)
    torch.save(block, file := io.BytesIO())
    file.seek(0)
    for other in (empty, copy.deepcopy(block), torch.load(file, weights_only=False)):
        assert torch.equal(other(*inputs), block(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("method", "positions"), MODELS)
def test_every_weight_learns_under_autocast(method, positions, dtype, device, recwarn):
    block, inputs = whole_model(method, positions()).to(device), torch.randn(2, 2, 20, 32, device=device)
    with torch.autocast(device, dtype):
        out = block(*inputs)
    out.square().sum().backward()
    assert (out - block(*inputs)).norm() < 4 * torch.finfo(dtype).eps * out.norm()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in block.parameters())
    assert not recwarn.list


@pytest.mark.parametrize("shape", [(0, 5, 32), (2, 0, 32), (1, 1, 32)])
def test_empty_and_single_inputs(shape):
    block = fv.nn.EncoderBlock(32, 4, method=WINDOW, positions=fv.nn.Rotary(8))
    for packing in [(), (torch.ones(shape[:2]), torch.zeros(shape[:2], dtype=int))]:
        assert block(fv.nn.SinusoidalPositions(32)(torch.randn(shape), *packing), *packing).shape == shape


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: fv.nn.Attention(30, 4), "4 heads do not divide dim=30"),
        (lambda: fv.nn.Attention(32, 4, kv_heads=3), "must divide the 4 heads"),
        (lambda: fv.nn.Attention(1024, 2), "256 features, not 512"),
        (lambda: fv.nn.Attention(32, 4, dropout=2), "from 0 to 1"),
        (lambda: fv.nn.Attention(32, 4, score="cosine"), "score must be one of"),
        (lambda: fv.nn.Attention(32, 4, score="dot", scale=2), "has no scale"),
        (lambda: fv.nn.Attention(32, 4, method="Causal()"), "fv.parse"),
        (lambda: fv.nn.Attention(32, 4, method=fv.Linear(causal=True), dropout=0.1), "Linear.*dropout"),
        (lambda: fv.nn.Attention(32, 4, method=fv.Linear(causal=True), positions=fv.ALiBi(4)), "Linear.*bias"),
        (lambda: fv.nn.Attention(32, 4, positions=fv.ALiBi(8)), "for 8 heads"),
        (lambda: fv.nn.Attention(32, 4, positions=fv.nn.Rotary(16)), "a head has 8"),
        (lambda: fv.nn.Attention(32, 4, positions=fv.nn.SinusoidalPositions(32)), "model's input"),
        (lambda: fv.nn.Attention(32, 4)(torch.zeros(5, 32)), r"\(batch, length, 32\)"),
        (lambda: fv.nn.Attention(32, 4, context_dim=8)(torch.zeros(1, 5, 32)), r"context must be .* 8\)"),
        (lambda: fv.nn.Attention(32, 4, kv_heads=2).with_kv_heads(4), "2 present key heads"),
        (lambda: fv.nn.Attention.from_torch(nn.MultiheadAttention(8, 2, add_zero_attn=True)), "add_zero_attn"),
        (lambda: fv.nn.Attention.from_torch(nn.MultiheadAttention(8, 2), bias=False), "no place for .*q_proj.bias"),
        (lambda: fv.nn.EncoderBlock.from_torch(nn.Linear(2, 2)), "takes a TransformerEncoderLayer"),
        (lambda: fv.nn.EncoderBlock(32, 4, attention=fv.nn.Attention(32, 4), kv_heads=2), "takes no kv_heads"),
        (lambda: fv.nn.EncoderBlock(32, 4, activation="tanh"), "activation must be"),
        (lambda: fv.nn.DecoderBlock(32, 4, method=fv.Linear(causal=False)), "must be causal"),
        (lambda: fv.nn.DecoderBlock(32, 4)(torch.zeros(1, 5, 32)), "needs a context"),
        (lambda: fv.nn.DecoderBlock(32, 4, cross_attention=fv.nn.Attention(16, 4)), "dim=16, but the block 32"),
        (lambda: fv.nn.SinusoidalPositions(4)(torch.ones(1, 5, 4).long()), "must hold floats"),
        (lambda: fv.nn.SinusoidalPositions(4)(torch.ones(1, 5, 4), cache=[]), "new_cache.*not be a list"),
        (lambda: fv.nn.Rotary(4)(torch.ones(1, 1, 5, 4).long()), "takes floats"),
        (lambda: fv.nn.Rotary(4, frequencies=nn.Parameter(torch.ones(2))), "does not learn"),
        (lambda: fv.nn.Rotary(4, frequencies=[1, torch.nan]), "a frequency of Rotary"),
    ],
)
def test_bad_arguments_are_named(build, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        build()
