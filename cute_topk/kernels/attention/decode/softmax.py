"""The second warpgroup: turns each tile's keys into weights for the value warps, and keeps their totals.

Logits are in base 2. A head's `top` is not its running maximum, only near enough that no weight overflows f16, so after the first
tile it seldom moves and a tile costs one vote instead of a reduction per head.

A row's power of two is added to its logit. The weight then carries the size of the row's values, and what remains of their scales
fits f16. The totals divide the power out again.

Beside a large logit that power would be rounded away. So a block that meets one goes over to *exact mode*, where the top is a true
maximum and is subtracted first, and a second number, the `shift`, keeps the weights in range. That takes two reductions a tile.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from ...primitives.arithmetic import LOG2_E, exp2, fabs, fma, fmax, mul_rn, rcp, tanh, where
from ...primitives.asm import pin
from ...primitives.cluster import mbarrier_arrive, mbarrier_test, mbarrier_wait
from ...primitives.convert import pack
from ...primitives.memory import load, load_if, load_words, store, store_narrow
from ...primitives.mma import fence_proxy_async, stmatrix
from ...primitives.threads import bar_red_or, bar_sync, lane, shfl_xor, sync_warp, thread
from ..arguments import Arguments
from ..softmax import LARGE_LOGIT
from .block import (
    NO_MORE_TILES,
    QUERY_READY,
    SCORERS,
    Turn,
    await_tile,
    barrier_at,
    factors_at,
    own_heads,
    ratios_at,
    shared,
    slot_of,
    stage_of,
    warp_in_group,
    weights_at,
)
from .dots import RowScales, dot_products, load_row_scales
from .layout import WARPGROUP, DecodeConfig
from .products import Fragments, Operand, load_fragments
from .shares import await_peers, exchange_statistics, free_inbox, merges_means

HEADROOM = 6.0  # a new maximum gets the weight 2^6, which leaves f16 20 octaves of normal numbers below it
LIMIT = 14.0  # no weight passes 2^14, so its product with a ratio below 2 fits f16


@cute.jit
def score(config: DecodeConfig, arguments: Arguments) -> None:
    totals = cute.make_rmem_tensor(2 * config.octets, Float32)  # of the thread's rows, for each of its heads
    totals.fill(0.0)
    await_peers(config)
    bar_sync(QUERY_READY, 3 * WARPGROUP)
    query: Any = Operand(shared(config.offsets.query), config.query_pitch, config.heads)
    if const_expr(config.holds_query):
        query = load_fragments(query, config.query_channels)
        bar_sync(SCORERS, WARPGROUP)  # ends the reads; a releasing arrival would too, but takes a microsecond
        free_inbox(config)

    tile, held, exact = Int32(0), Boolean(False), Boolean(False)
    mask = await_tile(config, tile)
    while mask != NO_MORE_TILES:
        exact = _score_tile(config, arguments.softcap, query, tile, mask, totals, held, exact)
        held = _holds_back(config, tile)
        _hand_over(config, tile, ~held)
        tile += 1
        mask = await_tile(config, tile)
    _hand_over(config, tile - 1, held)

    head, total = _reduce_rows(config, _as_list(totals), add)
    if const_expr(not config.holds_query):
        free_inbox(config)
    if merges_means(config) | exact:
        total = _hand_over_last_factors(config, tile, head, total)
    exchange_statistics(config, arguments, head, total)


def _score_tile(
    config: DecodeConfig, softcap: Float32, query: Operand | Fragments, tile: Int32, mask: Int32, totals: Any, held: Boolean, exact: Boolean
) -> Boolean:
    """`held` says that the tile before has yet to be handed over. Returns whether the block is now in exact mode."""
    stage, slot = stage_of(config, tile), slot_of(tile)
    scales = [load_row_scales(config, stage, half) for half in (0, 1) if config.row.scale_group]
    ratios = _own_ratios(scales)
    dots = dot_products(config, stage, query, scales, nearly_done=partial(_hand_over, config, tile - 1, held))
    dots, units = _cap(dots, own_heads(config, shared(config.offsets.units)), softcap)
    present = [mask >> (lane() >> 2) & 1 << 8 * half != 0 for half in (0, 1)]
    biases = [where(present[half], scales[half].exponent if scales else 0.0, -math.inf) for half in (0, 1)]
    tops = own_heads(config, shared(config.offsets.tops))
    exponents = [fma(dot, units[_head(number)], -tops[_head(number)]) for number, dot in enumerate(dots)]

    _claim_slot(config, slot)
    _write_ratios(config, slot, ratios)
    exponents, moved, exact = _fit_weights(config, slot, softcap, dots, exponents, biases, totals, tile == 0, exact)
    store(shared(config.offsets.rescale + slot.buffer * 4), Int32(moved & (tile > 0)), when=thread() == WARPGROUP)
    _write_weights(config, slot, [exp2(exponent) for exponent in _biased(exponents, biases)], scales, totals)
    if config.schedule.value_batch:
        fence_proxy_async()
    sync_warp()
    return exact


def _head(number: int) -> int:
    """Which of the thread's heads a sum belongs to."""
    return number // 4 * 2 + number % 2


