"""The value warps: they add each tile's V^T @ P^T to `acc_o`.

The value channels are cut into *columns* of 16, the M of a warp's product, and each warp keeps an eighth of the columns for all heads.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from cutlass import Boolean, Float32, Int32, const_expr, cute

from ...formats import BITS
from ...primitives.arithmetic import where
from ...primitives.cluster import mbarrier_arrive, mbarrier_wait
from ...primitives.convert import WIDEN, e2m1_to_e4m3, mul_pairs, prmt, widen_e4m3
from ...primitives.memory import load
from ...primitives.mma import fence_proxy_async, ldmatrix, scale_rows
from ...primitives.threads import lane, shfl_xor, sync_warp, thread
from ..arguments import Arguments
from .channel_order import reorder_channels
from .config import TILE, VALUE_WARPS, DecodeConfig
from .epilogue import Column, merge_o, normalises_before_merge, plan_merge, wait_recv_empty
from .pipeline import (
    PipelineState,
    WorkTile,
    acc_scales_at,
    barrier_at,
    is_own_tile,
    kv_state,
    load_per_head,
    p_at,
    p_state,
    row_at,
    smem_at,
    wait_cluster_ready,
    wait_kv_full,
)
from .qk import AFragment, SmemB, Step, gemm_mma_sync, gemm_wgmma, load_b_fragments
from .query import load_channel_scale
from .row import RowSegment
from .scales import load_value_ratios

EARLY_LOADS = 8  # loads of V, four registers each, that mma.sync leaves room to issue before P is ready


@cute.jit
def accumulate(config: DecodeConfig, arguments: Arguments, work: WorkTile) -> None:
    """Run the value warps' main loop, and then their part of the merge.

    Only the last 64 channels may be of another type than the first. The warps that hold them, `is_last`, get a loop of their own.
    """
    warp = cute.arch.make_warp_uniform(thread() >> 5 & VALUE_WARPS - 1)
    final_view = config.views[-1]
    usual, last = ([_column_segments(view, number) for view in config.views] for number in (0, VALUE_WARPS - 1))
    is_last = warp >= (4 if const_expr(config.schedule.pv_batch) else VALUE_WARPS - 1)
    columns = _describe_columns(final_view, warp, is_last)
    if const_expr(config.has_few_heads):  # planned now, the merge costs registers and no time
        plan = plan_merge(config, arguments, work, columns)
    wait_cluster_ready(config)
    if const_expr(config.releases_q_early):
        wait_recv_empty(config)
    acc_o = cute.make_rmem_tensor(len(usual[0]) * config.heads // 2, Float32)  # one accumulator after another, a column each
    tiles = Int32(0)
    if const_expr(usual == last):
        tiles = _add_all_tiles(config, warp, usual, acc_o)
    elif is_last:
        tiles = _add_all_tiles(config, warp, last, acc_o)
    else:
        tiles = _add_all_tiles(config, warp, usual, acc_o)
    if normalises_before_merge(config) | (load(smem_at(config.offsets.exact_mode)) != 0):
        final = p_state(tiles)  # the score warps' `_commit_final_scales` fills it
        mbarrier_wait(barrier_at(config.offsets.p_full, final), final.phase)
        _rescale_o(config, final, acc_o)
    if const_expr(not config.has_few_heads):
        plan = plan_merge(config, arguments, work, columns)
    if const_expr(not config.releases_q_early):
        wait_recv_empty(config)
    merge_o(config, arguments, work, plan, _finish_columns(final_view, arguments, work, columns, is_last, acc_o))


def _add_all_tiles(config: DecodeConfig, warp: Int32, segments: list[tuple[RowSegment, ...]], acc_o: Any) -> Int32:
    """Add up all the block's tiles in `acc_o`, and return their number. `segments` has those of the warp's columns for each view."""
    acc_o.fill(0.0)
    tile = Int32(0)
    bits = [[BITS[segment.dtype] for segment in own] for own in segments]
    bits.append([max(own, 8) for own in bits[-1]])  # `_finish_columns` knows the two usual orders
    for view, own, before, after in zip(config.views, segments, bits, bits[1:], strict=False):
        tile = _main_loop(view, warp, own, acc_o, tile)
        reorder_channels(acc_o, before, after)
    return tile


@cute.jit
def _main_loop(config: DecodeConfig, warp: Int32, segments: tuple[RowSegment, ...], acc_o: Any, tile: Int32) -> Int32:
    """Add the view's tiles, from this one on, and return the number of the next."""
    mask = wait_kv_full(config, tile)
    while is_own_tile(config, mask):
        _pv_gemm(config, tile, warp, segments, acc_o)
        sync_warp()
        mbarrier_arrive(barrier_at(config.offsets.kv_empty, kv_state(config, tile)), when=lane() == 0)
        mbarrier_arrive(barrier_at(config.offsets.p_empty, p_state(tile)), when=lane() == 0)
        tile += 1
        mask = wait_kv_full(config, tile)
    return tile


