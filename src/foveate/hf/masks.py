"""A model's own mask, as a small description in place of a `(batch, 1, q_len, kv_len)` tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from foveate.hf.probing import Probe, shifted
from foveate.patterns import Causal, Full, Mask, Pattern, Rule, Window

HIDDEN = -9000  # an additive mask hides a pair with anything below this: some use -10,000, which bfloat16 rounds
FEW_PAIRS = 256 * 256  # of one head. Up to here a CPU is faster with a dense mask or bias than with tiles.
_NOT_A_TENSOR = "this model cannot run on foveate: it works on its attention mask outside AttentionInterface"


@dataclass(eq=False)
class ModelMask:
    """A query sees the real keys that lie in both `pattern` and its range. The layers of a forward pass share one."""

    pattern: Pattern
    causal: bool
    batch: int
    q_len: int
    kv_len: int
    key_mask: Tensor | None = None  # (batch, kv_len)
    key_ranges: Tensor | None = None  # (2, batch or 1, q_len)
    cuts: Tensor | None = None  # (batch or 1, kv_len) True where a packed document may start
    first_query: Tensor | None = None  # () the first query's slot, unless the queries are known to be the last slots
    dropped: Tensor | None = None  # (batch or 1, 1) how many real tokens a sliding cache has let go
    kv_offset: int = 0  # the same with the padding
    spare: int = 0  # unused slots of a static cache, which follow the `kv_len` keys and are cut off
    bias: Tensor | None = None  # (batch or 1, heads or 1, q_len, kv_len) an additive mask that does more than hide
    is_dense: bool = False  # it came as a tensor, which does not tell where the queries lie in a cache
    is_local: bool = False  # it has a window or chunks, even if they hide nothing at this length
    local_size: int | None = None  # of those, if the model has told
    is_plain: bool = True  # it is known to have no window, chunks or overlay
    layouts: dict[Any, Any] = field(default_factory=dict)  # what the layers have worked out from this mask

    # transformers hands a mask with four axes on as it is.
    ndim: ClassVar[int] = 4

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, 1, self.q_len, self.kv_len

    @property
    def is_partial(self) -> bool:
        """Whether the queries are other than the keys: there is a cache, or this is cross-attention."""
        return self.q_len != self.kv_len or self.first_query is not None or self.dropped is not None

    @property
    def is_bare(self) -> bool:
        """Whether `causal` tells all that it hides."""
        has_tensors = self.key_mask is not None or self.key_ranges is not None
        return not has_tensors and type(self.pattern) is (Causal if self.causal else Full)

    def has_overlay(self) -> bool:
        """Whether it takes more than padding, causality and packed documents to describe it."""
        if self.is_plain or self.kv_len == 1:
            return False
        if self.key_ranges is None or self.cuts is None:
            return True
        if torch.compiler.is_compiling():
            return False
        rows = torch.arange(self.q_len, device=self.cuts.device)
        starts, stops = self.key_ranges
        differs = (starts != (rows * self.cuts).cummax(1).values) | ((stops != rows + 1) & self.causal)
        self.is_plain = not differs.any()
        return not self.is_plain

    def drop_causality(self) -> None:
        """Wherever transformers gives SDPA no mask, and leaves it to the layer's `is_causal`."""
        is_narrow = self.local_size is not None and self.kv_len + self.spare >= self.local_size
        if type(self.pattern) is Causal and not self.is_partial and not is_narrow:
            self.pattern, self.causal = Full(), False

    def contiguous(self) -> "ModelMask":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_A_TENSOR)

    def __getitem__(self, other: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    def __add__(self, bias: Any) -> "ModelMask":
        """BEiT hands its relative bias to its layers within the mask."""
        if not (isinstance(bias, Tensor) and bias.ndim == 4 and bias.is_floating_point()) or self.causal:
            raise TypeError(_NOT_A_TENSOR)
        return replace(self, bias=bias if self.bias is None else self.bias + bias)

    __radd__ = __add__


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | ModelMask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> ModelMask:
    """The function for `AttentionMaskInterface`."""
    # With a static cache, `generate` makes the mask and the model asks again.
    if isinstance(attention_mask, ModelMask):
        return attention_mask
    # Only the makers of bidirectional masks pass this flag.
    causal = allow_is_bidirectional_skip is None and mask_function is not bidirectional_mask_function
    # transformers allows a skip only for a mask with no overlay, and not where a compiled step needs a constant form.
    may_simplify = bool(allow_is_causal_skip or allow_is_bidirectional_skip)
    may_read = may_simplify and not is_tracing(attention_mask)
    if isinstance(q_offset, Tensor):
        # This is a static cache's own counter, which the first layer advances.
        q_offset = int(q_offset) if may_read else q_offset.clone()
    first_query = q_offset - kv_offset
    spare = 0
    if causal and may_simplify and not isinstance(first_query, Tensor):
        spare = max(kv_length - q_length - first_query, 0)
        kv_length -= spare
    mask = ModelMask(Full(), causal, batch_size, q_length, kv_length, kv_offset=kv_offset, spare=spare)
    if attention_mask is not None:
        mask.key_mask = _key_mask(attention_mask, kv_length, kv_offset, may_read)
    if kv_offset:
        mask.dropped = (
            torch.full((1, 1), kv_offset, device=device)
            if attention_mask is None
            else attention_mask[:, :kv_offset].sum(1, keepdim=True)
        )
    if isinstance(first_query, Tensor):
        mask.first_query = first_query.reshape(())
    elif first_query != kv_length - q_length:
        mask.first_query = torch.full((), first_query, device=device)

    probe = Probe(mask_function, batch_size, q_length, kv_length, q_offset, kv_offset, torch.device(device))
    mask.is_local, mask.local_size = local_size is not None, local_size
    mask.is_plain = mask_function is causal_mask_function or mask_function is bidirectional_mask_function
    # An overlay joined by `or`, such as blocks of image tokens, need not leave one range.
    is_arbitrary = use_vmap or getattr(mask_function, "__name__", "") == "or_mask"
    if is_arbitrary:
        mask.pattern = Rule(shifted(mask_function, q_offset, kv_offset))
    elif mask.is_plain or (mask.is_local and may_read and probe.reaches_corners(causal)):
        if causal:
            _make_causal(mask, first_query, device)
        return mask
    else:
        mask.key_ranges = probe.key_ranges()
    # transformers looks for packed documents only where there is neither padding nor a cache.
    if not may_simplify and attention_mask is None and not mask.is_partial and q_length > 1:
        mask.cuts = probe.cuts(use_vmap)
    return mask


def from_argument(given: object, q: Tensor, k: Tensor, causal: bool, sliding_window: int | None) -> ModelMask:
    """For a layer whose mask did not come from `describe`: there is none, or the caller has made it."""
    q_len, kv_len = q.shape[2], k.shape[2]
    mask = ModelMask(Full(), causal, len(q), q_len, kv_len)
    if isinstance(given, Tensor) and given.ndim == 4:
        mask.pattern, mask.bias = _split(given)
        mask.is_dense = True
    elif given is not None:
        found = f"a tensor of {tuple(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
        raise TypeError(f"foveate takes a (batch, heads, q_len, kv_len) attention mask in a layer, not {found}")
    elif causal and q_len not in (1, kv_len):
        raise ValueError(f"a causal layer with no mask cannot tell where {q_len} queries lie among {kv_len} keys")
    elif sliding_window is not None:
        mask.pattern = Window(sliding_window - 1, 0 if causal else sliding_window - 1)
        mask.is_local, mask.is_plain = True, False
    elif causal:
        mask.pattern = Causal()
    return mask


def _key_mask(attention_mask: Tensor, kv_length: int, kv_offset: int, may_read: bool) -> Tensor | None:
    if attention_mask.ndim != 2:
        raise ValueError(f"attention_mask must have 2 or 4 axes, not {tuple(attention_mask.shape)}")
    padded = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    assert padded is not None
    key_mask = padded[:, kv_offset : kv_offset + kv_length]
    # Like transformers' SDPA, wait for the device once: a batch with no padding can take the vendor's kernel. The copy
    # keeps the mask for the backward pass, whatever the caller does to theirs.
    return None if may_read and key_mask.all() else key_mask.to(torch.bool, copy=True)


def _make_causal(mask: ModelMask, first_query: Tensor | int, device: torch.device | str) -> None:
    if mask.first_query is None and mask.key_mask is None:
        mask.pattern = Causal()
    elif mask.first_query is not None or mask.q_len > 1:
        # Ranges go by slot, so a padded query gets the model's own result, where `Causal` would skip it.
        stop = (torch.arange(1, mask.q_len + 1, dtype=torch.int32, device=device) + first_query).clamp(max=mask.kv_len)
        mask.key_ranges = torch.stack([torch.zeros_like(stop), stop])[:, None]


def _split(mask: Tensor) -> tuple[Pattern, Tensor | None]:
    """What a dense mask hides, and what it adds to the scores."""
    if mask.dtype == torch.bool:
        return Mask(mask), None
    if not mask.is_floating_point():
        raise ValueError(f"a 4-D attention mask must hold bools, or floats to add to the scores, not {mask.dtype}")
    # One entry or one row tells most biases from a mask, and saves reading the rest.
    may_only_hide = not (mask.requires_grad or is_tracing(mask) or starts_with_bias(mask))
    if may_only_hide and _only_hides(mask[:1, :, -1:]) and _only_hides(mask):
        return Mask(mask == 0), None
    # A bias with a plane for each head, such as Swin's, would take longer to plan than to add.
    return Mask(mask >= HIDDEN) if mask.shape[1] == 1 else Full(), mask


def starts_with_bias(mask: Tensor) -> bool:
    first = mask.as_strided((), ()).item() if type(mask) is Tensor and mask.numel() and not mask.is_meta else 0
    return first != 0 and first >= HIDDEN


def _only_hides(mask: Tensor) -> bool:
    return bool(((mask == 0) | (mask < HIDDEN)).all())
