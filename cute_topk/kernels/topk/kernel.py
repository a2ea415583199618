"""The top-k kernel's body, which selects every row exactly in one launch.

The *winners* are a row's k greatest scores. A block first learns which row it works on, and with which other blocks
(`schedule.py`). The row's length then decides where the *candidates* for the winners come from:

- A row of at most k scores is taken whole.
- A short row is *resident*: it is copied to shared memory, and all its scores are candidates.
- A long row is read once (`stream.py`). A random sample gives a *lower bound* on its k-th score (`sample.py`). The
  candidates are the *survivors*, the scores that reach that bound, and a block keeps its own in a *list* in shared
  memory (`filter.py`). They stay spread over a cluster (`cluster.py`). If the row is *split* among blocks that are not
  one cluster, the last of those blocks to finish collects them all.
- For large k the candidates are the row itself, which every pass reads again.

A histogram of the candidates finds the *threshold bin*, which holds the last winner (`threshold.py`). All above it win.
Its *members* are nearly always few enough to be ranked pair by pair as *finalists* (`rank.py`). If not, a resident row
is counted again into better bins (`rebin.py`), and as a last resort a radix select narrows the bin. The winners are then
sorted if the caller asked (`ordering.py`), and written (`output.py`).

A *position* is a score's index in its row. `scores.py` says how scores compare, and `block.py` has the histogram.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from ..primitives.arithmetic import INT_MIN, where
from ..primitives.cluster import cluster_wait
from ..primitives.memory import prefetch, store
from ..primitives.threads import pdl_trigger, pdl_wait, sync_block, sync_warp, thread, trap
from .block import Binning, Block, block_min_max, clear_bins
from .cluster import BinCounts, RowCluster, init_mbarriers
from .config import CLUSTER_BINS, MAX_FINALISTS, Arguments, Event, OnNan, TopKConfig
from .filter import Filter, filter_row, header_address, merge_lists, merge_remaining, trim_list
from .ordering import clear_trie, order_winners
from .output import EarlyEntries, find_page_table, prefetch_page_table, write_output
from .rank import place_batch, place_by_range, place_sorted_finalists, rank_finalists
from .rebin import rebin_resident_row
from .sample import SampleOffsets, estimate_lower_bound, fetch_sample, sample_offsets, strided_sample, survivor_binning
from .schedule import RowWork, load_lens, schedule
from .scores import INFINITY_KEY, lowest_sort_key
from .stream import ListOrRow, ResidentRow, Ring, RowAtLeast, StreamedRow, Survivors
from .threshold import (
    KeyRange,
    ThresholdBin,
    can_skip_ranking,
    narrow,
    threshold_of_resident_row,
    threshold_of_streamed_row,
    threshold_of_survivors,
    with_exact_edges,
)

_CROWDED_BIN = 8192  # with more survivors than this in the threshold bin, narrowing is faster after trimming the lists


@cute.jit
def top_k(config: TopKConfig, arguments: Arguments) -> None:
    """Run one block of the kernel. With `bounds_ready`, it finds its work before it waits for the kernel that writes the scores."""
    if config.has_sm90 and arguments.bounds_ready == 0:
        pdl_wait()
    if const_expr(not config.has_helpers):
        arguments = arguments._replace(work_limits=arguments.work_limits._replace(helpers=Int32(0)))
    pending_lens = load_lens(config, arguments)
    block = Block(config, arguments)
    block.record_time("started")
    _prepare(block)
    offsets = sample_offsets(block)
    exchange_count = cute.make_rmem_tensor(1, Int32)  # see `RowCluster`
    exchange_count[0] = 0

    work = schedule(block, pending_lens)
    block.record_time("scheduled")
    if work.part < work.parts:
        if const_expr(config.has_sm90):
            pdl_wait()
        if const_expr(config.capacity > 0):
            _select(block, work, offsets, exchange_count)
        else:
            _select_large_k(block, work, exchange_count)


def _prepare(block: Block) -> None:
    """Clear the histogram and set up the mbarriers while the loads of `lens` are in flight.

    The block barrier in `schedule` makes these stores visible.
    """
    clear_bins(block)
    # Unused finalists hold the lowest sort key, so that ranking may read past the last one.
    store(block.smem.finalists + thread() * 8, 0, INT_MIN, when=thread() < MAX_FINALISTS)
    store(block.smem.counters, 0, 0, 0, 0, when=thread() == 0)
    if block.config.use_clusters:
        init_mbarriers(block)
    if block.config.has_sm90:
        pdl_trigger()


@cute.jit
def _select(block: Block, work: RowWork, offsets: SampleOffsets, exchange_count: Any) -> None:
    """Select and write one row, for k up to LARGEST_SAMPLED_K.

    The rare paths end in their own copy of `_finish`. That puts them behind all the usual code, which matters because
    a launch brings only a kernel's first 64 KiB into the instruction caches.
    """
    threshold = ThresholdBin.unknown()
    count = work.row_len  # of this block's candidates
    resident = work.row_len <= block.work_limits.max_resident_len
    if work.row_len <= block.k:
        threshold = _take_all(block, work)
    elif resident:
        work, threshold = _from_resident_row(block, work)
    else:
        work, count, threshold = _from_survivors(block, work, offsets, exchange_count)

    if work.part < work.parts:  # of a split row's blocks, only the last is left
        cluster = RowCluster(block, work, exchange_count)
        if threshold.is_final(block):
            candidates = ListOrRow(block, work, count, resident)
            _finish(block, cluster, work, candidates, threshold.counts, can_skip_ranking(block, threshold.counts, threshold.tied))
        else:
            _recover(block, cluster, work, count, resident, threshold)


@cute.jit
def _recover(block: Block, cluster: RowCluster, work: RowWork, count: Int32, resident: Boolean, threshold: ThresholdBin) -> None:
    """Finish a row whose first histogram did not give a final threshold bin."""
    enough = threshold.counts.members >= threshold.counts.wanted
    crowded = ~resident & (threshold.counts.members > _CROWDED_BIN)
    if resident:
        threshold = _from_rebinned_row(block, work)
    elif ~enough:
        count = _filter_without_bound(block, work)
    elif count > block.config.capacity:
        count = merge_remaining(block, count)
    if (crowded | ~enough) & (count > block.k + _CROWDED_BIN // 2):
        _, count = trim_list(block, count)
    candidates = ListOrRow(block, work, count, resident)
    counts, skip_ranking = threshold.counts, can_skip_ranking(block, threshold.counts, threshold.tied)
    if ~threshold.is_final(block):
        counts, skip_ranking = _narrow_and_place(block, cluster, candidates, threshold, enough & ~crowded)
    _finish(block, cluster, work, candidates, counts, skip_ranking)


@cute.jit
def _select_large_k(block: Block, work: RowWork, exchange_count: Any) -> None:
    """Select and write one row, for k above LARGEST_SAMPLED_K. There is no list, so every pass reads the row."""
    row = StreamedRow(block, work)
    cluster = RowCluster(block, work, exchange_count)
    threshold = ThresholdBin.unknown()
    if work.row_len <= block.k:
        threshold = _take_all(block, work)
    else:
        score = strided_sample(block, work)
        _wait_for_peers_to_start(cluster)
        low, high = block_min_max(block, score, score, block.config.warps)
        threshold = threshold_of_streamed_row(block, cluster, row, Binning.covering(low, high, CLUSTER_BINS - 1))
        _place_row_if_final(block, cluster, row.each_batch, threshold)
    counts = threshold.counts
    skip_ranking = can_skip_ranking(block, threshold.counts, threshold.tied)
    candidates = RowAtLeast(row, where(threshold.valid, threshold.lower, float("-inf")))
    if ~threshold.is_final(block):
        counts, skip_ranking = _narrow_and_place(block, cluster, candidates, threshold, Boolean(True))
    _finish(block, cluster, work, candidates, counts, skip_ranking)


@cute.jit
def _take_all(block: Block, work: RowWork) -> ThresholdBin:
    """Place every position of a row of at most k scores, padded with -1, as k winners above an empty threshold bin."""
    for i in cutlass.range(thread(), block.k, block.threads, unroll=1):
        store(block.winners + i * 4, where(i < work.row_len, i, -1))
    counts = BinCounts.uncounted(Int32(0))._replace(members=Int32(0), own_winners=block.k)
    return ThresholdBin.unknown()._replace(counts=counts, valid=Boolean(True))


def _from_resident_row(block: Block, work: RowWork) -> tuple[RowWork, ThresholdBin]:
    """Copy a short row to shared memory, find its threshold bin, and place the winners if that bin is final."""
    row = ResidentRow(block, work)
    row.start_copy()
    work = find_page_table(block, work)
    prefetch_page_table(work)
    low, high = row.wait_and_sample()
    block.record_time("sampled")
    low, high = block_min_max(block, low, high, block.config.warps)
    binning = Binning.covering(low, high, block.threads - 1)
    block.record_time("lower_bound")
    threshold = threshold_of_resident_row(block, row, binning)
    _place_row_if_final(block, RowCluster(block), row.each_batch, threshold)
    return work, threshold


def _from_rebinned_row(block: Block, work: RowWork) -> ThresholdBin:
    """Find a resident row's threshold bin with better bins, and place the winners if it is final."""
    row = ResidentRow(block, work)
    threshold = rebin_resident_row(block, row)
    _place_row_if_final(block, RowCluster(block), partial(row.each_batch, masked=True), threshold)
    return threshold


