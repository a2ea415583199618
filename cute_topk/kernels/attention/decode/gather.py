"""The gather warps: they turn a token's entries into addresses, and copy those rows into the KV stages.

Each warp serves 16 rows of every tile, and its two halves look up two tiles at once. A tile without any row is dropped here, so
padding costs no arithmetic. In other tiles an absent row is never read and becomes zeros: a weight of zero would not cancel a NaN.
"""

from collections.abc import Callable
from functools import partial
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
    prefetch_bulk,
)
from ...primitives.memory import cp_async_zfill, prefetch, store
from ...primitives.mma import fence_proxy_async
from ...primitives.threads import ballot, bar_red_or, bar_sync, elect_one, lane, pdl_trigger, pdl_wait, shfl, sync_warp, thread
from ..arguments import Arguments, Source
from ..positions import Entries, find_bounds, find_list, find_table_row, is_present, load_index, load_place
from .config import TILE, WARPGROUP, DecodeConfig
from .pipeline import (
    GATHER_SYNC,
    MBARRIERS_READY,
    NO_MORE_TILES,
    SOURCE_SHIFT,
    PipelineState,
    WorkTile,
    barrier_at,
    blocks_in_cluster,
    find_work_tile,
    kv_state,
    mask_at,
    own_share,
    row_at,
    wait_for_inputs,
    warp_in_group,
    work_head_address,
)

ALL_ROWS = 0xFFFF
ROWS_AT_ONCE = 4  # whose addresses one lane collects before it copies them; 8 and 16 were slower
IN_FLIGHT = 2  # tiles on their way to a block at once; more were up to 3% slower

Stride = Callable[[], Int32]  # `_stride`, which is loaded at each use because the gather warps have no register for it


def _sources(config: DecodeConfig, arguments: Arguments) -> tuple[Source, ...]:
    return (arguments.first, arguments.second)[: config.sources]


def prefetch_indices(config: DecodeConfig, arguments: Arguments) -> None:
    """Prefetch the token's indices to L2, a line for each thread. That is safe while an earlier kernel is still writing them."""
    token = arguments.first_token + cute.arch.block_idx()[1]  # among very many tokens this is the wrong one, which does no harm
    for source in _sources(config, arguments):
        prefetch(source.indices + to_u64(token) * source.index_stride + to_u64(thread() * 128), when=thread() * 32 < source.k)


def prefetch_tables(config: DecodeConfig, arguments: Arguments) -> None:
    """Prefetch the token's row of each page table. An idle warpgroup calls it, so that they load beside the indices and not after."""
    wait_for_inputs(arguments)
    token, line = find_work_tile(config, arguments).token, thread() & WARPGROUP - 1
    for source in _sources(config, arguments):
        table, pages = find_table_row(source, token)
        prefetch(table + to_u64(line * 128), when=(table != 0) & (line * 32 < pages))


@cute.jit
def prefetch_gate(config: DecodeConfig, arguments: Arguments) -> None:
    """Prefetch the block's heads of the caller's gate, which only the last instructions need."""
    if (arguments.gate.address != 0) & (cluster_rank() == 0):
        work, head = find_work_tile(config, arguments), thread() & WARPGROUP - 1
        prefetch_bulk(work_head_address(arguments.gate, work, head), config.value_dim * 2, when=head < work.heads)


