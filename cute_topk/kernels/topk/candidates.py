"""What a selection can run over: a block's list of survivors, a whole row, or the threads' samples.

Each has `fold(visit, state)`, which threads a state through `visit(state, score, position, valid)` for every candidate.
Those that winners are placed from also have `each_batch(visit)`, where a batch answers comparisons with one bit a candidate.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from ..primitives.arithmetic import divide, pick, top_bit
from ..primitives.asm import as_float
from ..primitives.halves import greater_or_nan
from ..primitives.memory import await_copies, commit_copies, load, load_if, load_words_if
from ..primitives.threads import lane, thread, warp
from ..primitives.tracing import Fixed
from .assignment import Job
from .block import Block
from .config import ENTRY_BYTES
from .scores import bound_above, exceeding, mask_bit, unpacked
from .stream import Chunks, Ring

Visit = Callable[[Any, Float32, Int32, Boolean], Any]

_RESIDENT_SCORES = 16  # a thread's share of one chunk of a short row: 8K scores are then one chunk for each of 16 warps


class Survivors(Fixed):
    """The list. It is one batch, in which a thread's bit j stands for entry `thread + j * threads`."""

    def __init__(self, block: Block, count: Int32) -> None:
        self.count, self.threads, self.pitch = count, block.threads, block.threads * ENTRY_BYTES
        self.first = block.at.list + thread() * ENTRY_BYTES

    @cute.jit
    def fold(self, visit: Visit, state: Any) -> Any:
        """Two entries a turn, to overlap their loads."""
        for base in range(0, self.count - (thread() & -32), 2 * self.threads, unroll=1):
            state = self._visit_two(visit, state, base)
        return state

    def _visit_two(self, visit: Visit, state: Any, base: Int32) -> Any:
        present = [base + thread() + j * self.threads < self.count for j in range(2)]
        entries = [load_words_if(valid, self.first + base * ENTRY_BYTES + j * self.pitch, 2) for j, valid in enumerate(present)]
        for valid, (bits, position) in zip(present, entries, strict=True):
            state = visit(state, as_float(bits), position, valid)
        return state

    def each_batch(self, visit: Callable[[Any], None]) -> None:
        visit(self)

    @cute.jit
    def above(self, first_key: Int32, second_key: Int32) -> tuple[Int32, Int32]:
        first_bound, second_bound = bound_above("float32", first_key), bound_above("float32", second_key)
        first, second, bit = Int32(0), Int32(0), Int32(1)
        for entry in range(self.first, self.first + (self.count - thread()) * ENTRY_BYTES, self.pitch, unroll=1):
            bits = load(entry)
            first |= greater_or_nan("f32", bits, first_bound, False) & bit
            second |= greater_or_nan("f32", bits, second_bound, False) & bit
            bit += bit
        return first, second

    def take(self, mask: Int32) -> tuple[Int32, Int32]:
        bit = top_bit(mask)
        return mask ^ (Int32(1) << bit), self.first + bit * self.pitch

    def score(self, entry: Int32) -> Float32:
        return load(entry, Float32)

    def position(self, entry: Int32) -> Int32:
        return load(entry + 4)


class _Chunk(Fixed):
    """The batch of a row: one thread's scores in one chunk."""

    def __init__(self, block: Block, chunks: Chunks, chunk: Int32, slot: Int32) -> None:
        self.config, self.chunks, self.slot = block.config, chunks, slot
        self.words, self.valid, self.first = chunks.read(slot), chunks.valid(chunk), chunks.first_position(chunk)

    def fold(self, visit: Visit, state: Any) -> Any:
        for n, score in enumerate(unpacked(self.config.dtype, self.words)):
            state = visit(state, score, self.first + self.chunks.offset(n), (self.valid & mask_bit(self.config.dtype, n)) != 0)
        return state

    def above(self, *keys: Int32) -> list[Int32]:
        return [exceeding(self.config, self.words, bound_above(self.config.dtype, key)) & self.valid for key in keys]

    def take(self, mask: Int32) -> tuple[Int32, Int32]:
        return self.chunks.take(mask)

    def score(self, offset: Int32) -> Float32:
        return self.chunks.widened(self.chunks.stored(self.slot, offset))

    def position(self, offset: Int32) -> Int32:
        return self.first + offset


class _Row(Fixed):
    def _each_chunk(self, visit: Callable[[_Chunk, Any], Any], state: Any) -> Any:
        raise NotImplementedError

    def fold(self, visit: Visit, state: Any) -> Any:
        return self._each_chunk(lambda chunk, state: chunk.fold(visit, state), state)

    def each_batch(self, visit: Callable[[Any], None]) -> None:
        self._each_chunk(lambda chunk, state: visit(chunk) or state, Int32(0))


class ResidentRow(_Row):
    """A short row, copied once to where the list would be."""

    def __init__(self, block: Block, job: Job) -> None:
        self.block, self.chunks = block, Chunks(block, job, _RESIDENT_SCORES // block.config.vector_scores)
        self.first_slot = block.at.list + lane() * 16

    @cute.jit
    def copy(self) -> None:
        for chunk in range(warp(), self.chunks.count, self.block.config.warps, unroll=1):
            self.chunks.fetch(chunk, self.first_slot + chunk * self.chunks.bytes)
        commit_copies()

    def glimpse(self) -> tuple[Float32, Boolean]:
        """Wait for the copy. Returns one of this thread's scores, and whether it has one."""
        await_copies()
        vectors = divide(self.chunks.end, self.chunks.vector_scores)
        chunk = pick(warp() + self.block.config.warps < self.chunks.whole, warp() + (lane() & 1) * self.block.config.warps, warp())
        present = chunk * (self.chunks.bytes // 16) + lane() < vectors
        word = load_if(present, self.first_slot + chunk * self.chunks.bytes + 12, 0)  # the last of a vector never precedes the row
        return unpacked(self.chunks.dtype, [word])[-1], present

    @cute.jit
    def _each_chunk(self, visit: Callable[[_Chunk, Any], Any], state: Any) -> Any:
        for chunk in range(warp(), self.chunks.count, self.block.config.warps, unroll=1):
            state = visit(_Chunk(self.block, self.chunks, chunk, self.first_slot + chunk * self.chunks.bytes), state)
        return state


class StreamedRow(_Row):
    """This block's share of a row of any length, read again for each pass."""

    def __init__(self, block: Block, job: Job) -> None:
        self.block, self.ring = block, Ring(block, job)

    @cute.jit
    def _each_chunk(self, visit: Callable[[_Chunk, Any], Any], state: Any) -> Any:
        ring = self.ring
        ring.fill()
        chunk, slot = ring.first_chunk, ring.first_slot
        while chunk < ring.chunks.count:
            await_copies(ring.stages - 1)
            state = visit(_Chunk(self.block, ring.chunks, chunk, slot), state)
            chunk, slot = ring.advance(chunk, slot)
        return state


class Samples(Fixed):
    """One score in each thread."""

    def __init__(self, score: Float32, position: Int32) -> None:
        self.score, self.position = score, position

    def fold(self, visit: Visit, state: Any) -> Any:
        return visit(state, self.score, self.position, Boolean(True))
