"""From a token, a position or a slot to an address."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64

from ..contract import HeadTensor, PagedTensor
from ..primitives.arithmetic import to_u64


class Place(NamedTuple):
    """Where an entry's row lies, if `is_present`."""

    page: Int32
    row: Int32


def row_address(rows: PagedTensor, place: Place, kv_head: Any = 0) -> Int64:
    """Meaningless unless the place `is_present`."""
    return rows.address + to_u64(place.page) * rows.page_stride + to_u64(place.row) * rows.row_stride + to_u64(kv_head) * rows.head_stride


def head_address(tensor: HeadTensor, token: Int32, head: Any) -> Int64:
    return tensor.address + to_u64(token) * tensor.token_stride + to_u64(head) * tensor.head_stride