def gather(config: DecodeConfig, arguments: Arguments) -> None:
    """Copy the block's tiles of each source, and then signal `NO_MORE_TILES`.

    Only then may the next kernel start. Its launch fetches its code, which this kernel would otherwise evict again.
    """
    sources, stride = _sources(config, arguments), partial(_stride, config, arguments)
    work = find_work_tile(config, arguments)
    kv_head = 0 if any(storage.packed for storage in config.storages) else work.kv_head
    lists = [find_list(source, work.token, kv_head) for source in sources]
    entries = [[_lane_entry(_start(config, arguments, number), stride, step) for step in (0, 1)] for number in range(config.sources)]
    wait_for_inputs(arguments)
    indices = [[load_index(own, entry) for entry in own_entries] for own, own_entries in zip(lists, entries, strict=True)]
    cluster_arrive()
    bar_sync(MBARRIERS_READY, config.threads)
    tile = Int32(0)
    for number, (view, source, own) in enumerate(zip(config.views * 2, sources, lists, strict=False)):
        bounded = find_bounds(own, source, work.token, kv_head)
        tile = _gather_source(view, source, work, bounded, _start(config, arguments, number), stride, indices[number], tile)
    _commit_stage(config, _acquire_stage(config, tile), Int32(NO_MORE_TILES), 0)
    pdl_wait()  # so that a second launch cannot end before the first
    pdl_trigger()


def _start(config: DecodeConfig, arguments: Arguments, source: int) -> Int32:
    """Return the first entry of the block's first tile of a source.

    The first source's tiles go round the token's blocks from the first up, and the second's from the last down, which evens the loads.
    """
    first = (own_share(config, arguments, "part", 0) * blocks_in_cluster(config) + cluster_rank()) * TILE
    return _stride(config, arguments) - TILE - first if source else first


def _stride(config: DecodeConfig, arguments: Arguments) -> Int32:
    """Return the entries from one of the block's tiles to its next."""
    return own_share(config, arguments, "parts", 1) * blocks_in_cluster(config) * TILE


def _lane_entry(start: Int32, stride: Stride, steps: int = 0) -> Int32:
    """Return the entry that this lane looks up, so many steps after the one that begins at `start`. A step is two of the block's tiles."""
    return start + ((lane() >> 4) + 2 * steps) * stride() + (thread() >> 5) * 16 + (lane() & 15)


@cute.jit
def _gather_source(
    config: DecodeConfig,
    source: Source,
    work: WorkTile,
    entries: Entries,
    start: Int32,
    stride: Stride,
    indices: list[Int32],
    tile: Int32,
) -> Int32:
    """Copy the block's tiles of one source, and return its count of tiles so far.

    Indices are loaded two steps before their rows are copied, and pages one step. `indices` has those of the first two steps.
    """
    index, next_index = indices
    if const_expr(config.sources > 1):
        start = shfl(start, 0)  # or ptxas keeps what `load_index` derived from it, and spills
    place = load_place(entries, _lane_entry(start, stride), index)
    copies_first = config.cluster is not None or config.loads_late  # in the largest cluster a block seldom takes a second step
    while in_range(start, entries.count):
        present = is_present(entries, place)
        addresses = config.row.locate(source, to_u64(place.page), to_u64(place.row), to_u64(work.kv_head))
        start += 2 * stride()
        if const_expr(not copies_first):
            place, next_index = _look_ahead(entries, start, stride, next_index)
        for half in cutlass.range(2, unroll=1):
            if _is_worth_copying(present, half, tile):
                _copy_tile(config, _acquire_stage(config, tile), addresses, present, half)
                tile += 1
        if const_expr(copies_first):
            place, next_index = _look_ahead(entries, start, stride, next_index)
    return tile


def _look_ahead(entries: Entries, start: Int32, stride: Stride, index: Int32) -> tuple[Place, Int32]:
    """Start loading the page for the step that begins at `start`, and the index for the step after it."""
    return load_place(entries, _lane_entry(start, stride), index), load_index(entries, _lane_entry(start, stride, 1))


@cute.jit
def _is_worth_copying(present: Boolean, half: Int32, tile: Int32) -> Boolean:
    """Tell whether the tile has any row. Nothing else can start before a block's first tile, so that one is copied without the vote."""
    wanted = Boolean(True)
    if (tile > 0) | (half > 0):
        wanted = bar_red_or(GATHER_SYNC, WARPGROUP, present & (lane() >> 4 == half))
    return wanted


