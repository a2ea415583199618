"""The host's side of the top-k kernel: its arguments, its shared memory, and the choice of a kernel and a grid.

This module imports no compiler. The terms in the comments are defined at the top of `kernel.py`.
"""

import functools
import math
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag
from itertools import product
from typing import NamedTuple

from ..common.arguments import PageTable, RowBounds
from ..contract import F32, I32, I64, Address, Device, KernelConfig, Limits, Matrix, PerRow, SmemLayout
from . import tuning

LARGEST_K = 16384
LARGEST_SAMPLED_K = 4096  # beyond this the survivors would not fit in a block, so every pass reads the row itself
MAX_FINALISTS = 256  # up to this many candidates are ranked by comparing all pairs

ENTRY_BYTES = 8  # an entry of the list is a score as float32, then its position
HEADROOM = 1024  # a list must hold this many entries more than k, or trimming it would gain too little
RESIDENT_CHUNK = 512  # scores of a resident row that a warp takes at once: 8K are one chunk for each of 16 warps
LEN_UNIT = 1024  # the scheduler counts scores in these units, which keeps the sum over all rows within 32 bits
_ONE_BLOCK_ROWS_PER_SM = 2 / 3  # with more rows, one block an SM leaves too few spare blocks to even out mixed lengths
_LEAST_SPARE_SHARE = 1 / 40  # of a wave's blocks; with fewer to spare, helpers are added beyond the wave

LARGEST_CLUSTER = 16
CLUSTER_BINS = 128  # few, because a cluster's histograms cross its network at about 15 bytes a cycle
MESSAGE_BYTES = 2 * CLUSTER_BINS  # a block sends its histogram as 16-bit counts
RECV_PITCH = MESSAGE_BYTES + 16  # the padding keeps different senders' counts in different banks

SAMPLERS = 256  # threads that take the sample; all 16 warps would spend twice as long on arithmetic and barriers
SAMPLE_VECTORS = 2  # adjacent vectors that a sampler takes in one draw: a whole 32-byte sector
SAMPLE_HASH = (0x21F0AAAD, 0x735A2D97)  # the multipliers of the hash that places the samples
_MIN_DRAW_LEN_LOG2 = 15  # a draw then reads at most an eighth of the scores that it serves
_MIN_SAMPLED_LEN = 4096  # every sampler needs a stratum

# Once a row is filtered, the ring holds the winners' int32 positions, and two more arrays at these byte offsets.
# The first has the winners' and finalists' 16-bit indices in the list, and later the bit counts of `ordering`.
LIST_INDICES_OFFSET = 4 * LARGEST_SAMPLED_K
# The second has the positions that the other blocks of a cluster send to the leader for `ordering`.
GATHERED_OFFSET = LIST_INDICES_OFFSET + 2 * (LARGEST_SAMPLED_K + MAX_FINALISTS)

# A `timed` kernel reads the clock at each of these points.
PHASES = ("started", "scheduled", "sampled", "lower_bound", "filtered", "merged", "threshold", "placed", "ranked", "written")


class OnNan(IntEnum):
    """`OnNan` lists the choices of `indexer_topk`'s `on_nan`."""

    LARGEST = 0
    FIRST = 1
    ABORT = 2


class OutputForm(IntEnum):
    """The form picks the code that writes the result. The first two are faster: one int32 output, filled with -1."""

    PLAIN = 0
    PAGED = 1  # through a page table whose page size is a power of two
    ANY = 2


class Event(IntFlag):
    """Each event is a rare path. A kernel that is given a `trace` records there the ones that it takes."""

    SPLIT = 1  # blocks were assigned to rows by length
    CROWDED_SAMPLE = 2  # the lower bound's bin held far more samples than expected
    LIST_FULL = 4  # a list overflowed and was trimmed
    MERGED_IN_BATCHES = 8  # a split row's survivors did not fit in one list
    TOO_FEW_SURVIVORS = 16  # the lower bound was too high, so the row was read again
    NARROWED = 32  # one histogram was not enough to find the threshold
    NARROWED_SAMPLE = 64  # one histogram was not enough to find the lower bound
    REBINNED = 128  # a resident row, or a sample, was counted again into bins that outliers do not stretch


