"""The score warps: they turn each tile's keys into P for the value warps, and keep `row_sum`.

Logits are in base 2. A head's `row_max` lives in shared memory. It is not the true maximum, only near enough that no P overflows f16,
so after the first tile it seldom moves and a tile costs one vote instead of a reduction per head.

The exponent of a packed row's power (see scales.py) is added to its logit as a *bias*. P then carries the size of the row's values,
and what remains of their scales, the ratios, fits f16. `row_sum` divides the power out again. An absent row's bias is -inf.

Beside a large logit that bias would be rounded away. So a block that meets one drops the tile's P, and goes on from that tile in a second
loop, in *exact mode*. There `row_max` is the true maximum and is subtracted first, and a second number, the head's *shift*, keeps P in
range. That takes two reductions a tile. A call that wants `out_max` runs in exact mode throughout. So does one with a softcap in a block
with many heads, whose usual loop would be half as long again with the code for it.

Lists of scores, logits and P are numbered like an accumulator (see qk.py): element i belongs to the thread's cache row `i >> 1 & 1`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add, or_
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from ...primitives.arithmetic import LOG2_E, exp2, fabs, fma, fmax, mul_rn, rcp, tanh, where
from ...primitives.asm import pin
from ...primitives.cluster import mbarrier_arrive, mbarrier_test, mbarrier_wait
from ...primitives.convert import pack_pairs
from ...primitives.memory import load, load_if, load_words, store
from ...primitives.mma import stmatrix
from ...primitives.threads import bar_red_or, bar_sync, lane, shfl_xor, sync_warp, thread
from ..arguments import Arguments
from ..softmax import LARGE_LOGIT
from .config import WARPGROUP, DecodeConfig
from .epilogue import merge_parts_if_last, merge_stats, normalises_before_merge, release_query
from .pipeline import (
    Q_READY,
    SCORE_SYNC,
    PipelineState,
    acc_scales_at,
    barrier_at,
    is_own_tile,
    is_part,
    kv_state,
    load_per_head,
    p_at,
    p_state,
    smem_at,
    wait_cluster_ready,
    wait_kv_full,
    warp_in_group,
)
from .qk import BFragments, SmemB, load_b_fragments, qk_gemm
from .scales import RowScales, lane_ratios, load_row_scales, store_ratios

HEADROOM = 6.0  # a new maximum gets P = 2^6, which leaves f16 20 octaves of normal numbers below it
MAX_EXPONENT = 14.0  # no P passes 2^14, so its product with a ratio below 2 fits f16


@cute.jit
def score(config: DecodeConfig, arguments: Arguments) -> None:
    """Run the score warps' main loop, and then their part of the merge.

    Exact mode ends in its own copy of that part. This puts it behind all the usual code, which matters because a launch brings only a
    kernel's first 64 KiB into the instruction caches.
    """
    row_sum = cute.make_rmem_tensor(2 * config.octets, Float32)  # for each of the thread's heads, over its own cache rows
    row_sum.fill(0.0)
    wait_cluster_ready(config)
    bar_sync(Q_READY, 3 * WARPGROUP)
    query = _load_query(config)
    if const_expr(config.releases_q_early):
        bar_sync(SCORE_SYNC, WARPGROUP)  # ends the reads; a releasing arrival would too, but takes a microsecond
        release_query(config)

    exact = (arguments.max.address != 0) | ((arguments.softcap > 0.0) & (not config.has_few_heads))
    tile, exact = _usual_loops(config, arguments.softcap, query, row_sum, exact)
    if pin([Int32(exact)])[0] == 0:  # a plain test would be inverted, and the branches swapped
        _finish(config, arguments, row_sum, tile, exact=False)
    else:
        _finish(config, arguments, row_sum, _exact_loops(config, arguments.softcap, query, row_sum, tile), exact=True)
    if config.shares and is_part(config, arguments):
        merge_parts_if_last(config, arguments)


@cute.jit
def _finish(config: DecodeConfig, arguments: Arguments, row_sum: Any, tile: Int32, exact: bool) -> None:
    """Add up each head's `row_sum` after the block's last tile, and merge it across the cluster."""
    head, head_sum, _ = _reduce_per_head(config, [row_sum[i] for i in range(2 * config.octets)], add)
    if const_expr(not config.releases_q_early):
        release_query(config)
    if normalises_before_merge(config) | exact:
        head_sum = _commit_final_scales(config, tile, head, head_sum)
    merge_stats(config, arguments, head, head_sum)


def _load_query(config: DecodeConfig) -> SmemB | BFragments:
    query = SmemB(smem_at(config.q_at), config.q_pitch, config.heads)
    return load_b_fragments(query, config.q_channels) if config.q_in_registers else query


def _usual_loops(config: DecodeConfig, softcap: Float32, query: Any, row_sum: Any, exact: Boolean) -> tuple[Int32, Boolean]:
    """Score tiles until none is left, or one needs exact mode. Returns the number of the next, and whether that happened."""
    tile, holds_p = Int32(0), Boolean(False)
    for view in config.views:
        own = _load_query(view) if view.source and len(config.queries) > 1 else query
        tile, holds_p, exact = _usual_loop(view, softcap, own, row_sum, tile, holds_p, exact)
    _commit_p(config, tile - 1, holds_p)
    return tile, exact


@cute.jit
def _usual_loop(
    config: DecodeConfig, softcap: Float32, query: Any, row_sum: Any, tile: Int32, holds_p: Boolean, exact: Boolean
) -> tuple[Int32, Boolean, Boolean]:
    """Score the view's tiles, from this one on. `holds_p` says that the previous tile's P has yet to be committed."""
    mask = wait_kv_full(config, tile)
    while is_own_tile(config, mask) & ~exact:
        exact = _score_tile(config, softcap, query, tile, mask, row_sum, holds_p, exact=False)
        holds_p = _should_hold_p(config, tile) & ~exact
        _commit_p(config, tile, ~(holds_p | exact))
        tile += Int32(~exact)
        mask = wait_kv_full(config, tile)
    return tile, holds_p, exact


def _exact_loops(config: DecodeConfig, softcap: Float32, query: Any, row_sum: Any, tile: Int32) -> Int32:
    """Score all tiles from this one on in exact mode, and return the block's number of tiles."""
    for view in config.views:
        tile = _exact_loop(view, softcap, _load_query(view) if len(config.queries) > 1 else query, row_sum, tile)
    return tile


