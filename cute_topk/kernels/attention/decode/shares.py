"""The scorers' part in the merge: from every block's top and total to its share of each head's result, and the log of the whole."""

from functools import reduce
from operator import add, mul

from cutlass import Boolean, Float32, Int32, cute

from ...common.lse import LOWEST, natural_lse, normaliser
from ...primitives.arithmetic import divide, exp2, fmax, minimum, where
from ...primitives.cluster import (
    cluster_rank,
    cluster_wait,
    fence_release_smem,
    mapa,
    mbarrier_arrive_expect_tx,
    mbarrier_arrive_remote,
    mbarrier_wait,
    st_async,
)
from ...primitives.memory import load, load_words, store
from ...primitives.threads import bar_arrive, bar_sync, lane, reduce_lanes, thread
from ..arguments import Arguments
from .block import SCORERS, SHARES_READY, blocks_in_cluster, find_task, find_token, own_head_address, shared
from .layout import WARPGROUP, DecodeConfig

PEERS_PER_THREAD = 4  # the rest of a reduction over the blocks takes at most two shuffles


def merges_means(config: DecodeConfig) -> Boolean:
    """Whether a block first divides its sums by its totals: in f16 they could overflow, and a lone block then rounds only once."""
    return (blocks_in_cluster(config) == 1) | (config.kind == "f16")


def share_at(config: DecodeConfig, rank: Int32, head: Int32) -> Int32:
    return shared(config.offsets.query + config.inbox_bytes + config.statistics_bytes + (rank * config.heads + head) * 4)


def _statistics_at(config: DecodeConfig, rank: Int32, head: Int32) -> Int32:
    return shared(config.offsets.query + config.inbox_bytes + (rank * (config.heads + 1) + head) * 8)


@cute.jit
def await_peers(config: DecodeConfig) -> None:
    """Until the other blocks' barriers exist. Each thread calls it once."""
    if blocks_in_cluster(config) > 1:
        cluster_wait()


def free_inbox(config: DecodeConfig) -> None:
    """Tell every block that the scorers are done with the query, whose place the inbox takes. It must follow their barrier."""
    peer, size = thread() - WARPGROUP, blocks_in_cluster(config)
    fence_release_smem()
    mbarrier_arrive_remote(mapa(shared(config.offsets.inboxes_free), minimum(peer, size - 1)), when=(peer < size) & (size > 1))


@cute.jit
def await_inboxes(config: DecodeConfig) -> None:
    if blocks_in_cluster(config) > 1:
        mbarrier_wait(shared(config.offsets.inboxes_free), 0, "cluster")


@cute.jit
def exchange_statistics(config: DecodeConfig, arguments: Arguments, head: Int32, total: Float32) -> None:
    """Neighbouring threads come with neighbouring heads, so that what goes to one peer travels as one packet."""
    top, size, barrier = load(shared(config.offsets.tops + head * 4), Float32), blocks_in_cluster(config), shared(config.offsets.merged)
    if size == 1:
        store(_statistics_at(config, 0, head), top, total, when=thread() < WARPGROUP + config.heads)
        bar_sync(SCORERS, WARPGROUP)
    else:
        mbarrier_wait(shared(config.offsets.inboxes_free), 0, "cluster")
        _send_statistics(config, head, top, total, barrier)
        mbarrier_arrive_expect_tx(barrier, size * (config.heads * 8), when=thread() == WARPGROUP)
        mbarrier_wait(barrier, 0, "cluster")
    own_head, leads, logarithm = _write_shares(config)
    bar_arrive(SHARES_READY, 3 * WARPGROUP)
    if (arguments.lse.address != 0) & (cluster_rank() == 0):
        task = find_task(config, arguments, find_token(arguments))
        store(own_head_address(arguments.lse, task, own_head), logarithm, when=leads & (own_head < task.heads))


def _send_statistics(config: DecodeConfig, head: Int32, top: Float32, total: Float32, barrier: Int32) -> None:
    size = blocks_in_cluster(config)
    for first in range(0, config.largest_cluster, WARPGROUP // config.heads):
        peer = first + divide(thread() & WARPGROUP - 1, config.heads)
        rank = minimum(peer, size - 1)
        st_async(mapa(_statistics_at(config, cluster_rank(), head), rank), mapa(barrier, rank), top, total, when=peer < size)


def _write_shares(config: DecodeConfig) -> tuple[Int32, Boolean, Float32]:
    """Returns the thread's head, whether it is that head's first thread, and the natural log of the head's total without the sink."""
    size, lanes = blocks_in_cluster(config), config.largest_cluster // PEERS_PER_THREAD
    number, first = divide(thread() & WARPGROUP - 1, lanes), lane() & lanes - 1
    head, peers = number & config.heads - 1, [first + skip for skip in range(0, config.largest_cluster, lanes)]
    pairs = [load_words(_statistics_at(config, peer, head), 2, Float32) for peer in peers]
    sink = load(shared(config.offsets.sinks + head * 4), Float32)
    tops = [where(peer < size, top, LOWEST) for peer, (top, _) in zip(peers, pairs, strict=True)]
    totals = [where(peer < size, total, 0.0) for peer, (_, total) in zip(peers, pairs, strict=True)]

    highest = reduce_lanes(reduce(fmax, tops), fmax, lanes)
    decays = [exp2(top - highest) for top in tops]
    mass = reduce_lanes(reduce(add, map(mul, totals, decays)), add, lanes)
    inverse = normaliser(mass, sink - highest)
    for peer, total, decay in zip(peers, totals, decays, strict=True):
        store(share_at(config, peer, head), where(merges_means(config), total, 1.0) * decay * inverse, when=number == head)
    return head, (number == head) & (first == 0), natural_lse(highest, mass)
