"""Inline PTX: the one place that speaks to the compiler's LLVM dialect."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f", Boolean: "b"}
_LITERALS = {bool: Boolean, int: Int32, float: Float32}


def _typed(value: Any) -> Any:
    if type(value) is int and value >= 1 << 31:
        value -= 1 << 32
    return _LITERALS[type(value)](value) if type(value) in _LITERALS else value


def statement(text: str, *operands: Any, results: Sequence[Any] = (), tied: int = 0, pure: bool = False, when: Any = None) -> list[Any]:
    """One piece of PTX. `$0`, `$1`, ... are the results and then the operands; Booleans are predicates.

    The first `tied` operands share the first results' registers, and still take up their numbers. A `pure` piece may be
    moved, merged or dropped. With `when`, the text must be one instruction, and runs under that predicate.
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
    """A pure instruction with one result."""
    return statement(text, *operands, results=[kind], pure=True)[0]


def registers(first: int, count: int) -> str:
    """A vector operand: `{$3, $4}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def as_float(bits: Int32) -> Float32:
    return Float32(llvm.bitcast(Float32.mlir_type, _typed(bits).ir_value()))


def as_bits(value: Float32) -> Int32:
    return Int32(llvm.bitcast(Int32.mlir_type, _typed(value).ir_value()))


class Fixed:
    """An object that never changes once made.

    The DSL assumes that calling a method changes its object, and tries to carry that through the enclosing branch or loop.
    This tells it that there is nothing to carry.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> Any:
        return self


def pin(values: Sequence[Any]) -> list[Any]:
    """The same values. The compiler moves no use of them above this point, and none of the work behind them below it."""
    return statement("", *values, results=[type(value) for value in values], tied=len(values))
