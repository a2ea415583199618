"""sums += A @ B on either kind of tensor-core instruction, A being cache bytes on their way through registers.

A product is a list of steps, each of which loads some of A and converts it. `mma.sync` and `wgmma` lay out A and the sums alike:
a thread holds rows lane / 4 and lane / 4 + 8 of its warp's 16, and heads 2 (lane % 4) and the next of every eight. Sum number
4 octet + 2 half + i is that of row `half` and head i.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from ...primitives.mma import (
    await_products,
    begin_products,
    commit_products,
    describe_matrix,
    load_matrices,
    multiply_in_group,
    multiply_in_warp,
    pin,
    widen_e4m3,
    widen_int8,
)
from ...primitives.threads import lane

WIDEN = {"e4m3": widen_e4m3, "int8": widen_int8}

Sums = dict[int, list[Float32]]
"""Accumulators by number. One that is missing starts from zero."""

Fragments = list[list[list[Int32]]]
"""B in registers: [k][octet of heads][2]."""


class Term(NamedTuple):
    """16 columns of A, ready for the tensor cores."""

    kind: str
    a: Sequence[Int32]
    k: int  # which 16 rows of B they meet


class Step(NamedTuple):
    chain: int  # the accumulator that it adds to
    fetch: Callable[[], Any]
    convert: Callable[[Any], Iterable[Term]]
    rescale: Sequence[Float32] | None = None  # first multiply the accumulator's two rows by these
    then: Callable[[], None] | None = None  # called once its wgmma products have been started


class Operand(NamedTuple):
    """B in shared memory: [8 rows][head][8]."""

    address: Int32
    pitch: int  # bytes between groups of 8 rows
    heads: int


def scale_rows(sums: Sequence[Float32], factors: Sequence[Float32]) -> list[Float32]:
    return [value * factors[number >> 1 & 1] for number, value in enumerate(sums)]


def load_fragments(b: Operand, rows: int) -> Fragments:
    first = b.address + (lane() >> 3) * b.pitch + (lane() & 7) * 16
    loads = [[load_matrices(first + row // 8 * b.pitch + head * 16) for head in range(0, b.heads, 8)] for row in range(0, rows, 32)]
    return [[words[skip : skip + 2] for words in octets] for octets in loads for skip in (0, 2)]


def multiply_by_warp(sums: Sums, steps: Sequence[Step], b: Fragments) -> Sums:
    """With `mma.sync`, which has the shorter latency."""
    sums = dict(sums)
    for step in steps:
        chain = sums.get(step.chain) or [Float32(0)] * 4 * len(b[0])
        if step.rescale:
            chain = scale_rows(chain, step.rescale)
        for kind, a, k in step.convert(step.fetch()):
            chain = [value for octet, words in enumerate(b[k]) for value in multiply_in_warp(kind, chain[4 * octet :][:4], a, words)]
        sums[step.chain] = chain
    return sums


def multiply_by_group(sums: Sums, steps: Sequence[Step], b: Operand, batch: int, pending: int = 1) -> Sums:
    """With `wgmma`: while one batch of steps is in the tensor cores, the next is converted and the one after is loaded."""
    sums, descriptor = dict(sums), describe_matrix(b.address, b.pitch, 128)
    batches: list[list[Step]] = []
    for step in steps:
        if not batches or len(batches[-1]) == batch or step.rescale:
            batches.append([])
        batches[-1].append(step)

    fetched, busy = [step.fetch() for step in batches[0]], list[set[int]]()
    for now, later in zip(batches, [*batches[1:], []], strict=True):
        terms = [(step.chain, term) for step, words in zip(now, fetched, strict=True) for term in step.convert(words)]
        terms = [(chain, term._replace(a=pin(term.a))) for chain, term in terms]
        fetched = [step.fetch() for step in later]
        if (first := now[0]).rescale:
            if any(first.chain in chains for chains in busy[-pending:]):
                await_products()
            sums[first.chain] = pin(scale_rows(pin(sums[first.chain]), first.rescale))
        begin_products()
        for chain, (kind, a, k) in terms:
            sums[chain] = multiply_in_group(kind, sums.get(chain, b.heads), a, descriptor + k * b.pitch // 8)
        commit_products()
        for step in now:
            if step.then:
                step.then()
        await_products(pending if later else 0)
        busy.append({step.chain for step in now})
    return {chain: pin(values) for chain, values in sums.items()}
