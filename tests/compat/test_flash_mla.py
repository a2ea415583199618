"""The FlashMLA adapter, called as that library's own users, vLLM, SGLang and TensorRT-LLM call it."""

import math
from dataclasses import replace

import pytest
import torch

from cute_topk.compat.flash_mla import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_decoding_metadata,
    get_mla_metadata,
)
from cute_topk.signatures import Attention, CacheLayout

from ..attention.problems import BF16, INT32, MODELS, V4, Kind, Model, Problem, assert_near, fill, integers, multiplicities, signature_of
from .flash_mla_caches import packed_problem

V4_PREFILL = Model(16, (Kind(dim=512),))
PACKED = [("deepseek_v32_no_rope",), ("deepseek_v41", "deepseek_v41_fp4")]
SIGNATURES = [signature_of(MODELS[name]) for name in ("v32_h16", "v32_h64", "v4_h16", "v4_h64", "mla_h16", "mla_h128")]
SIGNATURES += [signature_of(V4_PREFILL), *(Attention(dtype=BF16, heads=16, caches=[CacheLayout(format=f) for f in own]) for own in PACKED)]


def padded(q, heads, value):
    """NaN stands for heads that the engine leaves uninitialised."""
    return torch.nn.functional.pad(q, (0, 0, 0, heads - q.shape[1]), value=value)


def largest_scores(problem, scale):
    [filled], [source] = problem.filled, problem.sources
    scores = problem.q.double() @ filled.keys[:, 0].T * scale
    return scores.masked_fill(multiplicities(source, problem.tokens)[:, None] == 0, -math.inf).amax(2)


def decode_arguments(problem, per_request):
    q, [source, *_] = problem.q.unflatten(0, (-1, per_request)), problem.sources
    schedule, splits = get_mla_metadata()
    arguments = {"q": q, "k_cache": source.cache.key, "block_table": None, "cache_seqlens": None, "head_dim_v": 512}
    return arguments | {"tile_scheduler_metadata": schedule, "num_splits": splits, "indices": source.indices.view(len(q), per_request, -1)}


def judge(problem, out, lse, **options):
    assert not (lse == -math.inf).any()
    problem.judge(out, lse.masked_fill(lse == math.inf, -math.inf), **options)


def test_v32_decode(device):
    problem = Problem("v32_h16", device, 6, k=100)
    problem.sources[0].indices[3] = -1
    arguments = decode_arguments(problem, 2)
    out, lse = flash_mla_with_kvcache(
        *list(arguments.values())[:7], 0.07, False, True, arguments["indices"], use_legacy=True, kv_format="V32"
    )
    assert out.shape == (3, 2, 16, 512) and lse.shape == (3, 16, 2) and (lse[1, :, 1] == math.inf).all()
    judge(problem, out.flatten(0, 1), lse.mT.flatten(0, 1), scale=0.07)


