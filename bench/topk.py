"""Top-k problems, their check, and the contenders that solve each."""

import math
from dataclasses import dataclass
from typing import Any

import torch

import cute_topk
from cute_topk.signatures import TopK

from .comparison import OURS, TORCH, Cell, Contender, Problem
from .floor import Work
from .peers import Peers
from .peers.topk import topk_calls
from .scores import make_scores

K, M = 1 << 10, 1 << 20
SHORTEST_MIXED = 1 * K
ONE_LONG_RATIO = 256  # one row of 1M among rows of 4096
MAIN = (("bfloat16", 1024), ("float32", 2048))  # (dtype, k)
UNWRITTEN = -7


def mixed_lens(count: int, longest: int) -> torch.Tensor:
    """Log-uniform lengths in a random order, as floats."""
    return torch.logspace(math.log2(min(SHORTEST_MIXED, longest)), math.log2(longest), count, base=2)[torch.randperm(count)]


@dataclass(frozen=True)
class TopkCell(Cell):
    dtype: str
    k: int
    rows: int
    length: int  # the longest row
    width: int  # the padded width that a CUDA graph would have captured
    lens: str = "equal"  # or "mixed": log-uniform; "one_long": the first row only; "causal": each row one longer than the last
    data: str = "typical"

    def __str__(self) -> str:
        unusual = "".join(f" {word}" for word in (self.lens, self.data) if word not in ("equal", "typical"))
        return f"{self.dtype} k={self.k} {self.rows}x{self.length}{unusual}"

    def signatures(self) -> list[Any]:
        return [TopK(dtype=getattr(torch, self.dtype), k=self.k)]

    def problem(self, seed: int, device: torch.device) -> Problem:
        return TopkProblem(self, device)

    def make_lens(self, device: torch.device) -> torch.Tensor:
        if self.lens == "mixed":
            lens = mixed_lens(self.rows, self.length)
        elif self.lens == "one_long":
            lens = torch.tensor([self.length] + [self.length // ONE_LONG_RATIO] * (self.rows - 1))
        elif self.lens == "causal":
            lens = torch.arange(self.length - self.rows + 1, self.length + 1)
        else:
            lens = torch.full((self.rows,), self.length)
        return lens.to(device, torch.int32)


class TopkProblem(Problem):
    def __init__(self, cell: TopkCell, device: torch.device) -> None:
        self.cell, self.lens = cell, cell.make_lens(device)
        self.logits = self.make_logits().to(getattr(torch, cell.dtype))
        self.out = torch.empty(cell.rows, cell.k, dtype=torch.int32, device=device)
        self.columns = torch.arange(cell.length, dtype=torch.int32, device=device)
        self.expected = self._masked().topk(cell.k).values

    def make_logits(self) -> torch.Tensor:
        return make_scores(self.cell.data, self.lens, self.cell.width)

    def work(self) -> Work | None:
        return Work(int(self.lens.sum()) * self.logits.itemsize + self.out.nbytes)

    def spoil_output(self) -> None:
        self.out.fill_(UNWRITTEN)

    def is_selection(self, indices: torch.Tensor) -> bool:
        """Whether these are distinct positions of the first rows, or -1, whose scores equal those of a full sort."""
        rows, indices = len(indices), indices.long().sort().values
        picked = self.logits[:rows].gather(1, indices.clamp(0, self.cell.width - 1)).masked_fill(indices == -1, -math.inf)
        inside = ((indices >= -1) & (indices < self.lens[:rows, None])).all()
        distinct = ((indices.diff() != 0) | (indices[:, 1:] == -1)).all()
        full = ((indices >= 0).sum(1) == self.lens[:rows].clamp(max=self.cell.k)).all()  # -1 must not pass for a score of -inf
        return bool(inside & distinct & full & (picked.sort(descending=True).values == self.expected[:rows]).all())

    def select(self, **options: Any) -> torch.Tensor:
        return cute_topk.indexer_topk(self.logits, self.lens, self.cell.k, out=self.out, **options)

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        calls = {OURS: self.select, TORCH: self._plain_pytorch}
        others = topk_calls(peers, self.logits, self.lens, self.cell.length, self.out) if peers else {}
        return {name: Contender(call, self.is_selection) for name, call in (calls | others).items()}

    def _masked(self) -> torch.Tensor:
        return self.logits[:, : self.cell.length].masked_fill(self.columns >= self.lens[:, None], -math.inf)

    def _plain_pytorch(self) -> torch.Tensor:
        """Told the longest row, which a CUDA graph would not know."""
        if self.cell.lens == "equal":
            return self.logits[:, : self.cell.length].topk(self.cell.k, sorted=False).indices
        indices = self._masked().topk(self.cell.k, sorted=False).indices
        return indices.masked_fill_(indices >= self.lens[:, None], -1)
