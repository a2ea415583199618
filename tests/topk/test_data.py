"""Exactness on every kind of scores, with each way of sharing rows among blocks."""

import pytest
import torch

from .oracle import integers, select
from .scores import KINDS, SIGNATURES, scores, short_name


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "width"), [(1, 1 << 20), (20, 200_003), (140, 50_001), (3, 6000)])
def test_hard_scores(device, kind, rows, width):
    if device.type == "cpu":  # the reference treats all shapes alike
        rows, width = min(rows, 2), min(width, 60_000)
    for dtype in (torch.float32, torch.bfloat16):
        select(scores(rows, width, device, kind, dtype), None, 2048)


@pytest.mark.parametrize(("dtype", "largest_k", "order"), SIGNATURES, ids=short_name)
@pytest.mark.parametrize("together", [False, True], ids=["alone", "together"])
def test_every_kind_of_scores_with_every_signature(device, dtype, largest_k, order, together):
    width = 150_000 if device.type == "cuda" else 30_000
    logits = torch.cat([scores(1, width, device, kind, dtype) for kind in KINDS])
    for batch in [logits] if together else logits.split(1):
        select(batch, None, largest_k, order=order, out_values=True)


@pytest.mark.parametrize("rows", [1, 3, 8, 16, 20, 33, 66, 70, 140, 300])
@pytest.mark.parametrize("mix", ["even", "one_long", "spread", "all_short"])
def test_mixes_of_lengths(device, rows, mix):
    width = min(1 << 20, (1 << 25 if device.type == "cuda" else 1 << 20) // rows)
    lens = {
        "even": [width - row for row in range(rows)],
        "one_long": [width if row == rows // 2 else 3000 + row for row in range(rows)],
        "spread": [width >> (row * 7 % 22) for row in range(rows)],
        "all_short": [row * 997 % 5000 for row in range(rows)],
    }[mix]
    select(scores(rows, width, device), integers(lens, device), 2048)


@pytest.mark.parametrize("k", [1, 5, 512])
def test_every_short_length_at_every_alignment(device, k):
    lens = [*range(40), *range(k - 2, k + 40)]
    starts = integers([row * 3 % 8 for row in range(len(lens))], device)
    for dtype in (torch.float32, torch.float16):
        select(scores(len(lens), 601, device, dtype=dtype), integers(lens, device), k, starts=starts, out_values=True)
