"""The benchmark's cells at sizes that the CPU solves at once, and a timer that needs no GPU."""

from dataclasses import replace

import torch

from bench.attention import AttentionCell
from bench.block_max import BlockMaxCell
from bench.comparison import Bench
from bench.floor import Rates
from bench.indexer import IndexerCell
from bench.layer import LayerCell
from bench.suites.host import EagerCell
from bench.suites.uneven import UnevenCell
from bench.topk import TopkCell
from bench.windows import WindowCell


def shrink(cell):
    if isinstance(cell, TopkCell):
        return replace(cell, k=cell.k // 64, rows=min(cell.rows, 5), length=max(32, cell.length // 512), width=max(64, cell.width // 512))
    if isinstance(cell, IndexerCell):
        sizes = {"requests": min(cell.requests, 2), "next_n": min(cell.next_n, 5), "length": 100, "width": 192}
        return replace(cell, heads=16, k=cell.k and 8, **sizes)
    if isinstance(cell, LayerCell):
        return replace(cell, heads=4, requests=min(cell.requests, 2), length=100, width=192, k=8)
    if isinstance(cell, WindowCell):
        return replace(cell, tokens=min(cell.tokens, 3), context=128, k=min(cell.k // 8, 128))
    if isinstance(cell, AttentionCell):
        return replace(cell, heads=min(cell.heads, 24), tokens=min(cell.tokens, 2), context=128, k=32)
    if isinstance(cell, BlockMaxCell):
        return replace(cell, rows=2, length=256, padding=min(cell.padding, 64))
    return replace(cell, inner=shrink(cell.inner)) if isinstance(cell, EagerCell | UnevenCell) else cell


def tiny_cells(suite):
    return list(dict.fromkeys(map(shrink, suite.cells)))


def constant_timer(contenders):
    return [4.0] * len(contenders)


def cpu_bench(timer=constant_timer, peers=None):
    return Bench(torch.device("cpu"), timer, Rates(1e3, 1e6), peers)
