"""The indexer's scores on wgmma, for decode and prefill alike.

    dots [64 keys, (row, head) pairs] = tile [64, 128] @ query^T

One producer warp walks the block's runs (`schedule.py`). It announces each in a header, and copies its tiles into a ring of stages with
TMA. Two or three warpgroups score them, and overlap each other's products and sums unaided. In decode they share a query and take
turns at the tiles. In prefill each has rows of its own, and all read every tile.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, const_expr, cute

from ..common.paging import request_row
from ..common.pipeline import PipelineState
from ..primitives.arithmetic import in_range, minimum, where
from ..primitives.cluster import (
    cp_async_bulk_tensor,
    fence_mbarrier_init,
    l2_policy,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_init,
    mbarrier_wait,
)
from ..primitives.memory import smem_base, store
from ..primitives.threads import elect_one, lane, pdl_trigger, pdl_wait, setmaxnreg, shfl, sync_block, warp
from .arguments import TILE, HopperArguments
from .config import HEADERS, PASS_COLUMNS, SWIZZLE, HopperConfig
from .hopper_prefetch import prefetch_descriptors, prefetch_first_tiles, prefetch_inputs, prefetch_lone_tiles, prefetch_query
from .hopper_score import score
from .operands import first_key_in_page, load_tile_page
from .schedule import Run, for_each_run, is_lone, lone_run, lone_tile, tally

REGISTERS_AT_LAUNCH, PRODUCER_REGISTERS, SCORER_REGISTERS = 128, 32, 160  # with three warpgroups that hold 64 weights a thread


class _Rings(NamedTuple):
    stage: PipelineState
    header: PipelineState


@cute.jit
def score_hopper(config: HopperConfig, arguments: HopperArguments) -> None:
    number = shfl(warp(), 0)  # tells the compiler that the lanes agree
    smem = config.smem.at(shfl(smem_base() + lane(), 0))  # or ptxas derives the base anew for every tile
    lone, lone_pages = is_lone(config, arguments), Int32(0)
    if number == 0:
        prefetch_descriptors(arguments)
    elif number >= 4:
        _init_barriers(config, smem, number - 4)
    elif ~lone:
        prefetch_inputs(arguments)
    pdl_wait()
    if ~lone:
        tally(arguments.problem, arguments.schedule, smem.tally, config.threads // 32)
    elif number < 2:
        lone_pages = load_tile_page(arguments, *request_row(arguments.problem.table, Int32(0)), lone_tile(arguments.schedule, lane()))
    sync_block()
    pdl_trigger()

    moves_registers = config.warpgroups == 3 and config.columns > PASS_COLUMNS
    if number < 4:
        if const_expr(moves_registers):
            setmaxnreg(PRODUCER_REGISTERS, REGISTERS_AT_LAUNCH)
        if number == 0:
            _produce(config, arguments, smem, lone_pages)
        elif number == 1:
            if lone:
                prefetch_lone_tiles(config, arguments, lone_pages)
            else:
                prefetch_first_tiles(config, arguments)
    else:
        if const_expr(moves_registers):
            setmaxnreg(SCORER_REGISTERS, REGISTERS_AT_LAUNCH)
        score(config, arguments, smem, (number >> 2) - 1, number & 3)


def _init_barriers(config: HopperConfig, smem: Any, own_warp: Int32) -> None:
    """A warp initialises one barrier at a time, in 70 cycles, whichever lanes ask. So the scoring warps share them out."""
    warps, count = 4 * config.warpgroups, config.stages + HEADERS
    for number in (first + own_warp for first in range(0, count, warps)):
        wanted = (number < count) & (lane() == 0)
        mbarrier_init(smem.full + 8 * number, where(number < config.stages, 1, 32), when=wanted)
        mbarrier_init(smem.empty + 8 * number, 32 * where(number < config.stages, 4 * config.readers, warps), when=wanted)
    fence_mbarrier_init()


@cute.jit
def _produce(config: HopperConfig, arguments: HopperArguments, smem: Any, lone_pages: Int32) -> None:
    """Announce and copy the block's runs. A header without tiles then ends the scorers' work."""
    problem, first = arguments.problem, PipelineState(Int32(0), Int32(0))
    rings = _Rings(first, first)
    if is_lone(config, arguments):
        run = lone_run(problem, arguments.schedule)
        _announce(config, smem, rings.header, run)
        rings = _copy_run(config, arguments, smem, rings, run, lone_pages, arguments.schedule.blocks.value)
    else:
        rings = for_each_run(problem, arguments.schedule, smem.tally, partial(_produce_run, config, arguments, smem), rings)
    _announce(config, smem, rings.header, Run(*[Int32(0)] * len(Run._fields)))


def _produce_run(config: HopperConfig, arguments: HopperArguments, smem: Any, rings: _Rings, run: Run) -> _Rings:
    pages = load_tile_page(arguments, run.table, run.table_width, run.first_tile + lane())
    _announce(config, smem, rings.header, run)
    prefetch_query(arguments, run.first_row + lane(), lane() < run.rows)  # the scorers will load it several tiles from now
    return _copy_run(config, arguments, smem, rings, run, pages, 1)


@cute.jit
def _copy_run(config: HopperConfig, arguments: HopperArguments, smem: Any, rings: _Rings, run: Run, following: Int32, step: Any) -> _Rings:
    """Copy a run's tiles, which lie `step` apart. The lanes hold the pages of 32, while the `following` ones are on their way."""
    stage = rings.stage
    for first in cutlass.range(0, run.tiles, 32, unroll=1):
        pages = following
        following = load_tile_page(arguments, run.table, run.table_width, run.first_tile + (first + 32 + lane()) * step)
        for number in cutlass.range(first, minimum(first + 32, run.tiles), unroll=1):
            first_key = first_key_in_page(arguments, run.first_tile + number * step)
            _copy_tile(config, arguments, smem, stage, shfl(pages, number - first), first_key)
            stage = stage.advance(1, config.stages)
    return _Rings(stage, rings.header.advance(1, HEADERS))


