"""What the attention kernels are told: `Shape` when they are compiled, `Arguments` at each launch. Imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from ..contract import F32, I32, I64, Address, Column, Limits


@dataclass(frozen=True)
class Storage:
    """How one source's cache stores a row."""

    format: str  # plain | deepseek_v32 | deepseek_v4
    dtype: str  # of a plain cache: float16 | bfloat16 | int8 | float8_e4m3fn; otherwise uint8
    separate_values: bool  # V has a tensor of its own; otherwise it is K's first channels
    kv_heads: int

    def require_support(self, limits: Limits) -> None:
        if not limits.fp8 and (self.format != "plain" or self.dtype == "float8_e4m3fn"):
            stored = self.dtype if self.format == "plain" else self.format
            raise ValueError(f"cache: {stored} needs sm_89 or later, but the GPU is {limits.arch}; it takes 16-bit and int8 caches")


@dataclass(frozen=True)
class Shape:
    """An attention signature in the kernels' terms."""

    dtype: str  # of the query and the output: float16 | bfloat16
    heads: int
    dim: int
    value_dim: int
    sources: tuple[Storage, ...]  # one or two


class Rows(NamedTuple):
    """A tensor `[pages, page_size, kv_heads, channels]`. Strides are in bytes; rows are aligned to 8 elements, packed ones to 16 bytes."""

    address: Address
    page_stride: I64
    row_stride: I64
    head_stride: I64


class Scales(NamedTuple):
    """The float32 factors of an int8 or float8 cache."""

    address: Address  # 0: all ones
    head_stride: I32  # in bytes; both strides are 0 for a single factor
    channel_stride: I32  # 4 or 0


class Table(NamedTuple):
    """A page table, and which of its rows a token uses."""

    address: Address  # 0: positions are slots
    stride: I64  # in bytes
    rows: I32
    width: I32
    tokens_per_row: I32  # used without `requests`
    requests: Column


class Source(NamedTuple):
    """One cache, and the positions of it that each token attends to. An absent second source is all zeros."""

    indices: Address  # 0: a window from `starts` to `ends`
    index_stride: I64  # in bytes
    k: I32
    span: I32
    counts: Column
    starts: Column
    ends: Column
    table: Table
    keys: Rows
    values: Rows  # the same as `keys` without a tensor of their own
    pages: I32
    page_size: I32
    kv_heads: I32
    key_scale: Scales
    value_scale: Scales  # the same as `key_scale` without a value tensor


class Heads(NamedTuple):
    """A tensor `[tokens, heads, ...]`. Strides are in bytes; queries and outputs are aligned to 16."""

    address: Address
    token_stride: I64
    head_stride: I64


class Arguments(NamedTuple):
    query: Heads
    out: Heads
    tokens: I32
    heads: I32
    dim: I32
    value_dim: I32
    scale: F32
    softcap: F32  # 0: none
    first: Source
    second: Source
    sink: Address  # contiguous float32; 0: none
    lse: Heads  # float32; address 0: not wanted
