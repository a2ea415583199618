"""Scores the compressed keys of DeepSeek V4 where they lie in the paged cache.

SGLang calls DeepGEMM's paged kernel in the middle of a long method, where nothing can be hooked. Its other route, for one long
request, is three methods: plan, gather the keys, score. Here every step takes that route, with a plan of the plugin's own for which
nothing is gathered.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import indexer_logits
from ...signatures import Indexer, IndexLayout
from ..plugin import first_reason
from . import PLUGIN, is_deterministic
from .indexer import paged_keys

stage = PLUGIN.indexer

MODULE = "sglang.srt.layers.attention.dsv4.indexer"


class Plan(NamedTuple):
    query_rows: int  # SGLang reads this and the next
    rows_per_chunk: int | None
    lens: Tensor
    table: Tensor  # a row for each token, or with `requests` for each request
    requests: Tensor | None


@stage.builds(MODULE, "C4Indexer")
def _built(indexer: Any) -> None:
    obstacle = first_reason(
        {
            "the index cache is FP4": indexer.use_fp4_indexer,
            f"the keys have {indexer.head_dim} channels": indexer.head_dim != IndexLayout().dim,
            "deterministic inference is on": is_deterministic(),
        }
    )
    stage.admit(indexer, obstacle, lambda: [Indexer(dtype=torch.float8_e4m3fn, heads=indexer.n_heads, cache=IndexLayout())])


@stage.replaces(MODULE, "C4IndexerBackendMixin._get_nonpaged_indexer_plan")
def _plan(
    stock: Callable[..., Any],
    self: Any,
    *,
    c4_indexer: Any,
    forward_batch: Any,
    indexer_metadata: Any,
    page_table: Tensor,
    c4_seq_lens: Tensor,
    query_rows: int,
) -> Any:
    if not stage.serves(c4_indexer):
        step = {"forward_batch": forward_batch, "indexer_metadata": indexer_metadata, "query_rows": query_rows}
        return stock(self, c4_indexer=c4_indexer, page_table=page_table, c4_seq_lens=c4_seq_lens, **step)
    requests = None
    if _rows_follow_requests(forward_batch, indexer_metadata, query_rows):  # then a request's tokens share their reads of the keys
        page_table = page_table[forward_batch.extend_start_loc]
        requests = torch.repeat_interleave(forward_batch.extend_seq_lens, output_size=query_rows)
    return Plan(query_rows, indexer_metadata.rows_per_chunk, c4_seq_lens.reshape(-1), page_table, requests)


def _rows_follow_requests(batch: Any, indexer_metadata: Any, rows: int) -> bool:
    """Whether this is an eager prefill whose rows are the batch's tokens, neither padded, split nor shared out among ranks."""
    from sglang.srt.layers.attention.dsv4 import indexer

    return (
        batch.forward_mode.is_extend_without_speculative()
        and batch._original_forward_mode is None
        and batch.tbo_parent_token_range is None
        and not (indexer_metadata.use_prefill_cuda_graph or indexer.is_in_tc_piecewise_cuda_graph() or indexer.is_in_breakable_cuda_graph())
        and indexer.get_parallel().attn_cp_size == 1
        and batch.extend_seq_lens_cpu is not None
        and batch.extend_start_loc is not None
        and len(batch.extend_seq_lens_cpu) == len(batch.extend_seq_lens) == len(batch.extend_start_loc)
        and min(batch.extend_seq_lens_cpu, default=0) > 0
        and sum(batch.extend_seq_lens_cpu) == rows
    )


@stage.replaces(MODULE, "C4IndexerBackendMixin._gather_nonpaged_index_k")
def _keys(stock: Callable[..., Any], *, c4_indexer: Any, token_to_kv_pool: Any, plan: Any) -> Any:
    if not isinstance(plan, Plan):
        return stock(c4_indexer=c4_indexer, token_to_kv_pool=token_to_kv_pool, plan=plan)
    return paged_keys(token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=c4_indexer.layer_id))


@stage.replaces(MODULE, "C4IndexerBackendMixin._nonpaged_mqa_logits")
def _score(stock: Callable[..., Tensor], *, q_indexer: Tensor, weights: Tensor, kv: Any, plan: Any, rows: slice) -> Tensor:
    if not isinstance(plan, Plan):
        return stock(q_indexer=q_indexer, weights=weights, kv=kv, plan=plan, rows=rows)
    table, requests = (plan.table[rows], None) if plan.requests is None else (plan.table, plan.requests[rows])
    return indexer_logits(q_indexer[rows], weights[rows], kv, plan.lens[rows], page_table=table, requests=requests)
