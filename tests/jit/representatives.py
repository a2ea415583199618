"""Signatures that between them reach every kernel family and every cache format."""

import torch

from cute_topk.signatures import (
    AppendIndex,
    AppendKV,
    Attention,
    BlockMax,
    CacheLayout,
    Indexer,
    IndexLayout,
    MergeAttention,
    OnnxPrologue,
    TopK,
)

BF16, F16 = torch.bfloat16, torch.float16

MLA = CacheLayout(dim=576, value_dim=512)
GROUPED = CacheLayout(kv_heads=2, dim=256, separate_values=True)
INT8 = CacheLayout(dtype=torch.int8, kv_heads=2, dim=128, separate_values=True)
FP8 = CacheLayout(dtype=torch.float8_e4m3fn, kv_heads=2, dim=256, separate_values=True)
PAIR = CacheLayout(dim=576, value_dim=512, key_split=512)
V32, NO_ROPE, V4, V41, FP4 = (CacheLayout(format=f"deepseek_{name}") for name in ("v32", "v32_no_rope", "v4", "v41", "v41_fp4"))

FOR_ANY_GPU = [
    TopK(dtype=torch.float32, k=2048),
    TopK(dtype=torch.float32, k=16384),
    TopK(dtype=BF16, k=512, order="index"),
    TopK(dtype=F16, k=4096, order="value"),
    BlockMax(dtype=BF16),
    Attention(dtype=BF16, heads=128, caches=[MLA]),
    Attention(dtype=BF16, heads=8, caches=[PAIR]),
    Attention(dtype=BF16, heads=24, caches=[GROUPED]),
    Attention(dtype=F16, heads=8, caches=[INT8]),
    Attention(dtype=BF16, heads=2, caches=[CacheLayout(dim=1024, separate_values=True)]),
    AppendKV(dtype=F16, cache=INT8),
    MergeAttention(dtype=BF16),
    Indexer(dtype=BF16, heads=64, cache=IndexLayout()),
    Indexer(dtype=F16, heads=4, cache=IndexLayout(dtype=F16, dim=256)),
    AppendIndex(dtype=BF16, cache=IndexLayout()),
    OnnxPrologue(dtype=F16, int8_cache=True),
]
WITH_FP8 = [
    Attention(dtype=BF16, heads=16, caches=[V32]),
    Attention(dtype=BF16, heads=64, caches=[V4, V4]),
    Attention(dtype=BF16, heads=8, caches=[NO_ROPE]),
    Attention(dtype=BF16, heads=8, caches=[V41, FP4]),
    Attention(dtype=BF16, heads=24, caches=[FP8]),
    *(AppendKV(dtype=BF16, cache=layout) for layout in (FP8, V32, NO_ROPE, V4, V41, FP4)),
]
REPRESENTATIVES = FOR_ANY_GPU + WITH_FP8


def served_by(limits):
    return REPRESENTATIVES if limits.fp8 else FOR_ANY_GPU