@cute.jit
def _cap(dots: list[Float32], units: list[Float32], softcap: Float32) -> tuple[list[Float32], list[Float32]]:
    """With a softcap, new factors whose products are the capped logits."""
    for _ in cutlass.range(pin([Int32(softcap > 0.0)])[0], unroll=1):  # an `if` would be predicated, and cost its time in every call
        dots, units = _squash(dots, units, softcap * LOG2_E)
    return dots, units


def _squash(dots: list[Float32], units: list[Float32], cap: Float32) -> tuple[list[Float32], list[Float32]]:
    return [tanh(dot * (units[_head(number)] * rcp(cap))) for number, dot in enumerate(dots)], [cap] * len(units)


def _claim_slot(config: DecodeConfig, slot: Turn) -> None:
    mbarrier_wait(barrier_at(config.offsets.slot_free, slot), slot.parity ^ 1)


def _holds_back(config: DecodeConfig, tile: Int32) -> Boolean:
    """Whether the value warps get this tile only when the next one's dot products are nearly done, which needs that one to be here.

    Handed over at once, they would compete with those products and leave the tensor cores idle during the softmax.
    """
    if config.has_few_heads:  # their products are too short for it to pay
        return Boolean(False)
    following = stage_of(config, tile + 1)
    return mbarrier_test(barrier_at(config.offsets.landed, following), following.parity)


def _hand_over(config: DecodeConfig, tile: Int32, when: Boolean) -> None:
    mbarrier_arrive(barrier_at(config.offsets.weighed, slot_of(tile)), when=when & (lane() == 0))


@cute.jit
def _fit_weights(
    config: DecodeConfig,
    slot: Turn,
    softcap: Float32,
    dots: list[Float32],
    exponents: list[Float32],
    biases: list[Float32],
    totals: Any,
    first: Boolean,
    exact: Boolean,
) -> tuple[list[Float32], Boolean, Boolean]:
    """Raise the tops if a weight would be too large. Returns the logits less the tops, whether those moved, and the mode."""
    moved = first | exact
    if ~moved:
        moved = bar_red_or(SCORERS, WARPGROUP, _largest_biased(exponents, biases) > LIMIT)
    if moved:
        logits = _rounded_logits(config, softcap, dots)
        exact = bar_red_or(SCORERS, WARPGROUP, exact | (_largest(list(map(fabs, logits))) > LARGE_LOGIT))
        table, drop = shared(config.offsets.tops), Float32(0.0)
        if exact:
            logits, drop = _subtract_maxima(config, logits, biases)
            table = shared(config.offsets.shifts)
        exponents = _raise(config, slot, table, drop, logits, biases, totals)
    return exponents, moved, exact


def _rounded_logits(config: DecodeConfig, softcap: Float32, dots: list[Float32]) -> list[Float32]:
    """The units are read again, which spares the usual path their registers."""
    units = [where(softcap > 0.0, softcap * LOG2_E, unit) for unit in own_heads(config, shared(config.offsets.units))]
    return [mul_rn(dot, units[_head(number)]) for number, dot in enumerate(dots)]


def _biased(values: list[Float32], biases: list[Float32]) -> list[Float32]:
    return [value + biases[number >> 1 & 1] for number, value in enumerate(values)]


def _row_maxima(logits: list[Float32]) -> list[Float32]:
    return [fmax(logits[number], logits[number + 2]) for number in range(len(logits)) if number % 4 < 2]


def _largest(values: list[Float32]) -> Float32:
    while len(values) > 1:
        values = [fmax(*values[number : number + 2]) for number in range(0, len(values), 2)]
    return values[0]


def _largest_biased(values: list[Float32], biases: list[Float32]) -> Float32:
    return fmax(*(_largest([value for number, value in enumerate(values) if number >> 1 & 1 == half]) + biases[half] for half in (0, 1)))


def _differences(logits: list[Float32], tops: list[Float32]) -> list[Float32]:
    return [logit - tops[_head(number)] for number, logit in enumerate(logits)]


def _reduce_rows(config: DecodeConfig, values: Sequence[Float32], combine: Callable[[Any, Any], Any]) -> tuple[Int32, Float32]:
    """Combines each head's values over the warpgroup. Returns a head and its result; the first threads get one head each."""
    table, first, keeps = shared(config.offsets.by_warp), Int32(0), Boolean(True)
    for distance in (16, 8, 4):  # two lanes split their heads between them for as long as they have several
        upper, count = lane() & distance != 0, len(values) // 2
        if count:
            pairs = zip(values[:count], values[count:], strict=True)
            values = [combine(where(upper, high, low), shfl_xor(where(upper, low, high), distance)) for low, high in pairs]
            first += where(upper, count, 0)
        else:
            values, keeps = [combine(values[0], shfl_xor(values[0], distance))], keeps & (lane() & distance == 0)
    for skip, value in enumerate(values):
        head = (first >> 1) * 8 + (lane() & 3) * 2 + (first & 1) + skip
        store(table + head * 16 + warp_in_group() * 4, value, when=keeps)
    bar_sync(SCORERS, WARPGROUP)
    head = thread() & config.heads - 1
    return head, reduce(combine, load_words(table + head * 16, 4, Float32))


