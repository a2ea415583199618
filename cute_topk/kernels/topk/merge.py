"""Joining the lists of dealt blocks. Each adds its own to the workspace, and the last to do so reads them all. None waits."""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from ..primitives.arithmetic import join_words, minimum
from ..primitives.memory import atomic_add_global, cp_async_commit, cp_async_wait, cp_async_zfill, load_words, store
from ..primitives.threads import sync_block, thread
from .arguments import Event
from .assignment import Job
from .block import Block
from .config import ENTRY_BYTES
from .trimming import make_room


def header_of(block: Block, job: Job) -> Int64:
    """Two counters in one 64-bit word: the entries in the row's joint list, and the blocks that have added theirs."""
    return block.headers + Int64(job.row * 8)


def _joint_list(block: Block, job: Job) -> Int64:
    return block.lists + Int64((block.index - job.part) * block.division.quota * ENTRY_BYTES)


@cute.jit
def merge(block: Block, job: Job, count: Int32) -> tuple[Boolean, Int32]:
    """Returns whether this block was the last, and how many entries there were by then. It has them all if they fit its list."""
    first, _ = _add_to_header(block, job, join_words(count, 0), "relaxed", block.at.job + 16)
    for i in cutlass.range(thread(), count, block.threads, unroll=1):
        store(_joint_list(block, job) + Int64((first + i) * ENTRY_BYTES), *load_words(block.at.list + i * ENTRY_BYTES, 2))
    sync_block()
    total, arrived = _add_to_header(block, job, join_words(0, 1), "acq_rel", block.at.job + 24)
    last = arrived == job.parts - 1
    if last:
        store(header_of(block, job), 0, 0, when=thread() == 0)
        _read(block, job, Int32(0), Int32(0), minimum(total, block.config.capacity))
    return last, total


@cute.jit
def merge_rest(block: Block, job: Job, total: Int32) -> Int32:
    """Read what did not fit, making room as often as it takes. Returns the list's length."""
    block.note(Event.MERGED_IN_BATCHES)
    count, taken = Int32(block.config.capacity), Int32(block.config.capacity)
    while taken < total:
        _, count = make_room(block, count)
        batch = minimum(total - taken, block.config.capacity - count)
        _read(block, job, count, taken, batch)
        count, taken = count + batch, taken + batch
    return count


@cute.jit
def _add_to_header(block: Block, job: Job, amount: Int64, order: str, relay: Int32) -> list[Int32]:
    if thread() == 0:
        before = atomic_add_global(header_of(block, job), amount, order)
        store(relay, Int32(before), Int32(before >> 32))
    sync_block()
    return load_words(relay, 2)


@cute.jit
def _read(block: Block, job: Job, target: Int32, source: Int32, count: Int32) -> None:
    for i in cutlass.range(thread(), count, block.threads, unroll=1):
        entry = _joint_list(block, job) + Int64((source + i) * ENTRY_BYTES)
        cp_async_zfill(block.at.list + (target + i) * ENTRY_BYTES, entry, Boolean(True), ENTRY_BYTES)
    cp_async_commit()
    cp_async_wait()
    sync_block()
