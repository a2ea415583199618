"""Top-k at every row count, to find where one more row costs much more."""

import functools
import itertools
from dataclasses import dataclass

import torch

import cute_topk

from ..comparison import Contender, Problem, Record
from ..peers import Peers
from ..topk import MAIN, M, TopkCell, TopkProblem
from .suite import Suite, cell_table

STEEP = 1.25  # a step that deserves mending


@dataclass(frozen=True)
class RowsCell(TopkCell):
    def __str__(self) -> str:
        return f"{self.dtype} k={self.k} 1..{self.rows}x{self.length}"

    def problem(self, seed: int, device: torch.device) -> Problem:
        return RowsProblem(self, device)


class RowsProblem(TopkProblem):
    """Its contenders are the row counts: each takes that many of the first rows."""

    def work(self) -> None:
        return None

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        def first(rows: int) -> Contender:
            call = functools.partial(cute_topk.indexer_topk, self.logits[:rows], self.lens[:rows], self.cell.k, out=self.out[:rows])
            return Contender(call, self.is_selection)

        return {str(rows): first(rows) for rows in range(1, self.cell.rows + 1)}


def describe(record: Record) -> dict[str, str]:
    """The contenders are sizes, in ascending order."""
    times = list(record.us.values())
    pairs = dict(zip(list(record.us)[1:], itertools.pairwise(times), strict=True))
    steps = {size: after / before for size, (before, after) in pairs.items()}
    worst = max(steps, key=steps.__getitem__)
    return {
        "first, µs": f"{times[0]:.1f}",
        "last, µs": f"{times[-1]:.1f}",
        "worst step": f"{steps[worst] - 1:+.0%} at {worst} ({pairs[worst][0]:.1f} to {pairs[worst][1]:.1f} µs)",
        f"steps over {STEEP - 1:.0%}": ", ".join(size for size, step in steps.items() if step > STEEP) or "none",
    }


CELLS = [RowsCell("sweep", *kind, 300, length, M) for kind in MAIN for length in (5_000, 50_000, 400_000)]
ROWS = Suite("top-k at every row count from 1 to 300", CELLS, functools.partial(cell_table, describe=describe), describe)