@cute.jit
def _acquire_stage(config: DecodeConfig, tile: Int32) -> PipelineState:
    """Wait until a tile's stage is empty, and until the tile `IN_FLIGHT` before it has landed.

    Memory serves rows in no order, so asking for more than keeps it busy would delay the earliest tile.
    """
    kv = kv_state(config, tile)
    if tile >= IN_FLIGHT:
        earlier = kv_state(config, tile - IN_FLIGHT)
        mbarrier_wait(barrier_at(config.offsets.kv_full, earlier), earlier.phase)
        mbarrier_wait(barrier_at(config.offsets.kv_empty, kv), kv.phase ^ 1)
    return kv


def _commit_stage(config: DecodeConfig, kv: PipelineState, mask: Int32, bulk_bytes: Int32 | int) -> None:
    """Write the warp's mask and arrive at `kv_full`, which completes when all four warps have arrived and their copies are done."""
    sync_warp()
    store(mask_at(config, kv), mask | config.source << SOURCE_SHIFT, when=lane() == 0)
    mbarrier_arrive_expect_tx(barrier_at(config.offsets.kv_full, kv), bulk_bytes, when=lane() == 0)


@cute.jit
def _copy_tile(config: DecodeConfig, kv: PipelineState, addresses: list[Int64], present: Boolean, half: Int32) -> None:
    """Start copying the warp's 16 rows of a tile. Each lane in this half of the warp holds one row's addresses."""
    mask = ballot(present) >> half * 16 & ALL_ROWS
    in_half = lane() >> 4 == half
    sizes = config.row.bulk_pieces
    row = row_at(config, kv, (thread() >> 5) * 16 + (lane() & 15))
    full = barrier_at(config.offsets.kv_full, kv)
    if const_expr(sizes != config.row.pieces):  # the last piece is too short for a bulk copy
        cp_async_zfill(row + sum(sizes), addresses[-1], present, config.row.pieces[-1], when=in_half)
        cp_async_mbarrier_arrive(full)
    if (mask == ALL_ROWS) & (len(sizes) > 1):
        _commit_stage(config, kv, mask, 16 * sum(sizes))
        for first in cutlass.range(0, 16, ROWS_AT_ONCE, unroll=1):
            target = row_at(config, kv, warp_in_group() * 16 + first)
            _copy_rows_from_one_lane(config, target, _broadcast_addresses(config, addresses, half * 16 + first), full)
    else:
        _clear_absent_rows(row, sum(sizes), mask)
        _commit_stage(config, kv, mask, popc(mask) * sum(sizes))
        _copy_row(config, row, addresses, full, present & in_half)


def _broadcast_addresses(config: DecodeConfig, addresses: list[Int64], first_lane: Int32) -> list[list[Int64]]:
    """Give every lane the addresses that `ROWS_AT_ONCE` neighbouring lanes hold, as [row][bulk piece]."""
    count = len(config.row.bulk_pieces)
    return [[shfl(address, first_lane + row) for address in addresses[:count]] for row in range(ROWS_AT_ONCE)]


@cute.jit
def _copy_rows_from_one_lane(config: DecodeConfig, target: Int32, addresses: list[list[Int64]], full: Int32) -> None:
    """Copy rows from an elected lane. Copies that each lane starts for itself take 60 cycles apiece, too long for two pieces a row."""
    if elect_one():
        for row in cutlass.range_constexpr(len(addresses)):
            _copy_row(config, target + row * config.row.stride, addresses[row], full)


def _copy_row(config: DecodeConfig, row: Int32, addresses: list[Int64], full: Int32, when: Boolean | None = None) -> None:
    sizes = config.row.bulk_pieces
    for target, address, size in zip(accumulate(sizes, initial=row), addresses, sizes, strict=False):
        cp_async_bulk(target, address, size, full, when=when)


@cute.jit
def _clear_absent_rows(row: Int32, size: int, mask: Int32) -> None:
    """Write zeros over the rows that are not in the mask, two lanes to a row."""
    if mask >> (lane() & 15) & 1 == 0:
        for offset in cutlass.range(lane() & 16, size, 32, unroll=1):
            store(row + offset, 0, 0, 0, 0)
        fence_proxy_async()
