"""The sample gives a lower bound that k scores of the row almost surely reach, and not many more.

Every block of a row takes the same stratified sample, in one or more *draws*. A draw covers one *section* of the row.
Each of the SAMPLERS threads has a *stratum* of that section, and takes a *sector*, 32 bytes of adjacent scores, from a
random place in it. The seed is new for each launch, so no input is unlucky for long. A bad bound costs time, and never
changes the result.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from ..primitives.arithmetic import INT_MAX, bfind, divide, fmax, fmin, join_words, minimum, mul_hi, rcp, shift_right, sqrt, to_u64, where
from ..primitives.asm import Fixed, as_float, pin
from ..primitives.memory import cp_async_64b, cp_async_commit, cp_async_wait, load, load_words, store
from ..primitives.threads import count_in_block, lane, sync_block, sync_warp, thread, warp
from .block import Binning, Block, add_to_bin, block_min_max, block_scan, scan_bins
from .cluster import RowCluster
from .config import CLUSTER_BINS, SAMPLE_HASH, SAMPLE_VECTORS, SAMPLERS, Event
from .filter import Filter
from .schedule import RowWork
from .scores import comparand_above, key_of, key_part, max_in_word, max_of_words, max_score, score_of, unpack_scores
from .stream import Ring, Visit
from .threshold import KeyRange, narrow

# A count exceeds its mean by this many standard deviations plus this margin in about one row of 100,000.
_DEVIATIONS = 4.0
_MARGIN = 3.5
_SECTOR_BYTES = 16 * SAMPLE_VECTORS
_REACH = 3.0  # the second bins of a sample extend this many times its inner range above that range
_LOW_BINS = 16  # a bound in one of these suggests that outliers have stretched the bins
_STRETCHED = -1  # stands for the rank of such a bound, if its bin is not crowded
_STRATUM_BITS = SAMPLERS.bit_length() - 1
_TOP_BITS = -0x7FFF8000  # 0x80008000: the top bit of each half of a word
_LOWER_BOUND, _SAMPLE_BINS, _SURVIVOR_BINNING = 0, 16, 32  # byte offsets in `smem.sample_result`


class SampleOffsets(NamedTuple):
    """`SampleOffsets` are a thread's random numbers. They depend on the seed alone, and not on the row."""

    in_stratum: list[Int32]  # a random word for each of the thread's `_strata`
    in_sector: Int32  # the byte offset of the thread's *single* score, one random score of each of its sectors


class Draws(NamedTuple):
    """`Draws` says how the sample covers a row. It is valid only in the samplers."""

    count: Int32  # a power of two
    section: Int32  # the length of a section, in sectors


class _Sample(NamedTuple):
    """A `_Sample` holds a sampler's maxima, and the ranks that are sought among all samplers' maxima."""

    first_single: Float32
    single_max: Float32
    sector_max: Float32
    single_rank: Int32  # of the lower bound, among the maxima of single scores
    lower_ranks: Int32  # of the lower bound among both kinds, as `_pack_ranks` gives them
    upper_ranks: Int32  # the same for an upper estimate of the k-th score
    section: Int32  # as in `Draws`


def _strata() -> list[Int32]:
    """Return the strata that this thread copies from. Adjacent lanes copy one sector, which then costs one request."""
    return [(thread() & -32) + divide(lane() + 32 * n, SAMPLE_VECTORS) for n in range(SAMPLE_VECTORS)]


def sample_offsets(block: Block) -> SampleOffsets:
    """Hash the seed into this thread's random numbers, while the loads of `lens` are in flight."""

    def hashed(number: Int32) -> Int32:
        word = (block.seed + number) * SAMPLE_HASH[0]
        return (word ^ shift_right(word, 15)) * SAMPLE_HASH[1]

    in_sector = mul_hi(hashed(~thread()), _SECTOR_BYTES) & -block.config.score_bytes
    *in_stratum, in_sector = pin([*map(hashed, _strata()), in_sector])
    return SampleOffsets(in_stratum, in_sector)


