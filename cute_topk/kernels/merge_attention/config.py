"""The merge kernel's arguments, configuration and grid. Imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from ..contract import I32, I64, Floats, HeadTensor, KernelConfig, Limits

THREADS = 128
VECTOR_BYTES = 16
LARGEST_GRID_Y = 65535


class Parts(NamedTuple):
    """A tensor `[parts, tokens, heads, ...]`."""

    first: HeadTensor
    stride: I64  # in bytes


class Arguments(NamedTuple):
    outs: Parts
    lses: Parts
    parts: I32
    heads: I32
    value_dim: I32
    sink: Floats
    out: HeadTensor
    lse: HeadTensor  # address 0: not wanted


@dataclass(frozen=True)
class MergeConfig(KernelConfig):
    program = "cute_topk.kernels.merge_attention.kernel:merge_attention"
    arguments = Arguments

    dtype: str
    vectors: bool  # whether every row is made of whole, aligned vectors
    pdl: bool

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def use_pdl(self) -> bool:
        return self.pdl

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def channels(self) -> int:
        """How many a thread takes at a time."""
        return VECTOR_BYTES // self.element_bytes if self.vectors else 1

    def blocks_per_token(self, heads: int, value_dim: int) -> int:
        """The grid is tokens by this."""
        return min(-(-heads * value_dim // (self.channels * THREADS)), LARGEST_GRID_Y)


def variants(dtype: str, limits: Limits) -> tuple[MergeConfig, MergeConfig]:
    """The kernel for aligned rows, and the one for all others."""
    return MergeConfig(dtype, vectors=True, pdl=limits.clusters), MergeConfig(dtype, vectors=False, pdl=limits.clusters)
