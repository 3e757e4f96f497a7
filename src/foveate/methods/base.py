"""What every method that is not a pattern is given, and must answer."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, NoReturn, SupportsInt, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from foveate import engine
from foveate.engine.arguments import checked_number
from foveate.engine.rows import dot_products, softmax_rows
from foveate.engine.work import Work
from foveate.kernels import Scoring
from foveate.patterns import Full, Pattern
from foveate.patterns.base import whole_number
from foveate.planning import Packing, Shape
from foveate.planning.packing import Numbering, number
from foveate.planning.rows import visible_to

# Every method honours `key_mask` and `documents`.
OPTIONS = frozenset({"bias", "scale", "softcap", "sink_logits", "dropout_p", "return_lse"})
MOST_WEIGHTS = 2**28  # in one tensor of a method
CHANNELS = 128  # rows whose weights one backward pass gives
_FULL = Full()

Function = TypeVar("Function", bound=Callable[..., Any])
Result = tuple[Tensor, Tensor | None]  # the output, and the lse if it is needed


class State(NamedTuple):
    """What the linear scan has summed."""

    sums: Tensor | None = None
    level: Tensor | None = None  # (batch, kv_heads, 1) int64: exponential features of keys are relative to this


class Call(NamedTuple):
    """Checked arguments. There is at least one query and one key."""

    q: Tensor
    k: Tensor
    v: Tensor
    packing: Packing  # with no more than a key mask and documents, and from a cache the tokens dropped
    scoring: Scoring
    within: Pattern  # `Causal()` in a model's causal layer, which binds the patterns inside a hybrid
    needs_lse: bool = False
    work: list[SupportsInt] | None = None  # if given, collects the pairs that the engines compute
    state: State = State()  # of a cache's dropped tokens, for a method that scans

    @property
    def shape(self) -> Shape:
        return Shape(*self.q.shape[:3], self.k.shape[2])  # type: ignore[call-arg]

    @property
    def is_packed(self) -> bool:
        """Or padded."""
        return self.packing.key_mask is not None or self.packing.documents is not None

    def numbering(self, positional: bool = True) -> Numbering:
        return number(self.packing, self.shape, self.q.device, positional=positional)

    def softmax(self, pattern: Pattern) -> Result:
        """This call through the softmax engine."""
        arguments = self.q, self.k, self.v, pattern, self.packing, self.scoring
        if self.work is not None:
            self.work.append(Work.of(*arguments))
        return engine.attend(*arguments, needs_lse=self.needs_lse)


class Method(nn.Module):
    """Attention that no pattern describes. Pass it to `fv.attention`."""

    options: ClassVar[frozenset[str]] = frozenset()  # those that it honours
    causal = False
    positional = True  # False where a query's place plays no part
    has_gradients: ClassVar[bool] = True

    def forward(self, call: Call) -> Result:
        raise NotImplementedError

    def weigh(self, call: Call, rows: Tensor) -> Tensor:
        """`(batch, heads, rows, kv_len)`. An output is linear in the values, so its weights are their gradient.

        Each row of each query head of a group has a channel of the values to itself.
        """
        (batch, heads, _, kv_len), kv_heads = call.shape, call.k.shape[1]
        with torch.inference_mode(False), torch.enable_grad():
            call = tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x.detach(), call)
            numbers = torch.arange(heads // kv_heads * len(rows), device=rows.device)
            v = call.k.new_zeros(batch, kv_heads, kv_len, min(len(numbers), CHANNELS), requires_grad=True)
            out, parts = self(call._replace(v=v))[0].unflatten(1, (kv_heads, -1)), []
            for some in numbers.split(CHANNELS):
                d_out = torch.zeros_like(out)
                d_out[:, :, some // len(rows), rows[some % len(rows)], some % CHANNELS] = 1
                parts.append(torch.autograd.grad(out, v, d_out, retain_graph=True)[0].mT[:, :, : len(some)])
        return torch.cat(parts, 2).view(batch, heads, len(rows), kv_len)

    def __call__(self, *args: Any, **options: Any) -> Result:
        if len(args) != 1 or not isinstance(args[0], Call):
            raise TypeError(f"{self!r} is not called on tensors: write fv.attention(q, k, v, method)")
        return super().__call__(*args, **options)

    def honours(self, option: str) -> bool:
        return option in self.options

    def is_causal(self, within: Pattern) -> bool:
        """Whether no query sees a later key, once any patterns inside are intersected with `within`."""
        return self.causal

    def check_options(self, given: Iterable[str]) -> None:
        if refused := [option for option in given if not self.honours(option)]:
            raise ValueError(f"{self!r} cannot honour {' or '.join(refused)}")

    def __repr__(self) -> str:
        """One line that `fv.parse` reads, given a method's arguments in `extra_repr`."""
        return f"{type(self).__name__}({self.extra_repr()})"

    def __and__(self, other: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is not a pattern, so `&` and `|` cannot restrict it or make it causal: "
            "fv.Mix and fv.ByLength combine methods"
        )

    __rand__ = __or__ = __ror__ = __and__

    def _count(self, name: str, value: int, least: int = 1) -> int:
        return whole_number(value, f"{type(self).__name__}'s {name}", least)

    def _number(self, name: str, value: float) -> float:
        return checked_number(f"{type(self).__name__}'s {name}", value)

    def _density(self, name: str, value: float) -> float:
        if not 0 < (density := self._number(name, value)) <= 1:
            raise ValueError(f"{type(self).__name__}'s {name} must be in (0, 1], not {value}")
        return density

    def _seed(self, value: int) -> int:
        self._count("seed", value, 0)
        if value >= 2**64:
            raise ValueError(f"{type(self).__name__}'s seed must be below 2**64, not {value}")
        return int(value)

    def _flag(self, name: str, value: bool) -> bool:
        if not isinstance(value, bool):
            raise TypeError(f"{type(self).__name__}'s {name} must be True or False, not {value!r}")
        return value


