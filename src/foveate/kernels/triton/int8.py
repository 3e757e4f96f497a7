"""Products with pages of int8, in fewer instructions than their bytes take to arrive.

Features are read in pairs, since only 16-bit elements reach tensor cores transposed and in bulk. So queries and sums
are held as their even and their odd features. The scales go on the queries, the products and the weights, which are
far fewer than the keys and values.
"""

from typing import Any

import triton
import triton.language as tl

from foveate.kernels.triton.scattered import INTERPRETS
from foveate.kernels.triton.scores import product
from foveate.kernels.triton.vectors import padded, zeros


@triton.jit
def begin(q: tl.tensor, TILING: tl.constexpr) -> Any:
    """The halves of the queries, and of an empty sum."""
    if q.dtype == tl.float16:
        q = q.to(tl.bfloat16)  # whose range holds any scale, and whose rounding is finer than int8's
    nothing = zeros(TILING.height, half(TILING.value_size))
    return tl.split(tl.reshape(q, [q.shape[0], q.shape[1] // 2, 2])), (nothing, nothing)


@triton.jit
def token_scales(scales: tl.tensor, start: tl.tensor, is_seen: tl.tensor) -> Any:
    return _unpacked(tl.load(scales.to(tl.pointer_type(tl.int32)) + start + tl.arange(0, is_seen.shape[0]), is_seen, 0))


@triton.jit
def products(
    q: tl.tuple, keys: tl.tensor, channel_scales: tl.tensor, page: tl.tensor, start: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    even, odd = _unpacked(_pairs(channel_scales + page * TILING.size, 0, tl.arange(0, half(TILING.size)), TILING.size))
    k = _read(keys, start, q[0].dtype, TILING.width, TILING.size)
    total = product(q[0] * even[None, :], tl.trans(k[0]), None, TILING)
    return product(q[1] * odd[None, :], tl.trans(k[1]), total, TILING)


@triton.jit
def add_values(
    total: tl.tuple, shrink: tl.tensor, weights: tl.tensor, values: tl.tensor, start: tl.tensor, TILING: tl.constexpr
) -> Any:
    v, shrink = _read(values, start, weights.dtype, TILING.width, TILING.value_size), shrink[:, None]
    return product(weights, v[0], total[0] * shrink, TILING), product(weights, v[1], total[1] * shrink, TILING)


@triton.jit
def _read(pointer: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> Any:
    pairs = _pairs(pointer + start * SIZE, tl.arange(0, WIDTH)[:, None], tl.arange(0, half(SIZE))[None, :], SIZE)
    return _byte(pairs, 0).to(DTYPE), _byte(pairs, 8).to(DTYPE)


@triton.jit
def _pairs(pointer: tl.tensor, rows: tl.tensor, pairs: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each two features as one integer. A load of less than four bytes for each thread would not be asynchronous."""
    BITS: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
    WIDE: tl.constexpr = tl.uint16 if BITS == 8 else tl.uint32
    if SIZE % 2 == 0:
        found = tl.load(pointer.to(tl.pointer_type(WIDE)) + (rows * (SIZE // 2) + pairs), pairs < SIZE // 2, 0)
    else:
        even = pointer.to(tl.pointer_type(tl.uint8 if BITS == 8 else tl.uint16)) + (rows * SIZE + pairs * 2)
        found = tl.load(even, pairs * 2 < SIZE, 0).to(WIDE) | tl.load(even + 1, pairs < SIZE // 2, 0).to(WIDE) << BITS
    return found


@triton.jit
def _byte(pairs: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    if INTERPRETS:
        found = (pairs >> SHIFT).to(tl.int8).to(tl.bfloat16)
    else:
        found = tl.inline_asm_elementwise(conversion(SHIFT), "=r,r", [pairs], tl.bfloat16, is_pure=True, pack=2)
    return found


@triton.jit
def _unpacked(pairs: tl.tensor) -> Any:
    return pairs.to(tl.uint16).to(tl.bfloat16, bitcast=True), (pairs >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.constexpr_function
def conversion(shift: int) -> str:
    """PTX for two bytes at once. A byte is 128 plus its seven low bits, less 128, or less 256 if it is negative.

    Both terms are bfloat16 whose low bits are the byte's own. 0xEA is the table of `a & b | c`.
    """
    return f"""{{
        .reg .b32 bytes, low, sign, one;
        shr.u32 bytes, $1, {shift};
        lop3.b32 low, bytes, 0x007F007F, 0x43004300, 0xEA;
        lop3.b32 sign, bytes, 0x00800080, 0xC300C300, 0xEA;
        mov.b32 one, 0x3F803F80;
        fma.rn.bf16x2 $0, low, one, sign;
    }}"""


@triton.constexpr_function
def half(size: int) -> int:
    return padded((size + 1) // 2)
