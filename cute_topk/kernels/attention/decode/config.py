"""The decode kernel's configuration and shared-memory layout, and an estimate of its time. Imports no compiler."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import ClassVar

from ...contract import Device, Divisor, Limits, SmemLayout
from ...formats import KINDS, Storage
from ..arguments import SHARING_SMEM, AttentionConfig, Plan, Shape, Tiling, Work
from .row import Row, RowSegment, describe_row, supports
from .tuning import GENERATIONS, Generation, Schedule

TILE = 64  # cache rows: the M of one wgmma, or of one mma.sync in each of four warps
WARPGROUP = 128
VALUE_WARPS = 8
KV_STAGES = range(6, 1, -1)  # as many as fit; two let a copy overlap the arithmetic
P_STAGES = 2  # one being written, one being used
MAX_Q_REGISTERS = 80  # with more, mma.sync is no faster and ptxas is apt to spill
LEAST_PART_TILES = 8  # fewer take no longer than merging a part does
GRID_Y_BITS = 15  # grid_y must stay below 65536

DIMS = (64, 128, 192, 256, 512, 576)
VALUE_DIMS = (64, 128, 256, 512)  # eight warps share the values evenly, 16 channels at a time
FIXED_CLUSTER_HEADS = 16  # up to here one token is all latency, which earns a kernel compiled for the largest cluster alone
MAX_CLUSTER_IN_WAVES = 4  # small clusters can even out a partial last wave; larger ones paid only where all ran at once

MLA_CHANNELS = 576 + 512  # what `Costs` were measured for; half of a tile's time goes with the channels
PER_BLOCK = 0.005  # microseconds: of two clusters that are otherwise as good, the smaller is faster
FIXED_CLUSTER_GAIN = 0.3  # microseconds that a kernel compiled for its cluster size saves
OVERLAP = 0.06  # of a launch, in which a second one already runs: blocks that wait for memory end at different times
REFETCH = 4.5  # microseconds that a block with many heads takes to fetch its long code again, after a second launch has evicted it
NORM = 6  # the p-norm that stands in for a maximum over the bottlenecks: where two are close, both are felt


@dataclass(frozen=True)
class DecodeConfig(AttentionConfig):
    program: ClassVar[str] = "cute_topk.kernels.attention.decode.kernel:decode_attention"

    kind: str  # of the query and the output: f16 | bf16
    storages: tuple[Storage, ...]  # one for each source; kv_heads is always 1: the kernel is told the number at run time
    dim: int
    value_dim: int
    heads: int  # per block: 8, 16, 32 or 64
    kv_stages: int
    schedule: Schedule
    cluster: int | None = None  # `max_cluster`, if the kernel is compiled for that size alone; else each launch chooses
    shares: bool = False  # has the code that shares tokens out, which costs any other call half a microsecond, or more if it is cold
    source: int = 0  # the one whose tiles the code at hand is for: see `views`

    @property
    def threads(self) -> int:
        return 4 * WARPGROUP

    @property
    def smem_bytes(self) -> int:
        return self.offsets.end

    @property
    def clustered(self) -> bool:
        return True

    @property
    def use_pdl(self) -> bool:
        return True

    @property
    def least_part(self) -> int | None:
        return LEAST_PART_TILES * TILE if self.shares else None

    def time_before_second_launch(self, microseconds: float) -> float:
        return microseconds * (1 - OVERLAP) if self.has_few_heads else microseconds + REFETCH

    def work_tiles(self, shape: Shape) -> int:
        kv_heads = shape.sources[0].kv_heads
        return kv_heads * -(-shape.heads // kv_heads // self.heads)

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        """Put tokens along y, so that blocks that read the same rows run together. If they are too many, their low bits go to x."""
        bits = self.tiling(shape, tokens, cluster).token_bits_in_x
        return cluster * self.work_tiles(shape) << bits, ((tokens - 1) >> bits) + 1

    def tiling(self, shape: Shape, tokens: int, cluster: int) -> Tiling:
        kv_heads, per_block = shape.sources[0].kv_heads, -(-self.partial_o_count // cluster)
        return Tiling(
            cluster=Divisor.of(cluster),
            clusters_per_group=Divisor.of(self.work_tiles(shape) // kv_heads),
            group_heads=shape.heads // kv_heads,
            token_bits_in_x=((tokens - 1) >> GRID_Y_BITS).bit_length(),
            partials_per_block=per_block,
            partials_inverse=-(-(1 << 16) // per_block),
        )

    @property
    def sources(self) -> int:
        return len(self.storages)

    @cached_property
    def views(self) -> tuple["DecodeConfig", ...]:
        """The configuration as each of the main loops sees it: one loop, or one for each source if the two are stored differently."""
        return tuple(replace(self, source=source) for source in range(len(set(self.storages))))

    @cached_property
    def rows(self) -> tuple[Row, ...]:
        return tuple(describe_row(storage, self.dim, self.value_dim) for storage in self.storages)

    @property
    def row(self) -> Row:
        return self.rows[self.source]

    @property
    def queries(self) -> tuple["DecodeConfig", ...]:
        """The views that have a copy of the query in shared memory. The second needs its own if its keys are in another type."""
        return self.views[: len({row.query_layout for row in self.rows})]

    @property
    def q_at(self) -> int:
        """The offset of this view's query."""
        return self.offsets.q + (self.views[0].q_bytes if self.source and len(self.queries) > 1 else 0)

    @property
    def logit_scales_at(self) -> int:
        return self.offsets.logit_scales + (self.heads * 4 if self.source and len(self.queries) > 1 else 0)

    @property
    def octets(self) -> int:
        """The number of groups of 8 heads, which is the N of one mma.sync."""
        return self.heads // 8

    @property
    def has_few_heads(self) -> bool:
        """Whether the value warps use mma.sync, and have registers to spare."""
        return not self.schedule.pv_batch

    @property
    def loads_late(self) -> bool:
        """Whether the gather and value warps are too short of registers to start pages' and ratios' loads early."""
        return not self.has_few_heads and self.sources > 1

    @property
    def shares_out_of_line(self) -> bool:
        """Whether the gather warps' code for sharing lies behind all the rest, which then nearly fits the 64 KiB that a launch fetches."""
        return self.shares and self.heads == 32 and self.sources > 1

    @property
    def q_in_registers(self) -> bool:
        """Whether the score warps keep the query in registers and use mma.sync, which finishes a tile sooner than wgmma."""
        return self.has_few_heads and all(view.q_channels * self.heads // 64 <= MAX_Q_REGISTERS for view in self.views)

    @property
    def releases_q_early(self) -> bool:
        """Whether the query's shared memory is free before the first tile."""
        return self.q_in_registers and len(self.queries) == 1

    @property
    def has_strided_columns(self) -> bool:
        """Whether a value warp's columns lie 64 channels apart. One wgmma takes one type, so rows of two types need that."""
        mixed, fine = any(len(row.values) > 1 for row in self.rows), any(row.has_fine_scales for row in self.rows)
        return not self.has_few_heads and (mixed or not fine)

    def needs_residual(self, segment: RowSegment) -> bool:
        """Tell whether a float16 query is rounded for these keys, to bfloat16 or by channel scales.

        Its rounding error, the *residual*, is then multiplied with the keys as well.
        """
        return self.kind == "f16" and (segment.kind == "bf16" or self.row.has_channel_scales)

    @property
    def q_channels(self) -> int:
        """The query's channels in shared memory: its own, and then their residuals."""
        return self.dim + sum(len(segment.channels) for segment in self.row.keys if self.needs_residual(segment))

    @property
    def q_pitch(self) -> int:
        """The bytes between groups of 8 channels. The padding keeps the stores of one head's channels in different banks."""
        return self.heads * 16 + 16

    @property
    def q_bytes(self) -> int:
        return self.q_channels // 8 * self.q_pitch

    @property
    def kv_stage_bytes(self) -> int:
        return TILE * max(row.stride for row in self.rows)

    @property
    def p_stage_bytes(self) -> int:
        return max(len(row.values) for row in self.rows) * self.p_bytes

    @property
    def ratio_stage_bytes(self) -> int:
        return max(row.scale_count * row.ratio_pitch for row in self.rows)

    @property
    def p_bytes(self) -> int:
        """The size of one tile's P in one 16-bit type."""
        return TILE * self.heads * 2

    @property
    def max_cluster(self) -> int:
        """The largest cluster size. Blocks with many heads serve large batches, which leave no SMs for large clusters."""
        return min(16, 512 // self.heads)

    @property
    def partial_o_octets(self) -> int:
        """The merge sends `acc_o` in pieces, `partial_o`, of 16 channels and this many octets: up to 16 bytes from each lane of a warp."""
        return min(self.octets, 2)

    @property
    def partial_o_bytes(self) -> int:
        return self.partial_o_octets * 8 * 16 * 2

    @property
    def partial_o_count(self) -> int:
        return self.value_dim // 16 * self.octets // self.partial_o_octets

    @cached_property
    def merge_offsets(self) -> SmemLayout:
        """The layout of the merge's buffers, which take the query's place once the score warps are done with it."""
        return SmemLayout(
            # [owned partial_o][sender]; each block owns the same number, rounded up
            recv_buffer=(self.partial_o_count + self.max_cluster - 1) * self.partial_o_bytes,
            stats=self.max_cluster * (self.heads + 1) * 8,  # [sender][head]: row_max and row_sum, padded against bank conflicts
            weights=self.max_cluster * self.heads * 4,  # [sender][head]: what its partial_o is multiplied by
        )

    @cached_property
    def offsets(self) -> SmemLayout:
        """The layout of shared memory. The tables with an entry per head hold float32, and softmax.py explains them."""
        per_head = self.heads * 4
        return SmemLayout(
            p=P_STAGES * self.p_stage_bytes,  # [P stage][type among the values][8 rows][head][8]
            scale_ratios=P_STAGES * self.ratio_stage_bytes,  # [P stage][scale group][row] in f16: a scale over its row's power of two
            kv=self.kv_stages * self.kv_stage_bytes,  # [KV stage][row]
            q=max(sum(view.q_bytes for view in self.queries), self.merge_offsets.end),  # [8 channels][head][8]; later `merge_offsets`
            sharing=(SHARING_SMEM.end, 16),
            key_scales=self.dim * 4 * self.rows[0].has_channel_scales,  # [channel]
            logit_scales=len(self.queries) * per_head,  # what turns a score into a base-2 logit
            row_max=per_head,  # the logit whose P is 1
            shifts=per_head,  # in exact mode, what is added to `row_max` for that
            sinks=per_head,  # as base-2 logits
            reduction=4 * per_head,  # [head][score warp]
            acc_scales=P_STAGES * per_head,  # [P stage][head]: what `acc_o` must be multiplied by before this tile is added
            masks=self.kv_stages * 16,  # [KV stage][warp]: which of 16 rows are present
            needs_rescale=P_STAGES * 4,  # [P stage]: whether `acc_scales` was written
            exact_mode=8,  # whether the score warps have switched to it
            # The mbarriers, which kernel.py initialises by their order here.
            kv_full=self.kv_stages * 8,  # gather warps -> score and value warps
            p_full=P_STAGES * 8,  # score warps -> value warps
            stats_full=8,  # every block's `stats` have arrived
            recv_full=8,  # every block's `partial_o` has arrived
            q_full=8,
            recv_empty=8,  # every block's score warps are done with the query, so the merge may overwrite it
            kv_empty=self.kv_stages * 8,  # value warps -> gather warps
            p_empty=P_STAGES * 8,  # value warps -> score warps
        )


def _applies(shape: Shape) -> bool:
    if shape.dim not in DIMS or shape.value_dim not in VALUE_DIMS or len({source.kv_heads for source in shape.sources}) > 1:
        return False
    # The values' channel scales are applied once, at the end, so a cache that has them must be the only one.
    return all(supports(source) and (len(shape.sources) == 1 or not source.has_channel_scales) for source in shape.sources)


def _can_be_built(config: DecodeConfig, limits: Limits) -> bool:
    nibbles = any(row.values[0].dtype == "e2m1" for row in config.rows)
    if config.heads == 64 and (nibbles or len(config.views) > 1):  # it would spill; two blocks of 32 heads do the work instead
        return False
    # One load of e2m1 values gives a warp two neighbouring columns, so those cannot be strided.
    return (limits.wgmma or config.q_in_registers) and not (nibbles and config.has_strided_columns)


@lru_cache(maxsize=256)
def variants(shape: Shape, limits: Limits) -> tuple[DecodeConfig, ...]:
    """List one kernel for each number of heads per block, up to the first that holds all the query heads of a KV head.

    The smallest serves calls that are all latency, and cannot share tokens out. The largest serves most calls, and is built both ways
    unless it has many heads on 16-bit rows, which are mostly the wide kernel's.
    """
    if limits.arch not in GENERATIONS or not _applies(shape):
        return ()
    storages = tuple(replace(source, kv_heads=1) for source in shape.sources)
    group_heads = shape.heads // shape.sources[0].kv_heads
    found = []
    for heads, (schedule, _) in GENERATIONS[limits.arch].blocks.items():
        for stages in KV_STAGES:
            config = DecodeConfig(KINDS[shape.dtype], storages, shape.dim, shape.value_dim, heads, stages, schedule)
            if config.smem_bytes <= limits.block_smem_bytes:
                found.append(config)
                break
        if heads >= group_heads:
            break
    if found and group_heads <= FIXED_CLUSTER_HEADS:
        found.insert(0, replace(found[0], cluster=found[0].max_cluster))
    found = [config for config in found if _can_be_built(config, limits)]
    if not found:
        return ()
    *smaller, largest = found
    smaller = [replace(config, shares=config.heads > found[0].heads) for config in smaller]
    ways = (False, True) if largest.has_few_heads or largest.row.keys[0].narrow else (True,)
    return (*smaller, *(replace(largest, shares=shares) for shares in ways))


def _suited(configs: tuple[DecodeConfig, ...], shares: bool) -> list[DecodeConfig]:
    """List the kernels for a launch that shares tokens out, or for one that does not."""
    if shares:
        return [config for config in configs if config.shares]
    return [config for config in configs if not config.shares or replace(config, shares=False) not in configs]


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    """Offer every kernel at every cluster size that is worth estimating."""
    configs = variants(shape, device.limits) if work.aligned else ()
    suited = {shares: _suited(configs, shares) for shares in (False, True)}
    for config in configs:
        clusters = work.tokens * config.work_tiles(shape)
        for cluster, per_wave in device.waves:
            largest = config.max_cluster if clusters <= per_wave or work.any_cluster else MAX_CLUSTER_IN_WAVES
            if cluster <= largest and config.cluster in (None, cluster) and config in suited[work.is_shared_out(cluster)]:
                yield Plan(estimate(GENERATIONS[device.limits.arch], config, shape, device, work, cluster), config, cluster)


def estimate(generation: Generation, config: DecodeConfig, shape: Shape, device: Device, work: Work, cluster: int) -> float:
    """Estimate a call's microseconds. The tiles take as long as the slowest of three allows: a block, a GPC's link, and the memory."""
    _, costs = generation.blocks[config.heads]
    tiles = sum(max(1, round(count / TILE)) for count in work.positions)  # a few positions past a whole tile are most often padding
    sizes = [(max(1, count), sum(row.pieces)) for count, row in zip(work.positions, config.rows, strict=True)]
    tile_bytes = TILE * sum(count * size for count, size in sizes) / sum(count for count, _ in sizes)
    clusters = work.tokens * config.work_tiles(shape)
    per_tile = max(costs.tile * (1 + (config.dim + config.value_dim) / MLA_CHANNELS) / 2, tile_bytes / generation.sm_bytes_per_us)
    overhead = costs.overhead + PER_BLOCK * cluster - FIXED_CLUSTER_GAIN * (config.cluster is not None)
    waves = math.ceil(clusters / dict(device.waves)[cluster])

    block = (waves - 1) * overhead + (waves * math.ceil(tiles / cluster) - 1) * per_tile
    gpc = _clusters_in_busiest_gpc(device, clusters, cluster) * tiles * tile_bytes / generation.gpc_bytes_per_us
    memory = work.tokens * shape.sources[0].kv_heads * tiles * tile_bytes / generation.memory_bytes_per_us
    return overhead + per_tile + sum(time**NORM for time in (block, gpc, memory)) ** (1 / NORM)


def _clusters_in_busiest_gpc(device: Device, clusters: int, size: int) -> float:
    """Spread clusters over the GPCs, each within one. The GPCs that can hold the largest cluster are full; one more may be partial."""
    largest, full_gpcs = device.waves[0]
    half = max(1, largest // 2)
    in_partial = max(0, dict(device.waves).get(half, 0) - 2 * full_gpcs) * half // size
    return math.ceil((clusters - min(in_partial, clusters // (full_gpcs + 1))) / full_gpcs)
