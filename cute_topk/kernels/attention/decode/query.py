"""Puts the block's query heads in shared memory as the B operand of K @ Q^T. The value warps do it while the first rows are in flight.

Narrow keys are widened to f16, so the query must be f16 too. Each head is first multiplied by the power of two that brings its
largest element just under 2^15. That loses nothing of a bfloat16 query but elements 2^-32 of the largest. The inverse goes into the
head's `logit_scales`.
"""

from functools import partial, reduce
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from ...common.lse import LOWEST, load_sink
from ...contract import Scales
from ...primitives.arithmetic import LOG2_E, fmax, maximum, minimum, rcp, to_u64, where, where_record
from ...primitives.asm import as_bits, as_float
from ...primitives.cluster import cp_async_bulk, mbarrier_arrive_expect_tx, mbarrier_wait
from ...primitives.convert import max_abs_pairs, mul_pairs, pack, pack_pairs, prmt, unpack
from ...primitives.memory import load_if, load_words, store
from ...primitives.mma import fence_proxy_async
from ...primitives.threads import bar_arrive, bar_sync, lane, reduce_lanes, redux, thread
from ..arguments import Arguments
from .config import WARPGROUP, DecodeConfig
from .pipeline import MBARRIERS_READY, Q_READY, VALUE_SYNC, WorkTile, is_part, smem_at, wait_for_inputs, work_head_address
from .row import RowSegment

MAGNITUDE = 0x7FFFFFFF
MIN_EXPONENT = 32  # biased; keeps the power of two and its inverse normal numbers when a head is all zeros


class Chunk(NamedTuple):
    """Eight channels of one head."""

    segment: RowSegment  # of the keys that they are multiplied with
    number: Int32  # the first channel over 8
    valid: Boolean  # otherwise it repeats the segment's last chunk
    words: list[Int32]


