"""These functions convert between number formats, and do arithmetic on packed values.

`kind` is PTX's name for a type: `f32`, `f16` or `bf16`. A *pair* is an Int32 that holds two 16-bit values, the first in
its low half.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32

from .arithmetic import fabs, fmax, fmin, mul_rn, where
from .asm import as_bits, as_float, compute, statement


def prmt(low: Any, high: Any, order: Any) -> Int32:
    """Pick four of the eight bytes of two words. Each hexadecimal digit of `order`, lowest first, is the index of one."""
    return compute("prmt.b32 $0, $1, $2, $3;", low, high, order)


def pack(kind: str, low: Any, high: Any) -> Int32:
    """Round two floats to a pair."""
    return compute(f"cvt.rn.{kind}x2.f32 $0, $2, $1;", low, high)


def pack_pairs(kind: str, values: list[Float32]) -> list[Int32]:
    """Round an even number of floats to pairs of neighbours."""
    return [pack(kind, *values[i : i + 2]) for i in range(0, len(values), 2)]


def unpack(kind: str, pair: Int32) -> list[Float32]:
    """Convert a pair to two floats."""
    if kind == "bf16":
        return [as_float(pair << 16), as_float(pair & -65536)]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return statement(text, pair, results=[Float32] * 2, pure=True)


def widen_e4m3(word: Int32, has_fp8: bool = True) -> list[Int32]:
    """Convert four e4m3 values to two f16 pairs, exactly. Before sm_89, which has an instruction for it, the bits are moved by hand."""
    if not has_fp8:
        spread = [prmt(word, 0, order) for order in (0x1404, 0x3424)]  # each value in the upper byte of a half
        sizes = [pair >> 1 & 0x3F803F80 for pair in spread]
        # As f16 those bits are the value over 256. All ones, which is NaN, carries into the exponent's top bit.
        pairs = [pair & -0x7FFF8000 | size | size + 0x00800080 & 0x40004000 for pair, size in zip(spread, sizes, strict=True)]
        return [mul_pairs("f16", pair, 0x5C005C00) for pair in pairs]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"
    return statement(text, word, results=[Int32] * 2, pure=True)


def widen_int8(word: Int32) -> list[Int32]:
    """Convert four int8 values to two f16 pairs, exactly.

    x + 128 becomes the low mantissa byte of the f16 number 1024, and then 1152 is subtracted.
    """
    biased = word ^ Int32(0x80808080 - (1 << 32))
    return [compute("sub.rn.f16x2 $0, $1, $2;", prmt(biased, 0x64, order), 0x64806480) for order in (0x4140, 0x4342)]


WIDEN = {"e4m3": widen_e4m3, "int8": widen_int8}
E2M1_AS_E4M3 = 2.0**-6


def e2m1_to_e4m3(word: Int32) -> list[Int32]:
    """Convert eight e2m1 values to two words of e4m3, the even values and the odd ones, each times `E2M1_AS_E4M3`, exactly."""
    signs, magnitudes = Int32(0x80808080 - (1 << 32)), 0x1C1C1C1C
    return [word << 4 & signs | word << 2 & magnitudes, word & signs | word >> 2 & magnitudes]


def _minifloat(value: Float32, largest: float, mantissa_bits: int, least_exponent: int) -> Int32:
    """Return the bits of |value| in a small floating-point type, rounded to nearest even. NaN and overflow give `largest`."""
    value = fmin(fabs(value), largest)
    # Adding a number whose last place is the small type's rounds as that type does.
    large = as_float((as_bits(fmax(value, 2.0**least_exponent)) & 0x7F800000) + (23 - mantissa_bits << 23))
    rounded = compute("{ .reg .f32 sum; add.rn.f32 sum, $1, $2; sub.rn.f32 $0, sum, $2; }", value, large, kind=Float32)
    return as_bits(mul_rn(rounded, Float32(2.0 ** (-126 - least_exponent)))) >> 23 - mantissa_bits


def narrow_to_e2m1(values: Sequence[Float32]) -> Int32:
    """Convert eight floats to a word of e2m1, rounded to nearest even and saturated. NaN becomes 6."""
    codes = [_minifloat(value, 6.0, 1, 0) | where(value == value, as_bits(value) >> 28 & 8, 0) for value in values]
    return sum(code << 4 * number for number, code in enumerate(codes))


def narrow_to_e4m3(values: Sequence[Float32], has_fp8: bool = True) -> Int32:
    """Convert four floats to a word of e4m3, rounded to nearest even and saturated. NaN stays NaN. sm_89 has an instruction for it."""
    if not has_fp8:
        codes = [where(value == value, _minifloat(value, 448.0, 3, -6) | as_bits(value) >> 24 & 0x80, 0x7F) for value in values]
        return sum(code << 8 * number for number, code in enumerate(codes))
    halves = "cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
    return compute(f"{{ .reg .b16 low, high; {halves} mov.b32 $0, {{low, high}}; }}", *values)


def narrow_to_int8(values: Sequence[Float32]) -> Int32:
    """Convert four floats to a word of int8, rounded to nearest even and saturated. NaN becomes 0."""
    a, b, c, d = (compute("cvt.rni.sat.s8.f32 $0, $1;", value) for value in values)
    return prmt(prmt(a, b, 0x40), prmt(c, d, 0x40), 0x5410)


def rounded_to_float16(value: Float32, mode: str) -> Int32:
    """Return the bits of a float rounded to float16, downwards if `mode` is "rm" and upwards if it is "rp"."""
    return compute(f"{{ .reg .b16 half; cvt.{mode}.f16.f32 half, $1; cvt.u32.u16 $0, half; }}", value)


def mul_pairs(kind: str, a: Int32, b: Int32) -> Int32:
    """Multiply two pairs. It is an fma that adds -0, because sm_80 has no plain bf16 product."""
    return compute(f"fma.rn.{kind}x2 $0, $1, $2, $3;", a, b, 0x80008000)


def max_abs_pairs(kind: str, a: Int32, b: Int32) -> Int32:
    """Return the greater magnitude in each half of two pairs. The result's signs mean nothing. It needs sm_86 or later."""
    return compute(f"max.xorsign.abs.{kind}x2 $0, $1, $2;", a, b)


