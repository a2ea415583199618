"""Puts the block's query heads in shared memory as the tensor cores want them. The value warps do it while the first rows travel.

Narrow keys are widened to f16, so beside them each head is multiplied by the power of two that brings its largest element just
under 2^15. That loses nothing of a bfloat16 query but elements 2^-32 of the largest. The inverse goes into the head's `unit`.
"""

from functools import partial, reduce
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from ...common.lse import LOWEST, load_sink
from ...contract import Scales
from ...primitives.arithmetic import LOG2_E, fmax, maximum, minimum, rcp, to_u64
from ...primitives.asm import as_bits, as_float
from ...primitives.cluster import cp_async_bulk, mbarrier_arrive_expect_tx, mbarrier_wait
from ...primitives.convert import max_abs_pairs, mul_pairs, pack, unpack
from ...primitives.memory import load_if, load_words, store
from ...primitives.mma import fence_proxy_async
from ...primitives.threads import (
    bar_arrive,
    bar_sync,
    lane,
    pdl_trigger,
    pdl_wait,
    reduce_lanes,
    redux,
    thread,
)
from ..arguments import Arguments
from .block import BARRIERS_READY, QUERY_READY, STAGERS, Task, own_head_address, shared
from .layout import WARPGROUP, DecodeConfig
from .row import Span

MAGNITUDE = 0x7FFFFFFF
LEAST_EXPONENT = 32  # biased; keeps the factor and its inverse normal numbers when a head is all zeros


class Chunk(NamedTuple):
    """Eight channels of one head."""

    span: Span
    number: Int32
    wanted: Boolean  # otherwise it repeats the span's last chunk
    words: list[Int32]