@cute.jit
def _exact_loop(config: DecodeConfig, softcap: Float32, query: Any, row_sum: Any, tile: Int32) -> Int32:
    mask = wait_kv_full(config, tile)
    while is_own_tile(config, mask):
        _score_tile(config, softcap, query, tile, mask, row_sum, Boolean(False), exact=True)
        _commit_p(config, tile, Boolean(True))
        tile += 1
        mask = wait_kv_full(config, tile)
    return tile


def _score_tile(
    config: DecodeConfig,
    softcap: Float32,
    query: SmemB | BFragments,
    tile: Int32,
    mask: Int32,
    row_sum: Any,
    holds_p: Boolean,
    exact: bool,
) -> Boolean:
    """Write one tile's P stage and update `row_sum`. Returns whether the tile must be scored again in exact mode."""
    kv = kv_state(config, tile)
    state = p_state(tile)
    scales = [load_row_scales(config, kv, half) for half in (0, 1) if config.row.scale_group]
    ratios = lane_ratios(config, scales)
    acc_s = qk_gemm(config, kv, query, scales, after_last_issue=partial(_commit_p, config, tile - 1, holds_p))
    logit_scales = load_per_head(config, smem_at(config.logit_scales_at))
    if exact or config.has_few_heads:
        acc_s, logit_scales = _softcap_if_set(acc_s, logit_scales, softcap)
    present = [mask >> (lane() >> 2) & 1 << 8 * half != 0 for half in (0, 1)]
    biases = [where(present[half], scales[half].exponent if scales else 0.0, -math.inf) for half in (0, 1)]
    if exact:
        logits = [where(present[i >> 1 & 1], mul_rn(s, logit_scales[_head_of(i)]), -math.inf) for i, s in enumerate(acc_s)]
    else:
        logits = [fma(s, logit_scales[_head_of(i)], biases[i >> 1 & 1]) for i, s in enumerate(acc_s)]
        row_max = load_per_head(config, smem_at(config.offsets.row_max))

    _acquire_p_stage(config, state)
    store_ratios(config, state, ratios)
    if exact:
        exponents, moved, dropped = _exact_exponents(config, state, logits, biases, row_sum), Boolean(True), Boolean(False)
    else:
        exponents, moved, dropped = _exponents(config, state, logits, row_max, row_sum, tile == 0)
    store(smem_at(config.offsets.needs_rescale + state.stage * 4), Int32(moved & (tile > 0)), when=thread() == WARPGROUP)
    _store_p(config, state, [exp2(exponent) for exponent in exponents], scales, row_sum)
    sync_warp()
    return dropped


def _head_of(i: int) -> int:
    """Return which of the thread's heads an accumulator's element belongs to."""
    return i // 4 * 2 + i % 2