def _announce(config: HopperConfig, smem: Any, state: PipelineState, run: Run) -> None:
    barrier, header, row = 8 * (config.stages + state.index), smem.headers + state.index * config.header_bytes, lane() - run.first_lane
    mbarrier_wait(smem.empty + barrier, state.phase ^ 1)
    store(header, run.tiles, run.first_tile, run.first_row, run.rows, when=lane() == 0)
    store(header + 16 + 8 * row, run.start, run.length, when=in_range(row, run.rows))
    mbarrier_arrive(smem.full + barrier)


@cute.jit
def _copy_tile(config: HopperConfig, arguments: HopperArguments, smem: Any, stage: PipelineState, page: Int32, first_key: Int32) -> None:
    """TMA reads nothing outside its tensor, so a page that does not exist needs no care here."""
    keys, full = arguments.problem.keys, smem.full + 8 * stage.index
    mbarrier_wait(smem.empty + 8 * stage.index, stage.phase ^ 1)
    if const_expr(config.in_flight < config.stages):
        earlier = stage.advance(config.stages - config.in_flight, config.stages)
        mbarrier_wait(smem.full + 8 * earlier.index, earlier.phase ^ 1)
    exists, scaled = in_range(page, keys.pages), keys.scales != 0
    page, policy = where(exists, page, keys.pages), l2_policy(arguments.read_once != 0)
    if elect_one():
        store(smem.present + 4 * stage.index, where(exists, keys.page_size - first_key, 0))
        mbarrier_arrive_expect_tx(full, TILE * config.key_bytes + where(scaled, TILE * 4, 0))
        for byte in cutlass.range_constexpr(0, config.key_bytes, SWIZZLE):
            target = smem.keys + (stage.index * config.key_bytes + byte) * TILE
            cp_async_bulk_tensor(target, arguments.key_map, [byte, first_key, page], full, policy)
        cp_async_bulk_tensor(smem.scales + stage.index * (TILE * 4), arguments.scale_map, [first_key, page], full, policy, when=scaled)