class Outputs(NamedTuple):
    """`Outputs` says where the result goes, and how its positions are mapped on the way."""

    indices: Matrix
    wide: I32  # 1 if `indices` is int64
    fill: I64
    offsets: PerRow  # with a table they are added first, and must keep the positions between 0 and 2^31 - 1
    table: PageTable
    page_size: I32
    values: Matrix  # in the logits' dtype
    positions: Matrix
    wide_positions: I32  # 1 if `positions` is int64


class Problem(NamedTuple):
    """A problem holds all that the caller decides."""

    logits: Matrix
    bounds: RowBounds
    k: I32
    on_nan: I32  # an OnNan
    outputs: Outputs


class WorkLimits(NamedTuple):
    """`WorkLimits` decide from a row's length, in scores, how it is processed. `choose` takes them from a `Tier`."""

    max_resident_len: I32  # a row up to this length is copied to shared memory, and not sampled
    max_single_block_len: I32  # a row up to this length is left to one block
    draw_len_log2: I32  # log2 of the length that one draw serves, if one block ends up with all the survivors
    cluster_draw_len_log2: I32  # the same if the survivors stay spread over a cluster
    prefetched_bytes: I32  # how much of its likely row a block prefetches before it knows the length
    split_quota: I32  # survivors that a block of a split row may put in the workspace; 0: rows are never split
    split_len: I32  # rows are split if the longest exceeds this plus `split_slope` times the total length
    split_slope: F32
    split_rate: F32  # the most blocks that a split row gets for each LEN_UNIT scores
    helpers: I32  # blocks at the start of the grid that have no row of their own; 0: any block may go to any row


class Arguments(NamedTuple):
    """`Arguments` are the kernel's parameters, in order."""

    problem: Problem
    bounds_ready: I32  # 1 if the kernel before does not write `problem.bounds`, and lets this one start only after its own `pdl_wait`
    plain_lens_step: I32  # the stride of `lens` in bytes, if it is int32 and each entry is simply a row's length; else 0
    output_form: I32  # an OutputForm
    work_limits: WorkLimits
    seed: I64  # of the sample; only the low 32 bits are used
    headers: Address  # in the workspace: 8 bytes for each of `Choice.headers`, zero before and after each launch
    lists: Address  # in the workspace: `split_quota` entries for each block of a split row
    trace: Address  # 0, or one word of Events followed by a clock reading for each block and each of PHASES


