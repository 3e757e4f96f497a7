"""How the operands of products are rounded. All of them keep float32's range, which states and `1 / mass` need."""

import triton
import triton.language as tl

BFLOAT16 = tl.constexpr(0)
TF32 = tl.constexpr(1)  # also for float16, whose ten bits it has
TF32_THRICE = tl.constexpr(2)  # for float32 features beside half-precision values: signed features cancel
FLOAT32 = tl.constexpr(3)


@triton.jit
def rounded(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """`x` as tensor cores will see it. Sums taken beside a product use the same numbers, so their errors cancel."""
    if TILING.precision == BFLOAT16:
        x = x.to(tl.bfloat16)
    elif TILING.precision == TF32 and x.dtype == tl.float32:
        # Tensor cores would truncate. Half a step is added as a float, since a carry between bits could erase a NaN.
        x += _leading(x, 0) * 2.0**-11
        x = _leading(x, 10)
    else:
        x = x.to(tl.float32)
    return x


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    MODE: tl.constexpr = "tf32" if TILING.precision == TF32 else "tf32x3" if TILING.precision == TF32_THRICE else "ieee"
    return tl.dot(left, right, total, input_precision=MODE)


@triton.jit
def _leading(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -(1 << (23 - BITS))).to(tl.float32, bitcast=True)
