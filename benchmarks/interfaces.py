"""Look for the calls where foveate is furthest behind: `python benchmarks/interfaces.py [--seconds N] [CASE ...]`.

A case's number seeds its method, interface, mode, shape, padding or packing, and dtype. Its peer is SDPA: alone,
between the same projections, or in the same transformers model. SDPA gets a pattern's mask outside a model and without
a cache, and is otherwise dense. Results that should agree are checked.
"""

import argparse
import copy
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

import foveate as fv
from foveate.analysis import labels
from foveate.analysis.bench import tables
from foveate.analysis.bench.ladder import GRIDS, Draw, Row, Size
from foveate.analysis.bench.methods import MAKERS
from foveate.analysis.bench.peers import sdpa
from foveate.analysis.bench.race import check_agreement, random_tensors
from foveate.analysis.bench.sweeps import RESIZED
from foveate.analysis.measuring import environment, medians_in_turns, timed, usable_device

DEVICE = usable_device()
KINDS = [name for name in MAKERS if name not in (*RESIZED, "documents")]
LENGTHS = (256, 1024, 4096) if DEVICE.type == "cpu" else (256, 4096, 16384)
SECONDS_TO_TIME, MOST_TURNS, WORST = 0.3, 31, 20

Calls = list[Callable[[], Tensor]]  # foveate's, then its peer's


class Case(NamedTuple):
    row: Row
    interface: str
    mode: str
    dtype: torch.dtype
    key_mask: Tensor | None
    documents: Tensor | None

    def __str__(self) -> str:
        form = ", padded" * (self.key_mask is not None) + ", packed" * (self.documents is not None)
        how = f"{self.interface}, {self.mode}, {str(self.dtype).removeprefix('torch.')}{form}"
        return f"{how}; {tables.shape(self.row.size._asdict())}; {self.row.label}"

    def positions(self) -> Tensor:
        """`(batch or 1, length)`, from the start of each document."""
        index = torch.arange(self.row.size.length, device=DEVICE)[None]
        return index if self.documents is None else index - torch.searchsorted(self.documents, self.documents)

    def masking(self) -> dict[str, object]:
        """For SDPA, made before the clock starts."""
        row, key_mask, documents = self.row, self.key_mask, self.documents
        if self.mode == "decoding":
            return {"attn_mask": None if key_mask is None else key_mask[:, None, None]}
        if row.pattern in (fv.Causal(), fv.Full()) and key_mask is None and documents is None and row.bias is None:
            return {"is_causal": row.pattern.is_causal()}
        i, j = self.positions()[:, None, :, None], self.positions()[:, None, None]
        seen = row.rule(i, j) & (True if key_mask is None else key_mask[:, None, None])
        seen = seen & (True if documents is None else documents[:, None, :, None] == documents[:, None, None])
        heads = torch.arange(row.size.heads, device=DEVICE)[:, None, None]
        return {
            "attn_mask": torch.where(seen, row.pair_bias(heads, i, j) if row.bias else 0, -torch.inf).to(self.dtype)
        }

    def is_exact(self) -> bool:
        """Whether the peer computes the same. BigBird's rule holds only at the full length."""
        if self.mode == "decoding" or self.row.method is not None:
            return False
        if self.interface == "model":
            return self.row.name == "causal-8k"
        return self.row.name != "bigbird" or (self.key_mask is None and self.documents is None)


