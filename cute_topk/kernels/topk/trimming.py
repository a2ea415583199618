"""Making room in the list, by dropping entries that k others beat."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from ..primitives.arithmetic import divide, minimum, rcp, sqrt, where
from ..primitives.asm import as_float
from ..primitives.memory import atomic_add, load, store
from ..primitives.threads import sync_block, thread, warp
from .block import Block
from .candidates import LIST_BATCH_SIZE, EveryNth, ListBatch, Survivors
from .config import ENTRY_BYTES, FINALISTS
from .narrowing import Range, narrow
from .scores import NAN_KEY, bound_above, key_in, position_in
from .team import Team

_DEVIATIONS = 2.5  # a guess that proves too high only costs the exact search


class _Floor(NamedTuple):
    """A standing, in the form that is quickest to compare entries with."""

    with_ties: Float32
    without_ties: Float32
    last_tie: Int32
    is_nan: Boolean

    @staticmethod
    def at(standing: Int64) -> "_Floor":
        key = key_in(standing)
        with_ties, without_ties = (as_float(bound_above("float32", k)) for k in (key - 1, key))
        return _Floor(with_ties, without_ties, position_in(standing), key >= NAN_KEY)

    def passed(self, batch: ListBatch) -> list[Boolean]:
        early = [position <= self.last_tie for position in batch.positions]
        above = [~(score <= where(e, self.with_ties, self.without_ties)) for score, e in zip(batch.scores, early, strict=True)]
        return [a & (e | ~self.is_nan) & valid for a, e, valid in zip(above, early, batch.valid, strict=True)]


@cute.jit
def make_room(block: Block, count: Int32) -> tuple[Int64, Int32]:
    """Drop at least half of the entries beyond the best k. Returns a standing that just those left reach, and their number.

    The standing is first guessed from one entry a thread, which takes a tenth of the time of finding the k-th exactly.
    """
    step = divide(count, block.threads)
    mean = Float32(block.threads * block.k) * rcp(Float32(count))
    rank = minimum(Int32(mean + _DEVIATIONS * sqrt(mean)) + 3, block.threads)
    floor, kept, searching = Int64(0), Int32(0), Boolean(True)
    while searching:
        exact = step == 1
        few = where(exact, FINALISTS, 2 + (rank >> 3))
        floor = narrow(block, Team(block), EveryNth(block, where(exact, count, block.threads), step), Range.everything(rank), few).low
        kept = _count_reaching(block, count, _Floor.at(floor))
        searching = ~exact & ((kept < block.k) | (2 * kept > count + block.k))
        step, rank = Int32(1), block.k
    _compact(block, count, _Floor.at(floor))
    return floor, kept


def _count_reaching(block: Block, count: Int32, floor: _Floor) -> Int32:
    store(block.listed, 0, when=thread() == 0)
    sync_block()
    Survivors(block, count).each_batch(lambda batch: _claim(block, floor.passed(batch)))
    sync_block()
    return load(block.listed)


def _claim(block: Block, passed: list[Boolean]) -> Int32:
    return atomic_add(block.listed, sum(where(one, 1, 0) for one in passed))


@cute.jit
def _compact(block: Block, count: Int32, floor: _Floor) -> None:
    sync_block()
    store(block.listed, 0, when=thread() == 0)
    for first in cutlass.range(0, count, block.config.warps * LIST_BATCH_SIZE, unroll=1):
        _move_down(block, floor, first + warp() * LIST_BATCH_SIZE, count)
    sync_block()


def _move_down(block: Block, floor: _Floor, first: Int32, count: Int32) -> None:
    batch = ListBatch(block, minimum(first, block.config.capacity - LIST_BATCH_SIZE), where(first < count, count, 0))
    sync_block()  # entries only move to places that have been read by now
    passed = floor.passed(batch)
    entry = block.at.list + _claim(block, passed) * ENTRY_BYTES
    for stays, score, position in zip(passed, batch.scores, batch.positions, strict=True):
        store(entry, score, position, when=stays)
        entry += where(stays, ENTRY_BYTES, 0)
