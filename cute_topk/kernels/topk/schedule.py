"""The scheduler decides which row a block works on, and with which other blocks.

By default each row has one cluster, or one block. If some row is so long that its cluster would finish far behind the
others, the rows are *split* instead: all blocks of the grid are assigned to rows in proportion to their lengths. Every
block reads every length, and so all reach the same decision without communicating.

With many rows, a block keeps its own, and the grid begins with some *helpers* that have none. Only they and the blocks
of rows that stand out among their neighbours read every length, and then share the helpers out among those rows.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from ..common.row_bounds import row_bounds
from ..primitives.arithmetic import clamp, divide, fmin, in_range, maximum, minimum, rcp, to_u64, where
from ..primitives.asm import pin
from ..primitives.cluster import cluster_size, prefetch_bulk
from ..primitives.memory import load, load_if, load_words, load_words_if, store
from ..primitives.threads import any_in_block, count_in_block, lane, redux, sync_block, thread, warp
from .block import Block, block_scan
from .config import LEN_UNIT, Arguments, Event, TopKConfig

FIRST_LIST = 12  # the byte offset in `smem.split` of the number of the row's first list in the workspace


class RowWork(NamedTuple):
    """A `RowWork` describes a block's row, and the block's place among those that share the row."""

    row: Int32
    scores: Int64  # the address of the row's first score
    row_len: Int32
    part: Int32  # which of the row's blocks this is; the block has nothing to do unless part < parts
    parts: Int32
    is_split: Boolean  # the row has several blocks that are not one cluster
    table: Int64  # the address of the row's page table; see `output.find_page_table`
    pages: Int32  # entries of that table that the row can use; 0 until the table is found


class PendingLens(NamedTuple):
    """`PendingLens` holds a load of `lens` that is still in flight, and the block's work if rows are not split.

    Thread t reads the length of row `first_row + t`. If the launch may split rows, those are all of them, or with
    helpers the block's own and its *neighbours*.
    """

    row: Int32  # negative in a helper
    part: Int32
    parts: Int32
    first_row: Int32
    row_count: Int32
    is_plain: Boolean  # each entry of `lens` is simply a row's length, so the load was issued
    lens_entry: Int32  # the result of this thread's load


def load_lens(config: TopKConfig, arguments: Arguments) -> PendingLens:
    """Start loading the row lengths. Every later load depends on them, so the kernel does this first."""
    bounds = arguments.problem.bounds
    limits = arguments.work_limits
    may_split = limits.split_quota != 0
    step = arguments.plain_lens_step
    row, part, parts = cute.arch.block_idx()[0] - limits.helpers, Int32(0), Int32(1)
    if config.use_clusters:  # see `config.Choice.grid`
        parts = cluster_size()
        row, part = where(parts > 1, cute.arch.block_idx()[1], row), where(parts > 1, row, 0)
    first_neighbour = maximum(minimum(row, bounds.rows - config.threads), 0) if config.has_helpers else 0
    first_row, row_count = where(may_split, first_neighbour, row), where(may_split, bounds.rows, 1)
    entry = load_if((thread() < row_count) & (step != 0), bounds.lens.address + to_u64(first_row + thread()) * to_u64(step), 0)
    return PendingLens(row, part, parts, first_row, row_count, step != 0, entry)


@cute.jit
def schedule(block: Block, pending: PendingLens) -> RowWork:
    """Wait for the lengths, decide whether to split the rows, and return this block's work. It includes a barrier."""
    bounds = block.problem.bounds
    limits = block.work_limits
    row, part, parts = pending.row, pending.part, where(in_range(pending.row, bounds.rows), pending.parts, 0)
    if thread() == block.threads - 1:
        _prefetch_row_start(block, row, part)
    parts, logits, bounds_slot = pin([parts, _row_address(block, row), _bounds_address(block, maximum(row - pending.first_row, 0))])

    # Each thread resolves the bounds of one row, which need not be the block's.
    own_start, own_len = Int32(0), pending.lens_entry
    if ~pending.is_plain & (thread() < pending.row_count):
        own_start, own_len = row_bounds(bounds, pending.first_row + thread())
    own_len = clamp(own_len, 0, bounds.width)
    store(block.smem.row_bounds + thread() * 8, own_start, own_len)
    split = Boolean(False)
    if any_in_block((own_len > limits.split_len) | (row < 0)):
        own_total = own_longest = _units_beyond(own_len, limits.max_single_block_len)
        if limits.helpers != 0:
            own_total = own_longest = Int32(0)
            if _may_get_helpers(block, load(bounds_slot + 4), own_len) | (row < 0):
                own_total, own_longest = _read_all_rows(block)
        total, longest = _total_and_longest(block, own_total, own_longest)
        split = longest > total * limits.split_slope + Float32(limits.split_len) * (1 / LEN_UNIT)
        if split:
            block.record_event(Event.SPLIT)
            if limits.helpers == 0:
                row, part, parts = _split_rows(block, own_total, total)
                bounds_slot = _bounds_address(block, row)
            else:
                row, part, parts = _share_helpers(block, row, total)
                bounds_slot = _bounds_address(block, Int32(0))
            logits = _row_address(block, row)

    start, row_len = load_words(bounds_slot, 2)
    parts = where(row_len > limits.max_single_block_len, parts, minimum(parts, 1))
    scores = logits + to_u64(start) * block.config.score_bytes
    return RowWork(row, scores, row_len, part, parts, is_split=split & (parts > 1), table=Int64(0), pages=Int32(0))


def _row_address(block: Block, row: Int32) -> Int64:
    return block.problem.logits.address + to_u64(row) * block.problem.logits.pitch


