"""Reads a row in *chunks*: a few aligned vectors for each lane of one warp.

A thread reads back only what it copied itself, so a stream needs no barrier. Chunks begin at the 16-byte boundary at or before
the row's first score; `inside` masks what precedes that score, and nothing past the last one is read.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute, range_constexpr

from ..primitives.arithmetic import bfind, clamp, divide, remainder, shift_right, to_u64, where
from ..primitives.asm import Fixed
from ..primitives.memory import cp_async, cp_async_commit, cp_async_partial, load, load_words, store
from ..primitives.threads import lane, warp
from .assignment import Job
from .block import Block
from .scores import unpacked

VECTOR_PITCH = 32 * 16  # bytes between a thread's vectors


class Chunks(Fixed):
    """One row, cut into chunks of `vectors` vectors a thread."""

    def __init__(self, block: Block, job: Job, vectors: int) -> None:
        config = block.config
        self.dtype, self.score_bytes, self.vector_scores = config.dtype, config.score_bytes, config.vector_scores
        self.element = config.element
        self.vectors, self.bytes, self.scores = vectors, vectors * VECTOR_PITCH, vectors * 32 * config.vector_scores
        self.source, self.skew = (job.scores & -16) + to_u64(lane() * 16), divide(Int32(job.scores) & 15, self.score_bytes)
        self.end = job.length + self.skew  # unsigned
        self.count, self.whole = divide(self.end + (self.scores - 1), self.scores), divide(self.end, self.scores)

    def first_position(self, chunk: Int32) -> Int32:
        """Of this thread's scores."""
        return chunk * self.scores + lane() * self.vector_scores - self.skew

    def _left(self, chunk: Int32) -> Int32:
        """How many scores the row has from this thread's first in its last chunk."""
        return self.end - chunk * self.scores - lane() * self.vector_scores

    def fetch(self, chunk: Int32, slot: Int32) -> None:
        """Start copying this thread's vectors of a chunk, if it is a whole one."""
        source = self.source + to_u64(chunk) * self.bytes
        for vector in range(self.vectors):
            cp_async(slot + vector * VECTOR_PITCH, source + vector * VECTOR_PITCH, when=chunk < self.whole)

    @cute.jit
    def fetch_last(self, slot: Int32, padding: int = 0) -> None:
        """`fetch` for the chunk in which the row ends. Vectors wholly past the end are filled with a word."""
        source = self.source + to_u64(self.whole) * self.bytes
        for offset in cutlass.range(0, self.bytes, VECTOR_PITCH, unroll=1):
            size = clamp(self._left(self.whole) * self.score_bytes - offset, 0, 16)
            cp_async_partial(slot + offset, source + to_u64(offset), size)
            store(slot + offset, *[padding] * 4, when=size == 0)

    def read(self, slot: Int32, vectors: int | None = None) -> list[Int32]:
        return [word for vector in range(vectors or self.vectors) for word in load_words(slot + vector * VECTOR_PITCH, 4)]

    @cute.jit
    def inside(self, chunk: Int32) -> Int32:
        """The bits, as `scores.exceeding` numbers them, of this thread's scores that belong to the row."""
        left, mask = where(chunk >= self.whole, self._left(chunk), self.scores), Int32(0)
        for vector in cutlass.range(self.vectors, unroll=1):  # as a loop, it also stays a branch in its caller's
            mask |= self._leading(clamp(left - vector * (32 * self.vector_scores), 0, self.vector_scores)) << 4 * vector
        return mask & self.after_start(chunk)

    def after_start(self, chunk: Int32) -> Int32:
        """`inside`, for a whole chunk."""
        return ~self._leading(where((chunk | lane()) == 0, self.skew, 0))

    def _leading(self, count: Int32) -> Int32:
        """The bits of a vector's first scores."""
        if self.score_bytes == 4:
            return (Int32(1) << count) - 1
        return ((Int32(1) << ((count + 1) >> 1)) - 1) | ((Int32(1) << (count >> 1)) - 1) << 16

    def take(self, mask: Int32) -> tuple[Int32, Int32]:
        """Clear one bit of a mask. Returns the rest, and how far that bit's score lies past the thread's first."""
        bit = bfind(mask)
        # One product lays copies of the bit's number side by side, and the mask keeps each of its fields where it belongs:
        # the word within the vector, the vector, and of 16-bit scores the half.
        offset = bit * 0x21 & 0x183 if self.score_bytes == 4 else shift_right(bit * 0x421 & 0x3070, 4)
        return mask ^ (Int32(1) << bit), offset

    def offset(self, score: int) -> int:
        """How far the thread's n-th score lies past its first."""
        return score // self.vector_scores * 32 * self.vector_scores + score % self.vector_scores

    def stored(self, slot: Int32, offset: Int32) -> Int32:
        """One score as it was copied; `widened` makes a number of it."""
        return load(slot + offset * self.score_bytes, element=self.element)

    def widened(self, stored: Int32) -> Float32:
        return unpacked(self.dtype, [stored])[0]


class Cursor(NamedTuple):
    chunk: Int32
    slot: Int32
    inside: Int32  # the bits of this thread's scores there that belong to the row


class Ring(Fixed):
    """A warp's share of a row, passing through a few slots of shared memory.

    Chunks go round the row's blocks before they go round a block's warps, so that a run of high scores is shared out. A last chunk
    that is not whole has a slot of its own and is fetched at the start, so that the loop over the chunks needs no branch for it.
    """

    def __init__(self, block: Block, job: Job) -> None:
        config = block.config
        self.chunks, self.stages, self.stage_bytes = Chunks(block, job, config.vectors), config.stages, config.stage_bytes
        self.first_chunk, self.stride = warp() * job.parts + job.part, job.parts * config.warps
        self.first_slot, self.last_slot = block.at.ring + warp() * self.chunks.bytes + lane() * 16, block.at.last_chunk + lane() * 16

    @cute.jit
    def fill(self) -> tuple[Cursor, Int32]:
        """Commits one group of copies for each stage. Returns where to begin, and what `advance` needs to know of the last chunk."""
        chunks, last_inside = self.chunks, Int32(-1)
        chunks.fetch(self.first_chunk, self.first_slot)
        if (chunks.whole < chunks.count) & (remainder(chunks.whole, self.stride) == self.first_chunk):
            chunks.fetch_last(self.last_slot)
            last_inside = chunks.inside(chunks.whole)
        cp_async_commit()
        for stage in range_constexpr(1, self.stages):
            chunks.fetch(self.first_chunk + stage * self.stride, self.first_slot + stage * self.stage_bytes)
            cp_async_commit()
        is_last = self.first_chunk == chunks.whole
        first_inside = where(is_last, last_inside, chunks.after_start(self.first_chunk))
        return Cursor(self.first_chunk, where(is_last, self.last_slot, self.first_slot), first_inside), last_inside

    def advance(self, cursor: Cursor, last_inside: Int32) -> Cursor:
        """Refill the slot of a chunk that is done with, and move to the next."""
        self.chunks.fetch(cursor.chunk + self.stages * self.stride, cursor.slot)
        cp_async_commit()
        wraps = cursor.slot == self.first_slot + (self.stages - 1) * self.stage_bytes
        chunk, slot = cursor.chunk + self.stride, where(wraps, self.first_slot, cursor.slot + self.stage_bytes)
        is_last = chunk == self.chunks.whole
        return Cursor(chunk, where(is_last, self.last_slot, slot), where(is_last, last_inside, -1))
