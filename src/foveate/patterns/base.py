"""What every pattern can answer, and the algebra of `|` and `&`."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NoReturn, TypeVar, dataclass_transform

import torch
from torch import Tensor

from foveate.patterns.ranges import FAR, Ranges
from foveate.patterns.tokens import Shape, Tokens

PatternType = TypeVar("PatternType", bound="Pattern")
MOST_LEAVES = 1024
KINDS: dict[str, type["Pattern"]] = {}


@dataclass_transform(frozen_default=True)
def immutable(kind: type[PatternType]) -> type[PatternType]:
    """Declare a pattern: a frozen dataclass that can be rebuilt from its name and fields."""
    KINDS[kind.__name__] = kind
    return dataclass(frozen=True, eq=False, repr=False)(kind)


class Pattern:
    """A rule for which keys each query sees. It knows no length, and combines with `|` and `&`."""

    __match_args__: ClassVar[tuple[str, ...]] = ()
    # `reach` is exact and its bounds never fall, so no pair needs to be looked at.
    arithmetic: ClassVar[bool] = True
    # The rule reads positions, which a padded query does not have.
    positional: ClassVar[bool] = True
    # `reach` is in slots, not positions.
    reaches_slots: ClassVar[bool] = False

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        """The rule, for `(tiles, rows, 1)` queries and `(tiles, 1, columns)` keys. The answer may leave axes at 1."""
        return self.reach(queries).contains(keys.slot if self.reaches_slots else keys.position)

    def reach(self, queries: Tokens) -> Ranges:
        """The positions that each query may see: all of them, unless the pattern knows better."""
        return Ranges.between(-FAR, FAR, queries.position)

    def by_lanes(self) -> dict["Lanes", "Pattern"]:
        """The pattern as a union of `lanes & part`. The planner sorts tokens by their lane, which makes each dense."""
        return {Strided(1): self}

    def planes(self, shape: Shape) -> tuple[int, int]:
        """How many sequences and heads have a rule of their own: 1 or all. Raises if the pattern does not fit."""
        return 1, 1

    def plane(self, sequence: int, head: int, device: torch.device) -> "Pattern":
        """The rule of one sequence and head, with its tensors on `device`."""
        return self

    def is_causal(self) -> bool:
        """Whether the rule alone shows that no query sees a later key."""
        return False

    def may_see(self, query: int, start: int, stop: int) -> bool:
        """False only if no query from this position on sees a key from `start` to `stop`. A cache evicts those."""
        return True

    def goes_by_position(self) -> bool:
        """Whether a leaf's rule reads positions alone, and neither slots nor a length, as a cache needs."""
        return self.positional

    def leaves(self) -> list["Pattern"]:
        return [self]

    def replace(self, change: Callable[["Pattern"], "Pattern"]) -> "Pattern":
        """The same expression, with every leaf changed."""
        return change(self)

    def mask(
        self, q_len: int, kv_len: int, *, batch: int = 1, heads: int = 1, device: torch.device | str = "cpu"
    ) -> Tensor:
        """The dense boolean mask, for looking and testing.

        It is `(q_len, kv_len)`, after an axis for heads or axes for sequences and heads where those differ. Only a
        `Rule` needs `batch` and `heads`, since it has no shape to tell them from.
        """
        device = torch.device(device)
        for leaf in self.leaves():
            batch, heads = map(max, (batch, heads), leaf.own_planes())
        batch, heads = self.planes(Shape(batch, heads, q_len, kv_len))
        queries = Tokens.last(q_len, kv_len, device).map(lambda x: x[:, :, None])
        keys = Tokens.last(kv_len, kv_len, device).map(lambda x: x[:, None, :])
        mask = torch.empty(batch, heads, q_len, kv_len, dtype=torch.bool, device=device)
        for number in range(batch * heads if mask.numel() else 0):
            sequence, head = divmod(number, heads)
            mask[sequence, head] = self.plane(sequence, head, device).sees(queries, keys)[0]
        return mask if batch > 1 else mask[0].squeeze(0) if heads == 1 else mask[0]

    def own_planes(self) -> tuple[int, int]:
        """The sizes of the sequence and head axes of a leaf's tensor."""
        return 1, 1

    def __or__(self, other: "Pattern") -> "Pattern":
        if not isinstance(other, Pattern):
            return NotImplemented
        if isinstance(self, Full) or isinstance(other, Nothing):
            return self
        return other if isinstance(other, Full) or isinstance(self, Nothing) else _combine(Union, self, other)

    def __and__(self, other: "Pattern") -> "Pattern":
        if not isinstance(other, Pattern):
            return NotImplemented
        if isinstance(self, Nothing) or isinstance(other, Full):
            return self
        if isinstance(other, Nothing) or isinstance(self, Full):
            return other
        return _combine(Intersection, self, other)

    def __bool__(self) -> NoReturn:
        raise TypeError("a pattern has no truth value: combine patterns with `|` and `&`, not `or` and `and`")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(_show, self._fields()))})"

    def _fields(self) -> list[Any]:
        return [getattr(self, name) for name in self.__match_args__]

    def _identity(self) -> tuple[Any, ...]:
        return type(self), *(id(value) if isinstance(value, Tensor) else value for value in self._fields())

    def _count(self, name: str, least: int) -> None:
        """Check an integer field, and store it as a plain `int`."""
        object.__setattr__(self, name, whole_number(getattr(self, name), f"{type(self).__name__}'s {name}", least))


@immutable
class Full(Pattern):
    """Every query sees every key."""

    positional = False

    def goes_by_position(self) -> bool:
        return True


