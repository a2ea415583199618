"""Random caches whose true contents are known, and a float64 oracle. Shares no code with the package.

The oracle gathers nothing: it counts how often each token selects each slot, and runs dense attention with those multiplicities.
"""

import math
from dataclasses import dataclass, replace

import torch

from cute_topk import KVCache, Selected, Window, sparse_attention
from cute_topk.signatures import Attention

BF16, F16, FP8, INT8, INT32 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.int32
INT_MIN, INT_MAX = -(2**31), 2**31 - 1

# Of a head's output, relative to its norm. Rounding the weights and the result costs about a third of this.
TOLERANCE = {BF16: 1e-2, F16: 2e-3}


@dataclass(frozen=True)
class Kind:
    """How a cache is stored."""

    format: str = "plain"
    stored: torch.dtype | None = None
    kv_heads: int = 1
    dim: int = 576
    value_dim: int = 512
    separate: bool = False
    scales: str | None = None  # "tensor" or "channel"
    split: int | None = None  # if the key is a pair, the channels of its first tensor


@dataclass(frozen=True)
class Model:
    heads: int
    kinds: tuple[Kind, ...]
    dtype: torch.dtype = BF16


def grouped(kv_heads, dim, stored=None, scales=None, value_dim=None):
    return Kind(stored=stored, kv_heads=kv_heads, dim=dim, value_dim=value_dim or dim, separate=True, scales=scales)


MLA, V32, V4 = Kind(), Kind("deepseek_v32"), Kind("deepseek_v4", dim=512)
NO_ROPE, V41, FP4 = (Kind(f"deepseek_{name}", dim=512) for name in ("v32_no_rope", "v41", "v41_fp4"))
MLA_PAIR = Kind(split=512)

# Of each packed format: its quantised channels, how many share a scale, and the scales' type.
QUANTISED = {
    "deepseek_v32": (512, 128, "f32"),
    "deepseek_v4": (448, 64, "e8m0"),
    "deepseek_v32_no_rope": (512, 128, "f32"),
    "deepseek_v41": (512, 32, "e8m0"),
    "deepseek_v41_fp4": (512, 16, "e4m3"),
}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code; the fourth bit is the sign

# Each of these is a signature with several kernels to compile: prefer reusing one to adding one.
TUNED = {
    "v32_h8": Model(8, (V32,)),
    "v32_h16": Model(16, (V32,)),
    "v32_h64": Model(64, (V32,)),
    "mla_h16": Model(16, (MLA,)),
    "mla_h128": Model(128, (MLA,)),
    "v4_h16": Model(16, (V4, V4)),
    "v4_h64": Model(64, (V4, V4)),
    "no_rope_h64": Model(64, (NO_ROPE,)),
    "v41_h64": Model(64, (V41,)),
    "v41_fp4_h64": Model(64, (V41, FP4)),
    "pair_h64": Model(64, (MLA_PAIR,)),
    "gqa": Model(24, (grouped(2, 256),)),
    "gqa_fp8": Model(24, (grouped(2, 256, FP8, "tensor"),)),
    "gqa_int8_f16": Model(8, (grouped(2, 128, INT8, "channel"),), F16),
}
UNUSUAL = {
    "dim8": Model(3, (grouped(3, 8),), F16),
    "dim72": Model(10, (grouped(2, 72, INT8, "channel", value_dim=40),)),
    "dim1024": Model(2, (grouped(1, 1024),)),
    "shared_fp8": Model(6, (Kind(stored=FP8, kv_heads=2, dim=96, value_dim=64, scales="channel"),), F16),
    "mixed_formats": Model(4, (MLA, V32)),
    "mixed_heads": Model(12, (grouped(4, 64, INT8, "tensor"), Kind(dim=64, value_dim=64)), F16),
    "v4_f16": Model(5, (V4,), F16),
    "fp4_v4_f16": Model(7, (FP4, V4), F16),
    "odd_pair": Model(6, (Kind(kv_heads=2, dim=104, value_dim=80, split=40),)),
}
MODELS = TUNED | UNUSUAL


