"""Which cache rows a token attends to: from an entry's number to an address, trusting no value on the device.

A token's *entries* in a source are numbered from 0: a window's positions in turn, or `span` positions for each index.
An entry becomes an address in three steps. The first two each end in a load whose result they leave untouched, so a
pipeline can take each step a tile ahead of the next and never wait:

    index = load_index(entries, number)
    place = load_place(entries, number, index)
    if is_present(entries, place): row_address(source.keys, place, kv_head)
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ..primitives.arithmetic import INT_MAX, below, clamp, divide, larger, multiply_high, pick, shift_right, smaller, top_bit, widen
from ..primitives.memory import load_column, load_if
from .arguments import Heads, Rows, Source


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


@cute.jit
def divisor(value: Int32) -> Divisor:
    """Zero, which an absent source holds, counts as one. A division takes 200 cycles, so powers of two go round it."""
    value = larger(value, 1)
    inverse = shift_right(Int32(-1), top_bit(value))
    if value & (value - 1) != 0:
        inverse = divide(Int32(-1), value)
    return Divisor(value, inverse)


def split(number: Int32, by: Divisor) -> tuple[Int32, Int32]:
    """Quotient and remainder of an unsigned number. The first estimate is never high, and low by at most one."""
    quotient = multiply_high(number, by.inverse)
    remainder = number - quotient * by.value
    exact = below(remainder, by.value)
    return pick(exact, quotient, quotient + 1), pick(exact, remainder, remainder - by.value)


def _product(a: Int32, b: Int32) -> Int32:
    """Of numbers that are not negative, saturated."""
    return Int32(smaller(widen(a) * widen(b), Int64(INT_MAX)))


def find_list(source: Source, token: Int32) -> Entries:
    """All that needs no load, which is enough for `load_index`. `find_bounds` adds the rest."""
    selected, span = source.indices != 0, divisor(pick(source.indices != 0, source.span, 1))
    indices, none = source.indices + widen(token) * source.index_stride, Int32(0)
    return Entries(none, none, none, indices, pick(selected, source.k, 0), Int64(0), source.pages, span, divisor(source.page_size))


@cute.jit
def _load_bounds(source: Source, token: Int32) -> tuple[Int32, Int32, Int32]:
    """The token's count, start and end."""
    listed, start, end = source.k, Int32(0), Int32(INT_MAX)
    if source.counts.address | source.ends.address != 0:  # a window has both of its bounds
        listed, start, end = (
            load_column(source.counts, token, listed),
            load_column(source.starts, token),
            load_column(source.ends, token, end),
        )
    return listed, start, end


@cute.jit
def find_table_row(source: Source, token: Int32) -> tuple[Int64, Int32]:
    """Its address, or 0, and how many pages the token can reach."""
    table, address, reachable = source.table, Int64(0), source.pages
    if table.address != 0:
        request = load_column(table.requests, token, split(token, divisor(table.tokens_per_row))[0])
        known = below(request, table.rows)
        address, reachable = table.address + widen(pick(known, request, 0)) * table.stride, pick(known, table.width, 0)
    return address, reachable


def find_bounds(entries: Entries, source: Source, token: Int32) -> Entries:
    """Reads the token's count, bounds and request, passing over those that the caller did not give."""
    selected = source.indices != 0
    listed, start, end = _load_bounds(source, token)
    table, reachable = find_table_row(source, token)
    limit = clamp(end, 0, _product(reachable, source.page_size))
    start = pick(selected, 0, clamp(start, 0, limit))
    count = pick(selected, _product(clamp(listed, 0, source.k), entries.span.value), limit - start)
    return entries._replace(count=count, start=start, limit=limit, table=table)


def find_entries(source: Source, token: Int32) -> Entries:
    """An absent source has none."""
    return find_bounds(find_list(source, token), source, token)


def count_tiles(entries: Entries, tile: int) -> Int32:
    """How many tiles of this many entries, a power of two, hold them all."""
    return shift_right(entries.count + (tile - 1), tile.bit_length() - 1)


def load_index(entries: Entries, number: Int32) -> Int32:
    """The list's index for an entry, or the entry's own number in a window. Any number is safe."""
    column, _ = split(number, entries.span)
    return load_if(below(column, entries.listed), entries.indices + widen(column) * 4, number)


def load_place(entries: Entries, number: Int32, index: Int32) -> Place:
    """Follow an entry's index through the page table. A negative index, taken as unsigned, is beyond every limit."""
    _, within = split(number, entries.span)
    position = widen(index) * widen(entries.span.value) + widen(entries.start + within)
    wanted = below(number, entries.count) & (position < widen(entries.limit))
    page, row = split(Int32(position), entries.page_size)
    return Place(load_if(wanted & (entries.table != 0), entries.table + widen(page) * 4, pick(wanted, page, -1)), row)


def is_present(entries: Entries, place: Place) -> Boolean:
    return below(place.page, entries.pages)


def row_address(rows: Rows, place: Place, kv_head: Any = 0) -> Int64:
    """Meaningless unless the place `is_present`."""
    return rows.address + widen(place.page) * rows.page_stride + widen(place.row) * rows.row_stride + widen(kv_head) * rows.head_stride


def head_address(tensor: Heads, token: Int32, head: Any) -> Int64:
    return tensor.address + widen(token) * tensor.token_stride + widen(head) * tensor.head_stride


def either(condition: Boolean, yes: Any, no: Any) -> Any:
    """One of two records of the same type, such as two sources' `Entries` or `Rows`, field by field and without a branch."""
    if isinstance(yes, tuple):
        return type(yes)(*(either(condition, a, b) for a, b in zip(yes, no, strict=True)))
    return pick(condition, yes, no)
