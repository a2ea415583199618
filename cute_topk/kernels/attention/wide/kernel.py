"""The wide kernel: attention on wgmma for 16-bit MLA, with 64 heads on M.

    acc_s [64 heads, 32 rows]   = Q (in registers) @ K^T
    acc_o [64 heads, 512]      += P @ V

Four warpgroups pass tiles round a ring of stages (pipeline.py): one gathers, one scores, and two add up 256 value channels each.
In the last three, lane l of warp w has the heads 16 w + l / 4 and 16 w + l / 4 + 8.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute, range_constexpr

from ...common.lse import LOWEST, load_sink
from ...common.paging import head_address, row_address
from ...formats import KINDS
from ...primitives.arithmetic import divide, exp2, fabs, fma, fmax, mul_rn, where
from ...primitives.asm import pin
from ...primitives.cluster import mbarrier_arrive
from ...primitives.convert import pack_pairs
from ...primitives.memory import cp_async_commit, cp_async_wait, cp_async_zfill, load, load_words, store
from ...primitives.mma import (
    fence_proxy_async,
    ldmatrix,
    scale_rows,
    smem_descriptor,
    stmatrix,
    wgmma,
    wgmma_commit,
    wgmma_fence,
    wgmma_wait,
)
from ...primitives.threads import ballot, bar_sync, lane, pdl_trigger, pdl_wait, setmaxnreg, shfl, sync_block, thread, vote_any
from ..arguments import Arguments, Source
from ..positions import Entries, count_tiles, find_entries, is_present, load_index, load_place
from ..softmax import LARGE_LOGIT, LogitScale, apply_softcap, logit_scale, output_scale, reduce_quad, store_lse, store_max
from . import pipeline
from .config import CHUNK, CHUNK_BYTES, Q_STEP_BYTES, STAGE_HEADER, STEP, TILE, VALUE_DIM, WideConfig
from .epilogue import CHANNELS, apply_gate, find_smem_o, merge_splits, store_o_to_smem, store_output
from .pipeline import EMPTY, FULL, P_FULL, PipelineState, WorkTile, acc_scales_at, advance, p_at, rows_at, stage_header, swizzled

REGISTERS_AT_LAUNCH = 128
# They add up to all 512 that a lane has. ptxas keeps wgmma's operands above the first 24 and reserves 2 more, so 128 of `acc_o` take 160.
GATHER_REGISTERS, SCORE_REGISTERS, VALUE_REGISTERS = 24, 168, 160

GATHER_WARPS = 4  # no more than the ring has stages, or a warp could mistake an earlier lap's EMPTY for the one it waits for
SCORE_SYNC = 1  # the score warps' named barrier
MAX_P_SUM = 2.0**14  # `row_max` moves only when a lane's P adds up to more than this, which float16 holds
LEAD_STEPS = 10  # wgmmas still to issue when the previous tile's P is released: the time that the value warps take to start
STEPS_PER_CHUNK = CHUNK // STEP
MAX_N = 128  # channels in one wgmma: ptxas refuses 256 in a kernel that is launched with 128 registers

Query = list[list[Int32]]  # the A operand of each step


@cute.jit
def attend_wide(config: WideConfig, arguments: Arguments) -> None:
    """Set up the barriers, and give each warpgroup its role and its registers."""
    if thread() == 0:
        pipeline.init_barriers(config)
    warp = shfl(thread() >> 5, 0)  # tells the compiler that the value is warp-uniform
    sync_block()
    pdl_wait()
    pdl_trigger()
    if warp < 4:
        setmaxnreg(GATHER_REGISTERS, REGISTERS_AT_LAUNCH)
        gather(config, arguments, warp)
    elif warp < 8:
        setmaxnreg(SCORE_REGISTERS, REGISTERS_AT_LAUNCH)
        score(config, arguments, warp & 3)
    else:
        setmaxnreg(VALUE_REGISTERS, REGISTERS_AT_LAUNCH)
        accumulate(config, arguments, warp & 3, (warp >> 2) & 1)


# The gather warps


class Cursor(NamedTuple):
    """The next stage that a gather warp fills."""

    state: PipelineState
    offset: Int32  # its distance from the start of the current run of stages: the q stages, or one source's tiles


@cute.jit
def gather(config: WideConfig, arguments: Arguments, warp: Int32) -> None:
    """Fill every fourth stage of the ring. Lane l finds the address of the stage's row l.

    A warp has four tiles' time for each of its stages, so it can afford to wait for an index, then for a page, and then for the rows.
    """
    cursor = Cursor(pipeline.initial_state()._replace(stage=warp), warp)
    for wave in range(pipeline.count_work_tiles(config, arguments)):
        work = pipeline.find_work_tile(config, arguments, wave)
        cursor = gather_query(config, arguments, work, cursor)
        cursor = gather_source(config, arguments.first, config.key_splits[0], work.token, cursor)
        if const_expr(config.sources > 1):
            cursor = gather_source(config, arguments.second, config.key_splits[1], work.token, cursor)
    if cursor.offset < 2:  # the q stages for the last work tile's output
        pipeline.wait(config, cursor.state, EMPTY)
        commit_stage(config, cursor.state, Int32(0))


def tiles_per_block(config: WideConfig, entries: Entries) -> Int32:
    """Count the block's tiles in a source, rounded up so that the rings of a cluster stay alike.

    The shuffle lets the cursor live in uniform registers.
    """
    splits, _ = pipeline.kv_split(config)
    return shfl(divide(count_tiles(entries, TILE) + splits - 1, splits), 0)


def advance_cursor(cursor: Cursor) -> Cursor:
    return Cursor(advance(cursor.state, GATHER_WARPS), cursor.offset + GATHER_WARPS)


@cute.jit
def gather_query(config: WideConfig, arguments: Arguments, work: WorkTile, cursor: Cursor) -> Cursor:
    """If one of the two q stages is this warp's, fill it with 32 heads and the number of tiles that follow."""
    if cursor.offset < 2:
        head = work.first_head + cursor.offset * TILE + lane()
        present = ballot(head < arguments.heads)
        pipeline.wait(config, cursor.state, EMPTY)
        copy = functools.partial(copy_query, config, arguments, cursor.state, work.token, head, present)
        if arguments.query_split == config.dim:  # the usual splits get code without predicates, which make a prefill 4% slower
            copy(config.dim)
        elif const_expr(config.dim > VALUE_DIM) and arguments.query_split == VALUE_DIM:
            copy(VALUE_DIM)
        else:
            copy(arguments.query_split)
        tiles = tiles_per_block(config, find_entries(arguments.first, work.token))
        if const_expr(config.sources > 1):
            tiles += tiles_per_block(config, find_entries(arguments.second, work.token))
        commit_stage(config, cursor.state, tiles)
        cursor = advance_cursor(cursor)
    return Cursor(cursor.state, cursor.offset - 2)


