"""The vLLM adapter, called as that engine's sparse indexer calls its operators."""

import math

import pytest
import torch

from cute_topk.compat import vllm
from cute_topk.signatures import AppendIndex, IndexLayout, TopK

from ..indexer.problems import BF16, FP8, pack
from ..topk.oracle import CANARY, Framed, integers, verify
from ..topk.scores import scores
from .selections import uncleaned_logits

SIGNATURES = [TopK(dtype=torch.float32, k=512), TopK(dtype=BF16, k=512), AppendIndex(dtype=BF16, cache=IndexLayout())]


def buffer_slice(rows, k, device):
    """The engine selects into the corner of a larger buffer."""
    return Framed(rows, k, torch.int32, device, spare=128)


def per_row_decode(logits, next_n, lens, out):
    vllm.top_k_per_row_decode(logits, next_n, lens, out, logits.shape[0], logits.stride(0), logits.stride(1), out.shape[1])


def per_row_prefill(logits, starts, ends, out):
    vllm.top_k_per_row_prefill(logits, starts, ends, out, logits.shape[0], logits.stride(0), logits.stride(1), out.shape[1])


SELECTORS = {
    "cooperative": lambda logits, lens, out: vllm.cooperative_topk(logits, lens, out, None, out.shape[1], logits.shape[1]),
    "persistent": lambda logits, lens, out: vllm.persistent_topk(logits, lens, out, None, out.shape[1], logits.shape[1]),
    "decode": lambda logits, lens, out: per_row_decode(logits, 1, lens[:, None], out),
    "prefill": lambda logits, lens, out: per_row_prefill(logits, torch.zeros_like(lens), lens, out),
}


@pytest.mark.parametrize("select", [vllm.cooperative_topk, vllm.persistent_topk])
@pytest.mark.parametrize(("shape", "dtype"), [((4,), torch.float32), ((4, 1), BF16), ((2, 2), torch.float32)])
def test_a_length_for_each_row(device, select, shape, dtype):
    lengths, out = [9000, 5, 0, 600], buffer_slice(4, 512, device)
    logits, lens = uncleaned_logits([0] * 4, lengths, 9000, device, dtype=dtype), integers(lengths, device)
    select(logits, lens.view(shape), out.view, torch.empty(1 << 20, dtype=torch.uint8, device=device), 512, 9000)
    verify(logits, lens, 512, out.view)
    out.assert_frame_untouched()


@pytest.mark.parametrize("select", [vllm.cooperative_topk, vllm.persistent_topk])
def test_max_seq_len_cuts_no_row(device, select):
    logits, lens, out = scores(1, 3000, device, "ascending"), integers([3000], device), buffer_slice(1, 512, device).view
    select(logits, lens, out, None, 512, 1000)
    assert out.min() == 3000 - 512


@pytest.mark.parametrize("name", SELECTORS)
def test_a_short_row_comes_out_in_order_and_minus_infinity_is_a_score(device, name):
    """The second level of DeepSeek V4.1 relies on the order."""
    lengths, out = [512, 511, 37, 0, 2000], buffer_slice(5, 512, device).view
    logits, lens = uncleaned_logits([0] * 5, lengths, 2000, device, "masked"), integers(lengths, device)
    SELECTORS[name](logits, lens, out)
    verify(logits, lens, 512, out)
    assert out[:4].tolist() == [[*range(length), *[-1] * (512 - length)] for length in lengths[:4]]


@pytest.mark.parametrize(
    ("seq_lens", "lengths"),
    [
        ([3000, 1], [2998, 2999, 3000, 0, 0, 1]),
        ([[3000], [1]], [2998, 2999, 3000, 0, 0, 1]),
        ([[749, 749, 750], [9, -1, 2000]], [749, 749, 750, 9, 0, 2000]),
        ([[749], [749], [750], [9], [0], [2000]], [749, 749, 750, 9, 0, 2000]),
    ],
)
def test_per_row_decode_with_drafts(device, seq_lens, lengths):
    logits, out = uncleaned_logits([0] * 6, lengths, 3000, device), buffer_slice(6, 300, device)
    per_row_decode(logits, 3, integers(seq_lens, device), out.view)
    verify(logits, integers(lengths, device), 300, out.view)
    out.assert_frame_untouched()


def test_per_row_prefill_counts_from_the_start(device):
    starts, ends, out = [0, 101, 2990, 50], [2000, 3000, 3000, 50], buffer_slice(4, 512, device)
    logits, starts, ends = uncleaned_logits(starts, ends, 3000, device), integers(starts, device), integers(ends, device)
    per_row_prefill(logits, starts, ends, out.view)
    verify(logits, None, 512, out.view, starts=starts, ends=ends)
    out.assert_frame_untouched()


