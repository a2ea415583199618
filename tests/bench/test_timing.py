import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

from bench import eviction
from bench.floor import measure_rates
from bench.timing import Event, GraphTimer, headers_given_back, spans
from cute_topk import jit
from cute_topk.ops import workspace


def test_a_span_runs_from_the_first_kernel_to_the_last():
    events = [
        Event("earlier", 0, 5),
        Event("evict_code", 5, 10),
        Event("evict_l2", 10, 100),
        Event("first", 103, 110),
        Event("second", 112, 120),  # the gap counts
        Event("evict_code", 120, 130),
        Event("evict_l2", 130, 200),
        Event("launched early", 180, 207),  # its wait does not
        Event("evict_l2", 210, 300),  # what followed was lost, which the timer sees from the count
    ]
    assert spans(reversed(events)) == [17, 7]


def test_timing_does_not_use_up_the_headers(monkeypatch):
    monkeypatch.setattr(jit, "allocate_zeroed", lambda device, size: 4096)
    pool = workspace._Pool(SimpleNamespace(index=0))
    monkeypatch.setattr(workspace, "_pools", {0: pool})
    kept = pool.new_headers(8)
    with headers_given_back():
        lent = pool.new_headers(300)
    assert kept < lent == pool.new_headers(1)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas, from the CUDA toolkit, is not on the PATH")
@pytest.mark.parametrize(("source", "least_bytes"), [(eviction.l2_source, 16 * eviction.LOADS), (eviction.code_source, 256 << 10)])
def test_the_eviction_kernels_assemble(source, least_bytes, tmp_path):
    (tmp_path / "kernel.ptx").write_text(source())
    subprocess.run(["ptxas", "-arch=sm_90", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
    assert (tmp_path / "kernel.cubin").stat().st_size > least_bytes


@pytest.mark.cuda_only
def test_the_timer_tells_contenders_apart(gpu):
    small, large = torch.ones(1, device=gpu), torch.ones(1 << 27, device=gpu)
    small.neg_()
    little, much = GraphTimer(cold_code=True)([[small.neg_], [large.neg_]])
    assert 0 < little < much
    assert much > 2 * large.nbytes / 20e6  # no GPU moves 20 TB/s


@pytest.mark.cuda_only
def test_measured_rates_are_those_of_a_gpu(gpu):
    rates = measure_rates()
    assert 1e4 < rates.bytes_per_us < 2e7
    assert 1e6 < rates.flops_per_us < 1e10
