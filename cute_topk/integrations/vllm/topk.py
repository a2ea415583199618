"""The top-k of scores that vLLM has computed itself, for every model that goes through `SparseIndexerTopk` or Qwen's `_topk`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import indexer_topk
from ...signatures import TopK
from . import PLUGIN

stage = PLUGIN.topk

MODULE = "vllm.model_executor.layers.indexer_topk"
DEFAULT_BACKENDS = ("auto", "cooperative", "persistent", "per_row")  # callers rely on more of the others, such as DeepSelect's order
LARGEST_K = 4096  # one signature serves every k up to this


def serves(backend: str, k: int) -> bool:
    return backend in DEFAULT_BACKENDS and 1 <= k <= LARGEST_K and stage.runs_here()


def row_lengths(seq_lens: Tensor, rows: int, next_n: int) -> tuple[Tensor, int]:
    """`lens` and `next_n` for a decode step's `seq_lens`, which has an entry for each row or one for each request."""
    lens = seq_lens.reshape(-1)
    return (lens, 1) if len(lens) == rows else (lens[: rows // next_n], next_n)


def _order() -> Any:
    from vllm import envs

    return "index" if envs.VLLM_BATCH_INVARIANT else None


def _admit(backend: str) -> None:
    from vllm.platforms import current_platform

    has_bfloat16_scores = current_platform.is_cuda() and current_platform.is_device_capability_family(100)
    dtypes = (torch.float32, torch.bfloat16) if has_bfloat16_scores else (torch.float32,)
    obstacle = None if backend in DEFAULT_BACKENDS else f"sparse_indexer_topk_backend is {backend}"
    stage.admit(None, obstacle, lambda: [TopK(dtype=dtype, k=LARGEST_K, order=_order()) for dtype in dtypes])


@stage.builds(MODULE, "SparseIndexerTopk")
def _dispatcher_built(dispatcher: Any) -> None:
    _admit(dispatcher._backend)


@stage.builds("vllm.models.qwen4_exp.nvidia.qsa_indexer", "QSAIndexer")
@stage.builds("vllm.models.glm5next.nvidia.sparse_indexer", "SparseAttnIndexerKpool")
def _layer_built(layer: Any) -> None:
    """Qwen makes no dispatcher, and GLM-5.3 none before its first step."""
    _admit(layer.topk_backend)


@stage.builds("vllm.models.step5.nvidia.flashinfer_sparse", "Step5FlashInferSparse")
def _step5_built(layer: Any) -> None:
    _admit(layer._topk_backend)


@stage.replaces(MODULE, "SparseIndexerTopk.forward")
def _decode(
    stock: Callable[..., None],
    self: Any,
    logits: Tensor,
    seq_lens: Tensor,
    next_n: int,
    topk_indices: Tensor,
    topk_tokens: int,
    max_seq_len: int,
) -> None:
    if not serves(self._backend, topk_tokens):
        return stock(self, logits, seq_lens, next_n, topk_indices, topk_tokens, max_seq_len)
    lens, next_n = row_lengths(seq_lens, len(logits), next_n)
    indexer_topk(logits, lens, topk_tokens, next_n=next_n, order=_order(), out=topk_indices[: len(logits), :topk_tokens])


@stage.replaces(MODULE, "SparseIndexerTopk.forward_prefill")
def _prefill(
    stock: Callable[..., None],
    self: Any,
    logits: Tensor,
    row_starts: Tensor | None,
    row_ends: Tensor,
    topk_indices: Tensor,
    topk_tokens: int,
) -> None:
    if not serves(self._backend, topk_tokens):
        return stock(self, logits, row_starts, row_ends, topk_indices, topk_tokens)
    indexer_topk(logits, None, topk_tokens, starts=row_starts, ends=row_ends, order=_order(), out=topk_indices[: len(logits), :topk_tokens])


@stage.replaces("vllm.models.qwen4_exp.nvidia.ops.qsa_indexer", "_topk")
def _qwen_blocks(
    stock: Callable[..., None],
    logits: Tensor,
    visible_blocks: Tensor,
    token_topk: int,
    compress_ratio: int,
    block_indices: Tensor,
    topk_workspace: Tensor,
    topk_backend: str,
    prefill: bool,
) -> None:
    k = token_topk // compress_ratio
    if not serves(topk_backend, k):
        return stock(logits, visible_blocks, token_topk, compress_ratio, block_indices, topk_workspace, topk_backend, prefill)
    indexer_topk(logits, visible_blocks[: len(logits)], k, order=_order(), out=block_indices[: len(logits), :k])
