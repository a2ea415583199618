"""`append_kv`, bit for bit against an oracle that rounds by searching a table of all representable values."""

import math
from dataclasses import replace

import pytest
import torch

from cute_topk import Window, append_kv, jit, reference, sparse_attention

from ..jit.processes import run_python
from .problems import (
    BF16,
    E2M1,
    F16,
    FP4,
    FP8,
    INT8,
    INT32,
    INT_MAX,
    INT_MIN,
    MLA,
    NO_ROPE,
    QUANTISED,
    V4,
    V32,
    V41,
    Kind,
    assert_near,
    dense_attention,
    fill,
    grouped,
)

CASES = {
    "mla": (MLA, BF16),
    "gqa_f16": (grouped(8, 128), F16),
    "dim8": (grouped(3, 8), BF16),
    "dim1024": (grouped(2, 1024, value_dim=72), BF16),
    "int8_channel": (grouped(2, 72, INT8, "channel", value_dim=40), BF16),
    "int8_tensor": (grouped(2, 128, INT8, "tensor"), F16),
    "int8_unscaled": (grouped(1, 64, INT8), F16),
    "fp8_channel": (grouped(2, 256, FP8, "channel"), BF16),
    "fp8_shared": (Kind(stored=FP8, scales="tensor"), F16),
    "v32": (V32, BF16),
    "v32_f16": (V32, F16),
    "v4": (V4, BF16),
    "v4_f16": (V4, F16),
    "no_rope": (NO_ROPE, BF16),
    "v41": (V41, BF16),
    "v41_f16": (V41, F16),
    "fp4": (FP4, BF16),
    "fp4_f16": (FP4, F16),
}
PAGES, PAGE_SIZE = 9, 7


def e4m3_bytes(values):
    """The nearest of the 127 magnitudes, ties to the even code."""
    magnitudes = torch.arange(127, dtype=torch.uint8, device=values.device).view(FP8).double()
    midpoints, size = (magnitudes[1:] + magnitudes[:-1]) / 2, values.double().abs().contiguous()
    down, up = torch.searchsorted(midpoints, size), torch.searchsorted(midpoints, size, right=True)
    return (torch.where(down % 2 == 0, down, up) + 128 * values.signbit()).masked_fill(values.isnan(), 127).to(torch.uint8)


def fp4_bytes(groups):
    """Each row's e2m1 codes, to the nearest and ties to the even one, and then its scales. A NaN is stored as 6."""
    scales = e4m3_bytes((groups.abs().nan_to_num(0, posinf=3.4e38).amax(2) / 6).float().clamp(2**-9, 448))
    quotients = (groups / scales.view(FP8).double()[..., None]).float().double().flatten(1)
    magnitudes = torch.tensor(E2M1, dtype=torch.float64, device=groups.device)
    midpoints, size = (magnitudes[1:] + magnitudes[:-1]) / 2, quotients.abs()
    down, up = torch.searchsorted(midpoints, size), torch.searchsorted(midpoints, size, right=True)
    codes = (torch.where(down % 2 == 0, down, up) + 8 * quotients.signbit()).masked_fill(quotients.isnan(), 7).to(torch.uint8)
    return torch.cat([codes[:, ::2] + 16 * codes[:, 1::2], scales], 1)


def plain_bytes(rows, stored, scale):
    if stored == rows.dtype:
        return rows.contiguous().view(torch.uint8)
    scale = torch.ones(1, device=rows.device) if scale is None else scale
    scaled = (rows.double() * (1 / scale.double()).float()).float().masked_fill(scale == 0, 0)
    if stored == FP8:
        return e4m3_bytes(scaled)
    return scaled.masked_fill(scaled.isnan(), 0).clamp(-128, 127).round().to(INT8).view(torch.uint8)