@immutable
class Nothing(Pattern):
    """No query sees a key."""

    positional = False

    def reach(self, queries: Tokens) -> Ranges:
        return Ranges.between(FAR, FAR, queries.position)


class Lanes(Pattern):
    """Tokens fall into lanes, and a query sees the keys of its own."""

    # Among tokens that are sorted another way, that is no range.
    arithmetic = False

    @property
    def count(self) -> int:
        """Every lane's number is below this."""
        raise NotImplementedError

    def lane(self, tokens: Tokens, of_queries: bool) -> Tensor:
        raise NotImplementedError

    def seat(self, tokens: Tokens) -> Tensor | None:
        """A better order within a lane than that of the slots, if there is one.

        The pattern must reach only runs of slots whose seats rise.
        """
        return None

    def refines(self, other: "Lanes") -> bool:
        """Whether each lane lies within one of `other`'s."""
        return self == other or other.count == 1

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        return self.lane(queries, True) == self.lane(keys, False)

    def by_lanes(self) -> dict["Lanes", Pattern]:
        return {self: Full()}


@immutable
class Strided(Lanes):
    """`(i - j) % stride == 0`."""

    stride: int

    def __post_init__(self) -> None:
        self._count("stride", 1)

    @property
    def count(self) -> int:
        return self.stride

    def lane(self, tokens: Tokens, of_queries: bool) -> Tensor:
        return tokens.position % self.stride

    def refines(self, other: Lanes) -> bool:
        return isinstance(other, Strided) and self.stride % other.stride == 0


@immutable
class Combination(Pattern):
    parts: tuple[Pattern, ...]
    join: ClassVar[Callable[[Any, Any], Any]]

    def sees(self, queries: Tokens, keys: Tokens) -> Tensor:
        return reduce(type(self).join, (part.sees(queries, keys) for part in self.parts))

    def reach(self, queries: Tokens) -> Ranges:
        return reduce(type(self).join, (part.reach(queries) for part in self.parts))

    def planes(self, shape: Shape) -> tuple[int, int]:
        batches, heads = zip(*(part.planes(shape) for part in self.parts))
        return max(batches), max(heads)

    def plane(self, sequence: int, head: int, device: torch.device) -> Pattern:
        return self.replace(lambda leaf: leaf.plane(sequence, head, device))

    def is_causal(self) -> bool:
        # The pairs that look ahead join as the patterns do.
        return not reduce(type(self).join, [not part.is_causal() for part in self.parts])

    def may_see(self, query: int, start: int, stop: int) -> bool:
        return reduce(type(self).join, [part.may_see(query, start, stop) for part in self.parts])

    def leaves(self) -> list[Pattern]:
        return [leaf for part in self.parts for leaf in part.leaves()]

    def replace(self, change: Callable[[Pattern], Pattern]) -> Pattern:
        return reduce(type(self).join, (part.replace(change) for part in self.parts))


@immutable
class Union(Combination):
    join = operator.or_

    def by_lanes(self) -> dict[Lanes, Pattern]:
        return _unite([term for part in self.parts for term in part.by_lanes().items()])

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.parts))


@immutable
class Intersection(Combination):
    join = operator.and_

    def by_lanes(self) -> dict[Lanes, Pattern]:
        terms = self.parts[0].by_lanes()
        for part in self.parts[1:]:
            terms = _unite([_meet(*term, *other) for other in part.by_lanes().items() for term in terms.items()])
            # Multiplying out doubles the size with every union of strides.
            if len(terms) > 1 and sum(len(term.leaves()) for term in terms.values()) > MOST_LEAVES:
                raise ValueError(
                    f"with its unions of strides and grids multiplied out, a pattern may have {MOST_LEAVES:,} parts"
                )
        return terms

    def __repr__(self) -> str:
        return " & ".join(f"({part!r})" if isinstance(part, Union) else repr(part) for part in self.parts)


def whole_number(value: Any, name: str, least: int) -> int:
    """Check an argument. Nothing is longer than `FAR`, so a larger size means the same as that."""
    is_scalar = isinstance(value, int) or (hasattr(value, "__index__") and not getattr(value, "ndim", 0))
    if isinstance(value, bool) or not is_scalar:
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = value if isinstance(value, int) else operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return min(number, FAR)


def _combine(kind: type[Combination], left: Pattern, right: Pattern) -> Pattern:
    parts, others = (list(x.parts) if isinstance(x, kind) else [x] for x in (left, right))
    # A model's causal mask joined with `Causal()` is still plain causal attention, which has the fastest kernels.
    parts += [x for x in others if x.__match_args__ or not any([type(part) is type(x) for part in parts])]  # noqa: C419
    return kind(tuple(parts)) if len(parts) > 1 else parts[0]


def _meet(lanes: Lanes, part: Pattern, other_lanes: Lanes, other: Pattern) -> tuple[Lanes, Pattern]:
    if isinstance(lanes, Strided) and isinstance(other_lanes, Strided):
        # No two positions are `FAR` apart, so every larger stride means the same.
        return Strided(min(math.lcm(lanes.stride, other_lanes.stride), FAR)), part & other
    # Tokens are sorted one way. The other lanes stay in the rule.
    coarse, fine = sorted([lanes, other_lanes], key=lambda x: (not isinstance(x, Strided), x.count))
    return fine, part & other if fine.refines(coarse) else part & other & coarse


def _unite(terms: list[tuple[Lanes, Pattern]]) -> dict[Lanes, Pattern]:
    united: dict[Lanes, Pattern] = {}
    for lanes, term in terms:
        united[lanes] = united.get(lanes, Nothing()) | term
    return united


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"<tensor {tuple(value.shape)}>"
    return repr(list(value) if isinstance(value, tuple) else value)
