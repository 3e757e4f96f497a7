"""Time `fv.hf.apply(model)` beside transformers' own attention, and print a Markdown table.

python benchmarks/models.py                     # the rows of a GPU if there is one, else the CPU's
python benchmarks/models.py --device cpu decode swin   # those whose names hold one of these words
"""

import argparse
import copy
import gc
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import foveate as fv
from foveate.analysis.measuring import environment, medians_in_turns, timed, usable_device
from foveate.hf.layers import parts

OURS, FLEX, FLASH = "foveate", "flex_attention", "flash_attention_2"
BUDGET, MOST_TURNS = 5.0, 61  # seconds of turns for each row. A first call that takes longer needs no warming up.
CHUNK = 4096  # tokens that fill a cache at a time, and that get logits in training
GENERATED = 16

CHECKPOINTS = {
    "ModernBERT-base": (AutoModel, "answerdotai/ModernBERT-base"),
    "SmolLM2-135M": (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "T5-small": (AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    "Swin-T": (AutoModel, "microsoft/swin-tiny-patch4-window7-224"),
    "ViT-B": (AutoModel, "google/vit-base-patch16-224"),
}
MISTRAL = {
    "hidden_size": 2048, "intermediate_size": 7168, "num_hidden_layers": 16, "num_attention_heads": 16,
    "num_key_value_heads": 4, "sliding_window": 4096, "vocab_size": 32000, "max_position_embeddings": 2**18,
}  # fmt: skip
STEPS = {
    "prefill": "Prefill",
    "encode": "Encoder",
    "image": "One image",
    "decode": "One more token",
    "decode-paged": "The same, `fv.hf.Cache`",
    "generate": f"Generating {GENERATED} tokens",
    "train": "Training step",
}


class Row(NamedTuple):
    model: str
    step: str
    batch: int = 1
    length: int = 0
    peers: tuple[str, ...] = ("sdpa", "eager")

    @property
    def name(self) -> str:
        return f"{self.model}-{self.step}-{self.batch}x{self.length}".lower()


# On long inputs eager attention only loses. FlexAttention has no backward pass on a CPU, and gains only from windows.
CPU_ROWS = [
    Row("ModernBERT-base", "encode", 1, 16),
    Row("ModernBERT-base", "encode", 4, 128),
    Row("ModernBERT-base", "encode", 1, 8192, ("sdpa", FLEX)),
    Row("ModernBERT-base", "train", 1, 2048, ("sdpa",)),
    Row("SmolLM2-135M", "prefill", 1, 16),
    Row("SmolLM2-135M", "prefill", 4, 128),
    Row("SmolLM2-135M", "prefill", 1, 4096, ("sdpa",)),
    *(Row("SmolLM2-135M", x, *size) for size in [(1, 512), (4, 512), (1, 4096)] for x in ("decode", "decode-paged")),
    Row("SmolLM2-135M", "train", 1, 2048, ("sdpa",)),
    Row("T5-small", "encode", 1, 16),
    Row("T5-small", "encode", 4, 128),
    Row("T5-small", "encode", 1, 2048, ("sdpa",)),
    Row("T5-small", "generate", 1, 16),
    Row("Swin-T", "image"),
    Row("ViT-B", "image"),
]
GPU_ROWS = [
    Row("Mistral-1B", step, 1, length, ("sdpa", FLEX, FLASH))
    for length in (32768, 131072)
    for step in ("prefill", "decode", "decode-paged", "train")
]


@lru_cache(maxsize=1)
def loaded(name: str, device: torch.device) -> nn.Module:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    if name in CHECKPOINTS:
        kind, checkpoint = CHECKPOINTS[name]
        return kind.from_pretrained(checkpoint, dtype=dtype).to(device)
    with device:
        model = AutoModelForCausalLM.from_config(transformers.MistralConfig(**MISTRAL), dtype=dtype)
    model.gradient_checkpointing_enable()  # or no implementation could train at these lengths
    return model


def variant(row: Row, device: torch.device, implementation: str) -> nn.Module:
    """A copy that shares the weights."""
    own = loaded(row.model, device)
    model = copy.deepcopy(own, {id(x): x for x in own.parameters()}).train(row.step == "train")
    if implementation == OURS:
        return fv.hf.apply(model)
    # transformers would look for a stand-in on the network.
    if implementation == FLASH and not transformers.utils.is_flash_attn_2_available():
        raise ImportError("flash-attn is not installed")
    for part in parts(model):
        part.set_attn_implementation(implementation)
    return model


def inputs_of(row: Row, model: nn.Module) -> dict[str, Tensor]:
    """Random, with each sequence an eighth shorter than the one before."""
    torch.manual_seed(0)
    if row.step == "image":
        return {"pixel_values": torch.randn(row.batch, 3, 224, 224).to(model.device, model.dtype)}
    real = torch.arange(row.length) >= torch.arange(row.batch)[:, None] * (row.length // 8)
    ids = torch.randint(model.config.vocab_size // 2, (row.batch, row.length)) + model.config.vocab_size // 4
    return {"input_ids": ids.to(model.device), "attention_mask": real.to(model.device, torch.long)}


def filled(model: nn.Module, cache: transformers.Cache, inputs: dict[str, Tensor]) -> transformers.Cache:
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    for start in range(0, ids.shape[1], CHUNK):
        model(ids[:, start : start + CHUNK], mask[:, : start + CHUNK], past_key_values=cache, logits_to_keep=1)
    return cache


@lru_cache(maxsize=1)
def dynamic_cache(row: Row, device: torch.device) -> transformers.Cache:
    """Filled once for all implementations."""
    model = variant(row, device, OURS)
    return filled(model, transformers.DynamicCache(config=model.config), inputs_of(row, model))


def call_for(row: Row, device: torch.device, implementation: str) -> Callable[[], Tensor]:
    """It returns the last token's result."""
    model = variant(row, device, implementation)
    inputs = inputs_of(row, model)
    if row.step == "generate":
        return lambda: model.generate(**inputs, min_new_tokens=GENERATED, max_new_tokens=GENERATED)[:, -1]
    if row.step == "train":
        return partial(
            training_step,
            model,
            inputs | ({"logits_to_keep": CHUNK, "use_cache": False} if model.can_generate() else {}),
        )
    if not row.step.startswith("decode"):
        inputs |= {"logits_to_keep": 1} if row.step == "prefill" else {}
        body = model.encoder if model.config.is_encoder_decoder else model
        return lambda: body(**inputs)[0][:, -1]
    if implementation == OURS and row.step == "decode-paged":
        cache = filled(model, fv.hf.Cache(model), inputs)
    else:
        cache = copy.deepcopy(dynamic_cache(row._replace(step="decode"), device))

    def step() -> Tensor:
        inputs["attention_mask"] = nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        return model(inputs["input_ids"][:, -1:], inputs["attention_mask"], past_key_values=cache).logits[:, -1]

    return step


def training_step(model: nn.Module, inputs: dict[str, object]) -> Tensor:
    """Forward and backward. An optimiser would add the same to all."""
    model.zero_grad()
    out = model(**inputs)[0]
    out.float().logsumexp(2).mean().backward()
    return out[:, -1].detach()


def race(row: Row, device: torch.device) -> dict[str, float | str]:
    """Each implementation's seconds, or why it has none."""
    found, calls, expected = {}, {}, None
    for name in (OURS, *row.peers):
        try:
            call = call_for(row, device, name)
            result, found[name] = timed(call, device)
            if name == FLEX or device.type == "cuda":  # that call compiled
                found[name] = timed(call, device)[1]
        except torch.OutOfMemoryError:
            found[name] = "out of memory"
        except Exception as error:
            if name == OURS:
                raise
            found[name] = "not installed" if isinstance(error, ImportError) else "cannot run"
            print(f"{row.name}, {name}: {str(error)[:200]}", file=sys.stderr)
        else:
            result = result.to(torch.float32, copy=True)
            expected = result if expected is None else expected
            if (result - expected).norm() <= (0.1 if device.type == "cuda" else 1e-3) * expected.norm():
                calls[name] = call
            else:
                found[name] = "another result"
        gc.collect()
        torch.cuda.empty_cache()
    seconds = [found[name] for name in calls]
    if seconds and min(seconds) < BUDGET:
        turns = max(3, min(int(BUDGET / sum(seconds)), MOST_TURNS))
        found.update(zip(calls, medians_in_turns(list(calls.values()), device, turns)))
    return found


def table(rows: Sequence[Row], device: torch.device) -> Iterator[str]:
    """Line by line. The speed-up is over the fastest peer."""
    names = [*dict.fromkeys(peer for row in rows for peer in row.peers), OURS]
    yield f"| Model | Step | Tokens | {' | '.join(f'{name}, ms' for name in names)} | Speed-up |"
    yield "|---|---|---|" + "--:|" * (len(names) + 1)
    for row, before in zip(rows, [None, *rows]):
        with torch.set_grad_enabled(row.step == "train"):
            found = race(row, device)
        cells = [x if isinstance(x := found.get(name, ""), str) else f"{x * 1e3:,.{int(x < 0.1)}f}" for name in names]
        peers = [x for name in row.peers if not isinstance(x := found[name], str)]
        ratio = f"{min(peers) / found[OURS]:.2f}×" if peers and not isinstance(found[OURS], str) else ""
        model = "" if before and before.model == row.model else row.model
        tokens = f"{row.batch} × {row.length:,}" if row.length else ""
        yield f"| {' | '.join([model, STEPS[row.step], tokens, *cells, ratio])} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="parts of rows' names, such as smollm2-135m-decode-4x512")
    parser.add_argument("--device", type=usable_device, default=usable_device())
    options = parser.parse_args(arguments)
    offered = GPU_ROWS if options.device.type == "cuda" else CPU_ROWS
    if unknown := [word for word in options.words if not any(word.lower() in row.name for row in offered)]:
        parser.error(f"no row's name holds {unknown[0]!r}: they are {', '.join(row.name for row in offered)}")
    warnings.filterwarnings("ignore", ".*`past_key_values` is deprecated")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(environment(options.device), file=sys.stderr)
    rows = [row for row in offered if any(word.lower() in row.name for word in options.words or [""])]
    for line in table(rows, options.device):
        print(line, flush=True)


if __name__ == "__main__":
    main()
