"""`append_index` against its rule, byte for byte."""

import math

import pytest
import torch

from cute_topk import IndexCache, append_index, jit

from .problems import BF16, F16, FP8, pack


def new_keys(dim, dtype, device):
    torch.manual_seed(0)
    keys = torch.randn(37, dim, device=device) * torch.logspace(-7, 4, 37, device=device)[:, None]
    keys[0], keys[1, 0], keys[2, :3] = 0, 448 * 4, torch.tensor([448 * 4 + 8, 1e-2, -0.0])
    return keys.to(dtype)


def by_the_rule(keys, stored, scaled, round_scale):
    keys = keys.float().cpu()
    if stored != FP8 or not scaled:
        return (keys.clamp(-448, 448) if stored == FP8 else keys).to(stored), torch.ones(len(keys))
    amax = keys.abs().amax(1).clamp_min(1e-4)
    scales = (amax.double() / 448).log2().ceil().exp2().float() if round_scale else amax / 448
    return (keys / scales[:, None]).clamp(-448, 448).to(FP8), scales


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).cpu()


@pytest.mark.parametrize("family", [None, "sm_80"])
@pytest.mark.parametrize("round_scale", [True, False])
@pytest.mark.parametrize(("page_size", "padding"), [(64, 0), (1, 0), (5, 3)])
def test_the_engines_cache(device, page_size, padding, round_scale, family):
    pages, keys = 128 // page_size, new_keys(128, BF16, device)
    rows, scales = torch.zeros(pages * page_size, 128).to(FP8), torch.zeros(pages * page_size)
    cache = pack(rows.view(pages, page_size, 128).to(device), scales.view(pages, page_size).to(device), padding)
    slots = torch.randperm(pages * page_size)[:37]
    slots[5:9] = torch.tensor([-1, pages * page_size, -(2**40), 2**32])
    with jit.pretend(family=family):
        append_index(IndexCache(cache), keys, slots.to(device), round_scale=round_scale)
    kept = torch.tensor([*range(5), *range(9, 37)])
    stored, scales[slots[kept]] = by_the_rule(keys[kept], FP8, True, round_scale)
    rows.view(torch.uint8)[slots[kept]] = as_bytes(stored)
    assert torch.equal(cache.cpu(), pack(rows.view(pages, page_size, 128), scales.view(pages, page_size)))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("dtype", "stored", "dim"), [(torch.float32, FP8, 32), (F16, BF16, 256), (F16, F16, 64)], ids=str)
def test_plain_caches_at_any_alignment(device, dtype, stored, dim, scaled):
    keys, pool = new_keys(dim + 1, dtype, device)[:, 1:], torch.zeros(37, 1, 1, dim + 1, device=device).to(stored)
    cache = IndexCache(pool[..., 1:], torch.zeros(37, 1, device=device) if scaled else None)
    append_index(cache, keys, torch.arange(37, device=device, dtype=torch.int32))
    rows, scales = by_the_rule(keys, stored, scaled, True)
    assert torch.equal(as_bytes(cache.keys[:, 0, 0]), as_bytes(rows)) and not pool[..., 0].float().any()
    assert not scaled or torch.equal(cache.scales[:, 0].cpu(), scales)


@pytest.mark.parametrize("family", [None, "sm_80"])
def test_every_16_bit_value_is_rounded_to_nearest_even(device, family):
    keys = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(BF16).view(512, 128)
    cache = IndexCache(torch.zeros(8, 64, 1, 128, device=device).to(FP8))
    with jit.pretend(family=family):
        append_index(cache, keys, torch.arange(512, device=device))
    expected = keys.float().clamp(-448, 448).where(~keys.isnan(), math.nan).to(FP8)
    assert torch.equal(as_bytes(cache.keys).view(512, 128), as_bytes(expected))
