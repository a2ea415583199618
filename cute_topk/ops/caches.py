"""`CacheLayout`, and the checks of a `KVCache`."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from ..kernels.formats import FORMATS, Format, Storage
from ..sources import KVCache, split_pair
from . import checks
from .plans import VECTOR_BYTES
from .records import is_aligned

ROW_ALIGNMENT = 8  # in elements
BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)  # engines keep packed rows under any of these
PAGED = ("pages", "page_size", "kv_heads", "channels")


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """A `KVCache` without its tensors, for `Attention` and `AppendKV`. A packed `format` implies all the other fields."""

    format: str = "plain"
    dtype: torch.dtype | None = None  # int8 or float8_e4m3fn; by default the query's
    kv_heads: int = 1
    dim: int | None = None
    value_dim: int | None = None  # by default `dim`
    separate_values: bool = False  # whether the cache has a `value` tensor
    key_split: int | None = None  # if the key is a pair of tensors, the channels of the first, which are then the default `value_dim`

    def __post_init__(self) -> None:
        checks.choice("format", self.format, ("plain", *FORMATS))
        checks.flag("separate_values", self.separate_values)
        object.__setattr__(self, "kv_heads", checks.integer("kv_heads", self.kv_heads, 1))
        if self.format in FORMATS:
            packed = FORMATS[self.format]
            implied = {"dtype": None, "kv_heads": 1, "dim": packed.dim, "value_dim": packed.value_dim, "separate_values": False}
            implied["key_split"] = None
            for name, value in implied.items():
                if getattr(self, name) not in (None, value):
                    raise ValueError(f"{name} must be {value} with format {self.format!r}, got {getattr(self, name)}")
                object.__setattr__(self, name, value)
            return
        if self.dtype is not None:
            checks.dtype("dtype", self.dtype, (*checks.HALVES, torch.int8, torch.float8_e4m3fn))
        dim = checks.channels("dim", self.dim)
        if self.key_split is not None:
            if checks.channels("key_split", self.key_split) >= dim or self.dtype not in (None, *checks.HALVES):
                raise ValueError(f"key_split must be below dim, {dim}, in a 16-bit cache, got {self.key_split} with dtype {self.dtype}")
            object.__setattr__(self, "key_split", int(self.key_split))
        value_dim = (self.key_split or dim) if self.value_dim is None else checks.channels("value_dim", self.value_dim)
        if value_dim > dim and not self.separate_values:
            raise ValueError(f"value_dim must be at most dim, {dim}, where V is a part of K, got {value_dim}")
        object.__setattr__(self, "dim", dim)
        object.__setattr__(self, "value_dim", value_dim)

    @classmethod
    def _of(cls, cache: "CacheLayout | KVCache", dtype: torch.dtype) -> "CacheLayout":
        """The one spelling of a layout that is used with rows or queries of `dtype`."""
        if isinstance(cache, KVCache) and cache.format in FORMATS:
            return cls(format=cache.format, value_dim=cache.value_dim)
        if isinstance(cache, KVCache):
            key, rest = split_pair(cache.key)
            for part in (key,) if rest is None else (key, rest):
                if not isinstance(part, torch.Tensor) or part.ndim != 4:
                    found = getattr(part, "shape", type(part).__name__)
                    raise ValueError(f"cache.key must be a tensor [pages, page_size, kv_heads, dim] or a pair of them, got {found}")
            _, _, kv_heads, first = key.shape
            dim = first + (0 if rest is None else rest.shape[3])
            separate, value_dim = cache.value is not None, cache.value_dim if cache.value is None else cache.value.shape[-1]
            if cache.value_dim not in (None, value_dim):
                raise ValueError(f"value_dim must be None or the width of cache.value, {value_dim}, got {cache.value_dim}")
            sizes = {"kv_heads": kv_heads, "dim": dim, "value_dim": value_dim, "key_split": first if first < dim else None}
            cache = cls(format=cache.format, dtype=key.dtype, separate_values=separate, **sizes)
        if not isinstance(cache, CacheLayout):
            raise TypeError(f"a cache must be a CacheLayout or a KVCache, got {type(cache).__name__}")
        if cache.dtype is not None:
            checks.dtype("a cache's dtype", cache.dtype, (dtype, torch.int8, torch.float8_e4m3fn))
        return replace(cache, dtype=None) if cache.dtype == dtype else cache

    def _storage(self, dtype: torch.dtype) -> Storage:
        stored = torch.uint8 if self.format in FORMATS else self.dtype or dtype
        return Storage(self.format, checks.dtype_name(stored), self.separate_values, self.kv_heads, self.key_split)


def check_aligned(name: str, tensor: Tensor, elements: int = ROW_ALIGNMENT) -> None:
    size = elements * tensor.element_size()
    if not is_aligned(tensor, size):
        found = f"strides {tensor.stride()} from an address that is {tensor.data_ptr() % size} past a multiple"
        raise ValueError(f"{name} must have rows aligned to {elements} elements ({size} bytes), got {found}")


def _check_packed(cache: KVCache, device: torch.device | None) -> None:
    key, row_bytes = cast(Tensor, cache.key), FORMATS[cache.format].row_bytes
    for name in ("value", "key_scale", "value_scale"):
        if getattr(cache, name) is not None:
            raise ValueError(f"cache.{name} must be None with format {cache.format!r}, whose rows hold K, V and their scales")
    checks.tensor("cache.key", key, BYTES, ("pages", "page_size", 1, "bytes"), device)
    if key.shape[3] != row_bytes:
        raise ValueError(
            f"cache.key must have rows of {row_bytes} bytes with format {cache.format!r}, got {key.shape[3]}{_hint(key.shape[3])}"
        )
    check_planes("cache.key", key, FORMATS[cache.format], f"format {cache.format!r}")
    check_aligned("cache.key", key[:, :1] if len(FORMATS[cache.format].planes) > 1 else key, VECTOR_BYTES)


def _hint(row_bytes: int) -> str:
    names = [repr(name) for name, format in FORMATS.items() if format.row_bytes == row_bytes]
    return f", as {' or '.join(names)} has" if names else ", which no supported format has"


def check_planes(name: str, rows: Tensor, format: Format, what: str) -> None:
    if len(format.planes) > 1 and rows.numel() and rows.shape[1] > 1 and rows.stride(1) != format.row_bytes:
        raise ValueError(f"{name} must be contiguous within each page with {what}, got strides {rows.stride()}")


def _check_scale(name: str, scale: Any, rows: Tensor | None) -> None:
    if scale is None:
        return
    if rows is None:
        raise ValueError(f"{name} must be None without cache.value: V is then a part of the scaled K")
    if rows.element_size() != 1:
        raise ValueError(f"{name} is for int8 and float8_e4m3fn caches, got a {rows.dtype} one")
    checks.tensor(name, scale, (torch.float32,), None, rows.device)
    if scale.numel() != 1 and scale.shape != rows.shape[2:]:
        raise ValueError(f"{name} must have one element or shape {list(rows.shape[2:])}, got {list(scale.shape)}")


def _check_plain(cache: KVCache, dtype: torch.dtype, device: torch.device | None) -> None:
    key, rest = split_pair(cache.key)
    if isinstance(key, Tensor) and key.dtype == torch.uint8:
        formats = " or ".join(f"{name!r} ({layout.row_bytes})" for name, layout in FORMATS.items())
        raise TypeError(f"cache.key of torch.uint8 needs the format of its rows' bytes, {formats}; got 'plain' and {list(key.shape)}")
    checks.tensor("cache.key", key, (dtype, torch.int8, torch.float8_e4m3fn), PAGED, device)
    if rest is not None:
        checks.dtype("cache.key, as a pair,", key.dtype, (dtype,))
        checks.tensor("cache.key[1]", rest, (dtype,), (*key.shape[:3], "channels"), key.device)
        check_aligned("cache.key[1]", rest)
    if cache.value is not None:
        checks.tensor("cache.value", cache.value, (key.dtype,), (*key.shape[:3], "value_dim"), key.device)
    CacheLayout._of(cache, dtype)  # a bad width is the better message than the misalignment that comes with it
    for name, rows, scale in (("cache.key", key, cache.key_scale), ("cache.value", cache.value, cache.value_scale)):
        if rows is not None:
            check_aligned(name, rows)
        _check_scale(f"{name}_scale", scale, rows)


def check_is_cache(cache: Any) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, got {type(cache).__name__}")


def checked_cache(cache: KVCache, dtype: torch.dtype, device: torch.device | None) -> CacheLayout:
    """`dtype` is that of the query or of the new rows."""
    check_is_cache(cache)
    checks.choice("cache.format", cache.format, ("plain", *FORMATS))
    if cache.format == "plain":
        _check_plain(cache, dtype, device)
    else:
        _check_packed(cache, device)
    paging_of("cache.key", cache._keys)
    return CacheLayout._of(cache, dtype)


def is_vector_aligned(cache: KVCache) -> bool:
    """Whether a checked cache can be read 16 bytes at a time."""
    tensors = [rows for rows in (*split_pair(cache.key), cache.value) if rows is not None]
    return cache.format != "plain" or all(map(is_aligned, tensors))


def paging_of(name: str, rows: Tensor) -> tuple[int, int]:
    """The number of a cache's pages and their size, which kernels divide by."""
    pages, page_size = rows.shape[:2]
    if max(pages, 1) * max(page_size, 1) > checks.INT32_MAX:
        raise ValueError(f"{name} must have fewer than 2^31 slots, got {pages} pages of {page_size}")
    return (pages, page_size) if page_size else (0, 1)


def paging(cache: KVCache) -> tuple[int, int]:
    return paging_of("cache.key", cache._keys)
