"""These functions turn a token, a position or a cache slot into an address."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64

from ..contract import HeadTensor, PagedTensor
from ..formats import BITS, Field, Format
from ..primitives.arithmetic import divide, divisor, fast_divmod, in_range, to_u64, where
from ..primitives.memory import load_per_row
from .arguments import IndexKeys, PageTable


class Place(NamedTuple):
    """A `Place` is a page of a cache and a row within that page. It means something only for an entry that is present."""

    page: Int32
    row: Int32


def row_address(rows: PagedTensor, place: Place, kv_head: Any = 0) -> Int64:
    """Return the address of one KV head's row in a cache. It does not check that the place exists."""
    return rows.address + to_u64(place.page) * rows.page_stride + to_u64(place.row) * rows.row_stride + to_u64(kv_head) * rows.head_stride


def head_address(tensor: HeadTensor, token: Int32, head: Any) -> Int64:
    return tensor.address + to_u64(token) * tensor.token_stride + to_u64(head) * tensor.head_stride


def field_address(format: Format, field: Field, cache: PagedTensor, place: Place, page_size: Int32, element: Any = 0) -> Int64:
    """Return the address of one element of a field, in a row of a packed cache."""
    row = to_u64(place.row) * (cache.row_stride if len(format.planes) == 1 else format.planes[field.plane])
    plane = to_u64(page_size) * sum(format.planes[: field.plane]) if field.plane else 0
    within = divide(element, 2) if BITS[field.dtype] == 4 else element * (BITS[field.dtype] // 8)
    return cache.address + to_u64(place.page) * cache.page_stride + row + plane + to_u64(field.at + within)


def table_row(table: PageTable, row: Int32) -> tuple[Int64, Int32]:
    """Return the address and the width of the page table's row for a token or a row of scores.

    A request that is out of range gets a width of 0.
    """
    request = load_per_row(table.requests, row, fast_divmod(row, divisor(table.rows_per_request))[0])
    return request_row(table, request)


def request_row(table: PageTable, request: Int32) -> tuple[Int64, Int32]:
    """`table_row` for a request whose number is known."""
    known = in_range(request, table.rows)
    return table.address + to_u64(where(known, request, 0)) * table.stride, where(known, table.width, 0)


def key_address(keys: IndexKeys, place: Place) -> Int64:
    return keys.address + to_u64(place.page) * keys.page_stride + to_u64(place.row) * keys.row_stride


def key_scale_address(keys: IndexKeys, place: Place) -> Int64:
    return keys.scales + to_u64(place.page) * keys.scale_stride + to_u64(place.row) * 4
