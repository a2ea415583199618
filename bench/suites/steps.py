"""Attention at every token count, and the indexer at every request count and at lengths a tenth apart, to find steep steps."""

import functools
import math
from dataclasses import dataclass, replace

import torch

from cute_topk import IndexCache, indexer_select, sparse_attention

from ..attention import AttentionCell, AttentionProblem
from ..comparison import Contender, Problem
from ..indexer import IndexerCell, IndexerProblem
from ..peers import Peers
from ..topk import K
from .rows import describe
from .suite import Suite, cell_table

LENGTH_RATIO = 1.1
SELECTED = 2048


@dataclass(frozen=True)
class TokensCell(AttentionCell):
    """Its contenders are the token counts: each takes that many of the first tokens."""

    def __str__(self) -> str:
        return f"{self.model} heads={self.heads} tokens=1..{self.tokens}"

    def contenders(self, problem: Problem, peers: Peers | None) -> dict[str, Contender]:
        assert isinstance(problem, AttentionProblem)

        def first(tokens: int) -> Contender:
            tables = [None if source.page_table is None else source.page_table[:tokens] for source in problem.sources()]
            sources = [
                replace(own, indices=own.indices[:tokens], page_table=table) for own, table in zip(problem.sources(), tables, strict=True)
            ]
            q, out = problem.q[:tokens], problem.out[:tokens]
            is_right = functools.partial(problem.is_close, tokens=tokens)
            return Contender(lambda: sparse_attention(q, *sources, scale=problem.scale, sink=problem.sink, out=out), is_right)

        return {str(tokens): first(tokens) for tokens in range(1, self.tokens + 1)}


def _select(problem: IndexerProblem, lens: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """For as many of the first requests as there are lengths."""
    count, cache = len(lens), IndexCache(problem.cache)
    return indexer_select(problem.q[:count], problem.weights[:count], cache, lens, out.shape[1], page_table=problem.table[:count], out=out)


def _contender(problem: IndexerProblem, scores: torch.Tensor, requests: int, length: int) -> Contender:
    """A part of the problem. It is checked against `scores`, the whole problem's, which in turn are checked against float64."""

    def is_right(positions: torch.Tensor) -> bool:
        own, ordered = scores[:requests, :length], positions.long().sort().values
        if not bool(((ordered >= 0) & (ordered < length)).all() and (ordered.diff() > 0).all()):
            return False
        return torch.equal(own.gather(1, ordered).sort(descending=True).values, own.topk(positions.shape[1]).values)

    lens = torch.full_like(problem.lens[:requests], length)
    return Contender(functools.partial(_select, problem, lens, problem.positions[:requests]), is_right)


@dataclass(frozen=True)
class SelectionCell(IndexerCell):
    """Its contenders are the request counts, or with `by_length` the lengths from k up."""

    by_length: bool = False

    def __str__(self) -> str:
        sizes = f"{self.requests}x{self.k}..{self.length}" if self.by_length else f"1..{self.requests}x{self.length}"
        return f"heads={self.heads} {sizes}"

    def contenders(self, problem: Problem, peers: Peers | None) -> dict[str, Contender]:
        assert isinstance(problem, IndexerProblem) and self.k
        scores = problem.score().clone()
        if not problem.are_scores(scores):
            raise ValueError("the scores that the selections are checked against are wrong")
        if not self.by_length:
            return {str(requests): _contender(problem, scores, requests, self.length) for requests in range(1, self.requests + 1)}
        lengths = [
            round(self.length / LENGTH_RATIO**step) for step in reversed(range(math.ceil(math.log(self.length / self.k, LENGTH_RATIO))))
        ]
        return {str(length): _contender(problem, scores, self.requests, length) for length in lengths}


MODELS = (("mla_fp8", 16), ("mla_fp8", 64), ("mla_fp8", 128), ("v4_fp8", 128), ("mla_bf16", 128), ("gqa_bf16", 24))
CELLS = [
    *(TokensCell("attention", *model, 140, context=4096) for model in MODELS),
    SelectionCell("select", 64, 140, 1, 20_000, k=SELECTED),
    *(SelectionCell("select", 64, requests, 1, 160 * K, k=SELECTED, by_length=True) for requests in (1, 20)),
]
STEPS = Suite("attention and selection at every count or length", CELLS, functools.partial(cell_table, describe=describe), describe)
