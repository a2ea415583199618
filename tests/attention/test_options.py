"""Queries and keys in two tensors, a list for each KV head, the gate and `out_max`."""

import math

import pytest
import torch

from cute_topk import KVCache, Selected, jit, sparse_attention

from .problems import MODELS, Problem, integers

EACH_KERNEL = ["v32_h8", "v41_fp4_h64", "pair_h64", "gqa_fp8", "gqa_int8_f16", "dim72", "mixed_heads", "odd_pair"]
GROUPED = ["gqa", "gqa_int8_f16", "dim72", "dim8", "odd_pair", "v32_h8", "mla_h128"]


@pytest.mark.parametrize("model", EACH_KERNEL)
def test_a_query_in_two_tensors_gives_the_same_bits(device, model):
    problem = Problem(model, device, 2, k=70)
    for split in (8, problem.q.shape[2] - 16):
        problem.check_query_pair(split)


def test_the_values_of_a_pair_are_its_first_tensor_unless_told(device):
    problem = Problem("pair_h64", device, 2, k=70)
    [source] = problem.sources
    assert torch.equal(sparse_attention(problem.q, Selected(KVCache(source.cache.key), source.indices)), problem.check()[0])


def test_the_halves_of_a_key_may_have_different_strides(device):
    problem = Problem("pair_h64", device, 2, k=70)
    expected, (latent, rope) = problem.check()[0], problem.sources[0].cache.key
    problem.change(cache=KVCache((latent, rope.new_full((8, 70, 1, 72), math.nan)[:, 3:67, :, 8:].copy_(rope))))
    assert torch.equal(problem.run()[0], expected)


@pytest.mark.parametrize("model", GROUPED)
def test_a_list_for_each_kv_head(device, model):
    problem, kv_heads = Problem(model, device, 3, k=1, pages=12, page_size=32), MODELS[model].kinds[0].kv_heads
    problem.change(indices=integers(-20, 400, kv_heads, 3, 150, device=device).transpose(0, 1))
    problem.check()
    problem.change(counts=integers(0, 150, 3, device=device))
    problem.check()
    problem.change(counts=integers(-5, 160, kv_heads, 3, device=device, dtype=torch.int64).T)
    problem.check()
    problem.change(indices=problem.sources[0].indices[:, 0])
    problem.check()
    table, ends = integers(-1, 12, 3, 10, device=device), integers(100, 320, 3, device=device)
    problem.change(indices=integers(-1, 21, 3, kv_heads, 6, device=device), span=16, ends=ends, page_table=table)
    problem.check()


def test_lists_for_each_kv_head_beside_a_shared_one(device):
    problem = Problem("mixed_heads", device, 2, k=50)
    problem.sources[0] = Selected(problem.filled[0].cache, integers(-9, 512, 2, 4, 33, device=device))
    problem.check()


@pytest.mark.parametrize("model", EACH_KERNEL)
def test_the_gate_multiplies_the_output_and_leaves_the_lse(device, model):
    problem = Problem(model, device, 3, k=90)
    gate = problem.random_gate()
    gate[0, 0], gate[0, 1], gate[1, 0, :4] = math.inf, -math.inf, torch.tensor([6e4, -6e4, 200, -200], device=device)
    _, lse = problem.check(gate=gate, sink=torch.randn(problem.model.heads, device=device))
    assert torch.equal(lse, problem.run()[1])


@pytest.mark.parametrize("model", EACH_KERNEL)
def test_out_max_is_the_largest_score_of_the_rows_that_count(device, model):
    problem = Problem(model, device, 3, k=200)
    problem.change(counts=torch.tensor([200, 0, 2], device=device))
    problem.check_max(sink=torch.full([problem.model.heads], 9.0, device=device))
    problem.check_max(scale=-0.1, softcap=2.0)


@pytest.mark.parametrize("model", ["v32_h8", "gqa"])
def test_the_options_compile_nothing(gpu, model, monkeypatch):
    problem = Problem(model, gpu, 2, k=70)
    problem.check()
    monkeypatch.setattr(jit.library, "_object_code", None)
    problem.change(indices=integers(0, 512, 2, MODELS[model].kinds[0].kv_heads, 70, device=gpu))
    problem.check_max(gate=problem.random_gate())
    problem.check_query_pair(64)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile(device, backend):
    def attend(q, latent, rope, indices, counts, gate):
        out_max = q.new_empty(q.shape[:2], dtype=torch.float32)
        source = Selected(KVCache((latent, rope), value_dim=80), indices, counts=counts)
        return sparse_attention((q[..., :64], q[..., 64:]), source, gate=gate, out_max=out_max), out_max

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    for tokens in (2, 3):
        problem = Problem("odd_pair", device, tokens, k=1)
        lists = integers(0, 512, tokens, 2, 30, device=device), integers(1, 30, tokens, 2, device=device)
        inputs = problem.q, *problem.filled[0].cache.key, *lists, problem.random_gate()
        assert all(map(torch.equal, compiled(*inputs), attend(*inputs)))


@pytest.mark.parametrize("model", ["gqa", "dim72"])
def test_the_output_may_replace_the_gate(device, model):
    problem = Problem(model, device, 3, k=90)
    gate = problem.random_gate()
    expected, _ = problem.check(gate=gate)
    assert torch.equal(sparse_attention(problem.q, *problem.sources, gate=gate, out=gate), expected)
