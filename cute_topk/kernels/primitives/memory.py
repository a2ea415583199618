"""These functions wrap loads, stores, atomics and asynchronous copies.

An address's type gives its state space: an Int32 is in shared memory, and an Int64 is in global memory.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ..contract import FLOAT_DTYPES, Floats, PerRow
from .arithmetic import INT_MAX, INT_MIN, clamp, join_words, where
from .asm import registers, statement
from .convert import unpack

LINE_BYTES = 128  # of the L2 cache


def _space(address: Any) -> str:
    return "global" if isinstance(address, Int64) else "shared"


def _words(count: int) -> str:
    return "b32" if count == 1 else f"v{count}.b32"


def smem_base() -> Int32:
    """Return the address of the block's dynamic shared memory, which is aligned to 1,024 bytes."""
    return Int32(cute.arch.get_dyn_smem(Int32, 1024).toint())


def load_words(address: Any, count: int, kind: Any = Int32) -> list[Any]:
    """Load 1, 2 or 4 words of 32 bits as one aligned vector."""
    return statement(f"ld.{_space(address)}.{_words(count)} {registers(0, count)}, [${count}];", address, results=[kind] * count)


def load(address: Any, kind: Any = Int32, element: str = "b32") -> Any:
    """Load one `element`: a `b32`, or a narrower type such as `u16` or `s8`, which is extended to a word."""
    return statement(f"ld.{_space(address)}.{element} $0, [$1];", address, results=[kind])[0]


def load_if(when: Any, address: Any, otherwise: Any, kind: Any = Int32, element: str = "b32") -> Any:
    """Load one element if `when`. If not, return `otherwise` and access nothing."""
    text = f"ld.{_space(address)}.{element} $0, [$2];"
    return statement(text, kind(otherwise), address, results=[kind], tied=1, when=when)[0]


def store(address: Any, *words: Any, when: Any = None) -> None:
    """Store 1, 2 or 4 words of 32 bits as one aligned vector."""
    statement(f"st.{_space(address)}.{_words(len(words))} [$0], {registers(1, len(words))};", address, *words, when=when)


def store_narrow(address: Any, word: Int32, bits: int, when: Any = None) -> None:
    """Store the low 8, 16 or 32 bits of a word."""
    statement(f"st.{_space(address)}.u{bits} [$0], $1;", address, word, when=when)


def load_per_row(column: PerRow, row: Any, otherwise: Any = 0, when: Any = True) -> Int32:
    """Load a row's integer, saturated to 32 bits. Returns `otherwise` if the caller gave no such tensor, or unless `when`."""
    return Int32(clamp(load_per_row_wide(column, row, otherwise, when), Int64(INT_MIN), Int64(INT_MAX)))


def load_per_row_wide(column: PerRow, row: Any, otherwise: Any = 0, when: Any = True) -> Int64:
    """Load a row's integer as `load_per_row` does, but with all 64 bits."""
    address, present = column.address + Int64(row) * (column.step & -2), (column.address != 0) & when
    wide = (Int32(column.step) & 1) != 0
    low, high = load_if(present, address, otherwise), load_if(present & wide, address + 4, 0)
    return join_words(low, where(present & wide, high, low >> 31))


def load_float(numbers: Floats, index: Int64, when: Any, otherwise: float) -> Float32:
    """Load one number whose dtype is known only at run time. Unless `when`, return `otherwise` and access nothing."""
    single = numbers.dtype == FLOAT_DTYPES.index("float32")
    half = load_if(when & ~single, numbers.address + index * 2, 0, element="u16")
    widened = where(numbers.dtype == FLOAT_DTYPES.index("bfloat16"), unpack("bf16", half)[0], unpack("f16", half)[0])
    word = load_if(when & single, numbers.address + index * 4, otherwise, Float32)
    return where(when & ~single, widened, word)


def atomic_add(address: Int32, amount: Any, when: Any = None) -> Int32:
    """Add to a counter in shared memory, and return its old value. Unless `when`, the result is undefined."""
    return statement("atom.relaxed.cta.shared.add.s32 $0, [$1], $2;", address, amount, results=[Int32], when=when)[0]


