"""TensorRT-LLM's indexer top-k. Each function fills the first k columns of `indices`, with -1 where a row runs out."""

import torch
from torch import Tensor

from ..ops.topk import indexer_topk
from ..ops.warmup import warmup
from ._arguments import require_tensors, size

__all__ = ["cute_dsl_indexer_topk_decode", "indexer_topk_decode", "indexer_topk_prefill", "warmup_cute_dsl_indexer_topk"]


def cute_dsl_indexer_topk_decode(
    logits: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    top_k: int,
    next_n: int,
    *,
    wide_fp32_rows: bool = False,
    split_long_rows: bool = False,
) -> None:
    """Row r selects among its first `seq_lens[r // next_n] - next_n + r % next_n + 1` scores. The tuning hints are not used."""
    indexer_topk(logits, seq_lens, top_k, next_n=next_n, out=_first_columns(indices, top_k, "top_k"))


def indexer_topk_decode(
    logits: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    next_n: int,
    index_topk: int = 2048,
    compress_ratio: int = 1,
    radix_aux_indices: Tensor | None = None,
    radix_aux_logits: Tensor | None = None,
    *,
    row_kv_lens: Tensor | None = None,
    pre_idx: Tensor | None = None,
    heuristic_scratch: Tensor | None = None,
) -> None:
    """Row r selects among its first `(seq_lens[r // next_n] - next_n + r % next_n + 1) // compress_ratio` scores.

    With `row_kv_lens` it has `row_kv_lens[r] // compress_ratio` instead. The scratch tensors and the hint `pre_idx` are not used.
    """
    if row_kv_lens is not None:
        seq_lens, next_n = row_kv_lens, 1
    out = _first_columns(indices, index_topk, "index_topk")
    indexer_topk(logits, seq_lens, index_topk, next_n=next_n, compress_ratio=compress_ratio, out=out)


def indexer_topk_prefill(logits: Tensor, row_starts: Tensor, row_ends: Tensor, indices: Tensor, index_topk: int = 2048) -> None:
    """Row r selects among the columns `[row_starts[r], row_ends[r])`. Positions count from the row's start."""
    indexer_topk(logits, None, index_topk, starts=row_starts, ends=row_ends, out=_first_columns(indices, index_topk, "index_topk"))


def warmup_cute_dsl_indexer_topk(dtype: torch.dtype, top_k: int) -> None:
    """Compile and load what the three functions above need, for any batch size, width and `next_n`."""
    warmup(dtype=dtype, k=top_k)


def _first_columns(indices: Tensor, k: int, name: str) -> Tensor:
    require_tensors(indices=indices)
    if indices.ndim != 2:
        raise ValueError(f"indices must have shape [rows, {name} or more], got {list(indices.shape)}")
    k = size(name, k, 1)
    columns = indices.shape[1]
    if columns < k:
        raise ValueError(f"indices must have at least {name}={k} columns, got {columns}")
    return indices if columns == k else indices[:, :k]
