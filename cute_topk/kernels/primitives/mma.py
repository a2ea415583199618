"""Tensor-core products, the matrix loads and stores that feed them, and conversions of packed pairs.

`kind` is PTX's name for a 16-bit type: `f16` or `bf16`. A pair is an Int32 whose low half comes first.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64

from .arithmetic import join_words, shift_right
from .asm import as_float, compute, registers, statement


def pack(kind: str, low: Any, high: Any) -> Int32:
    """Two floats, rounded to a pair."""
    return compute(f"cvt.rn.{kind}x2.f32 $0, $2, $1;", low, high)


def unpack(kind: str, pair: Int32) -> list[Float32]:
    if kind == "bf16":
        return [as_float(pair << 16), as_float(pair & -65536)]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return statement(text, pair, results=[Float32] * 2, pure=True)


def widen_e4m3(word: Int32) -> list[Int32]:
    """Four e4m3 values as two f16 pairs, exactly. Needs sm_89 or later."""
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"
    return statement(text, word, results=[Int32] * 2, pure=True)


def widen_int8(word: Int32) -> list[Int32]:
    """Four int8 values as two f16 pairs, exactly: x + 128 is made the low mantissa byte of 1024, and 1152 is taken off."""
    biased = word ^ Int32(0x80808080 - (1 << 32))
    return [compute("sub.rn.f16x2 $0, $1, $2;", permute_bytes(biased, 0x64, order), 0x64806480) for order in (0x4140, 0x4342)]


def multiply_pairs(kind: str, a: Int32, b: Int32) -> Int32:
    """Written as an fma with -0, because sm_80 has no plain bf16 product."""
    return compute(f"fma.rn.{kind}x2 $0, $1, $2, $3;", a, b, 0x80008000)


def permute_bytes(low: Any, high: Any, order: int) -> Int32:
    """Each hexadecimal digit of `order`, lowest first, picks one of the eight bytes."""
    return compute(f"prmt.b32 $0, $1, $2, {order};", low, high)


def load_matrices(address: Int32, count: int = 4, transposed: bool = False) -> list[Int32]:
    """1, 2 or 4 matrices of 8 x 8 16-bit values. Lane 8 m + r gives the address of matrix m's row r."""
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {registers(0, count)}, [${count}];"
    return statement(text, address, results=[Int32] * count)


def store_matrices(address: Int32, *pairs: Int32, transposed: bool = False) -> None:
    """The reverse of `load_matrices`. Needs sm_90 or later."""
    text = f"stmatrix.sync.aligned.m8n8.x{len(pairs)}{'.trans' * transposed}.shared.b16 [$0], {registers(1, len(pairs))};"
    statement(text, address, *pairs)


def transpose_matrix(pair: Int32) -> Int32:
    """Of the 8 x 8 matrix that a warp holds in one register."""
    return statement("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", pair, results=[Int32])[0]


def multiply_in_warp(kind: str, sums: Sequence[Any], a: Sequence[Int32], b: Sequence[Int32]) -> list[Float32]:
    """sums [16, 8] + a [16, 16] @ b [16, 8], from 4, 4 and 2 registers."""
    operands = f"{registers(0, 4)}, {registers(8, 4)}, {registers(12, 2)}, {registers(4, 4)}"
    return statement(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};", *sums, *a, *b, results=[Float32] * 4)


def scale_rows(sums: Sequence[Float32], factors: Sequence[Float32]) -> list[Float32]:
    """A thread's part of a product lies in two rows, each of which has its factor."""
    return [value * factors[number >> 1 & 1] for number, value in enumerate(sums)]


def describe_matrix(address: Int32, leading_bytes: int, stride_bytes: int, swizzle: int = 0) -> Int64:
    """A wgmma operand in shared memory. `swizzle` is 0, 32, 64 or 128 bytes. Adding n to the result moves it on by 16 n bytes."""
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    low = shift_right(address & 0x3FFFF, 4) | (leading_bytes >> 4 << 16)
    return join_words(low, stride_bytes >> 4 | mode << 30)


def multiply_in_group(
    kind: str, sums: Sequence[Float32] | int, a: Int64 | Sequence[Int32], b: Int64, transposed: bool = False
) -> list[Float32]:
    """Start sums [64, n] + a [64, 16] @ b [16, n] in a warpgroup. Needs sm_90a.

    `sums` is n / 2 registers, or the number n to start from zero. `a` is four registers
    or a descriptor. In memory the 16 summed values are contiguous, or with `transposed` b's n values are.
    Nothing may touch the result before `await_products`.
    """
    old = [] if isinstance(sums, int) else list(sums)
    count = sums // 2 if isinstance(sums, int) else len(old)
    first, in_memory = count + len(old), isinstance(a, Int64)
    operands = [a, b] if in_memory else [*a, b]
    flag = int(bool(old))
    factors = f"${first}, ${first + 1}, {flag}, 1, 1, 0" if in_memory else f"{registers(first, 4)}, ${first + 4}, {flag}, 1, 1"
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} {registers(0, count)}, {factors}, {int(transposed)};"
    return statement(text, *old, *operands, results=[Float32] * count, tied=len(old))


def begin_products() -> None:
    """Before a warpgroup's products, whenever other instructions have touched their registers."""
    statement("wgmma.fence.sync.aligned;")


def commit_products() -> None:
    statement("wgmma.commit_group.sync.aligned;")


def await_products(pending: int = 0) -> None:
    """Wait until at most this many of the latest groups of products are under way. Then `pin` their results."""
    statement(f"wgmma.wait_group.sync.aligned {pending};")


def pin(values: Sequence[Any]) -> list[Any]:
    """The same values. The compiler moves no use of them above this point, and none of the work behind them below it."""
    return statement("", *values, results=[type(value) for value in values], tied=len(values))


def publish_to_async_units() -> None:
    """Make this thread's writes to shared memory visible to wgmma and bulk copies, ahead of a barrier."""
    statement("fence.proxy.async.shared::cta;")


def larger_magnitudes(kind: str, a: Int32, b: Int32) -> Int32:
    """Of two pairs, half by half; the signs mean nothing. Needs sm_86 or later."""
    return compute(f"max.xorsign.abs.{kind}x2 $0, $1, $2;", a, b)
