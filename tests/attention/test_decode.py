"""Each decode kernel at cluster sizes that small calls would not choose."""

from dataclasses import replace

import pytest
import torch

from cute_topk import jit
from cute_topk.kernels.attention.arguments import Plan, Work
from cute_topk.kernels.attention.decode import config as decode
from cute_topk.kernels.contract import LIMITS

from ..recording import H100
from .problems import F16, MODELS, Model, Problem, assert_near, grouped, signature_of

NARROW = Model(20, (grouped(1, 64),), F16)  # fewer columns of values than warps, and a last block with few heads
KERNELS = [
    *(("v32_h64", heads) for heads in (8, 16, 32, 64)),
    *(("v4_h64", heads) for heads in (8, 16, 32, 64)),
    *(("v41_fp4_h64", heads) for heads in (8, 16, 32)),
    *(("no_rope_h64", heads) for heads in (16, 64)),
    *(("v41_h64", heads) for heads in (8, 64)),
    ("fp4_v4_f16", 8),
    ("mixed_formats", 8),
    ("pair_h64", 16),
    ("mla_h128", 32),
    ("gqa_fp8", 16),
    ("gqa_int8_f16", 8),
    pytest.param(NARROW, 16, id="narrow-16"),
    pytest.param(NARROW, 32, id="narrow-32"),
]


@pytest.fixture(params=[1, 3, 8], ids="cluster{}".format)
def forced(request, monkeypatch, gpu, heads, no_plans):
    device = jit.device_of(torch.empty(1, device=gpu))
    if not device.limits.wgmma or request.param not in dict(device.waves):
        pytest.skip("needs sm_90, with clusters of this size")
    asked = []

    def plans(shape, device, work):
        asked.append(shape)
        yield Plan(
            1,
            next(kernel for kernel in decode.variants(shape, device.limits) if kernel.heads == heads and not kernel.cluster),
            request.param,
        )

    monkeypatch.setattr(decode, "plans", plans)
    yield
    assert asked


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("model", "heads"), KERNELS)
def test_empty_tiles_and_blocks(gpu, model, heads):
    """Padding comes first, in the middle and last, and the longest token goes round every ring of buffers."""
    problem = Problem(model, gpu, 4, k=520)
    for source in problem.sources:
        source.indices[0, :130], source.indices[1, 64:330], source.indices[1, 340::3] = -1, -1, -1
    problem.change(counts=torch.tensor([520, 520, 1, 0], device=gpu))
    for softcap in (0.0, 4.0):  # with many heads, the usual loop and exact mode
        problem.check(softcap=softcap, sink=torch.randn(problem.model.heads, device=gpu) + 4)


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("model", "heads"), KERNELS)
def test_a_maximum_that_rises_in_every_tile(gpu, model, heads):
    """The first head's logits span about 80, in ascending order for one token and descending for the other."""
    problem = Problem(model, gpu, 2, k=512)
    problem.q *= 12
    for source, filled in zip(problem.sources, problem.filled, strict=True):
        logits = problem.q[:, 0].double() @ filled.keys[:, 0].T * torch.tensor([[1], [-1]], device=gpu)
        source.indices.copy_(logits.argsort())
    problem.check()


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("model", "heads", "number"),
    [
        *((model, heads, 0) for model, heads in [("v32_h64", 8), ("v32_h64", 32), ("v32_h64", 64), ("gqa_fp8", 16)]),
        *(
            (*kernel, number)
            for kernel in [("v4_h64", 64), ("v41_fp4_h64", 8), ("v41_fp4_h64", 32), ("mixed_formats", 8)]
            for number in (0, 1)
        ),
    ],
)
def test_exact_mode_may_begin_at_any_tile_of_either_source(gpu, model, heads, number):
    """The first head's score for slot 7 is enormous, and each token meets that slot later. The other heads must lose no tile to it."""
    problem = Problem(model, gpu, 9, k=576)
    for source in problem.sources:
        source.indices[source.indices == 7] = 8
    problem.sources[number].indices[range(9), range(5, 576, 64)] = 7
    problem.q[:, 0] = problem.filled[number].keys[7, 0] * 2**9
    assert_near(problem.run()[0], problem.expected()[0])


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("model", "heads"), [("gqa_fp8", 8)])
def test_clusters_find_tokens_beyond_the_grids_rows(gpu, model, heads):
    problem = Problem(model, gpu, 7, k=8)
    expected, _ = problem.check()
    problem.q = problem.q.repeat(9363, 1, 1)
    problem.change(indices=problem.sources[0].indices.repeat(9363, 1))
    assert (problem.run()[0].unflatten(0, (-1, 7)) == expected).all()


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("model", "heads"), KERNELS)
def test_a_gate_the_largest_score_and_a_query_in_two_tensors(gpu, model, heads):
    problem = Problem(model, gpu, 3, k=200)
    problem.change(counts=torch.tensor([200, 3, 0], device=gpu))
    problem.check_max(gate=problem.random_gate())
    problem.check_query_pair(problem.q.shape[2] - 24)


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("model", "heads"), [("v41_fp4_h64", 8), ("v41_fp4_h64", 32), ("fp4_v4_f16", 8), ("mixed_formats", 8)])
def test_unlike_sources_of_which_either_may_be_empty(gpu, model, heads):
    problem = Problem(model, gpu, 3, k=130)
    counts = torch.tensor([[0, 130, 1], [130, 0, 1]], device=gpu)
    problem.sources = [replace(source, counts=own) for source, own in zip(problem.sources, counts, strict=True)]
    problem.check()


def test_what_it_cannot_serve_is_left_to_others():
    shape = signature_of(MODELS["gqa_fp8"])._shape()
    assert list(decode.plans(shape, H100, Work(1, (2048,), aligned=True)))
    assert not list(decode.plans(shape, H100, Work(1, (2048,), aligned=False)))
    assert not decode.variants(replace(shape, sources=shape.sources * 2), H100.limits)  # two sets of channel scales
    assert not decode.variants(shape, LIMITS["sm_120"])
