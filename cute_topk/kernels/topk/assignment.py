"""Which row a block works on, and with which other blocks.

By default each row has one cluster. But if a row is so long that its cluster would finish far behind the others, all blocks
are instead *dealt* to the rows in proportion to their lengths. Every block reads every length, and so reaches the same decision.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..common.row_bounds import row_bounds
from ..primitives.arithmetic import clamp, divide, fmin, in_range, minimum, rcp, to_u64, where
from ..primitives.asm import pin
from ..primitives.cluster import cluster_size, prefetch_bulk
from ..primitives.memory import load_if, load_words, load_words_if, store
from ..primitives.threads import any_in_block, lane, redux, sync_block, thread, warp
from .arguments import Arguments, Event
from .block import Block
from .config import LOAD_UNIT, TopKConfig
from .histogram import running_total


class Job(NamedTuple):
    row: Int32
    scores: Int64  # the address of the first
    length: Int32
    part: Int32  # which of the row's blocks this is; it has nothing to do unless part < parts
    parts: Int32
    dealt: Boolean  # the row's blocks are not one cluster
    table: Int64  # see `output.with_table`
    pages: Int32  # of that table which the row can use; 0 until it is found


class Inquiry(NamedTuple):
    """A block's place unless it is dealt, and the rows whose lengths it needs: thread t looks after row `first + t`."""

    row: Int32
    part: Int32
    parts: Int32
    first: Int32
    count: Int32
    plain: Boolean
    tokens: Int32  # that row's entry in a plain `lens`, still on its way


def inquire(config: TopKConfig, arguments: Arguments) -> Inquiry:
    """Every later load waits for this one, so it comes before all else."""
    bounds, may_deal, step = arguments.problem.bounds, arguments.division.quota != 0, arguments.plain_lens_step
    row, part, parts = cute.arch.block_idx()[0], Int32(0), Int32(1)
    if config.teams:
        parts = cluster_size()
        row, part = where(parts > 1, cute.arch.block_idx()[1], row), where(parts > 1, row, 0)
    first, count = where(may_deal, 0, row), where(may_deal, bounds.rows, 1)
    tokens = load_if((thread() < count) & (step != 0), bounds.lens.address + to_u64(first + thread()) * to_u64(step), 0)
    return Inquiry(row, part, parts, first, count, step != 0, tokens)


@cute.jit
def assign(block: Block, inquiry: Inquiry) -> Job:
    bounds, division = block.problem.bounds, block.division
    row, part, parts = inquiry.row, inquiry.part, where(inquiry.row < bounds.rows, inquiry.parts, 0)
    if thread() == block.threads - 1:
        _prefetch_head(block, row, part)
    parts, logits, window = pin([parts, _row_address(block, row), _window_address(block, row - inquiry.first)])

    own_start, own_length = Int32(0), inquiry.tokens
    if ~inquiry.plain & (thread() < inquiry.count):
        own_start, own_length = row_bounds(bounds, inquiry.first + thread())
    own_length = clamp(own_length, 0, bounds.width)
    store(block.at.windows + thread() * 8, own_start, own_length)
    dealt = Boolean(False)
    if any_in_block(own_length > division.deal_length):
        total, longest = _measure(block, own_length)
        dealt = longest > total * division.deal_slope + Float32(division.deal_length) * (1 / LOAD_UNIT)
        if dealt:
            row, part, parts = _deal(block, own_length, total)
            logits, window = _row_address(block, row), _window_address(block, row)

    start, length = load_words(window, 2)
    parts = where(length > division.alone, parts, minimum(parts, 1))
    return Job(row, logits + to_u64(start) * block.config.score_bytes, length, part, parts, dealt & (parts > 1), Int64(0), Int32(0))


def _row_address(block: Block, row: Int32) -> Int64:
    return block.problem.logits.address + to_u64(row) * block.problem.logits.pitch


def _window_address(block: Block, index: Int32) -> Int32:
    return block.at.windows + minimum(index, block.threads - 1) * 8


def _measure(block: Block, own_length: Int32) -> tuple[Float32, Float32]:
    """The total and the greatest length of all rows, in LOAD_UNITs."""
    units = divide(own_length, LOAD_UNIT)
    store(block.at.loads + warp() * 8, redux(units, "add.s32"), redux(units, "max.s32"), when=lane() == 0)
    sync_block()
    totals, longests = load_words_if(lane() < block.config.warps, block.at.loads + lane() * 8, 2)
    return Float32(redux(totals, "add.s32")), Float32(redux(longests, "max.s32"))


def _prefetch_head(block: Block, row: Int32, part: Int32) -> None:
    """Start on the row that the block will most likely get, while the lengths are on their way."""
    if block.config.modern:
        bounds, piece = block.problem.bounds, block.division.prefetched_bytes
        begin = _row_address(block, row)
        source, end = ((begin + 15) & -16) + Int64(part * piece), (begin + Int64(bounds.width) * block.config.score_bytes) & -16
        size = Int32(clamp(end - source, Int64(0), Int64(piece)))
        prefetch_bulk(source, size, when=(row < bounds.rows) & (size > 0))


def _deal(block: Block, own_length: Int32, total: Float32) -> list[Int32]:
    """Give each row one block, and the spare ones by length. Thread r speaks for row r. Returns this block's row, part and parts."""
    rows, blocks = block.problem.bounds.rows, cute.arch.grid_dim()[0] * cute.arch.grid_dim()[1]
    block.note(Event.DEALT)
    # The factor makes up for rounding when the shares come out even. It is too small to hand out a block that does not exist.
    rate = fmin(Float32(blocks - rows) * rcp(total) * 1.0001, block.division.deal_rate)
    extra = where(own_length > block.division.alone, Int32(Float32(divide(own_length, LOAD_UNIT)) * rate), 0)
    parts = where(thread() < rows, 1 + extra, 0)
    part = block.index + parts - running_total(block, parts)
    unwanted = (thread() == block.threads - 1) & (part >= parts)
    store(block.at.job, thread(), part, parts, 0, when=in_range(part, parts) | unwanted)
    sync_block()
    return load_words(block.at.job, 4)[:3]
