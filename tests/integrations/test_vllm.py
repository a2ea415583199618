"""vLLM's own layers give the oracle's results. None of vLLM's kernels is installed, so a call that the plugin misses fails."""

import os
from unittest import mock

import pytest
import torch

from .engines.problems import (
    HEADS,
    Batch,
    K,
    Pages,
    Rows,
    Scoring,
    check_attention,
    check_selection,
    halves,
    ints,
    padded,
    replayed,
    windows,
)
from .engines.process import in_process_of
from .engines.watching import switched_off

in_vllm = in_process_of("vllm")

# The requests, as (length, new tokens); how many of them decode; and whether each draft is made a request. Length 0 pads a graph's batch.
STEPS = {
    "decode": ([(700, 1), (50, 1), (K, 1), (0, 1)], 4, False),
    "drafts": ([(700, 2), (K + 1, 2), (0, 2)], 3, False),
    "flattened drafts": ([(700, 3), (50, 1)], 2, True),
    "one prefill": ([(K + 5, 11)], 0, False),
    "mixed": ([(500, 1), (2, 2), (600, 9), (7, 7), (3, 3)], 1, False),
}


@pytest.mark.parametrize("lens", [[[900], [K], [1]], [[899, 900], [K - 1, K], [0, 1]]], ids=["per request", "per row"])
@in_vllm
def test_decode_top_k(device, lens):
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    scores, logits = windows([899, 900, K - 1, K, 0, 1], device)
    buffer = ints([[7] * (K + 32)] * 7, device)
    SparseIndexerTopk("auto")(logits, ints(lens, device), 2, buffer[:6, :K], K, 900)
    check_selection(buffer[:6, :K], scores)
    assert buffer[3, :K].tolist() == list(range(K))  # DeepSeek V4.1's second level relies on the order of a short row
    assert (buffer[:, K:] == 7).all() and (buffer[6] == 7).all()


@pytest.mark.parametrize("starts", [None, [3, 500, 9]])
@in_vllm
def test_prefill_top_k(device, starts):
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    lens = [900, 40, 0]
    scores, logits = windows(lens, device, starts)
    out = ints([[7] * K] * 3, device)
    ends = ints(lens, device) + ints(starts or 0, device)
    SparseIndexerTopk("auto").forward_prefill(logits, starts and ints(starts, device), ends, out, K)
    check_selection(out, scores)


@in_vllm
def test_qwen_top_k(device):
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
    from vllm.models.qwen4_exp.nvidia.ops import qsa_indexer

    SparseIndexerTopk("auto")  # warms the kernels, as Qwen's own layer would
    scores, logits = windows([900, 40, 0], device)
    out = ints([[7] * K] * 3, device)
    qsa_indexer._topk(logits, ints([900, 40, 0], device), 4 * K, 4, out, None, "auto", prefill=False)
    check_selection(out, scores)


@in_vllm
def test_batch_invariance_gives_ties_to_the_lowest_positions(device):
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    logits, out = torch.zeros(1, 900, device=device), ints([[7] * K], device)
    logits[0, 800] = 1
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        SparseIndexerTopk("auto")(logits, ints([[900]], device), 1, out, K, 900)
    assert out.tolist() == [[*range(K - 1), 800]]


def v32_step(layer, batch, decodes, device, flattened=False, row_bytes=1152):
    """Give a layer its caches, with other layers' pages between its own, and return what the step needs."""
    from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseMetadata

    from .engines.vllm_layers import indexer_metadata, record

    scoring = Scoring(batch, device, padding=2, stride=2 * 64 * 132)
    rows = Rows(scoring.pages, row_bytes, device, stride=2 * 64 * row_bytes)
    layer.indexer.k_cache.kv_cache = scoring.cache.view(-1, 128, 132)[:, :64]
    layer.kv_cache = rows.bytes.view(-1, 128, row_bytes).view(torch.bfloat16 if row_bytes == 1152 else torch.uint8)[:, :64]
    tokens = {"num_actual_tokens": len(batch), "num_decode_tokens": batch.starts[decodes], "req_id_per_token": ints(batch.requests, device)}
    metadata = {
        layer.indexer.k_cache.prefix: indexer_metadata(batch, scoring, decodes, device, flattened),
        layer.layer_name: record(FlashMLASparseMetadata, block_table=scoring.pages.table.to(device), **tokens),
    }
    return scoring, rows, metadata


