"""The dot products of a tile's keys with the query, dequantised exactly.

A scale that is a power of two can multiply the keys in f16. Any other would be rounded there, which large logits magnify, so it
multiplies a float32 sum instead.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import zip_longest
from operator import add
from typing import NamedTuple

from cutlass import Float32, Int32

from ...primitives.arithmetic import fmax, rcp, where
from ...primitives.asm import as_bits, as_float
from ...primitives.convert import WIDEN, mul_pairs, pack
from ...primitives.memory import load_words
from ...primitives.mma import ldmatrix, scale_rows
from ...primitives.threads import lane
from .block import Turn, row_at, warp_in_group
from .layout import DecodeConfig
from .products import Fragments, Operand, Step, Term, multiply_by_group, multiply_by_warp
from .row import Span

EXPONENT, MAGNITUDE = 0x7F800000, 0x7FFFFFFF
LEAST_POWER = 2.0**-60  # for a row whose scales are all zero
LEAST_RATIO = 2.0**-30  # a scale that will divide is raised to this share of its row's largest, far below any rounding
UNSCALED_GROUP = 128  # mma.sync's latency is hidden by giving each group of this many channels its own accumulator


class RowScales(NamedTuple):
    """A row's scales, and a power of two that leaves each of them a ratio below 2."""

    groups: list[Float32]
    power: Float32
    inverse: Float32  # of the power
    exponent: Float32  # its logarithm


class Group(NamedTuple):
    """Key channels that share a scale."""

    span: Span
    channels: range
    scale: int | None  # its number in the row


def load_row_scales(config: DecodeConfig, stage: Turn, half: int) -> RowScales:
    """Of the thread's upper or lower row."""
    row = config.row
    words = load_words(row_at(config, stage, warp_in_group() * 16 + half * 8 + (lane() >> 2)) + row.scales_at, row.scale_words)
    bits = row.decode_scales(words)
    power = as_bits(reduce(fmax, [as_float(value & MAGNITUDE) for value in bits], Float32(LEAST_POWER))) & EXPONENT
    return RowScales([as_float(value) for value in bits], as_float(power), as_float((254 << 23) - power), Float32((power >> 23) - 127))


def dot_products(
    config: DecodeConfig, stage: Turn, query: Operand | Fragments, scales: Sequence[RowScales], nearly_done: Callable[[], None]
) -> list[Float32]:
    """The thread's share, numbered as the sums of a product. `scales` holds its two rows', or nothing."""
    keys = row_at(config, stage, warp_in_group() * 16 + (lane() & 15)) + (lane() >> 4) * 16
    groups = list(_groups(config))
    if not isinstance(query, Operand):
        return _with_partial_sums(config, keys, groups, query, scales)
    if scales and not config.row.exact_scales:
        return _with_running_sums(config, keys, groups, query, scales, nearly_done)
    steps = [step for group in groups for step in _steps(config, keys, group, 0, scales)]
    [sums] = multiply_by_group({}, steps, query, config.schedule.score_batch, nearly_done).values()
    return scale_rows(sums, [row.power for row in scales]) if scales else sums


def _with_partial_sums(
    config: DecodeConfig, keys: Int32, groups: list[Group], query: Fragments, scales: Sequence[RowScales]
) -> list[Float32]:
    """An accumulator for each group, two groups at a time."""
    total: list[Float32] = []
    for pair in (groups[first : first + 2] for first in range(0, len(groups), 2)):
        turns = zip_longest(*[_steps(config, keys, group, chain, ()) for chain, group in enumerate(pair)])
        sums = multiply_by_warp({}, [step for turn in turns for step in turn if step], query)
        for chain, group in enumerate(pair):
            part = sums[chain] if group.scale is None else scale_rows(sums[chain], [row.groups[group.scale] for row in scales])
            total = list(map(add, total, part)) if total else part
    return total


def _with_running_sums(
    config: DecodeConfig, keys: Int32, groups: list[Group], query: Operand, scales: Sequence[RowScales], nearly_done: Callable[[], None]
) -> list[Float32]:
    """A group continues an earlier group's sum, once that has been multiplied by the old scale over the new one."""
    owed: dict[int, list[Float32] | None] = {}  # for each accumulator, the scales that it has yet to be multiplied by
    steps: list[Step] = []
    for number, group in enumerate(groups):
        chain = number % config.schedule.chains
        first, *rest = _steps(config, keys, group, chain, ())
        own = None if group.scale is None else [row.groups[group.scale] for row in scales]
        if before := owed.get(chain):
            own = own and [_as_divisor(scale, row) for scale, row in zip(own, scales, strict=True)]
            first = first._replace(rescale=[old * rcp(new) for old, new in zip(before, own, strict=True)] if own else before)
        owed[chain] = own
        steps += [first, *rest]
    sums = multiply_by_group({}, steps, query, config.schedule.score_batch, nearly_done)
    terms = [scale_rows(sums[chain], own) if own else sums[chain] for chain, own in owed.items()]
    return [reduce(add, parts) for parts in zip(*terms, strict=True)]


def _groups(config: DecodeConfig) -> Iterator[Group]:
    row = config.row
    for span in row.keys:
        size, scaled = row.scale_group or min(UNSCALED_GROUP, config.dim // 2), span.narrow and row.scale_group
        for start in range(span.channels.start, span.channels.stop, size):
            yield Group(span, range(start, min(start + size, span.channels.stop)), start // size if scaled else None)


def _as_divisor(scale: Float32, row: RowScales) -> Float32:
    least = row.power * LEAST_RATIO
    return where(as_float(as_bits(scale) & MAGNITUDE) < least, least, scale)


def _steps(config: DecodeConfig, keys: Int32, group: Group, chain: int, scales: Sequence[RowScales]) -> list[Step]:
    """Each loads 32 bytes of 16 rows. With `scales`, the keys are multiplied by their scale over their row's power."""
    span = group.span
    ratios = [row.inverse if group.scale is None else row.groups[group.scale] * row.inverse for row in scales]
    factors = [pack(span.kind, ratio, ratio) for ratio in ratios]

    def scaled(a: Sequence[Int32]) -> Sequence[Int32]:
        return [mul_pairs(span.kind, pair, factors[number % 2]) for number, pair in enumerate(a)] if factors else a

    def widened(words: list[Int32]) -> list[Int32]:
        upper, lower = (WIDEN[span.element](word) for word in words)
        return [upper[0], lower[0], upper[1], lower[1]]

    def convert(first: int, words: list[Int32]) -> Iterator[Term]:
        for k, a in enumerate(map(scaled, [widened(words[:2]), widened(words[2:])] if span.narrow else [words]), first):
            yield Term(span.kind, a, k)
            if config.needs_remainder(span):
                yield Term(span.kind, a, k + (config.dim - span.channels.start) // 16)

    starts = group.channels[:: 32 if span.narrow else 16]
    return [Step(chain, partial(ldmatrix, keys + span.offset(start)), partial(convert, start // 16)) for start in starts]
