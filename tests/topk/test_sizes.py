"""The far ends of every size, and devices smaller than the one at hand."""

import pytest
import torch

import cute_topk
from cute_topk import jit
from cute_topk.kernels.contract import LIMITS, Device
from cute_topk.kernels.topk import config
from cute_topk.ops import workspace
from cute_topk.signatures import BlockMax, TopK

from .oracle import integers, select
from .scores import SIGNATURES, scores, short_name
from .test_sweep import ROWS, run_case

SMALLER_DEVICES = [
    {"family": "sm_80", "sm_count": 108},
    {"family": "sm_89", "sm_count": 58},
    {"family": "sm_120", "sm_count": 84, "largest_cluster": 8},
    {"largest_cluster": 8},
    {"largest_cluster": 1},
    {"sm_count": 14},
]
ROWS_FOR_EACH_KERNEL = (3, 12, 20)  # on 8 SMs


@pytest.mark.parametrize(("dtype", "k", "order"), SIGNATURES, ids=short_name)
def test_each_kernel_on_a_small_case(gpu, dtype, k, order):
    """Rows that are sampled, copied whole and shorter than k, and then one that is split."""
    with jit.pretend(sm_count=8, largest_cluster=2):
        for rows in ROWS_FOR_EACH_KERNEL:
            select(scores(rows, 40_000, gpu, dtype=dtype), integers(([39_999, 5000, 100] * 7)[:rows], gpu), k // 2, order=order)
        select(scores(2, 400_000, gpu, dtype=dtype), integers([400_000, 100], gpu), k // 2, order=order)


@pytest.mark.parametrize("rows", ROWS_FOR_EACH_KERNEL)
@pytest.mark.parametrize("order", ["index", "value"])
def test_an_order_with_any_number_of_winners_a_thread(gpu, rows, order):
    """Each multiple of 256 and its neighbours, since the kernels' 256, 384 and 512 threads take winners in pairs and fours."""
    logits = scores(rows, 140_000, gpu)
    with jit.pretend(sm_count=8, largest_cluster=2):
        for k in (whole + extra for whole in range(256, 4096, 256) for extra in (0, 1, 33)):
            select(logits, None, k, order=order)


def test_seventy_thousand_rows(device):
    lens = torch.arange(70_000, device=device) % 50
    select(scores(70_000, 48, device), lens, 8)


@pytest.mark.large
@pytest.mark.parametrize(("k", "order"), [(2048, None), (16384, None), (2048, "index")])
def test_a_width_of_2_to_the_24(device, k, order):
    kinds = ["normal", "plateaus", "ascending"] if device.type == "cuda" else ["plateaus"]
    for kind in kinds:
        select(scores(1, 1 << 24, device, kind), None, k, order=order)


@pytest.mark.large
@pytest.mark.parametrize(("k", "smaller"), [(5000, {"largest_cluster": 1}), (5000, {}), (4096, {})], ids=str)
def test_the_widest_row(gpu, k, smaller):
    """A block that has it to itself counts to 2^31, with the padding."""
    width = 2**31 - 1
    logits = torch.zeros(1, width, dtype=torch.bfloat16, device=gpu)
    high = torch.cat([torch.arange(512) * width // 512, torch.arange(1, 12_000), torch.arange(width - 100, width)]).to(gpu)
    logits[0, high] = scores(1, len(high), gpu, "long_tail", torch.bfloat16)[0].clamp(1, 100)
    with jit.pretend(**smaller):
        indices = cute_topk.indexer_topk(logits, None, k)[0].long()
    assert indices.min() >= 0 and len(indices.unique()) == k
    assert torch.equal(logits[0, indices].sort(descending=True).values, logits[0, high].topk(k).values)


@pytest.mark.large
def test_logits_past_4_gib(gpu):
    logits = torch.zeros(2049, 1 << 20, device=gpu, dtype=torch.bfloat16)
    logits[-8:] = scores(8, 1 << 20, gpu)
    logits[-1, -2048:] = 100
    lens = integers([3000] * 2041 + [1 << 20] * 8, gpu)
    assert select(logits, lens, 2048)[-1].min() == (1 << 20) - 2048


@pytest.mark.large
def test_outputs_past_4_gib(gpu):
    select(scores(2, 9000, gpu), None, 2048, spare=1 << 29, out=torch.int64)


@pytest.mark.parametrize("smaller", SMALLER_DEVICES, ids=lambda smaller: "-".join(map(str, smaller.values())))
def test_smaller_devices(gpu, smaller):
    signatures = [(torch.float32, 4096, None), (torch.bfloat16, 4096, "index"), (torch.float32, 16384, None)]
    with jit.pretend(**smaller):
        cute_topk.warmup(*(TopK(dtype=dtype, k=k, order=order) for dtype, k, order in signatures))
        for rows in ROWS:
            select(scores(rows, (1 << 22) // max(rows, 8), gpu), None, 2048)
        for kind in ("plateaus", "ascending", "period_4096"):
            select(scores(2, 200_000, gpu, kind), None, 4096)
        for seed in range(12):
            run_case(seed, gpu, signatures)


@pytest.mark.parametrize("arch", LIMITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=short_name)
def test_the_number_of_kernels(arch, dtype):
    def kernels(k, order=None):
        return TopK(dtype=dtype, k=k, order=order)._variants(LIMITS[arch])

    for order in (None, "index", "value"):
        assert 1 <= len(kernels(4096, order)) <= 3
        assert {kernels(k, order) for k in (1, 512, 1000, 2048, 2051)} == {kernels(4096, order)}
    assert 1 <= len(kernels(16384)) <= 3
    assert kernels(4097) == kernels(16384)
    assert len(BlockMax(dtype=dtype)._variants(LIMITS[arch])) == 1


@pytest.mark.parametrize("sm_count", [132, 148, 188])
@pytest.mark.parametrize("k", [1, 4096])
def test_split_rows_fit_the_workspace(sm_count, k):
    limits = LIMITS["sm_90a"]
    device = Device(0, "any", "sm_90a", limits, sm_count, ((16, 7), (2, sm_count // 2), (1, sm_count)))
    configs = config.variants("float32", k, None, limits)
    for rows in (*range(1, 600), 4096):
        choice = config.choose(configs, device, rows, 1 << 20, k, workspace.MOST_LIST_BYTES)
        assert choice.blocks >= rows * choice.cluster and choice.list_bytes <= workspace.MOST_LIST_BYTES
        assert choice.list_bytes > 0 and choice.headers(rows) <= workspace.MOST_HEADERS
