"""Listing the scores that reach the floor, in one read of the row.

The list always holds every score seen so far that stands at or above the floor. When it is full, the block keeps the best k or
so (`trimming`), raises the floor to the least of them and goes on where it stopped.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from ..primitives.arithmetic import INT_MAX, divide, minimum, popc, where
from ..primitives.memory import atomic_add_divergent, cp_async_wait, load, store
from ..primitives.threads import sync_block, thread
from .arguments import Event
from .block import Block
from .config import ENTRY_BYTES
from .scores import NAN_KEY, bound_above, exceeding, key_in, position_in
from .stream import Chunks, Cursor, Ring
from .trimming import make_room

_COPIED_AT_ONCE = 4
_STOPPED = 1 << 30  # a chunk beyond any row


class Sieve(NamedTuple):
    """A floor, as the loop over the chunks uses it. Its ties pass up to the end of the chunk that holds its position."""

    with_ties: Int32  # bounds for `scores.exceeding`
    without_ties: Int32
    last_with_ties: Int32
    end: Int32  # the first chunk in which nothing can pass

    @staticmethod
    def at(floor: Int64, chunks: Chunks) -> "Sieve":
        key, last = key_in(floor), divide(position_in(floor) + chunks.skew, chunks.scores)
        end = where(key >= NAN_KEY, minimum(chunks.count, last + 1), chunks.count)
        return Sieve(bound_above(chunks.dtype, key - 1), bound_above(chunks.dtype, key), last, end)

    @staticmethod
    def above(bound: Int32, chunks: Chunks) -> "Sieve":
        return Sieve(bound, bound, Int32(INT_MAX), chunks.count)


@cute.jit
def collect(block: Block, ring: Ring, start: tuple[Cursor, Int32], sieve: Sieve, room: Int32) -> Int32:
    """Returns how many survive. `start` is what filling the ring gave."""
    resume, last_inside = start
    count, full = Int32(0), Boolean(True)
    while full:
        cursor, resume = resume, resume._replace(chunk=Int32(_STOPPED))
        while cursor.chunk < sieve.end:
            cp_async_wait(ring.stages - 1)
            bound = where(cursor.chunk <= sieve.last_with_ties, sieve.with_ties, sieve.without_ties)
            hits = exceeding(block.config, ring.chunks.read(cursor.slot), bound) & cursor.inside
            if hits != 0:
                wanted = popc(hits)
                index = atomic_add_divergent(block.listed, wanted)
                if (index + wanted <= room) & (wanted < ring.chunks.scores // 32):
                    _append(block, ring.chunks, cursor, hits, index)
                elif index + wanted <= room:
                    _append_all(block, ring.chunks, cursor, index)
                else:
                    store(block.list_end, index, when=index <= room)  # true of the first claim to be refused, and of no other
                    cursor, resume = cursor._replace(chunk=Int32(_STOPPED)), cursor
            cursor = ring.advance(cursor, last_inside)
        cp_async_wait()
        sync_block()
        count = load(block.listed)
        full = count > room
        if full:
            block.note(Event.LIST_FULL)
            sieve = Sieve.at(make_room(block, load(block.list_end))[0], ring.chunks)
    return count


@cute.jit
def _append(block: Block, chunks: Chunks, cursor: Cursor, hits: Int32, index: Int32) -> None:
    entry, first = block.at.list + index * ENTRY_BYTES, chunks.first_position(cursor.chunk)
    hits, offset = chunks.take(hits)
    stored = chunks.stored(cursor.slot, offset)
    while hits != 0:  # each is stored one turn late, which hides the latency of reading it
        earlier, position = stored, first + offset
        hits, offset = chunks.take(hits)
        stored = chunks.stored(cursor.slot, offset)
        store(entry, chunks.widened(earlier), position)
        entry += ENTRY_BYTES
    store(entry, chunks.widened(stored), first + offset)


@cute.jit
def _append_all(block: Block, chunks: Chunks, cursor: Cursor, index: Int32) -> None:
    """`_append` without the search, for a thread whose scores all pass, as on a slope or a plateau."""
    for first in cutlass.range(0, chunks.scores // 32, _COPIED_AT_ONCE, unroll=1):
        _copy_some(block.at.list + index * ENTRY_BYTES, chunks, cursor, first)


def _copy_some(entries: Int32, chunks: Chunks, cursor: Cursor, first: Int32) -> None:
    """Neighbouring threads would store to one bank in step, so each takes its scores in another order."""
    numbers = [(first + n) ^ (thread() & chunks.scores // 32 - 1) for n in range(_COPIED_AT_ONCE)]
    offsets = [(n & -chunks.vector_scores) * 31 + n for n in numbers]
    for n, offset, stored in zip(numbers, offsets, [chunks.stored(cursor.slot, offset) for offset in offsets], strict=True):
        store(entries + n * ENTRY_BYTES, chunks.widened(stored), chunks.first_position(cursor.chunk) + offset)
