"""This module has the prologue kernel's arguments, configuration and grid. It imports no compiler."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..common.arguments import Part
from ..contract import F32, I32, I64, Address, HeadTensor, KernelConfig, Limits, PerRow

THREADS = 128
WARPS = THREADS // 32  # each takes one head of Q, K or V at a time
MOST_BLOCKS_PER_TOKEN = 32  # enough for one decode token's 128 heads or 4,096 indices to be done in one pass


class Bound(IntEnum):
    """`Bound` names the rows of the int32 `[4, tokens of the portion]` that the prologue writes for the attention."""

    REQUEST = 0  # -1 for a token of no request
    WINDOW_START = 1
    WINDOW_END = 2
    SELECTION_END = 3


class Batch(NamedTuple):
    """A `Batch` says which request each token belongs to, and where each request's positions lie in the cache."""

    tokens: I32
    requests: I32
    cumulative: PerRow
    past: PerRow
    slot_mapping: PerRow
    table: Address
    table_stride: I64  # in bytes
    capacity: I32  # positions that a row of the table covers
    pages: I32
    page_size: I32


class Portion(NamedTuple):
    """A `Portion` is the tokens whose attention this launch prepares. The outputs for that are indexed from `first`.

    The launch for a call's first portion also writes the K and V of all the other portions.
    """

    first: I32
    tokens: I32


class Transform(NamedTuple):
    """A `Transform` holds the parameters of the RMS norm and of RoPE. All its tensors have the query's dtype."""

    query_weight: Address  # 0: no norm
    key_weight: Address
    epsilon: F32
    cos: Address
    cos_stride: I64  # in bytes
    sin: Address
    sin_stride: I64
    positions: I32  # rows of both tables
    half: I32  # the tables' width, half of the rotated channels; 0: no RoPE
    offset: I32
    interleaved: I32


class Visibility(NamedTuple):
    """`Visibility` says which positions a token may attend to."""

    causal: I32
    window: I64  # the sliding window's size; 0: none
    auxiliary_lengths: PerRow  # absent: the selection is from the main cache
    bounds: Address


class Redirection(NamedTuple):
    """A `Redirection` holds what the prologue needs to turn positions into slots.

    That is needed under a slot mapping, because the block table then no longer says where every position lies.
    """

    indices: Address
    index_stride: I64  # in bytes
    counts: PerRow
    k: I32
    selected_slots: Address  # contiguous int32 [tokens, k]; 0: not wanted
    window_slots: Address  # int32; for each request in turn, all the positions in its tokens' windows. 0: not wanted
    history: I32  # the most positions that a window can hold before its token's own


class Arguments(NamedTuple):
    query: HeadTensor
    new_query: HeadTensor
    key: Part
    value: Part
    heads: I32
    kv_heads: I32
    batch: Batch
    portion: Portion
    transform: Transform
    visibility: Visibility
    redirection: Redirection


@dataclass(frozen=True)
class PrologueConfig(KernelConfig):
    program = "cute_topk.kernels.onnx_prologue.kernel:onnx_prologue"
    arguments = Arguments

    dtype: str
    stored: str  # the cache's dtype
    pdl: bool

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def use_pdl(self) -> bool:
        return self.pdl


def blocks_per_token(rows: int, slots: int) -> int:
    """Return the grid's y size, for `rows` heads of Q, K and V and `slots` slots to look up. Its x size is the tokens."""
    return min(max(-(-rows // WARPS), -(-slots // THREADS)), MOST_BLOCKS_PER_TOKEN)


def variants(dtype: str, stored: str, limits: Limits) -> tuple[PrologueConfig]:
    return (PrologueConfig(dtype, stored, pdl=limits.clusters),)
