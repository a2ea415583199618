"""The filter lists the survivors, the scores that reach the lower bound, in one read of the row.

The list always holds every score seen so far whose sort key reaches the bound. When the list is full, `trim_list`
drops entries that k others beat, the bound rises to match, and the filter goes on where it stopped.

The blocks of a split row then merge their lists. Each appends its own to the workspace, and the last to do so reads
them all, so that no block waits for another.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from ..primitives.arithmetic import INT_MAX, divide, join_words, minimum, popc, rcp, sqrt, where
from ..primitives.asm import as_float
from ..primitives.memory import (
    atomic_add,
    atomic_add_divergent,
    atomic_add_global,
    cp_async_commit,
    cp_async_wait,
    cp_async_zfill,
    load,
    load_if,
    load_words,
    store,
)
from ..primitives.threads import sync_block, thread, warp
from .block import Block
from .cluster import RowCluster
from .config import ENTRY_BYTES, MAX_FINALISTS, Event
from .schedule import FIRST_LIST, RowWork
from .scores import NAN_KEY, comparand_above, key_part, mask_greater, position_part
from .stream import LIST_BATCH_SIZE, Chunks, Cursor, ListBatch, Ring, Survivors
from .threshold import KeyRange, narrow

_COPY_GROUP = 4  # scores that `_append_all` loads before it stores them
_STOPPED = 1 << 30  # a chunk beyond any row, which ends a thread's loop
_TRIM_DEVIATIONS = 2.5  # few, since an estimate that proves too high only costs the exact search


class Filter(NamedTuple):
    """A filter is a lower bound in the form that the loop over the chunks uses.

    Scores equal to the bound's pass up to the end of the chunk that holds the bound's position.
    """

    with_ties: Int32  # the comparand for `mask_greater` that lets equal scores pass
    without_ties: Int32
    last_chunk_with_ties: Int32
    end_chunk: Int32  # the first chunk in which nothing can pass

    @staticmethod
    def from_sort_key(lower_bound: Int64, chunks: Chunks) -> "Filter":
        key = key_part(lower_bound)
        last_chunk = divide(position_part(lower_bound) + chunks.skew, chunks.scores)
        end_chunk = where(key >= NAN_KEY, minimum(chunks.count, last_chunk + 1), chunks.count)  # nothing exceeds a NaN
        return Filter(comparand_above(chunks.dtype, key - 1), comparand_above(chunks.dtype, key), last_chunk, end_chunk)

    @staticmethod
    def from_comparand(comparand: Int32, chunks: Chunks) -> "Filter":
        """Return the filter that passes every score greater than the comparand, at any position."""
        return Filter(comparand, comparand, Int32(INT_MAX), chunks.count)


@cute.jit
def filter_row(block: Block, ring: Ring, start: tuple[Cursor, Int32], row_filter: Filter, capacity: Int32) -> Int32:
    """Append the survivors of this block's chunks to the list, and return their number, at most `capacity`.

    `start` is what `ring.fill` returned. A thread whose survivors do not fit stops at its chunk, and resumes there
    after the list is trimmed. It includes a barrier.
    """
    resume, last_mask = start
    count = Int32(0)
    overflowed = Boolean(True)
    while overflowed:
        cursor = resume
        resume = resume._replace(chunk=Int32(_STOPPED))
        while cursor.chunk < row_filter.end_chunk:
            cp_async_wait(ring.stages - 1)
            comparand = where(cursor.chunk <= row_filter.last_chunk_with_ties, row_filter.with_ties, row_filter.without_ties)
            hits = mask_greater(block.config, ring.chunks.read(cursor.slot), comparand) & cursor.in_row
            if hits != 0:
                hit_count = popc(hits)
                index = atomic_add_divergent(block.list_count, hit_count)
                if (index + hit_count <= capacity) & (hit_count < ring.chunks.scores // 32):
                    _append(block, ring.chunks, cursor, hits, index)
                elif index + hit_count <= capacity:
                    _append_all(block, ring.chunks, cursor, index)
                else:
                    store(block.list_end, index, when=index <= capacity)  # true of the first refused claim, and no other
                    cursor, resume = cursor._replace(chunk=Int32(_STOPPED)), cursor
            cursor = ring.advance(cursor, last_mask)
        cp_async_wait()
        sync_block()
        count = load(block.list_count)
        overflowed = count > capacity
        if overflowed:
            block.record_event(Event.LIST_FULL)
            row_filter = Filter.from_sort_key(trim_list(block, load(block.list_end))[0], ring.chunks)
    return count


@cute.jit
def _append(block: Block, chunks: Chunks, cursor: Cursor, hits: Int32, index: Int32) -> None:
    """Store the scores of the mask `hits` in the list, from entry `index` on."""
    entry = block.smem.list + index * ENTRY_BYTES
    first = chunks.first_position(cursor.chunk)
    hits, offset = chunks.pop(hits)
    raw = chunks.load_raw(cursor.slot, offset)
    while hits != 0:  # each score is stored one iteration late, which hides the latency of loading it
        previous_raw = raw
        previous_position = first + offset
        hits, offset = chunks.pop(hits)
        raw = chunks.load_raw(cursor.slot, offset)
        store(entry, chunks.to_float(previous_raw), previous_position)
        entry += ENTRY_BYTES
    store(entry, chunks.to_float(raw), first + offset)


@cute.jit
def _append_all(block: Block, chunks: Chunks, cursor: Cursor, index: Int32) -> None:
    """Store all of a thread's scores of a chunk without searching a mask. Slopes and plateaus of scores come here."""
    for first in cutlass.range(0, chunks.scores // 32, _COPY_GROUP, unroll=1):
        _copy_group(block.smem.list + index * ENTRY_BYTES, chunks, cursor, first)


def _copy_group(entries: Int32, chunks: Chunks, cursor: Cursor, first: Int32) -> None:
    """Copy _COPY_GROUP scores to the list. Each lane takes its scores in another order, or all would store to one bank."""
    numbers = [(first + n) ^ (thread() & chunks.scores // 32 - 1) for n in range(_COPY_GROUP)]
    offsets = [(n & -chunks.vector_scores) * 31 + n for n in numbers]
    raws = [chunks.load_raw(cursor.slot, offset) for offset in offsets]
    for n, offset, raw in zip(numbers, offsets, raws, strict=True):
        store(entries + n * ENTRY_BYTES, chunks.to_float(raw), chunks.first_position(cursor.chunk) + offset)


class _EntryFilter(NamedTuple):
    """An `_EntryFilter` is a lower bound in the form that is fastest to compare the list's entries with."""

    with_ties: Float32
    without_ties: Float32
    last_tie: Int32  # the last position at which a score equal to the bound's passes
    is_nan: Boolean

    @staticmethod
    def from_sort_key(lower_bound: Int64) -> "_EntryFilter":
        key = key_part(lower_bound)
        with_ties = as_float(comparand_above("float32", key - 1))
        without_ties = as_float(comparand_above("float32", key))
        return _EntryFilter(with_ties, without_ties, position_part(lower_bound), key >= NAN_KEY)

    def passes(self, batch: ListBatch) -> list[Boolean]:
        """Return, for each entry of a batch, whether it is valid and its sort key reaches the bound."""
        early = [position <= self.last_tie for position in batch.positions]
        above = [~(score <= where(e, self.with_ties, self.without_ties)) for score, e in zip(batch.scores, early, strict=True)]
        return [a & (e | ~self.is_nan) & valid for a, e, valid in zip(above, early, batch.valid, strict=True)]


class _StridedSurvivors(Survivors):
    """`_StridedSurvivors` are `count` entries of the list, `step` apart."""

    def __init__(self, block: Block, count: Int32, step: Int32) -> None:
        super().__init__(block, count)
        self.step = step

    def entry(self, index: Int32) -> tuple[Float32, Int32]:
        return super().entry(index * self.step)


@cute.jit
def trim_list(block: Block, count: Int32) -> tuple[Int64, Int32]:
    """Drop at least half of the entries beyond the list's best k. It includes barriers.

    Returns a sort key that exactly the remaining entries reach, and their number. That key is first estimated from one
    entry a thread, which takes a tenth of the time of the exact search. If the estimate keeps too few or too many
    entries, a second iteration does the exact search.
    """
    step = divide(count, block.threads)
    mean = Float32(block.threads * block.k) * rcp(Float32(count))
    rank = minimum(Int32(mean + _TRIM_DEVIATIONS * sqrt(mean)) + 3, block.threads)
    lower_bound = Int64(0)
    kept = Int32(0)
    searching = Boolean(True)
    while searching:
        exact = step == 1
        max_members = where(exact, MAX_FINALISTS, 2 + (rank >> 3))
        candidates = _StridedSurvivors(block, where(exact, count, block.threads), step)
        lower_bound = narrow(block, RowCluster(block), candidates, KeyRange.everything(rank), max_members).low
        kept = _count_passing(block, count, _EntryFilter.from_sort_key(lower_bound))
        searching = ~exact & ((kept < block.k) | (2 * kept > count + block.k))
        step = Int32(1)
        rank = block.k
    _compact(block, count, _EntryFilter.from_sort_key(lower_bound))
    return lower_bound, kept


def _count_passing(block: Block, count: Int32, entry_filter: _EntryFilter) -> Int32:
    """Count the entries that pass a filter. It overwrites `block.list_count`, and includes two barriers."""
    store(block.list_count, 0, when=thread() == 0)
    sync_block()
    Survivors(block, count).each_batch(lambda batch: _claim_entries(block, entry_filter.passes(batch)))
    sync_block()
    return load(block.list_count)


def _claim_entries(block: Block, passes: list[Boolean]) -> Int32:
    """Claim an entry of the list for each flag that is true, and return the index of the first."""
    return atomic_add(block.list_count, sum(where(flag, 1, 0) for flag in passes))


@cute.jit
def _compact(block: Block, count: Int32, entry_filter: _EntryFilter) -> None:
    """Move the entries that pass a filter to the front of the list, and leave their number in `block.list_count`."""
    sync_block()
    store(block.list_count, 0, when=thread() == 0)
    for first in cutlass.range(0, count, block.config.warps * LIST_BATCH_SIZE, unroll=1):
        _compact_batch(block, entry_filter, first + warp() * LIST_BATCH_SIZE, count)
    sync_block()


def _compact_batch(block: Block, entry_filter: _EntryFilter, first: Int32, count: Int32) -> None:
    batch = ListBatch(block, minimum(first, block.config.capacity - LIST_BATCH_SIZE), where(first < count, count, 0))
    sync_block()  # entries only move to places that have been read by now
    passes = entry_filter.passes(batch)
    entry = block.smem.list + _claim_entries(block, passes) * ENTRY_BYTES
    for stays, score, position in zip(passes, batch.scores, batch.positions, strict=True):
        store(entry, score, position, when=stays)
        entry += where(stays, ENTRY_BYTES, 0)


def header_address(block: Block, work: RowWork) -> Int64:
    """Return the address of a split row's header, a 64-bit word in the workspace that holds two counters.

    The low word counts the entries of the row's merged list, and the high word the blocks that have added theirs.
    """
    return block.headers + Int64(load_if(block.work_limits.helpers != 0, block.smem.split + FIRST_LIST, work.row) * 8)


def _merged_list_address(block: Block) -> Int64:
    return block.lists + Int64(load(block.smem.split + FIRST_LIST) * block.work_limits.split_quota * ENTRY_BYTES)


@cute.jit
def merge_lists(block: Block, work: RowWork, count: Int32) -> tuple[Boolean, Int32]:
    """Append this block's list to its split row's merged list in the workspace. It includes barriers.

    Returns whether this block was the last to do so, and the merged list's length by then. The last block clears the
    header for the next launch, and reads as much of the merged list as fits into its own.
    """
    first, _ = _add_to_header(block, work, join_words(count, 0), "relaxed", block.smem.split + 16)
    merged = _merged_list_address(block)
    for i in cutlass.range(thread(), count, block.threads, unroll=1):
        store(merged + Int64((first + i) * ENTRY_BYTES), *load_words(block.smem.list + i * ENTRY_BYTES, 2))
    sync_block()
    total, arrived = _add_to_header(block, work, join_words(0, 1), "acq_rel", block.smem.split + 24)
    is_last = arrived == work.parts - 1
    if is_last:
        store(header_address(block, work), 0, 0, when=thread() == 0)
        _read_merged(block, Int32(0), Int32(0), minimum(total, block.config.capacity))
    return is_last, total


@cute.jit
def merge_remaining(block: Block, total: Int32) -> Int32:
    """Read the merged entries that `merge_lists` had no room for, trimming as often as needed. Returns the list's length."""
    block.record_event(Event.MERGED_IN_BATCHES)
    count = Int32(block.config.capacity)
    taken = Int32(block.config.capacity)
    while taken < total:
        _, count = trim_list(block, count)
        batch = minimum(total - taken, block.config.capacity - count)
        _read_merged(block, count, taken, batch)
        count += batch
        taken += batch
    return count


@cute.jit
def _add_to_header(block: Block, work: RowWork, amount: Int64, memory_order: str, scratch: Int32) -> list[Int32]:
    """Add to the header in one thread, and return its old two words to all, by way of `scratch` and a barrier."""
    if thread() == 0:
        before = atomic_add_global(header_address(block, work), amount, memory_order)
        store(scratch, Int32(before), Int32(before >> 32))
    sync_block()
    return load_words(scratch, 2)


@cute.jit
def _read_merged(block: Block, target: Int32, source: Int32, count: Int32) -> None:
    """Copy `count` entries from index `source` of the merged list to index `target` of the block's, then synchronise."""
    merged = _merged_list_address(block)
    for i in cutlass.range(thread(), count, block.threads, unroll=1):
        entry = merged + Int64((source + i) * ENTRY_BYTES)
        cp_async_zfill(block.smem.list + (target + i) * ENTRY_BYTES, entry, Boolean(True), ENTRY_BYTES)
    cp_async_commit()
    cp_async_wait()
    sync_block()
