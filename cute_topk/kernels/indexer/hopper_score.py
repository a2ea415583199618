"""The scoring warpgroups of the Hopper kernel: load a run's query, then turn each tile into scores.

In wgmma's result, lane 4 g + t holds keys g and g + 8 of its warp's 16, and columns 2 t and 2 t + 1 of every eight. The query's columns
are ordered so that lane t gets the t-th quarter of the (row, head) pairs, in order. From four rows on, a lane therefore has all the
heads of its rows, keeps their weights in registers, and sums them without a shuffle.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ..common.paging import head_address
from ..common.pipeline import PipelineState
from ..common.vectors import group_amax, scale_by_power_of_two
from ..primitives.arithmetic import divide, fma, in_range, to_u64, where
from ..primitives.asm import pin
from ..primitives.cluster import mbarrier_arrive, mbarrier_wait
from ..primitives.convert import narrow_to_e4m3, unpack
from ..primitives.memory import cp_async_commit, cp_async_wait, cp_async_zfill, load, load_if, load_words, load_words_if, store
from ..primitives.mma import fence_proxy_async, smem_descriptor, wgmma, wgmma_commit, wgmma_fence, wgmma_wait
from ..primitives.threads import bar_sync, lane, shfl, shfl_xor, thread
from .arguments import TILE, HopperArguments, Problem
from .config import HEADERS, PASS_COLUMNS, SWIZZLE, WARPGROUP, HopperConfig
from .operands import finish_score, first_column, load_weight, relu
from .schedule import is_lone

PASS_PAIRS = PASS_COLUMNS // 4  # that a lane meets in one product
STEP_BYTES = 32  # the K of wgmma


class _Header(NamedTuple):
    tiles: Int32
    first_tile: Int32
    first_row: Int32  # of the warpgroup
    rows: Int32  # from there to the run's end; it may be negative


class _Target(NamedTuple):
    """Where the scores of one of a lane's rows go."""

    address: Int64  # of the row's first score
    start: Int32
    length: Int32


@cute.jit
def score(config: HopperConfig, arguments: HopperArguments, smem: Any, warpgroup: Int32, own_warp: Int32) -> None:
    """`turn` counts the tiles up to the warpgroup's next, and carries on from one run into the following."""
    reader, turn = (warpgroup, Int32(0)) if const_expr(config.own_rows) else (Int32(0), warpgroup)
    stage, header_state = PipelineState(turn, Int32(0)), PipelineState(Int32(0), Int32(0))
    problem, lone = arguments.problem, is_lone(config, arguments)
    tile_step = where(lone, arguments.schedule.blocks.value, 1)
    if lone:  # its rows are known without the header
        _load_query(config, problem, smem, _Header(Int32(0), Int32(0), Int32(0), problem.bounds.rows), reader)
    header = _read_header(config, smem, header_state, reader)
    while header.tiles > 0:
        targets = _read_targets(config, problem, smem, header_state, header, reader)
        if header.rows > 0:
            if ~lone:
                _load_query(config, problem, smem, header, reader)
            turn, stage = _score_run(config, problem, smem, header, targets, tile_step, reader, own_warp, turn, stage)
        elif const_expr(config.own_rows):
            for _ in cutlass.range(header.tiles, unroll=1):
                mbarrier_wait(smem.full + 8 * stage.index, stage.phase)
                _release(smem, stage.index)
                stage = stage.advance(1, config.stages)
        header_state = header_state.advance(1, HEADERS)
        header = _read_header(config, smem, header_state, reader)


def _release(smem: Any, barrier: Int32) -> None:
    """Every lane arrives for itself. racecheck cannot follow an arrival that one lane makes for its warp."""
    mbarrier_arrive(smem.empty + 8 * barrier)


def _read_header(config: HopperConfig, smem: Any, state: PipelineState, reader: Int32) -> _Header:
    mbarrier_wait(smem.full + 8 * (config.stages + state.index), state.phase)
    tiles, first_tile, first_row, rows = load_words(smem.headers + state.index * config.header_bytes, 4)
    return _Header(shfl(tiles, 0), first_tile, first_row + reader * config.rows, shfl(rows, 0) - reader * config.rows)


