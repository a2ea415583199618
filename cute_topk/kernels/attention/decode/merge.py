"""Joins the sums of a cluster's blocks, and writes the result. A cluster of one takes the same path and sends nothing.

The value warps cut their sums into parcels, in the output's type, and push each to the block that will write it. Meanwhile the
scorers work out every block's share of the whole. A block waits for all that is sent to it, so none ends while it is being written to.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ...primitives.arithmetic import clamp, divide, divide_small, to_u64, where
from ...primitives.asm import pin
from ...primitives.cluster import cluster_rank, mapa, mbarrier_arrive_expect_tx, mbarrier_wait, st_async
from ...primitives.convert import pack, unpack
from ...primitives.memory import load_words, store
from ...primitives.threads import bar_sync, lane, thread
from ..arguments import Arguments
from .block import SHARES_READY, Task, blocks_in_cluster, own_head_address, shared
from .layout import VALUE_WARPS, WARPGROUP, DecodeConfig
from .shares import share_at


class Column(NamedTuple):
    """A thread's part of 16 value channels."""

    number: Int32
    pair: Int32  # the thread has channels 2 pair and 2 pair + 1
    wanted: Boolean | None  # false if another warp has the same


class Deal(NamedTuple):
    """Block r writes the parcels from r * count on."""

    count: Int32
    inverse: Int32  # 2^16 / count, rounded up
    owned: Int32  # how many this block writes


class Spot(NamedTuple):
    """The words of one parcel that a thread adds up and writes: a pair of channels for as many heads as the block has octets."""

    items: list[Int32]  # the first sender's
    first_head: Int32
    target: Int64  # the first head's
    heads: Int32  # how many there are in the output, counting from the first


class Target(NamedTuple):
    """Where a thread's item of one parcel goes."""

    owner: Int32
    place: Int32  # in the inbox, were it this block's
    remote_place: Int32
    remote_barrier: Int32


class Route(NamedTuple):
    """All that a thread of the merge can know before the sums."""

    deal: Deal
    columns: list[Column]
    targets: list[Target]
    spot: Spot  # its first


def deal_parcels(config: DecodeConfig) -> Deal:
    """Two divisions, best done while the first rows travel."""
    size = blocks_in_cluster(config)
    count = divide_small(size + (config.parcels - 1), size)
    return Deal(*pin([count, divide_small(count + 0xFFFF, count), clamp(config.parcels - cluster_rank() * count, 0, count)]))


def plan_route(config: DecodeConfig, arguments: Arguments, task: Task, deal: Deal, columns: list[Column]) -> Route:
    size, barrier, targets = blocks_in_cluster(config), _inbox_barrier(config), []
    senders = where(size > 1, size, 0) if config.has_few_heads else size - 1
    mbarrier_arrive_expect_tx(barrier, deal.owned * senders * config.parcel_bytes, when=thread() == 2 * WARPGROUP)
    for column, parcel in _own_parcels(config, columns):
        owner = parcel * deal.inverse >> 16
        target = _item_at(config, (parcel - owner * deal.count) * size + cluster_rank(), lane() & 3, column.pair)
        remote = [mapa(target, owner), mapa(barrier, owner)]
        targets.append(Target(owner, target, *(pin(remote) if config.has_few_heads else remote)))
    return Route(deal, columns, targets, _find_spot(config, arguments, task, deal, _first_parcel(config)))


@cute.jit
def merge(config: DecodeConfig, arguments: Arguments, task: Task, route: Route, sums: list[list[Float32]]) -> None:
    """`sums` are each column's, numbered as those of a product whose two rows are the thread's pair of channels."""
    items = _pack_items(config, sums)
    if const_expr(not config.has_few_heads):
        _keep_or_send_items(config, route, items)
    elif blocks_in_cluster(config) == 1:
        _keep_items(config, route, items)
    else:
        _send_items(config, route, items)
    mbarrier_wait(_inbox_barrier(config), 0, "cluster")
    if const_expr(config.cluster):
        _write_only_spot(config, arguments, route.spot)
    else:
        _write_spots(config, arguments, task, route)


def _write_only_spot(config: DecodeConfig, arguments: Arguments, spot: Spot) -> None:
    """A large cluster of known size leaves a thread one spot, and needs no loop. The parcels tend to arrive before the shares."""
    parts = [_load_part(config, spot, sender) for sender in range(config.largest_cluster)]
    bar_sync(SHARES_READY, 3 * WARPGROUP)
    sums = [Float32(0.0)] * (2 * config.octets)
    for sender, part in enumerate(parts):
        sums = _add_part(config, spot, sender, part, sums)
    _store_sums(config, arguments, spot, sums)


@cute.jit
def _write_spots(config: DecodeConfig, arguments: Arguments, task: Task, route: Route) -> None:
    """Blocks are added in order, so the result does not depend on timing."""
    bar_sync(SHARES_READY, 3 * WARPGROUP)
    deal, first, spot = route.deal, _first_parcel(config), route.spot
    while first < deal.owned:
        sums = [Float32(0.0)] * (2 * config.octets)
        for sender in cutlass.range(blocks_in_cluster(config), unroll=config.schedule.merge_batch):
            sums = _add_part(config, spot, sender, _load_part(config, spot, sender), sums)
        _store_sums(config, arguments, spot, sums)
        first += 4 * VALUE_WARPS // _warps_per_parcel(config)
        if first < deal.owned:
            spot = _find_spot(config, arguments, task, deal, first)


