"""Load and add at an address for each score, from the thread that holds it.

`tl.load` and `tl.atomic_add` deal the addresses out in a layout of their own, and so pass every tile through shared
memory. An instruction in PTX takes the layout of its operands. The interpreter runs no PTX, and has no layouts.
"""

import triton
import triton.language as tl

INTERPRETS = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def fetch(addresses: tl.tensor) -> tl.tensor:
    """As float32, from memory that the kernel does not write."""
    if INTERPRETS:
        values = tl.load(addresses)
    else:
        BITS: tl.constexpr = addresses.dtype.element_ty.primitive_bitwidth
        values = tl.inline_asm_elementwise(
            _load(BITS), _load_registers(BITS), [addresses], addresses.dtype.element_ty, is_pure=True, pack=1
        )
    return values.to(tl.float32)


@triton.jit
def fetch_byte(addresses: tl.tensor) -> tl.tensor:
    """Likewise, as int32: PTX has no registers of one byte."""
    if INTERPRETS:
        values = tl.load(addresses).to(tl.int32)
    else:
        values = tl.inline_asm_elementwise(_load(8), _load_registers(32), [addresses], tl.int32, is_pure=True, pack=1)
    return values


@triton.jit
def add(addresses: tl.tensor, terms: tl.tensor, TILING: tl.constexpr) -> None:
    """Add float32 or int64 `terms` atomically. The address of a zero is not touched, and may be any."""
    # With fewer than 16 rows for each warp, several threads may hold a term. Only Triton's own atomic adds it once.
    if INTERPRETS or TILING.height < 16 * TILING.warps:
        tl.atomic_add(addresses, terms, terms != 0, sem="relaxed")
    elif terms.dtype == tl.int64:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.u64 p, $2, 0; @p red.global.add.u64 [$1], $2; }",
            "=r,l,l", [addresses.to(tl.int64), terms], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    else:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.neu.f32 p, $2, 0.0; @p red.global.add.f32 [$1], $2; }",
            "=r,l,f", [addresses.to(tl.int64), terms], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.constexpr_function
def _load(bits: int) -> str:
    return f"ld.global.nc.b{bits} $0, [$1];"


@triton.constexpr_function
def _load_registers(bits: int) -> str:
    return {16: "=h,l", 32: "=r,l", 64: "=l,l"}[bits]
