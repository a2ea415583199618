"""The first warpgroup: turns a token's entries into addresses, and copies those rows to shared memory.

Each warp serves 16 rows of every tile, and its two halves look up two tiles at once. A tile without any row is dropped here, so
padding costs no arithmetic. In other tiles an absent row is never read and becomes zeros: a weight of zero would not cancel a NaN.
"""

from itertools import accumulate

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from ...common.paging import Place
from ...primitives.arithmetic import in_range, popc, to_u64
from ...primitives.cluster import (
    cluster_arrive,
    cluster_rank,
    cp_async_bulk,
    cp_async_mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_wait,
)
from ...primitives.memory import cp_async_zfill, prefetch, store
from ...primitives.mma import fence_proxy_async
from ...primitives.threads import (
    ballot,
    bar_red_or,
    bar_sync,
    elect_one,
    lane,
    pdl_trigger,
    pdl_wait,
    shfl,
    sync_warp,
    thread,
)
from ..arguments import Arguments, Source
from ..positions import Entries, find_bounds, find_list, find_table_row, is_present, load_index, load_place
from .block import (
    BARRIERS_READY,
    GATHERERS,
    NO_MORE_TILES,
    Task,
    Turn,
    barrier_at,
    blocks_in_cluster,
    find_task,
    mask_at,
    row_at,
    stage_of,
    warp_in_group,
)
from .layout import TILE, WARPGROUP, DecodeConfig

ALL_ROWS = 0xFFFF
ROWS_AT_ONCE = 4  # whose addresses one lane collects before it copies them; 8 and 16 were slower
IN_FLIGHT = 2  # tiles on their way to a block at once; more were up to 3% slower


def _sources(config: DecodeConfig, arguments: Arguments) -> tuple[Source, ...]:
    return (arguments.first, arguments.second)[: config.sources]


def prefetch_indices(config: DecodeConfig, arguments: Arguments) -> None:
    """Each thread asks for a line of the token's lists. That is safe while an earlier kernel is still writing them."""
    token = cute.arch.block_idx()[1]  # among very many tokens it is another's, which does no harm
    for source in _sources(config, arguments):
        prefetch(source.indices + to_u64(token) * source.index_stride + to_u64(thread() * 128), when=thread() * 32 < source.k)


def prefetch_tables(config: DecodeConfig, arguments: Arguments, token: Int32) -> None:
    """By an idle warpgroup, so that the page table travels beside the indices and not after them."""
    pdl_wait()
    pdl_trigger()
    line = thread() & WARPGROUP - 1
    for source in _sources(config, arguments):
        table, pages = find_table_row(source, token)
        prefetch(table + to_u64(line * 128), when=(table != 0) & (line * 32 < pages))


def gather(config: DecodeConfig, arguments: Arguments, token: Int32) -> None:
    """The first source's tiles are dealt from the first block up, and the second's from the last down, which evens the loads."""
    sources, starts = _sources(config, arguments), (cluster_rank() * TILE, (blocks_in_cluster(config) - 1 - cluster_rank()) * TILE)
    task, lists = find_task(config, arguments, token), [find_list(source, token) for source in sources]
    pdl_wait()
    indices = [
        [load_index(entries, _own_entry(config, start, step)) for step in (0, 1)] for entries, start in zip(lists, starts, strict=False)
    ]
    pdl_trigger()
    cluster_arrive()
    bar_sync(BARRIERS_READY, config.threads)
    tile = Int32(0)
    for source, entries, start, (index, next_index) in zip(sources, lists, starts, indices, strict=False):
        tile = _walk(config, source, task, find_bounds(entries, source, token), start, index, next_index, tile)
    _announce(config, _claim_stage(config, tile), Int32(NO_MORE_TILES), 0)


def _own_entry(config: DecodeConfig, start: Int32, steps: int = 0) -> Int32:
    """A step is two of the block's tiles. This is the thread's entry, so many steps on from the one that begins at `start`."""
    return start + ((lane() >> 4) + 2 * steps) * blocks_in_cluster(config) * TILE + (thread() >> 5) * 16 + (lane() & 15)


@cute.jit
def _walk(
    config: DecodeConfig, source: Source, task: Task, entries: Entries, start: Int32, index: Int32, next_index: Int32, tile: Int32
) -> Int32:
    """Indices are loaded two steps before their rows are copied, and pages one step. Returns the block's count of tiles so far."""
    place = load_place(entries, _own_entry(config, start), index)
    while in_range(start, entries.count):
        present, addresses = is_present(entries, place), _locate(config, source, task, place.page, place.row)
        start += blocks_in_cluster(config) * (2 * TILE)
        if const_expr(config.cluster is None):
            place, next_index = _look_ahead(config, entries, start, next_index)
        for half in cutlass.range(2, unroll=1):
            if _is_worth_copying(present, half, tile):
                _copy_tile(config, _claim_stage(config, tile), addresses, present, half)
                tile += 1
        if const_expr(config.cluster is not None):  # such a block seldom takes a second step, and its first is urgent
            place, next_index = _look_ahead(config, entries, start, next_index)
    return tile


