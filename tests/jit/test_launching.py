"""The probe, loading and launching, on a real GPU."""

import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cute_topk
from cute_topk import jit
from cute_topk.jit import devices, driver

from .processes import run_python
from .tiny.config import THREADS, Add

pytestmark = pytest.mark.cuda_only

_unused_factors = itertools.count(1000)


def add_at(address, blocks, device, value, signature=None, cluster=1):
    (kernel,) = jit.kernels(signature or Add(), device).values()
    kernel.plan((blocks, 1), cluster, [address, value]).start()


def add_to(out, value, signature=None, cluster=1):
    add_at(out.data_ptr(), out.numel() // THREADS, jit.device_of(out), value, signature, cluster)


def zeros(device, blocks=1):
    return torch.zeros(blocks * THREADS, dtype=torch.int32, device=device)


def test_the_probe_describes_the_gpu(gpu):
    device, properties = jit.device_of(zeros(gpu)), torch.cuda.get_device_properties(gpu)
    assert cute_topk.is_available() and cute_topk.is_available(gpu)
    assert (device.index, device.name, device.sm_count) == (gpu.index, properties.name, properties.multi_processor_count)
    assert device.limits.block_smem_bytes <= properties.shared_memory_per_block_optin
    sizes, counts = zip(*device.waves, strict=True)
    assert list(sizes) == sorted(sizes, reverse=True) and list(counts) == sorted(counts)
    assert device.waves[-1] == (1, device.sm_count)
    assert all(0 < size * count <= device.sm_count for size, count in device.waves)
    assert (len(sizes) > 1) == (properties.major >= 9)


def test_every_reported_cluster_size_launches(gpu):
    for size, count in jit.device_of(zeros(gpu)).waves:
        out = zeros(gpu, size * count)
        add_to(out, size, cluster=size)
        assert (out == size).all()


def test_a_failed_cluster_query_leaves_single_blocks(gpu, monkeypatch, caplog):
    monkeypatch.setattr(driver, "_EMPTY_KERNEL", b"not PTX\0")
    assert driver.cluster_waves(gpu.index) == []
    assert "without clusters" in caplog.text


def test_a_launch_takes_the_current_stream_and_allocates_nothing(gpu):
    out, stream, graph = zeros(gpu), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    device = jit.device_of(out)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    add_to(out, 1)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert not jit.is_capturing(device)
    with torch.cuda.graph(graph, stream=stream):
        assert jit.is_capturing(device) and jit.current_stream(device) == stream.cuda_stream
        add_to(out, 10)
    assert (out == 1).all()
    graph.replay()
    graph.replay()
    assert (out == 21).all()


def test_one_plan_follows_its_changed_words(gpu):
    outs = [zeros(gpu), zeros(gpu)]
    (kernel,) = jit.kernels(Add(), jit.device_of(outs[0])).values()
    words, start = kernel.plan((1, 1), 1, [outs[0].data_ptr(), 3])
    start()
    words[kernel.word_of["out"]] = outs[1].data_ptr()
    start()
    start()
    assert [out[0].item() for out in outs] == [3, 6]


def test_a_refused_launch_raises_and_harms_nothing(gpu):
    out = zeros(gpu)
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE"):
        add_at(out.data_ptr(), 0, jit.device_of(out), 1)
    add_to(out, 2)
    assert (out == 2).all()


@pytest.mark.parametrize("stream", [None, "new"])
def test_a_thread_that_has_no_context_launches(gpu, stream):
    from cuda.bindings import driver as cuda

    out = zeros(gpu)
    torch.cuda.synchronize()

    def add():
        with torch.cuda.stream(stream and torch.cuda.Stream()):
            driver.call(cuda.cuCtxSetCurrent, cuda.CUcontext(0))
            add_to(out, 4)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(add).result()
    torch.cuda.synchronize()
    assert (out == 4).all()


def test_a_launch_from_another_device_enters_its_own(gpu, monkeypatch):
    """On one GPU: PyTorch is made to say that another is current."""
    out, graph = zeros(gpu), torch.cuda.CUDAGraph()
    (kernel,) = jit.kernels(Add(), jit.device_of(out)).values()

    def add():
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(torch._C, "_cuda_getDevice", lambda: gpu.index + 1)
            launch = kernel.plan((1, 1), 1, [out.data_ptr(), 6])
        launch.start()

    add()
    with torch.cuda.graph(graph):
        add()
    graph.replay()
    assert (out == 12).all()


def test_memory_from_within_a_capture_is_zeroed_once_and_outlives_the_graph(gpu):
    from cuda.bindings import driver as cuda

    device, graph = jit.device_of(zeros(gpu)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        address = jit.allocate_zeroed(device, 4 * THREADS)
        add_at(address, 1, device, 5)
    graph.replay()
    graph.replay()
    torch.cuda.synchronize()
    del graph
    copy = zeros("cpu")
    assert cuda.cuMemcpyDtoH(copy.data_ptr(), address, 4 * THREADS) == (cuda.CUresult.CUDA_SUCCESS,)
    assert (copy == 10).all()


def test_eight_threads_warm_up_once_and_all_launch(gpu, cache_folder):
    signature, barrier = Add((next(_unused_factors),)), threading.Barrier(8)

    def warm_and_launch(out):
        barrier.wait()
        report = cute_topk.warmup(signature, device=gpu)
        add_to(out, 1, signature)
        return report.compiled + report.loaded

    outs = [zeros(gpu) for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(warm_and_launch, outs)) == 1
    assert (torch.stack(outs) == signature.factors[0]).all()


def test_a_smaller_gpu_takes_other_kernels_on_the_real_one(gpu):
    out = zeros(gpu)
    real = jit.device_of(out)
    with jit.pretend(family="sm_86", sm_count=10):
        small = jit.device_of(out)
        assert (small.arch, small.limits.arch, small.waves) == (real.arch, "sm_86", ((1, 10),))
        assert not any(config.clustered for config in jit.kernels(Add(), small))
        add_to(out, 3)
    assert jit.device_of(out) is real and (out == 3).all()


def test_tensors_on_a_device_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = torch.device("cuda", (gpu.index + 1) % torch.cuda.device_count())
    out = zeros(other)
    add_to(out, 7)
    assert devices.device_at(other.index).index == other.index and jit.allocate_zeroed(jit.device_of(out), 16)
    logits = torch.randn(2, 9000, device=other)
    chosen = cute_topk.indexer_topk(logits, None, 2048)
    assert torch.equal(logits.gather(1, chosen.long()).sort().values, logits.topk(2048).values.sort().values)
    assert torch.cuda.current_device() == gpu.index and (out == 7).all()


def test_a_compile_outside_warmup_is_reported(gpu, cache_folder, monkeypatch, caplog):
    signature, out = Add((next(_unused_factors),)), zeros(gpu)
    monkeypatch.setenv("CUTE_TOPK_ON_COMPILE", "error")
    with pytest.raises(RuntimeError, match=r"warmup\(.*Add\(factors="):
        add_to(out, 1, signature)
    cute_topk.warmup(signature, arch=jit.device_of(out).arch)
    with caplog.at_level(logging.WARNING):
        add_to(out, 1, signature)
    assert not caplog.records and (out == signature.factors[0]).all()


def test_a_cache_built_with_no_gpu_in_sight_serves_a_first_call_inside_capture(gpu, cache_folder, monkeypatch):
    """In a new process, so that the probe, the loading and the first launch all happen during the capture."""
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        assert cute_topk.warmup(Add((2,)), arch=jit.device_of(zeros(gpu)).arch).compiled == 1
    script = """
        import torch, weakref
        from cute_topk import jit
        assert not torch.cuda.is_initialized()
        out, graph = torch.zeros(32, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            (kernel,) = jit.kernels(Add((2,)), jit.device_of(out)).values()
            kernel.plan((1, 1), 1, [out.data_ptr(), 21]).start()
        graph.replay()
        total, alive = out.sum().item(), weakref.ref(out)
        del out
        print(total, alive() is None, jit.device_of(torch.empty(1, device="cuda")).waves)
    """
    printed = run_python(script, CUTE_TOPK_ON_COMPILE="error").stdout
    assert printed.strip() == f"{42 * THREADS} True {jit.device_of(zeros(gpu)).waves}"
