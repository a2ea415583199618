"""The caches, and what a token attends to. These records only hold tensors; the operation that receives them checks them."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from .kernels.formats import FORMATS, INDEX_FORMAT


@dataclass(frozen=True, eq=False)
class Record:
    """Tensors and options that an operation takes as one argument."""


@dataclass(frozen=True, eq=False)
class KVCache(Record):
    """A paged cache `[pages, page_size, kv_heads, channels]`.

    `format` is "plain", or the name of a byte layout such as "deepseek_v32". A plain cache holds the query's dtype, or int8 or
    float8_e4m3fn times a float32 scale: one element, or `[kv_heads, channels]`. Without `value`, V is the first `value_dim` channels of
    the scaled K. A 16-bit `key` may be a pair of tensors, which stands for their concatenation; V is then by default the first.
    """

    key: Tensor | tuple[Tensor, Tensor]
    value: Tensor | None = None
    _: KW_ONLY
    format: str = "plain"
    value_dim: int | None = None
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None

    @property
    def _keys(self) -> Tensor:
        """The key, or the first tensor of its pair."""
        return split_pair(self.key)[0]


@dataclass(frozen=True, eq=False)
class Selected(Record):
    """Token t attends to `indices[t, :counts[t]]`, apart from positions at or past `ends[t]`.

    `indices` is `[tokens, k]`, or `[tokens, kv_heads, k]` with a list for each KV head. `counts` is `[tokens]` or `[tokens, kv_heads]`.
    Entry b stands for the positions `[b * span, (b + 1) * span)`. With a `page_table` positions are logical, and token t uses the
    table's row `requests[t]`; without one they are slots, `page * page_size + offset`.
    """

    cache: KVCache
    indices: Tensor
    _: KW_ONLY
    counts: Tensor | None = None
    span: int = 1
    ends: Tensor | None = None
    page_table: Tensor | None = None
    requests: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Window(Record):
    """Token t attends to every position in `[starts[t], ends[t])`. Positions are as in `Selected`."""

    cache: KVCache
    starts: Tensor
    ends: Tensor
    _: KW_ONLY
    page_table: Tensor | None = None
    requests: Tensor | None = None


@dataclass(frozen=True, eq=False)
class IndexCache(Record):
    """The indexer's paged keys, in one of two layouts.

    Bytes `[pages, page_size, 1, 132]` are the engines' cache: within a page, all rows of 128 e4m3 and then all float32 scales.
    Otherwise `keys` is `[pages, page_size, 1, dim]` in float8_e4m3fn, bfloat16 or float16, with optional float32 `scales
    [pages, page_size]`. Keys that lie in one run are one page.
    """

    keys: Tensor
    scales: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        return self.keys.shape[-1] == INDEX_FORMAT.row_bytes


def split_pair(value: Any) -> tuple[Any, Any]:
    """The two tensors of a pair, or anything else and None."""
    return (value[0], value[1]) if isinstance(value, (tuple, list)) and len(value) == 2 else (value, None)


def key_capacity(cache: IndexCache, page_table: Tensor | None) -> int:
    """How many keys a row can have."""
    return cache.keys.shape[1] * (cache.keys.shape[0] if page_table is None else page_table.shape[1])


def value_width(cache: KVCache) -> int:
    """The channels of V, and so of attention's output."""
    if cache.format in FORMATS:
        return FORMATS[cache.format].value_dim
    if cache.value is not None:
        return cache.value.shape[-1]
    return cache._keys.shape[-1] if cache.value_dim is None else cache.value_dim