@pytest.mark.parametrize("per_request", [1, 2])
def test_v4_decode_with_an_extra_cache(device, per_request):
    problem = Problem("v4_h16", device, 4, k=70)
    lengths = torch.tensor([[70, 3, 0, 9], [11, 0, 0, 70]], dtype=INT32, device=device)[:, : 4 // per_request]
    problem.sources = [replace(s, counts=n.repeat_interleave(per_request)) for s, n in zip(problem.sources, lengths, strict=True)]
    extra, sink = problem.sources[1], torch.randn(16, device=device) + 3
    out, lse = flash_mla_with_kvcache(
        **decode_arguments(problem, per_request),
        attn_sink=sink,
        extra_k_cache=extra.cache.key.view(torch.float8_e4m3fn),
        extra_indices_in_kvcache=extra.indices.view(-1, per_request, 70),
        topk_length=lengths[0],
        extra_topk_length=lengths[1],
        enable_batch_invariant=True,
    )
    judge(problem, out.flatten(0, 1), lse.mT.flatten(0, 1), sink=sink)


@pytest.mark.parametrize(("page_size", "length"), [(64, None), (1, 50)])
def test_vllm_v32_decode_is_one_request_of_padded_heads(device, page_size, length):
    problem = Problem("v32_h16", device, 3, k=128, pages=512 // page_size, page_size=page_size)
    [source], lengths = problem.sources, length and torch.tensor([length], dtype=INT32, device=device)
    source.indices[1, 20:] = -1
    out, lse = flash_mla_with_kvcache(
        q=padded(problem.q, 64, 0)[None],
        k_cache=source.cache.key,
        block_table=torch.empty(1, 1, dtype=INT32, device=device),
        head_dim_v=512,
        cache_seqlens=torch.full((1,), 163840, dtype=INT32, device=device),
        tile_scheduler_metadata=get_mla_metadata()[0],
        is_fp8_kvcache=True,
        indices=source.indices[None],
        softmax_scale=0.07,
        topk_length=lengths,
    )
    problem.change(counts=None if lengths is None else lengths.expand(3))
    judge(problem, out[0, :, :16], lse[0, :16].T, scale=0.07)


def v4_decode(problem, q, sink, **options):
    """The call that both engines make for V4 and V4.1: a window's cache, and beside it the compressed one."""
    lengths = integers(1, 64, 2, problem.tokens, device=problem.device)
    problem.sources = window, extra = [replace(source, counts=own) for source, own in zip(problem.sources, lengths, strict=True)]
    return flash_mla_with_kvcache(
        q=q.unsqueeze(1),
        k_cache=window.cache.key,
        block_table=None,
        head_dim_v=512,
        tile_scheduler_metadata=get_mla_metadata()[0],
        cache_seqlens=None,
        is_fp8_kvcache=True,
        indices=window.indices[:, None],
        topk_length=window.counts,
        softmax_scale=0.05,
        attn_sink=sink,
        extra_k_cache=extra.cache.key,
        extra_indices_in_kvcache=extra.indices[:, None],
        extra_topk_length=extra.counts,
        **options,
    )


@pytest.mark.parametrize(("engine", "extra_page_size"), [("vllm", 64), ("vllm", 2), ("sglang", 64)])
def test_v4_decode_with_uninitialised_heads(device, engine, extra_page_size):
    problem = Problem("v4_h16", device, 3, k=128)
    problem.filled[1] = fill(V4, BF16, device, 512 // extra_page_size, extra_page_size)
    problem.sources[1] = replace(problem.sources[1], cache=problem.filled[1].cache)
    sink = torch.nn.functional.pad(torch.randn(16, device=device) + 3, (0, 48), value=-math.inf)
    output = problem.q.new_full((3, 64, 512), math.nan)
    options = {"out": output.unsqueeze(1)} if engine == "vllm" else {"use_legacy": True}
    out, lse = v4_decode(problem, padded(problem.q, 64, math.nan), sink, **options)
    assert out is options.get("out", out) and out.shape == (3, 1, 64, 512)
    judge(problem, out[:, 0, :16], lse[:, :16, 0], scale=0.05, sink=sink[:16])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_v41_decode_over_fp8_and_fp4(device, engine):
    problem, sink = packed_problem(PACKED[1], device, 3, k=64), torch.randn(16, device=device) + 3
    options = {"out": problem.q.new_full((3, 1, 16, 512), math.nan)} if engine == "vllm" else {"use_legacy": False}
    out, lse = v4_decode(problem, problem.q, sink, **options)
    judge(problem, options.get("out", out)[:, 0], lse[..., 0], scale=0.05, sink=sink)


@pytest.mark.parametrize("kv_format", ["V32", "V32_NO_ROPE"])
def test_sglang_fp8_decode_with_a_schedule_of_tensors(device, kv_format):
    problem = Problem("v32_h16", device, 3, k=128) if kv_format == "V32" else packed_problem(PACKED[0], device, 3, k=128)
    [source], lens = problem.sources, torch.full((8,), 128, dtype=INT32, device=device)
    source.indices[2] = -1
    shape = {"num_q_tokens_per_head_k": 16, "num_heads_k": 1, "num_heads_q": 16, "is_fp8_kvcache": True, "topk": 128}
    schedule, splits = get_mla_metadata(cache_seqlens=lens, **shape)  # for the largest batch, and then refreshed for this one
    new_schedule, new_splits = get_mla_metadata(cache_seqlens=lens[:3], **shape)
    assert schedule.shape == new_schedule.shape and (splits.shape, new_splits.shape) == ((9,), (4,))
    out, lse = flash_mla_with_kvcache(
        q=problem.q[:, None],
        k_cache=source.cache.key.view(torch.float8_e4m3fn),
        cache_seqlens=lens[:3],
        head_dim_v=512,
        tile_scheduler_metadata=schedule.copy_(new_schedule),
        num_splits=splits[:4].copy_(new_splits),
        topk_length=None,
        softmax_scale=0.07,
        indices=source.indices.unsqueeze(1),
        block_table=torch.empty((3, 0), dtype=INT32, device=device),
        is_fp8_kvcache=True,
        kv_format=kv_format,
    )
    judge(problem, out.view(-1, 16, 512), lse.view(-1, lse.shape[1]), scale=0.07)


def test_the_forms_of_a_schedule():
    lens = torch.ones(3, dtype=INT32)
    schedule, splits = get_mla_metadata(lens, 16, 1)
    assert isinstance(schedule, FlashMLASchedMeta) and schedule.tile_scheduler_metadata is None and splits is None
    tensors = get_mla_decoding_metadata(lens, 16, 1, 16, True, 128, use_legacy=True)
    assert [(tensor.ndim, tensor.dtype) for tensor in tensors] == [(2, INT32), (1, INT32)]
    assert FlashMLASchedMeta(tile_scheduler_metadata=tensors[0], num_splits=tensors[1]).num_splits is tensors[1]


def test_decode_into_a_slice_of_heads(device):
    problem = Problem("v32_h16", device, 4, k=40)
    buffer = problem.q.new_zeros(2, 2, 24, 512)
    _, lse = flash_mla_with_kvcache(**decode_arguments(problem, 2), out=buffer[:, :, :16])
    judge(problem, buffer.flatten(0, 1)[:, :16], lse.mT.flatten(0, 1))
    assert not buffer[:, :, 16:].any()


@pytest.mark.parametrize("return_log2_lse", [None, True, False])
def test_prefill_statistics(device, return_log2_lse):
    problem = Problem("mla_h16", device, 3, k=90)
    lengths, sink = torch.tensor([90, 0, 31], dtype=INT32, device=device), torch.randn(16, device=device) + 9
    problem.change(counts=lengths)
    [source] = problem.sources
    source.indices[:, :2] = torch.tensor([-1, 512], device=device)
    arguments = problem.q, source.cache.key.flatten(0, 1), source.indices[:, None], 0.05, 512, sink, lengths
    out, max_logits, lse = flash_mla_sparse_fwd(*arguments, use_legacy=True, return_log2_lse=return_log2_lse)
    if return_log2_lse is False:
        assert max_logits is None and lse is None
        assert_near(out, problem.expected(scale=0.05, sink=sink)[0])
        return
    to_natural = math.log(2) if return_log2_lse else 1
    judge(problem, out, lse * to_natural, scale=0.05, sink=sink)
    assert max_logits.dtype == torch.float32 and max_logits.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close(max_logits.double() * to_natural, largest_scores(problem, 0.05), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("with_out", [False, True])
def test_bfloat16_rows_with_uninitialised_heads(device, with_out):
    """vLLM's call for V3.2 and GLM-5. SGLang's and TensorRT-LLM's are the same without `out`."""
    problem = Problem("mla_h16", device, 3, k=128)
    problem.change(counts=torch.tensor([128, 1, 77], dtype=INT32, device=device))
    [source], given = problem.sources, problem.q.new_full((3, 128, 512), math.nan) if with_out else None
    arguments = padded(problem.q, 128, math.nan), source.cache.key.view(-1, 1, 576), source.indices.view(3, 1, -1), 0.05
    out, _, lse = flash_mla_sparse_fwd(*arguments, topk_length=source.counts, out=given)
    assert given is None or out is given
    judge(problem, out[:, :16], lse[:, :16], scale=0.05)


@pytest.mark.parametrize("return_log2_lse", [None, False])
def test_vllm_v4_prefill_writes_a_slice_of_tokens_and_heads(device, return_log2_lse):
    problem = Problem(V4_PREFILL, device, 3, k=128)
    problem.change(counts=torch.tensor([128, 0, 77], dtype=INT32, device=device))
    [source], sink = problem.sources, torch.randn(64, device=device) + 3
    q, output = problem.q.new_full((5, 64, 512), math.nan), problem.q.new_full((5, 64, 512), 7)
    q[1:4, :16] = problem.q
    flash_mla_sparse_fwd(
        q=q[1:4, :16],
        kv=source.cache.key.view(-1, 1, 512),
        indices=source.indices.unsqueeze(1),
        sm_scale=0.05,
        attn_sink=sink[:16],
        topk_length=source.counts,
        out=output[1:4, :16],
        return_log2_lse=return_log2_lse,
    )
    assert_near(output[1:4, :16], problem.expected(scale=0.05, sink=sink[:16])[0])
    output[1:4, :16] = 7
    assert (output == 7).all()


def rows_of(size):
    return torch.zeros(1, 64, 1, size, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": None}, "dense decoding"),
        ({"causal": True}, "causal"),
        ({"is_fp8_kvcache": False}, "is_fp8_kvcache"),
        ({"descale_k": torch.ones(1)}, "descale_k"),
        ({"head_dim_v": 256}, "head_dim_v"),
        ({"heads_per_group": 16}, "heads_per_group"),
        ({"kv_format": "V41"}, "kv_format"),
        ({"kv_format": "V32_NO_ROPE"}, "kv_format"),
        ({"k_cache": rows_of(352)}, "k_cache must have rows of .* got 352"),
        ({"k_cache": rows_of(528), "use_legacy": True}, "scales follow each page"),
        ({"k_cache": rows_of(528), "kv_format": "V41"}, "scales follow each page"),
        ({"k_cache": rows_of(288), "use_legacy": True}, "scales follow each page"),
        ({"k_cache": rows_of(288), "kv_format": "V32_NO_ROPE"}, "kv_format"),
        ({"k_cache": rows_of(528), "tile_scheduler_metadata": torch.zeros(1, 8, dtype=INT32)}, "ambiguous"),
        ({"extra_k_cache": rows_of(656)}, "extra_indices_in_kvcache"),
        ({"topk_length": torch.zeros(4, dtype=INT32)}, "topk_length"),
        ({"out": torch.zeros(4, 8, 512, dtype=BF16)}, "out must have shape"),
        ({"out": torch.zeros(2, 3, 8, 512, dtype=BF16)[:, :2]}, "out must have one stride"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(**decode_arguments(Problem("v32_h8", "cpu", 4, k=4), 2) | change)


def test_out_in_vllms_position_is_refused():
    problem = Problem("mla_h16", "cpu", 2, k=4)
    [source], out = problem.sources, problem.q.new_zeros(2, 16, 512)
    with pytest.raises(TypeError, match="out must be given by keyword"):
        flash_mla_sparse_fwd(problem.q, source.cache.key.flatten(0, 1), source.indices[:, None], 0.05, 512, None, None, out)
    *first, indices = decode_arguments(Problem("v32_h16", "cpu", 2, k=4), 1).values()
    with pytest.raises(TypeError, match="out must be given by keyword"):
        flash_mla_with_kvcache(*first, None, False, True, indices, None, None, None, None, None, out[:, None])
