"""One small call of each operation, for the rules that hold for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import cute_topk
from cute_topk import IndexCache, KVCache, Selected

BF16, INT32 = torch.bfloat16, torch.int32


class Call(NamedTuple):
    run: Callable  # takes the tensors below, in order
    tensors: dict
    written: str  # the one that it overwrites with a result of its inputs

    def __call__(self, **changed):
        return self.run(*(self.tensors | changed).values())


def calls(device, seed=0):
    torch.manual_seed(seed)

    def normal(*shape, dtype=BF16):
        return torch.randn(shape, device=device).to(dtype)

    def below(limit, *shape):
        return torch.randperm(limit, device=device, dtype=INT32)[: torch.Size(shape).numel()].view(shape).clone()

    rows, mla = {"logits": normal(2, 100, dtype=torch.float32), "lens": below(10, 2) + 90}, normal(2, 16, 1, 576)
    scored = {"q": normal(2, 64, 128), "weights": normal(2, 64), "keys": normal(2, 64, 1, 128)}
    return {
        "indexer_topk": Call(
            lambda logits, lens, out: cute_topk.indexer_topk(logits, lens, 8, order="index", out=out),
            rows | {"out": below(99, 2, 8)},
            "out",
        ),
        "block_max": Call(
            lambda logits, lens, out: cute_topk.block_max(logits, lens, out=out), rows | {"out": normal(2, 11, dtype=torch.float32)}, "out"
        ),
        "sparse_attention": Call(
            lambda q, key, indices, sink, out: cute_topk.sparse_attention(
                q, Selected(KVCache(key, value_dim=512), indices), sink=sink, out=out
            ),
            {"q": normal(2, 16, 576), "key": mla, "indices": below(32, 2, 9), "sink": normal(16), "out": normal(2, 16, 512)},
            "out",
        ),
        "merge_attention": Call(
            lambda outs, lses, out: cute_topk.merge_attention(outs, lses, out=out),
            {"outs": normal(3, 2, 4, 8), "lses": normal(3, 2, 4, dtype=torch.float32), "out": normal(2, 4, 8)},
            "out",
        ),
        "indexer_logits": Call(
            lambda q, weights, keys, out: cute_topk.indexer_logits(q, weights, IndexCache(keys), None, out=out),
            scored | {"out": normal(2, 128, dtype=torch.float32)},
            "out",
        ),
        "indexer_select": Call(
            lambda q, weights, keys, out: cute_topk.indexer_select(q, weights, IndexCache(keys), None, 8, order="index", out=out),
            scored | {"out": below(99, 2, 8)},
            "out",
        ),
        "append_index": Call(
            lambda keys, slots, cache: cute_topk.append_index(IndexCache(cache), keys, slots),
            {"keys": normal(128, 128), "slots": below(128, 128), "cache": normal(2, 64, 1, 128)},
            "cache",
        ),
        "append_kv": Call(
            lambda key, slots, cache: cute_topk.append_kv(KVCache(cache), key, None, slots),
            {"key": normal(32, 1, 576), "slots": below(32, 32), "cache": mla.clone()},
            "cache",
        ),
    }


NAMES = list(calls("cpu"))
