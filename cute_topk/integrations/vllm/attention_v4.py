"""The attention of DeepSeek V4: one softmax over a sliding window and, in most layers, a selection of compressed keys.

Both caches are read in place, so a prefill neither gathers nor dequantises them. vLLM's kernel for q's norm and RoPE pads the heads;
only the real ones are read and written here, and vLLM drops the others afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import KVCache, Selected, sparse_attention
from ...signatures import Attention, CacheLayout
from ..plugin import first_reason
from . import PLUGIN

stage = PLUGIN.attention

MODULE = "vllm.models.deepseek_v4.nvidia.flashmla"
CLASS = "DeepseekV4FlashMLAAttention"
FORMAT = "deepseek_v4"
INDEXED_RATIO = 4  # a layer of this ratio has an indexer; one of ratio 128 attends to all its compressed keys


@stage.builds("vllm.models.deepseek_v4.attention", "DeepseekV4Attention")
def _built(layer: Any) -> None:
    from vllm.config import get_current_vllm_config

    config = get_current_vllm_config()
    parallel = config.parallel_config
    obstacle = first_reason(
        {
            f"the backend is {type(layer).__name__}": (type(layer).__module__, type(layer).__name__) != (MODULE, CLASS),
            "context parallelism is on": parallel.prefill_context_parallel_size > 1 or parallel.decode_context_parallel_size > 1,
            f"the KV cache is {layer.kv_cache_dtype}": layer.kv_cache_dtype != "fp8_ds_mla",
        }
    )
    caches = [CacheLayout(format=FORMAT)] * (2 if layer.compress_ratio > 1 else 1)
    stage.admit(layer, obstacle, lambda: [Attention(dtype=config.model_config.dtype, heads=layer.n_local_heads, caches=caches)])


@stage.replaces(MODULE, f"{CLASS}._forward_decode")
def _decode(
    stock: Callable[..., None],
    self: Any,
    q: Tensor,
    kv_cache: Tensor,
    swa_metadata: Any,
    attn_metadata: Any,
    swa_only: bool,
    output: Tensor,
) -> None:
    if not stage.serves(self):
        return stock(self, q, kv_cache, swa_metadata, attn_metadata, swa_only, output)
    tokens = swa_metadata.num_decode_tokens
    sources = [_slots(self.swa_cache_layer.kv_cache, swa_metadata.decode_swa_indices, swa_metadata.decode_swa_lens)]
    if self.compress_ratio == INDEXED_RATIO:
        positions = self.topk_indices_buffer[:tokens]
        counts = swa_metadata.is_valid_token[:tokens] * positions.shape[1]  # a token that pads the batch attends to nothing
        sources.append(_positions(kv_cache, positions, counts, attn_metadata, swa_metadata.token_to_req_indices[:tokens]))
    elif not swa_only:
        sources.append(_slots(kv_cache, attn_metadata.c128a_global_decode_topk_indices, attn_metadata.c128a_decode_topk_lens))
    _attend(self, q, sources, output)


@stage.replaces(MODULE, f"{CLASS}._forward_prefill")
def _prefill(
    stock: Callable[..., None],
    self: Any,
    q: Tensor,
    positions: Tensor,
    compressed_k_cache: Tensor,
    swa_k_cache: Tensor,
    output: Tensor,
    attn_metadata: Any,
    swa_metadata: Any,
) -> None:
    """`q`, `positions` and `output` begin at the first token of a prefill, and may go on past the last."""
    if not stage.serves(self):
        return stock(self, q, positions, compressed_k_cache, swa_k_cache, output, attn_metadata, swa_metadata)
    count = swa_metadata.num_prefill_tokens
    tokens = slice(swa_metadata.num_decode_tokens, swa_metadata.num_decode_tokens + count)
    sources = [_slots(swa_k_cache, swa_metadata.prefill_swa_indices, swa_metadata.prefill_swa_lens)]
    if self.compress_ratio > 1:
        selected = self.topk_indices_buffer[tokens] if self.compress_ratio == INDEXED_RATIO else attn_metadata.c128a_prefill_topk_indices
        counts = (positions[:count] + 1) // self.compress_ratio
        sources.append(_positions(compressed_k_cache, selected, counts, attn_metadata, swa_metadata.token_to_req_indices[tokens]))
    _attend(self, q[:count], sources, output[:count])


def _cache(pages: Tensor) -> KVCache:
    return KVCache(pages.view(torch.uint8).unsqueeze(2), format=FORMAT)


def _slots(pages: Tensor, slots: Tensor, counts: Tensor) -> Selected:
    return Selected(_cache(pages), slots[:, 0], counts=counts)


def _positions(pages: Tensor, positions: Tensor, counts: Tensor, attn_metadata: Any, requests: Tensor) -> Selected:
    return Selected(_cache(pages), positions, counts=counts, page_table=attn_metadata.block_table, requests=requests)


def _attend(layer: Any, q: Tensor, sources: list[Selected], output: Tensor) -> None:
    from vllm import envs

    heads = layer.n_local_heads
    invariant = bool(envs.VLLM_BATCH_INVARIANT)
    sparse_attention(
        q[:, :heads], *sources, scale=layer.scale, sink=layer.attn_sink[:heads], batch_invariant=invariant, out=output[:, :heads]
    )
