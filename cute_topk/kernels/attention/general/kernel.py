"""The general kernel: attention on mma.sync for any shape and format, with 16 heads on M.

Cache rows go from global memory straight into the tensor cores' fragments: a lane loads eight neighbouring channels of a row, and
the query is loaded in the same order. Each KV split runs its own online softmax over its tiles, and the epilogue merges the splits.

Lane l's `acc_s[4 h + 2 m + i]` belongs to the head l / 4 + 8 m and the tile's row 8 h + 2 (l % 4) + i.
"""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

from cutlass import Float32, Int32, const_expr, cute

from ...common.lse import LOWEST
from ...common.paging import Place
from ...contract import PagedTensor
from ...formats import Storage
from ...primitives.arithmetic import exp2, fmax, mul_rn, rcp, where, where_record
from ...primitives.convert import pack, unpack
from ...primitives.memory import load_words, load_words_if, store
from ...primitives.mma import mma_sync, movmatrix
from ...primitives.threads import ballot, bar_sync, lane, pdl_trigger, pdl_wait, shfl
from ..arguments import Arguments, Source
from ..positions import Entries, count_tiles, find_entries, is_present, load_index, load_place, query_address
from ..softmax import LogitScale, apply_softcap, logit_scale, reduce_quad
from .config import PARTIAL_S_BYTES, TILE, GeneralConfig
from .epilogue import SoftmaxState, merge_splits, store_partial_o
from .load import CacheRow, Decoded, ThreadCoord, decode, fetch, lane_channels, load_channel_scales, thread_coord

Words = list[list[list[Int32]]]  # a lane's part of a tile, as `fetch` gave it: [step][half of the rows][word]


class Reader(NamedTuple):
    """The values that stay the same while a warp works through one source."""

    config: GeneralConfig
    arguments: Arguments
    coord: ThreadCoord
    storage: Storage
    source: Source
    entries: Entries
    kv_head: Int32


class Query(NamedTuple):
    """The warp's channels of its heads, with the keys' channel scales folded in."""

    terms: list[Words]  # each [step][half of the heads][pair]; with scales, the second is the rounding error of the first
    scale: Float32 | None  # the largest channel scale, which is divided out of `terms` to keep them in range


class Lookahead(NamedTuple):
    """The loads that are in flight when a tile's iteration begins. Lane l looks up the entry l % 16 of each tile."""

    keys: Words
    values: Words  # empty if they are the keys
    present: Int32  # a bit for each row
    next_place: Place  # for the split's next tile
    later_index: Int32  # for the tile after that


def attend_general(config: GeneralConfig, arguments: Arguments) -> None:
    """Run the kernel. `row_max` and `row_sum` carry on from the first source to the second, but each has its own `acc_o`."""
    coord = thread_coord(config, arguments)
    if config.use_pdl:
        pdl_wait()
        pdl_trigger()
    row_max, row_sum = [Float32(LOWEST)] * 2, [Float32(0)] * 2
    for i, (storage, source) in enumerate(zip(config.sources, (arguments.first, arguments.second), strict=False)):
        kv_head = coord.first_head // (arguments.heads // source.kv_heads)
        reader = Reader(config, arguments, coord, storage, source, find_entries(source, coord.token, kv_head), kv_head)
        state = attend_source(reader, SoftmaxState(row_max, row_sum, acc_o=[[Float32(0)] * 4 for _ in range(4 * config.value_steps)]))
        value_scale = source.value_scale if storage.has_channel_scales else None
        store_partial_o(config, arguments, coord, state, value_scale, kv_head, previous_max=row_max if i else None)
        row_max, row_sum = state.row_max, state.row_sum
    merge_splits(config, arguments, coord, row_max, row_sum)


@cute.jit
def attend_source(reader: Reader, state: SoftmaxState) -> SoftmaxState:
    """Fold the split's tiles of one source into the online softmax."""
    splits = splits_in_cluster(reader)
    first = reader.coord.split_in_cluster
    query = load_query(reader)
    scale = logit_scale(reader.arguments)
    ahead = start_loads(reader, first)
    buffer = Int32(0)
    for tile in range(first, count_tiles(reader.entries, TILE), splits):
        state, ahead = attend_tile(reader, query, scale, state, ahead, tile, buffer)
        buffer = buffer ^ 1
    if const_expr(reader.config.warps_per_split > 1):
        sync_split(reader)  # the next source starts again with buffer 0 of `partial_s`
    return state


