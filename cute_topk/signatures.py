"""What picks an operation's kernels, without tensors. `warmup` takes these."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from .kernels.append_kv import config as append_config
from .kernels.attention.arguments import Shape
from .kernels.contract import Device, KernelConfig, Limits
from .kernels.formats import PACKED, Storage
from .kernels.merge_attention import config as merge_config
from .kernels.onnx_prologue import config as prologue_config
from .ops import checks
from .sources import KVCache

__all__ = ["AppendKV", "Attention", "BlockMax", "CacheLayout", "MergeAttention", "OnnxPrologue", "TopK"]

_LARGEST_K, _LARGEST_ORDERED_K = 16384, 4096


@dataclass(frozen=True, kw_only=True)
class TopK:
    """`indexer_topk` on logits of this dtype. Nothing else about a call needs another kernel."""

    dtype: torch.dtype
    k: int
    order: Literal["index", "value"] | None = None

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.SCORES)
        checks.choice("order", self.order, (None, "index", "value"))
        object.__setattr__(self, "k", checks.integer("k", self.k, 1, _LARGEST_K))
        if self.order is not None and self.k > _LARGEST_ORDERED_K:
            raise ValueError(f"k must be at most {_LARGEST_ORDERED_K} with order={self.order!r}, got {self.k}")

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        from .kernels.topk import config

        return config.variants(checks.dtype_name(self.dtype), self.k, self.order, limits)

    def _prepare(self, device: Device) -> None:
        from .ops import workspace

        workspace.prepare(device)


@dataclass(frozen=True, kw_only=True)
class BlockMax:
    """`block_max` on logits of this dtype, for any block size and output."""

    dtype: torch.dtype

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.SCORES)

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        from .kernels.block_max import config

        return config.variants(checks.dtype_name(self.dtype), limits)


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """A `KVCache` without its tensors, for `Attention` and `AppendKV`. A packed `format` implies all the other fields."""

    format: str = "plain"
    dtype: torch.dtype | None = None  # int8 or float8_e4m3fn; by default the query's
    kv_heads: int = 1
    dim: int | None = None
    value_dim: int | None = None  # by default `dim`
    separate_values: bool = False  # whether the cache has a `value` tensor

    def __post_init__(self) -> None:
        checks.choice("format", self.format, ("plain", *PACKED))
        checks.flag("separate_values", self.separate_values)
        object.__setattr__(self, "kv_heads", checks.integer("kv_heads", self.kv_heads, 1))
        if self.format in PACKED:
            packed = PACKED[self.format]
            implied = {"dtype": None, "kv_heads": 1, "dim": packed.dim, "value_dim": packed.value_dim, "separate_values": False}
            for name, value in implied.items():
                if getattr(self, name) not in (None, value):
                    raise ValueError(f"{name} must be {value} with format {self.format!r}, got {getattr(self, name)}")
                object.__setattr__(self, name, value)
            return
        if self.dtype is not None:
            checks.dtype("dtype", self.dtype, (*checks.HALVES, torch.int8, torch.float8_e4m3fn))
        dim = checks.channels("dim", self.dim)
        value_dim = dim if self.value_dim is None else checks.channels("value_dim", self.value_dim)
        if value_dim > dim and not self.separate_values:
            raise ValueError(f"value_dim must be at most dim, {dim}, where V is a part of K, got {value_dim}")
        object.__setattr__(self, "dim", dim)
        object.__setattr__(self, "value_dim", value_dim)

    @classmethod
    def _of(cls, cache: "CacheLayout | KVCache", dtype: torch.dtype) -> "CacheLayout":
        """The one spelling of a layout that is used with rows or queries of `dtype`."""
        if isinstance(cache, KVCache) and cache.format in PACKED:
            return cls(format=cache.format, value_dim=cache.value_dim)
        if isinstance(cache, KVCache):
            if not isinstance(cache.key, torch.Tensor) or cache.key.ndim != 4:
                found = getattr(cache.key, "shape", type(cache.key).__name__)
                raise ValueError(f"cache.key must be a tensor [pages, page_size, kv_heads, dim], got {found}")
            _, _, kv_heads, dim = cache.key.shape
            separate, value_dim = cache.value is not None, cache.value_dim if cache.value is None else cache.value.shape[-1]
            if cache.value_dim not in (None, value_dim):
                raise ValueError(f"value_dim must be None or the width of cache.value, {value_dim}, got {cache.value_dim}")
            cache = cls(
                format=cache.format, dtype=cache.key.dtype, kv_heads=kv_heads, dim=dim, value_dim=value_dim, separate_values=separate
            )
        if not isinstance(cache, CacheLayout):
            raise TypeError(f"a cache must be a CacheLayout or a KVCache, got {type(cache).__name__}")
        if cache.dtype is not None:
            checks.dtype("a cache's dtype", cache.dtype, (dtype, torch.int8, torch.float8_e4m3fn))
        return replace(cache, dtype=None) if cache.dtype == dtype else cache

    def _storage(self, dtype: torch.dtype) -> Storage:
        stored = torch.uint8 if self.format in PACKED else self.dtype or dtype
        return Storage(self.format, checks.dtype_name(stored), self.separate_values, self.kv_heads)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """`sparse_attention` with queries of this dtype and head count. `caches` has a layout, or a cache to take one from, per source."""

    dtype: torch.dtype
    heads: int
    caches: Sequence[CacheLayout | KVCache]

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.HALVES)
        object.__setattr__(self, "heads", checks.integer("heads", self.heads, 1))
        if not isinstance(self.caches, list | tuple):
            raise TypeError(f"caches must be a list or a tuple, got {type(self.caches).__name__}")
        if not 1 <= len(self.caches) <= 2:
            raise ValueError(f"caches must hold one or two caches, got {len(self.caches)}")
        layouts = tuple(CacheLayout._of(cache, self.dtype) for cache in self.caches)
        object.__setattr__(self, "caches", layouts)
        if len(set(widths := [(layout.dim, layout.value_dim) for layout in layouts])) > 1:
            raise ValueError(f"both caches must have the same dim and value_dim, got {widths[0]} and {widths[1]}")
        for layout in layouts:
            if self.heads % layout.kv_heads:
                raise ValueError(f"heads must be a multiple of the cache's kv_heads, {layout.kv_heads}, got {self.heads}")

    def _shape(self) -> Shape:
        layouts: Any = self.caches
        sources = tuple(layout._storage(self.dtype) for layout in layouts)
        return Shape(checks.dtype_name(self.dtype), self.heads, layouts[0].dim, layouts[0].value_dim, sources)

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        from .kernels.attention import config

        return config.variants(self._shape(), limits)


@dataclass(frozen=True, kw_only=True)
class AppendKV:
    """`append_kv` of rows of this dtype. `cache` is a layout, or a cache to take one from."""

    dtype: torch.dtype
    cache: CacheLayout | KVCache

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.HALVES)
        object.__setattr__(self, "cache", CacheLayout._of(self.cache, self.dtype))

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        storage = CacheLayout._of(self.cache, self.dtype)._storage(self.dtype)
        return append_config.variants(checks.dtype_name(self.dtype), storage, limits)


@dataclass(frozen=True, kw_only=True)
class MergeAttention:
    """`merge_attention` of parts of this dtype."""

    dtype: torch.dtype

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.SCORES)

    def _variants(self, limits: Limits) -> tuple[merge_config.MergeConfig, ...]:
        return merge_config.variants(checks.dtype_name(self.dtype), limits)


@dataclass(frozen=True, kw_only=True)
class OnnxPrologue:
    """The launch with which `compat.onnxruntime.sparse_paged_attention` begins. An `Attention` describes its other one."""

    dtype: torch.dtype
    int8_cache: bool = False

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.HALVES)
        checks.flag("int8_cache", self.int8_cache)

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        dtype = checks.dtype_name(self.dtype)
        return prologue_config.variants(dtype, "int8" if self.int8_cache else dtype, limits)
