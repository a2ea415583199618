"""Mistakes that the host can see are refused by name, before anything is written."""

import math
from dataclasses import fields

import pytest
import torch

from cute_topk import KVCache, Selected, Window, append_kv, merge_attention, sparse_attention

from .problems import BF16, F16, FP8, INT8, INT32


class Tensors:
    """Makes the tensors of a call. The defaults are valid together."""

    def __init__(self, device):
        self.device = device

    def __call__(self, *shape, dtype=BF16):
        return torch.full(shape, 7.0, device=self.device).to(dtype)

    def integers(self, *shape):
        return self(*shape, dtype=INT32)

    def floats(self, *shape):
        return self(*shape, dtype=torch.float32)

    def packed(self, *shape):
        return self(*shape, dtype=torch.uint8)

    def cache(self, dtype=BF16, dim=16, **options):
        return KVCache(self(3, 4, 2, dim, dtype=dtype), **options)

    def selected(self, cache=None, **options):
        return Selected(cache or self.cache(), options.pop("indices") if "indices" in options else self.integers(2, 5), **options)


BAD_CACHES = [
    (lambda t: t(3, 4, 2, 16), "cache must be a KVCache"),
    (lambda t: KVCache(None), "cache.key must be a torch.Tensor"),
    (lambda t: KVCache(t(12, 2, 16)), "cache.key must have shape"),
    (lambda t: t.cache(F16), "cache.key must be torch.bfloat16, torch.int8 or torch.float8_e4m3fn, got torch.float16"),
    (lambda t: t.cache(torch.float8_e5m2), "cache.key"),
    (lambda t: t.cache(torch.uint8), "needs the format"),
    (lambda t: t.cache(dim=12), "dim must be a multiple of 8"),
    (lambda t: t.cache(dim=1032), "dim must be from 8 to 1024"),
    (lambda t: t.cache(dim=32), "dim, 32|2, 32"),
    (lambda t: t.cache(format="nvfp4_ds_mla"), "cache.format"),
    (lambda t: t.cache(value_dim=24), "value_dim must be at most"),
    (lambda t: t.cache(value_dim=4), "value_dim"),
    (lambda t: t.cache(value_dim=8.0), "value_dim must be an integer"),
    (lambda t: t.cache(value=t(3, 4, 2, 16), value_dim=8), "value_dim must be None or the width"),
    (lambda t: t.cache(value=t(3, 4, 1, 16)), "cache.value must have shape"),
    (lambda t: t.cache(value=t(3, 4, 2, 16, dtype=INT8)), "cache.value must be torch.bfloat16"),
    (lambda t: t.cache(key_scale=t.floats(1)), "cache.key_scale is for int8"),
    (lambda t: t.cache(INT8, key_scale=0.5), "cache.key_scale must be a torch.Tensor"),
    (lambda t: t.cache(FP8, key_scale=t(1)), "cache.key_scale must be torch.float32"),
    (lambda t: t.cache(INT8, key_scale=t.floats(2)), "cache.key_scale must have one element or shape"),
    (lambda t: t.cache(INT8, value_scale=t.floats(1)), "cache.value_scale must be None"),
    (lambda t: KVCache(t(3, 4, 2, 20)[..., :16]), "cache.key must have rows aligned"),
    (lambda t: KVCache(t(3, 4, 2, 24)[..., 4:20]), "cache.key must have rows aligned"),
    (lambda t: KVCache(t(3, 4, 2, 32)[..., ::2]), "cache.key must be contiguous"),
    (lambda t: KVCache(t(1, 1, 2, 16).expand(2**16, 2**15, 2, 16)), "fewer than 2\\^31 slots"),
    (lambda t: KVCache((t(3, 4, 2, 8),) * 3), "cache.key"),
    (lambda t: KVCache((t(3, 4, 2, 8), t(3, 5, 2, 8))), "cache.key"),
    (lambda t: KVCache((t(3, 4, 2, 8), t(3, 4, 2, 8, dtype=F16))), "cache.key"),
    (lambda t: KVCache((t(3, 4, 2, 12), t(3, 4, 2, 4))), "cache.key.* aligned"),
    (lambda t: KVCache((t(3, 4, 2, 8, dtype=INT8),) * 2), "cache.key"),
    (lambda t: KVCache((t.packed(3, 4, 1, 512), t.packed(3, 4, 1, 144)), format="deepseek_v32"), "cache.key"),
    (lambda t: KVCache(t.packed(3, 4, 1, 528), format="deepseek_v4"), "as 'deepseek_v32_no_rope' or 'deepseek_v41' has"),
    (lambda t: KVCache(t.packed(3, 4, 1, 352), format="deepseek_v32"), "no supported format"),
    (lambda t: KVCache(t.packed(3, 4, 2, 656), format="deepseek_v32"), "cache.key must have shape"),
    (lambda t: KVCache(t.packed(3, 4, 1, 656), format="deepseek_v32", value_dim=576), "value_dim must be 512"),
    (lambda t: KVCache(t.packed(3, 4, 1, 656), format="deepseek_v32", key_scale=t.floats(1)), "cache.key_scale must be None"),
    (lambda t: KVCache(t.packed(3, 4, 1, 592)[..., :584], format="deepseek_v4"), "contiguous within each page"),
    (lambda t: KVCache(t.packed(3, 3, 1, 584), format="deepseek_v4"), "aligned"),
]

