"""The records that all attention kernels share. Imports no compiler.

A kernel is compiled for a `Shape` and launched with `Arguments`. To choose one, the host describes a call as `Work`, and each family
answers with `Plan`s.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..common.arguments import PageTable
from ..contract import F32, I32, I64, Address, Divisor, Floats, HeadTensor, KernelConfig, PagedTensor, PerRow, Scales, SmemLayout, zeros
from ..formats import Storage

# Of sharing.py, which explains the terms.
UNIT = 16  # entries: lengths are added up in these
TOKEN_COST = 16  # units: what a token costs beside its entries
MAX_PARTS = 32  # a warp merges them, one in each lane
LARGEST_SHARING_CLUSTER = 7  # larger ones leave little to gain, and serve calls that are all latency
SLOT_STATS_BYTES = 16  # after each head's channels
SHARING_SMEM = SmemLayout(share=16, finished=16, costs=64, wishes=64, claims=64)  # the last three have a word for each warp


@dataclass(frozen=True)
class Shape:
    """The part of an attention signature that decides which kernels are compiled."""

    dtype: str  # of the query and the output: float16 | bfloat16
    heads: int
    dim: int
    value_dim: int
    sources: tuple[Storage, ...]  # one or two


class Source(NamedTuple):
    """One cache, and the positions of it that each token attends to. An absent second source is all zeros."""

    indices: Address  # int32 [tokens, k]; 0: the source is a window from `starts` to `ends`
    index_stride: I64  # in bytes
    index_head_stride: I64  # bytes from one KV head's list to the next; 0 where they share one
    k: I32  # 0 for a window
    pages: I32
    span: Divisor  # index i selects the positions from i * span up to (i + 1) * span; 1 for a window
    page_size: Divisor
    keys: PagedTensor
    table: PageTable
    counts: PerRow  # how many of a token's indices are used
    ends: PerRow
    starts: PerRow
    count_head_stride: I64  # as `index_head_stride`
    values: PagedTensor  # the same as `keys` if the values have no tensor of their own
    key_rest: PagedTensor  # the channels from `Storage.key_split` on
    key_scale: Scales
    value_scale: Scales  # the same as `key_scale` if the values have no tensor of their own
    kv_heads: I32


class Tiling(NamedTuple):
    """What a decode block needs to find its work without a division. A *group* is the query heads of one KV head."""

    cluster: Divisor
    clusters_per_group: Divisor
    group_heads: I32
    token_bits_in_x: I32  # how many of a token's low bits its cluster's number holds
    partials_per_block: I32  # how many slices of the output each block of a cluster merges
    partials_inverse: I32  # 2^16 over that, rounded up


class Sharing(NamedTuple):
    """How a launch may share long tokens out (sharing.py). All zeros if it does not."""

    spare: I32  # places in the grid after the tokens'
    slots: I32  # in `partials`: as many as the places that run at once
    least_units: I32  # in a part
    work_tiles: I32  # of one token
    counters: Address  # 8 bytes for each work tile of every second slot; zero before and after each launch
    partials: Address


class Arguments(NamedTuple):
    """The parameters of every attention kernel. They are read through a cache, so those that a block needs first lie together."""

    tiling: Tiling
    tokens: I32  # that this launch serves
    first_token: I32  # 0, except in the second launch of a call, which shares no tokens out
    sharing: Sharing
    heads: I32
    first: Source
    dim: I32
    value_dim: I32
    scale: F32
    softcap: F32  # 0: none
    softcap_or_scale: F32  # chosen by the host, since the wide kernel's main loop has no register to keep the choice in
    query_split: I32  # `dim` if the query is one tensor
    query: HeadTensor
    query_rest: HeadTensor  # the channels from `query_split` on
    sink: Floats
    out: HeadTensor
    lse: HeadTensor  # float32; address 0: not wanted
    gate: HeadTensor  # address 0: none
    max: HeadTensor  # float32, for each head's largest score; address 0: not wanted
    second: Source


@dataclass(frozen=True)
class AttentionConfig(KernelConfig):
    """The base class of each family's configuration."""

    arguments: ClassVar[type] = Arguments

    @property
    def least_part(self) -> int | None:
        """The fewest entries for each block that are worth a part of a token. None if the kernel cannot share tokens out."""
        return None

    def time_before_second_launch(self, microseconds: float) -> float:
        """Correct the estimate of a launch that the same call follows with another."""
        return microseconds

    def work_tiles(self, shape: Shape) -> int:
        """Return the number of one token's work tiles, each of which takes a cluster."""
        raise NotImplementedError

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        """Return the number of blocks along x, a multiple of `cluster`, and along y, at most 65535."""
        raise NotImplementedError

    def tiling(self, shape: Shape, tokens: int, cluster: int) -> Tiling:
        """Describe that grid to a kernel that wants it."""
        return zeros(Tiling)


class Work(NamedTuple):
    """What the host knows about one call when it chooses a kernel."""

    tokens: int
    positions: tuple[int, ...]  # for each source, how many a token may attend to; a guess for a window
    aligned: bool  # every cache address and stride is a multiple of 16 bytes
    any_cluster: bool = False  # also offer the clusters that are too large to be the fastest for so many tokens
    may_share: bool = False  # the tokens' lengths may differ widely, and they are few enough to be shared out

    def is_shared_out(self, cluster: int) -> bool:
        """Tell whether a launch with clusters of this size should share long tokens out."""
        return self.may_share and cluster <= LARGEST_SHARING_CLUSTER


class Plan(NamedTuple):
    """A kernel and a cluster size that could serve a call."""

    microseconds: float  # an estimate, good only for comparing plans
    config: AttentionConfig
    cluster: int = 1
    max_blocks: int | None = None  # caps the grid's x for a persistent kernel, whose blocks loop over the rest
