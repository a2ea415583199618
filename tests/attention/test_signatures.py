"""What picks attention's kernels, and what does not."""

import weakref

import pytest
import torch

from cute_topk import KVCache, Selected, jit, signatures, sparse_attention
from cute_topk.kernels.contract import LIMITS
from cute_topk.signatures import AppendKV, Attention, CacheLayout, MergeAttention, OnnxPrologue

from .problems import BF16, F16, FP8, MODELS, V32, Model, Problem, integers, signature_of

MOST_KERNELS = 6


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("v32_h16", [CacheLayout(format="deepseek_v32")]),
        ("v4_h16", [CacheLayout(format="deepseek_v4")] * 2),
        ("mla_h16", [CacheLayout(dim=576, value_dim=512)]),
        ("mla_h16", (CacheLayout(dim=576, value_dim=512, dtype=BF16),)),
        ("gqa_fp8", [CacheLayout(dtype=FP8, kv_heads=2, dim=256, separate_values=True)]),
    ],
)
def test_a_written_signature_equals_one_taken_from_caches(model, layouts):
    written = Attention(dtype=BF16, heads=MODELS[model].heads, caches=layouts)
    assert {written} == {signature_of(MODELS[model])}
    assert eval(repr(written), {"torch": torch, **vars(signatures)}) == written


@pytest.mark.parametrize("arch", [arch for arch, limits in LIMITS.items() if limits.fp8])
@pytest.mark.parametrize("model", MODELS)
def test_the_number_of_kernels(model, arch):
    signature, limits = signature_of(MODELS[model]), LIMITS[arch]
    kernels = signature._variants(limits)
    assert 1 <= len(set(kernels)) == len(kernels) <= MOST_KERNELS
    assert all(kernel.smem_bytes <= limits.block_smem_bytes for kernel in kernels)
    assert len(AppendKV(dtype=signature.dtype, cache=signature.caches[0])._variants(limits)) == 1
    assert len(MergeAttention(dtype=signature.dtype)._variants(limits)) == 2
    assert len(OnnxPrologue(dtype=signature.dtype)._variants(limits)) == 1


def test_head_counts_share_kernels():
    kernels = {signature_of(Model(heads, (V32,)))._variants(LIMITS["sm_90a"]) for heads in range(1, 129)}
    assert len(kernels) <= 8


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CacheLayout(), "dim"),
        (lambda: CacheLayout(format="deepseek_v4", dim=576), "dim must be 512"),
        (lambda: CacheLayout(dim=64, dtype=torch.float32), "dtype"),
        (lambda: Attention(dtype=torch.float32, heads=8, caches=[CacheLayout(dim=64)]), "dtype"),
        (lambda: Attention(dtype=BF16, heads=8, caches=CacheLayout(dim=64)), "caches"),
        (lambda: Attention(dtype=BF16, heads=8, caches=[]), "caches"),
        (lambda: Attention(dtype=BF16, heads=8, caches=["deepseek_v32"]), "CacheLayout"),
        (lambda: Attention(dtype=BF16, heads=8, caches=[KVCache(torch.zeros(4, 64, dtype=BF16))]), "cache.key"),
        (lambda: Attention(dtype=BF16, heads=8, caches=[CacheLayout(dim=64, dtype=F16)]), "dtype"),
        (lambda: AppendKV(dtype=BF16, cache=CacheLayout(dim=64, dtype=F16)), "dtype"),
    ],
)
def test_bad_signatures(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_sizes_and_options_need_no_other_signature(gpu, monkeypatch, no_plans):
    asked, build = set(), jit.kernels
    monkeypatch.setattr(jit, "kernels", lambda signature, device: (asked.add(signature), build(signature, device))[1])
    for tokens, k, page_size in ((1, 1, 64), (2, 700, 5), (9, 33, 1)):
        problem = Problem("v32_h8", gpu, tokens, k, page_size=page_size)
        problem.check()
        problem.change(span=2, counts=integers(0, k + 1, tokens, device=gpu), page_table=integers(0, 8, 1, 9, device=gpu))
        problem.check(softcap=3, sink=torch.zeros(8, device=gpu), batch_invariant=True)
    assert asked == {signature_of(MODELS["v32_h8"])}


def test_no_tensor_is_kept_alive(device):
    q, key, indices = (
        torch.ones(1, 3, 8, dtype=F16, device=device),
        torch.ones(1, 4, 3, 8, dtype=F16, device=device),
        integers(0, 4, 1, 7, device=device),
    )
    signature = Attention(dtype=F16, heads=3, caches=[KVCache(key, key)])
    assert (sparse_attention(q, Selected(KVCache(key, key), indices)) == 1).all()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (q, key, indices)]
    del q, key, indices
    assert [storage() for storage in storages] == [None] * 3 and signature.heads == 3
