"""A layer on foveate beside transformers' Longformer and BigBird, on the CPU: `python benchmarks/originals.py`.

transformers' BigBird fills in a dense matrix of weights, so it needs 15 GiB of memory at 16,384 tokens.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BigBirdConfig, BigBirdModel, LongformerConfig
from transformers.models.big_bird.modeling_big_bird import BigBirdBlockSparseAttention
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

import foveate as fv
from foveate.analysis.measuring import environment, median_seconds, peak_bytes

CPU, WIDTH, HEADS = torch.device("cpu"), 768, 12
Layer = Callable[[Tensor], Tensor]


def attend(projections: list[nn.Module], x: Tensor, context: Tensor, method: fv.Pattern | None = None) -> Tensor:
    q, k, v = (
        project(given).unflatten(2, (HEADS, -1)).transpose(1, 2)
        for project, given in zip(projections, (x, context, context))
    )
    return fv.attention(q, k, v, method).transpose(1, 2).flatten(2)


def longformer(length: int) -> tuple[nn.Module, Layer, Layer]:
    """A window of 512, and one global token with projections of its own."""
    layer: Any = LongformerSelfAttention(LongformerConfig(attention_window=[512], attention_probs_dropout_prob=0.0), 0)
    is_global = torch.arange(length)[None] == 0

    def ours(x: Tensor) -> Tensor:
        first = attend([layer.query_global, layer.key_global, layer.value_global], x[:, :1], x)
        rest = attend([layer.query, layer.key, layer.value], x, x, fv.longformer(512, [0]))
        return torch.cat([first, rest[:, 1:]], 1)

    return layer, lambda x: layer(x, is_global.float(), torch.zeros_like(is_global), is_global, True)[0], ours


def bigbird(length: int) -> tuple[nn.Module, Layer, Layer]:
    """Blocks of 64: two global, three in the window and three random. In eval mode transformers skips the draw."""
    layer: Any = BigBirdBlockSparseAttention(BigBirdConfig(max_position_embeddings=length), seed=0).eval()
    blocked, *masks = BigBirdModel.create_masks_for_block_sparse_attn(torch.ones(1, length), 64)
    projections = [layer.query, layer.key, layer.value]
    return layer, lambda x: layer(x, *masks, blocked, blocked)[0], lambda x: attend(projections, x, x, fv.bigbird())


def step(layer: nn.Module, run: Layer, x: Tensor, trains: bool) -> None:
    with torch.set_grad_enabled(trains):
        out = run(x)
        if trains:
            torch.autograd.grad(out, [x, *layer.parameters()], x.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384, help="a multiple of 512")
    parser.add_argument("--only", choices=["longformer", "bigbird"])
    parser.add_argument("--backward", action="store_true", help="run the backward pass too")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(environment(CPU))
    x = torch.randn(1, options.tokens, WIDTH, requires_grad=True)
    for build in [build for build in (longformer, bigbird) if options.only in (None, build.__name__)]:
        layer, *runs = build(options.tokens)
        calls = [partial(step, layer, run, x, options.backward) for run in runs]
        # Measuring the memory warms up as well.
        own_size, size = (peak_bytes(call, CPU) / 2**20 for call in calls)
        own_time, time = (median_seconds(call, CPU, repeats=options.repeats) for call in calls)
        print(
            f"{build.__name__:10}  transformers {own_time:5.2f} s {own_size:6,.0f} MiB  foveate {time:5.2f} s "
            f"{size:4,.0f} MiB  {own_time / time:.1f}× as fast, in {size / own_size:.3f} of the memory"
        )


if __name__ == "__main__":
    main()
