"""The first warpgroup: turns a token's entries into addresses, and copies those rows to shared memory.

Each warp serves 16 rows of every tile, and its two halves look up two tiles at once. A tile without any row is dropped here, so
padding costs no arithmetic. In other tiles an absent row is never read and becomes zeros: a weight of zero would not cancel a NaN.
"""

import math
from itertools import accumulate

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from ...primitives.arithmetic import below, count_bits, pick, widen
from ...primitives.cluster import await_barrier, cluster_rank, cluster_size, copy_bulk, expect_bytes, expect_copies
from ...primitives.memory import copy_or_zero, prefetch, store
from ...primitives.mma import publish_to_async_units
from ...primitives.threads import any_at_named, ballot, from_lane, lane, sync_warp, thread
from ..arguments import Arguments, Source
from ..positions import either, find_entries, is_present, load_index, load_place
from .block import GATHERERS, NO_MORE_TILES, Task, Turn, row_at, shared, stage_of, warp_in_group
from .layout import TILE, WARPGROUP, DecodeConfig

ALL_ROWS = 0xFFFF


def prefetch_indices(config: DecodeConfig, arguments: Arguments, task: Task) -> None:
    """Each thread asks for a line of the lists, so that they travel while the block sets itself up."""
    column = thread() * 32
    for source in (arguments.first, arguments.second)[: config.sources]:
        prefetch(source.indices + widen(task.token) * source.index_stride + widen(column * 4), when=column < source.k)


@cute.jit
def gather(config: DecodeConfig, arguments: Arguments, task: Task) -> None:
    """The first source's tiles are dealt from the first block up, and the second's from the last down, which evens the loads."""
    tile, rank = Int32(0), cluster_rank()
    if const_expr(config.sources == 1):
        tile = _gather_source(config, arguments.first, task, rank, tile)
    else:
        first = arguments.first
        none_in_first = (first.indices != 0) & (rank * TILE >= first.k * first.span)
        for number in cutlass.range(Int32(none_in_first), 2, unroll=1):
            source = either(number == 0, first, arguments.second)
            tile = _gather_source(config, source, task, pick(number == 0, rank, cluster_size() - 1 - rank), tile)
    _announce(config, _claim_stage(config, tile), Int32(NO_MORE_TILES), 0)


@cute.jit
def _gather_source(config: DecodeConfig, source: Source, task: Task, first_tile: Int32, tile: Int32) -> Int32:
    """Indices are loaded two steps before their rows are copied, and pages one step. Returns the block's count of tiles so far."""
    entries, step = find_entries(source, task.token), cluster_size() * (2 * TILE)
    start = first_tile * TILE
    within = (lane() >> 4) * cluster_size() * TILE + warp_in_group() * 16 + (lane() & 15)
    index, next_index = load_index(entries, start + within), load_index(entries, start + step + within)
    place = load_place(entries, start + within, index)
    while below(start, entries.count):
        present, addresses = is_present(entries, place), _locate(config, source, task, place.page, place.row)
        start += step
        place = load_place(entries, start + within, next_index)
        next_index = load_index(entries, start + step + within)
        for half in cutlass.range(2, unroll=1):
            if any_at_named(GATHERERS, WARPGROUP, present & (lane() >> 4 == half)):
                _copy_tile(config, _claim_stage(config, tile), addresses, present, half)
                tile += 1
    return tile


def _locate(config: DecodeConfig, source: Source, task: Task, page: Int32, row: Int32) -> list[Int64]:
    return config.row.locate(source, widen(page), widen(row), widen(task.kv_head))


def _claim_stage(config: DecodeConfig, tile: Int32) -> Turn:
    stage = stage_of(config, tile)
    await_barrier(shared(config.offsets.stage_free + stage.buffer * 8), stage.parity ^ 1)
    return stage


def _landed(config: DecodeConfig, stage: Turn) -> Int32:
    return shared(config.offsets.landed + stage.buffer * 8)


def _announce(config: DecodeConfig, stage: Turn, mask: Int32, bulk_bytes: Int32 | int) -> None:
    """The warp's arrival. The scorers go on when all four have come and their copies have landed."""
    sync_warp()
    store(shared(config.offsets.masks + stage.buffer * 16 + warp_in_group() * 4), mask, when=lane() == 0)
    expect_bytes(_landed(config, stage), bulk_bytes, when=lane() == 0)


def _copy_tile(config: DecodeConfig, stage: Turn, addresses: list[Int64], present: Boolean, half: Int32) -> None:
    """The lanes of this half of the warp hold the addresses."""
    mask = ballot(present) >> half * 16 & ALL_ROWS
    sizes = config.row.pieces
    pieces = list(zip(addresses, sizes, accumulate(sizes, initial=row_at(config, stage, warp_in_group() * 16)), strict=False))
    bulk = [piece for piece in pieces if not config.lane_copies and piece[1] % 16 == 0]
    own_row, in_half = (lane() & 15) * config.row.stride, lane() >> 4 == half
    for address, size, target in pieces:
        if size < 16:
            copy_or_zero(target + own_row, address, present, size, when=in_half)
        elif config.lane_copies:
            _copy_by_lanes(config, target, address, size, mask, half)
    if len(bulk) < len(pieces):
        expect_copies(_landed(config, stage))
    bulk_bytes = sum(size for _, size, _ in bulk)
    if bulk:
        _clear_absent_rows(bulk[0][2] + own_row, bulk_bytes, mask)
    _announce(config, stage, mask, count_bits(mask) * bulk_bytes)
    for address, size, target in bulk:
        copy_bulk(target + own_row, address, size, _landed(config, stage), when=present & in_half)


def _copy_by_lanes(config: DecodeConfig, target: Int32, address: Int64, size: int, mask: Int32, half: Int32) -> None:
    """Up to eight neighbouring lanes share a row, so that an instruction reads whole lines."""
    lanes = math.gcd(size // 16, 8)
    offset = (lane() & lanes - 1) * 16
    for first_row in range(0, 16, 32 // lanes):
        row = first_row + (lane() >> lanes.bit_length() - 1)
        source, present = from_lane(address, half * 16 + row) + widen(offset), mask >> row & 1 != 0
        for start in range(0, size, lanes * 16):
            copy_or_zero(target + row * config.row.stride + offset + start, source + start, present)


@cute.jit
def _clear_absent_rows(row: Int32, size: int, mask: Int32) -> None:
    """Two lanes to a row."""
    if mask >> (lane() & 15) & 1 == 0:
        for offset in cutlass.range(lane() & 16, size, 32, unroll=1):
            store(row + offset, 0, 0, 0, 0)
        publish_to_async_units()
