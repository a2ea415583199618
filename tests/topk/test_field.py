"""Inputs on which users of other top-k kernels have met faults."""

import math

import pytest
import torch

import cute_topk

from .oracle import integers, select
from .scores import misplaced, scores

K = 2048


def uniform(rows, width, low, high, device):
    return torch.empty(rows, width, device=device).uniform_(low, high, generator=torch.Generator(device).manual_seed(0))


def test_scores_that_crowd_one_histogram_bin(device):
    select(uniform(33, 16385, 1, 1.245, device), None, K)


@pytest.mark.parametrize("rows", [3, 141])
@pytest.mark.parametrize("size", [2048, 4096, 6144, 8192, 12288, 16384, 32768])
def test_lengths_and_plateaus_around_buffer_sizes(device, rows, size):
    if rows > 3 and device.type == "cpu":
        rows = 6
    counts = integers([size - 1, size, size + 1] * (rows // 3), device)
    select(uniform(rows, size + 1, 1, 1.245, device), counts, K)
    noise = uniform(rows, 2 * size + 5, 0, 1, device)
    select(torch.where(noise.argsort() < counts[:, None], 2.0, noise), None, K)


@pytest.mark.parametrize("width", [131075, K + 1])
def test_three_positives_after_a_plateau(device, width):
    logits = torch.zeros(1, width, device=device)
    logits[0, -3:] = integers([1, 2, 3], device)
    assert {width - 3, width - 2, width - 1} <= set(select(logits, None, K)[0].tolist())


def test_padding_never_beats_minus_infinity(device):
    logits = torch.full((2, 51), -math.inf, device=device)
    logits[:, [3, 17, 50]] = 1.0
    select(logits, None, 16)


@pytest.mark.parametrize(("width", "k"), [(51, 16), (50000, K)])
def test_scores_below_the_range_of_float16(device, width, k):
    select(uniform(2, width, -1e6, -1e5, device), None, k)


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_a_dummy_run_on_nans(device, share):
    logits = uniform(4869, 1243, 0, 1, device)
    select(logits.masked_fill(logits < share, math.nan), None, 512)


def test_drafts_of_requests_that_are_too_short(device):
    indices = select(scores(16, 40000, device), integers([40000, 9000, 2, 0], device), K, next_n=4)
    assert (indices >= 0).sum(1).tolist() == [K] * 8 + [0, 0, 1, 2] + [0] * 4


def test_lengths_are_clamped(device):
    indices = select(scores(2, 9000, device), integers([-1, 9001], device), K)
    assert (indices >= 0).sum(1).tolist() == [0, K]


def test_compression_divides_after_the_draft_is_subtracted(device):
    indices = select(scores(4, 2100, device), integers([8193], device), K, next_n=4, compress_ratio=4)
    assert (indices >= 0).sum(1).tolist() == [2047, 2047, 2048, 2048]


def test_short_rows_leave_nothing_behind(device):
    rows = 600 if device.type == "cuda" else 60
    draws = torch.randint(3, (rows,), generator=torch.Generator().manual_seed(0))
    select(scores(rows, 100000, device), torch.tensor([100000, 100, 0])[draws].to(device), K)


def test_ordered_selections_have_the_same_bits_in_any_batch(device):
    runs, batch = (100, 256) if device.type == "cuda" else (2, 20)
    logits = scores(batch, 131072, device, dtype=torch.bfloat16)
    expected = select(logits[:8], None, K, order="index")
    for part in (logits[:8], logits):
        assert all(torch.equal(cute_topk.indexer_topk(part, None, K, order="index")[:8], expected) for _ in range(runs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_views(device, dtype):
    logits = scores(5, 40000, device, dtype=dtype)
    select(logits[:, 1:], None, K)
    select(misplaced(logits[:, :4096], offset=0, spare=3), None, K)
    select(logits, None, K, spare=2176 - K)


@pytest.mark.parametrize("on_nan", ["largest", "first", "abort"])
def test_nothing_outside_the_window_matters(device, on_nan):
    logits = scores(6, 70000, device)
    starts, ends = integers([0, 1, 2, 3, 30001, 69990], device), integers([69999, 2050, 5001, 20002, 69997, 69995], device)
    column = torch.arange(70000, device=device)
    dirt = torch.where(column % 2 == 0, math.inf, math.nan)
    logits = torch.where((column < starts[:, None]) | (column >= ends[:, None]), dirt, logits)
    select(logits, None, K, starts=starts, ends=ends, on_nan=on_nan)


@pytest.mark.parametrize("k", [1, 1000, 2051, 4096, 4097, 16384])
def test_any_k(device, k):
    select(scores(4, 70000, device), integers([70000, 20000, k + 1, k], device), k)