def _read_targets(config: HopperConfig, problem: Problem, smem: Any, state: PipelineState, header: _Header, reader: Int32) -> list[_Target]:
    """One for each of the lane's rows. It then releases the header."""
    bounds, targets = smem.headers + state.index * config.header_bytes + 16 + reader * (8 * config.rows), []
    for row in (((lane() & 3) * config.rows >> 2) + number for number in range(max(config.rows // 4, 1))):
        start, length = load_words_if(row < header.rows, bounds + 8 * row, 2)
        targets.append(_Target(first_column(problem, header.first_row + row, start), start, length))
    _release(smem, config.stages + state.index)
    return targets


# The query


def _query_at(config: HopperConfig, smem: Any, reader: Int32) -> Int32:
    return smem.query + reader * (config.columns * config.key_bytes)


def _load_query(config: HopperConfig, problem: Problem, smem: Any, header: _Header, reader: Int32) -> None:
    """Put the run's query and weights in shared memory, with the warpgroups that share them."""
    threads = WARPGROUP * config.warpgroups // config.readers
    own, floats = thread() - WARPGROUP * (1 + reader), reader * (4 * config.columns)
    pairs = [first + own for first in range(0, config.columns, threads)]
    bar_sync(1 + reader, threads)  # all products with the query before have ended
    _copy_query(config, problem, smem, header, reader, own, threads)
    weights = [load_weight(problem, *_row_and_head(config, problem, header, pair)) for pair in pairs]
    for pair, weight in zip(pairs, weights, strict=True):
        store(smem.weights + floats + 4 * pair, weight, when=pair < config.columns)
    cp_async_commit()
    cp_async_wait()
    fence_proxy_async()
    bar_sync(1 + reader, threads)


def _lane_weights(config: HopperConfig, smem: Any, reader: Int32) -> list[Float32]:
    """The weights of the lane's pairs, times their query's scale if the kernel quantised it."""

    def own_quarter(table: Int32) -> list[Float32]:
        first = table + (4 * reader + (lane() & 3)) * config.columns
        return [value for skip in range(0, config.columns, 16) for value in load_words(first + skip, 4, Float32)]

    if config.query_kind == config.key_kind:
        return own_quarter(smem.weights)
    return [weight * scale for weight, scale in zip(own_quarter(smem.weights), own_quarter(smem.query_scales), strict=True)]


def _row_and_head(config: HopperConfig, problem: Problem, header: _Header, pair: Int32) -> tuple[Int32, Int32, Boolean]:
    """And whether the pair exists."""
    row, head = divide(pair, config.heads), pair & config.heads - 1
    return header.first_row + row, head, (row < header.rows) & (head < problem.heads)


@cute.jit
def _copy_query(config: HopperConfig, problem: Problem, smem: Any, header: _Header, reader: Int32, own: Int32, threads: int) -> None:
    for number in cutlass.range(own, config.columns * config.key_bytes // 16, threads, unroll=4):
        _copy_vector(config, problem, smem, header, reader, number)


def _copy_vector(config: HopperConfig, problem: Problem, smem: Any, header: _Header, reader: Int32, number: Int32) -> None:
    """Fill 16 bytes of one column. A pair that does not exist gets zeros."""
    vectors, quarter = config.key_bytes // 16, config.columns // 4
    pair, vector = divide(number, vectors), number & vectors - 1
    row, head, exists = _row_and_head(config, problem, header, pair)
    within = pair & quarter - 1
    column = (within >> 1) * 8 + divide(pair, quarter) * 2 + (within & 1)
    target = _query_at(config, smem, reader) + ((vector >> 3) * config.columns + column) * SWIZZLE + ((vector ^ column) & 7) * 16
    source = head_address(problem.query, row, head)
    if config.query_kind == config.key_kind:
        cp_async_zfill(target, source + to_u64(vector * 16), exists)
        return
    words = [word for skip in (0, 16) for word in load_words_if(exists, source + to_u64(vector * 32 + skip), 4)]
    values = [value for word in words for value in unpack(config.query_kind, word)]
    values, scale = scale_by_power_of_two(values, group_amax(values, vectors))
    store(target, *(narrow_to_e4m3(values[first : first + 4]) for first in range(0, 16, 4)))
    store(smem.query_scales + 4 * (reader * config.columns + pair), scale, when=vector == 0)


# The tiles


@cute.jit
def _score_run(
    config: HopperConfig,
    problem: Problem,
    smem: Any,
    header: _Header,
    targets: list[_Target],
    tile_step: Int32,
    reader: Int32,
    own_warp: Int32,
    turn: Int32,
    stage: PipelineState,
) -> tuple[Int32, PipelineState]:
    step, key = config.warpgroups // config.readers, own_warp * 16 + (lane() >> 2)
    weights = _lane_weights(config, smem, reader)
    for _ in cutlass.range(turn, header.tiles, step, unroll=1):  # a `while` would be unrolled seven times, and spill
        scores = _score_tile(config, problem, smem, stage, _query_at(config, smem, reader), weights, key)
        _store_scores(config, targets, scores, (header.first_tile + turn * tile_step) * TILE + key)
        turn, stage = turn + step, stage.advance(step, config.stages)
    return turn - header.tiles, stage


def _score_tile(
    config: HopperConfig, problem: Problem, smem: Any, stage: PipelineState, query: Int32, weights: list[Float32], key: Int32
) -> list[list[Float32]]:
    """The scores of `key` and `key + 8` for each of the lane's rows, over the heads that the lane has."""
    mbarrier_wait(smem.full + 8 * stage.index, stage.phase)
    present = load(smem.present + 4 * stage.index)
    scales = [load_if(problem.keys.scales != 0, smem.scales + (stage.index * TILE + key + skip) * 4, 1.0, Float32) for skip in (0, 8)]
    totals: dict[int, list[Float32]] = {}
    for first in range(0, len(weights), PASS_PAIRS):
        dots = _multiply(config, smem.keys + stage.index * (TILE * config.key_bytes), query + 4 * first * SWIZZLE)
        if first + PASS_PAIRS >= len(weights):
            _release(smem, stage.index)
        for number, weight in enumerate(weights[first : first + PASS_PAIRS]):  # one chain of additions a key is faster than two
            terms = [relu(problem, dots[4 * (number // 2) + 2 * half + number % 2]) for half in (0, 1)]
            row = (first + number) // config.heads
            totals[row] = [fma(term, weight, totals[row][half]) if row in totals else term * weight for half, term in enumerate(terms)]
        totals = {row: pin(own) for row, own in totals.items()}  # or ptxas sinks these sums between the next pass's products
    return [[finish_score(total, scales[half], key + 8 * half < present) for half, total in enumerate(own)] for own in totals.values()]


def _multiply(config: HopperConfig, keys: Int32, query: Int32) -> list[Float32]:
    a, b = (smem_descriptor(address, 16, 8 * SWIZZLE, swizzle=SWIZZLE) for address in (keys, query))
    dots: list[Float32] = []
    columns = min(config.columns, PASS_COLUMNS)
    wgmma_fence()
    for panel, byte in (divmod(byte, SWIZZLE) for byte in range(0, config.key_bytes, STEP_BYTES)):
        offsets = [(panel * rows * SWIZZLE + byte) // 16 for rows in (TILE, config.columns)]
        dots = wgmma(config.key_kind, dots or columns, a + offsets[0], b + offsets[1])
    wgmma_commit()
    wgmma_wait()
    return pin(dots)


def _store_scores(config: HopperConfig, targets: list[_Target], scores: list[list[Float32]], key: Int32) -> None:
    """With fewer than four rows, neighbouring lanes share one. The even lane then ends with the first key, and the odd with the second."""
    writes = Boolean(True)
    if config.rows < 4:
        (first, second), odd = scores[0], lane() & 1 != 0
        total = where(odd, second, first) + shfl_xor(where(odd, first, second), 1)
        if config.rows == 1:
            total, writes = total + shfl_xor(total, 2), lane() & 2 == 0
        scores, key = [[total]], key + 8 * (lane() & 1)
    for target, own in zip(targets, scores, strict=True):
        address = target.address + Int64(key - target.start) * 4
        for half, value in enumerate(own):
            store(address + 32 * half, value, when=writes & in_range(key - target.start + 8 * half, target.length))
