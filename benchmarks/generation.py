"""SmolLM2's decoding speed, cache size and loss on the CPU: `python benchmarks/generation.py novel.txt`."""

import argparse
import copy
import statistics
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import foveate as fv
from foveate.analysis.measuring import medians_in_turns, timed
from foveate.hf.decoding import Resumed, Taped
from foveate.hf.watching import around_attention

NAME, CPU = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.device("cpu")
STREAMING = fv.Sinks(4) | fv.Window(1023, 0)
CHUNK, STEPS, SCORED = 512, 32, 256


def switched(own: nn.Module, method: fv.Pattern | None = None) -> nn.Module:
    """A copy that shares the weights."""
    return fv.hf.apply(copy.deepcopy(own, {id(x): x for x in own.parameters()}), method)


def log_shares(model: nn.Module, cache: transformers.Cache, ids: Tensor) -> Tensor:
    return model(ids[None], past_key_values=cache).logits[0].log_softmax(1)


def speed_and_int8(own: nn.Module, ids: Tensor) -> None:
    """One pass supplies every cache with its keys. The times do not depend on their values."""
    tape, context = [], len(ids) - STEPS
    with around_attention(lambda call: tape.append(Taped.of(call)) or call()):
        own.model(ids[None, :context], use_cache=False)
    dense = switched(own)
    models = {"transformers' cache": own, "fv.hf.Cache": dense, "4 sinks, window of 1,024": switched(own, STREAMING)}
    runs = [Resumed(model, tape, context) for model in models.values()]
    times = medians_in_turns([partial(run.step, ids[context]) for run in runs], CPU, STEPS)
    for name, run, seconds in zip(models, runs, times):
        print(f"{name:26} {seconds * 1e3:6.1f} ms  {times[0] / seconds:.2f}×  {run.nbytes / 2**20:6.1f} MiB")

    runs = [Resumed(dense, tape, context - SCORED, dtype) for dtype in (None, "bfloat16", "int8")]
    exact, *stored = (
        torch.cat([run.step(few).logits[0] for few in ids[context - SCORED : context].split(16)]).log_softmax(1)
        for run in runs
    )
    half, small = ((exact.exp() * (exact - x)).sum(1).mean() for x in stored)
    print(
        f"int8 holds {runs[2].nbytes / runs[1].nbytes:.3f} of bfloat16's bytes; kl {small:.5f}, and {half:.5f} for it"
    )


def along_the_text(model: nn.Module, ids: Tensor, positions: str) -> None:
    """At each doubling of the length: the loss since the last, and the time and bytes of the last few steps."""
    cache, losses, start, stop = fv.hf.Cache(model, positions=positions), [], 0, 2048
    while stop < len(ids):
        for chunk in torch.arange(start, stop - STEPS).split(CHUNK):
            losses.append(-log_shares(model, cache, ids[chunk]).gather(1, ids[chunk + 1, None]))
        times = [timed(partial(log_shares, model, cache, token), CPU)[1] for token in ids[stop - STEPS : stop, None]]
        print(
            f"{positions} positions, to {stop:6,}: loss {torch.cat(losses).mean():.3f}  "
            f"{statistics.median(times) * 1e3:6.1f} ms  {cache.nbytes / 2**20:6.1f} MiB",
            flush=True,
        )
        losses, start, stop = [], stop, 2 * stop


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("novel", type=Path)
    parser.add_argument("--context", type=int, default=8000, help="for the speeds and int8")
    parser.add_argument("--tokens", type=int, default=32768, help="to read with cache positions; half with the text's")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    own = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="sdpa")
    text = options.novel.read_text(encoding="utf-8-sig")
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"])
    if len(ids) <= (needed := max(options.tokens, options.context + STEPS)):
        parser.error(f"{options.novel} has {len(ids):,} tokens, and needs more than {needed:,}")
    speed_and_int8(own, ids[: options.context + STEPS])
    along_the_text(switched(own, STREAMING), ids[: options.tokens + 1], "cache")
    along_the_text(switched(own, STREAMING), ids[: options.tokens // 2 + 1], "text")


if __name__ == "__main__":
    main()
