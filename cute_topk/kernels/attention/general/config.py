"""The general kernel's configuration. Imports no compiler.

A block serves one token and up to 16 heads. Its warps form teams: a team takes every so-many-th tile of the token's entries,
and each of its warps takes every so-many-th step of 32 channels. Where the GPU has clusters, the teams of several blocks can share a token.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from ...contract import Device, Limits
from ...formats import Storage
from ..arguments import Shape
from ..plans import AttentionConfig, Plan, Work

WARPS = 8  # as many as can have 255 registers each
HEADS, TILE = 16, 16  # the M of mma.sync, and the K of the product with the values
STEP = 32  # channels: each of a row's four lanes loads eight
MOST_KEY_STEPS, MOST_VALUE_STEPS = 5, 4  # per warp; more would spill
SCORE_BYTES = HEADS * TILE * 4  # one warp's partial scores
STEP_BYTES = HEADS * STEP * 4  # one step of a warp's results
LARGEST_CLUSTER = 8  # the largest that every GPU with clusters allows
PER_WAVE, PER_TILE, MERGE = 4.0, 1.0, 2.0  # rough microseconds: a team's tile costs one trip to memory
LAST_RESORT = 1e9  # added to them, since any tuned kernel that offers to serve a call is faster


@dataclass(frozen=True)
class GeneralConfig(AttentionConfig):
    program: ClassVar[str] = "cute_topk.kernels.attention.general.kernel:attend_general"

    dtype: str
    sources: tuple[Storage, ...]  # the numbers of KV heads are read at run time, and are 0 here
    team_warps: int
    key_steps: int  # per warp
    value_steps: int
    has_clusters: bool  # and with them early launches

    @property
    def teams(self) -> int:
        return WARPS // self.team_warps

    @property
    def threads(self) -> int:
        return WARPS * 32

    @property
    def results_at(self) -> int:
        """Shared memory starts with two sets of partial scores, used in turn."""
        return 2 * WARPS * SCORE_BYTES

    @property
    def statistics_at(self) -> int:
        return self.results_at + WARPS * self.value_steps * STEP_BYTES

    @property
    def smem_bytes(self) -> int:
        return self.statistics_at + WARPS * HEADS * 8

    @property
    def clustered(self) -> bool:
        return self.has_clusters

    @property
    def use_pdl(self) -> bool:
        return self.has_clusters

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        """Along y lie the groups of heads that share their KV head in every source. Blocks that read the same rows are neighbours."""
        groups = math.lcm(*(source.kv_heads for source in shape.sources))
        return tokens * math.ceil(shape.heads // groups / HEADS) * cluster, groups


def supports(storage: Storage) -> bool:
    """Whether it can read a cache. A float32 or e8m0 scale must serve a whole step, and e4m3 scales are for e2m1."""
    scaled = [segment for segment in storage.packed.segments if segment.scales] if storage.packed else []
    return all(segment.group % STEP == 0 or segment.data.dtype == "e2m1" for segment in scaled)


def variants(shape: Shape, limits: Limits) -> tuple[GeneralConfig]:
    """The smallest teams that can hold a row, since a team's warps must add up their scores."""
    key_steps, value_steps = math.ceil(shape.dim / STEP), math.ceil(shape.value_dim / STEP)
    warps = next(n for n in (1, 2, 4, 8) if key_steps <= n * MOST_KEY_STEPS and value_steps <= n * MOST_VALUE_STEPS)
    sources = tuple(replace(source, kv_heads=0) for source in shape.sources)
    return (GeneralConfig(shape.dtype, sources, warps, math.ceil(key_steps / warps), math.ceil(value_steps / warps), limits.clusters),)


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    [config] = variants(shape, device.limits)
    clusters = math.prod(config.grid(shape, work.tokens, 1))
    for size, at_once in device.waves:
        if size == 1 or (size <= LARGEST_CLUSTER and clusters <= at_once):
            tiles = sum(math.ceil(positions / (TILE * config.teams * size)) for positions in work.positions)
            yield Plan(LAST_RESORT + math.ceil(clusters / at_once) * (PER_WAVE + tiles * PER_TILE) + MERGE * (size > 1), config, size)
