"""A second histogram for a resident row, whose first left too many scores in the threshold bin.

The first bins reach from a low score to the highest, so a few outliers crowd all others into one. These are placed by quantiles
instead. The lowest quantile gets a bin to itself, because the last winner may lie on a plateau such as zero or a mask's -inf.
"""

from cutlass import Float32, Int32

from ..primitives.arithmetic import INT_MAX, divide, fabs, maximum, minimum, mul_hi, shift_right, where
from ..primitives.asm import as_bits
from ..primitives.memory import load_words, store
from ..primitives.threads import lane, redux, shfl_xor, sync_block, thread, warp
from .block import HUGE, Binning, Block, add_to_bin
from .config import SAMPLE_HASH, Event
from .scores import key_of, score_of
from .stream import ResidentRow, RowBatch
from .threshold import ThresholdBin, find_resident_bin, with_exact_edges

_MARGIN = 4  # of a warp's 32 samples: some warp's sample at this many past the k-th score's rank is almost surely below that score
_REACH = 8.0  # the bins span this many times the distance between the two quantiles


def rebin_resident_row(block: Block, row: ResidentRow) -> ThresholdBin:
    """Find the threshold bin again. Its lower edge may be -inf, and then its members include the row's padding."""
    block.record_event(Event.REBINNED)
    bound, low, middle = _quantiles(block, row)
    binning = Binning.covering(low, low + (middle - low) * _REACH, block.threads - 3)
    at_bound, below_bound = (block.smem.bins + (binning.last_bin + step) * 4 for step in (1, 2))

    def count_batch(batch: RowBatch) -> None:
        for score in batch.scores:
            add_to_bin(block, where(score < bound, below_bound, where(score == bound, at_bound, binning.address(block.smem.bins, score))))

    row.each_batch(count_batch)
    bin_index, threshold = find_resident_bin(block, binning)
    threshold = with_exact_edges(threshold, bin_index, binning, bound)
    return threshold._replace(tied=threshold.tied | (bin_index > binning.last_bin), valid=threshold.valid & (bin_index < block.threads - 1))


def _quantiles(block: Block, row: ResidentRow) -> list[Float32]:
    """Return a score that k very likely reach, the least one of ordinary size from there up, and one that about k / 2 reach.

    Every warp sorts a stratified sample of its own. The least of their estimates is taken, since outliers cannot raise that.
    It includes a barrier.
    """
    in_stratum = shift_right((block.seed + thread()) * SAMPLE_HASH[1], 5)
    key = _sorted_in_warp(key_of(row.score_at(mul_hi(lane() << 27 | in_stratum, row.row_len))))
    rank = divide(32 * block.k, row.row_len)
    ordinary = where(fabs(score_of(key)) < HUGE, key, as_bits(Float32(HUGE)))
    estimates = [
        where(lane() <= last, own, INT_MAX) for own, last in ((key, rank + _MARGIN), (ordinary, rank + _MARGIN), (ordinary, rank >> 1))
    ]
    store(block.smem.warp_sort_keys + warp() * 16, *(redux(own, "min.s32") for own in estimates), 0, when=lane() == 0)
    sync_block()
    by_warp = load_words(block.smem.warp_sort_keys + minimum(lane(), block.config.warps - 1) * 16, 4)
    return [score_of(redux(own, "min.s32")) for own in by_warp[:3]]


def _sorted_in_warp(key: Int32) -> Int32:
    """Sort the lanes' keys into descending order with a bitonic network."""
    for stage in range(1, 6):
        for bit in reversed(range(stage)):
            other = shfl_xor(key, 1 << bit)
            key = where((lane() >> bit ^ lane() >> stage) & 1 == 0, maximum(key, other), minimum(key, other))
    return key
