"""Merges the results of a cluster's blocks, and writes the output. A cluster of one takes the same path and sends nothing.

The merge is a reduce-scatter through distributed shared memory, in two parts that run side by side:

- The score warps send `row_max` and `row_sum` to every block, and turn all that they receive into a merge weight per block and head.
- The value warps cut `acc_o` into pieces (`partial_o`) in the output's type, and send each to the block that owns it. The owner adds up
  what it receives, times the merge weights, and writes that slice of the output.

The buffers take the query's place (`DecodeConfig.merge_offsets`). A block waits for all that is sent to it, so none exits while it is
being written to.
"""

from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ...common.lse import LOWEST, normaliser
from ...primitives.arithmetic import clamp, divide, exp2, fmax, minimum, to_u64, where
from ...primitives.asm import pin
from ...primitives.cluster import (
    cluster_id,
    cluster_rank,
    fence_release_smem,
    mapa,
    mbarrier_arrive_expect_tx,
    mbarrier_arrive_remote,
    mbarrier_wait,
    st_async,
)
from ...primitives.convert import pack, unpack
from ...primitives.memory import load, load_words, store
from ...primitives.threads import bar_arrive, bar_sync, lane, reduce_lanes, thread
from ..arguments import Arguments
from ..sharing import Merger, Share, Team, for_part, load_share, merge_if_last, store_part_stats
from ..softmax import gated, load_gate, store_lse, store_max
from .config import VALUE_WARPS, WARPGROUP, DecodeConfig
from .pipeline import (
    MERGE_WEIGHTS_READY,
    PART_WRITTEN,
    SCORE_SYNC,
    WorkTile,
    blocks_in_cluster,
    find_work_tile,
    is_part,
    own_share,
    smem_at,
    work_head_address,
)

PEERS_PER_THREAD = 4  # the rest of a reduction over the blocks takes at most two shuffles


def normalises_before_merge(config: DecodeConfig) -> Boolean:
    """Tell whether a block first divides `acc_o` by `row_sum`. In f16 it could overflow otherwise, and a lone block then rounds once."""
    return (blocks_in_cluster(config) == 1) | (config.kind == "f16")


def release_query(config: DecodeConfig) -> None:
    """Tell every block that this one's merge buffers may be written. Call it after a barrier that ends the score warps' reads of Q."""
    peer = thread() - WARPGROUP
    size = blocks_in_cluster(config)
    fence_release_smem()
    mbarrier_arrive_remote(mapa(smem_at(config.offsets.recv_empty), minimum(peer, size - 1)), when=(peer < size) & (size > 1))


@cute.jit
def wait_recv_empty(config: DecodeConfig) -> None:
    """Wait until every block of the cluster has called `release_query`."""
    if blocks_in_cluster(config) > 1:
        mbarrier_wait(smem_at(config.offsets.recv_empty), 0, "cluster")


def _stats_at(config: DecodeConfig, sender: Int32, head: Int32) -> Int32:
    return smem_at(config.offsets.q + config.merge_offsets.stats + (sender * (config.heads + 1) + head) * 8)


def _weight_at(config: DecodeConfig, sender: Int32, head: Int32) -> Int32:
    return smem_at(config.offsets.q + config.merge_offsets.weights + (sender * config.heads + head) * 4)


# The score warps' part


