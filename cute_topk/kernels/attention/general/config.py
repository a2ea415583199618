"""The general kernel's configuration. Imports no compiler.

A block serves one token and up to 16 heads. Its warps form teams: a team takes every so-many-th tile of the token's entries,
and each of its warps takes every so-many-th step of 32 channels.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from ...contract import Device, Limits
from ..arguments import Shape, Storage
from ..plans import AttentionConfig, Plan, Work

WARPS = 8  # as many as can have 255 registers each
HEADS, TILE = 16, 16  # the M of mma.sync, and the K of the product with the values
STEP = 32  # channels: each of a row's four lanes loads eight
MOST_KEY_STEPS, MOST_VALUE_STEPS = 5, 4  # per warp; more would spill
SCORE_BYTES = HEADS * TILE * 4  # one warp's partial scores
STEP_BYTES = HEADS * STEP * 4  # one step of a warp's results
LAST_RESORT_MICROSECONDS = 1e12  # any tuned kernel that offers to serve a call is faster


@dataclass(frozen=True)
class GeneralConfig(AttentionConfig):
    program: ClassVar[str] = "cute_topk.kernels.attention.general.kernel:attend_general"

    dtype: str
    sources: tuple[Storage, ...]  # the numbers of KV heads are read at run time, and are 0 here
    team_warps: int
    key_steps: int  # per warp
    value_steps: int
    early: bool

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
    def shared_bytes(self) -> int:
        return self.statistics_at + WARPS * HEADS * 8

    @property
    def early_launch(self) -> bool:
        return self.early

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        """Along y lie the groups of heads that share their KV head in every source. Blocks that read the same rows are neighbours."""
        groups = math.lcm(*(source.kv_heads for source in shape.sources))
        return tokens * math.ceil(shape.heads // groups / HEADS), groups


def variants(shape: Shape, limits: Limits) -> tuple[GeneralConfig]:
    """The smallest teams that can hold a row, since a team's warps must add up their scores."""
    key_steps, value_steps = math.ceil(shape.dim / STEP), math.ceil(shape.value_dim / STEP)
    warps = next(n for n in (1, 2, 4, 8) if key_steps <= n * MOST_KEY_STEPS and value_steps <= n * MOST_VALUE_STEPS)
    sources = tuple(replace(source, kv_heads=0) for source in shape.sources)
    return (GeneralConfig(shape.dtype, sources, warps, math.ceil(key_steps / warps), math.ceil(value_steps / warps), limits.clusters),)


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    yield Plan(LAST_RESORT_MICROSECONDS, *variants(shape, device.limits))
