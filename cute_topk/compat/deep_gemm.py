"""DeepGEMM's indexer logits on FP8 inputs. Any head count, page size and `next_n` works, on every supported GPU.

Each function returns float32 logits whose rows lie a multiple of 1024 bytes apart, as DeepGEMM's do: the engines' top-k kernels count
on it. Columns outside a row's keys are left unwritten, or are -inf with `clean_logits`, which costs a fill beforehand.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..kernels.formats import INDEX_FORMAT
from ..ops import checks
from ..ops.caches import BYTES
from ..ops.index_cache import E4M3
from ..ops.indexer import indexer_logits, logits_by_key
from ..sources import IndexCache, split_pair
from ._arguments import require_tensors, size

__all__ = ["fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits", "fp8_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata"]

_ROW_ALIGNMENT = 256  # in logits


def get_paged_mqa_logits_metadata(context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None) -> Tensor:
    """An unwritten tensor with the shape of DeepGEMM's schedule, for callers that keep and copy one. Nothing is launched."""
    require_tensors(context_lens=context_lens)
    return context_lens.new_empty((size("num_sms", num_sms) + 1, 2), dtype=torch.int32)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = False,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Score `q [rows, heads, dim]` against each row's range of `kv`, a pair of keys `[n, dim]` and their scales `[n]`.

    With `max_seqlen_k=0` the result is `[rows, n]`, and key j is in column j. Otherwise it is `[rows, max_seqlen_k]`, and each row's
    first key is in column 0.
    """
    checks.tensor("q", q, (E4M3,), ("rows", "heads", "dim"))
    keys, scales = split_pair(kv)
    if scales is None:
        raise TypeError(f"kv must be a pair of tensors, the keys and their scales, got {type(kv).__name__}")
    checks.tensor("kv[0]", keys, (E4M3,), ("n", q.shape[2]), q.device)
    checks.tensor("kv[1]", scales, (torch.float32,), (keys.shape[0],), q.device)
    require_tensors(weights=weights, cu_seq_len_k_start=cu_seq_len_k_start, cu_seq_len_k_end=cu_seq_len_k_end)
    cache = IndexCache(keys[None, :, None], scales[None])
    if size("max_seqlen_k", max_seqlen_k) == 0:
        return logits_by_key(q, weights, cache, cu_seq_len_k_start, cu_seq_len_k_end, _new_logits(q, keys.shape[0], clean_logits))
    out = _new_logits(q, max_seqlen_k, clean_logits)
    return indexer_logits(q, weights, cache, None, starts=cu_seq_len_k_start, ends=cu_seq_len_k_end, out=out)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Score `q [batch, next_n, heads, 128]` against the pages of `kv_cache`, into `[batch * next_n, max_context_len]`.

    `context_lens [batch, next_n]` has each row's own length. As `[batch]` it has that of each request's last row. `schedule_meta` is
    not used, and neither is `indices`, which only tells DeepGEMM that some rows of the table are equal.
    """
    checks.tensor("q", q, (E4M3,), ("batch", "next_n", "heads", INDEX_FORMAT.dim))
    batch, next_n = q.shape[:2]
    checks.tensor("kv_cache", kv_cache, BYTES, ("pages", "page_size", 1, INDEX_FORMAT.row_bytes), q.device)
    checks.tensor("block_table", block_table, (torch.int32,), (batch, "pages"), q.device)
    require_tensors(weights=weights, context_lens=context_lens)
    q = q.flatten(0, 1)
    out = _new_logits(q, size("max_context_len", max_context_len), clean_logits)
    return indexer_logits(q, weights, IndexCache(kv_cache), context_lens, next_n=next_n, page_table=block_table, out=out)


def fp8_fp4_mqa_logits(
    q: Tensor | tuple[Tensor, None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype | Tensor | None = torch.float32,
    schedule_meta: Tensor | None = None,
    *,
    clean_logits: bool = False,
) -> Tensor:
    """`fp8_mqa_logits`, with a `q` that may come as `(q, None)`. `schedule_meta` is not used."""
    q = _unscaled(q)
    _check_logits_dtype(logits_dtype)
    return fp8_mqa_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k)


def fp8_fp4_paged_mqa_logits(
    q: Tensor | tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int | None = None,
    logits_dtype: torch.dtype | Tensor | None = torch.float32,
    indices: Tensor | None = None,
    *,
    clean_logits: bool = False,
    max_model_len: int | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits`, with a `q` that may come as `(q, None)`. `max_model_len` is vLLM's name for `max_context_len`."""
    q = _unscaled(q)
    _check_logits_dtype(logits_dtype)
    width = max_model_len if max_context_len is None else max_context_len
    if width is None or (max_context_len is not None and max_model_len is not None):
        raise TypeError(f"one of max_context_len and max_model_len must be given, got {'neither' if width is None else 'both'}")
    return fp8_paged_mqa_logits(q, kv_cache, weights, context_lens, block_table, schedule_meta, width, clean_logits, indices)


def _unscaled(q: Any) -> Tensor:
    values, scales = split_pair(q)
    if scales is not None:
        raise ValueError("q must be FP8 with its scales folded into weights, so q[1] must be None: MXFP4 and MXFP8 are not supported")
    return values


def _check_logits_dtype(logits_dtype: Any) -> None:
    """sgl-deep-gemm has no `logits_dtype`, and in its place the optional tensor that follows here. That one is not used."""
    if logits_dtype is not None and not isinstance(logits_dtype, Tensor):
        checks.dtype("logits_dtype", logits_dtype, (torch.float32,))


def _new_logits(q: Tensor, width: int, clean: bool) -> Tensor:
    shape = q.shape[0], (width + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    padded = q.new_empty(shape, dtype=torch.float32)
    if checks.flag("clean_logits", clean):
        padded.fill_(-math.inf)
    return padded[:, :width]
