"""The first warpgroup: turns a token's entries into addresses, and copies those rows to shared memory.

Each warp serves 16 rows of every tile, and its two halves look up two tiles at once. A tile without any row is dropped here, so
padding costs no arithmetic. In other tiles an absent row is never read and becomes zeros: a weight of zero would not cancel a NaN.
"""

import math
from itertools import accumulate
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from ...primitives.arithmetic import below, count_bits, widen
from ...primitives.cluster import await_barrier, cluster_rank, cluster_size, copy_bulk, expect_bytes, expect_copies
from ...primitives.memory import copy_or_zero, prefetch, store
from ...primitives.mma import publish_to_async_units
from ...primitives.threads import any_at_named, ballot, from_lane, lane, sync_named, sync_warp, thread
from ..arguments import Arguments, Source
from ..positions import Entries, find_bounds, find_list, is_present, load_index, load_place
from .block import BARRIERS_READY, GATHERERS, NO_MORE_TILES, Task, Turn, find_task, row_at, shared, stage_of, warp_in_group
from .layout import TILE, WARPGROUP, DecodeConfig

ALL_ROWS = 0xFFFF


class Walk(NamedTuple):
    """The beginning of a block's way through one source."""

    entries: Entries  # as yet without their bounds
    start: Int32  # the first entry of the block's first tile
    index: Int32  # the thread's, for the first two tiles
    next_index: Int32  # for the two after them


def prefetch_indices(config: DecodeConfig, arguments: Arguments, token: Int32) -> None:
    """Each thread of a warpgroup asks for a line of the lists, so that later steps find them in the L2 cache."""
    column = (thread() & WARPGROUP - 1) * 32
    for source in (arguments.first, arguments.second)[: config.sources]:
        prefetch(source.indices + widen(token) * source.index_stride + widen(column * 4), when=column < source.k)


def gather(config: DecodeConfig, arguments: Arguments, token: Int32) -> None:
    """The first source's tiles are dealt from the first block up, and the second's from the last down, which evens the loads."""
    sources, first_tiles = (arguments.first, arguments.second)[: config.sources], (cluster_rank(), cluster_size() - 1 - cluster_rank())
    walks = [_begin_walk(source, token, first_tile * TILE) for source, first_tile in zip(sources, first_tiles, strict=False)]
    task = find_task(config, arguments, token)  # everything else is done while the first indices travel
    sync_named(BARRIERS_READY, 2 * WARPGROUP)
    tile = Int32(0)
    for source, walk in zip(sources, walks, strict=True):
        tile = _follow_walk(config, source, task, walk, tile)
    _announce(config, _claim_stage(config, tile), Int32(NO_MORE_TILES), 0)


def _own_entry(start: Int32, steps: int = 0) -> Int32:
    """The thread's entry in the two tiles of a step."""
    return start + ((lane() >> 4) + 2 * steps) * cluster_size() * TILE + (thread() >> 5) * 16 + (lane() & 15)


def _begin_walk(source: Source, token: Int32, start: Int32) -> Walk:
    entries = find_list(source, token)
    return Walk(entries, start, load_index(entries, _own_entry(start)), load_index(entries, _own_entry(start, 1)))


@cute.jit
def _follow_walk(config: DecodeConfig, source: Source, task: Task, walk: Walk, tile: Int32) -> Int32:
    """Indices are loaded two steps before their rows are copied, and pages one step. Returns the block's count of tiles so far."""
    entries, start, next_index = find_bounds(walk.entries, source, task.token), walk.start, walk.next_index
    place = load_place(entries, _own_entry(start), walk.index)
    while below(start, entries.count):
        present, addresses = is_present(entries, place), _locate(config, source, task, place.page, place.row)
        start += cluster_size() * (2 * TILE)
        place = load_place(entries, _own_entry(start), next_index)
        next_index = load_index(entries, _own_entry(start, 1))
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
