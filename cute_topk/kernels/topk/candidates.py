"""What a selection can run over: a block's list of survivors, a whole row, or the threads' samples.

The usual path goes by `each_batch(visit)`. A batch is a few scores in each thread's registers.
The rare paths go one score at a time: `fold(visit, state)` threads a state through `visit(state, score, position)`.
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from ..primitives.arithmetic import maximum, remainder, where
from ..primitives.asm import Fixed, as_float
from ..primitives.memory import cp_async_commit, cp_async_wait, load_if, load_words, store_narrow
from ..primitives.threads import lane, sync_warp, thread, warp
from .assignment import Job
from .block import Block
from .config import ENTRY_BYTES, RESIDENT_CHUNK
from .scores import greatest_score, greatest_word, mask_bit, minus_infinity, reaching, unpacked
from .stream import Chunks, Cursor, Ring

Visit = Callable[[Any, Float32, Int32], Any]

_LIST_BATCH = (0, 1, 64, 65)  # a thread's entries among a warp's 128: two aligned pairs
LIST_BATCH_SIZE = 32 * len(_LIST_BATCH)


class ListBatch(Fixed):
    def __init__(self, block: Block, first: Int32, count: Int32) -> None:
        self.indices = [first + 2 * lane() + index for index in _LIST_BATCH]
        words = [word for index in self.indices[::2] for word in load_words(block.at.list + index * ENTRY_BYTES, 4)]
        self.scores, self.positions = [as_float(word) for word in words[::2]], words[1::2]
        self.valid = [count - first - 2 * lane() > index for index in _LIST_BATCH]


class Survivors(Fixed):
    """The list."""

    def __init__(self, block: Block, count: Int32) -> None:
        self.block, self.count = block, count

    @cute.jit
    def each_batch(self, visit: Callable[[Any], None], idle_warps: int = 0) -> None:
        size = LIST_BATCH_SIZE
        for first in cutlass.range((warp() - idle_warps) * size, self.count, (self.block.config.warps - idle_warps) * size, unroll=1):
            visit(ListBatch(self.block, first, self.count))

    @cute.jit
    def fold(self, visit: Visit, state: Any) -> Any:
        for index in cutlass.range(thread(), self.count, self.block.threads, unroll=1):
            state = visit(state, *self.entry(index))
        return state

    def entry(self, index: Int32) -> tuple[Float32, Int32]:
        score, position = load_words(self.block.at.list + index * ENTRY_BYTES, 2)
        return as_float(score), position


class EveryNth(Survivors):
    """So many of the list's entries, evenly spaced."""

    def __init__(self, block: Block, count: Int32, step: Int32) -> None:
        super().__init__(block, count)
        self.step = step

    def entry(self, index: Int32) -> tuple[Float32, Int32]:
        return super().entry(index * self.step)


class ListOrRow(Survivors):
    """The list, or the `ResidentRow` in its place: the rare paths are compiled once for both."""

    def __init__(self, block: Block, job: Job, count: Int32, resident: Boolean) -> None:
        super().__init__(block, count)
        self.resident, self.first_score = resident, block.at.list + (Int32(job.scores) & 15)

    def entry(self, index: Int32) -> tuple[Float32, Int32]:
        config, listed = self.block.config, self.block.at.list + index * ENTRY_BYTES
        stored = load_if(self.resident, self.first_score + index * config.score_bytes, 0, element=config.element)
        score = load_if(~self.resident, listed, unpacked(config.dtype, [stored])[0], Float32)
        return score, load_if(~self.resident, listed + 4, index)


class _RowBatch(Fixed):
    """One thread's part of one chunk. What lies outside the row must read as -inf."""

    def __init__(self, block: Block, chunks: Chunks, cursor: Cursor, words: list[Int32]) -> None:
        self.config, self.chunks, self.cursor, self.words = block.config, chunks, cursor, words
        self.first, self.scores = chunks.first_position(cursor.chunk), unpacked(block.config.dtype, words)
        self.positions = [self.first + chunks.offset(n) for n in range(len(self.scores))]
        self.bits = [mask_bit(self.config.dtype, n) for n in range(len(self.scores))]

    def reaching(self, edge: Float32) -> Int32:
        return reaching(self.config, self.words, edge) & self.cursor.inside

    def take(self, mask: Int32) -> tuple[Int32, Float32, Int32]:
        """Clear one bit of a mask; returns the rest, and that bit's score and position."""
        mask, offset = self.chunks.take(mask)
        return mask, self.chunks.widened(self.chunks.stored(self.cursor.slot, offset)), self.first + offset


