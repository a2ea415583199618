"""TensorRT-LLM's indexer top-k. Each function fills the first k columns of `indices`, with -1 where a row runs out."""

import torch
from torch import Tensor

from ..ops import checks
from ..ops.topk import indexer_topk
from ..ops.warmup import warmup

__all__ = ["cute_dsl_indexer_topk_decode", "indexer_topk_decode", "indexer_topk_prefill", "warmup_cute_dsl_indexer_topk"]


def cute_dsl_indexer_topk_decode(logits: Tensor, seq_lens: Tensor, indices: Tensor, top_k: int, next_n: int) -> None:
    """Row r selects among its first `seq_lens[r // next_n] - next_n + r % next_n + 1` scores."""
    indexer_topk(logits, seq_lens, top_k, next_n=next_n, out=_first_columns(indices, top_k, "top_k"))


def indexer_topk_decode(logits: Tensor, seq_lens: Tensor, indices: Tensor, next_n: int, index_topk: int = 2048) -> None:
    """`cute_dsl_indexer_topk_decode` with its last two arguments swapped."""
    indexer_topk(logits, seq_lens, index_topk, next_n=next_n, out=_first_columns(indices, index_topk, "index_topk"))


def indexer_topk_prefill(logits: Tensor, row_starts: Tensor, row_ends: Tensor, indices: Tensor, index_topk: int = 2048) -> None:
    """Row r selects among the columns `[row_starts[r], row_ends[r])`. Positions count from the row's start."""
    indexer_topk(logits, None, index_topk, starts=row_starts, ends=row_ends, out=_first_columns(indices, index_topk, "index_topk"))


def warmup_cute_dsl_indexer_topk(dtype: torch.dtype, top_k: int) -> None:
    """Compile and load what the three functions above need, for any batch size, width and `next_n`."""
    warmup(dtype=dtype, k=top_k)


def _first_columns(indices: Tensor, k: int, name: str) -> Tensor:
    if not isinstance(indices, Tensor):
        raise TypeError(f"indices must be a torch.Tensor, got {type(indices).__name__}")
    if indices.ndim != 2:
        raise ValueError(f"indices must have shape [rows, {name} or more], got {list(indices.shape)}")
    if type(k) is not int:
        k = checks.integer(name, k, 1)
    columns = indices.shape[1]
    if columns < k:
        raise ValueError(f"indices must have at least {name}={k} columns, got {columns}")
    return indices if columns == k else indices[:, :k]