@cute.jit
def _place_row_if_final(block: Block, cluster: RowCluster, each_batch: Callable[..., None], threshold: ThresholdBin) -> None:
    """Place the winners and finalists of a `ResidentRow` or a `StreamedRow`, unless its threshold bin needs narrowing."""
    block.record_time("threshold")
    if threshold.is_final(block):
        each_batch(partial(place_batch, block, cluster, threshold, can_skip_ranking(block, threshold.counts, threshold.tied)))


@cute.jit
def _from_survivors(block: Block, work: RowWork, offsets: SampleOffsets, exchange_count: Any) -> tuple[RowWork, Int32, ThresholdBin]:
    """Sample and filter a long row, find the survivors' threshold bin, and place the winners if that bin is final.

    Returns the work that is left, the number of survivors in this block, and the bin. A block of a split row has no
    work left unless it was the last to finish, and then its count may exceed what the list holds.
    """
    cluster = RowCluster(block, work, exchange_count)
    limits = block.work_limits
    draws = fetch_sample(block, work, where(cluster.has_peers, limits.cluster_draw_len_log2, limits.draw_len_log2), offsets)
    ring = Ring(block, work)
    start = ring.fill()
    work = find_page_table(block, work)
    prefetch(header_address(block, work), when=work.is_split & (thread() == 0))
    _wait_for_peers_to_start(cluster)

    row_filter, lower_bound = estimate_lower_bound(block, work, offsets, draws, ring)
    block.record_time("lower_bound")
    count = filter_row(block, ring, start, row_filter, where(work.is_split, limits.split_quota, block.config.capacity))
    block.record_time("filtered")
    prefetch_page_table(work)  # any sooner, and a long row would evict it from L2 again
    if work.is_split:
        is_last, count = merge_lists(block, work, count)
        work = work._replace(part=Int32(0), parts=Int32(is_last), is_split=Boolean(False))
    block.record_time("merged")

    threshold = ThresholdBin.unknown()
    if (work.part < work.parts) & (count <= block.config.capacity):
        survivors = Survivors(block, count)
        binning = survivor_binning(block)
        bin_index, threshold = threshold_of_survivors(block, cluster, survivors, binning, lower_bound)
        block.record_time("threshold")
        if threshold.is_final(block):
            place_sorted_finalists(block, cluster, survivors, threshold.counts, can_skip_ranking(block, threshold.counts, threshold.tied))
        else:
            threshold = with_exact_edges(threshold, bin_index, binning, lower_bound)
    return work, count, threshold