def _look_ahead(config: DecodeConfig, entries: Entries, start: Int32, index: Int32) -> tuple[Place, Int32]:
    return load_place(entries, _own_entry(config, start), index), load_index(entries, _own_entry(config, start, 1))


@cute.jit
def _is_worth_copying(present: Boolean, half: Int32, tile: Int32) -> Boolean:
    """Whether the tile has any row. Nothing else can start before a block's first tile, so that one does not wait for the vote."""
    wanted = Boolean(True)
    if (tile > 0) | (half > 0):
        wanted = bar_red_or(GATHERERS, WARPGROUP, present & (lane() >> 4 == half))
    return wanted


def _locate(config: DecodeConfig, source: Source, task: Task, page: Int32, row: Int32) -> list[Int64]:
    return config.row.locate(source, to_u64(page), to_u64(row), to_u64(task.kv_head))


@cute.jit
def _claim_stage(config: DecodeConfig, tile: Int32) -> Turn:
    """Also waits for an earlier tile: memory serves rows in no order, so asking for more than keeps it busy delays the first."""
    stage = stage_of(config, tile)
    if tile >= IN_FLIGHT:
        earlier = stage_of(config, tile - IN_FLIGHT)
        mbarrier_wait(barrier_at(config.offsets.landed, earlier), earlier.parity)
        mbarrier_wait(barrier_at(config.offsets.stage_free, stage), stage.parity ^ 1)
    return stage


def _announce(config: DecodeConfig, stage: Turn, mask: Int32, bulk_bytes: Int32 | int) -> None:
    """The warp's arrival. The tile has landed when all four have come and their copies are done."""
    sync_warp()
    store(mask_at(config, stage), mask, when=lane() == 0)
    mbarrier_arrive_expect_tx(barrier_at(config.offsets.landed, stage), bulk_bytes, when=lane() == 0)


@cute.jit
def _copy_tile(config: DecodeConfig, stage: Turn, addresses: list[Int64], present: Boolean, half: Int32) -> None:
    """The lanes of this half of the warp hold a row's addresses each."""
    mask, in_half, sizes = ballot(present) >> half * 16 & ALL_ROWS, lane() >> 4 == half, config.row.bulk_pieces
    row, landed = row_at(config, stage, (thread() >> 5) * 16 + (lane() & 15)), barrier_at(config.offsets.landed, stage)
    if const_expr(sizes != config.row.pieces):
        cp_async_zfill(row + sum(sizes), addresses[-1], present, config.row.pieces[-1], when=in_half)
        cp_async_mbarrier_arrive(landed)
    if (mask == ALL_ROWS) & (len(sizes) > 1):
        _announce(config, stage, mask, 16 * sum(sizes))
        for first in cutlass.range(0, 16, ROWS_AT_ONCE, unroll=1):
            _copy_rows(config, row_at(config, stage, warp_in_group() * 16 + first), _share(config, addresses, half * 16 + first), landed)
    else:
        _clear_absent_rows(row, sum(sizes), mask)
        _announce(config, stage, mask, popc(mask) * sum(sizes))
        _copy_row(config, row, addresses, landed, present & in_half)


def _share(config: DecodeConfig, addresses: list[Int64], first_lane: Int32) -> list[list[Int64]]:
    count = len(config.row.bulk_pieces)
    return [[shfl(address, first_lane + row) for address in addresses[:count]] for row in range(ROWS_AT_ONCE)]


@cute.jit
def _copy_rows(config: DecodeConfig, first: Int32, addresses: list[list[Int64]], landed: Int32) -> None:
    """From one lane. Copies that each lane starts for itself take 60 cycles apiece, too long for two short pieces a row."""
    if elect_one():
        for row in cutlass.range_constexpr(len(addresses)):
            _copy_row(config, first + row * config.row.stride, addresses[row], landed)


def _copy_row(config: DecodeConfig, row: Int32, addresses: list[Int64], landed: Int32, when: Boolean | None = None) -> None:
    sizes = config.row.bulk_pieces
    for target, address, size in zip(accumulate(sizes, initial=row), addresses, sizes, strict=False):
        cp_async_bulk(target, address, size, landed, when=when)


@cute.jit
def _clear_absent_rows(row: Int32, size: int, mask: Int32) -> None:
    """Two lanes to a row."""
    if mask >> (lane() & 15) & 1 == 0:
        for offset in cutlass.range(lane() & 16, size, 32, unroll=1):
            store(row + offset, 0, 0, 0, 0)
        fence_proxy_async()
