"""Which cache rows a token attends to: from an entry's number to an address, trusting no value on the device.

A token's *entries* in a source are numbered from 0: a window's positions in turn, or `span` positions for each index.
An entry becomes an address in three steps. The first two each end in a load whose result they leave untouched, so a
pipeline can take each step a tile ahead of the next and never wait:

    index = load_index(entries, number)
    place = load_place(entries, number, index)
    if is_present(entries, place): row_address(source.keys, place, kv_head)
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from ..primitives.arithmetic import INT_MAX, below, clamp, divide, larger, multiply_high, pick, shift_right, smaller, widen
from ..primitives.memory import load_column, load_if
from .arguments import Rows, Source


class Divisor(NamedTuple):
    """A run-time divisor, prepared so that dividing by it takes five instructions and no branch, power of two or not."""

    value: Int32
    inverse: Int32  # (2^32 - 1) // value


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


class Place(NamedTuple):
    """Where an entry's row lies, if `is_present`."""

    page: Int32
    row: Int32


def divisor(value: Int32) -> Divisor:
    """Zero, which an absent source holds, counts as one."""
    value = larger(value, 1)
    return Divisor(value, divide(Int32(-1), value))


def split(number: Int32, by: Divisor) -> tuple[Int32, Int32]:
    """Quotient and remainder of an unsigned number. The first estimate is never high, and low by at most one."""
    quotient = multiply_high(number, by.inverse)
    remainder = number - quotient * by.value
    exact = below(remainder, by.value)
    return pick(exact, quotient, quotient + 1), pick(exact, remainder, remainder - by.value)


def _product(a: Int32, b: Int32) -> Int32:
    """Of numbers that are not negative, saturated."""
    return Int32(smaller(widen(a) * widen(b), Int64(INT_MAX)))


def find_entries(source: Source, token: Int32) -> Entries:
    """Reads the token's count, bounds and request. An absent source has no entries."""
    table, selected, paged = source.table, source.indices != 0, source.table.address != 0
    span, page_size = divisor(source.span), divisor(source.page_size)
    request = load_column(table.requests, token, divide(token, larger(table.tokens_per_row, 1)))
    listed = load_column(source.counts, token, source.k)
    start, end = load_column(source.starts, token), load_column(source.ends, token, INT_MAX)

    reachable = pick(paged, pick(below(request, table.rows), table.width, 0), source.pages)
    limit = clamp(end, 0, _product(reachable, source.page_size))
    start = pick(selected, 0, clamp(start, 0, limit))
    count = pick(selected, _product(clamp(listed, 0, source.k), span.value), limit - start)
    return Entries(
        count=count,
        start=start,
        limit=limit,
        indices=source.indices + widen(token) * source.index_stride,
        listed=pick(selected, source.k, 0),
        table=pick(paged, table.address + widen(pick(below(request, table.rows), request, 0)) * table.stride, Int64(0)),
        pages=source.pages,
        span=Divisor(pick(selected, span.value, 1), pick(selected, span.inverse, -1)),
        page_size=page_size,
    )


def count_tiles(entries: Entries, tile: int) -> Int32:
    """How many tiles of this many entries, a power of two, hold them all."""
    return shift_right(entries.count + (tile - 1), tile.bit_length() - 1)


def load_index(entries: Entries, number: Int32) -> Int32:
    """The list's index for an entry, or a window's position. Any number is safe, and the load does not wait for `counts`."""
    column, _ = split(number, entries.span)
    return load_if(below(column, entries.listed), entries.indices + widen(column) * 4, entries.start + number)


def load_place(entries: Entries, number: Int32, index: Int32) -> Place:
    """Follow an entry's index through the page table. A negative index, taken as unsigned, is beyond every limit."""
    _, within = split(number, entries.span)
    position = widen(index) * widen(entries.span.value) + widen(within)
    wanted = below(number, entries.count) & (position < widen(entries.limit))
    page, row = split(Int32(position), entries.page_size)
    return Place(load_if(wanted & (entries.table != 0), entries.table + widen(page) * 4, pick(wanted, page, -1)), row)


def is_present(entries: Entries, place: Place) -> Boolean:
    return below(place.page, entries.pages)


def row_address(rows: Rows, place: Place, kv_head: Any = 0) -> Int64:
    """Meaningless unless the place `is_present`."""
    return rows.address + widen(place.page) * rows.page_stride + widen(place.row) * rows.row_stride + widen(kv_head) * rows.head_stride


def either(condition: Boolean, yes: Any, no: Any) -> Any:
    """One of two records of the same type, such as two sources' `Entries` or `Rows`, field by field and without a branch."""
    if isinstance(yes, tuple):
        return type(yes)(*(either(condition, a, b) for a, b in zip(yes, no, strict=True)))
    return pick(condition, yes, no)
