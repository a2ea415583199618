"""This phase writes a block's slice of the winners to global memory, mapped as the caller asked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from ..common.paging import table_row
from ..contract import Matrix
from ..primitives.arithmetic import INT_MAX, INT_MIN, bfind, divide, in_range, minimum, to_u64, where
from ..primitives.asm import Fixed
from ..primitives.memory import LINE_BYTES, load, load_if, load_per_row_wide, prefetch, store, store_narrow
from ..primitives.threads import thread
from .block import Block
from .config import OutputForm
from .rank import OutputSlice
from .schedule import RowWork
from .scores import minus_infinity

_GROUP = 2  # winners whose table entries and scores a thread loads at once, in the general form

# A mapping takes the index of a thread's first winner and the positions of its winners, and returns what to write.
_Mapping = Callable[[Int32, list[Int32]], list[Int32]]


@cute.jit
def find_page_table(block: Block, work: RowWork) -> RowWork:
    """Fill in `work.table` and `work.pages`, if there is a page table. Call it while the row's scores are in flight."""
    outputs = block.problem.outputs
    if outputs.table.address != 0:
        table, width = table_row(outputs.table, work.row)
        work = work._replace(table=table, pages=minimum(width, divide(work.row_len - 1, outputs.page_size) + 1))
    return work


