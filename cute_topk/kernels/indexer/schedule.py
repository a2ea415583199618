"""Shares the work out among the blocks, from the lengths on the device. Nothing is prepared ahead, and no block waits for another.

A *run* is neighbouring rows of one group that belong to one request and whose keys overlap. They are scored together, against the
tiles from their first key to their last. The runs' tiles form one list, in which loading each run's query counts as a few more.
Every block adds up the whole list for itself, and takes an equal cut of it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from ..common.paging import request_row
from ..common.row_bounds import row_bounds
from ..primitives.arithmetic import bfind, fast_divmod, maximum, minimum, popc, shift_right, to_u64, where
from ..primitives.memory import load_if, load_per_row, store
from ..primitives.threads import ballot, lane, redux, shfl, warp, warp_scan
from .arguments import TILE, HopperArguments, Problem, Schedule
from .config import HopperConfig

TILE_BITS = TILE.bit_length() - 1


class _Rows(NamedTuple):
    """A chunk of rows, one in each lane."""

    row: Int32
    request: Int32
    start: Int32
    length: Int32  # 0 for a row that is not scored
    run_rows: Int32  # from this one to the end of its run
    first_tile: Int32  # these two describe a run in its first lane; the others have no tiles
    tiles: Int32


class Run(NamedTuple):
    """A block's share of one run. All but the last two fields are the same in every lane."""

    first_row: Int32
    rows: Int32
    table: Int64  # the request's row of the page table
    table_width: Int32
    first_tile: Int32
    tiles: Int32
    first_lane: Int32  # the run's rows lie in the lanes from this one on
    start: Int32
    length: Int32


@cute.jit
def _read_rows(problem: Problem, schedule: Schedule, chunk: Int32, resolves: Boolean) -> _Rows:
    """With `resolves`, it also writes the rows' bounds for a top-k."""
    slot = chunk * 32 + lane()
    group, place = schedule.first_group + (slot >> schedule.lane_bits), slot & (Int32(1) << schedule.lane_bits) - 1
    span, within = fast_divmod(group, schedule.span_groups)
    within = within * schedule.group_rows + place
    exists = (group < schedule.end_group) & (place < schedule.group_rows) & (within < schedule.span_rows)
    row, request = where(exists, span * schedule.span_rows + within, problem.first_row), span
    if problem.table.requests.address != 0:
        request = load_per_row(problem.table.requests, row)
    start, length = row_bounds(problem.bounds, row)
    length = minimum(length, problem.width)
    if resolves & exists & (problem.resolved.address != 0):
        _write_resolved(problem, row, length, start, request)
    length = where(exists & (length > problem.skip_up_to), length, 0)

    run_rows, low, high = Int32(1), start, start + length
    if schedule.lane_bits != 0:
        run_rows, low, high = _join_runs(schedule, exists & (place != 0), request, low, high)
    tiles = where(high > low, (high - 1 >> TILE_BITS) - (low >> TILE_BITS) + 1, 0)
    return _Rows(row, request, start, length, run_rows, low >> TILE_BITS, tiles)


def _write_resolved(problem: Problem, row: Int32, *values: Int32) -> None:
    for number, value in enumerate(values):
        store(problem.resolved.address + number * problem.resolved.pitch + to_u64(row - problem.first_row) * 4, value)


@cute.jit
def _join_runs(schedule: Schedule, may_join: Boolean, request: Int32, low: Int32, high: Int32) -> tuple[Int32, Int32, Int32]:
    """Find the runs among a warp's rows. A run's first lane gets the range of all its keys, and the other lanes an empty one."""
    request_before, low_before, high_before = shfl(request, lane() - 1), shfl(low, lane() - 1), shfl(high, lane() - 1)
    joins = may_join & (request == request_before) & ((low == low_before) | ((low < high_before) & (low_before < high)))
    later_runs = shift_right(shift_right(ballot(~joins), 1) | -0x80000000, lane())
    run_rows = bfind(later_runs & -later_runs) + 1
    for bit in cutlass.range(schedule.lane_bits, unroll=1):
        source = lane() + where((Int32(1) << bit) < run_rows, Int32(1) << bit, 0)
        low, high = minimum(low, shfl(low, source)), maximum(high, shfl(high, source))
    return run_rows, low, where(joins, low, high)


def _cost(schedule: Schedule, rows: _Rows) -> Int32:
    return where(rows.tiles > 0, rows.tiles + schedule.query_cost, 0)


