"""Finds the token, heads and channels that a lane works on, and loads eight channels of a cache row into it, for any format.

`fetch` and `decode` are separate steps, so that a tile's loads can be in flight during the arithmetic of the tile before it.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ...common.paging import Place, field_address, row_address
from ...contract import PagedTensor, Scales
from ...formats import BITS, KINDS, Segment, Storage
from ...primitives.arithmetic import divide, maximum, to_u64, where
from ...primitives.asm import as_float
from ...primitives.cluster import cluster_id, cluster_rank, cluster_size
from ...primitives.convert import E2M1_AS_E4M3, WIDEN, e2m1_to_e4m3, mul_pairs, pack, prmt, unpack, widen_e4m3
from ...primitives.memory import load_if, load_words_if, smem_base
from ...primitives.threads import lane, shfl, warp
from ..arguments import Arguments
from .config import HEADS, STEP, GeneralConfig

LANE_CHANNELS = 8


class ThreadCoord(NamedTuple):
    """A lane's position in the problem and in its cluster."""

    kind: str  # of the query and the output: f16 | bf16
    smem: Int32  # the address of the block's shared memory
    token: Int32
    first_head: Int32  # the block's
    heads: list[Int32]  # the lane's two, eight apart
    head_valid: list[Boolean]  # whether each belongs to the block's group of heads
    kv_split: Int32  # counted within the block
    cluster_size: Any
    split_in_cluster: Int32  # the same split, counted within the cluster
    warp_in_split: Int32


class Channels(NamedTuple):
    """The eight channels of a row that a lane loads."""

    first: Int32
    bounds: range  # where `first` lies, as far as that is known at compile time


class CacheRow(NamedTuple):
    """One row of one KV head, in the keys or in the values."""

    tensor: PagedTensor
    page_size: Int32
    kv_head: Int32
    place: Place
    present: Boolean


class Decoded(NamedTuple):
    """Eight channels as four pairs in the query's type, and a scale that is kept apart so that it costs no precision."""

    pairs: list[Int32]
    scale: Float32 | None = None  # the same for all 32 channels of a step


def thread_coord(config: GeneralConfig, arguments: Arguments) -> ThreadCoord:
    """Find the calling lane's work, by inverting `GeneralConfig.grid`."""
    block, group, _ = cute.arch.block_idx()
    grid_x, groups, _ = cute.arch.grid_dim()
    cluster, size, rank = (cluster_id(), cluster_size(), cluster_rank()) if config.clustered else (block, 1, 0)
    group_heads = divide(arguments.heads, groups)
    clusters_per_token = divide(grid_x, arguments.tokens * size)
    token = divide(cluster, clusters_per_token)
    first_in_group = (cluster - token * clusters_per_token) * HEADS
    heads_in_group = [first_in_group + (lane() >> 2) + 8 * half for half in (0, 1)]
    warp_index = shfl(warp(), 0)  # tells the compiler that the value is warp-uniform
    return ThreadCoord(
        kind=KINDS[config.dtype],
        smem=smem_base(),
        token=token,
        first_head=group * group_heads + first_in_group,
        heads=[group * group_heads + head for head in heads_in_group],
        head_valid=[head < group_heads for head in heads_in_group],
        kv_split=divide(warp_index, config.warps_per_split),
        cluster_size=size,
        split_in_cluster=rank * config.kv_splits + divide(warp_index, config.warps_per_split),
        warp_in_split=warp_index & (config.warps_per_split - 1),
    )


def lane_channels(config: GeneralConfig, coord: ThreadCoord, step: int) -> Channels:
    """Return the lane's channels in one of its warp's steps."""
    bounds = range(step * config.warps_per_split * STEP, (step + 1) * config.warps_per_split * STEP)
    return Channels(bounds.start + coord.warp_in_split * STEP + (lane() & 3) * LANE_CHANNELS, bounds)


def load_channel_scales(scales: Scales, kv_head: Int32, first: Int32, width: Int32) -> list[Float32]:
    """Load the caller's scales for eight channels. They are ones if the caller gave none, and zeros beyond `width`."""
    head = scales.address + to_u64(kv_head) * Int64(scales.head_stride)
    inside = first < width
    addresses = [head + to_u64((first + i) * scales.channel_stride) for i in range(LANE_CHANNELS)]
    return [load_if(inside & (scales.address != 0), address, where(inside, 1.0, 0.0), Float32) for address in addresses]


