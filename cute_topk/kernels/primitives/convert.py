"""Conversions between number formats, and arithmetic on the packed ones.

`kind` is PTX's name for a type: `f32`, `f16` or `bf16`. A pair is an Int32 that holds two 16-bit values, the first in its low half.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32

from .arithmetic import fabs, fmax, fmin, mul_rn, where
from .asm import as_bits, as_float, compute, statement


def prmt(low: Any, high: Any, order: Any) -> Int32:
    """Permute bytes. Each hexadecimal digit of `order`, lowest first, picks one of the eight."""
    return compute("prmt.b32 $0, $1, $2, $3;", low, high, order)


def pack(kind: str, low: Any, high: Any) -> Int32:
    """Two floats, rounded to a pair."""
    return compute(f"cvt.rn.{kind}x2.f32 $0, $2, $1;", low, high)


def unpack(kind: str, pair: Int32) -> list[Float32]:
    if kind == "bf16":
        return [as_float(pair << 16), as_float(pair & -65536)]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return statement(text, pair, results=[Float32] * 2, pure=True)


def widen_e4m3(word: Int32, has_fp8: bool = True) -> list[Int32]:
    """Four e4m3 values as two f16 pairs, exactly. Before sm_89, which has an instruction for it, the bits are moved by hand."""
    if not has_fp8:
        spread = [prmt(word, 0, order) for order in (0x1404, 0x3424)]  # each value in the upper byte of a half
        sizes = [pair >> 1 & 0x3F803F80 for pair in spread]
        # As f16 those bits are the value over 256. All ones, which is NaN, carries into the exponent's top bit.
        pairs = [pair & -0x7FFF8000 | size | size + 0x00800080 & 0x40004000 for pair, size in zip(spread, sizes, strict=True)]
        return [mul_pairs("f16", pair, 0x5C005C00) for pair in pairs]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"
    return statement(text, word, results=[Int32] * 2, pure=True)


def widen_int8(word: Int32) -> list[Int32]:
    """Four int8 values as two f16 pairs, exactly: x + 128 is made the low mantissa byte of 1024, and 1152 is taken off."""
    biased = word ^ Int32(0x80808080 - (1 << 32))
    return [compute("sub.rn.f16x2 $0, $1, $2;", prmt(biased, 0x64, order), 0x64806480) for order in (0x4140, 0x4342)]


WIDEN = {"e4m3": widen_e4m3, "int8": widen_int8}
E2M1_AS_E4M3 = 2.0**-6


def e2m1_to_e4m3(word: Int32) -> list[Int32]:
    """Eight e2m1 values as two words of e4m3, the even ones and the odd ones. Each comes out times `E2M1_AS_E4M3`, exactly."""
    signs, magnitudes = Int32(0x80808080 - (1 << 32)), 0x1C1C1C1C
    return [word << 4 & signs | word << 2 & magnitudes, word & signs | word >> 2 & magnitudes]


def _minifloat(value: Float32, largest: float, mantissa_bits: int, least_exponent: int) -> Int32:
    """A magnitude's bits in a small floating-point type, rounded to nearest even and saturated. NaN counts as the largest."""
    value = fmin(fabs(value), largest)
    # Adding a number whose last place is the small type's rounds as that type does.
    large = as_float((as_bits(fmax(value, 2.0**least_exponent)) & 0x7F800000) + (23 - mantissa_bits << 23))
    rounded = compute("{ .reg .f32 sum; add.rn.f32 sum, $1, $2; sub.rn.f32 $0, sum, $2; }", value, large, kind=Float32)
    return as_bits(mul_rn(rounded, Float32(2.0 ** (-126 - least_exponent)))) >> 23 - mantissa_bits


def narrow_to_e2m1(values: Sequence[Float32]) -> Int32:
    """Eight floats as one word, rounded to nearest even and saturated. NaN becomes 6."""
    codes = [_minifloat(value, 6.0, 1, 0) | where(value == value, as_bits(value) >> 28 & 8, 0) for value in values]
    return sum(code << 4 * number for number, code in enumerate(codes))


def narrow_to_e4m3(values: Sequence[Float32], has_fp8: bool = True) -> Int32:
    """Four floats as one word, rounded to nearest even and saturated; NaN stays NaN. sm_89 and later have an instruction for it."""
    if not has_fp8:
        codes = [where(value == value, _minifloat(value, 448.0, 3, -6) | as_bits(value) >> 24 & 0x80, 0x7F) for value in values]
        return sum(code << 8 * number for number, code in enumerate(codes))
    halves = "cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
    return compute(f"{{ .reg .b16 low, high; {halves} mov.b32 $0, {{low, high}}; }}", *values)


def narrow_to_int8(values: Sequence[Float32]) -> Int32:
    """Four floats as one word, rounded to nearest even and saturated; NaN becomes 0."""
    a, b, c, d = (compute("cvt.rni.sat.s8.f32 $0, $1;", value) for value in values)
    return prmt(prmt(a, b, 0x40), prmt(c, d, 0x40), 0x5410)


def rounded_to_float16(value: Float32, mode: str) -> Int32:
    """The bits of the next float16 downwards (`rm`) or upwards (`rp`)."""
    return compute(f"{{ .reg .b16 half; cvt.{mode}.f16.f32 half, $1; cvt.u32.u16 $0, half; }}", value)


def mul_pairs(kind: str, a: Int32, b: Int32) -> Int32:
    """Written as an fma with -0, because sm_80 has no plain bf16 product."""
    return compute(f"fma.rn.{kind}x2 $0, $1, $2, $3;", a, b, 0x80008000)


def max_abs_pairs(kind: str, a: Int32, b: Int32) -> Int32:
    """Of two pairs, half by half; the signs mean nothing. Needs sm_86 or later."""
    return compute(f"max.xorsign.abs.{kind}x2 $0, $1, $2;", a, b)


def _whole_word(kind: str) -> str:
    return kind if kind == "f32" else f"{kind}x2"


def set_compare(test: str, kind: str, a: Int32, b: Int32, packed_bfloat16: bool) -> Int32:
    """All ones in the word, or in each half of it, where a PTX comparison holds. Before sm_90, bfloat16 goes by way of float32."""
    if kind == "bf16" and not packed_bfloat16:
        low, high = set_compare(test, "f32", a << 16, b << 16, False), set_compare(test, "f32", a & -0x10000, b & -0x10000, False)
        return low & 0xFFFF | high & -0x10000
    return compute(f"set.{test}.u32.{_whole_word(kind)} $0, $1, $2;", a, b)


def max_nan(kind: str, a: Int32, b: Int32) -> Int32:
    """Of the words, or of each half. NaN if either is."""
    return compute(f"max.NaN.{_whole_word(kind)} $0, $1, $2;", a, b)


def add_flag(test: str, mask: Int32, a: Int32, b: Int32, bit: int) -> Int32:
    """The mask, plus a bit if a PTX comparison of two float32 holds. One instruction less than by way of `set_compare`."""
    text = f"{{ .reg .pred p; setp.{test}.f32 p, $2, $3; @p add.s32 $0, $0, {bit}; }}"
    return statement(text, mask, a, b, results=[Int32], tied=1, pure=True)[0]


def max_u16x2(a: Int32, b: Int32) -> Int32:
    """The larger of two words' unsigned halves, half by half. Needs sm_90 or later."""
    return compute("max.u16x2 $0, $1, $2;", a, b)
