"""What the attention kernels are told: `Shape` when they are compiled, `Arguments` at each launch. Imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from ..common.arguments import PageTable
from ..contract import F32, I32, I64, Address, Floats, HeadTensor, PagedTensor, PerRow, Scales
from ..formats import Storage


@dataclass(frozen=True)
class Shape:
    """An attention signature in the kernels' terms."""

    dtype: str  # of the query and the output: float16 | bfloat16
    heads: int
    dim: int
    value_dim: int
    sources: tuple[Storage, ...]  # one or two


class Source(NamedTuple):
    """One cache, and the positions of it that each token attends to. An absent second source is all zeros."""

    indices: Address  # 0: a window from `starts` to `ends`
    index_stride: I64  # in bytes
    k: I32
    span: I32
    counts: PerRow
    starts: PerRow
    ends: PerRow
    table: PageTable
    keys: PagedTensor
    values: PagedTensor  # the same as `keys` without a tensor of their own
    pages: I32
    page_size: I32
    kv_heads: I32
    key_scale: Scales
    value_scale: Scales  # the same as `key_scale` without a value tensor


class Arguments(NamedTuple):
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
