"""After `warmup`, no shape, stride or way of calling needs the compiler."""

import gc
import weakref

import numpy as np
import pytest
import torch

import cute_topk
from cute_topk import jit
from cute_topk.jit import library
from cute_topk.signatures import TopK
from tests.topk.oracle import select, verify
from tests.topk.scores import scores

from .processes import run_python

K = 2048


@pytest.fixture
def warm(device, monkeypatch):
    """A device that is warmed up for float32 and K. Any other signature's kernels would now be an error, even from the disk."""
    cute_topk.warmup(dtype=torch.float32, k=K, device=device)

    def refuse(signatures, *arguments, **options):
        pytest.fail(f"{signatures} was not covered by warmup")

    monkeypatch.setattr(library, "_load", refuse)
    return device


def test_no_row_count_width_offset_or_draft_length_compiles(warm):
    pool = scores(512, 4200, warm)
    for rows in range(1, 513) if warm.type == "cuda" else (1, 2, 3, 12, 512):
        next_n, offset, width = max(n for n in (1, 2, 3, 4) if rows % n == 0), rows % 7, 2049 + 4 * rows
        logits, lens = pool[:rows, offset : offset + width], torch.full((rows // next_n,), width, device=warm)
        chosen = cute_topk.indexer_topk(logits, lens, K, next_n=next_n)
        if rows % 32 < 4:
            verify(logits, lens, K, chosen, next_n=next_n)
    select(scores(3, 300_001, warm), None, K)


def test_k_as_a_numpy_integer_is_the_same_signature(warm):
    assert TopK(dtype=torch.float32, k=np.int64(K)) == TopK(dtype=torch.float32, k=K)
    assert cute_topk.warmup(dtype=torch.float32, k=np.int32(K), device=warm).compiled == 0
    logits = scores(2, 5000, warm)
    verify(logits, None, K, cute_topk.indexer_topk(logits, None, np.int64(K)))


def test_a_stride_of_zero_and_then_a_normal_one(warm):
    select(scores(1, 9000, warm).expand(4, 9000), None, K)
    select(scores(4, 9000, warm), None, K)


@pytest.mark.cuda_only
def test_a_repeated_warmup_costs_microseconds(gpu):
    cute_topk.warmup(dtype=torch.float32, k=K)
    reports = [cute_topk.warmup(dtype=torch.float32, k=K) for _ in range(50)]
    assert {(report.compiled, report.loaded) for report in reports} == {(0, 0)}
    assert min(report.seconds for report in reports) < 1e-4


@pytest.mark.cuda_only
def test_a_call_keeps_no_input_alive(gpu):
    with jit.pretend(sm_count=37):  # a device that no earlier call has made a plan for
        logits = scores(5, 7001, gpu)
        cute_topk.indexer_topk(logits, None, K)
    storage = weakref.ref(logits.untyped_storage())
    del logits
    gc.collect()
    assert storage() is None


@pytest.mark.cuda_only
def test_a_second_process_is_ready_in_two_seconds_without_the_compiler(gpu):
    cute_topk.warmup(dtype=torch.float32, k=K)
    script = """
        import sys, time, torch
        logits = torch.zeros(2, 9000).cuda()
        began = time.perf_counter()
        report = cute_topk.warmup(dtype=torch.float32, k=2048)
        cute_topk.indexer_topk(logits, None, 2048).cpu()
        print(report.compiled, "cutlass" in sys.modules, time.perf_counter() - began < 2)
    """
    assert run_python(script).stdout == "0 False True\n"


@pytest.mark.cuda_only
def test_a_second_process_compiles_nothing_and_may_begin_inside_graph_capture(gpu):
    cute_topk.warmup(dtype=torch.float32, k=K)
    script = """
        import torch, weakref
        logits, graph = torch.empty(3, 200_000, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chosen = cute_topk.indexer_topk(logits, None, 2048)
        logits.normal_()
        graph.replay()
        exact = torch.equal(logits.gather(1, chosen.long()).sort().values, logits.topk(2048).values.sort().values)
        storage = weakref.ref(logits.untyped_storage())
        del logits
        print(exact, storage() is None)
    """
    assert run_python(script, CUTE_TOPK_ON_COMPILE="error").stdout == "True True\n"
