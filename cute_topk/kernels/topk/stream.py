"""This module reads scores: from a row in global memory, from a resident row, or from the list of survivors.

A row is read with cp.async in *chunks*, each a few aligned 16-byte vectors for every lane of one warp. A thread reads
back only what it copied itself, so the stream needs no barrier. Chunks begin at the 16-byte boundary at or before the
row's first score. What precedes that score is masked, and nothing past the last score is read.

The classes after `Ring` are the sets of candidates. The later phases go over them in two ways:

- `each_batch(visit)` is for the usual path. It calls `visit(batch)` with a few scores in each thread's registers.
- `fold(visit, state)` is for the rare paths. It runs `state = visit(state, score, position)` one score at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute, range_constexpr

from ..primitives.arithmetic import bfind, clamp, divide, maximum, remainder, shift_right, to_u64, where
from ..primitives.asm import Fixed, as_float
from ..primitives.memory import cp_async, cp_async_commit, cp_async_partial, cp_async_wait, load, load_if, load_words, store, store_narrow
from ..primitives.threads import lane, sync_warp, thread, warp
from .block import Block
from .config import ENTRY_BYTES, RESIDENT_CHUNK
from .schedule import RowWork
from .scores import mask_at_least, mask_bit, max_in_word, max_of_words, minus_infinity, unpack_scores

Visit = Callable[[Any, Float32, Int32], Any]

_VECTOR_PITCH = 32 * 16  # bytes from one of a thread's vectors to its next
_LIST_BATCH = (0, 1, 64, 65)  # a thread's entries among a warp's 128: two aligned pairs
LIST_BATCH_SIZE = 32 * len(_LIST_BATCH)


class Chunks(Fixed):
    """`Chunks` is one thread's view of a row that is cut into chunks of `vectors` vectors a thread.

    A `slot` is the shared-memory address of the thread's first vector of a chunk.
    """

    def __init__(self, block: Block, work: RowWork, vectors: int) -> None:
        self.dtype = block.config.dtype
        self.element = block.config.element
        self.score_bytes = block.config.score_bytes
        self.vector_scores = block.config.vector_scores
        self.vectors = vectors
        self.bytes = vectors * _VECTOR_PITCH  # in a chunk
        self.scores = vectors * 32 * self.vector_scores  # in a chunk
        self.source = (work.scores & -16) + to_u64(lane() * 16)
        self.skew = divide(Int32(work.scores) & 15, self.score_bytes)  # scores in chunk 0 that precede the row
        self.end = work.row_len + self.skew  # unsigned
        self.count = divide(self.end + (self.scores - 1), self.scores)
        self.whole = divide(self.end, self.scores)  # the number of chunks, without a partial last one

    def first_position(self, chunk: Int32) -> Int32:
        """Return the position of this thread's first score in a chunk."""
        return chunk * self.scores + lane() * self.vector_scores - self.skew

    def _remaining(self, chunk: Int32) -> Int32:
        """Return how many scores the row has from this thread's first in a chunk on."""
        return self.end - chunk * self.scores - lane() * self.vector_scores

    def fetch(self, chunk: Int32, slot: Int32) -> None:
        """Start copying this thread's vectors of a chunk, if the chunk is whole."""
        source = self.source + to_u64(chunk) * self.bytes
        for vector in range(self.vectors):
            cp_async(slot + vector * _VECTOR_PITCH, source + vector * _VECTOR_PITCH, when=chunk < self.whole)

    @cute.jit
    def fetch_last(self, slot: Int32, padding: int = 0) -> None:
        """Start copying the partial last chunk. Vectors wholly past the row's end are filled with the word `padding`."""
        source = self.source + to_u64(self.whole) * self.bytes
        for offset in cutlass.range(0, self.bytes, _VECTOR_PITCH, unroll=1):
            size = clamp(self._remaining(self.whole) * self.score_bytes - offset, 0, 16)
            cp_async_partial(slot + offset, source + to_u64(offset), size)
            store(slot + offset, *[padding] * 4, when=size == 0)

    def read(self, slot: Int32, vectors: int | None = None) -> list[Int32]:
        """Load the words of this thread's vectors from a slot, or of only the first `vectors`."""
        return [word for vector in range(vectors or self.vectors) for word in load_words(slot + vector * _VECTOR_PITCH, 4)]

    @cute.jit
    def in_row_mask(self, chunk: Int32) -> Int32:
        """Return the mask of this thread's scores in a chunk that belong to the row."""
        remaining = where(chunk >= self.whole, self._remaining(chunk), self.scores)
        mask = Int32(0)
        for vector in cutlass.range(self.vectors, unroll=1):  # as a loop, it also keeps its caller's `if` a branch
            mask |= self._leading_mask(clamp(remaining - vector * (32 * self.vector_scores), 0, self.vector_scores)) << 4 * vector
        return mask & self.after_start_mask(chunk)

    def after_start_mask(self, chunk: Int32) -> Int32:
        """Return `in_row_mask` for a chunk that is known to be whole."""
        return ~self._leading_mask(where((chunk | lane()) == 0, self.skew, 0))

    def _leading_mask(self, count: Int32) -> Int32:
        """Return the mask of a vector's first `count` scores."""
        if self.score_bytes == 4:
            return (Int32(1) << count) - 1
        return ((Int32(1) << ((count + 1) >> 1)) - 1) | ((Int32(1) << (count >> 1)) - 1) << 16

    def pop(self, mask: Int32) -> tuple[Int32, Int32]:
        """Clear a mask's highest bit. Returns the new mask, and how far that bit's score lies past the thread's first."""
        bit = bfind(mask)
        # One product lays copies of the bit's number side by side, and the `&` keeps each of its fields where it belongs:
        # the word within the vector, the vector, and for 16-bit scores the half of the word.
        offset = bit * 0x21 & 0x183 if self.score_bytes == 4 else shift_right(bit * 0x421 & 0x3070, 4)
        return mask ^ (Int32(1) << bit), offset

    def load_raw(self, slot: Int32, offset: Int32) -> Int32:
        """Load the bits of one score from a slot. `to_float` is separate so that a caller can hide the load's latency."""
        return load(slot + offset * self.score_bytes, element=self.element)

    def to_float(self, raw: Int32) -> Float32:
        return unpack_scores(self.dtype, [raw])[0]


