"""Runs suites: compiles for all of them at once, then prints and saves each cell's result as it comes."""

import datetime
import importlib.metadata
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import cute_topk

from .comparison import Bench, Cell
from .report import markdown, write_gpu_pages
from .results import Results
from .suites.suite import Suite, cell_table, group_lines


def select_cells(suite: Suite, only: str) -> list[Cell]:
    return [cell for cell in suite.cells if re.search(only, f"{cell.group} {cell}")]


def warm_up(suites: Mapping[str, Suite], only: str) -> None:
    """In one call, so that the kernels compile in parallel."""
    cells = [cell for suite in suites.values() for cell in select_cells(suite, only)]
    if signatures := dict.fromkeys(signature for cell in cells for signature in cell.signatures()):
        report = cute_topk.warmup(*signatures)
        print(f"warmup: {report.compiled} kernels compiled and {report.loaded} loaded in {report.seconds:.1f} s", flush=True)


def environment(bench: Bench) -> dict[str, Any]:
    return {
        "date": datetime.date.today().isoformat(),
        "torch": str(torch.__version__),
        "nvidia-cutlass-dsl": importlib.metadata.version("nvidia-cutlass-dsl"),
        "memory GB/s": round(bench.rates.bytes_per_us / 1e3),
        "TFLOP/s": round(bench.rates.flops_per_us / 1e6),
    }


def run_suite(name: str, suite: Suite, cells: Sequence[Cell], bench: Bench, gpu: str, cold_code: bool, folder: Path | None) -> Results:
    results, began = Results(gpu, name, cold_code, environment(bench), len(suite.cells)), time.perf_counter()
    print(f"\n{name} on {gpu}: microseconds, cold L2{', cold code' * cold_code}; ! marks a wrong result", flush=True)
    for record in suite.measure(cells, bench):
        results.records.append(record)
        (row,) = cell_table([record], suite.describe)
        print(f"{row.pop('cell')}:", *(f"{heading}={text}" for heading, text in row.items()), flush=True)
        if folder:
            results.save(folder)
    print("\n".join(group_lines(results.records)) if suite.has_groups else markdown(suite.summarise(results.records)).rstrip())
    print(f"{name} took {time.perf_counter() - began:.1f} s", flush=True)
    if folder:
        write_gpu_pages(folder)
    return results
