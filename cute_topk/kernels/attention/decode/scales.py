"""A packed row's scales. The *row's power* is a power of two that leaves each of them a *ratio* that fits f16.

The score warps decode the scales, and pass the ratios on to the value warps in a table that belongs to the tile's P stage.
Up to eight scales a row are decoded by every thread that has the row. *Fine* scales, one for 32 or 16 channels, are too many for
that: each lane of a quad decodes a quarter of them, and fetches the others by shuffles as the keys need them.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from ...primitives.arithmetic import divide, fmax, maximum, shift_right, where
from ...primitives.asm import as_bits, as_float
from ...primitives.convert import E2M1_AS_E4M3, max_u16x2, mul_pairs, pack, prmt, widen_e4m3
from ...primitives.memory import load, load_words, store_narrow
from ...primitives.mma import ldmatrix, stmatrix
from ...primitives.threads import lane, shfl
from ..softmax import reduce_quad
from .config import DecodeConfig
from .pipeline import PipelineState, row_at, scale_ratios_at, warp_in_group

EXPONENT, MAGNITUDE = 0x7F800000, 0x7FFFFFFF  # masks of a float32
MIN_POWER_EXPONENT = -60  # for a row whose scales are all zero
MAX_FINE_EXPONENT = 7  # of a fine e8m0 ratio: 448 times that still fits f16, and ratios 21 octaves below it are still normal


class RowScales(NamedTuple):
    """The scales of one of a thread's two rows."""

    groups: list[Any]  # a float32 scale for each group of channels; of fine scales, the lane's own ratios as f16 pairs
    power: Float32
    inverse: Float32  # of the power
    exponent: Float32  # its base-2 logarithm


def load_row_scales(config: DecodeConfig, kv: PipelineState, half: int) -> RowScales:
    row = config.row
    address = row_at(config, kv, warp_in_group() * 16 + half * 8 + (lane() >> 2)) + row.scales_at
    if row.has_fine_scales:
        words = [load(address + (first + (lane() & 3)) * 4) for first in range(0, row.scale_words, 4)]
        groups, power = _fine_e8m0(words) if row.scale_dtype == "e8m0" else _fine_e4m3(words)
    else:
        bits = row.decode_scales(load_words(address, row.scale_words))
        power = as_bits(reduce(fmax, [as_float(value & MAGNITUDE) for value in bits], Float32(2.0**MIN_POWER_EXPONENT))) & EXPONENT
        groups = [as_float(value) for value in bits]
    return RowScales(groups, as_float(power), inverse=as_float((254 << 23) - power), exponent=Float32((power >> 23) - 127))


def _fine_e8m0(words: list[Int32]) -> tuple[list[Int32], Int32]:
    """Return the ratios and the bits of the power. Both stay exponents, two to a word, until the last shift makes f16 of them."""
    pairs = [prmt(word, 0, order) for word in words for order in (0x4140, 0x4342)]
    largest = reduce(max_u16x2, pairs)
    largest = reduce_quad(maximum(largest & 0xFFFF, shift_right(largest, 16)), maximum)
    power = maximum(largest - MAX_FINE_EXPONENT, 127 + MIN_POWER_EXPONENT)
    zero = (power - 15) * 0x10001  # the scale whose ratio has an f16 exponent of 0. It and smaller ones become 0.
    return [max_u16x2(pair, zero) - zero << 10 for pair in pairs], power << 23


def _fine_e4m3(words: list[Int32]) -> tuple[list[Int32], Int32]:
    """The products of e2m1 values and e4m3 scales fit f16 as they are, so the power is 1."""
    gain = pack("f16", 1 / E2M1_AS_E4M3, 1 / E2M1_AS_E4M3)
    return [mul_pairs("f16", pair, gain) for word in words for pair in widen_e4m3(word)], Int32(127 << 23)


def fine_key_ratio(config: DecodeConfig, scales: RowScales, first_channel: int) -> Int32:
    """Return, twice in a pair, the ratio of the thread's own keys among the 32 channels from this one on."""
    pair, half = divmod(first_channel // config.row.scale_group, 2)
    both = shfl(scales.groups[pair // 8 * 2 + pair % 2], lane() & ~3 | pair // 2 % 4)
    if config.row.scale_group == 32:
        return prmt(both, 0, 0x3232 if half else 0x1010)
    return prmt(both, 0, where(lane() & 2 == 0, 0x1010, 0x3232))  # lanes 0 and 1 of a quad have the first 16 channels


def lane_ratios(config: DecodeConfig, scales: Sequence[RowScales]) -> list[Int32]:
    """Return the thread's share of the table, as f16 pairs. Four lanes hold the same two rows, so each takes a quarter of the groups."""
    if config.row.has_fine_scales:
        return [pair for both in zip(*(row.groups for row in scales), strict=True) for pair in both]

    def for_lane(groups: list[Float32]) -> Float32:
        return reduce(lambda chosen, i: where(lane() & 3 == i, groups[i], chosen), range(1, len(groups)), groups[0])

    count = len(scales[0].groups) if scales else 0
    return [pack("f16", *(for_lane(row.groups[first : first + 4]) * row.inverse for row in scales)) for first in range(0, count, 4)]


def store_ratios(config: DecodeConfig, state: PipelineState, ratios: list[Int32]) -> None:
    """Write what `lane_ratios` gave. The table of fine scales is simply [group][row], which stmatrix makes by transposing."""
    if config.row.has_fine_scales:
        group = (lane() >> 1 & 3) * 4 + (lane() >> 4) * 2 + (lane() & 1)
        for first in range(0, len(ratios), 4):
            target = scale_ratios_at(config, state, 4 * first + group, 0) + warp_in_group() * 32 + (lane() & 8) * 2
            stmatrix(target, *ratios[first : first + 4], transposed=True)
        return
    for i, pair in enumerate(ratios):
        group = 4 * i + (lane() & 3)
        row = lane() >> 2
        target = scale_ratios_at(config, state, group, row >> 1) + warp_in_group() * 8 + (row & 1) * 2
        for half in (0, 1):
            store_narrow(target + half * 4, pair >> 16 * half, 16, when=group < config.row.scale_count)


def load_value_ratios(config: DecodeConfig, state: PipelineState, column: Int32, first_row: int) -> list[Int32]:
    """Load the ratios of the thread's values in a column of 16 channels, for its pair of rows in each eight of these 32."""
    row = config.row
    if not row.has_fine_scales:
        return load_words(scale_ratios_at(config, state, divide(column * 16, row.scale_group), lane() & 3) + first_row // 2, 4)
    channel = column * 16 + (4 * (lane() & 7) if row.values[0].dtype == "e2m1" else 0)  # of e2m1, quad g has four channels of 32
    return ldmatrix(scale_ratios_at(config, state, divide(channel, row.scale_group), 0) + (first_row + (lane() & 24)) * 2)
