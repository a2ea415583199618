"""The FlashMLA adapter."""

import math
from dataclasses import replace

import pytest
import torch

from cute_topk.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

from .problems import INT32, Problem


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


@pytest.mark.parametrize("return_log2_lse", [None, True, False])
def test_prefill(device, return_log2_lse):
    problem = Problem("mla_h16", device, 3, k=90)
    lengths, sink = torch.tensor([90, 0, 31], dtype=INT32, device=device), torch.randn(16, device=device) + 3
    problem.change(counts=lengths)
    [source] = problem.sources
    source.indices[:, :2] = torch.tensor([-1, 512], device=device)
    arguments = problem.q, source.cache.key.flatten(0, 1), source.indices[:, None], 0.05, 512, sink, lengths
    out, max_logits, lse = flash_mla_sparse_fwd(*arguments, return_log2_lse=return_log2_lse)
    if return_log2_lse is False:
        assert max_logits is None and lse is None
        assert torch.equal(out, flash_mla_sparse_fwd(*arguments)[0])
        return
    judge(problem, out, lse * math.log(2) if return_log2_lse else lse, scale=0.05, sink=sink)
    for use in (lambda: max_logits.float(), lambda: torch.exp(max_logits)):
        with pytest.raises((AttributeError, ValueError), match="max_logits is not supported"):
            use()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": None}, "dense decoding"),
        ({"causal": True}, "causal"),
        ({"is_fp8_kvcache": False}, "is_fp8_kvcache"),
        ({"descale_k": torch.ones(1)}, "descale_k"),
        ({"head_dim_v": 256}, "head_dim_v"),
        ({"kv_format": "V41"}, "kv_format"),
        ({"k_cache": torch.zeros(1, 64, 1, 528, dtype=torch.uint8)}, "V4.1"),
        ({"k_cache": torch.zeros(1, 64, 1, 288, dtype=torch.uint8)}, "V4.1"),
        ({"extra_k_cache": torch.zeros(1, 64, 1, 656, dtype=torch.uint8)}, "extra_indices_in_kvcache"),
        ({"topk_length": torch.zeros(2, dtype=INT32)}, "topk_length"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(**decode_arguments(Problem("v32_h8", "cpu", 2, k=4), 2) | change)