class Cursor(NamedTuple):
    """A cursor points to the chunk that a thread reads next."""

    chunk: Int32
    slot: Int32
    in_row: Int32  # the chunk's `in_row_mask`


class Ring(Fixed):
    """A ring streams one warp's chunks of a row through `stages` slots of shared memory.

    Consecutive chunks go to different blocks of the row, and only then to different warps, so that a run of high scores
    is shared out among the blocks' lists. A partial last chunk has a slot of its own and is fetched at the start, so
    that the loop over the chunks needs no branch for it.
    """

    def __init__(self, block: Block, work: RowWork) -> None:
        config = block.config
        self.chunks = Chunks(block, work, config.vectors)
        self.stages = config.stages
        self.stage_bytes = config.stage_bytes
        self.first_chunk = warp() * work.parts + work.part
        self.stride = work.parts * config.warps
        self.first_slot = block.smem.ring + warp() * self.chunks.bytes + lane() * 16
        self.last_slot = block.smem.last_chunk + lane() * 16

    @cute.jit
    def fill(self) -> tuple[Cursor, Int32]:
        """Start the first copies, one cp.async group a stage. Returns the first cursor and the last chunk's mask."""
        chunks = self.chunks
        last_mask = Int32(-1)
        chunks.fetch(self.first_chunk, self.first_slot)
        if (chunks.whole < chunks.count) & (remainder(chunks.whole, self.stride) == self.first_chunk):
            chunks.fetch_last(self.last_slot)
            last_mask = chunks.in_row_mask(chunks.whole)
        cp_async_commit()
        for stage in range_constexpr(1, self.stages):
            chunks.fetch(self.first_chunk + stage * self.stride, self.first_slot + stage * self.stage_bytes)
            cp_async_commit()
        is_last = self.first_chunk == chunks.whole
        first_mask = where(is_last, last_mask, chunks.after_start_mask(self.first_chunk))
        return Cursor(self.first_chunk, where(is_last, self.last_slot, self.first_slot), first_mask), last_mask

    def advance(self, cursor: Cursor, last_mask: Int32) -> Cursor:
        """Start refilling the slot of a chunk that has been read, and return the cursor of the warp's next chunk."""
        self.chunks.fetch(cursor.chunk + self.stages * self.stride, cursor.slot)
        cp_async_commit()
        wraps = cursor.slot == self.first_slot + (self.stages - 1) * self.stage_bytes
        chunk = cursor.chunk + self.stride
        slot = where(wraps, self.first_slot, cursor.slot + self.stage_bytes)
        is_last = chunk == self.chunks.whole
        return Cursor(chunk, where(is_last, self.last_slot, slot), where(is_last, last_mask, -1))