def prepare_query(config: DecodeConfig, arguments: Arguments, work: WorkTile) -> None:
    """Load, scale and rearrange the query, initialise the softmax's tables, and arrive at Q_READY.

    Each of the eight warps takes an eighth of the heads, with at least eight lanes to a head so that no banks conflict.
    """
    offsets = config.offsets
    lanes = max(8, 32 // config.octets)  # per head
    tid = thread() & 2 * WARPGROUP - 1  # among the value warps
    _start_query_copy(config, arguments, work)
    sink = load_sink(arguments.sink, work.first_head + tid, (tid < work.heads) & ~is_part(config, arguments))
    scale = arguments.scale * LOG2_E
    if config.row.has_channel_scales:
        scale *= _store_key_scales(config, arguments.first.key_scale, work.kv_head)

    heads = [(tid >> 5) * config.octets + skip + (lane() >> lanes.bit_length() - 1) for skip in range(0, config.octets, 32 // lanes)]
    mbarrier_wait(smem_at(offsets.q_full))
    store(smem_at(offsets.exact_mode), 0, when=tid == 0)
    for view in reversed(config.queries):
        loaded = [_load_head(view, minimum(head, work.heads - 1), lanes) for head in heads]
        if view.source == 0:
            bar_sync(VALUE_SYNC, 2 * WARPGROUP)  # this copy is rearranged in place, so every warp must have read its heads
        for head, chunks in zip(heads, loaded, strict=True):
            power, inverse = _fit_to_f16(view, chunks, lanes) if view.row.keys[0].narrow else (None, 1.0)
            for chunk in chunks:
                _convert_and_store(view, head, chunk, power)
            store(smem_at(view.logit_scales_at + head * 4), scale * inverse, when=lane() & lanes - 1 == 0)
    store(smem_at(offsets.row_max + tid * 4), LOWEST, when=tid < config.heads)
    store(smem_at(offsets.shifts + tid * 4), 0.0, when=tid < config.heads)
    store(smem_at(offsets.sinks + tid * 4), sink * LOG2_E, when=tid < config.heads)
    if not config.q_in_registers:
        fence_proxy_async()
    bar_arrive(Q_READY, 3 * WARPGROUP)


def load_channel_scale(scales: Scales, kv_head: Int32, channel: Int32) -> Float32:
    """Load the caller's scale for one channel, or 1 if there is none."""
    address = scales.address + to_u64(kv_head * scales.head_stride + channel * scales.channel_stride)
    return load_if(scales.address != 0, address, 1.0, Float32)


def _start_query_copy(config: DecodeConfig, arguments: Arguments, work: WorkTile) -> None:
    """Start one bulk copy for each head. This many ordinary loads would hold up the gather warps' loads for a microsecond."""
    full = smem_at(config.offsets.q_full)
    size = config.dim * 2
    head = (thread() >> 5 & 7) * config.octets + (lane() & 7)
    is_rest = lane() >= 8  # the next eight lanes copy the heads' second tensor, if they have one
    start = where(is_rest, arguments.query_split * 2, 0)
    own_size = where(is_rest, size - start, arguments.query_split * 2)
    address = work_head_address(where_record(is_rest, arguments.query_rest, arguments.query), work, head)
    wanted = (lane() & ~8 < config.octets) & (head < work.heads) & (own_size > 0)
    bar_sync(MBARRIERS_READY, config.threads)
    mbarrier_arrive_expect_tx(full, work.heads * size, when=thread() == 2 * WARPGROUP)
    wait_for_inputs(arguments)
    cp_async_bulk(smem_at(config.offsets.q + head * size + start), address, own_size, full, when=wanted)


def _load_head(config: DecodeConfig, head: Int32, lanes: int) -> list[Chunk]:
    """Load this lane's chunks of a head, from where the bulk copy put it. So many lanes take the chunks round-robin."""
    address = smem_at(config.offsets.q + head * (config.dim * 2))
    chunks = []
    for segment in config.row.keys:
        end = segment.channels.stop // 8
        for start in range(segment.channels.start // 8, end, lanes):
            number, valid = start + (lane() & lanes - 1), Boolean(True)
            if start + lanes > end:
                number, valid = minimum(number, end - 1), number < end
            chunks.append(Chunk(segment, number, valid, load_words(address + number * 16, 4)))
    return chunks


def _store_key_scales(config: DecodeConfig, scales: Scales, kv_head: Int32) -> Float32:
    """Store the keys' channel scales divided by the largest, and return that. A single scale thus becomes ones, and rounds no query."""
    values = [load_channel_scale(scales, kv_head, start + lane()) for start in range(0, config.dim, 32)]
    largest = as_float(redux(reduce(maximum, [as_bits(value) & MAGNITUDE for value in values], Int32(1 << 23)), "max.s32"))
    for i, value in enumerate(values):
        target = smem_at(config.offsets.key_scales + (i * 32 + lane()) * 4)
        store(target, value * rcp(largest), when=thread() >> 5 & 7 == 0)
    return largest


def _fit_to_f16(config: DecodeConfig, chunks: list[Chunk], lanes: int) -> tuple[Float32, Float32]:
    """Return the power of two that brings a head's largest element just under 2^15, and its inverse."""
    pair = reduce(partial(max_abs_pairs, config.kind), [word for chunk in chunks for word in chunk.words])
    largest = reduce_lanes(fmax(*unpack(config.kind, pair & 0x7FFF7FFF)), fmax, lanes)
    exponent = maximum(as_bits(largest) >> 23 & 0xFF, MIN_EXPONENT)
    return as_float(2 * 127 + 14 - exponent << 23), as_float(exponent - 14 << 23)


def _convert_and_store(config: DecodeConfig, head: Int32, chunk: Chunk, power: Float32 | None) -> None:
    """Multiply a chunk by its head's power of two and the key scales, round it to its keys' type, and store it with any residual."""
    segment, words = chunk.segment, chunk.words
    if power is not None and config.kind == "bf16" and not config.row.has_channel_scales:  # the same as below, in fewer instructions
        words = [mul_pairs("bf16", word, pack("bf16", power, power)) for word in words]
        words = [pack("f16", *unpack("bf16", word)) for word in words] if segment.narrow else words
    elif power is not None:
        values = [value * power for word in words for value in unpack(config.kind, word)]
        if config.row.has_channel_scales:
            scales = [load_words(smem_at(config.offsets.key_scales + chunk.number * 32 + skip), 4, Float32) for skip in (0, 16)]
            values = [value * scale for value, scale in zip(values, scales[0] + scales[1], strict=True)]
        words = pack_pairs(segment.kind, values)
    _store_chunk(config, head, chunk, words)
    if config.needs_residual(segment):
        rounded = [value for word in words for value in unpack(segment.kind, word)]
        residual = [pack(segment.kind, values[i] - rounded[i], values[i + 1] - rounded[i + 1]) for i in range(0, 8, 2)]
        _store_chunk(config, head, chunk._replace(number=chunk.number + (config.dim - segment.channels.start) // 8), residual)


def _store_chunk(config: DecodeConfig, head: Int32, chunk: Chunk, words: list[Int32]) -> None:
    first = smem_at(config.q_at + head * 16)
    if not chunk.segment.narrow:
        store(first + chunk.number * config.q_pitch, *words, when=chunk.valid)
        return
    if chunk.segment.dtype == "e2m1":
        # Thread t gets eight neighbouring channels of 32. One product takes the even ones, and the next the odd ones.
        pairs = [prmt(words[skip], words[skip + 1], order) for order in (0x5410, 0x7632) for skip in (0, 2)]
        for group, pair in enumerate(pairs):
            store(first + ((chunk.number & -4) + group) * config.q_pitch + (chunk.number & 3) * 4, pair, when=chunk.valid)
        return
    # ldmatrix gives thread t four neighbouring key bytes, which the product takes as its k = 2t, 2t + 1, 2t + 8 and 2t + 9.
    # The query's channels are permuted to match.
    for half in (0, 1):
        store(first + ((chunk.number & -2) + half) * config.q_pitch + (chunk.number & 1) * 8, *words[half::2], when=chunk.valid)
