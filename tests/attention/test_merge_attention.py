"""`merge_attention` against float64."""

import math

import pytest
import torch

from cute_topk import merge_attention

from .problems import BF16, F16, Problem

DTYPES = [BF16, F16, torch.float32]


def check(outs, lses, sink=None, out=None, out_lse=None):
    out_lse = lses.new_full(lses.shape[1:], math.nan) if out_lse is None else out_lse
    result = merge_attention(outs, lses, sink=sink, out=out, out_lse=out_lse)
    assert result.dtype == outs.dtype and (out is None or result is out)
    lses = lses.double().where(lses.isfinite(), -math.inf)
    lse = lses.logsumexp(0)
    weights = (lses - (lse if sink is None else torch.logaddexp(lse, sink.double()))).exp().nan_to_num(0)
    expected = (outs.double().nan_to_num(0, 0, 0) * weights[..., None]).sum(0)
    torch.testing.assert_close(result.double(), expected, rtol=torch.finfo(outs.dtype).eps, atol=5e-6)
    torch.testing.assert_close(out_lse.double(), lse, rtol=1e-6, atol=2e-6)
    return result


def parts_of(shape, dtype, device):
    torch.manual_seed(0)
    return torch.randn(shape, device=device).to(dtype), torch.randn(shape[:3], device=device) * 3


@pytest.mark.parametrize("shape", [(1, 1, 1, 8), (2, 3, 16, 512), (4, 2, 5, 72), (9, 7, 3, 13), (0, 2, 2, 8), (3, 0, 2, 8)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_shapes(device, dtype, shape):
    outs, lses = parts_of(shape, dtype, device)
    check(outs, lses)
    check(outs, lses, sink=torch.randn(shape[2], device=device).to(dtype) + 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_infinite_lses_are_empty_parts(device, dtype):
    outs, lses = parts_of((6, 4, 4, 16), dtype, device)
    lses[:, 0], lses[:5, 1], lses[1::2, 2], lses[2, 0] = -math.inf, -math.inf, math.inf, math.inf
    outs[lses.isinf()] = math.nan
    result = check(outs, lses, sink=torch.tensor([-math.inf, math.inf, 0, 1e4], device=device))
    assert (result[0] == 0).all() and torch.equal(result[1, 0], outs[5, 1, 0])


def test_lses_far_from_zero(device):
    outs, lses = parts_of((6, 3, 2, 16), torch.float32, device)
    check(outs, lses + torch.tensor([1e4, -1e4, 0], device=device)[:, None])
    check(outs, lses * 100)


@pytest.mark.parametrize("margin", [1, 8])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strides(device, dtype, margin):
    outs, lses = parts_of((2, 5, 3, 24 + margin), dtype, device)
    outs, lses = outs.permute(2, 0, 1, 3)[..., margin:], lses.permute(2, 0, 1)
    out_pool, lse_pool = outs.new_full((5, 3, 24 + 2 * margin), 7), lses.new_full((5, 2, 2), 7)
    out, lse = out_pool[:, 1:, margin:-margin].transpose(0, 1), lse_pool[..., 0].T
    check(outs, lses, out=out, out_lse=lse)
    out.fill_(7), lse.fill_(7)
    assert (out_pool == 7).all() and (lse_pool == 7).all()


@pytest.mark.large
def test_many_tokens(device):
    check(*parts_of((2, 70_000, 1, 8), BF16, device))


def test_merged_parts_equal_one_attention(device):
    problem = Problem("v32_h8", device, 2, k=150)
    [source], sink = problem.sources, torch.randn(8, device=device) + 5
    parts = []
    for indices in (source.indices[:, :100], source.indices[:, :0], source.indices[:, 100:]):
        problem.change(indices=indices)
        parts.append(problem.run())
    problem.sources, lse = [source], torch.empty(2, 8, device=device)
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    problem.judge(merge_attention(outs, lses, sink=sink, out_lse=lse), lse, sink=sink)
