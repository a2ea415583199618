"""Conversions to 8-bit types, and the exactly rounded arithmetic that keeps them bit-identical to PyTorch's."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from .asm import compute
from .mma import permute_bytes


def exact_reciprocal(value: Float32) -> Float32:
    return compute("rcp.rn.f32 $0, $1;", value, kind=Float32)


def exact_product(a: Float32, b: Float32) -> Float32:
    """Rounded once, never fused into a neighbouring sum."""
    return compute("mul.rn.f32 $0, $1, $2;", a, b, kind=Float32)


def narrow_to_e4m3(values: Sequence[Float32]) -> Int32:
    """Four floats as one word, rounded to nearest even and saturated; NaN stays NaN. Needs sm_89 or later."""
    halves = "cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
    return compute(f"{{ .reg .b16 low, high; {halves} mov.b32 $0, {{low, high}}; }}", *values)


def narrow_to_int8(values: Sequence[Float32]) -> Int32:
    """Four floats as one word, rounded to nearest even and saturated; NaN becomes 0."""
    a, b, c, d = (compute("cvt.rni.sat.s8.f32 $0, $1;", value) for value in values)
    return permute_bytes(permute_bytes(a, b, 0x40), permute_bytes(c, d, 0x40), 0x5410)
