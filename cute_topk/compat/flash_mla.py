"""FlashMLA's sparse decode and prefill, with the signatures of sgl-flash-mla 1.0.0 and the keywords that vLLM and SGLang add.

Any head count works, unpadded.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops import checks
from ..ops.attention import sparse_attention
from ..ops.caches import BYTES
from ..sources import KVCache, Selected
from ._arguments import require_tensors

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_decoding_metadata", "get_mla_metadata"]

# By a row's bytes: the format that each `kv_format` stands for.
_FORMATS: dict[int, dict[str | None, str]] = {
    656: {None: "deepseek_v32", "V32": "deepseek_v32"},
    584: {None: "deepseek_v4", "V4": "deepseek_v4"},
    528: {None: "deepseek_v41", "V32_NO_ROPE": "deepseek_v32_no_rope"},
    288: {None: "deepseek_v41_fp4"},
}
_SCHEDULE_SHAPE = (1, 8)  # FlashMLA has a row of 8 for each group of SMs


@dataclass(eq=False)
class FlashMLASchedMeta:
    """Stands in for FlashMLA's schedule. Nothing is scheduled ahead here, so one instance serves any shapes and lengths."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, cache_seqlens: Tensor | None = None, **kwargs: Any) -> tuple[FlashMLASchedMeta | Tensor, Tensor | None]:
    """An empty schedule and None. With the keyword `cache_seqlens`, as SGLang calls it, the tensors of `get_mla_decoding_metadata`."""
    return (FlashMLASchedMeta(), None) if cache_seqlens is None else get_mla_decoding_metadata(cache_seqlens)


