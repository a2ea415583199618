"""`append_kv`: check the arguments, then launch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import jit, reference
from ..kernels.append_kv import config
from ..kernels.common.arguments import Part
from ..kernels.contract import Limits
from ..sources import KVCache, split_pair
from . import checks, records
from .caches import CacheLayout, check_is_cache, checked_cache, paging
from .op import op
from .plans import KernelCall, Offset, Work
from .tracing import operator_of


@dataclass(frozen=True, kw_only=True)
class AppendKV:
    """`append_kv` of rows of this dtype. `cache` is a layout, or a cache to take one from."""

    dtype: torch.dtype
    cache: CacheLayout | KVCache

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.HALVES)
        object.__setattr__(self, "cache", CacheLayout._of(self.cache, self.dtype))

    def _variants(self, limits: Limits) -> tuple[config.AppendConfig]:
        storage = CacheLayout._of(self.cache, self.dtype)._storage(self.dtype)
        return config.variants(checks.dtype_name(self.dtype), storage, limits)


@operator_of("append_kv", writes=("key_cache", "value_cache", "key_cache_rest"))
def _operator(
    key: Tensor,
    value: Tensor | None,
    slots: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
    format: str,
    value_dim: int | None,
    key_cache_rest: Tensor | None = None,
) -> None:
    """The operator's parameters are in another order than the function's, so it is spelled out."""
    keys = key_cache if key_cache_rest is None else (key_cache, key_cache_rest)
    cache = KVCache(keys, value_cache, format=format, value_dim=value_dim, key_scale=key_scale, value_scale=value_scale)
    append_kv.prepare(cache, key, value, slots)()


def _record(arguments: dict[str, Any]) -> None:
    check_is_cache(cache := arguments["cache"])
    first, rest = split_pair(cache.key)
    fields = first, cache.value, cache.key_scale, cache.value_scale, cache.format, cache.value_dim, rest
    _operator(arguments["key"], arguments["value"], arguments["slots"], *fields)


@op(writes=("cache.key", "cache.value"), reference=reference.append_kv, reads_alignment=True, operator=_record)
def append_kv(cache: KVCache, key: Tensor, value: Tensor | None, slots: Tensor) -> Work[None]:
    """Quantise new rows as the cache's format says, and write them to their slots.

    Args:
        cache: Written in place.
        key: `[tokens, kv_heads, dim]` in float16 or bfloat16; for a 16-bit cache, in its dtype.
        value: `[tokens, kv_heads, value_dim]` if the cache has a `value` tensor, else None.
        slots: `[tokens]`, each `page * page_size + offset`. Slots out of range are skipped. Tokens that share a slot race for it.
    """
    checks.tensor("key", key, checks.HALVES, ("tokens", "kv_heads", "dim"))
    checks.sizes_fit("key", key)
    layout, tokens = checked_cache(cache, key.dtype, key.device), len(key)
    check_writable(cache)
    if key.shape[1:] != (layout.kv_heads, layout.dim):
        raise ValueError(f"key must have shape [tokens, {layout.kv_heads}, {layout.dim}] for this cache, got {list(key.shape)}")
    if cache.value is not None:
        checks.tensor("value", value, (key.dtype,), (tokens, *cache.value.shape[2:]), key.device)
    elif value is not None:
        raise ValueError(f"value must be None for a cache without a value tensor, got a {type(value).__name__}")
    checks.tensor("slots", slots, checks.INTEGERS, (tokens,), key.device, any_strides=True)

    if tokens == 0:
        return Work(None, [])
    if (device := jit.device_of(key)) is None:
        return Work(None, None)
    signature = AppendKV(dtype=key.dtype, cache=layout)
    [kernel] = signature._variants(device.limits)
    parts = parts_of(cache, key, value)  # a launch takes two
    rest = records.per_row(slots), *paging(cache), layout.kv_heads
    return Work(
        None, [KernelCall(signature, kernel, (tokens, 1), config.Arguments(parts[i], parts[i + 1], *rest)) for i in range(0, len(parts), 2)]
    )


def check_writable(cache: KVCache) -> None:
    for name, rows in zip(("cache.key", "cache.key[1]", "cache.value"), (*split_pair(cache.key), cache.value), strict=True):
        if rows is not None:
            checks.no_overlap(name, rows)


def parts_of(cache: KVCache, key: Tensor, value: Tensor | None) -> list[Part]:
    """What goes to each of the cache's tensors, and an empty part if they are an odd number."""
    (first, rest), new = split_pair(cache.key), records.head_tensor(key)
    split = key.shape[2] - (0 if rest is None else rest.shape[3])
    parts = [Part(new, records.paged_tensor(first), records.scales(cache.key_scale), split)]
    if rest is not None:
        later = new._replace(address=Offset(key, split * key.itemsize))
        parts.append(Part(later, records.paged_tensor(rest), records.scales(None), rest.shape[3]))
    if value is not None:
        parts.append(Part(records.head_tensor(value), records.paged_tensor(cache.value), records.scales(cache.value_scale), value.shape[2]))
    return parts + [parts[0]._replace(channels=0)] * (len(parts) % 2)
