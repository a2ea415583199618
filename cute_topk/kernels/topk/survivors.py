"""Listing the scores that reach the floor, in one read of the row.

The list always holds every score seen so far that stands at or above the floor. When it is full, the block keeps the best k or
so, raises the floor to the least of them and goes on where it stopped.
"""

from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from ..primitives.arithmetic import count_bits, divide, pick, smaller
from ..primitives.asm import as_float, compute, rarely
from ..primitives.memory import await_copies, fetch_add, load, load_words_if, store
from ..primitives.threads import all_in_warp, any_in_block, any_in_warp, from_lane, lane, sync_block, sync_warp, thread
from .arguments import Event
from .block import Block
from .candidates import Survivors
from .config import ENTRY_BYTES, FINALISTS
from .narrowing import Range, narrow
from .scores import NAN_KEY, bound_above, exceeding, key_in, position_in, standing_of
from .stream import Chunks, Ring
from .team import Team

_COPIED_AT_ONCE = 8


@cute.jit
def collect(block: Block, ring: Ring, floor: Int64, room: Int32) -> Int32:
    """Returns how many survive. Scores equal to the floor's are kept through the end of the chunk that holds its position."""
    config, chunks = block.config, ring.chunks
    chunk, slot, unlisted = ring.first_chunk, ring.first_slot, Int32(-1)
    full = Boolean(True)
    while full:
        key, last_with_ties = key_in(floor), divide(position_in(floor) + chunks.skew, chunks.scores)
        with_ties, without_ties = bound_above(config.dtype, key - 1), bound_above(config.dtype, key)
        end = pick(key >= NAN_KEY, smaller(chunks.count, last_with_ties + 1), chunks.count)
        stalled = Boolean(False)
        while (chunk < end) & ~stalled:
            await_copies(ring.stages - 1)
            hits = exceeding(config, chunks.read(slot), pick(chunk <= last_with_ties, with_ties, without_ties))
            if rarely(chunks.is_edge(chunk)):
                hits &= chunks.inside(chunk)
            hits &= unlisted
            refused = Boolean(False)
            if rarely(all_in_warp(hits == chunks.full_mask)):
                refused = _append_all(block, chunks, chunk, slot, room)
            elif hits != 0:
                refused = _append(block, chunks, chunk, slot, hits, room)
            stalled, unlisted = any_in_warp(refused), Int32(-1)
            if rarely(stalled):
                unlisted = pick(refused, -1, 0)  # the warp takes this chunk up again, for the threads that found no room
            else:
                chunk, slot = ring.advance(chunk, slot)
        full = any_in_block(stalled)
        if rarely(full):
            block.note(Event.LIST_FULL)
            floor = make_room(block, load(block.list_end))
    await_copies()
    return load(block.listed)


@cute.jit
def _append(block: Block, chunks: Chunks, chunk: Int32, slot: Int32, hits: Int32, room: Int32) -> Boolean:
    """List all the thread's hits, or else none. Returns whether they were refused."""
    wanted, first = count_bits(hits), chunks.first_position(chunk)
    # The address seems to differ by thread, so that ptxas does not wrap the atomic in a scan that is seldom of use.
    index = fetch_add(block.listed + compute("shr.u32 $0, $1, 6;", wanted), wanted)
    hits, offset = chunks.take(hits)
    stored = chunks.stored(slot, offset)
    refused = index + wanted > room
    if rarely(refused):
        _close_list(block, index, room)
    else:
        entry = block.at.list + index * ENTRY_BYTES
        while hits != 0:  # each is stored one turn late, which hides the latency of reading it
            earlier, position = stored, first + offset
            hits, offset = chunks.take(hits)
            stored = chunks.stored(slot, offset)
            store(entry, chunks.widened(earlier), position)
            entry += ENTRY_BYTES
        store(entry, chunks.widened(stored), first + offset)
    return refused


@cute.jit
def _append_all(block: Block, chunks: Chunks, chunk: Int32, slot: Int32, room: Int32) -> Boolean:
    """`_append` for a chunk that survives whole, as on a slope or a plateau. The warp copies it without a search or a bank conflict."""
    index = from_lane(fetch_add(block.listed + lane() * 4, chunks.scores, when=lane() == 0), 0)
    refused = index + chunks.scores > room
    sync_warp()
    if refused:
        _close_list(block, index, room, lane() == 0)
    else:
        first = chunk * chunks.scores - chunks.skew
        for offset in range(lane(), chunks.scores, 32 * _COPIED_AT_ONCE, unroll=1):
            _copy_some(block.at.list + index * ENTRY_BYTES, chunks, slot - lane() * 16, first, offset)
    sync_warp()
    return refused


def _copy_some(entries: Int32, chunks: Chunks, source: Int32, first: Int32, offset: Int32) -> None:
    offsets = [offset + 32 * n for n in range(min(_COPIED_AT_ONCE, chunks.scores // 32))]
    for offset, stored in [(offset, chunks.stored(source, offset)) for offset in offsets]:
        store(entries + offset * ENTRY_BYTES, chunks.widened(stored), first + offset)


def _close_list(block: Block, index: Int32, room: Int32, when: Any = True) -> None:
    """Only the first claim to be refused begins within the room."""
    store(block.list_end, index, when=(index <= room) & when)


@cute.jit
def make_room(block: Block, count: Int32) -> Int64:
    """Keep the best k of the list's entries and at most FINALISTS more. Returns a standing that just those reach."""
    floor = narrow(block, Team(block), Survivors(block, count), Range.everything(block.k), FINALISTS).low
    store(block.listed, 0, when=thread() == 0)
    for first in range(0, count, block.threads, unroll=1):
        index = first + thread()
        bits, position = load_words_if(index < count, block.at.list + index * ENTRY_BYTES, 2)
        sync_block()  # entries only move down, to places that have been read by now
        if (index < count) & (standing_of(as_float(bits), position) >= floor):
            store(block.at.list + fetch_add(block.listed, 1) * ENTRY_BYTES, bits, position)
    sync_block()
    return floor
