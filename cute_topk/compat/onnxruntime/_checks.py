"""What SparsePagedAttention refuses. `call` has the operator's inputs and attributes under their own names."""

from typing import Any

import torch

from ...ops import checks
from ...ops.caches import check_aligned

MOST_HEADS = 1024
LARGEST_LIST = 1 << 30  # the prologue steps through lists of slots in 32 bits
QUANT_TYPES = ("NONE", "PER_TENSOR", "PER_CHANNEL")


def _given_together(call: Any, first: str, second: str) -> bool:
    given = [name for name in (first, second) if getattr(call, name) is not None]
    if len(given) == 1:
        raise ValueError(f"{first} and {second} must be given together, got only {given[0]}")
    return bool(given)


def _check_attributes(call: Any) -> None:
    heads, kv_heads = checks.integer("num_heads", call.num_heads, 1, MOST_HEADS), checks.integer("kv_num_heads", call.kv_num_heads, 1)
    if heads % kv_heads:
        raise ValueError(f"num_heads must be a multiple of kv_num_heads, got {heads} and {kv_heads}")
    for name in ("is_causal", "auxiliary_kv_shared", "do_rotary", "rotary_interleaved"):
        if not isinstance(getattr(call, name), bool):
            checks.integer(name, getattr(call, name), 0, 1)
    checks.integer("local_window_size", call.local_window_size, -1)
    if checks.integer("rotary_offset", call.rotary_offset, 0) % 8:
        raise ValueError(f"rotary_offset must be a multiple of 8, got {call.rotary_offset}")
    checks.real("scale", call.scale)
    checks.real("softcap", call.softcap, 0.0)
    checks.real("qk_norm_epsilon", call.qk_norm_epsilon, 0.0)
    checks.choice("attention_mode", call.attention_mode, ("selected_only", "local_plus_selected"))
    checks.choice("selected_kv_source", call.selected_kv_source, ("main", "auxiliary"))
    checks.choice("auxiliary_cache_layout", call.auxiliary_cache_layout, ("contiguous",))


