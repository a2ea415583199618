"""What a selection can run over: a block's list of survivors, a whole row, or the threads' samples.

The usual path goes by `each_batch(visit)`. A batch is a few scores in each thread's registers.
The rare paths go one score at a time: `fold(visit, state)` threads a state through `visit(state, score, position)`.
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from ..primitives.arithmetic import pick
from ..primitives.asm import as_float
from ..primitives.memory import await_copies, commit_copies, load_if, load_words
from ..primitives.threads import lane, thread, warp
from ..primitives.tracing import Fixed
from .assignment import Job
from .block import Block
from .config import ENTRY_BYTES, RESIDENT_CHUNK
from .scores import greatest_score, greatest_word, mask_bit, minus_infinity, reaching, unpacked
from .stream import Chunks, Ring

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
    """One thread's part of one chunk. What lies outside the row reads as -inf, and is in no mask."""

    def __init__(self, block: Block, chunks: Chunks, chunk: Int32, slot: Int32) -> None:
        self.config, self.chunks, self.slot, self.first = block.config, chunks, slot, chunks.first_position(chunk)
        self.words, self.inside = self._read(chunk)
        self.scores = unpacked(self.config.dtype, self.words)
        self.positions = [self.first + chunks.offset(n) for n in range(len(self.scores))]
        self.bits = [mask_bit(self.config.dtype, n) for n in range(len(self.scores))]

    @cute.jit
    def _read(self, chunk: Int32) -> tuple[list[Int32], Int32]:
        words, inside = self.chunks.read(self.slot), Int32(-1)
        if self.chunks.is_edge(chunk):
            inside = self.chunks.inside(chunk)
            words = self._blanked(words, inside)
        return words, inside

    def _blanked(self, words: list[Int32], inside: Int32) -> list[Int32]:
        unit, ones = (1, -1) if self.config.dtype == "float32" else (0x10001, 0xFFFF)
        kept = [(inside >> j & unit) * ones for j in range(len(words))]
        return [word & keep | minus_infinity(self.config.dtype) & ~keep for word, keep in zip(words, kept, strict=True)]

    def reaching(self, edge: Float32) -> Int32:
        return reaching(self.config, self.words, edge) & self.inside

    def take(self, mask: Int32) -> tuple[Int32, Float32, Int32]:
        mask, offset = self.chunks.take(mask)
        return mask, self.chunks.widened(self.chunks.stored(self.slot, offset)), self.first + offset


class ResidentRow(Fixed):
    """A short row, copied once to where the list would be."""

    def __init__(self, block: Block, job: Job) -> None:
        self.block, self.length, self.chunks = block, job.length, Chunks(block, job, RESIDENT_CHUNK // 32 // block.config.vector_scores)
        self.first_slot = block.at.list + lane() * 16

    @cute.jit
    def copy(self) -> None:
        chunks, warps = self.chunks, self.block.config.warps
        for chunk in cutlass.range(warp(), chunks.whole, warps, unroll=1):
            chunks.fetch(chunk, self.first_slot + chunk * chunks.bytes)
        if (chunks.whole < chunks.count) & ((chunks.whole & warps - 1) == warp()):
            chunks.fetch_last(self.first_slot + chunks.whole * chunks.bytes)
        commit_copies()

    def glimpse(self) -> tuple[Float32, Float32]:
        """Wait for the copy. Returns a score that the k-th is hardly below, and a high one; or NaNs, if the thread has no whole chunk.

        The least of all threads' bests of eight is near the median. That leaves the lower half of the row one bin, and no conflicts.
        """
        dtype, chunks = self.block.config.dtype, self.chunks
        later = warp() + self.block.config.warps
        chunk = pick((later < chunks.whole) & ((lane() & 1) == 0), later, warp())
        present, few_wanted = ~chunks.is_edge(chunk), 3 * self.block.k <= self.length
        await_copies()
        words = chunks.read(self.first_slot + chunk * chunks.bytes, chunks.vectors // 2)
        best = pick(present, greatest_score(dtype, greatest_word(dtype, words)), float("nan"))
        return pick(few_wanted | ~present, best, unpacked(dtype, words[:1])[0]), best

    @cute.jit
    def each_batch(self, visit: Callable[[Any], None]) -> None:
        for chunk in cutlass.range(warp(), self.chunks.count, self.block.config.warps, unroll=1):
            visit(_RowBatch(self.block, self.chunks, chunk, self.first_slot + chunk * self.chunks.bytes))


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
            await_copies(ring.stages - 1)
            state = visit(state, _RowBatch(self.block, ring.chunks, cursor.chunk, cursor.slot))
            cursor = ring.advance(cursor, last_inside)
        return state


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
