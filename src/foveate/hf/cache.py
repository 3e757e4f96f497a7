"""`fv.PagedCache` behind the interface of transformers' caches."""

import copy
import operator
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from foveate.cache import PagedCache
from foveate.cache.decoders import Decoder, decoder_for
from foveate.hf.handles import Handle
from foveate.hf.masks import ModelMask
from foveate.hf.recording import record
from foveate.hf.rotary import Rotary, Turn, rotaries
from foveate.hf.serving import served_layers
from foveate.hf.streaming import renumbered
from foveate.methods.base import Call, Method
from foveate.patterns.base import whole_number

LONGEST_DRAFT = 256  # a pass holds a prompt too, which need not be kept
ROUGH_POSITION = 2**15  # from here on, a model's float32 angles can be wrong by more than a thousandth of a radian


@dataclass
class _Group:
    """Layers that keep the same pages, so that the host works out a step once for them all."""

    decoders: list[Decoder] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)  # one for each row of the batch
    paged: PagedCache = field(init=False)


@dataclass
class _Pass:
    padding: list[tuple[int, ...]]  # what the cache's will be
    done: int = 0  # layers
    corrections: dict[Hashable, Turn | None] = field(default_factory=dict)


class Cache(transformers.Cache):
    """For `past_key_values`. It keeps only the keys and values that each layer's method can still see.

    Args:
        model: A causal model, after `fv.hf.apply`. The cache serves the methods that it has now.
        dtype: What keys and values are stored in: `"int8"`, a float dtype, or by default their own.
        positions: `"cache"` numbers tokens within the cache, as StreamingLLM does, so that a rotary model with sinks
            and a window can go on beyond its trained length.
        margin: `crop` can always go back to this many tokens before the longest that the text has been.
    """

    def __init__(
        self, model: nn.Module, dtype: str | torch.dtype | None = None, positions: str = "text", *, margin: int = 32
    ) -> None:
        super().__init__(layers=[])
        if positions not in ("text", "cache"):
            raise ValueError(f"positions must be 'text' or 'cache', not {positions!r}")
        self._served, self._dtype, self._margin = served_layers(model), dtype, margin
        self._rotaries: list[Rotary | None] = rotaries(model) if positions == "cache" else [None] * len(self._served)
        self._places: list[tuple[_Group, int]] = []
        groups: dict[Hashable, _Group] = {}
        for layer, rotary in zip(self._served, self._rotaries):
            method = layer.method
            # Each layer has its own copy of a method that is not a pattern.
            kind = repr(method) if isinstance(method, Method) else method
            group = groups.setdefault((kind, layer.own, rotary), _Group())
            self._places.append((group, len(group.decoders)))
            if group.decoders and not isinstance(method, Method):
                group.decoders.append(group.decoders[0])
            elif positions == "cache":
                group.decoders.append(renumbered(layer, rotary))
            else:
                group.decoders.append(decoder_for(method if isinstance(method, Method) else method & layer.own))
        self._groups = list(groups.values())
        self.reset()

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return sum(group.paged.nbytes for group in self._groups)

    @property
    def batch_size(self) -> int:
        return len(self._padding) or -1

    @property
    def is_initialized(self) -> bool:
        return self._length > 0

    def __len__(self) -> int:
        return len(self._served)

    def __repr__(self) -> str:
        return f"fv.hf.Cache({self._length:,} tokens, {self.nbytes:,} bytes)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        # The methods are the model's, so the copy shares them, unless the model has been copied as well.
        for method, *_ in self._served:
            for part in method.modules() if isinstance(method, Method) else [method]:
                memo.setdefault(id(part), part)
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens that it has been given, whether they are kept, evicted or padding."""
        return self._length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """The model's mask is asked only about the new tokens, so it costs the same at any length."""
        return query_length, self._length

    def reset(self) -> None:
        for group in self._groups:
            group.paged = PagedCache([*group.decoders], dtype=self._dtype, margin=self._margin)
            group.sequences = []
        self._least_margin = self._groups[0].paged.margin
        self._length, self._is_drafting = 0, False
        self._padding: list[tuple[int, ...]] = []  # each row's padded slots, rising
        self._pass = _Pass([])

    def activate_past_recording(self, **unused: Any) -> None:
        """`generate` is about to check drafts, so `crop` must be able to undo one."""
        self._is_drafting = True

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last `-tokens_to_remove` tokens. If that needs evicted ones, it raises and changes nothing."""
        self._check_whole()
        if not -self._length <= (change := operator.index(tokens_to_remove)) <= 0:
            raise ValueError(
                f"crop takes minus the number of tokens to remove, from {-self._length} to 0, not {change}"
            )
        length = self._length + change
        padding = [slots[: bisect_left(slots, length)] for slots in self._padding]
        rolls = [
            (group.paged, sequence, group.paged.length(sequence) - (length - len(slots)))
            for group in self._groups
            for sequence, slots in zip(group.sequences, padding)
        ]
        for action in (PagedCache.check_roll_back, PagedCache.roll_back) if change else ():
            for roll in rolls:
                action(*roll)
        self._length, self._padding = length, padding

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keep these rows. Those that repeat share their pages."""
        self._check_whole()
        if not self._length:
            return
        rows = torch.arange(len(self._padding))[torch.as_tensor(indices).cpu()].tolist()
        if not isinstance(rows, list) or not rows:
            raise ValueError(f"a cache must keep a list of one or more rows, not {indices!r}")
        for group in self._groups:
            before, group.sequences = group.sequences, [group.paged.fork(group.sequences[row]) for row in rows]
            for sequence in before:
                group.paged.free(sequence)
        self._padding = [self._padding[row] for row in rows]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(
            torch.arange(len(self._padding)).repeat_interleave(whole_number(repeats, "repeats", 1))
        )

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Nothing is stored until the layer attends, since only then is its mask known."""
        return (Handle(partial(self._attend, layer_idx), key_states, value_states),) * 2

    def _attend(self, index: int, layer: Any, call: Call, given: object, arguments: dict[str, Any]) -> Tensor:
        if index == 0:
            self._pass.done = 0
        if not index == layer.layer_idx == self._pass.done < len(self._served):
            raise ValueError(
                f"fv.hf.Cache serves {len(self)} layers that each attend once, in order, to their own keys, but "
                f"layer {layer.layer_idx} came after {self._pass.done} others with the keys of layer {index}"
            )
        mask = self._served[index].check(layer, call, given, arguments)
        if index == 0:
            self._begin(mask)
        if rotary := self._rotaries[index]:
            call = self._corrected(call, rotary, arguments.get("position_ids"))
        group, number = self._places[index]
        out = group.paged.run(call, number)
        record(layer, call.work or (), call.q, call.k, mask, earlier=self._length)
        self._pass.done += 1
        if self._pass.done == len(self._served):
            self._length, self._padding = self._length + mask.q_len, self._pass.padding
        return out

    def _begin(self, mask: ModelMask) -> None:
        self._check_whole()
        if not self._length:
            self._padding = [()] * mask.batch
            for group in self._groups:
                for sequence in group.sequences:
                    group.paged.free(sequence)
                group.sequences = [group.paged.add() for _ in range(mask.batch)]
        self._check_past(mask)
        real = None if mask.key_mask is None else mask.key_mask.cpu().expand(mask.batch, -1)
        for group in self._groups:
            group.paged.margin = max(self._least_margin, min(mask.q_len, LONGEST_DRAFT) * self._is_drafting)
            group.paged.extend(group.sequences, mask.q_len if real is None else real)
        added = (
            [[]] * mask.batch if real is None else [((~row).nonzero()[:, 0] + self._length).tolist() for row in real]
        )
        self._pass = _Pass([slots + tuple(more) for slots, more in zip(self._padding, added)])

    def _check_past(self, mask: ModelMask) -> None:
        if mask.batch != len(self._padding):
            raise ValueError(
                f"the cache holds {len(self._padding)} sequences, but the batch has {mask.batch}: for beams or several "
                "samples of a cached text, call cache.batch_repeat_interleave(count) first"
            )
        held = [self._length - len(slots) for slots in self._padding]
        if mask.dropped is not None and (marked := mask.dropped[:, 0].expand(mask.batch).tolist()) != held:
            raise ValueError(
                f"the cache's rows have {held} real tokens among their {self._length}, but attention_mask marks "
                f"{marked}: it must cover the whole text, and mark earlier tokens as it did before"
            )

    def _check_whole(self) -> None:
        """A group takes its step when its own last layer has run, which may be before the model's last."""
        for group in self._groups:
            for sequence, slots in zip(group.sequences, self._padding):
                if group.paged.length(sequence) != self._length - len(slots):
                    raise ValueError("a forward pass failed after some layers had stored its tokens: reset() the cache")

    def _corrected(self, call: Call, rotary: Rotary, positions: Tensor | None) -> Call:
        key, corrections = (rotary, call.q.device), self._pass.corrections
        if key not in corrections:
            corrections[key] = None
            if positions is not None and positions.ndim == 2 and positions.max() >= ROUGH_POSITION:
                corrections[key] = rotary.correction(positions, call.q)
        turn = corrections[key]
        return call if turn is None else call._replace(q=turn(call.q), k=turn(call.k))