def copy_query(
    config: WideConfig, arguments: Arguments, state: PipelineState, token: Int32, head: Int32, present: Int32, split: Any
) -> None:
    """Copy 32 heads from the query's one or two tensors. A `split` that is not known at compile time is less than `dim`."""
    copy_rows(config, state, head_address(arguments.query, token, head), present, 0, split)
    if not isinstance(split, int) or split < config.dim:
        copy_rows(config, state, head_address(arguments.query_rest, token, head), present, split, config.dim)


@cute.jit
def gather_source(config: WideConfig, source: Source, key_split: int, token: Int32, cursor: Cursor) -> Cursor:
    """Copy this warp's share of the block's tiles of one source."""
    entries = find_entries(source, token)
    tiles = tiles_per_block(config, entries)
    splits, split = pipeline.kv_split(config)
    while cursor.offset < tiles:
        entry = (cursor.offset * splits + split) * TILE + lane()
        place = load_place(entries, entry, load_index(entries, entry))
        present = ballot(is_present(entries, place))
        address = row_address(source.keys, place)
        pipeline.wait(config, cursor.state, EMPTY)
        copy_rows(config, cursor.state, address, present, 0, key_split)
        if const_expr(key_split < config.dim):
            copy_rows(config, cursor.state, row_address(source.key_rest, place), present, key_split, config.dim)
        commit_stage(config, cursor.state, present)
        cursor = advance_cursor(cursor)
    return Cursor(cursor.state, cursor.offset - tiles)


