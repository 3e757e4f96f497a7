"""The cache as its users see it: sequences that join, grow, fork, roll back and leave."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from foveate import engine
from foveate.biases import ALiBi, RelativeBias
from foveate.cache import single
from foveate.cache.decoders import Decoder, PatternDecoder, decoder_for
from foveate.cache.memory import Memory
from foveate.cache.pool import Pool
from foveate.cache.reading import Reading
from foveate.cache.step import YOUNG, Buffers, Found, Known, Step
from foveate.cache.table import Sequence, pages_for
from foveate.engine.arguments import LONGEST, checked_inputs, checked_scoring
from foveate.engine.biasing import checked_values
from foveate.engine.passes import with_dense_features
from foveate.kernels.paging import MOST_QUERIES, PAGE
from foveate.kernels.scoring import Bias
from foveate.methods.base import Call, Method, checked_method, only_real
from foveate.patterns import Causal, Pattern
from foveate.patterns.base import whole_number
from foveate.planning import Packing

Choice = Pattern | Method | Decoder | None
DTYPES = {name: getattr(torch, name) for name in ("int8", "float16", "bfloat16", "float32")}
_CAUSAL = Causal()


class PagedCache:
    """Keys and values in pages of 64 tokens, which forks share, and which leave once no later query can see them.

    Args:
        method: A causal method, or a pattern, which is intersected with `Causal()`. A list has one for each layer, and
            a page then stays while any of them needs it.
        layers: How many layers share the page tables, unless `method` is a list.
        dtype: What keys and values are stored in: `"int8"`, a float dtype, or by default their own.
        pages: The size of each layer's pool. By default it grows and shrinks with the sequences.
        margin: A sequence can always roll back to this many tokens before the longest that it has been.
    """

    def __init__(
        self,
        method: Choice | list[Choice] = None,
        *,
        layers: int | None = None,
        dtype: str | torch.dtype | None = None,
        pages: int | None = None,
        margin: int = 32,
    ) -> None:
        count = None if layers is None else whole_number(layers, "layers", 1)
        if isinstance(method, list | tuple):
            self._decoders = list(map(_decoder, method))
        else:
            self._decoders = [_decoder(method)] * (count or 1)
        if not self._decoders or count not in (None, len(self._decoders)):
            raise ValueError(
                f"a cache of {layers or 'some'} layers cannot take a list of {len(self._decoders)} methods"
            )
        if dtype is not None and (dtype := DTYPES.get(name := str(dtype).removeprefix("torch."))) is None:
            raise ValueError(f"a cache's dtype must be one of {', '.join(DTYPES)}, not {name!r}")
        self._memory = Memory(None if pages is None else whole_number(pages, "pages", 1), dtype)
        # The kernels read a short step's own tokens from their pages, so those must all be kept.
        self.margin = max(whole_number(margin, "margin", 0), MOST_QUERIES)
        self._sequences: dict[int, Sequence] = {}
        self._buffers: dict[tuple[int, int], Buffers] = {}
        self.step: Step | None = None  # the one in progress
        self._known: Known | None = None  # of the latest step, which other caches may be about to take too
        self._next_name, self._distinct = 0, list(dict.fromkeys(self._decoders))

    @property
    def nbytes(self) -> int:
        """The memory that it holds: the pools with their free pages, and the states of linear methods."""
        states = [
            x for x in tree_leaves([sequence.states for sequence in self._sequences.values()]) if torch.is_tensor(x)
        ]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in states}
        return sum(pool.nbytes for pool in self._memory.pools.values()) + sum(storages.values())

    @property
    def used_pages(self) -> int:
        return self._memory.table.used

    def length(self, sequence: int) -> int:
        """The real tokens that a sequence has seen, kept or not."""
        return self._find(sequence).length

    def add(self) -> int:
        """Start an empty sequence, and give its name."""
        return self._name(Sequence())

    def fork(self, sequence: int) -> int:
        """Start a copy of a sequence. They share their pages, until one writes to a page."""
        self._abandon_step()
        source = self._find(sequence)
        self._memory.table.share(source.pages.values())
        return self._name(replace(source, pages=dict(source.pages), states=dict(source.states)))

    def free(self, sequence: int) -> None:
        self._abandon_step()
        self._memory.table.release(found := self._find(sequence), found.pages)
        del self._sequences[sequence]
        if not self._sequences and not self._memory.is_fixed:
            self._memory.repack({})

    def roll_back(self, sequence: int, tokens: int) -> None:
        """Forget a sequence's last tokens. If the tokens before them need what has been evicted, this raises."""
        self._abandon_step()
        found, length = self._find(sequence), self.check_roll_back(sequence, tokens)
        found.length, found.states = length, found.states if length else {}
        self._cut(found)

    def check_roll_back(self, sequence: int, tokens: int) -> int:
        """The length that `roll_back` would leave, or its error."""
        found = self._find(sequence)
        if (length := found.length - whole_number(tokens, "tokens", 0)) < 0:
            raise ValueError(f"sequence {sequence} has {found.length} tokens, so it cannot roll back {tokens}")
        # Nothing within the margin has gone, unless an earlier roll back has used that up.
        edges = [-1, *(number for number in found.pages if number * PAGE < length), pages_for(length)]
        gaps = [range(left + 1, right) for left, right in pairwise(edges) if left + 1 < right]
        is_whole = not any(self._needs(length, gap) and self._needed(gap, length) for gap in gaps)
        if length and not (is_whole and all(x.can_return_to(found, n, length) for n, x in enumerate(self._decoders))):
            raise ValueError(
                f"sequence {sequence} cannot roll back {tokens} tokens, since position {length} needs tokens that have "
                f"been evicted: the cache's margin is {self.margin}"
            )
        return length

    def extend(self, sequences: Iterable[int], tokens: int | Tensor = 1) -> None:
        """Begin a step, which `attend` then runs once for each layer. Unless all layers run, it leaves no trace.

        Args:
            sequences: One for each row of the step's batch.
            tokens: How many each gets, or a `(batch, length)` mask in which True marks a real one.
        """
        self._abandon_step()
        if isinstance(sequences, int):
            raise TypeError(f"a step takes a list of sequences, such as [{sequences}]")
        found, (length, real) = [self._find(int(name)) for name in sequences], _checked_tokens(tokens)
        if not found or len(set(found)) < len(found) or (real is not None and len(real) != len(found)):
            raise ValueError("a step takes one or more different sequences, and a row of its mask for each")
        step = Step(found, length, None if real is None or real.all() else real, self.margin)
        opened = {}
        for sequence, count in zip(found, step.counts):
            if (stop := sequence.length + count) > LONGEST:
                raise ValueError(f"a sequence may have {LONGEST:,} tokens, not {stop:,}")
            if count:
                # A page that is needed now was needed before, so only the new ones can be missing.
                opened[sequence] = self._needed(range(pages_for(sequence.length), pages_for(stop)), stop - self.margin)
        self._memory.prepare(opened, self._spares)
        self.step = step

    @contextmanager
    def static_step(self, sequences: Iterable[int], tokens: int = 1) -> Iterator[None]:
        """A step whose indices lie where those of the last such step did, for a CUDA graph to replay.

        Run the layers once within one, to warm up. Within the next, capture them and replay, and from then on replay.
        The step counts when the block ends without an error. It takes patterns, a fixed pool, and up to 16 tokens.
        """
        if not self._memory.is_fixed or not all(type(one) is PatternDecoder for one in self._decoders):
            raise ValueError("a static step needs a cache with a fixed number of pages, whose methods are patterns")
        if whole_number(tokens, "a step's tokens", 1) > MOST_QUERIES:
            raise ValueError(f"a static step takes up to {MOST_QUERIES} tokens, not {tokens}")
        self.extend(sequences, tokens)
        step = self.step
        assert step is not None
        if self._memory.dtype == torch.int8 and min(step.starts) <= YOUNG:
            raise ValueError(
                f"int8 finds its scales in a sequence's first {YOUNG + 1} tokens: take ordinary steps for those"
            )
        step.make_static(self._buffers.setdefault((len(step.sequences), tokens), {}), len(self._memory.table.taken))
        yield
        if self.step is step:
            self._finish_step(step)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: int = 0,
        *,
        bias: ALiBi | RelativeBias | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        """Store a layer's keys and values for the step's tokens, and attend. The arguments are `fv.attention`'s."""
        q, k, v = checked_inputs(q, k, v)
        options = {"bias": bias, "scale": scale, "softcap": softcap, "sink_logits": sink_logits}
        self._decoders[self._checked_layer(layer)].check_options([x for x in options if options[x] is not None])
        scoring = checked_scoring(q, scale, softcap, sink_logits, 0)
        if bias is not None:
            scoring = scoring._replace(bias=_checked_bias(bias, q))
        return self.run(Call(q, k, v, Packing(), scoring, _CAUSAL), layer, getattr(bias, "offset", 0))

    def run(self, call: Call, layer: int, offset: int = 0) -> Tensor:
        """`attend` on checked arguments. A bias is slopes or a table with no codes, and `offset` is the table's."""
        (step, pool), decoder = self._layer_for(call, layer), self._decoders[layer]
        trains, out = torch.is_grad_enabled() and engine.needs_gradients(*call[:3], call.scoring), None
        if type(decoder) is PatternDecoder and not trains:
            out = single.attend(call, step, decoder.method, pool.pages)
        if out is None:
            out, _ = self._run(Reading(call, step, layer, pool, offset), decoder.attend)
        self._finish_layer(step, layer)
        return _NoGradient.apply(out, *call[:3], *call.scoring.tensors()[:2]) if trains else out

    def store(self, call: Call, layer: int) -> None:
        """The same, for tokens whose outputs nobody needs."""
        step, pool = self._layer_for(call, layer)
        self._run(Reading(call, step, layer, pool), self._decoders[layer].follow)
        self._finish_layer(step, layer)

    def _run(self, reading: Reading, action: Callable[[Reading], Found]) -> Found:
        call, step, _, pool, _ = reading
        (q, k, v), device = map(with_dense_features, call[:3]), call.q.device
        key_mask = None if step.real is None else step.key_mask(device)
        with torch.set_grad_enabled(False), torch._C._DisableAutocast():
            if self._memory.dtype == torch.int8 and step.young:
                places = [step.sequences[row].pages[0] for row in step.young]
                pool.recalibrate(only_real(k, key_mask)[step.young], places)
            pool.write(k, v, step.writes(device))
            return action(Reading(Call(q, k, v, Packing(key_mask), *call[4:]), *reading[1:]))

    def _finish_layer(self, step: Step, layer: int) -> None:
        step.done.add(layer)
        if len(step.done) == len(self._decoders) and not step.is_static:
            self._finish_step(step)

    def _layer_for(self, call: Call, layer: int) -> tuple[Step, Pool]:
        step, (batch, _, q_len, _), kv_len = self.step, call.q.shape, call.k.shape[2]
        if step is None or layer in step.done:
            raise ValueError(f"layer {layer} has no step to run: call extend first, and change no sequence meanwhile")
        if (batch, q_len, kv_len) != (len(step.sequences), step.length, step.length):
            raise ValueError(
                f"the step has {step.length} tokens for each of {len(step.sequences)} sequences, "
                f"but q is {tuple(call.q.shape)} and k {tuple(call.k.shape)}"
            )
        return step, self._memory.pool(layer, call.k, call.v)

    def _finish_step(self, step: Step) -> None:
        self.step, self._known, has_evicted = None, step.known if step.is_short else None, False
        for sequence, count, states in zip(step.sequences, step.counts, step.states):
            has_new_page = pages_for(sequence.length) < pages_for(sequence.length + count)
            sequence.length += count
            sequence.states.update(states)
            # Only a new page needs the room, so the others are looked at once in a page.
            if has_new_page:
                kept = set(self._needed(sequence.pages, sequence.length - self.margin))
                self._memory.table.release(sequence, sequence.pages.keys() - kept)
                has_evicted |= len(kept) * PAGE < sequence.length
        table = self._memory.table
        is_loose = (has_evicted and not step.is_short) or 2 * table.free > len(table.taken) + 2 * len(self._sequences)
        if is_loose and not self._memory.is_fixed:
            self._memory.repack(self._spares())

    def _abandon_step(self) -> None:
        self._known = None
        if self.step is not None:
            for sequence in self.step.sequences:
                self._cut(sequence)
            self.step = None

    def _cut(self, sequence: Sequence) -> None:
        """Release the pages past its end."""
        past = takewhile(lambda number: number * PAGE >= sequence.length, reversed(sequence.pages))
        self._memory.table.release(sequence, past)

    def _needed(self, numbers: Iterable[int], query: int) -> list[int]:
        """Those of a sequence's pages that matter from a position on."""
        return [number for number in numbers if self._needs(query, range(number, number + 1))]

    def _needs(self, query: int, pages: range) -> bool:
        return any(one.needs(max(query, 0), pages.start * PAGE, pages.stop * PAGE) for one in self._distinct)

    def _spares(self) -> dict[Sequence, int]:
        """Room for the most that each sequence holds while it opens another page.

        So a window never moves again, and dense attention copies its pages once in a page of steps.
        """
        spares = {}
        for sequence in self._sequences.values():
            last = (sequence.length - 1) // PAGE
            near = {max(number - back, 0) for number in (*sequence.pages, last) for back in (0, 1)}
            most = len(self._needed(near, last * PAGE + 1 - self.margin)) + 1
            spares[sequence] = max(most - len(sequence.pages), 1)
        return spares

    def _name(self, sequence: Sequence) -> int:
        self._sequences[self._next_name] = sequence
        self._next_name += 1
        return self._next_name - 1

    def _find(self, name: int) -> Sequence:
        if name not in self._sequences:
            raise ValueError(f"the cache has no sequence {name!r}: add() and fork() give names, and free() ends them")
        return self._sequences[name]

    def _checked_layer(self, layer: int) -> int:
        if whole_number(layer, "layer", 0) >= len(self._decoders):
            raise ValueError(f"the cache has {len(self._decoders)} layers, so there is no layer {layer}")
        return layer


