"""Several kernel families take these argument records. This module imports no compiler."""

from typing import NamedTuple

from ..contract import I32, I64, Address, HeadTensor, PagedTensor, PerRow, Scales


class RowBounds(NamedTuple):
    """`RowBounds` say which scores, or keys, each row has. `row_bounds.row_bounds` resolves them on the device."""

    rows: I32
    width: I32
    lens: PerRow  # one entry a request, or with `draft_step` one a row
    starts: PerRow
    ends: PerRow  # given only without `lens`
    next_n: I32
    draft_step: I64  # bytes between the entries of one request in a two-dimensional `lens`; -1 if it has one dimension
    compress_ratio: I32


class PageTable(NamedTuple):
    """A `PageTable` is an int32 table of pages, with the rule for which of its rows each token or row of scores uses."""

    address: Address  # 0: positions are slots
    stride: I64  # in bytes
    rows: I32
    width: I32
    rows_per_request: I32  # used without `requests`
    requests: PerRow


class Part(NamedTuple):
    """A `Part` is the new rows of K or of V, at any alignment, with the cache tensor that they go to."""

    new: HeadTensor
    rows: PagedTensor
    scale: Scales
    channels: I32  # 0: the cache has no such tensor


class IndexKeys(NamedTuple):
    """The indexer's cache. Strides are in bytes, and nothing is promised of any alignment."""

    address: Address
    page_stride: I64
    row_stride: I64
    scales: Address  # float32, contiguous within a page; 0: all ones
    scale_stride: I64  # between pages
    pages: I32
    page_size: I32
