"""vLLM's indexer operations: its four top-k kernels, and the writer of its key cache. Empty slots of a selection get -1."""

from torch import Tensor

from ..kernels.formats import INDEX_FORMAT
from ..ops import checks
from ..ops.append_index import append_index
from ..ops.topk import indexer_topk
from ..sources import IndexCache
from ._arguments import first_rows, require_tensors, size

__all__ = ["cooperative_topk", "indexer_k_quant_and_cache", "persistent_topk", "top_k_per_row_decode", "top_k_per_row_prefill"]


def persistent_topk(logits: Tensor, lengths: Tensor, output: Tensor, workspace: Tensor | None, k: int, max_seq_len: int | None) -> None:
    """Fill `output` with each row's top k.

    `lengths` has one entry per row, as `[rows]` or `[requests, next_n]`. `workspace` and `max_seq_len` are not used, whereas vLLM's
    kernel clamps the lengths to `max_seq_len`.
    """
    require_tensors(lengths=lengths, output=output)
    indexer_topk(logits, lengths, k, next_n=max(lengths.shape[1], 1) if lengths.ndim == 2 else 1, out=output)


def cooperative_topk(logits: Tensor, lengths: Tensor, output: Tensor, workspace: Tensor | None, k: int, max_seq_len: int | None) -> None:
    """The same as `persistent_topk`. vLLM's kernel of this name ignores `max_seq_len` too."""
    persistent_topk(logits, lengths, output, workspace, k, max_seq_len)


def top_k_per_row_decode(
    logits: Tensor, next_n: int, seq_lens: Tensor, raw_topk_indices: Tensor, num_rows: int, stride0: int, stride1: int, topk_tokens: int
) -> None:
    """Select for the first `num_rows` rows of `logits`, whose strides `stride0` and `stride1` must be.

    A 2-D `seq_lens` with an entry for each row gives the rows' own lengths. Otherwise it is `[requests]` or `[requests, 1]`, and row r
    has `seq_lens[r // next_n] - next_n + r % next_n + 1` scores.
    """
    require_tensors(logits=logits, seq_lens=seq_lens, raw_topk_indices=raw_topk_indices)
    logits = _stated_rows(logits, num_rows, stride0, stride1)
    next_n = size("next_n", next_n, 1)
    if seq_lens.ndim == 2 and seq_lens.numel() >= num_rows:
        next_n = max(seq_lens.shape[1], 1)
    elif seq_lens.ndim == 2 and seq_lens.shape[1] == 1:
        seq_lens = seq_lens[:, 0]
    indexer_topk(logits, first_rows(seq_lens, num_rows // next_n), topk_tokens, next_n=next_n, out=first_rows(raw_topk_indices, num_rows))


def top_k_per_row_prefill(
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Row r of the first `num_rows` selects among the columns `[cu_seqlen_ks[r], cu_seqlen_ke[r])`. Positions count from its start."""
    require_tensors(logits=logits, cu_seqlen_ks=cu_seqlen_ks, cu_seqlen_ke=cu_seqlen_ke, raw_topk_indices=raw_topk_indices)
    logits = _stated_rows(logits, num_rows, stride0, stride1)
    starts, ends = first_rows(cu_seqlen_ks, num_rows), first_rows(cu_seqlen_ke, num_rows)
    indexer_topk(logits, None, topk_tokens, starts=starts, ends=ends, out=first_rows(raw_topk_indices, num_rows))


def indexer_k_quant_and_cache(k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str) -> None:
    """Quantise `k [tokens, 128]` into the bytes `kv_cache [pages, page_size, 132]`, skipping slots out of range.

    `kv_cache_dtype="ue8m0"` rounds each scale up to a power of two. Any other string but "mxfp8" leaves it as it is.
    """
    require_tensors(k=k, kv_cache=kv_cache, slot_mapping=slot_mapping)
    if not isinstance(kv_cache_dtype, str):
        raise TypeError(f"kv_cache_dtype must be a string, got {type(kv_cache_dtype).__name__}")
    if kv_cache_dtype == "mxfp8":
        raise ValueError("kv_cache_dtype must ask for float32 scales, as 'ue8m0' does: the e8m0 bytes of 'mxfp8' are not supported")
    checks.integer("quant_block_size", quant_block_size, INDEX_FORMAT.dim, INDEX_FORMAT.dim)
    if k.ndim != 2:
        raise ValueError(f"k must have shape [tokens, {INDEX_FORMAT.dim}], got {list(k.shape)}")
    if kv_cache.ndim != 3 or kv_cache.shape[2] != INDEX_FORMAT.row_bytes:
        raise ValueError(f"kv_cache must have shape [pages, page_size, {INDEX_FORMAT.row_bytes}], got {list(kv_cache.shape)}")
    append_index(IndexCache(kv_cache.unsqueeze(2)), k, first_rows(slot_mapping, k.shape[0]), round_scale=kv_cache_dtype == "ue8m0")


def _stated_rows(logits: Tensor, num_rows: int, stride0: int, stride1: int) -> Tensor:
    """The first `num_rows` rows. vLLM's kernels go by the stated strides, so a tensor that has others is refused."""
    if logits.ndim != 2:
        raise ValueError(f"logits must have shape [rows, width], got {list(logits.shape)}")
    rows, width = logits.shape
    if size("num_rows", num_rows) > rows:
        raise ValueError(f"num_rows must be at most the {rows} rows of logits, got {num_rows}")
    if size("stride0", stride0) != logits.stride(0) and num_rows > 1 and width > 0:
        raise ValueError(f"stride0 must be logits.stride(0), {logits.stride(0)}, got {stride0}")
    if size("stride1", stride1) != logits.stride(1) and num_rows > 0 and width > 1:
        raise ValueError(f"stride1 must be logits.stride(1), {logits.stride(1)}, got {stride1}")
    return first_rows(logits, num_rows)