BAD_ATTENTION = [
    *[(lambda t, cache=cache: {"sources": [Selected(cache(t), t.integers(2, 5))]}, message) for cache, message in BAD_CACHES],
    (lambda t: {"q": [1.0]}, "q must be a torch.Tensor"),
    (lambda t: {"q": t.floats(2, 4, 16)}, "q must be torch.float16 or torch.bfloat16"),
    (lambda t: {"q": t(2, 64)}, "q must have shape"),
    (lambda t: {"q": t(2, 3, 16)}, "heads must be a multiple"),
    (lambda t: {"q": t(2, 4, 24)[..., 4:20]}, "q must have rows aligned"),
    (lambda t: {"q": (t(2, 4, 16),)}, "q"),
    (lambda t: {"q": (t(2, 4, 8), None)}, "q"),
    (lambda t: {"q": (t(2, 4, 8), t(2, 2, 8))}, "q.*shape"),
    (lambda t: {"q": (t(2, 4, 8), t(2, 4, 8, dtype=F16))}, "q.*bfloat16"),
    (lambda t: {"q": (t(2, 4, 12), t(2, 4, 4))}, "q"),
    (lambda t: {"q": (t(2, 4, 8), t(2, 4, 16)[..., 4:12])}, "q.*aligned"),
    (lambda t: {"sources": [t.selected(indices=t.integers(2, 4, 5))]}, "indices must have shape"),
    (lambda t: {"sources": [t.selected(indices=t.integers(2, 2, 5), counts=t.integers(2, 4))]}, "counts"),
    (lambda t: {"gate": t(2, 4, 8)}, "gate must have shape"),
    (lambda t: {"gate": t.floats(2, 4, 16)}, "gate must be torch.bfloat16"),
    (lambda t: {"gate": t(2, 4, 20)[..., :16]}, "gate must have rows aligned"),
    (lambda t: {"out_max": t(2, 4)}, "out_max must be torch.float32"),
    (lambda t: {"out_max": t.floats(2, 1).expand(2, 4)}, "out_max must not overlap"),
    (lambda t: {"sources": []}, "sources"),
    (lambda t: {"sources": [t.selected()] * 3}, "sources"),
    (lambda t: {"sources": [t.cache()]}, "sources must be Selected or Window"),
    (lambda t: {"sources": [t.selected(), t.selected(t.cache(value_dim=8))]}, "same dim and value_dim"),
    (lambda t: {"sources": [t.selected(indices=None)]}, "indices"),
    (lambda t: {"sources": [t.selected(indices=t.integers(2, 5).long())]}, "indices must be torch.int32"),
    (lambda t: {"sources": [t.selected(indices=t.integers(3, 5))]}, "indices must have shape"),
    (lambda t: {"sources": [t.selected(indices=t.integers(2, 5).to("meta"))]}, "indices must be on"),
    (lambda t: {"sources": [t.selected(counts=t.integers(3))]}, "counts"),
    (lambda t: {"sources": [t.selected(ends=t.floats(2))]}, "ends"),
    (lambda t: {"sources": [t.selected(span=0)]}, "span"),
    (lambda t: {"sources": [t.selected(span=1.0)]}, "span"),
    (lambda t: {"sources": [t.selected(span=2**30)]}, "span"),
    (lambda t: {"sources": [t.selected(requests=t.integers(2))]}, "requests"),
    (lambda t: {"sources": [t.selected(page_table=t.integers(3, 2))]}, "page_table"),
    (lambda t: {"sources": [Window(t.cache(), None, t.integers(2))]}, "starts"),
    (lambda t: {"sources": [Window(t.cache(), t.integers(2), 5)]}, "ends"),
    (lambda t: {"scale": math.inf}, "scale"),
    (lambda t: {"scale": t.floats(1)}, "scale"),
    (lambda t: {"softcap": -1}, "softcap"),
    (lambda t: {"sink": t.floats(3)}, "sink"),
    (lambda t: {"sink": t.integers(4)}, "sink"),
    (lambda t: {"batch_invariant": "yes"}, "batch_invariant"),
    (lambda t: {"out": t(2, 4, 8)}, "out must have shape"),
    (lambda t: {"out": t.floats(2, 4, 16)}, "out must be torch.bfloat16"),
    (lambda t: {"out": t(1, 4, 16).expand(2, 4, 16)}, "out must not overlap"),
    (lambda t: {"out": t(2, 4, 20)[..., :16]}, "out must have rows aligned"),
    (lambda t: {"out_lse": t(2, 4)}, "out_lse"),
    (lambda t: {"out_lse": t.floats(2, 1).expand(2, 4)}, "out_lse must not overlap"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_ATTENTION)
def test_sparse_attention(device, changes, message):
    t = Tensors(device)
    out_lse = t.floats(2, 4)
    call = {"q": t(2, 4, 16), "sources": [t.selected()], "out_lse": out_lse} | changes(t)
    with pytest.raises((ValueError, TypeError), match=message):
        sparse_attention(call.pop("q"), *call.pop("sources"), **call)
    assert (out_lse == 7).all()


def test_alignment_is_checked_again_for_a_known_layout(device):
    t = Tensors(device)
    pool, source = t(2, 4, 24), t.selected()
    assert (sparse_attention(pool[..., :16], source) == 7).all()
    with pytest.raises(ValueError, match="aligned"):
        sparse_attention(pool[..., 4:20], source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[(lambda t, cache=cache: {"cache": cache(t)}, message) for cache, message in BAD_CACHES],
        (lambda t: {"cache": KVCache(t(1, 4, 2, 16).expand(3, 4, 2, 16))}, "cache.key must not overlap"),
        (lambda t: {"cache": t.cache(value=t(3, 4, 2, 16))}, "value must be a torch.Tensor"),
        (lambda t: {"cache": t.cache(value=t(3, 4, 2, 16)), "value": t(2, 2, 8)}, "value must have shape"),
        (lambda t: {"value": t(2, 2, 16)}, "value must be None"),
        (lambda t: {"key": t(2, 32)}, "key must have shape"),
        (lambda t: {"key": t.floats(2, 2, 16)}, "key must be torch.float16 or"),
        (lambda t: {"slots": None}, "slots"),
        (lambda t: {"slots": t.integers(3)}, "slots"),
    ],
)
def test_append_kv(device, changes, message):
    t = Tensors(device)
    call = {"cache": t.cache(), "key": -t(2, 2, 16), "value": None, "slots": t.integers(2)} | changes(t)
    with pytest.raises((ValueError, TypeError), match=message):
        append_kv(**call)
    for field in fields(KVCache):
        rows = getattr(call["cache"], field.name, None)
        assert not isinstance(rows, torch.Tensor) or rows.ndim < 4 or (rows[:3, :4].float() == 7).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda t: {"outs": [t(2, 4, 16)] * 3}, "outs must be a torch.Tensor"),
        (lambda t: {"outs": t(2, 4, 16)}, "outs must have shape"),
        (lambda t: {"outs": t(3, 2, 4, 0)}, "value_dim"),
        (lambda t: {"lses": t(3, 2, 4)}, "lses must be torch.float32"),
        (lambda t: {"lses": t.floats(3, 4, 2)}, "lses must have shape"),
        (lambda t: {"sink": t.floats(2)}, "sink"),
        (lambda t: {"out": t(2, 4, 16, dtype=F16)}, "out must be torch.bfloat16"),
        (lambda t: {"out_lse": t.floats(1, 4).expand(2, 4)}, "out_lse must not overlap"),
    ],
)
def test_merge_attention(device, changes, message):
    t = Tensors(device)
    out_lse = t.floats(2, 4)
    with pytest.raises((ValueError, TypeError), match=message):
        merge_attention(**{"outs": t(3, 2, 4, 16), "lses": t.floats(3, 2, 4), "out_lse": out_lse} | changes(t))
    assert (out_lse == 7).all()
