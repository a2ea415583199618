"""Loads eight channels of a cache row into a lane, for any format.

Loading and decoding are separate steps, so that a tile's loads can be in flight while the tile before it is worked on.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from ...common.paging import Place, field_address, row_address
from ...contract import PagedTensor
from ...formats import BITS, KINDS, Segment, Storage
from ...primitives.arithmetic import divide, maximum, to_u64, where
from ...primitives.asm import as_float
from ...primitives.convert import E2M1_AS_E4M3, WIDEN, e2m1_to_e4m3, mul_pairs, pack, prmt, unpack, widen_e4m3
from ...primitives.memory import load_if, load_words_if

LANE_CHANNELS = 8


class Row(NamedTuple):
    """One row of one KV head, in the keys or in the values."""

    tensor: PagedTensor
    page_size: Int32
    kv_head: Int32
    place: Place
    present: Boolean


class Channels(NamedTuple):
    """The eight channels of a row that a lane wants."""

    first: Int32
    among: range  # where `first` lies, as far as it is known at compile time


class Piece(NamedTuple):
    """Eight channels: four pairs in the query's type, times a factor that is kept apart so that it costs no precision."""

    pairs: list[Int32]
    factor: Float32 | None = None  # the same for all 32 channels of a step


def fetch(storage: Storage, row: Row, channels: Channels) -> list[Int32]:
    """Start the loads, and use none of their results. A row that is not present is not read, and decodes to zeros."""
    if not storage.packed:
        size = BITS[KINDS[storage.dtype]] // 8
        return load_words_if(row.present, row_address(row.tensor, row.place, row.kv_head) + to_u64(channels.first * size), 2 * size)
    words, segments = [], _segments(storage, channels)
    for span, (data, scales) in segments.items():
        channel = channels.first - span.start
        wanted = row.present if len(segments) == 1 else row.present & (channel >= 0) & (channel < len(span))
        source = field_address(storage.packed, data, row.tensor, row.place, row.page_size, channel)
        words += load_words_if(wanted, source, _data_words(segments[span]))
        if scales:
            source = field_address(storage.packed, scales, row.tensor, row.place, row.page_size, divide(channel, segments[span].group))
            words.append(load_if(wanted, source, 0, element=f"u{BITS[scales.dtype]}"))
    return words


def decode(storage: Storage, kind: str, words: list[Int32], channels: Channels) -> Piece:
    """Turn what `fetch` gave into pairs of the query's `kind`. 8-bit and 4-bit elements convert to either kind exactly."""
    if not storage.packed:
        return Piece(_to_pairs(KINDS[storage.dtype], kind, words))
    piece = None
    for span, segment in _segments(storage, channels).items():
        count = _data_words(segment) + bool(segment.scales)
        own, words = _decode_segment(segment, kind, words[:count]), words[count:]
        piece = own if piece is None else _either(channels.first < span.start, piece, own)
    assert piece is not None
    return piece


def _segments(storage: Storage, channels: Channels) -> dict[range, Segment]:
    """The segments that the lane's channels may belong to."""
    assert storage.packed
    among = channels.among
    return {span: segment for span, segment in storage.packed.by_channels.items() if span.start < among.stop and among.start < span.stop}


def _data_words(segment: Segment) -> int:
    return LANE_CHANNELS * BITS[segment.data.dtype] // 32


def _decode_segment(segment: Segment, kind: str, words: list[Int32]) -> Piece:
    dtype = segment.data.dtype
    if not segment.scales:
        return Piece(_to_pairs(dtype, kind, words))
    *words, word = words
    if segment.scales.dtype == "e4m3":  # of e2m1: their product has six significant bits, which either kind holds
        even, odd = e2m1_to_e4m3(words[0])
        scale = mul_pairs("f16", widen_e4m3(prmt(word, 0, 0))[0], pack("f16", 1 / E2M1_AS_E4M3, 1 / E2M1_AS_E4M3))
        pairs = [mul_pairs("f16", pair, scale) for order in (0x5140, 0x7362) for pair in widen_e4m3(prmt(even, odd, order))]
        return Piece(_to_pairs("f16", kind, pairs))
    bits = word if segment.scales.dtype == "f32" else maximum(word << 23, 1 << 22)  # e8m0's 0 stands for 2^-127, a subnormal number
    return Piece(_to_pairs(dtype, kind, words), as_float(bits))


def _to_pairs(dtype: str, kind: str, words: list[Int32]) -> list[Int32]:
    if dtype in WIDEN:
        dtype, words = "f16", [pair for word in words for pair in WIDEN[dtype](word)]
    return words if dtype == kind else [pack(kind, *unpack(dtype, pair)) for pair in words]


def _either(condition: Boolean, yes: Piece, no: Piece) -> Piece:
    factors = [1.0 if piece.factor is None else piece.factor for piece in (yes, no)]
    return Piece([where(condition, a, b) for a, b in zip(yes.pairs, no.pairs, strict=True)], where(condition, *factors))
