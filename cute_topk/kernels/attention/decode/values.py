"""The last two warpgroups: add each tile's weighted values to the block's sums.

The value channels are cut into columns of 16, the M of a warp's product, and each warp keeps an eighth of the columns for all heads.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from cutlass import Boolean, Float32, Int32, const_expr, cute

from ...primitives.arithmetic import divide, where
from ...primitives.cluster import mbarrier_arrive, mbarrier_wait
from ...primitives.convert import WIDEN, mul_pairs, prmt
from ...primitives.memory import load, load_words
from ...primitives.mma import ldmatrix, scale_rows
from ...primitives.threads import lane, shfl_xor, sync_warp, thread
from ..arguments import Arguments
from .block import (
    NO_MORE_TILES,
    Task,
    Turn,
    await_tile,
    barrier_at,
    factors_at,
    own_heads,
    ratios_at,
    row_at,
    shared,
    slot_of,
    stage_of,
    weights_at,
)
from .layout import TILE, VALUE_WARPS, DecodeConfig
from .merge import Column, deal_parcels, merge, plan_route
from .products import Operand, Step, Term, load_fragments, multiply_by_group, multiply_by_warp
from .query import load_channel_scale
from .row import Span
from .shares import await_inboxes, await_peers, merges_means

EARLY_LOADS = 8  # of four registers each, that mma.sync leaves room for while the weights are being worked out


@cute.jit
def sum_values(config: DecodeConfig, arguments: Arguments, task: Task) -> None:
    warp = cute.arch.make_warp_uniform(thread() >> 5 & VALUE_WARPS - 1)
    usual, last = _spans(config, 0), _spans(config, VALUE_WARPS - 1)
    is_last = warp >= (4 if const_expr(config.schedule.value_batch) else VALUE_WARPS - 1)
    columns, deal = _describe_columns(config, warp, is_last), deal_parcels(config)
    if const_expr(config.has_few_heads):  # done now, it costs registers and no time
        route = plan_route(config, arguments, task, deal, columns)
    await_peers(config)
    if const_expr(config.holds_query):
        await_inboxes(config)
    sums = cute.make_rmem_tensor(len(usual) * config.heads // 2, Float32)
    tiles = Int32(0)
    if const_expr(usual == last):
        tiles = _sum_tiles(config, warp, usual, sums)
    elif is_last:
        tiles = _sum_tiles(config, warp, last, sums)
    else:
        tiles = _sum_tiles(config, warp, usual, sums)
    if merges_means(config) | (load(shared(config.offsets.exact)) != 0):
        last_slot = slot_of(tiles)
        mbarrier_wait(barrier_at(config.offsets.weighed, last_slot), last_slot.parity)
        _rescale(config, last_slot, sums)
    if const_expr(not config.has_few_heads):
        route = plan_route(config, arguments, task, deal, columns)
    if const_expr(not config.holds_query):
        await_inboxes(config)
    merge(config, arguments, task, route, _finish_columns(config, arguments, task, columns, is_last, sums))


@cute.jit
def _sum_tiles(config: DecodeConfig, warp: Int32, spans: tuple[Span, ...], sums: Any) -> Int32:
    """Returns their number."""
    sums.fill(0.0)
    tile = Int32(0)
    mask = await_tile(config, tile)
    while mask != NO_MORE_TILES:
        _add_tile(config, tile, warp, spans, sums)
        _release(config, tile)
        tile += 1
        mask = await_tile(config, tile)
    return tile


@cute.jit
def _await_weights(config: DecodeConfig, slot: Turn, sums: Any) -> None:
    mbarrier_wait(barrier_at(config.offsets.weighed, slot), slot.parity)
    if load(shared(config.offsets.rescale + slot.buffer * 4)) != 0:
        _rescale(config, slot, sums)


def _columns(config: DecodeConfig, warp: Any) -> list[Any]:
    """With `wgmma`, four warps make one product and so need neighbouring columns. With four columns in all, two warps repeat each."""
    count = max(1, config.value_dim // 16 // VALUE_WARPS)
    if config.value_dim == 64:
        return [warp & 3]
    if config.schedule.value_batch:
        return [((warp >> 2) * count + number) * 4 + (warp & 3) for number in range(count)]
    return [warp * count + number for number in range(count)]


def _spans(config: DecodeConfig, warp: int) -> tuple[Span, ...]:
    """What each of a warp's columns holds. Only the last 64 channels may be of another type than the first."""
    return tuple(next(span for span in config.row.values if column * 16 in span.channels) for column in _columns(config, warp))


