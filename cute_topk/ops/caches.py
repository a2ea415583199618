"""Checks of a `KVCache`, and its description for a kernel."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.contract import PagedTensor, Scales
from ..kernels.formats import PACKED
from ..signatures import CacheLayout
from ..sources import KVCache
from . import checks
from .plans import pitch
from .prepared import VECTOR_BYTES, is_aligned, pitches

ROW_ALIGNMENT = 8  # in elements
BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)  # engines keep packed rows under any of these
UNSUPPORTED_ROWS = {528: "DeepSeek V4.1's FP8 layout", 288: "DeepSeek V4.1's FP4 layout"}
PAGED = ("pages", "page_size", "kv_heads", "channels")


def cache_fields(cache: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A cache's tensors and its options."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, got {type(cache).__name__}")
    return (cache.key, cache.value, cache.key_scale, cache.value_scale), (cache.format, cache.value_dim)


def cache_from(key: Any, value: Any, key_scale: Any, value_scale: Any, format: Any, value_dim: Any) -> KVCache:
    """The reverse of `cache_fields`."""
    return KVCache(key, value, format=format, value_dim=value_dim, key_scale=key_scale, value_scale=value_scale)


def check_aligned(name: str, tensor: Tensor, elements: int = ROW_ALIGNMENT) -> None:
    size = elements * tensor.element_size()
    if not is_aligned(tensor, size):
        found = f"strides {tensor.stride()} from an address that is {tensor.data_ptr() % size} past a multiple"
        raise ValueError(f"{name} must have rows aligned to {elements} elements ({size} bytes), got {found}")


def _check_packed(cache: KVCache, device: torch.device | None) -> None:
    key, row_bytes = cache.key, PACKED[cache.format].row_bytes
    for name in ("value", "key_scale", "value_scale"):
        if getattr(cache, name) is not None:
            raise ValueError(f"cache.{name} must be None with format {cache.format!r}, whose rows hold K, V and their scales")
    checks.tensor("cache.key", key, BYTES, ("pages", "page_size", 1, "bytes"), device)
    if key.shape[3] != row_bytes:
        known = f" ({UNSUPPORTED_ROWS[key.shape[3]]}, which is not supported)" if key.shape[3] in UNSUPPORTED_ROWS else ""
        raise ValueError(f"cache.key must have rows of {row_bytes} bytes with format {cache.format!r}, got {key.shape[3]}{known}")
    if cache.format == "deepseek_v4":
        if key.numel() and key.shape[1] > 1 and key.stride(1) != row_bytes:
            raise ValueError(f"cache.key must be contiguous within each page with format 'deepseek_v4', got strides {key.stride()}")
        key = key[:, :1]
    check_aligned("cache.key", key, VECTOR_BYTES)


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
    key = cache.key
    if isinstance(key, Tensor) and key.dtype == torch.uint8:
        formats = " or ".join(f"{name!r} ({layout.row_bytes})" for name, layout in PACKED.items())
        raise TypeError(f"cache.key of torch.uint8 needs the format of its rows' bytes, {formats}; got 'plain' and {list(key.shape)}")
    checks.tensor("cache.key", key, (dtype, torch.int8, torch.float8_e4m3fn), PAGED, device)
    if cache.value is not None:
        checks.tensor("cache.value", cache.value, (key.dtype,), (*key.shape[:3], "value_dim"), key.device)
    CacheLayout._of(cache, dtype)  # a bad width is the better message than the misalignment that comes with it
    for name, rows, scale in (("cache.key", key, cache.key_scale), ("cache.value", cache.value, cache.value_scale)):
        if rows is not None:
            check_aligned(name, rows)
        _check_scale(f"{name}_scale", scale, rows)


def checked_cache(cache: KVCache, dtype: torch.dtype, device: torch.device | None) -> CacheLayout:
    """`dtype` is that of the query or of the new rows."""
    checks.choice("cache.format", cache.format, ("plain", *PACKED))
    if cache.format == "plain":
        _check_plain(cache, dtype, device)
    else:
        _check_packed(cache, device)
    pages, page_size = cache.key.shape[:2]
    if max(pages, 1) * max(page_size, 1) > checks.INT32_MAX:
        raise ValueError(f"cache.key must have fewer than 2^31 slots, got {pages} pages of {page_size}")
    return CacheLayout._of(cache, dtype)


def is_vector_aligned(cache: KVCache) -> bool:
    """Whether a checked cache can be read 16 bytes at a time."""
    tensors = [rows for rows in (cache.key, cache.value) if rows is not None]
    return cache.format != "plain" or all(map(is_aligned, tensors))


def paging(cache: KVCache) -> tuple[int, int]:
    """The number of pages and their size, which kernels divide by."""
    pages, page_size = cache.key.shape[:2]
    return (pages, page_size) if page_size else (0, 1)


def rows_of(tensor: Tensor) -> PagedTensor:
    return PagedTensor(tensor, *pitches(tensor))


def scales_of(scale: Tensor | None) -> Scales:
    if scale is None or scale.numel() == 1:
        return Scales(scale, 0, 0)
    return Scales(scale, pitches(scale)[0], pitch(scale, 1))
