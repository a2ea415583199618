"""Attention to the same rows in each of DeepSeek's packed formats."""

from dataclasses import dataclass
from typing import Any

import torch

from cute_topk import KVCache, Selected, append_kv, sparse_attention
from cute_topk.signatures import Attention, CacheLayout

from ..attention import PAGE_SIZE, AttentionCell, AttentionProblem
from ..comparison import OURS, Contender, Problem, Record
from ..packing import BF16
from ..peers import Peers
from .suite import Suite, cell_table

ROW_BYTES = {"v32": 656, "v32_no_rope": 528, "v41": 528, "v41_fp4": 288}
CONTENDERS = {OURS: ("v32",), "v32_no_rope": ("v32_no_rope",), "v41": ("v41",), "v41 and v41_fp4": ("v41", "v41_fp4")}
LEVELS = (-1.5, -1.0, -0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75, 1.0, 1.5)  # a quarter of e2m1's, so every format holds them exactly
RECENT_SHARE = 16  # of two sources, the first has one row in so many


@dataclass(frozen=True)
class FormatsCell(AttentionCell):
    def signatures(self) -> list[Any]:
        layouts = [[CacheLayout(format=f"deepseek_{name}") for name in names] for names in CONTENDERS.values()]
        return [Attention(dtype=BF16, heads=self.heads, caches=caches) for caches in layouts]

    def problem(self, seed: int, device: torch.device) -> Problem:
        return Formats(self, device)


class Formats(AttentionProblem):
    """V3.2's RoPE channels hold zeros, so that all formats give one result."""

    dim, value_dim, scale = 576, 512, 192**-0.5

    def build(self) -> None:
        count, levels = self.cell.tokens * self.cell.context, torch.tensor(LEVELS, dtype=BF16, device=self.device)
        self.rows = levels[torch.randint(len(LEVELS), (count, 1, self.dim), dtype=torch.int32, device=self.device)]
        self.rows[..., ::16], self.rows[..., self.value_dim :] = LEVELS[-1], 0
        self.slots = self.own_slots(self.cell.context, self.cell.k)
        for name, size in ROW_BYTES.items():
            setattr(self, name, torch.empty(count // PAGE_SIZE, PAGE_SIZE, 1, size, dtype=torch.uint8, device=self.device))
            append_kv(self._cache(name), self.rows[..., : self._width(name)], None, torch.arange(count, device=self.device))

    def _cache(self, name: str) -> KVCache:
        return KVCache(getattr(self, name), format=f"deepseek_{name}")

    def _width(self, name: str) -> int:
        return self.dim if name == "v32" else self.value_dim

    def gather(self, tokens: slice) -> tuple[torch.Tensor, torch.Tensor]:
        keys = self.rows[self.slots[tokens]].transpose(1, 2)
        return keys, keys[..., : self.value_dim]

    def selected_work(self) -> tuple[int, int]:
        return self.slots.numel() * ROW_BYTES["v32"], self.cell.k

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        return {label: self._contender(names) for label, names in CONTENDERS.items()}

    def _contender(self, names: tuple[str, ...]) -> Contender:
        lists = self.slots.tensor_split([self.cell.k // RECENT_SHARE] if len(names) > 1 else [], 1)
        q, sources = self.q[..., : self._width(names[0])], list(map(Selected, map(self._cache, names), lists))
        return Contender(lambda: sparse_attention(q, *sources, scale=self.scale, out=self.out), self.is_close)


def describe(record: Record) -> dict[str, str]:
    first = record.us[OURS]
    return {"v32, µs": f"{first:.1f}"} | {name: f"{us / first:.2f}" for name, us in record.us.items() if name != OURS}


CELLS = [FormatsCell("formats", "mla_fp8", heads, tokens, context=4096) for heads in (16, 128) for tokens in (1, 32, 128)]
FORMATS = Suite("each packed format's time over V3.2's", CELLS, lambda records: cell_table(records, describe), describe)
