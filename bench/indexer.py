"""Indexer problems, their check, and the contenders that solve each. A problem asks for the scores, or for the best k of them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cute_topk import IndexCache, indexer_logits, indexer_select, jit
from cute_topk.signatures import Indexer, IndexLayout

from . import packing
from .attention import PAGE_SIZE
from .comparison import OURS, Cell, Contender, Problem
from .floor import Work
from .packing import BF16, FP8, INDEX_DIM
from .peers import Peers
from .peers import indexer as peer
from .peers.topk import topk_calls, vllm_calls
from .timing import Call
from .topk import UNWRITTEN, K, mixed_lens

PORTABLE = "portable"
PORTABLE_FAMILY = "sm_120"  # it has no wgmma, and so only the portable kernel
CHECKED_ROWS = 24  # against float64, among them the first, the last, the shortest and the longest

# A score may be off by this much of |key| * sum(|weight| * |q|), since the tensor cores add FP8 products in fewer bits than float32.
# DeepGEMM's worst error on these cells is under half of it.
TOLERANCE = 2.0**-14


@dataclass(frozen=True)
class IndexerCell(Cell):
    heads: int
    requests: int
    next_n: int  # rows of each request
    length: int  # the longest request's keys
    width: int = 160 * K  # the keys that a row of the table can hold: a decode graph is captured for the longest context
    lens: str = "equal"  # or "mixed": log-uniform
    keys: str = "float8_e4m3fn"  # in the engines' pages, or "bfloat16"
    k: int | None = None  # None asks for the scores

    def __str__(self) -> str:
        return f"heads={self.heads} next_n={self.next_n} {self.requests}x{self.length}{' mixed' * (self.lens == 'mixed')}"

    @property
    def rows(self) -> int:
        return self.requests * self.next_n

    def signatures(self) -> list[Any]:
        dtype = getattr(torch, self.keys)
        return [Indexer(dtype=dtype, heads=self.heads, cache=IndexLayout(dtype=dtype), k=self.k)]

    def problem(self, seed: int, device: torch.device) -> Problem:
        return IndexerProblem(self, device)


@dataclass(frozen=True)
class PrefillCell(IndexerCell):
    """The last `next_n` rows of one request."""

    timings = 3  # a prefill runs into the power limit and the clock falls, so no contender should always be last


class IndexerProblem(Problem):
    """Every request has pages of its own, shuffled over the cache. Table entries past its last page are 0."""

    def __init__(self, cell: IndexerCell, device: torch.device) -> None:
        self.cell, self.device, self.packed = cell, device, cell.keys == "float8_e4m3fn"
        lens = mixed_lens(cell.requests, cell.length) if cell.lens == "mixed" else torch.full((cell.requests,), cell.length)
        self.lens = lens.to(device, torch.int32)
        self.row_lens = (self.lens[:, None] + torch.arange(1 - cell.next_n, 1, device=device)).int().flatten()

        used = torch.arange(0, cell.width, PAGE_SIZE, device=device) < self.lens[:, None]
        pages = torch.randperm(int(used.sum()), device=device)
        self.table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, pages.int())
        self.cache = torch.randn(len(pages), PAGE_SIZE, 1, INDEX_DIM, dtype=BF16, device=device)
        self.q = torch.randn(cell.rows, cell.heads, INDEX_DIM, dtype=BF16, device=device)
        self.weights = torch.randn(cell.rows, cell.heads, device=device) * (INDEX_DIM * cell.heads) ** -0.5
        if self.packed:
            self.cache = packing.pack_index(self.cache)
            self.q, scales = packing.quantise_rows(self.q)
            self.weights *= scales

        self.logits = torch.empty(cell.rows + -cell.rows % peer.ROW_GROUP, cell.width, device=device)[: cell.rows]
        self.positions = torch.empty(cell.rows, cell.k or 0, dtype=torch.int32, device=device)
        priority = torch.rand(cell.rows, device=device)
        priority[[0, cell.rows - 1, int(self.row_lens.argmin()), int(self.row_lens.argmax())]] = 2
        self.checked_rows = priority.topk(min(cell.rows, CHECKED_ROWS)).indices
        self.low, self.high = torch.stack([self._score_range(row) for row in self.checked_rows.tolist()], 1)

    def _keys_of(self, request: int) -> tuple[Tensor, Tensor]:
        """A request's keys and their scales, in order, to the end of its last page."""
        pages = self.cache[self.table[request, : math.ceil(int(self.lens[request]) / PAGE_SIZE)]]
        return packing.read_index(pages) if self.packed else (pages.flatten(0, 2), self.weights.new_ones(len(pages) * PAGE_SIZE))

    def _score_range(self, row: int) -> Tensor:
        """The least and the most that each of a row's scores may be, from float64: `[2, length]`, and -inf past the row's end."""
        length, q, weights = int(self.row_lens[row]), self.q[row].double(), self.weights[row].double()
        keys, scales = (part[:length].double() for part in self._keys_of(row // self.cell.next_n))
        scores = scales * ((keys @ q.T).relu() @ weights)
        error = TOLERANCE * scales * keys.norm(dim=1) * (q.norm(dim=1) @ weights.abs())
        return torch.nn.functional.pad(torch.stack([scores - error, scores + error]), (0, self.cell.length - length), value=-math.inf)

    def work(self) -> Work:
        scores = int(self.row_lens.sum())
        read = int(self.lens.sum()) * self.cache[0, 0].nbytes + self.q.nbytes + self.weights.nbytes
        moved, flops = read + (self.positions.nbytes or 4 * scores), 2 * scores * self.cell.heads * INDEX_DIM
        return Work(moved, fp8_flops=flops) if self.q.dtype == FP8 else Work(moved, flops)

    def spoil_output(self) -> None:
        self.logits.fill_(math.nan)
        self.positions.fill_(UNWRITTEN)

    def are_scores(self, logits: Tensor) -> bool:
        """Whether every score is finite, and those of the checked rows lie in their ranges."""
        logits = logits[:, : self.cell.length]
        outside = torch.arange(self.cell.length, device=self.device) >= self.row_lens[:, None]
        checked = logits[self.checked_rows].masked_fill(outside[self.checked_rows], -math.inf)
        return bool((logits.isfinite() | outside).all() and ((self.low <= checked) & (checked <= self.high)).all())

    def is_selection(self, positions: Tensor) -> bool:
        """Whether each row holds distinct positions and then -1, and no key that a checked row leaves out is surely better."""
        lens, ordered = self.row_lens[:, None], positions.long().sort().values
        filled = torch.arange(positions.shape[1], device=self.device) < lens
        inside = torch.where(filled, (positions >= 0) & (positions < lens), positions == -1).all()
        if not (inside and ((ordered.diff() != 0) | (ordered[:, 1:] == -1)).all()):
            return False
        taken = ordered[self.checked_rows]
        taken = taken.where(taken >= 0, taken[:, -1:])
        return bool((self.low.scatter(1, taken, -math.inf).amax(1) <= self.high.gather(1, taken).amin(1)).all())

    def score(self) -> Tensor:
        inputs = self.q, self.weights, IndexCache(self.cache), self.lens
        return indexer_logits(*inputs, next_n=self.cell.next_n, page_table=self.table, out=self.logits)

    def ours(self) -> Tensor:
        if self.cell.k is None:
            return self.score()
        inputs = self.q, self.weights, IndexCache(self.cache), self.lens
        return indexer_select(*inputs, self.cell.k, next_n=self.cell.next_n, page_table=self.table, out=self.positions)

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        calls: dict[str, Call] = {OURS: self.ours}
        if self.cell.group == PORTABLE:
            calls[PORTABLE] = jit.pretend(family=PORTABLE_FAMILY)(self.ours)
        elif peers and self.packed:
            score = self.deepgemm(peers)
            calls |= {name: in_turn(score, top_k) for name, top_k in self.top_ks(peers).items()} if self.cell.k else {"deepgemm": score}
        return {name: Contender(call, self.is_selection if self.cell.k else self.are_scores) for name, call in calls.items()}

    def deepgemm(self, peers: Peers) -> Call:
        if isinstance(self.cell, PrefillCell):
            return peer.deepgemm_prefill(peers, self.q, self.weights, *self._keys_of(0), self.row_lens, self.logits)
        return peer.deepgemm_decode(peers, self.q, self.weights, self.cache, self.row_lens, self.table, self.logits)

    def top_ks(self, peers: Peers) -> dict[str, Call]:
        """Each peer's call from `logits` to `positions`."""
        inputs = (peers, self.logits, self.row_lens)
        return topk_calls(*inputs, self.cell.width, self.positions) | vllm_calls(*inputs, self.positions)


def in_turn(*stages: Call) -> Call:
    """A call that runs the stages one after another, and returns the last one's result."""
    return lambda: [stage() for stage in stages][-1]