@cute.jit
def _softcap_if_set(acc_s: list[Float32], logit_scales: list[Float32], softcap: Float32) -> tuple[list[Float32], list[Float32]]:
    """With a softcap, replace the scores and their scales by ones whose products are the capped logits."""
    for _ in cutlass.range(pin([Int32(softcap > 0.0)])[0], unroll=1):  # an `if` would be predicated, and cost its time in every call
        cap = softcap * LOG2_E
        acc_s = [tanh(s * (logit_scales[_head_of(i)] * rcp(cap))) for i, s in enumerate(acc_s)]
        logit_scales = [cap] * len(logit_scales)
    return acc_s, logit_scales


# The P stages


def _acquire_p_stage(config: DecodeConfig, state: PipelineState) -> None:
    mbarrier_wait(barrier_at(config.offsets.p_empty, state), state.phase ^ 1)


def _commit_p(config: DecodeConfig, tile: Int32, when: Boolean) -> None:
    mbarrier_arrive(barrier_at(config.offsets.p_full, p_state(tile)), when=when & (lane() == 0))


def _should_hold_p(config: DecodeConfig, tile: Int32) -> Boolean:
    """Tell whether to commit this tile's P only when the next tile's K @ Q^T is nearly done. That tile must have landed already.

    Started at once, P @ V would compete with that product, and then leave the tensor cores idle during the softmax.
    """
    if config.has_few_heads:  # their products are too short for it to pay
        return Boolean(False)
    following = kv_state(config, tile + 1)
    return mbarrier_test(barrier_at(config.offsets.kv_full, following), following.phase)


def _store_p(config: DecodeConfig, state: PipelineState, p: list[Float32], scales: Sequence[RowScales], row_sum: Any) -> None:
    """Add P to `row_sum`, and store it once for each type among the values. Only narrow values take it with the rows' powers."""
    unbiased = [value * scales[i >> 1 & 1].inverse for i, value in enumerate(p)] if scales else p
    for i, value in enumerate(unbiased):
        row_sum[_head_of(i)] += value
    matrix = lane() >> 3
    target = p_at(config, state) + (2 * warp_in_group() + (matrix & 1)) * (config.heads * 16) + (lane() >> 4) * 128 + (lane() & 7) * 16
    for copy, segment in enumerate(config.row.values):
        chosen = p if segment.narrow else unbiased
        pairs = pack_pairs(segment.kind, chosen)
        for first in range(0, len(pairs), 4):
            stmatrix(target + copy * config.p_bytes + first * 64, *pairs[first : first + 4], transposed=True)


def _commit_final_scales(config: DecodeConfig, tile: Int32, head: Int32, head_sum: Float32) -> Float32:
    """Use the P stage after the last tile for `acc_scales` that normalise `acc_o`, or else undo the shift. Returns the unshifted sum."""
    unshift = exp2(load(smem_at(config.offsets.shifts + head * 4), Float32))
    acc_scale = where(normalises_before_merge(config), where(head_sum == 0.0, 0.0, rcp(head_sum)), unshift)
    _acquire_p_stage(config, p_state(tile))
    store(acc_scales_at(config, p_state(tile)) + head * 4, acc_scale, when=thread() < WARPGROUP + config.heads)
    sync_warp()
    _commit_p(config, tile, Boolean(True))
    return head_sum * unshift


# Moving row_max


@cute.jit
def _exponents(
    config: DecodeConfig, state: PipelineState, logits: list[Float32], row_max: list[Float32], row_sum: Any, is_first_tile: Boolean
) -> tuple[list[Float32], Boolean, Boolean]:
    """Return the logarithms of P, whether `row_max` had to move for them, and whether a large logit made them -inf instead."""
    moved, large = is_first_tile, Boolean(False)
    if ~moved:
        moved = bar_red_or(SCORE_SYNC, WARPGROUP, _largest_excess(logits, row_max) > MAX_EXPONENT)
    if moved:
        head, tile_max, large = _reduce_per_head(config, _thread_max_per_head(logits), fmax, _is_large)
        row_max = _raise_and_rescale(config, state, smem_at(config.offsets.row_max), head, where(large, -math.inf, tile_max), row_sum)
        row_max = [where(large, math.inf, value) for value in row_max]
    large = cute.arch.make_warp_uniform(Int32(large)) != 0  # or the loop that it ends would count as divergent, and spill
    return _subtract_per_head(logits, row_max), moved, large


def _is_large(logit: Float32) -> Boolean:
    return (fabs(logit) > LARGE_LOGIT) & (logit != -math.inf)


