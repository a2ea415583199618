"""Faults that users of other sparse attention kernels have reported. The last of them, a write before a check, is in test_onnxruntime."""

import math
from dataclasses import replace

import pytest
import torch

from cute_topk import Selected, sparse_attention

from .problems import BF16, INT32, INT_MAX, INT_MIN, MODELS, V32, Model, Problem, assert_near, integers


@pytest.mark.parametrize("model", MODELS)
def test_nan_in_every_unselected_slot(device, model):
    unselected = torch.arange(512, device=device) % 3 == 0
    results = []
    for poison in (math.nan, 0.0):
        problem = Problem(model, device, 3, k=1, poisoned=(unselected, poison))
        indices = integers(0, 512, 3, 150, device=device)
        indices = indices.masked_fill(unselected[indices], -1)
        indices[:, 141:] = 3
        problem.change(indices=indices, counts=torch.tensor([141, 5, 0], device=device))
        results.append(problem.check())
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("model", MODELS)
def test_no_valid_index_and_one_in_the_last_column(device, model):
    problem = Problem(model, device, 2, k=1)
    indices = torch.full((2, 515), -1, dtype=INT32, device=device)
    problem.change(indices=indices.clone())
    indices[1, -1] = 77
    problem.sources[-1] = replace(problem.sources[-1], indices=indices)
    out, lse = problem.check()
    assert (out[0] == 0).all() and (lse[0] == -math.inf).all()
    row = problem.filled[-1].values[77]
    assert_near(out[1], row.repeat_interleave(problem.model.heads // len(row), 0), torch.finfo(out.dtype).eps)


@pytest.mark.parametrize("model", MODELS)
def test_invalid_indices_pages_counts_and_requests_are_ignored(device, model):
    problem = Problem(model, device, 6, k=1)
    indices = integers(0, 512, 6, 100, device=device)
    indices[:, 10:16] = torch.tensor([-2, INT_MAX, INT_MIN, 512, 2**30, 2**30 + 1], device=device)
    table = torch.tensor([[3, -1, 8, 0, INT_MAX, INT_MIN, 7, 1], [*range(8)]], dtype=INT32, device=device)
    counts = torch.tensor([INT_MAX, 60, INT_MIN, 100, 100, 100], dtype=INT32, device=device)
    problem.change(indices=indices, counts=counts)
    problem.check()
    problem.change(page_table=table, requests=torch.tensor([0, 1, 0, -1, 2, 2**32], device=device))
    problem.check()
    problem.change(span=4)  # 2^30 * 4 wraps to 0 in 32 bits
    problem.check()


@pytest.mark.parametrize("model", ["mla_h16", "mla_h128", "v32_h8"])
def test_one_layer_of_a_pool(device, model):
    problem = Problem(model, device, 2, k=200)
    contiguous, _ = problem.check()
    cache = problem.filled[0].cache
    pool = cache.key.new_full((8, 3, *cache.key.shape[1:]), 255)
    problem.change(cache=replace(cache, key=pool[:, 1].copy_(cache.key)))
    assert torch.equal(problem.run()[0], contiguous)


@pytest.mark.large
@pytest.mark.parametrize("model", ["v32_h8", "mla_h128", "v4_f16"])
def test_pages_beyond_32_bit_offsets(device, model):
    page_stride, pages = 1_077_120, torch.tensor([1993, 1994, 3988], device=device)
    problem = Problem(model, device, 2, k=150, pages=3)
    low, _ = problem.check()
    [source] = problem.sources
    key = source.cache.key
    far = key.new_empty(3989, page_stride // key.element_size())[:, : key[0].numel()].view(3989, *key.shape[1:])
    far[pages] = key
    slots = (pages[source.indices // 64] * 64 + source.indices % 64).to(INT32)
    problem.change(cache=replace(source.cache, key=far), indices=slots)
    assert torch.equal(problem.run()[0], low)
    problem.change(indices=source.indices, page_table=pages.to(INT32)[None])
    assert torch.equal(problem.run()[0], low)


@pytest.mark.parametrize(
    "model", [*(Model(heads, (V32,)) for heads in (1, 8, 12, 16, 60)), MODELS["gqa"]], ids=lambda model: str(model.heads)
)
def test_head_counts_need_no_padding(device, model):
    problem = Problem(model, device, 3, k=130)
    pool = problem.q.new_full((3, model.heads + 8, model.kinds[0].value_dim), 7)
    assert_near(sparse_attention(problem.q, *problem.sources, out=pool[:, :-8]), problem.expected()[0])
    assert (pool[:, -8:] == 7).all()


@pytest.mark.parametrize("model", ["v32_h8", "v32_h64", "mla_h16", "mla_h128", "v4_h16", "gqa", "dim8", "dim1024"])
def test_large_scores(device, model):
    problem = Problem(model, device, 2, k=700)
    problem.q *= 30
    problem.check()


@pytest.mark.parametrize("model", ["v32_h8", "v32_h64", "mixed_formats"])
def test_v32_scales_that_are_not_powers_of_two(device, model):
    """Narrowed to bfloat16, every one of these scales would shrink by about 0.3%, and the output with them."""
    torch.manual_seed(1)
    scales = (((1 + torch.rand(512, 4, device=device) / 2) / 64).to(BF16).float().view(INT32) + 0x7F00).view(torch.float32)
    problem = Problem(model, device, 4, k=200, v32_scales=scales)
    problem.check()
    problem.q *= 0.125
    out, expected = problem.check()[0].double(), problem.expected()[0]
    assert abs((out * expected).sum() / expected.square().sum() - 1) < 1e-3


def test_v32_scales_of_any_magnitude_and_sign(device):
    torch.manual_seed(1)
    scales = torch.randn(512, 4, device=device) / 64 * torch.tensor([1, 1e-12, 0, 1], device=device)
    Problem("v32_h8", device, 2, k=200, v32_scales=scales).check()


@pytest.mark.large
@pytest.mark.parametrize("model", ["dim8", "gqa_int8_f16"])
def test_more_tokens_than_a_grid_has_rows(device, model):
    problem = Problem(model, device, 70, k=3, pages=1)
    expected, _ = problem.expected()
    [source] = problem.sources
    out = sparse_attention(problem.q.repeat(1000, 1, 1), Selected(source.cache, source.indices.repeat(1000, 1)))
    assert_near(out.unflatten(0, (1000, 70)), expected.expand(1000, -1, -1, -1))


@pytest.mark.parametrize("model", ["v32_h8", "mla_h128", "gqa", "dim72"])
def test_lse_is_a_natural_logarithm(device, model):
    problem = Problem(model, device, 1, k=8)
    problem.q.zero_()
    _, lse = problem.run()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(8)), atol=1e-5, rtol=0)
