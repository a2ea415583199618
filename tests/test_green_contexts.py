"""Calls that are confined to a share of the GPU, in which the largest clusters do not fit."""

import contextlib

import pytest
import torch

import cute_topk
from cute_topk import jit

from .attention.problems import Problem
from .topk.oracle import verify
from .topk.scores import scores

pytestmark = pytest.mark.cuda_only
_kept = []  # PyTorch's allocator remembers a context's streams for as long as the process lasts


@contextlib.contextmanager
def made_current(context):
    context.set_context()
    try:
        yield
    finally:
        context.pop_context()


@pytest.mark.parametrize("sm_count", [16, 48])
@pytest.mark.parametrize("way", ["its stream", "a graph on its stream", "made current"])
def test_calls_with_warm_plans_fit_a_green_context(gpu, sm_count, way):
    logits, problem = scores(2, 300_000, gpu), Problem("v32_h8", gpu, 1, k=2048)

    def step():
        return cute_topk.indexer_topk(logits, None, 2048), problem.run(), jit.device_of(logits).sm_count

    whole = step()[2]
    torch.cuda.synchronize()
    _kept.append(context := torch.cuda.green_contexts.GreenContext.create(num_sms=sm_count, device_id=gpu.index))
    if way == "a graph on its stream":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=context.Stream()):
            chosen, attended, seen = step()
        graph.replay()
    else:
        with torch.cuda.stream(context.Stream()) if way == "its stream" else made_current(context):
            chosen, attended, seen = step()
            torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    assert (seen, step()[2]) == (sm_count, whole)
    verify(logits, None, 2048, chosen)
    problem.judge(*attended)
