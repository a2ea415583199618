"""Finds the token, heads and channels that a lane works on, and loads its part of a span of a cache row, for any format.

`fetch` and `decode` are separate steps, so that a tile's loads can be in flight during the arithmetic of the tile before it.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ...common.paging import Place, field_address, row_address
from ...contract import PagedTensor, Scales
from ...formats import BITS, KINDS, Field, Segment, Storage
from ...primitives.arithmetic import divide, maximum, minimum, to_u64, where
from ...primitives.asm import as_float, pin
from ...primitives.cluster import cluster_id, cluster_rank, cluster_size
from ...primitives.convert import E2M1_AS_E4M3, WIDEN, e2m1_to_e4m3, mul_pairs, pack, prmt, unpack, widen_e4m3
from ...primitives.memory import LINE_BYTES, load_if, load_words_if, prefetch, smem_base
from ...primitives.threads import lane, shfl, warp
from ..arguments import Arguments
from ..sharing import Share, load_share_field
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
    share: Share
    work_tile: Int32  # the cluster's, among the token's
    block_heads: Int32
    warp_in_split: Int32


class Channels(NamedTuple):
    """The channels of a span that a lane loads, eight for each step. Two steps' channels are neighbours."""

    first: Int32
    steps: int
    bounds: range  # where the span lies, as far as that is known at compile time

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The distance from `first` and the length of each run of neighbouring channels."""
        return [(skip, min(self.steps, 2) * LANE_CHANNELS) for skip in range(0, self.steps * STEP, 2 * STEP)]


class CacheRow(NamedTuple):
    """One row of one KV head, in the keys or in the values."""

    tensor: PagedTensor
    page_size: Int32
    kv_head: Int32
    place: Place
    present: Boolean


class Decoded(NamedTuple):
    """A lane's channels of a span, as pairs in the query's type. Their scale is kept apart, so that it costs no precision."""

    pairs: list[Int32]
    scale: Float32 | None = None  # the same for all channels of the span


def grid_place(config: GeneralConfig, arguments: Arguments) -> tuple[Int32, Int32]:
    """Invert `GeneralConfig.grid` along x. Returns the cluster's place, which is a token's or a spare one, and its number in that."""
    cluster, size = (cluster_id(), cluster_size()) if config.clustered else (cute.arch.block_idx()[0], 1)
    [cluster] = pin([cluster])
    per_place = divide(cute.arch.grid_dim()[0], (arguments.tokens + arguments.sharing.spare) * size)
    place = divide(cluster, per_place)
    return place, cluster - place * per_place


def thread_coord(config: GeneralConfig, arguments: Arguments) -> ThreadCoord:
    """Find the calling lane's work. In a launch that shares tokens out, `find_share` must have run."""
    group, groups = pin([cute.arch.block_idx()[1]])[0], cute.arch.grid_dim()[1]
    size, rank = (cluster_size(), cluster_rank()) if config.clustered else (1, 0)
    place, in_place = grid_place(config, arguments)
    whole = Share(token=arguments.first_token + place, part=Int32(0), parts=Int32(1), first_slot=Int32(0))
    share = Share(*(load_share_field(arguments, smem_base() + config.offsets.sharing, *field) for field in whole._asdict().items()))
    group_heads = divide(arguments.heads, groups)
    first_in_group = in_place * HEADS
    heads_in_group = [first_in_group + (lane() >> 2) + 8 * half for half in (0, 1)]
    warp_index = shfl(warp(), 0)  # tells the compiler that the value is warp-uniform
    return ThreadCoord(
        kind=KINDS[config.dtype],
        smem=smem_base(),
        token=share.token,
        first_head=group * group_heads + first_in_group,
        heads=[group * group_heads + head for head in heads_in_group],
        head_valid=[head < group_heads for head in heads_in_group],
        kv_split=divide(warp_index, config.warps_per_split),
        cluster_size=size,
        split_in_cluster=rank * config.kv_splits + divide(warp_index, config.warps_per_split),
        share=share,
        work_tile=in_place * groups + group,
        block_heads=minimum(group_heads - first_in_group, HEADS),
        warp_in_split=warp_index & (config.warps_per_split - 1),
    )


