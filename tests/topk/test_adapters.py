"""The adapters, called as TensorRT-LLM, vLLM and SGLang call their own functions."""

import math

import pytest
import torch

import cute_topk
from cute_topk.compat import sglang, trtllm, vllm

from .oracle import CANARY, Framed, integers, verify
from .scores import scores

INT32_MAX = (1 << 31) - 1


@pytest.mark.parametrize("columns", [2048, 2176])
@pytest.mark.parametrize(
    "decode",
    [
        lambda logits, lens, indices: trtllm.cute_dsl_indexer_topk_decode(logits, lens, indices, 2048, 3),
        lambda logits, lens, indices: trtllm.indexer_topk_decode(logits, lens, indices, 3),
    ],
    ids=["cute_dsl", "plain"],
)
def test_trtllm_decode(device, decode, columns):
    trtllm.warmup_cute_dsl_indexer_topk(torch.float32, 2048)
    logits, lens = scores(300, 5000, device), integers(range(0, 5000, 50), device)
    indices = lens.new_full((300, columns), CANARY)
    decode(logits, lens, indices)
    verify(logits, lens, 2048, indices[:, :2048], next_n=3)
    assert (indices[:, 2048:] == CANARY).all()


def test_trtllm_prefill(device):
    logits, starts, ends = scores(3, 9000, device), integers([0, 101, 8000], device), integers([5000, 9000, 8010], device)
    indices = starts.new_full((3, 600), CANARY)
    trtllm.indexer_topk_prefill(logits, starts, ends, indices, index_topk=512)
    verify(logits, None, 512, indices[:, :512], starts=starts, ends=ends)
    assert (indices[:, 512:] == CANARY).all()


@pytest.mark.parametrize("shape", [(4,), (4, 1), (2, 2)])
def test_vllm_has_a_length_for_each_row(device, shape):
    logits, lens, output = scores(4, 9000, device), integers([9000, 5, 0, 600], device), Framed(4, 512, torch.int32, device).view
    vllm.persistent_topk(logits, lens.view(shape), output, torch.empty(0, dtype=torch.uint8, device=device), 512, 9000)
    verify(logits, lens, 512, output)


@pytest.mark.parametrize(("flags", "order"), [({}, None), ({"sorted": True}, "value"), ({"sorted_index": True}, "index")])
def test_sglang_topk(device, flags, order):
    logits, end = scores(3, 9000, device), integers([9000, 100, 8000], device)
    logits[2, 5] = math.nan
    values, indices = sglang.topk(logits, 512, end=end, return_value=True, **flags)
    assert indices.dtype == torch.int32
    verify(logits, end, 512, indices, out_values=values, order=order, on_nan="first", fill=INT32_MAX)


def test_sglang_topk_with_offsets_and_its_own_output(device):
    logits, end, offsets = scores(2, 9000, device, dtype=torch.bfloat16), integers([9000, 100], device), integers([7, 9000], device)
    options = {"end": end, "sorted_index": True, "indices_type": torch.int64, "output_idx_offset": offsets, "idx_oob_fill_value": -1}
    values, indices = sglang.topk(logits, 512, **options, abort_when_nan_found=True)
    assert values is None and indices.dtype == torch.int64
    verify(logits, end, 512, indices, order="index", offsets=offsets)
    buffer = torch.zeros_like(indices)
    assert sglang.topk(logits, 512, **options, output_idx=buffer)[1] is buffer and torch.equal(buffer, indices)


def test_sglang_page_transform(device):
    logits, end = scores(3, 4096, device), integers([4096, 100, 4000], device)
    logits[2, 5] = math.nan
    pages = {"page_table": integers(range(192), device).flip(0).view(3, 64), "page_size": 64}
    slots = sglang.topk_page_transform(logits, 512, **pages, end=end, sorted_index=True)
    verify(logits, end, 512, slots, **pages, order="index", on_nan="first")


def test_sglang_aborts_on_request():
    with pytest.raises(RuntimeError):
        sglang.topk(torch.tensor([[1.0, math.nan, 2.0]]), 1, abort_when_nan_found=True)


def test_sglang_block_maxima(device):
    logits, lens = torch.arange(64.0, device=device).expand(2, 64), integers([17, 16], device)
    assert sglang.amax8_varlen(logits, lens, 2, out=logits.new_zeros(2, 4)).tolist() == [[7, 15, math.inf, 0], [0] * 4]
    assert sglang.amax8_varlen(logits.bfloat16(), lens).shape == (2, 8)
    maxima = sglang.amax8_varlen(logits.bfloat16(), lens, max_seqlen=17)
    assert maxima.dtype == torch.float32 and maxima[0].tolist() == [7, 15, math.inf]


def test_sglang_queries():
    assert sglang.is_deep_select_supported() == cute_topk.is_available()
    assert (sglang.get_input_stride_alignment_bytes(), sglang.get_output_stride_alignment_bytes()) == (128, 32)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("indices", lambda x, lens, out: trtllm.indexer_topk_decode(x, lens, out, 1, 9)),
        ("indices", lambda x, lens, out: trtllm.indexer_topk_decode(x, lens, None, 1, 8)),
        ("indices", lambda x, lens, out: trtllm.indexer_topk_prefill(x, lens, lens, out[0], 8)),
        ("top_k", lambda x, lens, out: trtllm.cute_dsl_indexer_topk_decode(x, lens, out, 8.0, 1)),
        ("output", lambda x, lens, out: vllm.persistent_topk(x, lens, None, None, 8, 100)),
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
