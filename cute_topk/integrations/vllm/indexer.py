"""Scores the keys of DeepSeek V3.2, GLM-5 and V4 where they lie in the paged cache, in place of vLLM's `sparse_attn_indexer`."""

import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import IndexCache, indexer_logits, indexer_select
from ...signatures import Indexer, IndexLayout
from ..plugin import first_reason
from . import PLUGIN, topk

stage = PLUGIN.indexer

MODULE = "vllm.model_executor.layers.sparse_attn_indexer"
REQUIRED = (
    "hidden_states, k_cache_prefix, kv_cache, q_quant, q_scale, k, weights, quant_block_size, scale_fmt, topk_tokens, head_dim, "
    "max_model_len, total_seq_lens, topk_indices_buffer, skip_k_cache_insert, use_pcp, pcp_shard_decode_requests, "
    "dense_mha_metadata_layer_name"
)
OPTIONAL = {
    "use_fp4_cache": False,
    "dcp_rank": 0,
    "dcp_world_size": 1,
    "cp_kv_cache_interleave_size": 1,
    "skip_topk_buffer_clear": False,
    "candidate_blocks": None,
    "candidate_block_size": 0,
    "candidate_write": False,
    "topk_backend": "auto",
    "logits_dtype": torch.float32,
    "dcp_direct_topk_max_rows": 0,
}
NAMES = (*REQUIRED.split(", "), *OPTIONAL)
PARAMETERS = ", ".join([REQUIRED, *(f"{name}={default!r}" for name, default in OPTIONAL.items())])
ROW_ALIGNMENT = 256  # scores; the strictest of vLLM's top-k kernels wants rows of whole KiB

_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


class Rows(NamedTuple):
    """Neighbouring tokens that are scored in one call."""

    q: Tensor
    weights: Tensor
    out: Tensor
    lens: Tensor
    table: Tensor
    requests: Tensor | None = None
    next_n: int = 1


@stage.builds("vllm.models.deepseek_v32.attention", "DeepseekV32Indexer")
@stage.builds("vllm.models.deepseek_v4.attention", "DeepseekV4Indexer")
def _built(indexer: Any) -> None:
    from vllm import envs
    from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

    op = indexer.indexer_op
    obstacle = first_reason(
        {
            "context parallelism is on": op.use_pcp or op.dcp_world_size > 1,
            "the index cache is FP4": op.use_fp4_cache,
            "the index cache has MX scales on this GPU": mqa_logits_use_mx_scales(),
            f"the keys have {op.head_dim} channels": op.head_dim != IndexLayout().dim,
            "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
        }
    )
    k = op.topk_tokens if topk.serves(op.topk_backend, op.topk_tokens) else None
    stage.admit(indexer.k_cache, obstacle, lambda: [Indexer(dtype=torch.float8_e4m3fn, heads=indexer.n_head, cache=IndexLayout(), k=k)])


