"""Tokens that are shared out among spare blocks, and batches that are cut into two launches."""

import itertools
import math

import pytest
import torch

from cute_topk import Window, jit, sparse_attention
from cute_topk.kernels.attention import config as dispatch
from cute_topk.kernels.attention.arguments import Plan
from cute_topk.kernels.attention.decode import config as decode
from cute_topk.ops import workspace

from .problems import INT32, INT_MAX, INT_MIN, Problem, assert_near, integers

SLOTS, PAGES = 40_000, 625  # of a table, whose pages lie in a far smaller cache
each_kernel = pytest.mark.parametrize("model", ["v32_h8", "v32_h16", "v32_h64", "v4_h64", "gqa_fp8", "mixed_heads", "dim1024"])


class Scratch:
    """A workspace of the test's own."""

    def __init__(self, device):
        self.counters = torch.zeros(workspace.MOST_HEADERS, dtype=torch.int64, device=device)
        self.partials = torch.full((workspace.MOST_LIST_BYTES,), 255, dtype=torch.uint8, device=device)  # NaN in every type
        self.size = 0

    def acquire(self, device, count, size):
        assert count <= len(self.counters) and size <= len(self.partials)
        self.size = max(self.size, size)
        return workspace.Workspace(self.counters.data_ptr(), self.partials.data_ptr(), ())

    def was_used(self):
        """Since this was last asked."""
        used = bool((self.partials != 255).any())
        assert not self.counters.any() and (self.partials[self.size :] == 255).all()
        self.partials.fill_(255)
        return used


@pytest.fixture
def scratch(gpu, monkeypatch, no_plans):
    scratch = Scratch(gpu)
    monkeypatch.setattr(workspace, "acquire", scratch.acquire)
    return scratch


def with_windows(model, device, lengths, **filling):
    """The last source becomes a window of these lengths."""
    problem = Problem(model, device, len(lengths), k=70, **filling)
    starts = integers(0, 50, len(lengths), device=device)
    ends = starts + torch.tensor(lengths, dtype=INT32, device=device)
    problem.sources[-1] = Window(problem.filled[-1].cache, starts, ends, page_table=integers(-1, 8, 1, PAGES, device=device))
    return problem


def mostly_short(tokens, long):
    """`long` has the lengths of some tokens."""
    return [long.get(token, token * 37 % 200) for token in range(tokens)]


@each_kernel
@pytest.mark.parametrize("tokens", [33, 67, 600])
def test_long_windows_among_short_ones(gpu, scratch, model, tokens):
    problem = with_windows(model, gpu, mostly_short(tokens, {0: 21_000, 17: 39_001, 32: 9_000}))
    problem.check()
    assert scratch.was_used()


@each_kernel
def test_every_option_is_applied_once(gpu, scratch, model):
    problem = with_windows(model, gpu, mostly_short(67, {66: 30_000}))
    problem.check_max(sink=torch.randn(problem.model.heads, device=gpu) + 9, gate=problem.random_gate(), softcap=5.0)
    assert scratch.was_used()
    gate = problem.random_gate()
    expected, _ = problem.check(gate=gate)
    assert torch.equal(sparse_attention(problem.q, *problem.sources, gate=gate, out=gate), expected)


@pytest.mark.parametrize("tokens", [3, 20, 300])
@pytest.mark.parametrize(("model", "heads"), [("v4_h64", 16), ("v4_h64", 32), ("v41_fp4_h64", 32), ("v32_h64", 32)])
def test_each_size_of_block_shares_tokens_out(gpu, scratch, monkeypatch, model, heads, tokens):
    """With 32 heads and two sources the gather warps find the share alone, and 300 tokens are more than they have threads."""
    if not jit.device_of(scratch.counters).limits.wgmma:
        pytest.skip("needs sm_90")

    def plans(shape, device, work):
        yield Plan(1, next(kernel for kernel in decode.variants(shape, device.limits) if kernel.heads == heads and kernel.shares), 2)

    monkeypatch.setattr(decode, "plans", plans)
    problem = with_windows(model, gpu, mostly_short(tokens, {1: 30_000, tokens - 1: 17_001}))
    problem.check()
    problem.check_max(gate=problem.random_gate())
    assert scratch.was_used()


@pytest.mark.parametrize("model", ["v32_h16", "dim72"])
@pytest.mark.parametrize("length", [300, 20_000])
def test_equal_windows_in_a_full_wave_are_left_whole(gpu, scratch, model, length):
    with_windows(model, gpu, [length] * 200).check()
    assert not scratch.was_used()


