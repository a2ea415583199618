"""Whole problems, their shards, and oracles that know nothing of sharding. Every rank builds the same ones from a seed."""

import math
from typing import NamedTuple

import torch

from cute_topk import KVCache, Selected, Window
from cute_topk.distributed import sharded_attention, sharded_topk

WIDTH = 3000
LENS = (WIDTH, 2999, 1500, 700, 513, 512, 100, 1, 0)


class TopkCase(NamedTuple):
    data: str
    dtype: torch.dtype
    k: int
    order: str | None
    page_size: int | None  # None: contiguous pieces

    def __str__(self):
        return f"{self.data}-{self.dtype}-{self.k}-{self.order}-{self.page_size}".replace("torch.", "")

    def problem(self, device):
        generator = torch.Generator().manual_seed(0)
        logits = torch.randn(len(LENS), WIDTH, generator=generator)
        if self.data != "random":
            palette = {
                "ties": [-1, -0.0, 0, 0, 1],
                "constant": [-math.inf],
                "special": [math.nan, -math.nan, math.inf, *[-math.inf] * 20, 1],
            }
            palette = torch.tensor(palette[self.data])
            logits = palette[torch.randint(len(palette), logits.shape, generator=generator)]
        return logits.to(device, self.dtype), torch.tensor(LENS, dtype=torch.int32, device=device)

    def owners(self, ranks, device):
        """The rank of each position. Contiguous pieces are uneven, differ by row, and do not lie in the order of their ranks."""
        column = torch.arange(WIDTH, device=device).expand(len(LENS), -1)
        if self.page_size:
            return column // self.page_size % ranks
        shares = torch.linspace(0.2, 1, len(LENS), device=device)[:, None] * torch.arange(1, ranks, device=device) ** 2 / ranks**2
        return ranks - 1 - (column[..., None] >= shares[:, None] * WIDTH).sum(-1)

    def shard(self, rank, ranks, device):
        """This rank's arguments, and the global position of each of its columns."""
        logits, lens = self.problem(device)
        own = self.owners(ranks, device) == rank
        held = own & (torch.arange(WIDTH, device=device) < lens[:, None])
        positions = (~own).byte().argsort(dim=1, stable=True)[:, : int(own.sum(1).max())]
        local = logits.gather(1, positions).masked_fill(~held.gather(1, positions), math.inf)  # whatever lies past a length would win
        layout = {"page_size": self.page_size} if self.page_size else {"offsets": own.byte().argmax(1)}
        return {"logits": local, "lens": held.sum(1), "k": self.k, "order": self.order, **layout}, positions

    def expected(self, device):
        """By a stable sort: NaN first, ties to the lowest position, nothing past a row's length."""
        logits, lens = self.problem(device)
        keys = logits.double().nan_to_num(nan=1e301, posinf=1e300, neginf=-1e300) + 0.0
        keys = keys.masked_fill(torch.arange(WIDTH, device=device) >= lens[:, None], -math.inf)
        best = keys.argsort(dim=1, descending=True, stable=True)[:, : self.k]
        best = best.masked_fill(best >= lens[:, None], WIDTH)
        best = best if self.order == "value" else best.sort().values
        return best.masked_fill(best == WIDTH, -1).int()

    def run(self, rank, ranks, device, group=None):
        arguments, _ = self.shard(rank, ranks, device)
        values = torch.empty(len(LENS), self.k, dtype=self.dtype, device=device)
        return *sharded_topk(**arguments, group=group, out_values=values), values

    def verify(self, result, rank, ranks, device):
        (chosen, columns, values), expected, (logits, _) = result, self.expected(device), self.problem(device)
        assert chosen.dtype == columns.dtype == torch.int32
        assert torch.equal(chosen, expected)
        safe = expected.long().clamp(min=0)
        torch.testing.assert_close(values, logits.gather(1, safe).masked_fill(expected < 0, -math.inf), rtol=0, atol=0, equal_nan=True)
        own = (self.owners(ranks, device).gather(1, safe) == rank) & (expected >= 0)
        assert torch.equal(columns >= 0, own)
        assert (columns[~own] == -1).all()
        _, positions = self.shard(rank, ranks, device)
        assert torch.equal(positions[own.nonzero()[:, 0], columns[own]], safe[own])


class AttentionCase(NamedTuple):
    sink: bool
    window: bool

    def __str__(self):
        return f"attention-sink={self.sink}-window={self.window}"

    def problem(self, device):
        """Token 0 selects nothing, and token 1 only rows of rank 0. The window is the last 16 rows."""
        generator = torch.Generator().manual_seed(1)
        q, rows = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in ((4, 16, 576), (256, 576)))
        indices = torch.randint(256, (4, 48), generator=generator, dtype=torch.int32).to(device)
        indices[0], indices[1] = -1, indices[1] // 12 * 12
        return q, rows, indices, torch.linspace(2, 6, 16, device=device) if self.sink else None

    def run(self, rank, ranks, device, group=None):
        q, rows, indices, sink = self.problem(device)
        cache = KVCache(rows[rank::ranks, None, None].contiguous(), value_dim=512)
        sources = [Selected(cache, torch.where((indices >= 0) & (indices % ranks == rank), indices // ranks, -1))]
        if self.window:
            sources.append(Window(cache, *(indices.new_full((4,), math.ceil((bound - rank) / ranks)) for bound in (240, 256))))
        lse = torch.empty(4, 16, device=device)
        return sharded_attention(q, *sources, scale=0.05, softcap=4.0, sink=sink, group=group, out_lse=lse), lse

    def verify(self, result, rank, ranks, device):
        (out, lse), (q, rows, indices, sink) = result, self.problem(device)
        if self.window:
            indices = torch.cat([indices, torch.arange(240, 256, device=device).expand(4, -1)], 1)
        keys = rows.double()[indices]
        weights = (4 * (q.double() @ keys.mT * 0.05 / 4).tanh()).exp() * (indices >= 0)[:, None]
        total = weights.sum(-1) + (0 if sink is None else sink.double().exp())
        expected = weights @ keys[..., :512] / total.clamp(min=1e-300)[..., None]
        assert ((out - expected).norm(dim=-1) <= 1e-2 * expected.norm(dim=-1)).all()
        torch.testing.assert_close(lse.double(), weights.sum(-1).log(), rtol=0, atol=5e-3)


CASES = [
    *(
        TopkCase(data, dtype, k, order, page_size)
        for data in ("random", "ties", "constant", "special")
        for dtype, k, order, page_size in [
            (torch.float32, 2048, "index", None),
            (torch.float32, 2047, "value", 64),
            (torch.bfloat16, 1023, None, 1),
            (torch.bfloat16, 1024, "value", None),
            (torch.bfloat16, 1024, "index", 1600),  # some ranks hold nothing
            (torch.float32, 1, None, None),  # with k = 1, the ranks' nominees are joined without a copy
            (torch.bfloat16, 1, "value", 64),
        ]
    ),
    AttentionCase(sink=False, window=False),
    AttentionCase(sink=True, window=False),
    AttentionCase(sink=True, window=True),
]