@cute.jit
def tally(problem: Problem, schedule: Schedule, entries: Int32, warps: int) -> None:
    """Add up the cost of each few chunks into an entry in shared memory. All warps take part, and a block barrier must follow.

    A single chunk needs no tally, which spares a small batch a trip to memory.
    """
    if schedule.chunks > 1:
        for first in cutlass.range(warp() * schedule.chunks_per_entry, schedule.chunks, warps * schedule.chunks_per_entry, unroll=1):
            cost = Int32(0)
            for chunk in cutlass.range(first, minimum(first + schedule.chunks_per_entry, schedule.chunks), unroll=1):
                cost += _cost(schedule, _read_rows(problem, schedule, chunk, cute.arch.block_idx()[0] == 0))
            store(entries + warp() * 4, redux(cost, "add.s32"))
            entries += warps * 4


def _own_cut(schedule: Schedule, total: Int32) -> tuple[Int32, Int32]:
    block, (each, spare) = cute.arch.block_idx()[0], fast_divmod(total, schedule.blocks)
    begin = block * each + minimum(block, spare)
    return begin, begin + each + Int32(block < spare)


@cute.jit
def for_each_run(problem: Problem, schedule: Schedule, entries: Int32, visit: Callable[[Any, Run], Any], state: Any) -> Any:
    """Thread a state through `visit(state, run)` for the block's runs. Any warp may call it, and all get the same runs."""
    chunk, before, begin, end = Int32(0), Int32(0), Int32(0), Int32(0)
    if schedule.chunks > 1:
        cost = load_if(lane() * schedule.chunks_per_entry < schedule.chunks, entries + lane() * 4, 0)
        through = warp_scan(cost)
        begin, end = _own_cut(schedule, shfl(through, 31))
        entry = minimum(popc(ballot(through <= begin)), 31)
        chunk, before = entry * schedule.chunks_per_entry, shfl(through - cost, entry)

    more = Boolean(True)
    while more:
        rows = _read_rows(problem, schedule, chunk, (schedule.chunks == 1) & (cute.arch.block_idx()[0] == 0))
        ends = before + warp_scan(_cost(schedule, rows))
        before = shfl(ends, 31)
        if schedule.chunks == 1:
            begin, end = _own_cut(schedule, before)
        skipped = maximum(begin - (ends - rows.tiles), 0)
        taken = minimum(end - (ends - rows.tiles), rows.tiles) - skipped
        pending = ballot(taken > 0)
        while pending != 0:
            state = visit(state, _run_at(problem, rows, bfind(pending & -pending), skipped, taken))
            pending &= pending - 1
        chunk += 1
        more = (before < end) & (chunk < schedule.chunks)
    return state


def is_lone(config: HopperConfig, arguments: HopperArguments) -> Boolean:
    """Whether the launch is one `lone_run`."""
    return Boolean(False) if config.own_rows else arguments.lone != 0


def lone_tile(schedule: Schedule, number: Int32) -> Int32:
    """The tile that comes at this place in the block's `lone_run`, if the keys reach that far."""
    return cute.arch.block_idx()[0] + number * schedule.blocks.value


@cute.jit
def lone_run(problem: Problem, schedule: Schedule) -> Run:
    """The block's share of a launch whose rows are one run that starts at key 0: every tile from its own number on, a grid apart.

    So its pages and its query are known before its length is.
    """
    block, row, exists = cute.arch.block_idx()[0], minimum(lane(), problem.bounds.rows - 1), lane() < problem.bounds.rows
    length = minimum(row_bounds(problem.bounds, row)[1], problem.width)
    if (block == 0) & exists & (problem.resolved.address != 0):
        _write_resolved(problem, row, length, Int32(0), Int32(0))
    length = where(length > problem.skip_up_to, length, 0)
    every_tile = shift_right(redux(length, "max.s32") + (TILE - 1), TILE_BITS)
    tiles = fast_divmod(every_tile + schedule.blocks.value - 1 - block, schedule.blocks)[0]
    return Run(Int32(0), problem.bounds.rows, *request_row(problem.table, Int32(0)), block, tiles, Int32(0), Int32(0), length)


def _run_at(problem: Problem, rows: _Rows, first_lane: Int32, skipped: Int32, taken: Int32) -> Run:
    own = (rows.row, rows.run_rows, rows.request, rows.first_tile + skipped, taken)
    first_row, run_rows, request, first_tile, tiles = (shfl(value, first_lane) for value in own)
    return Run(first_row, run_rows, *request_row(problem.table, request), first_tile, tiles, first_lane, rows.start, rows.length)
