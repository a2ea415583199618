"""What the scoring kernels are told at each launch. Imports no compiler."""

from typing import NamedTuple

from ..common.arguments import IndexKeys, PageTable, RowBounds
from ..contract import F32, I32, I64, Divisor, Floats, HeadTensor, Matrix, TensorMap

TILE = 64  # keys: the unit in which work is shared out, and the M of wgmma
TALLY_ENTRIES = 32  # one for each lane


class Schedule(NamedTuple):
    """How the rows are cut into *groups*, whose rows may share their reads of the keys. `schedule.py` has the rest.

    The rows come in spans, such as one request's, and no group crosses from one span to the next.
    """

    span_rows: I32
    span_groups: Divisor
    group_rows: I32  # a span's last group may have fewer
    lane_bits: I32  # a group takes 2^lane_bits lanes of a warp, one for each row
    first_group: I32  # the launch scores these
    end_group: I32
    chunks: I32  # the sets of 32 lanes that they take
    chunks_per_entry: I32  # of the tally
    blocks: Divisor
    query_cost: I32  # what loading a query costs, in tiles


class Problem(NamedTuple):
    query: HeadTensor
    weights: Floats  # absent: ones
    weight_stride: I64  # elements between rows
    heads: I32
    least_dot: F32  # 0 with a relu, else -inf
    keys: IndexKeys
    table: PageTable
    bounds: RowBounds  # its width limits the keys
    out: Matrix  # float32
    first_row: I32  # the one that the first row of `out` and of `resolved` belong to
    width: I32  # of `out`
    by_key: I32  # 1: key j goes to column j, and not to column j - start
    skip_up_to: I32  # a row of at most this many keys is not scored
    resolved: Matrix  # if given, three rows of int32 that receive each row's length, start and request, for a top-k


class HopperArguments(NamedTuple):
    key_map: TensorMap  # [bytes of a key, keys of a page, pages]
    scale_map: TensorMap  # [keys of a page, pages]
    problem: Problem
    schedule: Schedule
    page_tiles: Divisor
    groups: Divisor  # how many the launch scores
    table_lines: Divisor  # cache lines in a row of the page table
    query_bytes: I32  # of one row, if its heads are contiguous; else 0
    lone: I32  # 1: all rows are one `schedule.lone_run`
    read_once: I32  # 1: the keys should be the first to leave the L2 cache


class PortableArguments(NamedTuple):
    problem: Problem
    schedule: Schedule
    page_size: Divisor
    table_lines: Divisor
    head_tiles: Divisor  # products of 8 columns that a pass over the heads takes