@cute.jit
def copy_rows(config: WideConfig, state: PipelineState, address: Int64, present: Int32, start: Any, end: Any) -> None:
    """Start copying the channels from `start` to `end` of 32 rows into a stage: four rows at a time, eight lanes to a row.

    `address` is that of channel `start`. Absent rows become zeros, because a weight of zero would not cancel a stale NaN.
    """
    for first in cutlass.range(0, TILE, 4, unroll=1):
        row = first + (lane() >> 3)
        source = shfl(address, row) + Int64((lane() & 7) * 16 - start * 2)
        copy_chunks(config, swizzled(rows_at(config, state), row, lane()), source, (present >> row) & 1 != 0, start, end)


def copy_chunks(config: WideConfig, target: Int32, source: Int64, present: Boolean, start: Any, end: Any) -> None:
    """Copy the lane's eight channels of each chunk of one row. Bounds that are known at compile time cost no predicate."""
    for chunk in range(config.chunks):
        first = chunk * CHUNK
        if (isinstance(start, int) and first + CHUNK <= start) or (isinstance(end, int) and first >= end):
            continue
        tests = [] if isinstance(start, int) and first >= start else [first + (lane() & 7) * 8 >= start]
        tests += [] if isinstance(end, int) and first + CHUNK <= end else [first + (lane() & 7) * 8 < end]
        cp_async_zfill(
            target + chunk * CHUNK_BYTES, source + first * 2, present, when=functools.reduce(operator.and_, tests) if tests else None
        )


def commit_stage(config: WideConfig, state: PipelineState, info: Int32) -> None:
    """Write the header's `info`, wait for the copies, and arrive at FULL. The fence lets wgmma read what they wrote."""
    header = stage_header(config, state)
    store(header + STAGE_HEADER.info, info, when=lane() == 0)
    cp_async_commit()
    cp_async_wait()
    fence_proxy_async()
    mbarrier_arrive(header + FULL)


# The score warps


class Softmax(NamedTuple):
    """The online softmax of a lane's two heads."""

    row_max: list[Float32]
    row_sum: list[Float32]  # over the lane's own cache rows


@cute.jit
def score(config: WideConfig, arguments: Arguments, warp: Int32) -> None:
    """Turn each tile into P.

    A warp stalls at a wgmma until the tensor cores take it, so it cannot overlap its own products with its softmax. The value warps
    fill that gap instead: a tile's P is held back until the next tile's Q @ K^T is nearly done.
    """
    scale = logit_scale(arguments)
    wants_max = arguments.max.address != 0
    q_stages = pipeline.initial_state()
    pipeline.wait_q_stages(config, q_stages, FULL)
    for wave in range(pipeline.count_work_tiles(config, arguments)):
        tiles = shfl(load(stage_header(config, q_stages) + STAGE_HEADER.info), 0)
        query = load_query(config, q_stages, warp)
        pipeline.arrive(config, q_stages, P_FULL)
        previous = advance(q_stages)  # the last stage so far, which at first is the second q stage
        softmax = Softmax([Float32(LOWEST)] * 2, [Float32(0)] * 2)
        store(lane_max_at(config, q_stages), LOWEST, LOWEST, when=wants_max)
        if tiles > 0:
            pipeline.arrive(config, previous, P_FULL)
            pipeline.wait(config, advance(previous), FULL)
        for tile in range(tiles):
            softmax = score_tile(config, scale, wants_max, query, softmax, previous, tile > 0, warp)
            previous = advance(previous)
        pipeline.arrive(config, previous, P_FULL)
        q_stages = advance(previous)
        pipeline.wait_q_stages(config, q_stages, FULL)
        finish_softmax(config, arguments, wave, softmax, q_stages, warp)
    pipeline.arrive(config, q_stages, P_FULL)
    pipeline.arrive(config, advance(q_stages), P_FULL)


