"""What both scoring kernels do to a query's weights, a page's number and a finished score."""

import math

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..contract import Divisor
from ..primitives.arithmetic import fast_divmod, fmax_nan, in_range, to_u64, where
from ..primitives.memory import LINE_BYTES, load_float, load_if, prefetch
from .arguments import TILE, HopperArguments, Problem


def load_weight(problem: Problem, row: Int32, head: Int32, exists: Boolean) -> Float32:
    """A head's weight: 1 where the caller gave none, and 0 for a head that does not exist."""
    index = to_u64(row) * problem.weight_stride + to_u64(head)
    return where(exists, load_float(problem.weights, index, exists & (problem.weights.address != 0), 1.0), 0.0)


def prefetch_weight(problem: Problem, row: Int32, head: Int32, when: Boolean) -> None:
    index, size = to_u64(row) * problem.weight_stride + to_u64(head), where(problem.weights.dtype == 0, 4, 2)
    prefetch(problem.weights.address + index * to_u64(size), when=when & (problem.weights.address != 0))


def prefetch_lens_and_table(problem: Problem, table_lines: Divisor, number: Int32) -> None:
    """Prefetch the first lengths, and a line of the page table for each of a block's threads. That is safe while they are being written."""
    lens, table = problem.bounds.lens.address, problem.table
    prefetch(lens, when=(lens != 0) & (number == 0))
    request, line = fast_divmod(number * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0], table_lines)
    prefetch(table.address + to_u64(request) * table.stride + to_u64(line * LINE_BYTES), when=request < table.rows)


def first_key_in_page(arguments: HopperArguments, tile: Int32) -> Int32:
    return fast_divmod(tile, arguments.page_tiles)[1] * TILE


def load_page(problem: Problem, table: Int64, width: Int32, number: Int32) -> Int32:
    """An entry of one request's row of the page table. It may be anything, and is -1 beyond the row."""
    paged = problem.table.address != 0
    return load_if(paged & in_range(number, width), table + to_u64(number) * 4, where(paged, -1, number))


def load_tile_page(arguments: HopperArguments, table: Int64, width: Int32, tile: Int32) -> Int32:
    return load_page(arguments.problem, table, width, fast_divmod(tile, arguments.page_tiles)[0])


def relu(problem: Problem, dot: Float32) -> Float32:
    """The dot product itself where the caller wants no relu. NaN stays NaN."""
    return fmax_nan(dot, problem.least_dot)


def finish_score(total: Float32, scale: Float32, present: Boolean) -> Float32:
    return where(present, total * scale, -math.inf)


def first_column(problem: Problem, row: Int32, start: Int32) -> Int64:
    """The address of the score of a row's first key."""
    return problem.out.address + to_u64(row - problem.first_row) * problem.out.pitch + to_u64(start * problem.by_key) * 4
