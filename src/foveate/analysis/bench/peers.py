"""The other ways to compute a row, each at its best: what can be prepared before the clock starts, is."""

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import elu, pad, scaled_dot_product_attention

from foveate.analysis.bench.ladder import PairRule, Row
from foveate.patterns import Full, Swin

sdpa = partial(scaled_dot_product_attention, enable_gqa=True)


class Packed(NamedTuple):
    """One step's documents, in the form that each contender wants."""

    lengths: list[int]
    offsets: Tensor  # (documents + 1,) int32
    documents: Tensor  # (1, length)

    @staticmethod
    def of(lengths: list[int], device: torch.device) -> "Packed":
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        return Packed(lengths, offsets, torch.repeat_interleave(offsets.diff())[None])

    def restrict(self, rule: PairRule) -> PairRule:
        document = self.documents[0]
        return lambda i, j: rule(i, j) & (document[i] == document[j])


Attend = Callable[[Tensor, Tensor, Tensor, Packed | None], Tensor]


class Peer(NamedTuple):
    name: str
    setting: str  # of the peers with one name, the fastest counts
    prepare: Callable[[], Attend]
    is_yardstick: bool = False  # it computes something else, the same for every row of that size and causality


def peers_for(row: Row, device: torch.device, dtype: torch.dtype) -> list[Peer]:
    if row.method is not None:
        peers = [peer._replace(is_yardstick=True) for peer in dense_peers(row, device, "dense SDPA")]
        if row.kind == "linear" and device.type == "cuda" and find_spec("fla"):
            peers += [Peer("flash-linear-attention", name, partial(_fla, name)) for name in ("chunk", "fused_chunk")]
        return peers
    blocks = (128, 32) if device.type == "cpu" else (128, 64)
    peers = [Peer("FlexAttention", f"blocks of {block}", partial(_flex, row, block, device)) for block in blocks]
    if row.kind == "dense":
        peers += dense_peers(row, device, "SDPA")
    elif device.type == "cpu" or isinstance(row.pattern, Full):
        peers.append(Peer("masked SDPA", "", partial(_masked_sdpa, row, device, dtype)))
        if row.document_lengths:
            peers.append(Peer("SDPA by document", "", lambda: _sdpa_by_document))
        for rows in (64, 256, 1024) if row.window else ():
            peers.append(Peer("SDPA by chunk", f"{rows} rows", partial(_sdpa_by_chunk, row, rows, dtype)))
    if isinstance(row.pattern, Swin):
        peers.append(Peer("SDPA by window", "compiled", partial(_sdpa_by_window, row, row.pattern, device)))
    if device.type == "cuda" and (row.window or row.document_lengths):
        peers.append(Peer("FlashAttention-2", "in PyTorch", partial(_flash_in_pytorch, row)))
        if find_spec("flash_attn"):
            peers.append(Peer("FlashAttention-2", "flash-attn", partial(_flash_attn, row)))
    return peers


def dense_peers(row: Row, device: torch.device, name: str) -> list[Peer]:
    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    backends |= {"cuDNN": SDPBackend.CUDNN_ATTENTION} if device.type == "cuda" else {}
    return [Peer(name, kind, partial(_sdpa, backend, row.pattern.is_causal())) for kind, backend in backends.items()]


def _flex(row: Row, block: int, device: torch.device) -> Attend:
    length, options = row.size.length, None
    if device.type == "cuda" and block < 128:
        options = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), block)
    # Uncompiled, building the block mask takes seconds and gigabytes.
    build, attend = (torch.compile(x, dynamic=False, fullgraph=True) for x in (create_block_mask, flex_attention))

    def block_mask(rule: PairRule) -> Any:
        return build(lambda b, h, i, j: rule(i, j), None, None, length, length, device, block)

    fixed = None if row.document_lengths or isinstance(row.pattern, Full) else block_mask(row.rule)

    pair_bias = row.pair_bias
    score_mod = None if pair_bias is None else lambda score, b, h, i, j: score + pair_bias(h, i, j)

    def call(q: Tensor, k: Tensor, v: Tensor, packed: Packed | None) -> Any:
        mask = block_mask(packed.restrict(row.rule)) if packed else fixed
        return attend(q, k, v, score_mod, block_mask=mask, enable_gqa=True, kernel_options=options)

    return call


def _sdpa(backend: SDPBackend, causal: bool) -> Attend:
    def call(q: Tensor, k: Tensor, v: Tensor, packed: Packed | None) -> Tensor:
        with sdpa_kernel(backend):
            return sdpa(q, k, v, is_causal=causal)

    return call


@torch.no_grad()
def _masked_sdpa(row: Row, device: torch.device, dtype: torch.dtype) -> Attend:
    """A bias is spelled out beforehand and gets no gradient, which keeps SDPA on its fastest kernel."""
    index = torch.arange(row.size.length, dtype=torch.int32, device=device)
    fixed = None if row.document_lengths else _additive(row.rule, index, index, dtype)
    if fixed is not None and row.pair_bias is not None:
        fixed, heads = fixed.repeat(1, row.size.heads, 1, 1), torch.arange(row.size.heads, device=device)[:, None, None]
        for part, rows in zip(fixed.split(256, 2), index.split(256)):
            part += row.pair_bias(heads, rows[:, None], index)
    return lambda q, k, v, packed: sdpa(
        q, k, v, attn_mask=_additive(packed.restrict(row.rule), index, index, dtype) if packed else fixed
    )