def attend_tile(
    reader: Reader, query: Query, scale: LogitScale, state: SoftmaxState, ahead: Lookahead, tile: Int32, buffer: Int32
) -> tuple[SoftmaxState, Lookahead]:
    """Fold one tile into the softmax. Its registers are refilled with the split's next tile as soon as they have been used."""
    splits = splits_in_cluster(reader)
    keys = decode_tile(reader, ahead.keys)
    acc_s = qk_gemm(reader, query, keys)
    next_keys = fetch_keys(reader, ahead.next_place)
    next_present = ballot(is_present(reader.entries, ahead.next_place))
    later_place = load_place(reader.entries, lane_entry(tile + 2 * splits), ahead.later_index)
    last_index = load_index(reader.entries, lane_entry(tile + 3 * splits))

    acc_s = reduce_scores(reader, acc_s, buffer)
    state, p = online_softmax(reader.coord.kind, state, to_logits(scale, acc_s), ahead.present)
    state = pv_gemm(reader, state, p, decode_tile(reader, ahead.values) if reader.storage.separate_values else keys)
    return state, Lookahead(next_keys, fetch_values(reader, ahead.next_place), next_present, later_place, last_index)


# Loads


def splits_in_cluster(reader: Reader) -> Any:
    return reader.config.kv_splits * reader.coord.cluster_size


def lane_entry(tile: Int32) -> Int32:
    return tile * TILE + (lane() & (TILE - 1))


def start_loads(reader: Reader, tile: Int32) -> Lookahead:
    """Fill the pipeline: start loading the first tile's rows, the second's pages and the third's indices."""
    entries = [lane_entry(tile + i * splits_in_cluster(reader)) for i in range(3)]
    indices = [load_index(reader.entries, entry) for entry in entries]
    place, next_place = (load_place(reader.entries, entries[i], indices[i]) for i in range(2))
    present = ballot(is_present(reader.entries, place))
    return Lookahead(fetch_keys(reader, place), fetch_values(reader, place), present, next_place, indices[2])


def load_query(reader: Reader) -> Query:
    """Load the query as the A operand of Q @ K^T. Channels and heads that do not exist are zeros."""
    config, arguments, coord = reader.config, reader.arguments, reader.coord
    steps = [lane_channels(config, coord, step).first for step in range(config.key_steps)]
    heads = list(zip(coord.heads, coord.head_valid, strict=True))
    pairs = [
        [load_words_if(valid & (first < arguments.dim), query_address(arguments, coord.token, head, first), 4) for head, valid in heads]
        for first in steps
    ]
    if not reader.storage.has_channel_scales:
        return Query([pairs], None)
    scales = [load_channel_scales(reader.source.key_scale, reader.kv_head, first, arguments.dim) for first in steps]
    largest = reduce_quad(functools.reduce(fmax, [fmax(x, -x) for step in scales for x in step], Float32(1e-30)), fmax)
    inverse = rcp(largest)

    def scaled(pair: Int32, pair_scales: list[Float32], term: int) -> Int32:
        values = [x * (scale * inverse) for x, scale in zip(unpack(coord.kind, pair), pair_scales, strict=True)]
        rounded = pack(coord.kind, *values)
        return pack(coord.kind, *map(operator.sub, values, unpack(coord.kind, rounded))) if term else rounded

    def scaled_step(step: int, term: int) -> list[list[Int32]]:
        return [[scaled(head[j], scales[step][2 * j : 2 * j + 2], term) for j in range(4)] for head in pairs[step]]

    return Query([[scaled_step(step, term) for step in range(config.key_steps)] for term in (0, 1)], largest)


def fetch_keys(reader: Reader, place: Place) -> Words:
    return fetch_tile(reader, place, reader.source.keys, reader.config.key_steps, reader.arguments.dim, reader.storage.key_split)


def fetch_values(reader: Reader, place: Place) -> Words:
    if not reader.storage.separate_values:
        return []
    return fetch_tile(reader, place, reader.source.values, reader.config.value_steps, reader.arguments.value_dim)


def fetch_tile(reader: Reader, place: Place, tensor: PagedTensor, steps: int, width: Int32, split: int | None = None) -> Words:
    """Start loading the warp's channels of a tile. Lane l loads from the rows l / 4 and l / 4 + 8."""
    places = [Place(*(shfl(part, (lane() >> 2) + 8 * half) for part in place)) for half in (0, 1)]

    def fetch_row(place: Place, step: int) -> list[Int32]:
        channels = lane_channels(reader.config, reader.coord, step)
        present = is_present(reader.entries, place) & (channels.first < width)
        own = tensor
        if split:  # the key lies in two tensors
            in_first = channels.first < split
            own = where_record(in_first, tensor, reader.source.key_rest)
            channels = channels._replace(first=where(in_first, channels.first, channels.first - split))
        return fetch(reader.storage, CacheRow(own, reader.source.page_size.value, reader.kv_head, place, present), channels)

    return [[fetch_row(place, step) for place in places] for step in range(steps)]


def decode_tile(reader: Reader, tile: Words) -> list[list[Decoded]]:
    steps = [lane_channels(reader.config, reader.coord, step) for step in range(len(tile))]
    return [
        [decode(reader.storage, reader.coord.kind, words, channels) for words in halves]
        for halves, channels in zip(tile, steps, strict=True)
    ]


