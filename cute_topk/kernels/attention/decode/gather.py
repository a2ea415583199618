"""The first warpgroup: turns a token's entries into addresses, and copies those rows to shared memory.

Each warp serves 16 rows of every tile, and its two halves look up two tiles at once. A tile without any row is dropped here, so
padding costs no arithmetic. In other tiles an absent row is never read and becomes zeros: a weight of zero would not cancel a NaN.
"""

from itertools import accumulate

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from ...primitives.arithmetic import below, count_bits, widen
from ...primitives.cluster import await_barrier, cluster_rank, cluster_size, copy_bulk, expect_bytes, expect_copies
from ...primitives.memory import copy_or_zero, prefetch, store
from ...primitives.mma import publish_to_async_units
from ...primitives.threads import any_at_named, await_previous_kernel, ballot, lane, sync_named, sync_warp, thread
from ..arguments import Arguments, Source
from ..positions import Entries, find_bounds, find_list, find_table_row, is_present, load_index, load_place
from .block import BARRIERS_READY, GATHERERS, NO_MORE_TILES, Task, Turn, barrier_at, find_task, mask_at, row_at, stage_of
from .layout import TILE, WARPGROUP, DecodeConfig

ALL_ROWS = 0xFFFF


def _sources(config: DecodeConfig, arguments: Arguments) -> tuple[Source, ...]:
    return (arguments.first, arguments.second)[: config.sources]


def prefetch_indices(config: DecodeConfig, arguments: Arguments, token: Int32) -> None:
    """Each thread asks for a line of the token's lists. That is safe while an earlier kernel is still writing them."""
    for source in _sources(config, arguments):
        prefetch(source.indices + widen(token) * source.index_stride + widen(thread() * 128), when=thread() * 32 < source.k)


def prefetch_tables(config: DecodeConfig, arguments: Arguments, token: Int32) -> None:
    """By an idle warpgroup, so that the page table travels beside the indices and not after them."""
    await_previous_kernel()
    line = thread() & WARPGROUP - 1
    for source in _sources(config, arguments):
        table, pages = find_table_row(source, token)
        prefetch(table + widen(line * 128), when=(table != 0) & (line * 32 < pages))


def gather(config: DecodeConfig, arguments: Arguments, token: Int32) -> None:
    """The first source's tiles are dealt from the first block up, and the second's from the last down, which evens the loads."""
    sources, starts = _sources(config, arguments), (cluster_rank() * TILE, (cluster_size() - 1 - cluster_rank()) * TILE)
    task, lists = find_task(config, arguments, token), [find_list(source, token) for source in sources]
    await_previous_kernel()
    indices = [[load_index(entries, _own_entry(start, step)) for step in (0, 1)] for entries, start in zip(lists, starts, strict=False)]
    sync_named(BARRIERS_READY, config.threads)
    tile = Int32(0)
    for source, entries, start, (index, next_index) in zip(sources, lists, starts, indices, strict=False):
        tile = _walk(config, source, task, find_bounds(entries, source, token), start, index, next_index, tile)
    _announce(config, _claim_stage(config, tile), Int32(NO_MORE_TILES), 0)


def _own_entry(start: Int32, steps: int = 0) -> Int32:
    """A step is two of the block's tiles. This is the thread's entry, so many steps on from the one that begins at `start`."""
    return start + ((lane() >> 4) + 2 * steps) * cluster_size() * TILE + (thread() >> 5) * 16 + (lane() & 15)


@cute.jit
def _walk(
    config: DecodeConfig, source: Source, task: Task, entries: Entries, start: Int32, index: Int32, next_index: Int32, tile: Int32
) -> Int32:
    """Indices are loaded two steps before their rows are copied, and pages one step. Returns the block's count of tiles so far."""
    place = load_place(entries, _own_entry(start), index)
    while below(start, entries.count):
        present, addresses = is_present(entries, place), _locate(config, source, task, place.page, place.row)
        start += cluster_size() * (2 * TILE)
        for half in cutlass.range(2, unroll=1):
            if any_at_named(GATHERERS, WARPGROUP, present & (lane() >> 4 == half)):
                _await_earlier_tile(config, tile)
                _copy_tile(config, _claim_stage(config, tile), addresses, present, half)
                tile += 1
            if half == 0:
                place = load_place(entries, _own_entry(start), next_index)
                next_index = load_index(entries, _own_entry(start, 1))
    return tile


def _locate(config: DecodeConfig, source: Source, task: Task, page: Int32, row: Int32) -> list[Int64]:
    return config.row.locate(source, widen(page), widen(row), widen(task.kv_head))


def _await_earlier_tile(config: DecodeConfig, tile: Int32) -> None:
    """Memory serves rows in no order, so asking for more than keeps it busy only delays the tile that is needed first."""
    if config.in_flight < config.stages:
        stage = stage_of(config, tile + (config.stages - config.in_flight))
        await_barrier(barrier_at(config.offsets.landed, stage), stage.parity ^ 1)


def _claim_stage(config: DecodeConfig, tile: Int32) -> Turn:
    stage = stage_of(config, tile)
    await_barrier(barrier_at(config.offsets.stage_free, stage), stage.parity ^ 1)
    return stage


def _announce(config: DecodeConfig, stage: Turn, mask: Int32, bulk_bytes: Int32 | int) -> None:
    """The warp's arrival. The tile has landed when all four have come and their copies are done."""
    sync_warp()
    store(mask_at(config, stage), mask, when=lane() == 0)
    expect_bytes(barrier_at(config.offsets.landed, stage), bulk_bytes, when=lane() == 0)


def _copy_tile(config: DecodeConfig, stage: Turn, addresses: list[Int64], present: Boolean, half: Int32) -> None:
    """The lanes of this half of the warp copy a row each. Only a row's last piece may be too small for a bulk copy."""
    mask, in_half = ballot(present) >> half * 16 & ALL_ROWS, lane() >> 4 == half
    row, landed = row_at(config, stage, (thread() >> 5) * 16 + (lane() & 15)), barrier_at(config.offsets.landed, stage)
    pieces = list(zip(accumulate(config.row.pieces, initial=row), addresses, config.row.pieces, strict=False))
    if config.row.pieces[-1] < 16:
        target, address, size = pieces.pop()
        copy_or_zero(target, address, present, size, when=in_half)
        expect_copies(landed)
    row_bytes = sum(size for _, _, size in pieces)
    _clear_absent_rows(row, row_bytes, mask)
    _announce(config, stage, mask, count_bits(mask) * row_bytes)
    for target, address, size in pieces:
        copy_bulk(target, address, size, landed, when=present & in_half)


@cute.jit
def _clear_absent_rows(row: Int32, size: int, mask: Int32) -> None:
    """Two lanes to a row."""
    if mask >> (lane() & 15) & 1 == 0:
        for offset in cutlass.range(lane() & 16, size, 32, unroll=1):
            store(row + offset, 0, 0, 0, 0)
        publish_to_async_units()