def load_query(config: WideConfig, q_stages: PipelineState, warp: Int32) -> Query:
    """Move the warp's heads out of the q stages: into registers, and the rest into `q_rest` as 8 x 8 core matrices."""
    rows = pipeline.q_stage_at(config, q_stages, warp >> 1)
    head = (warp & 1) * 16 + (lane() & 15)

    def load_step(step: int) -> list[Int32]:
        chunk, within = divmod(step, STEPS_PER_CHUNK)
        return ldmatrix(swizzled(rows, head, 2 * within + (lane() >> 4)) + chunk * CHUNK_BYTES)

    q_rest = q_stages.smem + config.offsets.q_rest + warp * 512 + (lane() & 8) * 32 + (lane() >> 4) * 128 + (lane() & 7) * 16
    bar_sync(SCORE_SYNC, 128)  # every warp's wgmmas on the previous query have ended
    for step in range(config.q_register_steps, config.steps):
        stmatrix(q_rest + (step - config.q_register_steps) * Q_STEP_BYTES, *load_step(step))
    fence_proxy_async()
    query = [load_step(step) for step in range(config.q_register_steps)]
    bar_sync(SCORE_SYNC, 128)
    return query


def score_tile(
    config: WideConfig,
    scale: LogitScale,
    wants_max: Boolean,
    query: Query,
    softmax: Softmax,
    previous: PipelineState,
    holds_p: Boolean,
    warp: Int32,
) -> Softmax:
    """Score the tile after `previous`, which is known to be full. The wait for the next stage overlaps the last wgmmas."""
    state = advance(previous)
    acc_s = start_qk_gemm(config, query, state, previous, holds_p)
    present = load(stage_header(config, state) + STAGE_HEADER.info)
    pipeline.wait(config, advance(state), FULL)
    wgmma_wait()
    return online_softmax(config, scale, wants_max, softmax, pin(acc_s), present, state, warp)


