"""This module emits inline PTX. It is the only one that uses the compiler's LLVM dialect."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f", Boolean: "b"}
_LITERALS = {bool: Boolean, int: Int32, float: Float32}


def _typed(value: Any) -> Any:
    """Convert a Python number to the DSL's type for it. An integer from 2^31 up keeps its 32 bits."""
    if type(value) is int and value >= 1 << 31:
        value -= 1 << 32
    return _LITERALS[type(value)](value) if type(value) in _LITERALS else value


def statement(text: str, *operands: Any, results: Sequence[Any] = (), tied: int = 0, pure: bool = False, when: Any = None) -> list[Any]:
    """Emit one inline PTX statement, and return its results, whose types `results` lists.

    In `text`, `$0`, `$1`, ... are the results and then the operands. A Boolean is a predicate. The first `tied` operands
    share the first results' registers, but still take up their own numbers. The compiler may move, merge or drop a
    `pure` statement. With `when`, the text must be one instruction, which runs under that predicate.
    """
    values = [_typed(value) for value in operands]
    if when is not None:
        text = f"@${len(results) + len(values)} {text}"
        values.append(Boolean(when))
    inputs = [str(i) if i < tied else _CONSTRAINTS[type(value)] for i, value in enumerate(values)]
    constraints = ",".join([f"={_CONSTRAINTS[kind]}" for kind in results] + inputs)
    types = [kind.mlir_type for kind in results]
    joined = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    outcome = llvm.inline_asm(joined, [value.ir_value() for value in values], text, constraints, has_side_effects=not pure)
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, outcome, [i])) for i, kind in enumerate(results)]
    return [kind(outcome) for kind in results]


def compute(text: str, *operands: Any, kind: Any = Int32) -> Any:
    """Emit a pure statement, and return its one result."""
    return statement(text, *operands, results=[kind], pure=True)[0]


def registers(first: int, count: int) -> str:
    """Format `count` operands from number `first` on as a PTX vector, such as `{$3, $4}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def as_float(bits: Int32) -> Float32:
    return Float32(llvm.bitcast(Float32.mlir_type, _typed(bits).ir_value()))


def as_bits(value: Float32) -> Int32:
    return Int32(llvm.bitcast(Int32.mlir_type, _typed(value).ir_value()))


class Fixed:
    """`Fixed` is the base class for objects that never change once they are made.

    The DSL assumes that calling a method changes its object, and tries to carry the object's values through the
    enclosing branch or loop. This class tells it that there are none to carry.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> Any:
        return self


def pin(values: Sequence[Any]) -> list[Any]:
    """Return the same values through a compiler fence. No use of them moves above it, and no work on them below it."""
    return statement("", *values, results=[type(value) for value in values], tied=len(values))