@dataclass
class Filled:
    """A cache, and the float64 `[slots, kv_heads, channels]` that it stands for."""

    cache: KVCache
    keys: torch.Tensor
    values: torch.Tensor


def _bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def _plain_rows(kind, dtype, shape, poisoned, device, last_channel=None):
    stored = kind.stored or dtype
    spread = {INT8: 40, FP8: 8}.get(stored, 1) if kind.scales else 1
    rows = (torch.randn(shape, device=device) * spread).clamp(-127, 127)
    scale = None
    if last_channel is not None:
        rows[..., -1] = last_channel
    if kind.scales:
        scale = (0.5 + torch.rand(shape[1:] if kind.scales == "channel" else (1,), device=device)) / spread
    true = rows.to(stored).double() * (1 if scale is None else scale.double())
    if poisoned is not None:
        rows[poisoned[0]] = 127 if stored == INT8 and math.isnan(poisoned[1]) else poisoned[1]
    return rows.to(stored), scale, true


def _packed_rows(kind, pages, page_size, poisoned, scales, device, last_channel):
    slots, (width, group, scale_type) = pages * page_size, QUANTISED[kind.format]
    exponents = torch.randint(-7, -4, (slots, width // group), device=device)
    if scale_type == "e4m3":
        codes = torch.randint(0, 16, (slots, width), device=device, dtype=torch.uint8)
        values = torch.tensor(E2M1, device=device)[codes.long() % 8] * (1 - 2 * (codes.long() // 8))
        data, scales = codes[:, ::2] + 16 * codes[:, 1::2], (torch.rand(exponents.shape, device=device) * 0.5 + 0.1).to(FP8)
    else:
        values = data = (torch.randn(slots, width, device=device) * 64).clamp(-448, 448).to(FP8)
        scales = exponents.float().exp2() if scales is None else scales
    rope = torch.randn(slots, kind.dim - width, device=device).to(BF16)
    if last_channel is not None:
        rope[:, -1] = last_channel
    true = torch.cat([values.double() * scales.double().repeat_interleave(group, 1), rope.double()], 1)[:, None]
    scale_bytes = (scales.log2() + 127).to(torch.uint8) if scale_type == "e8m0" else _bytes(scales)
    fields = [_bytes(data), torch.nn.functional.pad(scale_bytes, (0, -scale_bytes.shape[1] % 8)), _bytes(rope)]
    if poisoned is not None:
        for field in fields:
            field[poisoned[0]] = 255 if math.isnan(poisoned[1]) else 0  # all ones is a NaN in each of these types but e2m1
    if kind.format != "deepseek_v4":
        return torch.cat(fields, 1).view(pages, page_size, 1, -1), true
    pool = torch.zeros(pages, math.ceil(page_size * 584 / 16) * 16, dtype=torch.uint8, device=device)
    pool[:, : page_size * 584] = torch.cat([torch.cat(fields[::2], 1).view(pages, -1), fields[1].view(pages, -1)], 1)
    return pool[:, : page_size * 584].view(pages, page_size, 1, 584), true


def fill(kind, dtype, device, pages=8, page_size=64, *, poisoned=None, v32_scales=None, last_channel=None):
    """`poisoned` is (a mask over the slots, NaN or 0): what those slots hold in place of their true contents."""
    if kind.format != "plain":
        key, true = _packed_rows(kind, pages, page_size, poisoned, v32_scales, device, last_channel)
        return Filled(KVCache(key, format=kind.format), true, true[..., :512])
    slots, paged = pages * page_size, (pages, page_size, kind.kv_heads, -1)
    key, key_scale, keys = _plain_rows(kind, dtype, (slots, kind.kv_heads, kind.dim), poisoned, device, last_channel)
    if kind.split:
        pair = tuple(part.contiguous().view(paged) for part in key.tensor_split([kind.split], 2))
        return Filled(KVCache(pair, value_dim=kind.value_dim), keys, keys[..., : kind.value_dim])
    if not kind.separate:
        return Filled(KVCache(key.view(paged), value_dim=kind.value_dim, key_scale=key_scale), keys, keys[..., : kind.value_dim])
    value, value_scale, values = _plain_rows(kind, dtype, (slots, kind.kv_heads, kind.value_dim), poisoned, device)
    return Filled(KVCache(key.view(paged), value.view(paged), key_scale=key_scale, value_scale=value_scale), keys, values)


def signature_of(model):
    return Attention(dtype=model.dtype, heads=model.heads, caches=[fill(kind, model.dtype, "cpu", 1, 2).cache for kind in model.kinds])


def integers(low, high, *shape, device, dtype=INT32):
    return torch.randint(low, high, shape, device=device, dtype=dtype)


def multiplicities(source, tokens):
    """`[tokens, slots]`: how many times each token attends to each slot."""
    key = source.cache.key[0] if isinstance(source.cache.key, tuple) else source.cache.key
    (pages, page_size), table, device = key.shape[:2], source.page_table, key.device
    reach = page_size * (pages if table is None else table.shape[1])
    every = torch.arange(reach, device=device)
    if isinstance(source, Window):
        times = (every >= source.starts[:, None]).double()
    else:
        blocks = math.ceil(reach / source.span)
        listed = (source.indices >= 0) & (source.indices < blocks)
        if source.counts is not None:
            listed &= torch.arange(listed.shape[1], device=device) < source.counts[:, None]
        times = torch.zeros(tokens, blocks, dtype=torch.float64, device=device)
        times = times.scatter_add(1, source.indices.long() * listed, listed.double())[:, every // source.span]
    if source.ends is not None:
        times = times * (every < source.ends[:, None])
    if table is None:
        return times
    rows = torch.arange(len(table), device=device).repeat_interleave(tokens // len(table)) if source.requests is None else source.requests
    known = (rows >= 0) & (rows < len(table))
    page = table[rows * known].long().repeat_interleave(page_size, 1)
    mapped = known[:, None] & (page >= 0) & (page < pages)
    return times.new_zeros(tokens, pages * page_size).scatter_add(1, (page * page_size + every % page_size) * mapped, times * mapped)


def multiplicities_per_head(source, tokens, heads):
    """`[tokens, 1 or heads, slots]`: `multiplicities`, for sources with a list for each KV head too."""
    if isinstance(source, Window) or (source.indices.ndim == 2 and (source.counts is None or source.counts.ndim == 1)):
        return multiplicities(source, tokens)[:, None]
    lists = source.indices.unbind(1) if source.indices.ndim == 3 else [source.indices] * source.counts.shape[1]
    counts = [source.counts] * len(lists) if source.counts is None or source.counts.ndim == 1 else source.counts.unbind(1)
    times = [multiplicities(replace(source, indices=own, counts=count), tokens) for own, count in zip(lists, counts, strict=True)]
    return torch.stack(times, 1).repeat_interleave(heads // len(lists), 1)


def largest_scores(q, parts, scale=None, softcap=0.0):
    """`[tokens, heads]`, over `parts` as `dense_attention` takes them."""
    scores = [_scores(q.double(), keys, scale, softcap).masked_fill(_per_head(times) == 0, -math.inf) for keys, _, times in parts]
    return torch.cat(scores, 2).amax(2)


def _per_head(times):
    return times[:, None] if times.ndim == 2 else times


def _scores(q, keys, scale, softcap):
    scores = torch.einsum("tghd,sgd->tghs", q.unflatten(1, (keys.shape[1], -1)), keys).flatten(1, 2)
    scores = scores * (q.shape[2] ** -0.5 if scale is None else scale)
    return softcap * (scores / softcap).tanh() if softcap else scores


def dense_attention(q, parts, scale=None, softcap=0.0, sink=None, gate=None):
    """The output and lse over `parts`, each (keys, values, multiplicities)."""
    outs, lses = [], []
    for first in range(0, len(q), step := max(1, 2**24 // (q.shape[1] * sum(len(keys) for keys, _, _ in parts)))):
        some = slice(first, first + step)
        logits = [_scores(q[some].double(), keys, scale, softcap) + _per_head(times[some]).log() for keys, _, times in parts]
        lse = torch.cat(logits, 2).logsumexp(2)
        total = (lse if sink is None else torch.logaddexp(lse, sink.double())).clamp_min(-1e300)[..., None]
        weights = [(z - total).exp().unflatten(1, (values.shape[1], -1)) for z, (_, values, _) in zip(logits, parts, strict=True)]
        outs.append(sum(torch.einsum("tghs,sgd->tghd", w, part[1]).flatten(1, 2) for w, part in zip(weights, parts, strict=True)))
        lses.append(lse)
    return torch.cat(outs) * (1 if gate is None else gate.double().sigmoid()), torch.cat(lses)


def assert_near(out, expected, tolerance=None):
    """Judges each token and head on its own, so that no fault hides in an average. Where zeros are due, they must be exact."""
    error, norm = (out.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    wrong = ~(error <= (tolerance or TOLERANCE[out.dtype]) * norm)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} heads are wrong, from {wrong.nonzero()[0].tolist()}: {(error / norm)[wrong][:8]}"
    )


class Problem:
    """Queries, and one `Selected` of k random slots per cache. Tests replace what they are about."""

    def __init__(self, model, device, tokens, k, *, pages=8, page_size=64, seed=0, **filling):
        torch.manual_seed(seed)
        self.model, self.device, self.tokens = MODELS[model] if isinstance(model, str) else model, device, tokens
        self.filled = [fill(kind, self.model.dtype, device, pages, page_size, **filling) for kind in self.model.kinds]
        self.q = torch.randn(tokens, self.model.heads, self.model.kinds[0].dim, device=device).to(self.model.dtype)
        self.sources = [Selected(filled.cache, integers(0, pages * page_size, tokens, k, device=device)) for filled in self.filled]

    def change(self, **fields):
        """Set these fields of every source."""
        self.sources = [replace(source, **fields) for source in self.sources]

    def parts(self):
        times = [multiplicities_per_head(source, self.tokens, self.q.shape[1]) for source in self.sources]
        return [(filled.keys, filled.values, own) for filled, own in zip(self.filled, times, strict=True)]

    def expected(self, **options):
        return dense_attention(self.q, self.parts(), **options)

    def run(self, **options):
        """The output and lse, written over NaN."""
        out = self.q.new_full((*self.q.shape[:2], self.model.kinds[0].value_dim), math.nan)
        lse = torch.full(self.q.shape[:2], math.nan, device=self.device)
        assert sparse_attention(self.q, *self.sources, out=out, out_lse=lse, **options) is out
        return out, lse

    def judge(self, out, lse, **options):
        expected, expected_lse = self.expected(**options)
        assert_near(out, expected)
        torch.testing.assert_close(lse.double(), expected_lse, atol=TOLERANCE[out.dtype] / 2, rtol=TOLERANCE[out.dtype] / 8)

    def check(self, batch_invariant=False, **options):
        out, lse = self.run(batch_invariant=batch_invariant, **options)
        self.judge(out, lse, **options)
        return out, lse

    def check_max(self, **options):
        """Ask for `out_max` too, with strides of its own."""
        out_max = torch.full((self.q.shape[1], self.tokens), math.nan, device=self.device).T
        self.judge(*self.run(out_max=out_max, **options), **options)
        expected = largest_scores(self.q, self.parts(), options.get("scale"), options.get("softcap", 0.0))
        torch.testing.assert_close(out_max.double(), expected, atol=TOLERANCE[self.q.dtype] / 2, rtol=TOLERANCE[self.q.dtype] / 8)

    def random_gate(self):
        """Half of each head of a wider tensor, as Qwen's projection leaves it."""
        value_dim = self.model.kinds[0].value_dim
        return (torch.randn(self.tokens, self.q.shape[1], 2 * value_dim, device=self.device) * 3).to(self.q.dtype)[..., value_dim:]

    def check_query_pair(self, split, **options):
        """Give the query as two tensors, the first with its heads outermost, as the engines' absorbed projection leaves it."""
        first, rest = self.q[..., :split].transpose(0, 1).contiguous().transpose(0, 1), self.q[..., split:].clone()
        assert torch.equal(sparse_attention((first, rest), *self.sources, **options), self.check(**options)[0])
