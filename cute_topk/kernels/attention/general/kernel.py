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
from ...primitives.memory import LINE_BYTES, load_words, load_words_if, smem_base, store
from ...primitives.mma import mma_sync, movmatrix, scale_rows
from ...primitives.threads import ballot, bar_sync, lane, pdl_trigger, pdl_wait, shfl, vote_any
from ..arguments import Arguments, Source
from ..positions import Entries, count_tiles, find_entries, is_present, load_index, load_place, query_address
from ..sharing import Team, await_share, find_share
from ..softmax import LogitScale, apply_softcap, logit_scale, reduce_quad
from .config import PARTIAL_S_BYTES, STEP, TILE, GeneralConfig
from .epilogue import SoftmaxState, merge_splits, store_partial_o
from .load import (
    CacheRow,
    Decoded,
    ThreadCoord,
    decode,
    fetch,
    grid_place,
    load_channel_scales,
    prefetch_row,
    span_channels,
    step_channel,
    thread_coord,
)

MAX_EXPONENT = 8.0  # `row_max` moves only when a weight would pass 2^8, so `acc_o` is seldom rescaled

Words = list[list[list[Int32]]]  # a lane's part of a tile, as `fetch` gave it: [span][half of the rows][word]
Weights = list[list[Float32]]  # a lane's part of P: [head][its four rows]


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
    later_place: Place  # for the tile after that, whose rows are prefetched to L2
    last_index: Int32  # for the tile after that


def attend_general(config: GeneralConfig, arguments: Arguments) -> None:
    """Run the kernel. `row_max` and `row_sum` carry on from the first source to the second, but each has its own `acc_o`."""
    if config.use_pdl:
        pdl_wait()
        pdl_trigger()
    share_tokens_out(config, arguments)
    coord = thread_coord(config, arguments)
    row_max, row_sum = [Float32(LOWEST)] * 2, [Float32(0)] * 2
    for i, (storage, source) in enumerate(zip(config.sources, (arguments.first, arguments.second), strict=False)):
        kv_head = coord.first_head // (arguments.heads // source.kv_heads)
        reader = Reader(config, arguments, coord, storage, source, find_entries(source, coord.token, kv_head), kv_head)
        state = attend_source(reader, SoftmaxState(row_max, row_sum, acc_o=[[Float32(0)] * 4 for _ in range(4 * config.value_steps)]))
        value_scale = source.value_scale if storage.has_channel_scales else None
        store_partial_o(config, arguments, coord, state, value_scale, kv_head, previous_max=row_max if i else None)
        row_max, row_sum = state.row_max, state.row_sum
    merge_splits(config, arguments, thread_coord(config, arguments), row_max, row_sum)  # kept through the loop, it would spill


@cute.jit
def share_tokens_out(config: GeneralConfig, arguments: Arguments) -> None:
    if arguments.sharing.spare != 0:
        smem, (place, _) = config.offsets.at(smem_base()), grid_place(config, arguments)
        find_share(arguments, smem.sharing, smem.partial_o, place, Team(0, config.threads), len(config.sources))
        await_share(smem.sharing, Team(0, config.threads))


@cute.jit
def attend_source(reader: Reader, state: SoftmaxState) -> SoftmaxState:
    """Fold the split's tiles of one source into the online softmax."""
    splits = splits_of_token(reader)
    first = reader.coord.share.part * reader.config.kv_splits * reader.coord.cluster_size + reader.coord.split_in_cluster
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
    splits = splits_of_token(reader)
    keys = decode_tile(reader, ahead.keys)
    acc_s = qk_gemm(reader, query, keys)
    next_keys = fetch_keys(reader, ahead.next_place)
    next_present = ballot(is_present(reader.entries, ahead.next_place))
    prefetch_tile(reader, ahead.later_place)
    last_place = load_place(reader.entries, lane_entry(tile + 3 * splits), ahead.last_index)
    last_index = load_index(reader.entries, lane_entry(tile + 4 * splits))

    acc_s = reduce_scores(reader, acc_s, buffer)
    state, p = online_softmax(reader.arguments, state, to_logits(scale, acc_s), ahead.present)
    state = pv_gemm(reader, state, p, decode_tile(reader, ahead.values) if reader.storage.separate_values else keys)
    return state, Lookahead(next_keys, fetch_values(reader, ahead.next_place), next_present, ahead.later_place, last_place, last_index)


