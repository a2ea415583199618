from dataclasses import asdict, replace

import pytest
import torch

from bench import tune
from bench.comparison import Bench
from bench.floor import Rates
from bench.phases import durations
from cute_topk.kernels.topk import tuning
from cute_topk.kernels.topk.config import PHASES

from .tiny import cpu_bench


@pytest.mark.parametrize("tier", tuning.SM_90)
def test_a_neighbour_differs_in_one_field(tier):
    changes = [[name for name, value in asdict(other).items() if value != getattr(tier, name)] for other in tune.neighbours(tier, False)]
    assert all(len(names) == 1 for names in changes)
    assert {"stages", "max_resident_len", "split_cost_bytes"} <= {names[0] for names in changes}
    assert all(other.prefetched_bytes % 16 == 0 for other in tune.neighbours(tier, True))


def test_it_needs_a_gpu():
    with pytest.raises(ValueError, match="needs a GPU"):
        tune.tuned_table(cpu_bench(), 1, quick=True)


def test_the_fastest_neighbour_is_kept(gpu, monkeypatch):
    monkeypatch.setattr(tune, "WORKLOADS", [(20_000, "mixed", "typical")])
    monkeypatch.setattr(tune, "MAIN", [("float32", 64)])
    monkeypatch.setattr(tune, "WIDTH", 20_000)
    monkeypatch.setattr(tune, "SCALED", ["max_resident_len"])
    monkeypatch.setattr(tune, "_row_counts", lambda tier, device: [2])
    bench = Bench(gpu, lambda contenders: [5.0, 6.0, 4.0], Rates(1e3, 1e6))
    start = tuning.table(tune.described(gpu).limits.arch)
    assert tune.tuned_table(bench, 1, quick=True) == tuple(replace(tier, max_resident_len=tier.max_resident_len * 3 // 2) for tier in start)


def test_phases_are_those_of_the_slowest_block_across_a_wrap_of_the_clock():
    clocks = torch.zeros(1, 2, len(PHASES), dtype=torch.int32)
    clocks[0, 0, 0], clocks[0, 0, -1] = 5, 55
    clocks[0, 1, 0], clocks[0, 1, 1], clocks[0, 1, -1] = 2**31 - 10, -(2**31) + 20, -(2**31) + 90
    assert durations(clocks) == {PHASES[1]: 30, PHASES[-1]: 70}
