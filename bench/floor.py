"""The least time that a GPU allows: one launch, plus the bytes or the arithmetic at its measured rate."""

from typing import NamedTuple

import torch

from .eviction import ROUND_BYTES, Evictor
from .timing import GraphTimer

LAUNCH_US = 2.0  # one launch with one cold read, on an H100
FP8_SPEED = 2  # of the tensor cores, as a multiple of their 16-bit rate


class Work(NamedTuple):
    """What any solution must do."""

    bytes: int
    flops: int = 0  # in 16-bit products
    fp8_flops: int = 0


class Rates(NamedTuple):
    bytes_per_us: float
    flops_per_us: float  # in a bfloat16 matrix product

    def floor_us(self, work: Work) -> float:
        return LAUNCH_US + max(work.bytes / self.bytes_per_us, (work.flops + work.fp8_flops / FP8_SPEED) / self.flops_per_us)


# Measured once, so that the floor stays the same from run to run.
KNOWN_RATES = {"NVIDIA H100 80GB HBM3": Rates(3.15e6, 798e6), "NVIDIA H200": Rates(4.3e6, 798e6)}


def measure_rates() -> Rates:
    """From a read of 1 GiB and a product of two square matrices."""
    data, evictor = torch.ones(16 * ROUND_BYTES, dtype=torch.uint8, device="cuda"), Evictor()
    side = 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    torch.mm(matrix, matrix)
    (product_us,) = GraphTimer()([[lambda: torch.mm(matrix, matrix)]])

    # The profiler's timer would take this kernel for an eviction, and a read this long needs no more than events.
    start, end, reads = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), 10
    evictor.read(data)
    start.record()
    for _ in range(reads):
        evictor.read(data)
    end.record()
    end.synchronize()
    return Rates(reads * data.nbytes / (start.elapsed_time(end) * 1e3), 2 * side**3 / product_us)


def rates_of(gpu: str) -> Rates:
    return KNOWN_RATES.get(gpu) or measure_rates()