def fetch(storage: Storage, row: CacheRow, channels: Channels) -> list[Int32]:
    """Start the loads of eight channels and their scale, without using the results. An absent row is not read, and decodes to zeros."""
    if not storage.packed:
        size = BITS[KINDS[storage.dtype]] // 8
        return load_words_if(row.present, row_address(row.tensor, row.place, row.kv_head) + to_u64(channels.first * size), 2 * size)
    words = []
    segments = _possible_segments(storage, channels)
    for extent, segment in segments.items():
        channel = channels.first - extent.start
        wanted = row.present if len(segments) == 1 else row.present & (channel >= 0) & (channel < len(extent))
        address = field_address(storage.packed, segment.data, row.tensor, row.place, row.page_size, channel)
        words += load_words_if(wanted, address, _data_words(segment))
        if segment.scales:
            address = field_address(storage.packed, segment.scales, row.tensor, row.place, row.page_size, divide(channel, segment.group))
            words.append(load_if(wanted, address, 0, element=f"u{BITS[segment.scales.dtype]}"))
    return words


def decode(storage: Storage, kind: str, words: list[Int32], channels: Channels) -> Decoded:
    """Turn what `fetch` gave into pairs of the query's `kind`. 8-bit and 4-bit elements convert to either kind exactly."""
    if not storage.packed:
        return Decoded(_to_pairs(KINDS[storage.dtype], kind, words))
    decoded = None
    for extent, segment in _possible_segments(storage, channels).items():
        count = _data_words(segment) + bool(segment.scales)
        candidate = _decode_segment(segment, kind, words[:count])
        words = words[count:]
        decoded = candidate if decoded is None else _select(channels.first < extent.start, decoded, candidate)
    assert decoded is not None
    return decoded


def _possible_segments(storage: Storage, channels: Channels) -> dict[range, Segment]:
    """Return the segments of a packed row that the lane's channels may belong to, keyed by their channels."""
    assert storage.packed
    start, stop = channels.bounds.start, channels.bounds.stop
    return {extent: segment for extent, segment in storage.packed.by_channels.items() if extent.start < stop and start < extent.stop}


def _data_words(segment: Segment) -> int:
    return LANE_CHANNELS * BITS[segment.data.dtype] // 32


def _decode_segment(segment: Segment, kind: str, words: list[Int32]) -> Decoded:
    """Decode eight channels of one segment. If it has scales, the last word is theirs."""
    dtype = segment.data.dtype
    if not segment.scales:
        return Decoded(_to_pairs(dtype, kind, words))
    *words, scale_word = words
    if segment.scales.dtype == "e4m3":  # the data is e2m1: their product has six significant bits, which either kind holds
        even, odd = e2m1_to_e4m3(words[0])
        scale = mul_pairs("f16", widen_e4m3(prmt(scale_word, 0, 0))[0], pack("f16", 1 / E2M1_AS_E4M3, 1 / E2M1_AS_E4M3))
        pairs = [mul_pairs("f16", pair, scale) for order in (0x5140, 0x7362) for pair in widen_e4m3(prmt(even, odd, order))]
        return Decoded(_to_pairs("f16", kind, pairs))
    # e8m0's 0 stands for 2^-127, a subnormal float32.
    bits = scale_word if segment.scales.dtype == "f32" else maximum(scale_word << 23, 1 << 22)
    return Decoded(_to_pairs(dtype, kind, words), as_float(bits))


def _to_pairs(dtype: str, kind: str, words: list[Int32]) -> list[Int32]:
    if dtype in WIDEN:
        words = [pair for word in words for pair in WIDEN[dtype](word)]
        dtype = "f16"
    return words if dtype == kind else [pack(kind, *unpack(dtype, pair)) for pair in words]


def _select(condition: Boolean, yes: Decoded, no: Decoded) -> Decoded:
    scales = [1.0 if decoded.scale is None else decoded.scale for decoded in (yes, no)]
    return Decoded([where(condition, a, b) for a, b in zip(yes.pairs, no.pairs, strict=True)], where(condition, *scales))
