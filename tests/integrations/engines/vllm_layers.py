"""Builds vLLM's own attention layers with small sizes, and the metadata of a step from its own classes. For the engine's process."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLAMetadata
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseBackend
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadata
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from .problems import HEADS, INDEX_HEADS, K, ints, padded

BACKENDS = {"FlashAttention": FlashAttnMLASparseBackend, "FlashMLA": FlashMLASparseBackend}
MOST_TOKENS = 64
STALE = 12345  # what an earlier step left in the buffer of selections
WINDOW = 32

MODEL = {
    "hidden_size": 64,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 3,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 64,
    "index_topk": K,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": 128,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
V32 = MODEL | {"kv_lora_rank": 512, "qk_nope_head_dim": 32, "v_head_dim": 512}
V4 = MODEL | {
    "head_dim": 512,
    "o_lora_rank": 16,
    "o_groups": 2,
    "sliding_window": WINDOW,
    "layer_types": [1, 4, 128],
    "compress_rates": {4: 4, 128: 128},
    "rope_theta": 10000.0,
    "compress_rope_theta": 10000.0,
}
SETTINGS = {
    "scheduler_config.max_num_batched_tokens": MOST_TOKENS,
    "kernel_config.enable_jit_warmup": False,
    "attention_config.sparse_mla_prefill_workspace_factor": 1,
}


@contextlib.contextmanager
def building(model, device, settings):
    """vLLM's default configuration, but for `settings`, such as {"cache_config.cache_dtype": "fp8"}. This is the only rank."""
    with mock.patch.object(type(current_platform), "check_and_update_config"):  # which would prepare to serve on the CPU
        config = VllmConfig()
    sizes = SimpleNamespace(**model)
    config.model_config = SimpleNamespace(model="small", hf_config=sizes, hf_text_config=sizes, dtype=torch.bfloat16, max_model_len=1024)
    for name, value in (SETTINGS | settings).items():
        part, field = name.split(".")
        assert hasattr(getattr(config, part), field), name
        setattr(getattr(config, part), field, value)
    get_indexer_topk.cache_clear()
    reset_workspace_manager()
    init_workspace_manager(device)
    group = SimpleNamespace(rank_in_group=0, world_size=1)
    with (
        mock.patch.multiple(parallel_state, _TP=group, _DCP=group),
        mock.patch.object(torch.cuda, "Event"),
        mock.patch.object(torch, "Event"),
        mock.patch.object(type(current_platform), "num_compute_units", return_value=132),
        mock.patch.object(type(current_platform), "get_device_capability", return_value=DeviceCapability(9, 0)),
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
    ):
        yield config, torch.full((MOST_TOKENS, K), STALE, dtype=torch.int32, device=device)


def v32_layer(device, backend=FlashMLASparseBackend, heads=HEADS, **settings):
    with building(V32 | {"num_attention_heads": heads}, device, settings) as (config, buffer):
        layer = DeepseekV32Attention(config, config.model_config.hf_config, "layers.0.self_attn", buffer, backend)
    layer.W_UV = torch.eye(512, dtype=torch.bfloat16, device=device).repeat(heads, 1, 1)  # so that the output is attention's own
    return layer, config


def v4_layer(device, ratio, kind=DeepseekV4FlashMLAAttention, **settings):
    with building(V4, device, settings) as (config, buffer):
        return kind(config, f"layers.{V4['layer_types'].index(ratio)}.attn", buffer), config


def stepping(config, metadata):
    """`metadata` maps the layers' names to theirs. In the run that profiles memory it is None."""
    layers = config.compilation_config.static_forward_context
    return override_forward_context(ForwardContext(no_compile_layers=layers, attn_metadata=metadata, slot_mapping={}))


def record(kind, **fields):
    """One of vLLM's dataclasses, with None in the required fields that are not given."""
    required = [field.name for field in dataclasses.fields(kind) if field.default is field.default_factory is dataclasses.MISSING]
    return kind(**dict.fromkeys(required) | fields)


def indexer_metadata(batch, scoring, decodes, device, flattened=False, ratio=1):
    """The first requests decode, and the others make one prefill in two chunks. `flattened` makes each draft a request."""
    tokens = batch.starts[decodes]
    table = scoring.pages.table.to(device)
    decode = prefill = None
    if decodes:
        own = table[batch.requests[:tokens]] if flattened else table[:decodes]
        lens = ints(scoring.lens[:tokens], device).view(len(own), -1)
        new = ints([lens.shape[1]] * len(own), device)
        decode = record(indexer.DeepSeekV32IndexerDecodeMetadata, block_table=own, seq_lens=lens, decode_lens=new, requires_padding=False)
    if tokens < len(batch):
        lengths = [length // ratio for length in batch.lengths[decodes:]]
        bases = [sum(lengths[:number]) for number in range(len(lengths) + 1)]
        middle = (tokens + len(batch)) // 2
        chunks = []
        for first, end in ((tokens, middle), (middle, len(batch))):
            starts = ints([bases[request - decodes] for request in batch.requests[first:end]], device)
            bounds = {
                "cu_seqlen_ks": starts,
                "cu_seqlen_ke": starts + ints(scoring.lens[first:end], device),
                "cu_seq_lens": ints(bases, device),
            }
            sizes = {"max_seqlen_k": max(lengths), "token_start": first, "token_end": end, "num_reqs": len(lengths)}
            chunks.append(record(indexer.DeepseekV32IndexerPrefillChunkMetadata, block_table=table[decodes:], **bounds, **sizes))
        prefill = indexer.DeepseekV32IndexerPrefillMetadata(chunks)
    counts = {"num_decodes": decodes, "num_decode_tokens": tokens, "max_seq_len": max(batch.lengths)}
    return record(indexer.DeepseekV32IndexerMetadata, slot_mapping=ints([0] * len(batch), device), decode=decode, prefill=prefill, **counts)


def v4_metadata(layer, batch, decodes, window_slots, compressed_slots, compressed_pages, device):
    """The slots are each token's own, and the compressed ones are all that it can see."""
    tokens = batch.starts[decodes]
    window = padded([own.tolist() for own in window_slots], WINDOW, device)[:, None]
    window_lens = ints([len(own) for own in window_slots], device)
    metadata = {
        layer.swa_cache_layer.prefix: record(
            DeepseekSparseSWAMetadata,
            is_valid_token=ints(batch.seen, device) > 0,
            token_to_req_indices=ints(batch.requests, device),
            decode_swa_indices=window[:tokens],
            decode_swa_lens=window_lens[:tokens],
            prefill_swa_indices=window[tokens:],
            prefill_swa_lens=window_lens[tokens:],
            num_decodes=decodes,
            num_prefills=len(batch.new) - decodes,
            num_decode_tokens=tokens,
            num_prefill_tokens=len(batch) - tokens,
        )
    }
    if layer.compress_ratio > 1:
        metadata[layer.prefix] = step = record(DeepseekV4FlashMLAMetadata, block_table=compressed_pages.table.to(device), block_size=256)
    if layer.compress_ratio == 128:
        step.c128a_global_decode_topk_indices = padded([own.tolist() for own in compressed_slots], 128, device)[:tokens, None]
        step.c128a_decode_topk_lens = ints([len(own) for own in compressed_slots], device)[:tokens]
        step.c128a_prefill_topk_indices = padded([range(len(own)) for own in compressed_slots], 128, device)[tokens:]
    return metadata