def run(method: Pattern | Method, call: Call) -> Result:
    if isinstance(method, Pattern):
        return call.softmax(call.within & method)
    # With no pairs, every method gives the same.
    return call.softmax(_FULL) if 0 in call.shape else method(call)


def weigh(method: Pattern | Method, call: Call, rows: Tensor) -> Tensor:
    """What `run` multiplies the values by, for at least one row."""
    if isinstance(method, Method):
        return method.weigh(call, rows)
    visible = visible_to(rows, call.within & method, call.packing, call.shape)
    return softmax_rows(dot_products(call.q[:, :, rows], call.k), rows, visible, call.scoring)[0]


def checked_method(method: Pattern | Method | None) -> Pattern | Method:
    if isinstance(method, Pattern | Method):
        return method
    if method is None:
        return _FULL
    hint = ""
    if isinstance(method, str):
        hint = ": fv.parse builds one from text"
    elif isinstance(method, Tensor):
        hint = ": wrap a bool mask in fv.Mask"
    elif isinstance(method, type) and issubclass(method, Pattern | Method):
        hint = f": call it, as in fv.{method.__name__}(...)"
    raise TypeError(f"method must be a pattern or a method, such as fv.Causal(), not {type(method).__name__}{hint}")


def weights_shape(owner: object, *shape: int) -> tuple[int, ...]:
    """Refuse a size that is a slip, before it is allocated."""
    if torch.Size(shape).numel() > MOST_WEIGHTS:
        raise ValueError(f"{type(owner).__name__} may have {MOST_WEIGHTS:,} weights in a tensor, not {shape}")
    return shape


def is_free_to_read(x: Tensor) -> bool:
    """Whether looking at values on its device neither waits for it nor breaks a graph."""
    return x.is_cpu and not torch.compiler.is_compiling() and type(x) is Tensor


def outside_graphs(function: Function, reason: str) -> Function:
    """Wrapped only while compiling, since the wrapper imports Dynamo."""
    return torch.compiler.disable(function, reason=reason) if torch.compiler.is_compiling() else function


def only_real(x: Tensor, real: Tensor | None) -> Tensor:
    """`(batch, heads, length, size)` with zeros at padded tokens, which may have held NaN."""
    return x if real is None or (is_free_to_read(real) and real.all()) else x.where(real[:, None, :, None], 0)
