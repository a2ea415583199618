"""The gatherers: each of four warps fills every fourth slot of the ring, lane l finding the address of its row l.

A warp has four tiles' time for each of its slots, so it can afford to wait for an index and then for a page.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, const_expr, cute, range_constexpr

from ...common.paging import head_address, row_address
from ...primitives.arithmetic import divide, to_u64
from ...primitives.cluster import cp_async_mbarrier_arrive_noinc, mbarrier_arrive
from ...primitives.memory import cp_async_commit, cp_async_wait, cp_async_zfill, store
from ...primitives.threads import ballot, lane, shfl
from ..arguments import Arguments, Source
from ..positions import Entries, count_tiles, find_entries, is_present, load_index, load_place
from .config import CHUNK, CHUNK_BYTES, TILE, WideConfig
from .ring import (
    FILLED,
    FREED,
    WORD,
    Item,
    Slot,
    advance,
    await_slot,
    count_items,
    find_item,
    first_slot,
    note_of,
    rows_of,
    share_of_tiles,
    unit_address,
)

WARPS = 4  # no more than the ring has slots, or a warp could mistake an earlier lap's FREED for the one it waits for


class Cursor(NamedTuple):
    """The warp's next slot."""

    slot: Slot
    ahead: Int32  # how far it lies beyond the start of the current run of slots: an opening, or a source's tiles


@cute.jit
def gather(config: WideConfig, arguments: Arguments, warp: Int32) -> None:
    cursor = Cursor(first_slot()._replace(number=warp), warp)
    for turn in range(count_items(config, arguments)):
        item = find_item(config, arguments, turn)
        cursor = open_item(config, arguments, item, cursor)
        cursor = gather_source(config, arguments.first, item.token, cursor)
        if const_expr(config.sources > 1):
            cursor = gather_source(config, arguments.second, item.token, cursor)
    if cursor.ahead < 2:
        await_slot(config, cursor.slot, FREED)
        finish_slot(config, cursor.slot, Int32(0))
    cp_async_commit()
    cp_async_wait()


def own_tiles(config: WideConfig, entries: Entries) -> Int32:
    """The same in every block of a cluster, so that their rings stay alike. The shuffle lets the cursor live in uniform registers."""
    parts, _ = share_of_tiles(config)
    return shfl(divide(count_tiles(entries, TILE) + parts - 1, parts), 0)


def step(cursor: Cursor) -> Cursor:
    return Cursor(advance(cursor.slot, WARPS), cursor.ahead + WARPS)


@cute.jit
def open_item(config: WideConfig, arguments: Arguments, item: Item, cursor: Cursor) -> Cursor:
    if cursor.ahead < 2:
        head = item.first_head + cursor.ahead * TILE + lane()
        copy_rows(config, cursor.slot, head_address(arguments.query, item.token, head), ballot(head < arguments.heads))
        tiles = own_tiles(config, find_entries(arguments.first, item.token))
        if const_expr(config.sources > 1):
            tiles += own_tiles(config, find_entries(arguments.second, item.token))
        finish_slot(config, cursor.slot, tiles)
        cursor = step(cursor)
    return Cursor(cursor.slot, cursor.ahead - 2)


@cute.jit
def gather_source(config: WideConfig, source: Source, token: Int32, cursor: Cursor) -> Cursor:
    entries = find_entries(source, token)
    tiles, (parts, part) = own_tiles(config, entries), share_of_tiles(config)
    while cursor.ahead < tiles:
        number = (cursor.ahead * parts + part) * TILE + lane()
        place = load_place(entries, number, load_index(entries, number))
        present = ballot(is_present(entries, place))
        copy_rows(config, cursor.slot, row_address(source.keys, place), present)
        finish_slot(config, cursor.slot, present)
        cursor = step(cursor)
    return Cursor(cursor.slot, cursor.ahead - tiles)


@cute.jit
def copy_rows(config: WideConfig, slot: Slot, address: Int64, present: Int32) -> None:
    """Four rows at a time, eight lanes to a row. Absent rows become zeros: a weight of zero would not cancel a stale NaN."""
    await_slot(config, slot, FREED)
    for first in cutlass.range(0, TILE, 4, unroll=1):
        row = first + (lane() >> 3)
        target, source = unit_address(rows_of(config, slot), row, lane()), shfl(address, row) + to_u64((lane() & 7) * 16)
        for chunk in range_constexpr(config.chunks):
            cp_async_zfill(target + chunk * CHUNK_BYTES, source + chunk * CHUNK * 2, (present >> row) & 1 != 0)


def finish_slot(config: WideConfig, slot: Slot, word: Int32) -> None:
    """The copies arrive at FILLED by themselves, so the warp goes straight on to its next indices."""
    note = note_of(config, slot)
    store(note + WORD, word, when=lane() == 0)
    mbarrier_arrive(note + FILLED, when=lane() == 0)
    cp_async_mbarrier_arrive_noinc(note + FILLED)