# Loads


def splits_of_token(reader: Reader) -> Any:
    return reader.config.kv_splits * reader.coord.cluster_size * reader.coord.share.parts


def lane_entry(tile: Int32) -> Int32:
    return tile * TILE + (lane() & (TILE - 1))


def start_loads(reader: Reader, tile: Int32) -> Lookahead:
    """Fill the pipeline: start loading the first tile's rows, the next two's pages and the fourth's indices."""
    entries = [lane_entry(tile + i * splits_of_token(reader)) for i in range(4)]
    indices = [load_index(reader.entries, entry) for entry in entries]
    place, next_place, later_place = (load_place(reader.entries, entries[i], indices[i]) for i in range(3))
    present = ballot(is_present(reader.entries, place))
    ahead = Lookahead(fetch_keys(reader, place), fetch_values(reader, place), present, next_place, later_place, indices[3])
    prefetch_tile(reader, next_place)
    return ahead


def prefetch_tile(reader: Reader, place: Place) -> None:
    """Prefetch a tile's rows to L2. Each half of a warp of the split takes other cache lines of them."""
    config, arguments, source, storage = reader.config, reader.arguments, reader.source, reader.storage
    tensors = [(source.keys, storage.key_split or arguments.dim, config.key_steps)]
    tensors += [(source.values, arguments.value_dim, config.value_steps)] * storage.separate_values
    step_bytes = STEP * (2 if storage.dtype in ("float16", "bfloat16") else 1)
    for tensor, width, steps in tensors:
        row = CacheRow(tensor, source.page_size.value, reader.kv_head, place, is_present(reader.entries, place))
        for turn in range(math.ceil(steps * step_bytes / (2 * LINE_BYTES))):
            prefetch_row(storage, row, width, (turn * config.warps_per_split + reader.coord.warp_in_split) * 2 + (lane() >> 4))


def load_query(reader: Reader) -> Query:
    """Load the query as the A operand of Q @ K^T. Channels and heads that do not exist are zeros."""
    config, arguments, coord = reader.config, reader.arguments, reader.coord
    steps = [step_channel(config, coord, step, step < config.value_steps) for step in range(config.key_steps)]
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

    def fetch_row(place: Place, span: range) -> list[Int32]:
        channels = span_channels(reader.config, reader.coord, span)
        present = is_present(reader.entries, place) & (channels.first < width)
        own = tensor
        if split:  # the key lies in two tensors
            in_first = channels.first < split
            own = where_record(in_first, tensor, reader.source.key_rest)
            channels = channels._replace(first=where(in_first, channels.first, channels.first - split))
        return fetch(reader.storage, CacheRow(own, reader.source.page_size.value, reader.kv_head, place, present), channels)

    return [[fetch_row(place, span) for place in places] for span in reader.config.spans if span.start < steps]


def decode_tile(reader: Reader, tile: Words) -> list[list[Decoded]]:
    spans = [span_channels(reader.config, reader.coord, span) for span in reader.config.spans]
    return [
        [decode(reader.storage, reader.coord.kind, words, channels) for words in halves]
        for halves, channels in zip(tile, spans, strict=False)
    ]


# Arithmetic


def qk_gemm(reader: Reader, query: Query, keys: list[list[Decoded]]) -> list[Float32]:
    """Compute Q @ K^T over the warp's own channels. A span's scale multiplies its product in float32."""
    zeros = [Float32(0)] * 4
    acc_s = [zeros, zeros]
    for span, halves in zip(reader.config.spans, keys, strict=False):
        for half, key in enumerate(halves):
            acc = acc_s[half] if key.scale is None else zeros
            for step, term, j in itertools.product(span, query.terms, (0, 2)):
                (upper, lower), pairs = term[step], key.pairs[4 * (step - span.start) + j :][:2]
                acc = mma_sync(reader.coord.kind, acc, [upper[j], lower[j], upper[j + 1], lower[j + 1]], pairs)
            if key.scale is not None:
                scales = scales_of_scores(key)
                acc = [old + new * scales[i % 2] for i, (old, new) in enumerate(zip(acc_s[half], acc, strict=True))]
            acc_s[half] = acc
    return [s if query.scale is None else s * query.scale for s in acc_s[0] + acc_s[1]]