def _rescale(config: DecodeConfig, slot: Turn, sums: Any) -> None:
    factors = own_heads(config, factors_at(config, slot))
    for number in range(cute.size(sums)):
        sums[number] *= factors[number // 4 % config.octets * 2 + number % 2]


def _release(config: DecodeConfig, tile: Int32) -> None:
    sync_warp()
    mbarrier_arrive(barrier_at(config.offsets.stage_free, stage_of(config, tile)), when=lane() == 0)
    mbarrier_arrive(barrier_at(config.offsets.slot_free, slot_of(tile)), when=lane() == 0)


def _add_tile(config: DecodeConfig, tile: Int32, warp: Int32, spans: tuple[Span, ...], sums: Any) -> None:
    """The rows' ratios multiply whichever operand is in registers and smaller: the weights for `mma.sync`, else the values."""
    row, batch, size = config.row, config.schedule.value_batch, config.heads // 2
    stage, slot, columns = stage_of(config, tile), slot_of(tile), _columns(config, warp)
    weights = Operand(weights_at(config, slot), config.heads * 16, config.heads)

    @cache
    def ratios(number: int, first_row: int) -> list[Int32]:
        """For a column's group of channels: the thread's pair of rows in each eight of these 32."""
        return load_words(ratios_at(config, slot, divide(columns[number] * 16, row.scale_group), lane() & 3) + first_row // 2, 4)

    def fetch_narrow(number: int, first_row: int) -> list[Int32]:
        words = ldmatrix(row_at(config, stage, first_row + lane()) + spans[number].offset(columns[number] * 16), transposed=True)
        return words + ratios(number - number % (row.scale_group // 64), first_row) if batch and row.scale_group else words

    def fetch_wide(number: int, first_row: int) -> list[Int32]:
        start = row_at(config, stage, first_row + (lane() >> 4) * 8 + (lane() & 7))
        return ldmatrix(start + spans[number].offset(columns[number] * 16 + (lane() & 8)), transposed=True)

    steps = []
    for first_row in range(0, TILE, 16):
        for number, span in enumerate(spans):
            k = (row.values.index(span) * TILE * bool(batch) + first_row) // 16
            if not span.narrow:
                steps.append(Step(number, partial(fetch_wide, number, first_row), partial(_keep_values, span, k)))
            elif first_row % 32 == 0:
                steps.append(Step(number, partial(fetch_narrow, number, first_row), partial(_widen_values, span, k)))

    if not batch:
        steps[:EARLY_LOADS] = [step._replace(fetch=step.fetch().copy) for step in steps[:EARLY_LOADS]]
    _await_weights(config, slot, sums)
    before = {number: [sums[number * size + i] for i in range(size)] for number in range(len(spans))}
    if batch:
        after = multiply_by_group(before, steps, weights, batch)
    else:
        b = load_fragments(weights._replace(address=weights.address + row.values.index(spans[0]) * config.weight_bytes), TILE)
        if row.scale_group and spans[0].narrow:
            pairs = ratios(0, 0) + ratios(0, 32)
            b = [[[mul_pairs("f16", words[i], pairs[2 * k + i]) for i in (0, 1)] for words in octets] for k, octets in enumerate(b)]
        after = multiply_by_warp(before, steps, b)
    for number, values in after.items():
        for i, value in enumerate(values):
            sums[number * size + i] = value


def _widen_values(span: Span, k: int, fetched: list[Int32]) -> Iterator[Term]:
    """A word holds two channels of two rows. So rows g and g + 8 of the product are the column's channels 2 g and 2 g + 1."""
    words, ratios = fetched[:4], fetched[4:]
    by_channel = [WIDEN[span.element](prmt(word, 0, 0x3120)) for word in words]
    if ratios:
        by_channel = [[mul_pairs("f16", pair, ratio) for pair in pairs] for pairs, ratio in zip(by_channel, ratios, strict=True)]
    for skip in (0, 1):
        yield Term("f16", by_channel[2 * skip] + by_channel[2 * skip + 1], k + skip)


def _keep_values(span: Span, k: int, words: list[Int32]) -> Iterator[Term]:
    yield Term(span.kind, words, k)


def _describe_columns(config: DecodeConfig, warp: Int32, is_last: Boolean) -> list[Column]:
    row, columns = lane() >> 2, []
    for number, usual, last in zip(_columns(config, warp), _spans(config, 0), _spans(config, VALUE_WARPS - 1), strict=True):
        pair = row if last.narrow else where(is_last | (not usual.narrow), (row >> 1) + (row & 1) * 4, row)
        columns.append(Column(number, pair, wanted=warp < 4 if config.value_dim == 64 else None))
    return columns


def _finish_columns(
    config: DecodeConfig, arguments: Arguments, task: Task, columns: list[Column], is_last: Boolean, sums: Any
) -> list[list[Float32]]:
    """Gives the thread its pair of channels in every column, and applies their scales."""
    size, finished = config.heads // 2, []
    for number, (column, usual, last) in enumerate(zip(columns, _spans(config, 0), _spans(config, VALUE_WARPS - 1), strict=True)):
        values = [sums[number * size + i] for i in range(size)]
        if not last.narrow:
            values = _pair_channels(values, is_last) if usual.narrow else _trade(values)
        if config.row.has_channel_scales:
            channel = column.number * 16 + column.pair * 2
            values = scale_rows(values, [load_channel_scale(arguments.first.value_scale, task.kv_head, channel + half) for half in (0, 1)])
        finished.append(values)
    return finished


@cute.jit
def _pair_channels(values: list[Float32], needed: Boolean) -> list[Float32]:
    if needed:
        values = _trade(values)
    return values


def _trade(values: list[Float32]) -> list[Float32]:
    """16-bit values leave a thread channels g and g + 8. It trades one with the thread that has g ^ 1, and so gets two neighbours."""
    traded, odd = list(values), lane() & 4 != 0
    for low in (number for number in range(len(values)) if number % 4 < 2):
        received = shfl_xor(where(odd, values[low], values[low + 2]), 4)
        traded[low], traded[low + 2] = where(odd, received, values[low]), where(odd, values[low + 2], received)
    return traded
