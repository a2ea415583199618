"""Builds SGLang's own pools, indexers and attention backends with small sizes, and the metadata of a step. For the engine's process.

All are built on the CPU. A test puts its own caches, on any device, into the pools' lists of buffers.
"""

import contextlib
from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend, DSAMetadata
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from .problems import E4M3, HEADS, INDEX_HEADS, K, ints

SLOTS = 512
MODEL = {"index_topk": K, "index_n_heads": INDEX_HEADS, "index_head_dim": 128, "qk_rope_head_dim": 64, "hidden_size": 64, "q_lora_rank": 64}


@contextlib.contextmanager
def serving(**arguments):
    """SGLang's default arguments, but for those given. This is the only rank."""
    defaults = {"device": "cpu", "dsa_prefill_backend": "flashmla_sparse", "dsa_decode_backend": "fa3"}
    ranks = dict.fromkeys(("tp_rank", "attn_tp_rank", "attn_dcp_rank"), 0)
    with get_context().override_server_args(**defaults | arguments), get_parallel().override(**ranks):
        yield


def stepping(backend):
    return forward_context(ForwardContext(attn_backend=backend))


def runner(pool, config, **sizes):
    """What a backend reads of the model runner."""
    return SimpleNamespace(
        device="cpu",
        dtype=torch.bfloat16,
        kv_cache_dtype=pool.dtype,
        page_size=pool.page_size,
        model_config=SimpleNamespace(hf_config=config, hf_text_config=config, num_attention_heads=HEADS, **sizes),
        token_to_kv_pool=pool,
        req_to_token_pool=SimpleNamespace(req_to_token=torch.zeros(8, 1024, dtype=torch.int32), row_width=1024),
        hisparse_coordinator=None,
        max_running_requests=8,
        runner_ids=None,
        is_draft_worker=False,
        spec_algorithm=SpeculativeAlgorithm.NONE,
    )


def v32_backend(row_bytes=1152, kind=DeepseekSparseAttnBackend):
    dtype, width = (torch.bfloat16, 576) if row_bytes == 1152 else (E4M3, row_bytes)
    pool = DSATokenToKVPool(SLOTS, 64, 512, dtype, 64, 1, "cpu", 128, enable_memory_saver=False, kv_cache_dim=width)
    config = SimpleNamespace(architectures=["DeepseekV32ForCausalLM"], **MODEL)
    return kind(runner(pool, config, qk_nope_head_dim=128, kv_lora_rank=512, qk_rope_head_dim=64))


def v32_indexer(kind=Indexer, **config):
    sizes = {"hidden_size": 64, "index_n_heads": INDEX_HEADS, "index_head_dim": 128, "rope_head_dim": 0, "index_topk": K, "q_lora_rank": 64}
    return kind(**sizes, max_position_embeddings=1024, rope_theta=1e4, layer_id=0, scale_fmt="ue8m0", config=SimpleNamespace(**config))


def v4_backend(kind=DeepseekV4AttnBackend, layout="v4", pool=None):
    """Layers 0, 1 and 2 have the ratios 0, 4 and 128."""
    pool = pool or DeepSeekV4TokenToKVPool(
        max_num_reqs=8,
        swa_size=SLOTS,
        c4_size=SLOTS,
        c128_size=64,
        c4_state_pool_size=64,
        c128_state_pool_size=128,
        page_size=256,
        swa_page_size=256,
        dtype=E4M3,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=3,
        device="cpu",
        enable_memory_saver=False,
        compression_ratios=[0, 4, 128],
        kv_layout=layout,
    )
    return kind(runner(pool, SimpleNamespace(**MODEL), head_dim=512, v_head_dim=512))


def v4_indexer():
    return C4Indexer(SimpleNamespace(**MODEL, rms_norm_eps=1e-6), 1, None)


def forward_batch(batch, mode, device):
    return SimpleNamespace(
        forward_mode=ForwardMode[mode],
        batch_size=len(batch.new),
        seq_lens_cpu=torch.tensor(batch.lengths),
        extend_seq_lens_cpu=batch.new,
        extend_seq_lens=ints(batch.new, device),
        extend_start_loc=ints(batch.starts[:-1], device),
        attn_cp_metadata=None,
        tbo_parent_token_range=None,
        _original_forward_mode=None,
    )


def v32_metadata(batch, pages, mode, device):
    """A prefill has a table row for each request, and any other step one for each token."""
    seen = ints(batch.seen, device)
    return DSAMetadata(
        page_size=64,
        cache_seqlens_int32=ints(batch.lengths, device),
        max_seq_len_q=max(batch.new),
        max_seq_len_k=max(batch.lengths),
        cu_seqlens_q=ints(batch.starts, device),
        cu_seqlens_k=None,
        page_table_1=None,
        real_page_table=(pages.table if mode == "EXTEND" else pages.table[batch.requests]).to(device),
        dsa_cache_seqlens_int32=seen.clamp(max=K),
        dsa_cu_seqlens_q=ints(range(len(batch) + 1), device),
        dsa_cu_seqlens_k=None,
        dsa_extend_seq_lens_list=batch.new,
        dsa_seqlens_expanded=seen,
        topk_v2_plan=seen.new_zeros(len(batch) + 1, 2),
        indexer_seq_lens_cpu=torch.tensor(batch.lengths),
        token_to_batch_idx=ints(batch.requests, device) if mode == "EXTEND" else None,
    )
