"""The cache as its users see it: sequences that join, grow, fork, roll back and leave."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from foveate import engine
from foveate.cache.decoders import Decoder, decoder_for
from foveate.cache.pool import Pool, form_of
from foveate.cache.reading import Reading
from foveate.cache.step import Step
from foveate.cache.table import PoolFull, Sequence, Table
from foveate.engine.arguments import LONGEST, checked_inputs, checked_scoring
from foveate.engine.passes import with_dense_features
from foveate.kernels.paging import MOST_QUERIES, PAGE
from foveate.methods.base import Call, Method, checked_method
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
        self._dtype, self._is_fixed = dtype, pages is not None
        # The kernels read a short step's own tokens from their pages, so those must all be kept.
        self.margin = max(whole_number(margin, "margin", 0), MOST_QUERIES)
        self._table = Table(0 if pages is None else whole_number(pages, "pages", 1))
        self._sequences: dict[int, Sequence] = {}
        self._pools: dict[int, Pool] = {}
        self._step: Step | None = None
        self._next_name = 0

    @property
    def nbytes(self) -> int:
        """The memory that it holds: the pools with their free pages, and the states of linear methods."""
        states = [
            x for x in tree_leaves([sequence.states for sequence in self._sequences.values()]) if torch.is_tensor(x)
        ]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in states}
        return sum(pool.nbytes for pool in self._pools.values()) + sum(storages.values())

    @property
    def used_pages(self) -> int:
        return len(self._table.taken) - self._table.free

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
        self._table.share(source.pages.values())
        return self._name(replace(source, pages=dict(source.pages), states=dict(source.states)))

    def free(self, sequence: int) -> None:
        self._abandon_step()
        self._table.release(found := self._find(sequence), found.pages)
        del self._sequences[sequence]

    def roll_back(self, sequence: int, tokens: int) -> None:
        """Forget a sequence's last tokens. If the tokens before them need what has been evicted, this raises."""
        self._abandon_step()
        found, length = self._find(sequence), self.check_roll_back(sequence, tokens)
        self._table.release(found, [number for number in found.pages if number * PAGE >= length])
        found.length, found.states = length, found.states if length else {}

    def check_roll_back(self, sequence: int, tokens: int) -> int:
        """The length that `roll_back` would leave, or its error."""
        found = self._find(sequence)
        if (length := found.length - whole_number(tokens, "tokens", 0)) < 0:
            raise ValueError(f"sequence {sequence} has {found.length} tokens, so it cannot roll back {tokens}")
        # Nothing within the margin has gone, unless an earlier roll back has used that up.
        is_whole = not self._needed((x for x in range(-(-length // PAGE)) if x not in found.pages), length)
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
        found, (length, real) = [self._find(name) for name in sequences], _checked_tokens(tokens)
        if not found or len(set(found)) < len(found) or (real is not None and len(real) != len(found)):
            raise ValueError("a step takes one or more different sequences, and a row of its mask for each")
        stops = [
            x.length + count for x, count in zip(found, [length] * len(found) if real is None else real.sum(1).tolist())
        ]
        if max(stops) > LONGEST:
            raise ValueError(f"a sequence may have {LONGEST:,} tokens, not {max(stops):,}")
        # A page that is needed now was needed before, so only the new ones can be missing.
        opened = [
            self._needed(range(-(-x.length // PAGE), -(-stop // PAGE)), stop - self.margin)
            for x, stop in zip(found, stops)
        ]
        sharers = self._sharers([x for x, stop in zip(found, stops) if x.length < stop])
        self._make_room({x: len(numbers) + (x in sharers) for x, numbers in zip(found, opened)})
        self._copy_last_pages(sharers)
        for sequence, numbers in zip(found, opened):
            self._table.give(sequence, numbers)
        self._step = Step(found, length, None if real is None or real.all() else real, opened)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: int = 0,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        """Store a layer's keys and values for the step's tokens, and attend. The arguments are `fv.attention`'s."""
        q, k, v = checked_inputs(q, k, v)
        if isinstance(method := self._decoders[self._checked_layer(layer)].method, Method):
            options = {"scale": scale, "softcap": softcap, "sink_logits": sink_logits}
            method.check_options([name for name, value in options.items() if value is not None])
        return self.run(Call(q, k, v, Packing(), checked_scoring(q, scale, softcap, sink_logits, 0), _CAUSAL), layer)

    def run(self, call: Call, layer: int) -> Tensor:
        """`attend` on checked arguments."""
        (step, pool), (q, k, v) = self._layer_for(call, layer), map(with_dense_features, call[:3])
        with torch.no_grad(), torch._C._DisableAutocast():
            pool.write(k, v, step.writes(q.device))
            own = call._replace(q=q, k=k, v=v, packing=Packing(step.key_mask(q.device)))
            out, _ = self._decoders[layer].attend(Reading(own, step, layer, pool))
        step.done.add(layer)
        if len(step.done) == len(self._decoders):
            self._finish_step(step)
        return _NoGradient.apply(out, q, k, v) if engine.needs_gradients(q, k, v, call.scoring) else out

    def _layer_for(self, call: Call, layer: int) -> tuple[Step, Pool]:
        step, (batch, _, q_len, kv_len) = self._step, call.shape
        if step is None or layer in step.done:
            raise ValueError(f"layer {layer} has no step to run: call extend(sequences, tokens) before each pass")
        if (batch, q_len, kv_len) != (len(step.sequences), step.length, step.length):
            raise ValueError(
                f"the step has {step.length} tokens for each of {len(step.sequences)} sequences, "
                f"but q is {tuple(call.q.shape)} and k {tuple(call.k.shape)}"
            )
        if layer not in self._pools:
            self._pools[layer] = Pool(len(self._table.taken), call.k, call.v, self._dtype)
        if (found := form_of(call.k, call.v)) != (held := self._pools[layer].form):
            raise ValueError(f"layer {layer} holds (key heads, size, value size, dtype, device) {held}, not {found}")
        return step, self._pools[layer]

    def _finish_step(self, step: Step) -> None:
        self._step, has_evicted = None, False
        for sequence, count, states in zip(step.sequences, step.counts, step.states):
            has_new_page = -(-sequence.length // PAGE) < -(-(sequence.length + count) // PAGE)
            sequence.length += count
            sequence.states.update(states)
            # Only a new page needs the room, so the others are looked at once in a page.
            if has_new_page:
                kept = set(self._needed(sequence.pages, sequence.length - self.margin))
                self._table.release(sequence, sequence.pages.keys() - kept)
                has_evicted |= len(kept) * PAGE < sequence.length
        if not self._is_fixed and (
            (has_evicted and not step.is_short) or self._table.free > self.used_pages + 2 * len(self._sequences)
        ):
            self._repack({})

    def _abandon_step(self) -> None:
        if self._step is not None:
            for sequence, numbers in zip(self._step.sequences, self._step.opened):
                self._table.release(sequence, numbers)
            self._step = None

    def _needed(self, numbers: Iterable[int], query: int) -> list[int]:
        """Those of a sequence's pages that matter from a position on."""
        decoders, query = list(dict.fromkeys(self._decoders)), max(query, 0)
        return [x for x in numbers if any(one.needs(query, x * PAGE, (x + 1) * PAGE) for one in decoders)]

    def _sharers(self, writers: list[Sequence]) -> list[Sequence]:
        """Those that must copy their last page before they write to it. Of all that hold a page, one may keep it."""
        leaving, sharers = Counter[int](), []
        for sequence in writers:
            place = sequence.pages.get(sequence.length // PAGE)
            if place is not None and self._table.users[place] - leaving[place] > 1:
                leaving[place] += 1
                sharers.append(sequence)
        return sharers

    def _copy_last_pages(self, sharers: list[Sequence]) -> None:
        sources, targets = [], []
        for sequence in sharers:
            number = sequence.length // PAGE
            sources.append(sequence.pages[number])
            self._table.release(sequence, [number])
            self._table.give(sequence, [number])
            targets.append(sequence.pages[number])
        for pool in self._pools.values() if sharers else ():
            pool.copy(sources, targets)

    def _make_room(self, wanted: dict[Sequence, int]) -> None:
        if (needed := sum(wanted.values())) and needed > (free := self._table.free):
            if self._is_fixed:
                raise PoolFull(
                    f"the step needs {needed} more pages of {PAGE} tokens, but {free} of the pool's "
                    f"{len(self._table.taken)} are free: free a sequence, or make the cache with more pages"
                )
            self._repack(wanted)

    def _repack(self, wanted: dict[Sequence, int]) -> None:
        """Give each sequence what it wants, and room for the most that it holds while it opens another page.

        So a window never moves again, and dense attention copies its pages once in a page of steps.
        """
        room = {}
        for sequence in self._sequences.values():
            opening = (sequence.length - 1) // PAGE
            most = len(self._needed(range(opening + 1), opening * PAGE + 1 - self.margin)) + 1
            room[sequence] = max(most - len(sequence.pages), wanted.get(sequence, 0), 1)
        sources = self._table.repack(room)
        for pool in self._pools.values():
            pool.rearrange(sources)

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
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> None:
        raise RuntimeError("attention against a cache has no gradients: train without the cache")


def _decoder(method: Choice) -> Decoder:
    return method if isinstance(method, Decoder) else decoder_for(checked_method(method))


def _checked_tokens(tokens: int | Tensor) -> tuple[int, Tensor | None]:
    if not isinstance(tokens, Tensor) or tokens.ndim == 0:
        return whole_number(tokens, "a step's tokens", 1), None
    mask = tokens.cpu()
    if mask.ndim != 2 or not mask.shape[1] or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"a step's mask must be (batch, length) bools, or 0 and 1, not {mask.dtype} {tuple(mask.shape)}"
        )
    return mask.shape[1], mask != 0
