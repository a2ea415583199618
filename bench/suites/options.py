"""What each option adds to a call that does the same work without it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from cute_topk import Selected
from cute_topk.compat.onnxruntime import sparse_paged_attention
from cute_topk.signatures import OnnxPrologue, TopK

from ..attention import PAGE_SIZE, RUN, AttentionCell, GqaProblem, MlaProblem, expand_runs, slots_of
from ..block_max import BlockMaxCell
from ..comparison import OURS, Contender, Problem, Record
from ..peers import Peers
from ..topk import MAIN, K, M, TopkCell, TopkProblem
from .suite import Suite, cell_table

OPEN_GATE = 20.0  # its sigmoid rounds to 1, so the result stays the same


@dataclass(frozen=True)
class TopkOptionsCell(TopkCell):
    timings = 41  # one timing of 32 long rows varies by 0.6 µs, which is as much as an option adds

    def signatures(self) -> list[Any]:
        return [TopK(dtype=getattr(torch, self.dtype), k=self.k, order=order) for order in (None, "index", "value")]

    def problem(self, seed: int, device: torch.device) -> Problem:
        return TopkOptions(self, device)


class TopkOptions(TopkProblem):
    def __init__(self, cell: TopkCell, device: torch.device) -> None:
        super().__init__(cell, device)
        pages = cell.width // PAGE_SIZE
        shuffled = torch.randperm(cell.rows * pages, device=device)
        self.table, self.page_of = shuffled.int().view(cell.rows, pages), shuffled.argsort()
        self.by_value = self.logits[:, : cell.length].sort(descending=True, stable=True).indices[:, : cell.k].int()

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        return {
            OURS: Contender(self.select, self.is_selection),
            "page_table": Contender(lambda: self.select(page_table=self.table, page_size=PAGE_SIZE), self._is_mapped_selection),
            "order=index": Contender(lambda: self.select(order="index"), lambda out: torch.equal(out, self.by_value.sort().values)),
            "order=value": Contender(lambda: self.select(order="value"), lambda out: torch.equal(out, self.by_value)),
        }

    def _is_mapped_selection(self, slots: torch.Tensor) -> bool:
        if not bool(((slots >= 0) & (slots < len(self.page_of) * PAGE_SIZE)).all()):
            return False
        row_starts = torch.arange(self.cell.rows, device=slots.device)[:, None] * self.cell.width
        return self.is_selection(self.page_of[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE - row_starts)


@dataclass(frozen=True)
class AttentionOptionsCell(AttentionCell):
    def signatures(self) -> list[Any]:
        if self.model != "gqa_bf16":
            return super().signatures()
        return [*super().signatures(), OnnxPrologue(dtype=torch.bfloat16)]

    def problem(self, seed: int, device: torch.device) -> Problem:
        return (GqaOptions if self.model == "gqa_bf16" else MlaOptions)(self, device)


def _with_each_option(problem: "MlaOptions | GqaOptions", positions: torch.Tensor) -> dict[str, Contender]:
    """All attend to the same rows, which lie in aligned runs."""
    cache, q, split = problem.kv_cache(), problem.q, problem.dim - 64
    gate, out_max = torch.full_like(problem.out, OPEN_GATE), q.new_empty(q.shape[:2], dtype=torch.float32)
    return {
        OURS: problem.ours(Selected(cache, problem.slots)),
        "page_table": problem.ours(Selected(cache, positions, page_table=problem.table)),
        f"span={RUN}": problem.ours(Selected(cache, problem.slots[:, ::RUN] // RUN, span=RUN)),
        "batch_invariant": problem.ours(Selected(cache, problem.slots), batch_invariant=True),
        "q as a pair": problem.ours(Selected(cache, problem.slots), q=(q[..., :split], q[..., split:])),
        "gate": problem.ours(Selected(cache, problem.slots), gate=gate),
        "out_max": problem.ours(Selected(cache, problem.slots), out_max=out_max),
    }


class MlaOptions(MlaProblem):
    def select(self, prefill: bool) -> torch.Tensor:
        cell = self.cell
        if prefill:
            return super().select(prefill)
        self.table = torch.randperm(cell.tokens * cell.context // PAGE_SIZE, dtype=torch.int32, device=self.device).view(cell.tokens, -1)
        self.positions = expand_runs(self.choose(cell.context // RUN, cell.k // RUN))
        return slots_of(self.positions, self.table)

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        if self.cell.group == "prefill":
            out_max = self.q.new_empty(self.q.shape[:2], dtype=torch.float32)
            return {OURS: self.ours(*self.sources()), "out_max": self.ours(*self.sources(), out_max=out_max)}
        return _with_each_option(self, self.positions)


class GqaOptions(GqaProblem):
    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        positions = self.positions[:, : self.cell.k].contiguous()
        return _with_each_option(self, positions) | {"onnxruntime": self._onnxruntime(positions)}

    def _onnxruntime(self, positions: torch.Tensor) -> Contender:
        """Each request's new row is the one that its last slot already holds, so that the cache write changes nothing."""
        cell, last_pages = self.cell, self.table[:, -1]
        inputs: dict[str, Any] = {
            "query": self.q.flatten(1),
            "key": self.keys[last_pages, -1].flatten(1),
            "value": self.values[last_pages, -1].flatten(1),
            "key_cache": self.keys,
            "value_cache": self.values,
            "cumulative_sequence_length": torch.arange(cell.tokens + 1, dtype=torch.int32, device=self.device),
            "past_seqlens": positions.new_full((cell.tokens,), cell.context - 1),
            "block_table": self.table,
            "selected_indices": positions,
            "selected_counts": positions.new_full((cell.tokens,), cell.k),
        }
        call = functools.partial(sparse_paged_attention, **inputs, num_heads=cell.heads, kv_num_heads=2)
        return Contender(call, lambda out: self.is_close(out.view_as(self.out)))


def describe(record: Record) -> dict[str, str]:
    plain = record.us[OURS]
    row = {"µs": f"{plain:.1f}"} | {name: f"{us - plain:+.1f}" for name, us in record.us.items() if name != OURS}
    if record.group == "block_max":
        row["share of the memory rate"] = f"{record.figures['least_us_for_bytes'] / plain:.0%}"
    return row


MODELS = (("mla_fp8", 16), ("mla_fp8", 128), ("gqa_bf16", 24))
CELLS = [
    *(TopkOptionsCell("top-k", *kind, rows, length, M) for kind in MAIN for length in (128 * K, M) for rows in (1, 32)),
    *(BlockMaxCell("block_max", dtype, 32, M, block_size) for dtype in ("bfloat16", "float32") for block_size in (8, 64)),
    *(AttentionOptionsCell("attention", *model, tokens) for model in MODELS for tokens in (1, 32, 128)),
    AttentionOptionsCell("prefill", "mla_bf16", 128, 2048),
]
OPTIONS = Suite(
    "what each option costs, and block_max's share of the memory rate", CELLS, functools.partial(cell_table, describe=describe), describe
)
