"""Time `fv.hf.apply(model)` beside transformers' SDPA on the CPU: `python benchmarks/models.py`."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import transformers

import foveate as fv
from foveate.analysis.measuring import medians_in_turns

LENGTHS = {"answerdotai/ModernBERT-base": 8192, "google-t5/t5-small": 2048, "HuggingFaceTB/SmolLM2-135M-Instruct": 4096}
IMAGE_MODELS = "microsoft/swin-tiny-patch4-window7-224", "google/vit-base-patch16-224"


def both(name: str) -> list[torch.nn.Module]:
    own = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    own = own.encoder if own.config.is_encoder_decoder else own
    switched = fv.hf.apply(copy.deepcopy(own))
    switched.load_state_dict(own.state_dict(), assign=True)
    return [own, switched]


def inputs(batch: int, length: int) -> dict[str, torch.Tensor]:
    """Random tokens, with each sequence an eighth shorter than the one before."""
    real = torch.arange(length) >= torch.arange(batch)[:, None] * (length // 8)
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": real.long()}


def generating(model: torch.nn.Module, prompt: dict[str, torch.Tensor]) -> Callable[[], None]:
    cache, mask = model(**prompt, use_cache=True).past_key_values, prompt["attention_mask"]

    def step() -> None:
        nonlocal mask
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        model(prompt["input_ids"][:, -1:], attention_mask=mask, past_key_values=cache)

    return step


def race(label: str, calls: list[Callable[[], object]], turns: int) -> None:
    own, switched = medians_in_turns(calls, torch.device("cpu"), turns)
    print(f"{label:44} SDPA {own * 1e3:8,.0f} ms   foveate {switched * 1e3:8,.0f} ms   {own / switched:.2f}×")


@torch.inference_mode()
def main() -> None:
    for name in IMAGE_MODELS:
        race(name.partition("/")[2], [partial(model, torch.randn(1, 3, 224, 224)) for model in both(name)], 21)
    for name, longest in LENGTHS.items():
        models = both(name)
        for batch, length in [(1, 16), (4, 128), (1, longest)]:
            calls = [partial(model, **inputs(batch, length)) for model in models]
            race(f"{name.partition('/')[2]}, {batch} × {length:,}", calls, 3 if length > 1000 else 15)
    for batch in (1, 4):
        prompt = inputs(batch, 512)
        race(f"  one token after {batch} × 512", [generating(model, prompt) for model in models], 41)


if __name__ == "__main__":
    main()