def scales_of_scores(key: Decoded) -> list[Float32]:
    """Fetch the scales of the two rows, among a half's eight, whose scores this lane holds."""
    return [shfl(key.scale, (lane() & 3) * 8 + 4 * i) for i in (0, 1)]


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


def online_softmax(arguments: Arguments, state: SoftmaxState, logits: list[Float32], present: Int32) -> tuple[SoftmaxState, Weights]:
    """Mask the absent rows, raise `row_max` if need be, and add the tile's weights to `row_sum`. Returns the new state and them."""
    present = present >> 2 * (lane() & 3)
    logits = [where(present & 1 << (i // 4 * 8 + i % 2) != 0, logit, -math.inf) for i, logit in enumerate(logits)]
    by_head = [logits[2 * m : 2 * m + 2] + logits[2 * m + 4 : 2 * m + 6] for m in (0, 1)]
    slack = where(arguments.max.address != 0, 0.0, MAX_EXPONENT)
    state = raise_max_if_passed(state, [functools.reduce(fmax, head) for head in by_head], slack)
    p = [[exp2(logit - state.row_max[m]) for logit in by_head[m]] for m in (0, 1)]
    return state._replace(row_sum=[functools.reduce(operator.add, p[m], state.row_sum[m]) for m in (0, 1)]), p


@cute.jit
def raise_max_if_passed(state: SoftmaxState, lane_max: list[Float32], slack: Float32) -> SoftmaxState:
    if vote_any(fmax(lane_max[0] - state.row_max[0], lane_max[1] - state.row_max[1]) > slack):
        state = raise_max(state, lane_max)
    return state


def raise_max(state: SoftmaxState, lane_max: list[Float32]) -> SoftmaxState:
    row_max = [reduce_quad(fmax(new, old), fmax) for new, old in zip(lane_max, state.row_max, strict=True)]
    acc_scales = [exp2(old - new) for new, old in zip(row_max, state.row_max, strict=True)]
    row_sum = [old * acc_scale for old, acc_scale in zip(state.row_sum, acc_scales, strict=True)]
    return SoftmaxState(row_max, row_sum, [scale_rows(fragment, acc_scales) for fragment in state.acc_o])


def pv_gemm(reader: Reader, state: SoftmaxState, p: Weights, values: list[list[Decoded]]) -> SoftmaxState:
    """Add P @ V to `acc_o`. movmatrix turns a lane's pair of channels into a pair of rows, and the product gives those channels back.

    A span's scales multiply P, which has fewer elements. In float16 that could underflow, so there they multiply the values.
    """
    kind = reader.coord.kind
    acc_o = list(state.acc_o)
    for span, halves in zip(reader.config.spans, values, strict=False):
        if span.start >= reader.config.value_steps:
            break
        weights, pairs = p, [value.pairs for value in halves]
        if halves[0].scale is not None and kind == "bf16":
            scales = [scale for value in halves for scale in scales_of_scores(value)]
            weights = [list(map(operator.mul, head, scales)) for head in p]
        elif halves[0].scale is not None:
            pairs = [[pack(kind, *(x * value.scale for x in unpack(kind, pair))) for pair in value.pairs] for value in halves]
        a = [pack(kind, *weights[m][2 * half : 2 * half + 2]) for half in (0, 1) for m in (0, 1)]
        for j, both in enumerate(zip(*pairs, strict=True), 4 * span.start):
            acc_o[j] = mma_sync(kind, acc_o[j], a, [movmatrix(pair) for pair in both])
    return state._replace(acc_o=acc_o)
