"""`block_max` problems and their check."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

import cute_topk
from cute_topk.signatures import BlockMax

from .comparison import OURS, Cell, Contender, Problem
from .floor import Work
from .peers import Peers
from .scores import make_scores


@dataclass(frozen=True)
class BlockMaxCell(Cell):
    dtype: str
    rows: int
    length: int
    block_size: int
    padding: int = 0  # columns past the rows' ends

    def __str__(self) -> str:
        padded = f" in a width of {self.length + self.padding}" * bool(self.padding)
        return f"{self.dtype} {self.rows}x{self.length} blocks of {self.block_size}{padded}"

    def signatures(self) -> list[Any]:
        return [BlockMax(dtype=getattr(torch, self.dtype))]

    def problem(self, seed: int, device: torch.device) -> Problem:
        return BlockMaxProblem(self, device)


class BlockMaxProblem(Problem):
    def __init__(self, cell: BlockMaxCell, device: torch.device) -> None:
        self.cell, self.lens = cell, torch.full((cell.rows,), cell.length, dtype=torch.int32, device=device)
        width = cell.length + cell.padding
        self.logits = make_scores("typical", self.lens, width).to(getattr(torch, cell.dtype))
        self.expected = self.logits[:, : cell.length].unflatten(1, (-1, cell.block_size)).amax(-1).float()
        self.expected[:, -1] = math.inf
        self.out = self.expected.new_empty(cell.rows, width // cell.block_size)

    def work(self) -> Work:
        return Work(self.cell.rows * self.cell.length * self.logits.itemsize + self.expected.nbytes)

    def spoil_output(self) -> None:
        self.out.fill_(math.nan)

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        call = functools.partial(cute_topk.block_max, self.logits, self.lens, self.cell.block_size, out=self.out)
        return {OURS: Contender(call, lambda out: torch.equal(out[:, : self.expected.shape[1]], self.expected))}
