"""The records that all attention kernels share. Imports no compiler.

A kernel is compiled for a `Shape` and launched with `Arguments`. To choose one, the host describes a call as `Work`, and each family
answers with `Plan`s.
"""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ..common.arguments import PageTable
from ..contract import F32, I32, I64, Address, Floats, HeadTensor, KernelConfig, PagedTensor, PerRow, Scales
from ..formats import Storage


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
    k: I32
    span: I32  # index i selects the positions from i * span up to (i + 1) * span
    counts: PerRow  # how many of a token's indices are used
    starts: PerRow
    ends: PerRow
    table: PageTable
    keys: PagedTensor
    values: PagedTensor  # the same as `keys` if the values have no tensor of their own
    pages: I32
    page_size: I32
    kv_heads: I32
    key_scale: Scales
    value_scale: Scales  # the same as `key_scale` if the values have no tensor of their own
    key_rest: PagedTensor  # the channels from `Storage.key_split` on
    index_head_stride: I64  # bytes from one KV head's list to the next, and likewise its count; 0 where they share one
    count_head_stride: I64


class Arguments(NamedTuple):
    """The parameters of every attention kernel."""

    query: HeadTensor
    out: HeadTensor
    tokens: I32
    heads: I32
    dim: I32
    value_dim: I32
    scale: F32
    softcap: F32  # 0: none
    first: Source
    second: Source
    sink: Floats
    lse: HeadTensor  # float32; address 0: not wanted
    query_rest: HeadTensor  # the channels from `query_split` on
    query_split: I32  # `dim` if the query is one tensor
    gate: HeadTensor  # address 0: none
    max: HeadTensor  # float32, for each head's largest score; address 0: not wanted


@dataclass(frozen=True)
class AttentionConfig(KernelConfig):
    """The base class of each family's configuration."""

    arguments: ClassVar[type] = Arguments

    lean: bool = field(default=False, kw_only=True)  # compiled without `gate` and `max`

    @property
    def has_lean_form(self) -> bool:
        """Whether merely testing for those two costs this kernel several percent, so that it is compiled both ways."""
        return False

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        """Return the number of blocks along x, a multiple of `cluster`, and along y, at most 65535."""
        raise NotImplementedError


class Work(NamedTuple):
    """What the host knows about one call when it chooses a kernel."""

    tokens: int
    positions: tuple[int, ...]  # for each source, how many a token may attend to; a guess for a window
    aligned: bool  # every cache address and stride is a multiple of 16 bytes


class Plan(NamedTuple):
    """A kernel and a cluster size that could serve a call."""

    microseconds: float  # an estimate, good only for comparing plans
    config: AttentionConfig
    cluster: int = 1
    max_blocks: int | None = None  # caps the grid's x for a persistent kernel, whose blocks loop over the rest
