"""One decode layer of DeepSeek V3.2: score, select and attend. Its check, and the stacks of kernels that solve it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cute_topk import KVCache, Selected, sparse_attention
from cute_topk.signatures import Attention

from . import packing
from .attention import LAYOUTS, PAGE_SIZE, TOLERANCE, MlaProblem, attend, slots_of
from .comparison import OURS, Cell, Contender, Problem
from .floor import Work
from .indexer import IndexerCell, IndexerProblem, in_turn
from .packing import BF16
from .peers import Peers
from .peers.attention import flash_mla_decode
from .peers.topk import map_to_slots, sglang_to_slots
from .scores import INDEXER_HEADS
from .topk import UNWRITTEN, K

DIM, VALUE_DIM, SCALE = MlaProblem.dim, MlaProblem.value_dim, MlaProblem.scale
DISTINCT_ROWS = 1 << 16  # the KV cache repeats these at random, which is quicker than quantising gigabytes


@dataclass(frozen=True)
class LayerCell(Cell):
    heads: int  # of the attention
    requests: int
    length: int  # at least k
    width: int = 160 * K
    k: int = 2048

    def __str__(self) -> str:
        return f"heads={self.heads} {self.requests}x{self.length}"

    @property
    def selection(self) -> IndexerCell:
        return IndexerCell(self.group, INDEXER_HEADS, self.requests, 1, self.length, self.width, k=self.k)

    def signatures(self) -> list[Any]:
        return [*self.selection.signatures(), Attention(dtype=BF16, heads=self.heads, caches=LAYOUTS["mla_fp8"])]

    def problem(self, seed: int, device: torch.device) -> Problem:
        return LayerProblem(self, device)


class LayerProblem(IndexerProblem):
    """Both caches use one page table. Near the k-th score several selections are right, so attention is checked on the contender's own."""

    def __init__(self, cell: LayerCell, device: torch.device) -> None:
        super().__init__(cell.selection, device)
        pages = len(self.cache)
        rows = torch.randn(min(DISTINCT_ROWS, pages * PAGE_SIZE), DIM, dtype=BF16, device=device)
        words = packing.pack_v32(rows, PAGE_SIZE).flatten(0, 2).view(torch.int64)
        self.kv = words[torch.randint(len(words), (pages, PAGE_SIZE, 1), device=device)].view(torch.uint8)
        self.query = torch.randn(cell.requests, cell.heads, DIM, dtype=BF16, device=device)
        self.slots = torch.empty_like(self.positions)
        self.out = self.query.new_empty(cell.requests, cell.heads, VALUE_DIM)

    def work(self) -> Work:
        selected = self.positions.numel()
        moved = selected * self.kv[0, 0].nbytes + self.query.nbytes + self.out.nbytes
        scoring = super().work()
        return scoring._replace(bytes=scoring.bytes + moved, flops=2 * selected * self.query.shape[1] * (DIM + VALUE_DIM))

    def spoil_output(self) -> None:
        super().spoil_output()
        self.slots.fill_(UNWRITTEN)
        self.out.fill_(math.nan)

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        """A stack is named after its top-k. DeepGEMM comes before that, and FlashMLA, which takes slots, after."""
        ours = {OURS: Contender(in_turn(self.ours, self._attend), lambda out: self._is_layer(self.positions, out))}
        if peers is None:
            return ours
        score, mapping = self.deepgemm(peers), map_to_slots(peers, self.positions, self.table, self.slots)
        selections = {name: in_turn(top_k, mapping) for name, top_k in self.top_ks(peers).items()}
        selections["sglang_v2"] = sglang_to_slots(peers, self.logits, self.row_lens, self.table, self.slots)
        flash_mla = flash_mla_decode(self.query, self.kv, self.slots, SCALE)
        return ours | {name: Contender(in_turn(score, select, flash_mla), self._is_layer_on_slots) for name, select in selections.items()}

    def _attend(self) -> Tensor:
        source = Selected(KVCache(self.kv, format="deepseek_v32"), self.positions, page_table=self.table)
        return sparse_attention(self.query, source, scale=SCALE, out=self.out)

    def _is_layer(self, positions: Tensor, out: Tensor) -> bool:
        if not self.is_selection(positions):
            return False
        keys = packing.read_v32(self.kv, slots_of(positions, self.table)[:, None]).float()
        expected = attend(self.query.float(), keys, keys[..., :VALUE_DIM], SCALE, None)
        return bool(((out.float() - expected).norm(dim=-1) < TOLERANCE * expected.norm(dim=-1)).all())

    def _is_layer_on_slots(self, out: Tensor) -> bool:
        """Find each slot's position in its request. A slot of another request, or of none, then does not map back to itself."""
        pages_each = len(self.cache) // len(self.table)
        columns = self.table[:, :pages_each].flatten().argsort() % pages_each  # of each page, in the table
        positions = columns[(self.slots // PAGE_SIZE).clamp(0, len(columns) - 1)] * PAGE_SIZE + self.slots % PAGE_SIZE
        return bool((slots_of(positions, self.table) == self.slots).all()) and self._is_layer(positions, out)
