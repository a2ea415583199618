"""The top-k kernels of a signature, their shared memory, and which of them a call takes. Imports no compiler."""

import math
from dataclasses import dataclass
from itertools import accumulate, product
from typing import NamedTuple

from ..contract import Device, KernelConfig, Limits
from . import tuning
from .arguments import Arguments, Division

LARGEST_K = 16384
LARGEST_SAMPLED_K = 4096  # beyond this the survivors would not fit a block, and each pass of the selection reads the row
FINALISTS = 256  # this few candidates are ranked by comparing all pairs
TEAM_BINS = 128  # a cluster's histograms cross its network, at about 15 bytes a cycle
TEAM_MESSAGE_BYTES = 2 * TEAM_BINS
INBOX_PITCH = TEAM_MESSAGE_BYTES + 16  # keeps the senders' counts in different banks
LARGEST_CLUSTER = 16
ENTRY_BYTES = 8  # a score as float32, and its position
HEADROOM = 1024  # a list must hold this many more than k, or making room in it would gain too little
SAMPLERS = 256  # threads that take the sample; all sixteen warps would spend twice as long on the arithmetic and the barriers
SAMPLE_VECTORS = 2  # adjacent ones that each takes in a draw: a whole sector
PLACES_AT = 4 * LARGEST_SAMPLED_K  # in the ring
GATHERED_AT = PLACES_AT + 2 * (LARGEST_SAMPLED_K + FINALISTS)
LOAD_UNIT = 1024  # scores; keeps the sum of all rows' lengths within 32 bits
SCRAMBLE = (0x21F0AAAD, 0x735A2D97)  # the multipliers of the hash that places the samples
_SPARSE_SHARE = 2 / 3  # of the SMs: with more rows, one block on each leaves too few spare to even out mixed lengths
RESIDENT_CHUNK = 512  # scores of a short row that a warp takes at once: 8K are then one chunk for each of 16 warps
_SHORTEST_SPAN = 15  # a draw is then at most an eighth of a row
_SHORTEST_SAMPLED = 4096  # scores: every sampler needs a stratum
PHASES = ("started", "assigned", "sampled", "floor", "filtered", "merged", "threshold", "placed", "ranked", "written")


class Layout(NamedTuple):
    """Byte offsets in shared memory."""

    counters: int  # entries claimed in the list, where a full list ends, winners placed, members of the last range placed
    job: int  # a dealt block's row, part and parts; twice what its header in the workspace held
    guess: int  # what the samplers found
    verdict: int  # what the judge found
    barriers: int  # of the two inboxes, the finalists and the gathered winners
    loads: int  # for each warp: the total and the greatest length of its rows
    sums: int  # for each warp, of a running sum
    spreads: int  # for each warp: its least and greatest score
    extremes: int  # for each warp: its least and greatest standing
    bins: int  # one for each thread, and a spare one
    message: int  # a block's histogram, if it is on its own
    inboxes: int
    windows: int  # each row's start and length; later the running counts of the bins
    finalists: int
    last_chunk: int  # if it is not whole
    ring: int  # afterwards: the winners' positions; their places in the list, or the counts that order them; what the leader gathers
    list: int  # or the samples, or a whole short row, or the tables that order the winners
    size: int


