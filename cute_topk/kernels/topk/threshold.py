"""The threshold is where the winners end. This module finds it in two ways.

Usually one histogram over the scores' values is enough, because the bin of the last winner holds only a few dozen
candidates. Otherwise `narrow` runs a radix select over the sort keys, which works for any input.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint64, cute

from ..primitives.arithmetic import bfind_wide, in_range, maximum, where
from ..primitives.memory import atomic_add, load_words, store, store_narrow
from ..primitives.threads import lane, sync_block, thread
from .block import Binning, Block, add_to_bin, scan_bins
from .cluster import UNCOUNTED, BinCounts, RowCluster
from .config import CLUSTER_BINS, LIST_INDICES_OFFSET, MAX_FINALISTS
from .scores import INFINITY_KEY, NAN_KEY, highest_sort_key, holds_one_value, key_of, key_part, lowest_sort_key, score_of, sort_key_of
from .stream import ListBatch, ResidentRow, RowBatch, StreamedRow, Survivors

_MAX_MEMBERS = 0x7FFF  # `rank.place_batch` numbers the members in 16 bits
_INT64_MAX = (1 << 63) - 1


class ThresholdBin(NamedTuple):
    """The threshold bin holds the last winner. It has the scores from `lower` up to, but not including, `upper`."""

    lower: Float32
    upper: Float32  # NaN: there is no upper limit
    counts: BinCounts
    tied: Boolean  # its members are known to have one score
    valid: Boolean  # if false, the edges and the counts tell only whether there were enough candidates

    @staticmethod
    def unknown() -> "ThresholdBin":
        return ThresholdBin(Float32(0), Float32(0), BinCounts.uncounted(Int32(0)), tied=Boolean(False), valid=Boolean(False))

    def is_final(self, block: Block) -> Boolean:
        """Return whether the winners can be placed without another histogram."""
        few = self.counts.members <= where(can_skip_ranking(block, self.counts, self.tied), _MAX_MEMBERS, MAX_FINALISTS)
        return self.valid & (self.counts.members >= self.counts.wanted) & few


def can_skip_ranking(block: Block, counts: BinCounts, tied: Boolean) -> Boolean:
    """Return whether it makes no difference which members win. With an `order`, ties must go to the lowest positions."""
    all_win = counts.members == counts.wanted
    return all_win if block.config.order else all_win | tied


def _describe_bin(block: Block, binning: Binning, bin_index: Int32, counts: BinCounts) -> ThresholdBin:
    """Return a bin with its edges. The last bin is not valid: it is open-ended, and also counts a row's padding."""
    lower = binning.lower_edge(bin_index)
    tied = holds_one_value(block.config.dtype, lower, binning.width) & in_range(bin_index - 1, binning.last_bin - 1)
    upper = where(bin_index > 0, lower + binning.width, float("nan"))
    return ThresholdBin(lower, upper, counts, tied, valid=bin_index < binning.last_bin)


def threshold_of_resident_row(block: Block, row: ResidentRow, binning: Binning) -> ThresholdBin:
    """Find a resident row's threshold bin. Nothing has been filtered out, so it uses a bin for every thread."""
    _count_row(block, row, binning)
    return find_resident_bin(block, binning)[1]


def find_resident_bin(block: Block, binning: Binning) -> tuple[Int32, ThresholdBin]:
    """Return the index of the bin that holds the last winner, and that bin, once the block has counted a resident row."""
    exclusive, inclusive = scan_bins(block)
    store(block.smem.result, thread(), exclusive, inclusive - exclusive, 0, when=(exclusive < block.k) & (inclusive >= block.k))
    sync_block()
    bin_index, above, members, _ = load_words(block.smem.result, 4)
    counts = BinCounts(block.k - above, members, Int32(0), Int32(0), own_winners=above, own_members=members)
    return bin_index, _describe_bin(block, binning, bin_index, counts)


def threshold_of_streamed_row(block: Block, cluster: RowCluster, row: StreamedRow, binning: Binning) -> ThresholdBin:
    """Find the threshold bin of a whole row, in one read of it."""
    _count_row(block, row, binning)
    bin_index, counts = cluster.find_threshold_bin(BinCounts.uncounted(block.k))
    return _describe_bin(block, binning, bin_index, counts)


def _count_row(block: Block, row: ResidentRow | StreamedRow, binning: Binning) -> None:
    def count_batch(batch: RowBatch) -> None:
        for score in batch.scores:
            add_to_bin(block, binning.address(block.smem.bins, score))

    row.each_batch(count_batch)