class ListBatch(Fixed):
    """A `ListBatch` is a thread's four of the list's 128 entries from `first` on. Those from `count` on are not `valid`."""

    def __init__(self, block: Block, first: Int32, count: Int32) -> None:
        self.indices = [first + 2 * lane() + index for index in _LIST_BATCH]
        words = [word for index in self.indices[::2] for word in load_words(block.smem.list + index * ENTRY_BYTES, 4)]
        self.scores = [as_float(word) for word in words[::2]]
        self.positions = words[1::2]
        self.valid = [count - first - 2 * lane() > index for index in _LIST_BATCH]


class Survivors(Fixed):
    """`Survivors` are the first `count` entries of the block's list."""

    def __init__(self, block: Block, count: Int32) -> None:
        self.block = block
        self.count = count

    @cute.jit
    def each_batch(self, visit: Callable[[Any], None], idle_warps: int = 0) -> None:
        """Visit every `ListBatch`. The first `idle_warps` warps take no share, and must not call this."""
        size = LIST_BATCH_SIZE
        for first in cutlass.range((warp() - idle_warps) * size, self.count, (self.block.config.warps - idle_warps) * size, unroll=1):
            visit(ListBatch(self.block, first, self.count))

    @cute.jit
    def fold(self, visit: Visit, state: Any) -> Any:
        for index in cutlass.range(thread(), self.count, self.block.threads, unroll=1):
            state = visit(state, *self.entry(index))
        return state

    def entry(self, index: Int32) -> tuple[Float32, Int32]:
        """Load one entry's score and position."""
        score, position = load_words(self.block.smem.list + index * ENTRY_BYTES, 2)
        return as_float(score), position


class ListOrRow(Survivors):
    """`ListOrRow` is the list or a resident row, chosen at run time, so that one copy of the rare paths serves both."""

    def __init__(self, block: Block, work: RowWork, count: Int32, resident: Boolean) -> None:
        super().__init__(block, count)
        self.resident = resident
        self.first_score = block.smem.list + (Int32(work.scores) & 15)

    def entry(self, index: Int32) -> tuple[Float32, Int32]:
        config = self.block.config
        in_list = self.block.smem.list + index * ENTRY_BYTES
        raw = load_if(self.resident, self.first_score + index * config.score_bytes, 0, element=config.element)
        score = load_if(~self.resident, in_list, unpack_scores(config.dtype, [raw])[0], Float32)
        return score, load_if(~self.resident, in_list + 4, index)


