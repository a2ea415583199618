"""The attention of DeepSeek V4: one softmax over a sliding window and, in most layers, a list of compressed keys.

Both caches are read in place, so a prefill neither gathers nor dequantises them. The model lays q and the result out for 64 heads;
only the real ones are read and written here, and it drops the others afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import KVCache, Selected, sparse_attention
from ...signatures import Attention, CacheLayout
from ..plugin import first_reason
from . import PLUGIN, is_deterministic

stage = PLUGIN.attention

MODULE = "sglang.srt.layers.attention.deepseek_v4_backend"
CLASS = "DeepseekV4AttnBackend"
FORMAT, ROW_BYTES = "deepseek_v4", 584


@stage.builds(MODULE, CLASS)
def _built(backend: Any) -> None:
    from sglang.srt.layers.attention.dsv4.sparse_prefill_utils import use_dsv4_q8kv8_sparse_prefill
    from sglang.srt.runtime_context import get_parallel

    layout = backend.token_to_kv_pool.get_swa_key_layout().value
    prefill = backend.dsv4_prefill_backend
    obstacle = first_reason(
        {
            f"the backend is {type(backend).__name__}": type(backend).__name__ not in (CLASS, "DeepseekV4MultiStepBackend"),
            "the model is DeepSeek V4.1": backend.is_dsv41,
            f"the KV cache's layout is {layout}": layout != "v4",
            "another prefill kernel was asked for": prefill not in ("auto", "flashmla_sparse") or use_dsv4_q8kv8_sparse_prefill(prefill),
        }
    )
    runner = backend.model_runner
    heads = runner.model_config.num_attention_heads // get_parallel().attn_tp_size
    caches = [[CacheLayout(format=FORMAT)] * count for count in (1, 2)]
    backend._cute_topk_batch_invariant = is_deterministic()
    stage.admit(backend, obstacle, lambda: [Attention(dtype=runner.dtype, heads=heads, caches=each) for each in caches])


@stage.replaces(MODULE, f"{CLASS}._use_sparse_prefill")
def _gathers_for_prefill(stock: Callable[..., bool], self: Any, forward_batch: Any, *, num_qo_tokens: int) -> bool:
    return not stage.serves(self) and stock(self, forward_batch, num_qo_tokens=num_qo_tokens)


@stage.replaces(MODULE, f"{CLASS}._forward_attention")
def _attend(
    stock: Callable[..., Any],
    self: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    forward_batch: Any,
    compress_ratio: int,
    save_kv_cache: bool = True,
    attn_sink: Any = None,
    cos_sin_cache: Tensor | None = None,
    **_: Any,
) -> Any:
    """`cos_sin_cache` asks for RoPE and a quantised result in the same kernel, which only the Mega backend does."""
    if not stage.serves(self) or cos_sin_cache is not None or (self.mtp_enabled and forward_batch.forward_mode.is_idle()):
        return stock(self, q, k, v, layer, forward_batch, compress_ratio, save_kv_cache, attn_sink, cos_sin_cache, **_)
    if save_kv_cache:
        self.store_cache(layer.layer_id, k, forward_batch)
    step, pool = self.forward_metadata.core_attn_metadata, self.token_to_kv_pool
    live = min(len(q), len(step.swa_page_indices))  # either may have been padded without the other

    def source(buffer: Tensor, page_size: int, slots: Tensor, counts: Tensor) -> Selected:
        pages = buffer.view(torch.uint8)[:, : page_size * ROW_BYTES].unflatten(1, (page_size, 1, ROW_BYTES))
        return Selected(KVCache(pages, format=FORMAT), slots[:live].flatten(1), counts=counts[:live])

    window = pool.get_swa_key_buffer_radix(layer.layer_id), pool.get_swa_key_page_size()
    sources = [source(*window, step.swa_page_indices, step.swa_topk_lengths)]
    if compress_ratio:
        compressed = pool.get_extra_key_buffer(layer.layer_id), pool.get_extra_key_page_size(layer.layer_id)
        sources.append(source(*compressed, step.sparse_page_indices(compress_ratio), step.sparse_topk_lengths(compress_ratio)))
    q = q.flatten(1, -2)
    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    if live < len(out):
        out[live:] = 0
    heads = layer.tp_q_head_num
    options: Any = {"scale": self.softmax_scale, "sink": attn_sink[:heads], "batch_invariant": self._cute_topk_batch_invariant}
    sparse_attention(q[:live, :heads], *sources, out=out[:live, :heads], **options)
    return out
