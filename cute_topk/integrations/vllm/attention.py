"""The attention of DeepSeek V3.2 and GLM-5, ahead of vLLM's joining and padding of q and its conversion of positions to slots.

Layers that share a selection also share that conversion, which the first of them makes. So the plugin serves all of a model's
layers or none, and never hands a single call back.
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

BACKENDS = ("FlashAttnMLASparseImpl", "FlashMLASparseImpl")  # by name, since importing the first loads FlashAttention
PLAIN_DTYPES = ("auto", "bfloat16", "float16")
PACKED_DTYPE = "fp8_ds_mla"
LATENT, ROPE = 512, 64


@stage.builds("vllm.models.deepseek_v32.attention", "DeepseekV32Attention")
def _built(layer: Any) -> None:
    from vllm.config import get_current_vllm_config

    config, backend = get_current_vllm_config(), layer.impl
    obstacle = first_reason(
        {
            f"the backend is {type(backend).__name__}": type(backend).__name__ not in BACKENDS,
            "context parallelism is on": layer.use_pcp or backend.dcp_world_size > 1,
            "HiSparse keeps the cache on the host": config.attention_config.hisparse_config is not None,
            "the layers' caches differ in type": config.cache_config.kv_cache_dtype_skip_layers,
            f"the KV cache is {backend.kv_cache_dtype}": backend.kv_cache_dtype not in (*PLAIN_DTYPES, PACKED_DTYPE),
            f"its rows are not {LATENT} + {ROPE} channels": (layer.kv_lora_rank, layer.qk_rope_head_dim) != (LATENT, ROPE),
        }
    )
    packed = backend.kv_cache_dtype == PACKED_DTYPE
    layout = CacheLayout(format="deepseek_v32") if packed else CacheLayout(dim=LATENT + ROPE, value_dim=LATENT)
    head_counts = {backend.num_heads}
    if layer.use_shardq:  # in a long prefill, a rank takes all the heads of some of the tokens
        head_counts.add(backend.num_heads * config.parallel_config.tensor_parallel_size)
    stage.admit(
        backend, obstacle, lambda: [Attention(dtype=config.model_config.dtype, heads=each, caches=[layout]) for each in head_counts]
    )


@stage.replaces("vllm.model_executor.layers.attention.sparse_mla_attention", "SparseMLACommonImpl.forward_mqa")
@stage.replaces("vllm.v1.attention.backends.mla.flashmla_sparse", "FlashMLASparseImpl.forward_mqa")
def _attend(
    stock: Callable[..., Any], self: Any, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
) -> tuple[Tensor, Tensor | None]:
    if not stage.serves(self):
        return stock(self, q, kv_c_and_k_pe_cache, attn_metadata, layer)
    from vllm import envs

    tokens = len(q[0] if isinstance(q, tuple) else q)
    positions = self.topk_indices_buffer[attn_metadata.topk_start : attn_metadata.topk_start + tokens]
    pages = kv_c_and_k_pe_cache.unsqueeze(2)
    packed = self.kv_cache_dtype == PACKED_DTYPE
    cache = KVCache(pages.view(torch.uint8), format="deepseek_v32") if packed else KVCache(pages, value_dim=LATENT)
    source = Selected(cache, positions, page_table=attn_metadata.block_table, requests=attn_metadata.req_id_per_token[:tokens])
    out = _reserved_output(self)[:tokens] if packed and not self.fp8_use_mixed_batch and tokens > attn_metadata.num_decode_tokens else None
    return sparse_attention(q, source, scale=self.scale, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT), out=out), None


def _reserved_output(backend: Any) -> Tensor:
    """Where vLLM puts the result of such a prefill. It has set no other memory aside for it."""
    from vllm.v1.worker.workspace import current_workspace_manager

    return current_workspace_manager().get_simultaneous(*backend.workspace_specs)[-1]