@cute.jit
def _wait_for_peers_to_start(cluster: RowCluster) -> None:
    """Wait until every block of the cluster has run `init_mbarriers`. A block may send to its peers only after this."""
    if cluster.has_peers:
        sync_warp()
        cluster_wait()


def _filter_without_bound(block: Block, work: RowWork) -> Int32:
    """Read the row again with no lower bound, because fewer than k scores survived. Returns the list's new length."""
    block.record_event(Event.TOO_FEW_SURVIVORS)
    store(block.list_count, 0, when=thread() == 0)
    sync_block()
    ring = Ring(block, work)
    start = ring.fill()
    pass_all = Filter.from_sort_key(lowest_sort_key(-INFINITY_KEY), ring.chunks)
    return filter_row(block, ring, start, pass_all, Int32(block.config.capacity))


@cute.jit
def _narrow_and_place(
    block: Block, cluster: RowCluster, candidates: Any, threshold: ThresholdBin, same_candidates: Boolean
) -> tuple[BinCounts, Boolean]:
    """Find the threshold by radix select and place the winners. Returns the final counts and whether to skip ranking.

    The search starts from `threshold` if that is valid and was counted over the `same_candidates`.
    """
    block.record_event(Event.NARROWED)
    key_range = KeyRange.everything(block.k)
    if threshold.valid & same_candidates:
        key_range = KeyRange.from_bin(threshold)
    key_range = narrow(block, cluster, candidates, key_range, MAX_FINALISTS, stop_at_tie=block.config.order is None)
    skip_ranking = can_skip_ranking(block, key_range.counts, key_range.is_tied())
    place_by_range(block, cluster, candidates, key_range, skip_ranking)
    return key_range.counts, skip_ranking


def _finish(block: Block, cluster: RowCluster, work: RowWork, candidates: Any, counts: BinCounts, skip_ranking: Boolean) -> None:
    """Rank the finalists, order the winners and write the output. Winners and finalists must have been placed."""
    has_nan = _check_nan(block, cluster, work, candidates)
    sync_block()
    block.record_time("placed")
    if block.config.order:
        clear_trie(block, cluster)
    early_entries = EarlyEntries(block, work)
    out_slice = rank_finalists(block, cluster, counts, skip_ranking, overlap=partial(early_entries.fetch, counts.own_winners))
    if block.config.order:
        out_slice = order_winners(block, cluster, work, out_slice)
    write_output(block, work, out_slice, has_nan, early_entries)
    block.record_time("written")


@cute.jit
def _check_nan(block: Block, cluster: RowCluster, work: RowWork, candidates: Any) -> Boolean:
    """Return whether `on_nan="first"` applies to the row, or trap if `on_nan="abort"` does.

    NaN is the greatest score, so the candidates include one if the row does.
    """
    has_nan = Boolean(False)
    if (block.problem.on_nan != OnNan.LARGEST.value) & (work.row_len > block.k):
        has_nan = cluster.any(candidates.fold(lambda seen, score, position: seen | ~(score == score), Boolean(False)))
        if has_nan & (block.problem.on_nan == OnNan.ABORT.value):
            trap()
    return has_nan