def _whole_word(kind: str) -> str:
    return kind if kind == "f32" else f"{kind}x2"


def set_compare(test: str, kind: str, a: Int32, b: Int32, packed_bfloat16: bool) -> Int32:
    """Compare two f32 words or two pairs by a PTX test, and return all ones in the word or half where it holds.

    Without `packed_bfloat16`, which needs sm_90, each half of a bf16 pair is compared as a float32.
    """
    if kind == "bf16" and not packed_bfloat16:
        low, high = set_compare(test, "f32", a << 16, b << 16, False), set_compare(test, "f32", a & -0x10000, b & -0x10000, False)
        return low & 0xFFFF | high & -0x10000
    return compute(f"set.{test}.u32.{_whole_word(kind)} $0, $1, $2;", a, b)


def max_nan(kind: str, a: Int32, b: Int32) -> Int32:
    """Return the maximum of two f32 words, or of each half of two pairs. It is NaN if either operand is."""
    return compute(f"max.NaN.{_whole_word(kind)} $0, $1, $2;", a, b)


def add_flag(test: str, mask: Int32, a: Int32, b: Int32, bit: int) -> Int32:
    """Add `bit` to a mask if a PTX test of two f32 words holds. This takes one instruction less than `set_compare` would."""
    text = f"{{ .reg .pred p; setp.{test}.f32 p, $2, $3; @p add.s32 $0, $0, {bit}; }}"
    return statement(text, mask, a, b, results=[Int32], tied=1, pure=True)[0]


def max_u16x2(a: Int32, b: Int32) -> Int32:
    """Return the larger of two words' unsigned halves, half by half. Needs sm_90 or later."""
    return compute("max.u16x2 $0, $1, $2;", a, b)
