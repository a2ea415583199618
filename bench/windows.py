"""Attention over windows of DeepSeek V3.2's FP8 cache, which may differ in length, and its check."""

from dataclasses import dataclass

import torch

from cute_topk import Selected, Window

from . import packing
from .attention import PAGE_SIZE, AttentionCell, MlaProblem, attend
from .comparison import OURS, Contender, Problem
from .peers import Peers


@dataclass(frozen=True)
class WindowCell(AttentionCell):
    """The first token's window has `context` rows, and each other token's has `k`. Both are whole pages."""

    as_spans: bool = False  # name the same rows as a list of pages; the windows must then be equal

    def __str__(self) -> str:
        lengths = f"{self.context} among {self.k}" if self.tokens > 1 and self.k != self.context else str(self.context)
        return f"{super().__str__()} {'spans' if self.as_spans else 'window'} of {lengths}"

    def problem(self, seed: int, device: torch.device) -> Problem:
        return WindowProblem(self, device)


class WindowProblem(MlaProblem):
    """The windows lie one after another in the cache."""

    cell: WindowCell

    def build(self) -> None:
        cell, self.packed = self.cell, True
        lengths = torch.tensor([cell.context] + [cell.k] * (cell.tokens - 1), dtype=torch.int32, device=self.device)
        self.ends = lengths.cumsum(0, dtype=torch.int32)
        self.starts = self.ends - lengths
        self.cache = packing.pack_v32(self.normal(int(self.ends[-1]), self.dim), PAGE_SIZE)
        self.pages = torch.arange(len(self.cache), dtype=torch.int32, device=self.device)

    def oracle(self, tokens: slice) -> torch.Tensor:
        outs = []
        for q, start, end in zip(self.q[tokens], self.starts[tokens].tolist(), self.ends[tokens].tolist(), strict=True):
            keys = packing.read_v32(self.cache, torch.arange(start, end, device=self.device)[None, None]).float()
            outs.append(attend(q[None].float(), keys, keys[..., : self.value_dim], self.scale, None))
        return torch.cat(outs)

    def selected_work(self) -> tuple[int, int]:
        return self.cache.nbytes, len(self.cache) * PAGE_SIZE // self.cell.tokens

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        if self.cell.as_spans:
            return {OURS: self.ours(Selected(self.kv_cache(), self.pages.view(self.cell.tokens, -1), span=PAGE_SIZE))}
        return {OURS: self.ours(Window(self.kv_cache(), self.starts, self.ends))}
