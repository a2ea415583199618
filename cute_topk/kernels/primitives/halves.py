"""Comparing and rounding scores in the formats that they are stored in: `f32`, or pairs of `bf16` or `f16`."""

from cutlass import Float32, Int32

from .asm import compute, statement


def _whole_word(kind: str) -> str:
    return kind if kind == "f32" else f"{kind}x2"


def compare(test: str, kind: str, a: Int32, b: Int32, packed_bfloat16: bool) -> Int32:
    """All ones in the word, or in each half of it, where a PTX comparison holds. Before sm_90, bfloat16 goes by way of float32."""
    if kind == "bf16" and not packed_bfloat16:
        low, high = compare(test, "f32", a << 16, b << 16, False), compare(test, "f32", a & -0x10000, b & -0x10000, False)
        return low & 0xFFFF | high & -0x10000
    return compute(f"set.{test}.u32.{_whole_word(kind)} $0, $1, $2;", a, b)


def greatest(kind: str, a: Int32, b: Int32) -> Int32:
    """Of the words, or of each half. NaN if either is."""
    return compute(f"max.NaN.{_whole_word(kind)} $0, $1, $2;", a, b)


def rounded_to_float16(value: Float32, mode: str) -> Int32:
    """The bits of the next float16 downwards (`rm`) or upwards (`rp`)."""
    return compute(f"{{ .reg .b16 half; cvt.{mode}.f16.f32 half, $1; cvt.u32.u16 $0, half; }}", value)


def flagged(test: str, mask: Int32, a: Int32, b: Int32, bit: int) -> Int32:
    """The mask, plus a bit if a PTX comparison of two float32 holds. One instruction less than by way of `compare`."""
    text = f"{{ .reg .pred p; setp.{test}.f32 p, $2, $3; @p add.s32 $0, $0, {bit}; }}"
    return statement(text, mask, a, b, results=[Int32], tied=1, pure=True)[0]
