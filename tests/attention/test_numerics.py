"""Scores, scales and caps of a size at which a careless order of rounding shows."""

import pytest
import torch

from cute_topk import merge_attention

from .problems import BF16, FP8, INT8, Kind, Model, Problem, assert_near, grouped

EACH_KERNEL = ["v32_h8", "v32_h64", "v4_h16", "v4_h64", "mla_h16", "mla_h128", "mixed_formats"]


@pytest.mark.parametrize("softcap", [1e-45, 1e-3, 1e3, 1e6, 1e9, 3e38])
@pytest.mark.parametrize("model", ["v32_h8", "mla_h128", "dim72"])
def test_a_softcap_of_any_size(device, model, softcap):
    problem = Problem(model, device, 2, k=150)
    problem.q *= 3
    problem.check(softcap=softcap)


@pytest.mark.parametrize(("tokens", "k"), [(1, 64), (2, 333), pytest.param(140, 200, marks=pytest.mark.large)])
@pytest.mark.parametrize("score", [-(2.0**25), 3.1e5, 7.7e7, -1.3e12, -1e33])
@pytest.mark.parametrize("model", EACH_KERNEL)
def test_rows_that_share_one_large_score_give_their_mean(device, model, score, tokens, k):
    """The rows differ in their scales, but not in the one channel that the query looks at."""
    problem = Problem(model, device, tokens, k, last_channel=3.0)
    problem.q.zero_()
    mean, _ = problem.expected()
    problem.q[..., -1] = 1.0
    out, lse = problem.run(scale=score / 3)
    assert_near(out, mean)
    torch.testing.assert_close(lse, torch.full_like(lse, score), atol=8, rtol=1e-6)


@pytest.mark.parametrize("model", EACH_KERNEL)
def test_large_scores_in_some_heads_leave_the_others_alone(device, model):
    problem = Problem(model, device, 2, k=400, last_channel=1.0)
    problem.q[:, 1::3] = 0
    expected, _ = problem.expected(scale=0.1)
    problem.q[:, 1::3, -1] = 2.0**30
    assert_near(problem.run(scale=0.1)[0], expected)


@pytest.mark.parametrize("model", ["v32_h8", "v32_h64"])
def test_a_large_score_that_comes_after_ordinary_ones(device, model):
    scales = torch.full((512, 4), 2.0**-6, device=device)
    scales[7] = 2.0**12
    problem = Problem(model, device, 2, k=2048, v32_scales=scales)
    indices = problem.sources[0].indices
    indices[indices == 7], indices[:, 1500] = 8, 7
    problem.check()


@pytest.mark.parametrize("stored", [INT8, FP8], ids=str)
def test_two_sources_with_channel_scales_and_widely_spread_scores(device, stored):
    kind = grouped(2, 128, stored, "channel")
    Problem(Model(8, (kind, kind), BF16), device, 4, k=256).check(scale=4 * 128**-0.5)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_autocast_and_a_low_matmul_precision_change_nothing(device, dtype):
    problem = Problem(Model(16, (Kind(),), dtype), device, 2, k=300)
    problem.q *= 4
    out, lse = problem.check()
    parts = torch.stack([out, -out]), torch.stack([lse, lse - 1])
    merged, precision = merge_attention(*parts), torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("medium")
        with torch.autocast(device.type, BF16):
            assert torch.equal(problem.run()[0], out) and torch.equal(merge_attention(*parts), merged)
    finally:
        torch.set_float32_matmul_precision(precision)
