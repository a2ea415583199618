"""The scorers: one warpgroup turns each tile into weights. Lane l of warp w has the heads 16 w + l / 4 and 16 w + l / 4 + 8.

A warp stalls at a wgmma until the tensor cores take it, so it cannot overlap its own products with its softmax. The accumulators
fill that gap instead: a tile's weights are held back until the next tile's products are nearly done.
"""

import functools
import math
import operator
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, cute

from ...common.lse import LOWEST, load_sink
from ...formats import KINDS
from ...primitives.arithmetic import exp2, fabs, fma, fmax, mul_rn, where
from ...primitives.asm import pin
from ...primitives.convert import pack
from ...primitives.memory import load, store
from ...primitives.mma import fence_proxy_async, ldmatrix, smem_descriptor, stmatrix, wgmma, wgmma_commit, wgmma_fence, wgmma_wait
from ...primitives.threads import bar_sync, lane, shfl, vote_any
from ..arguments import Arguments
from ..softmax import LARGE_LOGIT, Logits, cap, describe_logits, head_normaliser, reduce_quad, store_lse
from .config import CHUNK, CHUNK_BYTES, QUERY_STEP_BYTES, STEP, TILE, WideConfig
from .ring import (
    FILLED,
    SCORED,
    WORD,
    Slot,
    advance,
    await_opening,
    await_slot,
    count_items,
    factors_of,
    find_item,
    first_slot,
    hand_on,
    note_of,
    opening_at,
    rows_of,
    unit_address,
    weights_of,
)

SCORERS = 1  # their named barrier
HEAVIEST = 2.0**14  # `top` moves only when a lane's weights add up to more than this, which float16 holds
LEAD_STEPS = 10  # products still to come when the held weights are handed on: the time that the accumulators take to start
STEPS_PER_CHUNK = CHUNK // STEP

Query = list[list[Int32]]  # the A operand of each step


class Softmax(NamedTuple):
    tops: list[Float32]
    totals: list[Float32]  # over the lane's own rows


@cute.jit
def score(config: WideConfig, arguments: Arguments, warp: Int32) -> None:
    logits, slot = describe_logits(arguments), first_slot()
    await_opening(config, slot, FILLED)
    for turn in range(count_items(config, arguments)):
        tiles = shfl(load(note_of(config, slot) + WORD), 0)
        query = take_query(config, slot, warp)
        hand_on(config, slot, SCORED)
        held = advance(slot)  # the last slot so far; without tiles, the opening's second
        softmax = Softmax([Float32(LOWEST)] * 2, [Float32(0)] * 2)
        if tiles > 0:
            hand_on(config, held, SCORED)
            await_slot(config, advance(held), FILLED)
        for tile in range(tiles):
            softmax = score_tile(config, logits, query, softmax, held, tile > 0, warp)
            held = advance(held)
        hand_on(config, held, SCORED)
        slot = advance(held)
        await_opening(config, slot, FILLED)
        close_item(config, arguments, turn, softmax, slot, warp)
    hand_on(config, slot, SCORED)
    hand_on(config, advance(slot), SCORED)


def take_query(config: WideConfig, first: Slot, warp: Int32) -> Query:
    """Move the warp's heads out of the opening slots: into registers, and what is left over into blocks of 8 heads x 8 channels."""
    rows, head = opening_at(config, first, warp >> 1), (warp & 1) * 16 + (lane() & 15)

    def fetch(step: int) -> list[Int32]:
        chunk, within = divmod(step, STEPS_PER_CHUNK)
        return ldmatrix(unit_address(rows, head, 2 * within + (lane() >> 4)) + chunk * CHUNK_BYTES)

    rest = first.base + config.query_at + warp * 512 + (lane() & 8) * 32 + (lane() >> 4) * 128 + (lane() & 7) * 16
    bar_sync(SCORERS, 128)  # every warp's products with the previous query have ended
    for step in range(config.held_steps, config.steps):
        stmatrix(rest + (step - config.held_steps) * QUERY_STEP_BYTES, *fetch(step))
    fence_proxy_async()
    query = [fetch(step) for step in range(config.held_steps)]
    bar_sync(SCORERS, 128)
    return query


def score_tile(config: WideConfig, logits: Logits, query: Query, softmax: Softmax, held: Slot, holding: Boolean, warp: Int32) -> Softmax:
    """Score the tile after `held`, which has been seen to land, and wait for the slot after it while the last products finish."""
    slot = advance(held)
    dots = multiply(config, query, slot, held, holding)
    present = load(note_of(config, slot) + WORD)
    await_slot(config, advance(slot), FILLED)
    wgmma_wait()
    return weigh(config, logits, softmax, pin(dots), present, slot, warp)


