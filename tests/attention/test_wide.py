"""The wide kernel, which small calls would not choose: few blocks with many tokens each, and tokens split over a cluster."""

import pytest
import torch

from cute_topk import Window, jit, sparse_attention
from cute_topk.kernels.attention.arguments import Plan
from cute_topk.kernels.attention.wide import config as wide

from .problems import F16, Kind, Model, Problem, integers

RAGGED = Model(72, (Kind(dim=512), Kind(dim=512, split=200)), F16)  # a second block with few heads, no RoPE channels, two sources


@pytest.fixture(params=[1, 2, 3, 4], ids=["three_blocks", "cluster2", "cluster3", "cluster4"])
def wide_only(request, monkeypatch, gpu):
    if not jit.device_of(torch.empty(1, device=gpu)).limits.wgmma:
        pytest.skip("the wide kernel needs sm_90")
    asked = []

    def plans(shape, device, work):
        asked.append(shape)
        [kernel] = [kernel for kernel in wide.variants(shape, device.limits) if kernel.split_kv == (request.param > 1)]
        yield Plan(1, kernel, request.param, None if kernel.split_kv else 3)

    monkeypatch.setattr(wide, "plans", plans)
    with jit.pretend(sm_count=20 + request.param):  # plans are remembered for each device, and no other test uses these
        yield
    assert asked


pytestmark = pytest.mark.usefixtures("wide_only")
every_model = pytest.mark.parametrize("model", ["mla_h128", "pair_h64", pytest.param(RAGGED, id="ragged")])


@every_model
def test_tokens_of_every_length_follow_each_other(gpu, model):
    """Runs of empty and one-tile tokens put each kind of stage at each place of the ring."""
    counts = torch.tensor([0, 0, 0, 0, 1, 32, 0, 33, 400, 0, 64, 5, 0, 0, 97, 160, 1, 1, 1, 0, 290], device=gpu)
    problem = Problem(model, gpu, len(counts), k=400)
    problem.change(counts=counts)
    problem.check(sink=torch.randn(problem.model.heads, device=gpu) + 3)


@every_model
def test_maxima_that_keep_rising(gpu, model):
    problem = Problem(model, gpu, 4, k=300)
    problem.q *= 30
    problem.check()
    problem.check(scale=-0.02)
    problem.check(scale=0.0)
    problem.check(softcap=30.0)


@every_model
def test_tables_spans_and_windows(gpu, model):
    problem = Problem(model, gpu, 6, k=1, pages=12, page_size=40)
    table, ends = integers(-1, 13, 3, 11, device=gpu), integers(0, 500, 6, device=gpu)
    problem.change(indices=integers(-2, 170, 6, 50, device=gpu), span=3, ends=ends, page_table=table)
    problem.check()
    problem.sources[0] = Window(problem.filled[0].cache, ends - 130, ends, page_table=table)
    problem.check()


@every_model
def test_nan_stays_in_the_tokens_that_select_it(gpu, model):
    """Neither stale rows in the ring nor stale sums in registers reach the block's next token."""
    problem = Problem(model, gpu, 9, k=200)
    indices = integers(-100, 448, 9, 200, device=gpu)
    problem.change(indices=indices)
    clean, _ = problem.check()
    key = problem.filled[0].cache.key
    (key[1] if isinstance(key, tuple) else key)[7].view(torch.uint8).fill_(255)
    indices[:3, 100:] = 7 * 64
    out, _ = problem.run()
    assert out[:3].isnan().all() and torch.equal(out[3:], clean[3:])


@every_model
def test_a_gate_the_largest_score_and_a_query_in_two_tensors(gpu, model):
    problem = Problem(model, gpu, 5, k=200)
    problem.change(counts=torch.tensor([200, 3, 0, 128, 200], device=gpu))
    problem.check_max(gate=problem.random_gate())
    gate = problem.random_gate()
    expected, _ = problem.check(gate=gate)
    assert torch.equal(sparse_attention(problem.q, *problem.sources, gate=gate, out=gate), expected)
    problem.check_max(scale=-0.05)
    problem.check_query_pair(problem.q.shape[2] - 64)
    problem.check_query_pair(40)
