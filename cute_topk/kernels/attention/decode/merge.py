"""Joins the results of a cluster's blocks, and writes them. A cluster of one takes the same path and sends nothing.

Each block has a weighted mean of its own rows. The scorers exchange each head's top and total, and work out every block's share of
the whole. Meanwhile the value warps cut the means into parcels, in the output's type, and push each to the block that will write it.
A block waits for all that is sent to it, so none ends while it is still being written to.
"""

import math
from functools import reduce
from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from ...primitives.arithmetic import clamp, divide, divide_small, exp2, fmax, log2, pick, reciprocal, smaller, widen
from ...primitives.cluster import await_barrier, await_cluster, cluster_rank, cluster_size, expect_bytes, in_block, send
from ...primitives.memory import load, load_if, load_words, store
from ...primitives.mma import pack, pin, unpack
from ...primitives.threads import arrive_named, lane, sync_named, thread
from ..arguments import Arguments
from .block import LOWEST, SHARES_READY, Task, across_lanes, head_address, shared
from .layout import VALUE_WARPS, WARPGROUP, DecodeConfig


class Column(NamedTuple):
    """A thread's part of 16 channels of the block's mean."""

    number: Int32
    pair: Int32  # the thread has channels 2 pair and 2 pair + 1
    values: list[Float32]  # numbered as the sums of a product, whose two rows are these channels
    wanted: Boolean | None  # false if another warp has the same


class Deal(NamedTuple):
    """Block r writes the parcels from r * count on."""

    count: Int32
    inverse: Int32  # 2^16 / count, rounded up


def _statistics_at(config: DecodeConfig, rank: Int32, head: Int32) -> Int32:
    """A block's top and total for a head. The top is then replaced by the block's share."""
    return shared(config.offsets.query + config.inbox_bytes + (rank * config.heads + head) * 8)


def exchange_statistics(config: DecodeConfig, arguments: Arguments, task: Task) -> None:
    """By the scorers. The neighbouring threads of one head divide the cluster's blocks among them."""
    offsets, rank, size = config.offsets, cluster_rank(), cluster_size()
    lanes, barrier = WARPGROUP // config.heads, shared(offsets.merged)
    head = divide(thread() & WARPGROUP - 1, lanes)
    peers = [first + (lane() & lanes - 1) for first in range(0, config.largest_cluster, lanes)]
    top, sink = (load(shared(table + head * 4), Float32) for table in (offsets.tops, offsets.sinks))
    total = reduce(add, load_words(shared(offsets.by_warp + head * 16), 4, Float32))

    expect_bytes(barrier, pick(size > 1, size * (config.heads * 8), 0), when=thread() == WARPGROUP)
    await_cluster()
    for peer in peers:
        target, wanted = smaller(peer, size - 1), (peer < size) & (size > 1)
        send(in_block(_statistics_at(config, rank, head), target), in_block(barrier, target), top, total, when=wanted)
    await_barrier(barrier, 0, "cluster")

    def read(peer: Int32, offset: int, own: Float32, nothing: float) -> Float32:
        return load_if((peer < size) & (size > 1), _statistics_at(config, peer, head) + offset, pick(peer == 0, own, nothing), Float32)

    tops, totals = [read(peer, 0, top, LOWEST) for peer in peers], [read(peer, 4, total, 0.0) for peer in peers]
    same_head = range(lanes.bit_length() - 1)
    highest = across_lanes(reduce(fmax, tops), fmax, same_head)
    masses = [total * exp2(top - highest) for top, total in zip(tops, totals, strict=True)]
    mass = across_lanes(reduce(add, masses), add, same_head)
    inverse = pick(mass == 0.0, 0.0, reciprocal(mass + exp2(sink - highest)))
    for peer, part in zip(peers, masses, strict=True):
        store(_statistics_at(config, peer, head), part * inverse, when=peer < size)
    arrive_named(SHARES_READY, 3 * WARPGROUP)

    writes_lse = (arguments.lse.address != 0) & (rank == 0) & (peers[0] == 0) & (head < task.heads)
    store(head_address(arguments.lse, task, head), (highest + log2(mass)) * math.log(2), when=writes_lse)


def deal_parcels(config: DecodeConfig) -> Deal:
    """Two divisions, best done while the first rows travel."""
    count = divide_small(cluster_size() + (config.parcels - 1), cluster_size())
    return Deal(*pin([count, divide_small(count + 0xFFFF, count)]))


