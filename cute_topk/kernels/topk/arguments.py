"""What the top-k kernels are told at each launch. Imports no compiler."""

from enum import IntEnum
from typing import NamedTuple

from ..contract import I32, I64, Address, Column


class OnNan(IntEnum):
    LARGEST = 0
    FIRST = 1
    ABORT = 2


class Matrix(NamedTuple):
    """A tensor `[rows, columns]` whose columns are contiguous."""

    address: Address  # 0: the caller gave none
    pitch: I64  # bytes between rows


class Windows(NamedTuple):
    """Which scores each row has."""

    logits: Matrix
    rows: I32
    width: I32
    lens: Column  # steps from one request to the next
    starts: Column
    ends: Column  # given only without `lens`
    next_n: I32
    draft_step: I64  # bytes between the entries of one request in a two-dimensional `lens`; -1 if it has one dimension
    compress_ratio: I32


class Outputs(NamedTuple):
    """Where a selection goes, and how its positions are mapped on the way."""

    indices: Matrix
    wide: I32  # 1 if they are int64
    fill: I64
    offsets: Column
    table: Matrix
    table_rows: I32
    table_width: I32
    page_size: I32
    rows_per_request: I32  # used without `requests`
    requests: Column
    values: Matrix  # in the logits' dtype
    positions: Matrix
    wide_positions: I32


class Problem(NamedTuple):
    """All that the caller decides."""

    windows: Windows
    k: I32
    on_nan: I32
    outputs: Outputs