def threshold_of_survivors(
    block: Block, cluster: RowCluster, survivors: Survivors, binning: Binning, lower_bound: Float32
) -> tuple[Int32, ThresholdBin]:
    """Find the survivors' threshold bin. Returns its index and the bin, whose edges `with_exact_edges` must still fix.

    While the histograms cross the cluster, the block runs a counting sort of its survivors by bin into `block.winners`.
    Its winners then come first, wherever the threshold falls. Scores equal to the lower bound, of which a plateau has
    many, get the bin past the last to themselves.
    """

    def bin_addresses(table: Int32, batch: ListBatch) -> list[Int32]:
        """Return each entry's word in a table of bins. An entry that is not valid gets a spare word of its lane."""
        at_bound = table + (binning.last_bin + 1) * 4
        addresses = [where(score <= lower_bound, at_bound, binning.address(table, score)) for score in batch.scores]
        return [where(valid, address, table + (CLUSTER_BINS + lane()) * 4) for address, valid in zip(addresses, batch.valid, strict=True)]

    def count_batch(batch: ListBatch) -> None:
        for address in bin_addresses(block.smem.bins, batch):
            add_to_bin(block, address)

    def sort_batch(batch: ListBatch) -> None:
        slots = [atomic_add(address, 1) for address in bin_addresses(block.smem.bin_offsets, batch)]
        for slot, index, position, valid in zip(slots, batch.indices, batch.positions, batch.valid, strict=True):
            store(block.winners + slot * 4, position, when=valid & (slot < block.k))
            store_narrow(block.winners + LIST_INDICES_OFFSET + slot * 2, index, 16, when=valid & (slot < block.k + MAX_FINALISTS))

    def sort_by_bin(top_count: Int32) -> None:
        needs_narrowing = top_count > block.k + MAX_FINALISTS  # bin 0 alone is too full, so sorting would be wasted
        Survivors(block, where(needs_narrowing, 0, survivors.count)).each_batch(sort_batch, idle_warps=1)

    survivors.each_batch(count_batch)
    bin_index, counts = cluster.find_threshold_bin(BinCounts.uncounted(block.k), overlap=sort_by_bin)
    threshold = _describe_bin(block, binning, bin_index, counts)
    return bin_index, threshold._replace(tied=threshold.tied | (bin_index > binning.last_bin), valid=Boolean(True))


def with_exact_edges(threshold: ThresholdBin, bin_index: Int32, binning: Binning, lower_bound: Float32) -> ThresholdBin:
    """Correct a bin's edges, where the scores equal to a lower bound have the bin past the last to themselves."""
    at_bound = bin_index > binning.last_bin
    past_bound = score_of(key_of(lower_bound) + 1)
    is_inner = (threshold.lower > lower_bound) & (bin_index < binning.last_bin)
    return threshold._replace(
        lower=where(at_bound, lower_bound, where(is_inner, threshold.lower, past_bound)),
        upper=where(at_bound, past_bound, threshold.upper),
        valid=key_of(lower_bound) < INFINITY_KEY,
    )


class KeyRange(NamedTuple):
    """A `KeyRange` is the radix select's threshold bin: the sort keys from `low` to `high`, both included."""

    low: Int64
    high: Int64
    counts: BinCounts

    @staticmethod
    def everything(wanted: Int32) -> "KeyRange":
        return KeyRange(lowest_sort_key(-INFINITY_KEY), highest_sort_key(NAN_KEY), BinCounts.uncounted(wanted))

    @staticmethod
    def from_bin(threshold: ThresholdBin) -> "KeyRange":
        top = where(threshold.upper == threshold.upper, key_of(threshold.upper) - 1, NAN_KEY)
        return KeyRange(lowest_sort_key(key_of(threshold.lower)), highest_sort_key(top), threshold.counts)

    def contains(self, sort_key: Int64) -> Boolean:
        return (sort_key >= self.low) & (sort_key <= self.high)

    def is_tied(self) -> Boolean:
        """Return whether the members have been counted and all have one score."""
        return (key_part(self.low) == key_part(self.high)) & (self.counts.members != UNCOUNTED)


@cute.jit
def narrow(
    block: Block, cluster: RowCluster, candidates: Any, key_range: KeyRange, max_members: Any, stop_at_tie: bool = False
) -> KeyRange:
    """Shrink a range by radix select, until it has at most `max_members` members or they all win.

    With `stop_at_tie` it also stops once they all have one score. Each round passes over the candidates twice, and
    includes barriers and exchanges within the cluster.
    """
    searching = Boolean(True)
    while searching:
        key_range = _shrink_to_members(cluster, candidates, key_range)
        searching = ~(Boolean(stop_at_tie) & key_range.is_tied())
        if searching:
            key_range = _radix_step(block, cluster, candidates, key_range)
            searching = key_range.counts.members > maximum(key_range.counts.wanted, max_members)
    return key_range


def _shrink_to_members(cluster: RowCluster, candidates: Any, key_range: KeyRange) -> KeyRange:
    """Move a range's ends to its least and its greatest member, which skips the bits that all members share."""

    def visit(ends: tuple[Int64, Int64], score: Float32, position: Int32) -> tuple[Int64, Int64]:
        low, high = ends
        sort_key = sort_key_of(score, position)
        is_member = key_range.contains(sort_key)
        return where(is_member & (sort_key < low), sort_key, low), where(is_member & (sort_key > high), sort_key, high)

    low, high = cluster.min_max(*candidates.fold(visit, (Int64(_INT64_MAX), Int64(-_INT64_MAX))))
    return KeyRange(low, high, key_range.counts)


def _radix_step(block: Block, cluster: RowCluster, candidates: Any, key_range: KeyRange) -> KeyRange:
    """Count the members into bins of 2**shift sort keys from the range's top down, and return the last winner's bin."""
    shift = Int64(maximum(bfind_wide(key_range.high - key_range.low) + 1 - (CLUSTER_BINS.bit_length() - 1), 0))

    def visit(state: Int32, score: Float32, position: Int32) -> Int32:
        sort_key = sort_key_of(score, position)
        address = block.smem.bins + 4 * Int32(Uint64(key_range.high - sort_key) >> Uint64(shift))
        add_to_bin(block, address, valid=key_range.contains(sort_key))
        return state

    candidates.fold(visit, Int32(0))
    bin_index, counts = cluster.find_threshold_bin(key_range.counts)
    high = key_range.high - (Int64(bin_index) << shift)
    extent = (Int64(1) << shift) - 1
    low = where(Uint64(high - key_range.low) > Uint64(extent), high - extent, key_range.low)
    return KeyRange(low, high, counts)
