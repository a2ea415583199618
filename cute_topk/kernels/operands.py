"""The arguments that kernels over rows of scores share. Imports no compiler."""

from typing import NamedTuple

from .contract import I32, I64, Address, Column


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