def _subtract_maxima(config: DecodeConfig, logits: list[Float32], biases: list[Float32]) -> tuple[list[Float32], Float32]:
    """Raise the tops to the true maxima. Returns the logits less those, and in a head's own thread its old top less its new one."""
    tops, leads = shared(config.offsets.tops), thread() < WARPGROUP + config.heads
    masks = [where(bias == -math.inf, bias, 0.0) for bias in biases]
    head, tile_max = _reduce_rows(config, _row_maxima(_biased(logits, masks)), fmax)
    old = load_if(leads, tops + head * 4, 0.0, Float32)
    store(tops + head * 4, fmax(old, tile_max), when=leads)
    store(shared(config.offsets.exact), 1, when=thread() == WARPGROUP)
    bar_sync(SCORERS, WARPGROUP)
    return _differences(logits, own_heads(config, tops)), old - fmax(old, tile_max)


def _raise(
    config: DecodeConfig, slot: Turn, table: Int32, drop: Float32, logits: list[Float32], biases: list[Float32], totals: Any
) -> list[Float32]:
    """Raise the tops, or the shifts, and return the logits less those.

    It also scales the totals down to match, and leaves the factors for the value warps to do the same.
    """
    factors, leads = factors_at(config, slot), thread() < WARPGROUP + config.heads
    head, tile_max = _reduce_rows(config, _row_maxima(_biased(logits, biases)), fmax)
    old = load_if(leads, table + head * 4, 0.0, Float32) + drop
    new = fmax(old, tile_max - HEADROOM)
    store(table + head * 4, new, when=leads)
    store(factors + head * 4, exp2(old - new), when=leads)
    bar_sync(SCORERS, WARPGROUP)
    for number, factor in enumerate(own_heads(config, factors)):
        totals[number] *= factor
    return _differences(logits, own_heads(config, table))


def _write_weights(config: DecodeConfig, slot: Turn, weights: list[Float32], scales: Sequence[RowScales], totals: Any) -> None:
    """Once for each type among the values. 16-bit values have no scale, so their weights go without the rows' powers."""
    bare = [weight * scales[number >> 1 & 1].inverse for number, weight in enumerate(weights)] if scales else weights
    for number, weight in enumerate(bare):
        totals[_head(number)] += weight
    matrix = lane() >> 3
    target = weights_at(config, slot) + (2 * warp_in_group() + (matrix & 1)) * (config.heads * 16) + (lane() >> 4) * 128 + (lane() & 7) * 16
    for copy, span in enumerate(config.row.values):
        chosen = weights if span.narrow else bare
        pairs = [pack(span.kind, *chosen[number : number + 2]) for number in range(0, len(chosen), 2)]
        for first in range(0, len(pairs), 4):
            stmatrix(target + copy * config.weight_bytes + first * 64, *pairs[first : first + 4], transposed=True)


def _own_ratios(scales: Sequence[RowScales]) -> list[Int32]:
    """Four lanes hold the same two rows, and each takes every fourth group: the two rows' ratios for those, as f16 pairs."""

    def own(groups: list[Float32]) -> Float32:
        return reduce(lambda chosen, number: where(lane() & 3 == number, groups[number], chosen), range(1, len(groups)), groups[0])

    count = len(scales[0].groups) if scales else 0
    return [pack("f16", *(own(row.groups[first : first + 4]) * row.inverse for row in scales)) for first in range(0, count, 4)]


def _write_ratios(config: DecodeConfig, slot: Turn, ratios: list[Int32]) -> None:
    for number, pair in enumerate(ratios):
        group, row = 4 * number + (lane() & 3), lane() >> 2
        target = ratios_at(config, slot, group, row >> 1) + warp_in_group() * 8 + (row & 1) * 2
        for half in (0, 1):
            store_narrow(target + half * 4, pair >> 16 * half, 16, when=group < config.row.scale_count)


def _hand_over_last_factors(config: DecodeConfig, tile: Int32, head: Int32, total: Float32) -> Float32:
    """In the turn after the last tile, the factors turn the sums into means, or else undo the shifts. Returns the unshifted total."""
    gain = exp2(load(shared(config.offsets.shifts + head * 4), Float32))
    factor = where(merges_means(config), where(total == 0.0, 0.0, rcp(total)), gain)
    _claim_slot(config, slot_of(tile))
    store(factors_at(config, slot_of(tile)) + head * 4, factor, when=thread() < WARPGROUP + config.heads)
    sync_warp()
    _hand_over(config, tile, Boolean(True))
    return total * gain


def _as_list(registers: Any) -> list[Float32]:
    return [registers[number] for number in range(cute.size(registers))]