@cute.jit
def merge(config: DecodeConfig, arguments: Arguments, task: Task, deal: Deal, columns: list[Column]) -> None:
    """By the value warps."""
    barrier, owned = shared(config.offsets.merged + 8), clamp(config.parcels - cluster_rank() * deal.count, 0, deal.count)
    expect_bytes(barrier, pick(cluster_size() > 1, owned * cluster_size() * config.parcel_bytes, 0), when=thread() == 2 * WARPGROUP)
    items = _pack_items(config, columns)
    await_cluster()
    if cluster_size() == 1:
        _keep_items(config, columns, items)
    else:
        _send_items(config, deal, columns, items, barrier)
    sync_named(SHARES_READY, 3 * WARPGROUP)
    await_barrier(barrier, 0, "cluster")

    # A warp takes four neighbouring parcels, so that it writes whole lines, and as many of their heads as the block has octets.
    warp, sharing = thread() >> 5 & VALUE_WARPS - 1, 8 * config.parcel_octets // config.octets
    for first in cutlass.range(divide(warp, sharing) * 4, owned, 4 * VALUE_WARPS // sharing, unroll=1):
        parcel = first + (lane() >> 3)
        _write_parcel(config, arguments, task, deal, smaller(parcel, owned - 1), (warp & sharing - 1) * config.octets, parcel < owned)


def _item_at(config: DecodeConfig, parcel: Int32, quad: Int32, pair: Int32) -> Int32:
    """What one thread sent: a pair of channels for heads 2 quad and 2 quad + 1 of each octet. The xor avoids bank conflicts.

    The inbox is [parcel][sender], and `parcel` counts through both.
    """
    return shared(config.offsets.query + (quad * 8 + (pair ^ quad * 2)) * (config.parcel_bytes // 32)) + parcel * config.parcel_bytes


def _pack_items(config: DecodeConfig, columns: list[Column]) -> list[list[list[Int32]]]:
    """[column][layer of heads][word]."""
    size = 2 * config.parcel_octets
    packed = [[pack(config.kind, values[i], values[i + 2]) for i in range(len(values)) if i % 4 < 2] for _, _, values, _ in columns]
    return [[words[first : first + size] for first in range(0, len(words), size)] for words in packed]


def _keep_items(config: DecodeConfig, columns: list[Column], items: list[list[list[Int32]]]) -> None:
    for column, layers in zip(columns, items, strict=True):
        for layer, item in enumerate(layers):
            parcel = column.number + layer * (config.value_dim // 16)
            store(_item_at(config, parcel, lane() & 3, column.pair), *item, when=column.wanted)


def _send_items(config: DecodeConfig, deal: Deal, columns: list[Column], items: list[list[list[Int32]]], barrier: Int32) -> None:
    for column, layers in zip(columns, items, strict=True):
        for layer, item in enumerate(layers):
            parcel = column.number + layer * (config.value_dim // 16)
            owner = parcel * deal.inverse >> 16
            target = _item_at(config, (parcel - owner * deal.count) * cluster_size() + cluster_rank(), lane() & 3, column.pair)
            send(in_block(target, owner), in_block(barrier, owner), *item, when=column.wanted)


@cute.jit
def _write_parcel(
    config: DecodeConfig, arguments: Arguments, task: Task, deal: Deal, parcel: Int32, first_word: Int32, wanted: Boolean
) -> None:
    """`parcel` counts from the block's first. Blocks are added in order, so the result does not depend on timing."""
    number, columns = cluster_rank() * deal.count + parcel, config.value_dim // 16
    heads = _heads_of_words(config, divide(number, columns), first_word)
    sums = [Float32(0.0)] * (2 * config.octets)
    for sender in cutlass.range(cluster_size(), unroll=max(1, 4 // config.octets)):
        sums = _add_sender(config, sender, parcel, first_word, heads, sums)
    for word in cutlass.range_constexpr(config.octets):
        target = head_address(arguments.out, task, heads[word]) + widen((number & columns - 1) * 32 + (lane() & 7) * 4)
        store(target, pack(config.kind, sums[2 * word], sums[2 * word + 1]), when=wanted & (heads[word] < task.heads))


def _heads_of_words(config: DecodeConfig, layer: Int32, first: Int32) -> list[Int32]:
    """A parcel has a word for each head and pair of channels, in the order [quad][octet][2]."""
    words = 2 * config.parcel_octets
    head = layer * (4 * words) + divide(first, words) * 2 + (first >> 1 & config.parcel_octets - 1) * 8 + (first & 1)
    return [head + word // words * 2 + word % words // 2 * 8 + word % 2 for word in range(config.octets)]


def _add_sender(
    config: DecodeConfig, sender: Int32, parcel: Int32, first_word: Int32, heads: list[Int32], sums: list[Float32]
) -> list[Float32]:
    per_item, words, shares = 2 * config.parcel_octets, [], []
    for skip in range(0, config.octets, per_item):
        item = _item_at(config, parcel * cluster_size(), divide(first_word + skip, per_item), lane() & 7) + sender * config.parcel_bytes
        words += load_words(item + (first_word & per_item - 1) * 4, min(config.octets, per_item))
    for head in heads[::2]:
        shares += load_words(_statistics_at(config, sender, head), 4 if config.octets > 1 else 1, Float32)[::2]
    terms = [value * share for word, share in zip(words, shares, strict=True) for value in unpack(config.kind, word)]
    return [before + term for before, term in zip(sums, terms, strict=True)]