def _inbox_barrier(config: DecodeConfig) -> Int32:
    return shared(config.offsets.merged + 8)


def _item_at(config: DecodeConfig, parcel: Int32, quad: Int32, pair: Int32) -> Int32:
    """What one thread sends: a pair of channels for heads 2 quad and 2 quad + 1 of each octet. The xor avoids bank conflicts.

    The inbox is [parcel][sender], and `parcel` counts through both.
    """
    return shared(config.offsets.query + (quad * 8 + (pair ^ quad * 2)) * (config.parcel_bytes // 32)) + parcel * config.parcel_bytes


def _own_parcels(config: DecodeConfig, columns: list[Column]) -> list[tuple[Column, Int32]]:
    """The warp's, in the order of its sums. Parcels are numbered [layer of heads][column]."""
    return [(column, column.number + skip) for column in columns for skip in range(0, config.parcels, config.value_dim // 16)]


def _pack_items(config: DecodeConfig, sums: list[list[Float32]]) -> list[list[Int32]]:
    size = 2 * config.parcel_octets
    words = [pack(config.kind, values[i], values[i + 2]) for values in sums for i in range(len(values)) if i % 4 < 2]
    return [words[first : first + size] for first in range(0, len(words), size)]


def _keep_items(config: DecodeConfig, route: Route, items: list[list[Int32]]) -> None:
    for (column, parcel), item in zip(_own_parcels(config, route.columns), items, strict=True):
        store(_item_at(config, parcel, lane() & 3, column.pair), *item, when=column.wanted)


def _send_items(config: DecodeConfig, route: Route, items: list[list[Int32]]) -> None:
    """The block's own too: with few heads, telling them apart would cost more than their journey."""
    for (column, _), target, item in zip(_own_parcels(config, route.columns), route.targets, items, strict=True):
        st_async(target.remote_place, target.remote_barrier, *item, when=column.wanted)


def _keep_or_send_items(config: DecodeConfig, route: Route, items: list[list[Int32]]) -> None:
    for (column, _), target, item in zip(_own_parcels(config, route.columns), route.targets, items, strict=True):
        wanted = True if column.wanted is None else column.wanted
        store(target.place, *item, when=(target.owner == cluster_rank()) & wanted)
        st_async(target.remote_place, target.remote_barrier, *item, when=(target.owner != cluster_rank()) & wanted)


def _first_parcel(config: DecodeConfig) -> Int32:
    """A warp takes four neighbouring parcels at a time, so that it writes whole lines."""
    return divide(thread() >> 5 & VALUE_WARPS - 1, _warps_per_parcel(config)) * 4


def _warps_per_parcel(config: DecodeConfig) -> int:
    return 8 * config.parcel_octets // config.octets


def _head_of_word(config: DecodeConfig, word: Any) -> Any:
    """A parcel has a word for each head and pair of channels, in the order [quad][octet][2]."""
    return (word >> config.parcel_octets) * 2 + (word >> 1 & config.parcel_octets - 1) * 8 + (word & 1)


def _find_spot(config: DecodeConfig, arguments: Arguments, task: Task, deal: Deal, first: Int32) -> Spot:
    """`first` counts from the block's first parcel."""
    per_item, columns, pair = 2 * config.parcel_octets, config.value_dim // 16, lane() & 7
    parcel, word = first + (lane() >> 3), (thread() >> 5 & _warps_per_parcel(config) - 1) * config.octets
    heads, parcel = where(parcel < deal.owned, task.heads, 0), where(parcel < deal.owned, parcel, first)
    number = cluster_rank() * deal.count + parcel
    head = divide(number, columns) * (8 * config.parcel_octets) + _head_of_word(config, word)
    quads = [divide(word + skip, per_item) for skip in range(0, config.octets, per_item)]
    items = [_item_at(config, parcel * blocks_in_cluster(config), quad, pair) + (word & per_item - 1) * 4 for quad in quads]
    target = own_head_address(arguments.out, task, head) + to_u64((number & columns - 1) * 32 + pair * 4)
    return Spot(pin(items), *pin([head, target, heads - head]))


def _load_part(config: DecodeConfig, spot: Spot, sender: Int32) -> list[Float32]:
    words = [word for item in spot.items for word in load_words(item + sender * config.parcel_bytes, config.octets // len(spot.items))]
    return [value for word in words for value in unpack(config.kind, word)]


def _add_part(config: DecodeConfig, spot: Spot, sender: Int32, part: list[Float32], sums: list[Float32]) -> list[Float32]:
    first, count = share_at(config, sender, spot.first_head), min(2, config.octets)
    shares = [share for word in range(0, config.octets, 2) for share in load_words(first + _head_of_word(config, word) * 4, count, Float32)]
    return [sums[number] + value * shares[number // 2] for number, value in enumerate(part)]


def _store_sums(config: DecodeConfig, arguments: Arguments, spot: Spot, sums: list[Float32]) -> None:
    for word in range(config.octets):
        head = _head_of_word(config, word)
        store(spot.target + head * arguments.out.head_stride, pack(config.kind, *sums[2 * word : 2 * word + 2]), when=head < spot.heads)
