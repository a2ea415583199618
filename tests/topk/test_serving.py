"""What a decode loop relies on: graphs, streams, and calls that do not compile, allocate, synchronise or take long."""

import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import cute_topk
from cute_topk.jit import driver

from .oracle import integers, select, verify
from .scores import misplaced, scores

K = 2048


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def keep_busy(stream):
    with torch.cuda.stream(stream):
        matrix = torch.ones(2048, 2048, device=stream.device)
        for _ in range(10):
            matrix @ matrix


@pytest.mark.cuda_only
@pytest.mark.parametrize("rows", [1, 8, 33, 140])
def test_a_graph_replays_with_any_lengths_beside_a_busy_stream(gpu, rows):
    logits, lens = scores(rows, 262144, gpu), integers([1] * rows, gpu)
    cute_topk.warmup(dtype=torch.float32, k=K)
    graph, indices = captured(lambda: cute_topk.indexer_topk(logits, lens, K))
    other = torch.cuda.Stream()
    for lengths in ([262144] * rows, [262144 >> row % 12 for row in range(rows)], [0] * rows, [100_000] * rows):
        lens.copy_(torch.tensor(lengths))
        keep_busy(other)
        graph.replay()
        verify(logits, lens, K, indices)


@pytest.mark.cuda_only
@pytest.mark.parametrize("rows", [2, 33, 140])
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_two_streams_at_once(gpu, rows, graphs):
    inputs = [scores(rows, 131072, gpu, "plateaus" if rows == 33 else "normal", seed=seed) for seed in range(2)]
    cute_topk.warmup(dtype=torch.float32, k=K)
    work = [lambda logits=logits: [cute_topk.indexer_topk(logits, None, K) for _ in range(4)] for logits in inputs]
    if graphs:  # both are captured on one stream, and replayed on two others
        work = [lambda pair=pair: pair[0].replay() or pair[1] for pair in map(captured, work)]
    streams, gate = [torch.cuda.Stream(), torch.cuda.Stream()], torch.cuda.current_stream()
    keep_busy(gate)  # so that all the calls are queued before the first starts
    results = []
    for stream, run in zip(streams, work, strict=True):
        stream.wait_stream(gate)
        with torch.cuda.stream(stream):
            results.append(run())
    torch.cuda.synchronize()
    for logits, selections in zip(inputs, results, strict=True):
        for indices in selections:
            verify(logits, None, K, indices)


@pytest.mark.cuda_only
def test_a_replay_reads_what_the_kernels_before_it_wrote(gpu):
    source, source_lens = scores(8, 262144, gpu), integers([1] * 8, gpu)
    logits, lens, counts = torch.empty_like(source), torch.empty_like(source_lens), torch.empty_like(source_lens)
    maxima = logits.new_zeros(8, 32768)

    def step():
        torch.add(source_lens, 1, out=lens)
        torch.neg(source, out=logits)
        indices = cute_topk.indexer_topk(logits, lens, K)
        cute_topk.block_max(logits, lens, out=maxima, out_lens=counts)
        return indices, cute_topk.indexer_topk(maxima, counts, K)

    step()
    graph, (indices, blocks) = captured(step)
    for seed in range(1, 6):
        source.copy_(scores(8, 262144, gpu, seed=seed))
        source_lens.fill_(50_000 * seed)
        graph.replay()
        verify(-source, source_lens + 1, K, indices)
        verify(cute_topk.reference.block_max(-source, source_lens + 1), source_lens // 8 + 1, K, blocks)


@pytest.mark.cuda_only
def test_nothing_compiles_after_warmup(gpu, monkeypatch):
    cute_topk.warmup(dtype=torch.float32, k=K)
    monkeypatch.setenv("CUTE_TOPK_ON_COMPILE", "error")
    monkeypatch.setattr(driver, "load_kernel", lambda *_: pytest.fail("a call needed another kernel"))
    logits, lens = misplaced(scores(512, 70_001, gpu), offset=1, spare=2), integers([70_000] * 512, gpu)
    for rows in range(1, 513):
        next_n = max(n for n in (1, 2, 3, 4) if rows % n == 0)
        part, part_lens = logits[:rows, rows % 5 : 1 + rows * 137], lens[: rows // next_n]
        indices = cute_topk.indexer_topk(part, part_lens, K, next_n=next_n)
        if rows % 64 == 0:
            verify(part, part_lens, K, indices, next_n=next_n)


@pytest.mark.cuda_only
def test_a_call_neither_allocates_nor_synchronises(gpu):
    logits, lens, out = scores(4, 8192, gpu), integers([8192] * 4, gpu), integers([[0] * K] * 4, gpu)
    cute_topk.indexer_topk(logits, lens, K, out=out)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda._sleep(300_000_000)
    cute_topk.indexer_topk(logits, lens, K, out=out)
    assert not torch.cuda.current_stream().query(), "the call waited for the GPU"
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


HOST_TIME = """
import time, torch, cute_topk
logits, lens = torch.randn(4, 8192, device="cuda"), torch.full((4,), 8192, dtype=torch.int32, device="cuda")
out, rounds = cute_topk.indexer_topk(logits, lens, 2048), []
for _ in range(2000):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(20):
        cute_topk.indexer_topk(logits, lens, 2048, out=out)
    rounds.append((time.perf_counter() - started) / 20)
print(min(rounds))
"""


@pytest.mark.cuda_only
def test_a_call_takes_10_microseconds_of_host_time(gpu):
    """In a new process, since the profiler slows every later launch; the quickest of many runs, since other tests share the machine."""
    run = subprocess.run([sys.executable, "-c", HOST_TIME], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert float(run.stdout) < 10e-6


@pytest.mark.cuda_only
def test_tensors_on_a_device_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    select(scores(3, 100_000, torch.device("cuda", (gpu.index + 1) % torch.cuda.device_count())), None, K)
    assert torch.cuda.current_device() == gpu.index


FRESH_PROCESS = """
import weakref, torch, cute_topk
from tests.topk.oracle import verify

logits, graph = torch.randn(2, 100_000, device="cuda"), torch.cuda.CUDAGraph()
view = logits[:]
with torch.cuda.graph(graph):
    indices = cute_topk.indexer_topk(view, None, 2048, on_nan="abort")
view = weakref.ref(view)
assert view() is None, "the input was kept alive"
graph.replay()
verify(logits, None, 2048, indices)
print("captured", flush=True)

logits[1, 77_777] = float("nan")
try:
    graph.replay()
    torch.cuda.synchronize()
except RuntimeError:
    print("trapped", flush=True)
"""


@pytest.mark.cuda_only
def test_a_first_call_inside_a_capture_and_then_an_abort(gpu):
    """One process serves both, since the first needs a fresh one and the second leaves it without a context."""
    result = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS], cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert result.stdout.split() == ["captured", "trapped"], result.stderr


def test_a_remembered_call_takes_the_new_tensors_and_keeps_none_alive(device):
    for seed in range(3):
        logits, column = scores(2, 3000, device, seed=seed), integers([seed, 1], device)
        select(logits, column + 2000, 64, starts=column * 7, offsets=column * 100, out_values=True, out_positions=torch.int32)
        table = integers([[seed, 5], [7, seed]], device)
        select(logits, None, 64, ends=column + 2500, page_table=table, page_size=2000, requests=column % 2, out_positions=torch.int32)
        cute_topk.block_max(logits, None)
        watched = [weakref.ref(tensor) for tensor in (logits, table)]
        del logits, table
        assert [reference() for reference in watched] == [None, None]
