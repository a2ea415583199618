"""`IndexLayout`, and the checks of an `IndexCache`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.common.arguments import IndexKeys
from ..kernels.formats import INDEX_FORMAT, KINDS
from ..kernels.indexer.config import DIMS
from ..sources import IndexCache
from . import checks, records
from .caches import BYTES, check_planes, paging_of
from .plans import Offset

E4M3 = torch.float8_e4m3fn
KEY_DTYPES = (E4M3, *checks.HALVES)


@dataclass(frozen=True, kw_only=True)
class IndexLayout:
    """An `IndexCache` without its tensors, for `Indexer` and `AppendIndex`. The defaults describe the engines' 132-byte cache."""

    dtype: torch.dtype = E4M3
    dim: int = 128

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, KEY_DTYPES)
        object.__setattr__(self, "dim", checks.integer("dim", self.dim, DIMS[0], DIMS[-1]))
        if self.dim not in DIMS:
            raise ValueError(f"dim must be one of {DIMS}, got {self.dim}")

    @classmethod
    def _of(cls, cache: "IndexLayout | IndexCache") -> "IndexLayout":
        return cache if isinstance(cache, IndexLayout) else checked_index_cache(cache, None)

    @property
    def _kind(self) -> str:
        return kind_of(self.dtype)


def kind_of(dtype: torch.dtype) -> str:
    return KINDS[checks.dtype_name(dtype)]


def checked_index_cache(cache: Any, device: torch.device | None) -> IndexLayout:
    if not isinstance(cache, IndexCache):
        raise TypeError(f"cache must be an IndexCache, got {type(cache).__name__}")
    keys, scales = cache.keys, cache.scales
    checks.tensor("cache.keys", keys, dict.fromkeys(KEY_DTYPES + BYTES), ("pages", "page_size", 1, "dim"), device)
    paging_of("cache.keys", keys)
    if cache.is_packed:
        checks.dtype("cache.keys of 132 bytes", keys.dtype, BYTES)
        check_planes("cache.keys", keys, INDEX_FORMAT, "rows of 132 bytes")
        if scales is not None:
            raise ValueError("cache.scales must be None with rows of 132 bytes, whose pages hold their scales")
        return IndexLayout()
    if keys.dtype not in KEY_DTYPES or keys.shape[3] not in DIMS:
        accepted = f"132 bytes, or {DIMS} channels of float8_e4m3fn, bfloat16 or float16"
        raise ValueError(f"cache.keys must have rows of {accepted}, got {keys.shape[3]} of {keys.dtype}")
    if scales is not None:
        checks.tensor("cache.scales", scales, (torch.float32,), keys.shape[:2], keys.device)
    return IndexLayout(dtype=keys.dtype, dim=keys.shape[3])


def index_keys(cache: IndexCache) -> IndexKeys:
    """A checked cache as its kernels take it."""
    (pages, page_size), (page_stride, row_stride, _) = paging_of("cache.keys", cache.keys), records.pitches(cache.keys)
    scales: Tensor | Offset | None = cache.scales
    scale_stride = 0 if cache.scales is None else records.pitches(cache.scales)[0]
    if cache.is_packed:
        row_stride = INDEX_FORMAT.planes[0]
        scales, scale_stride = Offset(cache.keys, page_size * row_stride), page_stride
    return IndexKeys(cache.keys, page_stride, row_stride, scales, scale_stride, pages, page_size)
