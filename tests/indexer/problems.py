"""Random index caches whose true contents are known, and a float64 oracle that goes row by row. Shares no code with the package."""

import math
from dataclasses import dataclass

import torch

from cute_topk import IndexCache, indexer_logits, indexer_select
from cute_topk.signatures import Indexer, IndexLayout

BF16, F16, FP8, INT32 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int32
CANARY = -12288.0
TOLERANCE = 2.0**-14  # of |key| * sum(|weight| * |q|): the tensor cores add FP8 products in fewer bits than float32


@dataclass(frozen=True)
class Model:
    heads: int = 64
    dim: int = 128
    stored: torch.dtype = FP8
    query: torch.dtype | None = None  # by default the keys' type
    scales: str | None = "packed"  # or "apart"

    @property
    def signature(self):
        return Indexer(dtype=self.query or self.stored, heads=self.heads, cache=IndexLayout(dtype=self.stored, dim=self.dim))


# Each of these is a signature with several kernels to compile: prefer reusing one to adding one.
TUNED = {
    "h64": Model(),
    "h32": Model(32),
    "h24_apart": Model(24, scales="apart"),
    "h16": Model(16),
    "bf16_h64": Model(stored=BF16, scales=None),
    "bf16_query_h32": Model(32, query=BF16),
}
UNUSUAL = {
    "h8": Model(8),
    "h4_dim256_bf16": Model(4, 256, BF16, scales=None),
    "h1_f16_scaled": Model(1, 64, F16, scales="apart"),
    "h5_dim32_bare": Model(5, 32, scales=None),
    "h128_dim256_f16_query": Model(128, 256, query=F16, scales="apart"),
}
MODELS = TUNED | UNUSUAL


def integers(values, device, dtype=INT32):
    return torch.tensor(values, device=device, dtype=dtype)


def pack(keys, scales, padding=0):
    """The engines' pages, `padding` bytes apart: all of a page's keys, and then all its scales."""
    pages, page_size, _ = keys.shape
    pool = torch.zeros(pages, page_size * 132 + padding, dtype=torch.uint8, device=keys.device)
    pool[:, : page_size * 132] = torch.cat([keys.view(torch.uint8).flatten(1), scales.view(torch.uint8)], 1)
    return pool[:, : page_size * 132].view(pages, page_size, 1, 132)


def quantised(rows):
    """What e4m3 with a power-of-two scale keeps of each row, in float64."""
    scales = (rows.double().abs().amax(-1, keepdim=True).clamp_min(1e-4) / 448).log2().ceil().exp2()
    return (rows.double() / scales).to(FP8).double() * scales


class Problem:
    """A cache, queries and weights of both signs. `options` go to the call, and tests change them."""

    def __init__(self, model, device, lens, next_n=1, *, page_size=64, pages=12, table_width=None, seed=0):
        torch.manual_seed(seed)
        self.model = model = MODELS[model] if isinstance(model, str) else model
        self.device, rows = device, len(lens) * next_n
        self.keys = (torch.randn(pages, page_size, model.dim, device=device) * 8).to(model.stored)
        self.scales = torch.rand(pages, page_size, device=device) + 0.5 if model.scales else None
        self.q = (torch.randn(rows, model.heads, model.dim, device=device) * 8).to(model.query or model.stored)
        self.weights, self.lens = torch.randn(rows, model.heads, device=device), integers(lens, device)
        table = torch.randint(pages, (len(lens), table_width or math.ceil(max(lens) / page_size) or 1), device=device, dtype=INT32)
        self.options = {"next_n": next_n, "page_table": table}
        self.store()

    def store(self):
        """Make the cache anew from `keys` and `scales`."""
        packed = self.model.scales == "packed"
        self.cache = IndexCache(pack(self.keys, self.scales)) if packed else IndexCache(self.keys[:, :, None], self.scales)

    @property
    def capacity(self):
        table = self.options.get("page_table")
        return self.keys.shape[1] * (len(self.keys) if table is None else table.shape[1])

    def rows(self, width):
        """Each row's start, and the slots of its keys, with -1 for one that does not exist."""
        (pages, page_size, _), option, extent = self.keys.shape, self.options.get, max(self.capacity, width)
        next_n, table, lens = option("next_n", 1), option("page_table"), None if self.lens is None else self.lens.tolist()
        starts, ends, requests = (None if option(name) is None else option(name).tolist() for name in ("starts", "ends", "requests"))
        for row in range(len(self.q)):
            start = min(max(starts[row], 0), extent) if starts else 0
            if lens is None:
                length = (ends[row] if ends else extent) - start
            else:
                entry = lens[row // next_n]
                length = (entry[row % next_n] if self.lens.ndim == 2 else entry - next_n + row % next_n + 1) // option("compress_ratio", 1)
            keys = start + torch.arange(max(min(length, extent - start, width), 0), device=self.device)
            page = keys // page_size
            if table is not None:
                request = requests[row] if requests else row // (len(self.q) // len(table))
                entries = table[request] if 0 <= request < len(table) else table[:0, 0]
                page = torch.cat([entries, entries.new_full((1,), -1)])[page.clamp(max=len(entries))].long()
            yield start, torch.where((page >= 0) & (page < pages), page * page_size + keys % page_size, -1)

    def expected(self, width):
        """Each row's scores, and how far each may be off."""
        q = self.q.double() if self.q.dtype == self.model.stored else quantised(self.q)
        weights = torch.ones_like(q[..., 0]) if self.weights is None else self.weights.double()
        keys = self.keys.flatten(0, 1).double() * (1 if self.scales is None else self.scales.view(-1, 1))
        for row, (_, slots) in enumerate(self.rows(width)):
            dots = keys[slots] @ q[row].T
            scores = (dots.relu() if self.options.get("relu", True) else dots) @ weights[row]
            yield scores.where(slots >= 0, -math.inf), TOLERANCE * keys[slots].norm(dim=1) * (q[row].norm(dim=1) @ weights[row].abs())

    def run(self, width=None, out=None):
        """The logits, written over canaries."""
        out = torch.full((len(self.q), self.capacity if width is None else width), CANARY, device=self.device) if out is None else out
        assert indexer_logits(self.q, self.weights, self.cache, self.lens, **self.options, out=out) is out
        return out

    def judge(self, out):
        for row, (scores, errors) in enumerate(self.expected(out.shape[1])):
            found = out[row, : len(scores)].double()
            wrong = ~((found == scores) | ((found - scores).abs() <= errors))
            assert not wrong.any(), f"row {row}, columns {wrong.nonzero()[:8, 0].tolist()}: {found[wrong][:4]} for {scores[wrong][:4]}"
            assert (out[row, len(scores) :] == CANARY).all(), f"row {row} is written past its {len(scores)} keys"

    def check(self, width=None):
        self.judge(out := self.run(width))
        return out

    def select(self, k, **options):
        return indexer_select(self.q, self.weights, self.cache, self.lens, k, **self.options, **options)

    def check_selection(self, k, **options):
        """No key that was left out is surely better than one that was taken. Returns the positions."""
        chosen = self.select(k, **options)
        for row, (scores, errors) in enumerate(self.expected(self.capacity)):
            taken = chosen[row, : min(k, len(scores))].long()
            assert (chosen[row, len(taken) :] == options.get("fill", -1)).all() and len(taken.unique()) == len(taken), row
            if len(taken):
                assert taken.min() >= 0 and (scores - errors).index_fill(0, taken, -math.inf).max() <= (scores + errors)[taken].min(), row
        return chosen
