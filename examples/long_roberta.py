"""Stretch RoBERTa to 4,096 tokens, as the Longformer paper does: `python examples/long_roberta.py novel.txt`."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoTokenizer

import foveate as fv


def stretch(model: Any, length: int) -> None:
    """Repeat the learned positions, so that neighbours look as they did in training, except across a seam."""
    embeddings = model.roberta.embeddings
    first = embeddings.padding_idx + 1  # RoBERTa counts positions from here
    unused, learned = embeddings.position_embeddings.weight.tensor_split([first])
    table = torch.cat([unused, learned[torch.arange(length) % len(learned)]])
    embeddings.position_embeddings = nn.Embedding.from_pretrained(table, freeze=False, padding_idx=first - 1)
    embeddings.position_ids = torch.arange(len(table))[None]
    embeddings.token_type_ids = torch.zeros_like(embeddings.position_ids)
    model.config.max_position_embeddings = len(table)


@torch.no_grad()
def masked_bits(model: Any, tokenizer: Any, tokens: Tensor, hidden: Tensor, length: int) -> float:
    """The loss of a hidden token in bits, when the text is read `length` tokens at a time, start and end included."""
    start, end, nats = torch.tensor([tokenizer.bos_token_id]), torch.tensor([tokenizer.eos_token_id]), 0.0
    for piece, is_hidden in zip(tokens.split(length - 2), hidden.split(length - 2)):
        ids = torch.cat([start, piece.masked_fill(is_hidden, tokenizer.mask_token_id), end])
        states = model.roberta(ids[None]).last_hidden_state[0, 1:-1][is_hidden]
        nats += nn.functional.cross_entropy(model.lm_head(states), piece[is_hidden], reduction="sum").item()
    return nats / math.log(2) / int(hidden.sum())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--length", type=int, default=4096, help="tokens in a stretched pass")
    parser.add_argument("--passes", type=int, default=3, help="how many such passes of the text to read")
    options = parser.parse_args(arguments)

    tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModelForMaskedLM.from_pretrained(options.model)
    short, long = model.config.max_position_embeddings - 2, options.length
    # RoBERTa never saw lines wrapped for print.
    text = " ".join(options.text.read_text(encoding="utf-8-sig").split())
    tokens = torch.tensor(
        tokenizer.encode(text, add_special_tokens=False, verbose=False)[: options.passes * (long - 2)]
    )
    if len(tokens) < long - 2:
        parser.error(f"{options.text} has {len(tokens):,} tokens, and one pass takes {long - 2:,}")
    # Every row hides the same tokens.
    hidden = torch.rand(len(tokens), generator=torch.Generator().manual_seed(0)) < 0.15
    characters = len(tokenizer.decode(tokens))
    print(f"{len(tokens):,} tokens, {characters:,} characters, {int(hidden.sum()):,} tokens hidden")

    def report(name: str, length: int) -> None:
        bits = masked_bits(model, tokenizer, tokens, hidden, length)
        print(
            f"{name:24} {length:6,} tokens  {bits:.3f} bits a token  {bits * len(tokens) / characters:.3f} a character"
        )

    report("RoBERTa", short)
    stretch(model, long)
    report("stretched, full", long)
    fv.hf.apply(model, fv.longformer(short, [0]))
    report("stretched, longformer", long)


if __name__ == "__main__":
    main()
