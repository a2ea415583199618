"""Finds a token's query and the cache rows that it attends to. It trusts no value that it reads on the device.

A token's *entries* in a source are numbered from 0: a window's positions in order, or `span` positions for each index.
An entry becomes an address in three steps. The first two each end in a load whose result they do not touch, so a
pipeline can run each step a tile ahead of the next and never wait:

    index = load_index(entries, entry)
    place = load_place(entries, entry, index)
    if is_present(entries, place): row_address(source.keys, place, kv_head)
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ..common.paging import Place, head_address, table_row
from ..contract import Divisor, PerRow
from ..primitives.arithmetic import INT_MAX, clamp, fast_divmod, in_range, maximum, minimum, shift_right, to_u64, where, where_record
from ..primitives.memory import load_if, load_per_row
from .arguments import Arguments, Source


class Entries(NamedTuple):
    """One token's entries in one source."""

    count: Int32  # from 0 to INT_MAX; some of them may select nothing
    start: Int32  # a window's first position; 0 for a selection
    limit: Int32  # positions from here on are masked, or lie beyond the page table or the cache
    indices: Int64  # the address of the token's list of indices
    k: Int32  # that list's length; 0 for a window
    table: Int64  # the address of the token's row of the page table; 0: positions are slots
    pages: Int32
    span: Divisor
    page_size: Divisor


def _saturating_mul(a: Int32, b: Int32) -> Int32:
    """Multiply two numbers that are not negative, up to INT_MAX."""
    return Int32(minimum(to_u64(a) * to_u64(b), Int64(INT_MAX)))


def find_list(source: Source, token: Int32, kv_head: Any = 0) -> Entries:
    """Fill in the fields that need no load, which is enough for `load_index`. `find_bounds` adds the rest."""
    return Entries(
        count=Int32(0),
        start=Int32(0),
        limit=Int32(0),
        indices=source.indices + to_u64(token) * source.index_stride + to_u64(kv_head) * source.index_head_stride,
        k=source.k,
        table=Int64(0),
        pages=source.pages,
        span=source.span,
        page_size=source.page_size,
    )


@cute.jit
def _load_bounds(source: Source, token: Int32, kv_head: Int32) -> tuple[Int32, Int32, Int32]:
    """Load the token's count of indices, its start and its end. Those that the caller did not give limit nothing."""
    count, start, end = source.k, Int32(0), Int32(INT_MAX)
    if source.counts.address | source.ends.address != 0:  # `starts` never comes without `ends`
        count = load_per_row(PerRow(source.counts.address + to_u64(kv_head) * source.count_head_stride, source.counts.step), token, count)
        start = load_per_row(source.starts, token)
        end = load_per_row(source.ends, token, end)
    return count, start, end


def load_entry_count(source: Source, token: Int32) -> Int32:
    """Return a bound on a token's entries for the first KV head, without looking at the page table."""
    index_count, start, end = _load_bounds(source, token, Int32(0))
    end = maximum(end, 0)
    return where(source.indices != 0, clamp(index_count, 0, source.k) * source.span.value, end - clamp(start, 0, end))


@cute.jit
def find_table_row(source: Source, token: Int32) -> tuple[Int64, Int32]:
    """Return the address of the token's row of the page table, or 0 without a table, and how many pages the token can reach."""
    address, reachable = Int64(0), source.pages
    if source.table.address != 0:
        address, reachable = table_row(source.table, token)
    return address, reachable


def find_bounds(entries: Entries, source: Source, token: Int32, kv_head: Any = 0) -> Entries:
    """Complete what `find_list` gave, by loading whichever of the token's count, bounds and request the caller passed."""
    selected = source.indices != 0
    index_count, start, end = _load_bounds(source, token, Int32(kv_head))
    table, reachable = find_table_row(source, token)
    limit = clamp(end, 0, _saturating_mul(reachable, source.page_size.value))
    start = where(selected, 0, clamp(start, 0, limit))
    count = where(selected, _saturating_mul(clamp(index_count, 0, source.k), entries.span.value), limit - start)
    return entries._replace(count=count, start=start, limit=limit, table=table)


def find_entries(source: Source, token: Int32, kv_head: Any = 0) -> Entries:
    """Describe a token's entries in one step. An absent source has none."""
    return find_bounds(find_list(source, token, kv_head), source, token, kv_head)


def count_tiles(entries: Entries, tile_size: int) -> Int32:
    """Return how many tiles hold all the entries. `tile_size` is a power of two."""
    return shift_right(entries.count + (tile_size - 1), tile_size.bit_length() - 1)


def load_index(entries: Entries, entry: Int32) -> Int32:
    """Load the index that an entry belongs to. In a window that is the entry's own number. Any number is safe."""
    column, _ = fast_divmod(entry, entries.span)
    return load_if(in_range(column, entries.k), entries.indices + to_u64(column) * 4, entry)


def load_place(entries: Entries, entry: Int32, index: Int32) -> Place:
    """Follow an entry's index through the page table. A negative index, taken as unsigned, is beyond every limit."""
    _, within = fast_divmod(entry, entries.span)
    position = to_u64(index) * to_u64(entries.span.value) + to_u64(entries.start + within)
    wanted = in_range(entry, entries.count) & (position < to_u64(entries.limit))
    page, row = fast_divmod(Int32(position), entries.page_size)
    return Place(load_if(wanted & (entries.table != 0), entries.table + to_u64(page) * 4, where(wanted, page, -1)), row)


def is_present(entries: Entries, place: Place) -> Boolean:
    """Tell whether an entry selects a row of the cache. Padding, masked positions and invalid pages do not."""
    return in_range(place.page, entries.pages)


def query_address(arguments: Arguments, token: Int32, head: Int32, channel: Int32) -> Int64:
    """Return the address of a channel of the query, in whichever of its two tensors holds it."""
    in_first = channel < arguments.query_split
    tensor = where_record(in_first, arguments.query, arguments.query_rest)
    return head_address(tensor, token, head) + to_u64(where(in_first, channel, channel - arguments.query_split) * 2)