def get_mla_decoding_metadata(seqlens_k: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Two unwritten tensors in place of the schedule and the split counts, for callers that slice and copy them. Nothing is launched."""
    require_tensors(seqlens_k=seqlens_k)
    return seqlens_k.new_empty(_SCHEDULE_SHAPE, dtype=torch.int32), seqlens_k.new_empty(seqlens_k.shape[0] + 1, dtype=torch.int32)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    *,
    out: Tensor | None = None,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """Sparse decode of `q [batch, s_q, heads, dim]` over DeepSeek V3.2, V4 or V4.1 caches. `indices [batch, s_q, k]` are slots.

    Returns the output `[batch, s_q, heads, 512]` and the lse `[batch, heads, s_q]`, which is +inf for a token with no rows.
    `block_table`, `cache_seqlens` and the schedule's contents are not used. Rows of 528 bytes are V4.1's, with the scales after each
    row, unless `kv_format` is "V32_NO_ROPE".
    """
    if indices is None:
        raise ValueError("indices must be given: dense decoding is not supported")
    if causal:
        raise ValueError("causal must be False with indices, got True")
    if is_fp8_kvcache is not None and not is_fp8_kvcache:
        raise ValueError("is_fp8_kvcache must be True or None with indices, got False")
    for name, descale in (("descale_q", descale_q), ("descale_k", descale_k)):
        if descale is not None:
            raise ValueError(f"{name} must be None: it belongs to dense FP8 decoding, which is not supported")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None) or (extra_k_cache is None and extra_topk_length is not None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together, and extra_topk_length only with them")
    if heads_per_group:
        raise ValueError(f"heads_per_group must be 0: queries with several tokens packed into one are not supported, got {heads_per_group}")
    _refuse_positional_out("enable_batch_invariant", enable_batch_invariant)
    checks.integer("head_dim_v", head_dim_v, 512, 512)
    checks.tensor("q", q, checks.HALVES, ("batch", "s_q", "heads", "dim"))

    layout = kv_format, use_legacy, isinstance(tile_scheduler_metadata, Tensor)
    sources = [_decode_source(q, _paged_cache("k_cache", k_cache, q, *layout), indices=indices, topk_length=topk_length)]
    if extra_k_cache is not None:
        extra = _paged_cache("extra_k_cache", extra_k_cache, q, *layout)
        sources.append(_decode_source(q, extra, extra_indices_in_kvcache=extra_indices_in_kvcache, extra_topk_length=extra_topk_length))
    batch, per_request, heads, _ = q.shape
    if out is None:
        out = q.new_empty(batch, per_request, heads, head_dim_v)
    else:
        _check_decode_out(out, q, head_dim_v)
    lse = q.new_empty(batch * per_request, heads, dtype=torch.float32)
    sparse_attention(
        q.flatten(0, 1),
        *sources,
        scale=softmax_scale,
        sink=attn_sink,
        batch_invariant=enable_batch_invariant,
        out=out.flatten(0, 1),
        out_lse=lse,
    )
    return out, _empty_as_infinite(lse).view(batch, per_request, heads).transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Sparse prefill of `q [s_q, heads, dim]` over `kv [s_kv, 1, dim]` with `indices [s_q, 1, k]`.

    Returns the output, the largest scaled score and the lse. For a token with no rows the last two are -inf and +inf. Both are in
    base 2 with `return_log2_lse=True`, and None with `return_log2_lse=False`. `use_legacy` has no effect.
    """
    _refuse_positional_out("use_legacy", use_legacy)
    checks.tensor("q", q, checks.HALVES, ("s_q", "heads", "dim"))
    checks.tensor("kv", kv, (q.dtype,), ("s_kv", 1, q.shape[2]), q.device)
    checks.tensor("indices", indices, (torch.int32,), (q.shape[0], 1, "k"), q.device)
    checks.per_row("topk_length", topk_length, q.shape[0], q.device)
    source = Selected(KVCache(kv[None], value_dim=d_v), indices[:, 0], counts=topk_length)
    if return_log2_lse is False:
        return sparse_attention(q, source, scale=sm_scale, sink=attn_sink, out=out), None, None
    statistics = q.new_empty(2, q.shape[0], q.shape[1], dtype=torch.float32)  # in one tensor, so that one launch changes their base
    max_logits, lse = statistics[0], statistics[1]
    out = sparse_attention(q, source, scale=sm_scale, sink=attn_sink, out=out, out_lse=lse, out_max=max_logits)
    if return_log2_lse:
        statistics.mul_(math.log2(math.e))
    return out, max_logits, _empty_as_infinite(lse)


def _refuse_positional_out(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        raise TypeError(f"out must be given by keyword: its place in vLLM's FlashMLA is that of {name} here, which got a tensor")


def _paged_cache(name: str, rows: Tensor, q: Tensor, kv_format: str | None, use_legacy: bool, tensor_schedule: bool) -> KVCache:
    """Find a cache's format. Three layouts have rows of 528 bytes and two have 288, so the rest of the call must tell which it is."""
    checks.tensor(name, rows, BYTES, ("pages", "page_size", 1, "bytes"), q.device)
    row_bytes = int(rows.shape[3])
    if row_bytes not in _FORMATS:
        accepted = "656 bytes (DeepSeek V3.2), 584 (V4), 528 (V4.1, or V3.2 without RoPE) or 288 (V4.1 in FP4)"
        raise ValueError(f"{name} must have rows of {accepted}, got {row_bytes}")
    if row_bytes in (528, 288) and kv_format != "V32_NO_ROPE":
        if use_legacy or kv_format in ("V41", "V41_FP4"):
            raise ValueError(
                f"{name} has rows of {row_bytes} bytes, and use_legacy={use_legacy} with kv_format={kv_format!r} means a V4.1 cache whose "
                "scales follow each page, which is not supported; scales that follow each row take use_legacy=False and kv_format=None"
            )
        if tensor_schedule:
            raise ValueError(
                f"{name} has rows of {row_bytes} bytes, whose layout a tensor as tile_scheduler_metadata leaves ambiguous: "
                "pass kv_format='V32_NO_ROPE', or for V4.1 the FlashMLASchedMeta of get_mla_metadata()"
            )
    checks.choice("kv_format", kv_format, _FORMATS[row_bytes])
    return KVCache(rows, format=_FORMATS[row_bytes][kv_format])


def _decode_source(q: Tensor, cache: KVCache, **named: Any) -> Selected:
    """`named` is the indices and their lengths, under the caller's names for them."""
    (indices_name, indices), (lengths_name, lengths) = named.items()
    batch, per_request = q.shape[:2]
    checks.tensor(indices_name, indices, (torch.int32,), (batch, per_request, "k"), q.device)
    checks.per_row(lengths_name, lengths, batch, q.device)
    counts = None if lengths is None else lengths[:, None].expand(batch, per_request).flatten()
    return Selected(cache, indices.flatten(0, 1), counts=counts)


def _check_decode_out(out: Tensor, q: Tensor, value_dim: int) -> None:
    """The first two dimensions must flatten into a view, or the result would go to a copy."""
    batch, per_request, heads, _ = q.shape
    checks.tensor("out", out, (q.dtype,), (batch, per_request, heads, value_dim), q.device)
    if batch > 1 and per_request > 1 and out.stride(0) != per_request * out.stride(1):
        raise ValueError(f"out must have one stride from token to token, across its first two dimensions, got strides {out.stride()}")


def _empty_as_infinite(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
