"""Computes a tile's scores, K @ Q^T, dequantising the keys exactly. The first half of the file is the GEMM that pv.py uses as well.

The GEMM is acc += A @ B, A being cache bytes on their way through registers. It is given as a list of steps, each of which loads some
of A and converts it. mma.sync and wgmma lay out A and the accumulator alike: a thread holds rows lane / 4 and lane / 4 + 8 of its
warp's 16, and heads 2 (lane % 4) and the next of every eight. `acc[4 octet + 2 half + i]` belongs to row `half` and head i of these.

A scale that is a power of two can multiply the keys in f16, and so can the e4m3 scale of e2m1 keys.
Any other would be rounded there, which large logits magnify, so it multiplies a float32 accumulator instead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import zip_longest
from operator import add
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from ...formats import BITS
from ...primitives.arithmetic import rcp, where
from ...primitives.asm import as_bits, as_float, pin
from ...primitives.convert import WIDEN, e2m1_to_e4m3, mul_pairs, pack
from ...primitives.mma import ldmatrix, mma_sync, scale_rows, smem_descriptor, wgmma, wgmma_commit, wgmma_fence, wgmma_wait
from ...primitives.threads import lane
from .config import DecodeConfig
from .pipeline import PipelineState, row_at, warp_in_group
from .row import RowSegment
from .scales import MAGNITUDE, RowScales, fine_key_ratio

MIN_RATIO = 2.0**-30  # a scale that will divide is raised to this share of its row's largest, far below any rounding
UNSCALED_GROUP = 128  # mma.sync's latency is hidden by giving each group of this many channels its own accumulator


# The GEMM

Accumulators = dict[int, list[Float32]]  # by number; one that is missing starts from zero
BFragments = list[list[list[Int32]]]  # B in registers: [k][octet of heads][2]


class SmemB(NamedTuple):
    """B in shared memory: [8 rows][head][8]."""

    address: Int32
    pitch: int  # bytes between groups of 8 rows
    heads: int


class AFragment(NamedTuple):
    """16 columns of A, ready for the tensor cores."""

    kind: str
    a: Sequence[Int32]
    k: int  # which 16 rows of B they are multiplied with


class Step(NamedTuple):
    """One load of A, and its conversion. The GEMM decides when each is traced."""

    accumulator: int  # the one that it adds to
    fetch: Callable[[], Any]
    convert: Callable[[Any], Iterable[AFragment]]  # takes what `fetch` gave
    rescale: Sequence[Float32] | None = None  # with wgmma: first multiply the accumulator's two rows by these


def load_b_fragments(b: SmemB, rows: int) -> BFragments:
    first = b.address + (lane() >> 3) * b.pitch + (lane() & 7) * 16
    loads = [[ldmatrix(first + row // 8 * b.pitch + head * 16) for head in range(0, b.heads, 8)] for row in range(0, rows, 32)]
    return [[words[skip : skip + 2] for words in octets] for octets in loads for skip in (0, 2)]


def gemm_mma_sync(accs: Accumulators, steps: Sequence[Step], b: BFragments) -> Accumulators:
    """Run steps on mma.sync. Two neighbouring steps on different accumulators are interleaved, so no mma waits for the one before."""
    accs = dict(accs)
    for pair in _batches(steps, lambda batch, step: len(batch) == 2 or step.accumulator == batch[0].accumulator):
        for fragments in zip_longest(*[step.convert(step.fetch()) for step in pair]):
            for step, fragment in zip(pair, fragments, strict=True):
                if fragment:
                    old = accs.get(step.accumulator) or [Float32(0)] * 4 * len(b[0])
                    new = [mma_sync(fragment.kind, old[4 * octet :][:4], fragment.a, words) for octet, words in enumerate(b[fragment.k])]
                    accs[step.accumulator] = [value for values in new for value in values]
    return accs


def gemm_wgmma(
    accs: Accumulators, steps: Sequence[Step], b: SmemB, batch_size: int, after_last_issue: Callable[[], None] | None = None
) -> Accumulators:
    """Run steps on wgmma. While one batch of them is in the tensor cores, the next is converted and the one after is loaded."""
    accs = dict(accs)
    descriptor = smem_descriptor(b.address, b.pitch, 128)
    batches = _batches(steps, lambda batch, step: len(batch) == batch_size or bool(step.rescale))
    fetched = [step.fetch() for step in batches[0]]
    in_flight: set[int] = set()  # the accumulators of the previous batch
    for batch, next_batch in zip(batches, [*batches[1:], []], strict=True):
        fragments = [(step.accumulator, fragment) for step, words in zip(batch, fetched, strict=True) for fragment in step.convert(words)]
        fragments = [(number, fragment._replace(a=pin(fragment.a))) for number, fragment in fragments]
        fetched = [step.fetch() for step in next_batch]
        if (first := batch[0]).rescale:
            if first.accumulator in in_flight:
                wgmma_wait()
            accs[first.accumulator] = pin(scale_rows(pin(accs[first.accumulator]), first.rescale))
        wgmma_fence()
        for number, (kind, a, k) in fragments:
            accs[number] = wgmma(kind, accs.get(number, b.heads), a, descriptor + k * b.pitch // 8)
        wgmma_commit()
        if after_last_issue and not next_batch:
            after_last_issue()
        wgmma_wait(1 if next_batch else 0)
        in_flight = {step.accumulator for step in batch}
    return {number: pin(acc) for number, acc in accs.items()}


def _batches(steps: Sequence[Step], starts_batch: Callable[[list[Step], Step], bool]) -> list[list[Step]]:
    """Cut the steps into batches. `starts_batch` sees the batch so far and the next step."""
    batches: list[list[Step]] = []
    for step in steps:
        if not batches or starts_batch(batches[-1], step):
            batches.append([])
        batches[-1].append(step)
    return batches


# K @ Q^T


class KeyGroup(NamedTuple):
    """Key channels that share a scale, or an accumulator if they have none."""

    segment: RowSegment
    channels: range
    scale: int | None  # its number in the row


def qk_gemm(
    config: DecodeConfig, kv: PipelineState, query: SmemB | BFragments, scales: Sequence[RowScales], after_last_issue: Callable[[], None]
) -> list[Float32]:
    """Return the thread's `acc_s` for a tile. `scales` holds those of its two rows, or nothing for a plain cache.

    With wgmma, `after_last_issue` is called once the last batch has been issued.
    """
    keys = row_at(config, kv, warp_in_group() * 16 + (lane() & 15)) + (lane() >> 4) * 16
    groups = list(_key_groups(config))
    fine = config.row.has_fine_scales
    if not isinstance(query, SmemB):
        acc_s = _qk_mma_sync(config, keys, groups, query, scales)
        return scale_rows(acc_s, [row.power for row in scales]) if fine else acc_s
    if scales and not (config.row.exact_scales or fine):
        return _qk_wgmma_rescaling(config, keys, groups, query, scales, after_last_issue)
    steps = [step for group in groups for step in _key_steps(config, keys, group, 0, scales)]
    [acc_s] = gemm_wgmma({}, steps, query, config.schedule.qk_batch, after_last_issue).values()
    return scale_rows(acc_s, [row.power for row in scales]) if scales else acc_s


def _qk_mma_sync(
    config: DecodeConfig, keys: Int32, groups: list[KeyGroup], query: BFragments, scales: Sequence[RowScales]
) -> list[Float32]:
    """Give each group an accumulator of its own, two groups at a time, and add them up times their scales."""
    acc_s: list[Float32] = []
    in_keys = scales if config.row.has_fine_scales else ()  # fine scales multiply the keys instead
    for pair in (groups[first : first + 2] for first in range(0, len(groups), 2)):
        interleaved = zip_longest(*[_key_steps(config, keys, group, number, in_keys) for number, group in enumerate(pair)])
        accs = gemm_mma_sync({}, [step for steps in interleaved for step in steps if step], query)
        for number, group in enumerate(pair):
            part = accs[number] if group.scale is None else scale_rows(accs[number], [row.groups[group.scale] for row in scales])
            acc_s = list(map(add, acc_s, part)) if acc_s else part
    return acc_s


def _qk_wgmma_rescaling(
    config: DecodeConfig,
    keys: Int32,
    groups: list[KeyGroup],
    query: SmemB,
    scales: Sequence[RowScales],
    after_last_issue: Callable[[], None],
) -> list[Float32]:
    """Let the groups share a few accumulators. Before a group continues one, that is multiplied by the old scale over the new."""
    pending: dict[int, list[Float32] | None] = {}  # for each accumulator, the scales that it has yet to be multiplied by
    steps: list[Step] = []
    for i, group in enumerate(groups):
        number = i % config.schedule.qk_accumulators
        first, *rest = _key_steps(config, keys, group, number, ())
        current = None if group.scale is None else [row.groups[group.scale] for row in scales]
        if previous := pending.get(number):
            current = current and [_away_from_zero(scale, row) for scale, row in zip(current, scales, strict=True)]
            first = first._replace(rescale=[old * rcp(new) for old, new in zip(previous, current, strict=True)] if current else previous)
        pending[number] = current
        steps += [first, *rest]
    accs = gemm_wgmma({}, steps, query, config.schedule.qk_batch, after_last_issue)
    scaled = [scale_rows(accs[number], last) if last else accs[number] for number, last in pending.items()]
    return [reduce(add, parts) for parts in zip(*scaled, strict=True)]


def _away_from_zero(scale: Float32, row: RowScales) -> Float32:
    """Make a scale safe to divide by."""
    least = row.power * MIN_RATIO
    return where(as_float(as_bits(scale) & MAGNITUDE) < least, least, scale)


def _key_groups(config: DecodeConfig) -> Iterator[KeyGroup]:
    row = config.row
    scale_group = 0 if row.has_fine_scales else row.scale_group
    size = scale_group or min(UNSCALED_GROUP, config.dim // 2)
    for segment in row.keys:
        scaled = segment.narrow and scale_group
        for start in range(segment.channels.start, segment.channels.stop, size):
            yield KeyGroup(segment, range(start, min(start + size, segment.channels.stop)), start // size if scaled else None)


def _key_steps(config: DecodeConfig, keys: Int32, group: KeyGroup, accumulator: int, scales: Sequence[RowScales]) -> list[Step]:
    """List a group's steps, each of which loads 32 bytes of 16 rows. With `scales`, the keys are multiplied by their ratio."""
    segment = group.segment
    if config.row.has_fine_scales:
        starts = group.channels[:: 256 // BITS[segment.dtype]]
        return [
            Step(accumulator, partial(_fetch_fine, config, keys, scales, start), partial(_convert_fine, segment, start)) for start in starts
        ]
    ratios = [row.inverse if group.scale is None else row.groups[group.scale] * row.inverse for row in scales]
    ratio_pairs = [pack(segment.kind, ratio, ratio) for ratio in ratios]

    def scaled(a: Sequence[Int32]) -> Sequence[Int32]:
        return [mul_pairs(segment.kind, pair, ratio_pairs[i % 2]) for i, pair in enumerate(a)] if ratio_pairs else a

    def convert(first_k: int, words: list[Int32]) -> Iterator[AFragment]:
        for k, a in enumerate(
            map(scaled, [_widened(segment.dtype, words[:2]), _widened(segment.dtype, words[2:])] if segment.narrow else [words]), first_k
        ):
            yield AFragment(segment.kind, a, k)
            if config.needs_residual(segment):
                yield AFragment(segment.kind, a, k + (config.dim - segment.channels.start) // 16)

    starts = group.channels[:: 32 if segment.narrow else 16]
    return [Step(accumulator, partial(ldmatrix, keys + segment.offset(start)), partial(convert, start // 16)) for start in starts]


def _widened(dtype: str, words: Sequence[Int32]) -> list[Int32]:
    """Turn four bytes of each of the thread's two rows into an A fragment."""
    upper, lower = (WIDEN[dtype](word) for word in words)
    return [upper[0], lower[0], upper[1], lower[1]]


def _fetch_fine(config: DecodeConfig, keys: Int32, scales: Sequence[RowScales], start: int) -> tuple[list[Int32], list[list[Int32]]]:
    """Load 32 bytes of 16 rows, and the two rows' ratios for each 32 channels in them."""
    [segment] = config.row.keys
    firsts = range(start, start + 256 // BITS[segment.dtype], 32)
    return ldmatrix(keys + segment.offset(start)), [[fine_key_ratio(config, row, first) for row in scales] for first in firsts]


def _convert_fine(segment: RowSegment, start: int, fetched: tuple[list[Int32], list[list[Int32]]]) -> Iterator[AFragment]:
    words, ratios = fetched
    by_step: list[Sequence[Int32]] = [words[:2], words[2:]]
    if segment.dtype == "e2m1":
        by_step = [rows for both in by_step for rows in zip(*map(e2m1_to_e4m3, both), strict=True)]
    for step, both in enumerate(by_step):
        a = [mul_pairs("f16", pair, ratios[step // 2][i % 2]) for i, pair in enumerate(_widened("e4m3", both))]
        yield AFragment("f16", a, start // 16 + step)
