"""`append_kv`: check the arguments, then launch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..kernels.append_kv.config import Arguments
from ..kernels.common.arguments import Part
from ..kernels.contract import Device
from ..reference import cache as reference
from ..signatures import AppendKV
from ..sources import KVCache
from . import checks, library
from .caches import cache_fields, cache_from, checked_cache, paging, rows_of, scales_of
from .prepared import KernelCall, heads_of, integers, nothing, prepare


def append_kv(cache: KVCache, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
    """Quantise new rows as the cache's format says, and write them to their slots.

    Args:
        cache: Written in place.
        key: `[tokens, kv_heads, dim]` in float16 or bfloat16; for a 16-bit cache, in its dtype.
        value: `[tokens, kv_heads, value_dim]` if the cache has a `value` tensor, else None.
        slots: `[tokens]`, each `page * page_size + offset`. Slots out of range are skipped. Tokens that share a slot race for it.
    """
    tensors, options = cache_fields(cache)
    if is_compiling():
        _operator(key, value, slots, *tensors, *options)
    else:
        prepare(_plan, (key, value, slots, *tensors), options)()


def check_writable(cache: KVCache) -> None:
    for name, rows in (("cache.key", cache.key), ("cache.value", cache.value)):
        if rows is not None:
            checks.no_overlap(name, rows)


def parts_of(cache: KVCache, key: Tensor, value: Tensor | None) -> tuple[Part, Part]:
    keys = Part(heads_of(key), rows_of(cache.key), scales_of(cache.key_scale), key.shape[2])
    if cache.value is None or value is None:
        return keys, keys._replace(channels=0)
    return keys, Part(heads_of(value), rows_of(cache.value), scales_of(cache.value_scale), value.shape[2])


def _plan(device: Device | None, tensors: Sequence[Any], options: Sequence[Any]) -> KernelCall | Callable[[], Any]:
    key, value, slots, *cache_tensors = tensors
    cache = cache_from(*cache_tensors, *options)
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
        return nothing
    if device is None:
        return partial(reference.append_kv, cache, key, value, slots)
    signature = AppendKV(dtype=key.dtype, cache=layout)
    [config] = signature._variants(device.limits)
    arguments = Arguments(*parts_of(cache, key, value), integers(slots), *paging(cache), layout.kv_heads)
    return KernelCall(signature, config, tokens, 1, 1, arguments)


_operator = library.define(
    "append_kv",
    "Tensor key, Tensor? value, Tensor slots, Tensor(a!) key_cache, Tensor(b!)? value_cache, Tensor? key_scale, Tensor? value_scale, "
    "str format, SymInt? value_dim",
    lambda key, value, slots, *fields: append_kv(cache_from(*fields), key, value, slots),
)