@cute.jit
def _wait_p_and_rescale(config: DecodeConfig, state: PipelineState, acc_o: Any) -> None:
    mbarrier_wait(barrier_at(config.offsets.p_full, state), state.phase)
    if load(smem_at(config.offsets.needs_rescale + state.stage * 4)) != 0:
        _rescale_o(config, state, acc_o)


def _rescale_o(config: DecodeConfig, state: PipelineState, acc_o: Any) -> None:
    acc_scales = load_per_head(config, acc_scales_at(config, state))
    for i in range(cute.size(acc_o)):
        acc_o[i] *= acc_scales[i // 4 % config.octets * 2 + i % 2]


def _warp_columns(config: DecodeConfig, warp: Any) -> list[Any]:
    """List a warp's columns. With only four columns in all, two warps repeat each."""
    count = max(1, config.value_dim // 16 // VALUE_WARPS)
    if config.value_dim == 64:
        return [warp & 3]
    if config.has_strided_columns:
        return [((warp >> 2) * count + i) * 4 + (warp & 3) for i in range(count)]
    return [warp * count + i for i in range(count)]


def _column_segments(config: DecodeConfig, warp: int) -> tuple[RowSegment, ...]:
    """Return the segment that each of a warp's columns lies in."""
    segments = config.row.values
    return tuple(next(segment for segment in segments if column * 16 in segment.channels) for column in _warp_columns(config, warp))


def _pv_gemm(config: DecodeConfig, tile: Int32, warp: Int32, segments: tuple[RowSegment, ...], acc_o: Any) -> None:
    """Wait for a tile's P, and add its product with the warp's columns to `acc_o`.

    The rows' scale ratios multiply whichever operand is in registers and smaller: P for mma.sync, and the values for wgmma.
    Fine scales differ within a warp's columns, and always multiply the values.
    """
    row = config.row
    use_wgmma = bool(config.schedule.pv_batch)
    size = config.heads // 2  # of one column's accumulator
    kv = kv_state(config, tile)
    state = p_state(tile)
    columns = _warp_columns(config, warp)
    p = SmemB(p_at(config, state), config.heads * 16, config.heads)

    scales_values = bool(row.scale_group) and (use_wgmma or row.has_fine_scales)

    @cache
    def ratios(i: int, first_row: int) -> list[Int32]:
        return load_value_ratios(config, state, columns[i], first_row)

    @cache
    def load_narrow(i: int, first_row: int) -> list[Int32]:
        return ldmatrix(row_at(config, kv, first_row + lane()) + segments[i].offset(columns[i] * 16), transposed=True)

    def value_ratios(i: int, first_row: int) -> list[Int32]:
        """Columns share their ratios as far as a group, or a load of e2m1, reaches."""
        sharing = max(max(row.scale_group, 32) // (64 if config.has_strided_columns else 16), 1)
        return ratios(i - i % sharing, first_row) if scales_values else []

    def fetch_narrow(i: int, first_row: int) -> list[Int32]:
        """Two columns of e2m1 share a load."""
        words = load_narrow(i - i % 2 if segments[i].dtype == "e2m1" else i, first_row)
        if not config.loads_late:
            value_ratios(i, first_row)  # starts their load, whose result is cached
        return words

    def convert_narrow(i: int, first_row: int, k: int, words: list[Int32]) -> Iterator[AFragment]:
        return _convert_narrow(segments[i], i, k, words, value_ratios(i, first_row))

    def fetch_16bit(i: int, first_row: int) -> list[Int32]:
        start = row_at(config, kv, first_row + (lane() >> 4) * 8 + (lane() & 7))
        return ldmatrix(start + segments[i].offset(columns[i] * 16 + (lane() & 8)), transposed=True)

    steps = []
    for first_row in range(0, TILE, 16):
        for i, segment in enumerate(segments):
            k = (row.values.index(segment) * TILE * use_wgmma + first_row) // 16  # wgmma sees the copies of P as one tall B
            if not segment.narrow:
                steps.append(Step(i, partial(fetch_16bit, i, first_row), partial(_convert_16bit, segment, k)))
            elif first_row % 32 == 0:
                steps.append(Step(i, partial(fetch_narrow, i, first_row), partial(convert_narrow, i, first_row, k)))

    if not use_wgmma and not scales_values:  # the ratios come with P
        steps[:EARLY_LOADS] = [step._replace(fetch=step.fetch().copy) for step in steps[:EARLY_LOADS]]
    _wait_p_and_rescale(config, state, acc_o)
    if use_wgmma:
        fence_proxy_async()  # on behalf of the score warps, which have no time to spare
    accs = {i: [acc_o[i * size + j] for j in range(size)] for i in range(len(segments))}
    if use_wgmma:
        accs = gemm_wgmma(accs, steps, p, config.schedule.pv_batch)
    else:
        b = load_b_fragments(p._replace(address=p.address + row.values.index(segments[0]) * config.p_bytes), TILE)
        if row.scale_group and segments[0].narrow and not scales_values:
            pairs = ratios(0, 0) + ratios(0, 32)
            b = [[[mul_pairs("f16", words[j], pairs[2 * k + j]) for j in (0, 1)] for words in octets] for k, octets in enumerate(b)]
        accs = gemm_mma_sync(accs, steps, b)
    for i, acc in accs.items():
        for j, value in enumerate(acc):
            acc_o[i * size + j] = value


def _convert_narrow(segment: RowSegment, column: int, k: int, words: list[Int32], ratios: list[Int32]) -> Iterator[AFragment]:
    """Widen 32 rows of a column to f16, times their ratios if any are given.

    A word holds two channels of two rows. So rows g and g + 8 of the product are the column's channels 2 g and 2 g + 1.
    Of e2m1 it holds four channels: an even column takes the first and the third, and the next column the others.
    """
    words = [prmt(word, 0, 0x3120) for word in words]
    by_channel = [widen_e4m3(e2m1_to_e4m3(word)[column % 2]) if segment.dtype == "e2m1" else WIDEN[segment.dtype](word) for word in words]
    if ratios:
        by_channel = [[mul_pairs("f16", pair, ratio) for pair in pairs] for pairs, ratio in zip(by_channel, ratios, strict=True)]
    for skip in (0, 1):
        yield AFragment("f16", by_channel[2 * skip] + by_channel[2 * skip + 1], k + skip)


def _convert_16bit(segment: RowSegment, k: int, words: list[Int32]) -> Iterator[AFragment]:
    yield AFragment(segment.kind, words, k)


# After the last tile


def _describe_columns(config: DecodeConfig, warp: Int32, is_last: Boolean) -> list[Column]:
    """Work out which pair of channels the thread will hold in each of its columns, after `_finish_columns`."""
    g = lane() >> 2
    columns = []
    segments = zip(_column_segments(config, 0), _column_segments(config, VALUE_WARPS - 1), strict=True)
    for number, (usual, last) in zip(_warp_columns(config, warp), segments, strict=True):
        pair = g if last.narrow else where(is_last | (not usual.narrow), (g >> 1) + (g & 1) * 4, g)
        columns.append(Column(number, pair, wanted=warp < 4 if config.value_dim == 64 else None))
    return columns


def _finish_columns(
    config: DecodeConfig, arguments: Arguments, work: WorkTile, columns: list[Column], is_last: Boolean, acc_o: Any
) -> list[list[Float32]]:
    """Give the thread two neighbouring channels of every column, and apply the caller's value scales. Returns `acc_o` by column."""
    size = config.heads // 2
    finished = []
    segments = zip(_column_segments(config, 0), _column_segments(config, VALUE_WARPS - 1), strict=True)
    for i, (column, (usual, last)) in enumerate(zip(columns, segments, strict=True)):
        acc = [acc_o[i * size + j] for j in range(size)]
        if not last.narrow:
            acc = _pair_channels_if(is_last, acc) if usual.narrow else _pair_channels(acc)
        if config.row.has_channel_scales:
            channel = column.number * 16 + column.pair * 2
            acc = scale_rows(acc, [load_channel_scale(arguments.first.value_scale, work.kv_head, channel + half) for half in (0, 1)])
        finished.append(acc)
    return finished


@cute.jit
def _pair_channels_if(needed: Boolean, acc: list[Float32]) -> list[Float32]:
    if needed:
        acc = _pair_channels(acc)
    return acc


def _pair_channels(acc: list[Float32]) -> list[Float32]:
    """Turn the channels g and g + 8 that 16-bit values leave a thread into two neighbours, by a swap with the thread that has g ^ 1."""
    paired = list(acc)
    odd = lane() & 4 != 0
    for low in (i for i in range(len(acc)) if i % 4 < 2):
        received = shfl_xor(where(odd, acc[low], acc[low + 2]), 4)
        paired[low] = where(odd, received, acc[low])
        paired[low + 2] = where(odd, acc[low + 2], received)
    return paired
