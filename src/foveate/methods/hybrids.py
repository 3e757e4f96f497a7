"""Methods made of other methods and patterns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from foveate.kernels.tensors import wide
from foveate.methods.base import Call, Method, Result, checked_method, run, weigh
from foveate.patterns import Full, Pattern


class Hybrid(Method):
    """It honours an option if all of its parts do."""

    def __init__(self, methods: Iterable[Pattern | Method | None]) -> None:
        super().__init__()
        self.methods = tuple(map(checked_method, methods))
        if not self.methods:
            raise ValueError(f"{type(self).__name__} needs at least one method")
        for number, method in enumerate(self.methods):
            if isinstance(method, Method):
                self.add_module(str(number), method)
        self.causal = self.is_causal(Full())

    def honours(self, option: str) -> bool:
        return all(self._parts_honour(option))

    def is_causal(self, within: Pattern) -> bool:
        return all((within & x).is_causal() if isinstance(x, Pattern) else x.is_causal(within) for x in self.methods)

    def _parts_honour(self, option: str) -> list[bool]:
        return [isinstance(method, Pattern) or method.honours(option) for method in self.methods]


class Mix(Hybrid):
    """The sum of the methods' outputs, weighted by the softmax of the learned `logits`, which start at zero."""

    def __init__(self, *methods: Pattern | Method | None) -> None:
        super().__init__(methods)
        self.logits = nn.Parameter(torch.zeros(len(methods)))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.logits)

    def honours(self, option: str) -> bool:
        """The scale goes to the parts that have one."""
        return option != "return_lse" and (any if option == "scale" else all)(self._parts_honour(option))

    def forward(self, call: Call) -> Result:
        return self.mixed(call.q, (run(method, call) for method in self.methods))

    def weigh(self, call: Call, rows: Tensor) -> Tensor:
        return self.mixed(call.q, ((weigh(method, call, rows), None) for method in self.methods))[0]

    def mixed(self, q: Tensor, parts: Iterator[Result]) -> Result:
        first, *shares = self.logits.to(q.device, wide(q.dtype)).softmax(0)[:, None].unbind()
        out = next(parts)[0] * first
        for share in shares:
            out = out.addcmul_(next(parts)[0], share)
        return out.to(q.dtype), None

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.methods))


class Stretch(NamedTuple):
    """A method and its lengths."""

    method: Pattern | Method
    least: int
    limit: int  # the first that it does not take

    def cut(self, call: Call) -> tuple[int, Call]:
        """Its first row of a causal call, and the call for its rows alone."""
        earlier, stop = call.shape.kv_len - call.shape.q_len, min(self.limit - 1, call.shape.kv_len)
        first = max(self.least - 1 - earlier, 0)
        q, k, v = call.q[:, :, first : stop - earlier], call.k[:, :, :stop], call.v[:, :, :stop]
        return first, call._replace(q=q, k=k, v=v)


