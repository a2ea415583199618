"""Joins the results of a cluster's blocks, and writes them. A cluster of one takes the same path and sends nothing.

Each block has weighted sums of its own rows. The scorers exchange each head's top and total, and work out every block's share of
the whole. Meanwhile the value warps cut the sums into parcels, in the output's type, and push each to the block that will write it.
A block waits for all that is sent to it, so none ends while it is still being written to.
"""

import math
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from ...primitives.arithmetic import clamp, divide, divide_small, exp2, fmax, log2, pick, reciprocal, smaller, widen
from ...primitives.cluster import await_barrier, await_cluster, cluster_rank, cluster_size, expect_bytes, in_block, send
from ...primitives.memory import load, load_if, load_words, store
from ...primitives.mma import pack, pin, unpack
from ...primitives.threads import arrive_named, lane, sync_named, thread
from ..arguments import Arguments
from .block import LOWEST, SHARES_READY, Task, across_lanes, head_address, shared
from .layout import VALUE_WARPS, WARPGROUP, DecodeConfig


class Column(NamedTuple):
    """A thread's part of 16 channels of the block's sums."""

    number: Int32
    pair: Int32  # the thread has channels 2 pair and 2 pair + 1
    values: list[Float32]  # numbered as the sums of a product, whose two rows are these channels
    wanted: Boolean | None  # false if another warp has the same


class Deal(NamedTuple):
    """Block r writes the parcels from r * count on."""

    count: Int32
    inverse: Int32  # 2^16 / count, rounded up


class Spot(NamedTuple):
    """The words of one parcel that a thread adds up and writes: a pair of channels for as many heads as the block has octets."""

    items: list[Int32]  # the first sender's
    first_head: Int32
    target: Int64  # the first head's
    heads: Int32  # how many there are in the output, counting from the first


def merges_means(config: DecodeConfig) -> Boolean:
    """Whether a block first divides its sums by its totals: in f16 they could overflow, and a lone block then rounds only once."""
    return (cluster_size() == 1) | (config.kind == "f16")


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
    decays = [exp2(top - highest) for top in tops]
    mass = across_lanes(reduce(add, map(mul, totals, decays)), add, same_head)
    inverse = pick(mass == 0.0, 0.0, reciprocal(mass + exp2(sink - highest)))
    for peer, total, decay in zip(peers, totals, decays, strict=True):
        store(_statistics_at(config, peer, head), pick(merges_means(config), total, 1.0) * decay * inverse, when=peer < size)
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

    # A warp takes four neighbouring parcels at a time, so that it writes whole lines.
    first = divide(thread() >> 5 & VALUE_WARPS - 1, _warps_per_parcel(config)) * 4
    spot = _find_spot(config, arguments, task, deal, first, owned)
    sync_named(SHARES_READY, 3 * WARPGROUP)
    await_barrier(barrier, 0, "cluster")
    while first < owned:
        _write_spot(config, arguments, spot)
        first += 4 * VALUE_WARPS // _warps_per_parcel(config)
        if first < owned:
            spot = _find_spot(config, arguments, task, deal, first, owned)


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


def _warps_per_parcel(config: DecodeConfig) -> int:
    return 8 * config.parcel_octets // config.octets


def _head_of_word(config: DecodeConfig, word: Any) -> Any:
    """A parcel has a word for each head and pair of channels, in the order [quad][octet][2]."""
    return (word >> config.parcel_octets) * 2 + (word >> 1 & config.parcel_octets - 1) * 8 + (word & 1)


def _find_spot(config: DecodeConfig, arguments: Arguments, task: Task, deal: Deal, first: Int32, owned: Int32) -> Spot:
    """`first` counts from the block's first parcel."""
    per_item, columns, pair = 2 * config.parcel_octets, config.value_dim // 16, lane() & 7
    parcel, word = first + (lane() >> 3), (thread() >> 5 & _warps_per_parcel(config) - 1) * config.octets
    heads, parcel = pick(parcel < owned, task.heads, 0), pick(parcel < owned, parcel, first)
    number = cluster_rank() * deal.count + parcel
    head = divide(number, columns) * (8 * config.parcel_octets) + _head_of_word(config, word)
    quads = [divide(word + skip, per_item) for skip in range(0, config.octets, per_item)]
    items = [_item_at(config, parcel * cluster_size(), quad, pair) + (word & per_item - 1) * 4 for quad in quads]
    target = head_address(arguments.out, task, head) + widen((number & columns - 1) * 32 + pair * 4)
    return Spot(pin(items), *pin([head, target, heads - head]))


@cute.jit
def _write_spot(config: DecodeConfig, arguments: Arguments, spot: Spot) -> None:
    """Blocks are added in order, so the result does not depend on timing."""
    sums = [Float32(0.0)] * (2 * config.octets)
    for sender in cutlass.range(cluster_size(), unroll=max(2, 8 // config.octets)):
        sums = _add_sender(config, spot, sender, sums)
    for word in cutlass.range_constexpr(config.octets):
        head = _head_of_word(config, word)
        store(spot.target + head * arguments.out.head_stride, pack(config.kind, sums[2 * word], sums[2 * word + 1]), when=head < spot.heads)


def _add_sender(config: DecodeConfig, spot: Spot, sender: Int32, sums: list[Float32]) -> list[Float32]:
    words = [word for item in spot.items for word in load_words(item + sender * config.parcel_bytes, config.octets // len(spot.items))]
    shares = []
    for word in range(0, config.octets, 2):
        address = _statistics_at(config, sender, spot.first_head) + _head_of_word(config, word) * 8
        shares += load_words(address, 4 if config.octets > 1 else 1, Float32)[::2]
    terms = [value * share for word, share in zip(words, shares, strict=True) for value in unpack(config.kind, word)]
    return [before + term for before, term in zip(sums, terms, strict=True)]
