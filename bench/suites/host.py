"""What the CPU pays: the host time of an eager call, and start-up with an empty and with a filled kernel cache."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import cute_topk

from ..attention import AttentionCell
from ..comparison import OURS, Bench, Cell, Record
from ..timing import Call
from ..topk import K, M, TopkCell
from .suite import Suite, cell_table

ROUNDS, CALLS = 201, 100  # few enough calls in a round that the launch queue never fills, which would make the host wait

# CUDA's own start is paid by any program, so it is timed apart.
START_UP = """
import json, sys, time
import torch, cute_topk
device, dtype, k = torch.device(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3])
began = time.perf_counter()
logits = torch.zeros(1, 4 * k, dtype=dtype).to(device)
context = time.perf_counter()
report = cute_topk.warmup(dtype=dtype, k=k)
cute_topk.indexer_topk(logits, None, k).cpu()
print(json.dumps({"context_s": context - began, "ready_s": time.perf_counter() - context, "compiled": report.compiled}))
"""


@dataclass(frozen=True)
class EagerCell(Cell):
    inner: Cell

    def __str__(self) -> str:
        return f"{self.inner.group} {self.inner}"

    def signatures(self) -> list[Any]:
        return self.inner.signatures()

    def measure(self, bench: Bench) -> Record:
        problem = self.inner.problem(0, bench.device)
        ours = problem.contenders(None)[OURS]
        wrong, counter = [] if problem.solved_by(ours) else [OURS], torch.zeros(1, device=bench.device)
        calls = {"host_us": ours.call, "add_us": lambda: counter.add_(1)}  # PyTorch's simplest launch shows how fast the CPU is
        rounds = [{name: _host_us(call, bench.device) for name, call in calls.items()} for _ in range(ROUNDS)]
        return self.record(wrong=wrong, figures={name: statistics.median(times[name] for times in rounds) for name in calls})


def _host_us(call: Call, device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS * 1e6


@dataclass(frozen=True)
class StartUpCell(Cell):
    dtype: str
    k: int

    def __str__(self) -> str:
        return f"warmup {self.dtype} k={self.k}"

    def signatures(self) -> list[Any]:
        return []

    def measure(self, bench: Bench) -> Record:
        with tempfile.TemporaryDirectory() as cache:
            cold, second = (self._start(cache, bench.device) for _ in range(2))
        figures = {f"{run}_{name}": value for run, found in (("cold", cold), ("second", second)) for name, value in found.items()}
        return self.record(figures=figures | {"cores": len(os.sched_getaffinity(0))})

    def _start(self, cache: str, device: torch.device) -> dict[str, float]:
        command = [sys.executable, "-c", START_UP, str(device), self.dtype, str(self.k)]
        beside_package = Path(cute_topk.__file__).parents[1]
        run = subprocess.run(command, cwd=beside_package, env=os.environ | {"CUTE_TOPK_CACHE_DIR": cache}, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(run.stderr[-1000:])
        return json.loads(run.stdout.splitlines()[-1])


def measure(cells: Iterable[EagerCell | StartUpCell], bench: Bench) -> Iterator[Record]:
    for cell in cells:
        try:
            yield cell.measure(bench)
        except Exception as error:
            yield cell.record(error=repr(error))


def describe(record: Record) -> dict[str, str]:
    found = record.figures
    if "host_us" in found:
        return {"host time": f"{found['host_us']:.1f} µs a call; `Tensor.add_` takes {found['add_us']:.1f}"}
    cold = f"{found['cold_ready_s']:.1f} s to compile {found['cold_compiled']:.0f} kernels on {found['cores']:.0f} cores"
    second = f"a second process compiles {found['second_compiled']:.0f} and is ready in {found['second_ready_s']:.2f} s"
    return {"host time": f"{cold}; {second}, after {found['second_context_s']:.2f} s to start CUDA"}


CELLS = [
    EagerCell("eager", TopkCell("indexer_topk", "float32", 2048, 8, 8 * K, 8 * K)),
    EagerCell("eager", TopkCell("indexer_topk", "float32", 2048, 8, 16 * K, M)),  # so wide that it needs the workspace
    EagerCell("eager", AttentionCell("sparse_attention", "mla_fp8", 16, 1)),
    StartUpCell("start-up", "float32", 2048),
]
HOST = Suite("host time of an eager call, and start-up times", CELLS, functools.partial(cell_table, describe=describe), describe, measure)
