"""The wide kernel's configuration, shared-memory layout and costs. Imports no compiler."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ...contract import Device, Limits
from ...formats import Storage
from ..arguments import Shape
from ..plans import AttentionConfig, Plan, Work

HEADS = 64  # the M of wgmma
TILE = 32  # rows: with the query in registers, the scorers have room for no more scores
SLOTS = 5  # as many as fit; with 4 a prefill takes 3% longer
STEP = 16  # the K of wgmma
DIMS, VALUE_DIM = (512, 576), 512
CHUNK = 64  # channels: the 128 bytes over which wgmma's operands are swizzled
CHUNK_BYTES = TILE * CHUNK * 2
QUERY_STEP_BYTES = HEADS * STEP * 2
NOTE_BYTES = HEADS * 4 + 32  # beside each slot: a float for each head, three barriers and a word
MOST_PARTS = 4  # blocks that can share one token's tiles; a merge holds all their parts of four heads in registers
FEWEST_HEADS = 32  # with fewer, most of each product would be padding

LAUNCH, PER_ITEM, PER_TILE, MERGE = 3.5, 1.0, 0.72, 3.0  # microseconds, measured on an H200


@dataclass(frozen=True)
class WideConfig(AttentionConfig):
    program: ClassVar[str] = "cute_topk.kernels.attention.wide.kernel:attend_wide"

    dtype: str
    dim: int
    sources: int
    split: bool  # a cluster shares one item's tiles; otherwise each block works through many items

    @property
    def threads(self) -> int:
        return 512

    @property
    def chunks(self) -> int:
        return self.dim // CHUNK

    @property
    def steps(self) -> int:
        return self.dim // STEP

    @property
    def held_steps(self) -> int:
        """How much of the query the scorers keep in registers: the most that does not spill."""
        return 29 if self.split else 31

    @property
    def slot_bytes(self) -> int:
        """A tile's rows, and one more chunk for its weights."""
        return (self.chunks + 1) * CHUNK_BYTES

    @property
    def query_at(self) -> int:
        """The query's channels that do not fit in registers follow the ring."""
        return SLOTS * self.slot_bytes

    @property
    def notes_at(self) -> int:
        return self.query_at + (self.steps - self.held_steps) * QUERY_STEP_BYTES

    @property
    def smem_bytes(self) -> int:
        return self.notes_at + SLOTS * NOTE_BYTES

    @property
    def clustered(self) -> bool:
        return self.split

    @property
    def use_pdl(self) -> bool:
        return True

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        return tokens * math.ceil(shape.heads / HEADS) * cluster, 1


def variants(shape: Shape, limits: Limits) -> tuple[WideConfig, ...]:
    latent = all(source == Storage("plain", shape.dtype, separate_values=False, kv_heads=1) for source in shape.sources)
    if not (limits.wgmma and latent and shape.heads >= FEWEST_HEADS and shape.dim in DIMS and shape.value_dim == VALUE_DIM):
        return ()
    return tuple(WideConfig(shape.dtype, shape.dim, len(shape.sources), split) for split in (False, True))


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    """One block for each SM, or a cluster for each item. Reading the rows may take longer, but then it does for every plan."""
    items = work.tokens * math.ceil(shape.heads / HEADS)

    def per_item(parts: int) -> float:
        return PER_ITEM + PER_TILE * sum(math.ceil(positions / (TILE * parts)) for positions in work.positions)

    for config in variants(shape, device.limits):
        if not config.split:
            yield Plan(LAUNCH + math.ceil(items / device.sm_count) * per_item(1), config, most_blocks=device.sm_count)
            continue
        for parts, at_once in device.waves:
            if 1 < parts <= MOST_PARTS:
                yield Plan(math.ceil(items / at_once) * (LAUNCH + per_item(parts) + MERGE), config, parts)
