"""Writing a block's share of the winners, mapped as the caller asked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from ..common.paging import table_row
from ..contract import Matrix
from ..primitives.arithmetic import INT_MAX, INT_MIN, bfind, divide, in_range, minimum, to_u64, where
from ..primitives.asm import Fixed
from ..primitives.memory import load, load_if, load_per_row_wide, prefetch, store, store_narrow
from ..primitives.threads import thread
from .arguments import OutputForm
from .assignment import Job
from .block import Block
from .placement import Share
from .scores import minus_infinity

_GROUP = 2  # winners whose table entries and scores a thread fetches at once
_LINE_BYTES = 128
_Mapping = Callable[[Int32, list[Int32]], list[Int32]]  # takes the number of a thread's first winner, and its winners' positions


@cute.jit
def with_table(block: Block, job: Job) -> Job:
    """Find the row's page table while its scores are on their way."""
    outputs = block.problem.outputs
    if outputs.table.address != 0:
        table, width = table_row(outputs.table, job.row)
        job = job._replace(table=table, pages=minimum(width, divide(job.length - 1, outputs.page_size) + 1))
    return job


def prefetch_table(job: Job) -> None:
    """One line a thread, so that `write` finds the entries in the L2 cache. Of a table of tiny pages that is only the start."""
    entry = (thread() * job.parts + job.part) * (_LINE_BYTES // 4)
    prefetch(job.table + to_u64(entry * 4), when=entry < job.pages)


class EarlyEntries(Fixed):
    """The table entries of a block's first winners, one in each thread.

    The L1 cache has room for few misses, so hundreds of scattered entries take several round trips. A leader can hide those behind
    the ranking of its finalists.
    """

    def __init__(self, block: Block, job: Job) -> None:
        self.block, self.job = block, job
        self.count, self.entry = cute.make_rmem_tensor(1, Int32), cute.make_rmem_tensor(1, Int32)
        self.count[0], self.entry[0] = 0, -1

    def fetch(self, placed: Int32) -> None:
        block = self.block
        if not block.config.order:  # which would move the winners
            position = load_if(thread() < placed, block.winners + thread() * 4, -1)
            self.count[0] = minimum(placed, block.threads)
            self.entry[0] = _entry(self.job, position >> bfind(block.problem.outputs.page_size))


@cute.jit
def write(block: Block, job: Job, share: Share, spoiled: Boolean, early: EarlyEntries) -> None:
    """A position of -1 is an empty slot. A `spoiled` row selects position 0 throughout."""
    outputs = block.problem.outputs
    if (block.output_form == OutputForm.PLAIN.value) & ~spoiled:
        _write_words(block, job, share, _unchanged)
    elif (block.output_form == OutputForm.PAGED.value) & ~spoiled & (job.pages > 0):
        _write_words(block, job, share, partial(_through_table, job, early, bfind(outputs.page_size)))
    else:
        table, width = table_row(outputs.table, job.row)
        offset = load_per_row_wide(outputs.offsets, job.row)
        for i in cutlass.range(thread(), share.count, _GROUP * block.threads, unroll=1):
            _write_group(block, job, share, i, spoiled, table, width, offset)


@cute.jit
def _write_words(block: Block, job: Job, share: Share, mapped: _Mapping) -> None:
    """The usual outputs take a tenth of the instructions of `_write_group`."""
    target = _slot(block.problem.outputs.indices, job.row, share.first + thread(), 4)
    at_once = 4 if const_expr(block.config.order is not None) else 2  # an ordered row is written by one block
    for i in cutlass.range(thread(), share.count, at_once * block.threads, unroll=1):
        _write_some(block, share, mapped, target, i, at_once)
        target += at_once * block.threads * 4


def _write_some(block: Block, share: Share, mapped: _Mapping, target: Int64, first: Int32, count: int) -> None:
    skips = range(block.threads, count * block.threads, block.threads)
    later = [load_if(first + skip < share.count, block.winners + (first + skip) * 4, -1) for skip in skips]
    index, *indices = mapped(first, [load(block.winners + first * 4), *later])
    store(target, index)
    for skip, index in zip(skips, indices, strict=True):
        store(target + skip * 4, index, when=first + skip < share.count)


def _unchanged(first: Int32, positions: list[Int32]) -> list[Int32]:
    return positions


def _through_table(job: Job, early: EarlyEntries, page_bits: Int32, first: Int32, positions: list[Int32]) -> list[Int32]:
    pages, held = [position >> page_bits for position in positions], in_range(first, early.count[0])
    entries = [_entry(job, where(held, -1, pages[0])), *(_entry(job, page) for page in pages[1:])]
    entries[0] = where(held, early.entry[0], entries[0])
    return [
        where(in_range(entry, (INT_MAX >> page_bits) + 1), position + (entry - page << page_bits), -1)
        for position, page, entry in zip(positions, pages, entries, strict=True)
    ]


def _entry(job: Job, page: Int32) -> Int32:
    return load_if(in_range(page, job.pages), job.table + to_u64(page) * 4, -1)


def _write_group(block: Block, job: Job, share: Share, first: Int32, spoiled: Boolean, table: Int64, width: Int32, offset: Int64) -> None:
    outputs, config = block.problem.outputs, block.config
    paged, scored = outputs.table.address != 0, outputs.values.address != 0
    fetched = []
    for i in (first + j * block.threads for j in range(_GROUP)):
        position = load_if((i < share.count) & ~spoiled, block.winners + i * 4, where(i < share.count, 0, -1))
        page = divide(position + Int32(offset), outputs.page_size)
        entry = load_if(paged & (position >= 0) & in_range(page, width), table + Int64(page) * 4, -1)
        source = job.scores + Int64(position) * config.score_bytes
        fetched.append(
            (i, position, page, entry, load_if(scored & (position >= 0), source, minus_infinity(config.dtype), element=config.element))
        )

    for i, position, page, entry, score in fetched:
        slot, present = share.first + i, i < share.count
        index = where(paged, Int64(entry - page) * Int64(outputs.page_size), 0) + offset + Int64(position)
        fits = (paged | (index >= offset)) & ((outputs.wide != 0) | ((index >= INT_MIN) & (index <= INT_MAX)))
        index = where((position >= 0) & (~paged | (entry >= 0)) & fits, index, outputs.fill)
        _write_integer(outputs.indices, outputs.wide, job.row, slot, index, present)
        unmapped = where(position >= 0, Int64(position), outputs.fill)
        _write_integer(outputs.positions, outputs.wide_positions, job.row, slot, unmapped, present & (outputs.positions.address != 0))
        store_narrow(_slot(outputs.values, job.row, slot, config.score_bytes), score, 8 * config.score_bytes, when=present & scored)


def _slot(matrix: Matrix, row: Int32, slot: Int32, size: Any) -> Int64:
    return matrix.address + to_u64(row) * matrix.pitch + to_u64(slot * size)


def _write_integer(matrix: Matrix, wide: Int32, row: Int32, slot: Int32, value: Int64, when: Boolean) -> None:
    target = _slot(matrix, row, slot, 4 + 4 * wide)
    store(target, Int32(value), when=when & (wide == 0))
    store(target, Int32(value), Int32(value >> 32), when=when & (wide != 0))