@dataclass(frozen=True)
class TopKConfig(KernelConfig):
    """A configuration holds all that is fixed when one top-k kernel is compiled."""

    program = "cute_topk.kernels.topk.kernel:top_k"
    arguments = Arguments

    dtype: str
    order: str | None
    has_sm90: bool  # may use what came with sm_90: PDL, bulk prefetches and packed bfloat16 comparisons
    use_clusters: bool  # the blocks of a cluster can share a row
    warps: int
    per_sm: int  # blocks that share an SM
    vectors: int  # 16-byte vectors that a thread takes from each chunk
    stages: int  # chunks that a warp has in flight
    capacity: int  # entries in the list; 0 in the kernel for large k, which has no list
    has_helpers: bool = True  # see `WorkLimits.helpers`. A kernel that gets only few rows is faster without that code
    timed: bool = False  # writes the clock to the trace after each phase

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def smem_bytes(self) -> int:
        return self.layout.end

    @property
    def blocks_per_sm(self) -> int:
        return self.per_sm

    @property
    def clustered(self) -> bool:
        return self.use_clusters

    @property
    def use_pdl(self) -> bool:
        return self.has_sm90

    @property
    def score_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def element(self) -> str:
        """Return the PTX type with which one score is loaded."""
        return "b32" if self.dtype == "float32" else "u16"

    @property
    def vector_scores(self) -> int:
        return 16 // self.score_bytes

    @property
    def stage_bytes(self) -> int:
        return self.threads * self.vectors * 16

    @property
    def max_draws(self) -> int:
        """Return how many draws of the sample fit in the list's memory, rounded down to a power of two."""
        return 1 << (self.capacity * ENTRY_BYTES // (16 * SAMPLE_VECTORS * SAMPLERS)).bit_length() - 1

    @property
    def layout(self) -> SmemLayout:
        """Lay out a block's shared memory. A part of size 0 is another name for the part that follows it."""
        gathers = self.use_clusters and self.order is not None
        winners_bytes = GATHERED_OFFSET + 4 * LARGEST_SAMPLED_K * gathers if self.capacity else 0
        return SmemLayout(
            counters=16,  # four words, which `Block` names
            # One thread writes each of the next three, and the block reads it after a barrier.
            split=32,  # under a split: the block's row, part, parts and first list; then the results of its two global atomics
            sample_result=48,  # see `sample._count_sample`
            result=32,  # the threshold bin and its counts
            mbarriers=32,  # one for each receive buffer, one for the finalists and one for the gathered winners
            # Reductions over the block have a slot for each warp.
            warp_lens=8 * self.warps,  # the total and the greatest length of its rows
            warp_sums=4 * self.warps,  # of `block_scan`
            warp_scores=8 * self.warps,  # its least and greatest score
            warp_sort_keys=16 * self.warps,  # its least and greatest sort key
            # The rest are arrays.
            bins=4 * self.threads + 16,  # a histogram bin for each thread, and a spare one
            local_message=MESSAGE_BYTES,  # takes the place of a receive buffer for a block without peers
            recv_buffers=2 * LARGEST_CLUSTER * RECV_PITCH * self.use_clusters,
            bin_offsets=0,  # while the survivors are sorted by bin: the next free slot of each bin
            trie_offsets=0,  # while the winners are ordered: see `ordering._warp_offsets`
            row_bounds=8 * self.threads,  # while scheduling: each row's start and length
            finalists=8 * MAX_FINALISTS,  # sort keys
            last_chunk=512 * self.vectors,  # the row's last chunk, if it is not whole
            ring=(max(self.stages * self.stage_bytes, winners_bytes), 128),  # the row's chunks; afterwards the winners
            # At other times the list's memory holds the sample, a resident row or the trie. For large k it holds the winners.
            list=ENTRY_BYTES * self.capacity or 4 * LARGEST_K,
        )


def variants(dtype: str, k: int, order: str | None, limits: Limits, tiers: tuning.Table | None = None) -> tuple[TopKConfig, ...]:
    """List a signature's kernels: one for each tier that fits the architecture, or a single one for large k."""
    sampled = k <= LARGEST_SAMPLED_K
    tiers = tiers or tuning.table(limits.arch)
    fitted = (_fit_tier(dtype, order, sampled, tier, limits) for tier in (tiers if sampled else tiers[:1]))
    configs = tuple(config for config in fitted if config is not None)
    return (replace(configs[0], has_helpers=False), *configs[1:]) if len(configs) > 1 else configs


@functools.cache  # every new plan asks, and the search takes milliseconds on a GPU with little shared memory
def _fit_tier(dtype: str, order: str | None, sampled: bool, tier: tuning.Tier, limits: Limits) -> TopKConfig | None:
    """Fit a tier into shared memory, by shrinking its list, then its ring, then giving up clusters. None if that fails."""
    choices = product(
        [True, False] if limits.clusters and tier.blocks_per_sm == 1 else [False],
        [vectors for vectors in (4, 2, 1) if vectors <= tier.vectors],
        range(tier.stages, 1, -1),
        range(tier.capacity, LARGEST_SAMPLED_K + HEADROOM - 1, -256) if sampled else [0],
    )
    for use_clusters, vectors, stages, capacity in choices:
        config = TopKConfig(
            dtype=dtype,
            order=order,
            has_sm90=limits.clusters,
            use_clusters=use_clusters,
            warps=tier.threads // 32,
            per_sm=tier.blocks_per_sm,
            vectors=vectors,
            stages=stages,
            capacity=capacity,
        )
        if config.smem_bytes <= limits.smem_bytes(tier.blocks_per_sm):
            return config
    return None


class Choice(NamedTuple):
    """A choice is the kernel, the grid and the limits for one call."""

    config: TopKConfig
    blocks: int
    cluster: int  # blocks in a cluster
    work_limits: WorkLimits

    @property
    def grid(self) -> tuple[int, int]:
        """Return the grid. Clusters are numbered along y, which spares the kernel a division."""
        return (self.cluster, self.blocks // self.cluster) if self.cluster > 1 else (self.blocks, 1)

    @property
    def list_bytes(self) -> int:
        """Return how much workspace the lists of split rows need."""
        return (2 * self.work_limits.helpers or self.blocks) * self.work_limits.split_quota * ENTRY_BYTES

    def headers(self, rows: int) -> int:
        """Return how many headers they need: one for each row, or with helpers one for each list."""
        return 2 * self.work_limits.helpers or rows


def choose(
    configs: tuple[TopKConfig, ...], device: Device, rows: int, width: int, k: int, list_room: int, tiers: tuning.Table | None = None
) -> Choice:
    """Choose the first kernel that runs all rows in one wave, and the largest clusters that still do.

    If splitting rows could pay, the grid is a whole wave, and the kernel decides from the lengths whether to use the
    spare blocks. More rows than that get helpers. `list_room` is the most workspace that the lists may take, in bytes.
    """
    in_one_wave = (each for each in configs if rows <= device.sm_count * (each.per_sm if each.per_sm > 1 else _ONE_BLOCK_ROWS_PER_SM))
    config = next(in_one_wave, configs[:2][-1])
    tier = next(tier for tier in tiers or tuning.table(device.limits.arch) if tier.blocks_per_sm == config.per_sm)
    unsplit = _unsplit_limits(config, tier, k)

    cluster = 1
    wave = config.per_sm * device.sm_count  # clusters that run at once
    if config.use_clusters and width > unsplit.max_single_block_len:
        cluster, wave = next(((size, count) for size, count in device.waves if count >= rows), (cluster, wave))

    quota = max(LARGEST_SAMPLED_K, k + HEADROOM)
    blocks = cluster * max(min(wave, list_room // (cluster * quota * ENTRY_BYTES)), 1)
    split = unsplit._replace(
        split_quota=quota,
        split_len=max(cluster * tier.split_cost_bytes // config.score_bytes, unsplit.max_single_block_len),
        split_slope=cluster / min(tier.saturating_blocks, blocks),
        split_rate=LEN_UNIT * config.score_bytes / tier.min_split_bytes,
    )
    if rows * cluster <= blocks and rows <= min(blocks * (1 - _LEAST_SPARE_SHARE), config.threads):
        if config.capacity and width > split.split_len:
            return Choice(config, blocks, cluster, split)
    elif config.has_helpers and cluster == 1 and rows <= config.capacity and rows * width < LEN_UNIT << 31:
        helpers = min(max(wave - rows, device.sm_count // 2, 1), list_room // (2 * quota * ENTRY_BYTES))
        split_len = split.split_len * (wave + rows) // wave  # each wave of other rows hides more of a long one
        if helpers and width > split_len:
            return Choice(
                config, helpers + rows, 1, split._replace(helpers=helpers, split_len=split_len, split_slope=1 / tier.saturating_blocks)
            )
    return Choice(config, cluster * rows, cluster, unsplit)


def _unsplit_limits(config: TopKConfig, tier: tuning.Tier, k: int) -> WorkLimits:
    """Return the limits for a launch that never splits a row."""

    def draw_len_log2(samples_in_top: int) -> int:
        scores_per_draw = SAMPLERS * SAMPLE_VECTORS * config.vector_scores
        return max(round(math.log2(scores_per_draw * k / samples_in_top)), _MIN_DRAW_LEN_LOG2)

    fits = config.capacity * ENTRY_BYTES // config.score_bytes - RESIDENT_CHUNK  # less what misalignment may waste
    max_resident_len = min(max(tier.max_resident_len, _MIN_SAMPLED_LEN), fits) if config.capacity else 0
    return WorkLimits(
        max_resident_len=max_resident_len,
        max_single_block_len=max(tier.single_block_bytes // config.score_bytes, max_resident_len, k),
        draw_len_log2=draw_len_log2(tier.samples_in_top),
        cluster_draw_len_log2=draw_len_log2(tier.cluster_samples_in_top or tier.samples_in_top),
        prefetched_bytes=tier.prefetched_bytes * config.has_sm90,
        split_quota=0,
        split_len=2**31 - 1,
        split_slope=0.0,
        split_rate=0.0,
        helpers=0,
    )