def span_channels(config: GeneralConfig, coord: ThreadCoord, span: range) -> Channels:
    """Return the lane's channels in one of its warp's spans."""
    bounds = range(span.start * config.warps_per_split * STEP, span.stop * config.warps_per_split * STEP)
    first = bounds.start + coord.warp_in_split * (len(span) * STEP) + (lane() & 3) * (min(len(span), 2) * LANE_CHANNELS)
    return Channels(first, len(span), bounds)


def step_channel(config: GeneralConfig, coord: ThreadCoord, step: Any, is_value: bool = True) -> Int32:
    """Return the first of the lane's eight channels in one of its warp's steps."""
    steps = config.span_steps if is_value else 1
    within = step & steps - 1
    skip = (step - within) * (config.warps_per_split * STEP) + (within >> 1) * (2 * STEP) + (within & 1) * LANE_CHANNELS
    return span_channels(config, coord, range(steps)).first + skip


def load_channel_scales(scales: Scales, kv_head: Int32, first: Int32, width: Int32) -> list[Float32]:
    """Load the caller's scales for eight channels. They are ones if the caller gave none, and zeros beyond `width`."""
    head = scales.address + to_u64(kv_head) * Int64(scales.head_stride)
    inside = first < width
    addresses = [head + to_u64((first + i) * scales.channel_stride) for i in range(LANE_CHANNELS)]
    return [load_if(inside & (scales.address != 0), address, where(inside, 1.0, 0.0), Float32) for address in addresses]


def fetch(storage: Storage, row: CacheRow, channels: Channels) -> list[Int32]:
    """Start the loads of a span's channels and their scale, without using the results. An absent row is not read, and decodes to zeros."""
    if not storage.packed:
        size = BITS[KINDS[storage.dtype]] // 8
        return load_words_if(row.present, row_address(row.tensor, row.place, row.kv_head) + to_u64(channels.first * size), 2 * size)
    words = []
    segments = _possible_segments(storage, channels)
    for extent, segment in segments.items():
        channel = channels.first - extent.start
        wanted = row.present if len(segments) == 1 else row.present & (channel >= 0) & (channel < len(extent))
        address = field_address(storage.packed, segment.data, row.tensor, row.place, row.page_size, channel)
        bits = BITS[segment.data.dtype]
        for skip, length in channels.runs:
            for byte in range(0, length * bits // 8, 16):
                words += load_words_if(wanted, address + (skip * bits // 8 + byte), min(length * bits // 32, 4))
        if segment.scales:
            address = field_address(storage.packed, segment.scales, row.tensor, row.place, row.page_size, divide(channel, segment.group))
            words.append(load_if(wanted, address, 0, element=f"u{BITS[segment.scales.dtype]}"))
    return words


def prefetch_row(storage: Storage, row: CacheRow, width: Int32, line: Int32) -> None:
    """Prefetch one cache line of a row to L2. `width` is its number of channels."""
    if storage.packed:
        start, size = field_address(storage.packed, Field("int8", 1, at=0), row.tensor, row.place, row.page_size), storage.packed.planes[0]
    else:
        start, size = row_address(row.tensor, row.place, row.kv_head), width * (BITS[KINDS[storage.dtype]] // 8)
    prefetch(start + to_u64(minimum(line * LINE_BYTES, size - 1)), when=row.present & ((line - 1) * LINE_BYTES < size))


def decode(storage: Storage, kind: str, words: list[Int32], channels: Channels) -> Decoded:
    """Turn what `fetch` gave into pairs of the query's `kind`. 8-bit and 4-bit elements convert to either kind exactly."""
    if not storage.packed:
        return Decoded(_to_pairs(KINDS[storage.dtype], kind, words))
    decoded = None
    for extent, segment in _possible_segments(storage, channels).items():
        count = channels.steps * LANE_CHANNELS * BITS[segment.data.dtype] // 32 + bool(segment.scales)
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


def _decode_segment(segment: Segment, kind: str, words: list[Int32]) -> Decoded:
    """Decode a span's channels of one segment. If it has scales, the last word is theirs."""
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
