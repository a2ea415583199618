"""The SGLang adapter, called as that engine's indexers call their own functions."""

import math

import pytest
import torch

import cute_topk
from cute_topk.compat import sglang
from cute_topk.signatures import BlockMax, TopK

from ..topk.oracle import CANARY, integers, verify
from ..topk.scores import scores
from .selections import shuffled_table, uncleaned_logits, verify_slots

INT32_MAX = (1 << 31) - 1
SIGNATURES = [TopK(dtype=torch.float32, k=512, order=order) for order in (None, "index", "value")]
SIGNATURES += [TopK(dtype=torch.bfloat16, k=512, order=order) for order in (None, "index")]
SIGNATURES += [BlockMax(dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
STARTS, LENGTHS = [0, 0, 1501, 1501, 3999], [1500, 1501, 300, 2498, 0]  # of a prefill of three requests


def test_paged_v2(device):
    lengths, table = [4100, 0, 2049, 70], shuffled_table(4, 65, device)
    logits, lens = uncleaned_logits([0] * 4, lengths, 4100, device), integers(lengths, device)
    plan, out = sglang.plan_topk_v2(lens), logits.new_empty((4, 2048), dtype=torch.int32)
    plan.copy_(sglang.plan_topk_v2(lens))
    sglang.topk_transform_paged_v2(logits, lens, table, out, 64, plan)
    verify_slots(logits, lens, out, table, 64)


def test_paged_v2_with_raw_indices(device):
    logits, lens, table = scores(2, 3000, device), integers([3000, 100], device), shuffled_table(2, 47, device)
    out, raw = lens.new_full((2, 2, 512), CANARY)
    sglang.topk_transform_paged_v2(logits, lens, table, out, 64, sglang.plan_topk_v2(lens), raw, trigger_at_entry=True)
    verify(logits, lens, 512, out, out_positions=raw, page_table=table, page_size=64)


def test_paged_v2_without_a_table_selects_around_a_nan(device):
    logits, lens = scores(2, 3000, device), integers([3000, 100], device)
    logits[0, 5], out = math.nan, lens.new_full((2, 512), CANARY)
    sglang.topk_transform_paged_v2(logits, lens, None, out, 1, sglang.plan_topk_v2(lens))
    verify(logits, lens, 512, out)


def test_the_plan_has_sglangs_shape():
    lens, own = torch.zeros(5, dtype=torch.int32), torch.zeros(6, 2, dtype=torch.int32)
    plan = sglang.plan_topk_v2(lens, 4096)
    assert plan.shape == (6, 2) and plan.dtype == torch.int32 and sglang.plan_topk_v2(lens, out=own) is own


def prefill(device, kind="normal", dtype=torch.float32):
    """The scores, the rows' lengths and starts, and an output."""
    logits = uncleaned_logits(STARTS, [start + length for start, length in zip(STARTS, LENGTHS, strict=True)], 4000, device, kind, dtype)
    return logits, integers(LENGTHS, device), integers(STARTS, device), torch.full((5, 512), CANARY, dtype=torch.int32, device=device)


def test_ragged_v2(device):
    logits, lens, starts, out = prefill(device)
    offsets, before = starts + 7000, logits.clone()
    sglang.topk_transform_ragged_v2(logits, lens, out_offsets=offsets, out_indices=out, row_starts=starts)
    verify(before, lens, 512, out, out_positions=torch.where(out >= 0, out - offsets[:, None], -1), starts=starts, offsets=offsets)
    assert torch.equal(logits, before)


def test_ragged_v2_of_bfloat16_from_column_0(device):
    logits, lens = scores(2, 3000, device, dtype=torch.bfloat16), integers([3000, 100], device)
    out = lens.new_full((2, 512), CANARY)
    sglang.topk_transform_ragged_v2(logits, lens, out_offsets=torch.zeros_like(lens), out_indices=out)
    verify(logits, lens, 512, out)


@pytest.mark.parametrize("row_to_batch", [[2, 2, 0, 0, 1], None])
def test_packed_v2_maps_positions_within_the_row(device, row_to_batch):
    logits, lens, starts, out = prefill(device)
    table, requests = shuffled_table(3 if row_to_batch else 5, 40, device), row_to_batch and integers(row_to_batch, device)
    sglang.topk_transform_packed_v2(logits, lens, table, out, 64, row_starts=starts, row_to_batch=requests)
    verify_slots(logits, lens, out, table, 64, starts=starts, requests=requests)


@pytest.mark.parametrize("by_variable", [False, True])
def test_deterministic_v2_gives_ties_to_the_lowest_position(device, by_variable, monkeypatch):
    monkeypatch.setenv("SGLANG_TOPK_V2_MODE", "2" if by_variable else "1")
    option = {} if by_variable else {"deterministic": True}
    (logits, lens, starts, out), table = prefill(device, "plateaus"), shuffled_table(5, 40, device)
    sglang.topk_transform_ragged_v2(logits, lens, out_offsets=starts, out_indices=out, row_starts=starts, **option)
    verify(logits, lens, 512, out, order="index", starts=starts, offsets=starts)
    sglang.topk_transform_packed_v2(logits, lens, table, out, 64, row_starts=starts, **option)
    verify(logits, lens, 512, out, order="index", starts=starts, page_table=table, page_size=64)
    sglang.topk_transform_paged_v2(logits[:2], lens[:2], table[:2], out[:2], 64, sglang.plan_topk_v2(lens[:2]), **option)
    verify(logits[:2], lens[:2], 512, out[:2], order="index", page_table=table[:2], page_size=64)


@pytest.mark.parametrize(("flags", "order"), [({}, None), ({"sorted": True}, "value"), ({"sorted_index": True}, "index")])
def test_topk(device, flags, order):
    logits, end = scores(3, 9000, device), integers([9000, 100, 8000], device)
    logits[2, 5] = math.nan
    values, indices = sglang.topk(logits, 512, end=end, return_value=True, **flags)
    assert indices.dtype == torch.int32
    verify(logits, end, 512, indices, out_values=values, order=order, on_nan="first", fill=INT32_MAX)


def test_topk_with_offsets_and_its_own_output(device):
    logits, end, offsets = scores(2, 9000, device, dtype=torch.bfloat16), integers([9000, 100], device), integers([7, 9000], device)
    options = {"end": end, "sorted_index": True, "indices_type": torch.int64, "output_idx_offset": offsets, "idx_oob_fill_value": -1}
    values, indices = sglang.topk(logits, 512, **options, abort_when_nan_found=True)
    assert values is None and indices.dtype == torch.int64
    verify(logits, end, 512, indices, order="index", offsets=offsets)
    buffer = torch.zeros_like(indices)
    assert sglang.topk(logits, 512, **options, output_idx=buffer)[1] is buffer and torch.equal(buffer, indices)


def test_page_transform(device):
    logits, end = scores(3, 4096, device), integers([4096, 100, 4000], device)
    logits[2, 5] = math.nan
    pages = {"page_table": integers(range(192), device).flip(0).view(3, 64), "page_size": 64}
    slots = sglang.topk_page_transform(logits, 512, **pages, end=end, sorted_index=True)
    verify(logits, end, 512, slots, **pages, order="index", on_nan="first")


def test_aborts_on_request():
    with pytest.raises(RuntimeError):
        sglang.topk(torch.tensor([[1.0, math.nan, 2.0]]), 1, abort_when_nan_found=True)


def test_block_maxima(device):
    logits, lens = torch.arange(64.0, device=device).expand(2, 64), integers([17, 16], device)
    assert sglang.amax8_varlen(logits, lens, 2, out=logits.new_zeros(2, 4)).tolist() == [[7, 15, math.inf, 0], [0] * 4]
    assert sglang.amax8_varlen(logits.bfloat16(), lens).shape == (2, 8)
    maxima = sglang.amax8_varlen(logits.bfloat16(), lens, max_seqlen=17)
    assert maxima.dtype == torch.float32 and maxima[0].tolist() == [7, 15, math.inf]


def test_queries():
    assert sglang.is_deep_select_supported() == cute_topk.is_available()
    assert (sglang.get_input_stride_alignment_bytes(), sglang.get_output_stride_alignment_bytes()) == (128, 32)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("seq_lens", lambda x, lens, out: sglang.plan_topk_v2(None)),
        ("seq_lens", lambda x, lens, out: sglang.topk_transform_paged_v2(x, None, None, out, 1, None)),
        ("out_page_indices", lambda x, lens, out: sglang.topk_transform_paged_v2(x, lens, None, None, 1, None)),
        ("out_indices", lambda x, lens, out: sglang.topk_transform_ragged_v2(x, lens, out_offsets=lens, out_indices=out[0])),
        ("out_offsets", lambda x, lens, out: sglang.topk_transform_ragged_v2(x, lens, out_offsets=None, out_indices=out)),
        ("page_tables", lambda x, lens, out: sglang.topk_transform_packed_v2(x, lens, None, out, 64, row_starts=lens)),
        ("begin", lambda x, lens, out: sglang.topk(x, 8, begin=lens)),
        ("hint", lambda x, lens, out: sglang.topk(x, 8, hint=out)),
        ("sorted_index", lambda x, lens, out: sglang.topk(x, 8, sorted=True, sorted_index=True)),
        ("value_oob_fill_value", lambda x, lens, out: sglang.topk(x, 8, return_value=True, value_oob_fill_value=0.0)),
        ("indices_type", lambda x, lens, out: sglang.topk(x, 8, indices_type=torch.int16)),
        ("output_idx", lambda x, lens, out: sglang.topk(x, 8, indices_type=torch.int64, output_idx=out)),
        ("topk", lambda x, lens, out: sglang.topk(x, -1)),
        ("max_seqlen", lambda x, lens, out: sglang.amax8_varlen(x, lens, max_seqlen=-8)),
    ],
)
def test_refusals(name, call):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        call(torch.zeros(2, 100), torch.tensor([100, 100]), torch.zeros(2, 8, dtype=torch.int32))