# Arithmetic


def qk_gemm(reader: Reader, query: Query, keys: list[list[Decoded]]) -> list[Float32]:
    """Compute Q @ K^T over the warp's own channels. A step's scale multiplies its product in float32."""
    zeros = [Float32(0)] * 4
    acc_s = [zeros, zeros]
    for step, halves in enumerate(keys):
        for half, key in enumerate(halves):
            acc = acc_s[half] if key.scale is None else zeros
            for (upper, lower), j in itertools.product((term[step] for term in query.terms), (0, 2)):
                acc = mma_sync(reader.coord.kind, acc, [upper[j], lower[j], upper[j + 1], lower[j + 1]], key.pairs[j : j + 2])
            if key.scale is not None:
                scales = [shfl(key.scale, (lane() & 3) * 8 + 4 * i) for i in (0, 1)]
                acc = [old + new * scales[i % 2] for i, (old, new) in enumerate(zip(acc_s[half], acc, strict=True))]
            acc_s[half] = acc
    return [s if query.scale is None else s * query.scale for s in acc_s[0] + acc_s[1]]


def sync_split(reader: Reader) -> None:
    bar_sync(1 + reader.coord.kv_split, 32 * reader.config.warps_per_split)


def reduce_scores(reader: Reader, acc_s: list[Float32], buffer: Int32) -> list[Float32]:
    """Add up the partial scores of a split's warps. Each warp adds them in the same order, so all agree on the softmax to the bit."""
    config, coord = reader.config, reader.coord
    warps = config.warps_per_split
    if warps == 1:
        return acc_s
    first = coord.smem + config.offsets.partial_s + (coord.kv_split * 2 + buffer) * (warps * PARTIAL_S_BYTES) + lane() * 16
    for half in (0, 1):
        store(first + coord.warp_in_split * PARTIAL_S_BYTES + half * 512, *acc_s[4 * half : 4 * half + 4])
    sync_split(reader)
    halves = [[load_words(first + (warp * PARTIAL_S_BYTES + half * 512), 4, Float32) for warp in range(warps)] for half in (0, 1)]
    return [functools.reduce(operator.add, parts) for half in halves for parts in zip(*half, strict=True)]


@cute.jit
def to_logits(scale: LogitScale, acc_s: list[Float32]) -> list[Float32]:
    if scale.has_softcap:
        acc_s = apply_softcap(scale, acc_s)
    return [mul_rn(s, scale.outer) for s in acc_s]


def online_softmax(kind: str, state: SoftmaxState, logits: list[Float32], present: Int32) -> tuple[SoftmaxState, list[Int32]]:
    """Mask the absent rows, raise `row_max` and rescale the state. Returns that state, and P as the A operand of mma.sync."""
    present = present >> 2 * (lane() & 3)
    logits = [where(present & 1 << (i // 4 * 8 + i % 2) != 0, logit, -math.inf) for i, logit in enumerate(logits)]
    by_head = [logits[2 * m : 2 * m + 2] + logits[2 * m + 4 : 2 * m + 6] for m in (0, 1)]
    row_max = [reduce_quad(functools.reduce(fmax, by_head[m], state.row_max[m]), fmax) for m in (0, 1)]
    acc_scales = [exp2(state.row_max[m] - row_max[m]) for m in (0, 1)]
    p = [[exp2(logit - row_max[m]) for logit in by_head[m]] for m in (0, 1)]
    row_sum = [functools.reduce(operator.add, p[m], state.row_sum[m] * acc_scales[m]) for m in (0, 1)]
    acc_o = [[value * acc_scales[i // 2] for i, value in enumerate(fragment)] for fragment in state.acc_o]
    return SoftmaxState(row_max, row_sum, acc_o), [pack(kind, *p[m][2 * half : 2 * half + 2]) for half in (0, 1) for m in (0, 1)]


def pv_gemm(reader: Reader, state: SoftmaxState, p: list[Int32], values: list[list[Decoded]]) -> SoftmaxState:
    """Add P @ V to `acc_o`. movmatrix turns a lane's pair of channels into a pair of rows, and the product gives those channels back."""
    kind = reader.coord.kind
    acc_o = list(state.acc_o)

    def pair_of_rows(value: Decoded, j: int) -> Int32:
        pair = value.pairs[j]
        return movmatrix(pair if value.scale is None else pack(kind, *(x * value.scale for x in unpack(kind, pair))))

    for step, halves in enumerate(values[: reader.config.value_steps]):
        for j in range(4):
            acc_o[4 * step + j] = mma_sync(kind, acc_o[4 * step + j], p, [pair_of_rows(value, j) for value in halves])
    return state._replace(acc_o=acc_o)
