"""Joining the lists of dealt blocks. Each adds its own to the workspace, and the last to do so reads them all. None waits."""

from cutlass import Boolean, Int32, Int64, cute

from ..primitives.arithmetic import join_words, smaller
from ..primitives.memory import await_copies, commit_copies, copy_or_zero, fetch_add_global, load, load_words, store
from ..primitives.threads import sync_block, thread
from .arguments import Event
from .assignment import Job
from .block import Block
from .config import ENTRY_BYTES
from .survivors import make_room


def header_of(block: Block, job: Job) -> Int64:
    """Two counters in one 64-bit word: the entries in the row's joint list, and the blocks that have added theirs."""
    return block.headers + Int64(job.row * 8)


@cute.jit
def merge(block: Block, job: Job, count: Int32) -> tuple[Boolean, Int32]:
    """Returns whether this block was the last and, if so, how many entries its list now has."""
    joint = block.lists + Int64((block.index - job.part) * block.division.quota * ENTRY_BYTES)
    first, _ = _add_to_header(block, job, join_words(count, 0), "relaxed", block.at.job + 16)
    for i in range(thread(), count, block.threads, unroll=1):
        store(joint + Int64((first + i) * ENTRY_BYTES), *load_words(block.at.list + i * ENTRY_BYTES, 2))
    sync_block()
    total, arrived = _add_to_header(block, job, join_words(0, 1), "acq_rel", block.at.job + 24)
    last = arrived == job.parts - 1
    if last:
        store(header_of(block, job), 0, 0, when=thread() == 0)
        count = _read_back(block, joint, total)
    return last, count


@cute.jit
def _add_to_header(block: Block, job: Job, amount: Int64, order: str, relay: Int32) -> list[Int32]:
    if thread() == 0:
        before = fetch_add_global(header_of(block, job), amount, order)
        store(relay, Int32(before), Int32(before >> 32))
    sync_block()
    return load_words(relay, 2)


@cute.jit
def _read_back(block: Block, joint: Int64, total: Int32) -> Int32:
    count, taken = Int32(0), Int32(0)
    while taken < total:
        if taken > 0:
            block.note(Event.MERGED_IN_BATCHES)
            make_room(block, count)
            count = load(block.listed)
        batch = smaller(total - taken, block.config.capacity - count)
        for i in range(thread(), batch, block.threads, unroll=1):
            copy_or_zero(block.at.list + (count + i) * ENTRY_BYTES, joint + Int64((taken + i) * ENTRY_BYTES), Boolean(True), ENTRY_BYTES)
        commit_copies()
        await_copies()
        sync_block()
        count, taken = count + batch, taken + batch
    return count