@cute.jit
def fetch_sample(block: Block, work: RowWork, draw_len_log2: Int32, offsets: SampleOffsets) -> Draws:
    """Start copying the sample into the list's memory, as one cp.async group. It includes a barrier.

    The sample avoids the row's first and last vectors, which may lie partly outside the row.
    """
    config = block.config
    draws = Draws(Int32(0), Int32(0))
    if thread() < SAMPLERS:
        count_log2 = minimum(bfind((work.row_len - 1) >> draw_len_log2) + 1, config.max_draws.bit_length() - 1)
        draws = Draws(Int32(1) << count_log2, (divide(work.row_len, _SECTOR_BYTES // config.score_bytes) - 2) >> count_log2)
        for draw in cutlass.range(draws.count, unroll=1):
            _fetch_draw(block, work, draws, offsets, draw)
    cp_async_commit()
    sync_block()  # or some samples would queue behind the other warps' far larger loads
    return draws


def _fetch_draw(block: Block, work: RowWork, draws: Draws, offsets: SampleOffsets, draw: Int32) -> None:
    source = (work.scores & -16) + to_u64(_SECTOR_BYTES + 16 * (thread() & SAMPLE_VECTORS - 1))
    for i, (stratum, word) in enumerate(zip(_strata(), offsets.in_stratum, strict=True)):
        fraction = stratum << 32 - _STRATUM_BITS | shift_right(word * (2 * draw + 1), _STRATUM_BITS)  # of the section, in 2^-32
        sector = mul_hi(fraction, draws.section) + draw * draws.section
        target = block.smem.list + (draw * SAMPLERS + (thread() & -32)) * _SECTOR_BYTES + (32 * i + lane()) * 16
        cp_async_64b(target, source + to_u64(sector) * _SECTOR_BYTES)


def _sector_address(block: Block, draw: Int32) -> Int32:
    return block.smem.list + (draw * SAMPLERS + thread()) * _SECTOR_BYTES


def _load_sector(block: Block, draw: Int32) -> list[Int32]:
    return [word for offset in range(0, _SECTOR_BYTES, 16) for word in load_words(_sector_address(block, draw) + offset, 4)]


def _load_single(block: Block, offsets: SampleOffsets, draw: Int32) -> Float32:
    raw = load(_sector_address(block, draw) + offsets.in_sector, element=block.config.element)
    return unpack_scores(block.config.dtype, [raw])[0]


@cute.jit
def estimate_lower_bound(block: Block, work: RowWork, offsets: SampleOffsets, draws: Draws, ring: Ring) -> tuple[Filter, Float32]:
    """Wait for the sample, and return the lower bound both as a filter and as a score.

    The ring must have been filled since `fetch_sample`. It includes barriers, and after one more the block may call
    `survivor_binning`.
    """
    sample = _Sample(*[Float32(float("-inf"))] * 3, *[Int32(0)] * 4)
    if thread() < SAMPLERS:
        sample = _read_sample(block, work, offsets, draws, ring.stages)
        _count_sample(block, sample, *block_min_max(block, sample.single_max, sample.sector_max, SAMPLERS // 32))
    else:
        _match_barriers()
    comparand, lower_bound, crowded_rank, bin_index = _await_bound(block)
    row_filter = Filter.from_comparand(comparand, ring.chunks)
    if crowded_rank != 0:
        block.record_event(Event.CROWDED_SAMPLE)
        is_loose = _is_loose(sample, lower_bound, crowded_rank)
        if is_loose:
            _count_without_outliers(block, sample, lower_bound)
            comparand, lower_bound, crowded_rank, bin_index = _await_bound(block)
            row_filter = Filter.from_comparand(comparand, ring.chunks)
            is_loose = _is_loose(sample, lower_bound, crowded_rank)
        if crowded_rank > 0:
            sort_key = _bound_in_crowded_bin(block, sample, crowded_rank, lower_bound, bin_index < SAMPLERS - 1, is_loose)
            lower_bound = score_of(key_part(sort_key))
            row_filter = Filter.from_sort_key(sort_key, ring.chunks)
    return row_filter, lower_bound


def _match_barriers() -> None:
    """Match the samplers' barriers in `block_min_max` and `scan_bins`. With named barriers, racecheck reports hazards across these."""
    for _ in range(3):
        sync_block()


@cute.jit
def _await_bound(block: Block) -> tuple[Int32, Float32, Int32, Int32]:
    """Wait for `_count_sample`, and return what it published at _LOWER_BOUND. One warp also lays out the survivors' bins."""
    sync_block()
    comparand, edge, crowded_rank, bin_index = load_words(block.smem.sample_result + _LOWER_BOUND, 4)
    if warp() == block.config.warps - 1:  # if the block has few chunks, this warp has the least to filter
        width, upper_bin = load_words(block.smem.sample_result + _SAMPLE_BINS, 2)
        binning = Binning.refined(as_float(edge), as_float(width), bin_index - upper_bin + 1)
        store(block.smem.sample_result + _SURVIVOR_BINNING, *binning[:3], 0, when=lane() == 0)
    return comparand, as_float(edge), crowded_rank, bin_index


def survivor_binning(block: Block) -> Binning:
    """Return the bins for the survivors. They reach from the lower bound to a score that the k-th rarely exceeds."""
    width, inverse, origin, _ = load_words(block.smem.sample_result + _SURVIVOR_BINNING, 4, Float32)
    return Binning(width, inverse, origin, CLUSTER_BINS - 2)


@cute.jit
def _read_sample(block: Block, work: RowWork, offsets: SampleOffsets, draws: Draws, later_groups: int) -> _Sample:
    """Wait for the sample, and take the thread's maxima. `later_groups` cp.async groups may stay in flight.

    The maximum of all that each thread sampled gives a tight bound if high scores are scattered. The maximum of its
    single scores does if neighbouring scores are alike.
    """
    dtype = block.config.dtype
    # These are the expected numbers of threads whose maximum of either kind is in the top k.
    single_mean = Float32(draws.count * SAMPLERS * block.k) * rcp(Float32(work.row_len))
    sector_mean = fmin(single_mean * (_SECTOR_BYTES // block.config.score_bytes), 4.0 * SAMPLERS)
    single_rank = minimum(_safe_rank(single_mean), SAMPLERS)
    lower_ranks = _pack_ranks(_safe_rank(sector_mean), single_rank)
    # The upper estimate only places the next histogram's bins, and a quarter of the mean is rarely too low for that.
    upper_ranks = _pack_ranks(Int32(sector_mean * 0.25) + 1, Int32(single_mean * 0.25) + 1)
    lower_ranks, upper_ranks = pin([lower_ranks, upper_ranks])
    sync_warp()  # keeps that arithmetic ahead of the wait

    cp_async_wait(later_groups)
    sync_warp()
    max_word = max_of_words(dtype, _load_sector(block, Int32(0)))
    first_single = _load_single(block, offsets, Int32(0))
    single_max = first_single
    for draw in cutlass.range(1, draws.count, unroll=1):
        max_word = max_of_words(dtype, [*_load_sector(block, draw), max_word])
        single_max = max_score(single_max, _load_single(block, offsets, draw))
    block.record_time("sampled")
    return _Sample(first_single, single_max, max_in_word(dtype, max_word), single_rank, lower_ranks, upper_ranks, draws.section)


def _count_sample(block: Block, sample: _Sample, least: Float32, greatest: Float32) -> None:
    """Build a histogram of the samplers' maxima over this range, and publish the higher of the two kinds' safe bounds.

    A bin counts the maxima of sectors in its low 16 bits, and those of single scores in its high 16 bits. It includes two
    barriers, and writes two records of four words to `smem.sample_result`:

    - At _LOWER_BOUND: the comparand, the bound, the rank to refine it to if its bin is crowded (else 0 or _STRETCHED), its bin.
    - At _SAMPLE_BINS: the bins' width, the bin of an upper estimate of the k-th score, `sample.section`, 0.
    """
    binning = Binning.covering(least, greatest, SAMPLERS - 1)
    add_to_bin(block, binning.address(block.smem.bins, sample.sector_max))
    add_to_bin(block, binning.address(block.smem.bins, sample.single_max), weight=0x10000)

    # From here on thread t stands for bin t.
    edge = where(thread() < binning.last_bin, binning.lower_edge(thread()), least)
    comparand = comparand_above(block.config.dtype, key_of(edge) - 1)
    exclusive, inclusive = scan_bins(block)
    crowded = ((inclusive >> 16) > 2 * sample.single_rank) | (thread() == binning.last_bin)
    rank = where(crowded, sample.single_rank, where(thread() < SAMPLERS - _LOW_BINS, 0, _STRETCHED))
    has_bound, has_upper = (_first_to_reach(exclusive, inclusive, ranks) for ranks in (sample.lower_ranks, sample.upper_ranks))
    store(block.smem.sample_result + _LOWER_BOUND, comparand, edge, rank, thread(), when=has_bound)
    store(block.smem.sample_result + _SAMPLE_BINS, binning.width, thread(), sample.section, 0, when=has_upper)


def _is_loose(sample: _Sample, edge: Float32, rank: Int32) -> Boolean:
    """Return whether far more than `rank` samples exceed a bin's edge, as opposed to lying on it.

    That always holds for _STRETCHED. It includes a barrier.
    """
    return count_in_block(~(sample.single_max <= edge)) > 2 * rank


@cute.jit
def _count_without_outliers(block: Block, sample: _Sample, crowded_edge: Float32) -> None:
    """Run `_count_sample` again, with bins that a few outliers do not stretch.

    Samples above both those bins and the crowded one count as low. That can only lower the bound, and it keeps the upper
    estimate near the k-th score.
    """
    block.record_event(Event.REBINNED)
    if thread() < SAMPLERS:
        crowded_top = crowded_edge + load(block.smem.sample_result + _SAMPLE_BINS, Float32)
        ends = block_min_max(block, sample.single_max, sample.sector_max, SAMPLERS // 32, inner=True)
        least, inner_top = fmin(*ends), fmax(*ends)  # on a slope the two are reversed
        greatest = inner_top + (inner_top - least) * _REACH
        single, sector = (where(own <= fmax(greatest, crowded_top), own, least) for own in (sample.single_max, sample.sector_max))
        _count_sample(block, sample._replace(single_max=single, sector_max=sector), least, greatest)
    else:
        _match_barriers()


def _safe_rank(mean: Float32) -> Int32:
    """Return the rank, among the threads' maxima, of one that is almost surely a lower bound.

    If on average `mean` threads hold a score of the top k, this many hardly ever do.
    """
    return Int32(mean + _DEVIATIONS * sqrt(mean * fmax(1.0 - mean * (1 / SAMPLERS), 0.0)) + (_MARGIN + 1))


def _pack_ranks(sector_rank: Int32, single_rank: Int32) -> Int32:
    """Return a word that, added to two 16-bit counts, sets the top bit of each count that has reached its rank."""
    return _TOP_BITS - sector_rank - (single_rank << 16)


def _first_to_reach(exclusive: Int32, inclusive: Int32, ranks: Int32) -> Boolean:
    """Return whether a bin with these prefix sums is the first in which either count reaches its rank."""
    return (((exclusive + ranks) & _TOP_BITS) == 0) & (((inclusive + ranks) & _TOP_BITS) != 0)


class _OnePerThread(Fixed):
    """`_OnePerThread` offers one score in each thread's registers as the candidates for `narrow`."""

    def __init__(self, score: Float32, position: Int32) -> None:
        self.score = score
        self.position = position

    def fold(self, visit: Visit, state: Any) -> Any:
        return visit(state, self.score, self.position)


@cute.jit
def _bound_in_crowded_bin(block: Block, sample: _Sample, rank: Int32, edge: Float32, edge_is_safe: Boolean, is_loose: Boolean) -> Int64:
    """Return a tighter lower bound, as a sort key, when the bound's bin holds far more samples than `rank`.

    The cause is usually a plateau of equal scores at the bin's edge. Its earliest scores have the greatest sort keys,
    so the bound is the edge, at the position by which the first draw has seen `rank` scores that reach it. If that does
    not help, a radix select over the samples finds the bound.
    """
    first_single, single_max = sample.first_single, sample.single_max
    section = load(block.smem.sample_result + _SAMPLE_BINS + 8)
    last_stratum = count_in_block(block_scan(block, where(first_single < edge, 0, 1)) < rank)
    has_cut = last_stratum < SAMPLERS
    lower_bound = join_words(where(has_cut, ~_stratum_end(block, section, last_stratum), 0), key_of(edge))
    if is_loose | ~(has_cut | edge_is_safe):
        block.record_event(Event.NARROWED_SAMPLE)
        in_first_draw = (thread() < SAMPLERS) & (key_of(first_single) == key_of(single_max))
        samples = _OnePerThread(single_max, where(in_first_draw, _stratum_end(block, section, thread()), INT_MAX - thread()))
        lower_bound = narrow(block, RowCluster(block), samples, KeyRange.everything(rank), max_members=2).low
    return lower_bound


def _stratum_end(block: Block, section: Int32, stratum: Int32) -> Int32:
    """Return a position past all that the first draw can take from a stratum. No two strata get the same one."""
    sectors = Int32(to_u64(section) * to_u64(stratum + 1) >> _STRATUM_BITS)
    return (sectors + 2) * (_SECTOR_BYTES // block.config.score_bytes) + stratum


def strided_sample(block: Block, work: RowWork) -> Float32:
    """Load one score for each thread, evenly spaced over the row. The kernel for large k places its bins by these."""
    config = block.config
    position = mul_hi(thread() * ((1 << 32) // block.threads), work.row_len)
    raw = load(work.scores + to_u64(position) * config.score_bytes, element=config.element)
    return unpack_scores(config.dtype, [raw])[0]