@pytest.mark.parametrize("model", ["v32_h16", "gqa"])
def test_a_long_list_is_shared_out_by_its_counts(gpu, scratch, model):
    problem = Problem(model, gpu, 67, k=20_000)
    problem.sources[0].indices[5, 100:] = -1  # so most of its parts have no row
    problem.change(counts=torch.tensor(mostly_short(67, {5: 20_000, 40: 15_555}), device=gpu))
    problem.check()
    assert scratch.was_used()


@pytest.mark.parametrize("family", ["sm_80", "sm_89", "sm_120"])
@pytest.mark.parametrize("model", ["mla_h16", "dim72", "mixed_heads"])
def test_the_general_kernel_cuts_a_small_batch_into_parts(gpu, scratch, family, model):
    with jit.pretend(family=family):
        Problem(model, gpu, 1 if family == "sm_120" else 2, k=4096).check_max()
    assert scratch.was_used()


@pytest.mark.parametrize("score", [3.1e5, -1e33])
@pytest.mark.parametrize("model", ["v32_h16", "v32_h64"])
def test_parts_that_share_one_large_score_give_their_mean(gpu, scratch, model, score):
    problem = with_windows(model, gpu, mostly_short(67, {3: 25_000}), last_channel=3.0)
    problem.q.zero_()
    mean, _ = problem.expected()
    problem.q[..., -1] = 1.0
    assert_near(problem.run(scale=score / 3)[0], mean)
    assert scratch.was_used()


@pytest.mark.parametrize("model", ["v32_h16", "dim72"])
def test_a_graph_replays_with_any_bounds(gpu, model):
    problem = with_windows(model, gpu, mostly_short(40, {}))
    window, extremes = problem.sources[-1], torch.tensor([INT_MIN, -1, 0, 100, 9_000, SLOTS, INT_MAX], dtype=INT32, device=gpu)
    problem.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = problem.run()
    for changed in (1, 2, 5, 20, 40):
        for bound in (window.starts, window.ends):
            bound[:changed] = extremes[integers(0, len(extremes), changed, device=gpu)]
        window.starts[0], window.ends[0] = INT_MIN, INT_MAX
        out.fill_(math.nan)
        graph.replay()
        problem.judge(out, lse)


@pytest.fixture
def cut_after_seven(monkeypatch, no_plans):
    def cut_in_two(shape, device, tokens, *rest, **options):
        parts = {own: choose(shape, device, len(own), *rest, **options) for own in (range(7), range(7, tokens))}
        return [choice._replace(tokens=own) for own, [choice] in parts.items()]

    choose = dispatch.choose
    monkeypatch.setattr(dispatch, "choose", cut_in_two)


@pytest.mark.parametrize("model", ["v32_h64", "v4_h64", "mla_h128", "dim72"])
def test_the_second_launch_finds_its_own_tokens(gpu, cut_after_seven, model):
    """Each token has its own query, list, count, request and outputs, and a request's tokens lie on both sides of the cut."""
    problem = Problem(model, gpu, 9, k=120)
    problem.change(counts=integers(0, 120, 9, device=gpu), page_table=integers(0, 8, 3, 8, device=gpu))
    problem.check_max(gate=problem.random_gate())


@pytest.mark.cuda_only
def test_the_next_call_sees_what_both_launches_wrote(gpu, cut_after_seven):
    """The second launch has little to attend to, so it is done long before the first. Its queries are the first's last outputs."""
    problem, graph = Problem("v4_h16", gpu, 9, k=2000), torch.cuda.CUDAGraph()
    problem.change(counts=torch.tensor([2000] * 7 + [1, 1], dtype=INT32, device=gpu))
    steps = problem.q.new_zeros(12, 11, *problem.q.shape[1:])
    steps[0, :9] = problem.q

    def run(between):
        for q, out in itertools.pairwise(steps):
            sparse_attention(q[:9], *problem.sources, scale=1.0, out=out[2:])
            between()

    run(torch.cuda.synchronize)
    expected = steps.clone()
    with torch.cuda.graph(graph):
        run(lambda: None)
    steps[1:, 2:] = math.nan
    graph.replay()
    assert torch.equal(steps, expected)


@pytest.mark.large
@pytest.mark.parametrize("model", ["v32_h64", "mla_h128"])
def test_one_token_more_than_a_wave(gpu, model):
    problem = Problem(model, gpu, torch.cuda.get_device_properties(gpu).multi_processor_count + 1, k=2048)
    problem.change(ends=integers(400, 513, problem.tokens, device=gpu))
    problem.check()