class ResidentRow(Fixed):
    """A short row, copied once to where the list would be, and padded with -inf. So its batches can only be compared with numbers."""

    def __init__(self, block: Block, job: Job) -> None:
        self.block, self.length, self.chunks = block, job.length, Chunks(block, job, RESIDENT_CHUNK // 32 // block.config.vector_scores)
        self.has_last = (self.chunks.whole < self.chunks.count) & (remainder(self.chunks.whole, block.config.warps) == warp())

    def _slot(self, chunk: Int32) -> Int32:
        return self.block.at.list + lane() * 16 + chunk * self.chunks.bytes

    @cute.jit
    def copy(self) -> None:
        chunks = self.chunks
        for chunk in cutlass.range(warp(), chunks.whole, self.block.config.warps, unroll=1):
            chunks.fetch(chunk, self._slot(chunk))
        if self.has_last:
            chunks.fetch_last(self._slot(chunks.whole), minus_infinity(chunks.dtype))
        cp_async_commit()

    def _await(self) -> None:
        """And pad the first and the last vector."""
        chunks = self.chunks
        cp_async_wait()
        sync_warp()
        before, after = (warp() == 0) & (lane() < chunks.skew), self.has_last & (lane() < (-chunks.end & chunks.vector_scores - 1))
        for index, outside in ((lane(), before), (chunks.end + lane(), after)):
            store_narrow(self.block.at.list + index * chunks.score_bytes, minus_infinity(chunks.dtype), 8 * chunks.score_bytes, outside)
        sync_warp()

    def glimpse(self) -> tuple[Float32, Float32]:
        """Wait for the copy. Returns a score that the k-th is hardly below, and a high one; or NaNs, if the thread has none.

        The least of all threads' bests of eight is near the median. That leaves the lower half of the row one bin, and no conflicts.
        """
        dtype, chunks = self.block.config.dtype, self.chunks
        later = warp() + self.block.config.warps
        chunk = where((later < chunks.whole) & ((lane() & 1) == 0), later, warp())
        present, few_wanted = chunk < maximum(chunks.whole, 1), 3 * self.block.k <= self.length
        self._await()
        words = chunks.read(self._slot(chunk), chunks.vectors // 2)
        best = where(present, greatest_score(dtype, greatest_word(dtype, words)), float("nan"))
        return where(few_wanted | ~present, best, unpacked(dtype, words[:1])[0]), best

    @cute.jit
    def each_batch(self, visit: Callable[[Any], None]) -> None:
        for chunk in cutlass.range(warp(), self.chunks.count, self.block.config.warps, unroll=1):
            visit(_RowBatch(self.block, self.chunks, Cursor(chunk, self._slot(chunk), Int32(-1)), self.chunks.read(self._slot(chunk))))


class StreamedRow(Fixed):
    """This block's share of a row of any length, read again for each pass."""

    def __init__(self, block: Block, job: Job) -> None:
        self.block, self.ring = block, Ring(block, job)

    def each_batch(self, visit: Callable[[Any], Any]) -> None:
        self._each_chunk(lambda state, batch: visit(batch) or state, Int32(0))

    def fold(self, visit: Visit, state: Any, lower: Float32) -> Any:
        """Only over the scores that reach `lower`."""
        return self._each_chunk(lambda state, batch: _fold_mask(batch, batch.reaching(lower), visit, state), state)

    @cute.jit
    def _each_chunk(self, visit: Callable[[Any, _RowBatch], Any], state: Any) -> Any:
        ring = self.ring
        cursor, last_inside = ring.fill()
        while cursor.chunk < ring.chunks.count:
            cp_async_wait(ring.stages - 1)
            words = ring.chunks.read(cursor.slot)
            if cursor.inside != -1:
                words = _blanked(ring.chunks.dtype, words, cursor.inside)
            state = visit(state, _RowBatch(self.block, ring.chunks, cursor, words))
            cursor = ring.advance(cursor, last_inside)
        return state


def _blanked(dtype: str, words: list[Int32], inside: Int32) -> list[Int32]:
    unit, ones = (1, -1) if dtype == "float32" else (0x10001, 0xFFFF)
    kept = [(inside >> j & unit) * ones for j in range(len(words))]
    return [word & keep | minus_infinity(dtype) & ~keep for word, keep in zip(words, kept, strict=True)]


class RowFrom(Fixed):
    """The scores of a `StreamedRow` that reach a number."""

    def __init__(self, row: StreamedRow, lower: Float32) -> None:
        self.row, self.lower = row, lower

    def fold(self, visit: Visit, state: Any) -> Any:
        return self.row.fold(visit, state, self.lower)


@cute.jit
def _fold_mask(batch: _RowBatch, mask: Int32, visit: Visit, state: Any) -> Any:
    while mask != 0:
        mask, score, position = batch.take(mask)
        state = visit(state, score, position)
    return state


class Samples(Fixed):
    """One score in each thread."""

    def __init__(self, score: Float32, position: Int32) -> None:
        self.score, self.position = score, position

    def fold(self, visit: Visit, state: Any) -> Any:
        return visit(state, self.score, self.position)
