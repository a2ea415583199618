"""This module has the merge kernel's arguments, configuration and grid. It imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from ..contract import I32, I64, Floats, HeadTensor, KernelConfig, Limits

THREADS = 128
VECTOR_BYTES = 16
LARGEST_GRID_Y = 65535


class Parts(NamedTuple):
    """`Parts` is a tensor `[parts, tokens, heads, ...]`."""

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
        """Return how many channels a thread takes at a time."""
        return VECTOR_BYTES // self.element_bytes if self.vectors else 1

    def blocks_per_token(self, heads: int, value_dim: int) -> int:
        """Return the grid's y size; its x size is the tokens."""
        return min(-(-heads * value_dim // (self.channels * THREADS)), LARGEST_GRID_Y)


def variants(dtype: str, limits: Limits) -> tuple[MergeConfig, MergeConfig]:
    """List a signature's kernels: one for rows of aligned vectors, and one for all other rows."""
    return MergeConfig(dtype, vectors=True, pdl=limits.clusters), MergeConfig(dtype, vectors=False, pdl=limits.clusters)
