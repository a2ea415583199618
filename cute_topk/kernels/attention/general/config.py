"""The general kernel's configuration, shared-memory layout and costs. Imports no compiler.

A block serves one token and up to 16 heads. Its warps are grouped into *KV splits*. The splits take the token's tiles round-robin, and
the warps of a split take a row's *spans* round-robin, each 1, 2 or 4 steps of 32 channels. Several blocks' splits can share a token, as a
cluster, as parts (sharing.py) or both.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from ...contract import Device, Limits, SmemLayout
from ...formats import Storage
from ..arguments import SHARING_SMEM, AttentionConfig, Plan, Shape, Work

WARPS = 8  # as many as can have 255 registers each
HEADS = 16  # per block: the M of mma.sync
TILE = 16  # cache rows: the K of P @ V
STEP = 32  # channels: each of a row's four lanes loads eight
MAX_KEY_STEPS, MAX_VALUE_STEPS = 5, 4  # per warp; more would spill
PARTIAL_S_BYTES = HEADS * TILE * 4  # one warp's scores over its own channels
PARTIAL_O_BYTES = HEADS * STEP * 4  # one step of one warp's `acc_o`
LEAST_PART_TILES = 4  # for each split: fewer take no longer than merging a part does
LEAST_CLUSTERED_PART_TILES = 2  # clusters make fewer parts, which merge sooner
MAX_CLUSTER = 8  # the largest that every GPU with clusters allows

# Rough costs, in microseconds.
PER_WAVE = 4.0
PER_TILE = 1.0  # one trip to memory
MERGE = 2.0  # across a cluster


@dataclass(frozen=True)
class GeneralConfig(AttentionConfig):
    program: ClassVar[str] = "cute_topk.kernels.attention.general.kernel:attend_general"

    dtype: str
    sources: tuple[Storage, ...]  # the numbers of KV heads are read at run time, and are 0 here
    warps_per_split: int
    key_steps: int  # per warp
    value_steps: int
    span_steps: int  # in each span of the value channels; the other key channels have spans of one step
    has_clusters: bool  # and with them programmatic dependent launch

    @property
    def kv_splits(self) -> int:
        """The number of KV splits in one block."""
        return WARPS // self.warps_per_split

    @property
    def threads(self) -> int:
        return WARPS * 32

    @property
    def offsets(self) -> SmemLayout:
        """The layout of shared memory. The first three parts hold float32."""
        return SmemLayout(
            partial_s=2 * WARPS * PARTIAL_S_BYTES,  # [split][buffer][warp]; tiles alternate between the two buffers
            partial_o=WARPS * self.value_steps * PARTIAL_O_BYTES,  # [split][warp][step]
            stats=WARPS * HEADS * 8,  # [split][head]: row_max and row_sum
            sharing=SHARING_SMEM.end,
        )

    @property
    def smem_bytes(self) -> int:
        return self.offsets.end

    @property
    def clustered(self) -> bool:
        return self.has_clusters

    @property
    def use_pdl(self) -> bool:
        return self.has_clusters

    @property
    def spans(self) -> list[range]:
        """A warp's steps, by span."""
        firsts = [*range(0, self.value_steps, self.span_steps), *range(self.value_steps, self.key_steps)]
        return [range(first, first + (self.span_steps if first < self.value_steps else 1)) for first in firsts]

    @property
    def least_part(self) -> int:
        return (LEAST_CLUSTERED_PART_TILES if self.has_clusters else LEAST_PART_TILES) * TILE * self.kv_splits

    def work_tiles(self, shape: Shape) -> int:
        return math.prod(self.grid(shape, 1, 1))

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        """Put along y the groups of heads that share a KV head in every source. Blocks that read the same rows are neighbours in x."""
        groups = math.lcm(*(source.kv_heads for source in shape.sources))
        return tokens * math.ceil(shape.heads // groups / HEADS) * cluster, groups


def supports(storage: Storage) -> bool:
    """Tell whether the kernel can read a cache. A float32 or e8m0 scale must cover whole steps, and e4m3 scales are for e2m1."""
    scaled = [segment for segment in storage.packed.segments if segment.scales] if storage.packed else []
    return all(segment.group % STEP == 0 or segment.data.dtype == "e2m1" for segment in scaled)


def _steps_per_scale(storage: Storage) -> int:
    """A packed row's span is one group of channels, so that a warp needs few scales and wide loads."""
    group = storage.packed.segments[0].group if storage.packed else STEP
    return min(max(group // STEP, 1), MAX_VALUE_STEPS)


def variants(shape: Shape, limits: Limits) -> tuple[GeneralConfig]:
    """Return the one kernel for a shape. Its splits have the fewest warps that can hold a row, since they must add up their scores.

    This family is the fallback for every call, so a cache that it cannot read is an error.
    """
    for source in shape.sources:
        if not supports(source):
            raise ValueError(f"cache: attention cannot read format {source.format!r}: its scales must cover multiples of {STEP} channels")
    key_steps = math.ceil(shape.dim / STEP)
    value_steps = math.ceil(shape.value_dim / STEP)
    warps = next(n for n in (1, 2, 4, 8) if key_steps <= n * MAX_KEY_STEPS and value_steps <= n * MAX_VALUE_STEPS)
    config = GeneralConfig(
        dtype=shape.dtype,
        sources=tuple(replace(source, kv_heads=0) for source in shape.sources),
        warps_per_split=warps,
        key_steps=math.ceil(key_steps / warps),
        value_steps=math.ceil(value_steps / warps),
        span_steps=min(map(_steps_per_scale, shape.sources)),
        has_clusters=limits.clusters,
    )
    return (config,)


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    """Offer the kernel without a cluster, and at each cluster size that runs the whole call in one wave."""
    [config] = variants(shape, device.limits)
    clusters = work.tokens * config.work_tiles(shape)
    for size, per_wave in device.waves:
        if size == 1 or (size <= MAX_CLUSTER and (clusters <= per_wave or work.any_cluster)):
            tiles = sum(math.ceil(positions / (TILE * config.kv_splits * size)) for positions in work.positions)
            yield Plan(math.ceil(clusters / per_wave) * (PER_WAVE + tiles * PER_TILE) + MERGE * (size > 1), config, size)