@pytest.mark.parametrize(
    ("step", "backend", "row_bytes"),
    [
        *((step, "FlashAttention", 1152) for step in STEPS),
        ("mixed", "FlashMLA", 1152),
        ("drafts", "FlashMLA", 656),
        ("mixed", "FlashMLA", 656),
    ],
)
@in_vllm
def test_v32_selects_and_attends(device, step, backend, row_bytes):
    from .engines.vllm_layers import BACKENDS, STALE, stepping, v32_layer

    requests, decodes, flattened = STEPS[step]
    batch = Batch(*requests)
    layer, config = v32_layer(device, BACKENDS[backend], **{"cache_config.cache_dtype": "auto" if row_bytes == 1152 else "fp8_ds_mla"})
    scoring, rows, metadata = v32_step(layer, batch, decodes, device, flattened, row_bytes)
    tokens = len(scoring.q)
    latent, rope = halves(HEADS, tokens, 512, device=device).transpose(0, 1), halves(tokens, HEADS, 64, device=device)
    output = halves(tokens, HEADS * 512, device=device)

    def run():
        layer._sparse_indexer_and_attn(None, latent, None, None, scoring.q, None, scoring.weights, None, None, latent, rope, output)

    with stepping(config, metadata):
        replayed(run, metadata[layer.indexer.k_cache.prefix].decode.seq_lens) if decodes == len(requests) else run()
    selected = layer.topk_indices_buffer.cpu()
    scoring.check(selected[: len(batch)])
    assert (selected[len(batch) :] == STALE).all()
    attended = [rows.values[slots[own[own >= 0]]] for slots, own in zip(scoring.slots, selected[: len(batch)], strict=True)]
    check_attention(output.view(tokens, HEADS, 512)[: len(batch)], torch.cat([latent, rope], 2)[: len(batch)], attended, layer.scale)


@in_vllm
def test_v32_attends_to_a_rank_s_own_tokens(device):
    """Where ranks share out a prefill's tokens, q comes joined, and their selections follow those of the decoding tokens."""
    from .engines.vllm_layers import stepping, v32_layer

    batch = Batch((300, 1), (200, 3))
    layer, config = v32_layer(device)
    scoring, rows, metadata = v32_step(layer, batch, 1, device)
    step, attention = metadata[layer.indexer.k_cache.prefix], metadata[layer.layer_name]
    step.prefill.shardq_gather_indices = ints([0, 2, 4, 5], device)
    q, weights = (own.view(torch.uint8)[[0, 4, 1, 5, 2, 3]].view(own.dtype) for own in (scoring.q, scoring.weights))
    attention.topk_start, attention.req_id_per_token = 1, attention.req_id_per_token[1:]
    joined = halves(3, HEADS, 576, device=device)
    with stepping(config, metadata):
        score(layer, q, weights)
        out, lse = layer.impl.forward_mqa(joined, layer.kv_cache, attention, layer)
    selected = layer.topk_indices_buffer[:4].cpu()
    scoring.check(selected)
    check_attention(out, joined, [rows.values[scoring.slots[token][selected[token]]] for token in (1, 2, 3)], layer.scale)
    assert lse is None


@in_vllm
def test_v32_prefill_on_packed_rows_writes_to_the_memory_set_aside_for_it(device):
    from vllm.v1.worker.workspace import current_workspace_manager

    from .engines.vllm_layers import v32_layer

    layer, _ = v32_layer(device, heads=2 * HEADS, **{"cache_config.cache_dtype": "fp8_ds_mla"})
    scoring, rows, metadata = v32_step(layer, Batch((20, 2)), 0, device, row_bytes=656)
    layer.topk_indices_buffer[:2] = padded([range(19), range(20)], K, device)
    q = halves(2, 2 * HEADS, 576, device=device)
    current_workspace_manager().lock()
    out, _ = layer.impl.forward_mqa(q, layer.kv_cache, metadata[layer.layer_name], layer)
    assert out.data_ptr() == current_workspace_manager().get_simultaneous(*layer.impl.workspace_specs)[-1].data_ptr()
    for heads in (slice(HEADS), slice(HEADS, None)):
        check_attention(out[:, heads], q[:, heads], [rows.values[slots] for slots in scoring.slots], layer.scale)