def _sdpa_by_document(q: Tensor, k: Tensor, v: Tensor, packed: Packed | None) -> Tensor:
    assert packed is not None
    documents = zip(*(x.split(packed.lengths, 2) for x in (q, k, v)))
    return torch.cat([sdpa(q, k, v, is_causal=True) for q, k, v in documents], 2)


def _sdpa_by_chunk(row: Row, rows: int, dtype: torch.dtype) -> Attend:
    assert row.window is not None
    (before, after), index = row.window, torch.arange(row.size.length, dtype=torch.int32)
    # Aligned spans suit the kernel's vectors.
    spans = [slice(max(0, (top - before) // 16 * 16), top + rows + after) for top in range(0, len(index), rows)]
    masks = [_additive(row.rule, chunk, index[span], dtype) for chunk, span in zip(index.split(rows), spans)]
    return lambda q, k, v, packed: torch.cat(
        [sdpa(chunk, k[:, :, span], v[:, :, span], mask) for chunk, span, mask in zip(q.split(rows, 2), spans, masks)],
        2,
    )


def _sdpa_by_window(row: Row, swin: Swin, device: torch.device) -> Attend:
    """Pad the grid to whole windows, roll it and cut it up, as Swin's own code does."""
    (height, width), (tall, wide), (down, across) = swin.grid, swin.size, swin.shift
    high, long = height + -height % tall, width + -width % wide

    def partition(x: Tensor) -> Tensor:
        x = pad(x.unflatten(2, swin.grid), (0, 0, 0, long - width, 0, high - height)).roll((-down, -across), (2, 3))
        x = x.unflatten(3, (-1, wide)).unflatten(2, (-1, tall)).transpose(3, 4)
        return x.reshape(len(x), -1, tall * wide, x.shape[-1])

    index = partition(torch.arange(1, row.size.length + 1, device=device).view(1, 1, -1, 1))[0] - 1
    i, j, heads = index, index.mT, torch.arange(row.size.heads, device=device)[:, None, None, None]
    hidden = ~(row.rule(i, j) & (j >= 0)) & (i >= 0)

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert row.pair_bias is not None
        bias = row.pair_bias(heads, i[:1], j[:1]).masked_fill(hidden, -torch.inf).flatten(0, 1)[None].to(q.dtype)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        out = sdpa(partition(q), partition(k), partition(v), bias)
        out = out.reshape(*q.shape[:2], high // tall, -1, tall, wide, q.shape[3]).transpose(3, 4)
        return (
            out.reshape(*q.shape[:2], high, long, -1).roll((down, across), (2, 3))[:, :, :height, :width].flatten(2, 3)
        )

    compiled = torch.compile(call, dynamic=False)
    return lambda q, k, v, packed: compiled(q, k, v)


def _flash_in_pytorch(row: Row) -> Attend:
    before, after = row.window or (None, None)

    def kernel(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None, longest: int) -> Tensor:
        arguments = offsets, offsets, longest, longest, 0.0, row.window is None, False
        return torch.ops.aten._flash_attention_forward(
            q, k, v, *arguments, window_size_left=before, window_size_right=after
        )[0]

    return partial(_tokens_first, kernel)


def _flash_attn(row: Row) -> Attend:
    library = importlib.import_module("flash_attn")

    def kernel(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None, longest: int) -> Tensor:
        if offsets is None:
            return library.flash_attn_func(q, k, v, window_size=row.window)
        return library.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, causal=True)

    return partial(_tokens_first, kernel)


def _fla(kernel: str) -> Attend:
    """Its kernels have heads inside tokens and do not group them. The feature map is the caller's, and is compiled."""
    scan = getattr(importlib.import_module("fla.ops.linear_attn"), f"{kernel}_linear_attn")
    features = torch.compile(lambda x: (elu(x) + 1).transpose(1, 2).contiguous(), dynamic=False)

    def call(q: Tensor, k: Tensor, v: Tensor, packed: Packed | None) -> Tensor:
        q, k, v = features(q), features(k), v.transpose(1, 2)
        if (group := q.shape[2] // k.shape[2]) > 1:
            k, v = (x.repeat_interleave(group, 2) for x in (k, v))
        return scan(q, k, v, normalize=True)[0].transpose(1, 2)

    return call


def _tokens_first(kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, packed: Packed | None) -> Tensor:
    """FlashAttention has heads inside tokens, and no batch axis for packed documents."""
    if packed is None:
        return kernel(*(x.transpose(1, 2) for x in (q, k, v)), None, q.shape[2]).transpose(1, 2)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
    return kernel(q, k, v, packed.offsets, max(packed.lengths)).transpose(0, 1)[None]


def _additive(rule: PairRule, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """SDPA would convert a bool mask to this at every call."""
    return rows.new_zeros((), dtype=dtype).where(rule(rows[:, None], columns), -torch.inf)
