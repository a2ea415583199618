"""The wide kernel's configuration, shared-memory layout and costs. Imports no compiler."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ...contract import Device, Limits, SmemLayout
from ...formats import Storage
from ..arguments import AttentionConfig, Plan, Shape, Work

HEADS = 64  # per block: the M of wgmma
TILE = 32  # cache rows: with the query in registers, the score warps have room for no more scores
STAGES = 5  # as many as fit; with 4 a prefill takes 3% longer
STEP = 16  # the K of wgmma
DIMS = (512, 576)
VALUE_DIM = 512
CHUNK = 64  # channels: the 128 bytes over which wgmma's operands are swizzled
CHUNK_BYTES = TILE * CHUNK * 2
Q_STEP_BYTES = HEADS * STEP * 2
MAX_SPLITS = 4  # blocks that can share one token's tiles; the merge holds all their results for four heads in registers
MIN_HEADS = 32  # with fewer, most of each product would be padding

# Each stage has a header. pipeline.py says how its barriers are used.
STAGE_HEADER = SmemLayout(
    acc_scales=HEADS * 4,  # float32 [head]: what `acc_o` is multiplied by, before a tile is added or after the last
    full=8,
    p_full=8,
    empty=8,
    info=8,  # for a tile, the mask of its present rows; for the q stages, the number of tiles that follow
)

# Costs in microseconds, measured on an H200.
LAUNCH = 3.5
PER_WORK_TILE = 1.0
PER_TILE = 0.72
MERGE = 3.0


@dataclass(frozen=True)
class WideConfig(AttentionConfig):
    program: ClassVar[str] = "cute_topk.kernels.attention.wide.kernel:attend_wide"

    dtype: str
    dim: int
    key_splits: tuple[int, ...]  # for each source, the channels of its key's first tensor
    split_kv: bool  # a cluster shares the rows of one work tile; otherwise blocks are persistent, and each takes many work tiles

    @property
    def threads(self) -> int:
        return 512

    @property
    def sources(self) -> int:
        return len(self.key_splits)

    @property
    def chunks(self) -> int:
        return self.dim // CHUNK

    @property
    def steps(self) -> int:
        return self.dim // STEP

    @property
    def q_register_steps(self) -> int:
        """The number of the query's steps that the score warps keep in registers: the most that does not spill."""
        return 29 if self.split_kv else 31

    @property
    def stage_bytes(self) -> int:
        """A stage holds a tile's rows, and one more chunk for its P."""
        return (self.chunks + 1) * CHUNK_BYTES

    @property
    def offsets(self) -> SmemLayout:
        """The layout of shared memory."""
        return SmemLayout(
            stages=STAGES * self.stage_bytes,  # first, so that a stage's address needs no offset
            q_rest=(self.steps - self.q_register_steps) * Q_STEP_BYTES,  # the query's steps that do not fit in registers
            stage_headers=STAGES * STAGE_HEADER.end,
            lane_max=128 * 8,  # [score thread][head]: for `out_max`, the largest logit of the tiles that left `row_max` alone
        )

    @property
    def smem_bytes(self) -> int:
        return self.offsets.end

    @property
    def clustered(self) -> bool:
        return self.split_kv

    @property
    def use_pdl(self) -> bool:
        return True

    def work_tiles(self, shape: Shape) -> int:
        return math.ceil(shape.heads / HEADS)

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        return tokens * self.work_tiles(shape) * cluster, 1


def supports(storage: Storage) -> bool:
    """Tell whether the kernel can read a cache. wgmma takes the rows as they are copied, so they must be 16-bit MLA latents."""
    return not storage.packed and storage.dtype in ("float16", "bfloat16") and not storage.separate_values and storage.kv_heads == 1


def variants(shape: Shape, limits: Limits) -> tuple[WideConfig, ...]:
    """List the persistent kernel and the split-KV one, or neither."""
    readable = all(supports(source) and source.dtype == shape.dtype for source in shape.sources)
    if not (limits.wgmma and readable and shape.heads >= MIN_HEADS and shape.dim in DIMS and shape.value_dim == VALUE_DIM):
        return ()
    key_splits = tuple(source.key_split or shape.dim for source in shape.sources)
    return tuple(WideConfig(dtype=shape.dtype, dim=shape.dim, key_splits=key_splits, split_kv=split) for split in (False, True))


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    """Offer one block for each SM, or a cluster for each work tile. Memory's limit is left out, since it binds every plan alike."""

    def per_work_tile(splits: int) -> float:
        return PER_WORK_TILE + PER_TILE * sum(math.ceil(positions / (TILE * splits)) for positions in work.positions)

    for config in variants(shape, device.limits):
        work_tiles = work.tokens * config.work_tiles(shape)
        if not config.split_kv:
            yield Plan(LAUNCH + math.ceil(work_tiles / device.sm_count) * per_work_tile(1), config, max_blocks=device.sm_count)
            continue
        for splits, per_wave in device.waves:
            if 1 < splits <= MAX_SPLITS:
                yield Plan(math.ceil(work_tiles / per_wave) * (LAUNCH + per_work_tile(splits) + MERGE), config, splits)
