"""Scalar arithmetic that the DSL's operators lack, or would make slow: they divide and shift as signed, and round down."""

import math
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from ..contract import Divisor
from .asm import compute

INT_MIN, INT_MAX = -(1 << 31), (1 << 31) - 1
LOG2_E = math.log2(math.e)


def where(condition: Boolean, yes: Any, no: Any) -> Any:
    """`yes if condition else no` without a branch. Python numbers take the other side's type."""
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
    """0 <= value < limit in one comparison, for a limit that is not negative."""
    return Uint32(value) < Uint32(limit)


def shift_right(value: Int32, count: Any) -> Int32:
    """Shifts zeros in."""
    return Int32(Uint32(value) >> Uint32(count))


def divide(a: Any, b: Any) -> Int32:
    """Of unsigned 32-bit numbers."""
    return Int32(Uint32(a) // Uint32(b))


def divide_small(a: Int32, b: Int32) -> Int32:
    """`divide` for numbers below 2^21, in a third of the time."""
    return Int32((Float32(a) + 0.5) * rcp(Float32(b)))


def remainder(a: Any, b: Any) -> Int32:
    """Of unsigned 32-bit numbers."""
    return Int32(Uint32(a) % Uint32(b))


def mul_hi(a: Any, b: Any) -> Int32:
    """The upper half of an unsigned 32-bit product."""
    return compute("mul.hi.u32 $0, $1, $2;", a, b)


def to_u64(value: Any) -> Int64:
    """An unsigned 32-bit number as 64 bits."""
    return Int64(Uint32(value))


def bfind(value: Int32) -> Int32:
    """The number of the highest set bit; -1 for zero."""
    return compute("bfind.u32 $0, $1;", value)


def popc(value: Int32) -> Int32:
    return compute("popc.b32 $0, $1;", value)


def rcp(value: Float32) -> Float32:
    return compute("rcp.approx.ftz.f32 $0, $1;", value, kind=Float32)


def sqrt(value: Float32) -> Float32:
    return compute("sqrt.approx.ftz.f32 $0, $1;", value, kind=Float32)


def fmax(a: Any, b: Any) -> Float32:
    """Ignores a NaN."""
    return compute("max.f32 $0, $1, $2;", a, b, kind=Float32)


def fmax_nan(a: Any, b: Any) -> Float32:
    """The larger of two floats, or NaN if either is."""
    return compute("max.NaN.f32 $0, $1, $2;", a, b, kind=Float32)


def fmin(a: Any, b: Any) -> Float32:
    """Ignores a NaN."""
    return compute("min.f32 $0, $1, $2;", a, b, kind=Float32)


def exp2(value: Float32) -> Float32:
    return compute("ex2.approx.ftz.f32 $0, $1;", value, kind=Float32)


def log2(value: Float32) -> Float32:
    return compute("lg2.approx.ftz.f32 $0, $1;", value, kind=Float32)


def tanh(value: Float32) -> Float32:
    """Within about 1e-6 of the result, near zero too. A softcap multiplies the error, and the hardware's own tanh errs by 5e-4."""
    square = value * value
    series = value * fma(square, fma(square, fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    return where(square < 1 / 16, series, 1.0 - 2.0 * rcp(exp2(value * (2 * LOG2_E)) + 1.0))


def fma(a: Any, b: Any, c: Any) -> Float32:
    """a * b + c, rounded once."""
    return compute("fma.rn.f32 $0, $1, $2, $3;", a, b, c, kind=Float32)


def join_words(low: Any, high: Any) -> Int64:
    return compute("mov.b64 $0, {$1, $2};", low, high, kind=Int64)


def bfind_wide(value: Int64) -> Int32:
    """`bfind` of an unsigned 64-bit number."""
    return compute("bfind.u64 $0, $1;", value)


def fma_rm(a: Any, b: Any, c: Any) -> Float32:
    """a * b + c, rounded once and towards -inf. A NaN comes out with its sign bit clear."""
    return compute("fma.rm.f32 $0, $1, $2, $3;", a, b, c, kind=Float32)


def fabs(value: Float32) -> Float32:
    return compute("abs.f32 $0, $1;", value, kind=Float32)


def clamp_plainly(value: Int32, low: Any, high: Any) -> Int32:
    """`clamp` in just two instructions, which LLVM cannot merge with what follows into more."""
    return compute("max.s32 $0, $1, $2; min.s32 $0, $0, $3;", value, low, high)


def mad_lo(a: Int32, b: Any, c: Any) -> Int32:
    """Wrapping, and in one instruction of the pipeline that integer code leaves idle."""
    return compute("mad.lo.s32 $0, $1, $2, $3;", a, b, c)


def rcp_rn(value: Float32) -> Float32:
    return compute("rcp.rn.f32 $0, $1;", value, kind=Float32)


def div_rn(a: Any, b: Any) -> Float32:
    """The exactly rounded quotient, as PyTorch's is."""
    return compute("div.rn.f32 $0, $1, $2;", a, b, kind=Float32)


def mul_rn(a: Float32, b: Float32) -> Float32:
    """Rounded once, never fused into a neighbouring sum."""
    return compute("mul.rn.f32 $0, $1, $2;", a, b, kind=Float32)


@cute.jit
def divisor(value: Int32) -> Divisor:
    """Zero, which an absent source holds, counts as one. A division takes 200 cycles, so powers of two go round it."""
    value = maximum(value, 1)
    inverse = shift_right(Int32(-1), bfind(value))
    if value & (value - 1) != 0:
        inverse = divide(Int32(-1), value)
    return Divisor(value, inverse)


def fast_divmod(number: Int32, by: Divisor) -> tuple[Int32, Int32]:
    """Quotient and remainder of an unsigned number. The first estimate is never high, and low by at most one."""
    quotient = mul_hi(number, by.inverse)
    remainder = number - quotient * by.value
    exact = in_range(remainder, by.value)
    return where(exact, quotient, quotient + 1), where(exact, remainder, remainder - by.value)


def where_record(condition: Boolean, yes: Any, no: Any) -> Any:
    """One of two records of the same type, such as two sources' `Entries` or `PagedTensor`, field by field and without a branch."""
    if isinstance(yes, tuple):
        return type(yes)(*(where_record(condition, a, b) for a, b in zip(yes, no, strict=True)))
    return where(condition, yes, no)
