"""SGLang's own backends give the oracle's results. None of SGLang's kernels is installed, so a call that the plugin misses fails."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from .engines.problems import (
    E4M3,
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

in_sglang = in_process_of("sglang")

# Each mode's requests, as (length, new tokens). Length 0 pads a graph's batch.
STEPS = {
    "decode": ("DECODE", [(700, 1), (50, 1), (K, 1), (0, 1)]),
    "verify": ("TARGET_VERIFY", [(700, 3), (K + 1, 3)]),
    "draft": ("DRAFT_EXTEND_V2", [(500, 2), (30, 2)]),
    "one prefill": ("EXTEND", [(4 * K + 9, 11)]),
    "prefills": ("EXTEND", [(2, 2), (600, 9), (7, 7), (500, 1)]),
}


@pytest.mark.parametrize("kernel", ["paged", "packed", "ragged", "unmapped"])
@in_sglang
def test_top_k(device, kernel):
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod

    from .engines.sglang_layers import serving, v32_backend, v32_metadata

    mode, requests = STEPS["decode" if kernel == "paged" else "prefills"]
    batch = Batch(*requests)
    pages = Pages(batch.lengths)
    starts = None if kernel == "paged" else [5 * request for request in batch.requests]
    scores, logits = windows(batch.seen, device, starts)
    offsets = [1000 * request for request in batch.requests]
    with serving():
        selected = v32_backend().dsa_topk_backend.topk_transform(
            logits,
            ints(batch.seen, device),
            K,
            TopkTransformMethod.RAGGED if kernel == "ragged" else TopkTransformMethod.PAGED,
            v32_metadata(batch, pages, mode, device),
            topk_indices_offset=ints(offsets, device),
            row_starts=starts and ints(starts, device),
            force_unfused_topk=kernel == "unmapped",
        )
    slots = [pages.slots[request][:seen] for request, seen in zip(batch.requests, batch.seen, strict=True)]
    columns = [offset + torch.arange(seen) for offset, seen in zip(offsets, batch.seen, strict=True)]
    check_selection(selected, scores, {"ragged": columns, "unmapped": None}.get(kernel, slots))


@pytest.mark.parametrize(("mode", "deterministic"), [(2, False), (1, True)])
@in_sglang
def test_reproducible_modes_give_ties_to_the_lowest_positions_in_order(device, mode, deterministic):
    from sglang.kernels.ops.attention.dsv4 import topk_transform_paged_v2
    from sglang.srt.environ import envs

    from .engines.sglang_layers import serving, v32_backend

    logits, out = torch.zeros(1, 900, device=device), ints([[7] * K], device)
    logits[0, 800] = 1
    with serving(enable_deterministic_inference=deterministic), envs.SGLANG_TOPK_V2_MODE.override(mode):
        v32_backend()
        topk_transform_paged_v2(logits, ints([900], device), None, out, 1, None)
    assert out.tolist() == [[*range(K - 1), 800]]


def v32_scoring(step, device):
    """A backend in the midst of a step, whose q has two more rows than its metadata, as under data parallelism."""
    from .engines.sglang_layers import forward_batch, v32_backend, v32_metadata

    mode, requests = STEPS[step]
    batch = Batch(*requests)
    scoring = Scoring(batch, device, padding=2)
    backend = v32_backend()
    backend.token_to_kv_pool.index_key_cache.buffer[0] = scoring.cache
    backend.forward_metadata = v32_metadata(batch, scoring.pages, mode, device)
    return batch, scoring, backend, forward_batch(batch, mode, device)


@pytest.mark.parametrize("step", STEPS)
@in_sglang
def test_v32_selects(device, step):
    from .engines.sglang_layers import serving, stepping, v32_indexer

    with serving():
        batch, scoring, backend, forward_batch = v32_scoring(step, device)
        indexer = v32_indexer()
        arguments = forward_batch, 0, scoring.q, scoring.weights[:, :, None], backend.get_indexer_metadata(0, forward_batch)
        with stepping(backend):
            if STEPS[step][0] == "EXTEND":
                selected = indexer._get_topk_ragged(*arguments)
                given = torch.full_like(selected, 7)  # as a prefill graph gives it
                assert indexer._get_topk_ragged(*arguments, given) is given and (given[len(batch) :] == 7).all()
                scoring.check(given[: len(batch)], as_slots=True)
            else:
                selected = replayed(lambda: indexer._get_topk_paged(*arguments), backend.forward_metadata.dsa_seqlens_expanded)
    scoring.check(selected[: len(batch)], as_slots=True)
    assert selected[len(batch) :].tolist() == [[-1] * K] * 2


@in_sglang
def test_v32_keeps_the_first_and_latest_tokens_where_the_model_forces_them(device):
    from .engines.sglang_layers import serving, stepping, v32_indexer

    with serving():
        batch, scoring, backend, forward_batch = v32_scoring("verify", device)
        indexer = v32_indexer(index_init_tokens=2, index_local_tokens=3)
        with stepping(backend):
            selected = indexer._get_topk_paged(
                forward_batch, 0, scoring.q, scoring.weights[:, :, None], backend.get_indexer_metadata(0, forward_batch)
            )
    for scores in scoring.scores:
        scores[:2] = scores[-3:] = torch.inf
    scoring.check(selected[: len(batch)], as_slots=True)


@in_sglang
def test_without_the_top_k_stage_sglang_ranks_the_scores(device):
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend

    from .engines.sglang_layers import serving, stepping, v32_indexer

    with serving(), switched_off("sglang", "topk"):
        batch, scoring, backend, forward_batch = v32_scoring("decode", device)
        metadata = dataclasses.replace(
            backend.get_indexer_metadata(0, forward_batch), topk_backend=DSATopKBackend.TORCH, force_unfused_topk=True
        )
        with stepping(backend):
            selected = v32_indexer()._get_topk_paged(forward_batch, 0, scoring.q, scoring.weights[:, :, None], metadata)
    scoring.check(selected[: len(batch)])


@in_sglang
def test_v32_scores_gathered_keys(device):
    from .engines.sglang_layers import serving, v32_indexer

    batch = Batch(*STEPS["prefills"][1])
    scoring = Scoring(batch, device)
    slots = torch.cat(scoring.pages.slots)
    keys = scoring.keys[slots].to(E4M3).to(device), scoring.scales[slots, 0].to(device)
    starts = [sum(batch.lengths[:request]) for request in batch.requests]
    with serving():
        logits = v32_indexer()._mqa_logits(
            scoring.q, keys, scoring.weights, ints(starts, device), ints(starts, device) + ints(batch.seen, device)
        )
    assert logits.shape == (len(batch), len(slots)) and logits.stride(0) % 4 == 0
    for row, start, scores in zip(logits.cpu(), starts, scoring.scores, strict=True):
        assert row[start : start + len(scores)].tolist() == scores.tolist()


def some_of(slots):
    return slots[torch.randperm(len(slots))[:K]]


@pytest.mark.parametrize(
    ("step", "kernel", "row_bytes"),
    [
        ("decode", "fa3", 1152),
        ("verify", "fa3", 1152),
        ("decode", "flashmla_sparse", 1152),
        ("prefills", "flashmla_sparse", 1152),
        ("decode", "flashmla_kv", 656),
        ("draft", "flashmla_kv", 656),
        ("prefills", "flashmla_kv", 656),
    ],
)
@in_sglang
def test_v32_attends(device, step, kernel, row_bytes):
    from .engines.sglang_layers import forward_batch, serving, v32_backend, v32_metadata

    mode, requests = STEPS[step]
    batch = Batch(*requests)
    pages = Pages(batch.lengths)
    rows = Rows(pages, row_bytes, device)
    slots = [some_of(pages.slots[request][:seen]) for request, seen in zip(batch.requests, batch.seen, strict=True)]
    q = halves(len(batch) + 2 * (mode != "EXTEND"), HEADS, 576, device=device)  # data parallelism pads q, and not the selections
    latent, rope = q[:, :, :512].contiguous(), q[:, :, 512:].contiguous()
    sink = torch.randn(HEADS).to(device) if kernel == "flashmla_sparse" else None
    softcap = 2.0 if (step, kernel) == ("verify", "fa3") else 0.0
    layer = SimpleNamespace(
        layer_id=0, is_cross_attention=False, tp_q_head_num=HEADS, head_dim=576, v_head_dim=512, scaling=0.05, logit_cap=softcap
    )
    given = {"q_rope": rope, "topk_indices": padded([own.tolist() for own in slots], K, device), "attn_sink": sink}
    with (
        serving(dsa_prefill_backend=kernel, dsa_decode_backend=kernel),
        mock.patch("sglang.srt.layers.attention.dsa_backend.concat_mla_absorb_q_general", lambda *parts: torch.cat(parts, 2)),
    ):
        backend = v32_backend(row_bytes)
        pool = backend.token_to_kv_pool
        pool.kv_buffer[0] = rows.bytes.view(-1, 1, row_bytes).view(pool.store_dtype)
        backend.forward_metadata = v32_metadata(batch, pages, mode, device)
        forward, step = backend.forward_decode if mode == "DECODE" else backend.forward_extend, forward_batch(batch, mode, device)
        out = replayed(lambda: forward(latent, None, None, layer, step, **given), given["topk_indices"])
    assert out.ndim == (4 if kernel == "flashmla_kv" else 3)
    attended = [rows.values[own] for own in slots] + [rows.values[:0]] * (len(q) - len(batch))
    check_attention(out.view(-1, HEADS, 512), q, attended, 0.05, sink, softcap)


@pytest.mark.parametrize(("step", "rows_per_chunk"), [*((step, None) for step in STEPS), ("prefills", 8), ("verify", 4)])
@in_sglang
def test_v4_selects(device, step, rows_per_chunk):
    from sglang.srt.layers.attention.dsv4.metadata import PagedIndexerMetadata

    from .engines.sglang_layers import forward_batch, serving, v4_backend, v4_indexer

    mode, requests = STEPS[step]
    batch = Batch(*requests)
    scoring = Scoring(batch, device, ratio=4)
    lens = ints(scoring.lens, device)
    slots, positions = ints([[7] * K] * len(batch), device), ints([[7] * K] * len(batch), device)
    with serving(), mock.patch("sglang.srt.layers.attention.dsv4.indexer.plan_topk_v2"):
        backend, indexer = v4_backend(), v4_indexer()
        backend.token_to_kv_pool.c4_indexer_kv_pool.index_k_with_scale_buffer[0] = scoring.cache
        metadata = PagedIndexerMetadata(256, 64, scoring.pages.table[batch.requests].to(device), lens, use_topk_v2=False)
        metadata.rows_per_chunk = rows_per_chunk
        core = SimpleNamespace(positions=lens, c4_sparse_page_indices=slots, c4_sparse_raw_indices=positions)
        backend.forward_metadata = SimpleNamespace(indexer_metadata=metadata, core_metadata=core)
        backend._forward_prepare_normal = lambda **_: (scoring.q, scoring.weights[:, :, None])
        step = forward_batch(batch, mode, device)

        def run():
            indexer.forward(scoring.weights, scoring.weights, step, backend)

        run() if mode == "EXTEND" else replayed(run, lens)
    scoring.check(slots, as_slots=True)
    scoring.check(positions)


@pytest.mark.parametrize(
    ("step", "ratio", "padding"), [("decode", 4, 2), ("verify", 128, 0), ("prefills", 0, 0), ("prefills", 4, -1), ("prefills", 128, 0)]
)
@in_sglang
def test_v4_attends(device, step, ratio, padding):
    """`padding` is how many more rows q has than the metadata."""
    from sglang.srt.layers.attention.deepseek_v4_backend import DSV4AttnMetadata

    from .engines.sglang_layers import forward_batch, serving, v4_backend

    mode, requests = STEPS[step]
    batch = Batch(*requests)
    window_pages, compressed_pages = (
        Pages(batch.lengths, 256),
        Pages([length // (ratio or 4) for length in batch.lengths], 256 // (ratio or 4)),
    )
    window, compressed = (Rows(pages, 584, device, stride=576 * (pages.size + 4)) for pages in (window_pages, compressed_pages))
    tokens = list(zip(batch.requests, batch.seen, strict=True))
    near = [window_pages.slots[request][max(seen - 32, 0) : seen] for request, seen in tokens]
    far = [some_of(compressed_pages.slots[request][: ratio and seen // ratio]) for request, seen in tokens]
    near_lens, far_lens = ints([len(own) for own in near], device), ints([max(len(own), 1) for own in far], device)
    core = DSV4AttnMetadata(256, None, None, {}, None, None, padded([own.tolist() for own in near], 64, device), near_lens, K, (4, 128))
    if ratio == 4:
        core.c4_sparse_page_indices, core.c4_sparse_topk_lengths = padded([own.tolist() for own in far], 128, device), far_lens
    else:
        core.c128_page_indices, core.c128_topk_lengths_clamp1 = padded([own.tolist() for own in far], 64, device), far_lens
    q, sink = halves(len(batch) + padding, 64, 512, device=device), torch.randn(64).to(device)
    q[:, HEADS:] = torch.nan
    layer = SimpleNamespace(layer_id=[0, 4, 128].index(ratio), tp_q_head_num=HEADS, v_head_dim=512)
    with serving():
        backend, step = v4_backend(), forward_batch(batch, mode, device)
        pool = backend.token_to_kv_pool
        pool.swa_kv_pool.kv_buffer[layer.layer_id] = window.bytes
        (pool.c4_kv_pool if ratio == 4 else pool.c128_kv_pool).kv_buffer[0] = compressed.bytes
        backend.forward_metadata = SimpleNamespace(core_attn_metadata=core)
        assert not backend._use_sparse_prefill(step, num_qo_tokens=100_000)
        out = replayed(lambda: backend.forward(q, q, q, layer, step, ratio, save_kv_cache=False, attn_sink=sink), near_lens)
    assert out.shape == q.shape
    attended = [torch.cat([window.values[own], compressed.values[other]]) for own, other in zip(near, far, strict=True)]
    check_attention(out[:, :HEADS], q[:, :HEADS], [*attended, *[window.values[:0]] * 2][: len(q)], 512**-0.5, sink[:HEADS])
