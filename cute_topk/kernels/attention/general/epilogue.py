"""Merges the KV splits of a block or a cluster through shared memory, and writes the output.

`half` is 0 or 1 throughout, and picks one of the lane's two heads.
"""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from cutlass import Float32, Int32, const_expr, cute, range_constexpr

from ...common.lse import LOWEST, load_sink
from ...common.paging import head_address
from ...contract import Scales
from ...primitives.arithmetic import exp2, fmax, to_u64, where
from ...primitives.cluster import cluster_arrive, cluster_wait, ld_dsmem, mapa
from ...primitives.convert import pack_pairs
from ...primitives.memory import load_words, store
from ...primitives.threads import lane, sync_block
from ..arguments import Arguments
from ..sharing import Merger, Team, for_part, merge_if_last, store_part_stats
from ..softmax import gated_if_set, output_scale, reduce_quad, store_lse, store_max
from .config import HEADS, PARTIAL_O_BYTES, GeneralConfig
from .load import ThreadCoord, load_channel_scales, step_channel


class SoftmaxState(NamedTuple):
    """A lane's part of its split's online softmax, for its two heads."""

    row_max: list[Float32]
    row_sum: list[Float32]  # over the lane's own cache rows
    acc_o: list[list[Float32]]  # [4 * step + pair][2 * half + channel of the pair]


class Partial(NamedTuple):
    """Eight channels of one head's result, over one split or several."""

    row_max: Float32
    row_sum: Float32
    acc_o: list[Float32]


def _partial_o_at(config: GeneralConfig, coord: ThreadCoord, kv_split: Int32 | int, step: Int32 | int, half: Int32 | int) -> list[Int32]:
    """Return the two addresses, of four floats each, where a split keeps the lane's eight channels of one step and head."""
    base = coord.smem + config.offsets.partial_o
    first = base + ((kv_split * config.warps_per_split + coord.warp_in_split) * config.value_steps + step) * PARTIAL_O_BYTES
    return [first + (half * 64 + i * 32 + lane()) * 16 for i in (0, 1)]


def _stats_at(config: GeneralConfig, coord: ThreadCoord, kv_split: Int32 | int, half: Int32 | int) -> Int32:
    """Return the address where a split keeps `row_max` and `row_sum` for one of the lane's heads."""
    return coord.smem + config.offsets.stats + (kv_split * HEADS + 8 * half + (lane() >> 2)) * 8


def store_partial_o(
    config: GeneralConfig,
    arguments: Arguments,
    coord: ThreadCoord,
    state: SoftmaxState,
    value_scale: Scales | None,
    kv_head: Int32,
    previous_max: list[Float32] | None,
) -> None:
    """Store one source's `acc_o` in shared memory, times its value scales.

    For the second source, `previous_max` is `row_max` after the first, whose stored result is rescaled and added.
    """
    for step in range(config.value_steps):
        scales = value_scale and load_channel_scales(value_scale, kv_head, step_channel(config, coord, step), arguments.value_dim)
        for half in (0, 1):
            acc_o = [state.acc_o[4 * step + i // 2][2 * half + i % 2] for i in range(8)]
            if scales:
                acc_o = [value * scale for value, scale in zip(acc_o, scales, strict=True)]
            addresses = _partial_o_at(config, coord, coord.kv_split, step, half)
            if previous_max:
                acc_scale = exp2(previous_max[half] - state.row_max[half])
                previous = [value for address in addresses for value in load_words(address, 4, Float32)]
                acc_o = [value + old * acc_scale for value, old in zip(acc_o, previous, strict=True)]
            for i, address in enumerate(addresses):
                store(address, *acc_o[4 * i : 4 * i + 4])


@cute.jit
def merge_splits(config: GeneralConfig, arguments: Arguments, coord: ThreadCoord, row_max: list[Float32], row_sum: list[Float32]) -> None:
    """Combine what every split left with `store_partial_o`, and write the output. The splits take the (step, half) pairs round-robin."""
    for half in range_constexpr(2):
        head_sum = reduce_quad(row_sum[half], operator.add)
        store(_stats_at(config, coord, coord.kv_split, half), row_max[half], head_sum, when=(coord.warp_in_split == 0) & (lane() & 3 == 0))
    _sync_splits(config)
    for i in range(coord.split_in_cluster, 2 * config.value_steps, config.kv_splits * coord.cluster_size):
        merged = Partial(Float32(LOWEST), Float32(0), [Float32(0)] * 8)
        for rank in range(coord.cluster_size):
            merged = _add_block(config, coord, merged, rank, step=i >> 1, half=i & 1)
        _store_output(config, for_part(arguments, coord.share), coord, merged, step=i >> 1, half=i & 1)
    if const_expr(config.clustered):
        _sync_splits(config)  # no block may exit while another reads its shared memory
    if coord.share.parts > 1:
        sync_block()
        merger = Merger(coord.kind, Team(0, config.threads), coord.work_tile, coord.first_head, coord.block_heads, coord.cluster_size)
        merge_if_last(arguments, coord.smem + config.offsets.sharing, merger)


def _sync_splits(config: GeneralConfig) -> None:
    if config.clustered:
        cluster_arrive("release")
        cluster_wait()
    else:
        sync_block()


def _add_block(config: GeneralConfig, coord: ThreadCoord, merged: Partial, rank: Int32, step: Int32, half: Int32) -> Partial:
    """Fold the splits of the cluster's block `rank` into `merged`."""

    def read(address: Int32, count: int) -> list[Float32]:
        if config.clustered:
            return ld_dsmem(True, mapa(address, rank), [Float32(0)] * count)
        return load_words(address, count, Float32)

    def load_partial(kv_split: int) -> Partial:
        row_max, row_sum = read(_stats_at(config, coord, kv_split, half), 2)
        acc_o = [value for address in _partial_o_at(config, coord, kv_split, step, half) for value in read(address, 4)]
        return Partial(row_max, row_sum, acc_o)

    parts = [merged, *map(load_partial, range(config.kv_splits))]
    row_max = functools.reduce(fmax, [part.row_max for part in parts])
    acc_scales = [exp2(part.row_max - row_max) for part in parts]

    def scaled_sum(values: Iterable[Float32]) -> Float32:
        return functools.reduce(operator.add, map(operator.mul, values, acc_scales))

    return Partial(row_max, scaled_sum(part.row_sum for part in parts), [scaled_sum(part.acc_o[i] for part in parts) for i in range(8)])


def _store_output(config: GeneralConfig, arguments: Arguments, coord: ThreadCoord, merged: Partial, step: Int32, half: Int32) -> None:
    """Normalise eight channels of one head and write them. The lane that has channel 0 also writes the lse."""
    head = coord.heads[0] + 8 * half
    valid = where(half == 0, *coord.head_valid)
    channel = step_channel(config, coord, step)
    store_lse(arguments, coord.token, head, merged.row_max, merged.row_sum, valid & (channel == 0))
    scale = output_scale(merged.row_max, merged.row_sum, load_sink(arguments.sink, head, valid))
    store_max(arguments, coord.token, head, merged.row_max, valid & (channel == 0))
    store_part_stats(arguments, coord.share, head, merged.row_max, merged.row_sum, valid & (channel == 0))
    offset = to_u64(channel * 2)
    wanted = valid & (channel < arguments.value_dim)
    out = gated_if_set(coord.kind, arguments, coord.token, head, offset, [value * scale for value in merged.acc_o], wanted)
    store(head_address(arguments.out, coord.token, head) + offset, *pack_pairs(coord.kind, out), when=wanted)
