"""The TensorRT-LLM adapter, called as that engine's `TopK` module calls its operators."""

import pytest
import torch

from cute_topk.compat import trtllm
from cute_topk.signatures import TopK

from ..topk.oracle import CANARY, integers, verify
from ..topk.scores import scores

SIGNATURES = [TopK(dtype=torch.float32, k=2048)]


@pytest.mark.parametrize("columns", [2048, 2176])
@pytest.mark.parametrize(
    "decode",
    [
        lambda logits, lens, indices: trtllm.cute_dsl_indexer_topk_decode(logits, lens, indices, 2048, 3),
        lambda logits, lens, indices: trtllm.indexer_topk_decode(logits, lens, indices, 3),
    ],
    ids=["cute_dsl", "plain"],
)
def test_decode(device, decode, columns):
    trtllm.warmup_cute_dsl_indexer_topk(torch.float32, 2048)
    logits, lens = scores(300, 5000, device), integers(range(0, 5000, 50), device)
    indices = lens.new_full((300, columns), CANARY)
    decode(logits, lens, indices)
    verify(logits, lens, 2048, indices[:, :2048], next_n=3)
    assert (indices[:, 2048:] == CANARY).all()


def test_cute_dsl_decode_with_tuning_hints(device):
    logits, lens = scores(2, 3000, device), integers([3000], device)
    indices = lens.new_full((2, 512), CANARY)
    trtllm.cute_dsl_indexer_topk_decode(logits, lens, indices, 512, 2, wide_fp32_rows=True, split_long_rows=True)
    verify(logits, lens, 512, indices, next_n=2)


@pytest.mark.parametrize("with_hint", [False, True])
def test_decode_with_a_compression_ratio_and_scratch(device, with_hint):
    logits, lens = scores(6, 3000, device), integers([12000, 2049, 3], device)
    indices = lens.new_full((6, 512), CANARY)
    unused = {"radix_aux_indices": lens.new_full((8, 10, 512), CANARY)[:6], "radix_aux_logits": logits.new_full((8, 10, 512), CANARY)[:6]}
    if with_hint:
        unused |= {"pre_idx": lens.new_full((3, 512), CANARY), "heuristic_scratch": logits.new_full((6 * 512,), CANARY)}
    trtllm.indexer_topk_decode(logits, lens, indices, 2, 512, compress_ratio=4, **unused)
    verify(logits, integers([2999, 3000, 512, 512, 0, 0], device), 512, indices)
    assert all((tensor == CANARY).all() for tensor in unused.values())


def test_decode_with_a_length_for_each_row(device):
    logits, lens, row_kv_lens = scores(3, 3000, device), integers([9000, 403], device), integers([8999, 9000, 403], device)
    indices = lens.new_full((3, 512), CANARY)
    scratch = {"radix_aux_indices": None, "radix_aux_logits": None}
    trtllm.indexer_topk_decode(logits, lens, indices, 2, 512, compress_ratio=4, **scratch, row_kv_lens=row_kv_lens)
    verify(logits, integers([2249, 2250, 100], device), 512, indices)


def test_prefill(device):
    logits, starts, ends = scores(3, 9000, device), integers([0, 101, 8000], device), integers([5000, 9000, 8010], device)
    indices = starts.new_full((3, 600), CANARY)
    trtllm.indexer_topk_prefill(logits, starts, ends, indices, index_topk=512)
    verify(logits, None, 512, indices[:, :512], starts=starts, ends=ends)
    assert (indices[:, 512:] == CANARY).all()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("indices", lambda x, lens, out: trtllm.indexer_topk_decode(x, lens, out, 1, 9)),
        ("indices", lambda x, lens, out: trtllm.indexer_topk_decode(x, lens, None, 1, 8)),
        ("indices", lambda x, lens, out: trtllm.indexer_topk_prefill(x, lens, lens, out[0], 8)),
        ("top_k", lambda x, lens, out: trtllm.cute_dsl_indexer_topk_decode(x, lens, out, 8.0, 1)),
        ("compress_ratio", lambda x, lens, out: trtllm.indexer_topk_decode(x, lens, out, 1, 8, compress_ratio=0)),
        ("compress_ratio", lambda x, lens, out: trtllm.indexer_topk_decode(x, lens, out, 1, 8, out.clone())),  # a hint by position
    ],
)
def test_refusals(name, call):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        call(torch.zeros(2, 100), torch.tensor([100, 100]), torch.zeros(2, 8, dtype=torch.int32))
