"""This phase *places* the winners, by writing their positions to `block.winners` in no order, and ranks the finalists.

A block's candidates above the threshold bin come first. If it makes no difference which members of the bin win, those
that are needed follow. Otherwise the members are *finalists*: they go to the cluster's leader, which ranks them and
places those that win after its own winners.
"""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ..primitives.arithmetic import clamp, join_words, minimum, popc, where
from ..primitives.memory import append_if, atomic_add, load, load_words, store
from ..primitives.threads import lane, reduce_lanes, shfl, sync_block, thread, warp_scan
from .block import Block
from .cluster import FINALISTS_MBARRIER, BinCounts, RowCluster
from .config import LIST_INDICES_OFFSET, MAX_FINALISTS
from .scores import sort_key_of
from .stream import RowBatch, Survivors
from .threshold import KeyRange, ThresholdBin

_LANES_PER_FINALIST = 8  # each lane compares the finalist with four others in an iteration


class OutputSlice(NamedTuple):
    """An `OutputSlice` is the slots of the row's output for which this block holds the positions."""

    first: Int32
    count: Int32


@cute.jit
def place_batch(block: Block, cluster: RowCluster, threshold: ThresholdBin, skip_ranking: Boolean, batch: RowBatch) -> None:
    """Place the winners and the threshold bin's members in one batch of a row. The whole warp must call it."""
    winners = where(threshold.upper == threshold.upper, batch.at_least(threshold.upper), 0)
    members = batch.at_least(threshold.lower) ^ winners
    # One scan and one atomic number both kinds: winners in the low 16 bits, and members in the high 16.
    own = popc(winners) + (popc(members) << 16)
    inclusive = warp_scan(own)
    counter = block.winners_placed + (lane() - 31) * 4  # differs by lane, or ptxas would wrap the atomic in a second scan
    first = shfl(atomic_add(counter, inclusive, when=lane() == 31), 31) + inclusive - own
    index = (first >> 16) & 0xFFFF
    needed = where(skip_ranking, threshold.counts.wanted, MAX_FINALISTS)  # a plateau has far more
    while (members != 0) & (index < needed):  # members go first, because a finalist may have to cross the cluster
        members, score, position = batch.pop(members)
        _place_member(block, cluster, threshold.counts, skip_ranking, index, sort_key_of(score, position))
        index += 1
    _append_winners(block.winners + (first & 0xFFFF) * 4, batch, winners)


def _append_winners(slot: Int32, batch: RowBatch, winners: Int32) -> None:
    for position, bit in zip(batch.positions, batch.bits, strict=True):
        slot = append_if(winners, bit, slot, position)


@cute.jit
def place_sorted_finalists(block: Block, cluster: RowCluster, survivors: Survivors, counts: BinCounts, skip_ranking: Boolean) -> None:
    """Send the finalists to the leader. `threshold_of_survivors` has placed all else, by sorting the survivors by bin."""
    if ~skip_ranking & (thread() < counts.own_members):
        index = load(block.winners + LIST_INDICES_OFFSET + (counts.own_winners + thread()) * 2, element="u16")
        _place_member(block, cluster, counts, Boolean(False), thread(), sort_key_of(*survivors.entry(index)))


def place_by_range(block: Block, cluster: RowCluster, candidates: Any, key_range: KeyRange, skip_ranking: Boolean) -> None:
    """Place the winners and members of a range that `narrow` found, one candidate at a time."""
    candidates.fold(partial(_place_one, block, cluster, key_range, skip_ranking), Int32(0))


@cute.jit
def _place_one(
    block: Block, cluster: RowCluster, key_range: KeyRange, skip_ranking: Boolean, state: Int32, score: Float32, position: Int32
) -> Int32:
    sort_key = sort_key_of(score, position)
    if sort_key > key_range.high:
        store(block.winners + atomic_add(block.winners_placed, 1) * 4, position)
    elif sort_key >= key_range.low:
        _place_member(block, cluster, key_range.counts, skip_ranking, atomic_add(block.members_placed, 1), sort_key)
    return state


@cute.jit
def _place_member(block: Block, cluster: RowCluster, counts: BinCounts, skip_ranking: Boolean, index: Int32, sort_key: Int64) -> None:
    """Place this block's `index`-th member: as a finalist, or with `skip_ranking` as a winner if one is still wanted."""
    number = counts.earlier_members + index  # in the whole cluster
    low, high = Int32(sort_key), Int32(sort_key >> 32)
    store(block.winners + (counts.own_winners + index) * 4, ~low, when=skip_ranking & (number < counts.wanted))
    store(block.smem.finalists + number * 8, low, high, when=~skip_ranking & ~cluster.has_peers)
    if const_expr(cluster.may_have_peers):
        target = block.smem.finalists + number * 8
        cluster.send_to_leader(target, FINALISTS_MBARRIER, low, high, when=~skip_ranking & cluster.has_peers)


@cute.jit
def rank_finalists(block: Block, cluster: RowCluster, counts: BinCounts, skip_ranking: Boolean, overlap: Callable[[], None]) -> OutputSlice:
    """Rank the finalists, if there are any, and return this block's slice of the output.

    A block barrier must come first. A leader with peers calls `overlap` before it waits for their finalists.
    """
    first = counts.earlier_winners
    winning_members = Int32(0)
    if skip_ranking:
        first += minimum(counts.earlier_members, counts.wanted)
        winning_members = clamp(counts.wanted - counts.earlier_members, 0, counts.own_members)
    elif Boolean(cluster.rank == cluster.leader):
        winning_members = counts.wanted
        _rank_in_leader(block, cluster, counts, overlap)
    block.record_time("ranked")
    return OutputSlice(first, counts.own_winners + winning_members)


@cute.jit
def _rank_in_leader(block: Block, cluster: RowCluster, counts: BinCounts, overlap: Callable[[], None]) -> None:
    """Place the best `wanted` finalists. A finalist's rank is the number of greater sort keys. It ends in a barrier."""
    if cluster.has_peers:
        overlap()
        cluster.wait_in_leader(FINALISTS_MBARRIER, counts.members * 8)
    finalists = block.smem.finalists
    sub_lane = thread() & _LANES_PER_FINALIST - 1
    for first in cutlass.range((thread() & -32) // _LANES_PER_FINALIST, counts.members, block.threads // _LANES_PER_FINALIST, unroll=1):
        low, high = load_words(finalists + (first + lane() // _LANES_PER_FINALIST) * 8, 2)
        rank = Int32(0)
        for others in cutlass.range(finalists, finalists + counts.members * 8, 32 * _LANES_PER_FINALIST, unroll=1):
            rank += _count_greater(join_words(low, high), others + sub_lane * 16)
        rank = reduce_lanes(rank, add, _LANES_PER_FINALIST)
        store(block.winners + (counts.own_winners + rank) * 4, ~low, when=(rank < counts.wanted) & (sub_lane == 0))
    sync_block()


def _count_greater(sort_key: Int64, others: Int32) -> Int32:
    """Count how many of this lane's four finalists, at the address `others`, have a greater sort key."""
    words = load_words(others, 4) + load_words(others + 16 * _LANES_PER_FINALIST, 4)
    return sum(where(join_words(low, high) > sort_key, 1, 0) for low, high in zip(words[::2], words[1::2], strict=True))