class RowBatch(Fixed):
    """A `RowBatch` is a thread's part of one chunk. In `words`, whatever lies outside the row must be -inf."""

    def __init__(self, block: Block, chunks: Chunks, cursor: Cursor, words: list[Int32]) -> None:
        self.config = block.config
        self.chunks = chunks
        self.cursor = cursor
        self.words = words
        self.first = chunks.first_position(cursor.chunk)
        self.scores = unpack_scores(chunks.dtype, words)
        per_vector = chunks.vector_scores
        self.positions = [self.first + (n // per_vector * 32 * per_vector + n % per_vector) for n in range(len(self.scores))]
        self.bits = [mask_bit(chunks.dtype, n) for n in range(len(self.scores))]

    def at_least(self, edge: Float32) -> Int32:
        """Return the mask of the scores that are NaN or at least `edge`."""
        return mask_at_least(self.config, self.words, edge) & self.cursor.in_row

    def pop(self, mask: Int32) -> tuple[Int32, Float32, Int32]:
        """Clear a mask's highest bit. Returns the new mask, and that bit's score and position."""
        mask, offset = self.chunks.pop(mask)
        return mask, self.chunks.to_float(self.chunks.load_raw(self.cursor.slot, offset)), self.first + offset


class ResidentRow(Fixed):
    """A `ResidentRow` is a short row, copied once into the list's memory.

    The row is padded with -inf. Batches that are not `masked` may therefore only be compared with edges above -inf.
    """

    def __init__(self, block: Block, work: RowWork) -> None:
        self.block = block
        self.row_len = work.row_len
        self.chunks = Chunks(block, work, RESIDENT_CHUNK // 32 // block.config.vector_scores)
        # True in the warp that has the partial last chunk, if there is one.
        self.has_last = (self.chunks.whole < self.chunks.count) & (remainder(self.chunks.whole, block.config.warps) == warp())

    def _slot(self, chunk: Int32) -> Int32:
        return self.block.smem.list + lane() * 16 + chunk * self.chunks.bytes

    @cute.jit
    def start_copy(self) -> None:
        """Start copying the row, as one cp.async group."""
        chunks = self.chunks
        for chunk in cutlass.range(warp(), chunks.whole, self.block.config.warps, unroll=1):
            chunks.fetch(chunk, self._slot(chunk))
        if self.has_last:
            chunks.fetch_last(self._slot(chunks.whole), minus_infinity(chunks.dtype))
        cp_async_commit()

    def _wait_and_pad(self) -> None:
        """Wait for the warp's copies, and write -inf to the parts of the first and last vectors outside the row."""
        chunks = self.chunks
        cp_async_wait()
        sync_warp()
        before = (warp() == 0) & (lane() < chunks.skew)
        after = self.has_last & (lane() < (-chunks.end & chunks.vector_scores - 1))
        for index, outside in ((lane(), before), (chunks.end + lane(), after)):
            store_narrow(self.block.smem.list + index * chunks.score_bytes, minus_infinity(chunks.dtype), 8 * chunks.score_bytes, outside)
        sync_warp()

    def wait_and_sample(self) -> tuple[Float32, Float32]:
        """Wait for the copy, and return a low and a high score to place the bins by, or NaNs if the thread has none.

        Each thread takes the maximum of eight scores, and the least of those maxima is near the row's median. So the
        lower half of the row falls into one bin, and causes no bank conflicts. If k is above a third of the row, the
        k-th score might be lower than that, so the low score is then a plain sample.
        """
        chunks = self.chunks
        second_chunk = warp() + self.block.config.warps
        chunk = where((second_chunk < chunks.whole) & ((lane() & 1) == 0), second_chunk, warp())
        present = chunk < maximum(chunks.whole, 1)
        small_k = 3 * self.block.k <= self.row_len
        self._wait_and_pad()
        words = chunks.read(self._slot(chunk), chunks.vectors // 2)
        high = where(present, max_in_word(chunks.dtype, max_of_words(chunks.dtype, words)), float("nan"))
        return where(small_k | ~present, high, unpack_scores(chunks.dtype, words[:1])[0]), high

    def score_at(self, position: Int32) -> Float32:
        return self.chunks.to_float(self.chunks.load_raw(self.block.smem.list, self.chunks.skew + position))

    @cute.jit
    def each_batch(self, visit: Callable[[Any], None], masked: bool = False) -> None:
        chunks = self.chunks
        for chunk in cutlass.range(warp(), chunks.count, self.block.config.warps, unroll=1):
            in_row = Int32(-1)
            if const_expr(masked):  # noqa: SIM102 (decided when compiling)
                if (chunk == 0) | (chunk == chunks.whole):
                    in_row = chunks.in_row_mask(chunk)
            visit(RowBatch(self.block, chunks, Cursor(chunk, self._slot(chunk), in_row), chunks.read(self._slot(chunk))))


class StreamedRow(Fixed):
    """A `StreamedRow` is the block's chunks of a row of any length. Every pass reads them from global memory."""

    def __init__(self, block: Block, work: RowWork) -> None:
        self.block = block
        self.ring = Ring(block, work)

    def each_batch(self, visit: Callable[[Any], Any]) -> None:
        self.fold_batches(lambda state, batch: visit(batch) or state, Int32(0))

    @cute.jit
    def fold_batches(self, visit: Callable[[Any, RowBatch], Any], state: Any) -> Any:
        """Run `state = visit(state, batch)` over this thread's part of every chunk."""
        ring = self.ring
        cursor, last_mask = ring.fill()
        while cursor.chunk < ring.chunks.count:
            cp_async_wait(ring.stages - 1)
            words = ring.chunks.read(cursor.slot)
            if cursor.in_row != -1:
                words = _pad_outside(ring.chunks.dtype, words, cursor.in_row)
            state = visit(state, RowBatch(self.block, ring.chunks, cursor, words))
            cursor = ring.advance(cursor, last_mask)
        return state


def _pad_outside(dtype: str, words: list[Int32], in_row: Int32) -> list[Int32]:
    """Replace the scores that are not in the mask with -inf."""
    word_bits, score_ones = (1, -1) if dtype == "float32" else (0x10001, 0xFFFF)
    kept = [(in_row >> j & word_bits) * score_ones for j in range(len(words))]
    return [word & keep | minus_infinity(dtype) & ~keep for word, keep in zip(words, kept, strict=True)]


class RowAtLeast(Fixed):
    """`RowAtLeast` is the scores of a `StreamedRow` that are NaN or at least `lower`."""

    def __init__(self, row: StreamedRow, lower: Float32) -> None:
        self.row = row
        self.lower = lower

    def fold(self, visit: Visit, state: Any) -> Any:
        return self.row.fold_batches(lambda state, batch: _fold_mask(batch, batch.at_least(self.lower), visit, state), state)


@cute.jit
def _fold_mask(batch: RowBatch, mask: Int32, visit: Visit, state: Any) -> Any:
    while mask != 0:
        mask, score, position = batch.pop(mask)
        state = visit(state, score, position)
    return state
