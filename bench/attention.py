"""Sparse attention problems, their check, and the contenders that solve each.

Every decode token belongs to a request of its own; a prefill's tokens share one.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from cute_topk import KVCache, Selected, Window, sparse_attention
from cute_topk.signatures import Attention, CacheLayout

from . import packing
from .comparison import OURS, TORCH, Cell, Contender, Problem
from .floor import Work
from .packing import BF16, FP8
from .peers import Peers
from .peers import attention as peer
from .timing import Call

PAGE_SIZE = 64
RUN = 4  # Qwen selects runs of this many neighbours
TOLERANCE = 1e-2  # of each head's output, in the 2-norm, against float32
PYTORCH_TOLERANCE = 5e-2  # its matrix product rounds the scores to bfloat16
ORACLE_TOKENS = 256  # at a time, so that a prefill's gathered rows stay small

LAYOUTS = {
    "mla_fp8": [CacheLayout(format="deepseek_v32")],
    "mla_bf16": [CacheLayout(dim=576, value_dim=512)],
    "v4_fp8": [CacheLayout(format="deepseek_v4")] * 2,
    "gqa_bf16": [CacheLayout(dim=256, kv_heads=2, separate_values=True)],
    "gqa_fp8": [CacheLayout(dim=256, kv_heads=2, separate_values=True, dtype=FP8)],
}


@dataclass(frozen=True)
class AttentionCell(Cell):
    model: str  # a key of LAYOUTS
    heads: int
    tokens: int
    context: int = 8192
    k: int = 2048  # DeepSeek V4 takes a quarter of this, and 128 recent rows

    def __str__(self) -> str:
        return f"{self.model} heads={self.heads} tokens={self.tokens}"

    def signatures(self) -> list[Any]:
        return [Attention(dtype=BF16, heads=self.heads, caches=LAYOUTS[self.model])]

    def problem(self, seed: int, device: torch.device) -> Problem:
        return {"mla": MlaProblem, "v4": V4Problem, "gqa": GqaProblem}[self.model.split("_")[0]](self, device)


def attend(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, sink: torch.Tensor | None) -> torch.Tensor:
    """Over gathered rows `[tokens, kv_heads, rows, channels]`. The products are in the inputs' dtype, the softmax in float32."""
    scores = (q.unflatten(1, (keys.shape[1], -1)) @ keys.mT).float().mul_(scale)
    if sink is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.cat([scores, sink[:, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return (weights.to(values.dtype) @ values).flatten(1, 2)


class AttentionProblem(Problem):
    dim: int
    value_dim: int
    scale: float
    sink: torch.Tensor | None = None

    def __init__(self, cell: AttentionCell, device: torch.device) -> None:
        self.cell, self.device = cell, device
        self.q = self.normal(cell.tokens, cell.heads, self.dim)
        self.out = self.q.new_empty(cell.tokens, cell.heads, self.value_dim)
        self.build()
        self.expected = torch.cat([self.oracle(slice(first, first + ORACLE_TOKENS)) for first in range(0, cell.tokens, ORACLE_TOKENS)])

    def build(self) -> None:
        """Make the caches and the selection."""
        raise NotImplementedError

    def sources(self) -> list[Selected]:
        raise NotImplementedError

    def gather(self, tokens: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """The selected keys and values of these tokens in bfloat16, `[tokens, kv_heads, rows, channels]`."""
        raise NotImplementedError

    def selected_work(self) -> tuple[int, int]:
        """The cache bytes that must be read, and the rows that each token attends to."""
        raise NotImplementedError

    def peer_calls(self, peers: Peers) -> dict[str, Call]:
        raise NotImplementedError

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=BF16, device=self.device)

    def choose(self, among: int, count: int) -> torch.Tensor:
        """For each token, distinct positions in no order."""
        return torch.rand(self.cell.tokens, among, device=self.device).topk(count).indices.int()

    def own_slots(self, context: int, count: int) -> torch.Tensor:
        """For each token, distinct slots of its own stretch of a cache."""
        return self.choose(context, count) + context * torch.arange(self.cell.tokens, dtype=torch.int32, device=self.device)[:, None]

    def work(self) -> Work:
        cache_bytes, rows = self.selected_work()
        return Work(
            cache_bytes + self.q.nbytes + self.out.nbytes, 2 * self.cell.tokens * self.cell.heads * rows * (self.dim + self.value_dim)
        )

    def spoil_output(self) -> None:
        self.out.fill_(math.nan)

    def is_close(self, out: torch.Tensor, tolerance: float = TOLERANCE, tokens: int | None = None) -> bool:
        """Whether this is the output of all tokens, or of so many of the first."""
        expected = self.expected[:tokens]
        if out.shape != expected.shape:
            return False
        return bool(((out.float() - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all())

    def ours(self, *sources: Selected | Window, q: tuple[torch.Tensor, torch.Tensor] | None = None, **options: Any) -> Contender:
        return Contender(
            lambda: sparse_attention(q or self.q, *sources, scale=self.scale, sink=self.sink, out=self.out, **options), self.is_close
        )

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        def plain_pytorch() -> torch.Tensor:
            return attend(self.q, *self.gather(slice(None)), self.scale, self.sink)

        own = {OURS: self.ours(*self.sources()), TORCH: Contender(plain_pytorch, lambda out: self.is_close(out, PYTORCH_TOLERANCE))}
        return own | {name: Contender(call, self.is_close) for name, call in (self.peer_calls(peers) if peers else {}).items()}

    def oracle(self, tokens: slice) -> torch.Tensor:
        keys, values = self.gather(tokens)
        return attend(self.q[tokens].float(), keys.float(), values.float(), self.scale, self.sink)


class MlaProblem(AttentionProblem):
    """DeepSeek V3.2, with the cache in its FP8 format or in bfloat16."""

    dim, value_dim, scale = 576, 512, 192**-0.5

    def build(self) -> None:
        cell, prefill = self.cell, self.cell.group == "prefill"
        self.packed = cell.model == "mla_fp8"
        self.slots = self.select(prefill)
        rows = self.normal(cell.context * (1 if prefill else cell.tokens), self.dim)
        self.cache = packing.pack_v32(rows, PAGE_SIZE) if self.packed else rows.view(-1, PAGE_SIZE, 1, self.dim)

    def select(self, prefill: bool) -> torch.Tensor:
        return (self.choose if prefill else self.own_slots)(self.cell.context, self.cell.k)

    def kv_cache(self) -> KVCache:
        return KVCache(self.cache, format="deepseek_v32") if self.packed else KVCache(self.cache, value_dim=self.value_dim)

    def sources(self) -> list[Selected]:
        return [Selected(self.kv_cache(), self.slots)]

    def gather(self, tokens: slice) -> tuple[torch.Tensor, torch.Tensor]:
        slots = self.slots[tokens, None]
        keys = packing.read_v32(self.cache, slots) if self.packed else packing.read_plain(self.cache, slots)[..., 0, :]
        return keys, keys[..., : self.value_dim]

    def selected_work(self) -> tuple[int, int]:
        return len(self.slots.unique()) * self.cache[0, 0].nbytes, self.cell.k

    def peer_calls(self, peers: Peers) -> dict[str, Call]:
        problem = (self.q, self.cache, self.slots, self.scale)
        if self.packed and self.cell.group == "prefill":
            return {"flashmla": peer.flash_mla_fp8_prefill(*problem)}
        calls = {"flashmla": peer.flash_mla_decode(*problem) if self.packed else peer.flash_mla_prefill(*problem)}
        if self.packed and self.cell.heads == 8 and self.cell.tokens <= 64:
            calls["flashinfer"] = peer.flashinfer_mla(peers, *problem, self.cell.context)
        return calls


class V4Problem(AttentionProblem):
    """DeepSeek V4: recent rows and selected rows, from two caches, with a sink."""

    dim, value_dim, scale = 512, 512, 512**-0.5
    RECENT, RECENT_PAGE = 128, 256

    def build(self) -> None:
        cell = self.cell
        self.sink = 7 + torch.randn(cell.heads, device=self.device)  # about half of the denominator, so that ignoring it shows
        self.recent = packing.pack_v4(self.normal(cell.tokens * self.RECENT_PAGE, self.dim), self.RECENT_PAGE)
        self.cache = packing.pack_v4(self.normal(cell.tokens * cell.context, self.dim), PAGE_SIZE)
        self.recent_slots, self.slots = self.own_slots(self.RECENT_PAGE, self.RECENT), self.own_slots(cell.context, cell.k // 4)

    def _parts(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(self.recent, self.recent_slots), (self.cache, self.slots)]

    def sources(self) -> list[Selected]:
        return [Selected(KVCache(cache, format="deepseek_v4"), slots) for cache, slots in self._parts()]

    def gather(self, tokens: slice) -> tuple[torch.Tensor, torch.Tensor]:
        keys = torch.cat([packing.read_v4(cache, slots[tokens, None]) for cache, slots in self._parts()], 2)
        return keys, keys

    def selected_work(self) -> tuple[int, int]:
        rows = self.RECENT + self.slots.shape[1]
        return self.cell.tokens * rows * self.cache.shape[-1], rows

    def peer_calls(self, peers: Peers) -> dict[str, Call]:
        return {"flashmla": peer.flash_mla_decode(self.q, self.recent, self.recent_slots, self.scale, (self.cache, self.slots), self.sink)}


class GqaProblem(AttentionProblem):
    """Qwen's sparse attention: two KV heads, separate values, a page table, and runs of neighbours with room for a part of one more."""

    dim, value_dim, scale = 256, 256, 256**-0.5

    def build(self) -> None:
        cell = self.cell
        pages, dtype = cell.tokens * cell.context // PAGE_SIZE, FP8 if cell.model == "gqa_fp8" else BF16
        self.keys, self.values = (self.normal(pages, PAGE_SIZE, 2, self.dim).to(dtype) for _ in range(2))
        self.table = torch.randperm(pages, dtype=torch.int32, device=self.device).view(cell.tokens, -1)
        positions = expand_runs(self.choose(cell.context // RUN, cell.k // RUN))
        self.positions, self.slots = pad(positions, (0, RUN - 1), value=-1), slots_of(positions, self.table)

    def kv_cache(self) -> KVCache:
        return KVCache(self.keys, self.values)

    def sources(self) -> list[Selected]:
        return [Selected(self.kv_cache(), self.positions, page_table=self.table)]

    def gather(self, tokens: slice) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (packing.read_plain(cache, self.slots[tokens]).transpose(1, 2) for cache in (self.keys, self.values))
        return keys, values

    def selected_work(self) -> tuple[int, int]:
        return self.slots.numel() * 2 * self.keys[0, 0].nbytes, self.cell.k

    def peer_calls(self, peers: Peers) -> dict[str, Call]:
        return {"flashinfer": peer.flashinfer_gqa(peers, self.q, self.keys, self.values, self.positions, self.cell.k, self.table)}


def expand_runs(runs: torch.Tensor) -> torch.Tensor:
    return (runs[..., None] * RUN + torch.arange(RUN, dtype=torch.int32, device=runs.device)).flatten(1)


def slots_of(positions: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return table.gather(1, positions.long() // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