@cute.jit
def merge_stats(config: DecodeConfig, arguments: Arguments, head: Int32, row_sum: Float32) -> None:
    """Exchange `row_max` and `row_sum` across the cluster, publish the merge weights, and write the lse from the first block.

    Neighbouring threads bring neighbouring heads, so that what goes to one peer travels as one packet.
    """
    row_max = load(smem_at(config.offsets.row_max + head * 4), Float32)
    size = blocks_in_cluster(config)
    full = smem_at(config.offsets.stats_full)
    if size == 1:
        store(_stats_at(config, 0, head), row_max, row_sum, when=thread() < WARPGROUP + config.heads)
        bar_sync(SCORE_SYNC, WARPGROUP)
    else:
        mbarrier_wait(smem_at(config.offsets.recv_empty), 0, "cluster")
        _send_stats(config, head, row_max, row_sum, full)
        mbarrier_arrive_expect_tx(full, size * (config.heads * 8), when=thread() == WARPGROUP)
        mbarrier_wait(full, 0, "cluster")
    own_head, owns_head, merged_max, merged_sum = _store_merge_weights(config)
    bar_arrive(MERGE_WEIGHTS_READY, 3 * WARPGROUP)
    if (arguments.lse.address | arguments.max.address != 0) & (cluster_rank() == 0) & ~is_part(config, arguments):
        work = find_work_tile(config, arguments)
        writes = owns_head & (own_head < work.heads)
        store_lse(arguments, work.token, work.first_head + own_head, merged_max, merged_sum, writes)
        store_max(arguments, work.token, work.first_head + own_head, merged_max, writes)
    if config.shares and is_part(config, arguments):
        work = find_work_tile(config, arguments)
        writes = owns_head & (own_head < work.heads) & (cluster_rank() == 0)
        store_part_stats(arguments, load_share(smem_at(config.offsets.sharing)), work.first_head + own_head, merged_max, merged_sum, writes)


def merge_parts_if_last(config: DecodeConfig, arguments: Arguments) -> None:
    """Wait until the slot of the block's part is complete, and merge all its token's parts if the others' are too."""
    work, sharing = find_work_tile(config, arguments), smem_at(config.offsets.sharing)
    bar_sync(PART_WRITTEN, 3 * WARPGROUP)
    merger = Merger(config.kind, Team(SCORE_SYNC, WARPGROUP), cluster_id(), work.first_head, work.heads, blocks_in_cluster(config))
    merge_if_last(arguments, sharing, merger)