def start_qk_gemm(config: WideConfig, query: Query, state: PipelineState, previous: PipelineState, holds_p: Boolean) -> list[Float32]:
    """Issue Q @ K^T, and near its end release the previous tile's P if `holds_p`.

    Lane l's `acc_s[4 j + 2 m + i]` belongs to its head m and the tile's row 8 j + 2 (l % 4) + i.
    """
    keys = smem_descriptor(rows_at(config, state), 16, 1024, swizzle=128)
    q_rest = smem_descriptor(state.smem + config.offsets.q_rest, 128, 256)
    acc_s: list[Float32] = []
    wgmma_fence()
    for step in reversed(range(config.steps)):
        if step == LEAD_STEPS - 1:
            pipeline.arrive(config, previous, P_FULL, when=holds_p)
        chunk, within = divmod(step, STEPS_PER_CHUNK)
        a = query[step] if step < len(query) else q_rest + (step - len(query)) * Q_STEP_BYTES // 16
        acc_s = wgmma(KINDS[config.dtype], acc_s or TILE, a, keys + (chunk * CHUNK_BYTES + within * STEP * 2) // 16)
    wgmma_commit()
    return acc_s


@cute.jit
def online_softmax(
    config: WideConfig,
    scale: LogitScale,
    wants_max: Boolean,
    softmax: Softmax,
    acc_s: list[Float32],
    present: Int32,
    state: PipelineState,
    warp: Int32,
) -> Softmax:
    """Write a tile's P against the old `row_max`, without taking a maximum, and redo it in full if that was wrong.

    It is right for most tiles: every row present, no softcap, a small `row_max` and no logit far above it. A tile that is redone
    raises `row_max` to a true maximum. With split KV all are redone for `out_max`; otherwise the others' maxima go to `lane_max`.
    """
    exponents = [fma(s, scale.outer, -softmax.row_max[i >> 1 & 1]) for i, s in enumerate(acc_s)]
    p_sum = store_p(config, exponents, [Float32(1)] * 2, state, warp)
    large = fmax(*map(fabs, softmax.row_max)) > LARGE_LOGIT
    wrong = scale.has_softcap | large | (present != -1) | (fmax(*p_sum) > MAX_P_SUM)
    if vote_any(wrong | wants_max):  # so that the usual tile takes one branch
        if vote_any(wrong) | config.split_kv:
            if scale.has_softcap:
                acc_s = apply_softcap(scale, acc_s)
            softmax, p_sum = full_softmax(config, softmax, acc_s, scale.outer, present, state, warp)
        else:
            raise_lane_max(lane_max_at(config, state), [s * scale.outer for s in acc_s])
    return Softmax(softmax.row_max, [softmax.row_sum[0] + p_sum[0], softmax.row_sum[1] + p_sum[1]])


def lane_max_at(config: WideConfig, state: PipelineState) -> Int32:
    return state.smem + config.offsets.lane_max + (thread() & 127) * 8


def raise_lane_max(address: Int32, logits: list[Float32]) -> None:
    old = load_words(address, 2, Float32)
    store(address, *(functools.reduce(fmax, of_head(logits, m), old[m]) for m in (0, 1)))


@cute.jit
def store_max_if_wanted(arguments: Arguments, lane_max: Int32, row_max: list[Float32], token: Int32, heads: list[Int32]) -> None:
    if arguments.max.address != 0:
        own = load_words(lane_max, 2, Float32)
        for m in range_constexpr(2):
            true_max = fmax(row_max[m], reduce_quad(own[m], fmax))
            store_max(arguments, token, heads[m], true_max, (heads[m] < arguments.heads) & (lane() & 3 == 0))


def of_head(values: list[Float32], m: int) -> list[Float32]:
    return [value for i, value in enumerate(values) if i >> 1 & 1 == m]


def full_softmax(
    config: WideConfig, softmax: Softmax, acc_s: list[Float32], scale: Float32, present: Int32, state: PipelineState, warp: Int32
) -> tuple[Softmax, list[Float32]]:
    """Mask the absent rows, raise `row_max` and write P again. Returns the rescaled softmax, and the sums of P still to be added."""
    lane_present = present >> 2 * (lane() & 3)
    logits = [where(lane_present & 1 << (i // 4 * 8 + i % 2) != 0, mul_rn(s, scale), -math.inf) for i, s in enumerate(pin(acc_s))]
    row_max = [reduce_quad(functools.reduce(fmax, of_head(logits, m), softmax.row_max[m]), fmax) for m in (0, 1)]
    acc_scales = [exp2(softmax.row_max[m] - row_max[m]) for m in (0, 1)]
    p_sum = store_p(config, [logit - row_max[i >> 1 & 1] for i, logit in enumerate(logits)], acc_scales, state, warp)
    return Softmax(row_max, [softmax.row_sum[m] * acc_scales[m] for m in (0, 1)]), p_sum


def store_p(config: WideConfig, exponents: list[Float32], acc_scales: list[Float32], state: PipelineState, warp: Int32) -> list[Float32]:
    """Write P = 2^exponents to the stage as 8 x 8 core matrices, and `acc_scales` to its header. Returns the lane's sum for each head."""
    store(acc_scales_at(config, state, warp), *acc_scales)
    p = [[exp2(exponent) for exponent in of_head(exponents, m)] for m in (0, 1)]
    for m, head in enumerate(p):
        pairs = pack_pairs(KINDS[config.dtype], head)
        stmatrix(p_at(config, state) + (2 * warp + m) * 512 + lane() * 16, *pairs)
    return [functools.reduce(operator.add, head) for head in p]


def finish_softmax(config: WideConfig, arguments: Arguments, wave: Int32, softmax: Softmax, q_stages: PipelineState, warp: Int32) -> None:
    """Leave each head's output scale in the header of the first of the next q stages, and write its lse.

    With split KV, `row_max` goes in the second header, and the sink and the lse are left to the merge.
    """
    work = pipeline.find_work_tile(config, arguments, wave)
    heads = [work.first_head + 16 * warp + (lane() >> 2) + 8 * m for m in (0, 1)]
    row_max = softmax.row_max
    row_sum = [reduce_quad(lane_sum, operator.add) for lane_sum in softmax.row_sum]
    if config.split_kv:
        sinks = [Float32(-math.inf)] * 2
        store(acc_scales_at(config, advance(q_stages), warp), *row_max)
    else:
        sinks = [load_sink(arguments.sink, head, head < arguments.heads) for head in heads]
        for m, head in enumerate(heads):
            store_lse(arguments, work.token, head, row_max[m], row_sum[m], (head < arguments.heads) & (lane() & 3 == 0))
        store_max_if_wanted(arguments, lane_max_at(config, q_stages), row_max, work.token, heads)
    store(acc_scales_at(config, q_stages, warp), *(output_scale(row_max[m], row_sum[m], sinks[m]) for m in (0, 1)))


# The value warps


@cute.jit
def accumulate(config: WideConfig, arguments: Arguments, warp: Int32, half: Int32) -> None:
    """Add up P @ V over each work tile for one half of the value channels, and write the output."""
    state = pipeline.initial_state()
    pipeline.wait_q_stages(config, state, P_FULL)
    for wave in range(pipeline.count_work_tiles(config, arguments)):
        tiles = shfl(load(stage_header(config, state) + STAGE_HEADER.info), 0)
        pipeline.arrive(config, state, EMPTY)
        pipeline.arrive(config, advance(state), EMPTY)
        state = advance(state, 2)
        acc_o = [Float32(0)] * (CHANNELS // 2)
        for _ in range(tiles):
            acc_o = pv_gemm(config, acc_o, state, warp, half)
            state = advance(state)
        pipeline.wait_q_stages(config, state, P_FULL)
        output_scales = load_words(acc_scales_at(config, state, warp), 2, Float32)
        work = pipeline.find_work_tile(config, arguments, wave)
        smem_o = find_smem_o(config, state, warp, half)
        acc_o = apply_gate(config, arguments, work, acc_o, smem_o, warp, half)
        store_o_to_smem(config, scale_rows(acc_o, output_scales), smem_o)
        if const_expr(config.split_kv):
            merge_splits(config, arguments, work, smem_o, state, warp, half)
        else:
            store_output(arguments, work, smem_o, warp, half)


@cute.jit
def rescale_o(acc_o: list[Float32], acc_scales: list[Float32]) -> list[Float32]:
    if vote_any((acc_scales[0] != 1.0) | (acc_scales[1] != 1.0)):
        acc_o = scale_rows(acc_o, acc_scales)
    return acc_o


def pv_gemm(config: WideConfig, acc_o: list[Float32], state: PipelineState, warp: Int32, half: Int32) -> list[Float32]:
    """Wait for a tile's P, rescale `acc_o` if `row_max` has moved, add P @ V to it, and release the stage."""
    p = smem_descriptor(p_at(config, state), 128, 512)
    values = smem_descriptor(rows_at(config, state) + half * (CHANNELS // CHUNK * CHUNK_BYTES), CHUNK_BYTES, 1024, swizzle=128)
    pipeline.wait(config, state, P_FULL)
    acc_scales = load_words(acc_scales_at(config, state, warp), 2, Float32)
    fence_proxy_async()  # on behalf of the score warps, which have no time to spare
    acc_o = rescale_o(acc_o, acc_scales)
    parts = [acc_o[first : first + MAX_N // 2] for first in range(0, len(acc_o), MAX_N // 2)]
    wgmma_fence()
    for step in range(TILE // STEP):
        for i, part in enumerate(parts):
            b = values + (i * MAX_N // CHUNK * CHUNK_BYTES + step * STEP * CHUNK * 2) // 16
            parts[i] = wgmma(KINDS[config.dtype], part, p + step * 256 // 16, b, transposed=True)
    wgmma_commit()
    wgmma_wait()
    pipeline.arrive(config, state, EMPTY)
    return pin([value for part in parts for value in part])
