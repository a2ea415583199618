"""The prologue kernel's arguments, configuration and grid. Imports no compiler."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..common.arguments import Part
from ..contract import F32, I32, I64, Address, HeadTensor, KernelConfig, Limits, PerRow

THREADS = 128
WARPS = THREADS // 32  # each takes one head of Q, K or V at a time
MOST_BLOCKS_PER_TOKEN = 32  # enough for one decode token's 128 heads or 4,096 indices to be done in one pass


class Bound(IntEnum):
    """The rows of the int32 `[4, tokens of the portion]` that the prologue leaves for the attention."""

    REQUEST = 0  # -1 for a token of no request
    WINDOW_START = 1
    WINDOW_END = 2
    SELECTION_END = 3


class Batch(NamedTuple):
    """Which request each token belongs to, and where the requests' positions lie."""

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
    """The tokens whose attention this launch prepares. What it leaves for that is numbered from the first of them.

    The launch for a call's first portion also writes the K and V of all the others.
    """

    first: I32
    tokens: I32


class Transform(NamedTuple):
    """The norm and RoPE. All tensors have the query's dtype."""

    query_weight: Address  # 0: no norm
    key_weight: Address
    epsilon: F32
    cos: Address
    cos_stride: I64  # in bytes
    sin: Address
    sin_stride: I64
    positions: I32  # rows of both tables
    half: I32  # their width; 0: no RoPE
    offset: I32
    interleaved: I32


class Visibility(NamedTuple):
    """What a token attends to."""

    causal: I32
    window: I64  # its size; 0: none
    auxiliary_lengths: PerRow  # absent: the selection is from the main cache
    bounds: Address


class Redirection(NamedTuple):
    """With a slot mapping the block table no longer says where every position lies, so positions are turned into slots here."""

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
    """The grid is tokens by this, for so many heads of Q, K and V and so many slots to look up."""
    return min(max(-(-rows // WARPS), -(-slots // THREADS)), MOST_BLOCKS_PER_TOKEN)


def variants(dtype: str, stored: str, limits: Limits) -> tuple[PrologueConfig]:
    return (PrologueConfig(dtype, stored, pdl=limits.clusters),)
