"""Comparing and rounding scores in the formats that they are stored in."""

from cutlass import Float32, Int32

from .asm import compute


def greater_or_nan(kind: str, a: Int32, b: Int32, packed_bfloat16: bool) -> Int32:
    """All ones in the word, or in each half of it, where a > b or either is NaN. Before sm_90, bfloat16 goes by way of float32."""
    if kind == "bf16" and not packed_bfloat16:
        low, high = greater_or_nan("f32", a << 16, b << 16, False), greater_or_nan("f32", a & -0x10000, b & -0x10000, False)
        return low & 0xFFFF | high & -0x10000
    return compute(f"set.gtu.u32.{kind if kind == 'f32' else kind + 'x2'} $0, $1, $2;", a, b)


def float16_below(value: Float32) -> Int32:
    """The bits of the greatest float16 that is not above the value."""
    return compute("{ .reg .b16 half; cvt.rm.f16.f32 half, $1; cvt.u32.u16 $0, half; }", value)