@pytest.mark.parametrize("rows", [0, 2])
def test_rows_past_num_rows_are_left_alone(device, rows):
    logits, lens = scores(4, 900, device), integers([900, 800, 700, 600], device)
    decoded, prefilled = lens.new_full((2, 4, 64), CANARY)
    vllm.top_k_per_row_decode(logits, 2, lens.view(2, 2), decoded, rows, 900, 1, 64)
    vllm.top_k_per_row_prefill(logits, torch.zeros_like(lens), lens, prefilled, rows, 900, 1, 64)
    for out in (decoded, prefilled):
        verify(logits[:rows], lens[:rows], 64, out[:rows])
        assert (out[rows:] == CANARY).all()


@pytest.mark.parametrize("scale_format", ["ue8m0", "fp8"])
def test_the_key_cache_gets_the_engines_bytes(device, scale_format):
    torch.manual_seed(0)
    keys = (torch.randn(6, 128) * torch.tensor([1, 300, 1e-7, 0, 1, 0.01])[:, None]).to(BF16)
    slots = torch.tensor([0, 63, 64, 130, -1, 191, 5])  # padded past the keys
    scales = (keys.float().abs().amax(1).clamp_min(1e-4).double() / 448).float()
    scales = scales.double().log2().ceil().exp2().float() if scale_format == "ue8m0" else scales
    stored, stored_scales, written = torch.zeros(192, 128), torch.zeros(192), slots[:6] >= 0
    stored[slots[:6][written]], stored_scales[slots[:6][written]] = (keys / scales[:, None])[written], scales[written]

    pool = torch.zeros(3, 64 * 132 + 256, dtype=torch.uint8, device=device)
    kv_cache = pool[:, : 64 * 132].view(3, 64, 132)
    vllm.indexer_k_quant_and_cache(keys.to(device), kv_cache, slots.to(device), 128, scale_format)
    assert torch.equal(kv_cache.cpu(), pack(stored.clamp(-448, 448).to(FP8).view(3, 64, 128), stored_scales.view(3, 64))[:, :, 0])
    assert not pool[:, 64 * 132 :].any()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("output", lambda x, lens, out: vllm.persistent_topk(x, lens, None, None, 8, 100)),
        ("lengths", lambda x, lens, out: vllm.cooperative_topk(x, None, out, None, 8, 100)),
        ("seq_lens", lambda x, lens, out: vllm.top_k_per_row_decode(x, 1, None, out, 2, 100, 1, 8)),
        ("next_n", lambda x, lens, out: vllm.top_k_per_row_decode(x, 0, lens, out, 2, 100, 1, 8)),
        ("lens", lambda x, lens, out: vllm.top_k_per_row_decode(x, 1, lens[:1], out, 2, 100, 1, 8)),
        ("num_rows", lambda x, lens, out: vllm.top_k_per_row_decode(x, 1, lens, out, 3, 100, 1, 8)),
        ("num_rows", lambda x, lens, out: vllm.top_k_per_row_prefill(x, lens, lens, out, -1, 100, 1, 8)),
        ("stride0", lambda x, lens, out: vllm.top_k_per_row_decode(x, 1, lens, out, 2, 50, 1, 8)),
        ("stride1", lambda x, lens, out: vllm.top_k_per_row_prefill(x, lens, lens, out, 2, 100, 2, 8)),
        ("logits", lambda x, lens, out: vllm.top_k_per_row_prefill(x[:, ::2], lens, lens, out, 2, 100, 2, 8)),
        ("logits", lambda x, lens, out: vllm.top_k_per_row_prefill(x[0], lens, lens, out, 2, 100, 1, 8)),
        ("cu_seqlen_ke", lambda x, lens, out: vllm.top_k_per_row_prefill(x, lens, None, out, 2, 100, 1, 8)),
    ],
)
def test_top_k_refusals(name, call):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        call(torch.zeros(2, 100), torch.tensor([100, 100]), torch.zeros(2, 8, dtype=torch.int32))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_cache_dtype", "mxfp8"),
        ("kv_cache_dtype", None),
        ("quant_block_size", 64),
        ("kv_cache", torch.zeros(1, 64, 68, dtype=torch.uint8)),
        ("k", torch.tensor(math.pi)),
        ("slot_mapping", None),
    ],
)
def test_key_cache_refusals(name, value):
    kv_cache = torch.zeros(1, 64, 132, dtype=torch.uint8)
    arguments = {"k": torch.ones(2, 128), "kv_cache": kv_cache, "slot_mapping": torch.arange(2)}
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        vllm.indexer_k_quant_and_cache(**arguments | {"quant_block_size": 128, "kv_cache_dtype": "ue8m0", name: value})
    assert not kv_cache.any()