def prefetch_page_table(work: RowWork) -> None:
    """Prefetch the row's page table to L2, one line a thread. With tiny pages that covers only the table's start."""
    entry = (thread() * work.parts + work.part) * (LINE_BYTES // 4)
    prefetch(work.table + to_u64(entry * 4), when=entry < work.pages)


class EarlyEntries(Fixed):
    """`EarlyEntries` holds the page table entries of a block's first winners, one in each thread's registers.

    The L1 cache has room for few outstanding misses, so hundreds of scattered entries take several round trips. A
    leader hides those by loading the entries while it ranks its finalists.
    """

    def __init__(self, block: Block, work: RowWork) -> None:
        self.block = block
        self.work = work
        self.count = cute.make_rmem_tensor(1, Int32)
        self.entry = cute.make_rmem_tensor(1, Int32)
        self.count[0] = 0
        self.entry[0] = -1

    def fetch(self, placed: Int32) -> None:
        """Start loading the entries of the `placed` winners that are known so far."""
        block = self.block
        if not block.config.order:  # ordering would move the winners
            position = load_if(thread() < placed, block.winners + thread() * 4, -1)
            self.count[0] = minimum(placed, block.threads)
            self.entry[0] = _load_entry(self.work, position >> bfind(block.problem.outputs.page_size))


@cute.jit
def write_output(block: Block, work: RowWork, out_slice: OutputSlice, has_nan: Boolean, early: EarlyEntries) -> None:
    """Write this block's slice of every output. A position of -1 is an empty slot, and `has_nan` makes all positions 0."""
    outputs = block.problem.outputs
    if (block.output_form == OutputForm.PLAIN.value) & ~has_nan:
        _write_int32(block, work, out_slice, lambda first, positions: positions)
    elif (block.output_form == OutputForm.PAGED.value) & ~has_nan & (work.pages > 0):
        _write_int32(block, work, out_slice, partial(_map_through_table, work, early, bfind(outputs.page_size)))
    else:
        table, width = table_row(outputs.table, work.row)
        offset = load_per_row_wide(outputs.offsets, work.row)
        for i in cutlass.range(thread(), out_slice.count, _GROUP * block.threads, unroll=1):
            _write_general(block, work, out_slice, i, has_nan, table, width, offset)


@cute.jit
def _write_int32(block: Block, work: RowWork, out_slice: OutputSlice, mapping: _Mapping) -> None:
    """Write the output in the PLAIN or the PAGED form, in a tenth of the instructions of `_write_general`."""
    target = _slot_address(block.problem.outputs.indices, work.row, out_slice.first + thread(), 4)
    group = 4 if const_expr(block.config.order is not None) else 2  # one block writes all of an ordered row
    for i in cutlass.range(thread(), out_slice.count, group * block.threads, unroll=1):
        _write_int32_group(block, out_slice, mapping, target, i, group)
        target += group * block.threads * 4


def _write_int32_group(block: Block, out_slice: OutputSlice, mapping: _Mapping, target: Int64, first: Int32, group: int) -> None:
    """Write up to `group` winners that lie `block.threads` apart. The one at `first` must exist."""
    skips = range(block.threads, group * block.threads, block.threads)
    later = [load_if(first + skip < out_slice.count, block.winners + (first + skip) * 4, -1) for skip in skips]
    index, *indices = mapping(first, [load(block.winners + first * 4), *later])
    store(target, index)
    for skip, index in zip(skips, indices, strict=True):
        store(target + skip * 4, index, when=first + skip < out_slice.count)


def _map_through_table(work: RowWork, early: EarlyEntries, page_bits: Int32, first: Int32, positions: list[Int32]) -> list[Int32]:
    """Map positions to cache slots, with pages of 2**page_bits. A missing page, or a slot beyond int32, gives -1."""
    pages = [position >> page_bits for position in positions]
    is_early = in_range(first, early.count[0])
    entries = [_load_entry(work, where(is_early, -1, pages[0])), *(_load_entry(work, page) for page in pages[1:])]
    entries[0] = where(is_early, early.entry[0], entries[0])
    return [
        where(in_range(entry, (INT_MAX >> page_bits) + 1), position + (entry - page << page_bits), -1)
        for position, page, entry in zip(positions, pages, entries, strict=True)
    ]


def _load_entry(work: RowWork, page: Int32) -> Int32:
    """Load one entry of the row's page table, or return -1 if the page is out of range."""
    return load_if(in_range(page, work.pages), work.table + to_u64(page) * 4, -1)


def _write_general(
    block: Block, work: RowWork, out_slice: OutputSlice, first: Int32, has_nan: Boolean, table: Int64, width: Int32, offset: Int64
) -> None:
    """Write up to _GROUP winners to every output, under any options. All the loads are issued before the first store."""
    outputs = block.problem.outputs
    config = block.config
    paged = outputs.table.address != 0
    wants_values = outputs.values.address != 0
    loaded = []
    for i in (first + j * block.threads for j in range(_GROUP)):
        position = load_if((i < out_slice.count) & ~has_nan, block.winners + i * 4, where(i < out_slice.count, 0, -1))
        page = divide(position + Int32(offset), outputs.page_size)
        entry = load_if(paged & (position >= 0) & in_range(page, width), table + Int64(page) * 4, -1)
        source = work.scores + Int64(position) * config.score_bytes
        score = load_if(wants_values & (position >= 0), source, minus_infinity(config.dtype), element=config.element)
        loaded.append((i, position, page, entry, score))

    for i, position, page, entry, score in loaded:
        slot = out_slice.first + i
        present = i < out_slice.count
        index = where(paged, Int64(entry - page) * Int64(outputs.page_size), 0) + offset + Int64(position)
        fits = (paged | (index >= offset)) & ((outputs.wide != 0) | ((index >= INT_MIN) & (index <= INT_MAX)))
        index = where((position >= 0) & (~paged | (entry >= 0)) & fits, index, outputs.fill)
        _store_integer(outputs.indices, outputs.wide, work.row, slot, index, present)
        unmapped = where(position >= 0, Int64(position), outputs.fill)
        _store_integer(outputs.positions, outputs.wide_positions, work.row, slot, unmapped, present & (outputs.positions.address != 0))
        target = _slot_address(outputs.values, work.row, slot, config.score_bytes)
        store_narrow(target, score, 8 * config.score_bytes, when=present & wants_values)


def _slot_address(matrix: Matrix, row: Int32, slot: Int32, element_bytes: Any) -> Int64:
    return matrix.address + to_u64(row) * matrix.pitch + to_u64(slot * element_bytes)


def _store_integer(matrix: Matrix, wide: Int32, row: Int32, slot: Int32, value: Int64, when: Boolean) -> None:
    """Store to a matrix of int32, or of int64 if `wide`."""
    target = _slot_address(matrix, row, slot, 4 + 4 * wide)
    store(target, Int32(value), when=when & (wide == 0))
    store(target, Int32(value), Int32(value >> 32), when=when & (wide != 0))