def _checked_head_size(call: Any) -> int:
    query, separate = call.query, _given_together(call, "key", "value")
    checks.tensor("query", query, checks.HALVES, ("tokens", "width"))
    checks.sizes_fit("query", query)
    heads = call.num_heads if separate else call.num_heads + 2 * call.kv_num_heads
    if query.shape[1] % heads:
        raise ValueError(f"query must be as wide as {heads} whole heads{'' if separate else ' of Q, K and V'}, got {query.shape[1]}")
    dim = checks.channels("the head size", query.shape[1] // heads)
    for name in ("key", "value") if separate else ():
        checks.tensor(name, getattr(call, name), (query.dtype,), (len(query), call.kv_num_heads * dim), query.device)
    return dim


def _check_caches(call: Any, dim: int) -> None:
    query, cache = call.query, call.key_cache
    checks.tensor("key_cache", cache, (query.dtype, torch.int8), ("pages", "page_size", call.kv_num_heads, dim), query.device)
    checks.tensor("value_cache", call.value_cache, (cache.dtype,), cache.shape, query.device)
    for name, scale, kind in (("k", call.k_scale, call.k_quant_type), ("v", call.v_scale, call.v_quant_type)):
        checks.choice(f"{name}_quant_type", kind, QUANT_TYPES[1:] if cache.dtype == torch.int8 else QUANT_TYPES[:1])
        if kind == "NONE":
            if scale is not None:
                raise ValueError(f"{name}_scale is for an int8 cache, got a {cache.dtype} one")
            continue
        checks.tensor(f"{name}_scale", scale, (torch.float32,), None, query.device)
        if kind == "PER_TENSOR" and scale.numel() != 1:
            raise ValueError(f"{name}_scale must have one element with PER_TENSOR, got shape {list(scale.shape)}")
        if kind == "PER_CHANNEL" and not (scale.numel() == call.kv_num_heads * dim and scale.shape[-1] == dim and scale.is_contiguous()):
            raise ValueError(f"{name}_scale must be {call.kv_num_heads} contiguous rows of {dim} with PER_CHANNEL, got {list(scale.shape)}")


def _check_batch(call: Any) -> None:
    tokens, device, table = len(call.query), call.query.device, call.block_table
    checks.tensor("block_table", table, (torch.int32,), ("requests", "max_blocks"), device)
    if (tokens and not len(table)) or max(len(table), table.shape[1] * call.key_cache.shape[1]) > checks.INT32_MAX:
        raise ValueError(f"block_table must have at least one request, of fewer than 2^31 positions, got shape {list(table.shape)}")
    for name, size in (("cumulative_sequence_length", len(table) + 1), ("past_seqlens", len(table)), ("selected_counts", tokens)):
        checks.tensor(name, getattr(call, name), (torch.int32,), (size,), device, any_strides=True)
    if call.slot_mapping is not None:
        checks.tensor("slot_mapping", call.slot_mapping, (torch.int32,), (tokens,), device, any_strides=True)
    checks.tensor("selected_indices", call.selected_indices, (torch.int32,), (tokens, "k"), device)
    if call.selected_indices.shape[1] > LARGEST_LIST:
        raise ValueError(f"selected_indices must have at most 2^30 columns, got {call.selected_indices.shape[1]}")


def _check_auxiliary(call: Any, dim: int) -> None:
    auxiliary, shared = call.selected_kv_source == "auxiliary", call.auxiliary_kv_shared
    if shared and not auxiliary:
        raise ValueError(f"auxiliary_kv_shared must be 0 with selected_kv_source='main', got {shared}")
    for name, wanted in (("auxiliary_key", auxiliary), ("auxiliary_value", auxiliary and not shared), ("auxiliary_lengths", auxiliary)):
        if (getattr(call, name) is not None) != wanted:
            settings = f"selected_kv_source={call.selected_kv_source!r} and auxiliary_kv_shared={shared}"
            raise ValueError(f"{name} must be {'given' if wanted else 'None'} with {settings}")
    if not auxiliary:
        return
    query, key, requests = call.query, call.auxiliary_key, len(call.block_table)
    checks.tensor("auxiliary_key", key, (query.dtype,), (requests, "capacity", "heads", dim), query.device)
    if key.shape[2] not in (1, call.kv_num_heads):
        raise ValueError(f"auxiliary_key must have 1 or {call.kv_num_heads} heads, got {key.shape[2]}")
    check_aligned("auxiliary_key", key)
    if not shared:
        checks.tensor("auxiliary_value", call.auxiliary_value, (query.dtype,), key.shape, query.device)
        check_aligned("auxiliary_value", call.auxiliary_value)
    checks.tensor("auxiliary_lengths", call.auxiliary_lengths, (torch.int32,), (requests,), query.device, any_strides=True)


def _check_transforms(call: Any, dim: int) -> None:
    dtypes, device = (call.query.dtype,), call.query.device
    if call.head_sink is not None:
        checks.tensor("head_sink", call.head_sink, dtypes, (call.num_heads,), device)
    if _given_together(call, "q_norm_weight", "k_norm_weight"):
        for name in ("q_norm_weight", "k_norm_weight"):
            checks.tensor(name, getattr(call, name), dtypes, (dim,), device)
    tables = _given_together(call, "cos_cache", "sin_cache")
    if call.do_rotary and not tables:
        raise ValueError("do_rotary=1 needs cos_cache and sin_cache, got None")
    if tables:
        checks.tensor("cos_cache", call.cos_cache, dtypes, ("positions", "half"), device)
        checks.tensor("sin_cache", call.sin_cache, dtypes, call.cos_cache.shape, device)
        checks.sizes_fit("cos_cache", call.cos_cache)
        if call.do_rotary and len(call.cos_cache) == 0:
            raise ValueError(f"cos_cache must have at least one position, got shape {list(call.cos_cache.shape)}")
    if call.rotary_offset + (rotated := 2 * call.cos_cache.shape[1] if tables else 0) > dim:
        raise ValueError(f"rotary_offset + {rotated} rotated channels must fit the head size, {dim}, got {call.rotary_offset}")


def check_call(call: Any) -> int:
    """Returns the head size."""
    _check_attributes(call)
    dim = _checked_head_size(call)
    _check_caches(call, dim)
    _check_batch(call)
    _check_auxiliary(call, dim)
    _check_transforms(call, dim)
    return dim
