"""These functions supply the scalar arithmetic that the DSL's operators lack or make slow.

The DSL's `//` and `>>` treat an Int32 as signed, and its division rounds down, which costs extra instructions.
"""

import math
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ..contract import Divisor
from .asm import compute

INT_MIN, INT_MAX = -(1 << 31), (1 << 31) - 1
LOG2_E = math.log2(math.e)


def where(condition: Boolean, yes: Any, no: Any) -> Any:
    """Return `yes if condition else no` without a branch. A Python number takes the other operand's type."""
    literal = Float32 if isinstance(yes, float) or isinstance(no, float) else Int32
    kind = next((type(value) for value in (yes, no) if not isinstance(value, int | float)), literal)
    return kind(cutlass.select_(condition, kind(yes), kind(no)))


def minimum(a: Any, b: Any) -> Any:
    return where(a < b, a, b)


def maximum(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


def clamp(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


def in_range(value: Any, limit: Any) -> Boolean:
    """Test 0 <= value < limit in one unsigned comparison. The limit must not be negative."""
    return Uint32(value) < Uint32(limit)


def shift_right(value: Int32, count: Any) -> Int32:
    """Shift right logically, filling with zeros."""
    return Int32(Uint32(value) >> Uint32(count))


def divide(a: Any, b: Any) -> Int32:
    """Divide two numbers as unsigned 32-bit integers."""
    return Int32(Uint32(a) // Uint32(b))


def remainder(a: Any, b: Any) -> Int32:
    """Return the remainder of two numbers as unsigned 32-bit integers."""
    return Int32(Uint32(a) % Uint32(b))


def mul_hi(a: Any, b: Any) -> Int32:
    """Return the upper 32 bits of the product of two unsigned 32-bit numbers."""
    return compute("mul.hi.u32 $0, $1, $2;", a, b)


def to_u64(value: Any) -> Int64:
    """Zero-extend a 32-bit number to 64 bits."""
    return Int64(Uint32(value))


def bfind(value: Int32) -> Int32:
    """Return the index of the highest set bit, or -1 for zero."""
    return compute("bfind.u32 $0, $1;", value)


def popc(value: Int32) -> Int32:
    return compute("popc.b32 $0, $1;", value)


def rcp(value: Float32) -> Float32:
    return compute("rcp.approx.ftz.f32 $0, $1;", value, kind=Float32)


def sqrt(value: Float32) -> Float32:
    return compute("sqrt.approx.ftz.f32 $0, $1;", value, kind=Float32)


def fmax(a: Any, b: Any) -> Float32:
    """Return the greater of two floats. If one is NaN, return the other."""
    return compute("max.f32 $0, $1, $2;", a, b, kind=Float32)


def fmax_nan(a: Any, b: Any) -> Float32:
    """Return the larger of two floats, or NaN if either is."""
    return compute("max.NaN.f32 $0, $1, $2;", a, b, kind=Float32)


def fmin(a: Any, b: Any) -> Float32:
    """Return the lesser of two floats. If one is NaN, return the other."""
    return compute("min.f32 $0, $1, $2;", a, b, kind=Float32)


def exp2(value: Float32) -> Float32:
    return compute("ex2.approx.ftz.f32 $0, $1;", value, kind=Float32)


def log2(value: Float32) -> Float32:
    return compute("lg2.approx.ftz.f32 $0, $1;", value, kind=Float32)


def tanh(value: Float32) -> Float32:
    """Compute tanh to a relative error of about 1e-6, near zero too.

    The hardware's tanh.approx errs by 5e-4, and a softcap multiplies that error.
    """
    square = value * value
    series = value * fma(square, fma(square, fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    return where(square < 1 / 16, series, 1.0 - 2.0 * rcp(exp2(value * (2 * LOG2_E)) + 1.0))


def fma(a: Any, b: Any, c: Any) -> Float32:
    """Compute a * b + c with one rounding."""
    return compute("fma.rn.f32 $0, $1, $2, $3;", a, b, c, kind=Float32)


def join_words(low: Any, high: Any) -> Int64:
    """Join two 32-bit words into one 64-bit number."""
    return compute("mov.b64 $0, {$1, $2};", low, high, kind=Int64)


def bfind_wide(value: Int64) -> Int32:
    """Return the index of the highest set bit of a 64-bit number, or -1 for zero."""
    return compute("bfind.u64 $0, $1;", value)


def fma_rm(a: Any, b: Any, c: Any) -> Float32:
    """Compute a * b + c with one rounding, towards -inf. A NaN result has its sign bit clear."""
    return compute("fma.rm.f32 $0, $1, $2, $3;", a, b, c, kind=Float32)


def fabs(value: Float32) -> Float32:
    return compute("abs.f32 $0, $1;", value, kind=Float32)


def clamp_plainly(value: Int32, low: Any, high: Any) -> Int32:
    """Clamp in exactly two instructions. LLVM would combine `clamp` with the code after it, and emit more."""
    return compute("max.s32 $0, $1, $2; min.s32 $0, $0, $3;", value, low, high)


def mad_lo(a: Int32, b: Any, c: Any) -> Int32:
    """Compute the low 32 bits of a * b + c in one instruction, on the pipeline that other integer code leaves idle."""
    return compute("mad.lo.s32 $0, $1, $2, $3;", a, b, c)


def rcp_rn(value: Float32) -> Float32:
    return compute("rcp.rn.f32 $0, $1;", value, kind=Float32)


def div_rn(a: Any, b: Any) -> Float32:
    """Divide with correct rounding, as PyTorch does."""
    return compute("div.rn.f32 $0, $1, $2;", a, b, kind=Float32)


def mul_rn(a: Float32, b: Float32) -> Float32:
    """Multiply with a rounding of its own. The compiler never fuses this product into a neighbouring sum."""
    return compute("mul.rn.f32 $0, $1, $2;", a, b, kind=Float32)


@cute.jit
def divisor(value: Int32) -> Divisor:
    """Prepare a divisor. Zero, which the record of an absent argument holds, counts as one.

    The inverse takes a division of 200 cycles, so a power of two branches around it.
    """
    value = maximum(value, 1)
    inverse = shift_right(Int32(-1), bfind(value))
    if value & (value - 1) != 0:
        inverse = divide(Int32(-1), value)
    return Divisor(value, inverse)


def fast_divmod(number: Int32, by: Divisor) -> tuple[Int32, Int32]:
    """Return the quotient and the remainder of an unsigned number. The estimated quotient is exact or one too low."""
    quotient = mul_hi(number, by.inverse)
    remainder = number - quotient * by.value
    exact = in_range(remainder, by.value)
    return where(exact, quotient, quotient + 1), where(exact, remainder, remainder - by.value)


def where_record(condition: Boolean, yes: Any, no: Any) -> Any:
    """Choose between two records of the same type, such as two `PagedTensor`s, field by field and without a branch."""
    if isinstance(yes, tuple):
        return type(yes)(*(where_record(condition, a, b) for a, b in zip(yes, no, strict=True)))
    return where(condition, yes, no)