def _as_operator(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make the function a break in vLLM's piecewise graphs, as the stock one is, and the kernel of the operator that V4 calls."""
    from vllm.compilation.breakable_cudagraph import eager_break_during_capture

    function = eager_break_during_capture(function)
    _libraries.append(torch.library.Library("vllm", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for dispatch_key in ("CPU", "CUDA"):
            _libraries[-1].impl("sparse_attn_indexer", function, dispatch_key, allow_override=True)
    return function


@stage.replaces(MODULE, "sparse_attn_indexer", parameters=PARAMETERS, then=_as_operator)
def _score_and_select(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    call = SimpleNamespace(**OPTIONAL | dict(zip(NAMES, args, strict=False)) | kwargs)
    if (step := _served_step(call)) is None:
        return stock(*args, **kwargs)
    if not call.skip_topk_buffer_clear:
        call.topk_indices_buffer[: len(call.hidden_states)] = -1
    if step.prefill is not None:
        for rows in _prefill_rows(call, step.prefill):
            _select(call, rows, None)
    if step.num_decodes:
        _select(call, _decode_rows(call, step), step.max_seq_len)
    return call.topk_indices_buffer


def _served_step(call: SimpleNamespace) -> Any:
    """The step's metadata, or None if the call is vLLM's: to reserve memory, to do nothing ahead of a dense prefill, or to serve."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.sparse_attn_indexer import should_skip_indexer_scoring
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    prefix = _resolve_layer_name(call.k_cache_prefix)
    if not isinstance(context.attn_metadata, dict) or not stage.serves(context.no_compile_layers.get(prefix)):
        return None
    attention = _resolve_layer_name(call.dense_mha_metadata_layer_name)
    if attention and should_skip_indexer_scoring(context.attn_metadata.get(attention), context.cudagraph_runtime_mode):
        return None
    step = context.attn_metadata[prefix]
    obstacle = first_reason(
        {
            "calls that also write the keys": not call.skip_k_cache_insert,
            "calls with candidate blocks": call.candidate_blocks is not None,
            "steps whose decoding requests have unequal numbers of tokens": step.num_decodes and not _is_uniform(step),
        }
    )
    if obstacle is not None:
        stage.report(obstacle)
        return None
    return step


def _is_uniform(step: Any) -> bool:
    tokens = step.num_decode_tokens
    return not step.decode.requires_padding and tokens > 0 and tokens % len(step.decode.decode_lens) == 0


def _decode_rows(call: SimpleNamespace, step: Any) -> Rows:
    """The batch begins with the decoding requests, drafts included. vLLM may have made each draft a request of its own."""
    tokens = step.num_decode_tokens
    requests = len(step.decode.decode_lens)
    lens, next_n = topk.row_lengths(step.decode.seq_lens[:requests], tokens, tokens // requests)
    out = call.topk_indices_buffer[:tokens, : call.topk_tokens]
    return Rows(call.q_quant[:tokens], call.weights[:tokens], out, lens, step.decode.block_table[:requests], next_n=next_n)


def _prefill_rows(call: SimpleNamespace, prefill: Any) -> Iterator[Rows]:
    """A chunk bounds each token's keys within its requests' keys laid end to end, so a token's start tells its request."""
    from vllm.v1.attention.backends.mla.indexer import dense_logits_rows

    q, weights = call.q_quant, call.weights
    own_tokens = prefill.shardq_gather_indices  # where tensor-parallel ranks share out the tokens, chunks count these alone
    if own_tokens is not None and len(own_tokens) != len(q):
        q, weights = q[own_tokens], weights[own_tokens]
    for chunk in prefill.chunks:
        table = chunk.block_table[:, : -(-chunk.max_seqlen_k // call.kv_cache.shape[1])]
        lens = chunk.cu_seqlen_ke - chunk.cu_seqlen_ks
        requests = torch.searchsorted(chunk.cu_seq_lens[1:], chunk.cu_seqlen_ks, right=True) if len(table) > 1 else None
        most_rows = dense_logits_rows(chunk.max_seqlen_k)  # whose scores fit the memory that vLLM has set aside
        for first in range(0, len(lens), most_rows):
            rows = slice(first, min(first + most_rows, len(lens)))
            tokens = slice(chunk.token_start + rows.start, chunk.token_start + rows.stop)
            out = call.topk_indices_buffer[tokens, : call.topk_tokens]
            yield Rows(q[tokens], weights[tokens], out, lens[rows], table, None if requests is None else requests[rows])


def _select(call: SimpleNamespace, rows: Rows, decode_max_seq_len: int | None) -> None:
    """Write the rows' positions. Without the top-k stage, vLLM's kernel for a decode step or for a prefill ranks the scores."""
    cache = IndexCache(call.kv_cache.unsqueeze(2))
    keys: Any = {"next_n": rows.next_n, "page_table": rows.table, "requests": rows.requests}
    if topk.serves(call.topk_backend, call.topk_tokens):
        indexer_select(rows.q, rows.weights, cache, rows.lens, call.topk_tokens, out=rows.out, **keys)
        return
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk

    width = rows.table.shape[1] * call.kv_cache.shape[1]
    logits = rows.q.new_empty(len(rows.q), width + -width % ROW_ALIGNMENT, dtype=torch.float32)[:, :width]
    indexer_logits(rows.q, rows.weights, cache, rows.lens, out=logits, **keys)
    dispatcher = get_indexer_topk(call.topk_backend)
    if decode_max_seq_len is None:
        dispatcher.forward_prefill(logits, None, rows.lens, rows.out, call.topk_tokens)
    else:
        dispatcher(logits, rows.lens[:, None], rows.next_n, rows.out, call.topk_tokens, decode_max_seq_len)
