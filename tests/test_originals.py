"""Patterns and biases against the layers of the models that introduced them, with the same weights."""

from unittest.mock import patch

import pytest
import torch
from hf_models import assert_same, padding
from transformers import BigBirdConfig, BigBirdModel, LongformerConfig, SwinModel
from transformers.models.big_bird.modeling_big_bird import BigBirdBlockSparseAttention
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

import foveate as fv

HEADS, WIDTH = 4, 32
SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "attention_probs_dropout_prob": 0.0}


def attend(projections, x, method, heads=HEADS, **options):
    q, k, v = (project(x).unflatten(2, (heads, -1)).transpose(1, 2) for project in projections)
    return fv.attention(q, k, v, method, **options).transpose(1, 2).flatten(2)


def assert_same_layer(actual, expected, x, layer):
    assert_same(actual, expected)
    weights, inputs = torch.randn_like(expected), [x, *layer.parameters()]
    gradients = [torch.autograd.grad(out, inputs, weights) for out in (actual, expected)]
    assert_same(*(torch.cat([gradient.flatten() for gradient in each]) for each in gradients))


@pytest.mark.parametrize(("window", "length"), [(8, 48), (64, 320)])
def test_longformer(window, length):
    layer = LongformerSelfAttention(LongformerConfig(attention_window=[window], **SIZES), layer_id=0)
    x, real = (3 * torch.randn(2, length, WIDTH)).requires_grad_(), padding("right", [length, length - 11]).bool()
    is_global = torch.zeros_like(real)
    is_global[0, [0, 5, length - 1]] = is_global[1, 20] = True
    expected = layer(x, is_global.float() - (~real).float(), ~real, is_global, True)[0]

    method = fv.longformer(window, is_global)
    local = attend([layer.query, layer.key, layer.value], x, method, key_mask=real)
    # A global token reads the text through projections of its own.
    of_globals = attend([layer.query_global, layer.key_global, layer.value_global], x, method, key_mask=real)
    assert_same_layer(torch.where(is_global[..., None], of_globals, local)[real], expected[real], x, layer)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("size", "blocks"), [(8, 14), (16, 24)])
def test_bigbird(size, blocks, training):
    layer = BigBirdBlockSparseAttention(BigBirdConfig(block_size=size, num_random_blocks=2, **SIZES), seed=0)
    length = size * blocks
    x, real = (3 * torch.randn(2, length, WIDTH)).requires_grad_(), padding("right", [length, length - size - 3]).bool()
    blocked, *masks = BigBirdModel.create_masks_for_block_sparse_attn(real.float(), size)
    with patch.object(layer, "torch_gather_b2", wraps=layer.torch_gather_b2) as gather:
        expected = layer.train(training)(x, *masks, blocked, blocked)[0]
    drawn = gather.call_args.args[1][0]  # (heads, blocks but the first and last, draws)

    # How often each block of queries reads each block of keys. The first and the last are global.
    counts = (fv.Window(1, 1) | fv.Global([0, blocks - 1])).mask(blocks, blocks).repeat(HEADS, 1, 1).float()
    counts[:, 1:-1].scatter_add_(2, drawn, torch.ones(drawn.shape))
    assert drawn.any() == training
    # In eval mode every draw is block 0, and a key that is read n times gains log(n).
    bias = None if training else counts.clamp(min=1).log().repeat_interleave(size, 1).repeat_interleave(size, 2)
    actual = attend([layer.query, layer.key, layer.value], x, fv.Blocks(counts > 0, size), key_mask=real, bias=bias)
    assert_same_layer(actual[real], expected[real], x, layer)


@pytest.mark.pretrained
@pytest.mark.parametrize(("stage", "grid"), [(0, (56, 56)), (2, (14, 21))])
@pytest.mark.parametrize("shift", [0, 3])
def test_swin(stage, grid, shift):
    model = SwinModel.from_pretrained("microsoft/swin-tiny-patch4-window7-224", attn_implementation="eager")
    block = model.encoder.layers[stage].blocks[shift > 0]
    layer, heads = block.attention, block.attention.num_attention_heads
    x = torch.randn(2, grid[0] * grid[1], layer.q_proj.in_features, requires_grad=True)

    # Swin reads its table at i - j, and foveate at j - i.
    table = layer.relative_position_bias.relative_position_bias_table.T.reshape(heads, 13, 13).flip(1, 2)
    projections, bias = [layer.q_proj, layer.k_proj, layer.v_proj], fv.RelativeBias(table, grid)
    middle = x + layer.o_proj(attend(projections, block.layernorm_before(x), fv.Swin(grid, 7, shift), heads, bias=bias))
    assert_same_layer(middle + block.mlp(block.layernorm_after(middle)), block(x, grid)[0], x, block)


@pytest.mark.parametrize("heads", [1, 2, 3, 6, 8, 12, 16, 20, 71, 112])
def test_alibi_has_the_slopes_of_bloom(heads):
    one_step = build_alibi_tensor(torch.ones(1, 2), heads, torch.float64)[:, 0, 1]
    # BLOOM rounds its base to float32, and then raises it to a power of up to `heads`.
    torch.testing.assert_close(fv.ALiBi(heads).slopes, one_step, rtol=(heads + 2) * 2**-23, atol=0)