@dataclass(frozen=True)
class TopKConfig(KernelConfig):
    program = "cute_topk.kernels.topk.kernel:top_k"
    arguments = Arguments

    dtype: str
    order: str | None
    modern: bool  # has what came with sm_90: early launches, bulk prefetches, packed bfloat16 comparisons
    teams: bool  # the blocks of a cluster can share a row
    warps: int
    per_sm: int
    vectors: int
    stages: int  # chunks that a warp has in flight
    capacity: int  # of the list; 0 in the kernel for large k, which has none
    timed: bool = False  # writes the clock to the trace after each phase

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def smem_bytes(self) -> int:
        return self.layout.size

    @property
    def blocks_per_sm(self) -> int:
        return self.per_sm

    @property
    def clustered(self) -> bool:
        return self.teams

    @property
    def use_pdl(self) -> bool:
        return self.modern

    @property
    def score_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def element(self) -> str:
        """How PTX loads one score."""
        return "b32" if self.dtype == "float32" else "u16"

    @property
    def vector_scores(self) -> int:
        return 16 // self.score_bytes

    @property
    def stage_bytes(self) -> int:
        return self.threads * self.vectors * 16

    @property
    def most_draws(self) -> int:
        """Samples wait in the list."""
        return 1 << (self.capacity * ENTRY_BYTES // (16 * SAMPLE_VECTORS * SAMPLERS)).bit_length() - 1

    @property
    def layout(self) -> Layout:
        sizes = (
            *(16, 32, 48, 32, 32),
            *(8 * self.warps, 4 * self.warps, 8 * self.warps, 16 * self.warps),
            4 * self.threads + 16,
            *(TEAM_MESSAGE_BYTES, 2 * LARGEST_CLUSTER * INBOX_PITCH * self.teams),
            *(8 * self.threads, 8 * FINALISTS, 512 * self.vectors),
        )
        small = list(accumulate(sizes, initial=0))
        ring = -(-small.pop() // 128) * 128
        results = GATHERED_AT + 4 * LARGEST_SAMPLED_K * bool(self.teams and self.order)
        after_ring = ring + max(self.stages * self.stage_bytes, results if self.capacity else 0)
        return Layout._make([*small, ring, after_ring, after_ring + (ENTRY_BYTES * self.capacity or 4 * LARGEST_K)])


def _fitted(dtype: str, order: str | None, sampled: bool, tier: tuning.Tier, limits: Limits) -> TopKConfig | None:
    """The tier's kernel with as much of its ring and list as there is room for, if that is enough."""
    choices = product(
        [True, False] if limits.clusters and tier.blocks_per_sm == 1 else [False],
        [vectors for vectors in (4, 2, 1) if vectors <= tier.vectors],
        range(tier.stages, 1, -1),
        range(tier.capacity, LARGEST_SAMPLED_K + HEADROOM - 1, -256) if sampled else [0],
    )
    configs = (
        TopKConfig(dtype, order, limits.clusters, teams, tier.threads // 32, tier.blocks_per_sm, vectors, stages, capacity)
        for teams, vectors, stages, capacity in choices
    )
    return next((config for config in configs if config.smem_bytes <= limits.smem_bytes(tier.blocks_per_sm)), None)


def variants(dtype: str, k: int, order: str | None, limits: Limits, tiers: tuning.Table | None = None) -> tuple[TopKConfig, ...]:
    """One kernel for each tier that fits, or a single one for large k."""
    sampled, tiers = k <= LARGEST_SAMPLED_K, tiers or tuning.table(limits.arch)
    configs = (_fitted(dtype, order, sampled, tier, limits) for tier in (tiers if sampled else tiers[:1]))
    return tuple(config for config in configs if config is not None)


class Choice(NamedTuple):
    config: TopKConfig
    blocks: int
    cluster: int
    division: Division

    @property
    def grid(self) -> tuple[int, int]:
        """Clusters lie along y, which spares the kernel a division."""
        return (self.cluster, self.blocks // self.cluster) if self.cluster > 1 else (self.blocks, 1)

    @property
    def list_bytes(self) -> int:
        """Of the workspace."""
        return self.blocks * self.division.quota * ENTRY_BYTES


def choose(
    configs: tuple[TopKConfig, ...], device: Device, rows: int, width: int, k: int, list_room: int, tiers: tuning.Table | None = None
) -> Choice:
    """The first kernel that runs all rows in one wave, in the largest clusters that do. `list_room` limits its workspace."""
    roomy = (config for config in configs if rows <= device.sm_count * (config.per_sm if config.per_sm > 1 else _SPARSE_SHARE))
    config = next(roomy, configs[:2][-1])
    tier = next(tier for tier in tiers or tuning.table(device.limits.arch) if tier.blocks_per_sm == config.per_sm)
    division = _division(config, tier, k)

    cluster, wave = 1, config.per_sm * device.sm_count
    if config.teams and width > division.alone:
        cluster, wave = next(((size, count) for size, count in device.waves if count >= rows), (cluster, wave))

    quota = max(LARGEST_SAMPLED_K, k + HEADROOM)
    blocks = cluster * max(min(wave, list_room // (cluster * quota * ENTRY_BYTES)), 1)
    dealing = division._replace(
        quota=quota,
        deal_length=max(cluster * tier.deal_cost_bytes // config.score_bytes, division.alone),
        deal_slope=cluster / min(tier.readers, blocks),
        deal_rate=LOAD_UNIT * config.score_bytes / tier.share_bytes,
    )
    may_deal = config.capacity and rows * cluster <= blocks and rows < blocks and rows <= config.threads and width > dealing.deal_length
    return Choice(config, blocks, cluster, dealing) if may_deal else Choice(config, cluster * rows, cluster, division)


def _sample_span(config: TopKConfig, k: int, samples_in_top: int) -> int:
    return max(round(math.log2(SAMPLERS * SAMPLE_VECTORS * config.vector_scores * k / samples_in_top)), _SHORTEST_SPAN)


def _division(config: TopKConfig, tier: tuning.Tier, k: int) -> Division:
    resident = config.capacity * ENTRY_BYTES // config.score_bytes - RESIDENT_CHUNK  # less what misalignment may waste
    unsampled = min(max(tier.unsampled, _SHORTEST_SAMPLED), resident) if config.capacity else 0
    alone = max(tier.alone_bytes // config.score_bytes, unsampled, k)
    spans = [_sample_span(config, k, samples) for samples in (tier.samples_in_top, tier.team_samples_in_top or tier.samples_in_top)]
    return Division(unsampled, alone, spans[0], spans[1], tier.prefetched_bytes * config.modern, 0, 2**31 - 1, 0.0, 0.0)