def multiply(config: WideConfig, query: Query, slot: Slot, held: Slot, holding: Boolean) -> list[Float32]:
    """Start the dot products. The lane's value 4 j + 2 m + i belongs to its head m and the row 8 j + 2 (l % 4) + i."""
    keys, rest = smem_descriptor(rows_of(config, slot), 16, 1024, swizzle=128), smem_descriptor(slot.base + config.query_at, 128, 256)
    dots: list[Float32] = []
    fence_proxy_async()  # on behalf of the gatherers, whose copies arrive by themselves
    wgmma_fence()
    for step in reversed(range(config.steps)):
        if step == LEAD_STEPS - 1:
            hand_on(config, held, SCORED, when=holding)
        chunk, within = divmod(step, STEPS_PER_CHUNK)
        a = query[step] if step < len(query) else rest + (step - len(query)) * QUERY_STEP_BYTES // 16
        dots = wgmma(KINDS[config.dtype], dots or TILE, a, keys + (chunk * CHUNK_BYTES + within * STEP * 2) // 16)
    wgmma_commit()
    return dots


@cute.jit
def weigh(config: WideConfig, logits: Logits, softmax: Softmax, dots: list[Float32], present: Int32, slot: Slot, warp: Int32) -> Softmax:
    """Bet that the tile is like most: every row present, no softcap, a small `top` and no score far above it. If not, weigh it again."""
    exponents = [fma(dot, logits.outer, -softmax.tops[i >> 1 & 1]) for i, dot in enumerate(dots)]
    sums = write_weights(config, exponents, [Float32(1)] * 2, slot, warp)
    large = fmax(*map(fabs, softmax.tops)) > LARGE_LOGIT
    if vote_any(logits.capped | large | (present != -1) | (sums[0] > HEAVIEST) | (sums[1] > HEAVIEST)):
        if logits.capped:
            dots = cap(logits, dots)
        softmax, sums = weigh_with_care(config, softmax, dots, logits.outer, present, slot, warp)
    return Softmax(softmax.tops, [softmax.totals[0] + sums[0], softmax.totals[1] + sums[1]])


def of_head(values: list[Float32], half: int) -> list[Float32]:
    return [value for i, value in enumerate(values) if i >> 1 & 1 == half]


def weigh_with_care(
    config: WideConfig, softmax: Softmax, dots: list[Float32], unit: Float32, present: Int32, slot: Slot, warp: Int32
) -> tuple[Softmax, list[Float32]]:
    """Mask the absent rows and raise the tops to the maxima."""
    own = present >> 2 * (lane() & 3)
    values = [where(own & 1 << (i // 4 * 8 + i % 2) != 0, mul_rn(dot, unit), -math.inf) for i, dot in enumerate(pin(dots))]
    tops = [reduce_quad(functools.reduce(fmax, of_head(values, half), softmax.tops[half]), fmax) for half in (0, 1)]
    decays = [exp2(softmax.tops[half] - tops[half]) for half in (0, 1)]
    sums = write_weights(config, [value - tops[i >> 1 & 1] for i, value in enumerate(values)], decays, slot, warp)
    return Softmax(tops, [softmax.totals[half] * decays[half] for half in (0, 1)]), sums


def write_weights(config: WideConfig, exponents: list[Float32], decays: list[Float32], slot: Slot, warp: Int32) -> list[Float32]:
    """In blocks of 8 heads x 8 rows. Gives the sum of the lane's weights for each of its heads."""
    store(factors_of(config, slot, warp), *decays)
    heads = [[exp2(exponent) for exponent in of_head(exponents, half)] for half in (0, 1)]
    for half, head in enumerate(heads):
        pairs = [pack(KINDS[config.dtype], *head[i : i + 2]) for i in range(0, len(head), 2)]
        stmatrix(weights_of(config, slot) + (2 * warp + half) * 512 + lane() * 16, *pairs)
    return [functools.reduce(operator.add, head) for head in heads]


def close_item(config: WideConfig, arguments: Arguments, turn: Int32, softmax: Softmax, opening: Slot, warp: Int32) -> None:
    """Leave the normalisers in the first slot of the next opening. A part of a split item also leaves its tops in the second."""
    item = find_item(config, arguments, turn)
    heads = [item.first_head + 16 * warp + (lane() >> 2) + 8 * half for half in (0, 1)]
    tops, totals = softmax.tops, [reduce_quad(total, operator.add) for total in softmax.totals]
    if config.split:
        sinks = [Float32(-math.inf)] * 2
        store(factors_of(config, advance(opening), warp), *tops)
    else:
        sinks = [load_sink(arguments.sink, head, head < arguments.heads) for head in heads]
        for half, head in enumerate(heads):
            store_lse(arguments, item.token, head, tops[half], totals[half], (head < arguments.heads) & (lane() & 3 == 0))
    store(factors_of(config, opening, warp), *(head_normaliser(tops[half], totals[half], sinks[half]) for half in (0, 1)))
