"""Scores the keys of DeepSeek V3.2 and GLM-5, with no schedule and no padding of heads.

A decode step and an ordinary prefill read the paged cache in place. Any other prefill stays in SGLang's hands as far as the gathered
keys, which are then scored here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import IndexCache, indexer_logits, indexer_select
from ...ops.indexer import logits_by_key
from ...signatures import Indexer, IndexLayout
from ..plugin import first_reason
from . import PLUGIN, is_deterministic, topk

stage = PLUGIN.indexer

MODULE = "sglang.srt.layers.attention.dsa.dsa_indexer"
PAGE_SIZE, KEY_BYTES = 64, 132
ROW_ALIGNMENT = 32  # scores; SGLang's top-k wants a multiple of 4


def paged_keys(buffer: Tensor) -> IndexCache:
    """One layer's index cache, which the pools keep as `[pages, bytes]`."""
    return IndexCache(buffer.view(len(buffer), PAGE_SIZE, 1, KEY_BYTES))


@stage.builds(MODULE, "Indexer")
def _built(indexer: Any) -> None:
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer as StockIndexer
    from sglang.srt.layers.attention.dsa.dsa_indexer import dsa_shards_index_k, use_bf16_indexer_logits

    obstacle = first_reason(
        {
            f"the indexer is {type(indexer).__name__}": type(indexer) is not StockIndexer,
            "the index cache is FP4": indexer.fp4_index_k,
            "decode context parallelism shards the keys": dsa_shards_index_k(),
            f"the keys have {indexer.head_dim} channels": indexer.head_dim != IndexLayout().dim,
            "FlashIndexer picks the heads": indexer.linear_gate is not None,
            "SGLANG_OPT_USE_PREFILL_LITE_TOPK is set": indexer.sampled_prefill_topk is not None,
            "SGLANG_DSA_INDEXER_BF16_LOGITS is set": use_bf16_indexer_logits(),
            "deterministic inference is on": is_deterministic(),
        }
    )
    selection: Any = {"k": indexer.index_topk, "order": topk.order()} if topk.stage.is_on else {}
    stage.admit(indexer, obstacle, lambda: [Indexer(dtype=torch.float8_e4m3fn, heads=indexer.n_heads, cache=IndexLayout(), **selection)])


@stage.replaces(MODULE, "Indexer._get_topk_paged")
def _decode(
    stock: Callable[..., Tensor], self: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
) -> Tensor:
    """Each token, drafts too, has its own length and table row. Data parallelism may have added rows to q that have neither."""
    if not stage.serves(self) or (rows := sum(metadata.get_dsa_extend_len_cpu())) == 0:
        return stock(self, forward_batch, layer_id, q_fp8, weights, metadata)
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    cache = paged_keys(self._get_index_k_read_buffer(get_token_to_kv_pool(), layer_id))
    lens = metadata.get_seqlens_expanded()[:rows]
    table = metadata.get_page_table_64()[:rows]
    if forward_batch.forward_mode.is_target_verify():  # with one row for each request, its drafts share their reads of the keys
        table = table[:: rows // len(metadata.get_seqlens_int32())]
    logits = indexer_logits(q_fp8[:rows], weights[:rows, :, 0], cache, lens, page_table=table)
    self._mask_init_and_local_tokens(logits, lens)
    selected = metadata.topk_transform(logits, self.index_topk)
    return selected if rows == len(q_fp8) else torch.nn.functional.pad(selected, (0, 0, 0, len(q_fp8) - rows), value=-1)


@stage.replaces(MODULE, "Indexer._get_topk_ragged")
def _prefill(
    stock: Callable[..., Tensor],
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Tensor | None = None,
) -> Tensor:
    if not (stage.serves(self) and topk.stage.is_on and _is_ordinary_prefill(self, forward_batch, metadata)):
        return stock(self, forward_batch, layer_id, q_fp8, weights, metadata, topk_result, x)
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    lens = metadata.get_seqlens_expanded()
    rows = len(lens)
    if topk_result is None:
        topk_result = lens.new_empty(len(q_fp8), self.index_topk, dtype=torch.int32)
        topk_result[rows:] = -1
    table = metadata.get_page_table_64()[:, : -(-int(metadata.get_indexer_seq_len_cpu().max()) // PAGE_SIZE)]
    indexer_select(
        q_fp8[:rows],
        weights[:rows, :, 0],
        paged_keys(get_token_to_kv_pool().get_index_k_with_scale_buffer(layer_id)),
        lens,
        self.index_topk,
        page_table=table,
        requests=metadata.get_token_to_batch_idx() if len(table) > 1 else None,
        order=topk.order(),
        as_slots=True,
        out=topk_result[:rows],
    )
    return topk_result


def _is_ordinary_prefill(indexer: Any, forward_batch: Any, metadata: Any) -> bool:
    """Whether this rank selects for every token, by the scores alone, and the result is slots of the index cache's own page table."""
    from sglang.srt.environ import envs
    from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
    from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    if type(metadata) is not DSAIndexerMetadata or type(get_token_to_kv_pool()) is not DSATokenToKVPool:  # others fetch as they gather
        return False
    step = metadata.attn_metadata
    rows = len(step.dsa_seqlens_expanded)
    gives_slots = metadata.topk_transform_method == TopkTransformMethod.PAGED and not metadata.force_unfused_topk
    return (
        rows > 0
        and gives_slots
        and envs.SGLANG_DSA_FUSE_TOPK.get()
        and metadata.topk_backend.should_use_topk_v2()
        and metadata.get_logical_page_table() is metadata.get_page_table_64() is step.real_page_table
        and step.page_size == PAGE_SIZE
        and indexer.num_init_tokens == indexer.num_local_tokens == 0
        and not step.prefill_cp_sharded
        and indexer._indexer_tp_split(forward_batch, rows, step.shard_q_bounds) is None
    )


@stage.replaces(MODULE, "Indexer._mqa_logits")
def _score_gathered(
    stock: Callable[..., Tensor], self: Any, q_fp8: Tensor, kv_fp8: tuple[Tensor, Tensor], weights: Tensor, ks: Tensor, ke: Tensor
) -> Tensor:
    """Key j's score goes in column j."""
    if not stage.serves(self):
        return stock(self, q_fp8, kv_fp8, weights, ks, ke)
    keys, scales = kv_fp8
    logits = scales.new_empty(len(q_fp8), len(keys) + -len(keys) % ROW_ALIGNMENT)[:, : len(keys)]
    logits_by_key(q_fp8, weights, IndexCache(keys[None, :, None], scales[None]), ks, ke, logits)
    return logits
