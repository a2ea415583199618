"""Mistakes raise an error that names the argument, before anything is written."""

import pytest
import torch

from cute_topk import IndexCache, KVCache, append_index, indexer_logits, indexer_select
from cute_topk.signatures import AppendIndex, Indexer, IndexLayout

from .problems import BF16, CANARY, F16, FP8, Problem

MISTAKES = [
    (lambda p: {"q": p.q.float()}, "q must be"),
    (lambda p: {"q": p.q[0]}, "q must have shape"),
    (lambda p: {"q": p.q[..., :64]}, "q must have shape"),
    (lambda p: {"q": p.q.repeat(1, 3, 1), "weights": None}, "1 to 128 heads"),
    (lambda p: {"q": p.q[:, :0], "weights": None}, "1 to 128 heads"),
    (lambda p: {"q": p.q.repeat(1, 1, 2)[..., ::2]}, "q must be contiguous"),
    (lambda p: {"cache": IndexCache(p.keys[:, :, None].to(BF16))}, "q, with keys of torch.bfloat16"),
    (lambda p: {"weights": p.weights[:1]}, "weights must have shape"),
    (lambda p: {"weights": p.weights.double()}, "weights must be"),
    (lambda p: {"weights": p.weights.to("meta")}, "weights must be on"),
    (lambda p: {"cache": p.cache.keys}, "cache must be an IndexCache"),
    (lambda p: {"cache": KVCache(p.cache.keys)}, "cache must be an IndexCache"),
    (lambda p: {"cache": IndexCache(p.cache.keys[:, :, 0])}, "cache.keys must have shape"),
    (lambda p: {"cache": IndexCache(p.cache.keys[..., :68])}, "cache.keys must have rows of 132 bytes"),
    (lambda p: {"cache": IndexCache(p.cache.keys[..., :128])}, "cache.keys must have rows of"),
    (lambda p: {"cache": IndexCache(p.cache.keys[:, ::2])}, "contiguous within each page"),
    (lambda p: {"cache": IndexCache(p.cache.keys, p.scales)}, "cache.scales must be None"),
    (lambda p: {"cache": IndexCache(p.keys[:, :, None], p.scales[:, 1:])}, "cache.scales must have shape"),
    (lambda p: {"cache": IndexCache(p.keys[:, :, None], p.scales.half())}, "cache.scales must be"),
    (lambda p: {"lens": p.lens[:1]}, "lens must have shape"),
    (lambda p: {"next_n": 3}, "next_n must divide the 4 rows of q"),
    (lambda p: {"ends": p.lens.repeat(2)}, "lens and ends"),
    (lambda p: {"compress_ratio": 0}, "compress_ratio"),
    (lambda p: {"page_table": p.lens.long()[:, None]}, "page_table must be"),
    (lambda p: {"page_table": p.lens.new_zeros(3, 1)}, "must divide"),
    (lambda p: {"page_table": p.lens.new_zeros(2, 2048), "cache": IndexCache(p.keys[:1, :1, None].expand(1, 1 << 20, 1, 128))}, "2\\^31"),
    (lambda p: {"page_table": None, "requests": p.lens.repeat(2)}, "requests"),
]


@pytest.mark.parametrize(("change", "message"), MISTAKES)
@pytest.mark.parametrize("selects", [False, True])
def test_a_mistake_in_what_is_scored(device, selects, change, message):
    problem = Problem("h64", device, [100, 70], 2)
    out = torch.full((4, 64), CANARY, device=device, dtype=torch.int32 if selects else torch.float32)
    arguments = {"q": problem.q, "weights": problem.weights, "cache": problem.cache, "lens": problem.lens, **problem.options, "out": out}
    with pytest.raises((TypeError, ValueError), match=message):
        (indexer_select if selects else indexer_logits)(**arguments | change(problem), **({"k": 64} if selects else {}))
    assert (out == CANARY).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.run(out=p.weights.half()), "out must be"),
        (lambda p: p.run(out=p.weights[:3]), "out must have shape"),
        (lambda p: p.run(out=p.weights[:1].expand(4, 64)), "out must not overlap"),
        (lambda p: indexer_logits(p.q, None, p.cache, None, relu=1), "relu"),
        (lambda p: p.select(0), "k must be"),
        (lambda p: p.select(None), "k must be"),
        (lambda p: p.select(5000, order="index"), "k must be at most 4096"),
        (lambda p: p.select(8, order="up"), "order"),
        (lambda p: p.select(8, as_slots=1), "as_slots"),
        (lambda p: p.select(8, fill=2**31), "fill"),
        (lambda p: p.select(64, out_values=p.weights.half()), "out_values"),
        (lambda p: append_index(p.cache, p.q[0], p.lens), "keys must be"),
        (lambda p: append_index(p.cache, p.weights[:2], p.lens), "keys must have shape"),
        (lambda p: append_index(p.cache, p.q[0].half(), p.lens), "slots must have shape"),
        (lambda p: append_index(p.cache, p.q[0, :2].half(), p.lens, round_scale="ue8m0"), "round_scale"),
        (lambda p: append_index(IndexCache(p.cache.keys[:1].expand(2, -1, -1, -1)), p.q[0, :2].half(), p.lens), "overlap"),
        (lambda p: IndexLayout(dim=96), "dim"),
        (lambda p: IndexLayout(dtype=torch.int8), "dtype"),
        (lambda p: Indexer(dtype=F16, heads=8, cache=IndexLayout(dtype=BF16)), "dtype"),
        (lambda p: Indexer(dtype=FP8, heads=129, cache=p.cache), "heads"),
        (lambda p: Indexer(dtype=FP8, heads=8, cache=p.cache, order="index"), "order"),
        (lambda p: AppendIndex(dtype=FP8, cache=p.cache), "dtype"),
        (lambda p: AppendIndex(dtype=BF16, cache="packed"), "cache"),
    ],
)
def test_other_mistakes(device, call, message):
    problem = Problem("h64", device, [100, 70], 2)
    before = problem.cache.keys.clone()
    with pytest.raises((TypeError, ValueError), match=message):
        call(problem)
    assert torch.equal(problem.cache.keys, before)


def test_a_signature_takes_its_layout_from_a_cache():
    problem = Problem("h64", "cpu", [1])
    assert Indexer(dtype=FP8, heads=64, cache=problem.cache) == Indexer(dtype=FP8, heads=64, cache=IndexLayout())