def stage_query(config: DecodeConfig, arguments: Arguments, task: Task) -> None:
    """Each of the eight warps takes an eighth of the heads, with at least eight lanes to a head so that no banks conflict."""
    offsets, lanes, own = config.offsets, max(8, 32 // config.octets), thread() & 2 * WARPGROUP - 1
    _fetch_query(config, arguments, task)
    sink = load_sink(arguments.sink, task.first_head + own, own < task.heads)
    scale = arguments.scale * LOG2_E
    if config.row.has_channel_scales:
        scale *= _stage_key_scales(config, arguments.first.key_scale, task.kv_head)

    heads = [(own >> 5) * config.octets + skip + (lane() >> lanes.bit_length() - 1) for skip in range(0, config.octets, 32 // lanes)]
    mbarrier_wait(shared(offsets.query_landed))
    loaded = [_load_head(config, minimum(head, task.heads - 1), lanes) for head in heads]
    store(shared(offsets.exact), 0, when=own == 0)
    bar_sync(STAGERS, 2 * WARPGROUP)  # the new order takes the place of the old
    for head, chunks in zip(heads, loaded, strict=True):
        factor, inverse = _fit_to_f16(config, chunks, lanes) if config.row.keys[0].narrow else (None, 1.0)
        for chunk in chunks:
            _store_chunk(config, head, chunk, factor)
        store(shared(offsets.units + head * 4), scale * inverse, when=lane() & lanes - 1 == 0)
    store(shared(offsets.tops + own * 4), LOWEST, when=own < config.heads)
    store(shared(offsets.shifts + own * 4), 0.0, when=own < config.heads)
    store(shared(offsets.sinks + own * 4), sink * LOG2_E, when=own < config.heads)
    if not config.holds_query:
        fence_proxy_async()
    bar_arrive(QUERY_READY, 3 * WARPGROUP)


def load_channel_scale(scales: Scales, kv_head: Int32, channel: Int32) -> Float32:
    address = scales.address + to_u64(kv_head * scales.head_stride + channel * scales.channel_stride)
    return load_if(scales.address != 0, address, 1.0, Float32)


def _fetch_query(config: DecodeConfig, arguments: Arguments, task: Task) -> None:
    """Head after head, by bulk copies: this many ordinary loads would block the gatherers' own for a microsecond."""
    landed, size, head = shared(config.offsets.query_landed), config.dim * 2, (thread() >> 5 & 7) * config.octets + lane()
    address, wanted = own_head_address(arguments.query, task, head), (lane() < config.octets) & (head < task.heads)
    bar_sync(BARRIERS_READY, config.threads)
    mbarrier_arrive_expect_tx(landed, task.heads * size, when=thread() == 2 * WARPGROUP)
    pdl_wait()
    cp_async_bulk(shared(config.offsets.query + head * size), address, size, landed, when=wanted)
    pdl_trigger()


def _load_head(config: DecodeConfig, head: Int32, lanes: int) -> list[Chunk]:
    address, chunks = shared(config.offsets.query + head * (config.dim * 2)), []
    for span in config.row.keys:
        end = span.channels.stop // 8
        for start in range(span.channels.start // 8, end, lanes):
            number, wanted = start + (lane() & lanes - 1), Boolean(True)
            if start + lanes > end:
                number, wanted = minimum(number, end - 1), number < end
            chunks.append(Chunk(span, number, wanted, load_words(address + number * 16, 4)))
    return chunks


def _stage_key_scales(config: DecodeConfig, scales: Scales, kv_head: Int32) -> Float32:
    """Stores them divided by the largest, which it returns. A single scale thus becomes ones, and rounds no query."""
    values = [load_channel_scale(scales, kv_head, start + lane()) for start in range(0, config.dim, 32)]
    largest = as_float(redux(reduce(maximum, [as_bits(value) & MAGNITUDE for value in values], Int32(1 << 23)), "max.s32"))
    for number, value in enumerate(values):
        target = shared(config.offsets.key_scales + (number * 32 + lane()) * 4)
        store(target, value * rcp(largest), when=thread() >> 5 & 7 == 0)
    return largest


def _fit_to_f16(config: DecodeConfig, chunks: list[Chunk], lanes: int) -> tuple[Float32, Float32]:
    """The head's power of two, and its inverse."""
    pair = reduce(partial(max_abs_pairs, config.kind), [word for chunk in chunks for word in chunk.words])
    largest = reduce_lanes(fmax(*unpack(config.kind, pair & 0x7FFF7FFF)), fmax, lanes)
    exponent = maximum(as_bits(largest) >> 23 & 0xFF, LEAST_EXPONENT)
    return as_float(2 * 127 + 14 - exponent << 23), as_float(exponent - 14 << 23)


def _store_chunk(config: DecodeConfig, head: Int32, chunk: Chunk, factor: Float32 | None) -> None:
    span, words = chunk.span, chunk.words
    if factor is not None and config.kind == "bf16" and not config.row.has_channel_scales:  # the same as below, in fewer instructions
        words = [mul_pairs("bf16", word, pack("bf16", factor, factor)) for word in words]
        words = [pack("f16", *unpack("bf16", word)) for word in words] if span.narrow else words
    elif factor is not None:
        values = [value * factor for word in words for value in unpack(config.kind, word)]
        if config.row.has_channel_scales:
            scales = [load_words(shared(config.offsets.key_scales + chunk.number * 32 + skip), 4, Float32) for skip in (0, 16)]
            values = [value * scale for value, scale in zip(values, scales[0] + scales[1], strict=True)]
        words = [pack(span.kind, *values[i : i + 2]) for i in range(0, 8, 2)]
    _store_words(config, head, chunk, words)
    if config.needs_remainder(span):
        rounded = [value for word in words for value in unpack(span.kind, word)]
        rest = [pack(span.kind, values[i] - rounded[i], values[i + 1] - rounded[i + 1]) for i in range(0, 8, 2)]
        _store_words(config, head, chunk._replace(number=chunk.number + (config.dim - span.channels.start) // 8), rest)


def _store_words(config: DecodeConfig, head: Int32, chunk: Chunk, words: list[Int32]) -> None:
    first, pitch = shared(config.offsets.query + head * 16), config.query_pitch
    if not chunk.span.narrow:
        store(first + chunk.number * pitch, *words, when=chunk.wanted)
        return
    # A thread gets four neighbouring key bytes and offers them as channels 2t, 2t + 1, 2t + 8 and 2t + 9: the query follows suit.
    for half in (0, 1):
        store(first + ((chunk.number & -2) + half) * pitch + (chunk.number & 1) * 8, *words[half::2], when=chunk.wanted)
