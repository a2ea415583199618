"""These functions wrap the tensor-core products, and the matrix loads and stores that feed them.

`kind` is PTX's name for a 16-bit type: `f16` or `bf16`. A *pair* is an Int32 that holds two such values, the first in
its low half.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64

from .arithmetic import join_words, shift_right
from .asm import registers, statement


def ldmatrix(address: Int32, count: int = 4, transposed: bool = False) -> list[Int32]:
    """Load 1, 2 or 4 matrices of 8 x 8 16-bit values. Lane 8 m + r gives the address of row r of matrix m."""
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {registers(0, count)}, [${count}];"
    return statement(text, address, results=[Int32] * count)


def stmatrix(address: Int32, *pairs: Int32, transposed: bool = False) -> None:
    """Store 1, 2 or 4 matrices in the layout of `ldmatrix`. It needs sm_90 or later."""
    text = f"stmatrix.sync.aligned.m8n8.x{len(pairs)}{'.trans' * transposed}.shared.b16 [$0], {registers(1, len(pairs))};"
    statement(text, address, *pairs)


def movmatrix(pair: Int32) -> Int32:
    """Transpose the 8 x 8 matrix that a warp holds in one register."""
    return statement("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", pair, results=[Int32])[0]


def mma_sync(kind: str, sums: Sequence[Any], a: Sequence[Int32], b: Sequence[Int32]) -> list[Float32]:
    """Return sums [16, 8] + a [16, 16] @ b [16, 8]. A thread holds them in 4, 4 and 2 registers."""
    operands = f"{registers(0, 4)}, {registers(8, 4)}, {registers(12, 2)}, {registers(4, 4)}"
    return statement(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};", *sums, *a, *b, results=[Float32] * 4)


def scale_rows(sums: Sequence[Float32], factors: Sequence[Float32]) -> list[Float32]:
    """Scale a thread's accumulators. They lie in two rows of the product, and `factors` has one for each row."""
    return [value * factors[number >> 1 & 1] for number, value in enumerate(sums)]


def smem_descriptor(address: Int32, leading_bytes: int, stride_bytes: int, swizzle: int = 0) -> Int64:
    """Build the descriptor of a wgmma operand in shared memory.

    `swizzle` is 0, 32, 64 or 128 bytes. Adding n to the descriptor advances its address by 16 n bytes.
    """
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    low = shift_right(address & 0x3FFFF, 4) | (leading_bytes >> 4 << 16)
    return join_words(low, stride_bytes >> 4 | mode << 30)


def wgmma(kind: str, sums: Sequence[Float32] | int, a: Int64 | Sequence[Int32], b: Int64, transposed: bool = False) -> list[Float32]:
    """Start sums [64, n] + a [64, 16] @ b [16, n] in a warpgroup. It needs sm_90a.

    `sums` is n / 2 registers, or the number n to start from zero. `a` is four registers or a descriptor, and `b` is a
    descriptor. In shared memory the operands are K-major, except that `transposed` makes `b` N-major. Nothing may touch
    the result before `wgmma_wait`.
    """
    old = [] if isinstance(sums, int) else list(sums)
    count = sums // 2 if isinstance(sums, int) else len(old)
    first, in_memory = count + len(old), isinstance(a, Int64)
    operands = [a, b] if in_memory else [*a, b]
    factors = f"${first}, ${first + 1}" if in_memory else f"{registers(first, 4)}, ${first + 4}"
    transposes = "" if kind == "e4m3" else ", 0" * in_memory + f", {int(transposed)}"
    shape = f"m64n{2 * count}k{32 if kind == 'e4m3' else 16}.f32.{kind}.{kind}"
    text = f"wgmma.mma_async.sync.aligned.{shape} {registers(0, count)}, {factors}, {int(bool(old))}, 1, 1{transposes};"
    return statement(text, *old, *operands, results=[Float32] * count, tied=len(old))


def wgmma_fence() -> None:
    """Order earlier register accesses before the next wgmma. It is needed whenever other instructions touched its registers."""
    statement("wgmma.fence.sync.aligned;")


def wgmma_commit() -> None:
    statement("wgmma.commit_group.sync.aligned;")


def wgmma_wait(pending: int = 0) -> None:
    """Wait until at most `pending` of the latest wgmma groups are in flight. The caller must then `pin` their results."""
    statement(f"wgmma.wait_group.sync.aligned {pending};")


def fence_proxy_async() -> None:
    """Make this thread's writes to shared memory visible to wgmma and bulk copies. Call it before the barrier."""
    statement("fence.proxy.async.shared::cta;")