def score(layer, q, weights):
    """Through vLLM's operator, as V4 does."""
    op = layer.indexer.indexer_op
    op.skip_k_cache_insert = True
    op.forward_cuda(weights, q, None, weights)


@pytest.mark.parametrize("step", ["drafts", "mixed"])
@in_vllm
def test_without_the_top_k_stage_vllm_ranks_the_scores(device, step):
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    from .engines.vllm_layers import stepping, v32_layer

    def prefill_kernel(logits, starts, ends, out, *_):
        lens = (ends - starts).tolist()
        out.copy_(padded([row[:length].topk(min(length, K)).indices.tolist() for row, length in zip(logits, lens, strict=True)], K, device))

    requests, decodes, _ = STEPS[step]
    batch = Batch(*requests)
    with (
        switched_off("vllm", "topk"),
        mock.patch.object(SparseIndexerTopk, "resolve_backend", return_value="torch") as decode_kernel,
        mock.patch("vllm._custom_ops.top_k_per_row_prefill", prefill_kernel),
    ):
        layer, config = v32_layer(device)
        scoring, _, metadata = v32_step(layer, batch, decodes, device)
        with stepping(config, metadata):
            score(layer, scoring.q, scoring.weights)
    scoring.check(layer.topk_indices_buffer[: len(batch)])
    assert decode_kernel.call_count == 1


@pytest.mark.parametrize(("step", "ratio"), [*((step, 4) for step in STEPS), ("mixed", 1), ("mixed", 128), ("drafts", 128)])
@in_vllm
def test_v4_selects_and_attends(device, step, ratio):
    from .engines.vllm_layers import STALE, WINDOW, indexer_metadata, stepping, v4_layer, v4_metadata

    requests, decodes, flattened = STEPS[step]
    batch = Batch(*requests)
    layer, config = v4_layer(device, ratio)
    window_pages, compressed_pages = Pages(batch.lengths), Pages([length // ratio for length in batch.lengths], 256 // ratio)
    window, compressed = (Rows(pages, 584, device, stride=576 * (pages.size + 4)) for pages in (window_pages, compressed_pages))
    layer.swa_cache_layer.kv_cache = window.bytes[:, : 64 * 584].unflatten(1, (64, 584))
    layer.kv_cache = compressed.bytes[:, : compressed_pages.size * 584].unflatten(1, (-1, 584))
    layer.attn_sink = torch.nn.Parameter(torch.randn(64).to(device), requires_grad=False)
    tokens = list(zip(batch.requests, batch.seen, strict=True))
    window_slots = [window_pages.slots[request][max(seen - WINDOW, 0) : seen] for request, seen in tokens]
    slots = [compressed_pages.slots[request][: seen // ratio * (ratio > 1)] for request, seen in tokens]
    metadata = v4_metadata(layer, batch, decodes, window_slots, slots, compressed_pages, device)

    if ratio == 4:
        scoring = Scoring(batch, device, compressed_pages, ratio, padding=2, stride=576 * 15)
        layer.indexer.k_cache.kv_cache = scoring.cache[:, : 64 * 132].unflatten(1, (64, 132))
        metadata[layer.indexer.k_cache.prefix] = indexer_metadata(batch, scoring, decodes, device, flattened, ratio)
        with stepping(config, metadata):
            score(layer, scoring.q, scoring.weights)
        selected = layer.topk_indices_buffer.cpu()
        scoring.check(selected[: len(batch)])
        assert (selected[len(batch) : len(batch) + 2] == -1).all() and (selected[len(batch) + 2 :] == STALE).all()
        slots = [own[row[row >= 0]] for own, row in zip(slots, selected[: len(batch)], strict=True)]
        for token in (token for token, seen in enumerate(batch.seen) if not seen):
            layer.topk_indices_buffer[token] = 0  # a row that no indexer has written in this step

    q = halves(len(batch) + 2, 64, 512, device=device)
    q[:, HEADS:] = torch.nan
    output = torch.ones_like(q)
    with stepping(config, metadata):
        layer.forward_mqa(q, None, ints([*batch.seen, 1, 1], device).long() - 1, output)
    attended = [torch.cat([window.values[near], compressed.values[far]]) for near, far in zip(window_slots, slots, strict=True)]
    check_attention(output[: len(batch), :HEADS], q[: len(batch), :HEADS], attended, layer.scale, layer.attn_sink[:HEADS])
    assert (output[len(batch) :] == 1).all()