class _NoGradient(torch.autograd.Function):
    """A forward pass need not be under `no_grad`, but a backward pass must not pass for right."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> None:
        raise RuntimeError("attention against a cache has no gradients: train without the cache")


def _decoder(method: Choice) -> Decoder:
    return method if isinstance(method, Decoder) else decoder_for(checked_method(method))


def _checked_bias(bias: ALiBi | RelativeBias, q: Tensor) -> Bias:
    if not isinstance(bias, ALiBi | RelativeBias):
        raise TypeError(f"a cache's bias must be fv.ALiBi or fv.RelativeBias, not {type(bias).__name__}")
    if isinstance(bias, RelativeBias) and bias.grid is not None:
        raise ValueError(f"{bias!r} has a grid, which goes by a call's slots, so a cache cannot follow it")
    return Bias(checked_values(bias, q).contiguous())


def _checked_tokens(tokens: int | Tensor) -> tuple[int, Tensor | None]:
    if not isinstance(tokens, Tensor) or tokens.ndim == 0:
        return whole_number(tokens, "a step's tokens", 1), None
    mask = tokens.cpu()
    if mask.ndim != 2 or not mask.shape[1] or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"a step's mask must be (batch, length) bools, or 0 and 1, not {mask.dtype} {tuple(mask.shape)}"
        )
    return mask.shape[1], mask != 0
