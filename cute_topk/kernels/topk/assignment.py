"""Which row a block works on, and with which other blocks.

By default each row has one cluster. But if a row is so long that its cluster would finish far behind the others, all blocks
are instead *dealt* to the rows in proportion to their lengths. Every block reads every length, and so reaches the same decision.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ..primitives.arithmetic import below, clamp, divide, fmin, pick, reciprocal, smaller
from ..primitives.cluster import cluster_index, cluster_rank, cluster_size, prefetch_bulk
from ..primitives.memory import load, load_words, load_words_if, store
from ..primitives.threads import across_warp, lane, sync_block, thread, warp
from ..windows import row_window
from .arguments import Event, Windows
from .block import Block
from .config import LOAD_UNIT
from .histogram import sum_before


class Job(NamedTuple):
    row: Int32
    scores: Int64  # the address of the first
    length: Int32
    part: Int32  # which of the row's blocks this is; it has nothing to do unless part < parts
    parts: Int32
    dealt: Boolean  # the row's blocks are not one cluster


@cute.jit
def assign(block: Block) -> Job:
    windows, may_deal = block.problem.windows, block.division.quota != 0
    row, part, parts = block.index, Int32(0), Int32(1)
    if const_expr(block.config.teams):
        row, part, parts = cluster_index(), cluster_rank(), cluster_size()
    first, count = pick(may_deal, 0, row), pick(may_deal, windows.rows, 1)

    own_length = Int32(0)
    if (thread() & -32) < count:
        start, own_length = _window(windows, first + smaller(thread(), count - 1))
        own_length = pick(thread() < count, own_length, 0)
        store(block.at.finalists + thread() * 8, start, own_length)
        units = divide(own_length, LOAD_UNIT)
        store(block.at.loads + warp() * 8, across_warp(units, "add.s32"), across_warp(units, "max.s32"), when=lane() == 0)
    elif thread() == block.threads - 1:
        _prefetch_head(block, row, part)
    sync_block()

    totals, longests = load_words_if(lane() * 32 < count, block.at.loads + lane() * 8, 2)
    total, longest = Float32(across_warp(totals, "add.s32")), Float32(across_warp(longests, "max.s32"))
    dealt = may_deal & (longest > total * block.division.deal_slope + block.division.deal_margin)
    if dealt:
        row, part, parts = _deal(block, own_length, total)
    start, length = load_words_if(row < windows.rows, block.at.finalists + (row - first) * 8, 2)
    parts = pick(row < windows.rows, pick(length > block.division.alone, parts, 1), 0)
    scores = windows.logits.address + Int64(row) * windows.logits.pitch + Int64(start) * block.config.score_bytes
    return Job(row, scores, length, part, parts, dealt & (parts > 1))


@cute.jit
def _window(windows: Windows, row: Int32) -> tuple[Int32, Int32]:
    """Every later load waits for this, so the usual call skips the divisions of `row_window`."""
    start, length = Int32(0), Int32(0)
    plain_lens = (windows.lens.address != 0) & ((Int32(windows.lens.step) & 1) == 0)
    if plain_lens & (windows.next_n == 1) & (windows.compress_ratio == 1) & (windows.starts.address == 0):
        length = clamp(load(windows.lens.address + Int64(row) * windows.lens.step), 0, windows.width)
    else:
        start, length = row_window(windows, row)
    return start, length


def _prefetch_head(block: Block, row: Int32, part: Int32) -> None:
    """Start on the row that the block will most likely get, while the lengths are on their way."""
    if block.config.modern:
        windows, piece = block.problem.windows, block.division.prefetched_bytes
        begin = windows.logits.address + Int64(row) * windows.logits.pitch
        source, end = ((begin + 15) & -16) + Int64(part * piece), (begin + Int64(windows.width) * block.config.score_bytes) & -16
        size = Int32(clamp(end - source, Int64(0), Int64(piece)))
        prefetch_bulk(source, size, when=(row < windows.rows) & (size > 0))


def _deal(block: Block, own_length: Int32, total: Float32) -> list[Int32]:
    """Give each row one block, and the spare ones by length. Thread r speaks for row r. Returns this block's row, part and parts."""
    rows, blocks = block.problem.windows.rows, cute.arch.grid_dim()[0]
    block.note(Event.DEALT)
    # The factor makes up for rounding when the shares come out even. It is too small to hand out a block that does not exist.
    rate = fmin(Float32(blocks - rows) * reciprocal(total) * 1.0001, block.division.deal_rate)
    extra = pick(own_length > block.division.alone, Int32(Float32(divide(own_length, LOAD_UNIT)) * rate), 0)
    parts = pick(thread() < rows, 1 + extra, 0)
    part = block.index - sum_before(block, parts)
    unwanted = (thread() == block.threads - 1) & (part >= parts)
    store(block.at.job, pick(unwanted, rows, thread()), part, parts, 0, when=below(part, parts) | unwanted)
    sync_block()
    return load_words(block.at.job, 4)[:3]
