"""FlashMLA's sparse decode and prefill, with the signatures of sgl-flash-mla 1.0.0. Any head count works, unpadded."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..ops import checks
from ..ops.attention import sparse_attention
from ..ops.caches import BYTES
from ..sources import KVCache, Selected

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_FORMATS = {656: ("deepseek_v32", "V32"), 584: ("deepseek_v4", "V4")}  # by a row's bytes: this package's name, and FlashMLA's


class FlashMLASchedMeta:
    """Stands in for FlashMLA's schedule. Nothing is scheduled ahead here, so one instance serves any shapes and lengths."""


class _NoMaxLogits:
    """Fills the place of `max_logits`, so that a caller who discards it is served and one who uses it is told."""

    def __repr__(self) -> str:
        return "max_logits is not supported: the kernels give only the output and the lse"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(repr(self))

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(repr(cls()))


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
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
) -> tuple[Tensor, Tensor]:
    """Sparse decode of `q [batch, s_q, heads, dim]` over DeepSeek V3.2 or V4 caches. `indices [batch, s_q, k]` are slots.

    Returns the output `[batch, s_q, heads, 512]` and the lse `[batch, heads, s_q]`, which is +inf for a token with no rows.
    `block_table`, `cache_seqlens`, the schedule and `use_legacy` are not needed.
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
    checks.integer("head_dim_v", head_dim_v, 512, 512)
    checks.tensor("q", q, checks.HALVES, ("batch", "s_q", "heads", "dim"))

    sources = [_decode_source(q, kv_format, k_cache=k_cache, indices=indices, topk_length=topk_length)]
    if extra_k_cache is not None:
        extra = {
            "extra_k_cache": extra_k_cache,
            "extra_indices_in_kvcache": extra_indices_in_kvcache,
            "extra_topk_length": extra_topk_length,
        }
        sources.append(_decode_source(q, kv_format, **extra))
    batch, per_request, heads, _ = q.shape
    lse = q.new_empty(batch * per_request, heads, dtype=torch.float32)
    out = sparse_attention(
        q.flatten(0, 1), *sources, scale=softmax_scale, sink=attn_sink, batch_invariant=enable_batch_invariant, out_lse=lse
    )
    return out.view(batch, per_request, heads, head_dim_v), _empty_as_infinite(lse).view(batch, per_request, heads).transpose(1, 2)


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
) -> tuple[Tensor, object, Tensor | None]:
    """Sparse prefill of `q [s_q, heads, dim]` over `kv [s_kv, 1, dim]` with `indices [s_q, 1, k]`.

    Returns the output, a placeholder for `max_logits` that raises when it is used, and the lse. That is +inf for a token with no
    rows, and in base 2 with `return_log2_lse=True`. With `return_log2_lse=False` the last two are None.
    """
    checks.tensor("q", q, checks.HALVES, ("s_q", "heads", "dim"))
    checks.tensor("kv", kv, (q.dtype,), ("s_kv", 1, q.shape[2]), q.device)
    checks.tensor("indices", indices, (torch.int32,), (q.shape[0], 1, "k"), q.device)
    checks.per_row("topk_length", topk_length, q.shape[0], q.device)
    source = Selected(KVCache(kv[None], value_dim=d_v), indices[:, 0], counts=topk_length)
    lse = None if return_log2_lse is False else q.new_empty(q.shape[:2], dtype=torch.float32)
    out = sparse_attention(q, source, scale=sm_scale, sink=attn_sink, out_lse=lse)
    if lse is None:
        return out, None, None
    return out, _NoMaxLogits(), _empty_as_infinite(lse.mul_(math.log2(math.e)) if return_log2_lse else lse)


def _decode_source(q: Tensor, kv_format: str | None, **named: Any) -> Selected:
    """`named` is a cache, its indices and its lengths, under the caller's names for them."""
    (cache_name, cache), (indices_name, indices), (lengths_name, lengths) = named.items()
    batch, per_request = q.shape[:2]
    checks.tensor(cache_name, cache, BYTES, ("pages", "page_size", 1, "bytes"), q.device)
    if (row_bytes := cache.shape[3]) not in _FORMATS:
        raise ValueError(f"{cache_name} must have rows of 656 bytes (DeepSeek V3.2) or 584 (V4), got {row_bytes}")
    format, own_name = _FORMATS[row_bytes]
    checks.choice("kv_format", kv_format, (None, own_name))
    checks.tensor(indices_name, indices, (torch.int32,), (batch, per_request, "k"), q.device)
    checks.per_row(lengths_name, lengths, batch, q.device)
    counts = None if lengths is None else lengths[:, None].expand(batch, per_request).flatten()
    return Selected(KVCache(cache, format=format), indices.flatten(0, 1), counts=counts)


def _empty_as_infinite(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