class ByLength(Hybrid):
    """Each sequence takes the method of the largest key that its length has reached. One key must be 0.

    When all the methods are causal, row `i` takes the method for length `i + 1`, so that decoding agrees.
    """

    def __init__(self, methods: Mapping[int, Pattern | Method | None]) -> None:
        if not isinstance(methods, Mapping):
            raise TypeError(f"ByLength takes a dictionary such as {{0: a, 32768: b}}, not {type(methods).__name__}")
        by_length = {self._count("length", length, 0): method for length, method in methods.items()}
        if 0 not in by_length:
            raise ValueError(f"ByLength needs a method for length 0, but its lengths are {sorted(by_length)}")
        super().__init__(by_length[length] for length in sorted(by_length))
        self.lengths = tuple(sorted(by_length))
        self.limits = (*self.lengths[1:], 2**30)  # the first length that each method does not take

    def forward(self, call: Call) -> Result:
        if call.k.shape[2] < self.limits[0]:  # a short input would notice even the look-up
            return run(self.methods[0], call)
        causal, needed = self._needed(call)
        if len(needed) == 1:
            return run(needed[0].method, call)
        if not (causal and self._can_cut(call)):
            return self._joined(call, causal, needed, run, slice(None))
        outs, lses = zip(*(run(stretch.method, stretch.cut(call)[1]) for stretch in needed))
        # A model keeps a token's heads together, and would otherwise copy the output again.
        is_by_token = call.q.stride(1) < call.q.stride(2)
        out = torch.cat([x.transpose(1, 2) for x in outs], 1).transpose(1, 2) if is_by_token else torch.cat(outs, 2)
        return out, torch.cat(lses, 2) if call.needs_lse else None

    def weigh(self, call: Call, rows: Tensor) -> Tensor:
        causal, needed = self._needed(call)
        if len(needed) == 1:
            return weigh(needed[0].method, call, rows)
        if not (causal and self._can_cut(call)):
            return self._joined(call, causal, needed, lambda method, part: (weigh(method, part, rows), None), rows)[0]
        weights = None
        for stretch in needed:
            first, part = stretch.cut(call)
            own = weigh(stretch.method, part, (rows - first).clamp(0, part.shape.q_len - 1))
            own = pad(own, (0, call.shape.kv_len - part.shape.kv_len))
            weights = own if weights is None else own.where(rows[:, None] >= first, weights)
        assert weights is not None
        return weights

    def _needed(self, call: Call) -> tuple[bool, list[Stretch]]:
        """Whether it goes row by row, and the lengths that some row may have, as far as shapes tell."""
        (_, _, q_len, kv_len), causal = call.shape, self.causal or self.is_causal(call.within)
        shortest = 0 if call.is_packed else kv_len - q_len + 1 if causal else kv_len
        stretches = map(Stretch, self.methods, self.lengths, self.limits)
        return causal, [stretch for stretch in stretches if stretch.least <= kv_len and stretch.limit > shortest]

    def _can_cut(self, call: Call) -> bool:
        """Whether shapes tell each method's rows, and nothing goes by slot, as a bias and dropout do."""
        is_plain = all(part is None for part in (*call.packing, call.scoring.bias, call.scoring.seed))
        return is_plain and call.shape.q_len <= call.shape.kv_len and all(x.goes_by_position() for x in leaves(self))

    def _joined(
        self,
        call: Call,
        causal: bool,
        needed: list[Stretch],
        run: Callable[[Pattern | Method, Call], Result],
        rows: Tensor | slice,
    ) -> Result:
        """Every method gets every row, and each row keeps one result."""
        numbering = call.numbering()
        query_length, key_length = (x.position + 1 if causal else x.length for x in (numbering.queries, numbering.keys))
        result = None
        for method, least, limit in needed:
            # To a method, the keys of other sequences and the keys past its last row are padding.
            kept = key_length < limit if causal else (key_length < limit) & (key_length >= least)
            kept = kept if numbering.real_keys is None else kept & numbering.real_keys
            is_whole = causal and limit > call.shape.kv_len
            part = run(
                method,
                call
                if is_whole
                else call._replace(packing=call.packing._replace(key_mask=kept.expand(len(call.q), -1))),
            )
            result = part if result is None else chosen(query_length[:, None, rows] >= least, part, result)
        assert result is not None
        return result

    def extra_repr(self) -> str:
        return repr(dict(zip(self.lengths, self.methods)))


def leaves(method: Pattern | Method) -> list[Pattern]:
    if isinstance(method, Hybrid):
        return [leaf for part in method.methods for leaf in leaves(part)]
    return method.leaves() if isinstance(method, Pattern) else []


def chosen(rows: Tensor, first: Result, second: Result) -> Result:
    lse = None if first[1] is None or second[1] is None else first[1].where(rows, second[1])
    return first[0].where(rows[..., None], second[0]), lse