def red_shared(address: Int32, value: Any, operation: str = "add.u32") -> None:
    """Combine a value into a word of shared memory atomically, by a PTX operation such as `add.u32` or `or.b32`."""
    statement(f"red.relaxed.cta.shared.{operation} [$0], $1;", address, value)


def cp_async(target: Int32, source: Int64, when: Any = None) -> None:
    """Start copying 16 aligned bytes to shared memory, bypassing the L1 cache."""
    statement("cp.async.cg.shared.global [$0], [$1], 16;", target, source, when=when)


def cp_async_commit() -> None:
    statement("cp.async.commit_group;")


def cp_async_wait(pending: int = 0) -> None:
    """Wait until at most `pending` of the thread's latest cp.async groups are still in flight."""
    statement(f"cp.async.wait_group {pending};")


def prefetch(address: Int64, when: Any = None) -> None:
    """Prefetch one cache line to L2."""
    statement("prefetch.global.L2 [$0];", address, when=when)


def cp_async_zfill(target: Int32, source: Int64, present: Any, size: int = 16, when: Any = None) -> None:
    """Start copying 4, 8 or 16 aligned bytes to shared memory. Unless `present`, it reads nothing and writes zeros."""
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    statement(text, target, source, where(present, size, 0), when=when)


def load_words_if(when: Any, address: Any, count: int) -> list[Int32]:
    """Load 1, 2 or 4 words as one aligned vector if `when`. If not, return zeros and access nothing."""
    text = f"ld.{_space(address)}.{_words(count)} {registers(0, count)}, [${2 * count}];"
    return statement(text, *[0] * count, address, results=[Int32] * count, tied=count, when=when)


def cp_async_partial(target: Int32, source: Int64, size: Int32) -> None:
    """Start copying the first `size` of 16 aligned bytes, unless `size` is 0. The other bytes are not read."""
    statement("cp.async.cg.shared.global [$0], [$1], 16, $2;", target, source, size, when=size > 0)


def atomic_add_global(address: Int64, amount: Int64, order: str) -> Int64:
    """Add to a 64-bit counter in global memory, at GPU scope with this memory order, and return its old value."""
    return statement(f"atom.{order}.gpu.global.add.u64 $0, [$1], $2;", address, amount, results=[Int64])[0]


def red_or(address: Any, bits: Any, when: Any = None) -> None:
    statement(f"red.relaxed.gpu.{_space(address)}.or.b32 [$0], $1;", address, bits, when=when)


def read_clock() -> Int32:
    return statement("mov.u32 $0, %clock;", results=[Int32])[0]


def cp_async_64b(target: Int32, source: Int64) -> None:
    """Start a `cp_async` from a scattered address. A miss fetches 64 bytes into L2, and not the usual 128."""
    statement("cp.async.cg.shared.global.L2::64B [$0], [$1], 16;", target, source)


def append_if(mask: Int32, bit: int, address: Int32, word: Int32) -> Int32:
    """Store a word to shared memory if the mask has `bit` set. Returns the address, advanced past the word if it was stored."""
    test = f".reg .pred p; .reg .b32 t; and.b32 t, $3, {bit}; setp.ne.s32 p, t, 0;"
    return statement(f"{{ {test} @p st.shared.b32 [$0], $2; @p add.s32 $0, $0, 4; }}", address, word, mask, results=[Int32], tied=1)[0]


def atomic_add_divergent(address: Int32, amount: Int32) -> Int32:
    """Do an `atomic_add` of less than 64 in divergent code, where only a few lanes take part.

    ptxas wraps an atomic on a uniform address in a warp scan. Adding `amount >> 6`, which is 0, to the address stops it.
    """
    text = "{ .reg .b32 at; shr.u32 at, $2, 6; add.s32 at, at, $1; atom.relaxed.cta.shared.add.s32 $0, [at], $2; }"
    return statement(text, address, amount, results=[Int32])[0]


def load_unaligned(when: Any, address: Int64, count: int, access: int) -> list[Int32]:
    """`load_words_if` from an address that is only known to be a multiple of `access`: 16, 4 or 1 bytes."""
    if access >= 4 * count:
        return load_words_if(when, address, count)
    if access == 4:
        return [load_if(when, address + 4 * word, 0) for word in range(count)]
    return [sum(load_if(when, address + (4 * word + byte), 0, element="u8") << 8 * byte for byte in range(4)) for word in range(count)]