def _exact_exponents(
    config: DecodeConfig, state: PipelineState, logits: list[Float32], biases: list[Float32], row_sum: Any
) -> list[Float32]:
    """Return the logarithms of P in exact mode: subtract the true maxima, add the biases, and subtract the shifts."""
    row_max, owns_head = smem_at(config.offsets.row_max), thread() < WARPGROUP + config.heads
    head, tile_max, _ = _reduce_per_head(config, _thread_max_per_head(logits), fmax)
    old = load_if(owns_head, row_max + head * 4, 0.0, Float32)
    new = fmax(old, tile_max)
    store(row_max + head * 4, new, when=owns_head)
    store(smem_at(config.offsets.exact_mode), 1, when=thread() == WARPGROUP)
    bar_sync(SCORE_SYNC, WARPGROUP)

    logits = [logit + biases[i >> 1 & 1] for i, logit in enumerate(_subtract_per_head(logits, load_per_head(config, row_max)))]
    head, tile_max, _ = _reduce_per_head(config, _thread_max_per_head(logits), fmax)
    shifts = _raise_and_rescale(config, state, smem_at(config.offsets.shifts), head, tile_max, row_sum, correction=old - new)
    return _subtract_per_head(logits, shifts)


def _raise_and_rescale(
    config: DecodeConfig, state: PipelineState, table: Int32, head: Int32, tile_max: Float32, row_sum: Any, correction: Any = None
) -> list[Float32]:
    """Raise the entries of `table`, which is `row_max` or in exact mode `shifts`, and return those of the thread's heads.

    It rescales `row_sum` to match, and leaves `acc_scales` for the value warps to do the same with `acc_o`. `correction` restates an
    old shift against the `row_max` that has just moved.
    """
    acc_scales = acc_scales_at(config, state)
    owns_head = thread() < WARPGROUP + config.heads
    old = load_if(owns_head, table + head * 4, 0.0, Float32)
    old = old if correction is None else old + correction
    new = fmax(old, tile_max - HEADROOM)
    store(table + head * 4, new, when=owns_head)
    store(acc_scales + head * 4, exp2(old - new), when=owns_head)
    bar_sync(SCORE_SYNC, WARPGROUP)
    for i, acc_scale in enumerate(load_per_head(config, acc_scales)):
        row_sum[i] *= acc_scale
    return load_per_head(config, table)


def _reduce_per_head(
    config: DecodeConfig, values: Sequence[Float32], combine: Callable[[Any, Any], Any], test: Callable[[Float32], Boolean] | None = None
) -> tuple[Int32, Float32, Boolean]:
    """Reduce a value for each of the thread's heads over the warpgroup.

    Thread t returns the head t % heads, its result, and whether `test` holds for any warp's part of any head's result.
    """
    table = smem_at(config.offsets.reduction)
    first = Int32(0)  # among the thread's heads, the first that it still has
    stores = Boolean(True)
    for distance in (16, 8, 4):  # two lanes split their heads between them for as long as they have several
        upper = lane() & distance != 0
        count = len(values) // 2
        if count:
            pairs = zip(values[:count], values[count:], strict=True)
            values = [combine(where(upper, high, low), shfl_xor(where(upper, low, high), distance)) for low, high in pairs]
            first += where(upper, count, 0)
        else:
            values = [combine(values[0], shfl_xor(values[0], distance))]
            stores = stores & (lane() & distance == 0)
    for skip, value in enumerate(values):
        head = (first >> 1) * 8 + (lane() & 3) * 2 + (first & 1) + skip
        store(table + head * 16 + warp_in_group() * 4, value, when=stores)
    holds = Boolean(False)
    if test is None:
        bar_sync(SCORE_SYNC, WARPGROUP)
    else:
        holds = bar_red_or(SCORE_SYNC, WARPGROUP, reduce(or_, map(test, values)))
    head = thread() & config.heads - 1
    return head, reduce(combine, load_words(table + head * 16, 4, Float32)), holds


def _subtract_per_head(logits: list[Float32], per_head: list[Float32]) -> list[Float32]:
    return [logit - per_head[_head_of(i)] for i, logit in enumerate(logits)]


def _thread_max_per_head(logits: list[Float32]) -> list[Float32]:
    return [fmax(logits[i], logits[i + 2]) for i in range(len(logits)) if i % 4 < 2]


def _largest_excess(logits: list[Float32], row_max: list[Float32]) -> Float32:
    """Return by how much the thread's logits exceed their heads' `row_max`, at most."""
    values = [logit - own for logit, own in zip(_thread_max_per_head(logits), row_max, strict=True)]
    while len(values) > 1:
        values = [fmax(*values[i : i + 2]) for i in range(0, len(values), 2)]
    return values[0]
