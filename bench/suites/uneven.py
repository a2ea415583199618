"""Uneven batches and awkward sizes. Each group is one case, whose first cell is the even or convenient form of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..attention import AttentionCell
from ..block_max import BlockMaxCell
from ..comparison import OURS, TORCH, Cell, Contender, Problem, Record
from ..peers import Peers
from ..topk import K, M, TopkCell
from ..windows import WindowCell
from .suite import Suite, Table, best_peer_us, cell_table, compare_by_class


@dataclass(frozen=True)
class UnevenCell(Cell):
    """Another suite's kind of cell, for cute_topk alone."""

    inner: Cell

    def __str__(self) -> str:
        return str(self.inner)

    def signatures(self) -> list[Any]:
        return self.inner.signatures()

    def problem(self, seed: int, device: torch.device) -> Problem:
        return self.inner.problem(seed, device)

    def contenders(self, problem: Problem, peers: Peers | None) -> Mapping[str, Contender]:
        return {OURS: problem.contenders(None)[OURS]}


@dataclass(frozen=True)
class BesidePeersCell(UnevenCell):
    timings = 3  # as for the indexer's prefill

    def contenders(self, problem: Problem, peers: Peers | None) -> Mapping[str, Contender]:
        return {name: contender for name, contender in problem.contenders(peers).items() if name != TORCH}


SCORES = ("typical", "forced", "heavy_tails", "mostly_zero", "mostly_masked")
WINDOW = WindowCell("", "mla_fp8", 16, 1, context=32 * K, k=512)
EQUAL_WINDOWS = replace(WINDOW, tokens=8, k=32 * K)
STEPS = (("mla_fp8", 128, 33), ("mla_fp8", 128, 66), ("mla_fp8", 128, 132), ("v4_fp8", 128, 66), ("gqa_bf16", 24, 66))

CASES: dict[str, list[Cell]] = {
    "one_long_row": [TopkCell("", "float32", 2048, rows, M, M, "one_long") for rows in (200, 265)],
    "scores_8k": [TopkCell("", "float32", 2048, 32, 8 * K, 160 * K, data=data) for data in SCORES],
    "scores_128k": [TopkCell("", "float32", 2048, 32, 128 * K, M, data=data) for data in SCORES],
    "padding": [BlockMaxCell("", "float32", 1024, 4 * K, 8, padding) for padding in (0, 60 * K)],
    "one_long_window": [WINDOW, replace(WINDOW, tokens=67)],
    "long_windows": [replace(EQUAL_WINDOWS, as_spans=True), EQUAL_WINDOWS],
    **{
        f"token_{tokens + 1}_{model}": [AttentionCell("", model, heads, tokens), AttentionCell("", model, heads, tokens + 1)]
        for model, heads, tokens in STEPS
    },
    "head_65": [AttentionCell("", "mla_fp8", heads, 128) for heads in (64, 65)],
}
CELLS = [
    *(UnevenCell(case, cell) for case, cells in CASES.items() for cell in cells),
    *(BesidePeersCell("fp8_prefill", AttentionCell("prefill", model, 128, 2048)) for model in ("mla_bf16", "mla_fp8")),
]


def summarise(records: Sequence[Record]) -> Table:
    firsts = {record.group: record for record in reversed(records)}

    def describe(record: Record) -> dict[str, str]:
        row, first = {"µs": f"{record.us[OURS]:.1f}"}, firsts[record.group]
        if record is not first and first.right:
            row["time / the first of its case"] = f"{record.us[OURS] / first.us[OURS]:.2f}"
        if best := best_peer_us(record):
            row["speed-up over FlashMLA"] = f"{best / record.us[OURS]:.2f}"
        return row

    return cell_table(records, describe)


UNEVEN = Suite("uneven batches and awkward sizes, each beside its even form", CELLS, summarise, measure=compare_by_class)