def draw_case(number: int) -> Case:
    draw = Draw("interfaces", number)
    name, length = draw.choice(KINDS), draw.choice(LENGTHS)
    size = draw.size(Size(draw.choice([1, 2, 4] if length < LENGTHS[-1] else [1, 2]), 4, 4, length, 64))
    row = MAKERS[name](name, DEVICE, number, size.length, size)
    interface = draw.choice(list(INTERFACES) if row.bias is None else ["function"])
    decodes = row.pattern.is_causal() and name not in GRIDS
    mode = draw.choice(["forward", *["backward"] * row.has_gradients, *["decoding"] * decodes])
    if (name, mode) == ("learned-blocks", "decoding"):  # its layout must cover the new tokens
        row = replace(MAKERS[name](name, DEVICE, number, size.length + 2 * MOST_TURNS, size), size=size)
    form = "plain" if name in GRIDS else draw.choice(["plain", "padded", *["packed"] * (mode != "decoding")])
    index, key_mask, documents = torch.arange(size.length, device=DEVICE), None, None
    if form == "padded":
        key_mask = torch.stack([index < draw.randint(size.length // 2, size.length - 1) for _ in range(size.batch)])
        key_mask = key_mask.flip(1) if mode == "decoding" else key_mask
    if form == "packed":
        cuts = [draw.sample(range(1, size.length), draw.vary(6)) for _ in range(size.batch)]
        documents = torch.stack([sum(index >= cut for cut in some) for some in cuts])
    # On most CPUs, PyTorch's own float16 would take minutes at a greater length.
    halves = [torch.bfloat16] + [torch.float16] * (DEVICE.type != "cpu" or length == LENGTHS[0])
    dtype = draw.choice([torch.float32, *halves])
    return Case(row, interface, mode, dtype, key_mask, documents)


def through_function(case: Case) -> Calls:
    row, (q, k, v, _) = case.row, random_tensors(case.row.size, DEVICE, case.dtype)
    peer = partial(sdpa, **case.masking())
    if case.mode != "decoding":
        ours = partial(
            fv.attention, method=row.subject, key_mask=case.key_mask, documents=case.documents, bias=row.bias
        )
        leaves = [x.requires_grad_(case.mode == "backward") for x in (q, k, v)]
        return [trained(case, partial(call, q, k, v), leaves) for call in (ours, peer)]
    cache, new = fv.PagedCache(row.subject), [x[:, :, -1:] for x in (q, k, v)]
    sequences = [cache.add() for _ in q]

    def step(tokens: int | Tensor, *inputs: Tensor) -> Tensor:
        cache.extend(sequences, tokens)
        return cache.attend(*inputs, bias=row.bias)

    step(row.size.length if case.key_mask is None else case.key_mask, q, k, v)
    return [partial(step, 1, *new), partial(on_contiguous, peer, k, v, *new)]


def through_layer(case: Case) -> Calls:
    batch, heads, kv_heads, length, size = case.row.size
    place, attend = {"device": DEVICE, "dtype": case.dtype}, partial(sdpa, **case.masking())
    layer = fv.nn.Attention(heads * size, heads, kv_heads=kv_heads, method=case.row.subject, **place)
    x = torch.randn(batch, length, heads * size, **place)

    def project(x: Tensor) -> list[Tensor]:
        return [part(x).unflatten(2, (-1, size)).transpose(1, 2) for part in (layer.q_proj, layer.k_proj, layer.v_proj)]

    def plain(x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        return layer.o_proj(attend(*project(x)).transpose(1, 2).flatten(2))

    if case.mode != "decoding":
        calls = partial(layer, x, key_mask=case.key_mask, documents=case.documents), partial(plain, x, attend)
        return [trained(case, call, layer.parameters()) for call in calls]
    cache, held, new = layer.new_cache(batch), [part.contiguous() for part in project(x)[1:]], x[:, -1:].clone()
    layer(x, key_mask=case.key_mask, cache=cache)
    return [partial(layer, new, cache=cache), partial(plain, new, partial(on_contiguous, attend, *held))]


def through_model(case: Case) -> Calls:
    """Two layers of Llama, or of BERT where the method is not causal."""
    (batch, heads, kv_heads, length, size), causal = case.row.size, case.row.pattern.is_causal()
    options = {"vocab_size": 256, "num_hidden_layers": 2, "num_attention_heads": heads, "hidden_size": heads * size}
    options |= {"intermediate_size": heads * size, "max_position_embeddings": 2 * length}
    if causal:
        config = transformers.LlamaConfig(num_key_value_heads=kv_heads, **options)
    else:
        config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **options)
    own = transformers.AutoModel.from_config(config, attn_implementation="sdpa", dtype=case.dtype).to(DEVICE)
    models = [fv.hf.apply(copy.deepcopy(own), case.row.subject), own]
    ids = torch.randint(256, (batch, length), device=DEVICE)

    def forward(model: torch.nn.Module) -> Tensor:
        positions = None if case.documents is None else case.positions()
        return model(ids, attention_mask=case.key_mask, position_ids=positions, use_cache=False)[0]

    def generating(model: torch.nn.Module, cache: transformers.Cache) -> Callable[[], Tensor]:
        mask = torch.ones_like(ids) if case.key_mask is None else case.key_mask.long()
        model(ids, attention_mask=mask, past_key_values=cache)

        def step() -> Tensor:
            nonlocal mask
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            return model(ids[:, -1:], attention_mask=mask, past_key_values=cache)[0]

        return step

    for model in models:
        model.train(case.mode == "backward")
    if case.mode != "decoding":
        return [trained(case, partial(forward, model), model.parameters()) for model in models]
    return [generating(models[0], fv.hf.Cache(models[0])), generating(own, transformers.DynamicCache(config=config))]


INTERFACES = {"function": through_function, "layer": through_layer, "model": through_model}


def on_contiguous(
    attend: Callable[..., Tensor], keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    keys[:, :, -1:], values[:, :, -1:] = k, v
    return attend(q, keys, values)


def trained(case: Case, call: Callable[[], Tensor], leaves: Iterable[Tensor]) -> Callable[[], Tensor]:
    """With its backward pass, if the case has one."""

    def step(leaves: list[Tensor]) -> Tensor:
        out = call()
        torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)
        return out.detach()

    return partial(step, list(leaves)) if case.mode == "backward" else call


def race(case: Case) -> list[float]:
    torch.manual_seed(0)
    if case.row.method is not None:
        case.row.method.train(case.mode == "backward")
    with torch.set_grad_enabled(case.mode == "backward"):
        calls = INTERFACES[case.interface](case)
        outs, seconds = zip(*(timed(call, DEVICE) for call in calls))
        if case.is_exact():
            real = slice(None) if case.key_mask is None else case.key_mask
            ours, theirs = ((out.transpose(1, 2) if out.ndim == 4 else out)[real] for out in outs)
            check_agreement([theirs], [ours])
        return medians_in_turns(calls, DEVICE, min(max(3, int(SECONDS_TO_TIME / sum(seconds))), MOST_TURNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=int, help="run these cases, in place of all from --first on")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=180, help="start no case after this long")
    arguments, gaps = parser.parse_args(), []
    print(labels.machine(environment(DEVICE)), "\n  case   slower  foveate ms    peer ms")
    deadline = time.monotonic() + arguments.seconds
    for number in itertools.takewhile(
        lambda _: time.monotonic() < deadline, arguments.cases or itertools.count(arguments.first)
    ):
        case = draw_case(number)
        try:
            ours, theirs = race(case)
        except Exception as error:
            print(f"{number:6}   failed  {case}: {labels.cause(error)}", flush=True)
            continue
        line = f"{number:6} {ours / theirs:7.2f}× {tables.ms(ours):>11} {tables.ms(theirs):>10}  {case}"
        gaps.append((ours / theirs, line))
        print(line, flush=True)
    print(f"\nfoveate is behind in {sum(gap > 1 for gap, _ in gaps)} of {len(gaps)} cases. The worst:")
    print("\n".join(line for _, line in sorted(gaps, reverse=True)[:WORST]))


if __name__ == "__main__":
    main()