def expected_bytes(cache, key, value, slots):
    """Each of the cache's tensors, as it should be afterwards."""
    kept = (slots >= 0) & (slots < PAGES * PAGE_SIZE)
    stored = [rows.view(torch.uint8).clone(memory_format=torch.contiguous_format) for rows in (cache.key, cache.value) if rows is not None]
    slots = slots[kept].long()
    if cache.format == "plain":
        for target, rows, scale in zip(stored, (key, value), (cache.key_scale, cache.value_scale), strict=False):
            target.flatten(0, 1)[slots] = plain_bytes(rows[kept], cache.key.dtype, scale)
        return stored
    width, group, scale_type = QUANTISED[cache.format]
    groups = key[kept, 0, :width].double().unflatten(1, (-1, group))
    if scale_type == "e4m3":
        stored[0].flatten(0, 2)[slots] = fp4_bytes(groups)
        return stored
    amax = groups.abs().nan_to_num(0, posinf=3.4e38).amax(2).clamp_min(1e-4)
    powers = torch.tensor([2.0**exponent for exponent in range(-127, 128)], dtype=torch.float64, device=key.device)
    biased = torch.searchsorted(448 * powers, amax)
    data, rope = e4m3_bytes(groups / powers[biased][..., None]).flatten(1), key[kept, 0, width:].to(BF16).view(torch.uint8)
    if cache.format != "deepseek_v4":
        scales = powers[biased].float().view(torch.uint8) if scale_type == "f32" else biased.to(torch.uint8)
        stored[0].flatten(0, 2)[slots] = torch.cat([data, scales, rope], 1)
    else:
        pages, place = stored[0].view(PAGES, -1), (slots // PAGE_SIZE, slots % PAGE_SIZE)
        pages[:, : PAGE_SIZE * 576].view(PAGES, PAGE_SIZE, 576)[place] = torch.cat([data, rope], 1)
        pages[:, PAGE_SIZE * 576 :].view(PAGES, PAGE_SIZE, 8)[place] = torch.nn.functional.pad(biased, (0, 1)).to(torch.uint8)
    return stored


def new_rows(kind, dtype, tokens, device):
    """Rows of very different sizes, so that groups underflow and saturate."""

    def rows(channels):
        sizes = 10 ** torch.linspace(-7, 4, tokens, device=device)[:, None, None]
        return (torch.randn(tokens, kind.kv_heads, channels, device=device) * sizes).to(dtype)

    return rows(kind.dim), rows(kind.value_dim) if kind.separate else None


def check(cache, key, value, slots):
    expected = expected_bytes(cache, key, value, slots)
    assert append_kv(cache, key, value, slots) is None
    for rows, wanted in zip((cache.key, cache.value), expected, strict=False):
        assert torch.equal(rows.view(torch.uint8), wanted)


def prepared(case, device, tokens=40):
    torch.manual_seed(0)
    kind, dtype = CASES[case]
    cache = fill(kind, dtype, device, PAGES, PAGE_SIZE).cache
    return cache, *new_rows(kind, dtype, tokens, device), torch.randperm(PAGES * PAGE_SIZE, device=device)[:tokens]


@pytest.mark.parametrize("case", CASES)
def test_rows_land_in_their_slots_and_nowhere_else(device, case):
    cache, key, value, slots = prepared(case, device)
    slots[3:9] = torch.tensor([-1, PAGES * PAGE_SIZE, INT_MAX, INT_MIN, 2**32 + int(slots[3]), -(2**63)], device=device)
    check(cache, key, value, slots)
    check(cache, key.flip(0), value, slots.clamp(INT_MIN, INT_MAX).to(INT32))


@pytest.mark.parametrize("case", CASES)
def test_ties_limits_and_values_that_are_not_finite(device, case):
    cache, key, value, slots = prepared(case, device, tokens=8)
    ramp = torch.arange(key[0].numel(), device=device).view_as(key[0])
    key[0], key[1], key[2] = (ramp % 600 - 300) / 2, (ramp % 64 + 1) * 7, (ramp % 64 + 1) * 7 + 2  # amax 448 is exact, 450 is not
    key[3], key[4], key[5] = 0.0, -0.0, torch.finfo(key.dtype).max
    key[6, :, :3] = torch.tensor([math.inf, -math.inf, 1], device=device)
    key[7, :, :3] = torch.tensor([math.nan, -math.nan, 1], device=device)
    if cache.key_scale is not None:
        cache.key_scale.fill_(1)
        cache.key_scale.view(-1)[5::9], cache.key_scale.view(-1)[6::9] = 0, -0.5
    check(cache, key, value, slots)


@pytest.mark.parametrize("case", ["gqa_f16", "int8_channel", "v32", "v4", "v41", "fp4"])
def test_unaligned_inputs_and_a_strided_cache(device, case):
    def unaligned(rows):
        return None if rows is None else rows.new_empty(*rows.shape[:2], rows.shape[2] + 3)[..., 1:-2].copy_(rows)

    cache, key, value, slots = prepared(case, device)
    pool = cache.key.new_full((PAGES, math.ceil(cache.key[0].numel() / 16) * 16 + 32), 5)
    layer = pool[:, 16 : 16 + cache.key[0].numel()].view_as(cache.key)
    check(replace(cache, key=layer.copy_(cache.key)), unaligned(key), unaligned(value), slots.repeat_interleave(2)[::2])
    layer.fill_(5)
    assert (pool == 5).all()


@pytest.mark.parametrize(("kind", "heads"), [(V32, 8), (MLA, 16), (grouped(2, 256, FP8, "tensor"), 24)], ids=["v32", "mla", "fp8"])
def test_attention_reads_what_was_appended(device, kind, heads):
    torch.manual_seed(0)
    cache = fill(kind, BF16, device, 2, 16).cache
    key = torch.randn(32, kind.kv_heads, kind.dim, device=device).to(BF16)
    value, q = key.flip(0) if kind.separate else None, torch.randn(1, heads, kind.dim, device=device).to(BF16) / 4
    append_kv(cache, key, value, torch.arange(32, device=device))
    out = sparse_attention(q, Window(cache, *torch.tensor([[0], [32]], device=device)))
    values = key[..., : kind.value_dim] if value is None else value
    expected, _ = dense_attention(q, [(key.double(), values.double(), torch.ones(1, 32, device=device))])
    assert_near(out, expected, 0.06)  # e4m3 keeps three bits of mantissa


def test_a_key_in_two_tensors(device):
    whole, key, _, slots = prepared("mla", device)
    pair = replace(whole, key=tuple(part.clone() for part in whole.key.split(512, 3)))
    check(whole, key, None, slots)
    append_kv(pair, key, None, slots)
    assert torch.equal(torch.cat(pair.key, 3), whole.key)


@pytest.mark.large
def test_many_tokens_and_far_pages(device):
    pool = torch.empty(70_000, 32_768, dtype=BF16, device=device)
    cache = replace(fill(Kind(dim=8, value_dim=8), BF16, device).cache, key=pool[:, :8].view(-1, 1, 1, 8))
    key = torch.randn(70_000, 1, 8, device=device).to(BF16)
    append_kv(cache, key, None, torch.arange(70_000, device=device).flip(0))
    assert torch.equal(cache.key[:, 0], key.flip(0))


def test_no_tokens_and_no_pages(device):
    cache, key, value, slots = prepared("gqa_f16", device)
    check(cache, key[:0], value[:0], slots[:0])
    before = cache.key.clone(), key.clone()
    append_kv(replace(cache, key=cache.key[:0], value=cache.value[:0]), key, value, slots)
    assert torch.equal(cache.key, before[0]) and torch.equal(key, before[1])


@pytest.mark.parametrize("case", ["int8_channel", "fp8_channel", "v32", "v4_f16", "v41", "fp4"])
def test_the_reference_gives_the_same_bits_on_the_gpu(gpu, case):
    cache, key, value, slots = prepared(case, gpu)
    expected = expected_bytes(cache, key, value, slots)
    reference.append_kv(cache, key, value, slots)
    assert torch.equal(cache.key.view(torch.uint8), expected[0])


def test_sm_80_takes_int8_and_refuses_fp8(gpu):
    with jit.pretend(family="sm_80"):
        check(*prepared("int8_channel", gpu))
        with pytest.raises(ValueError, match="sm_89"):
            append_kv(*prepared("v32", gpu))


@pytest.mark.large
def test_a_long_append_on_the_cpu_takes_less_memory_than_its_input():
    script = """
        import resource, torch
        key, slots = torch.ones(81_920, 1, 576, dtype=torch.bfloat16), torch.arange(81_920)
        cache = cute_topk.KVCache(torch.ones(1280, 64, 1, 656, dtype=torch.uint8), format="deepseek_v32")
        cute_topk.append_kv(cache, key[:1], None, slots[:1])
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        cute_topk.append_kv(cache, key, None, slots)
        assert torch.equal(cache.key[-1], cache.key[0]) and (cache.key[0] != 1).any()
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / key.nbytes)
    """
    assert float(run_python(script).stdout) < 1
