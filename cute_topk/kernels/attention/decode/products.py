"""sums += A @ B on either kind of tensor-core instruction, A being cache bytes on their way through registers.

A product is a list of steps, each of which loads some of A and converts it. `mma.sync` and `wgmma` lay out A and the sums alike:
a thread holds rows lane / 4 and lane / 4 + 8 of its warp's 16, and heads 2 (lane % 4) and the next of every eight. Sum number
4 octet + 2 half + i is that of row `half` and head i.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from ...primitives.asm import pin
from ...primitives.mma import ldmatrix, mma_sync, scale_rows, smem_descriptor, wgmma, wgmma_commit, wgmma_fence, wgmma_wait
from ...primitives.threads import lane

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
    rescale: Sequence[Float32] | None = None  # with `wgmma`: first multiply the accumulator's two rows by these


class Operand(NamedTuple):
    """B in shared memory: [8 rows][head][8]."""

    address: Int32
    pitch: int  # bytes between groups of 8 rows
    heads: int


def load_fragments(b: Operand, rows: int) -> Fragments:
    first = b.address + (lane() >> 3) * b.pitch + (lane() & 7) * 16
    loads = [[ldmatrix(first + row // 8 * b.pitch + head * 16) for head in range(0, b.heads, 8)] for row in range(0, rows, 32)]
    return [[words[skip : skip + 2] for words in octets] for octets in loads for skip in (0, 2)]


def multiply_by_warp(sums: Sums, steps: Sequence[Step], b: Fragments) -> Sums:
    """With `mma.sync`. Neighbouring steps on different accumulators take turns, so that no product waits for the one before."""
    sums = dict(sums)
    for turn in _cut(steps, lambda taken, step: len(taken) == 2 or step.chain == taken[0].chain):
        for terms in zip_longest(*[step.convert(step.fetch()) for step in turn]):
            for step, term in zip(turn, terms, strict=True):
                if term:
                    old = sums.get(step.chain) or [Float32(0)] * 4 * len(b[0])
                    new = [mma_sync(term.kind, old[4 * octet :][:4], term.a, words) for octet, words in enumerate(b[term.k])]
                    sums[step.chain] = [value for values in new for value in values]
    return sums


def multiply_by_group(sums: Sums, steps: Sequence[Step], b: Operand, batch: int, nearly_done: Callable[[], None] | None = None) -> Sums:
    """With `wgmma`: while one batch of steps is in the tensor cores, the next is converted and the one after is loaded.

    `nearly_done` is called once the last batch has been started.
    """
    sums, descriptor = dict(sums), smem_descriptor(b.address, b.pitch, 128)
    batches = _cut(steps, lambda taken, step: len(taken) == batch or bool(step.rescale))
    fetched, busy = [step.fetch() for step in batches[0]], set[int]()
    for now, later in zip(batches, [*batches[1:], []], strict=True):
        terms = [(step.chain, term) for step, words in zip(now, fetched, strict=True) for term in step.convert(words)]
        terms = [(chain, term._replace(a=pin(term.a))) for chain, term in terms]
        fetched = [step.fetch() for step in later]
        if (first := now[0]).rescale:
            if first.chain in busy:
                wgmma_wait()
            sums[first.chain] = pin(scale_rows(pin(sums[first.chain]), first.rescale))
        wgmma_fence()
        for chain, (kind, a, k) in terms:
            sums[chain] = wgmma(kind, sums.get(chain, b.heads), a, descriptor + k * b.pitch // 8)
        wgmma_commit()
        if nearly_done and not later:
            nearly_done()
        wgmma_wait(1 if later else 0)
        busy = {step.chain for step in now}
    return {chain: pin(values) for chain, values in sums.items()}


def _cut(steps: Sequence[Step], begins_anew: Callable[[list[Step], Step], bool]) -> list[list[Step]]:
    runs: list[list[Step]] = []
    for step in steps:
        if not runs or begins_anew(runs[-1], step):
            runs.append([])
        runs[-1].append(step)
    return runs