def _send_stats(config: DecodeConfig, head: Int32, row_max: Float32, row_sum: Float32, full: Int32) -> None:
    size = blocks_in_cluster(config)
    for first in range(0, config.max_cluster, WARPGROUP // config.heads):
        peer = first + divide(thread() & WARPGROUP - 1, config.heads)
        rank = minimum(peer, size - 1)
        st_async(mapa(_stats_at(config, cluster_rank(), head), rank), mapa(full, rank), row_max, row_sum, when=peer < size)


def _store_merge_weights(config: DecodeConfig) -> tuple[Int32, Boolean, Float32, Float32]:
    """Compute every block's weight in every head. Returns the thread's head, whether it comes first for it, `row_max` and `row_sum`."""
    size = blocks_in_cluster(config)
    lanes = config.max_cluster // PEERS_PER_THREAD  # per head
    lane_group = divide(thread() & WARPGROUP - 1, lanes)
    first_peer = lane() & lanes - 1
    head = lane_group & config.heads - 1  # further groups repeat the heads, and store nothing
    peers = [first_peer + skip for skip in range(0, config.max_cluster, lanes)]
    stats = [load_words(_stats_at(config, peer, head), 2, Float32) for peer in peers]
    sink = load(smem_at(config.offsets.sinks + head * 4), Float32)
    maxima = [where(peer < size, peer_max, LOWEST) for peer, (peer_max, _) in zip(peers, stats, strict=True)]
    sums = [where(peer < size, peer_sum, 0.0) for peer, (_, peer_sum) in zip(peers, stats, strict=True)]

    row_max = reduce_lanes(reduce(fmax, maxima), fmax, lanes)
    acc_scales = [exp2(peer_max - row_max) for peer_max in maxima]
    row_sum = reduce_lanes(reduce(add, map(mul, sums, acc_scales)), add, lanes)
    inverse = normaliser(row_sum, sink - row_max)
    for peer, peer_sum, acc_scale in zip(peers, sums, acc_scales, strict=True):
        target = _weight_at(config, peer, head)
        store(target, where(normalises_before_merge(config), peer_sum, 1.0) * acc_scale * inverse, when=lane_group == head)
    return head, (lane_group == head) & (first_peer == 0), row_max, row_sum


# The value warps' part


class Column(NamedTuple):
    """A thread's part of 16 value channels."""

    number: Int32
    pair: Int32  # the thread has the column's channels 2 pair and 2 pair + 1
    wanted: Boolean | None  # false if another warp has the same


class Ownership(NamedTuple):
    """Which block reduces each `partial_o`: block r owns those from r * `per_block` on."""

    per_block: Int32
    inverse: Int32  # 2^16 / per_block, rounded up
    owned: Int32  # how many this block owns


class Destination(NamedTuple):
    """Where a thread sends its fragment of one `partial_o`."""

    owner: Int32
    local_address: Int32  # in this block's receive buffer, which is right if it is the owner
    remote_address: Int32
    remote_barrier: Int32


class OutputSlice(NamedTuple):
    """The words of one `partial_o` that a thread adds up and writes: a pair of channels, for as many heads as the block has octets."""

    sources: list[Int32]  # their addresses in the receive buffer, for the first sender
    first_head: Int32
    target: Int64  # the first head's address in the output
    heads: Int32  # how many exist in the output, counting from the first


class MergePlan(NamedTuple):
    """The addresses that a thread can work out before it has `acc_o`."""

    ownership: Ownership
    columns: list[Column]
    destinations: list[Destination]
    first_slice: Any  # an OutputSlice; a block with many heads finds it later


def plan_merge(config: DecodeConfig, arguments: Arguments, work: WorkTile, columns: list[Column]) -> MergePlan:
    """Work out the thread's addresses, and tell `recv_full` how many bytes to expect."""
    size, per_block = blocks_in_cluster(config), arguments.tiling.partials_per_block
    owned = clamp(config.partial_o_count - cluster_rank() * per_block, 0, per_block)
    ownership = Ownership(per_block, arguments.tiling.partials_inverse, owned)
    full = smem_at(config.offsets.recv_full)
    senders = where(size > 1, size, 0) if config.has_few_heads else size - 1
    mbarrier_arrive_expect_tx(full, ownership.owned * senders * config.partial_o_bytes, when=thread() == 2 * WARPGROUP)
    destinations = []
    for column, partial_o in _warp_partials(config, columns):
        owner = partial_o * ownership.inverse >> 16
        address = _fragment_at(config, (partial_o - owner * ownership.per_block) * size + cluster_rank(), lane() & 3, column.pair)
        remote = [mapa(address, owner), mapa(full, owner)]
        destinations.append(Destination(owner, address, *(pin(remote) if config.has_few_heads else remote)))
    first_slice = _find_slice(config, arguments, work, ownership, _first_to_reduce(config)) if config.has_few_heads else None
    return MergePlan(ownership, columns, destinations, first_slice)


@cute.jit
def merge_o(config: DecodeConfig, arguments: Arguments, work: WorkTile, plan: MergePlan, acc_o: list[list[Float32]]) -> None:
    """Send `acc_o` to its owners, and reduce and write the slices that this block owns.

    `acc_o` has an accumulator for each column, whose two rows are the thread's pair of channels.
    """
    fragments = _pack_fragments(config, acc_o)
    if const_expr(not config.has_few_heads):
        _store_or_send(config, plan, fragments)
    elif blocks_in_cluster(config) == 1:
        _store_all(config, plan, fragments)
    else:
        _send_all(config, plan, fragments)
    reduce_owned = _reduce_single_slice if const_expr(config.cluster) else _reduce_slices
    if const_expr(not config.has_few_heads):
        _reduce_with_options(config, arguments, plan, reduce_owned)
    elif (arguments.gate.address == 0) & ~is_part(config, arguments):  # every branch counts; this one is taken while the fragments travel
        reduce_owned(config, arguments, work, plan, has_gate=False)
    else:
        _reduce_with_options(config, arguments, plan, reduce_owned)


@cute.jit
def _reduce_with_options(config: DecodeConfig, arguments: Arguments, plan: MergePlan, reduce_owned: Any) -> None:
    """Reduce into the output, through any gate, or else into the slot of the block's part of its token."""
    work = find_work_tile(config, arguments)
    if const_expr(config.shares):
        arguments = for_part(arguments, Share(*[own_share(config, arguments, field, 0) for field in Share._fields]))
    first_slice = _find_slice(config, arguments, work, plan.ownership, _first_to_reduce(config))
    reduce_owned(config, arguments, work, plan._replace(first_slice=first_slice), has_gate=arguments.gate.address != 0)
    if is_part(config, arguments):
        bar_arrive(PART_WRITTEN, 3 * WARPGROUP)


def _fragment_at(config: DecodeConfig, index: Int32, quad: Int32, pair: Int32) -> Int32:
    """Return the address of what one thread sends of a `partial_o`: a pair of channels for heads 2 quad and 2 quad + 1 of each octet.

    The receive buffer is [owned partial_o][sender], and `index` counts through both. The xor avoids bank conflicts.
    """
    buffer = config.offsets.q + config.merge_offsets.recv_buffer
    return smem_at(buffer + (quad * 8 + (pair ^ quad * 2)) * (config.partial_o_bytes // 32)) + index * config.partial_o_bytes


def _warp_partials(config: DecodeConfig, columns: list[Column]) -> list[tuple[Column, Int32]]:
    """List the warp's `partial_o`s in the order of its `acc_o`. They are numbered [group of `partial_o_octets` octets][column]."""
    return [(column, column.number + skip) for column in columns for skip in range(0, config.partial_o_count, config.value_dim // 16)]


def _pack_fragments(config: DecodeConfig, acc_o: list[list[Float32]]) -> list[list[Int32]]:
    """Round `acc_o` to the output's type, and cut it into the thread's fragment of each of `_warp_partials`."""
    size = 2 * config.partial_o_octets
    words = [pack(config.kind, acc[i], acc[i + 2]) for acc in acc_o for i in range(len(acc)) if i % 4 < 2]
    return [words[first : first + size] for first in range(0, len(words), size)]


def _store_all(config: DecodeConfig, plan: MergePlan, fragments: list[list[Int32]]) -> None:
    """Store every fragment in this block's own buffer, for a cluster of one."""
    for (column, partial_o), fragment in zip(_warp_partials(config, plan.columns), fragments, strict=True):
        store(_fragment_at(config, partial_o, lane() & 3, column.pair), *fragment, when=column.wanted)


def _send_all(config: DecodeConfig, plan: MergePlan, fragments: list[list[Int32]]) -> None:
    """Send every fragment with st.async, the block's own too: with few heads, telling them apart would cost more than it saves."""
    for (column, _), to, fragment in zip(_warp_partials(config, plan.columns), plan.destinations, fragments, strict=True):
        st_async(to.remote_address, to.remote_barrier, *fragment, when=column.wanted)


def _store_or_send(config: DecodeConfig, plan: MergePlan, fragments: list[list[Int32]]) -> None:
    """Store the fragments that this block owns, and send the others with st.async."""
    for (column, _), to, fragment in zip(_warp_partials(config, plan.columns), plan.destinations, fragments, strict=True):
        wanted = True if column.wanted is None else column.wanted
        store(to.local_address, *fragment, when=(to.owner == cluster_rank()) & wanted)
        st_async(to.remote_address, to.remote_barrier, *fragment, when=(to.owner != cluster_rank()) & wanted)


def _reduce_single_slice(config: DecodeConfig, arguments: Arguments, work: WorkTile, plan: MergePlan, has_gate: Any) -> None:
    """Reduce and write without a loop, since a large cluster of fixed size leaves a thread only one slice.

    The `partial_o`s tend to arrive before the merge weights, so they are loaded first.
    """
    out = plan.first_slice
    mbarrier_wait(smem_at(config.offsets.recv_full), 0, "cluster")
    parts = [_load_partial(config, out, sender) for sender in range(config.max_cluster)]
    bar_sync(MERGE_WEIGHTS_READY, 3 * WARPGROUP)
    merged = [Float32(0.0)] * (2 * config.octets)
    for sender, part in enumerate(parts):
        merged = _add_partial(config, out, sender, part, merged)
    _store_output(config, arguments, out, merged, has_gate)


@cute.jit
def _reduce_slices(config: DecodeConfig, arguments: Arguments, work: WorkTile, plan: MergePlan, has_gate: Any) -> None:
    """Reduce and write each of the thread's slices. The blocks are added in order, so the result does not depend on timing."""
    mbarrier_wait(smem_at(config.offsets.recv_full), 0, "cluster")
    bar_sync(MERGE_WEIGHTS_READY, 3 * WARPGROUP)
    ownership = plan.ownership
    first = _first_to_reduce(config)
    out = plan.first_slice
    while first < ownership.owned:
        merged = [Float32(0.0)] * (2 * config.octets)
        for sender in cutlass.range(blocks_in_cluster(config), unroll=config.schedule.merge_unroll):
            merged = _add_partial(config, out, sender, _load_partial(config, out, sender), merged)
        _store_output(config, arguments, out, merged, has_gate)
        first += 4 * VALUE_WARPS // _warps_per_partial(config)
        if first < ownership.owned:
            out = _find_slice(config, arguments, work, ownership, first)


def _first_to_reduce(config: DecodeConfig) -> Int32:
    """Return the first owned `partial_o` that this warp reduces. It takes four neighbours at a time, so that it writes whole lines."""
    return divide(thread() >> 5 & VALUE_WARPS - 1, _warps_per_partial(config)) * 4


def _warps_per_partial(config: DecodeConfig) -> int:
    return 8 * config.partial_o_octets // config.octets


def _head_of_word(config: DecodeConfig, word: Any) -> Any:
    """Return the head that a word of a `partial_o` belongs to. Each pair of channels has a word per head, as [quad][octet][2]."""
    return (word >> config.partial_o_octets) * 2 + (word >> 1 & config.partial_o_octets - 1) * 8 + (word & 1)


def _find_slice(config: DecodeConfig, arguments: Arguments, work: WorkTile, ownership: Ownership, first: Int32) -> OutputSlice:
    """Find the thread's slice of four `partial_o`s, eight lanes to each. `first` counts from the first that the block owns."""
    fragment_words = 2 * config.partial_o_octets
    columns = config.value_dim // 16
    pair = lane() & 7
    local = first + (lane() >> 3)
    word = (thread() >> 5 & _warps_per_partial(config) - 1) * config.octets
    heads = where(local < ownership.owned, work.heads, 0)
    local = where(local < ownership.owned, local, first)
    partial_o = cluster_rank() * ownership.per_block + local
    head = divide(partial_o, columns) * (8 * config.partial_o_octets) + _head_of_word(config, word)
    quads = [divide(word + skip, fragment_words) for skip in range(0, config.octets, fragment_words)]
    sources = [_fragment_at(config, local * blocks_in_cluster(config), quad, pair) + (word & fragment_words - 1) * 4 for quad in quads]
    target = work_head_address(arguments.out, work, head) + to_u64((partial_o & columns - 1) * 32 + pair * 4)
    return OutputSlice(pin(sources), *pin([head, target, heads - head]))


def _load_partial(config: DecodeConfig, out: OutputSlice, sender: Int32) -> list[Float32]:
    count = config.octets // len(out.sources)
    words = [word for address in out.sources for word in load_words(address + sender * config.partial_o_bytes, count)]
    return [value for word in words for value in unpack(config.kind, word)]


def _add_partial(config: DecodeConfig, out: OutputSlice, sender: Int32, part: list[Float32], merged: list[Float32]) -> list[Float32]:
    """Add one sender's part of a slice to `merged`, times its merge weights."""
    first = _weight_at(config, sender, out.first_head)
    weights = []
    for word in range(0, config.octets, 2):
        weights += load_words(first + _head_of_word(config, word) * 4, min(2, config.octets), Float32)
    return [merged[i] + value * weights[i // 2] for i, value in enumerate(part)]


def _gate(config: DecodeConfig, arguments: Arguments, out: OutputSlice, merged: list[Float32]) -> list[Float32]:
    """The slice's place is worked out again, which spares calls without a gate its registers."""
    work = find_work_tile(config, arguments)
    first = work.first_head + out.first_head
    offset = out.target - work_head_address(arguments.out, work, out.first_head)
    heads = [_head_of_word(config, word) for word in range(config.octets)]
    return gated(config.kind, merged, [load_gate(arguments, work.token, first + head, offset, 1, head < out.heads)[0] for head in heads])


@cute.jit
def _store_output(config: DecodeConfig, arguments: Arguments, out: OutputSlice, merged: list[Float32], has_gate: Any) -> None:
    if has_gate:
        merged = _gate(config, arguments, out, merged)
    for word in cutlass.range_constexpr(config.octets):
        head = _head_of_word(config, word)
        store(out.target + head * arguments.out.head_stride, pack(config.kind, *merged[2 * word : 2 * word + 2]), when=head < out.heads)