def _bounds_address(block: Block, index: Int32) -> Int32:
    """Return where thread `index` stores its row's start and length."""
    return block.smem.row_bounds + minimum(index, block.threads - 1) * 8


def _prefetch_row_start(block: Block, row: Int32, part: Int32) -> None:
    """Prefetch the start of the row that the block will most likely get, while the lengths are in flight."""
    if block.config.has_sm90:
        bounds = block.problem.bounds
        block_bytes = block.work_limits.prefetched_bytes
        begin = _row_address(block, row)
        source = ((begin + 15) & -16) + Int64(part * block_bytes)
        end = (begin + Int64(bounds.width) * block.config.score_bytes) & -16
        size = Int32(clamp(end - source, Int64(0), Int64(block_bytes)))
        prefetch_bulk(source, size, when=in_range(row, bounds.rows) & (size > 0))


def _units_beyond(row_len: Int32, least: Int32) -> Int32:
    """Return a row's length in LEN_UNITs, or 0 if it is too short to be split."""
    return where(row_len > least, divide(row_len, LEN_UNIT), 0)


def _total_and_longest(block: Block, own_total: Int32, own_longest: Int32) -> tuple[Float32, Float32]:
    """Return the sum of the threads' totals and the maximum of their longest rows. It includes a barrier."""
    store(block.smem.warp_lens + warp() * 8, redux(own_total, "add.s32"), redux(own_longest, "max.s32"), when=lane() == 0)
    sync_block()
    warp_total, warp_longest = load_words_if(lane() < block.config.warps, block.smem.warp_lens + lane() * 8, 2)
    return Float32(redux(warp_total, "add.s32")), Float32(redux(warp_longest, "max.s32"))


def _blocks_per_unit(block: Block, spare_blocks: Int32, total: Float32) -> Float32:
    """The factor makes up for rounding when the shares come out even. It is too small to assign a block that does not exist."""
    return fmin(Float32(spare_blocks) * rcp(total) * 1.0001, block.work_limits.split_rate)


def _split_rows(block: Block, own_units: Int32, total: Float32) -> list[Int32]:
    """Give each row one block, and share out the spare blocks by length. Returns this block's row, part and parts.

    Thread r computes row r's share. It includes two barriers.
    """
    rows = block.problem.bounds.rows
    rate = _blocks_per_unit(block, cute.arch.grid_dim()[0] * cute.arch.grid_dim()[1] - rows, total)
    parts = where(thread() < rows, 1 + Int32(Float32(own_units) * rate), 0)
    first = block_scan(block, parts) - parts
    part = block.index - first
    is_idle = (thread() == block.threads - 1) & (part >= parts)  # the block lies past all rows' shares
    store(block.smem.split, thread(), part, parts, first, when=in_range(part, parts) | is_idle)
    sync_block()
    return load_words(block.smem.split, 4)[:3]


def _may_get_helpers(block: Block, row_len: Int32, neighbour_len: Int32) -> Boolean:
    """Return false if a row surely gets no helper: it is short, or twice as many rows as there are helpers are nearly as long.

    It includes a barrier.
    """
    limits = block.work_limits
    rivals = count_in_block((neighbour_len > limits.split_len) & (neighbour_len >= row_len - (row_len >> 2)))
    return (row_len > limits.split_len) & (rivals < 2 * limits.helpers)


@cute.jit
def _read_all_rows(block: Block) -> tuple[Int32, Int32]:
    """Store every row's start and length in the list's memory. Returns the total and the longest of the thread's long rows."""
    total, longest = Int32(0), Int32(0)
    for row in cutlass.range(thread(), block.problem.bounds.rows, block.threads, unroll=1):
        start, row_len = row_bounds(block.problem.bounds, row)
        store(block.smem.list + row * 8, start, row_len)
        units = _units_beyond(row_len, block.work_limits.split_len)
        total, longest = total + units, maximum(longest, units)
    store(block.smem.split, 0, 0, 0, 0, when=thread() == 0)  # a helper that no row wants has no part
    return total, longest


def _claim(block: Block, row: Int32, rate: Float32) -> Int32:
    """Return a row's helpers in the low 16 bits, and in the high ones the lists that it needs if it has any."""
    helpers = Int32(Float32(_units_beyond(load(block.smem.list + row * 8 + 4), block.work_limits.split_len)) * rate)
    return where(helpers > 0, helpers * 0x10001 + 0x10000, 0)


@cute.jit
def _share_helpers(block: Block, own_row: Int32, total: Float32) -> list[Int32]:
    """Share out the helpers by length, and return this block's row, part and parts. It includes two barriers.

    The row's start and length go to the first place in `smem.row_bounds`.
    """
    rows, rate = block.problem.bounds.rows, _blocks_per_unit(block, block.work_limits.helpers, total)
    claims = Int32(0)
    for row in cutlass.range(thread(), rows, block.threads, unroll=1):
        claims += _claim(block, row, rate)
    before = block_scan(block, claims) - claims
    for row in cutlass.range(thread(), rows, block.threads, unroll=1):
        claim = _claim(block, row, rate)
        helper = block.index - (before & 0xFFFF)
        if (row == own_row) | ((own_row < 0) & in_range(helper, claim & 0xFFFF)):
            store(block.smem.split, row, where(own_row < 0, helper + 1, 0), (claim & 0xFFFF) + 1, before >> 16)
            store(block.smem.row_bounds, *load_words(block.smem.list + row * 8, 2))
        before += claim
    sync_block()
    return load_words(block.smem.split, 4)[:3]
