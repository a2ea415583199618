"""The attention of DeepSeek V3.2 and GLM-5, in place of SGLang's three Hopper kernels and ahead of their padding of heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import KVCache, Selected, sparse_attention
from ...signatures import Attention, CacheLayout
from ..plugin import first_reason
from . import PLUGIN, is_deterministic

stage = PLUGIN.attention

MODULE = "sglang.srt.layers.attention.dsa_backend"
CLASS = "DeepseekSparseAttnBackend"
KERNELS = ("fa3", "flashmla_sparse", "flashmla_kv", "flashmla_auto")
LATENT, ROPE = 512, 64

Query = Tensor | tuple[Tensor, Tensor]


@stage.builds(MODULE, CLASS)
def _built(backend: Any) -> None:
    kernels = {"--dsa-prefill-backend": backend.dsa_prefill_impl, "--dsa-decode-backend": backend.dsa_decode_impl}
    others = ", ".join(f"{option} is {kernel}" for option, kernel in kernels.items() if kernel not in KERNELS)
    packed = backend.dsa_kv_cache_store_fp8
    dtype = torch.bfloat16 if packed else backend.token_to_kv_pool.dtype
    obstacle = first_reason(
        {
            f"the backend is {type(backend).__name__}": type(backend).__name__ != CLASS,
            others: not set(KERNELS) & set(kernels.values()),
            "decode context parallelism is on": backend.attn_dcp_size > 1 or backend.dsa_shards_index_k,
            "the model selects pools of keys": backend.dsa_index_kpool > 1,
            f"its rows are not {LATENT} + {ROPE} channels": (backend.kv_lora_rank, backend.qk_rope_head_dim) != (LATENT, ROPE),
            f"the KV cache is {dtype}": dtype not in (torch.bfloat16, torch.float16),
        }
    )
    layouts = [CacheLayout(format="deepseek_v32")] if packed else []
    if not packed or backend.dsa_prefill_impl in ("flashmla_sparse", "flashmla_auto"):  # these dequantise a packed cache first
        layouts.append(CacheLayout(dim=LATENT + ROPE, value_dim=LATENT))
    backend._cute_topk_batch_invariant = is_deterministic()
    stage.admit(backend, obstacle, lambda: [Attention(dtype=dtype, heads=backend.local_num_q_heads, caches=[each]) for each in layouts])
    if others and obstacle is None:
        stage.report(others)


def _attend(backend: Any, q: Query, rows: Tensor, slots: Tensor, counts: Tensor | None, live: int, **options: Any) -> Tensor:
    """`rows` is the cache, `[slots, 1, channels or bytes]`. Tokens from `live` on only pad the batch, and get zeros."""
    first = q[0] if isinstance(q, tuple) else q
    out = first.new_empty(*first.shape[:2], LATENT)
    live = min(live, len(out))
    if live < len(out):
        out[live:] = 0
    cache = KVCache(rows[None], format="deepseek_v32") if rows.element_size() == 1 else KVCache(rows[None], value_dim=LATENT)
    source = Selected(cache, slots[:live], counts=None if counts is None else counts[:live])
    q = (q[0][:live], q[1][:live]) if isinstance(q, tuple) else q[:live]
    sparse_attention(q, source, batch_invariant=backend._cute_topk_batch_invariant, out=out[:live], **options)
    return out


@stage.replaces(MODULE, f"{CLASS}._forward_fa3")
def _fa3(
    stock: Callable[..., Tensor],
    self: Any,
    q_rope: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    q_nope: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    sm_scale: float,
    logit_cap: float,
    page_size: int,
) -> Tensor:
    """Each token is a sequence of its own, and its selection a table of pages of one row."""
    if not stage.serves(self):
        sequences = cache_seqlens, cu_seqlens_q, cu_seqlens_k, max_seqlen_q
        return stock(self, q_rope, kv_cache, v_head_dim, q_nope, page_table, *sequences, sm_scale, logit_cap, page_size)
    return _attend(self, (q_nope, q_rope), kv_cache, page_table, cache_seqlens, len(cache_seqlens), scale=sm_scale, softcap=logit_cap)


@stage.replaces(MODULE, f"{CLASS}._forward_flashmla_sparse")
def _flashmla_sparse(
    stock: Callable[..., Tensor],
    self: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    allow_small_heads: bool = False,
) -> Tensor:
    if not stage.serves(self):
        return stock(self, q_all, kv_cache, v_head_dim, page_table_1, sm_scale, topk_length, attn_sink, allow_small_heads)
    counts = topk_length if topk_length is not None and len(topk_length) == len(q_all) else None  # -1 marks the same entries
    return _attend(self, q_all, kv_cache, page_table_1, counts, len(q_all), scale=sm_scale, sink=attn_sink)


@stage.replaces(MODULE, f"{CLASS}._flashmla_kv_q")
def _unjoined_query(stock: Callable[..., Tensor], self: Any, q_nope: Tensor, q_rope: Tensor) -> Query:
    """The result goes to `_forward_flashmla_kv` and nowhere else."""
    return (q_nope, q_rope) if stage.serves(self) else stock(self, q_nope, q_rope)


@stage.replaces(MODULE, f"{CLASS}._forward_flashmla_kv")
def _flashmla_kv(
    stock: Callable[..., Any],
    self: Any,
    q_all: Query,
    kv_cache: Tensor,
    v_head_dim: int,
    sm_scale: float,
    layer: Any,
    metadata: Any,
    page_table_1: Tensor,
    forward_batch: Any,
    dcp_partial: bool = False,
) -> Any:
    if not stage.serves(self):
        return stock(self, q_all, kv_cache, v_head_dim, sm_scale, layer, metadata, page_table_1, forward_batch, dcp_partial)
    rows = kv_cache.view(-1, 1, self.kv_cache_dim)
    return _attend(self, q_all, rows, page_table_1, None, len(metadata.dsa_cache_seqlens_int32), scale=sm_scale).unsqueeze(1)
