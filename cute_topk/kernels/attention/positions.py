"""Which cache rows a token attends to: from an entry's number to an address, trusting no value on the device.

A token's *entries* in a source are numbered from 0: a window's positions in turn, or `span` positions for each index.
An entry becomes an address in three steps. The first two each end in a load whose result they leave untouched, so a
pipeline can take each step a tile ahead of the next and never wait:

    index = load_index(entries, number)
    place = load_place(entries, number, index)
    if is_present(entries, place): row_address(source.keys, place, kv_head)
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ..common.paging import Place, table_row
from ..contract import Divisor
from ..primitives.arithmetic import INT_MAX, clamp, divisor, fast_divmod, in_range, minimum, shift_right, to_u64, where
from ..primitives.memory import load_if, load_per_row
from .arguments import Source


class Entries(NamedTuple):
    """One token's entries in one source."""

    count: Int32  # from 0 to INT_MAX; some of them may select nothing
    start: Int32  # a window's first position; 0 for a selection
    limit: Int32  # positions from here on are masked, or lie beyond the table or the cache
    indices: Int64  # the token's list
    listed: Int32  # its length; 0 for a window
    table: Int64  # the token's row of the page table; 0: positions are slots
    pages: Int32
    span: Divisor
    page_size: Divisor


def _product(a: Int32, b: Int32) -> Int32:
    """Of numbers that are not negative, saturated."""
    return Int32(minimum(to_u64(a) * to_u64(b), Int64(INT_MAX)))


def find_list(source: Source, token: Int32) -> Entries:
    """All that needs no load, which is enough for `load_index`. `find_bounds` adds the rest."""
    selected, span = source.indices != 0, divisor(where(source.indices != 0, source.span, 1))
    indices, none = source.indices + to_u64(token) * source.index_stride, Int32(0)
    return Entries(none, none, none, indices, where(selected, source.k, 0), Int64(0), source.pages, span, divisor(source.page_size))


@cute.jit
def _load_bounds(source: Source, token: Int32) -> tuple[Int32, Int32, Int32]:
    """The token's count, start and end."""
    listed, start, end = source.k, Int32(0), Int32(INT_MAX)
    if source.counts.address | source.ends.address != 0:  # a window has both of its bounds
        listed, start, end = (
            load_per_row(source.counts, token, listed),
            load_per_row(source.starts, token),
            load_per_row(source.ends, token, end),
        )
    return listed, start, end


@cute.jit
def find_table_row(source: Source, token: Int32) -> tuple[Int64, Int32]:
    """Its address, or 0, and how many pages the token can reach."""
    address, reachable = Int64(0), source.pages
    if source.table.address != 0:
        address, reachable = table_row(source.table, token)
    return address, reachable


def find_bounds(entries: Entries, source: Source, token: Int32) -> Entries:
    """Reads the token's count, bounds and request, passing over those that the caller did not give."""
    selected = source.indices != 0
    listed, start, end = _load_bounds(source, token)
    table, reachable = find_table_row(source, token)
    limit = clamp(end, 0, _product(reachable, source.page_size))
    start = where(selected, 0, clamp(start, 0, limit))
    count = where(selected, _product(clamp(listed, 0, source.k), entries.span.value), limit - start)
    return entries._replace(count=count, start=start, limit=limit, table=table)


def find_entries(source: Source, token: Int32) -> Entries:
    """An absent source has none."""
    return find_bounds(find_list(source, token), source, token)


def count_tiles(entries: Entries, tile: int) -> Int32:
    """How many tiles of this many entries, a power of two, hold them all."""
    return shift_right(entries.count + (tile - 1), tile.bit_length() - 1)


def load_index(entries: Entries, number: Int32) -> Int32:
    """The list's index for an entry, or the entry's own number in a window. Any number is safe."""
    column, _ = fast_divmod(number, entries.span)
    return load_if(in_range(column, entries.listed), entries.indices + to_u64(column) * 4, number)


def load_place(entries: Entries, number: Int32, index: Int32) -> Place:
    """Follow an entry's index through the page table. A negative index, taken as unsigned, is beyond every limit."""
    _, within = fast_divmod(number, entries.span)
    position = to_u64(index) * to_u64(entries.span.value) + to_u64(entries.start + within)
    wanted = in_range(number, entries.count) & (position < to_u64(entries.limit))
    page, row = fast_divmod(Int32(position), entries.page_size)
    return Place(load_if(wanted & (entries.table != 0), entries.table + to_u64(page) * 4, where(wanted, page, -1)), row)


def is_present(entries: Entries, place: Place) -> Boolean:
    return in_range(place.page, entries.pages)
