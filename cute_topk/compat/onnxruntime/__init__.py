"""ONNX Runtime's `com.microsoft.SparsePagedAttention` on torch tensors: a fused prologue, then `sparse_attention`."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ...ops import plans, tracing
from ...ops.attention import sparse_attention
from ...ops.onnx_prologue import Operands, Settings, prologue
from ...sources import KVCache, Selected, Window
from . import _portions
from ._checks import check_call

__all__ = ["sparse_paged_attention"]

_UNBOUNDED = 1 << 62  # a window that no position outgrows


def sparse_paged_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    *,
    key_cache: Tensor,
    value_cache: Tensor,
    cumulative_sequence_length: Tensor,
    past_seqlens: Tensor,
    block_table: Tensor,
    slot_mapping: Tensor | None = None,
    selected_indices: Tensor,
    selected_counts: Tensor,
    auxiliary_key: Tensor | None = None,
    auxiliary_value: Tensor | None = None,
    auxiliary_lengths: Tensor | None = None,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    head_sink: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    attention_metadata: Any = None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    is_causal: int = 1,
    attention_mode: str = "selected_only",
    local_window_size: int = -1,
    selected_kv_source: str = "main",
    auxiliary_kv_shared: int = 0,
    auxiliary_cache_layout: str = "contiguous",
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    qk_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> Tensor:
    """The operator's inputs and attributes under their own names. Updates the caches in place and returns `[tokens, heads * dim]`.

    A call that is refused has written nothing. `attention_metadata` is accepted and unused.
    """
    # fmt: off
    arguments = (
        query, key, value, key_cache, value_cache, cumulative_sequence_length, past_seqlens, block_table, slot_mapping,
        selected_indices, selected_counts, auxiliary_key, auxiliary_value, auxiliary_lengths, cos_cache, sin_cache, head_sink,
        q_norm_weight, k_norm_weight, k_scale, v_scale,
        num_heads, kv_num_heads, scale, softcap, is_causal, attention_mode, local_window_size, selected_kv_source, auxiliary_kv_shared,
        auxiliary_cache_layout, do_rotary, rotary_interleaved, rotary_offset, qk_norm_epsilon, k_quant_type, v_quant_type,
    )
    # fmt: on
    if not tracing.is_traced():
        return _run(arguments, None)
    out = query.new_empty(query.shape[0], num_heads * key_cache.shape[-1])
    _operator(*arguments, out)
    return out


_PARAMETERS = {name: p for name, p in inspect.signature(sparse_paged_attention).parameters.items() if name != "attention_metadata"}


def _checked_head_size(call: SimpleNamespace, arguments: tuple[Any, ...]) -> int:
    """Each combination of layouts and attributes is checked once."""
    try:
        key: Any = (check_call, *(plans.layout(value) if isinstance(value, Tensor) else (value, type(value)) for value in arguments))
        known = plans.cache.get(key)
    except (TypeError, RuntimeError):  # arguments that the checks are about to refuse
        return check_call(call)
    return known or plans.remember(key, check_call(call))


def _settings(call: SimpleNamespace) -> Settings:
    window = history = 0
    if call.attention_mode == "local_plus_selected":
        window = int(call.local_window_size) if call.local_window_size > 0 else _UNBOUNDED
    if window and call.slot_mapping is not None:
        history = min(window - 1, call.block_table.shape[1] * call.key_cache.shape[1])
    return Settings(
        bool(call.is_causal), window, history, bool(call.rotary_interleaved), int(call.rotary_offset), float(call.qk_norm_epsilon)
    )


def _operands(call: SimpleNamespace, settings: Settings, dim: int) -> Operands:
    tokens, heads, kv_heads = call.query.shape[0], call.num_heads, call.kv_num_heads
    if call.key is None:
        query, key, value = call.query.view(tokens, heads + 2 * kv_heads, dim).split_with_sizes([heads, kv_heads, kv_heads], 1)
    else:
        query, key, value = (
            call.query.view(tokens, heads, dim),
            call.key.view(tokens, kv_heads, dim),
            call.value.view(tokens, kv_heads, dim),
        )
    return Operands(
        query=query,
        key=key,
        value=value,
        key_cache=call.key_cache,
        value_cache=call.value_cache,
        k_scale=call.k_scale.view(kv_heads, dim) if call.k_quant_type == "PER_CHANNEL" else call.k_scale,
        v_scale=call.v_scale.view(kv_heads, dim) if call.v_quant_type == "PER_CHANNEL" else call.v_scale,
        cumulative=call.cumulative_sequence_length,
        past=call.past_seqlens,
        block_table=call.block_table,
        slot_mapping=call.slot_mapping,
        indices=call.selected_indices,
        counts=call.selected_counts,
        auxiliary_lengths=call.auxiliary_lengths,
        cos=call.cos_cache if call.do_rotary else None,
        sin=call.sin_cache if call.do_rotary else None,
        q_weight=call.q_norm_weight,
        k_weight=call.k_norm_weight,
        **_portions.allocate(call, settings, query),
    )


def _slots_as_pages(name: str, rows: Tensor) -> Tensor:
    pages, page_size, kv_heads, dim = rows.shape
    if pages > 1 and page_size > 1 and rows.stride(0) != page_size * rows.stride(1):
        raise ValueError(f"with slot_mapping and a window, {name} must have no gaps between its pages, got strides {rows.stride()}")
    return rows.view(pages * page_size, 1, kv_heads, dim)


def _sources(call: SimpleNamespace, settings: Settings, operands: Operands) -> list[Selected | Window]:
    """What the attention reads, in terms of what the prologue is about to write."""
    cache, table = operands.cache, operands.block_table
    indices, counts = (_portions.rows_of(tensor, settings, operands) for tensor in (operands.indices, operands.counts))
    requests, starts, ends, selection_ends = operands.bounds.unbind()
    if call.auxiliary_key is not None:  # each request's rows are one page, which the token's one-entry table names
        auxiliary = KVCache(call.auxiliary_key, call.auxiliary_value)
        selection = Selected(auxiliary, indices, counts=counts, ends=selection_ends, page_table=requests[:, None])
    elif operands.selected_slots is not None:
        selection = Selected(cache, operands.selected_slots, counts=counts)
    else:
        selection = Selected(cache, indices, counts=counts, ends=selection_ends, page_table=table, requests=requests)
    if not settings.window:
        return [selection]
    if operands.window_slots is None:
        return [Window(cache, starts, ends, page_table=table, requests=requests), selection]
    rows = _slots_as_pages("key_cache", operands.key_cache), _slots_as_pages("value_cache", operands.value_cache)
    cache = KVCache(*rows, key_scale=cache.key_scale, value_scale=cache.value_scale)
    return [Window(cache, starts, ends, page_table=operands.window_slots[None]), selection]


def _run(arguments: tuple[Any, ...], out: Tensor | None) -> Tensor:
    call = SimpleNamespace(**dict(zip(_PARAMETERS, arguments, strict=True)))
    dim = _checked_head_size(call, arguments)
    settings = _settings(call)
    operands = _operands(call, settings, dim)
    out = call.query.new_empty(len(call.query), call.num_heads * dim) if out is None else out
    by_head = out.view_as(operands.query)
    launches: list[Callable[[], Any]] = []
    options = {"scale": call.scale or None, "softcap": call.softcap, "sink": call.head_sink}
    for portion, own in _portions.split(settings, operands):
        launches.append(prologue.prepare(own, portion))
        sources, target = _sources(call, portion, own), _portions.rows_of(by_head, portion, own)
        launches.append(sparse_attention.prepare(own.new_query, *sources, **options, out=target))
    for launch in launches:
        launch()
    return out


_OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, annotation=Tensor)
_operator = tracing.define_operator(
    "sparse_paged_attention",
    [parameter.replace(default=parameter.empty) for parameter in (*_PARAMETERS.values(), _OUT)],
    ("key_cache", "value_cache", "out"),
    lambda *arguments: _run(arguments[:-1], arguments[-1]),
)
